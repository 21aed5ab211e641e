"""The stand-in for an array while a function is traced. Whatever is done to it becomes a node."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ..autograd import Op, TraceError, Value, array_ops, ops
from ..autograd.array_methods import ArrayMethods
from ..autograd.convert import StandIn, blank
from ..autograd.inputs import as_operand, stacked
from ..autograd.mode import mode
from ..autograd.value import apply
from .nodes import Node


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
    trace: Any = mode.observer
    if not trace.tracing:
        raise Leak(next(x.node for x in inputs if isinstance(x, Tracer)))
    return trace.add(op, inputs, options)


class Tracer(ArrayMethods, StandIn):
    __slots__ = ("node", "owner")
    requires_grad = False
    __record_op__ = staticmethod(_record)

    def __init__(self, node: Node, owner: Any) -> None:
        self.node, self.owner = node, owner

    @property
    def shape(self) -> tuple[int, ...]:
        return self.node.shape

    @property
    def dtype(self) -> np.dtype:
        return self.node.dtype

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Code that asks isinstance(x, np.ndarray) must take the branch that it takes on real numbers.
        return np.ndarray if self.shape else Tracer

    def __numbers__(self) -> NoReturn:
        raise self.owner.refusal(self.node)

    __index__ = __numbers__
    data = property(__numbers__)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return self.copy() if np.dtype(dtype) == self.dtype else super().astype(dtype)

    def copy(self) -> "Tracer":
        return Tracer(self.node, self.owner)

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> "Tracer":
        return self.detach()

    def __setitem__(self, index: Any, item: Any) -> None:
        raise TraceError("Item assignment (x[i] = ...) cannot be traced. Use np.where or np.concatenate.")

    def __repr__(self) -> str:
        return f"<traced {self.dtype} of shape {self.shape}>"


def _in_place(op: Op) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        self[...] = op(self.copy(), other)
        return self

    return method


class Writable(Tracer):
    """What `.data` and `.grad` give under a trace. As with the real arrays, a write reaches the Value."""

    __slots__ = ()

    def __setitem__(self, index: Any, item: Any) -> None:
        parts = index if type(index) is tuple else (index,)
        if any(isinstance(part, ArrayMethods) for part in parts):
            raise TraceError("Assigning to x[i] with a computed i cannot be traced. Use np.where.")
        item = np.asarray(item) if not isinstance(item := as_operand(item, "The item"), Tracer) else item
        new = np.broadcast_to(item.astype(self.dtype), np.shape(blank(self)[index]))
        if index is not Ellipsis:
            sources = np.full(self.shape, -1)
            sources[index] = np.arange(new.size).reshape(new.shape)
            new = np.where(sources < 0, self.copy(), array_ops.reshape(new, shape=(-1,))[sources])
        self.node = self.owner.node_for(new)

    __iadd__, __isub__ = _in_place(ops.add), _in_place(ops.subtract)
    __imul__, __itruediv__, __ipow__ = _in_place(ops.multiply), _in_place(ops.divide), _in_place(ops.power)

    def fill(self, number: Any) -> None:
        self[...] = number
