"""Making what an op is given safe to record: Values give up their arrays, and constants are copied."""

from typing import Any

import numpy as np
from numpy import ndarray

from .. import array_ops
from ..base.convert import FLOAT64, FLOATS, as_numbers
from ..base.mode import mode
from ..base.types import ArrayLike, DType, GraphArray, Operand
from ..op import Op
from .storage import Aliased, Storage

PYTHON_NUMBERS = (float, int)  # In an elementwise op, these suit any dtype as they are.


def unpack(op: Op, inputs: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Operand], tuple[bool, ...]]:
    """The inputs to keep in the graph, their arrays, and which of them need a gradient from the op."""
    args, needs_grad, constants = [], [], []
    for x in inputs:
        if isinstance(x, Storage):
            args.append(x._data if type(x._data) is not Aliased else _snapshot(x._data, op))
            needs_grad.append(x.requires_grad)
        else:
            if type(x) not in PYTHON_NUMBERS or op.kind != "elementwise":
                constants.append(len(args))
            args.append(x)
            needs_grad.append(False)
    if constants:
        kept, dtype = list(inputs), _widest_dtype(inputs)
        for i in constants:
            if type(args[i]) not in PYTHON_NUMBERS and stacked(args[i]) is not args[i]:
                return unpack(op, tuple(map(stacked, inputs)))
            kept[i] = args[i] = _copy_of_constant(op, i, args[i], dtype)
        inputs = tuple(kept)
    for i in op.without_rules:
        needs_grad[i] = False
    return inputs, args, tuple(needs_grad)


def _snapshot(data: Aliased, op: Op) -> Operand:
    # One element of a long array must not cost a copy of all of it, and the rule needs only the shape.
    if op is array_ops.index and type(data.array) is ndarray:
        return data.array.view(_CopiesWhatIsIndexed)
    return data.snapshot()


class _CopiesWhatIsIndexed(ndarray):
    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index].copy()


def _widest_dtype(inputs: tuple[Any, ...]) -> DType | None:
    """That of the Values among the inputs, if there are any."""
    dtype = None
    for x in inputs:
        if isinstance(x, Storage) and dtype is not FLOAT64:
            dtype = x._data.dtype
    return dtype


def _copy_of_constant(op: Op, i: int, x: Any, dtype: DType | None) -> Operand:
    """It takes the dtype of the Values that it meets, so float32 stays float32."""
    if type(x) is float and dtype is not None and not op.without_rules:
        return dtype.type(x)
    array = as_numbers(x, f"An input of {op.name}")
    if i in op.without_rules:  # a mask or an index
        dtype = array.dtype
    elif dtype is None:
        dtype = array.dtype if array.dtype in FLOATS else FLOAT64
    if not array.shape:
        return array.astype(dtype)[()]
    return array.astype(dtype, copy=mode.grad_enabled)  # Under no_grad, no graph will keep it.


def explain_shapes(error: ValueError, op: Op, args: list[Operand]) -> None:
    """Add the op's name and its inputs' shapes to NumPy's error."""
    shapes = " and ".join(str(np.shape(x)) for x in args[:4])
    error.args = (f"{op.name} cannot work on shape {shapes}: {error}",)


def stacked(data: Any) -> Any:
    """A (nested) list that holds Values, as one Value. Anything else is returned as it is."""
    if type(data) is ndarray:
        if not (data.dtype.hasobject and data.ndim):
            return data
        items = stacked(data.tolist())
        return items if isinstance(items, GraphArray) else data
    if not isinstance(data, (list, tuple)) or {float, int}.issuperset(map(type, data)):
        return data
    items = [stacked(item) for item in data]
    if not any(isinstance(item, GraphArray) for item in items):
        return data
    try:
        return array_ops.stack(*items, axis=0)
    except ValueError as error:
        raise ValueError(
            f"One array is needed here, but this is a {type(data).__name__} of arrays with different shapes. "
            f"If a model or layer returned several results, pick one, as in result[0]. ({error})"
        ) from None


def as_operand(x: ArrayLike, what: str) -> Operand:
    """A Value or an array of numbers, from whatever the user passed. `what` starts any error message."""
    if isinstance(x, GraphArray):
        return x
    if type(x) is ndarray and x.dtype.kind in "fiub":
        return x
    data = stacked(x)
    return data if isinstance(data, GraphArray) else as_numbers(data, what)
