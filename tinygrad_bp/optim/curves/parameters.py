"""Converts between the user's parameters, perhaps a dict of arrays, and the solver's flat vector."""

import math
from collections.abc import Mapping

import numpy as np

from ...autograd.base.convert import as_floats
from ...autograd.base.types import Operand, Tree
from ...autograd.internals.storage import array_of
from ..jacobian import check_size

Bounds = tuple[np.ndarray, np.ndarray]  # the lower and the upper bound of each parameter


class Parameters:
    """`start` and the `bounds` are vectors. A start is a number, a list, an array or a dict of those."""

    def __init__(self, start: Tree, bounds: Tree) -> None:
        start = without_pandas(start)
        self.is_named = isinstance(start, Mapping)
        given = start if self.is_named else {"x": start}
        numbers = {name: as_floats(array_of(x), np.float64, "The start") for name, x in given.items()}
        self.shapes = {name: x.shape for name, x in numbers.items()}
        self.start = np.concatenate([np.zeros(0), *numbers.values()], axis=None)
        if not (self.start.size and np.isfinite(self.start).all()):
            raise ValueError(f"The start must hold a finite first guess for each parameter, not {start!r}.")
        check_size(len(self.start), len(self.start))
        self.bounds = None if bounds is None else self._checked_bounds(bounds)

    def unflatten(self, vector: Operand) -> Tree:
        """A vector's elements in the form of the start. It may be an array, a Value or a tracer.

        An array with a row for each of many fits gives parts with that first axis.
        """
        parts, offset, fits = {}, 0, vector.shape[:-1]
        rows = (slice(None),) * len(fits)
        for name, shape in self.shapes.items():
            size = math.prod(shape)
            if not shape:
                part = vector[*rows, offset]
            elif size == vector.shape[-1]:
                part = vector
            else:
                part = vector[*rows, offset : offset + size]
            parts[name] = part if part.shape == fits + shape else part.reshape(fits + shape)
            offset += size
        return parts if self.is_named else parts["x"]

    def active(self, x: np.ndarray) -> np.ndarray:
        """-1 for a parameter that is fixed or at its lower bound, 1 at its upper bound, otherwise 0."""
        if not self.bounds:
            return np.zeros(x.shape, int)
        return np.where(x == self.bounds[0], -1, x == self.bounds[1])

    @property
    def is_variable(self) -> np.ndarray:
        """Which parameters are not fixed by equal bounds."""
        return self.bounds[0] < self.bounds[1] if self.bounds else np.ones(len(self.start), bool)

    @property
    def names(self) -> list[str]:
        return [f"{name}{list(at) or ''}" for name, shape in self.shapes.items() for at in np.ndindex(shape)]

    def _checked_bounds(self, bounds: Tree) -> Bounds | None:
        bounds = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds  # SciPy's Bounds
        if not (isinstance(bounds, tuple | list | np.ndarray) and len(bounds) == 2):
            raise ValueError(
                f"bounds must be a pair (low, high), each a number or shaped like the start, not {bounds!r}."
            )
        low = self._flat_bound(bounds[0], -np.inf, "lower")
        high = self._flat_bound(bounds[1], np.inf, "upper")
        if not (is_ordered := low <= high).all():
            i = is_ordered.argmin()
            raise ValueError(
                f"The bounds of {self.names[i]} are {low[i]:g} and {high[i]:g}, but the lower must not "
                "exceed the upper. Pass bounds=(low, high), with ±np.inf for no bound."
            )
        if (is_outside := (self.start < low) | (self.start > high)).any():
            i = is_outside.argmax()
            raise ValueError(
                f"The start of {self.names[i]} is {self.start[i]:g}, outside its bounds, {low[i]:g} to "
                f"{high[i]:g}. Start within them, or widen them."
            )
        return (low, high) if np.isfinite([low, high]).any() else None

    def _flat_bound(self, side: Tree, unbounded: float, which: str) -> np.ndarray:
        side, what = without_pandas(side), f"The {which} bound"
        if not isinstance(side, Mapping):
            if self.is_named and np.ndim(side):
                raise ValueError(f"{what} must be a number or, like the start, a dict.")
            side = dict.fromkeys(self.shapes, side)
        elif unknown := [name for name in side if not self.is_named or name not in self.shapes]:
            raise ValueError(f"{what} names {unknown[0]!r}, but the start has no such parameter.")
        parts = []
        for name, shape in self.shapes.items():
            given = np.array(array_of(side.get(name)), object)
            numbers = as_floats(np.where(np.equal(given, None), unbounded, given), np.float64, what)  # type: ignore[call-overload]
            if numbers.size != 1 and numbers.shape != shape:
                raise ValueError(
                    f"{what} of {name} has shape {numbers.shape}, but its start has shape {shape}. "
                    "Give one bound for each parameter, or one number for all."
                )
            parts.append(np.full(shape, numbers.item()) if numbers.size == 1 else numbers)
        return np.concatenate(parts, axis=None)


def without_pandas(item: Tree) -> Tree:
    is_named_series = hasattr(item, "to_dict") and isinstance(next(iter(item.keys()), None), str)
    return item.to_dict() if is_named_series else item
