"""A compiled function that sets Values, such as a training step, must leave what Python would."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tinygrad_bp import Value, nn, optim

pytest.importorskip("llvmlite")

RNG = np.random.default_rng(0)
X, LABELS = RNG.normal(size=(8, 3)), RNG.integers(2, size=8)


def network():
    return nn.Sequential(nn.Linear(3, 5, rng=0), nn.Tanh(), nn.Dropout(0.2, rng=0), nn.Linear(5, 2, rng=0))


def by_optimiser(model, optimizer):
    optimizer.step()


def by_hand(model, _):
    for p in model.parameters():
        p.data -= 0.1 * p.grad


def through_aliases(model, _):
    for p in model.parameters():
        data, g = p.data, p.grad
        g *= 0.1
        data -= g
        p.data[0] = 0.5


def with_a_schedule(model, optimizer):
    for p in model.parameters():
        p.grad = np.clip(p.grad, -0.1, 0.1)
    optimizer.step()
    optimizer.lr *= 0.9


def stepper(update, zero_grad=True, dtype=float):
    model = network().astype(dtype)
    optimizer = optim.Adam(model.parameters(), 0.05)

    def step(x, y):
        if zero_grad:
            optimizer.zero_grad()
        loss = nn.cross_entropy(model(x), y)
        loss.backward()
        update(model, optimizer)
        return loss.data

    return model, optimizer, step


@pytest.mark.parametrize("zero_grad", [True, False])
@pytest.mark.parametrize("update", [by_optimiser, by_hand, through_aliases, with_a_schedule])
def test_a_step_updates_the_model_as_in_python(update, zero_grad):
    outcomes = []
    for wrap in (lambda f: f, bp.jit):
        model, optimizer, step = stepper(update, zero_grad)
        step, seen = wrap(step), []
        for i in range(8):
            seen += [step(X, LABELS), model[3].weight.grad.copy(), optimizer.lr]
            if i == 2:
                optimizer.lr, optimizer.betas = 0.01, (0.5, 0.9)
            if i == 4:
                model[0].bias.data[1] = 3
                model.zero_grad()
            if i == 5:
                model.eval()
        outcomes.append([*seen, *model.state_dict().values()])
    for got, expected in zip(*outcomes):
        assert_allclose(got, expected, 1e-9, 1e-12)


def test_float64_data_does_not_widen_a_float32_step():
    assert bp.jit(stepper(by_optimiser, dtype=np.float32)[2])(X, LABELS).dtype == np.float32


def test_later_steps_alter_no_array_or_graph_that_was_taken_earlier():
    model, _, step = stepper(by_optimiser)
    step = bp.jit(step)
    step(X, LABELS)
    w = model[0].weight
    square, twin = (w * w).sum(), copy.deepcopy(w)
    taken = [model[3].bias.data, w.grad, twin.data]
    then = copy.deepcopy(taken)
    step(X, LABELS)
    for got, expected in zip(taken, then):
        assert_array_equal(got, expected)
    w.grad = None
    square.backward()
    assert_array_equal(w.grad, 2 * twin.data)


def test_a_new_rate_needs_no_new_trace(capsys):
    _, optimizer, step = stepper(lambda model, optimizer: (print("traced"), optimizer.step()))
    step = bp.jit(step)
    for rate in (0.1, 0.2, 0.3):
        optimizer.lr = rate
        step(X, LABELS)
    assert capsys.readouterr().out == "traced\n"


def test_a_failed_step_leaves_the_model_and_the_optimiser_as_they_were():
    model, optimizer, step = stepper(by_optimiser)
    twin, _, plain = stepper(by_optimiser)
    step = bp.jit(step)
    step(X, LABELS)
    before = model.state_dict(), optimizer.state_dict()
    with pytest.raises(ValueError, match="label 7"):
        step(X, np.full(8, 7))
    np.testing.assert_equal((model.state_dict(), optimizer.state_dict()), before)
    plain(X, LABELS)
    assert step(X, LABELS) == pytest.approx(plain(X, LABELS))
    assert_allclose(model[0].weight.data, twin[0].weight.data)


def test_two_compiled_functions_share_one_model():
    model, _, step = stepper(by_hand)
    model.eval()
    step, predict = bp.jit(step), bp.jit(model)
    for _ in range(3):
        step(X, LABELS)
        assert_allclose(predict(X).data, model(X).data)


def test_dropout_draws_the_same_bits_eagerly_and_compiled():
    layer, x = nn.Dropout(0.25), np.ones((37, 300))
    masks = []
    for drop in (lambda x: layer(x).data, bp.jit(layer)):
        bp.manual_seed(1)
        masks.append([drop(x), drop(x)])
    assert_array_equal(*masks)
    first, second = (mask.ravel() == 0 for mask in masks[0])
    assert abs(first.mean() - 0.25) < 0.02 and abs((first & second).mean() - 0.25**2) < 0.01
    assert abs((first[1:] & first[:-1]).mean() - 0.25**2) < 0.01


def test_results_inside_objects_are_refused():
    result = dataclasses.make_dataclass("Result", ["y"])
    with pytest.raises(bp.TraceError, match="inside a Result"):
        bp.jit(lambda x: result(x * 2))(1.0)


@pytest.mark.parametrize(
    "noise",
    [
        lambda: RNG.normal(size=2),
        lambda: np.random.rand(2),
        lambda: np.random.randn(),  # It draws two at a time, and keeps one.
        lambda: nn.Linear(1, 2).bias,
        lambda: 2.0 if np.random.default_rng().random() < 1e-9 else 1.0,
        lambda: np.random.default_rng().normal(),
        lambda: 2.0 if RNG.random() < 1e-9 else 1.0,
    ],
)
def test_numpy_noise_is_refused(noise):
    with pytest.raises(bp.TraceError, match="random"):
        bp.jit(lambda x: x + noise())(np.ones(2))


class WithFastPart(nn.Module):
    def __init__(self):
        self.body, self.head = nn.Linear(3, 3), nn.Linear(3, 2)
        self.fast = bp.jit(self.body)

    def forward(self, x):
        return self.head(self.fast(x))


@pytest.mark.parametrize("clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_compiled_part_of_a_model_trains(clone, compile):
    model = clone(WithFastPart())
    model(X).sum().backward()
    assert model.body.weight.grad.any()
    before = model.body.weight.data.copy()
    bp.fit(model, X, LABELS, loss=nn.cross_entropy, epochs=2, compile=compile)
    assert (model.body.weight.data != before).all()


def test_a_remembered_activation_is_not_left_without_numbers():
    class Remembering(nn.Module):
        def forward(self, x):
            self.last = Value(2.0) * x
            return self.last

    model = Remembering()
    model(1.0)
    with pytest.raises(bp.TraceError, match="changes `last`"):
        bp.jit(model)(5.0)
    assert model.last.item() == 10


BYTES = np.array([200, 100, 3], np.uint8)
NANOSECONDS = 1_700_000_000_000_000_000 + np.array([0, 7, 20])


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda i: Value(np.arange(300.0))[i].data, BYTES),
        (lambda i: i + i, BYTES),
        (lambda i: (i - i[::-1]) / 2, BYTES),
        (lambda i: i < 300, BYTES),
        (lambda t: t[1:] - t[:-1], NANOSECONDS),
        (lambda i: (i + NANOSECONDS) - NANOSECONDS, np.arange(3)),
        (lambda i: i * i * i % 7, np.array([3, 10**6 + 1, 10**7 + 1])),
        (lambda x: x.astype(int) + 1, np.array([2.0**60, 1.5])),
    ],
)
def test_integers_give_numpys_answer(f, x):
    assert_array_equal(bp.jit(f)(x), f(x), strict=True)


def test_an_old_llvmlite_is_named_by_jit_and_passed_over_by_fit(monkeypatch):
    monkeypatch.setattr("llvmlite.__version__", "0.44.0")
    with pytest.raises(ImportError, match=r"llvmlite 0\.45 or later"):
        bp.jit(np.exp)(1.0)
    history = bp.fit(nn.Linear(3, 1), X, X[:, 0], batch_size=2, goal=0.5)
    assert not history.compiled and "llvmlite 0.45" in history.compile_reason


def scaled_columns(x):
    z = x * 1
    first = z[:, :1]
    first *= 0.1
    z[1, 1] = 7
    for row in z:
        row += 1
    return z


def aliased(x):
    parts = [x * 1, x * 2]
    for part in parts:
        part *= 0.1
    return parts[0] + parts[1]


def descending(x):
    def step(weights, row):
        for w in weights:
            w -= row
        return weights, None

    return bp.scan(step, (np.ones(3),), x)[0][0]


@pytest.mark.parametrize("f", [scaled_columns, aliased, descending])
def test_writes_in_place_reach_what_they_reach_in_numpy(f):
    assert_allclose(bp.jit(f)(X), f(X))


def through_a_transpose(x):
    z = x * 1
    for column in z.T:
        column *= 0.1
    return z


def with_an_old_view(x):
    z = x * 1
    first = z[0]
    z *= 2
    return first


def catching(x):
    try:
        return x / float(x.max())
    except TypeError:
        return x


@pytest.mark.parametrize(
    ("f", "argument", "words"),
    [
        (through_a_transpose, X, "transposed"),
        (with_an_old_view, X, "written to since"),
        (lambda x: x.__isub__(1).sum(), X, "its own argument"),
        (lambda p: p.update(w=p["w"] - 1), {"w": X}, "list or dict"),
        (lambda x: np.zeros((8, 3)).__iadd__(x), X, r"a = a \+ x"),
        (catching, X, r"float\(\)"),
    ],
)
def test_what_a_trace_would_lose_is_refused(f, argument, words):
    with pytest.raises(bp.TraceError, match=words):
        bp.jit(f)(argument)


def test_a_layer_may_be_built_on_first_use():
    class Lazy(nn.Module):
        def forward(self, x):
            if not hasattr(self, "layer"):
                self.layer = nn.Linear(x.shape[1], 1)
            return self.layer(x)

    model = Lazy()
    y = bp.jit(model)(X)
    y.sum().backward()
    assert_allclose(y.data, model(X).data)
    assert_allclose(model.layer.bias.grad, [len(X)])


def test_a_method_whose_object_changes_at_every_call_warns_and_stays_right():
    class Counting:
        total, count = Value(0.0, requires_grad=False), 0

        @bp.jit
        def step(self, x):
            self.total.data = self.total.data + x * self.count
            return self.total

    counting = Counting()
    with pytest.warns(RuntimeWarning, match="changes before every call"):
        for counting.count in range(30):
            total = counting.step(1.0)
    assert total == sum(range(30)) and type(total) is np.float64
