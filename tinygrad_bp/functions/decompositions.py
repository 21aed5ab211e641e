"""`np.linalg`'s `eigh` and `svd`, and `pinv` and `lstsq`, which rest on them.

Values and vectors are separate ops, because the vectors of a repeated value have no derivative.
"""

from typing import Any, NamedTuple

import numpy as np

from ..autograd.array_ops import Axes
from ..autograd.base.mode import mode
from ..autograd.base.types import Operand
from ..autograd.internals.storage import array_of
from ..autograd.numpy_api.dispatch import Unsupported, handles
from ..autograd.numpy_api.indexing import AFTER_INDEXING
from ..autograd.op import Op
from .common import float_type, inf_if_zero, operand, operand_as
from .linalg import on_matrices

ROUNDING = 32  # Values count as equal within this many times eps times the largest.


class EighResult(NamedTuple):
    eigenvalues: Operand
    eigenvectors: Operand


class SVDResult(NamedTuple):
    U: Operand
    S: Operand
    Vh: Operand


def _refuse_arbitrary(g: Operand, unique: Operand) -> Operand:
    if np.any((abs(g) > 0) & (unique == 0)):
        raise np.linalg.LinAlgError(
            "The result depends on eigenvectors or singular vectors that have no derivative: any rotation of "
            "them would do as well, since their value is repeated, or zero in a matrix that is not square. "
            "Use only the values and the other vectors, picked first by indexing, as in v[:, -2:]; or "
            "np.linalg.solve, pinv or lstsq; or full_matrices=False, if the vectors are the spare ones."
        )
    return np.where(unique, g, 0)[()]


def _checked_rule(g: Operand, y: Operand, x: Operand, unique: Operand) -> Operand:
    # All vectors' derivatives pass here, wanted or not. A NaN spoils only a result that reads it.
    return g * np.where(unique, 1, np.nan).astype(g.dtype)


# Passes on the gradient of vectors, or raises if it is not defined. As an op, it also runs under a trace.
checked = Op("unique_vectors", _refuse_arbitrary, _checked_rule, None)


def _in_use_rule(g: Operand, y: Operand, vectors: Operand, unique: Operand) -> Operand:
    return g * checked(np.ones(unique.shape, g.dtype), unique)


# `checked` takes a gradient of 0 to mean that a vector is unused. But in v * log(w) @ v.T at w = (1, 1), it
# is 0 only at this very point. So at exact ties, this op refuses any vector that indexing has not left out.
in_use = Op("vectors", lambda vectors, unique: vectors * np.ones(np.shape(unique), bool), _in_use_rule, None)
AFTER_INDEXING.add(in_use)


def _for_use(vectors: Operand, tied: Operand, axis: int = -1) -> Operand:
    """The vectors as the user gets them. `tied` marks the first few along `axis`; any others are spare."""
    if not getattr(vectors, "requires_grad", False):
        return vectors
    spare = np.zeros((*tied.shape[:-1], vectors.shape[axis] - tied.shape[-1]), bool)
    tied = np.expand_dims(np.concatenate([tied, spare], -1), -2 if axis == -1 else -1)
    return in_use(vectors, np.broadcast_to(~tied, vectors.shape))


def _is_tied(values: Operand) -> Operand:
    values = array_of(values)
    return (values[..., None] == values[..., None, :]).sum(-1) > 1


def _largest(values: Operand) -> Operand:
    return abs(array_of(values)).max(-1, keepdims=True, initial=0)


def _is_rounding(x: Operand, values: Operand) -> Operand:
    return abs(array_of(x)) <= ROUNDING * float(np.finfo(values.dtype).eps) * _largest(values)


def _gaps(values: Operand) -> tuple[Operand, Operand]:
    """From a row of values: their differences, infinite where they vanish; and which values are simple."""
    gaps = values - values.mT
    equal = _is_rounding(gaps, values) | np.eye(values.shape[-1], dtype=bool)
    return np.where(equal, np.inf, gaps), equal.astype(values.dtype).sum(-2, keepdims=True) < 2


def _checked_at_zeros(g: Operand, simple: Operand) -> Operand:
    """Check the gradient of values where it is 0: there a second derivative would skip the vectors' check."""
    return checked(g, simple | (g != 0))


def _into_triangle(g: Operand, triangle: str) -> Operand:
    """NumPy reads one triangle of a symmetric matrix, so the whole gradient goes there."""
    n = g.shape[-1]
    lower = np.tri(n, dtype=g.dtype) - np.eye(n, dtype=g.dtype) / 2
    return (g + g.mT) * (lower.T if triangle == "U" else lower)


def _eigenvalues_rule(g: Operand, y: Operand, a: Operand, axis: Axes, triangle: str) -> Operand:
    v = eigenvectors(a, axis=axis, triangle=triangle)
    return _into_triangle(v * _checked_at_zeros(g, _gaps(y)[1]) @ v.mT, triangle)


