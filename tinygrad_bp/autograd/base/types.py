"""The kinds of array that the package passes around."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing


class GraphArray:
    """The base of Value and Tracer: an array whose ops are recorded in a graph."""

    __slots__ = ()
    requires_grad: bool
    shape: Any
    dtype: Any
    __apply__: Callable[..., Any]  # (op, *inputs, **options) -> the result
    __numbers__: Callable[..., Any]  # the array inside, for plain NumPy; a tracer has none, and raises


class TracerBase:
    """The base of Tracer, which stands for an array in a trace: a shape and a dtype, but no numbers."""

    __slots__ = ()
    copy: Any
    detach: Any


# What users may pass as data: numbers, nested lists, arrays, DataFrames and Values.
ArrayLike: TypeAlias = numpy.typing.ArrayLike | GraphArray
# An array, a NumPy scalar, a Value or a tracer. All do the same arithmetic, which is why one derivative rule
# serves them all. A type checker cannot follow NumPy's functions through that union, so to it this is Any.
Operand: TypeAlias = Any
# Operands, and other things, nested in lists, tuples and dicts.
Tree: TypeAlias = Any

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]
