"""NumPy's functions that have no derivative. They give plain results, as comparisons do."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd.dispatch import HANDLERS, handles, on_numbers
from ..autograd.value import Value
from .common import prepared


def _from_numbers(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: on_numbers(function, *args, **kwargs)


def _from_shapes(function: Any) -> Callable[..., Any]:
    """These never look at the numbers, so a trace may keep their answer."""

    return lambda a, *args, **kwargs: on_numbers(function, a._data, *args, **kwargs)


_function: Any
for _function in (
    *(np.argmax, np.argmin, np.nanargmax, np.nanargmin, np.argsort, np.argpartition, np.searchsorted),
    *(np.nonzero, np.flatnonzero, np.argwhere, np.count_nonzero, np.digitize, np.isin, np.signbit),
    *(np.isclose, np.allclose, np.array_equal, np.isposinf, np.isneginf, np.linalg.matrix_rank),
    *(np.array2string, np.array_str),
):
    HANDLERS[_function] = _from_numbers(_function)

for _function in (
    *(np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj),
    *(np.zeros_like, np.ones_like, np.empty_like),
):
    HANDLERS[_function] = _from_shapes(_function)

HANDLERS[np.result_type] = lambda *items: np.result_type(*(getattr(x, "_data", x) for x in items))


@handles(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    if not isinstance(fill_value, Value):
        return on_numbers(np.full_like, a._data, fill_value, dtype, shape=shape)
    fill_value = prepared(fill_value, a.dtype if dtype is None else dtype)
    return np.broadcast_to(fill_value, a.shape if shape is None else shape)


# Counting keeps these two inside the graph, so that they can be compiled.
@handles(np.any)
def _any(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return (prepared(a, None, out) != 0).astype(np.float64).sum(axis, keepdims=keepdims) > 0


@handles(np.all)
def _all(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return ~_any(a == 0, axis, out, keepdims)
