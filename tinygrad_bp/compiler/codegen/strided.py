"""Write the loops that copy between two strided arrays in the arena, whatever their layouts."""

import math
import operator
from itertools import accumulate, pairwise
from typing import NamedTuple

from ...autograd.base.types import Shape
from ...graph.nodes import Node
from ..instructions.ir import BYTES, Int, IRFunction
from ..planning.buffers import Buffer, Buffers
from ..planning.views import identity_access, resolve_views

MAX_LANES = 32  # elements that are loaded at once; LLVM splits them into the vectors that the processor has


class Strided(NamedTuple):
    """An array in the arena, described as NumPy would describe it. Offset and strides are in bytes."""

    offset: Int
    shape: Shape
    strides: tuple[int, ...]
    lane_type: str

    @classmethod
    def of_buffer(cls, buffer: Buffer) -> "Strided":
        return cls(buffer.offset, buffer.shape, buffer.strides, buffer.lane_type)

    @classmethod
    def of_node(cls, node: Node, buffers: Buffers) -> "Strided":
        """Where the elements of a node lie. It may be a view."""
        base, access = resolve_views(node, identity_access(node.shape))
        buffer = buffers[base]
        offset, strides = buffer.offset, [0] * len(node.shape)
        for index, stride in zip(access, buffer.strides):
            offset += index.start * stride
            for axis, step in index.terms:
                strides[axis] += step * stride
        return cls(offset, node.shape, tuple(strides), buffer.lane_type)

    def row(self, i: Int) -> "Strided":
        return Strided(i * self.strides[0] + self.offset, self.shape[1:], self.strides[1:], self.lane_type)

    def split_like(self, other: Shape) -> "Strided | None":
        """This array with its axes split wherever a reshape to `other` splits them, if they divide evenly."""
        # An axis begins where the axes after it end: at the product of their lengths.
        own, others = ([1, *accumulate(reversed(shape), operator.mul)] for shape in (self.shape, other))
        stride_from = dict(zip(own, reversed(self.strides)))  # An axis of length 1 is overwritten.
        shape, strides = [], []
        for inner, outer in pairwise(sorted({*own, *others})):
            if outer % inner:
                return None
            start = max(begin for begin in stride_from if begin <= inner)
            shape.append(outer // inner)
            strides.append(stride_from[start] * (inner // start))
        return Strided(self.offset, tuple(shape[::-1]), tuple(strides[::-1]), self.lane_type)


class _CopyAxis(NamedTuple):
    target_stride: int
    source_stride: int
    length: int


def copy(fn: IRFunction, source: Strided, target: Strided, add: bool = False) -> None:
    """`target[...] = source`, or with `add`, `target += source`."""
    if not math.prod(target.shape):
        return
    axes = _merged_axes(source, target)
    target_size, source_size = BYTES[target.lane_type], BYTES[source.lane_type]
    run = 1  # how many elements are contiguous in both
    if axes and (axes[0].target_stride, axes[0].source_stride) == (target_size, source_size):
        run = axes.pop(0).length

    def copy_vector(to: Int, start: Int, lanes: int) -> None:
        numbers = fn.load(fn.in_arena(start), source.lane_type, lanes).to(target.lane_type)
        fn.store(numbers, fn.in_arena(to), add=add)

    def copy_axes(axes: list[_CopyAxis], to: Int, start: Int) -> None:
        if axes:
            *inner, axis = axes
            for i in fn.loop(axis.length):
                copy_axes(inner, i * axis.target_stride + to, i * axis.source_stride + start)
            return
        for i in fn.loop(run // MAX_LANES):
            copy_vector(i * (MAX_LANES * target_size) + to, i * (MAX_LANES * source_size) + start, MAX_LANES)
        done, lanes = run - run % MAX_LANES, 1
        while done < run:  # The remainder takes one vector for each of its binary digits.
            if run & lanes:
                copy_vector(to + done * target_size, start + done * source_size, lanes)
                done += lanes
            lanes *= 2

    copy_axes(axes, target.offset, source.offset)


def _merged_axes(source: Strided, target: Strided) -> list[_CopyAxis]:
    """The axes to loop over, innermost first. One that continues the previous one is merged into it."""
    merged: list[_CopyAxis] = []
    for axis in sorted(map(_CopyAxis, target.strides, source.strides, target.shape)):
        if axis.length == 1:
            continue
        if merged:
            target_stride, source_stride, length = merged[-1]
            if (axis.target_stride, axis.source_stride) == (target_stride * length, source_stride * length):
                merged[-1] = _CopyAxis(target_stride, source_stride, length * axis.length)
                continue
        merged.append(axis)
    return merged
