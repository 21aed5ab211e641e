"""Decides whether a curve fit has reached a minimum, or a saddle, a plateau or a kink.

No test here depends on the units of the data or of the parameters. Those that take a `Linearisation` also
serve many fits at once.
"""

from typing import NamedTuple

import numpy as np

from ...autograd.base.types import Operand
from ..damping import EPS
from .derivatives import Derivatives
from .local import Inverse, Linearisation, LocalModel, dot, every
from .objective import Objective

ELSEWHERE = (0.3, -0.3, 3, -3, 1e-2, 30, 1e-5, 1e3)  # multiples of the parameters, to probe a plateau
HESSIAN_STEP = 1e-4  # of an axis, for differences of the gradient


class Verdict(NamedTuple):
    reason: str
    remedy: str | None = None  # There is none for a minimum.

    @property
    def converged(self) -> bool:
        return self.remedy is None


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
NOISY = Verdict(
    "the function is too noisy to differentiate, so the errors are wrong",
    "Tighten the tolerances of any solver in it, as with rtol=1e-8 and atol=1e-10 in solve_ivp.",
)


def step_is_negligible(local: Linearisation) -> Operand:
    """Whether the next step is too short to be worth checking."""
    predicted, cost = local.predicted_gain, local.cost
    is_small = (predicted <= 1e-13 * cost) | (predicted <= 1e-13 * local.term_size**2)
    if np.count_nonzero(is_small):
        rate = np.fmin(predicted / local.last_predicted_gain, 1)  # The gain falls by this factor each step.
        gains_nothing = (predicted * rate <= 1e-18 * cost) & (predicted <= 1e-13 * cost)
        is_small &= gains_nothing | every(abs(local.gauss_newton_step) <= 1e-12 * local.sizes)
    return is_small


def last_step(local: Linearisation) -> np.ndarray:
    """Where a converged fit ends: a step too short to be checked still adds digits."""
    step = local.gauss_newton_step
    is_short = (local.predicted_gain <= 1e-13 * local.cost) & every(abs(step) <= 1e-3 * local.sizes)
    return np.where(is_short, local.moved(step), local.x)


def is_multiple_root(local: Linearisation, start: Linearisation) -> bool:
    """Whether the residuals are zero where J is singular. Ever smaller steps would go on without end."""
    if local.is_determined or not local.curvature.all():
        return False
    if first_order_tests(local, start)[0]:
        return True
    # Towards a root at the origin the terms shrink too, and so does their rounding.
    has_arrived = (abs(local.gauss_newton_step) <= 1e-12 * np.maximum(start.sizes, local.sizes)).all()
    return bool(has_arrived and local.cost <= EPS**4 * start.cost)


def first_order_tests(local: Linearisation, start: Linearisation) -> tuple[Operand, Operand, Operand]:
    """Whether the residuals are zero; whether the cost is stationary; and whether that proves a minimum."""
    predicted, tolerance = local.predicted_gain, 100 * max(local.precision, 1e-14)
    # Terms that have run away in opposite directions do not excuse a poor fit by their rounding.
    term_size = np.minimum(local.term_size, 1e8 * (start.term_size + start.cost**0.5))
    is_stationary = (
        (predicted <= tolerance * local.cost)
        | (predicted**0.5 <= 16 * EPS * term_size)
        | (dot(abs(local.gauss_newton_step), local.norms) <= tolerance * term_size)
    )
    # The gradient is zero at a saddle too. Steps lead there only if symmetry keeps a parameter where it was.
    has_moved = abs(local.x - start.x) * local.norms > 1e-8 * local.cost**0.5
    if local.free is not None:
        has_moved |= ~local.free
    is_minimum = is_stationary & local.is_determined & every(has_moved)
    return local.cost**0.5 <= 16 * EPS * term_size, is_stationary, is_minimum


def examine(objective: Objective, local: LocalModel, start: LocalModel) -> Verdict | LocalModel:
    """The verdict on a point where the steps from `start` have ended, or a lower point to go on from."""
    is_zero, is_stationary, is_minimum = first_order_tests(local, start)
    if is_zero or is_multiple_root(local, start):
        return ZERO
    if is_minimum:
        return MINIMUM
    quadratic = QuadraticModel(objective, local, start)
    if lower := quadratic.try_steps(quadratic.newton_step(), *quadratic.other_steps()):
        return lower
    if quadratic.is_minimum():
        return MINIMUM
    if not local.curvature.any():
        return FLAT
    if is_stationary and (local.is_determined or not _matters_elsewhere(objective, local, start)):
        return MINIMUM
    if local.is_determined:
        return STUCK
    names = np.array(objective.parameters.names)[undetermined(local, local.inverse)]
    return Verdict(
        f"it is on a plateau, where the residuals do not change with the parameters {', '.join(names[:6])}",
        "Start nearer, set bounds, or use a model with fewer terms.",
    )


