"""The array API standard's functions, such as `np.vecdot`, each written with NumPy's older functions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..autograd.base.types import Operand
from ..autograd.numpy_api.dispatch import add_handlers, axes, handles
from .common import AxisLike, flat_if_none, operand, operand_as


@handles("vecdot", "linalg.vecdot")
def _vecdot(x1: Operand, x2: Operand, *, axis: int = -1, keepdims: bool = False) -> Operand:
    a, b = operand(x1), operand(x2)
    rows = [x if axis == -1 and x.ndim else np.moveaxis(x, axis, -1) for x in (a, b)]
    if rows[0].shape[-1] != rows[1].shape[-1]:
        raise ValueError(f"np.vecdot needs equal lengths along axis {axis} of {a.shape} and {b.shape}.")
    products = np.einsum("...i,...i->...", *rows)
    return np.expand_dims(products, axis) if keepdims else products


@handles("linalg.outer")
def _outer(x1: Operand, x2: Operand) -> Operand:
    a, b = operand(x1), operand(x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"np.linalg.outer needs two vectors, but got shapes {a.shape} and {b.shape}.")
    return np.outer(a, b)


@handles("linalg.vector_norm")
def _vector_norm(x: Operand, *, axis: AxisLike = None, keepdims: bool = False, ord: Any = 2) -> Operand:
    joined = axes(axis, x.ndim)
    if len(joined) == 1:
        return np.linalg.norm(x, ord, joined, keepdims)
    others = [n for i, n in enumerate(x.shape) if i not in joined]
    length = math.prod(x.shape[i] for i in joined)
    vectors = np.moveaxis(x, joined, range(len(joined))).reshape(length, *others)
    norms = np.linalg.norm(vectors, ord, 0)
    return np.expand_dims(norms, joined) if keepdims else norms


@handles("unstack")
def _unstack(x: Operand, *, axis: int = 0) -> tuple[Operand, ...]:
    return tuple(np.moveaxis(x, axis, 0))


def _cumulative(function: Callable[..., Operand], initial: int) -> Callable[..., Operand]:
    def handler(
        x: Operand,
        *,
        axis: int | None = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        include_initial: bool = False,
    ) -> Operand:
        if axis is None and x.ndim > 1:
            raise ValueError(f"A cumulative sum or product of shape {x.shape} needs an axis.")
        x, axis = flat_if_none(operand_as(x, dtype, out), axis if x.ndim else None)
        totals = function(x, axis)
        if not include_initial:
            return totals
        first = np.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), initial, totals.dtype)
        return np.concatenate([first, totals], axis)

    return handler


add_handlers(
    {
        "cumulative_sum": _cumulative(np.cumsum, 0),
        "cumulative_prod": _cumulative(np.cumprod, 1),
        "matvec": lambda x1, x2: _vecdot(x1, operand(x2)[..., None, :]),
        "vecmat": lambda x1, x2: _vecdot(operand(x1)[..., None, :], operand(x2).mT),
        "linalg.matmul": lambda x1, x2: np.matmul(x1, x2),
        "linalg.matrix_transpose": lambda x: x.mT,
        "linalg.cross": lambda x1, x2, *, axis=-1: np.cross(x1, x2, axis=axis),
        "linalg.tensordot": lambda x1, x2, *, axes=2: np.tensordot(x1, x2, axes),
        "linalg.diagonal": lambda x, *, offset=0: np.diagonal(x, offset, -2, -1),
        "linalg.trace": lambda x, *, offset=0, dtype=None: np.trace(operand_as(x, dtype), offset, -2, -1),
        "linalg.matrix_norm": lambda x, *, keepdims=False, ord="fro": np.linalg.norm(
            x, ord, (-2, -1), keepdims
        ),
    }
)
