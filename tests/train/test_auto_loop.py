"""What `fit` does with a user's own model: its modes, its state, and its side effects."""

import logging
import os
import random
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_bp as bp
from tinygrad_bp import Value, nn, optim

RNG = np.random.default_rng(0)
X = RNG.normal(size=(24, 2))
Y = np.sin(X[:, :1]) + RNG.normal(size=(24, 1)) / 2
LOG = logging.getLogger("a.users.model")


class Doing(nn.Module):
    """A linear model that first passes its input through `effect(self, x)`."""

    def __init__(self, effect):
        self.layer, self.effect = nn.Linear(2, 1, rng=0), effect
        self.calls, self.seen, self.rng = 0, [], np.random.default_rng(0)
        self.counts, self.mean = np.zeros(1), Value(np.zeros(2), requires_grad=False)

    def forward(self, x):
        changed = self.effect(self, x)
        return self.layer(x if changed is None else changed)


def train(model, **options):
    options = {"epochs": 60, "batch_size": 2, "rng": 0} | options
    return bp.fit(model, X, Y, optim.SGD(model.parameters(), 0.01), **options)


@pytest.mark.parametrize(
    ("effect", "why"),
    [
        (lambda self, x: print("step"), "prints"),
        (lambda self, x: LOG.warning("step"), "logs"),
        (lambda self, x: setattr(self, "calls", self.calls + 1), "`calls`"),
        (lambda self, x: self.seen.append(len(x)), "`seen`"),
        (lambda self, x: setattr(self, "last", 2 * x), "`last`"),
        (lambda self, x: self.counts.__iadd__(1) * x * 0 + x, "`counts`"),
        (lambda self, x: x * (self.rng.random(x.shape) > 0.1), "random"),
        (lambda self, x: x * (random.random() < 2), "random"),
        (lambda self, x: x if x.sum() > 0 else -x, "`if`"),
        (lambda self, x: np.sort(x), "sort"),
        (lambda self, x: setattr(self, "mean", self.mean / 2 + x.mean(0)), "`mean`"),
        (lambda self, x: x * (np.random.default_rng().random() < 2), "random"),
        (lambda self, x: x * (time.time() > 0), "clock"),
        (lambda self, x: open(os.devnull, "w").close(), "file"),
    ],
)
def test_auto_leaves_impure_code_eager_and_says_why(effect, why):
    pytest.importorskip("llvmlite")
    model, twin = Doing(effect), Doing(effect)
    history = train(model)
    assert not history.compiled and why in history.compile_reason
    assert history.loss == train(twin, compile=False).loss
    assert (model.calls, model.seen) == (twin.calls, twin.seen)


def test_a_print_keeps_printing(capsys):
    train(Doing(lambda self, x: print("step") if self.training else None))
    assert capsys.readouterr().out == "step\n" * 60 * 12


def test_a_branch_on_being_an_array_goes_the_same_way_when_compiled():
    pytest.importorskip("llvmlite")
    losses = [
        train(Doing(lambda _, x: x / 2 if isinstance(x, np.ndarray) else x), compile=c).loss for c in (0, 1)
    ]
    assert_allclose(*losses)


def test_compile_true_refuses_numpy_dropout():
    pytest.importorskip("llvmlite")
    with pytest.raises(bp.TraceError, match="random"):
        train(Doing(lambda self, x: x * (self.rng.random(x.shape) > 0.1)), compile=True)


def centred(self, x):
    if self.training:
        self.mean.data = 0.9 * self.mean.data + 0.1 * x.mean(0)
    return x - self.mean


def stateful():
    return nn.Sequential(nn.Dropout(0.2, rng=0), Doing(centred))


def test_buffers_and_dropout_compile_by_default_and_agree():
    pytest.importorskip("llvmlite")
    model, twin = stateful(), stateful()
    history = train(model, epochs=150)
    assert history.compiled
    assert_allclose(history.loss, train(twin, epochs=150, compile=False).loss)
    assert_allclose(model[1].mean.data, twin[1].mean.data)


def test_the_best_epochs_buffers_come_back_and_the_model_is_ready_to_predict(compile):
    model, shorter = stateful(), stateful()
    history = train(model, validation=(X[:9], -Y[:9]), patience=5, compile=compile)
    assert history.best_epoch < history.epochs
    train(shorter, epochs=history.best_epoch, compile=False)
    assert_allclose(model[1].mean.data, shorter[1].mean.data)
    assert not any(module.training for _, module in model.named_modules())
    assert nn.mse_loss(model(X[:9]), -Y[:9]).item() == pytest.approx(min(history.val_loss))


def test_a_refused_fit_leaves_the_mode_as_it_was():
    model = stateful()
    with pytest.raises(ValueError, match="shape"):
        bp.fit(model, X, np.ones((24, 3)))
    assert model.training and model[0].training


def test_a_model_with_state_gets_adam_by_default():
    for model in (Doing(centred), nn.Sequential(nn.Dropout(), nn.Linear(2, 1))):
        assert bp.fit(model, X, Y, epochs=1).optimizer == "Adam"


@pytest.mark.parametrize("batch_size", [None, 5])
def test_a_callback_may_refill_the_data_and_read_the_gradients(batch_size):
    pytest.importorskip("llvmlite")
    outcomes = []
    for compile in (False, True):
        model, x, y, seen = nn.Linear(2, 1, rng=0), X.copy(), Y.copy(), []

        def refill(history, model=model, x=x, y=y, seen=seen):
            x[:], y[:] = np.roll(x, 1), y + 1
            seen.append(model.bias.grad.item())

        options = {"epochs": 4, "batch_size": batch_size, "rng": 0, "compile": compile, "callback": refill}
        outcomes.append([bp.fit(model, x, y, optim.SGD(model.parameters()), **options).loss, seen])
    assert_allclose(*outcomes)


def test_an_optimiser_with_a_step_of_its_own_compiles():
    pytest.importorskip("llvmlite")

    class BySign(optim.SGD):
        def step(self):
            for p in self.params:
                p.data -= self.lr * np.sign(p.grad)

    models = [nn.Linear(2, 1, rng=0) for _ in range(2)]
    histories = [
        bp.fit(m, X, Y, BySign(m.parameters()), epochs=900, compile=c) for m, c in zip(models, (0, "auto"))
    ]
    assert histories[1].compiled
    assert_allclose(histories[0].loss, histories[1].loss)


def test_auto_runs_eagerly_while_a_callback_keeps_changing_the_model_and_compiles_again_after():
    pytest.importorskip("llvmlite")
    losses, compiled = [], []
    for compile in (False, "auto"):
        model = Doing(lambda self, x: x / (1 + self.calls))

        def anneal(history, model=model):
            model.calls = min(history.epochs, 10)
            compiled.append(history.compiled)

        losses.append(train(model, epochs=200, compile=compile, callback=anneal).loss)
    assert_allclose(*losses)
    assert (compiled[200], compiled[205], compiled[-1]) == (True, False, True)


def test_a_short_run_is_neither_watched_nor_traced():
    def note(self, x):
        calls.append((type(x), sys.getprofile()))

    calls = []
    assert "too short" in train(Doing(note), epochs=10).compile_reason
    assert set(calls) == {(np.ndarray, None)}


def test_a_short_run_of_a_long_scan_is_compiled():
    pytest.importorskip("llvmlite")

    def settle(self, x):
        return bp.scan(lambda state, _: (state / 2 + np.tanh(x + self.layer(state)), None), x, np.zeros(100))[
            0
        ]

    assert train(Doing(settle), epochs=5).compiled
