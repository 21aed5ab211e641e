"""Where a C function keeps its numbers, and how a loop finds them."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...graph.nodes import hashable
from .expressions import Expression, literal


@dataclass(eq=False)
class CArray:
    """A flat C array: the input, a constant if it has `data`, or else scratch."""

    name: str
    dtype: np.dtype
    size: int
    data: Any = None
    is_named: bool = False  # after one of the model's Values
    needed_until: int = -1  # the last step that reads what scratch now holds


@dataclass
class ArrayView:
    """An array of any shape: for each element, its position in a flat one. A reshape needs no code."""

    array: CArray
    positions: np.ndarray

    def at(self, positions: np.ndarray) -> "ArrayView":
        return ArrayView(self.array, np.asarray(positions))


def full_view(array: CArray, shape: tuple[int, ...]) -> ArrayView:
    return ArrayView(array, np.arange(math.prod(shape)).reshape(shape))


class CArrays:
    """The constants and scratch arrays of one function."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.scratch: list[CArray] = []
        self.read: dict[CArray, None] = {}  # in order. Only these are declared: compilers warn of the others.
        self._unnamed: dict[Hashable, CArray] = {}

    def constant(self, data: np.ndarray, name: str = "", kind: str = "constant") -> ArrayView:
        data = np.asarray(data)
        label = name or f"{kind}_{len(self._unnamed)}"
        array = CArray(f"{self.prefix}_{label}", data.dtype, data.size, data, bool(name))
        return full_view(array if name else self._unnamed.setdefault(hashable(data), array), data.shape)

    def reserve(self, shape: tuple[int, ...], dtype: np.dtype, now: int, until: int) -> ArrayView:
        """Room for a step's result, in the free array that is nearest in size if there is one."""
        size = math.prod(shape)
        free = [array for array in self.scratch if array.dtype == dtype and array.needed_until < now]
        # An ensemble's members each leave a few numbers behind, which must not tie up a layer's room.
        free = [array for array in free if array.size <= 8 * size]
        if not free:
            self.scratch.append(CArray(f"h{len(self.scratch) + 1}", dtype, 1))
        array = min(free or self.scratch[-1:], key=lambda array: abs(array.size - size))
        array.size, array.needed_until = max(array.size, size), until
        return full_view(array, shape)

    def element(self, view: ArrayView, counters: Sequence[str]) -> Expression:
        """The element that loops with these counters are at. Axes line up from the end, as in NumPy."""
        array = view.array
        if array.data is not None and array.size == 1 and not array.is_named:
            return literal(array.data.item(), array.dtype)
        self.read[array] = None
        return Expression(self.place(view, counters), array.dtype)

    def place(self, view: ArrayView, counters: Sequence[str]) -> str:
        positions = view.positions
        return f"{view.array.name}[{self._position(positions, counters[len(counters) - positions.ndim :])}]"

    def _position(self, positions: np.ndarray, counters: Sequence[str]) -> str:
        """A sum with a term for each axis: a multiple of its counter, or failing that a table's entry."""
        start = int(positions.flat[0])
        axes = range(positions.ndim)
        edges = [positions[tuple(slice(None if i == axis else 1) for i in axes)] - start for axis in axes]
        if np.any(sum(edges, start) != positions):
            return self._looked_up(positions, counters)
        terms = []
        for edge, counter in zip(map(np.ravel, edges), counters):
            if np.diff(edge, 2).any():
                terms.append(self._looked_up(edge + start, [counter]))
                start = 0
            elif edge.any():
                stride = int(edge[1])
                terms.append({1: counter, -1: f"-{counter}"}.get(stride, f"{stride} * {counter}"))
        if start or not terms:
            terms.insert(0, str(start))
        return " + ".join(terms).replace("+ -", "- ")

    def _looked_up(self, positions: np.ndarray, counters: Sequence[str]) -> str:
        dtype = np.int16 if np.abs(positions).max() < 2**15 else np.int32
        return self.element(self.constant(positions.astype(dtype), kind="positions"), counters).text
