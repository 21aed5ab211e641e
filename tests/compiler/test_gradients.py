"""`jit(f)` passes gradients as `f` does, and a compiled Module is still that Module."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tinygrad_bp as bp
from tinygrad_bp import Value, nn, optim
from tinygrad_bp.autograd.internals.traversal import ancestors

pytest.importorskip("llvmlite")

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(8, 3)), RNG.normal(size=(8, 2))


def network():
    layers = nn.Linear(3, 5, rng=0), nn.BatchNorm1d(5), nn.Tanh(), nn.Dropout(0.3, rng=0)
    return nn.Sequential(*layers, nn.Linear(5, 2, rng=0))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_compiled_model_with_a_weight_penalty_trains_as_the_plain_one(dtype):
    states = []
    for model in (network().astype(dtype), bp.jit(network().astype(dtype))):
        optimizer = optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            optimizer.zero_grad()
            penalty = sum((p * p).sum() for p in model.parameters())
            # Two calls before one backward pass: each keeps its own mask.
            (nn.mse_loss(model(X), Y) + nn.mse_loss(model(2 * X), Y) + 0.01 * penalty).backward()
            optimizer.step()
        states.append(model.state_dict())
    assert list(states[0]) == list(states[1])
    for name in states[0]:
        assert_allclose(
            states[1][name], states[0][name], atol=1e-12 if dtype is np.float64 else 1e-5, strict=True
        )


def test_the_call_is_one_node():
    model, x = nn.MLP([3, 4, 4, 2]), Value(X)
    y = bp.jit(model)(x)
    assert set(ancestors(y)) == {y, x, *model.parameters()}


def test_arrays_come_from_a_step_from_no_grad_and_where_no_gradient_is_wanted():
    model = nn.Linear(3, 2)

    def step(x):
        (loss := model(x).sum()).backward()
        return loss

    assert type(bp.jit(step)(X)) is np.float64
    assert type(bp.jit(lambda x: model(x).detach())(X)) is np.ndarray
    with bp.no_grad():
        assert type(bp.jit(model)(X)) is np.ndarray


def test_several_results_and_higher_derivatives():
    def f(x, w):
        return {"a": np.tanh(x @ w), "mask": x > 0, "b": (x**3).sum().astype(np.float32)}

    def total(f):
        return lambda x: f(x, Y[:3])["a"].sum() * f(x, Y[:3])["b"]

    assert type(bp.jit(f)(Value(X), Y[:3])["mask"]) is np.ndarray
    for transform in (bp.grad, bp.hessian):
        assert_allclose(transform(total(bp.jit(f)))(X), transform(total(f))(X), 1e-5, 1e-5)


def test_a_later_write_to_an_argument_or_a_weight_does_not_alter_the_gradient():
    w, x = Value([1.0, 2.0]), np.array([3.0, 4.0])
    y = bp.jit(lambda x: (w * w * x).sum())(x)
    x[:], w.data[:] = 0, 0
    y.backward()
    assert w.grad.tolist() == [6, 16]


def test_a_parameter_that_no_gradient_reaches_keeps_none():
    used, detached, frozen = Value(2.0), Value(3.0), Value(4.0, requires_grad=False)
    bp.jit(lambda x: x * used * detached.detach() * frozen)(1.0).backward()
    assert (used.grad, detached.grad, frozen.grad) == (12, None, None)


def test_a_result_that_the_loss_does_not_use_gives_its_parameters_no_gradient():
    used, unused = nn.Linear(3, 1), nn.Linear(3, 1)
    bp.jit(lambda x: (used(x), unused(x)))(X)[0].sum().backward()
    assert used.bias.grad == len(X) and unused.bias.grad is None


def test_the_zero_gradient_convention_holds_through_the_call():
    x = Value([4.0, -1.0])
    np.where(x > 0, bp.jit(np.sqrt)(x), 0).sum().backward()
    assert x.grad.tolist() == [0.25, 0]


def test_a_loop_and_a_users_rule_that_cannot_be_traced():
    sorted_slope = bp.Op("odd", lambda x: x * 2, lambda g, y, x: np.array(g.tolist()) * 3)

    def f(xs):
        return bp.scan(lambda h, x: (np.tanh(h + x), None), np.zeros(3), xs)[0].sum()

    assert_allclose(bp.grad(bp.jit(f))(X), bp.grad(f)(X))
    assert_allclose(bp.grad(lambda x: bp.jit(sorted_slope)(x).sum())(X), 3)


def test_a_function_may_update_its_trainable_arguments():
    @bp.jit
    def step(params):
        params[0].grad = None
        (params[0] ** 2).backward()
        params[0].data -= 0.25 * params[0].grad

    w = Value(8.0)
    for _ in range(2):
        step([w])
    assert (w.item(), w.grad) == (2, 8)


def test_a_compiled_module_shares_its_parameters_modes_and_attributes():
    model = network()
    fast = bp.jit(model)
    assert isinstance(fast, nn.Module) and fast[0] is model[0] and len(fast) == len(model)
    assert [name for name, _ in fast.named_parameters()] == [name for name, _ in model.named_parameters()]
    assert fast.eval() is fast and not (model.training or model[3].training)
    assert_allclose(fast(X).data, model(X).data)
    model.train()
    assert fast.training and not np.allclose(fast(X).data, fast(X).data)


class WithFastEncoder(nn.Module):
    def __init__(self):
        self.encoder, self.head = bp.jit(nn.MLP([3, 4, 3])), nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.encoder(x))


@pytest.mark.parametrize("clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_model_held_only_in_compiled_form_trains(clone, compile):
    model = clone(WithFastEncoder())
    before = model.state_dict()
    bp.fit(model, X, Y, optim.SGD(model.parameters()), epochs=2, compile=compile)
    assert (model.state_dict()["encoder.0.weight"] != before["encoder.0.weight"]).all()


@pytest.mark.parametrize("make", [lambda: bp.jit(nn.MLP([3, 4, 2])), WithFastEncoder])
def test_a_compiled_module_is_saved_loaded_exported_and_diagnosed(make, tmp_path):
    model, other = make(), make()
    bp.save(model, tmp_path / "model.npz")
    bp.load(tmp_path / "model.npz", other)
    assert_equal(other.state_dict(), model.state_dict())
    assert_allclose(other(X).data, model(X).data)
    bp.export(model, tmp_path / "net.py")
    exec((tmp_path / "net.py").read_text(encoding="utf-8"), space := {})
    assert_allclose(space["predict"](X), model(X).data)
    assert not bp.diagnose(nn.mse_loss(model(X), Y), model)
    assert bp.gradcheck(lambda: nn.mse_loss(model(X), Y))


def test_a_saved_compiled_module_opens_as_the_module(tmp_path):
    model = nn.MLP([3, 4, 2])
    bp.save(bp.jit(model), tmp_path / "model.npz")
    assert_allclose(bp.load(tmp_path / "model.npz")(X).data, model(X).data)
