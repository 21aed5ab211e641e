"""NumPy's functions that reshape, join and split."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from ..autograd import array_ops, ops
from ..autograd.base.convert import blank
from ..autograd.base.types import Operand
from ..autograd.numpy_api.dispatch import (
    HANDLERS,
    Unsupported,
    add_handlers,
    handles,
    numbers,
    numpy_functions,
)
from ..autograd.numpy_api.indexing import indexed
from .common import flat_if_none, operand, operand_as, reshaped, slice_axis


@handles("reshape")
def _reshape(
    a: Operand, shape: Any = None, order: str = "C", *, newshape: Any = None, copy: bool | None = None
) -> Operand:
    if copy:
        return _reshape(a, shape, order, newshape=newshape).copy()
    shape = newshape if shape is None else shape
    if type(shape) is not tuple:
        shape = tuple(shape) if np.ndim(shape) else (shape,)
    if order == "C":
        return array_ops.reshape(a, shape=shape)
    if order != "F":
        raise Unsupported("order", "A Value has no memory layout: use 'C' or 'F'.")
    return a.T.reshape(shape[::-1]).T


@handles("transpose")
def _transpose(a: Operand, axes: Any = None) -> Operand:
    order = reversed(range(a.ndim)) if axes is None else normalize_axis_tuple(axes, a.ndim)
    return array_ops.transpose(a, axes=tuple(order))


@handles("swapaxes")
def _swapaxes(a: Operand, axis1: int, axis2: int) -> Operand:
    order = list(range(a.ndim))
    i, j = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    order[i], order[j] = j, i
    return array_ops.transpose(a, axes=tuple(order))


@handles("moveaxis")
def _moveaxis(a: Operand, source: int | Sequence[int], destination: int | Sequence[int]) -> Operand:
    # In an array whose axis i has length i, the new shape is the new order.
    return a.transpose(np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)


def _at_least(function: Callable[..., Operand]) -> Callable[..., Operand]:
    def handler(*arys: Operand) -> Operand:
        results = [reshaped(a, function(blank(a)).shape) for a in map(operand, arys)]
        return results[0] if len(results) == 1 else tuple(results)

    return handler


for _function in numpy_functions("atleast_1d", "atleast_2d", "atleast_3d"):
    HANDLERS[_function] = _at_least(_function)

add_handlers(
    {
        "ravel": lambda a, order="C": _reshape(a, (-1,), order),
        "expand_dims": lambda a, axis: a.reshape(np.expand_dims(blank(a), axis).shape),
        "squeeze": lambda a, axis=None: a.reshape(np.squeeze(blank(a), axis).shape),
        "matrix_transpose": lambda x: x.mT,
        "copy": lambda a: ops.identity(a),
        "astype": lambda x, dtype, *, copy=True: x.astype(dtype, copy=copy),
        "broadcast_to": lambda array, shape: array_ops.broadcast_to(array, shape=np.broadcast_shapes(shape)),
    }
)


@handles("broadcast_arrays")
def _broadcast_arrays(*args: Any) -> Operand:
    arrays = [operand(a) for a in args]
    shape = np.broadcast_shapes(*(a.shape for a in arrays))
    return tuple(np.broadcast_to(a, shape) for a in arrays)


@handles("meshgrid")
def _meshgrid(*xi: Operand, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Operand:
    vectors = [operand(x) for x in xi]
    lines = np.meshgrid(*(np.empty(x.size) for x in vectors), sparse=True, indexing=indexing)  # type: ignore[call-overload]
    grids = tuple(x.reshape(line.shape) for x, line in zip(vectors, lines))
    return grids if sparse else _broadcast_arrays(*grids)


@handles("concatenate")
def _concatenate(
    arrays: Sequence[Operand], axis: int | None = 0, out: None = None, *, dtype: DTypeLike | None = None
) -> Operand:
    parts, axes = zip(*(flat_if_none(operand_as(a, dtype, out), axis) for a in arrays))
    return array_ops.concatenate(*parts, axis=axes[0])


@handles("stack")
def _stack(
    arrays: Sequence[Operand], axis: int = 0, out: None = None, *, dtype: DTypeLike | None = None
) -> Operand:
    parts = [operand_as(a, dtype, out) for a in arrays]
    return array_ops.stack(*parts, axis=normalize_axis_index(axis, parts[0].ndim + 1))


@handles("hstack")
def _hstack(tup: Sequence[Operand], *, dtype: DTypeLike | None = None) -> Operand:
    parts = [np.atleast_1d(operand(a)) for a in tup]
    return _concatenate(parts, min(parts[0].ndim - 1, 1), dtype=dtype)


@handles("column_stack")
def _column_stack(tup: Sequence[Operand]) -> Operand:
    return _concatenate([a.reshape(a.size, 1) if a.ndim < 2 else a for a in map(operand, tup)], 1)


@handles("array_split")
def _array_split(ary: Operand, indices_or_sections: Any, axis: int = 0) -> Operand:
    ary, axis = flat_if_none(ary, axis)
    runs = np.array_split(np.arange(ary.shape[axis]), numbers(indices_or_sections))
    return [slice_axis(ary, axis, *((int(run[0]), int(run[-1]) + 1) if run.size else (0, 0))) for run in runs]


@handles("split")
def _split(ary: Operand, indices_or_sections: Any, axis: int = 0) -> Operand:
    np.split(blank(ary), numbers(indices_or_sections), axis)  # NumPy checks that the parts are equal.
    return _array_split(ary, indices_or_sections, axis)


add_handlers(
    {
        "vstack": lambda tup, *, dtype=None: _concatenate(
            [np.atleast_2d(operand(a)) for a in tup], dtype=dtype
        ),
        "dstack": lambda tup: _concatenate([np.atleast_3d(operand(a)) for a in tup], 2),
        "append": lambda arr, values, axis=None: _concatenate([arr, values], axis),
        "vsplit": lambda ary, indices_or_sections: _split(ary, indices_or_sections, 0),
        "hsplit": lambda ary, indices_or_sections: _split(ary, indices_or_sections, min(ary.ndim - 1, 1)),
    }
)


@handles("take")
def _take(
    a: Operand, indices: Operand, axis: int | None = None, out: None = None, mode: str = "raise"
) -> Operand:
    if mode != "raise":
        raise Unsupported("mode", "Wrap or clip the indices first.")
    a, axis = flat_if_none(operand_as(a, out=out), axis)
    indices = operand(indices)
    indices = indices.astype(int) if indices.dtype == bool or not indices.size else indices
    return indexed(a, (slice(None),) * axis + (indices,))


@handles("take_along_axis")
def _take_along_axis(arr: Operand, indices: Operand, axis: int | None = -1) -> Operand:
    arr, axis = flat_if_none(arr, axis)
    if indices.ndim != arr.ndim or indices.dtype.kind not in "iu":
        raise ValueError(f"np.take_along_axis needs integer indices with {arr.ndim} axes, like the array.")
    index = list(np.indices(arr.shape, sparse=True))
    index[axis] = indices
    return indexed(arr, tuple(index))
