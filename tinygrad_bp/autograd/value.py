"""`Value`: a number or an array that remembers the op and the inputs that made it."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from . import copying, ops
from .convert import Scalar, as_floats, same_but_for_ones
from .graph import Cut, cut_from, parents
from .in_place import augmented
from .inputs import checked_inputs, stacked
from .mode import mode
from .observer import Origin, Scope, line_of
from .op import Op
from .storage import Storage, accumulate, assign, raw, settled
from .zero_gradient import gradients_of

__all__ = ["Value", "apply", "assign", "leaf", "next_serial", "raw", "seed_for", "stacked"]

next_serial = itertools.count().__next__


def apply(op: Op, /, *inputs: Any, **options: Any) -> Any:
    """Compute `op` on the inputs' numbers, and record that in a new Value."""
    inputs, operands, live = checked_inputs(op, inputs)
    result = mode.observer.compute(op, operands, options)
    if live and mode.recording:
        return recorded(result, op, inputs, live, (result, *operands), options)
    return without_gradient(result, op, inputs, operands, options)


def recorded(data: Any, op: Op | None, inputs: Any, live: Any, saved: Any, options: Any) -> Value:
    """A new node of the graph."""
    value = object.__new__(Value)
    value._data = data
    value._grad = value.name = None
    value.requires_grad = True
    value.op = op
    value.inputs = inputs
    value.live = live
    value.saved = saved
    value.options = options
    value.serial = next_serial()
    value.origin = mode.observer.origin()
    return value


class Value(Storage):
    """A number or an array whose gradient can be found. Operators and NumPy's functions work on it.

    >>> x = Value(3.0, name="x")
    >>> y = x * x + 1
    >>> y.backward()
    >>> print(y.data, x.grad)
    10.0 6.0

    `data` is copied, as float64 unless it is float32. With `requires_grad=False` it is a constant.
    A computed Value holds its `op`, its `inputs` (Values and plain constants) and the op's `options`.
    """

    __slots__ = (
        *("name", "requires_grad", "op", "inputs", "live", "saved", "options", "serial", "origin"),
        "__weakref__",
    )
    name: str | None
    op: Op | None
    inputs: tuple[Any, ...]
    live: tuple[int, ...]  # the places, among the inputs, of those that get a gradient from it
    saved: tuple[Any, ...]  # (result, *operands) as they were in the forward pass, for the rules
    options: dict[str, Any]
    serial: int  # larger for newer Values
    origin: Origin  # where it was made, for the debugger

    def __new__(
        cls,
        data: Any = None,
        name: str | None = None,
        requires_grad: bool = True,
        *,
        label: str | None = None,
    ) -> Value:
        name = label if name is None else name
        if name is not None and not isinstance(name, str):
            raise TypeError(
                f"A Value's name must be text, not {name!r}. For several numbers, pass one list. "
                "For an operation of your own, declare a bp.Op."
            )
        if isinstance(data, (float, int)):
            value = leaf(Scalar(data), requires_grad)
        elif not isinstance(data := stacked(data), Value):
            value = leaf(as_floats(data), requires_grad)
        elif requires_grad and not (data.requires_grad and mode.recording):
            value = leaf(raw(data.detach()), True)
        else:
            value = apply(ops.identity if requires_grad else ops.detach, data)
        value.name = name
        return value if cls is Value else copying.recast(value, cls)

    def backward(self, seed: Any = None) -> None:
        """Add to the `.grad` of every Value that this one depends on. An array needs its own, `seed`."""
        if not self.requires_grad:
            why = f"comes from {self.cut.reason}" if self.cut else "is made of constants"
            raise ValueError(
                f"backward() has no gradient to find: this Value {why}. "
                "Compute it from Values that have requires_grad=True, outside no_grad()."
            )
        accumulate(gradients_of(self, seed_for(self, seed)))

    __record_op__ = staticmethod(apply)
    __iadd__, __isub__ = augmented(Storage.__add__, "+="), augmented(Storage.__sub__, "-=")
    __imul__, __itruediv__ = augmented(Storage.__mul__, "*="), augmented(Storage.__truediv__, "/=")
    __ipow__, __imatmul__ = augmented(Storage.__pow__, "**="), augmented(Storage.__matmul__, "@=")
    __imod__, __ifloordiv__ = augmented(Storage.__mod__, "%="), augmented(Storage.__floordiv__, "//=")

    @property
    def source(self) -> tuple[str, int]:
        """The file and line of the user's code that made this Value."""
        return line_of(self.origin)

    @property
    def scope(self) -> Scope | None:
        """The module calls that it was made in, innermost first."""
        return self.origin[2]

    @property
    def cut(self) -> Cut | None:
        """What it let go of, if it comes from `detach()` or `no_grad()`."""
        return self.origin[3]

    # As micrograd programs and their drawing recipe spell things.
    label = property(lambda self: self.name, lambda self, name: setattr(self, "name", name))
    _prev = property(lambda self: set(parents(self)))
    _op = property(lambda self: self.op.name if self.op else "")

    def __reduce__(self) -> tuple[Any, ...]:
        return copying.reduce(self)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        copying.restore(self, state, next_serial())

    def __repr__(self) -> str:
        data = settled(self._data)
        shown = np.array2string(data, separator=", ", prefix=" " * 11) if type(data) is np.ndarray else data
        parts = [f"data={shown}"]
        if self._grad is not None and not self.ndim:
            parts.append(f"grad={settled(self._grad)}")
        if self.name is not None:
            parts.append(f"name={self.name!r}")
        if self.dtype != np.float64:
            parts.append(f"dtype={self.dtype}")
        if not self.requires_grad:
            parts.append("requires_grad=False")
        return f"Value({', '.join(parts)})"


def leaf(array: Any, requires_grad: bool) -> Value:
    """A Value around an array that nobody will write to. Nothing is copied or converted."""
    value = recorded(array, None, (), (), (), {})
    value.requires_grad = requires_grad
    return value


def without_gradient(result: Any, op: Op, inputs: tuple[Any, ...], operands: list[Any], options: Any) -> Any:
    """The result of an op that no gradient will pass through. Masks and integers come as plain arrays."""
    if result.dtype.kind != "f":
        return result
    if cut := cut_from(op, inputs):
        value = recorded(result, op, (), (), (), {})
        value.origin = (*value.origin[:3], cut)
    else:
        value = recorded(result, op, inputs, (), (result, *operands), options)
    value.requires_grad = False
    return value


def seed_for(root: Value, seed: Any = None) -> Any:
    """The gradient that a backward pass starts from."""
    if seed is None:
        if root.size != 1:
            raise ValueError(
                f"backward() starts from one number, but this Value has shape {root.shape}. "
                "Call .sum().backward(), or pass a seed of that shape."
            )
        return np.ones(root.shape, root.dtype) if root.shape else root.dtype.type(1)
    seed = as_floats(raw(seed), root.dtype, "The seed")
    if not same_but_for_ones(seed.shape, root.shape):
        raise ValueError(f"The seed must have the Value's shape {root.shape}, but has shape {seed.shape}.")
    return seed.reshape(root.shape)[()]
