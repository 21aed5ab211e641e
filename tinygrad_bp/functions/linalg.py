"""`np.linalg`: norms, solving, inverses, determinants and Cholesky factors, on stacks of matrices too."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..autograd.array_ops import Axes, count, extreme_rule, with_axes
from ..autograd.base.types import Operand
from ..autograd.functional.cusps import HALF_SQUARES
from ..autograd.internals.storage import array_of
from ..autograd.numpy_api.dispatch import Unsupported, add_handlers, axes, handles
from ..autograd.op import Op
from .common import AxisLike, inf_if_zero, masked_by, operand


def _norm(x: Operand, ord: float, axis: Axes, keepdims: bool) -> Operand:
    if ord == 2:
        return np.sqrt((x * x).sum(axis, keepdims=keepdims))
    if abs(ord) == np.inf:
        return abs(x).max(axis, keepdims=keepdims) if ord > 0 else abs(x).min(axis, keepdims=keepdims)
    return (abs(x) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)


def _norm_rule(g: Operand, y: Operand, x: Operand, ord: float, axis: Axes, keepdims: bool) -> Operand:
    if abs(ord) == np.inf:
        return extreme_rule(g, y, abs(x), axis, keepdims) * np.sign(x)
    g, part = with_axes(g, x, axis), x / inf_if_zero(with_axes(y, x, axis))
    if ord in (1, 2):
        return g * (np.sign(x) if ord == 1 else part)
    return g * np.where(part == 0, 0, np.sign(x) * abs(part) ** (ord - 1))


def _as_columns(x: Operand, b: Operand) -> Operand:
    return x[..., None] if b.ndim == 1 else x


def _solve_transposed(g: Operand, y: Operand, a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """a⁻ᵀg and y as columns. Each column is a system of its own, which a zero gradient leaves out."""
    g, y = _as_columns(g, b), _as_columns(y, b)
    used = abs(g).sum(-2, keepdims=True)
    return masked_by(used, np.linalg.solve(a.mT, g)), masked_by(used, y)


def _solve_matrix_rule(g: Operand, y: Operand, a: Operand, b: Operand) -> Operand:
    b_grad, solution = _solve_transposed(g, y, a, b)
    return -b_grad @ solution.mT


def _solve_target_rule(g: Operand, y: Operand, a: Operand, b: Operand) -> Operand:
    b_grad = _solve_transposed(g, y, a, b)[0]
    return b_grad[..., 0] if b.ndim == 1 else b_grad


def _cofactors(a: Operand, axis: Axes) -> Operand:
    """det(a)·a⁻ᵀ, which singular matrices have too: theirs come from the singular values."""
    det = np.linalg.det(a)[..., None, None]
    result = det * np.linalg.inv(np.where(det == 0, np.nan, a)).mT
    singular = np.isfinite(a).all(axis) & ~np.isfinite(result).all(axis)
    if singular.any():
        u, s, vt = np.linalg.svd(a[singular])
        others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[:, None, :]).prod(-1)
        result[singular] = np.linalg.det(u @ vt)[:, None, None] * (u * others[:, None, :]) @ vt
    return result


def _cofactors_rule(g: Operand, y: Operand, a: Operand, axis: Axes) -> Operand:
    # A determinant is linear in each row, so put in g's rows one at a time. No inverse is needed.
    row = np.eye(a.shape[-1], dtype=bool)[:, :, None]
    changed = np.where(row, g[..., None, :, :], a[..., None, :, :])
    return np.where(row, 0, on_matrices(cofactors)(changed)).sum(-3)


def _log_det_rule(g: Operand, y: Operand, a: Operand, axis: Axes) -> Operand:
    singular = y[..., None, None] == -np.inf  # It has no derivative, but must not stop the rest of a stack.
    return g[..., None, None] * np.linalg.inv(np.where(singular, np.nan, a)).mT


def _cholesky_rule(g: Operand, y: Operand, a: Operand, axis: Axes) -> Operand:
    # NumPy reads the lower triangle alone, so the whole gradient goes there.
    eye = np.eye(a.shape[-1], dtype=a.dtype)
    lower = np.tri(a.shape[-1], dtype=a.dtype) - eye / 2
    y = np.where((g == 0) & ~np.isfinite(y), eye, y)  # Unused entries may be anything that inverts.
    inverse = np.linalg.inv(y)
    half = inverse.mT @ (y.mT @ g * lower) @ inverse
    return (half + half.mT) * lower


# fmt: off
norm = Op("norm", _norm, _norm_rule, kind="axis")
solve = Op("solve", np.linalg.solve, _solve_matrix_rule, _solve_target_rule, kind="other")
inv = Op("inv", lambda a, axis: np.linalg.inv(a), lambda g, y, a, axis: -y.mT @ g @ y.mT, kind="axis")
cofactors: Op = Op("cofactors", _cofactors, _cofactors_rule, kind="axis")
det = Op("det", lambda a, axis: np.linalg.det(a),
         lambda g, y, a, axis: g[..., None, None] * cofactors(a, axis=axis), kind="axis", slope="{y}·{a}⁻ᵀ")
log_det = Op("slogdet", lambda a, axis: np.linalg.slogdet(a)[1], _log_det_rule, kind="axis", slope="{a}⁻ᵀ")
det_sign = Op("det_sign", lambda a, axis: np.linalg.slogdet(a)[0], None, kind="axis")
cholesky = Op("cholesky", lambda a, axis: np.linalg.cholesky(a), _cholesky_rule, kind="axis")
# fmt: on
HALF_SQUARES[norm] = lambda x, ord, axis, keepdims: [x] if ord == 2 or count(x, axis) == 1 else None


def on_matrices(op: Op) -> Callable[..., Operand]:
    """`op`, applied to the last two axes."""
    return lambda a, **options: op(a, axis=(a.ndim - 2, a.ndim - 1), **options)


class SlogdetResult(NamedTuple):
    sign: Operand
    logabsdet: Operand


add_handlers(
    {
        "linalg.inv": on_matrices(inv),
        "linalg.det": on_matrices(det),
        "linalg.solve": lambda a, b: solve(a, b),
        "linalg.slogdet": lambda a: SlogdetResult(
            array_of(on_matrices(det_sign)(a)), on_matrices(log_det)(a)
        ),
        "linalg.multi_dot": lambda arrays: functools.reduce(operator.matmul, map(operand, arrays)),
    }
)


@handles("linalg.cholesky")
def _cholesky(a: Operand, *, upper: bool = False) -> Operand:
    return _cholesky(a.mT).mT if upper else on_matrices(cholesky)(a)


@handles("linalg.matrix_power")
def _matrix_power(a: Operand, n: int) -> Operand:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(f"np.linalg.matrix_power needs square matrices, not shape {a.shape}.")
    if operator.index(n) < 0:
        return _matrix_power(np.linalg.inv(a), -n)
    if n < 2:
        return a if n else np.where(True, np.eye(a.shape[-1]), a)
    half = _matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@handles("linalg.norm")
def _linalg_norm(x: Operand, ord: Any = None, axis: AxisLike = None, keepdims: bool = False) -> Operand:
    axis = axes(axis, x.ndim)
    if ord is None or (ord == "fro" and len(axis) == 2):
        return norm(x, ord=2, axis=axis, keepdims=keepdims)
    if len(axis) == 1 and not isinstance(ord, str) and ord != 0:
        return norm(x, ord=float(ord), axis=axis, keepdims=keepdims)
    if len(axis) != 2 or ord not in ("nuc", 1, -1, 2, -2, np.inf, -np.inf):
        raise Unsupported(
            "ord", "Vectors take any number but 0; matrices take 'fro', 'nuc', ±1, ±2 and ±inf."
        )
    if ord in ("nuc", 2, -2):
        values: Operand = np.linalg.svdvals(np.moveaxis(x, axis, (-2, -1)))
        reduce = {"nuc": values.sum, 2: values.max, -2: values.min}[ord]
        size = abs(reduce(-1))  # for a derivative of 0 at 0, as other norms have
        return np.expand_dims(size, axis) if keepdims else size
    sums = norm(x, ord=1, axis=(axis[0] if abs(ord) == 1 else axis[1],), keepdims=True)
    return (np.max if ord > 0 else np.min)(sums, axis, keepdims=keepdims)
