"""The Jacobian of recorded residuals by the parameters, a block of rows at a time.

An ordinary backward pass adds up every row's gradient. While each row of a node feeds only the same
row of the residuals, the same rules can run without that sum, and one pass gives a whole block of the
Jacobian. That is decided from the graph's ops, so a graph that mixes rows takes a slower, general way.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ..autograd import Value, array_ops
from ..autograd.backward import unbroadcast
from ..autograd.graph import ancestors
from ..autograd.value import leaf, raw
from ..autograd.zero_gradient import has_nan, without_idle_nans
from ..graph.jacobians import jacobian_blocks

BLOCK = 2**17  # numbers in a block: it stays in the processor's cache
BLOCK_ROWS = 512  # at the least, or adding its share to JᵀJ costs more than computing it
LARGEST_MATRIX = 2**26  # numbers: 0.5 GB, and a solve holds about three
FEW_PARTS = 16  # Many joined parts, such as the states of a simulation, tend to share one long history.
REARRANGING = (array_ops.reshape, array_ops.transpose, array_ops.concatenate, array_ops.stack)
COPYING = (*REARRANGING, array_ops.index, array_ops.broadcast_to)


class Edge(NamedTuple):
    """The way from a node to one of its inputs, for gradients that keep the row axis."""

    parent: Value
    shared: bool  # every row uses all of the parent, so its gradients have shape (rows, *parent.shape)
    send: Callable[[Any, slice], Any]


class MixedRows(Exception):
    """A row of some node may depend on other rows of its inputs."""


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

    def blocks(self, residuals: Any, labels: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Blocks of the Jacobian's rows, in any order, each with its residuals' elements of `labels`."""
        op = residuals.op
        if op in REARRANGING and len(residuals.inputs) <= FEW_PARTS and residuals.requires_grad:
            moved = op.rules[0](labels, *residuals.saved, **residuals.options)
            for part, own in zip(residuals.inputs, moved if op.variadic else [moved]):
                yield from self.blocks(part if isinstance(part, Value) else leaf(own, False), own)
            return
        if not residuals.size:
            return
        try:
            plan = self._plan(residuals)
        except MixedRows:
            yield self._general(residuals), labels.reshape(-1)
            return
        shared = {edge.parent for edges in plan.values() for edge in edges if edge.shared}
        onward = {node: self._to_columns(node) for node in shared}
        height = max(BLOCK_ROWS, BLOCK // self.width)
        for start in range(0, len(residuals), height):
            rows = slice(start, min(start + height, len(residuals)))
            for output in np.ndindex(residuals.shape[1:]):
                seed = np.zeros_like(raw(residuals)[rows])
                seed[:, *output] = 1
                yield self._block(plan, onward, {residuals: seed}, rows), labels[rows, *output]

    def _live(self, nodes: list[Value]) -> set[Value]:
        """Those of the nodes, given oldest first, that depend on the parameters."""
        found = set(self.columns)
        for node in nodes:
            if any(node.inputs[i] in found for i in node.live):
                found.add(node)
        return found

    def _plan(self, residuals: Value) -> dict[Value, list[Edge]]:
        """The edges out of each node that carries the rows, newest node first."""
        nodes = ancestors(residuals)
        plan, carriers, live = {}, {residuals}, self._live(nodes)
        for node in reversed(nodes):
            if node in carriers:
                if not node.ndim or node in self.columns:
                    raise MixedRows
                plan[node] = edges = _edges(node, live) if node in live else []
                carriers.update(edge.parent for edge in edges if not edge.shared)
                if any(edge.shared and edge.parent.size > self.width for edge in edges):
                    raise MixedRows  # Row by row, something this big costs more than the general way.
        return plan

    def _block(self, plan: Any, onward: Any, gradients: dict[Value, Any], rows: slice) -> np.ndarray:
        block = np.zeros((rows.stop - rows.start, self.width))
        for node, edges in plan.items():
            g = gradients.pop(node)
            for parent, shared, send in edges:
                share = send(g, rows)
                if not shared:
                    gradients[parent] = gradients[parent] + share if parent in gradients else share
                    continue
                columns, slopes = onward[parent]
                share = share.reshape(len(block), -1)
                block[:, columns] += share if slopes is None else _chained(share, slopes)
        return block

    def _to_columns(self, node: Value) -> tuple[Any, np.ndarray | None]:
        """The columns that a shared node depends on, and its Jacobian by them unless it is a copy of them."""
        if not node.inputs:
            return self.columns[node], None
        source = node.inputs[0]
        if node.op in COPYING and len(node.inputs) == 1 and source in self.columns:
            columns = self.columns[source].start + _origins(node, 0).reshape(-1)
            if len(set(columns.tolist())) == len(columns):
                return columns, None
        slopes = self._general(node)
        used = np.flatnonzero((slopes != 0).any(0))
        return used, slopes[:, used]

    def _general(self, node: Value) -> np.ndarray:
        """Any node's Jacobian. The cost grows with its elements or the parameters, whichever are fewer."""
        check_size(node.size, self.width)
        blocks = jacobian_blocks(node, list(self.columns))
        return np.hstack(
            [block.reshape(node.size, p.size) for block, p in zip(blocks, self.columns)], dtype=float
        )


def _chained(share: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    product = share @ slopes
    if has_nan(product):  # A zero on either side contributes zero, whatever it meets.
        for row, gradient in zip(product, share):
            row[:] = np.where((gradient[:, None] == 0) | (slopes == 0), 0, gradient[:, None] * slopes).sum(0)
    return product


def _edges(node: Any, live: set[Value]) -> list[Edge]:
    op = node.op
    wanted = [i for i in node.live if node.inputs[i] in live]
    if op in COPYING:
        return [_copy_edge(node, i) for i in wanted]
    has_rows = _operands_with_rows(node)
    return [_rule_edge(node, i, has_rows) for i in wanted]


def _operands_with_rows(node: Any) -> list[bool]:
    """Which of a node's operands have its rows along their first axis; the others serve every row."""
    op, (y, *operands) = node.op, node.saved
    broadcast = [np.ndim(x) == y.ndim and len(x) == len(y) for x in operands]
    if op.kind == "elementwise" and not op.variadic:
        return broadcast
    if op.kind == "axis" and op.built_in and 0 not in node.options["axis"]:
        return [True]
    if op in (array_ops.linear, array_ops.matmul) and operands[0].ndim > 1 and operands[1].ndim <= 2:
        return [True, False, *broadcast[2:]]
    raise MixedRows


def _rule_edge(node: Any, i: int, has_rows: list[bool]) -> Edge:
    op, shared, shape = node.op, not has_rows[i], node.inputs[i].shape
    slopes = None if op.built_in else _tested_slopes(node, i)

    def send(g: Any, rows: slice) -> Any:
        saved = [x[rows] if cut else x for x, cut in zip(node.saved, (True, *has_rows))]
        if op.kind == "product" and i == 1:  # This rule sums over a batch, so make each row a batch.
            g, saved[0], saved[1] = g[:, None], saved[0][:, None], saved[1][:, None]
        share = op.rules[i](g, *saved, **(node.options or {})) if slopes is None else g * slopes[rows]
        if has_nan(share):
            block = SimpleNamespace(op=op, saved=saved, options=node.options)
            share = without_idle_nans(share, block, i, g)
        per_row = ((1,) * share.ndim + shape)[len(shape) + 1 :]
        return unbroadcast(share, (len(g), *per_row))

    return Edge(node.inputs[i], shared, send)


def _tested_slopes(node: Any, i: int) -> np.ndarray:
    """A user's op counts as elementwise unless it says otherwise, so see that its rule acts that way."""
    probe = 2 + np.cos(np.arange(node.size, dtype=node.dtype)).reshape(node.shape)
    slopes, scaled = (node.op.rules[i](g, *node.saved, **(node.options or {})) for g in (probe**0, probe))
    tolerance = 100 * np.finfo(node.dtype).eps
    if np.shape(slopes) != node.shape or not np.allclose(
        scaled, probe * slopes, tolerance, 0, equal_nan=True
    ):
        raise MixedRows
    return slopes


def _origins(node: Any, i: int) -> np.ndarray:
    """For each element of a copying op's result, its flat position in input `i`, or -1."""
    marks = [
        np.arange(np.size(x)).reshape(np.shape(x)) if j == i else np.full(np.shape(x), -1)
        for j, x in enumerate(node.saved[1:])
    ]
    return np.asarray(node.op.forward(*marks, **node.options))


def _copy_edge(node: Any, i: int) -> Edge:
    parent, count = node.inputs[i], len(node)
    origins = _origins(node, i).reshape(count, -1)
    size, shared = parent.size, True
    if parent.shape[:1] == (count,):
        within = origins - np.arange(count)[:, None] * (size // count)
        if ((origins < 0) | ((within >= 0) & (within < size // count))).all():
            origins, size, shared = np.where(origins < 0, -1, within), size // count, False

    def send(g: Any, rows: slice) -> Any:
        # Each row gets a spare slot in front, for the elements that came from other inputs.
        slots = origins[rows] + 1 + (size + 1) * np.arange(len(g))[:, None]
        share = array_ops.scatter_add(g, slots, size=len(g) * (size + 1)).reshape(len(g), -1)[:, 1:]
        return share.reshape(len(g), *(parent.shape if shared else parent.shape[1:]))

    return Edge(parent, shared, send)
