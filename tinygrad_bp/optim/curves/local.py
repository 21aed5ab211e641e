"""The linear model of a curve fit at one point: JᵀJ, its inverse, and the steps that follow within bounds."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ...autograd.base.types import Operand
from ..damping import RowBlock
from .parameters import Bounds

# The residuals in batches. Each block is Jᵀ, with a row for each parameter, and then a row of the residuals.
Blocks = Iterable[np.ndarray]

WELL_CONDITIONED = 1e-10  # the least eigenvalue of the normalised JᵀJ that keeps enough digits
TOWARDS_BOUND = 0.4  # the part of the way to a bound that one step may go
NEAR_BOUND = 0.01  # of a parameter's reach: from here, a step may land on the bound


def dot(a: np.ndarray, b: np.ndarray) -> Operand:
    """Over the parameters, for one fit or for many."""
    return a.dot(b) if a.ndim == 1 else np.einsum("if,if->f", a, b)


def every(mask: np.ndarray) -> Operand:
    """Likewise. A list is quicker than NumPy for one fit's few numbers."""
    return all(mask.tolist()) if mask.ndim == 1 else mask.all(0)


def replace_zeros(array: np.ndarray, otherwise: Operand) -> np.ndarray:
    return array if np.count_nonzero(array) == array.size else np.where(array != 0, array, otherwise)


class Inverse(NamedTuple):
    """JᵀJ's inverse is `root @ root.T`, where it has one."""

    root: np.ndarray
    null_space: np.ndarray  # Its columns are directions that leave the residuals as they are.

    @property
    def rank(self) -> int:
        return self.root.shape[1]


class Linearisation:
    """The residuals near `x`, from `products`: JᵀJ, Jᵀr and rᵀr in one matrix.

    For many fits at once, every array has a last axis for the fits.
    """

    gauss_newton_step: np.ndarray
    predicted_gain: Operand  # what that step should take off the cost
    is_determined: Operand  # whether J has full rank in the free parameters
    last_predicted_gain: Operand = np.float64(0)  # of the point before, if that shows the rate of convergence

    def __init__(self, x: np.ndarray, products: np.ndarray, precision: float, bounds: Bounds | None) -> None:
        self.x, self.precision, self.bounds = x, precision, bounds
        self.matrix, self.gradient, self.cost = products[:-1, :-1], products[-1, :-1], products[-1, -1]
        self.curvature = self.matrix.diagonal().T
        self.norms = np.sqrt(self.curvature)  # of J's columns
        self.sizes = abs(x)
        # The change in each parameter that would alter the residuals by their own size.
        self.reach = self.cost**0.5 / replace_zeros(self.norms, 1.0)
        # The size of the formula's terms, which decides the rounding error of the residuals.
        self.term_size = dot(self.norms, self.sizes)
        self.is_finite = self.cost + self.term_size < np.inf
        self.free = None  # or, with bounds, a mask of the parameters that no bound holds back
        if bounds:
            (low, high), gradient = bounds, self.gradient
            self.free = ~((low == high) | ((x <= low) & (gradient > 0)) | ((x >= high) & (gradient < 0)))

    def squared_change(self, step: np.ndarray) -> Operand:
        return np.einsum("i...,ij...,j...->...", step, self.matrix, step)

    def shortened(self, step: np.ndarray) -> np.ndarray:
        """A step that nears the bounds by degrees, as an amplitude at 0 would switch off its whole term."""
        if not self.bounds:
            return step
        near, gaps = NEAR_BOUND * self.reach, [bound - self.x for bound in self.bounds]
        return np.clip(step, *(np.where(abs(gap) > near, TOWARDS_BOUND * gap, gap) for gap in gaps))

    def clipped(self, x: np.ndarray) -> np.ndarray:
        """The nearest point within the bounds."""
        return np.clip(x, *self.bounds) if self.bounds else x

    def moved(self, step: np.ndarray) -> np.ndarray:
        """Where a step leads: exactly onto any bound that it reaches."""
        if not self.bounds:
            return self.x + step
        (low, high), x = self.bounds, self.x
        return np.where(step <= low - x, low, np.where(step >= high - x, high, self.clipped(x + step)))


