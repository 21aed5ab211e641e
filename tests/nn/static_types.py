"""What an editor knows about our results. This file is never run: `mypy` checks it with the package."""

from typing import Any, assert_type

import numpy as np

import tinygrad_bp as bp
from tinygrad_bp import Value, nn


class TwoInputs(nn.Module):
    def forward(self, x: Value, state: Value, *, steps: int = 1) -> tuple[Value, Value]:
        return x, state


class NoInputs(nn.Module):
    def forward(self) -> dict[str, Value]:
        return {}


class Untyped(nn.Module):
    def forward(self, x: Any) -> Any:
        return x


class InMicrogradStyle(nn.Module):
    def __call__(self, x: list[float]) -> Value:
        return Value(x)


def a_module_gives_what_its_forward_gives(x: Value) -> None:
    assert_type(TwoInputs()(x, x, steps=2), tuple[Value, Value])
    assert_type(NoInputs()(), dict[str, Value])
    assert_type(Untyped()(x), Any)
    assert_type(bp.jit(TwoInputs())(x, x), tuple[Value, Value])
    assert_type(bp.load("model.npz", NoInputs())(), dict[str, Value])


def our_modules_give_values(x: np.ndarray, module: nn.Module) -> None:
    assert_type(module(x), Value)
    assert_type(nn.Linear(1, 5)(x), Value)
    assert_type(nn.Tanh()(x), Value)
    assert_type(nn.Conv2d(1, 4, (3, 3), padding="same")(x), Value)
    assert_type(nn.Sequential(nn.Linear(1, 5), np.tanh, module)(x), Value)
    assert_type(nn.Ensemble(module, nn.MLP([1, 5, 1]))(x), Value)
    assert_type(nn.MLP([1, 5, 1], rng=0).eval()(x), Value)
    assert_type(nn.MLP([1, 5, 1])[:2](x), Value)
    assert_type(bp.jit(module)(x), Value)
    assert_type(bp.load("model.npz"), nn.Module)
    assert_type(bp.load("model.npz")(x), Value)


def losses_give_values(x: Value, y: np.ndarray) -> None:
    assert_type(nn.mse_loss(x, y), Value)
    assert_type(nn.sse_loss([x, x], [0.0, 1.0]), Value)
    assert_type(nn.mae_loss(x, y, sample_weight=y), Value)
    assert_type(nn.huber_loss(x, 1.0, delta=2), Value)
    assert_type(nn.binary_cross_entropy_with_logits(x, y), Value)
    assert_type(nn.cross_entropy([[x, x]], [0], weight=[1, 5]), Value)


def arithmetic_gives_values(x: Value, w: Value) -> None:
    assert_type(x @ w, Value)
    assert_type(2 * x, Value)
    assert_type(x[0], Value)
    assert_type(x.sum(), Value)
    assert_type(x.tanh(), Value)


def functions_give_values_for_values(x: Value) -> None:
    assert_type(bp.sigmoid(x), Value)
    assert_type(bp.relu(x), Value)
    assert_type(bp.softplus(x), Value)
    assert_type(bp.softmax(x), Value)
    assert_type(bp.log_softmax(x), Value)
    assert_type(bp.logsumexp(x), Value)
