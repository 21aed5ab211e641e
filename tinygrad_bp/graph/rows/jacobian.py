"""The Jacobian of a graph's output, a block of rows at a time, for Levenberg-Marquardt.

An ordinary backward pass adds up every row's gradient, so a Jacobian takes one pass for each row. But where
each row of the output depends on its own row of the data, one row's Jacobian can be batched over many, like
per-sample gradients with `vmap`. The parts of an output that mix rows get a dense Jacobian.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...autograd import Op, Value, array_ops, ops
from ...autograd.base.mode import set_mode
from ...autograd.base.types import Operand
from ...autograd.functional.gradients import as_value
from ...autograd.internals.nan_safe import has_nan
from ...autograd.internals.storage import array_of
from ...autograd.value import leaf
from ...autograd.value import node as value_node
from ..interpreter import Interpreter, captured_inputs, computed, run
from ..nodes import Graph, Node, needed_steps
from ..simplify import simplified
from ..trace import trace
from ..transforms.batching import run_batched
from ..transforms.jacobians import jacobian_blocks
from .independence import OneRow, downstream, one_row, topological_order, with_row_count
from .rules import has_row_rule

LabelledBlocks = Iterator[tuple[np.ndarray, np.ndarray]]

BLOCK = 2**17  # numbers in a block: it stays in the processor's cache
BLOCK_ROWS = 512  # at the least, or adding its term to JᵀJ costs more than computing it
FEW_PARTS = 16  # More joined parts, such as the states of a simulation, tend to have one long history.
REARRANGING = (array_ops.reshape, array_ops.transpose, array_ops.concatenate, array_ops.stack)
_KNOWN = ("a known result", 0)  # the origin of the steps that `with_results` adds


def with_results(graph: Graph) -> Graph:
    """The graph with each step's result as a further input, for a forward pass that is already done."""
    results = [Node(node.shape, node.dtype) for node in graph.steps]
    steps: list[Node] = []
    new: dict[Node, Node] = {}
    for node, result in zip(graph.steps, results):
        steps.append(replace(node, inputs=tuple(new.get(x, x) for x in node.inputs)))
        if node.op and has_row_rule(node.op) and node.op.kind != "move":
            steps.append(Node(node.shape, node.dtype, ops.with_data, (steps[-1], result), origin=_KNOWN))
        new[node] = steps[-1]
    return Graph(graph.inputs + results, {}, steps, [new.get(y, y) for y in graph.outputs])


class GraphJacobian:
    """Differentiates a graph's one output by its first `count` inputs, laid end to end as the columns.

    All tracing is done once, so keep it for as long as the graph holds.
    """

    def __init__(self, graph: Graph, count: int) -> None:
        self.graph = graph = _decomposed(graph)
        self.variables = graph.inputs[:count]
        self.width = sum(map(_size, self.variables))
        self.needs_grad = set(self.variables)
        for node in graph.steps:
            assert node.op is not None
            differentiable = node.inputs if node.op.variadic else [node.inputs[i] for i in node.op.with_rules]
            if node.dtype.kind == "f" and not self.needs_grad.isdisjoint(differentiable):
                self.needs_grad.add(node)
        self.by_rows: dict[Node, _RowwiseJacobian] = {}
        self.dense_rows = 0  # of the largest block that must be made in one piece
        self._plan(graph.outputs[0])

    def _plan(self, part: Node) -> None:
        """Decide how each part of the output is differentiated: by rows, by its own parts, or densely."""
        if rowwise := self._by_rows(part):
            self.by_rows[part] = rowwise
        elif _is_joined(part):
            for x in part.inputs:
                self._plan(x)
        else:
            self.dense_rows = max(self.dense_rows, _size(part))

    def blocks(
        self, inputs: Sequence[Operand], labels: np.ndarray, part: Node | None = None
    ) -> LabelledBlocks:
        """Blocks of the Jacobian's rows, in any order, each with its elements of `labels`.

        `inputs` are arrays for all the graph's inputs, and `labels` has the output's shape.
        """
        part = part or self.graph.outputs[0]
        if part in self.by_rows:
            yield from self.by_rows[part].blocks(inputs, labels)
        elif part.op and _is_joined(part):
            # Its rule only moves a gradient's elements back to the inputs, so it can move labels too.
            moved = part.op.rules[0](labels, part, *part.inputs, **part.options)
            for x, own in zip(part.inputs, moved if part.op.variadic else [moved]):
                yield from self.blocks(inputs, own, x)
        elif labels.size:
            yield self.dense(part, inputs)[1], labels.reshape(-1)

    def dense(self, node: Node, inputs: Sequence[Operand]) -> tuple[Operand, np.ndarray]:
        """Any node's numbers and Jacobian. It costs a pass per element or column, whichever are fewer."""
        with set_mode(grad_enabled=True):
            variables = [leaf(x, True) for x in inputs[: len(self.variables)]]
            y = as_value(run(self.ending_at([node]), [*variables, *inputs[len(variables) :]])[0])
        return array_of(y), np.asarray(_jacobian_matrix(y, variables), float)

    def ending_at(self, outputs: list[Node]) -> Graph:
        return Graph(self.graph.inputs, {}, needed_steps(self.graph.steps, outputs), outputs)

    def _by_rows(self, part: Node) -> "_RowwiseJacobian | None":
        if not _size(part) or not part.shape or part.shape[0] < 2:
            return None
        steps = [node for node in self.graph.steps if node in self.needs_grad]
        row = one_row([node for node in steps if node.op and has_row_rule(node.op)], part)
        # A node that all rows read is worked out again for each, unless it comes from something large.
        costly = downstream(steps, [node for node in steps if _size(node) > self.width]) & set(row.shared)
        mixes_rows = any(node in self.needs_grad for node, _ in row.sliced.values())
        if mixes_rows or any(_size(node) > self.width for node in costly):
            return None
        try:
            return _RowwiseJacobian(self, row, [node for node in row.shared if node in costly])
        except TypeError:  # A user's rule may work on real arrays alone.
            return None