class LocalModel(Linearisation):
    """A `damping.LinearModel` at `x`. `blocks()` gives the Jacobian, with a relative error of `precision`."""

    def __init__(
        self, x: np.ndarray, blocks: Callable[[], Blocks], precision: float, bounds: Bounds | None
    ) -> None:
        self.blocks = blocks
        self.row_blocks: list[RowBlock] = []
        self._r_factor: np.ndarray | None = None
        remaining = iter(blocks())
        first = next(remaining)
        products, is_only_block = first.dot(first.T), True
        for block in remaining:
            products, is_only_block = products + block.dot(block.T), False
        if is_only_block:
            self.blocks = lambda: [first]
            self.row_blocks = [(first[:-1].T, first[-1], slice(None))]
        super().__init__(x, products, precision, bounds)
        if self.is_finite:
            self.inverse = self.inverse_for(self.free)
            along = self.gradient.dot(self.inverse.root)
            self.gauss_newton_step = self.inverse.root.dot(-along)
            self.predicted_gain = along.dot(along)
            self.is_determined = np.bool_(not self.inverse.null_space.size)

    def inverse_for(self, free: np.ndarray | None, ridge: np.ndarray | None = None) -> Inverse:
        """The inverse of JᵀJ + diag(ridge), for the free parameters alone."""
        matrix = self.matrix if ridge is None else self.matrix + np.diag(ridge)
        lengths = self.norms if ridge is None else np.sqrt(matrix.diagonal())
        if free is None and all(self.norms.tolist()):
            used: Any = slice(None)
        else:  # Rounding must not move what has no effect.
            used = self.curvature > 0
            if free is not None:
                used &= free
            matrix, lengths = matrix[used][:, used], lengths[used]
        column = lengths[:, None]
        spectrum, vectors = np.linalg.eigh(matrix / (lengths * column))
        if not len(spectrum) or spectrum[0] > max(WELL_CONDITIONED, self.precision**2):
            root, null_space = vectors / (np.sqrt(spectrum) * column), vectors[:, :0]
        else:  # JᵀJ has lost half of J's digits, so go back to J.
            rows = self.r_factor() if ridge is None else np.vstack([self.r_factor(), np.diag(np.sqrt(ridge))])
            _, spectrum, vectors = np.linalg.svd(
                rows[:, used] / lengths, full_matrices=len(rows) < len(lengths)
            )
            rank = (spectrum > len(lengths) * self.precision * spectrum[0]).sum()
            vectors = vectors.T / column
            root, null_space = vectors[:, :rank] / spectrum[:rank], vectors[:, rank:]
        if type(used) is slice:
            return Inverse(root, null_space)
        identity = np.eye(len(used))
        unused = ~used if free is None else ~used & free
        return Inverse(
            identity[:, used] @ root, np.hstack([identity[:, used] @ null_space, identity[:, unused]])
        )

    def r_factor(self) -> np.ndarray:
        """R of J = QR."""
        if self._r_factor is None:
            parts = [np.linalg.qr(block[:-1].T, "r") for block in self.blocks()]
            self._r_factor = np.asarray(parts[0] if len(parts) == 1 else np.linalg.qr(np.vstack(parts), "r"))
        return self._r_factor

    def solve(self, ridge: np.ndarray, extra_gradient: np.ndarray) -> np.ndarray:
        """The damped step."""
        if not math.isfinite(sum((ridge + extra_gradient).tolist())):
            return self.x * np.nan
        root = self.inverse_for(self.free, ridge).root
        return self.shortened(-root.dot((self.gradient + extra_gradient).dot(root)))

    def squared_change(self, step: np.ndarray) -> float:
        if self._r_factor is None:
            return step.dot(self.matrix).dot(step)
        change = self._r_factor @ step
        return change @ change
