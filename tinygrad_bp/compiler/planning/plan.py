"""From traced stages to steps with buffers: what is updated in place, copied, and stored where."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from ...autograd import array_ops, ops
from ...graph.nodes import Node
from ...graph.transforms.loops import output
from ..stage import Stage
from .buffers import Arena, Buffer
from .fusion import Call, Kernel, Term, fuse
from .schedule import lane_axis, lanes_for, schedule
from .views import base_of, is_view


@dataclass
class Routine:
    """A stage, ready to be written out."""

    steps: list[Kernel | Call]
    buffers: dict[Node, Buffer]
    cost: float
    fed: list[Hashable]
    logged: list[Hashable]
    bodies: dict[Node, str]


class Plan:
    """Earlier stages choose the layouts of the slots, so put the one that runs most first."""

    def __init__(self, stages: dict[str, Stage], vector_bytes: int, accumulators: int) -> None:
        self.slots: dict[Hashable, Buffer] = {}
        floats = [n for stage in stages.values() for n in stage.graph.steps if n.dtype.kind == "f"]
        largest = max(floats, key=lambda node: math.prod(node.shape), default=None)
        self.lanes = vector_bytes // (4 if largest and largest.dtype == np.float32 else 8)
        self.accumulators = accumulators
        self.routines: dict[str, Routine] = {}
        for name, stage in stages.items():
            self.routines[name] = self._routine(name, stage)
        self.arena = Arena()
        for buffer in self.slots.values():
            buffer.offset = self.arena.reserve(buffer.layout[1])
        bodies = {name for routine in self.routines.values() for name in routine.bodies.values()}
        for name, routine in self.routines.items():
            self._place_temporaries(routine)
            if name in bodies:
                self.arena.free.clear()  # It runs in the middle of another routine.

    def _slot(self, name: Hashable, node: Node) -> Buffer:
        return self.slots.setdefault(name, Buffer(node.shape, node.dtype))

    def _routine(self, name: str, stage: Stage) -> Routine:
        buffers = {node: self._slot(slot, node) for node, slot in stage.reads.items()}
        buffers |= {node: self._slot((name, i), node) for i, node in enumerate(stage.constants())}
        nodes = list(stage.graph.steps)
        # Each output needs a step of its own, even one that is only an input, a view or another output.
        results: dict[Node, Buffer] = {}
        for slot, node in stage.writes.items():
            if node.op is None or node.op is output or is_view(node) or node in results:
                nodes.append(node := _copy_of(node))
            results[node] = self._slot(slot, node)
        steps = fuse(nodes, list(results))
        _write_results(steps, results, buffers)
        for slot in [*stage.fed, *stage.by_rows]:
            self.slots[slot].settle()
        for step in (step for step in steps if step.node.op in (array_ops.gather, array_ops.scatter_add)):
            for node in (step.node, step.sources[0]):  # Whole rows are copied.
                if len(node.shape) > 1 and node.shape[-1] >= self.lanes:
                    buffers[node].settle()
        for step in (step for step in steps if step.node in stage.bodies):
            # Rows go in and out of a loop by plain copying, which is quickest in NumPy's own order.
            carries, scanned = step.node.options["carries"], step.node.options["scanned"]
            stacked = [x for x in step.results if x.options["k"] >= carries]
            for node in [*map(base_of, step.node.inputs[carries : carries + scanned]), *stacked]:
                buffers[node].settle()

        steps = [step for step in steps if 0 not in step.node.shape]
        cost = schedule([s for s in steps if isinstance(s, Kernel)], buffers, self.lanes, self.accumulators)
        cost += sum(self._cost_of_call(step.node, stage) for step in steps if isinstance(step, Call))
        for buffer in buffers.values():
            buffer.settle()
        steps = _with_relayouts(steps, buffers, self.lanes)
        for buffer in buffers.values():
            if buffer.contiguous is not None:
                buffer.pad(buffer.contiguous, lanes_for(buffer.shape[buffer.contiguous], self.lanes))
        for kernel in (step for step in steps if isinstance(step, Kernel)):
            for loop in set(kernel.outer_loops) - set(kernel.exact_loops):
                buffers[kernel.node].pad(loop, kernel.span(loop))
        return Routine(steps, buffers, cost, stage.fed, stage.logged, stage.bodies)

    def _cost_of_call(self, node: Node, stage: Stage) -> float:
        if node in stage.bodies:
            return node.options["length"] * self.routines[stage.bodies[node]].cost
        per_element = node.inputs[0].shape[-1] / 8 if node.op is array_ops.matmul else 4
        return math.prod(node.shape) * per_element

    def _place_temporaries(self, routine: Routine) -> None:
        buffers, lasting = routine.buffers, set(self.slots.values())
        last_reader = {buffers[x]: step for step in routine.steps for x in step.sources}
        for step in routine.steps:
            for buffer in (buffers[node] for node in step.results):
                if buffer not in lasting:
                    buffer.offset = self.arena.reserve(buffer.layout[1])
            for buffer in dict.fromkeys(buffers[x] for x in step.sources):
                if last_reader[buffer] is step and buffer not in lasting and buffer.offset >= 0:
                    self.arena.release(buffer)


def _copy_of(node: Node) -> Node:
    return Node(node.shape, node.dtype, ops.identity, (node,))


def _copying(source: Node) -> Kernel:
    kernel = Kernel.of(_copy_of(source))
    kernel.terms.append(Term(source, kernel, kernel.terms[0].access, False, 1))
    kernel.terms[0].arguments = [kernel.terms[1]]
    return kernel


def _write_results(
    steps: list[Kernel | Call], results: dict[Node, Buffer], buffers: dict[Node, Buffer]
) -> None:
    """Give each step a buffer. A result goes straight to its slot, unless the old content is still needed."""
    last_read = {buffers[x]: i for i, step in enumerate(steps) for x in step.sources if x in buffers}
    for i, step in enumerate(list(steps)):
        slot = results.get(step.node)
        if slot and (
            last_read.get(slot, -1) < i or (last_read[slot] == i and _in_place(step, slot, buffers))
        ):
            buffers[step.node] = slot
            continue
        buffers |= {node: Buffer(node.shape, node.dtype) for node in step.results}
        if slot:
            steps.append(_copying(step.node))
            buffers[steps[-1].node] = slot


def _in_place(step: Kernel | Call, slot: Buffer, buffers: dict[Node, Buffer]) -> bool:
    """Whether a step reads each element of the slot only to compute that same element."""
    return (
        isinstance(step, Kernel)
        and not step.exact_loops
        and all(
            term.access == step.terms[0].access and not term.inner
            for term in step.loads
            if buffers[term.node] is slot
        )
    )


def _with_relayouts(
    steps: list[Kernel | Call], buffers: dict[Node, Buffer], lanes: int
) -> list[Kernel | Call]:
    """Copy a buffer into another layout before the first kernel that needs it so."""
    copies: dict[tuple[Node, int], Node] = {}
    complete: list[Kernel | Call] = []
    for step in steps:
        for term in step.loads if isinstance(step, Kernel) else ():
            axis = lane_axis(term, term.kernel.lane_loop)
            held = buffers[term.node].contiguous
            if axis is None or held is None or axis == held or 0 in term.node.shape:
                continue
            if (term.node, axis) not in copies:
                complete.append(copy := _copying(term.node))
                copy.lanes = lanes_for(min(copy.sizes[axis], copy.sizes[held]), lanes)
                copy.lane_loop, copy.tile, copy.transposes = axis, {held: copy.lanes}, True
                copies[term.node, axis] = copy.node
                buffers[copy.node] = Buffer(copy.node.shape, copy.node.dtype, axis)
            term.node = copies[term.node, axis]
        complete.append(step)
    return complete
