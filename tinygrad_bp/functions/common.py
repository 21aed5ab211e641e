"""Helpers for the ops and handlers of this package."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ..autograd.base.types import ArrayLike, DType, GraphArray, Operand, Shape
from ..autograd.internals.inputs import as_operand
from ..autograd.numpy_api.dispatch import Unsupported

# What NumPy's functions take as `axis`.
AxisLike: TypeAlias = int | tuple[int, ...] | None

# For a forward that computes several formulas and picks one: the others may overflow.
ignore_float_errors = np.errstate(all="ignore")


def operand(x: ArrayLike) -> Operand:
    """A Value or an array, from anything that NumPy would take for an array, lists of Values included."""
    return as_operand(x, "An argument")


def operand_as(a: Operand, dtype: DTypeLike | None = None, out: object = None) -> Operand:
    """`operand(a)`, cast to NumPy's usual `dtype` argument. Its `out` argument is refused."""
    if out is not None:
        raise Unsupported("out")
    a = operand(a)
    return a if dtype is None or a.dtype == dtype else a.astype(dtype)


def reshaped(a: Operand, shape: Shape) -> Operand:
    """`a.reshape(shape)`, with no node if nothing would change."""
    return a if a.shape == shape else a.reshape(shape)


def flat_if_none(a: Operand, axis: int | None) -> tuple[Operand, int]:
    """An operand and one non-negative axis of it, where None means the flattened operand."""
    if axis is None:
        a, axis = reshaped(a, (a.size,)), 0
    return a, np.lib.array_utils.normalize_axis_index(axis, a.ndim)


def slice_axis(
    x: Operand, axis: int, start: int | None, stop: int | None, step: int | None = None
) -> Operand:
    return x[(slice(None),) * axis + (slice(start, stop, step),)]


def traced_as(
    on_arrays: Callable[..., Operand], in_other_ops: Callable[..., Operand]
) -> Callable[..., Operand]:
    """A forward that is NumPy's own on arrays, and simpler ops on tracers, for the compiler and exports."""

    def forward(*inputs: Operand, **options: Any) -> Operand:
        is_traced = any(isinstance(x, GraphArray) for x in inputs)
        return in_other_ops(*inputs, **options) if is_traced else on_arrays(*inputs, **options)

    return forward


def inf_if_zero(length: Operand) -> Operand:
    """A divisor that gives 0 where `length` is 0. That is the gradient we give a norm at the origin."""
    return np.where(length == 0, np.inf, length)


def masked_by(weight: Operand, x: Operand) -> Operand:
    """`x` without the infinities and NaNs that a zero `weight` is about to cancel."""
    return np.where((weight == 0) & ~np.isfinite(x), 0, x)


def float_type(*inputs: Operand) -> DType:
    """The dtype of a smooth function of these arrays and numbers."""
    return np.result_type(1.0, *(getattr(x, "dtype", x) for x in inputs))


def polynomial(x: Operand, coefficients: Sequence[float]) -> Operand:
    """Horner's scheme, with the constant term first."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def from_scipy(name: str) -> Callable[..., Operand]:
    """A forward that is `scipy.special`'s own. Such an op is only reached by a user's call to SciPy."""

    def forward(*inputs: Operand) -> Operand:
        function = getattr(importlib.import_module("scipy.special"), name)
        return function(*inputs).astype(float_type(*inputs), copy=False)

    return forward
