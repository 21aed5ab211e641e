"""NumPy's functions that have no derivative. They give plain results, as comparisons do."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd.base.convert import blank
from ..autograd.base.types import GraphArray
from ..autograd.numpy_api.dispatch import HANDLERS, add_handlers, handles, numpy_functions, on_numbers
from ..autograd.op import Op
from .common import flat_if_none, lowered, operand, prepared


def _from_numbers(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: on_numbers(function, *args, **kwargs)


def _from_shapes(function: Any) -> Callable[..., Any]:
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
def _result_type(*items: Any) -> np.dtype:
    return np.result_type(*(x.dtype if isinstance(x, GraphArray) else x for x in items))


@handles("full_like")
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    if not isinstance(fill_value, GraphArray):
        return on_numbers(np.full_like, blank(a), fill_value, dtype, shape=shape)
    fill_value = prepared(fill_value, a.dtype if dtype is None else dtype)
    return np.broadcast_to(fill_value, a.shape if shape is None else shape)


# Counting keeps these two inside the graph, so that they can be compiled.
@handles("any")
def _any(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return (prepared(a, None, out) != 0).astype(np.float64).sum(axis, keepdims=keepdims) > 0


@handles("all")
def _all(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return ~_any(a == 0, axis, out, keepdims)


def _first(extreme: Callable[..., Any], exact: Callable[..., Any]) -> Callable[..., Any]:
    """The handler of argmax or argmin. As ops, these and those below can be traced."""

    def by_comparing(x: Any, axis: tuple[int]) -> Any:
        length = x.shape[axis[0]]
        places = np.arange(length).reshape(-1, *[1] * (x.ndim - axis[0] - 1))
        return np.where((x == extreme(x, axis, keepdims=True)) | (x != x), places, length).min(axis)

    op = Op(exact.__name__, lowered(lambda x, axis: exact(x, axis[0]), by_comparing), None, kind="axis")

    def handler(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
        flat, along = flat_if_none(prepared(a, None, out), axis)
        found = op(flat, axis=(along,))
        kept = [1 if axis is None or i == along else n for i, n in enumerate(a.shape)]
        return found.reshape(kept) if keepdims else found

    return handler


add_handlers({"argmax": _first(np.max, np.argmax), "argmin": _first(np.min, np.argmin)})
argsort = Op("argsort", lambda x, axis, **order: np.argsort(x, axis[0], **order), None, kind="axis")
searchsorted = Op("searchsorted", lambda a, v, side: np.searchsorted(a, v, side), None, None, kind="other")


@handles("argsort")
def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    a, axis = flat_if_none(a, axis if a.ndim else None)
    return argsort(a, axis=(axis,), kind=kind, stable=stable)


@handles("searchsorted")
def _searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    return searchsorted(operand(a) if sorter is None else operand(a)[sorter], operand(v), side=side)
