"""How a Value stores its data and its gradient, so that no later write can alter a recorded graph.

The arrays inside are never written to, so graphs share them freely. A user who asks for `.data` gets a copy,
which the Value then follows as an aliased array; from then on it is graphs that get copies, or snapshots.

Under a trace, a Value from outside is neither read nor changed: the trace keeps a storage in its place.
"""

from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np
from numpy import float64, ndarray

from ..base.convert import as_floats, as_numbers, same_but_for_ones
from ..base.locks import ForkSafeLock
from ..base.mode import mode
from ..base.types import ArrayLike, DType, Operand, Shape, TracerBase
from ..numpy_api.methods import ArrayMethods
from .grad_record import GradRecord

_adding = ForkSafeLock()  # Threads may send gradients to one parameter.


class Aliased:
    """An array that someone else may write to: the user, who asked for it, or a compiled function."""

    __slots__ = ("array", "dtype", "shape", "with_user")

    def __init__(self, array: Operand, with_user: bool) -> None:
        self.array, self.with_user, self.shape, self.dtype = array, with_user, np.shape(array), array.dtype

    def snapshot(self) -> Operand:
        return self.array.copy() if self.shape else self.array[()]

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> ndarray:
        return np.array(self.array, dtype)  # np.ma reads `_data` directly.


class Storage(ArrayMethods):
    """The base of Value that holds `.data` and `.grad`."""

    __slots__ = ("_data", "_grad", "_record")
    _data: Operand | Aliased
    _grad: Operand | Aliased | None
    _record: GradRecord | None  # Unset at first, which costs a new Value nothing. None while it trains well.

    @property
    def shape(self) -> Shape:
        return self._data.shape

    @property
    def dtype(self) -> DType:
        return self._data.dtype

    @property
    def data(self) -> Any:
        """The numbers: an array, or a float for a scalar. Changing them never alters a recorded graph."""
        return _hand_out(self, "_data")

    @data.setter
    def data(self, data: ArrayLike) -> None:
        storage = _storage_of(self)
        old = storage._data
        if type(data) is float64 and type(old) is float64:
            storage._data = data
        elif not (type(old) is Aliased and data is old.array):  # as after `p.data -= step`
            new = as_floats(array_of(data), old.dtype)
            if not same_but_for_ones(new.shape, old.shape):
                raise ValueError(f"A Value of shape {old.shape} cannot take data of shape {new.shape}.")
            storage._data = new.reshape(old.shape)[()]

    @property
    def grad(self) -> Any:
        """The sum of what backward passes have sent here, or None if none has."""
        return _hand_out(self, "_grad")

    @grad.setter
    def grad(self, grad: ArrayLike | None) -> None:
        if grad is None:
            clear_grads([self])
            return
        new = array_of(grad)
        if type(new) in (list, tuple):
            new = as_numbers(new, "A .grad")
        if shape := getattr(new, "shape", ()):
            if shape != self.shape and same_but_for_ones(shape, self.shape):  # a column for a vector
                new = new.reshape(self.shape)
            new = Aliased(new, with_user=True)
        _storage_of(self)._grad = new

    def __numbers__(self) -> ndarray:
        array = array_of(self)
        return array.__numbers__() if isinstance(array, ArrayMethods) else array


def _storage_of(value: Storage) -> Storage:
    return value if mode.trace is None else mode.trace.storage_of(value)


def _hand_out(value: Storage, field: str) -> Any:
    storage = _storage_of(value)
    stored = getattr(storage, field)
    if type(stored) is Aliased and stored.with_user:
        return stored.array
    array = copy_for_user(snapshot_of(stored))
    if getattr(array, "ndim", 0):
        setattr(storage, field, Aliased(array, with_user=True))
    return array


def copy_for_user(array: Operand) -> Operand:
    """An array that the user may write to, and that no gradient passes through."""
    if type(array) is ndarray:
        return array.copy() if array.ndim else array[()]
    return array.detach() if isinstance(array, TracerBase) else array


