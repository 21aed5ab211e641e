"""NumPy's functions of samples along a line: `linspace`, `gradient` and `convolve`."""

import math
import operator
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from ..autograd.base.convert import blank
from ..autograd.base.types import Operand
from ..autograd.numpy_api.dispatch import axes, handles
from ..autograd.op import Op
from .common import AxisLike, float_type, operand, operand_as, slice_axis, traced_as


@handles("linspace")
def _linspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Operand:
    if operator.index(num) < 0:
        raise ValueError(f"np.linspace needs a num of 0 or more, not {num}.")
    start, stop = (x if type(x) in (int, float) else operand(x) for x in (start, stop))
    span, gaps = stop - start, num - 1 if endpoint else num
    step = span / gaps if gaps > 0 else math.nan
    counts = np.arange(num, dtype=float_type(span)).reshape(num, *[1] * span.ndim)
    points = counts * (step if gaps > 0 else span) + start
    if endpoint and num > 1:
        points = np.where(counts == gaps, stop, points)  # Rounding must not move the end.
    if dtype is not None and np.issubdtype(dtype, np.integer):
        points = np.floor(points)
    points = operand_as(np.moveaxis(points, 0, axis) if axis else points, dtype)
    return (points, step) if retstep else points


def _derivative_along(f: Operand, spacing: Operand, axis: int, edge_order: int) -> Operand:
    """The slope of the parabola through each sample and its neighbours."""

    def part(x: Operand, start: int | None, stop: int | None) -> Operand:
        return slice_axis(x, axis, start, stop)

    shape = [n - 1 if i == axis else 1 for i, n in enumerate(f.shape)]
    widths = np.diff(spacing).reshape(shape) if spacing.ndim else np.broadcast_to(spacing, shape)
    chords, before, after = np.diff(f, axis=axis) / widths, part(widths, 0, -1), part(widths, 1, None)
    if spacing.ndim:
        inner = (after * part(chords, 0, -1) + before * part(chords, 1, None)) / (before + after)
    else:
        inner = (part(f, 2, None) - part(f, 0, -2)) / (2 * spacing)
    first, last = part(chords, 0, 1), part(chords, -1, None)
    if edge_order == 2:  # A parabola's slope is linear, and equals the chord's halfway along.
        first, last = 2 * first - part(inner, 0, 1), 2 * last - part(inner, -1, None)
    return np.concatenate([first, inner, last], axis)


@handles("gradient")
def _gradient(f: Operand, *varargs: Operand, axis: AxisLike = None, edge_order: Literal[1, 2] = 1) -> Operand:
    f, spacings = operand(f), [operand(spacing) for spacing in varargs]
    with np.errstate(all="ignore"):  # NumPy checks the arguments.
        np.gradient(blank(f).astype(float), *map(blank, spacings), axis=axis, edge_order=edge_order)
    f, chosen = operand_as(f, float_type(f)), axes(axis, f.ndim)
    spacings = [operand_as(x, float_type(x)) for x in spacings or [np.ones((), f.dtype)]]
    spacings *= len(chosen) // len(spacings)
    derivatives = [
        operand_as(_derivative_along(f, x, i, edge_order), f.dtype) for x, i in zip(spacings, chosen)
    ]
    return derivatives[0] if len(derivatives) == 1 else tuple(derivatives)


def _convolve_by_products(a: Operand, v: Operand, mode: str) -> Operand:
    """For a trace. A few shifted copies of the longer input serve all the shifts, a block at a time."""
    a, v = (a, v) if len(a) >= len(v) else (v, a)
    if mode == "full":
        margin = np.zeros(len(v) - 1, a.dtype)
        a = np.concatenate([margin, a, margin])
    taps, outputs = len(v), len(a) - len(v) + 1
    shifts, length = sorted((taps, outputs))
    block, kernel = math.isqrt(shifts), v[::-1]
    padded = np.concatenate([a, np.zeros(block - 1, a.dtype)])
    copies = np.stack([padded[i : i + len(a)] for i in range(block)])
    windows = {i: copies[: min(block, shifts - i), i : i + length] for i in range(0, shifts, block)}
    if taps <= outputs:
        return sum(kernel[i : i + block] @ window for i, window in windows.items())
    return np.concatenate([window @ kernel for window in windows.values()])


def _convolve_rule(g: Operand, x: Operand, other: Operand, mode: str) -> Operand:
    return convolve(g, other[::-1], mode="full" if mode == "valid" and len(x) >= len(other) else "valid")


# fmt: off
convolve: Op = Op("convolve", traced_as(np.convolve, _convolve_by_products),
                  lambda g, y, a, v, mode: _convolve_rule(g, a, v, mode),
                  lambda g, y, a, v, mode: _convolve_rule(g, v, a, mode), kind="product")
# fmt: on


@handles("convolve")
def _convolve(a: Operand, v: Operand, mode: str = "full") -> Operand:
    a, v = (x if x.ndim else x[None] for x in map(operand, (a, v)))
    if a.ndim > 1 or v.ndim > 1 or not (a.size and v.size):
        raise ValueError(f"np.convolve needs two vectors that are not empty, not {a.shape} and {v.shape}.")
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"np.convolve got mode={mode!r}. Choose from full, same and valid.")
    if mode != "same":
        return convolve(a, v, mode=mode)
    shorter, longer = sorted((len(a), len(v)))
    start = (shorter - 1) // 2
    return convolve(a, v, mode="full")[start : start + longer]
