"""`value[index]`, for every form of index that NumPy takes."""

import math
from typing import Any, TypeVar

import numpy as np

from .. import array_ops
from ..base.mode import TraceError, runtime_check
from ..base.types import GraphArray, Operand
from ..op import Op

T = TypeVar("T")

# Elementwise ops for which `op(a, b)[i]` is recorded as `op(a[i], b[i])`, so they see what is picked.
AFTER_INDEXING: set[Op] = set()


def indexed(array: T, index: Any) -> T:
    x: Operand = array
    if getattr(x, "op", None) in AFTER_INDEXING and x.inputs:
        return x.op(*(indexed(operand, index) for operand in x.inputs))
    parts = tuple(map(_checked_copy, index)) if isinstance(index, tuple) else (_checked_copy(index),)
    if not any(map(_is_computed, parts)):
        return array_ops.index(x, index=parts)
    first, *rest = parts
    if x.ndim and all(isinstance(part, slice) or part is Ellipsis for part in rest):  # whole rows
        rows = array_ops.gather(x, _from_the_start(first, len(x)))
        return rows[(*[slice(None)] * first.ndim, *rest)] if rest else rows
    return array_ops.gather(x.reshape(-1), _traced_positions(x.shape, parts))


def _from_the_start(positions: Any, length: int) -> Any:
    runtime_check((positions >= -length) & (positions < length))
    return np.where(positions < 0, positions + length, positions)


def _is_computed(part: Any) -> bool:
    """Under a trace, an index may be a tracer, whose numbers change from call to call."""
    return isinstance(part, GraphArray)


def _checked_copy(part: Any) -> Any:
    """One part of an index, safe from later changes by the caller."""
    if part is None or part is Ellipsis or isinstance(part, int | slice | np.integer):
        return part
    if not _is_computed(part):
        array = np.array(part)
        return array if array.size or array.dtype == bool else array.astype(np.intp)
    if part.dtype.kind == "f":
        raise IndexError("A Value holds floats, so it cannot be an index. Use index.astype(int).")
    if part.dtype == bool:
        raise TraceError("x[mask] cannot be traced: its length varies. Use np.where(mask, x, 0).")
    return part.astype(np.intp)


def _traced_positions(shape: tuple[int, ...], parts: tuple[Any, ...]) -> Any:
    """The flat positions that an index picks, as a graph over the parts that change from call to call."""
    at_zero = tuple(np.zeros(part.shape, np.intp) if _is_computed(part) else part for part in parts)
    positions = flat_positions(shape, at_zero)
    widths = [_axes_used(part) for part in parts]
    widths = [len(shape) - sum(widths) if part is Ellipsis else n for part, n in zip(parts, widths)]
    for i, part in enumerate(parts):
        if _is_computed(part):
            axis = sum(widths[:i])
            # Index a ramp along this axis to learn which element of `part` each result comes from.
            ramp = np.arange(part.size).reshape(-1, *[1] * (len(shape) - axis - 1))
            ramp = np.broadcast_to(ramp, (*shape[:axis], part.size, *shape[axis + 1 :]))
            which = ramp[(*at_zero[:i], np.arange(part.size).reshape(part.shape), *at_zero[i + 1 :])]
            steps = _from_the_start(part, shape[axis]).reshape(-1)[which]
            positions = positions + steps * math.prod(shape[axis + 1 :])
    return positions


def flat_positions(shape: tuple[int, ...], index: tuple[Any, ...]) -> Any:
    """Where each element of `x[index]` lies in `x.ravel()`. It costs the result's size, not that of `x`."""
    positions = np.broadcast_to(np.intp(0), shape)[index]
    for axis, along in enumerate(np.indices(shape, sparse=True)):
        positions = positions + np.broadcast_to(along, shape)[index] * math.prod(shape[axis + 1 :])
    return positions


def _axes_used(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    return part.ndim if isinstance(part, np.ndarray) and part.dtype == bool else 1
