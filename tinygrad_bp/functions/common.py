"""What the handlers share."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..autograd.base.types import GraphArray
from ..autograd.internals.inputs import as_operand
from ..autograd.numpy_api.dispatch import Unsupported

# For a forward that works out several formulas and picks one: the others may overflow.
quietly = np.errstate(all="ignore")


def operand(x: Any) -> Any:
    """A Value or an array, from anything that NumPy would take for an array, lists of Values included."""
    return as_operand(x, "An argument")


def prepared(a: Any, dtype: Any = None, out: Any = None) -> Any:
    """An operand, after NumPy's usual `dtype` and `out` arguments."""
    if out is not None:
        raise Unsupported("out")
    a = operand(a)
    return a if dtype is None or a.dtype == dtype else a.astype(dtype)


def reshaped(a: Any, shape: tuple[int, ...]) -> Any:
    """`a.reshape(shape)`, with no node if nothing would change."""
    return a if a.shape == shape else a.reshape(shape)


def flat_if_none(a: Any, axis: int | None) -> tuple[Any, int]:
    """An operand and one non-negative axis of it, where None means the flattened operand."""
    if axis is None:
        a, axis = reshaped(a, (a.size,)), 0
    return a, np.lib.array_utils.normalize_axis_index(axis, a.ndim)


def along(x: Any, axis: int, start: int | None, stop: int | None, step: int | None = None) -> Any:
    return x[(slice(None),) * axis + (slice(start, stop, step),)]


def lowered(exact: Callable[..., Any], in_other_ops: Callable[..., Any]) -> Callable[..., Any]:
    """A forward that is NumPy's own on arrays. Under a trace it gives simpler ops, to compile."""

    def forward(*inputs: Any, **options: Any) -> Any:
        return (in_other_ops if any(isinstance(x, GraphArray) for x in inputs) else exact)(*inputs, **options)

    return forward


def flat_at_zero(length: Any) -> Any:
    """A length to divide by. Its cone has no slope at the tip, and dividing by infinity makes that 0."""
    return np.where(length == 0, np.inf, length)


def masked_by(weight: Any, x: Any) -> Any:
    """`x` without the infinities and NaNs that a zero `weight` is about to cancel."""
    return np.where((weight == 0) & ~np.isfinite(x), 0, x)


def float_type(*inputs: Any) -> np.dtype:
    """The dtype of a smooth function of these arrays and numbers."""
    return np.result_type(1.0, *(getattr(x, "dtype", x) for x in inputs))


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Horner's scheme, with the constant term first."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def from_scipy(name: str) -> Callable[..., Any]:
    """A forward that is `scipy.special`'s own. Such an op is only reached by a user's call to SciPy."""

    def forward(*inputs: Any) -> Any:
        function = getattr(importlib.import_module("scipy.special"), name)
        return function(*inputs).astype(float_type(*inputs), copy=False)

    return forward
