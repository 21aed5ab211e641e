"""Finding, in a model's graph, the linear layers that it starts and ends with."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from ..autograd import Value, array_ops
from ..autograd.internals.storage import array_of, assign
from ..autograd.internals.traversal import ancestors, parents
from ..autograd.value import leaf
from .problem import Problem


class Layer:
    """The two parameters of `x @ weight.T + bias`."""

    def __init__(self, weight: Value, bias: Value) -> None:
        self.weight, self.bias = weight, bias

    def __iter__(self) -> Any:
        return iter((self.weight, self.bias))

    def numbers(self) -> tuple[np.ndarray, np.ndarray]:
        return array_of(self.weight).astype(float), array_of(self.bias).astype(float)

    def set(self, weight: np.ndarray, bias: np.ndarray) -> None:
        assign(self.weight, weight.astype(self.weight.dtype))
        assign(self.bias, bias.astype(self.bias.dtype))


class Ends(NamedTuple):
    first: list[Layer]  # all that reads the inputs; empty if anything but a linear layer does
    last: list[Layer]  # the layer that gives the outputs, if one does


def end_layers(problem: Problem) -> Ends:
    """Only layers whose weight and bias are trained, and are used nowhere else, count."""
    rows = problem.train.x[:2] if problem.independent_rows else problem.train.x
    x = leaf(rows, True) if rows.dtype.kind == "f" else rows
    try:
        output = problem.model(x)
    except Exception:  # The model needs a plain array, whose uses the graph does not show.
        output = problem.model(x := rows)
    if not isinstance(output, Value):
        return Ends([], [])
    users = defaultdict(list)
    for node in ancestors(output):
        for parent in parents(node):
            users[parent].append(node)
    trained = {p for p in problem.optimizer.params if p.requires_grad and len(users[p]) == 1}
    # A loss may penalise the weights or call the model itself, and it means them in the user's units.
    trained -= set(ancestors(problem.loss_of(leaf(problem.prediction, True), problem.sample)))
    layers = {
        node: Layer(*node.inputs[1:])
        for node in ancestors(output)
        if node.op is array_ops.linear and all(isinstance(p, Value) and p in trained for p in node.inputs[1:])
    }

    def readers(node: Value) -> list[Value]:
        return [end for user in users[node] for end in (readers(user) if _only_reshapes(user) else [user])]

    first = readers(x) if isinstance(x, Value) else []
    widths = {layers[node].weight.shape[1] if node in layers else 0 for node in first}
    starts = len(widths) == 1 and 0 not in widths and rows[0].size % max(widths) == 0
    last = output
    while _only_reshapes(last):
        last = last.inputs[0]
    ends = last in layers and output.ndim <= 2 and last.shape == (len(rows), problem.train.y[0].size)
    ends = ends and output.shape[:1] == (len(rows),)
    return Ends([layers[node] for node in first] if starts else [], [layers[last]] if ends else [])


def _only_reshapes(node: Value) -> bool:
    """As `x.reshape(...)` and a column's `x[:, 0]` do."""
    if node.op is array_ops.index and node.size == node.inputs[0].size:
        places = np.arange(node.size).reshape(node.inputs[0].shape)
        return np.array_equal(places[(node.options or {})["index"]].ravel(), places.ravel())
    return node.op is array_ops.reshape
