"""Whether each row of a model's output depends only on the same row of its input.

The row axis is followed from the graph's output back to its inputs. That gives a graph with the symbolic
length `Rows` in its shapes, like a dynamic batch axis in ONNX. Exports write it for any number of rows, `fit`
splits large batches by it, and Levenberg-Marquardt maps one row's gradient over the rows.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...autograd import Op, TraceError, array_ops
from ...autograd.base.types import Operand
from ...functions.randomness import global_counter
from ..nodes import Graph, Node, are_alike
from ..simplify import simplified
from ..trace import trace
from .rules import RowAxis, RowRule, Rows, has_row_rule, rule_for

_VARIES = (
    "What it computes changes from call to call or with the number of rows, so no fixed formula describes "
    "it. Switch off random noise such as dropout, and keep len(x) out of arithmetic and `if`s."
)


@dataclass
class OneRow:
    """How a row of a graph's output is computed."""

    output: Node
    sliced: dict[Node, tuple[Node, RowAxis]]  # its inputs: each is one row of a node of the whole graph
    shared: dict[Node, Node]  # nodes of the whole graph that every row reads in full, each with a reader


def one_row(steps: list[Node], output: Node) -> OneRow:
    """Follow the output's first axis, of length 2 or more, back through the steps as far as it goes."""
    first_axis = RowAxis(count=output.shape[0])
    # Going backwards, find the axes that hold rows. A node may be read with its rows along several.
    rules: dict[Node, dict[RowAxis, RowRule | None]] = defaultdict(dict, {output: {first_axis: None}})
    for node in reversed(steps):
        for row_axis in rules[node]:
            rules[node][row_axis] = rule = rule_for(node, row_axis)
            if rule:
                for operand, axis in rule.operands:
                    if axis:
                        rules[operand][axis] = None

    # Going forwards, rebuild those steps. A node that has no rule becomes an input.
    row, built = OneRow(output, {}, {}), {}

    def rebuilt(node: Node, row_axis: RowAxis) -> Node:
        if (node, row_axis) not in built:
            built[node, row_axis] = Node(row_axis.symbolic_shape(node.shape), node.dtype)
            row.sliced[built[node, row_axis]] = node, row_axis
        return built[node, row_axis]

    for node in steps:
        for row_axis, rule in rules[node].items():
            if rule:
                row.shared |= {x: node for x, axis in rule.operands if not axis}
                built[node, row_axis] = rule.build(
                    *(rebuilt(x, axis) if axis else x for x, axis in rule.operands)
                )
    row.output = rebuilt(output, first_axis)
    return row


def topological_order(output: Node, known: Collection[Node] = ()) -> list[Node]:
    """A node and all that it is computed from, back to any `known` ones, each after its inputs."""
    done: dict[Node, None] = {}
    waiting = [output]
    while waiting:
        missing = [x for x in waiting[-1].inputs if x not in done]
        if missing and waiting[-1] not in known:
            waiting += reversed(missing)
        else:
            done[waiting.pop()] = None
    return list(done)


def downstream(steps: list[Node], sources: Iterable[Node]) -> set[Node]:
    """The sources, and the steps that depend on them."""
    found = set(sources)
    for node in steps:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def with_row_count(item: Any, rows: int) -> Any:
    """A shape, or a step's options, for this many rows."""
    if isinstance(item, dict):
        return {key: with_row_count(inner, rows) for key, inner in item.items()}
    if isinstance(item, tuple):
        return tuple(with_row_count(inner, rows) for inner in item)
    return item.times * rows if isinstance(item, Rows) else item


def independent_rows(model: Callable[[Operand], Operand], x: np.ndarray, at_once: int) -> bool:
    """Whether the model gives the same for all of `x` as for `at_once` rows at a time."""
    try:
        whole = min(len(x), most_rows(for_any_rows(model, x, [at_once], has_row_rule)))
        for_any_rows(model, x, {at_once, len(x) % at_once or 2, whole}, has_row_rule)
    except Exception:  # Whatever a trace cannot follow may mix rows. A real fault shows when the model runs.
        return False
    return True


