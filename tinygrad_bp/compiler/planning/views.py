"""Transposes, broadcasts, slices and windows move no data: they change where a loop reads."""

from typing import Any, NamedTuple

import numpy as np

from ...autograd import array_ops
from ...autograd.base.convert import same_but_for_ones
from ...functions.windows import fold, window_view, windows, zero_pad
from ...graph.nodes import Node


class Index(NamedTuple):
    """The position along one axis: `start`, plus `step × its counter` for each of some loops."""

    start: int = 0
    moves: tuple[tuple[int, int], ...] = ()  # (loop, step); a window's place and the place within it make two

    def scaled(self, step: int, start: int = 0) -> "Index":
        return Index(start + step * self.start, tuple((loop, step * own) for loop, own in self.moves))


Access = tuple[Index, ...]
FIRST = Index()
SPREADING = (fold, zero_pad)  # They write through a view, as others read through one.


def counter(loop: int) -> Index:
    return Index(0, ((loop, 1),))


def everywhere(shape: tuple[int, ...]) -> Access:
    """The access of a loop for each axis."""
    return broadcast(tuple(map(counter, range(len(shape)))), shape)


def is_view(node: Node) -> bool:
    if node.op is array_ops.reshape:
        return same_but_for_ones(node.shape, node.inputs[0].shape)
    if node.op is array_ops.index:
        return all(map(_steps_forward, node.options["index"]))
    return node.op in (array_ops.transpose, array_ops.broadcast_to, windows)


def _steps_forward(part: Any) -> bool:
    if isinstance(part, slice):
        return part.step is None or part.step > 0
    return (
        part is None
        or part is Ellipsis
        or (isinstance(part, int | np.integer) and not isinstance(part, bool))
    )


def broadcast(access: Access, shape: tuple[int, ...]) -> Access:
    """Where an input of this shape is read, when the result is read at `access`."""
    return tuple(FIRST if n == 1 else index for n, index in zip(shape, access[len(access) - len(shape) :]))


def through(view: Node, access: Access) -> Access:
    """Where a view's input is read, when the view is read at `access`."""
    shape = view.inputs[0].shape
    if view.op is array_ops.transpose:
        return tuple(access[view.options["axes"].index(axis)] for axis in range(len(shape)))
    if view.op is array_ops.reshape:
        long_axes = (index for index, n in zip(access, view.shape) if n != 1)
        return tuple(FIRST if n == 1 else next(long_axes) for n in shape)
    if view.op is array_ops.broadcast_to:
        return broadcast(access, shape)
    if view.op is windows:
        return _through_windows(view.options["stride"], access)
    return _through_index(view.options["index"], shape, access)


def _through_windows(stride: tuple[int, ...], access: Access) -> Access:
    k = len(stride)
    places = zip(access[-2 * k : -k], stride, access[-k:])
    sums = (Index(at.start * step + i.start, at.scaled(step).moves + i.moves) for at, step, i in places)
    return *access[: -2 * k], *sums


def written_at(node: Node, access: Access) -> Access:
    """Where a spreading op puts the element of its input that is read at `access`."""
    if node.op is fold:
        return _through_windows(node.options["stride"], access)
    widths = node.options["widths"]
    lead = len(access) - len(widths)
    return *access[:lead], *(index.scaled(1, before) for index, (before, _) in zip(access[lead:], widths))


def _through_index(parts: tuple[Any, ...], shape: tuple[int, ...], access: Access) -> Access:
    found: list[Index] = []
    remaining = iter(access)
    for part in parts:
        if part is Ellipsis:
            skipped = len(shape) - sum(other is not None and other is not Ellipsis for other in parts)
            found += [next(remaining) for _ in range(skipped)]
        elif part is None:
            next(remaining)
        elif isinstance(part, slice):
            (start, _, step), index = part.indices(shape[len(found)]), next(remaining)
            found.append(index.scaled(step, start))
        else:
            found.append(Index(int(part) % shape[len(found)]))
    return broadcast((*found, *remaining), shape)


def base_of(node: Node) -> Node:
    """The node that holds a view's data."""
    while is_view(node):
        node = node.inputs[0]
    return node


def seen_as(node: Node, base: np.ndarray) -> np.ndarray:
    """The NumPy view of `base`, an array shaped like `base_of(node)`, that `node` stands for."""
    if node.op is None or not is_view(node):
        return base
    view = window_view if node.op is windows else node.op.forward
    return np.asarray(view(seen_as(node.inputs[0], base), **node.options))
