"""The fit near one point, with the residuals taken as linear in the parameters."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

# Stretches of the residuals. Each has a row of slopes for each parameter, and then the residuals themselves.
Blocks = Iterable[np.ndarray]

WELL_CONDITIONED = 1e-10  # the least eigenvalue of the normalised JᵀJ that keeps enough digits


class Inverse(NamedTuple):
    """JᵀJ's inverse is `root @ root.T`, where it has one."""

    root: np.ndarray
    idle: np.ndarray  # its columns are directions that leave the residuals as they are

    @property
    def rank(self) -> int:
        return self.root.shape[1]


class Local:
    """`blocks` gives the Jacobian, whose columns are known to `precision`. No step crosses the `bounds`."""

    def __init__(self, x: np.ndarray, blocks: Callable[[], Blocks], precision: float, bounds: Any) -> None:
        self.x, self.blocks, self.precision, self.bounds = x, blocks, precision, bounds
        products: Any = None
        self.count = 0
        for block in blocks():
            self.kept = [] if self.count else [(block[:-1].T, block[-1], slice(None))]
            products = products + block.dot(block.T) if self.count else block.dot(block.T)
            self.count += block.shape[1]
        if self.kept:
            self.blocks = lambda: [block]
        self.matrix, self.gradient, self.cost = products[:-1, :-1], products[-1, :-1], float(products[-1, -1])
        self.curvature = self.matrix.diagonal()
        self.is_finite = math.isfinite(self.cost + sum(self.curvature.tolist()))
        self.norms = np.sqrt(self.curvature)
        self.sizes = abs(x)
        self.signal = float(self.norms.dot(self.sizes))  # the size of the terms, which decides their rounding
        self.free = None  # or, with bounds, which parameters none of them holds
        if bounds:
            (low, high), slope = bounds, self.gradient
            self.free = ~((low == high) | ((x <= low) & (slope > 0)) | ((x >= high) & (slope < 0)))
        self._triangle: Any = None
        if self.is_finite:
            self.inverse = self.inverse_for(self.free)
            along = self.gradient.dot(self.inverse.root)
            # The undamped step, and what it promises to take off the sum of squares.
            self.newton = self.inverse.root.dot(-along), float(along.dot(along))

    def inverse_for(self, free: np.ndarray | None, ridge: np.ndarray | None = None) -> Inverse:
        """For the free parameters alone, with a ridge on the diagonal."""
        matrix = self.matrix if ridge is None else self.matrix + np.diag(ridge)
        lengths = self.norms if ridge is None else np.sqrt(matrix.diagonal())
        if free is None and all(self.norms.tolist()):
            used: Any = slice(None)
        else:  # Rounding must not move what has no effect.
            used = (self.curvature > 0) & (True if free is None else free)
            matrix, lengths = matrix[used][:, used], lengths[used]
        column = lengths[:, None]
        values, vectors = np.linalg.eigh(matrix / (lengths * column))
        if not len(values) or values[0] > max(WELL_CONDITIONED, self.precision**2):
            root, idle = vectors / (np.sqrt(values) * column), vectors[:, :0]
        else:  # JᵀJ has lost half of J's digits, so go back to J.
            rows = self.triangle() if ridge is None else np.vstack([self.triangle(), np.diag(np.sqrt(ridge))])
            _, values, vectors = np.linalg.svd(
                rows[:, used] / lengths, full_matrices=len(rows) < len(lengths)
            )
            rank = (values > len(lengths) * self.precision * values[0]).sum()
            vectors = vectors.T / column
            root, idle = vectors[:, :rank] / values[:rank], vectors[:, rank:]
        if type(used) is slice:
            return Inverse(root, idle)
        units = np.eye(len(used))
        unused = ~used if free is None else ~used & free
        return Inverse(units[:, used] @ root, np.hstack([units[:, used] @ idle, units[:, unused]]))

    def triangle(self) -> np.ndarray:
        """R of J = QR."""
        if self._triangle is None:
            parts = [np.linalg.qr(block[:-1].T, "r") for block in self.blocks()]
            self._triangle = parts[0] if len(parts) == 1 else np.linalg.qr(np.vstack(parts), "r")
        return self._triangle

    def solve(self, ridge: Any, pull: np.ndarray) -> np.ndarray:
        """The damped step. A parameter stops at its bound, and the others make up for that."""
        free, step = self.free, np.zeros(len(self.x))
        if not math.isfinite(sum((ridge + pull).tolist())):
            return step + np.nan
        while True:
            root = self.inverse_for(free, ridge).root
            wanted = step - root.dot((self.gradient + pull + self.matrix.dot(step)).dot(root))
            if free is None:
                return wanted
            allowed = np.clip(wanted, self.bounds[0] - self.x, self.bounds[1] - self.x)
            if not (stopped := free & (abs(allowed) < abs(wanted))).any():
                return allowed
            free, step = free & ~stopped, np.where(stopped, allowed, step)

    def squared_change(self, step: np.ndarray) -> float:
        if self._triangle is None:
            return step.dot(self.matrix).dot(step)
        change = self._triangle @ step
        return change @ change

    def moved(self, step: np.ndarray) -> np.ndarray:
        """Where a step leads: exactly onto any bound that it reaches."""
        if not self.bounds:
            return self.x + step
        (low, high), x = self.bounds, self.x
        return np.where(step <= low - x, low, np.where(step >= high - x, high, np.clip(x + step, low, high)))
