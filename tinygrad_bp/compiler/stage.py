"""A stage: one traced function, ready for the compiler. It becomes one function of machine code.

A stage takes no arguments and returns nothing. It reads and writes slots: named arrays that outlive a call.
Stages that are compiled together, such as `fit`'s step and its end of epoch, see the same slots.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

from ..autograd import ops
from ..graph.nodes import Graph, Node, needed_steps
from ..graph.simplify import simplified
from ..graph.transforms.loops import loop
from .checks import COUNT, with_counted_checks
from .primitives import is_primitive

FAILED_CHECKS = "failed checks"  # the slot that counts failed checks


@dataclass
class Stage:
    graph: Graph  # only primitive ops, with its runtime checks turned into steps
    reads: dict[Node, Hashable]  # each input -> its slot
    writes: dict[Hashable, Node]  # slot -> what it holds afterwards
    by_rows: list[Hashable] = field(default_factory=list)  # slots to keep in C order, for copying rows
    bodies: dict[Node, str] = field(default_factory=dict)  # each `scan` -> the name of its body's stage
    exits_if: Node | None = None  # a step; unless it is 0, the run ends before it overwrites what it read
    # For an EpochMachine:
    fed: list[Hashable] = field(default_factory=list)  # slots that get a batch of each table before a run
    logged: list[Hashable] = field(default_factory=list)  # float64 scalars that go to the log after a run

    @classmethod
    def of(
        cls,
        graph: Graph,
        arguments: list[Hashable],
        outputs: list[Hashable],
        slot_of: Callable[[Hashable, Node], Hashable],
        all_or_nothing: bool = False,
    ) -> "Stage":
        """`arguments` and `outputs` name the graph's slots, and `slot_of` those of the state that it uses.

        The slot FAILED_CHECKS adds up the failed runtime checks of all runs. With `all_or_nothing` it counts
        those of the last run alone. They are made first, and a run with any leaves the state as it was.
        """
        graph = _without_argument_casts(simplified(graph, is_primitive))
        graph, failed_checks = with_counted_checks(graph)
        reads = dict(zip(graph.arguments, arguments))
        reads |= {node: slot_of(state, node) for state, node in graph.captured.items()}
        if failed_checks and all_or_nothing:
            graph.steps = list(dict.fromkeys([*needed_steps(graph.steps, [failed_checks]), *graph.steps]))
        elif failed_checks:
            so_far = Node((), COUNT)
            reads[so_far] = FAILED_CHECKS
            failed_checks = Node((), COUNT, ops.add, (so_far, failed_checks))
            graph.steps.append(failed_checks)
        writes = dict(zip(outputs, graph.outputs))
        if failed_checks:
            writes[FAILED_CHECKS] = failed_checks
        writes |= {slot_of(state, node): node for state, node in graph.assigned.items() if node}
        return cls(graph, reads, writes, exits_if=failed_checks if all_or_nothing else None)


def _without_argument_casts(graph: Graph) -> Graph:
    """Where an argument is only cast to floats, as integer targets are, have its slot hold the floats."""
    readers: dict[Node, list[Node]] = {node: [] for node in graph.arguments if node not in graph.all_outputs}
    for node in graph.steps:
        for x in readers.keys() & set(node.inputs):
            readers[x].append(node)
    arguments = list(graph.arguments)
    for i, argument in enumerate(arguments):
        if len(readers.get(argument, [])) == 1:
            (cast,) = readers[argument]
            if cast.op is ops.astype and cast.dtype.kind == "f":
                graph.steps.remove(cast)
                cast.op, cast.inputs, cast.options = None, (), {}
                arguments[i] = cast
    return replace(graph, arguments=arguments)


class StateSlots:
    """Names the slots of Values and gradients by the order met, so that like models reuse the same code."""

    def __init__(self) -> None:
        self.numbering: dict[Hashable, int] = {}

    def slot_of(self, state: Hashable, node: Node) -> Hashable:
        return "state", self.numbering.setdefault(state, len(self.numbering)), node.shape, node.dtype


def with_loop_bodies(stages: dict[str, Stage]) -> dict[str, Stage]:
    """Add a stage for the body of each `scan`, before the stage that calls it."""
    complete: dict[str, Stage] = {}
    for name, stage in stages.items():
        for node in stage.graph.steps:
            if node.op is loop:
                body = stage.bodies[node] = f"{name}.loop{len(stage.bodies)}"
                complete |= with_loop_bodies({body: _body_stage(body, node)})
        complete[name] = stage
    return complete


def _body_stage(name: str, scan: Node) -> Stage:
    body, carries, scanned = scan.options["body"], scan.options["carries"], scan.options["scanned"]
    inputs = [body_input_slot(name, i) for i in range(len(body.arguments))]
    outputs = [body_output_slot(name, k, carries) for k in range(len(body.outputs))]
    by_rows = inputs[carries : carries + scanned] + outputs[carries:]
    return Stage(body, dict(zip(body.arguments, inputs)), dict(zip(outputs, body.outputs)), by_rows)


def body_input_slot(body: str, i: int) -> Hashable:
    return body, "in", i


def body_output_slot(body: str, k: int, carries: int) -> Hashable:
    """A carry is written where the next iteration reads it."""
    return body_input_slot(body, k) if k < carries else (body, "out", k)
