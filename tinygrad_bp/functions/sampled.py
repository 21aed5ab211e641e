"""Functions of samples along a line: `linspace`, `gradient` and `convolve`."""

import math
import operator
from typing import Any

import numpy as np

from ..autograd.base.convert import blank
from ..autograd.numpy_api.dispatch import axes, handles
from ..autograd.op import Op
from .common import along, float_type, lowered, operand, prepared


@handles("linspace")
def _linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    if operator.index(num) < 0:
        raise ValueError(f"np.linspace needs a num of 0 or more, not {num}.")
    start, stop = (x if type(x) in (int, float) else operand(x) for x in (start, stop))
    span, gaps = stop - start, num - bool(endpoint)
    step = span / gaps if gaps > 0 else math.nan
    counts = np.arange(num, dtype=float_type(span)).reshape(num, *[1] * span.ndim)
    points = counts * (step if gaps > 0 else span) + start
    if endpoint and num > 1:
        points = np.where(counts == gaps, stop, points)  # Rounding must not move the end.
    if dtype is not None and np.issubdtype(dtype, np.integer):
        points = np.floor(points)
    points = prepared(np.moveaxis(points, 0, axis) if axis else points, dtype)
    return (points, step) if retstep else points


def _slopes_along(f: Any, spacing: Any, axis: int, edge_order: int) -> Any:
    """The slope of the parabola through each sample and its neighbours."""

    def part(x: Any, start: int | None, stop: int | None) -> Any:
        return along(x, axis, start, stop)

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
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    f, spacings = operand(f), [operand(spacing) for spacing in varargs]
    with np.errstate(all="ignore"):  # NumPy checks the arguments.
        np.gradient(blank(f).astype(float), *map(blank, spacings), axis=axis, edge_order=edge_order)
    f, chosen = prepared(f, float_type(f)), axes(axis, f.ndim)
    spacings = [prepared(x, float_type(x)) for x in spacings or [np.ones((), f.dtype)]]
    spacings *= len(chosen) // len(spacings)
    slopes = [prepared(_slopes_along(f, x, i, edge_order), f.dtype) for x, i in zip(spacings, chosen)]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _convolve_by_products(a: Any, v: Any, mode: str) -> Any:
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


def _convolve_rule(g: Any, x: Any, other: Any, mode: str) -> Any:
    return convolve(g, other[::-1], mode="full" if mode == "valid" and len(x) >= len(other) else "valid")


# fmt: off
convolve: Op = Op("convolve", lowered(np.convolve, _convolve_by_products),
                  lambda g, y, a, v, mode: _convolve_rule(g, a, v, mode),
                  lambda g, y, a, v, mode: _convolve_rule(g, v, a, mode), kind="product")
# fmt: on


@handles("convolve")
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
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
