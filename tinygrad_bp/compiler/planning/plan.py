"""Turn stages into a plan: for each, a list of steps to run, and a buffer for every array that is stored."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from ...autograd import array_ops, ops
from ...graph.nodes import Node
from ...graph.transforms.loops import output
from ..stage import Stage
from .buffers import Arena, Buffer, Buffers
from .fusion import Exit, Expr, Kernel, Step, Unfused, fuse
from .schedule import RELAYOUT_COST, lanes_for, schedule
from .views import is_view


@dataclass
class StagePlan:
    """One stage's steps and buffers. It is cached, so it does not keep the Stage, which holds the model."""

    steps: list[Step]
    buffers: Buffers
    cost: float  # in instructions
    fed: list[Hashable]  # These three are the Stage's.
    logged: list[Hashable]
    bodies: dict[Node, str]


class Plan:
    """All that code generation needs. Earlier stages choose the slots' layouts, so put the busiest first."""

    def __init__(self, stages: dict[str, Stage], vector_bytes: int, accumulators: int) -> None:
        floats = [n for stage in stages.values() for n in stage.graph.steps if n.dtype.kind == "f"]
        largest = max(floats, key=lambda node: math.prod(node.shape), default=None)
        self.lanes = vector_bytes // (4 if largest and largest.dtype == np.float32 else 8)
        self.accumulators = accumulators
        self.slots: dict[Hashable, Buffer] = {}
        self.stages: dict[str, StagePlan] = {}
        for name, stage in stages.items():
            self.stages[name] = self._plan_stage(name, stage)
        self.arena = Arena()
        for buffer in self.slots.values():
            self.arena.place(buffer)
        loop_bodies = {body for stage in stages.values() for body in stage.bodies.values()}
        for name, planned in self.stages.items():
            self._place_temporaries(planned)
            if name in loop_bodies:
                self.arena.free.clear()  # It runs while the temporaries of a later stage are in use.

    def _plan_stage(self, name: str, stage: Stage) -> StagePlan:
        buffers = {node: self._slot(slot, node) for node, slot in stage.reads.items()}
        buffers |= {node: self._slot((name, i), node) for i, node in enumerate(stage.graph.constants)}
        nodes = list(stage.graph.steps)
        results: Buffers = {}
        for slot, node in stage.writes.items():
            # Each output needs a step of its own, even one that is only an input, a view or another output.
            if node.op is None or node.op is output or is_view(node) or node in results:
                node = _copy_of(node)
                nodes.append(node)
            results[node] = self._slot(slot, node)
        steps = fuse(nodes, list(results))
        if stage.exits_if:
            state = [node for node, slot in stage.reads.items() if slot in stage.writes]
            position = next(i for i, step in enumerate(steps) if step.node is stage.exits_if)
            steps.insert(position + 1, Exit(stage.exits_if, [stage.exits_if, *state]))
        _assign_buffers(steps, results, buffers)
        self._keep_rows_contiguous(stage, steps, buffers)

        steps = [step for step in steps if 0 not in step.node.shape]
        cost = schedule([s for s in steps if isinstance(s, Kernel)], buffers, self.lanes, self.accumulators)
        cost += sum(self._unfused_cost(step.node, stage) for step in steps if isinstance(step, Unfused))
        for buffer in buffers.values():
            buffer.default_to_c_order()
        steps = _with_relayouts(steps, buffers, self.lanes)
        _pad(steps, buffers, self.lanes)
        return StagePlan(steps, buffers, cost, stage.fed, stage.logged, stage.bodies)

    def _slot(self, name: Hashable, node: Node) -> Buffer:
        return self.slots.setdefault(name, Buffer(node.shape, node.dtype))

    def _keep_rows_contiguous(self, stage: Stage, steps: list[Step], buffers: Buffers) -> None:
        """Arrays that are copied a row at a time are quickest in C order, whatever the kernels prefer."""
        for slot in [*stage.fed, *stage.by_rows]:
            self.slots[slot].default_to_c_order()
        copied: list[Node] = []
        for step in steps:
            node = step.node
            if node.op in (array_ops.gather, array_ops.scatter_add):
                copied += [
                    x for x in (node, step.sources[0]) if len(x.shape) > 1 and x.shape[-1] >= self.lanes
                ]
            elif node in stage.bodies:
                carries, scanned = node.options["carries"], node.options["scanned"]
                copied += step.sources[carries : carries + scanned]
                copied += [x for x in step.results if x.options["k"] >= carries]
        for node in copied:
            buffers[node].default_to_c_order()

    def _unfused_cost(self, node: Node, stage: Stage) -> float:
        if node in stage.bodies:
            return node.options["length"] * self.stages[stage.bodies[node]].cost
        return math.prod(node.shape) * 4

    def _place_temporaries(self, stage: StagePlan) -> None:
        """Give each buffer that is not a slot an offset, from the step that writes it to its last reader."""
        buffers, slots = stage.buffers, set(self.slots.values())
        last_reader = {buffers[x]: step for step in stage.steps for x in step.sources}
        for step in stage.steps:
            for node in step.results:
                if buffers[node] not in slots:
                    self.arena.place(buffers[node])
            for buffer in dict.fromkeys(buffers[x] for x in step.sources):
                if last_reader[buffer] is step and buffer not in slots and buffer.offset >= 0:
                    self.arena.release(buffer)


