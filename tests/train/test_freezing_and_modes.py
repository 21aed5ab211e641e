"""Frozen parameters and overrides of `train`, alone and in the assignments that need them."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tinygrad_bp import Value, nn, optim

X = np.random.default_rng(0).normal(size=(32, 2))
Y = np.sin(X[:, :1]) + X[:, 1:]


def set_trained(model, trained):
    for p in model.parameters():
        p.requires_grad = trained


def moved(model, before):
    return {name for name, array in model.state_dict().items() if not np.array_equal(array, before[name])}


class Scaled(nn.Module):
    def __init__(self):
        self.gain, self.bias = Value(2.0), Value(1.0, requires_grad=False)


def through_a_file(model, path):
    bp.save(model, path)
    return bp.load(path, Scaled())


@pytest.mark.parametrize(
    "clone",
    [
        lambda model, path: model,
        lambda model, path: copy.deepcopy(model),
        lambda model, path: pickle.loads(pickle.dumps(model)),
        lambda model, path: model.astype(np.float32),
        through_a_file,
    ],
)
def test_unfreezing_reaches_the_parameters_and_not_the_buffers(clone, tmp_path):
    model = Scaled()
    model.gain.requires_grad = False
    model = clone(model, tmp_path / "model.npz")
    assert not model.gain.requires_grad
    set_trained(model, True)
    assert model.gain.requires_grad and not model.bias.requires_grad


def test_a_rebuilt_layer_tells_its_frozen_parameter_from_its_buffer(tmp_path):
    layer = nn.Linear(2, 1)
    layer.weight.requires_grad, layer.bias = False, Value([0.0], requires_grad=False)
    bp.save(layer, tmp_path / "layer.npz")
    assert [name for name, _ in bp.load(tmp_path / "layer.npz").named_parameters()] == ["weight"]


def test_a_buffer_that_was_switched_on_freezes_and_unfreezes_with_the_rest():
    model = Scaled()
    model.bias.requires_grad = True
    set_trained(model, False)
    set_trained(model, True)
    assert model.bias.requires_grad


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop])
def test_a_stale_gradient_momentum_and_decay_do_not_move_a_frozen_parameter(kind, jit):
    a, b = Value(1.0), Value(1.0)
    optimizer = kind([a, b], lr=0.1, weight_decay=0.1, **({"momentum": 0.9} if kind is optim.SGD else {}))
    if jit:
        pytest.importorskip("llvmlite")
    step = bp.jit(lambda: optimizer.step()) if jit else optimizer.step
    (a * b).backward()
    step()
    a.requires_grad, first = False, a.item()
    step()
    assert a.item() == first > b.item()
    second, a.requires_grad = b.item(), True
    step()
    assert a.item() == pytest.approx(second)  # Its state waited for it.


@pytest.mark.parametrize("how", ["eager", "compiled", "second order"])
def test_a_layer_that_a_callback_unfreezes_trains_from_then_on(how):
    if how == "compiled":
        pytest.importorskip("llvmlite")
    model = nn.MLP([2, 4, 1], rng=0)
    set_trained(model[0], False)
    before, seen = model.state_dict(), []

    def unfreeze(history):
        seen.append("0.weight" in moved(model, before))
        set_trained(model[0], history.epochs >= 1)

    optimizer = optim.AdamW(model.parameters()) if how == "eager" else None
    bp.fit(model, X, Y, optimizer, epochs=2, callback=unfreeze, compile=how == "compiled")
    assert seen == [False, True]


def test_fit_refuses_a_model_that_is_all_frozen():
    model = nn.Linear(2, 1)
    set_trained(model, False)
    with pytest.raises(ValueError, match="Every parameter is frozen"):
        bp.fit(model, X, Y)
    assert model.training


def test_a_frozen_parameter_is_explained_and_is_no_mistake():
    model = nn.MLP([2, 4, 1], rng=0)
    set_trained(model[0], False)
    loss = nn.mse_loss(model(X), Y)
    assert "gets no gradient" not in str(bp.diagnose(loss, model=model))
    assert "it is frozen" in str(bp.explain(loss, model[0].weight))


# Modes


class FrozenNorm(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


class KeepsItsNormFrozen(nn.Sequential):
    def train(self, flag=True):
        super().train(flag)
        self[1].eval()
        return self


@pytest.mark.parametrize(
    ("parent", "norm"), [(nn.Sequential, FrozenNorm), (KeepsItsNormFrozen, nn.BatchNorm1d)]
)
def test_fit_respects_an_override_of_train(parent, norm, compile):
    model = nn.Sequential(parent(nn.Linear(2, 3), norm(3)), nn.BatchNorm1d(3), nn.Linear(3, 1))
    before = model.state_dict()
    bp.fit(model, X, Y, epochs=2, batch_size=16, compile=compile)
    assert {name for name in moved(model, before) if "running" in name} == {"1.running_mean", "1.running_var"}
    assert not any(module.training for _, module in model.named_modules())
    assert model.train()[1].training and not model[0][1].training


def test_a_training_loop_that_is_called_train_is_not_taken_for_an_override():
    class Own(nn.Sequential):
        def train(self, epochs=10):
            raise AssertionError

    model = Own(nn.Linear(2, 1), nn.Dropout(0.1))
    bp.fit(model, X, Y, epochs=1)
    assert not model[1].training
    assert nn.Sequential(model).train()[0][1].training and not model.eval()[1].training


def test_modes_reach_through_a_layer_that_holds_its_owner():
    model = KeepsItsNormFrozen(nn.Dropout(0.1), nn.BatchNorm1d(2))
    model[0].owner = model
    assert not model.eval()[0].training and model.train()[0].training


def test_children_rebuild_a_network_without_its_head():
    model = nn.Sequential(nn.Linear(2, 3), np.tanh, nn.MLP([3, 3, 2]), nn.Linear(2, 1))
    backbone = nn.Sequential(*list(model.children())[:-1])
    assert_array_equal(backbone(X).data, model[2](np.tanh(model[0](X))).data)
    assert model[0].children() == []


# Assignments


class Classifier(nn.Module):
    def __init__(self):
        self.backbone = nn.Sequential(nn.Linear(2, 16), nn.BatchNorm1d(16), nn.ReLU())
        self.head = nn.Linear(16, 2)
        self.tuning = False

    def train(self, mode=True):
        super().train(mode)
        self.backbone.train(mode and self.tuning)
        return self

    def forward(self, x):
        return self.head(self.backbone(x))


def fine_tune():
    bp.manual_seed(0)
    model, labels = Classifier(), (X[:, 0] * X[:, 1] > 0).astype(int)
    before = model.state_dict()
    set_trained(model.backbone, False)
    first = bp.fit(model, X, labels, loss=nn.cross_entropy, epochs=3000)
    assert moved(model, before) == {"head.weight", "head.bias"}

    before, model.tuning = model.state_dict(), True
    set_trained(model, True)
    second = bp.fit(model, X, labels, loss=nn.cross_entropy, epochs=3000)
    assert moved(model, before) >= set(before) - {"backbone.0.bias"}  # The norm cancels that one.
    assert first.compiled and second.compiled and second.loss[-1] < first.loss[-1] / 2
    return second.loss


def test_training_a_head_and_then_everything_compiles_and_repeats():
    pytest.importorskip("llvmlite")
    assert fine_tune() == fine_tune()


def train_gan(wrap, steps):
    bp.manual_seed(0)
    rng = np.random.default_rng(0)
    generator, critic = nn.Linear(1, 1), nn.MLP([1, 8, 1])
    generator_optimizer = optim.Adam(generator.parameters(), lr=0.01, betas=(0.5, 0.999))
    critic_optimizer = optim.Adam(critic.parameters(), lr=0.02, betas=(0.5, 0.999))

    def loss_for(samples, label):
        return nn.binary_cross_entropy_with_logits(critic(samples), np.full((64, 1), label))

    @wrap
    def critic_step(real, noise):
        set_trained(generator, False)
        critic_optimizer.zero_grad()
        (loss_for(real, 1.0) + loss_for(generator(noise), 0.0)).backward()
        critic_optimizer.step()
        set_trained(generator, True)

    @wrap
    def generator_step(noise):
        set_trained(critic, False)
        generator_optimizer.zero_grad()
        loss_for(generator(noise), 1.0).backward()
        generator_optimizer.step()
        set_trained(critic, True)

    for _ in range(steps):
        critic_step(rng.normal(2, 0.5, (64, 1)), rng.normal(size=(64, 1)))
        generator_step(rng.normal(size=(64, 1)))
    return generator.bias.item(), abs(generator.weight.item())


@pytest.mark.filterwarnings("error")  # jit warns if it has to trace again and again
def test_a_gan_that_freezes_each_player_in_turn_compiles_and_repeats():
    pytest.importorskip("llvmlite")
    compiled = train_gan(bp.jit, 20)
    assert compiled == train_gan(bp.jit, 20)
    assert_allclose(compiled, train_gan(lambda step: step, 20))
    assert_allclose(train_gan(bp.jit, 1000), (2, 0.5), atol=0.25)
