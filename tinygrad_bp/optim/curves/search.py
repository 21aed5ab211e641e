"""The steps from a start to a minimum."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from ..damping import EPS, Damping
from .local import Local
from .objective import Objective
from .quadratic import Quadratic
from .verdict import OUT_OF_STEPS, Verdict, examine, is_settled

DAMPING = Damping(first=0.1, fastest_fall=0.03, rounding=0.0, bend_below=0.5)
MEMORY = 0.7  # A parameter's size fades this slowly, so that it can pass through zero at speed.
TRUST = 1  # the longest undamped step, as a multiple of each parameter's size
LONGEST = 10  # the longest damped step, likewise: a leap tends to land on a plateau
FAR_OFF = 1e3  # times the size of the data, or that much smaller


class Found(NamedTuple):
    local: Local
    steps: int
    verdict: Verdict


def search(objective: Objective, first: Local, max_steps: int, guide: Objective | None = None) -> Found:
    """From `first` to a verdict. A `guide`, with cheaper but rougher derivatives, leads most of the way."""
    local, steps = first, 0
    if guide:
        local, steps, _ = _downhill(guide, first, first, max_steps)
        local = exact if (exact := objective.near(local.x)).is_finite else local
    while True:
        local, taken, has_ended = _downhill(objective, local, first, max_steps - steps)
        steps += taken
        verdict = examine(objective, local, first) if has_ended else OUT_OF_STEPS
        if isinstance(verdict, Verdict) or steps == max_steps:
            return Found(local, steps, verdict if isinstance(verdict, Verdict) else OUT_OF_STEPS)
        local, steps = verdict, steps + 1


def _downhill(objective: Objective, local: Local, first: Local, most: int) -> tuple[Local, int, bool]:
    """Step until there is nothing to gain. Returns where it got to, in how many steps, and whether it ended.

    A change counts against its parameter's size, so the user's units do not alter the path.
    """
    sizes, damping, is_easy, before = local.sizes, None, True, 0.0
    patience = 6 + 2 * len(sizes)
    for steps in itertools.count():
        if (settled := is_settled(local, first, before)) or steps == most:
            break
        sizes, before = np.maximum(local.sizes, MEMORY * sizes), local.newton[1]
        units = _units(local, sizes)
        closer = None
        # Large residuals bend the cost in a way that JᵀJ does not see, and its steps then creep or zigzag.
        if steps >= patience and 1e-10 * local.cost < before < 0.1 * local.cost:
            curve = Quadratic(objective, local, first)
            closer = curve.way_down(curve.newton_step()) if curve.curvatures[0] > 0 else None
            if not (closer and closer.newton[1] < before / 4):
                patience = 2 * steps
        if is_easy and not closer:
            closer = _undamped(objective, local, units)
        if not closer:
            closer, new_damping = _damped(objective, local, units, damping)
            if not (closer or is_easy):
                closer = _undamped(objective, local, units)
            is_easy, damping = damping is None or new_damping <= damping, new_damping
        if not closer:
            return local, steps, True
        local = closer
    return local, steps, settled


def _units(local: Local, sizes: np.ndarray) -> np.ndarray:
    """A parameter with no size yet takes the one at which it would matter."""
    if min(sizes.tolist()) > 1e-100:
        return sizes
    return np.where(sizes > 1e-100, sizes, np.sqrt(local.cost) / np.where(local.norms > 0, local.norms, 1))


def _undamped(objective: Objective, local: Local, units: np.ndarray) -> Local | None:
    """The fit after a Gauss-Newton step, if that is short and does much as it promised."""
    step, promised = local.newton
    if not max(abs(step / units).tolist()) <= TRUST:
        return None
    closer = objective.near(local.moved(step))
    if not closer.is_finite:
        return None
    rounding = 4 * EPS * (local.cost + local.signal * local.cost**0.5)
    if promised > 100 * rounding:
        return closer if local.cost - closer.cost > 0.75 * promised else None
    # Rounding hides the last gains from the cost, but not from the gradient.
    return (
        closer if closer.cost <= local.cost + 100 * rounding and closer.newton[1] < 0.9 * promised else None
    )


def _damped(objective: Objective, local: Local, units: np.ndarray, damping: Any) -> tuple[Local | None, Any]:
    def trial(step: np.ndarray) -> tuple[float, Any]:
        if max(abs(step / units).tolist()) > LONGEST:
            return np.inf, None
        cost, values = objective.trial(local.moved(step))
        return cost, values if local.kept else None

    descent = DAMPING.descend(local, local.x, trial, damping, units)
    if descent and (closer := objective.near(local.moved(descent.step))).is_finite:
        return closer, descent.damping
    return None, damping


def rescaled(objective: Objective, local: Local) -> Local:
    """The fit with its amplitudes brought to the data's size, if it starts far too large or too small.

    Steps would otherwise spoil the other parameters, to make up for the amplitudes.
    """
    dwarfs_the_data = local.cost - local.newton[1] < local.cost / FAR_OFF**2
    if not (dwarfs_the_data or np.sqrt(local.cost) > FAR_OFF * local.signal):
        return local
    amplitudes = np.where(_linear(objective, local), local.x, 0)
    data, model = objective.trial(local.moved(-amplitudes))[0], local.squared_change(amplitudes)
    if not (data > 0 and model > 0) or 1 / FAR_OFF < (factor := np.sqrt(data / model)) < FAR_OFF:
        return local
    x = np.where(amplitudes, factor * amplitudes, local.x)
    other = objective.near(np.clip(x, *local.bounds) if local.bounds else x)
    return other if other.is_finite else local


def _linear(objective: Objective, local: Local) -> np.ndarray:
    """Parameters that the residuals are linear in, all at once: a long step does just what it promises."""
    probe = np.zeros(len(local.x))
    for i in np.flatnonzero(local.curvature):
        step = probe.copy()
        step[i] = np.copysign(np.sqrt(local.cost / (2 + i)) / local.norms[i], -local.gradient[i])
        x = local.moved(step)
        step = x - local.x
        change = local.squared_change(step)
        foretold = local.cost + 2 * local.gradient @ step + change
        if abs(objective.trial(x)[0] - foretold) < 1e-6 * change:
            probe = step
    return probe != 0
