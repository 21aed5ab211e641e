"""Finding, in a model's graph, the linear layers that it starts and ends with."""

from collections import defaultdict

import numpy as np

from .. import nn
from ..autograd import Value, array_ops
from ..autograd.internals.traversal import ancestors, parents
from ..autograd.value import leaf
from .outputs import as_variables, values_in
from .problem import Problem


def end_layers(problem: Problem) -> tuple[list[nn.Linear], list[nn.Linear]]:
    """The layers that read the inputs, if nothing else does; and the layer that gives the outputs, if any.

    Only layers whose weight and bias are trained, and are used nowhere else, count.
    """
    rows = problem.train.x
    if problem.blocks.rows_at_once(rows) < len(rows):
        rows = rows[:2]
    x = leaf(rows, True) if rows.dtype.kind == "f" else rows
    try:
        output = problem.model(x)
    except Exception:  # The model needs a plain array, whose uses the graph does not show.
        x, output = rows, problem.model(rows)
    if not (isinstance(output, Value) or problem.has_several_outputs):
        return [], []
    nodes = ancestors(*values_in(output))
    users = defaultdict(list)
    for node in nodes:
        for parent in parents(node):
            users[parent].append(node)
    trained = {p for p in problem.optimizer.trained_params() if len(users[p]) == 1}
    # A loss may penalise the weights or call the model itself, and it means them in the user's units.
    trained -= set(ancestors(problem.loss(as_variables(problem.prediction), problem.sample)))

    modules = [node.scope[0] for node in nodes if node.scope]
    if isinstance(problem.model, nn.Module):  # A layer's `forward` may have been called directly.
        modules += [module for _, module in problem.model.named_modules()]
    by_weight = {module.weight: module for module in modules if isinstance(module, nn.Linear)}

    def layer_of(node: Value) -> nn.Linear | None:
        if node.op is array_ops.linear and trained.issuperset(node.inputs[1:]):
            return by_weight.get(node.inputs[1])
        return None

    def readers(node: Value) -> list[Value]:
        return [end for user in users[node] for end in (readers(user) if _only_reshapes(user) else [user])]

    reading = readers(x) if isinstance(x, Value) else []
    first = [layer for layer in map(layer_of, reading) if layer is not None]
    widths = {layer.in_features for layer in first}
    if len(first) < len(reading) or len(widths) != 1 or rows[0].size % widths.pop():
        first = []
    if problem.has_several_outputs:
        return first, []
    node = output
    while _only_reshapes(node):
        node = node.inputs[0]
    last = layer_of(node)
    if last is None or node.shape != (len(rows), problem.train.y[0].size):
        return first, []
    return first, [last] if output.ndim in (1, 2) and len(output) == len(rows) else []


def _only_reshapes(node: Value) -> bool:
    """As `x.reshape(...)` and a column's `x[:, 0]` do."""
    if node.op is array_ops.index and node.size == node.inputs[0].size:
        places = np.arange(node.size).reshape(node.inputs[0].shape)
        return np.array_equal(places[node.options["index"]].ravel(), places.ravel())
    return node.op is array_ops.reshape
