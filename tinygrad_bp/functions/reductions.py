"""NumPy's functions that work along axes: sums, products, variances, running totals and sorting."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from ..autograd import array_ops
from ..autograd.array_ops import Axes, count, extreme_rule, with_axes
from ..autograd.base.types import Operand
from ..autograd.functional.cusps import HALF_SQUARES
from ..autograd.numpy_api.dispatch import Unsupported, add_handlers, axes, handles
from ..autograd.op import Op
from .common import (
    AxisLike,
    flat_if_none,
    inf_if_zero,
    masked_by,
    operand,
    operand_as,
    slice_axis,
    traced_as,
)


def _deviations(x: Operand, axis: Axes) -> Operand:
    return x - x.mean(axis, keepdims=True)


def _var(x: Operand, axis: Axes, keepdims: bool, ddof: float) -> Operand:
    return np.square(_deviations(x, axis)).sum(axis, keepdims=keepdims) / max(count(x, axis) - ddof, 0)


def _var_rule(g: Operand, y: Operand, x: Operand, axis: Axes, keepdims: bool, ddof: float) -> Operand:
    # Centring twice removes the mean's rounding error, which std would blow up where all x are equal.
    return with_axes(g, x, axis) * 2 * _deviations(_deviations(x, axis), axis) / max(count(x, axis) - ddof, 0)


def _as_rows(x: Operand, axis: Axes) -> tuple[Operand, list[int]]:
    """`x` with the given axes merged into a last one, and the order that its axes were put in."""
    kept = [i for i in range(x.ndim) if i not in axis]
    return x.transpose([*kept, *axis]).reshape([*(x.shape[i] for i in kept), count(x, axis)]), [*kept, *axis]


def _products_before(x: Operand, axis: int) -> Operand:
    """1, x₀, x₀x₁, ...: one longer than `x`, ending in the whole product."""
    one = np.ones((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)
    return np.concatenate([one, np.cumprod(x, axis)], axis)


def _prod_by_cumprod(x: Operand, axis: Axes, keepdims: bool) -> Operand:
    product = _products_before(_as_rows(x, axis)[0], x.ndim - len(axis))[..., -1]
    return product.reshape([1 if i in axis else n for i, n in enumerate(x.shape)]) if keepdims else product


def _prod_rule(g: Operand, y: Operand, x: Operand, axis: Axes, keepdims: bool) -> Operand:
    # The product of the others. y / x would fail at a zero.
    rows, order = _as_rows(x, axis)
    before, after = (_products_before(r, rows.ndim - 1)[..., :-1] for r in (rows, rows[..., ::-1]))
    others = (before * after[..., ::-1]).reshape([x.shape[i] for i in order])
    return with_axes(g, x, axis) * others.transpose(np.argsort(order).tolist())


def _doublings(length: int) -> list[int]:
    """1, 2, 4, ... below `length`. A running total needs one whole-array step for each."""
    return [2**i for i in range(max(length - 1, 0).bit_length())]


def _running(combine: np.ufunc) -> Callable[..., Operand]:
    def by_doubling(x: Operand, axis: Axes) -> Operand:
        (i,) = axis
        for step in _doublings(x.shape[i]):
            later = combine(slice_axis(x, i, step, None), slice_axis(x, i, None, -step))
            x = np.concatenate([slice_axis(x, i, None, step), later], i)
        return x

    return traced_as(lambda x, axis: combine.accumulate(x, axis[0]), by_doubling)


def _cumsum_rule(g: Operand, y: Operand, x: Operand, axis: Axes) -> Operand:
    (i,) = axis
    from_the_end = np.cumsum(slice_axis(g, i, None, None, -1), i)
    return slice_axis(from_the_end, i, None, None, -1)


def _cumprod_rule(g: Operand, y: Operand, x: Operand, axis: Axes) -> Operand:
    # total[k] = g[k] + x[k+1]·total[k+1], solved without dividing by x.
    (i,) = axis
    total, factors = g, slice_axis(x, i, 1, None)
    for step in _doublings(x.shape[i]):
        later = slice_axis(total, i, step, None)
        head = slice_axis(total, i, None, -step) + later * masked_by(later, factors)
        total = np.concatenate([head, slice_axis(total, i, -step, None)], i)
        factors = slice_axis(factors, i, None, -step) * slice_axis(factors, i, step, None)
    return total * masked_by(total, slice_axis(_products_before(x, i), i, None, -1))


def _diff(x: Operand, n: int, axis: Axes) -> Operand:
    for _ in range(n):
        x = slice_axis(x, axis[0], 1, None) - slice_axis(x, axis[0], None, -1)
    return x


def _diff_rule(g: Operand, y: Operand, x: Operand, n: int, axis: Axes) -> Operand:
    padded = np.pad(g, [(n, n) if i in axis else (0, 0) for i in range(x.ndim)])
    return slice_axis((-1) ** n * np.diff(padded, n, axis[0]), axis[0], None, x.shape[axis[0]])


def _sort_rule(g: Operand, y: Operand, x: Operand, axis: Axes) -> Operand:
    ranks = np.argsort(np.argsort(x, axis[0], kind="stable"), axis[0])
    return np.take_along_axis(g, ranks, axis[0])


def _median_rule(g: Operand, y: Operand, x: Operand, axis: Axes, keepdims: bool) -> Operand:
    ordered, n = np.sort(_as_rows(x, axis)[0]), count(x, axis)
    middles = ((n - 1) // 2, n // 2) if n else ()
    return sum((extreme_rule(g / 2, ordered[..., i], x, axis, keepdims) for i in middles), np.zeros_like(x))


# fmt: off
var = Op("var", _var, _var_rule, kind="axis", slope="2·({x} - mean({x})) / {n}")
std = Op("std", lambda x, **options: np.sqrt(_var(x, **options)),
         lambda g, y, x, **options: _var_rule(g / inf_if_zero(2 * y), y, x, **options),
         kind="axis", slope="({x} - mean({x})) / ({n}·{y})")
prod = Op("prod", traced_as(np.prod, _prod_by_cumprod), _prod_rule, kind="axis", slope="{y} / {x}")
median = Op("median", np.median, _median_rule, kind="axis")
cumsum = Op("cumsum", _running(np.add), _cumsum_rule, kind="axis")
cumprod = Op("cumprod", _running(np.multiply), _cumprod_rule, kind="axis")
diff = Op("diff", _diff, _diff_rule, kind="axis")
sort = Op("sort", lambda x, axis: np.sort(x, axis[0]), _sort_rule, kind="axis")
# fmt: on
HALF_SQUARES[std] = lambda x, **options: [_var_rule(x.dtype.type(0.5), None, x, **options)]


def _reduction(op: Op) -> Callable[..., Operand]:
    def handler(
        a: Operand,
        axis: AxisLike = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        keepdims: bool = False,
    ) -> Operand:
        if dtype is not None or out is not None:
            a = operand_as(a, dtype, out)
        return op(a, axis=axes(axis, a.ndim), keepdims=keepdims)

    return handler


def _extreme(op: Op, pairwise: np.ufunc, neutral: float) -> Callable[..., Operand]:
    def handler(
        a: Operand, axis: AxisLike = None, out: None = None, keepdims: bool = False, initial: Operand = None
    ) -> Operand:
        a, axis = operand_as(a, out=out), axes(axis, a.ndim)
        if initial is not None and not count(a, axis):
            return a.sum(axis, keepdims=keepdims) + initial
        best = op(a, axis=axis, keepdims=keepdims)
        return best if initial is None or initial == neutral else pairwise(best, initial)

    return handler


def _var_or_std(op: Op) -> Callable[..., Operand]:
    def handler(
        a: Operand,
        axis: AxisLike = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        correction: float | None = None,
    ) -> Operand:
        if correction is not None and ddof != 0:
            raise ValueError(f"np.{op.name} got both ddof and correction, which mean the same. Give one.")
        ddof = ddof if correction is None else correction
        a = operand_as(a, dtype, out)
        return op(a, axis=axes(axis, a.ndim), keepdims=keepdims, ddof=np.array(ddof).item())

    return handler


def _cumulative(op: Op) -> Callable[..., Operand]:
    def handler(
        a: Operand, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None
    ) -> Operand:
        a, axis = flat_if_none(operand_as(a, dtype, out), axis if a.ndim else None)
        return op(a.astype(int) if a.dtype == bool else a, axis=(axis,))

    return handler


add_handlers({"sum": _reduction(array_ops.sum), "mean": _reduction(array_ops.mean), "prod": _reduction(prod)})
add_handlers({"var": _var_or_std(var), "std": _var_or_std(std)})
add_handlers({"cumsum": _cumulative(cumsum), "cumprod": _cumulative(cumprod)})
handles("max", "amax")(_extreme(array_ops.max, np.maximum, -math.inf))
handles("min", "amin")(_extreme(array_ops.min, np.minimum, math.inf))


@handles("median")
def _median(a: Operand, axis: AxisLike = None, *, keepdims: bool = False) -> Operand:
    return median(a, axis=axes(axis, a.ndim), keepdims=keepdims)


@handles("ptp")
def _ptp(a: Operand, axis: AxisLike = None, out: None = None, keepdims: bool = False) -> Operand:
    return a.max(axis, out, keepdims) - a.min(axis, out, keepdims)


@handles("nansum")
def _nansum(
    a: Operand,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
) -> Operand:
    return np.sum(np.where(a != a, 0, a), axis, dtype, out, keepdims)


@handles("nanmean")
def _nanmean(
    a: Operand,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
) -> Operand:
    total = _nansum(a, axis, dtype, out, keepdims)
    return total / (a == a).astype(total.dtype).sum(axis, keepdims=keepdims)


@handles("average")
def _average(
    a: Operand, axis: AxisLike = None, weights: Operand = None, *, keepdims: bool = False
) -> Operand:
    if weights is None:
        return a.mean(axis, keepdims=keepdims)
    a, weights = operand(a), operand(weights)
    if weights.shape != a.shape:
        chosen = axes(axis, a.ndim)
        if axis is None or weights.shape != tuple(a.shape[i] for i in chosen):
            raise ValueError(f"np.average got weights of shape {weights.shape} for {a.shape}, axis={axis}.")
        weights = weights.transpose(np.argsort(chosen).tolist())
        weights = weights.reshape([n if i in chosen else 1 for i, n in enumerate(a.shape)])
    return (a * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims)


@handles("sort")
def _sort(
    a: Operand, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Operand:
    a, axis = flat_if_none(a, axis)
    return sort(a, axis=(axis,))


@handles("diff")
def _differences(
    a: Operand, n: int = 1, axis: int = -1, prepend: Operand = None, append: Operand = None
) -> Operand:
    a, axis = flat_if_none(operand(a), axis)
    if n < 0:
        raise ValueError(f"np.diff needs an order n of 0 or more, not {n}.")
    if a.dtype == bool:
        raise Unsupported("a", "Convert the mask with .astype(float).")
    if n and (prepend is not None or append is not None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [operand(part) for part in (prepend, a, append) if part is not None]
        a = np.concatenate([part if part.ndim else np.broadcast_to(part, edge) for part in parts], axis)
    return diff(a, n=n, axis=(axis,))


@handles("trapezoid")
def _trapezoid(y: Operand, x: Operand = None, dx: Operand = 1.0, axis: int = -1) -> Operand:
    y, axis = flat_if_none(operand(y), axis)
    if x is not None:
        x = operand(x)
        dx = np.diff(x, axis=axis) if x.ndim > 1 else np.diff(x).reshape(-1, *[1] * (y.ndim - axis - 1))
    return ((slice_axis(y, axis, 1, None) + slice_axis(y, axis, None, -1)) * dx).sum(axis) / 2
