"""Variants of ReLU that also pass some gradient on where their input is negative."""

import math
from numbers import Real

import numpy as np

from ..autograd import Op, Value
from ..autograd.base.types import ArrayLike
from ..autograd.value import apply
from ..functions.special import ndtr
from .fusing import fused
from .layers import as_input
from .module import Module

leaky_relu = Op(
    "leaky_relu",
    lambda x, leak: np.where(x > 0, x, leak * x),
    lambda g, y, x, leak: np.where(x > 0, g, leak * g),
    slope="[{x} > 0] + {leak}·[{x} ≤ 0]",
)


class LeakyReLU(Module):
    """Multiplies negative elements by `negative_slope`."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        if not (isinstance(negative_slope, Real) and math.isfinite(negative_slope)):
            raise ValueError(f"LeakyReLU needs a number as its negative_slope, not {negative_slope!r}.")
        self.negative_slope: float = float(negative_slope)

    def forward(self, x: ArrayLike) -> Value:
        return apply(leaky_relu, as_input(x), leak=self.negative_slope)

    def __repr__(self) -> str:
        return f"LeakyReLU({self.negative_slope:g})"


class GELU(Module):
    """A smooth ReLU: `x` times the chance that a standard normal number lies below it.

    `approximate="tanh"` estimates that chance with a tanh, as GPT-2 does.
    """

    def __init__(self, approximate: str = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise ValueError(f'GELU\'s approximate must be "none" or "tanh", not {approximate!r}.')
        self.approximate = approximate

    def forward(self, x: ArrayLike) -> Value:
        x = as_input(x)
        return fused(self, _gelu, size=x.size, by_sample=True, x=x, approximate=self.approximate)[0]

    def __repr__(self) -> str:
        return "GELU()" if self.approximate == "none" else "GELU('tanh')"


def _gelu(x: Value, approximate: str) -> tuple[Value]:
    if approximate == "none":
        return (x * ndtr(x),)
    return (0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),)


class SiLU(Module):
    """`x * sigmoid(x)`: a smooth ReLU, also called swish."""

    def forward(self, x: ArrayLike) -> Value:
        x = as_input(x)
        return x * x.sigmoid()
