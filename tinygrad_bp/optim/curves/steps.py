"""How far a curve fit may step, and in which units. No rule depends on the user's own units.

The rules serve one fit, and many at once: every array then has a last axis for the fits.
"""

from typing import Protocol

import numpy as np

from ...autograd.base.types import Operand
from ..damping import EPS, DampingOptions
from .local import Linearisation, dot, every, replace_zeros

DAMPING = DampingOptions(initial=0.01, fastest_fall=0.03, rounding=0.0, correct_below=0.5)
LONGEST_DAMPED = 3  # step, as a multiple of each parameter's size: a longer one tends to land on a plateau
LARGEST_UNIT = 10  # as a multiple of the smallest, with each in its parameter's reaches
FAR_OFF = 1e3  # times the size of the data, or that much smaller


class HasCost(Protocol):
    def evaluate(self, x: np.ndarray) -> tuple[Operand, np.ndarray]:
        """The cost, and the residuals whose squares it sums."""


def steps_before_newton(local: Linearisation) -> int:
    """A fit that takes more is creeping, and may repay the cost of second derivatives."""
    return 6 + 2 * len(local.x)


def sizes_at(local: Linearisation, last: np.ndarray) -> np.ndarray:
    """Each parameter's size. It stops shrinking at its reach, or the parameter could never cross zero."""
    return replace_zeros(np.maximum(local.sizes, np.minimum(last, local.reach)), local.reach)


def damping_units(local: Linearisation, sizes: np.ndarray, is_linear: np.ndarray) -> np.ndarray:
    """The changes that are damped alike: each parameter's size, where that tells how far it may go.

    It does not for an amplitude, which the linear model predicts at any distance. Nor for a position far from
    zero, whose size dwarfs its reach and would leave all the other parameters frozen.
    """
    reach = local.reach
    least_size = np.maximum((sizes / reach).min(0), 1)  # in reaches
    units = np.minimum(sizes, LARGEST_UNIT * least_size * reach)
    return np.where(is_linear, np.maximum(units, reach), units)


def first_damping(local: Linearisation, units: np.ndarray, is_linear: np.ndarray) -> Operand:
    """In proportion to the curvature of the nonlinear parameters, since only they need damping."""
    curvatures = local.curvature * units**2
    nonlinear = np.where(is_linear, 0, curvatures).max(0)
    return DAMPING.initial * np.where(nonlinear > 0, nonlinear, curvatures.max(0))


def may_go_undamped(local: Linearisation, sizes: np.ndarray) -> Operand:
    """Whether the Gauss-Newton step is no longer than the sizes, and within the bounds."""
    step = local.gauss_newton_step
    is_short = abs(step) <= sizes
    if local.bounds:
        is_short &= (local.bounds[0] <= local.x + step) & (local.x + step <= local.bounds[1])
    return every(is_short)


def may_go_damped(step: np.ndarray, sizes: np.ndarray, units: np.ndarray) -> Operand:
    return every(abs(step) <= LONGEST_DAMPED * np.maximum(sizes, units))


def gains_as_predicted(local: Linearisation, lower: Linearisation) -> Operand:
    """Whether to keep the Gauss-Newton step that led from `local` to `lower`."""
    predicted = local.predicted_gain
    rounding = 400 * EPS * (local.cost + local.term_size * local.cost**0.5)
    by_cost = (predicted > rounding) & (local.cost - lower.cost > 0.75 * predicted)
    # Rounding hides the last gains from the cost, but not from the gradient.
    is_hidden = (predicted <= rounding) & (lower.cost <= local.cost + rounding)
    return by_cost | (is_hidden & (lower.predicted_gain < 0.9 * predicted))


def small_amplitudes(objective: HasCost, start: Linearisation) -> np.ndarray:
    """The linear parameters that are smaller than their reach, so that their size would hold them back."""
    return _linear_parameters(objective, start, among=start.sizes < start.reach)


def _linear_parameters(objective: HasCost, local: Linearisation, among: np.ndarray) -> np.ndarray:
    """Parameters that the residuals are linear in, all at once: a long step does just what is predicted."""
    probe, downhill = np.zeros(local.x.shape), np.copysign(local.reach, -local.gradient)
    among = among & (local.x != 0) & (local.curvature > 0)
    for i in np.flatnonzero(among.reshape(len(among), -1).any(1)):
        step = probe.copy()
        step[i] = np.where(among[i], downhill[i] / np.sqrt(2 + i), 0)
        x = local.moved(step)
        step = x - local.x
        change = local.squared_change(step)
        predicted = local.cost + 2 * dot(local.gradient, step) + change
        probe = np.where(abs(objective.evaluate(x)[0] - predicted) < 1e-6 * change, step, probe)
    return probe != 0


def may_be_far_off(local: Linearisation) -> Operand:
    """Whether the curve seems far too large or too small for the data."""
    dwarfs_the_data = local.cost - local.predicted_gain < local.cost / FAR_OFF**2
    return dwarfs_the_data | (local.cost**0.5 > FAR_OFF * local.term_size)


def with_amplitudes_rescaled(objective: HasCost, local: Linearisation) -> np.ndarray:
    """The parameters with their amplitudes brought to the data's size, if they are far from it.

    Steps would otherwise spoil the other parameters, to make up for the amplitudes.
    """
    amplitudes = np.where(_linear_parameters(objective, local, among=local.x != 0), local.x, 0)
    factor = np.sqrt(objective.evaluate(local.moved(-amplitudes))[0] / local.squared_change(amplitudes))
    is_far_off = np.isfinite(factor) & ((factor <= 1 / FAR_OFF) | (factor >= FAR_OFF))
    return local.clipped(np.where(is_far_off & (amplitudes != 0), factor * amplitudes, local.x))
