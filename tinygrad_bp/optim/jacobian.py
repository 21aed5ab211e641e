"""The Jacobian of recorded residuals by the parameters.

The residuals are computed afresh at each step, by Python that may branch as it likes. What was recorded is
read as a graph, and the traced Jacobian of an earlier graph serves for as long as the structure is the same.
"""

import functools
from collections.abc import Hashable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from ..autograd import Op, Value, ops
from ..autograd.internals.storage import array_of
from ..autograd.internals.traversal import ancestors, inputs_needing_grad
from ..graph.interpreter import run
from ..graph.nodes import Graph, Node, structure
from ..graph.rows.jacobian import GraphJacobian, with_results
from ..graph.trace import trace

LARGEST_MATRIX = 2**26  # numbers: 0.5 GB, and a solve holds about three


def check_size(rows: int, parameters: int) -> None:
    """Refuse a matrix with a column for each parameter, if it is too large."""
    if rows * parameters > LARGEST_MATRIX:
        raise ValueError(
            f"Levenberg-Marquardt needs a {rows:,} by {parameters:,} matrix here, which is "
            f"{rows * parameters * 8 / 1e9:.2f} GB; its limit is {LARGEST_MATRIX * 8 / 1e9:.2f} GB. "
            "Use fewer parameters or rows, or optim.Adam."
        )


class Jacobian:
    """Differentiates by `params`, whose elements are laid end to end as the columns."""

    def __init__(self, params: list[Value]) -> None:
        ends = list(accumulate(p.size for p in params))
        self.columns = {p: slice(end - p.size, end) for p, end in zip(params, ends)}
        self.width = ends[-1]

    def matrix(self, residuals: Value) -> np.ndarray:
        """All of the Jacobian, with a row for each element of the residuals."""
        matrix = np.empty((residuals.size, self.width))
        for block, rows in self.blocks(residuals, np.arange(residuals.size).reshape(residuals.shape)):
            matrix[rows] = block
        return matrix

    def blocks(self, residuals: Value, labels: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Blocks of the Jacobian's rows, in any order, each with its residuals' elements of `labels`."""
        recorded = Recording(residuals, list(self.columns))
        kept = _kept((structure(recorded.graph), len(self.columns))) if recorded.is_all_ours else []
        if not kept:
            kept.append(GraphJacobian(with_results(recorded.graph), len(self.columns)))
        check_size(kept[0].dense_rows, self.width)
        return kept[0].blocks(recorded.numbers + recorded.results, labels)


@functools.lru_cache(maxsize=16)
def _kept(structure: Hashable) -> list[GraphJacobian]:
    """The place for a structure's Jacobian. It holds none of the data or the parameters."""
    return []


class Recording:
    """The steps from the parameters to a Value, as a graph. All else that they read is a further input."""

    def __init__(self, result: Value, params: list[Value]) -> None:
        self.graph = Graph([], {}, [], [])
        self.numbers: list[Any] = []  # for the graph's inputs
        self.results: list[Any] = []  # of its steps
        self.is_all_ours = True  # A user's op may read anything, so what it did once need not hold again.
        nodes = {p: self._input(array_of(p)) for p in params}
        for value in ancestors(result):
            if live := [i for i in inputs_needing_grad(value) if value.inputs[i] in nodes]:
                inputs = [
                    nodes[value.inputs[i]] if i in live else self._input(x, value.dtype)
                    for i, x in enumerate(value.saved[1:])
                ]
                nodes[value] = self._node_for(value, inputs, live)
        self.graph.outputs.append(nodes[result] if result in nodes else self._input(array_of(result)))

    def _input(self, numbers: Any, dtype: Any = None) -> Node:
        if type(numbers) in (int, float):
            return Node((), dtype, data=np.array(numbers, dtype))
        self.numbers.append(numbers)
        self.graph.arguments.append(Node(numbers.shape, numbers.dtype))
        return self.graph.arguments[-1]

    def _step(self, value: Value, op: Op, inputs: Any, options: dict[str, Any]) -> Node:
        self.results.append(value.saved[0])
        self.graph.steps.append(
            Node(value.shape, value.dtype, op, tuple(inputs), options, None, value.origin[:2])
        )
        return self.graph.steps[-1]

    def _node_for(self, value: Any, inputs: list[Node], live: list[int]) -> Node:
        op, options = value.op, value.options
        if not op.built_in and (slopes := _slopes(value, live)):
            # Its tangent can stand for it, as the last step's result is given and the others' unread.
            terms = [
                self._step(value, ops.multiply, (inputs[i], self._input(x)), {}) for i, x in zip(live, slopes)
            ]
            return functools.reduce(lambda *pair: self._step(value, ops.add, pair, {}), terms)
        self.is_all_ours &= op.built_in and not any(isinstance(x, Op | Graph) for x in options.values())
        return self._step(value, op, inputs, options)


def _slopes(value: Any, live: list[int]) -> list[Any] | None:
    """The slopes of a user's op, if its rules treat each element of their gradient apart from the rest.

    "elementwise" is only the default kind, so this is read from what the rules do with a traced gradient.
    They see the op's real inputs, and so may call any library on those.
    """
    op = value.op
    if op.kind != "elementwise" or op.variadic:
        return None
    try:
        graph = trace(
            lambda g: [op.rules[i](g, *value.saved, **value.options) for i in live], [value.saved[0]]
        )
    except TypeError:
        return None
    apart = all(node.op and node.op.built_in and node.op.kind == "elementwise" for node in graph.steps)
    if not apart or graph.captured or any(node.shape != value.shape for node in graph.outputs):
        return None
    return [x.astype(value.dtype) for x in run(graph, [np.ones(value.shape, value.dtype)[()]])]
