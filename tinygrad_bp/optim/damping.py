"""The heart of Levenberg-Marquardt, for networks and formulas alike: damp a step until it goes downhill."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .linearised import Damped

EPS = float(np.finfo(np.float64).eps)
TINY = 1e-200  # stands in for a zero that would be divided by

# From a step to the sum of squares after it, and the residuals if the Jacobian was kept.
Trial = Callable[[np.ndarray], tuple[float, Any]]


class Descent(NamedTuple):
    step: np.ndarray
    cost: float
    damping: float  # to begin the next step with


class Damping(NamedTuple):
    first: float  # as a share of the largest curvature
    fastest_fall: float  # from one step to the next
    rounding: float  # of JᵀJ's elements: damping below that share of them would be lost
    bend_below: float  # A step that gains no more than this share of its promise is tried again, bent.

    def descend(
        self,
        local: Damped,
        x: np.ndarray,
        trial: Trial,
        damping: float | None,
        sizes: Any = 1.0,
        penalty: float = 0.0,
    ) -> Descent | None:
        """A step from `x` that lowers the sum of squares plus `penalty`·Σx², or None if none does.

        A change in each parameter counts against its size. The last trial is that of the step returned.
        """
        pull, scale = penalty * x, sizes**-2.0
        slope, objective = local.gradient + pull, local.cost + pull.dot(x)
        curvatures = [c for c in ((local.curvature + penalty) / scale).tolist() if c > 0]
        if not (curvatures and any(slope.tolist())):
            return None
        least = max(EPS * min(curvatures), TINY)
        usual = max(self.first * max(curvatures) if damping is None else damping, least)
        floor = self.rounding * local.curvature + penalty

        def gain_by(step: np.ndarray) -> tuple[float, float, Any]:
            cost, residuals = trial(step)
            return objective - cost - (penalty and penalty * _squared(x + step)), cost, residuals

        # Too much damping stalls too, in the flattest directions, so give up only after a sweep from none.
        for damping, limit in ((usual, np.inf), (least, usual)):
            growth = 2.0
            while damping < limit:
                ridge = damping * scale + floor
                step = local.solve(ridge, pull)
                promised = -2 * step.dot(slope) - penalty * _squared(step) - local.squared_change(step)
                if abs(promised) <= EPS * objective or (x + step).tobytes() == x.tobytes():
                    break
                if promised > 0:
                    gain, cost, residuals = gain_by(step)
                    if gain <= self.bend_below * promised and residuals is not None:
                        bent = _bent(local, step, residuals, ridge, pull, scale)
                        if bent is not None:
                            step, (gain, cost, _) = bent, gain_by(bent)
                    if gain > 0:
                        # Nielsen's rule: the better the linear model foretold the gain, the less damping.
                        fall = 1 - (2 * min(gain / promised, 1) - 1) ** 3
                        return Descent(step, cost, damping * max(self.fastest_fall, fall))
                damping, growth = damping * growth, min(2 * growth, 16)
        return None


def _squared(vector: np.ndarray) -> float:
    return vector.dot(vector)


def _bent(local: Damped, step: Any, residuals: Any, ridge: Any, pull: Any, scale: Any) -> Any:
    """The step again, allowing for the curve that its trial showed, so that it follows a winding valley.

    None if that changes it too much to trust.
    """
    for block, before, rows in local.kept:
        pull = pull + (residuals[rows] - before - block @ step) @ block
    bent = local.solve(ridge, pull)
    change = bent - step
    return bent if change.dot(scale * change) <= 0.25 * step.dot(scale * step) else None
