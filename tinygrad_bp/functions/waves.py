"""`np.sinc` and the Bessel functions. Their derivatives are ops too, which avoids dividing by zero at 0."""

import math

import numpy as np

from ..autograd.base.types import Operand
from ..autograd.numpy_api.dispatch import SCIPY_SPECIAL, add_handlers
from ..autograd.op import Op
from .common import from_scipy, ignore_float_errors, polynomial


def _sinc(x: Operand) -> Operand:
    angle = math.pi * np.where(x == 0, 1e-20, x)
    return np.sin(angle) / angle


@ignore_float_errors
def _sinc_derivative(x: Operand, order: int) -> Operand:
    t = math.pi * x
    # Differentiating t·f = sin(t) gives each derivative from the last. Near 0 that cancels: use the series.
    sin, cos = np.sin(t), np.cos(t)
    far = sin / t
    for n in range(1, order + 1):
        far = ((sin, cos, -sin, -cos)[n % 4] - n * far) / t
    powers = range(order % 2, 20, 2)
    terms = [(-1) ** ((n + order) // 2) / ((n + order + 1) * math.factorial(n)) for n in powers]
    near = polynomial(t * t, terms) * t ** (order % 2)
    return np.where(abs(t) < 1, near, far)[()] * math.pi**order


@ignore_float_errors
def _iv(x: Operand, order: int) -> Operand:
    """The modified Bessel function: its power series up to 25, and its asymptotic series beyond."""
    # The powers are of x / 32, which keeps both them and their coefficients within float32's range.
    size, u = abs(x), x * (1 / 32)
    rising = [16 ** (2 * k + order) / (math.factorial(k) * math.factorial(k + order)) for k in range(42)]
    near = polynomial(u * u, rising) * u**order
    falling = [1 / math.sqrt(2 * math.pi)]
    for k in range(1, 20):
        falling.append(falling[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (256 * k))
    root = np.exp(size / 2)  # It overflows no sooner than the result.
    far = root * (polynomial(32 / size, falling) / np.sqrt(np.minimum(size, 1e4))) * root
    return np.where(size < 25, near, far * np.sign(x) ** order)[()]


def _i(x: Operand, order: int) -> Operand:
    return iv(x, order=order) if order else i0(x)


def _j(x: Operand, order: int) -> Operand:
    return (j0, j1)[order](x) if order < 2 else jv(x, order=order)


def _j_rule(g: Operand, y: Operand, x: Operand, order: int = 1) -> Operand:
    return g * (_j(x, order - 1) - _j(x, order + 1)) / 2


# fmt: off
sinc_derivative: Op = Op("sinc_derivative", _sinc_derivative,
                         lambda g, y, x, order: g * sinc_derivative(x, order=order + 1))
sinc = Op("sinc", _sinc, lambda g, y, x: g * sinc_derivative(x, order=1), slope="(cos(π·{x}) - {y}) / {x}")
iv: Op = Op("iv", _iv, lambda g, y, x, order: g * (_i(x, order - 1) / 2 + _i(x, order + 1) / 2))
i0: Op = Op("i0", lambda x: _iv(x, 0), lambda g, y, x: g * iv(x, order=1), slope="i1({x})")
jv: Op = Op("jv", lambda x, order: from_scipy("jv")(order, x), _j_rule)
j1: Op = Op("j1", from_scipy("j1"), _j_rule, slope="(j0({x}) - j2({x})) / 2")
j0: Op = Op("j0", from_scipy("j0"), lambda g, y, x: -g * j1(x), slope="-j1({x})")
# fmt: on
add_handlers({"sinc": lambda x: sinc(x), "i0": lambda x: i0(x)})
SCIPY_SPECIAL.update(i0=i0, j0=j0, j1=j1)
