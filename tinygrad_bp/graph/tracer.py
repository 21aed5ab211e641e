"""A tracer replaces an array while a function is traced. It has a shape and a dtype, but no numbers.

It has an array's operators and methods, and NumPy's functions accept it. Each ends in `_record`, which adds a
node to the current trace and returns a tracer for that node. Anything that needs the numbers, such as `if` or
`float()`, raises a TraceError. The rest of this file imitates NumPy's writes in place, as in `x[0] += 1`.
"""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from ..autograd import Op, TraceError, Value, array_ops, ops
from ..autograd.base.call_sites import PACKAGE
from ..autograd.base.convert import blank
from ..autograd.base.mode import mode
from ..autograd.base.types import DType, Operand, Shape, TracerBase
from ..autograd.internals.inputs import as_operand, stacked
from ..autograd.numpy_api.methods import ArrayMethods
from ..autograd.value import apply
from .nodes import Node

# The ops for which NumPy gives a view of the input, not a copy.
VIEW_OPS = (array_ops.index, array_ops.reshape, array_ops.transpose, array_ops.broadcast_to)


class LeakedTracerError(TraceError):
    """A tracer is used after its trace has ended."""

    def __init__(self, node: Node) -> None:
        super().__init__(
            f"This was computed at {node.location} while a function was traced, and has no numbers. "
            "Return it from that function; or, to keep it, make a Value beforehand and set its .data."
        )


def _record(op: Op, /, *inputs: Operand, **options: Any) -> Operand:
    """Apply an op to inputs of which at least one is a tracer."""
    inputs = tuple(map(stacked, inputs))
    if any(isinstance(x, Value) for x in inputs):  # Autograd goes first, and calls back with their tracers.
        return apply(op, *inputs, **options)
    trace: Any = mode.trace
    if trace is None:
        raise LeakedTracerError(next(x.node for x in inputs if isinstance(x, Tracer)))
    result = trace.add(op, inputs, options)
    if op in VIEW_OPS and result.shape and np.ndarray not in map(type, options.get("index", ())):
        result.base = inputs[0], options.get("index")
        inputs[0].views.append(result)
    return result


def _in_place(op: Callable[..., Operand]) -> Callable[["Tracer", Operand], Operand]:
    def method(self: "Tracer", other: Operand) -> Operand:
        new = op(self, other)
        if not self.shape:  # NumPy's scalars never change.
            return new
        if not np.can_cast(new.dtype, self.dtype, "same_kind"):
            raise TypeError(f"An array of {self.dtype} cannot take a result of {new.dtype} in place.")
        self[...] = new
        return self

    return method


class Tracer(ArrayMethods, TracerBase):
    """The array that `node` will compute. Nodes never change: a write points the tracer at a new one."""

    __slots__ = ("_node", "base", "owner", "views")
    requires_grad = False
    __apply__ = staticmethod(_record)

    def __init__(self, node: Node, owner: Any) -> None:
        self._node: Node | None = node  # None in a view whose base has been written to
        self.owner = owner  # the Trace that made it
        # For a view: the tracer that it is a view of, and the index, or None if it was not made by indexing.
        self.base: tuple[Tracer, Any] | None = None
        self.views: list[Tracer] = []

    @property
    def node(self) -> Node:
        if self._node is None:
            raise TraceError(
                "This is a view of an array that has been written to since, which a trace cannot follow. "
                "Take the view after the write, or write `a = a + x` for `a += x`."
            )
        return self._node

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Code that asks isinstance(x, np.ndarray) must take the branch that it takes on real numbers. So must
        # the user's isinstance(x, float); ours goes on to use the number.
        if self.shape:
            return np.ndarray
        return Tracer if sys._getframe(1).f_code.co_filename.startswith(PACKAGE) else self.dtype.type

    def __numbers__(self) -> NoReturn:
        raise self.owner.concretization_error(self.node)

    __index__ = __numbers__
    data = property(__numbers__)

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Operand:
        if copy and np.dtype(dtype) == self.dtype:
            return self.copy()
        return super().astype(dtype, copy=copy)

    def copy(self) -> "Tracer":
        return Tracer(self.node, self.owner)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> "Tracer":
        return self.detach()

    def __setitem__(self, index: Any, item: Operand) -> None:
        parts = index if type(index) is tuple else (index,)
        if any(isinstance(part, ArrayMethods) for part in parts):
            raise TraceError("Assigning to x[i] with a computed i cannot be traced. Use np.where.")
        item = as_operand(item, "The item")
        if isinstance(item, Value) and not (item.requires_grad and mode.grad_enabled):
            item = item.data
        elif not isinstance(item, Tracer):
            item = np.asarray(item)  # This raises for a Value whose gradient would be lost.
        new = np.broadcast_to(item.astype(self.dtype), np.shape(blank(self)[index]))
        if index is not Ellipsis:
            sources = np.full(self.shape, -1)  # for each element, its position in `new`, or -1 if it stays
            sources[index] = np.arange(new.size).reshape(new.shape)
            new = np.where(sources < 0, self.copy(), array_ops.reshape(new, shape=(-1,))[sources])
        self._rebind(self.owner.node_for(new))

    def _rebind(self, node: Node) -> None:
        """Point at a new node, and pass the write on to the array that this is a view of."""
        base, index = self.base or (None, ())
        if self.owner is not mode.trace or index is None:
            raise TraceError(
                "A write in place to a reshaped or transposed array, or to one from outside the function "
                "that vmap or scan runs, cannot be traced. Write `a = a + x` for `a += x`."
            )
        if base is not None:
            base[index] = Tracer(node, self.owner)
            base.views.append(self)
        self._invalidate_views()
        self._node = node

    def _invalidate_views(self) -> None:
        for view in self.views:
            view._invalidate_views()
            view._node = None
        self.views = []

    __iadd__, __isub__ = _in_place(ops.add), _in_place(ops.subtract)
    __imul__, __itruediv__, __ipow__ = _in_place(ops.multiply), _in_place(ops.divide), _in_place(ops.power)
    __imatmul__, __imod__, __ifloordiv__ = map(_in_place, (np.matmul, np.remainder, np.floor_divide))
    __iand__, __ior__, __ixor__ = map(_in_place, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))

    def fill(self, number: Operand) -> None:
        self[...] = number

    def __repr__(self) -> str:
        return f"<traced {self.dtype} of shape {self.shape}>"
