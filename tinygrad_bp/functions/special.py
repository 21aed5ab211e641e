"""The error function and the normal distribution, in our own ops, so that they compile and export."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..autograd.op import Op

ROOT_PI, ROOT_2 = math.sqrt(math.pi), math.sqrt(2)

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


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Horner's scheme, with the constant term first."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _is_single(x: Any) -> bool:
    return getattr(x, "dtype", None) == np.float32


def _bell(x: Any, rate: float) -> Any:
    """exp(-rate·x²). It is 0 long before the square could overflow."""
    x = np.minimum(abs(x), 100)
    return np.exp(x * x * -rate)


def _scaled_tail(x: Any) -> Any:
    """exp(x²)·erfc(x), for x ≥ 0."""
    c, coefficients = _TAIL_32 if _is_single(x) else _TAIL_64
    u = c / (x + c)
    return u * polynomial(1 - 2 * u, coefficients)


def _erf(x: Any) -> Any:
    size, near = abs(x), np.minimum(np.maximum(x, -0.5), 0.5)
    series = near * polynomial(near * near, _ERF_SERIES[: 6 if _is_single(x) else None])
    return np.where(size < 0.5, series, np.sign(x) * (1 - _bell(x, 1) * _scaled_tail(size)))[()]


def _ndtr(x: Any) -> Any:
    tail = _bell(x, 0.5) * _scaled_tail(abs(x) * (1 / ROOT_2)) * 0.5
    return 0.5 * (1 + (side := np.sign(x))) - side * tail


# fmt: off
erf = Op("erf", _erf, lambda g, y, x: g * (np.exp(-x * x) * (2 / ROOT_PI)), slope="2·exp(-{x}²) / √π")
ndtr = Op("ndtr", _ndtr, lambda g, y, x: g * (np.exp(x * x * -0.5) * (1 / (ROOT_2 * ROOT_PI))),
          slope="exp(-{x}² / 2) / √(2π)")
# fmt: on
