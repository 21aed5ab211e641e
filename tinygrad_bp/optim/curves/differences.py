"""Derivatives by central differences, with steps that suit each parameter whatever its units."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from .parameters import Bounds


class Difference(NamedTuple):
    derivative: np.ndarray  # of each residual with respect to one parameter
    step: float
    mismatch: float  # between the forward and the backward difference


def central_differences(
    f: Callable[[np.ndarray], np.ndarray], x: np.ndarray, bounds: Bounds | None, rounding: float
) -> list[Difference]:
    """One for each parameter. The results of `f` have a relative error of `rounding`."""
    middle = f(x)
    low, high = bounds or (np.full(len(x), -np.inf), np.full(len(x), np.inf))
    relative_step = rounding ** (1 / 3)

    def difference(i: int, step: float) -> Difference:
        sides = []
        for end in (max(x[i] - step, low[i]), min(x[i] + step, high[i])):
            if end != x[i]:
                sides.append((f(np.where(np.arange(len(x)) == i, end, x)) - middle) / (end - x[i]))
        if len(sides) < 2:  # at a bound, or fixed
            return Difference(sides[0] if sides else 0 * middle, step, 0.0)
        backward = np.where(np.isfinite(sides[0]), sides[0], sides[1])
        forward = np.where(np.isfinite(sides[1]), sides[1], sides[0])
        return Difference((backward + forward) / 2, step, float(norm(forward - backward)))

    def first_estimate(i: int) -> Difference:
        """A step may pass right over a narrow peak, and the sides then disagree until it is short enough."""
        usual = d = difference(i, relative_step * (abs(x[i]) or 1))
        shortest = max(1e3 * rounding * abs(x[i]), usual.step / 1e30)
        while d.mismatch > norm(d.derivative) / 10 and d.step > shortest:
            d = difference(i, d.step / 30)
        return d if d.mismatch < norm(d.derivative) / 10 else usual  # At a kink or a jump, they never agree.

    def refined(i: int, d: Difference, usual_change: float) -> Difference:
        # Too short a step is lost in rounding, as for a parameter near zero.
        while norm(d.derivative) * d.step < usual_change / 1e3 and d.step < max(abs(x[i]), 1) / 1e3:
            longer = difference(i, 30 * d.step)
            if d.mismatch > 0 and longer.mismatch > max(d.mismatch, norm(longer.derivative) / 100):
                break
            d = longer
        # Too long a step meets the function's curvature.
        while d.mismatch > norm(d.derivative) / 300 and d.mismatch * d.step > usual_change / 30:
            if d.step < 1e4 * rounding * abs(x[i]):
                break
            shorter = difference(i, d.step / 30)
            if shorter.mismatch > d.mismatch * 10:
                break
            d = shorter
        return d

    estimates = [first_estimate(i) for i in range(len(x))]
    term_size = max(norm(middle), *(norm(d.derivative) * abs(size) for d, size in zip(estimates, x)))
    return [refined(i, d, relative_step * term_size) for i, d in enumerate(estimates)]
