"""The cost to second order, with the part that JᵀJ leaves out. It takes two Jacobians for each parameter."""

import numpy as np

from ..damping import EPS
from .local import Local
from .objective import Objective

STEP = 1e-4  # of an axis, for differences of the gradient


class Quadratic:
    """A free parameter's axis is its size or, if less, the change that would double the residuals."""

    def __init__(self, objective: Objective, local: Local, first: Local) -> None:
        self.objective, self.local = objective, local
        sizes = np.maximum(local.sizes, first.sizes)
        lengths = np.minimum(np.sqrt(local.cost) / local.norms, np.where(sizes > 0, sizes, 1))
        axes = np.diag(np.maximum(lengths, 1e-8 * local.sizes))
        self.axes = axes if local.free is None else axes[local.free]
        matrix = np.array([self._gradient_change(axis) for axis in self.axes]) / local.cost
        matrix = np.where(np.isfinite(matrix), matrix, 0)
        self.curvatures, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
        self.directions = vectors.T @ self.axes
        self.slopes = self.directions @ local.gradient / local.cost

    def _gradient_change(self, axis: np.ndarray) -> np.ndarray:
        after, before = (self.local.moved(side * STEP * axis) for side in (1, -1))
        change = self.objective.gradient(after) - self.objective.gradient(before)
        return self.axes @ change * axis.sum() / (after - before).sum()

    def is_bowl(self) -> bool:
        """Whether it curves up in every direction, with the bottom here. A kink counts as a sharp curve."""
        return bool(self.curvatures[0] > 1e-6 and (abs(self.slopes) <= STEP * self.curvatures).all())

    def newton_step(self) -> np.ndarray:
        step = -(self.slopes / np.maximum(abs(self.curvatures), 1e-8))
        return step / max(np.linalg.norm(step), 1) @ self.directions

    def other_steps(self) -> list[np.ndarray]:
        """Both ways off a saddle, and the Gauss-Newton step in each parameter alone."""
        local = self.local
        steps = [self.directions[0], -self.directions[0]] if self.curvatures[0] < 0 else []
        return [*steps, *np.diag(-local.gradient / np.where(local.curvature > 0, local.curvature, np.inf))]

    def way_down(self, *steps: np.ndarray) -> Local | None:
        """The fit after the first of these steps, or of their fractions, that gains more than rounding."""
        local = self.local
        enough = local.cost - max(1e-12 * local.cost, 64 * EPS * local.signal * np.sqrt(local.cost))
        for share in (1, 0.1, 1e-2, 1e-3):
            for x in (local.moved(share * step) for step in steps if step.any() and np.isfinite(step).all()):
                if self.objective.trial(x)[0] < enough and (lower := self.objective.near(x)).is_finite:
                    return lower
        return None
