"""The activation functions that NumPy lacks. A Value gives a Value, and plain numbers give an array."""

from typing import overload

from ..autograd import ops
from ..autograd.base.convert import as_floats
from ..autograd.base.pytorch_hints import explains_keywords
from ..autograd.base.types import ArrayLike, Operand
from ..autograd.internals.inputs import stacked
from ..autograd.numpy_api.methods import ArrayMethods
from ..autograd.value import Value
from .common import AxisLike


def _floats(x: ArrayLike) -> Operand:
    x = stacked(x)
    return x if isinstance(x, Value) else as_floats(x)


@overload
def sigmoid(x: Value) -> Value: ...
@overload
def sigmoid(x: ArrayLike) -> Operand: ...
def sigmoid(x: ArrayLike) -> Operand:
    """`1 / (1 + exp(-x))`, without overflow."""
    return ops.sigmoid(_floats(x))


@overload
def relu(x: Value) -> Value: ...
@overload
def relu(x: ArrayLike) -> Operand: ...
def relu(x: ArrayLike) -> Operand:
    """`max(x, 0)`, with derivative 0 at 0."""
    return ops.relu(_floats(x))


@overload
def softplus(x: Value) -> Value: ...
@overload
def softplus(x: ArrayLike) -> Operand: ...
def softplus(x: ArrayLike) -> Operand:
    """`log(1 + exp(x))`, a smooth relu, without overflow."""
    return ops.softplus(_floats(x))


@overload
def softmax(x: Value, axis: AxisLike = -1) -> Value: ...
@overload
def softmax(x: ArrayLike, axis: AxisLike = -1) -> Operand: ...
@explains_keywords
def softmax(x: ArrayLike, axis: AxisLike = -1) -> Operand:
    """Probabilities from scores of any size, along an axis.

    >>> softmax([1000, 1000])
    array([0.5, 0.5])
    """
    return ArrayMethods.softmax(_floats(x), axis)


@overload
def log_softmax(x: Value, axis: AxisLike = -1) -> Value: ...
@overload
def log_softmax(x: ArrayLike, axis: AxisLike = -1) -> Operand: ...
@explains_keywords
def log_softmax(x: ArrayLike, axis: AxisLike = -1) -> Operand:
    """`log(softmax(x))`, finite even where the probability rounds to zero."""
    return ArrayMethods.log_softmax(_floats(x), axis)


@overload
def logsumexp(x: Value, axis: AxisLike = None, keepdims: bool = False) -> Value: ...
@overload
def logsumexp(x: ArrayLike, axis: AxisLike = None, keepdims: bool = False) -> Operand: ...
@explains_keywords
def logsumexp(x: ArrayLike, axis: AxisLike = None, keepdims: bool = False) -> Operand:
    """`log(sum(exp(x)))`, without overflow."""
    return ArrayMethods.logsumexp(_floats(x), axis, keepdims)
