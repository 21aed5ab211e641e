"""Are the rows independent? Follow the row axis from a graph's output back to its inputs, and see.

What comes out is the graph of one row, with `Rows` in each shape where the row axis is. Exports write
it for any number of rows, and Levenberg-Marquardt maps its gradient over the rows.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...autograd import Op, TraceError, array_ops
from ..nodes import Graph, Node, hashable
from ..simplify import simplified
from ..trace import trace
from .rules import Place, Rows, Rule, has_row_rule, rule_for

_VARIES = (
    "What it computes changes from call to call or with the number of rows, so no fixed formula describes "
    "it. Switch off random noise such as dropout, and keep len(x) out of arithmetic and `if`s."
)


@dataclass
class OneRow:
    """How a row of a graph's output is computed."""

    output: Node
    sliced: dict[Node, tuple[Node, Place]]  # its inputs: each is one row of a node of the whole graph
    shared: dict[Node, Node]  # nodes of the whole graph that every row reads in full, each with a reader


def one_row(steps: list[Node], output: Node) -> OneRow:
    """Follow the output's first axis, of length 2 or more, back through the steps as far as it goes."""
    top = Place(count=output.shape[0])
    rules: dict[Node, dict[Place, Rule | None]] = defaultdict(dict, {output: {top: None}})
    for node in reversed(steps):
        for place in rules[node]:
            rules[node][place] = rule = rule_for(node, place)
            for operand, own in rule.operands if rule else ():
                if own:
                    rules[operand][own] = None

    row, built = OneRow(output, {}, {}), {}

    def of(node: Node, place: Place) -> Node:
        if (node, place) not in built:
            built[node, place] = Node(place.marked(node.shape), node.dtype)
            row.sliced[built[node, place]] = node, place
        return built[node, place]

    for node in steps:
        for place, rule in rules[node].items():
            if rule:
                row.shared |= {x: node for x, own in rule.operands if not own}
                built[node, place] = rule.build(*(of(x, own) if own else x for x, own in rule.operands))
    row.output = of(output, top)
    return row


def topological_order(output: Node, known: Collection[Node] = ()) -> list[Node]:
    """A node and all that it is computed from, back to any `known` ones, each after its inputs."""
    done: dict[Node, None] = {}
    waiting = [output]
    while waiting:
        if waiting[-1] not in known and (missing := [x for x in waiting[-1].inputs if x not in done]):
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


def independent_rows(model: Callable[[Any], Any], x: np.ndarray, at_once: int) -> bool:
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
    model: Callable[[Any], Any], x: np.ndarray, counts: Iterable[int], is_primitive: Callable[[Op], bool]
) -> Graph:
    """The model's graph with `Rows` in its shapes, or a TraceError that says why it has none.

    A graph shows what is done to the rows, but not what Python did with their number. So there is a trace
    for each of the `counts`, and all must give the same graph.
    """
    numbers: dict[Any, int] = {}
    graphs = (_with_free_rows(_traced(model, x, count, is_primitive)) for count in counts)
    first = next(graphs)
    number = _number(first, numbers)
    if any(_number(graph, numbers) != number for graph in graphs):
        raise TraceError(_VARIES)
    return first


def _traced(model: Callable[[Any], Any], x: np.ndarray, count: int, is_primitive: Any) -> Graph:
    batch = Node((count, *x.shape[1:]), x.dtype)
    graph = simplified(trace(lambda x: [model(x)], [batch], nan_safe=True), is_primitive)
    if graph.assigned:
        raise TraceError(_VARIES)
    if count < 2 or graph.outputs[0].shape[:1] != (count,):
        raise TraceError(
            f"It must give one array, with a row for each row of input, but for {count:,} rows its output "
            f"has shape {graph.outputs[0].shape}. Join several outputs with np.concatenate(outputs, axis=1)."
        )
    return graph


def _with_free_rows(graph: Graph) -> Graph:
    (x,), (y,) = graph.arguments, graph.outputs
    row, top = one_row(graph.steps, y), Place(count=y.shape[0])
    if (mixer := _mixer(graph, row, top)) is not None:
        raise TraceError(
            f"Its output for one row depends on the other rows, or on the row's position, by way of "
            f"`{mixer.op.name if mixer.op else 'reshape'}`. Use fixed statistics, as nn.Rescale does, and "
            "replace loops over rows by array operations."
        )
    argument = Node(top.marked(x.shape), x.dtype)
    new: dict[Node, Node] = {}
    for node in topological_order(row.output):
        if node in row.sliced:
            new[node] = argument if row.sliced[node][0] is x else _repeated(*row.sliced[node])
        elif any(operand in new for operand in node.inputs):
            new[node] = replace(node, inputs=tuple(new.get(operand, operand) for operand in node.inputs))
    output = new.get(row.output, row.output)
    return Graph(
        [argument], graph.captured, [node for node in topological_order(output) if node.op], [output], []
    )


def _mixer(graph: Graph, row: OneRow, top: Place) -> Node | None:
    """The step by which a row of the input reaches other rows of the output, if there is one."""
    moving = downstream(graph.steps, graph.arguments)
    for node, reader in row.shared.items():
        if node in moving:  # Blame the step that lost the row axis, such as a mean, before its reader.
            lost = (
                step
                for step in topological_order(node)
                if step in moving and math.prod(step.shape) % top.count
            )
            return next(lost, reader)
    return next((x for x, place in row.sliced.values() if x in moving and (x.op or place != top)), None)


def _repeated(constant: Node, place: Place) -> Node:
    """A constant that grows with the batch, like `np.ones((len(x), 1))`, must be the same all along it."""
    if constant.data is None:
        raise TraceError(_VARIES)
    first, shape = constant.data.take([0], place.axis), place.marked(constant.shape)
    if not np.array_equal(constant.data, np.broadcast_to(first, constant.shape), equal_nan=True):
        raise TraceError(_VARIES)
    row = Node(first.shape, constant.dtype, data=first)
    return Node(shape, constant.dtype, array_ops.broadcast_to, (row,), {"shape": shape})


def _number(graph: Graph, numbers: dict[Any, int]) -> int:
    """A number that graphs share only if they compute the same, given the `numbers` that are in use."""
    values = {node: id(value) for value, node in graph.captured.items()}
    known: dict[Node, int] = {}
    for node in topological_order(graph.outputs[0]):
        inputs = tuple(known[x] for x in node.inputs)
        key = node.op, node.shape, node.dtype, inputs, hashable((node.options, node.data)), values.get(node)
        known[node] = numbers.setdefault(key, len(numbers))
    return known[graph.outputs[0]]
