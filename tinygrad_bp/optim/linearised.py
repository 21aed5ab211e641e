"""Residuals treated as linear in the parameters, in the two forms that a damped step can be solved in."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from ..autograd import Value
from ..autograd.storage import raw
from .jacobian import Jacobian, check_size


class Linearised(Protocol):
    """The sum of squares of r + J·step."""

    cost: float  # rᵀr
    count: int  # of residuals
    gradient: np.ndarray  # Jᵀr
    curvature: np.ndarray  # the diagonal of JᵀJ

    def solve(self, ridge: np.ndarray, pull: np.ndarray) -> np.ndarray:
        """The step that solves (JᵀJ + diag(ridge))·step = -(Jᵀr + pull)."""

    def determined(self, ridge: np.ndarray) -> np.ndarray:
        """For each parameter, from 0 to 1, how far the data decide it rather than the ridge."""


class ByParameters:
    """Keeps JᵀJ alone, so its memory does not grow with the rows."""

    def __init__(self, width: int) -> None:
        self.matrix, self.gradient = np.zeros((width, width)), np.zeros(width)
        self.curvature = self.matrix.diagonal()  # a view, which follows the sums
        self.cost, self.count = 0.0, 0

    def add(self, block: np.ndarray, residuals: np.ndarray) -> None:
        self.matrix += block.T @ block
        self.gradient += residuals @ block
        self.cost += float(residuals @ residuals)
        self.count += len(residuals)

    def solve(self, ridge: np.ndarray, pull: np.ndarray) -> np.ndarray:
        return _solved(_plus_diagonal(self.matrix.copy(), ridge), -(self.gradient + pull))

    def determined(self, ridge: np.ndarray) -> np.ndarray:
        return 1 - ridge * np.linalg.inv(_plus_diagonal(self.matrix.copy(), ridge)).diagonal()


class ByRows:
    """Keeps J and solves with JJᵀ, which is the smaller when parameters outnumber residuals."""

    def __init__(self, blocks: list[tuple[np.ndarray, np.ndarray]]) -> None:
        self.jacobian, self.residuals = (np.concatenate(parts) for parts in zip(*blocks))
        self.cost, self.count = float(self.residuals @ self.residuals), len(self.residuals)
        self.gradient = self.residuals @ self.jacobian
        self.curvature = np.einsum("ij,ij->j", self.jacobian, self.jacobian)

    def _through_rows(self, ridge: np.ndarray, right: np.ndarray) -> np.ndarray:
        scaled = self.jacobian / np.sqrt(ridge)
        return _solved(_plus_diagonal(scaled @ scaled.T, 1), right)

    def solve(self, ridge: np.ndarray, pull: np.ndarray) -> np.ndarray:
        left = self._through_rows(ridge, self.residuals - self.jacobian @ (pull / ridge))
        return -(left @ self.jacobian + pull) / ridge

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
        count += part.size
        check_size(min(count, width), width)
        if sums is None and count >= width:
            sums = ByParameters(width)
        for block in jacobian.blocks(part, np.asarray(raw(part), np.float64)):
            held.append(block)
            while sums and held:
                sums.add(*held.pop())
    return sums or ByRows(held)
