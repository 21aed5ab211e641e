"""Making what an op is given safe to record."""

from typing import Any

from . import array_ops
from .convert import FLOAT64, FLOATS, Array, as_numbers
from .mode import mode
from .op import Op, Operand
from .storage import Storage

PYTHONS_OWN = (float, int)  # These suit any dtype as they are.


def checked_inputs(op: Op, given: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Any], tuple[int, ...]]:
    """The inputs to keep, their numbers, and the places of those that want a gradient from the op."""
    if len(given) != op.arity and not op.variadic:
        raise TypeError(
            f"{op.name} has {op.arity} rule(s) but got {len(given)} input(s). "
            "Give one rule per input, and pass settings by keyword."
        )
    numbers = mode.observer.numbers
    operands, live, constants = [], [], []
    dtype = None
    for i, x in enumerate(given):
        if isinstance(x, Storage):
            if x.requires_grad and (op.variadic or op.rules[i]):
                live.append(i)
            x = numbers(x, op)
            if dtype is not FLOAT64:
                dtype = x.dtype
        elif op.kind != "elementwise" or type(x) not in PYTHONS_OWN:
            constants.append(i)
        operands.append(x)
    if not constants:
        return given, operands, tuple(live)
    inputs = list(given)
    for i in constants:
        if stacked(given[i]) is not given[i]:
            return checked_inputs(op, tuple(map(stacked, given)))
        inputs[i] = operands[i] = _constant(op, i, given[i], dtype)
    return tuple(inputs), operands, tuple(live)


def _constant(op: Op, i: int, x: Any, dtype: Any) -> Any:
    """A private copy of a constant. It takes the dtype of the Values that it meets, so float32 stays so."""
    array = as_numbers(x, f"An input of {op.name}")
    if not (op.variadic or op.rules[i]):  # a mask or an index
        dtype = array.dtype
    elif dtype is None:
        dtype = array.dtype if array.dtype in FLOATS else FLOAT64
    return array.astype(dtype) if array.shape else array.astype(dtype)[()]


def stacked(data: Any) -> Any:
    """A (nested) list that holds Values, as one Value. Anything else is returned as it is."""
    if type(data) is Array and data.dtype.hasobject and data.ndim:
        items = stacked(data.tolist())
        return items if isinstance(items, Operand) else data
    if not isinstance(data, (list, tuple)) or {float, int}.issuperset(map(type, data)):
        return data
    items = [stacked(item) for item in data]
    return array_ops.stack(*items, axis=0) if any(isinstance(item, Operand) for item in items) else data


def as_operand(x: Any, what: str) -> Any:
    """A Value or an array of numbers, from whatever the user passed."""
    if isinstance(x, Operand) or isinstance(x := stacked(x), Operand):
        return x
    return as_numbers(x, what)
