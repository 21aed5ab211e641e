"""Many curve fits that take their steps together, by the rules in `steps`, `damping` and `convergence`.

The fits lie along the last axis of each array, so one NumPy call does one small sum for all of them. Only the
common steps are taken here. A fit that needs more, such as second derivatives, is finished on its own.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..damping import EPS, FIRST_GROWTH, TINY, after_failure, after_success, is_small_correction
from . import steps as rules
from .convergence import step_is_negligible
from .derivatives import TracedDerivatives
from .local import WELL_CONDITIONED, Linearisation
from .losses import RobustLoss
from .parameters import Bounds
from .runners import MappedRunner

FEWEST_TOGETHER = 5  # Fewer slow fits than this are quicker one at a time.


class Models(Linearisation):
    """The linear models of many fits. One whose JᵀJ is singular, or nearly, predicts a gain of NaN."""

    def inverse_root(self, free: np.ndarray | None, ridge: np.ndarray | float = 0.0) -> np.ndarray:
        """As `LocalModel.inverse_for`, by Cholesky's method. It is NaN where that would lose digits."""
        n, used = len(self.x), self.curvature > 0
        if free is not None:
            used &= free
        diagonal = np.arange(n)
        matrix = self.matrix.copy() if used.all() else self.matrix * (used & used[:, None])
        matrix[diagonal, diagonal] = lengths = np.where(used, self.curvature + ridge, 1)
        root = np.zeros(matrix.shape)
        root[diagonal, diagonal] = used
        for k in range(n):  # Make the later columns orthogonal to column k, as measured by the matrix.
            pivot = np.sqrt(matrix[k, k])
            row, column = matrix[k, k + 1 :] / pivot, root[: k + 1, k]
            column /= pivot
            matrix[k + 1 :, k + 1 :] -= row * row[:, None]
            root[: k + 1, k + 1 :] -= row * column[:, None]
        root[..., ~(np.einsum("ijf,ijf,if->f", root, root, lengths) < 1 / WELL_CONDITIONED)] = np.nan
        return root

    def solve_undamped(self) -> Self:
        root = self.inverse_root(self.free)
        self.gauss_newton_step, self.predicted_gain = _step_and_gain(root, self.gradient)
        has_effect = self.curvature > 0 if self.free is None else (self.curvature > 0) | ~self.free
        self.is_determined = np.isfinite(self.predicted_gain) & has_effect.all(0)
        self.last_predicted_gain = np.zeros_like(self.cost)
        return self

    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in vars(self).items() if isinstance(array, np.ndarray)}

    def __getitem__(self, fits: np.ndarray) -> Self:
        some = copy.copy(self)
        vars(some).update({name: array.take(fits, -1) for name, array in self._arrays().items()})
        return some

    def __setitem__(self, fits: np.ndarray, others: Self) -> None:
        for name, array in self._arrays().items():
            array[..., fits] = getattr(others, name)


