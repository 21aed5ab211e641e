"""Row rules: if an axis of a step's result holds the batch's rows, which axes of its operands do?

If they are along axis 0 of `x @ w`, they are along axis 0 of `x`, and every row reads all of `w`.
A rule also rebuilds the step with the symbolic length `Rows` in its shape, so that it serves any batch size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...autograd import Op, array_ops
from ...autograd.base.types import Operand, Shape
from ..nodes import Node


@dataclass(frozen=True)
class Rows:
    """In a shape, the length of the axis that holds the rows: `times * rows`."""

    times: int = 1

    def __repr__(self) -> str:
        return f"{self.times} * rows".removeprefix("1 * ")


@dataclass(frozen=True)
class RowAxis:
    """Where an array has its rows: element `i` along `axis` belongs to row `i // run % count`.

    `count` is the number of rows. `run` is above 1 where a reshape has merged the rows with a later axis.
    """

    axis: int = 0
    run: int = 1
    count: int = 1

    def symbolic_shape(self, shape: Shape) -> tuple[Any, ...]:
        """The shape for any number of rows."""
        return _with_length(shape, self.axis, Rows(shape[self.axis] // self.count))

    def stride(self, shape: Shape) -> int:
        """From a row to the next, in the flattened array."""
        return self.run * math.prod(shape[self.axis + 1 :])

    def by_row(self, array: Operand, row: Shape = (-1,)) -> Operand:
        """The array with its rows along a first axis, each in the shape `row`."""
        if self.axis or len(array) > self.count * self.run:
            array = array.reshape(-1, self.count, self.stride(array.shape)).swapaxes(0, 1)
        return array.reshape(self.count, *row)


class RowRule(NamedTuple):
    """How a step carries rows."""

    operands: list[tuple[Node, RowAxis | None]]  # None for an operand that every row reads in full
    build: Callable[..., Node]  # from the rebuilt operands to the step for any number of rows


def has_row_rule(op: Op) -> bool:
    """Whether rows can be followed through an op as it stands. Any other must be decomposed first."""
    return op in _STRUCTURAL_OPS or (op.built_in and op.kind in ("elementwise", "axis"))


def rule_for(node: Node, row_axis: RowAxis) -> RowRule | None:
    """None if a row of the result is not made from the same row of the operands, in the same way for all."""
    assert node.op is not None
    shape = row_axis.symbolic_shape(node.shape)
    if not math.prod(node.shape):
        return None
    if node.op is array_ops.reshape:
        source = _row_axis_by_stride(node.inputs[0].shape, row_axis.stride(node.shape), row_axis.count)
        return RowRule([(node.inputs[0], source)], lambda x: _reshaped(x, shape)) if source else None
    axes = _operand_axes(node, row_axis)
    row_axes = [None if axis is None else replace(row_axis, axis=axis) for axis in axes]
    if any(row_axes) or node.op is array_ops.broadcast_to:
        options = {"shape": shape} if node.op is array_ops.broadcast_to else node.options
        return RowRule(
            list(zip(node.inputs, row_axes)),
            lambda *xs: replace(node, shape=shape, inputs=xs, options=options),
        )
    return _rule_for_index(node, row_axis) if node.op is array_ops.index else None


_STRUCTURAL_OPS = (
    *(array_ops.matmul, array_ops.linear, array_ops.reshape, array_ops.transpose, array_ops.broadcast_to),
    *(array_ops.index, array_ops.gather, array_ops.concatenate, array_ops.stack),
)


def _operand_axes(node: Node, row_axis: RowAxis) -> Sequence[int | None]:
    """For each operand, its axis that runs beside the rows of the result, if it has one."""
    op, axis, shapes = node.op, row_axis.axis, [x.shape for x in node.inputs]
    assert op is not None
    from_end = len(node.shape) - axis

    def broadcast(shape: Shape, back: int = from_end) -> int | None:
        return len(shape) - back if back <= len(shape) and shape[-back] == node.shape[axis] else None

    if op.kind == "elementwise" or op is array_ops.broadcast_to:
        return [broadcast(shape) for shape in shapes]
    if op.kind == "axis":
        across = node.options["axis"]
        if len(shapes[0]) > len(node.shape):
            return [[i for i in range(len(shapes[0])) if i not in across][axis]]
        return [None if axis in across else axis]
    if op is array_ops.linear and len(shapes[1]) == 2:
        return [None, 0, broadcast(shapes[2])] if from_end == 1 else [axis, None, broadcast(shapes[2])]
    if op is array_ops.matmul:
        a, b = shapes
        back = from_end  # Count as if a vector had been made a matrix, so that the result had both axes.
        if len(b) == 1:
            back += 1
        if len(a) == 1 and back > 1:
            back += 1
        return [None if back == 1 else broadcast(a, back), None if back == 2 else broadcast(b, back)]
    if op is array_ops.transpose:
        return [node.options["axes"][axis]]
    if op is array_ops.gather:
        return [None, axis] if axis < len(shapes[1]) else [axis - len(shapes[1]) + 1, None]
    if op is array_ops.stack and axis != node.options["axis"]:
        return [axis - 1 if axis > node.options["axis"] else axis] * len(shapes)
    if op is array_ops.concatenate and not any(
        shape[axis] % (row_axis.count * row_axis.run) for shape in shapes
    ):
        return [axis] * len(shapes)
    if op is array_ops.index:
        index = node.options["index"]
        for i, part in enumerate(_part_for_each_axis(index, len(shapes[0]))):
            is_whole = isinstance(part, slice) and part == slice(None)
            # Empty this axis, and see which axis of the result empties.
            if is_whole and np.empty(_with_length(shapes[0], i, 0))[index].shape == _with_length(
                node.shape, axis, 0
            ):
                return [i]
    return [None] * len(shapes)


def _part_for_each_axis(index: tuple[Any, ...], ndim: int) -> list[Any]:
    parts = []
    for part in index:
        if np.asarray(part).dtype == bool:  # A mask covers as many axes as it has.
            parts += [part] * np.ndim(part)
        elif part is not None:
            parts.append(part)
    at = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
    before, after = parts[:at], parts[at + 1 :]
    return before + [slice(None)] * (ndim - len(before) - len(after)) + after


def _rule_for_index(node: Node, row_axis: RowAxis) -> RowRule | None:
    """An index that names rows, as np.roll and np.pad use, is judged by where each element comes from."""
    source, index = node.inputs[0], node.options["index"]
    for part, length in zip(_part_for_each_axis(index, len(source.shape)), source.shape):
        overshoots = isinstance(part, slice) and max(abs(part.start or 0), abs(part.stop or 0)) > length
        if overshoots and length >= row_axis.count:
            return None  # h[:100] takes all rows only while there are few.
    origins = row_axis.by_row(np.arange(math.prod(source.shape)).reshape(source.shape)[index])
    # Padding joins its constants to the end of the flattened rows.
    parts = source.inputs if source.op is array_ops.concatenate and len(source.shape) == 1 else (source,)
    operands: list[tuple[Node, RowAxis | None]] = []
    picks, start, width = np.empty_like(origins), 0, 0  # picks: among one row's elements of all the parts
    for part in parts:
        size = math.prod(part.shape)
        taken = (origins >= start) & (origins < start + size)
        part_axis, picks[taken] = _within_rows(
            part.shape, origins[taken] - start, taken.nonzero()[0], row_axis.count
        )
        picks[taken] += width
        operands.append((part, part_axis))
        start, width = start + size, width + (size // row_axis.count if part_axis else size)
    is_uniform = (picks == picks[0]).all()
    if not is_uniform:
        operands.append((Node(picks.shape, picks.dtype, data=picks), RowAxis(count=row_axis.count)))

    def build(*xs: Node) -> Node:
        flat_parts = [
            _by_row(x, part.shape, part_axis) for x, (part, part_axis) in zip(xs[: len(parts)], operands)
        ]
        table = flat_parts[0]
        if len(flat_parts) > 1:
            table = _step(array_ops.concatenate, (Rows(), width), *flat_parts, axis=1)
        shape, stride = row_axis.symbolic_shape(node.shape), row_axis.stride(node.shape)
        row = node.shape[1:] if shape[0] == Rows() else (picks.shape[1] // stride, stride)
        if is_uniform:
            picked = _step(array_ops.index, (Rows(), *row), table, index=(slice(None), picks[0].reshape(row)))
        else:  # This holds for one row at a time only, like any graph whose constants differ by row.
            flat, positions = _reshaped(table, (Rows(width),)), _reshaped(xs[-1], (Rows(), *row))
            picked = _step(array_ops.gather, positions.shape, flat, positions)
        return _reshaped(picked if picks.shape[1] == stride else _swapped(picked), shape)

    return RowRule(operands, build)


def _within_rows(
    shape: Shape, origins: np.ndarray, rows: np.ndarray, count: int
) -> tuple[RowAxis | None, np.ndarray]:
    """The RowAxis that puts each of the flat `origins` in the row that takes it, and where in that row."""
    strides = [math.prod(shape) // count]
    if (second := np.searchsorted(rows, 1)) < len(rows):
        strides.append(int(origins[second] - origins[0]))
    for stride in strides:
        row_axis = _row_axis_by_stride(shape, stride, count)
        if row_axis and (origins // stride % count == rows).all():
            return row_axis, origins // (stride * count) * stride + origins % stride
    return None, origins


def _row_axis_by_stride(shape: Shape, stride: int, count: int) -> RowAxis | None:
    """The axis along which rows lie `stride` elements apart in the flattened array, if there is one."""
    for axis, length in enumerate(shape):
        run, rest = divmod(stride, math.prod(shape[axis + 1 :]) or 1)
        if run > 0 and not rest and not length % (run * count):
            return RowAxis(axis, run, count)
    return None


def _by_row(x: Node, shape: Shape, row_axis: RowAxis | None) -> Node:
    """`RowAxis.by_row`, as steps."""
    size = math.prod(shape)
    if row_axis is None:
        return _step(array_ops.broadcast_to, (Rows(), size), _reshaped(x, (size,)), shape=(Rows(), size))
    stride, size = row_axis.stride(shape), size // row_axis.count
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


def _with_length(shape: tuple[Any, ...], axis: int, length: int | Rows) -> tuple[Any, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])
