"""A network's `LinearModel` (see `damping.py`), in two forms. `linearise` picks the smaller."""

from collections.abc import Iterable

import numpy as np

from ..autograd import Value
from ..autograd.internals.storage import array_of
from .damping import RowBlock
from .jacobian import Jacobian, check_size

MOST_KEPT = 2**17  # elements of J, which `NormalEquations` keeps only for the curvature correction


class NormalEquations:
    """Solves with JᵀJ, so its memory does not grow with the rows."""

    def __init__(self, width: int) -> None:
        self.matrix, self.gradient = np.zeros((width, width)), np.zeros(width)
        self.curvature = self.matrix.diagonal()  # a view, which follows the sums
        self.cost, self.count = 0.0, 0
        self.row_blocks: list[RowBlock] = []

    def add(self, block: np.ndarray, residuals: np.ndarray, rows: np.ndarray) -> None:
        self.matrix += block.T @ block
        self.gradient += residuals @ block
        self.cost += float(residuals @ residuals)
        self.count += len(residuals)
        is_small = self.count * len(self.matrix) <= MOST_KEPT
        self.row_blocks = [*self.row_blocks, (block, residuals, rows)] if is_small else []

    def squared_change(self, step: np.ndarray) -> float:
        return step.dot(self.matrix).dot(step)

    def solve(self, ridge: np.ndarray, extra_gradient: np.ndarray) -> np.ndarray:
        return _solve(_plus_diagonal(self.matrix.copy(), ridge), -(self.gradient + extra_gradient))

    def resolution(self, ridge: np.ndarray) -> np.ndarray:
        """For each parameter, from 0 to 1, how far the data decide it rather than the ridge."""
        return 1 - ridge * np.linalg.inv(_plus_diagonal(self.matrix.copy(), ridge)).diagonal()


class DualEquations:
    """Keeps J and solves with JJᵀ, which is the smaller when parameters outnumber residuals."""

    def __init__(self, blocks: list[RowBlock]) -> None:
        whole = blocks[0] if len(blocks) == 1 else map(np.concatenate, zip(*blocks))
        self.jacobian, self.residuals, rows = whole
        self.row_blocks: list[RowBlock] = [(self.jacobian, self.residuals, rows)]
        self.cost, self.count = float(self.residuals.dot(self.residuals)), len(self.residuals)
        self.gradient = self.residuals.dot(self.jacobian)
        self.curvature = np.einsum("ij,ij->j", self.jacobian, self.jacobian)

    def squared_change(self, step: np.ndarray) -> float:
        change = self.jacobian.dot(step)
        return change.dot(change)

    def _solve_dual(self, ridge: np.ndarray, right: np.ndarray) -> np.ndarray:
        scaled = self.jacobian / np.sqrt(ridge)
        return _solve(_plus_diagonal(scaled.dot(scaled.T), 1.0), right)

    def solve(self, ridge: np.ndarray, extra_gradient: np.ndarray) -> np.ndarray:
        dual = self._solve_dual(ridge, self.residuals - self.jacobian.dot(extra_gradient / ridge))
        return -(dual.dot(self.jacobian) + extra_gradient) / ridge

    def resolution(self, ridge: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->j", self.jacobian, self._solve_dual(ridge, self.jacobian)) / ridge


def _solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.solve(matrix, right)
    except np.linalg.LinAlgError:  # Too little damping to survive rounding. A NaN step is rejected.
        return np.full(right.shape, np.nan)


def _plus_diagonal(matrix: np.ndarray, diagonal: np.ndarray | float) -> np.ndarray:
    matrix.reshape(-1)[:: len(matrix) + 1] += diagonal  # in place, through a strided view
    return matrix


def linearise(parts: Iterable[Value], jacobian: Jacobian) -> NormalEquations | DualEquations:
    """The linear model of these recorded residuals. Only one part need exist at a time."""
    width, count = jacobian.width, 0
    normal, pending = None, []
    for part in parts:
        before, count = count, count + part.size
        check_size(min(count, width), width)
        if normal is None and count >= width:
            normal = NormalEquations(width)
        residuals = np.asarray(array_of(part), np.float64).reshape(-1)
        for block, rows in jacobian.blocks(part):
            pending.append((block, residuals[rows], rows + before))
            while normal and pending:
                normal.add(*pending.pop())
    return normal or DualEquations(pending)
