"""Write the ops that only copy elements but are not views: reshapes, joins, and indexing by arrays."""

import math
from itertools import accumulate, pairwise

import numpy as np

from ...autograd import array_ops
from ...graph.nodes import Node
from ..instructions.ir import IRFunction, where
from ..planning.buffers import Arena, Buffers
from ..planning.views import base_of, is_view, numpy_view
from .strided import Strided, copy

MIN_STRIDED_SIZE = 16  # elements; loops for each of many smaller inputs compile more slowly than one table


def write_move(fn: IRFunction, node: Node, buffers: Buffers, arena: Arena) -> None:
    add = node.op in (array_ops.scatter, array_ops.scatter_add)
    if add:
        fn.clear(fn.in_arena(buffers[node].offset), buffers[node].nbytes)
    if node.op in (array_ops.gather, array_ops.scatter_add):
        _write_indexed(fn, node, buffers, add)
    elif (copies := _as_strided_copies(node, buffers)) is not None:
        for source, target in copies:
            copy(fn, source, target, add)
    else:
        _write_from_addresses(fn, node, buffers, arena, add)


def _write_indexed(fn: IRFunction, node: Node, buffers: Buffers, add: bool) -> None:
    """`rows = table[indices]`, or with `add`, `table[indices] += rows`. The indices come at run time."""
    given, indices, result = (Strided.of_node(x, buffers) for x in (*node.inputs, node))
    table, rows = (result, given) if add else (given, result)

    def for_each_index(indices: Strided, rows: Strided) -> None:
        if indices.shape:
            for i in fn.loop(indices.shape[0]):
                for_each_index(indices.row(i), rows.row(i))
            return
        index = fn.load(fn.in_arena(indices.offset), "double", array=node)
        # A bad index fails a runtime check, but that is seen only after the run. Stay in bounds until then.
        row = table.row(where((index >= 0) & (index < table.shape[0]), index, 0).to("i64"))
        source, target = (rows, row) if add else (row, rows)
        copy(fn, source, target, add)

    if table.shape[0]:
        for_each_index(indices, rows)


def _as_strided_copies(node: Node, buffers: Buffers) -> list[tuple[Strided, Strided]] | None:
    """A move as pairs of a source and a target, or None if strides cannot describe it."""
    if sum(math.prod(x.shape) for x in node.inputs) < MIN_STRIDED_SIZE * len(node.inputs):
        return None
    sources, result = [Strided.of_node(x, buffers) for x in node.inputs], Strided.of_node(node, buffers)
    if node.op is array_ops.reshape:
        source, target = sources[0].split_like(result.shape), result.split_like(sources[0].shape)
        return [(source, target)] if source and target else None
    if node.op is array_ops.scatter:
        indices = node.options["indices"]
    elif node.op is array_ops.stack:
        indices = [(slice(None),) * node.options["axis"] + (i,) for i in range(len(sources))]
    elif node.op is array_ops.concatenate:
        axis = node.options["axis"]
        ends = [0, *accumulate(x.shape[axis] for x in node.inputs)]
        indices = [(slice(None),) * axis + (slice(start, end),) for start, end in pairwise(ends)]
    else:
        return None
    targets = [
        Node(x.shape, x.dtype, array_ops.index, (node,), {"index": i}) for x, i in zip(node.inputs, indices)
    ]
    if not all(map(is_view, targets)):
        return None
    return [(source, Strided.of_node(target, buffers)) for source, target in zip(sources, targets)]


def _write_from_addresses(fn: IRFunction, node: Node, buffers: Buffers, arena: Arena, add: bool) -> None:
    """Any move at all. NumPy applies it to the elements' addresses now, and a loop follows those later."""
    assert node.op is not None
    result = buffers[node]

    def copy_elements(sources: np.ndarray, lane_type: str, targets: np.ndarray) -> None:
        tables = [arena.embed(addresses.astype(np.int64)) for addresses in (sources, targets)]
        for i in fn.loop(len(sources)):
            source = fn.in_arena(fn.load(fn.in_arena(i * 8 + tables[0]), "i64"))
            number = fn.load(source, lane_type).to(result.lane_type)
            target = fn.in_arena(fn.load(fn.in_arena(i * 8 + tables[1]), "i64"))
            fn.store(number, target, add=add)

    sources = [numpy_view(x, buffers[base_of(x)].addresses) for x in node.inputs]
    lane_types = [buffers[base_of(x)].lane_type for x in node.inputs]
    if add:
        targets = [result.addresses[index] for index in node.options["indices"]]
        copy_elements(np.concatenate(sources, axis=None), lane_types[0], np.concatenate(targets, axis=None))
        return
    moved = np.ravel(node.op.forward(*sources, **node.options))
    for lane_type in dict.fromkeys(lane_types):  # A join may mix float32 and float64.
        masks = [np.full(source.shape, lane_type == own) for source, own in zip(sources, lane_types)]
        chosen = np.ravel(node.op.forward(*masks, **node.options))
        copy_elements(moved[chosen], lane_type, result.addresses.ravel()[chosen])
