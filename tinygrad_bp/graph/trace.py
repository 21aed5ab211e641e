"""Run a function once on example arrays and keep what it did as a plain, simplified graph.

A back end names the ops that it knows. Any other op is opened up by running its own forward on
Values, so `linear`, the losses and users' ops need no second definition.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np

from ..autograd import Op, TraceError, Value, array_ops, ops
from ..autograd.convert import as_numbers
from ..autograd.graph import parents
from ..autograd.mode import Trace, switched
from ..autograd.value import leaf, next_serial, raw, stacked

PASSING = (ops.identity, ops.detach, ops.astype, array_ops.reshape, array_ops.broadcast_to)


@dataclass(eq=False, slots=True)
class Node:
    """One step of a traced function. With no `op` it is a constant if it has `data`, else an input."""

    shape: tuple[int, ...]
    dtype: np.dtype
    op: Op | None = None
    inputs: tuple["Node", ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    data: Any = None


@dataclass
class Graph:
    """A traced function, with dead code, repeated work and constant arithmetic removed."""

    arguments: list[Node]
    captured: dict[Value, Node]  # Values that the function reached for, such as a model's parameters
    steps: list[Node]  # every node that has an op, each after its inputs
    outputs: list[Node]
    assumptions: list[Node]  # booleans that must all be true for the outputs to be trusted


def trace(
    function: Callable[..., Sequence[Any]],
    examples: Sequence[Any],
    primitives: Collection[Op] | Callable[[Op], bool],
    careful: bool = False,
) -> Graph:
    """The graph of `function(*examples)`, which returns a list of Values or arrays, in `primitives` alone.

    `careful` spells out the zero-gradient convention; otherwise the graph assumes that gradients hold no NaN.
    """
    recording = Trace(next_serial(), careful)
    with switched(trace=recording, recording=True), np.errstate(all="ignore"):
        arguments = [leaf(np.asarray(example)[()], False) for example in examples]
        results = [stacked(result) for result in function(*arguments)]
        builder = _Builder(recording.start, primitives if callable(primitives) else primitives.__contains__)
        inputs = [builder.input(argument) for argument in arguments]
        outputs = builder.convert(results)
        assumptions = builder.convert(list(recording.assumptions))
    assumptions = [node for node in dict.fromkeys(assumptions) if node.data is None or not node.data.all()]
    return Graph(inputs, builder.captured, needed(builder.steps, outputs + assumptions), outputs, assumptions)


def needed(steps: list[Node], outputs: list[Node]) -> list[Node]:
    """The steps that the outputs depend on."""
    live = set(outputs)
    for node in reversed(steps):
        if node in live:
            live.update(node.inputs)
    return [node for node in steps if node in live]


def frozen(item: Any) -> Any:
    """An option or constant as something hashable, equal only for items that behave the same."""
    if isinstance(item, dict):
        return tuple((key, frozen(inner)) for key, inner in item.items())
    if isinstance(item, tuple | list):
        return tuple(map(frozen, item))
    if isinstance(item, np.ndarray | np.generic):
        return item.dtype.char, item.shape, item.tobytes()
    return repr(item)


class _Builder:
    def __init__(self, start: int, is_primitive: Callable[[Op], bool]) -> None:
        self.start, self.is_primitive = start, is_primitive
        self.nodes: dict[Value, Node] = {}
        self.known: dict[Any, Node] = {}  # by what they compute, so that nothing is computed twice
        self.captured: dict[Value, Node] = {}
        self.steps: list[Node] = []
        self.opening: list[Op] = []

    def input(self, value: Value) -> Node:
        self.nodes[value] = Node(value.shape, value.dtype)
        return self.nodes[value]

    def constant(self, data: Any) -> Node:
        data = np.array(as_numbers(data, "The function's result"))
        return self.known.setdefault(frozen(data), Node(data.shape, data.dtype, data=data))

    def convert(self, roots: list[Any]) -> list[Node]:
        new = {root for root in roots if isinstance(root, Value) and root not in self.nodes}
        unvisited = list(new)
        while unvisited:
            value = unvisited.pop()
            for parent in parents(value) if value.serial > self.start else ():
                if parent not in new and parent not in self.nodes:
                    new.add(parent)
                    unvisited.append(parent)
        for value in sorted(new, key=attrgetter("serial")):
            if value not in self.nodes:
                self.nodes[value] = self._node_for(value)
        return [self.nodes[root] if isinstance(root, Value) else self.constant(root) for root in roots]

    def _node_for(self, value: Value) -> Node:
        op, options = value.op, value.options or {}
        if value.serial < self.start:
            self.captured[value] = self.input(value)
            return self.captured[value]
        if op is None:
            return self.constant(raw(value))
        inputs = tuple(
            self.nodes[x] if isinstance(x, Value) else self.constant(_typed(x, value.saved[1:]))
            for x in value.inputs
        )
        if all(node.data is not None for node in inputs):
            return self.constant(value.saved[0])
        if (same := _unchanged_input(op, inputs, value)) is not None:
            return same
        if not self.is_primitive(op):
            return self._opened(op, value)
        key = (op, inputs, frozen(options))
        if key not in self.known:
            self.known[key] = Node(value.shape, value.dtype, op, inputs, options)
            self.steps.append(self.known[key])
        return self.known[key]

    def _opened(self, op: Op, value: Value) -> Node:
        file, line = value.source
        refusal = f"The op {op.name} ({file}:{line}) has no lowering to machine code. Run it eagerly."
        if op in self.opening:
            raise TraceError(refusal)
        # Constants become Values too: a forward that ignored its inputs' type would freeze them.
        inputs = [x if isinstance(x, Value | float | int) else leaf(x, False) for x in value.inputs]
        try:
            result = stacked(op.forward(*inputs, **(value.options or {})))
        except (TypeError, AttributeError, ValueError, IndexError) as error:
            raise TraceError(f"{refusal} Its forward says: {error}") from error
        self.opening.append(op)
        try:
            if isinstance(result, Value) and result.dtype != value.dtype:
                result = result.astype(value.dtype)
            return self.convert([result])[0]
        except TraceError as error:
            raise TraceError(refusal) from error
        finally:
            self.opening.pop()


def _typed(constant: Any, operands: tuple[Any, ...]) -> Any:
    """A Python number in the dtype that NumPy gives it beside the other operands."""
    if type(constant) not in (int, float):
        return constant
    return np.result_type(*(x for x in operands if np.asarray(x).dtype != bool), constant).type(constant)


def _unchanged_input(op: Op, inputs: tuple[Node, ...], value: Value) -> Node | None:
    """The input that an op merely passes on, as `x * 1` and a reshape to the same shape do."""
    if op in PASSING or (op in (ops.multiply, ops.divide, ops.power) and _is_one(inputs[1])):
        same = inputs[0]
    elif op is ops.multiply and _is_one(inputs[0]):
        same = inputs[1]
    else:
        return None
    return same if (same.shape, same.dtype) == (value.shape, value.dtype) else None


def _is_one(node: Node) -> bool:
    return node.data is not None and bool((node.data == 1).all())