def _copy_of(node: Node) -> Node:
    return Node(node.shape, node.dtype, ops.identity, (node,))


def _copy_kernel(source: Node) -> Kernel:
    kernel = Kernel(_copy_of(source))
    load = Expr(source, kernel, kernel.root.access)
    kernel.root.arguments = [load]
    kernel.exprs.append(load)
    return kernel


def _assign_buffers(steps: list[Step], results: Buffers, buffers: Buffers) -> None:
    """Give each step a buffer. A result goes straight to its slot, unless the old content is still needed.

    In that case it goes to a temporary, and a step that copies it to the slot is added at the end.
    """
    last_read = {buffers[x]: i for i, step in enumerate(steps) for x in step.sources if x in buffers}
    for i, step in enumerate(list(steps)):
        slot = results.get(step.node) if step.results else None
        if slot:
            last = last_read.get(slot, -1)
            if last < i or (last == i and _can_update_in_place(step, slot, buffers)):
                buffers[step.node] = slot
                continue
            copy = _copy_kernel(step.node)
            steps.append(copy)
            buffers[copy.node] = slot
        buffers |= {node: Buffer(node.shape, node.dtype) for node in step.results}


def _can_update_in_place(step: Step, slot: Buffer, buffers: Buffers) -> bool:
    """Whether a step reads each element of the slot only to compute that same element."""
    if not isinstance(step, Kernel) or step.unpadded_loops:
        return False
    loads = [load for load in step.loads if buffers[load.node] is slot]
    return all(load.access == step.root.access and not load.in_reduction for load in loads)


def _with_relayouts(steps: list[Step], buffers: Buffers, lanes: int) -> list[Step]:
    """Add a transposing copy before the first kernel that needs another axis of a buffer to be contiguous."""
    copies: dict[tuple[Node, int], Node] = {}
    complete: list[Step] = []
    for step in steps:
        if isinstance(step, Kernel):
            for load in step.loads:
                wanted, actual = load.axis_along(step.vector_loop), buffers[load.node].contiguous
                if wanted is None or actual is None or wanted == actual or 0 in load.node.shape:
                    continue
                if (load.node, wanted) not in copies:
                    copy = _copy_kernel(load.node)
                    copy.lanes = lanes_for(min(copy.sizes[wanted], copy.sizes[actual]), lanes)
                    copy.vector_loop, copy.tile, copy.transposes = wanted, {actual: copy.lanes}, True
                    copy.cost = RELAYOUT_COST * math.prod(copy.sizes) / copy.lanes
                    complete.append(copy)
                    copies[load.node, wanted] = copy.node
                    buffers[copy.node] = Buffer(copy.node.shape, copy.node.dtype, contiguous=wanted)
                load.node = copies[load.node, wanted]
        complete.append(step)
    return complete


def _pad(steps: list[Step], buffers: Buffers, lanes: int) -> None:
    """Round the buffers up to whole vectors, and to the whole tiles of the kernels that write them."""
    for buffer in buffers.values():
        if buffer.contiguous is not None:
            buffer.pad(buffer.contiguous, lanes_for(buffer.shape[buffer.contiguous], lanes))
    for step in steps:
        if isinstance(step, Kernel):
            for axis, index in enumerate(step.root.access):
                for loop, _ in index.terms:
                    if loop not in step.unpadded_loops:
                        buffers[step.node].pad(axis, step.span(loop))
