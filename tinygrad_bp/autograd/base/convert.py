"""Turning what people hold (numbers, lists, DataFrames) into floating-point arrays."""

from numbers import Number
from typing import Any

import numpy as np
from numpy import ndarray

from .trees import flatten
from .types import DType, Operand, Shape, TracerBase, Tree

FLOAT64 = np.dtype(np.float64)
FLOATS = FLOAT64, np.dtype(np.float32)


def float_dtype(dtype: "np.typing.DTypeLike") -> DType:
    """Check a dtype that the user asked for."""
    if np.dtype(dtype) not in FLOATS:
        raise TypeError(f"The dtype must be float32 or float64, not {np.dtype(dtype)}.")
    return np.dtype(dtype)


def as_numbers(data: Any, what: str = "The data") -> Operand:
    """An array of real numbers, with integers and booleans kept. It may share memory with `data`."""
    if type(data) is not ndarray and not isinstance(data, TracerBase):
        if hasattr(data, "toarray"):
            raise TypeError(f"{what} is a sparse matrix. Pass its .toarray().")
        if hasattr(data, "mask") and isinstance(data, np.ndarray):
            data = data.astype(float).filled(np.nan)  # type: ignore[attr-defined]
        try:
            array = np.asarray(data)
        except ValueError as error:
            raise ValueError(f"{what} has rows of different lengths. Make every row as long.") from error
        # One text in a list turns all its numbers into text, which would hide the culprit.
        data = np.asarray(data, dtype=object) if array.dtype.kind in "USc" else array
    if data.dtype.kind in "fiub":
        return data
    for index, item in np.ndenumerate(data):
        where = f" at {position(index)}" if index else ""
        if isinstance(item, complex | np.complexfloating):
            raise TypeError(f"{what} is complex{where}. Pass the real and imaginary parts separately.")
        if isinstance(item, str | bytes):
            raise TypeError(f"{what} has the text {str(item)!r}{where}. Convert or encode it as numbers.")
        if not isinstance(item, Number | np.bool_) or isinstance(item, np.timedelta64):
            raise TypeError(f"{what} has {item!r}{where}, which is not a number. Convert, fill or drop it.")
    return data.astype(np.float64)


def as_floats(data: Any, dtype: "np.typing.DTypeLike | None" = None, what: str = "The data") -> Operand:
    """A private copy as `dtype`; by default float32 stays and all else is float64. 0-d gives a scalar."""
    array = as_numbers(data, what)
    if dtype is None:
        dtype = array.dtype if array.dtype in FLOATS else np.float64
    array = array.astype(dtype)
    return array if array.ndim else array[()]


def explain_lost_labels(error: Exception, arguments: Tree) -> None:
    """Add a note to the error of a function that may have used an array as the pandas object that it was."""
    if not isinstance(error, AttributeError | IndexError):
        return
    if tables := [x for x in flatten(arguments)[0] if hasattr(type(x), "iloc")]:
        error.add_note(
            f"A {type(tables[0]).__name__} reaches this function as an array, with no labels and no pandas "
            "attributes such as .values or .iloc. Index it by position, or pass dict(table) to keep names."
        )


def blank(x: Operand) -> np.ndarray:
    """An array with the shape and dtype of `x` that takes no memory, for asking NumPy about shapes."""
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)


def position(index: tuple[int, ...]) -> str:
    """An element's place in a table, in words."""
    if len(index) == 2:
        return f"row {index[0]}, column {index[1]}"
    return f"row {index[0]}" if len(index) == 1 else f"index {tuple(map(int, index))}"


def same_but_for_ones(a: Shape, b: Shape) -> bool:
    """Whether two shapes differ only by axes of length 1, like a vector and a column."""
    return [n for n in a if n != 1] == [n for n in b if n != 1]
