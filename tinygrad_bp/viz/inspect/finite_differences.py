"""Measuring a slope by small steps, and deciding whether it truly contradicts a claimed one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

TOLERANCE = 1e-5


class Estimate(NamedTuple):
    """The slopes of several outputs, measured with one step."""

    slope: np.ndarray
    kink: np.ndarray  # how far the slopes on the left and right lie from it
    noise: np.ndarray  # how far rounding may have moved it


def contradiction(
    claimed: np.ndarray, estimate: Callable[[float], Estimate], x: float, smallest: float
) -> tuple[int, float] | None:
    """The first output whose `claimed` slope at `x` is wrong, with its true slope; or None.

    No one step suits every function. So a claim is wrong only if the estimates settle on something
    else as the step shrinks, and no still smaller step bears it out. `smallest` is the scale of
    the smallest number that `x` is kept with.
    """
    reach = max(abs(x), 1.0)
    slope, _, noise = estimate(1e-5 * reach)
    if ((abs(claimed - slope) + noise <= TOLERANCE * abs(slope)) | ((claimed == 0) & (slope == 0))).all():
        return None

    least = max(1e-9 * min(abs(x) or smallest * 1e-3, 1.0), 1e-14 * abs(x), 1e-300)
    found, error = np.full_like(claimed, np.nan), np.full_like(claimed, np.inf)
    earlier = [found.copy(), found.copy()]
    for step in np.geomspace(0.3 * reach, least, 2 + int(1.5 * (np.log10(reach) - np.log10(least)))):
        slope, kink, noise = estimate(step)
        cleared = abs(claimed - slope) + noise < abs(claimed - found) / 2
        found[cleared], error[cleared] = np.nan, np.inf
        doubt = np.maximum(abs(slope - earlier[0]), abs(slope - earlier[1]) / 4) + noise
        gap = abs(claimed - slope) - 1.01 * kink - TOLERANCE * abs(slope)
        wrong: Any = np.where(np.isfinite(claimed), gap > 4 * doubt, doubt <= 0.01 * abs(slope) + noise)
        better = wrong & (doubt < error)
        found[better], error[better] = slope[better], doubt[better]
        earlier = [slope, earlier[0]]
    return next(((int(i), float(found[i])) for i in np.flatnonzero(np.isfinite(found))), None)
