"""The steps of a curve fit, from a start to a minimum.

Each step is the first of three that lowers the cost: Newton's, when the fit is creeping; Gauss-Newton's,
while the damping is not rising; and Levenberg-Marquardt's.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from ..damping import damped_step
from . import steps as rules
from .convergence import OUT_OF_STEPS, QuadraticModel, Verdict, examine, is_multiple_root, step_is_negligible
from .derivatives import Derivatives
from .local import LocalModel
from .objective import Objective


class SearchResult(NamedTuple):
    local: LocalModel
    steps: int
    verdict: Verdict


def minimise(
    objective: Objective, approximate: Derivatives, local: LocalModel, start: LocalModel, max_steps: int
) -> SearchResult:
    """Go on from `local`. The `approximate` derivatives, if not the objective's own, lead most of the way."""
    steps, is_linear = 0, cache(lambda: rules.small_amplitudes(Objective(approximate), start))
    if approximate is not objective.derivatives:
        local, steps, _ = _descend(Objective(approximate, objective.loss), local, start, is_linear, max_steps)
        if (exact := objective.linearise(local.x)).is_finite:
            exact.last_predicted_gain = local.last_predicted_gain
            local = exact
    while True:
        local, taken, has_ended = _descend(objective, local, start, is_linear, max_steps - steps)
        steps += taken
        outcome = examine(objective, local, start) if has_ended else OUT_OF_STEPS
        if isinstance(outcome, Verdict):
            return SearchResult(local, steps, outcome)
        if steps == max_steps:
            return SearchResult(local, steps, OUT_OF_STEPS)
        local, steps = outcome, steps + 1  # a lower point, as off a saddle


def _descend(
    objective: Objective,
    local: LocalModel,
    start: LocalModel,
    is_linear: Callable[[], np.ndarray],
    max_steps: int,
) -> tuple[LocalModel, int, bool]:
    """Step until there is nothing to gain. Returns the last point, the steps taken, and whether it ended."""
    sizes, damping, undamped_first = local.sizes, None, True
    steps, newton_from = 0, rules.steps_before_newton(local)
    while not (step_is_negligible(local) or is_multiple_root(local, start)):
        if steps == max_steps:
            return local, steps, False
        sizes, predicted = rules.sizes_at(local, sizes), local.predicted_gain
        lower = None
        # Large residuals curve the cost in a way that JᵀJ does not see, and its steps then creep or zigzag.
        if steps >= newton_from and 1e-10 * local.cost < predicted < 0.1 * local.cost:
            lower = _newton_step(objective, local, start)
            if not (lower and lower.predicted_gain < predicted / 4):
                newton_from = 2 * steps  # It is costly, and did not help much.
            predicted = np.float64(0)  # Its rate of convergence says nothing of the next step's.
        if not lower and undamped_first:
            lower = _gauss_newton_step(objective, local, sizes)
        if not lower:
            lower, new_damping = _levenberg_marquardt_step(objective, local, sizes, is_linear(), damping)
            if not lower and not undamped_first:
                lower = _gauss_newton_step(objective, local, sizes)
            undamped_first = damping is None or new_damping is None or new_damping <= damping
            damping = new_damping
        if not lower:
            break
        lower.last_predicted_gain = predicted
        local, steps = lower, steps + 1
    return local, steps, True


def _levenberg_marquardt_step(
    objective: Objective, local: LocalModel, sizes: np.ndarray, is_linear: np.ndarray, damping: float | None
) -> tuple[LocalModel | None, float | None]:
    """The model after a damped step, if any lowers the cost; and the damping for the next."""
    units = rules.damping_units(local, sizes, is_linear)

    def trial(step: np.ndarray) -> tuple[float, np.ndarray | None]:
        if not rules.may_go_damped(step, sizes, units):
            return np.inf, None
        cost, residuals = objective.evaluate(local.moved(step))
        return cost, residuals if local.row_blocks else None

    first = float(rules.first_damping(local, units, is_linear)) if damping is None else damping
    accepted = damped_step(local, local.x, trial, first, rules.DAMPING, units)
    if accepted and (lower := objective.linearise(local.moved(accepted.step))).is_finite:
        return lower, accepted.damping
    return None, damping


def _gauss_newton_step(objective: Objective, local: LocalModel, sizes: np.ndarray) -> LocalModel | None:
    """The model after an undamped step, if that is short and gains about what was predicted."""
    if not rules.may_go_undamped(local, sizes):
        return None
    lower = objective.linearise(local.moved(local.gauss_newton_step))
    return lower if lower.is_finite and rules.gains_as_predicted(local, lower) else None


def _newton_step(objective: Objective, local: LocalModel, start: LocalModel) -> LocalModel | None:
    """The model after a step by the full Hessian, if that is positive definite."""
    quadratic = QuadraticModel(objective, local, start)
    return quadratic.try_steps(quadratic.newton_step()) if quadratic.curvatures[0] > 0 else None


def rescale_amplitudes(objective: Objective, local: LocalModel) -> LocalModel:
    """The model to start from: this one, unless it is far too large or too small for the data."""
    if not rules.may_be_far_off(local):
        return local
    x = rules.with_amplitudes_rescaled(objective, local)
    return other if (x != local.x).any() and (other := objective.linearise(x)).is_finite else local
