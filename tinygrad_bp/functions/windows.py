"""Sliding windows over an array's last axes, which convolution and pooling are made of.

On arrays, these ops keep the first axis, the batch, innermost in memory. NumPy's loops then run along it, and
not along a window's three or five elements.
"""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from ..autograd import array_ops
from ..autograd.array_ops import Axes, with_axes
from ..autograd.base.convert import blank
from ..autograd.base.types import Operand
from ..autograd.numpy_api.dispatch import handles
from ..autograd.op import Op
from .common import AxisLike, traced_as

Sizes = tuple[int, ...]
Widths = tuple[tuple[int, int], ...]  # of a border: (before, after) for each of the last axes


def window_view(x: np.ndarray, size: Sizes, stride: Sizes) -> np.ndarray:
    """From shape (..., height, width) to (..., rows of windows, columns of windows, *size), with no copy."""
    every: Any = sliding_window_view(x, size, tuple(range(-len(size), 0)))
    return every[(..., *(slice(None, None, step) for step in stride), *[slice(None)] * len(size))]


def _laid_out(x: np.ndarray, order: list[int]) -> np.ndarray:
    """`x`, with its axes in this order in memory."""
    return np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))


def _windows(x: np.ndarray, size: Sizes, stride: Sizes) -> np.ndarray:
    lead, ndim = x.ndim - len(size), x.ndim
    view = window_view(_laid_out(x, [*range(1, ndim), 0]), size, stride)
    return _laid_out(view, [*range(1, lead), *range(ndim, view.ndim), *range(lead, ndim), 0])


def _windows_by_indexing(x: Operand, size: Sizes, stride: Sizes) -> Operand:
    shape = window_view(blank(x), size, stride).shape[-2 * len(size) :]
    counters: Any = np.indices(shape, sparse=True)
    starts, offsets = counters[: len(size)], counters[len(size) :]
    return x[..., *(start * step + offset for start, step, offset in zip(starts, stride, offsets))]


def _fold(parts: Operand, lengths: Sizes, stride: Sizes) -> Operand:
    """Add each window back onto the place that it came from."""
    k = len(lengths)
    lead, counts, size = parts.shape[: -2 * k], parts.shape[-2 * k : -k], parts.shape[-k:]
    parts = np.moveaxis(parts, 0, -1)
    pieces, places = [], []
    for offsets in np.ndindex(size):
        pieces.append(parts[(..., *offsets, slice(None))])
        spans = [slice(i, i + n * step, step) for i, n, step in zip(offsets, counts, stride)]
        places.append((..., *spans, slice(None)))
    total = array_ops.scatter(*pieces, indices=tuple(places), shape=(*lead[1:], *lengths, lead[0]))
    return np.moveaxis(total, -1, 0)


def _fold_by_padding(parts: Operand, lengths: Sizes, stride: Sizes) -> Operand:
    """`_fold` for the exports, which cannot add in place: pad each slice of the windows, and sum those."""
    first = parts.ndim - 2 * len(lengths)
    for axis, (length, step) in enumerate(zip(lengths, stride), first):
        parts = np.moveaxis(parts, (axis, first + len(lengths)), (-2, -1))
        *lead, count, size = parts.shape
        blocks = math.ceil(length / step)  # Each window starts a block of `step` elements.
        shifted = []
        for shift, start in enumerate(range(0, size, step)):
            piece = parts[..., start : start + step]
            shifted.append(bordered(piece, ((shift, blocks - count - shift), (0, step - piece.shape[-1]))))
        total: Operand = sum(shifted[1:], shifted[0])
        parts = np.moveaxis(total.reshape(*lead, blocks * step)[..., :length], -1, axis)
    return parts


def inside(widths: Widths) -> tuple[Any, ...]:
    """The index that leaves out a border."""
    return ..., *(slice(before, -after or None) for before, after in widths)


def _zero_pad(x: np.ndarray, widths: Widths) -> np.ndarray:
    lead = x.ndim - len(widths)
    padded = np.zeros_like(x, shape=(*x.shape[:lead], *(n + sum(w) for n, w in zip(x.shape[lead:], widths))))
    padded[inside(widths)] = x
    return padded


def bordered(x: Operand, widths: Widths, fill: float = 0.0) -> Operand:
    """`x` with a border on its last axes, as wide as each (before, after)."""
    for axis, pair in enumerate(widths, x.ndim - len(widths)):
        before, after = (
            np.broadcast_to(x.dtype.type(fill), (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in pair
        )
        x = np.concatenate([part for part in (before, x, after) if part is x or part.shape[axis]], axis)
    return x


def _first_max_rule(g: Operand, y: Operand, x: Operand, axis: Axes, keepdims: bool) -> Operand:
    shape = [n if i in axis else 1 for i, n in enumerate(x.shape)]
    countdown = np.arange(math.prod(shape), 0, -1, dtype=x.dtype).reshape(shape)
    ranks = (x == with_axes(y, x, axis)) * countdown
    return (ranks == ranks.max(axis, keepdims=True)) * with_axes(g, x, axis)


def _windows_rule(g: Operand, y: Operand, x: Operand, size: Sizes, stride: Sizes) -> Operand:
    return fold(g, lengths=x.shape[-len(size) :], stride=stride)


def _fold_rule(g: Operand, y: Operand, parts: Operand, lengths: Sizes, stride: Sizes) -> Operand:
    return windows(g, size=parts.shape[-len(lengths) :], stride=stride)


windows: Op = Op("windows", traced_as(_windows, _windows_by_indexing), _windows_rule, kind="move")
fold: Op = Op("fold", traced_as(_fold, _fold_by_padding), _fold_rule, kind="move")
zero_pad = Op(
    "zero_pad",
    traced_as(_zero_pad, bordered),
    lambda g, y, x, widths: g[inside(widths)],
    kind="move",
)
# As max, but of equal elements the first gets the whole gradient, as in PyTorch's pooling.
first_max = Op("first_max", array_ops.max.forward, _first_max_rule, kind="axis")


@handles("lib.stride_tricks.sliding_window_view")
def _sliding_window_view(x: Operand, window_shape: int | Sizes, axis: AxisLike = None) -> Operand:
    size = sliding_window_view(blank(x), window_shape, axis).shape[x.ndim :]  # NumPy checks the arguments.
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    for i, length in zip(axes, size):
        slid = windows(np.moveaxis(x, i, -1)[None], size=(length,), stride=(1,))
        x = np.moveaxis(slid[0], -2, i)
    return x
