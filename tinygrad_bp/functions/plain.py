"""NumPy's functions that have no derivative, such as `argmax`. They give plain arrays, as comparisons do."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..autograd.base.convert import blank
from ..autograd.base.types import DType, GraphArray, Operand
from ..autograd.numpy_api.dispatch import HANDLERS, add_handlers, handles, numpy_functions, on_numbers
from ..autograd.op import Op
from .common import AxisLike, flat_if_none, operand, operand_as, traced_as


def _from_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: on_numbers(function, *args, **kwargs)


def _from_shapes(function: Callable[..., Any]) -> Callable[..., Any]:
    """These never look at the numbers, so a trace may keep their answer."""
    return lambda a, *args, **kwargs: on_numbers(function, blank(a), *args, **kwargs)


for _function in numpy_functions(
    *("nanargmax", "nanargmin", "argpartition"),
    *("nonzero", "flatnonzero", "argwhere", "count_nonzero", "digitize", "isin", "signbit"),
    *("isclose", "allclose", "array_equal", "isposinf", "isneginf", "linalg.matrix_rank"),
    *("array2string", "array_str"),
):
    HANDLERS[_function] = _from_numbers(_function)

for _function in numpy_functions(
    *("shape", "ndim", "size", "iscomplexobj", "isrealobj"),
    *("zeros_like", "ones_like", "empty_like"),
):
    HANDLERS[_function] = _from_shapes(_function)


@handles("result_type")
def _result_type(*items: Operand) -> DType:
    return np.result_type(*(x.dtype if isinstance(x, GraphArray) else x for x in items))


@handles("full_like")
def _full_like(
    a: Operand, fill_value: Operand, dtype: DTypeLike | None = None, *, shape: Any = None
) -> Operand:
    if not isinstance(fill_value, GraphArray):
        return on_numbers(np.full_like, blank(a), fill_value, dtype, shape=shape)
    fill_value = operand_as(fill_value, a.dtype if dtype is None else dtype)
    return np.broadcast_to(fill_value, a.shape if shape is None else shape)


# Counting keeps these two inside the graph, so that they can be compiled.
@handles("any")
def _any(a: Operand, axis: AxisLike = None, out: None = None, keepdims: bool = False) -> Operand:
    return (operand_as(a, out=out) != 0).astype(np.float64).sum(axis, keepdims=keepdims) > 0


@handles("all")
def _all(a: Operand, axis: AxisLike = None, out: None = None, keepdims: bool = False) -> Operand:
    return ~_any(a == 0, axis, out, keepdims)


def _arg_extreme(extreme: Callable[..., Operand], exact: Callable[..., Operand]) -> Callable[..., Operand]:
    """The handler of argmax or argmin. It calls an op, so that it can be traced."""

    def by_comparing(x: Operand, axis: tuple[int]) -> Operand:
        length = x.shape[axis[0]]
        places = np.arange(length).reshape(-1, *[1] * (x.ndim - axis[0] - 1))
        return np.where((x == extreme(x, axis, keepdims=True)) | (x != x), places, length).min(axis)

    op = Op(exact.__name__, traced_as(lambda x, axis: exact(x, axis[0]), by_comparing), None, kind="axis")

    def handler(a: Operand, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> Operand:
        flat, searched = flat_if_none(operand_as(a, out=out), axis)
        found = op(flat, axis=(searched,))
        kept = [1 if axis is None or i == searched else n for i, n in enumerate(a.shape)]
        return found.reshape(kept) if keepdims else found

    return handler


add_handlers({"argmax": _arg_extreme(np.max, np.argmax), "argmin": _arg_extreme(np.min, np.argmin)})
argsort = Op("argsort", lambda x, axis, **order: np.argsort(x, axis[0], **order), None, kind="axis")
searchsorted = Op("searchsorted", lambda a, v, side: np.searchsorted(a, v, side), None, None, kind="other")


@handles("argsort")
def _argsort(
    a: Operand, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Operand:
    a, axis = flat_if_none(a, axis if a.ndim else None)
    return argsort(a, axis=(axis,), kind=kind, stable=stable)


@handles("searchsorted")
def _searchsorted(a: Operand, v: Operand, side: str = "left", sorter: Operand = None) -> Operand:
    return searchsorted(operand(a) if sorter is None else operand(a)[sorter], operand(v), side=side)