def most_rows(graph: Graph) -> int:
    """How many rows the function behind a graph from `for_any_rows` can be traced at, in little memory."""
    growing = [step for step in graph.steps if _may_grow(step)]
    width, *sizes = (math.prod(with_row_count(node.shape, 1)) for node in (*graph.arguments, *growing))
    most = min([2**22 // width, *(2**19 // max(size, 1) for size in sizes)])
    return max(most, 256) | 1  # odd, unlike the sizes of batches


def _may_grow(step: Node) -> bool:
    """A trace does no arithmetic, but such a step may stand for a constant or index as long as the batch."""
    has_array = any(isinstance(part, np.ndarray) for part in step.options.get("index", ()))
    return Rows in map(type, step.shape) and (has_array or step.op is array_ops.broadcast_to)


def for_any_rows(
    model: Callable[[Operand], Operand],
    x: np.ndarray,
    counts: Iterable[int],
    is_primitive: Callable[[Op], bool],
) -> Graph:
    """The model's graph with `Rows` in its shapes, or a TraceError that says why it has none.

    A graph shows what is done to the rows, but not what Python did with their number. So there is a trace
    for each of the `counts`, and all must give the same graph.
    """
    graphs = (_with_symbolic_rows(_traced(model, x, count, is_primitive)) for count in counts)
    first = next(graphs)
    if not all(are_alike(first, graph) for graph in graphs):
        raise TraceError(_VARIES)
    return first


def _traced(
    model: Callable[[Operand], Operand], x: np.ndarray, count: int, is_primitive: Callable[[Op], bool]
) -> Graph:
    batch = Node((count, *x.shape[1:]), x.dtype)
    graph = trace(lambda x: [model(x)], [batch], nan_safe=True)
    if global_counter in graph.assigned:
        raise TraceError(
            "It draws random numbers, so no fixed formula describes it. Draw them only `if self.training`, "
            "or take a part that draws none, such as a decoder."
        )
    graph = simplified(graph, is_primitive)
    if graph.assigned:
        raise TraceError(_VARIES)
    if count < 2 or graph.outputs[0].shape[:1] != (count,):
        raise TraceError(
            f"It must give one array, with a row for each row of input, but for {count:,} rows its output "
            f"has shape {graph.outputs[0].shape}. Join several outputs with np.concatenate(outputs, axis=1)."
        )
    return graph


def _with_symbolic_rows(graph: Graph) -> Graph:
    (x,), (y,) = graph.arguments, graph.outputs
    row, first_axis = one_row(graph.steps, y), RowAxis(count=y.shape[0])
    if (mixer := _mixing_step(graph, row, first_axis)) is not None:
        raise TraceError(
            f"Its output for one row depends on the other rows, or on the row's position, by way of "
            f"`{mixer.op.name if mixer.op else 'reshape'}`. Use fixed statistics, as nn.Rescale does, and "
            "replace loops over rows by array operations."
        )
    argument = Node(first_axis.symbolic_shape(x.shape), x.dtype)
    new: dict[Node, Node] = {}
    for node in topological_order(row.output):
        if node in row.sliced:
            new[node] = argument if row.sliced[node][0] is x else _broadcast_constant(*row.sliced[node])
        elif any(operand in new for operand in node.inputs):
            new[node] = replace(node, inputs=tuple(new.get(operand, operand) for operand in node.inputs))
    output = new.get(row.output, row.output)
    return Graph(
        [argument], graph.captured, [node for node in topological_order(output) if node.op], [output]
    )


def _mixing_step(graph: Graph, row: OneRow, first_axis: RowAxis) -> Node | None:
    """The step by which a row of the input reaches other rows of the output, if there is one."""
    from_input = downstream(graph.steps, graph.arguments)
    for node, reader in row.shared.items():
        if node in from_input:  # Blame the step that lost the row axis, such as a mean, before its reader.
            lost = (
                step
                for step in topological_order(node)
                if step in from_input and math.prod(step.shape) % first_axis.count
            )
            return next(lost, reader)
    return next(
        (x for x, row_axis in row.sliced.values() if x in from_input and (x.op or row_axis != first_axis)),
        None,
    )


def _broadcast_constant(constant: Node, row_axis: RowAxis) -> Node:
    """A constant that grows with the batch, like `np.ones((len(x), 1))`, must be the same all along it."""
    if constant.data is None:
        raise TraceError(_VARIES)
    first, shape = constant.data.take([0], row_axis.axis), row_axis.symbolic_shape(constant.shape)
    if not np.array_equal(constant.data, np.broadcast_to(first, constant.shape), equal_nan=True):
        raise TraceError(_VARIES)
    row = Node(first.shape, constant.dtype, data=first)
    return Node(shape, constant.dtype, array_ops.broadcast_to, (row,), {"shape": shape})
