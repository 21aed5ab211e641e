"""The Jacobian of recorded residuals with respect to the parameters.

The residuals are computed afresh at each step, by Python that may branch as it likes. Their autograd graph is
converted to a `Graph`, whose Jacobian is traced once and reused for as long as the structure is the same.
"""

import functools
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from ..autograd import Op, Value, ops
from ..autograd.base.convert import FLOAT64
from ..autograd.base.types import DType, Operand
from ..autograd.internals.storage import array_of
from ..autograd.internals.traversal import ancestors, inputs_needing_grad
from ..graph.interpreter import run
from ..graph.nodes import Graph, Node, structure
from ..graph.rows.jacobian import GraphJacobian, with_results
from ..graph.trace import trace

LARGEST_MATRIX = 2**26  # elements: 0.5 GB, and a solve holds about three


def check_size(rows: int, parameters: int) -> None:
    """Refuse a matrix with a column for each parameter, if it is too large."""
    if rows * parameters > LARGEST_MATRIX:
        raise ValueError(
            f"Levenberg-Marquardt needs a {rows:,} by {parameters:,} matrix here, which is "
            f"{rows * parameters * 8 / 1e9:.2f} GB; its limit is {LARGEST_MATRIX * 8 / 1e9:.2f} GB. "
            "Use fewer parameters or rows, or optim.Adam."
        )


class Jacobian:
    """Differentiates with respect to `params`, whose elements are laid end to end as the columns."""

    def __init__(self, params: list[Value]) -> None:
        ends = list(accumulate(p.size for p in params))
        self.columns = {p: slice(end - p.size, end) for p, end in zip(params, ends)}
        self.width = ends[-1]

    def matrix(self, residuals: Value) -> np.ndarray:
        """All of the Jacobian, with a row for each element of the residuals."""
        matrix = np.empty((residuals.size, self.width))
        for block, rows in self.blocks(residuals):
            matrix[rows] = block
        return matrix

    def blocks(self, residuals: Value) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Blocks of the Jacobian's rows, in any order, each with its row numbers."""
        recorded = Recording(residuals, list(self.columns))
        cached = _cache_entry((structure(recorded.graph), len(self.columns))) if recorded.is_built_in else []
        if not cached:
            cached.append(GraphJacobian(with_results(recorded.graph), len(self.columns)))
        check_size(cached[0].dense_rows, self.width)
        row_numbers = np.arange(residuals.size).reshape(residuals.shape)
        return cached[0].blocks(recorded.inputs + recorded.results, row_numbers)


@functools.lru_cache(maxsize=16)
def _cache_entry(structure: Hashable) -> list[GraphJacobian]:
    """A list for the caller to put this structure's Jacobian in. It keeps no data or parameters alive."""
    return []


class Recording:
    """The steps from the parameters to a Value, as a graph. All else that they read is a further input."""

    def __init__(self, result: Value, params: list[Value]) -> None:
        self.graph = Graph([], {}, [], [])
        self.inputs: list[Operand] = []  # the arrays for the graph's arguments
        self.results: list[Operand] = []  # of its steps
        self.is_built_in = True  # A user's op may read anything, so its trace cannot be reused.
        nodes = {p: self._input(array_of(p)) for p in params}
        for value in ancestors(result):
            if needing_grad := [i for i in inputs_needing_grad(value) if value.inputs[i] in nodes]:
                inputs = [
                    nodes[value.inputs[i]] if i in needing_grad else self._input(x, value.dtype)
                    for i, x in enumerate(value.saved[1:])
                ]
                nodes[value] = self._node_for(value, inputs, needing_grad)
        self.graph.outputs.append(nodes[result] if result in nodes else self._input(array_of(result)))

    def _input(self, array: Operand, dtype: DType = FLOAT64) -> Node:
        if type(array) in (int, float):
            return Node((), dtype, data=np.array(array, dtype))
        self.inputs.append(array)
        self.graph.arguments.append(Node(array.shape, array.dtype))
        return self.graph.arguments[-1]

    def _step(self, value: Value, op: Op, inputs: Sequence[Node], options: dict[str, object]) -> Node:
        self.results.append(value.saved[0])
        self.graph.steps.append(
            Node(value.shape, value.dtype, op, tuple(inputs), options, None, value.origin[:2])
        )
        return self.graph.steps[-1]

    def _node_for(self, value: Value, inputs: list[Node], needing_grad: list[int]) -> Node:
        op, options = value.op, value.options
        assert op is not None
        if not op.built_in and (derivatives := _elementwise_derivatives(value, needing_grad)):
            # Σ derivative × input has the same Jacobian. Its own result is never computed, but given.
            terms = [
                self._step(value, ops.multiply, (inputs[i], self._input(x)), {})
                for i, x in zip(needing_grad, derivatives)
            ]
            return functools.reduce(lambda *pair: self._step(value, ops.add, pair, {}), terms)
        self.is_built_in &= op.built_in and not any(isinstance(x, Op | Graph) for x in options.values())
        return self._step(value, op, inputs, options)


def _elementwise_derivatives(value: Value, needing_grad: list[int]) -> list[Operand] | None:
    """The derivatives of a user's op by each of these inputs, or None unless it really is elementwise.

    "elementwise" is only the default kind, so this is read from what the rules do with a traced gradient.
    They see the op's real inputs, and so may call any library on those.
    """
    op = value.op
    if op is None or op.kind != "elementwise" or op.variadic:
        return None
    try:
        graph = trace(
            lambda g: [op.rules[i](g, *value.saved, **value.options) for i in needing_grad], [value.saved[0]]
        )
    except TypeError:
        return None
    is_elementwise = all(
        node.op and node.op.built_in and node.op.kind == "elementwise" for node in graph.steps
    )
    if not is_elementwise or graph.captured or any(node.shape != value.shape for node in graph.outputs):
        return None
    return [x.astype(value.dtype) for x in run(graph, [np.ones(value.shape, value.dtype)[()]])]
