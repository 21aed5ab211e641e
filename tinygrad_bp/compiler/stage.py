"""A traced function between slots: named arrays that outlive a call and are shared by all stages."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from ..autograd import ops
from ..graph.nodes import Graph, Node
from ..graph.simplify import simplified
from ..graph.transforms.loops import loop
from .checks import COUNT, keep_state_on_failure, with_counted_checks
from .primitives import has_lowering

FAILED_CHECKS = "failed checks"  # the slot that counts failed checks


@dataclass
class Stage:
    graph: Graph  # It has only ops with a lowering, and no checks but as steps.
    reads: dict[Node, Hashable]
    writes: dict[Hashable, Node]
    fed: list[Hashable] = field(default_factory=list)  # slots filled with rows of the tables beforehand
    by_rows: list[Hashable] = field(default_factory=list)  # slots that rows are copied into or out of
    logged: list[Hashable] = field(default_factory=list)  # float64 scalars appended to the log afterwards
    bodies: dict[Node, str] = field(default_factory=dict)  # for each of its loops, the name of a stage

    @classmethod
    def of(
        cls,
        graph: Graph,
        arguments: list[Hashable],
        outputs: list[Hashable],
        slot_of: Callable[[Any, Node], Hashable],
        all_or_nothing: bool = False,
    ) -> "Stage":
        """From a trace, the slots of its arguments and outputs, and a function that names those of its state.

        With `all_or_nothing`, a run that has doubts leaves the state as it was, and counts only its own.
        """
        graph, failed_checks = with_counted_checks(_converted_on_loading(simplified(graph, has_lowering)))
        reads = dict(zip(graph.arguments, arguments))
        reads |= {node: slot_of(state, node) for state, node in graph.captured.items()}
        if failed_checks and all_or_nothing:
            keep_state_on_failure(graph, failed_checks)
        elif failed_checks:
            reads[so_far := Node((), COUNT)] = FAILED_CHECKS
            graph.steps.append(failed_checks := Node((), COUNT, ops.add, (so_far, failed_checks)))
        writes = dict(zip(outputs, graph.outputs)) | ({FAILED_CHECKS: failed_checks} if failed_checks else {})
        writes |= {slot_of(state, node): node for state, node in graph.assigned.items() if node}
        return cls(graph, reads, writes)

    def constants(self) -> list[Node]:
        """The constant arrays. They are loaded like any slot, so other numbers can reuse the same code."""
        return self.graph.constants


def _converted_on_loading(graph: Graph) -> Graph:
    """Have a slot hold floats if its argument is only ever converted to them, as whole targets are."""
    readers: dict[Node, list[Node]] = {node: [] for node in graph.arguments if node not in graph.all_outputs}
    for node in graph.steps:
        for x in readers.keys() & set(node.inputs):
            readers[x].append(node)
    for i, argument in enumerate(arguments := list(graph.arguments)):
        only, *others = readers.get(argument) or [argument]
        if only.op is ops.astype and only.dtype.kind == "f" and not others:
            graph.steps.remove(only)
            arguments[i], only.op, only.inputs, only.options = only, None, (), {}
    return replace(graph, arguments=arguments)


class StateSlots:
    """Names the slots of Values and gradients by the order met, so that like models can share their code."""

    def __init__(self) -> None:
        self.numbering: dict[Any, int] = {}

    def slot_of(self, state: Any, node: Node) -> Hashable:
        return "state", self.numbering.setdefault(state, len(self.numbering)), node.shape, node.dtype


def with_bodies(stages: dict[str, Stage]) -> dict[str, Stage]:
    """The stages, each after one for the body of each of its loops."""
    everything: dict[str, Stage] = {}
    for name, stage in stages.items():
        for node in (node for node in stage.graph.steps if node.op is loop):
            inner = stage.bodies[node] = f"{name}.loop{len(stage.bodies)}"
            everything |= with_bodies({inner: _body(inner, **node.options)})
        everything[name] = stage
    return everything


def _body(name: str, body: Graph, carries: int, scanned: int, **_: Any) -> Stage:
    reads: dict[Node, Hashable] = {node: (name, "in", i) for i, node in enumerate(body.arguments)}
    writes = {result_slot(name, k, carries): node for k, node in enumerate(body.outputs)}
    return Stage(
        body, reads, writes, by_rows=[*list(reads.values())[carries:][:scanned], *list(writes)[carries:]]
    )


def result_slot(body: str, k: int, carries: int) -> Hashable:
    """A carry is written where the next step reads it."""
    return body, "in" if k < carries else "out", k
