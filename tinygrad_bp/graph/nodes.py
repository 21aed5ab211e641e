"""A traced function as plain data, like a jaxpr or a `torch.fx.Graph`.

With a Value `w` from outside, `lambda x: np.tanh(x * w + 1)` becomes this Graph, where each name is a Node:

    arguments   x
    captured    w
    steps       a = multiply(x, w);  b = add(a, one);  c = tanh(b)      (`one` is a constant)
    outputs     c
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..autograd import Op, Value
from ..autograd.base.call_sites import format_line, line_of
from ..autograd.base.types import DType, Operand, Shape


@dataclass(eq=False, slots=True)
class Node:
    """An array in a graph: a step if it has an `op`, a constant if it has `data`, and otherwise an input."""

    shape: Shape
    dtype: DType
    op: Op | None = None
    inputs: tuple["Node", ...] = ()
    options: dict[str, Any] = field(default_factory=dict)  # the op's settings, such as `axis`
    data: Operand = None
    origin: Any = None  # the user's code and the offset in it, as in a CallSite

    @property
    def is_loop(self) -> bool:
        """Whether it is a whole `scan`, which is no array itself: later steps pick out its results."""
        return "carries" in self.options and "body" in self.options

    @property
    def location(self) -> str:
        """The user's file and line."""
        return format_line(*line_of(self.origin)) if self.origin else "unknown"


@dataclass(frozen=True)
class Grad:
    """Refers to a Value's `.grad`, where the Value itself would refer to its `.data`."""

    value: Value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grad) and self.value is other.value  # `==` would compare their numbers.


@dataclass
class Graph:
    """What a function does, for any arrays of the shapes and dtypes that it was traced with."""

    arguments: list[Node]
    # The further inputs, by where each is read from: a Value from outside, such as a model's parameter; the
    # Grad of one; or a tracer of an enclosing trace.
    captured: dict[Any, Node]
    steps: list[Node]  # every node that has an op, each after its inputs
    outputs: list[Node]
    # Conditions on the data, such as that labels are in range. It is an error if one is false.
    runtime_checks: list[Node] = field(default_factory=list)
    # Each is true if a backward pass met a NaN or a cusp. The function must then be traced with `nan_safe`.
    nan_checks: list[Node] = field(default_factory=list)
    # Its side effects: the new contents of each Value and Grad from outside that it sets. None clears a Grad.
    assigned: dict[Any, Node | None] = field(default_factory=dict)
    # The gradients that it found to be None. The graph is valid only while they are.
    none_grads: list[Grad] = field(default_factory=list)

    @property
    def inputs(self) -> list[Node]:
        return [*self.arguments, *self.captured.values()]

    @property
    def all_outputs(self) -> list[Node]:
        """The outputs, and the checks and assignments, which must be computed too."""
        return [*self.outputs, *self.runtime_checks, *self.nan_checks, *filter(None, self.assigned.values())]

    @property
    def constants(self) -> list[Node]:
        return [node for node in self.used if node.data is not None]

    @property
    def used(self) -> dict[Node, None]:
        """The nodes that a step reads or the graph gives out, as an ordered set."""
        return dict.fromkeys([x for node in self.steps for x in node.inputs] + self.all_outputs)

    def pruned(self) -> "Graph":
        """Remove the steps and captured inputs that nothing depends on, in place."""
        self.steps = needed_steps(self.steps, self.all_outputs)
        used = self.used
        self.captured = {key: x for key, x in self.captured.items() if x in used or key in self.assigned}
        return self


def needed_steps(steps: list[Node], outputs: Iterable[Node]) -> list[Node]:
    """The steps that the outputs depend on."""
    needed = set(outputs)
    for node in reversed(steps):
        if node in needed:
            needed.update(node.inputs)
    return [node for node in steps if node in needed]


def structure(graph: Graph, compare_data: Callable[[Node], bool] = lambda constant: True) -> Hashable:
    """A cache key, equal for graphs that compute the same. `compare_data` says which constants matter."""
    position = {node: i for i, node in enumerate([*graph.inputs, *graph.constants, *graph.steps])}

    def describe(node: Node) -> Hashable:
        op = node.op and (node.op.module, node.op.name)  # A function may declare its op anew at each call.
        detail = node.data if node.data is not None and compare_data(node) else node.options
        return op, node.shape, node.dtype, hashable(detail), *map(position.get, node.inputs)

    return tuple(map(describe, position)), len(graph.outputs), *map(position.get, graph.all_outputs)


def are_alike(first: Graph, second: Graph) -> bool:
    """Whether two traces did the same, to the same Values."""

    def state(graph: Graph) -> list[int]:
        # Each trace makes its own Tracers and Grads, so go by the node or the Value inside.
        return [id(getattr(x, "node", getattr(x, "value", x))) for x in (*graph.captured, *graph.assigned)]

    return state(first) == state(second) and structure(first) == structure(second)


def hashable(item: object) -> Hashable:
    """An option or constant as something hashable, equal only for items that behave the same."""
    if isinstance(item, dict):
        return tuple([(key, hashable(inner)) for key, inner in item.items()])
    if isinstance(item, tuple | list):
        return tuple(map(hashable, item))
    if isinstance(item, np.ndarray | np.generic):
        return item.dtype.char, item.shape, item.tobytes()
    if isinstance(item, Graph):
        return structure(item)
    return (item.module, item.name) if isinstance(item, Op) else repr(item)