def _step_and_gain(root: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The step for an inverse of `root @ root.T`, and the gain that it predicts if that has no ridge."""
    along = np.einsum("ijf,if->jf", root, gradient)
    return -np.einsum("ijf,jf->if", root, along), np.einsum("jf,jf->f", along, along)


@dataclass
class Objectives:
    """The `Objective` of each of some items. Here the items' axis is the first."""

    runner: MappedRunner
    bounds: Bounds | None  # as columns
    data: list[np.ndarray]
    weights: np.ndarray | None  # 1 / sigma
    rows: np.ndarray  # which of the data's and the weights' rows
    loss: RobustLoss | None = None

    def __getitem__(self, fits: np.ndarray) -> "Objectives":
        loss = self.loss[fits] if self.loss else None
        return Objectives(self.runner, self.bounds, self.data, self.weights, self.rows[fits], loss)

    def blocks(self, x: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """A few fits at a time, so that their Jacobians stay in the processor's cache."""
        for first in range(0, len(self.rows), self.runner.height):
            fits = slice(first, first + self.runner.height)
            rows = self.rows[fits]
            blocks = self.runner.blocks(x.T[fits], *(table.take(rows, 0) for table in self.data))
            if self.weights is not None:
                weights = self.weights[rows][:, None]
                blocks = blocks * weights if weights.all() else np.where(weights > 0, blocks * weights, 0)
            yield fits, self.loss[fits].transform_block(blocks) if self.loss else blocks

    def evaluate(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residuals = np.concatenate([blocks[:, -1].copy() for _, blocks in self.blocks(x)])
        return np.einsum("fi,fi->f", residuals, residuals), residuals

    def linearise(self, x: np.ndarray) -> Models:
        products = np.empty((len(x) + 1, len(x) + 1, len(self.rows)))
        for fits, blocks in self.blocks(x):
            # BLAS takes longer over a small matrix times its own transpose than over these two products.
            products[:, :-1, fits] = (blocks[:, :-1] @ blocks.transpose(0, 2, 1)).T
            products[-1, -1, fits] = np.einsum("fi,fi->f", blocks[:, -1], blocks[:, -1])
        models = Models(x.copy(), products, TracedDerivatives.precision, self.bounds)
        if (np.isfinite(models.cost) & ~models.is_finite).any() and self.runner.make_nan_safe():
            return self.linearise(x)
        models.curvature = models.curvature.copy()  # A diagonal cannot be written to.
        return models.solve_undamped()

    def curvature_gradient(self, local: Models, step: np.ndarray) -> np.ndarray:
        """Jᵀ times the linear model's error at `step`. Solving again with it follows a curved valley."""
        residuals = self.evaluate(local.moved(step))[1]
        parts = [(blocks[:, :-1] @ residuals[fits, :, None])[..., 0] for fits, blocks in self.blocks(local.x)]
        return np.concatenate(parts).T - local.gradient - np.einsum("ijf,jf->if", local.matrix, step)


class Descent:
    """`search._descend` for many fits. In each round, each fit that has not ended tries one step.

    The arrays hold only the fits that are still going, and `fits` has their numbers.
    """

    def __init__(
        self, objectives: Objectives, local: Models, is_linear: np.ndarray, max_steps: np.ndarray
    ) -> None:
        count = len(max_steps)
        self.objectives, self.local, self.fits = objectives, local, np.arange(count)
        self.is_linear, self.max_steps, self.sizes = is_linear, max_steps, local.sizes
        self.damping, self.growth = np.full(count, np.nan), np.full(count, FIRST_GROWTH)
        self.last_damping = self.damping.copy()  # after the last damped step that was taken
        self.undamped_first = np.ones(count, bool)  # as long as the damping is not rising
        self.has_failed = np.zeros(count, bool)  # in the last round
        self.is_retrying = np.zeros(count, bool)  # undamped, after a damped step was lost in rounding
        self.is_stuck = ~local.is_finite

    def run(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each fit ends, and after how many steps."""
        x, steps = self.local.x.copy(), np.zeros(len(self.fits), int)
        while True:
            has_ended = self.is_stuck | (steps[self.fits] >= self.max_steps)
            going = np.flatnonzero(~(has_ended | step_is_negligible(self.local)))
            x[:, self.fits] = self.local.x
            are_slow = (steps[self.fits[going]] >= rules.steps_before_newton(self.local)).all()
            if len(going) < FEWEST_TOGETHER and are_slow:
                return x, steps
            if len(going) < len(self.fits):
                self._keep(going)
            self._try_steps()
            steps[self.fits] += ~self.has_failed

    def _keep(self, going: np.ndarray) -> None:
        """Drop the other fits from every attribute."""
        for name, item in vars(self).items():
            setattr(self, name, item.take(going, -1) if isinstance(item, np.ndarray) else item[going])

    def _try_steps(self) -> None:
        local = self.local
        self.sizes = rules.sizes_at(local, self.sizes)
        tries_undamped = self.undamped_first & (self.is_retrying | ~self.has_failed)
        is_undamped = tries_undamped & rules.may_go_undamped(local, self.sizes)
        damped, step = np.flatnonzero(~is_undamped), local.gauss_newton_step.copy()
        trial = _DampedTrial(
            local[damped], self.sizes[:, damped], self.is_linear[:, damped], self.damping[damped]
        )
        step[:, damped] = trial.step
        lower = self.objectives.linearise(local.moved(step))
        trial.correct(self.objectives[damped], lower, damped)

        is_better, gain = rules.gains_as_predicted(local, lower), trial.local.cost - lower.cost[damped]
        is_better[damped] = trial.is_allowed & (gain > 0)
        is_better &= lower.is_finite
        self._update_damping(damped, trial, is_better[damped], gain)
        lower.last_predicted_gain[:] = local.predicted_gain
        failed = np.flatnonzero(~is_better)
        lower[failed] = local[failed]
        self.local, self.has_failed = lower, ~is_better

    def _update_damping(
        self, damped: np.ndarray, trial: "_DampedTrial", succeeded: np.ndarray, gain: np.ndarray
    ) -> None:
        lowered = after_success(trial.damping, gain / trial.predicted, rules.DAMPING)
        raised, growth = after_failure(trial.damping, self.growth[damped])
        self.damping[damped] = np.where(succeeded, lowered, raised)
        self.growth[damped] = np.where(succeeded, FIRST_GROWTH, growth)
        taken, lost = damped[succeeded], damped[trial.is_lost]
        self.undamped_first[taken] = ~(self.damping[taken] > self.last_damping[taken])
        self.last_damping[taken] = self.damping[taken]
        # Where rounding hides what damped steps gain, an undamped one has the last word.
        self.is_stuck[lost], self.undamped_first[lost] = self.undamped_first[lost], True
        self.is_retrying[:] = False
        self.is_retrying[lost] = True


class _DampedTrial:
    """One try of `damping.damped_step` for each of some fits. A `damping` of NaN is a fit's first."""

    def __init__(self, local: Models, sizes: np.ndarray, is_linear: np.ndarray, damping: np.ndarray) -> None:
        units = rules.damping_units(local, sizes, is_linear)
        damping = np.where(np.isnan(damping), rules.first_damping(local, units, is_linear), damping)
        self.local, self.damping, self.diagonal = local, np.maximum(damping, TINY), units**-2
        self.root = local.inverse_root(local.free, self.damping * self.diagonal)
        step = local.shortened(_step_and_gain(self.root, local.gradient)[0])
        self.predicted = -2 * (step * local.gradient).sum(0) - local.squared_change(step)
        self.is_lost = ~(abs(self.predicted) > EPS * local.cost) | (local.x + step == local.x).all(0)
        self.is_allowed = ~self.is_lost & (self.predicted > 0) & rules.may_go_damped(step, sizes, units)
        self.step = np.where(self.is_allowed, step, 0)

    def correct(self, objectives: Objectives, lower: Models, places: np.ndarray) -> None:
        """Correct the steps that gained little for curvature, and put their new models in `lower`."""
        gain = self.local.cost - lower.cost[places]
        poor = np.flatnonzero(self.is_allowed & (gain <= rules.DAMPING.correct_below * self.predicted))
        if not len(poor):
            return
        local, step = self.local[poor], self.step[:, poor]
        gradient = local.gradient + objectives[poor].curvature_gradient(local, step)
        corrected = local.shortened(_step_and_gain(self.root[..., poor], gradient)[0])
        small = np.flatnonzero(is_small_correction(step, corrected, self.diagonal[:, poor]))
        if len(small):
            lower[places[poor[small]]] = objectives[poor[small]].linearise(local.moved(corrected)[:, small])
