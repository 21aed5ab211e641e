"""Copying between evenly spaced blocks of the arena, whatever their layouts."""

import math
import operator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ...graph.nodes import Node
from ..instructions.ir import BYTES, Function
from ..planning.buffers import Buffer
from ..planning.views import everywhere, is_view, through

WIDEST = 32  # elements that are loaded at once; LLVM splits them into the vectors that the processor has


class Block(NamedTuple):
    offset: Any  # a number of bytes, or a Vec where it depends on a loop's counter
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    kind: str

    @classmethod
    def of(cls, buffer: Buffer) -> "Block":
        return cls(buffer.offset, buffer.shape, buffer.layout[0], buffer.kind)

    @classmethod
    def seen(cls, node: Node, buffers: dict[Node, Buffer]) -> "Block":
        """Where the elements of a node lie, which may be a view."""
        shape = node.shape
        access = everywhere(shape)
        while is_view(node):
            node, access = node.inputs[0], through(node, access)
        buffer, strides = buffers[node], [0] * len(shape)
        offset = buffer.offset
        for (start, moves), stride in zip(access, buffer.layout[0]):
            offset += start * stride
            for axis, step in moves:
                strides[axis] += step * stride
        return cls(offset, shape, tuple(strides), buffer.kind)

    def row(self, i: Any) -> "Block":
        return Block(i * self.strides[0] + self.offset, self.shape[1:], self.strides[1:], self.kind)

    def split_like(self, other: tuple[int, ...]) -> "Block | None":
        """This block with its axes split wherever a reshape to `other` splits them, if they divide evenly."""
        ends = [[1, *accumulate(reversed(shape), operator.mul)] for shape in (self.shape, other)]
        cuts = sorted({*ends[0], *ends[1]})
        if any(outer % inner for inner, outer in pairwise(cuts)):
            return None
        stride_from = dict(zip(ends[0], reversed(self.strides)))  # An axis of length 1 is overwritten.
        shape, strides = [], []
        for inner, outer in pairwise(cuts):
            start = max(end for end in stride_from if end <= inner)
            shape.append(outer // inner)
            strides.append(stride_from[start] * (inner // start))
        return Block(self.offset, tuple(shape[::-1]), tuple(strides[::-1]), self.kind)


def copy(fn: Function, source: Block, target: Block, adding: bool = False) -> None:
    if not math.prod(target.shape):
        return
    axes = _merged(sorted(zip(target.strides, source.strides, target.shape)))
    neighbours = (BYTES[target.kind], BYTES[source.kind])
    run = axes.pop(0)[2] if axes and axes[0][:2] == neighbours else 1

    def move(to: Any, start: Any, lanes: int) -> None:
        numbers = fn.load(fn.pointer("%arena", start), source.kind, lanes, key=object()).to(target.kind)
        pointer = fn.pointer("%arena", to)
        fn.store(numbers + fn.load(pointer, target.kind, lanes, key=object()) if adding else numbers, pointer)

    def move_run(to: Any, start: Any) -> None:
        steps = [WIDEST * size for size in neighbours]
        fn.loop(run // WIDEST, lambda i, _: move(i * steps[0] + to, i * steps[1] + start, WIDEST))
        done = run // WIDEST * WIDEST
        for lanes in (2**bit for bit in range(WIDEST.bit_length() - 1) if run & 2**bit):
            move(to + done * neighbours[0], start + done * neighbours[1], lanes)
            done += lanes

    def nest(axes: list[tuple[int, int, int]], to: Any, start: Any) -> None:
        if not axes:
            return move_run(to, start)
        to_stride, stride, length = axes[-1]
        fn.loop(length, lambda i, _: nest(axes[:-1], i * to_stride + to, i * stride + start))

    nest(axes, target.offset, source.offset)


def _merged(axes: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """Axes, innermost first, as (the target's stride, the source's, length). Those that run on become one."""
    merged: list[tuple[int, int, int]] = []
    for to_stride, stride, length in (axis for axis in axes if axis[2] != 1):
        if merged and (to_stride, stride) == (merged[-1][0] * merged[-1][2], merged[-1][1] * merged[-1][2]):
            merged[-1] = (*merged[-1][:2], merged[-1][2] * length)
        else:
            merged.append((to_stride, stride, length))
    return merged
