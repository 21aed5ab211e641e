"""Moves that no kernel can read through: reshapes, joins, and indexing by arrays."""

import math
from itertools import accumulate
from typing import Any

import numpy as np

from ...autograd import array_ops
from ...graph.nodes import Node
from ..instructions.ir import Function, where
from ..planning.buffers import Arena, Buffer
from ..planning.views import base_of, is_view, seen_as
from .strided import Block, copy

SMALLEST_BLOCK = 16  # elements; code for each of many smaller ones would be slower to compile than a table


class Mover:
    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.address_tables: dict[int, np.ndarray] = {}  # by offset

    def write(self, fn: Function, node: Node, buffers: dict[Node, Buffer]) -> None:
        result, adding = buffers[node], node.op in (array_ops.scatter, array_ops.scatter_add)
        if adding:
            fn.clear(fn.pointer("%arena", result.offset), result.layout[1])
        if node.op in (array_ops.gather, array_ops.scatter_add):
            self._by_positions(fn, node, buffers, adding)
        elif (blocks := _as_blocks(node, buffers)) is not None:
            for source, target in blocks:
                copy(fn, source, target, adding)
        else:
            self._by_table(fn, node, buffers, adding)

    def _by_positions(self, fn: Function, node: Node, buffers: dict[Node, Buffer], adding: bool) -> None:
        """Rows of a table, at positions that are only known when the code runs."""
        given, positions = (Block.seen(x, buffers) for x in node.inputs)
        table, picks = (Block.of(buffers[node]), given) if adding else (given, Block.of(buffers[node]))

        def nest(positions: Block, picks: Block) -> None:
            if positions.shape:
                fn.loop(positions.shape[0], lambda i, _: nest(positions.row(i), picks.row(i)))
                return
            position = fn.load(fn.pointer("%arena", positions.offset), "double", key=node)
            # The trace has the positions checked, but the verdict comes later: stay inside until then.
            row = table.row(where((position >= 0) & (position < table.shape[0]), position, 0).to("i64"))
            source, target = (picks, row) if adding else (row, picks)
            copy(fn, source, target, adding)

        if table.shape[0]:
            nest(positions, picks)

    def _by_table(self, fn: Function, node: Node, buffers: dict[Node, Buffer], adding: bool) -> None:
        """Any rearrangement: NumPy applies it to the addresses now, and a loop follows them later."""
        assert node.op is not None
        result = buffers[node]
        sources = [seen_as(x, buffers[base_of(x)].addresses) for x in node.inputs]
        kinds = [buffers[base_of(x)].kind for x in node.inputs]
        if adding:
            targets = _joined([result.addresses[index] for index in node.options["indices"]])
            return self._copy(fn, _joined(sources), kinds[0], targets, result.kind, adding)
        moved = np.ravel(node.op.forward(*sources, **node.options))
        for kind in dict.fromkeys(kinds):
            marks = [np.full(source.shape, kind == other) for source, other in zip(sources, kinds)]
            chosen = np.ravel(node.op.forward(*marks, **node.options))
            self._copy(fn, moved[chosen], kind, result.addresses.ravel()[chosen], result.kind, adding)

    def _follow(self, fn: Function, addresses: Any) -> Any:
        """A function from a counter to a pointer, for a table of addresses."""
        table = np.ravel(addresses).astype(np.int64)
        offset = self.arena.extend(table.nbytes)
        self.address_tables[offset] = table
        return lambda i: fn.pointer("%arena", fn.load(fn.pointer("%arena", i * 8 + offset), "i64"))

    def _copy(self, fn: Function, sources: Any, kind: str, targets: Any, new_kind: str, adding: bool) -> None:
        source_at, target_at = self._follow(fn, sources), self._follow(fn, targets)

        def one(i: Any, _: Any) -> None:
            number, target = fn.load(source_at(i), kind, key=object()).to(new_kind), target_at(i)
            fn.store(number + fn.load(target, new_kind, key=object()) if adding else number, target)

        fn.loop(len(sources), one)


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays])


def _as_blocks(node: Node, buffers: dict[Node, Buffer]) -> list[tuple[Block, Block]] | None:
    """A move as sources and targets that plain loops can copy between, or None if it is irregular."""
    if sum(math.prod(x.shape) for x in node.inputs) < SMALLEST_BLOCK * len(node.inputs):
        return None
    sources, result = [Block.seen(x, buffers) for x in node.inputs], Block.of(buffers[node])
    if node.op is array_ops.reshape:
        pair = sources[0].split_like(result.shape), result.split_like(sources[0].shape)
        return [(pair[0], pair[1])] if pair[0] and pair[1] else None
    if node.op is array_ops.scatter:
        indices = node.options["indices"]
    elif node.op in (array_ops.concatenate, array_ops.stack):
        axis = node.options["axis"]
        ends = (
            [0, *accumulate(x.shape[axis] for x in node.inputs)] if node.op is array_ops.concatenate else []
        )
        parts = map(slice, ends, ends[1:]) if ends else range(len(sources))
        indices = [(*[slice(None)] * axis, part) for part in parts]
    else:
        return None
    picks = [
        Node(x.shape, x.dtype, array_ops.index, (node,), {"index": i}) for x, i in zip(node.inputs, indices)
    ]
    return (
        [(x, Block.seen(pick, buffers)) for x, pick in zip(sources, picks)]
        if all(map(is_view, picks))
        else None
    )