def snapshot_of(stored: Operand | Aliased) -> Operand:
    """What a storage holds, as an array that nobody will write to."""
    return stored.snapshot() if type(stored) is Aliased else stored


def array_of(x: Any) -> Operand:
    """The array in a Value, safe to keep but not to write to. Anything else is returned as it is."""
    if not isinstance(x, Storage):
        return x
    if mode.trace is not None:
        return mode.trace.array_of(x)
    return x._data.snapshot() if type(x._data) is Aliased else x._data


def grad_of(value: Storage) -> Operand | None:
    """A Value's gradient, safe to keep but not to write to; or None."""
    return snapshot_of(_storage_of(value)._grad)


def assign(value: Storage, array: Operand) -> None:
    """Replace a Value's data by an array that nobody will write to."""
    _storage_of(value)._data = array


def assign_grad(value: Storage, grad: Operand | None) -> None:
    """Replace a Value's gradient by an array that nobody will write to, or by None."""
    _storage_of(value)._grad = grad


def _storages_of(values: Iterable[Storage]) -> Iterable[Any]:
    return values if mode.trace is None else map(mode.trace.storage_of, values)


def accumulate(grads: dict[Any, Operand]) -> None:
    """Add to each Value's `.grad`."""
    mode.backward_passes += 1
    is_eager = mode.trace is None
    with _adding.current:
        for storage, g in zip(_storages_of(grads), grads.values()):
            if storage._grad is None:
                storage._grad = g
                continue
            old = storage._grad
            if type(old) is Aliased:
                old = old.snapshot()
            storage._grad = old + g
            if not is_eager or (storage.inputs and storage is not next(iter(grads))):
                continue  # Only the leaves and the root keep a record.
            if np.count_nonzero(old) if type(old) is ndarray else old:
                _entry(storage).added += 1
            elif getattr(storage, "_record", True):  # It was cleared by `p.grad = 0`.
                _record_cleared(storage)


def clear_grads(values: Iterable[Storage]) -> None:
    is_eager = mode.trace is None
    for storage in _storages_of(values):
        if is_eager and getattr(storage, "_record", True) and storage._grad is not None:
            _record_cleared(storage)
        storage._grad = None


def _entry(value: Storage) -> GradRecord:
    """The Value's record, begun if need be, and up to date."""
    data, record = snapshot_of(value._data), getattr(value, "_record", None)
    if record is None:
        record = GradRecord(data, was_updated=hasattr(value, "_record"))
        value._record = record
    record.note_data(data)
    return record


def _record_cleared(value: Storage) -> None:
    record = _entry(value)
    record.discarded, record.added = record.discarded + 1, 0
    if record.was_updated:
        value._record = None


def record_empty_step(values: Iterable[Storage]) -> None:
    if mode.trace is None:
        for value in values:
            _entry(value).empty_steps += 1


def record_of(value: Storage) -> GradRecord:
    """A copy of the Value's record, as it stands now."""
    data = snapshot_of(value._data)
    if not hasattr(value, "_record"):
        return GradRecord(data)
    # Compiled code makes no entries, so once it has set `.grad` the earlier ones are out of date.
    if value._record is None or (type(value._grad) is Aliased and not value._grad.with_user):
        return GradRecord(data, was_updated=True)
    record = replace(value._record)
    record.note_data(data)
    return record


def restart_records(values: Iterable[Storage]) -> None:
    """Take up again the records that were dropped because their Values trained well."""
    for value in values:
        if getattr(value, "_record", True) is None:
            del value._record


def with_gradients(values: list[Any]) -> list[tuple[Any, Operand, Operand]]:
    """Each of the Values that has a gradient, with its `array_of` and its `grad_of`."""
    return [
        (value, array_of(value), snapshot_of(storage._grad))
        for value, storage in zip(values, _storages_of(values))
        if storage._grad is not None
    ]


# What a Value itself stores, even under a trace: an array, a scalar, an `Aliased`, or None for no gradient.
stored_data, stored_grad = attrgetter("_data"), attrgetter("_grad")
