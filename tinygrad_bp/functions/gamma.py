"""SciPy's gamma function and its relatives. The series here serve their derivatives and compiled code."""

import math

import numpy as np

from ..autograd.base.types import Operand
from ..autograd.numpy_api.dispatch import SCIPY_SPECIAL
from ..autograd.op import Op
from .common import float_type, from_scipy, ignore_float_errors, polynomial, traced_as

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B₂, B₄...
SHIFT = 10  # From here on, those are enough terms of Stirling's series.
LARGE = 1000  # From here on, two are.


def _polygamma_of_positive(x: Operand, order: int) -> Operand:
    """Stirling's series at x + SHIFT, brought back by ψ(x) = ψ(x + 1) - 1 / x."""
    z, scale = 1 / (x + SHIFT), math.factorial(order)
    terms = [
        b * math.factorial(2 * k + order - 1) / math.factorial(2 * k) for k, b in enumerate(BERNOULLI, 1)
    ]
    leading = scale / order * z**order if order else np.log(z)
    series = leading + z ** (order + 1) * (scale / 2 + z * polynomial(z * z, terms))
    steps = sum((1 / (x + i)) ** (order + 1) for i in reversed(range(SHIFT)))
    return (-1) ** (order + 1) * (series + scale * steps)


def _cotangent_derivative(x: Operand, order: int) -> Operand:
    """A derivative of π·cot(πx). Each is a polynomial in the cotangent c, as c' is -π·(1 + c²)."""
    terms = np.array([0, math.pi])
    for _ in range(order):
        terms = -math.pi * np.convolve([1, 0, 1], terms[1:] * np.arange(1, len(terms)))
    part = x - np.floor(x + 0.5)
    result = polynomial(1 / np.tan(math.pi * part), terms.tolist())
    return result if order % 2 else np.where(part == 0, np.nan, result)  # The two sides of the pole differ.


@ignore_float_errors
def _polygamma(x: Operand, order: int) -> Operand:
    """The derivative of the digamma function ψ. Below zero, ψ(x) = ψ(1 - x) - π·cot(πx)."""
    positive = _polygamma_of_positive(np.where(x < 0, 1 - x, x), order)
    return np.where(x < 0, (-1) ** order * positive - _cotangent_derivative(x, order), positive)[()]


def _betaln(a: Operand, b: Operand) -> Operand:
    small, large = (pick(a, b).astype(np.float64) for pick in (np.minimum, np.maximum))
    total = small + large
    # gammaln(large) - gammaln(total) cancels, so Stirling's series for the two are subtracted term by term.
    drop = small * (1 - np.log(total)) - (large - 0.5) * np.log1p(small / large)
    drop = drop + small / large / total / 12 - (large**-3 - total**-3) / 360
    drop = np.where(np.minimum(large, total) > LARGE, drop, gammaln(large) - gammaln(total))
    return (gammaln(small) + drop).astype(float_type(a, b))


@ignore_float_errors
def _betaln_derivative(a: Operand, b: Operand) -> Operand:
    """ψ(a) - ψ(a + b), by Stirling's series where the two would cancel."""
    dtype, total = float_type(a, b), a + b * np.float64(1)
    a = a * np.float64(1)
    far = -np.log1p(b / a) - b / a / total * (0.5 + (1 / a + 1 / total) / 12)
    return np.where(np.minimum(a, total) > LARGE, far, digamma(a) - digamma(total))[()].astype(dtype)


# fmt: off
polygamma: Op = Op("polygamma", _polygamma, lambda g, y, x, order: g * polygamma(x, order=order + 1))
digamma = Op("digamma", traced_as(from_scipy("digamma"), lambda x: _polygamma(x, 0)),
             lambda g, y, x: g * polygamma(x, order=1), slope="polygamma(1, {x})")
gammaln = Op("gammaln", from_scipy("gammaln"), lambda g, y, x: g * digamma(x), slope="digamma({x})")
gamma = Op("gamma", from_scipy("gamma"), lambda g, y, x: g * y * digamma(x), slope="{y}·digamma({x})")
betaln = Op("betaln", traced_as(from_scipy("betaln"), _betaln),
            lambda g, y, a, b: g * _betaln_derivative(a, b), lambda g, y, a, b: g * _betaln_derivative(b, a),
            slope=("digamma({a}) - digamma({a} + {b})", "digamma({b}) - digamma({a} + {b})"))
# fmt: on
SCIPY_SPECIAL.update(psi=digamma, gammaln=gammaln, gamma=gamma, betaln=betaln)