def is_too_noisy(method: Derivatives, local: LocalModel) -> bool:
    """Whether finite differences change with the length of their steps, by enough to alter the errors."""
    x, residuals = local.x, method.residuals(local.x)
    if len(residuals) <= len(x) or not local.inverse.rank:
        return False
    changes = []
    for axis, reach, usual in zip(np.eye(len(x)), local.reach, method.differences(x)):
        # The errors rest on the slopes over about one standard error, where a solver's noise averages out.
        step = np.clip(0.3 * reach / np.sqrt(len(residuals)), 2 * usual.step, 1e3 * usual.step) * axis
        after, before = local.moved(step), local.moved(-step)
        secant = (method.residuals(after) - method.residuals(before)) / (after - before).sum()
        changes.append(np.where(np.isfinite(secant), secant - usual.derivative, 0))
    return bool(np.linalg.norm(local.inverse.root.T @ changes, 2) > 0.2)


def undetermined(local: LocalModel, inverse: Inverse) -> np.ndarray:
    """Which parameters can change, alone or with others, and leave the fit as it is."""
    components = inverse.null_space * np.where(local.norms > 0, local.norms, 1)[:, None]
    return (components**2).sum(1) > 1e-8


def _matters_elsewhere(objective: Objective, local: LocalModel, start: LocalModel) -> bool:
    """Whether the null space is a plateau's. That of a + b or a·b has no effect anywhere."""
    free = np.ones(len(local.x), bool) if local.free is None else local.free
    sizes = np.where(local.x != 0, local.x, 1) * (1 + np.cos(np.arange(len(free))) / 4)
    trials = [(free, np.where(free, start.x, local.x))]
    alone = [np.arange(len(free)) == i for i in np.flatnonzero(undetermined(local, local.inverse))[:4]]
    trials += [(some, np.where(some, k * sizes, local.x)) for some in (free, *alone) for k in ELSEWHERE]
    for moved, point in trials:
        try:
            other = objective.linearise(local.clipped(point))
        except Exception:  # The function was never meant for such parameters.
            continue
        other.precision *= 100  # A direction must clearly matter.
        if other.is_finite and other.inverse_for(local.free).rank > local.inverse.rank:
            return True
        if not local.curvature[moved].any():
            acts_by_jumps = abs(other.cost - local.cost) > 1e-6 * local.cost  # as a threshold does
            frees_another = (
                other.is_finite and other.free is not None and (other.gauss_newton_step[~free] != 0).any()
            )
            if acts_by_jumps or (frees_another and other.predicted_gain > 1e-6 * local.cost):
                return True
    return False


class QuadraticModel:
    """The cost to second order, with the part that JᵀJ leaves out. It takes two Jacobians for each parameter.

    A free parameter's axis is its size or, if less, the change that would double the residuals.
    """

    def __init__(self, objective: Objective, local: LocalModel, start: LocalModel) -> None:
        self.objective, self.local = objective, local
        sizes = np.maximum(local.sizes, start.sizes)
        lengths = np.minimum(np.sqrt(local.cost) / local.norms, np.where(sizes > 0, sizes, 1))
        axes = np.diag(np.maximum(lengths, 1e-8 * local.sizes))
        self.axes = axes if local.free is None else axes[local.free]
        hessian = np.array([self._gradient_change(axis) for axis in self.axes]) / local.cost
        hessian = np.where(np.isfinite(hessian), hessian, 0)
        self.curvatures, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
        self.directions = vectors.T @ self.axes
        self.gradient = self.directions @ local.gradient / local.cost

    def _gradient_change(self, axis: np.ndarray) -> np.ndarray:
        after, before = (self.local.moved(side * HESSIAN_STEP * axis) for side in (1, -1))
        change = self.objective.gradient(after) - self.objective.gradient(before)
        return self.axes @ change * axis.sum() / (after - before).sum()

    def is_minimum(self) -> bool:
        """Whether it curves up in every direction, with the bottom here. A kink counts as a sharp curve."""
        return bool(
            self.curvatures[0] > 1e-6 and (abs(self.gradient) <= HESSIAN_STEP * self.curvatures).all()
        )

    def newton_step(self) -> np.ndarray:
        step = -(self.gradient / np.maximum(abs(self.curvatures), 1e-8))
        return step / max(np.linalg.norm(step), 1) @ self.directions

    def other_steps(self) -> list[np.ndarray]:
        """Both directions off a saddle, and the Gauss-Newton step in each parameter alone."""
        local = self.local
        steps = [self.directions[0], -self.directions[0]] if self.curvatures[0] < 0 else []
        return [*steps, *np.diag(-local.gradient / np.where(local.curvature > 0, local.curvature, np.inf))]

    def try_steps(self, *steps: np.ndarray) -> LocalModel | None:
        """The model after the first of these steps, or of their fractions, that gains more than rounding."""
        local = self.local
        enough = local.cost - max(1e-12 * local.cost, 64 * EPS * local.term_size * np.sqrt(local.cost))
        usable = [step for step in steps if step.any() and np.isfinite(step).all()]
        for fraction in (1, 0.1, 1e-2, 1e-3):
            for step in usable:
                x = local.moved(fraction * step)
                if (
                    self.objective.evaluate(x)[0] < enough
                    and (lower := self.objective.linearise(x)).is_finite
                ):
                    return lower
        return None
