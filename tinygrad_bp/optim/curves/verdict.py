"""Is a point a minimum? No test here depends on the units of the data or of the parameters."""

from typing import NamedTuple

import numpy as np

from ..damping import EPS
from .local import Inverse, Local
from .objective import Objective
from .quadratic import Quadratic

ELSEWHERE = (0.3, -0.3, 3, -3, 1e-2, 30, 1e-5, 1e3)  # multiples of the parameters, for a look around


class Verdict(NamedTuple):
    reason: str
    remedy: str | None = None  # There is none for a minimum.


MINIMUM = Verdict("no step lowers the sum of squares")
ZERO = Verdict("the residuals are zero, but for rounding")
OUT_OF_STEPS = Verdict("the step limit was reached", "Start nearer, or raise max_steps.")
FLAT = Verdict(
    "the residuals do not change with the parameters here",
    "Start where the curve comes near the data, with each parameter of about the right size.",
)
STUCK = Verdict(
    "it is stuck on a slope, where the residuals are not smooth or a parameter is running away",
    "Start nearer, set bounds, or tighten the tolerances of any solver in the function.",
)


def is_settled(local: Local, first: Local, before: float) -> bool:
    """Whether the next step is too short to be worth checking. The last one promised `before`."""
    promised = local.newton[1]
    if promised > 1e-13 * max(local.cost, local.signal**2):
        return _is_multiple_root(local, first)
    shrinking = min(promised / before, 1) if before else 1  # That much of the step will be left after it.
    if promised * shrinking <= 1e-18 * local.cost and promised <= 1e-13 * local.cost:
        return True
    return bool((abs(local.newton[0]) <= 1e-12 * local.sizes).all()) or _is_multiple_root(local, first)


def _is_multiple_root(local: Local, first: Local) -> bool:
    """Towards one at zero, ever smaller steps would go on without end."""
    if local.cost > EPS**4 * first.cost or not (local.inverse.idle.size and local.curvature.all()):
        return False
    return bool((abs(local.newton[0]) <= 1e-12 * np.maximum(abs(first.x), abs(local.x))).all())


def examine(objective: Objective, local: Local, first: Local) -> Verdict | Local:
    """The verdict on a point where the steps from `first` have ended, or a lower one to go on from."""
    (step, promised), doubt = local.newton, 100 * max(local.precision, 1e-14)
    # Terms that have run away in opposite directions do not excuse a poor fit by their rounding.
    signal = min(local.signal, 1e8 * (first.signal + first.cost**0.5))
    if local.cost**0.5 <= 16 * EPS * signal or _is_multiple_root(local, first):
        return ZERO
    is_level = (
        promised <= doubt * local.cost
        or promised**0.5 <= 16 * EPS * signal
        or abs(step) @ local.norms <= doubt * signal
    )
    is_determined = not local.inverse.idle.size
    # The slope is level at a saddle too. Steps lead there only if symmetry keeps a parameter where it was.
    has_moved = abs(local.x - first.x) * local.norms > 1e-8 * np.sqrt(local.cost)
    if is_level and is_determined and (has_moved if local.free is None else has_moved[local.free]).all():
        return MINIMUM
    curve = Quadratic(objective, local, first)
    if lower := curve.way_down(curve.newton_step(), *curve.other_steps()):
        return lower
    if curve.is_bowl():
        return MINIMUM
    if not local.curvature.any():
        return FLAT
    if is_level and (is_determined or not _matters_elsewhere(objective, local, first)):
        return MINIMUM
    if is_determined:
        return STUCK
    names = np.array(objective.residuals.function.parameters.names)[undetermined(local, local.inverse)]
    return Verdict(
        f"it is on a plateau, where the residuals do not change with the parameters {', '.join(names[:6])}",
        "Start nearer, set bounds, or use a model with fewer terms.",
    )


def undetermined(local: Local, inverse: Inverse) -> np.ndarray:
    """Which parameters can change, alone or with others, and leave the fit as it is."""
    shares = inverse.idle * np.where(local.norms > 0, local.norms, 1)[:, None]
    return (shares**2).sum(1) > 1e-8


def _matters_elsewhere(objective: Objective, local: Local, first: Local) -> bool:
    """Whether the idle directions are a plateau's. Those of a + b or a·b are idle everywhere."""
    free = np.ones(len(local.x), bool) if local.free is None else local.free
    sizes = np.where(local.x != 0, local.x, 1) * (1 + np.cos(np.arange(len(free))) / 4)
    trials = [(free, np.where(free, first.x, local.x))]
    alone = [np.arange(len(free)) == i for i in np.flatnonzero(undetermined(local, local.inverse))[:4]]
    trials += [(some, np.where(some, k * sizes, local.x)) for some in (free, *alone) for k in ELSEWHERE]
    for moved, point in trials:
        try:
            other = objective.near(np.clip(point, *local.bounds) if local.bounds else point)
        except Exception:  # The function was never meant for such parameters.
            continue
        other.precision *= 100  # A direction must matter beyond doubt.
        if other.is_finite and other.inverse_for(local.free).rank > local.inverse.rank:
            return True
        if not local.curvature[moved].any():
            acts_by_jumps = abs(other.cost - local.cost) > 1e-6 * local.cost  # as a threshold does
            frees_another = other.is_finite and other.free is not None and (other.newton[0][~free] != 0).any()
            if acts_by_jumps or (frees_another and other.newton[1] > 1e-6 * local.cost):
                return True
    return False
