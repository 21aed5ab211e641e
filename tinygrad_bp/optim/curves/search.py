"""The steps of a curve fit, from a start to a minimum.

Each step is the first of three that lowers the cost: Newton's, when the fit is creeping; Gauss-Newton's,
while the fit is easy; and Levenberg-Marquardt's. A change is measured against its parameter's size, so the
user's units do not alter the path.
"""

from typing import NamedTuple

import numpy as np

from ..damping import EPS, DampingOptions, damped_step
from .convergence import OUT_OF_STEPS, QuadraticModel, Verdict, examine, step_is_negligible
from .local import LocalModel
from .objective import Objective

DAMPING = DampingOptions(initial=0.1, fastest_fall=0.03, rounding=0.0, correct_below=0.5)
SIZE_DECAY = 0.7  # A parameter's size fades this slowly, so that it can pass through zero at speed.
LONGEST_UNDAMPED = 1  # step, as a multiple of each parameter's size
LONGEST_DAMPED = 10  # likewise: a longer step tends to land on a plateau
FAR_OFF = 1e3  # times the size of the data, or that much smaller


class SearchResult(NamedTuple):
    local: LocalModel
    steps: int
    verdict: Verdict


def minimise(
    objective: Objective, start: LocalModel, max_steps: int, rough: Objective | None = None
) -> SearchResult:
    """Descend from `start`. A `rough` objective, with cheaper derivatives, is followed most of the way."""
    local, steps = start, 0
    if rough:
        local, steps, _ = _descend(rough, start, start, max_steps)
        if (exact := objective.linearise(local.x)).is_finite:
            local = exact
    while True:
        local, taken, has_ended = _descend(objective, local, start, max_steps - steps)
        steps += taken
        outcome = examine(objective, local, start) if has_ended else OUT_OF_STEPS
        if isinstance(outcome, Verdict):
            return SearchResult(local, steps, outcome)
        if steps == max_steps:
            return SearchResult(local, steps, OUT_OF_STEPS)
        local, steps = outcome, steps + 1  # a lower point, as off a saddle


def _descend(
    objective: Objective, local: LocalModel, start: LocalModel, max_steps: int
) -> tuple[LocalModel, int, bool]:
    """Step until there is nothing to gain. Returns the last point, the steps taken, and whether it ended."""
    sizes, damping, is_easy, predicted = local.sizes, None, True, 0.0
    steps, newton_from = 0, 6 + 2 * len(sizes)
    while not step_is_negligible(local, start, predicted):
        if steps == max_steps:
            return local, steps, False
        sizes, predicted = np.maximum(local.sizes, SIZE_DECAY * sizes), local.predicted_gain
        units = _units(local, sizes)
        lower = None
        # Large residuals curve the cost in a way that JᵀJ does not see, and its steps then creep or zigzag.
        if steps >= newton_from and 1e-10 * local.cost < predicted < 0.1 * local.cost:
            lower = _newton_step(objective, local, start)
            if not (lower and lower.predicted_gain < predicted / 4):
                newton_from = 2 * steps  # It is costly, and did not help much.
        if not lower and is_easy:
            lower = _gauss_newton_step(objective, local, units)
        if not lower:
            lower, new_damping = _levenberg_marquardt_step(objective, local, units, damping)
            if not lower and not is_easy:
                lower = _gauss_newton_step(objective, local, units)
            is_easy = damping is None or new_damping is None or new_damping <= damping
            damping = new_damping
        if not lower:
            break
        local, steps = lower, steps + 1
    return local, steps, True


def _levenberg_marquardt_step(
    objective: Objective, local: LocalModel, units: np.ndarray, damping: float | None
) -> tuple[LocalModel | None, float | None]:
    """The model after a damped step, if any lowers the cost; and the damping for the next."""

    def trial(step: np.ndarray) -> tuple[float, np.ndarray | None]:
        if max(abs(step / units).tolist()) > LONGEST_DAMPED:
            return np.inf, None
        cost, residuals = objective.evaluate(local.moved(step))
        return cost, residuals if local.row_blocks else None

    accepted = damped_step(local, local.x, trial, damping, DAMPING, units)
    if accepted and (lower := objective.linearise(local.moved(accepted.step))).is_finite:
        return lower, accepted.damping
    return None, damping


def _gauss_newton_step(objective: Objective, local: LocalModel, units: np.ndarray) -> LocalModel | None:
    """The model after an undamped step, if that is short and gains about what was predicted."""
    step, predicted = local.gauss_newton_step, local.predicted_gain
    if not max(abs(step / units).tolist()) <= LONGEST_UNDAMPED:
        return None
    lower = objective.linearise(local.moved(step))
    if not lower.is_finite:
        return None
    rounding = 4 * EPS * (local.cost + local.term_size * local.cost**0.5)
    if predicted > 100 * rounding:
        is_better = local.cost - lower.cost > 0.75 * predicted
    else:  # Rounding hides the last gains from the cost, but not from the gradient.
        is_better = lower.cost <= local.cost + 100 * rounding and lower.predicted_gain < 0.9 * predicted
    return lower if is_better else None


def _newton_step(objective: Objective, local: LocalModel, start: LocalModel) -> LocalModel | None:
    """The model after a step by the full Hessian, if that is positive definite."""
    quadratic = QuadraticModel(objective, local, start)
    return quadratic.try_steps(quadratic.newton_step()) if quadratic.curvatures[0] > 0 else None


def _units(local: LocalModel, sizes: np.ndarray) -> np.ndarray:
    """A parameter with no size yet takes the one at which it would matter."""
    if min(sizes.tolist()) > 1e-100:
        return sizes
    return np.where(sizes > 1e-100, sizes, np.sqrt(local.cost) / np.where(local.norms > 0, local.norms, 1))


def rescale_amplitudes(objective: Objective, local: LocalModel) -> LocalModel:
    """The model with its amplitudes brought to the data's size, if it starts far too large or too small.

    Steps would otherwise spoil the other parameters, to make up for the amplitudes.
    """
    dwarfs_the_data = local.cost - local.predicted_gain < local.cost / FAR_OFF**2
    if not (dwarfs_the_data or np.sqrt(local.cost) > FAR_OFF * local.term_size):
        return local
    amplitudes = np.where(_linear_parameters(objective, local), local.x, 0)
    data, model = objective.evaluate(local.moved(-amplitudes))[0], local.squared_change(amplitudes)
    if not (data > 0 and model > 0):
        return local
    factor = np.sqrt(data / model)
    if 1 / FAR_OFF < factor < FAR_OFF:
        return local
    x = np.where(amplitudes, factor * amplitudes, local.x)
    other = objective.linearise(local.clipped(x))
    return other if other.is_finite else local


def _linear_parameters(objective: Objective, local: LocalModel) -> np.ndarray:
    """Parameters that the residuals are linear in, all at once: a long step does just what is predicted."""
    probe = np.zeros(len(local.x))
    for i in np.flatnonzero(local.curvature):
        step = probe.copy()
        step[i] = np.copysign(np.sqrt(local.cost / (2 + i)) / local.norms[i], -local.gradient[i])
        x = local.moved(step)
        step = x - local.x
        change = local.squared_change(step)
        predicted = local.cost + 2 * local.gradient @ step + change
        if abs(objective.evaluate(x)[0] - predicted) < 1e-6 * change:
            probe = step
    return probe != 0
