"""One Levenberg-Marquardt step, for networks and formulas alike.

Near the parameters x, the residuals are about r + J·step, where J is their Jacobian. The step solves
(JᵀJ + damping·D)·step = -Jᵀr for a diagonal D. With no damping that is the Gauss-Newton step; with more, it
is shorter and nearer to the gradient's direction. `damped_step` raises the damping until the cost falls.
The cost is the sum of the squared residuals.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy import ndarray

from ..autograd.base.types import Operand

EPS = float(np.finfo(np.float64).eps)
TINY = 1e-200  # replaces a zero that would be divided by
FIRST_GROWTH = 2.0  # of the damping, after a step that fails

# Tries a step. Returns the cost after it, and the residuals if `LinearModel.row_blocks` can use them.
Trial = Callable[[ndarray], tuple[float, ndarray | None]]
RowBlock = tuple[ndarray, ndarray, ndarray | slice]  # some rows of J, their residuals, and their row numbers


class LinearModel(Protocol):
    """The cost of r + J·step, as a function of the step."""

    cost: float  # rᵀr
    gradient: ndarray  # Jᵀr, which is half of the cost's gradient
    curvature: ndarray  # the diagonal of JᵀJ
    row_blocks: list[RowBlock]  # all of J, or nothing if it is too large to keep

    def solve(self, ridge: ndarray, extra_gradient: ndarray) -> ndarray:
        """The step that solves (JᵀJ + diag(ridge))·step = -(Jᵀr + extra_gradient)."""

    def squared_change(self, step: ndarray) -> float:
        """The sum of squares of J·step."""


class DampingOptions(NamedTuple):
    initial: float  # as a fraction of the largest curvature
    fastest_fall: float  # the least factor from one step's damping to the next one's
    rounding: float  # the relative error of JᵀJ, in which any less damping would be lost
    correct_below: float  # A step is corrected for curvature if it gains at most this much of the prediction.


class AcceptedStep(NamedTuple):
    step: ndarray
    cost: float  # after it
    damping: float  # to begin the next step with


def damped_step(
    model: LinearModel,
    x: ndarray,
    trial: Trial,
    damping: float | None,
    options: DampingOptions,
    units: ndarray | float = 1.0,
    penalty: float = 0.0,
) -> AcceptedStep | None:
    """A step from `x` that lowers the cost plus `penalty`·Σx², or None if none does.

    Each parameter's change is measured in its `units`. The last trial is that of the step returned.
    """
    penalty_gradient, diagonal = penalty * x, units**-2.0
    gradient, objective = model.gradient + penalty_gradient, model.cost + penalty_gradient.dot(x)
    curvatures = [c for c in ((model.curvature + penalty) / diagonal).tolist() if c > 0]
    if not (curvatures and any(gradient.tolist())):  # Lists are quicker than NumPy for a few numbers.
        return None
    if damping is None:
        damping = options.initial * max(curvatures)
    least = max(EPS * min(curvatures), TINY)
    first = max(damping, least)
    least_ridge = options.rounding * model.curvature + penalty

    def gain_of(step: ndarray, cost: float) -> float:
        return objective - cost - penalty * _squared(x + step) if penalty else objective - cost

    # Too much damping stalls too, in the flattest directions. So before giving up, rise again from the least.
    for damping, limit in ((first, np.inf), (least, first)):
        growth = FIRST_GROWTH
        while damping < limit:
            ridge = damping * diagonal + least_ridge
            step = model.solve(ridge, penalty_gradient)
            predicted = -2 * step.dot(gradient) - penalty * _squared(step) - model.squared_change(step)
            if abs(predicted) <= EPS * objective or (x + step).tobytes() == x.tobytes():
                break  # The step is lost in rounding.
            if predicted > 0:
                cost, residuals = trial(step)
                if residuals is not None and gain_of(step, cost) <= options.correct_below * predicted:
                    corrected = model.solve(ridge, _with_curvature(penalty_gradient, model, step, residuals))
                    if is_small_correction(step, corrected, diagonal):
                        step, cost = corrected, trial(corrected)[0]
                if (gain := gain_of(step, cost)) > 0:
                    return AcceptedStep(step, cost, float(after_success(damping, gain / predicted, options)))
            damping, growth = map(float, after_failure(damping, growth))
    return None


# These rules also serve many curve fits at once, where each argument has a last axis for the fits.


def after_success(damping: Operand, gain_ratio: Operand, options: DampingOptions) -> Operand:
    """Nielsen's rule: the better the linear model predicted the gain, the less damping."""
    centred = 2 * np.minimum(gain_ratio, 1) - 1
    return damping * np.maximum(options.fastest_fall, 1 - centred * centred * centred)


def after_failure(damping: Operand, growth: Operand) -> tuple[Operand, Operand]:
    """More damping, and its growth after another failure."""
    return damping * growth, np.minimum(2 * growth, 16)


def is_small_correction(step: ndarray, corrected: ndarray, diagonal: Operand) -> Operand:
    return (diagonal * (corrected - step) ** 2).sum(0) <= 0.25 * (diagonal * step**2).sum(0)


def _squared(vector: ndarray) -> float:
    return vector.dot(vector)


def _with_curvature(gradient: ndarray, model: LinearModel, step: ndarray, residuals: ndarray) -> ndarray:
    """Add Jᵀ times the linear model's error at `step`. Solving again then follows a curved valley."""
    for jacobian, before, rows in model.row_blocks:
        gradient = gradient + (residuals[rows] - before - jacobian @ step) @ jacobian
    return gradient
