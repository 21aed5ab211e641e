"""How each kind of op carries rows: given where its result has them, where must its operands?"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...autograd import Op, array_ops
from ..nodes import Node


@dataclass(frozen=True)
class Rows:
    """In a shape, the length of the axis that holds the rows: `times * rows`."""

    times: int = 1

    def __repr__(self) -> str:
        return f"{self.times} * rows".removeprefix("1 * ")


@dataclass(frozen=True)
class Place:
    """Where an array has its rows: element `i` along `axis` belongs to row `i // run % count`."""

    axis: int = 0
    run: int = 1
    count: int = 1

    def marked(self, shape: tuple[int, ...]) -> tuple[Any, ...]:
        """The shape for any number of rows."""
        return _with(shape, self.axis, Rows(shape[self.axis] // self.count))

    def stride(self, shape: tuple[int, ...]) -> int:
        """From a row to the next, in the flattened array."""
        return self.run * math.prod(shape[self.axis + 1 :])

    def table(self, array: Any, row: tuple[int, ...] = (-1,)) -> Any:
        """The array with its rows along a first axis, each in the shape `row`."""
        if self.axis or len(array) > self.count * self.run:
            array = array.reshape(-1, self.count, self.stride(array.shape)).swapaxes(0, 1)
        return array.reshape(self.count, *row)


class Rule(NamedTuple):
    """A step for any number of rows: `build` makes it from `operands`. One with no place serves every row."""

    operands: list[tuple[Node, Place | None]]
    build: Callable[..., Node]


def has_row_rule(op: Op) -> bool:
    """Whether rows can be followed through an op as it stands. Any other must be opened first."""
    return op in _BY_SHAPES or (op.built_in and op.kind in ("elementwise", "axis"))


def rule_for(node: Node, place: Place) -> Rule | None:
    """None if a row of the result is not made from the same row of the operands, in the same way for all."""
    assert node.op is not None
    shape = place.marked(node.shape)
    if not math.prod(node.shape):
        return None
    if node.op is array_ops.reshape:
        source = _place_by_stride(node.inputs[0].shape, place.stride(node.shape), place.count)
        return Rule([(node.inputs[0], source)], lambda x: _reshaped(x, shape)) if source else None
    axes = _operand_axes(node, place)
    places = [None if axis is None else replace(place, axis=axis) for axis in axes]
    if any(places) or node.op is array_ops.broadcast_to:
        options = {"shape": shape} if node.op is array_ops.broadcast_to else node.options
        return Rule(
            list(zip(node.inputs, places)), lambda *xs: replace(node, shape=shape, inputs=xs, options=options)
        )
    return _by_origins(node, place) if node.op is array_ops.index else None


_BY_SHAPES = (
    *(array_ops.matmul, array_ops.linear, array_ops.reshape, array_ops.transpose, array_ops.broadcast_to),
    *(array_ops.index, array_ops.gather, array_ops.concatenate, array_ops.stack),
)


def _operand_axes(node: Node, place: Place) -> Sequence[int | None]:
    """For each operand, its axis that runs beside the rows of the result, if it has one."""
    op, axis, shapes = node.op, place.axis, [x.shape for x in node.inputs]
    assert op is not None
    from_end = len(node.shape) - axis

    def broadcast(shape: tuple[int, ...], back: int = from_end) -> int | None:
        return len(shape) - back if back <= len(shape) and shape[-back] == node.shape[axis] else None

    if op.kind == "elementwise" or op is array_ops.broadcast_to:
        return [broadcast(shape) for shape in shapes]
    if op.kind == "axis":
        across = node.options["axis"]
        if len(shapes[0]) > len(node.shape):
            return [[i for i in range(len(shapes[0])) if i not in across][axis]]
        return [None if axis in across else axis]
    if op is array_ops.linear and len(shapes[1]) == 2:
        return [*((None, 0) if from_end == 1 else (axis, None)), broadcast(shapes[2])]
    if op is array_ops.matmul:
        a, b = shapes
        back = from_end + (len(b) == 1) + (len(a) == 1 and (len(b) == 1 or from_end > 1))  # as if matrices
        return [None if back == 1 else broadcast(a, back), None if back == 2 else broadcast(b, back)]
    if op is array_ops.transpose:
        return [node.options["axes"][axis]]
    if op is array_ops.gather:
        return [None, axis] if axis < len(shapes[1]) else [axis - len(shapes[1]) + 1, None]
    if op is array_ops.stack and axis != node.options["axis"]:
        return [axis - (axis > node.options["axis"])] * len(shapes)
    if op is array_ops.concatenate and not any(shape[axis] % (place.count * place.run) for shape in shapes):
        return [axis] * len(shapes)
    if op is array_ops.index:
        index = node.options["index"]
        for i, part in enumerate(_part_for_each_axis(index, len(shapes[0]))):
            is_whole = isinstance(part, slice) and part == slice(None)
            # Empty this axis, and see which axis of the result empties.
            if is_whole and np.empty(_with(shapes[0], i, 0))[index].shape == _with(node.shape, axis, 0):
                return [i]
    return [None] * len(shapes)


def _part_for_each_axis(index: tuple[Any, ...], ndim: int) -> list[Any]:
    parts = []
    for part in index:
        is_mask = np.asarray(part).dtype == bool
        parts += [part] * (np.ndim(part) if is_mask else part is not None)
    at = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
    before, after = parts[:at], parts[at + 1 :]
    return before + [slice(None)] * (ndim - len(before) - len(after)) + after


def _by_origins(node: Node, place: Place) -> Rule | None:
    """An index that names rows, as np.roll and np.pad use, is judged by where each element comes from."""
    source, index = node.inputs[0], node.options["index"]
    for part, length in zip(_part_for_each_axis(index, len(source.shape)), source.shape):
        if isinstance(part, slice) and max(abs(part.start or 0), abs(part.stop or 0)) > length >= place.count:
            return None  # h[:100] takes all rows only while there are few.
    origins = place.table(np.arange(math.prod(source.shape)).reshape(source.shape)[index])
    # Padding joins its constants to the end of the flattened rows.
    parts = source.inputs if source.op is array_ops.concatenate and len(source.shape) == 1 else (source,)
    operands: list[tuple[Node, Place | None]] = []
    picks, start, width = np.empty_like(origins), 0, 0  # picks: among one row's elements of all the parts
    for part in parts:
        size = math.prod(part.shape)
        taken = (origins >= start) & (origins < start + size)
        own, picks[taken] = _within_rows(part.shape, origins[taken] - start, taken.nonzero()[0], place.count)
        picks[taken] += width
        operands.append((part, own))
        start, width = start + size, width + (size // place.count if own else size)
    if not (is_uniform := (picks == picks[0]).all()):
        operands.append((Node(picks.shape, picks.dtype, data=picks), Place(count=place.count)))

    def build(*xs: Node) -> Node:
        tables = [_as_table(x, part.shape, own) for x, (part, own) in zip(xs[: len(parts)], operands)]
        table = _step(array_ops.concatenate, (Rows(), width), *tables, axis=1) if tables[1:] else tables[0]
        shape, stride = place.marked(node.shape), place.stride(node.shape)
        row = node.shape[1:] if shape[0] == Rows() else (picks.shape[1] // stride, stride)
        if is_uniform:
            picked = _step(array_ops.index, (Rows(), *row), table, index=(slice(None), picks[0].reshape(row)))
        else:  # This holds for one row at a time only, like any graph whose constants differ by row.
            flat, positions = _reshaped(table, (Rows(width),)), _reshaped(xs[-1], (Rows(), *row))
            picked = _step(array_ops.gather, positions.shape, flat, positions)
        return _reshaped(picked if picks.shape[1] == stride else _swapped(picked), shape)

    return Rule(operands, build)


def _within_rows(shape: tuple[int, ...], origins: Any, rows: Any, count: int) -> tuple[Place | None, Any]:
    """The place that puts each of the flat `origins` in the row that takes it, and their positions there."""
    strides = [math.prod(shape) // count]
    if (second := np.searchsorted(rows, 1)) < len(rows):
        strides.append(int(origins[second] - origins[0]))
    for stride in strides:
        if (place := _place_by_stride(shape, stride, count)) and (origins // stride % count == rows).all():
            return place, origins // (stride * count) * stride + origins % stride
    return None, origins


def _place_by_stride(shape: tuple[int, ...], stride: int, count: int) -> Place | None:
    for axis, length in enumerate(shape):
        run, rest = divmod(stride, math.prod(shape[axis + 1 :]) or 1)
        if run > 0 and not rest and not length % (run * count):
            return Place(axis, run, count)
    return None


def _as_table(x: Node, shape: tuple[int, ...], place: Place | None) -> Node:
    """`Place.table`, as steps."""
    size = math.prod(shape)
    if place is None:
        return _step(array_ops.broadcast_to, (Rows(), size), _reshaped(x, (size,)), shape=(Rows(), size))
    stride, size = place.stride(shape), size // place.count
    if stride < size:
        x = _swapped(_reshaped(x, (size // stride, Rows(), stride)))
    return _reshaped(x, (Rows(), size))


def _swapped(x: Node) -> Node:
    return _step(array_ops.transpose, (x.shape[1], x.shape[0], x.shape[2]), x, axes=(1, 0, 2))


def _reshaped(x: Node, shape: tuple[Any, ...]) -> Node:
    x = x.inputs[0] if x.op is array_ops.reshape else x
    return x if x.shape == shape else _step(array_ops.reshape, shape, x, shape=shape)


def _step(op: Op, result: tuple[Any, ...], /, *inputs: Node, **options: Any) -> Node:
    return Node(result, inputs[0].dtype, op, inputs, options)


def _with(shape: tuple[Any, ...], axis: int, length: Any) -> tuple[Any, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])