class _RowwiseJacobian:
    """One part of the output, whose rows depend on each other only through the small `chained` nodes.

    Those, such as a mean over the batch, count as further variables. The chain rule then adds their part.
    """

    def __init__(self, whole: GraphJacobian, row: OneRow, chained: list[Node]) -> None:
        self.whole, self.chained = whole, chained
        fixed = {x for node in whole.graph.steps for x in node.inputs} - whole.needs_grad
        nodes = topological_order(row.output, known=fixed.union(chained))
        shared = [node for node in nodes if node in fixed and node.data is None]
        sliced = [node for node in nodes if node in row.sliced]
        self.variable_count = len(whole.variables) + len(chained)
        arguments = [*whole.variables, *chained, *shared, *sliced]
        steps = [node for node in nodes if node.op and node not in fixed and node not in chained]
        self.row = Graph(arguments, {}, steps, [row.output])
        self.data = Interpreter(whole.ending_at(shared + [row.sliced[node][0] for node in sliced]))
        self.row_axes = [row.sliced[node][1] for node in sliced]
        self.shapes = [with_row_count(node.shape, 1) for node in arguments]
        self.of_one_row = {False: self._of_one_row(nan_safe=False)}
        self.mapped: dict[tuple[int, bool], Interpreter] = {}

    def blocks(self, inputs: Sequence[Operand], labels: np.ndarray) -> LabelledBlocks:
        width, count = self.whole.width, len(labels)
        chained = [self.whole.dense(node, inputs) for node in self.chained]
        data = self.data(inputs)  # what every row reads in full, and then what is sliced
        first = len(data) - len(self.row_axes)
        shared = [*inputs[: len(self.whole.variables)], *(y for y, _ in chained), *data[:first]]
        row_shapes = self.shapes[len(shared) :]
        tables = [axis.by_row(x, shape) for axis, x, shape in zip(self.row_axes, data[first:], row_shapes)]
        height = max(max(BLOCK_ROWS, BLOCK // width) * count // labels.size, 1)
        for start in range(0, count, height):
            # With the rows next to each other in memory, NumPy's inner loops are long ones.
            given = [*shared, *(np.asfortranarray(x[start : start + height]) for x in tables)]
            rows = min(height, count - start)
            block = self._block(given, rows, nan_safe=False)
            if has_nan(block):
                block = self._block(given, rows, nan_safe=True)
            if chained:
                inner = np.vstack([jacobian for _, jacobian in chained])
                used = block[:, width:].any(axis=0)
                block = block[:, :width] + block[:, width:][:, used] @ inner[used]  # 0 × inf counts as 0.
            yield block, labels[start : start + height].reshape(-1)

    def _block(self, inputs: list[Operand], rows: int, nan_safe: bool) -> np.ndarray:
        """The Jacobian of this many rows. Its graph is traced once for each height."""
        if nan_safe not in self.of_one_row:
            self.of_one_row[nan_safe] = self._of_one_row(nan_safe)
        if (rows, nan_safe) not in self.mapped:
            row = self.of_one_row[nan_safe]
            flags = [i >= len(inputs) - len(self.row_axes) for i in range(len(inputs))]
            graph = trace(lambda *xs: run_batched(row, [*xs, *captured_inputs(row)], flags, rows), inputs)
            graph = _with_fewer_reshapes(simplified(graph, lambda op: True))
            self.mapped[rows, nan_safe] = Interpreter(replace(graph, runtime_checks=[], nan_checks=[]))
        interpreter = self.mapped[rows, nan_safe]
        (block,) = interpreter([*inputs, *map(array_of, captured_inputs(interpreter.graph))])
        return np.asarray(block, float).reshape(-1, block.shape[-1])

    def _of_one_row(self, nan_safe: bool) -> Graph:
        """The graph that computes one row's Jacobian."""

        def compute(node: Node, operands: list[Operand]) -> Operand:
            assert node.op is not None
            if node.origin is _KNOWN:  # The step's own rule should read it too, as tanh's does.
                y, result = operands
                return value_node(
                    result, y.op, y.inputs, (result, *y.saved[1:]), y.needs_input_grad, y.options
                )
            return node.op(*operands, **with_row_count(node.options, 1))

        def jacobian(*xs: Operand) -> list[Operand]:
            with set_mode(grad_enabled=True):
                variables = [leaf(x, True) for x in xs[: self.variable_count]]
                y = as_value(run(self.row, [*variables, *xs[self.variable_count :]], compute)[0])
            return [_jacobian_matrix(y, variables)]

        examples = [Node(shape, node.dtype) for shape, node in zip(self.shapes, self.row.arguments)]
        graph = replace(trace(jacobian, examples, nan_safe), nan_checks=[])  # One look at a block finds NaNs.
        return simplified(graph.pruned(), lambda op: op is not array_ops.linear)  # `@` maps to one product.


def _with_fewer_reshapes(graph: Graph) -> Graph:
    """One row and one seed leave many axes of length 1, which steps merely add, move or sum away."""
    for node in graph.steps:
        x = node.inputs[0]
        if node.op is array_ops.transpose:
            order = [axis for axis in node.options["axes"] if x.shape[axis] != 1]
            is_reshape = order == sorted(order)
        else:
            is_reshape = node.op in (array_ops.reshape, array_ops.sum) and _size(node) == _size(x)
        if is_reshape and node.dtype == x.dtype:
            node.op, node.options = array_ops.reshape, {"shape": node.shape}
            node.inputs = x.inputs if x.op is array_ops.reshape else (x,)
    return simplified(graph, lambda op: True)


def _jacobian_matrix(y: Value, variables: list[Value]) -> Operand:
    blocks = jacobian_blocks(y, variables)
    return np.concatenate([block.reshape(y.size, x.size) for block, x in zip(blocks, variables)], axis=1)


def _is_joined(node: Node) -> bool:
    """Whether it only puts together parts, such as errors and a penalty, that may each have rows."""
    return node.op in REARRANGING and len(node.inputs) <= FEW_PARTS


def _decomposed(graph: Graph) -> Graph:
    """With ops such as einsum and np.roll as products and indexing, which have row rules."""

    def hides_rows(op: Op) -> bool:
        return op.built_in and op.kind in ("product", "move") and not has_row_rule(op)

    def compute(node: Node, operands: list[Operand]) -> Operand:
        assert node.op is not None
        if hides_rows(node.op):
            with contextlib.suppress(TypeError):  # Scattering is not made of other ops.
                return node.op.forward(*operands, **node.options)
        return computed(node, operands)

    if not any(node.op and hides_rows(node.op) for node in graph.steps):
        return graph
    return trace(lambda *inputs: run(graph, inputs, compute), graph.inputs)


def _size(node: Node) -> int:
    return math.prod(node.shape)
