"""NumPy's functions that work along axes: sums, products, spreads, running totals and sorting."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd import array_ops
from ..autograd.array_ops import Axes, count, extreme_rule, with_axes
from ..autograd.functional.cusps import HALF_SQUARES
from ..autograd.numpy_api.dispatch import Unsupported, add_handlers, axes, handles
from ..autograd.op import Op
from .common import along, flat_at_zero, flat_if_none, lowered, masked_by, operand, prepared


def _deviations(x: Any, axis: Axes) -> Any:
    return x - x.mean(axis, keepdims=True)


def _var(x: Any, axis: Axes, keepdims: bool, ddof: float) -> Any:
    return np.square(_deviations(x, axis)).sum(axis, keepdims=keepdims) / max(count(x, axis) - ddof, 0)


def _var_rule(g: Any, y: Any, x: Any, axis: Axes, keepdims: bool, ddof: float) -> Any:
    # Centring twice removes the mean's rounding error, which std would blow up where all x are equal.
    return with_axes(g, x, axis) * 2 * _deviations(_deviations(x, axis), axis) / max(count(x, axis) - ddof, 0)


def _as_rows(x: Any, axis: Axes) -> tuple[Any, list[int]]:
    """`x` with the given axes merged into a last one, and the order that its axes were put in."""
    kept = [i for i in range(x.ndim) if i not in axis]
    return x.transpose([*kept, *axis]).reshape([*(x.shape[i] for i in kept), count(x, axis)]), [*kept, *axis]


def _products_before(x: Any, axis: int) -> Any:
    """1, x₀, x₀x₁, ...: one longer than `x`, ending in the whole product."""
    one = np.ones((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)
    return np.concatenate([one, np.cumprod(x, axis)], axis)


def _prod_by_cumprod(x: Any, axis: Axes, keepdims: bool) -> Any:
    product = _products_before(_as_rows(x, axis)[0], x.ndim - len(axis))[..., -1]
    return product.reshape([1 if i in axis else n for i, n in enumerate(x.shape)]) if keepdims else product


def _prod_rule(g: Any, y: Any, x: Any, axis: Axes, keepdims: bool) -> Any:
    # The product of the others. y / x would fail at a zero.
    rows, order = _as_rows(x, axis)
    before, after = (_products_before(r, rows.ndim - 1)[..., :-1] for r in (rows, rows[..., ::-1]))
    others = (before * after[..., ::-1]).reshape([x.shape[i] for i in order])
    return with_axes(g, x, axis) * others.transpose(np.argsort(order).tolist())


def _doublings(length: int) -> list[int]:
    """1, 2, 4, ... below `length`. A running total needs one whole-array step for each."""
    return [2**i for i in range(max(length - 1, 0).bit_length())]


def _running(combine: np.ufunc) -> Callable[..., Any]:
    def by_doubling(x: Any, axis: Axes) -> Any:
        (i,) = axis
        for step in _doublings(x.shape[i]):
            later = combine(along(x, i, step, None), along(x, i, None, -step))
            x = np.concatenate([along(x, i, None, step), later], i)
        return x

    return lowered(lambda x, axis: combine.accumulate(x, axis[0]), by_doubling)


def _cumprod_rule(g: Any, y: Any, x: Any, axis: Axes) -> Any:
    # total[k] = g[k] + x[k+1]·total[k+1], solved without dividing by x.
    (i,) = axis
    total, factors = g, along(x, i, 1, None)
    for step in _doublings(x.shape[i]):
        later = along(total, i, step, None)
        head = along(total, i, None, -step) + later * masked_by(later, factors)
        total = np.concatenate([head, along(total, i, -step, None)], i)
        factors = along(factors, i, None, -step) * along(factors, i, step, None)
    return total * masked_by(total, along(_products_before(x, i), i, None, -1))


def _diff(x: Any, n: int, axis: Axes) -> Any:
    for _ in range(n):
        x = along(x, axis[0], 1, None) - along(x, axis[0], None, -1)
    return x


def _diff_rule(g: Any, y: Any, x: Any, n: int, axis: Axes) -> Any:
    padded = np.pad(g, [(n, n) if i in axis else (0, 0) for i in range(x.ndim)])
    return along((-1) ** n * np.diff(padded, n, axis[0]), axis[0], None, x.shape[axis[0]])


def _sort_rule(g: Any, y: Any, x: Any, axis: Axes) -> Any:
    ranks = np.argsort(np.argsort(x, axis[0], kind="stable"), axis[0])
    return np.take_along_axis(g, ranks, axis[0])


def _median_rule(g: Any, y: Any, x: Any, axis: Axes, keepdims: bool) -> Any:
    ordered, n = np.sort(_as_rows(x, axis)[0]), count(x, axis)
    middles = ((n - 1) // 2, n // 2) if n else ()
    return sum((extreme_rule(g / 2, ordered[..., i], x, axis, keepdims) for i in middles), np.zeros_like(x))


# fmt: off
var = Op("var", _var, _var_rule, kind="axis", slope="2·({x} - mean({x})) / {n}")
std = Op("std", lambda x, **options: np.sqrt(_var(x, **options)),
         lambda g, y, x, **options: _var_rule(g / flat_at_zero(2 * y), y, x, **options),
         kind="axis", slope="({x} - mean({x})) / ({n}·{y})")
prod = Op("prod", lowered(np.prod, _prod_by_cumprod), _prod_rule, kind="axis", slope="{y} / {x}")
median = Op("median", np.median, _median_rule, kind="axis")
cumsum = Op("cumsum", _running(np.add), lambda g, y, x, axis: along(
    np.cumsum(along(g, axis[0], None, None, -1), axis[0]), axis[0], None, None, -1), kind="axis")
cumprod = Op("cumprod", _running(np.multiply), _cumprod_rule, kind="axis")
diff = Op("diff", _diff, _diff_rule, kind="axis")
sort = Op("sort", lambda x, axis: np.sort(x, axis[0]), _sort_rule, kind="axis")
# fmt: on
HALF_SQUARES[std] = lambda x, **options: [_var_rule(x.dtype.type(0.5), None, x, **options)]


def _total(op: Op) -> Callable[..., Any]:
    def handler(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        if dtype is not None or out is not None:
            a = prepared(a, dtype, out)
        return op(a, axis=axes(axis, a.ndim), keepdims=keepdims)

    return handler


def _extreme(op: Op, pairwise: np.ufunc, neutral: float) -> Callable[..., Any]:
    def handler(
        a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, initial: Any = None
    ) -> Any:
        a, axis = prepared(a, None, out), axes(axis, a.ndim)
        if initial is not None and not count(a, axis):
            return a.sum(axis, keepdims=keepdims) + initial
        best = op(a, axis=axis, keepdims=keepdims)
        return best if initial is None or initial == neutral else pairwise(best, initial)

    return handler


def _spread(op: Op) -> Callable[..., Any]:
    def handler(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        correction: Any = None,
    ) -> Any:
        if correction is not None and ddof != 0:
            raise ValueError(f"np.{op.name} got both ddof and correction, which mean the same. Give one.")
        ddof = ddof if correction is None else correction
        return op(
            prepared(a, dtype, out), axis=axes(axis, a.ndim), keepdims=keepdims, ddof=np.array(ddof).item()
        )

    return handler


def _cumulative(op: Op) -> Callable[..., Any]:
    def handler(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        a, axis = flat_if_none(prepared(a, dtype, out), axis if a.ndim else None)
        return op(a.astype(int) if a.dtype == bool else a, axis=(axis,))

    return handler


add_handlers({"sum": _total(array_ops.sum), "mean": _total(array_ops.mean), "prod": _total(prod)})
add_handlers({"var": _spread(var), "std": _spread(std)})
add_handlers({"cumsum": _cumulative(cumsum), "cumprod": _cumulative(cumprod)})
handles("max", "amax")(_extreme(array_ops.max, np.maximum, -math.inf))
handles("min", "amin")(_extreme(array_ops.min, np.minimum, math.inf))


@handles("median")
def _median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return median(a, axis=axes(axis, a.ndim), keepdims=keepdims)


@handles("ptp")
def _ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return a.max(axis, out, keepdims) - a.min(axis, out, keepdims)


@handles("nansum")
def _nansum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return np.sum(np.where(a != a, 0, a), axis, dtype, out, keepdims)


@handles("nanmean")
def _nanmean(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    total = _nansum(a, axis, dtype, out, keepdims)
    return total / (a == a).astype(total.dtype).sum(axis, keepdims=keepdims)


@handles("average")
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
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
def _sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    a, axis = flat_if_none(a, axis)
    return sort(a, axis=(axis,))


@handles("diff")
def _differences(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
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
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y, axis = flat_if_none(operand(y), axis)
    if x is not None:
        x = operand(x)
        dx = np.diff(x, axis=axis) if x.ndim > 1 else np.diff(x).reshape(-1, *[1] * (y.ndim - axis - 1))
    return ((along(y, axis, 1, None) + along(y, axis, None, -1)) * dx).sum(axis) / 2