def _eigenvectors_rule(g: Operand, y: Operand, a: Operand, axis: Axes, triangle: str) -> Operand:
    gaps, simple = _gaps(eigenvalues(a, axis=axis, triangle=triangle))
    return _into_triangle(y @ (y.mT @ checked(g, simple) / gaps) @ y.mT, triangle)


def _singular_vectors(a: Operand, axis: Axes, full: bool) -> Operand:
    """U and Vᵀ end to end in one row, since an op has one result."""
    u, _, vt = np.linalg.svd(a, full)
    return _packed(u, vt)


def _packed(*matrices: Operand) -> Operand:
    return np.concatenate([x.reshape((*x.shape[:-2], 1, x.shape[-2] * x.shape[-1])) for x in matrices], -1)


def _unpacked(row: Operand, a: Operand, full: bool) -> tuple[Operand, Operand]:
    *stack, m, n = a.shape
    columns, rows = (m, n) if full else (min(m, n), min(m, n))
    u, vt = row[..., : m * columns], row[..., m * columns :]
    return u.reshape((*stack, m, columns)), vt.reshape((*stack, rows, n))


def _thin_vectors(a: Operand) -> tuple[Operand, Operand]:
    return _unpacked(on_matrices(singular_vectors)(a, full=False), a, False)


def _singular_values_rule(g: Operand, y: Operand, a: Operand, axis: Axes) -> Operand:
    u, vt = _thin_vectors(a)
    simple = _gaps(y)[1] & (~_is_rounding(y, y) | (a.shape[-2] == a.shape[-1]))
    return u * _checked_at_zeros(g, simple) @ vt


def _singular_vectors_rule(g: Operand, y: Operand, a: Operand, axis: Axes, full: bool) -> Operand:
    u, vt = _unpacked(y, a, full)
    gu, gvt = _unpacked(g, a, full)
    s = singular_values(a, axis=axis)
    scale = inf_if_zero(_largest(s))  # The vectors ignore it, and squares of s might overflow.
    a, s = a / scale, s / scale
    if a.shape[-2] >= a.shape[-1]:
        return _from_tall_vectors(gu, gvt.mT, a, u, s, vt.mT) / scale
    return _from_tall_vectors(gvt.mT, gu, a.mT, vt.mT, s, u).mT / scale


def _from_tall_vectors(gu: Operand, gv: Operand, a: Operand, u: Operand, s: Operand, v: Operand) -> Operand:
    """The gradient of a matrix with at least as many rows as columns."""
    m, n = a.shape[-2:]
    gaps, simple = _gaps(s)
    zero = _is_rounding(s, s)
    u, spare, gu, g_spare = u[..., :n], u[..., n:], gu[..., :n], gu[..., n:]
    gu, gv = checked(gu, simple & ~zero if m > n else simple), checked(gv, simple)
    left, right, sums = u.mT @ gu, v.mT @ gv, np.where(gaps == np.inf, np.inf, s + s.mT)
    # a @ v is u·s, but has a derivative even where s is 0 and u is arbitrary.
    inside = u @ ((left - left.mT) / gaps / sums) * s + a @ v @ ((right - right.mT) / gaps / sums)
    if m == n:
        return inside @ v.mT
    outside = gu - u @ left
    if spare.shape[-1]:  # The vectors that `full_matrices` adds all have the value zero.
        unique = ~zero.any(-1, keepdims=True) & (m - n == 1)
        outside = outside - spare @ (checked(g_spare, unique).mT @ u)
    return (inside + outside / np.where(zero, np.inf, s)) @ v.mT


def _pinv_rule(g: Operand, y: Operand, a: Operand, axis: Axes, cutoff: float) -> Operand:
    if a.shape[-2] < a.shape[-1]:  # The products below are ordered to stay small for a tall matrix.
        return _pinv_rule(g.mT, y.mT, a.mT, axis, cutoff).mT
    # Golub and Pereyra's formula. It needs no singular vectors, so repeated values do no harm.
    left, right = g.mT @ (y @ y.mT), y.mT @ (y @ g.mT)
    grad = (left - a @ (y @ left)) + (right - right @ (y @ a)) - y.mT @ (g @ y.mT)
    if cutoff <= max(ROUNDING, a.shape[-2]) * np.finfo(a.dtype).eps:
        return grad
    # That formula takes the singular values below the cutoff for zeros. This corrects for those that are not.
    u, vt = _thin_vectors(a)
    s = singular_values(a, axis=axis)
    is_kept = s > cutoff * _largest(s)
    kept, dropped = np.where(is_kept, s, np.inf).mT, np.where(is_kept | _is_rounding(s, s), 0, s)
    ratio = dropped / kept
    across = ratio / inf_if_zero((kept - dropped) * (kept + dropped))
    along, turned = ratio * across, vt @ g @ u
    return grad + u @ ((along + along.mT) * turned.mT + (across + across.mT) * turned) @ vt


# fmt: off
eigenvalues: Op = Op("eigvalsh", lambda a, axis, triangle: np.linalg.eigvalsh(a, triangle)[..., None, :],
                     _eigenvalues_rule, kind="axis")
