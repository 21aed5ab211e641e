"""The stand-in for an array while a function is traced. Whatever is done to it becomes a node."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ..autograd import Op, TraceError, Value, array_ops, ops
from ..autograd.base.call_sites import PACKAGE
from ..autograd.base.convert import blank
from ..autograd.base.mode import mode
from ..autograd.base.types import TracerBase
from ..autograd.internals.inputs import as_operand, stacked
from ..autograd.numpy_api.methods import ArrayMethods
from ..autograd.value import apply
from .nodes import Node

VIEWS = (array_ops.index, array_ops.reshape, array_ops.transpose, array_ops.broadcast_to)


class Leak(TraceError):
    """A stand-in is used after its trace has ended."""

    def __init__(self, node: Node) -> None:
        super().__init__(
            f"This was computed at {node.place} while a function was traced, and has no numbers. Return it "
            "from that function; or, to keep it, make a Value beforehand and set its .data."
        )


def _record(op: Op, /, *inputs: Any, **options: Any) -> Any:
    inputs = tuple(map(stacked, inputs))
    if any(isinstance(x, Value) for x in inputs):
        return apply(op, *inputs, **options)
    trace: Any = mode.trace
    if trace is None:
        raise Leak(next(x.node for x in inputs if isinstance(x, Tracer)))
    result = trace.add(op, inputs, options)
    if (
        op in VIEWS
        and result.shape
        and not any(type(part) is np.ndarray for part in options.get("index", ()))
    ):
        result.base = inputs[0], options.get("index")
        inputs[0].views.append(result)
    return result


def _in_place(op: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        new = op(self, other)
        if not self.shape:  # NumPy's scalars never change.
            return new
        if not np.can_cast(new.dtype, self.dtype, "same_kind"):
            raise TypeError(f"An array of {self.dtype} cannot take a result of {new.dtype} in place.")
        self[...] = new
        return self

    return method


class Tracer(ArrayMethods, TracerBase):
    """It can be written to in place, as an array can: it then stands for a new node."""

    __slots__ = ("_node", "base", "owner", "views")
    requires_grad = False
    __apply__ = staticmethod(_record)

    def __init__(self, node: Node, owner: Any) -> None:
        self._node: Node | None = node
        self.owner = owner
        self.base: Any = None  # what NumPy would make it a view of, and by which index if by one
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
    def shape(self) -> tuple[int, ...]:
        return self.node.shape

    @property
    def dtype(self) -> np.dtype:
        return self.node.dtype

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Code that asks isinstance(x, np.ndarray) must take the branch that it takes on real numbers. So must
        # the user's isinstance(x, float); ours goes on to use the number.
        if self.shape:
            return np.ndarray
        return Tracer if sys._getframe(1).f_code.co_filename.startswith(PACKAGE) else self.dtype.type

    def __numbers__(self) -> NoReturn:
        raise self.owner.refusal(self.node)

    __index__ = __numbers__
    data = property(__numbers__)

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        return self.copy() if copy and np.dtype(dtype) == self.dtype else super().astype(dtype, copy=copy)

    def copy(self) -> "Tracer":
        return Tracer(self.node, self.owner)

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> "Tracer":
        return self.detach()

    def __setitem__(self, index: Any, item: Any) -> None:
        if any(isinstance(part, ArrayMethods) for part in (index if type(index) is tuple else (index,))):
            raise TraceError("Assigning to x[i] with a computed i cannot be traced. Use np.where.")
        if not isinstance(item := as_operand(item, "The item"), Tracer):
            item = (
                np.asarray(item)
                if not isinstance(item, Value) or (item.requires_grad and mode.grad_enabled)
                else item.data
            )
        new = np.broadcast_to(item.astype(self.dtype), np.shape(blank(self)[index]))
        if index is not Ellipsis:
            sources = np.full(self.shape, -1)
            sources[index] = np.arange(new.size).reshape(new.shape)
            new = np.where(sources < 0, self.copy(), array_ops.reshape(new, shape=(-1,))[sources])
        self._become(self.owner.node_for(new))

    def _become(self, node: Node) -> None:
        base, index = self.base or (None, ())
        if self.owner is not mode.trace or index is None:
            raise TraceError(
                "A write in place to a reshaped or transposed array, or to one from outside the function "
                "that vmap or scan runs, cannot be traced. Write `a = a + x` for `a += x`."
            )
        if base is not None:
            base[index] = Tracer(node, self.owner)
            base.views.append(self)
        self._outdate_views()
        self._node = node

    def _outdate_views(self) -> None:
        for view in self.views:
            view._outdate_views()
            view._node = None
        self.views = []

    __iadd__, __isub__ = _in_place(ops.add), _in_place(ops.subtract)
    __imul__, __itruediv__, __ipow__ = _in_place(ops.multiply), _in_place(ops.divide), _in_place(ops.power)
    __imatmul__, __imod__, __ifloordiv__ = map(_in_place, (np.matmul, np.remainder, np.floor_divide))
    __iand__, __ior__, __ixor__ = map(_in_place, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))

    def fill(self, number: Any) -> None:
        self[...] = number

    def __repr__(self) -> str:
        return f"<traced {self.dtype} of shape {self.shape}>"
