"""How a Value keeps its numbers and its gradient, so that no later write can alter a recorded graph.

Arrays inside are never written to, so graphs share them freely. A user who asks for one gets a copy,
which the Value then follows; from then on it is graphs that get copies.
"""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import numpy as np

from .array_methods import ArrayMethods
from .convert import Scalar, as_floats, as_numbers, same_but_for_ones
from .locks import ForkSafeLock
from .mode import mode
from .observer import Shared

_adding = ForkSafeLock()  # Threads may send gradients to one parameter.


class Storage(ArrayMethods):
    __slots__ = ("_data", "_grad")
    _data: Any
    _grad: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self._data.shape

    @property
    def dtype(self) -> np.dtype:
        return self._data.dtype

    @property
    def data(self) -> Any:
        """The numbers: an array, or a float for a scalar. Changing them never alters a recorded graph."""
        return _handed_out(self, "_data")

    @data.setter
    def data(self, data: Any) -> None:
        holder = mode.observer.holder(self)
        old = holder._data
        if type(data) is type(old) is Scalar:
            holder._data = data
        elif not (type(old) is Shared and data is old.array):  # as after `p.data -= step`
            new = as_floats(raw(data), old.dtype)
            if not same_but_for_ones(new.shape, old.shape):
                raise ValueError(f"A Value of shape {old.shape} cannot take data of shape {new.shape}.")
            holder._data = new.reshape(old.shape)[()]

    @property
    def grad(self) -> Any:
        """The sum of what backward passes have sent here, or None if none has."""
        return _handed_out(self, "_grad")

    @grad.setter
    def grad(self, grad: Any) -> None:
        grad = as_numbers(grad, "A .grad") if type(grad := raw(grad)) in (list, tuple) else grad
        if shape := getattr(grad, "shape", ()):
            if shape != self.shape and same_but_for_ones(shape, self.shape):  # a column for a vector
                grad = grad.reshape(self.shape)
            grad = Shared(grad, with_user=True)
        mode.observer.holder(self)._grad = grad

    def __numbers__(self) -> Any:
        numbers = raw(self)
        return numbers.__numbers__() if isinstance(numbers, ArrayMethods) else numbers


def _handed_out(value: Storage, field: str) -> Any:
    observer = mode.observer
    holder = observer.holder(value)
    kept = getattr(holder, field)
    if type(kept) is Shared and kept.with_user:
        return kept.array
    numbers = observer.copy_for_user(settled(kept))
    if getattr(numbers, "ndim", 0):
        setattr(holder, field, Shared(numbers, with_user=True))
    return numbers


def settled(kept: Any) -> Any:
    """What a holder keeps, as numbers that nobody will write to."""
    return kept.snapshot() if type(kept) is Shared else kept


def raw(x: Any) -> Any:
    """The numbers in a Value, safe to keep but not to write to. Anything else is returned as it is."""
    return mode.observer.numbers(x) if isinstance(x, Storage) else x


def raw_grad(value: Storage) -> Any:
    """A Value's gradient, likewise; or None."""
    return settled(mode.observer.holder(value)._grad)


def assign(value: Storage, array: Any) -> None:
    """Replace a Value's numbers by an array that nobody will write to."""
    mode.observer.holder(value)._data = array


def accumulate(gradients: dict[Any, Any]) -> None:
    """Add to each Value's `.grad`."""
    holder_of = mode.observer.holder
    mode.backward_passes += 1
    with _adding.current:
        for value, g in gradients.items():
            holder = holder_of(value)
            holder._grad = g if holder._grad is None else settled(holder._grad) + g


def with_gradients(values: list[Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Each of the Values that has a gradient, with its numbers and that gradient, as `raw` gives them."""
    observer = mode.observer
    for value in values:
        if (g := observer.holder(value)._grad) is not None:
            yield value, observer.numbers(value), settled(g)


def forget_gradients(values: list[Any]) -> None:
    for holder in map(mode.observer.holder, values):
        holder._grad = None


def assign_grad(value: Storage, grad: Any) -> None:
    """Replace a Value's gradient by an array that nobody will write to, or by None."""
    mode.observer.holder(value)._grad = grad


# What a Value itself keeps, whatever the observer: an array, a scalar or a `Shared`; for a gradient, or None.
kept_data, kept_grad, kept_dtype = attrgetter("_data"), attrgetter("_grad"), attrgetter("_data.dtype")
