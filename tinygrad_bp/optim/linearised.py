"""Residuals treated as linear in the parameters, in the two forms that a damped step can be solved in."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from ..autograd import Value
from ..autograd.internals.storage import array_of
from .jacobian import Jacobian, check_size

Kept = tuple[np.ndarray, np.ndarray, Any]  # some rows of J, their residuals, and their places among all
MOST_KEPT = 2**17  # numbers in J, where the solve does not need it


class Damped(Protocol):
    """The sum of squares of r + J·step."""

    cost: float  # rᵀr
    count: int  # of residuals
    gradient: np.ndarray  # Jᵀr
    curvature: np.ndarray  # the diagonal of JᵀJ
    kept: list[Kept]  # all of J, or none

    def solve(self, ridge: np.ndarray, pull: np.ndarray) -> np.ndarray:
        """The step that solves (JᵀJ + diag(ridge))·step = -(Jᵀr + pull)."""

    def squared_change(self, step: np.ndarray) -> float:
        """The sum of squares of J·step."""


class Linearised(Damped, Protocol):
    def determined(self, ridge: np.ndarray) -> np.ndarray:
        """For each parameter, from 0 to 1, how far the data decide it rather than the ridge."""


class ByParameters:
    """Solves with JᵀJ, so its memory does not grow with the rows."""

    def __init__(self, width: int) -> None:
        self.matrix, self.gradient = np.zeros((width, width)), np.zeros(width)
        self.curvature = self.matrix.diagonal()  # a view, which follows the sums
        self.cost, self.count = 0.0, 0
        self.kept: list[Kept] = []

    def add(self, block: np.ndarray, residuals: np.ndarray, rows: np.ndarray) -> None:
        self.matrix += block.T @ block
        self.gradient += residuals @ block
        self.cost += float(residuals @ residuals)
        self.count += len(residuals)
        is_small = self.count * len(self.matrix) <= MOST_KEPT
        self.kept = [*self.kept, (block, residuals, rows)] if is_small else []

    def squared_change(self, step: np.ndarray) -> float:
        return step.dot(self.matrix).dot(step)

    def solve(self, ridge: np.ndarray, pull: np.ndarray) -> np.ndarray:
        return _solved(_plus_diagonal(self.matrix.copy(), ridge), -(self.gradient + pull))

    def determined(self, ridge: np.ndarray) -> np.ndarray:
        return 1 - ridge * np.linalg.inv(_plus_diagonal(self.matrix.copy(), ridge)).diagonal()


class ByRows:
    """Keeps J and solves with JJᵀ, which is the smaller when parameters outnumber residuals."""

    def __init__(self, blocks: list[Kept]) -> None:
        self.jacobian, self.residuals, rows = map(np.concatenate, zip(*blocks)) if blocks[1:] else blocks[0]
        self.kept = [(self.jacobian, self.residuals, rows)]
        self.cost, self.count = float(self.residuals.dot(self.residuals)), len(self.residuals)
        self.gradient = self.residuals.dot(self.jacobian)
        self.curvature = np.einsum("ij,ij->j", self.jacobian, self.jacobian)

    def squared_change(self, step: np.ndarray) -> float:
        change = self.jacobian.dot(step)
        return change.dot(change)

    def _through_rows(self, ridge: np.ndarray, right: np.ndarray) -> np.ndarray:
        scaled = self.jacobian / np.sqrt(ridge)
        return _solved(_plus_diagonal(scaled.dot(scaled.T), 1.0), right)

    def solve(self, ridge: np.ndarray, pull: np.ndarray) -> np.ndarray:
        left = self._through_rows(ridge, self.residuals - self.jacobian.dot(pull / ridge))
        return -(left.dot(self.jacobian) + pull) / ridge

    def determined(self, ridge: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->j", self.jacobian, self._through_rows(ridge, self.jacobian)) / ridge


def _solved(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.solve(matrix, right)
    except np.linalg.LinAlgError:  # Too little damping to survive rounding. A NaN step is turned down.
        return np.full(right.shape, np.nan)


def _plus_diagonal(matrix: np.ndarray, diagonal: Any) -> np.ndarray:
    matrix.reshape(-1)[:: len(matrix) + 1] += diagonal
    return matrix


def linearise(parts: Iterable[Value], jacobian: Jacobian) -> Linearised:
    """The smaller form for these recorded residuals. Only one part need exist at a time."""
    width, count = jacobian.width, 0
    sums, held = None, []
    for part in parts:
        before, count = count, count + part.size
        check_size(min(count, width), width)
        if sums is None and count >= width:
            sums = ByParameters(width)
        residuals = np.asarray(array_of(part), np.float64).reshape(-1)
        for block, rows in jacobian.blocks(part, np.arange(part.size).reshape(part.shape)):
            held.append((block, residuals[rows], rows + before))
            while sums and held:
                sums.add(*held.pop())
    return sums or ByRows(held)
