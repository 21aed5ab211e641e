"""A traced function as plain data."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..autograd import Op, Value
from ..autograd.base.call_sites import line_of


@dataclass(eq=False, slots=True)
class Node:
    """One step of a traced function. With no `op` it is a constant if it has `data`, else an input."""

    shape: tuple[int, ...]
    dtype: np.dtype
    op: Op | None = None
    inputs: tuple["Node", ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    data: Any = None
    origin: Any = None

    @property
    def is_loop(self) -> bool:
        """A loop's node has no numbers of its own: others take its results from it."""
        return "carries" in self.options and "body" in self.options

    @property
    def place(self) -> str:
        """The user's file and line."""
        return "{}:{}".format(*line_of(self.origin)) if self.origin else "unknown"


@dataclass(frozen=True)
class Grad:
    """A Value's `.grad`, as a piece of state."""

    value: Value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grad) and self.value is other.value  # `==` would compare their numbers.


@dataclass
class Graph:
    """What a function does, for any numbers of the shapes and dtypes that it was traced with."""

    arguments: list[Node]
    # What else it reads: Values, such as a model's parameters; their Grads; an enclosing trace's stand-ins.
    captured: dict[Any, Node]
    steps: list[Node]  # every node that has an op, each after its inputs
    outputs: list[Node]
    runtime_checks: list[Node] = field(default_factory=list)  # checks on the data, which must all be true
    nan_checks: list[Node] = field(default_factory=list)  # which must all be false, or it needs more care
    assigned: dict[Any, Node | None] = field(default_factory=dict)  # the Values and Grads that it sets
    none_grads: list[Grad] = field(default_factory=list)  # those that it found to be None

    @property
    def inputs(self) -> list[Node]:
        return [*self.arguments, *self.captured.values()]

    @property
    def all_outputs(self) -> list[Node]:
        """The nodes that are wanted for their own sake."""
        return [*self.outputs, *self.runtime_checks, *self.nan_checks, *filter(None, self.assigned.values())]

    @property
    def constants(self) -> list[Node]:
        read = [x for node in self.steps for x in node.inputs] + self.all_outputs
        return [node for node in dict.fromkeys(read) if node.data is not None]

    def pruned(self) -> "Graph":
        """This graph, less the steps and captured Values that nothing depends on."""
        self.steps = needed_steps(self.steps, self.all_outputs)
        read = {*(x for node in self.steps for x in node.inputs), *self.all_outputs}
        self.captured = {key: x for key, x in self.captured.items() if x in read or key in self.assigned}
        return self


def needed_steps(steps: list[Node], outputs: Iterable[Node]) -> list[Node]:
    """The steps that the outputs depend on."""
    live = set(outputs)
    for node in reversed(steps):
        if node in live:
            live.update(node.inputs)
    return [node for node in steps if node in live]


def structure(graph: Graph, counts: Callable[[Node], bool] = lambda constant: True) -> Hashable:
    """Something that is equal for graphs that do the same, going by the constants that `counts`."""
    place = {node: i for i, node in enumerate([*graph.inputs, *graph.constants, *graph.steps])}

    def describe(node: Node) -> Hashable:
        op = node.op and (node.op.module, node.op.name)  # A function may declare its op anew at each call.
        detail = hashable(node.data) if node.data is not None and counts(node) else hashable(node.options)
        return op, node.shape, node.dtype, detail, *map(place.get, node.inputs)

    return tuple(map(describe, place)), len(graph.outputs), *map(place.get, graph.all_outputs)


def are_alike(first: Graph, second: Graph) -> bool:
    """Whether two traces did the same, to the same Values."""

    def state(graph: Graph) -> list[Any]:
        return [id(getattr(x, "node", getattr(x, "value", x))) for x in (*graph.captured, *graph.assigned)]

    return state(first) == state(second) and structure(first) == structure(second)


def hashable(item: Any) -> Any:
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
