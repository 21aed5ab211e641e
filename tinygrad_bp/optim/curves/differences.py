"""Derivatives by central differences, with steps that suit each parameter whatever its units."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

norm = np.linalg.norm


class Difference(NamedTuple):
    slopes: np.ndarray
    step: float
    bend: float  # how far the slopes on the two sides differ


def differences(
    values: Callable[[np.ndarray], np.ndarray],
    x: np.ndarray,
    middle: np.ndarray,
    bounds: Any,
    rounding: float,
) -> list[Difference]:
    """For each parameter. `middle` is `values(x)`, which has a relative error of `rounding`."""
    low, high = bounds or np.full((2, len(x)), [[-np.inf], [np.inf]])
    share = rounding ** (1 / 3)

    def difference(i: int, step: float) -> Difference:
        sides = []
        for end in (max(x[i] - step, low[i]), min(x[i] + step, high[i])):
            if end != x[i]:
                slopes = (values(np.where(np.arange(len(x)) == i, end, x)) - middle) / (end - x[i])
                sides.append(slopes)
        if len(sides) < 2:
            return Difference(sides[0] if sides else 0 * middle, step, 0.0)
        before, after = (np.where(np.isfinite(own), own, other) for own, other in (sides, sides[::-1]))
        return Difference((before + after) / 2, step, float(norm(after - before)))

    def first(i: int) -> Difference:
        """A step may pass right over a narrow peak, and the sides then disagree until it is short enough."""
        usual = d = difference(i, share * (abs(x[i]) or 1))
        while d.bend > norm(d.slopes) / 10 and d.step > max(1e3 * rounding * abs(x[i]), usual.step / 1e30):
            d = difference(i, d.step / 30)
        return d if d.bend < norm(d.slopes) / 10 else usual  # At a kink or a jump, they never agree.

    found = [first(i) for i in range(len(x))]
    signal = max(norm(middle), *(norm(d.slopes) * abs(size) for d, size in zip(found, x)))
    for i, d in enumerate(found):
        # Too short a step is lost in rounding, as for a parameter near zero. Too long a one meets the curve.
        while norm(d.slopes) * d.step < share * signal / 1e3 and d.step < max(abs(x[i]), 1) / 1e3:
            if (
                (longer := difference(i, 30 * d.step)).bend
                > max(d.bend, norm(longer.slopes) / 100)
                > 0
                < d.bend
            ):
                break
            d = longer
        while d.bend > norm(d.slopes) / 300 and d.bend * d.step > share * signal / 30:
            if (
                d.step < 1e4 * rounding * abs(x[i])
                or (shorter := difference(i, d.step / 30)).bend > d.bend * 10
            ):
                break
            d = shorter
        found[i] = d
    return found