eigenvectors: Op = Op("eigenvectors", lambda a, axis, triangle: np.linalg.eigh(a, triangle)[1],
                      _eigenvectors_rule, kind="axis")
singular_values: Op = Op("svdvals", lambda a, axis: np.linalg.svdvals(a)[..., None, :],
                         _singular_values_rule, kind="axis")
singular_vectors: Op = Op("singular_vectors", _singular_vectors, _singular_vectors_rule, kind="axis")
pinv = Op("pinv", lambda a, axis, cutoff: np.linalg.pinv(a, cutoff), _pinv_rule, kind="axis")
# fmt: on


@handles("linalg.eigvalsh")
def _eigvalsh(a: Operand, UPLO: str = "L") -> Operand:
    return on_matrices(eigenvalues)(a, triangle=UPLO.upper())[..., 0, :]


@handles("linalg.eigh")
def _eigh(a: Operand, UPLO: str = "L") -> Operand:
    values, vectors = _eigvalsh(a, UPLO), on_matrices(eigenvectors)(a, triangle=UPLO.upper())
    return EighResult(values, _for_use(vectors, _is_tied(values)))


@handles("linalg.svdvals")
def _svdvals(x: Operand) -> Operand:
    return on_matrices(singular_values)(x)[..., 0, :]


@handles("linalg.svd")
def _svd(a: Operand, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Operand:
    if not compute_uv:
        return np.sort(abs(_eigvalsh(a)))[..., ::-1] if hermitian else _svdvals(a)
    if hermitian:
        return _hermitian_svd(a)
    u, vt = _unpacked(on_matrices(singular_vectors)(a, full=bool(full_matrices)), a, full_matrices)
    s, (m, n) = _svdvals(a), a.shape[-2:]
    tied, zero = _is_tied(s), array_of(s) == 0  # On the longer side, a zero ties with the spare vectors.
    return SVDResult(_for_use(u, tied | (zero & (m > n))), s, _for_use(vt, tied | (zero & (n > m)), axis=-2))


def _hermitian_svd(a: Operand) -> SVDResult:
    values, vectors = _eigvalsh(a), on_matrices(eigenvectors)(a, triangle="L")
    order = np.argsort(abs(values))[..., ::-1]
    values, u = np.take_along_axis(values, order, -1), np.take_along_axis(vectors, order[..., None, :], -1)
    vt, tied = np.where(values[..., None] < 0, -u.mT, u.mT), _is_tied(values)
    return SVDResult(_for_use(u, tied), abs(values), _for_use(vt, tied, axis=-2))


def _cutoff(given: Operand, name: str, default: float) -> float:
    if np.ndim(given):
        raise Unsupported(name, "Give one number for the whole stack.")
    return float(default if given is None else given)


@handles("linalg.pinv")
def _pinv(a: Operand, rcond: float | None = None, hermitian: bool = False, *, rtol: Any = ...) -> Operand:
    if rtol is ...:
        cutoff = _cutoff(rcond, "rcond", 1e-15)
    elif rcond is None:
        cutoff = _cutoff(rtol, "rtol", max(a.shape[-2:]) * np.finfo(float_type(a)).eps)
    else:
        raise ValueError("np.linalg.pinv got both rcond and rtol, which mean the same. Give one.")
    if hermitian:
        a = np.where(np.tri(a.shape[-1], dtype=bool), a, a.mT)
    return on_matrices(pinv)(a, cutoff=cutoff)


@handles("linalg.lstsq")
def _lstsq(a: Operand, b: Operand, rcond: float | None = None) -> Operand:
    a, b = operand(a), operand(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError(
            f"np.linalg.lstsq needs a matrix, and a vector or matrix with as many rows, not {a.shape} and "
            f"{b.shape}. For stacks, use bp.vmap or np.linalg.pinv(a) @ b."
        )
    m, n = a.shape
    dtype, eps = float_type(a, b), np.finfo(np.float64).eps
    a, b = operand_as(a, np.float64), operand_as(b, np.float64)  # NumPy solves in float64 too.
    cutoff = _cutoff(rcond, "rcond", max(m, n) * eps)
    cutoff = cutoff if 0 < cutoff < 1 else eps / 2  # as LAPACK does
    inverse, s = _pinv(a, cutoff), _svdvals(a)
    x = inverse @ b
    x = x + inverse @ (b - a @ x)  # This wins back the digits that forming an inverse loses.
    rank = (array_of(s) > cutoff * _largest(s)).sum().astype(np.int32)
    # NumPy leaves out the residuals at deficient rank, but a trace's shapes cannot depend on its numbers.
    has_residuals = m > n and (mode.trace is not None or rank == n)
    residuals = np.square(b - a @ x).sum(0).reshape(-1) if has_residuals else np.zeros(0)
    return operand_as(x, dtype), operand_as(residuals, dtype), rank, operand_as(s, dtype)
