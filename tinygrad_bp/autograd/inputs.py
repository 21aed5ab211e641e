"""Making what an op is given safe to record."""

from typing import Any

import numpy as np

from . import array_ops
from .convert import FLOAT64, FLOATS, as_numbers
from .mode import mode
from .op import Op, Operand
from .storage import Storage


def checked_inputs(op: Op, given: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Any], tuple[int, ...]]:
    """The inputs to keep, their numbers, and the places of those that want a gradient from the op."""
    if len(given) != op.arity and not op.variadic:
        raise TypeError(
            f"{op.name} has {op.arity} rule(s) but got {len(given)} input(s). "
            "Give one rule per input, and pass settings by keyword."
        )
    operands, live, constants = [], [], []
    for i, x in enumerate(given):
        if isinstance(x, Storage):
            operands.append(mode.observer.numbers(x, op))
            if x.requires_grad and (op.variadic or op.rules[i]):
                live.append(i)
        else:
            operands.append(x)
            if op.kind != "elementwise" or type(x) not in (float, int):  # Python's own suit any dtype.
                constants.append(i)
    if not constants:
        return given, operands, tuple(live)
    inputs, dtype = list(given), _widest(given)
    for i in constants:
        if stacked(given[i]) is not given[i]:
            return checked_inputs(op, tuple(map(stacked, given)))
        inputs[i] = operands[i] = _constant(op, i, given[i], dtype)
    return tuple(inputs), operands, tuple(live)


def _widest(inputs: tuple[Any, ...]) -> Any:
    """The dtype of the Values among the inputs, or None if there are none."""
    dtype = None
    for x in inputs:
        if isinstance(x, Storage) and dtype is not FLOAT64:
            dtype = x._data.dtype
    return dtype


def _constant(op: Op, i: int, x: Any, met: Any) -> Any:
    """A private copy of a constant. It takes the dtype of the Values that it meets, so float32 stays so."""
    array = as_numbers(x, f"An input of {op.name}")
    if not (op.variadic or op.rules[i]):  # a mask or an index
        met = array.dtype
    elif met is None:
        met = array.dtype if array.dtype in FLOATS else FLOAT64
    return array.astype(met) if array.ndim else array.astype(met)[()]


def stacked(data: Any) -> Any:
    """A (nested) list that holds Values, as one Value. Anything else is returned as it is."""
    if type(data) is np.ndarray:
        items = stacked(data.tolist()) if data.dtype.kind == "O" and data.ndim else None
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
