"""The forward pass. A `Value` is a number or an array that remembers the op and the inputs that made it."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy import float64, ndarray

from . import ops
from .base.allocator import tune_allocator
from .base.call_sites import CallSite, call_site, line_of
from .base.convert import as_floats, same_but_for_ones
from .base.mode import Scope, mode
from .base.types import ArrayLike, Operand
from .internals import pickling
from .internals.in_place import InPlaceOperators
from .internals.inputs import explain_shapes, stacked, unpack
from .internals.nan_safe import propagate_nan_safe
from .internals.storage import accumulate, array_of, snapshot_of
from .internals.traversal import parents, why_detached
from .op import Op

NO_OPTIONS: dict[str, Any] = {}  # Options are never changed, so all Values without any can have this one.
next_serial = itertools.count().__next__


def apply(op: Op, /, *inputs: Any, **options: Any) -> Any:
    """Compute `op`, and record that in a new Value. `a * b` is `apply(multiply, a, b)`."""
    if mode.trace is not None:
        return mode.trace.apply(op, inputs, options)
    inputs, args, needs_input_grad = unpack(op, inputs)
    try:
        result = op.forward(*args, **options)
    except ValueError as error:
        explain_shapes(error, op, args)
        raise
    if type(result) is ndarray:
        result = result if result.ndim else result[()]  # A single number is always a NumPy scalar.
        tune_allocator(result, *args)
    if not mode.grad_enabled:
        return node(result, op, detached_by="no_grad()") if result.dtype.kind == "f" else result
    if True in needs_input_grad:
        return node(result, op, inputs, (result, *args), needs_input_grad, options or NO_OPTIONS)
    return constant(result, op, inputs, args, options)


def node(
    data: Operand,
    op: Op | None = None,
    inputs: tuple[Any, ...] = (),
    saved: tuple[Operand, ...] = (),
    needs_input_grad: tuple[bool, ...] = (),
    options: dict[str, Any] = NO_OPTIONS,
    detached_by: str | None = None,
) -> Value:
    """A new Value: a node of the autograd graph. `object.__new__` skips the checks of `Value(...)`."""
    value = object.__new__(Value)
    value._data = data
    value._grad = value.name = None
    value.requires_grad = detached_by is None
    value.detached_by = detached_by
    value.op = op
    value.inputs = inputs
    value.saved = saved
    value.needs_input_grad = needs_input_grad
    value.options = options
    value.serial = next_serial()
    value.origin = call_site(3)  # past this function, `apply` and the operator
    return value


def leaf(array: Operand, requires_grad: bool) -> Value:
    """A Value with no inputs, around an array that nobody will write to. Nothing is copied or converted."""
    value = node(array)
    value.requires_grad = value._is_parameter = requires_grad
    return value


def constant(result: Operand, op: Op, inputs: tuple[Any, ...], args: list[Operand], options: Any) -> Any:
    """The result of an op that no gradient will pass through. Masks and integers come as plain arrays."""
    if result.dtype.kind != "f":
        return result
    if reason := why_detached(op, inputs):
        return node(result, op, detached_by=reason)  # It lets go of the graph behind it.
    value = node(result, op, inputs, (result, *args), (), options)
    value.requires_grad = False
    return value


class Value(InPlaceOperators):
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
        *("name", "requires_grad", "op", "inputs", "saved", "needs_input_grad", "options", "serial"),
        *("origin", "detached_by", "_is_parameter", "__weakref__"),
    )
    name: str | None
    op: Op | None
    inputs: tuple[Any, ...]
    saved: tuple[Operand, ...]  # the result and then the inputs' arrays, as they were in the forward pass
    needs_input_grad: tuple[bool, ...]  # for each input; empty if none gets a gradient from this Value
    options: dict[str, Any]  # the op's settings, such as `axis`
    serial: int  # larger for newer Values
    origin: CallSite  # where it was made, for the debugger
    detached_by: str | None  # "detach()" or "no_grad()", if that is why it has no inputs
    _is_parameter: bool  # Only a leaf has it. It stays True while frozen, which tells that from a buffer.

    __apply__ = staticmethod(apply)  # what the operators and methods in `numpy_api/` call

    def __new__(
        cls,
        data: ArrayLike | None = None,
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
            value = leaf(float64(data), requires_grad)
        else:
            value = _from_data(stacked(data), requires_grad)
        value.name = name
        return value if cls is Value else pickling.as_subclass(value, cls)

    def backward(
        self, seed: ArrayLike | None = None, *, retain_graph: bool | None = None, create_graph: bool = False
    ) -> None:
        """Add to the `.grad` of every Value that this one depends on, computed ones included.

        For an array, pass `seed`, the gradient of this Value itself (PyTorch's `gradient=`). The graph is
        kept, whatever `retain_graph` says, so a second call adds again. A pass that meets a NaN is run
        again, with 0 × NaN taken as 0.
        """
        if create_graph:
            raise ValueError(
                "backward() cannot create a graph: a .grad is plain numbers. For a gradient that can be "
                "differentiated again, write bp.grad(f)(x), where x is a Value."
            )
        if not self.requires_grad:
            why = f"comes from {self.detached_by}" if self.detached_by else "is made of constants"
            raise ValueError(
                f"backward() has no gradient to find: this Value {why}. "
                "Compute it from Values that have requires_grad=True, outside no_grad()."
            )
        accumulate(propagate_nan_safe(self, seed_for(self, seed)))

    @property
    def source(self) -> tuple[str, int]:
        """The file and line of the user's code that made this Value."""
        return line_of(self.origin)

    @property
    def scope(self) -> Scope | None:
        """The module calls that it was made in, innermost first."""
        return self.origin[2]

    # As micrograd programs and their drawing recipe spell things.
    label = property(lambda self: self.name, lambda self, name: setattr(self, "name", name))
    _prev = property(lambda self: set(parents(self)))
    _op = property(lambda self: self.op.name if self.op else "")

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce(self)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        pickling.restore(self, state, next_serial())

    def __repr__(self) -> str:
        data = snapshot_of(self._data)
        shown = np.array2string(data, separator=", ", prefix=" " * 11) if type(data) is ndarray else data
        parts = [f"data={shown}"]
        if self._grad is not None and not self.ndim:
            parts.append(f"grad={snapshot_of(self._grad)}")
        if self.name is not None:
            parts.append(f"name={self.name!r}")
        if self.dtype != float64:
            parts.append(f"dtype={self.dtype}")
        if not self.requires_grad:
            parts.append("requires_grad=False")
        return f"Value({', '.join(parts)})"


def _from_data(data: Any, requires_grad: bool) -> Value:
    """`Value(data)`. If `data` is a Value that wants a gradient, the new one passes it on."""
    if not isinstance(data, Value):
        return leaf(as_floats(data), requires_grad)
    if not requires_grad:
        return data.detach()
    if data.requires_grad and mode.grad_enabled:
        return apply(ops.identity, data)
    return leaf(array_of(data.detach()), True)


def seed_for(root: Value, seed: ArrayLike | None = None) -> Operand:
    """The gradient that a backward pass starts from."""
    shape, dtype = root.shape, root.dtype
    if seed is None:
        if shape and root.size != 1:
            raise ValueError(
                f"backward() starts from one number, but this Value has shape {shape}. "
                "Call .sum().backward(), or pass a seed of that shape."
            )
        return np.ones(shape, dtype) if shape else dtype.type(1)
    array = as_floats(array_of(seed), dtype, "The seed")
    if not same_but_for_ones(array.shape, shape):
        raise ValueError(f"The seed must have the Value's shape {shape}, but has shape {array.shape}.")
    return array.reshape(shape)[()]
