"""The functions that networks need and NumPy lacks. Values give Values, and anything else gives arrays."""

from typing import Any

from ..autograd import ops
from ..autograd.base.convert import as_floats
from ..autograd.base.pytorch_hints import explains_keywords
from ..autograd.internals.inputs import stacked
from ..autograd.numpy_api.methods import ArrayMethods
from ..autograd.value import Value


def _floats(x: Any) -> Any:
    return x if isinstance(x := stacked(x), Value) else as_floats(x)


def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`, without overflow."""
    return ops.sigmoid(_floats(x))


def relu(x: Any) -> Any:
    """`max(x, 0)`, with slope 0 at 0."""
    return ops.relu(_floats(x))


def softplus(x: Any) -> Any:
    """`log(1 + exp(x))`, a smooth relu, without overflow."""
    return ops.softplus(_floats(x))


@explains_keywords
def softmax(x: Any, axis: Any = -1) -> Any:
    """Probabilities from scores of any size, along an axis.

    >>> softmax([1000, 1000])
    array([0.5, 0.5])
    """
    return ArrayMethods.softmax(_floats(x), axis)


@explains_keywords
def log_softmax(x: Any, axis: Any = -1) -> Any:
    """`log(softmax(x))`, finite even where the probability rounds to zero."""
    return ArrayMethods.log_softmax(_floats(x), axis)


@explains_keywords
def logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """`log(sum(exp(x)))`, without overflow."""
    return ArrayMethods.logsumexp(_floats(x), axis, keepdims)
