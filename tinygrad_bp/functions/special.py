"""SciPy's functions of probability, such as `erf`. Written in our own ops, they compile and export."""

import math

import numpy as np

from ..autograd import ops
from ..autograd.base.types import Operand
from ..autograd.numpy_api.dispatch import SCIPY_SPECIAL
from ..autograd.op import Op
from .common import float_type, ignore_float_errors, polynomial

ROOT_2, ROOT_PI, ROOT_2PI = math.sqrt(2), math.sqrt(math.pi), math.sqrt(2 * math.pi)

# With u = c / (x + c), exp(x²)·erfc(x) / u is nearly a polynomial in 1 - 2u, for all x ≥ 0. Here are c and
# the polynomial through the Chebyshev points, worked out to 50 digits, with the constant term first.
# fmt: off
_TAIL_32 = 3, (
    0.358002302, -0.294464743, 0.196742744, -0.103490595, 0.0398434194, -0.00893382216, -0.000408896223,
    0.000991010881, -0.000171437873, -7.02600375e-05, 2.34684184e-05,
)
_TAIL_64 = 4, (
    0.27399891525012277, -0.2441371822702206, 0.19330217556630902, -0.13521345782829913, 0.08271289696952584,
    -0.04350273431022892, 0.019095378726752158, -0.006592513332237486, 0.0015280139205288011,
    -7.023973429863996e-05, -0.00011376321237622269, 4.420327118929832e-05, -9.086395093613106e-07,
    -4.715370444491956e-06, 1.1732609498339998e-06, 3.562393200932465e-07, -2.111103784694411e-07,
    -1.8994402184993998e-08, 3.077901856192504e-08, 2.0691218928023964e-10, -3.880515700483499e-09,
    6.6179425336514e-11, 3.1304230756800255e-10,
)
# fmt: on
_ERF_SERIES = [2 / ROOT_PI * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(12)]  # |x| ≤ ½


def _is_float32(x: Operand) -> bool:
    return float_type(x) == np.float32


def _bell(x: Operand, rate: float) -> Operand:
    """exp(-rate·x²). It is 0 long before the square could overflow."""
    x = np.minimum(abs(x), 100)
    return np.exp(x * x * -rate)


def _scaled_tail(x: Operand) -> Operand:
    """exp(x²)·erfc(x), for x ≥ 0."""
    c, coefficients = _TAIL_32 if _is_float32(x) else _TAIL_64
    u = c / (x + c)
    return u * polynomial(1 - 2 * u, coefficients)


def _erf(x: Operand) -> Operand:
    size, near = abs(x), np.minimum(np.maximum(x, -0.5), 0.5)
    series = near * polynomial(near * near, _ERF_SERIES[: 6 if _is_float32(x) else None])
    return np.where(size < 0.5, series, np.sign(x) * (1 - _bell(x, 1) * _scaled_tail(size)))[()]


def _erfc(x: Operand) -> Operand:
    side = np.sign(x)
    return (1 - side) + side * _bell(x, 1) * _scaled_tail(abs(x))


def _scaled_normal_tail(x: Operand) -> Operand:
    """exp(x² / 2)·ndtr(-|x|)"""
    return _scaled_tail(abs(x) * (1 / ROOT_2)) * 0.5


def _ndtr(x: Operand) -> Operand:
    side = np.sign(x)
    return 0.5 * (1 + side) - side * (_bell(x, 0.5) * _scaled_normal_tail(x))


@ignore_float_errors
def _log_ndtr(x: Operand) -> Operand:
    tail = _scaled_normal_tail(x)
    return np.where(x <= 0, np.log(tail) - 0.5 * x * x, np.log1p(-_bell(x, 0.5) * tail))[()]


@ignore_float_errors
def _log_ndtr_derivative(x: Operand) -> Operand:
    """The density over ndtr. On the left both underflow, so their common factor is left out."""
    tail, bell = _scaled_normal_tail(x), _bell(x, 0.5)
    return np.where(x <= 0, 1 / tail, bell / (1 - bell * tail))[()] * (1 / ROOT_2PI)


def _log_ndtr_second_rule(g: Operand, y: Operand, x: Operand) -> Operand:
    # Far left, x + y cancels. There it is Laplace's continued fraction 1 / (t + 2 / (t + 3 / ...)), t = -x.
    fraction = t = np.where(x < -15, -x, 15)
    for n in range(12, 1, -1):
        fraction = t + n / fraction
    return -g * y * np.where(x < -15, 1 / fraction, x + y)


@ignore_float_errors
def _logit(x: Operand) -> Operand:
    return np.where(x < 0.25, np.log(x / (1 - x)), np.log1p((2 * x - 1) / (1 - x)))[()]


@ignore_float_errors
def _xlogy(a: Operand, b: Operand) -> Operand:
    b = b * float_type(a, b).type(1)  # The logarithm needs the result's precision.
    return np.where((a == 0) & (b == b), 0, a * np.log(b))[()]


def _erf_rule(g: Operand, y: Operand, x: Operand) -> Operand:
    return g * (np.exp(-x * x) * (2 / ROOT_PI))


# fmt: off
erf = Op("erf", _erf, _erf_rule, slope="2·exp(-{x}²) / √π")
erfc = Op("erfc", _erfc, lambda g, y, x: _erf_rule(-g, y, x), slope="-2·exp(-{x}²) / √π")
ndtr = Op("ndtr", _ndtr, lambda g, y, x: g * (np.exp(x * x * -0.5) * (1 / ROOT_2PI)),
          slope="exp(-{x}² / 2) / √(2π)")
log_ndtr_slope = Op("log_ndtr_slope", _log_ndtr_derivative, _log_ndtr_second_rule, slope="-{y}·({x} + {y})")
log_ndtr = Op("log_ndtr", _log_ndtr, lambda g, y, x: g * log_ndtr_slope(x),
              slope="exp(-{x}² / 2 - {y}) / √(2π)")
# Unlike sigmoid's quicker y·(1 - y), this rule keeps its digits where y rounds to 1.
expit = Op("expit", ops.sigmoid.forward, lambda g, y, x: g * (y * ops.sigmoid(-x)), slope="{y}·(1 - {y})")
logit = Op("logit", _logit, lambda g, y, x: g / (x * (1 - x)), slope="1 / ({x}·(1 - {x}))")
xlogy = Op("xlogy", _xlogy, lambda g, y, a, b: g * np.log(b),
           lambda g, y, a, b: g * a / (b + ((a == 0) & (b == 0))), slope=("log({b})", "{a} / {b}"))
# fmt: on
SCIPY_SPECIAL.update({op.name: op for op in (erf, erfc, ndtr, log_ndtr, expit, logit, xlogy)})
