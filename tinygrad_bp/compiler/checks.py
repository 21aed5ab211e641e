"""Machine code cannot raise, so it counts the runtime checks that fail. If any does, Python reruns the call.

The checks are those that the trace put off, such as that an index is in range, and one that is added here:
compiled code holds integers as doubles, so each must stay in the range where the two agree.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from ..autograd import Op, array_ops, ops
from ..autograd.base.types import Shape
from ..graph.nodes import Graph, Node
from ..graph.transforms.loops import loop, output

COUNT = np.dtype(float)
EXACT_BELOW = 2**53


def with_counted_checks(graph: Graph, is_body: bool = False) -> tuple[Graph, Node | None]:
    """The graph with its checks as steps, and the node that counts the failed ones, if it makes any."""
    counter = _FailureCounter()
    integers = _integers_to_check(graph)
    if not is_body:  # The inputs of a loop's body have been checked outside it.
        for node in [*graph.inputs, *graph.constants]:
            if node in integers and node.dtype.itemsize == 8:
                counter.check_range(node)
    for node in graph.steps:
        counter.steps.append(node)
        if node.op is loop:
            counter.count_in_loop(node, graph.steps)
        elif node in integers and _may_overflow(node):
            counter.check_range(node)
    for condition in graph.runtime_checks:
        counter.require(condition)
    for case in graph.nan_checks:
        counter.count(case)
    return replace(graph, steps=counter.steps, runtime_checks=[], nan_checks=[]), counter.total


def _number(number: float) -> Node:
    return Node((), np.asarray(number).dtype, data=np.asarray(number))


def _may_overflow(node: Node) -> bool:
    assert node.op is not None
    adds = node.op in (array_ops.scatter, array_ops.scatter_add)
    selects = node.op in (ops.where, ops.maximum, ops.minimum, array_ops.max, array_ops.min)
    return adds or not (selects or node.op.kind == "move")


def _integers_to_check(graph: Graph) -> set[Node]:
    """The integer nodes, less those that only compute a gather's positions from checked indices."""
    needed = set(graph.all_outputs)
    for node in reversed(graph.steps):
        if node in needed:
            has_positions = node.op in (array_ops.gather, array_ops.scatter_add)
            needed.update(node.inputs[:1] if has_positions else node.inputs)
    return {node for node in needed if node.dtype.kind in "iu"}


class _FailureCounter:
    """Collects a graph's steps, with new ones that add the failures up in `total`."""

    def __init__(self) -> None:
        self.steps: list[Node] = []
        self.total: Node | None = None

    def add(self, op: Op, shape: Shape, dtype: DTypeLike, *inputs: Node, **options: object) -> Node:
        self.steps.append(Node(shape, np.dtype(dtype), op, inputs, options))
        return self.steps[-1]

    def count(self, failures: Node) -> None:
        # Counting in the precision of what was compared needs no conversion.
        in_float32 = failures.shape and any(x.dtype == np.float32 for x in failures.inputs)
        dtype, axes = np.float32 if in_float32 else COUNT, tuple(range(len(failures.shape)))
        found = self.add(array_ops.sum, (), dtype, failures, axis=axes, keepdims=False)
        self.total = self.add(ops.add, (), COUNT, self.total or _number(0.0), found)

    def require(self, condition: Node) -> None:
        self.count(self.add(ops.equal, condition.shape, bool, condition, _number(False)))

    def check_range(self, node: Node) -> None:
        """NumPy wraps an integer round where a double does not, and keeps digits where a double does not."""
        limits = np.iinfo(node.dtype)
        low, high = max(limits.min - 1, -EXACT_BELOW), min(limits.max + 1, EXACT_BELOW)
        if node.data is not None and ((low < node.data) & (node.data < high)).all():
            return
        above = self.add(ops.greater, node.shape, bool, node, _number(float(low)))
        below = self.add(ops.less, node.shape, bool, node, _number(float(high)))
        self.require(self.add(ops.logical_and, node.shape, bool, above, below))

    def count_in_loop(self, node: Node, steps: list[Node]) -> None:
        """A loop adds up its body's failures in a new carry, which goes first."""
        body, failed_checks = with_counted_checks(node.options["body"], is_body=True)
        if failed_checks is None:
            return
        so_far = Node((), COUNT)
        body.steps.append(Node((), COUNT, ops.add, (so_far, failed_checks)))
        body.arguments, body.outputs = [so_far, *body.arguments], [body.steps[-1], *body.outputs]
        node.inputs = (_number(0.0), *node.inputs)
        node.options = node.options | {"body": body, "carries": node.options["carries"] + 1}
        for step in steps:
            if step.op is output and step.inputs[0] is node:
                step.options = {"k": step.options["k"] + 1}
        self.count(self.add(output, (), COUNT, node, k=0))
