"""Index arithmetic. Transposes, broadcasts, slices and windows are views: they only change where loops read.

An `Access` says which element of an array a loop nest touches, with an `Index` for each axis. For example,
reading `x.T[2:]` at (i, j) is reading `x` at (j, 2 + i).
"""

from types import EllipsisType
from typing import NamedTuple

import numpy as np

from ...autograd import array_ops
from ...autograd.base.convert import same_but_for_ones
from ...autograd.base.types import Shape
from ...functions.windows import fold, window_view, windows
from ...graph.nodes import Node


class Index(NamedTuple):
    """An affine index: `start`, plus `step × the loop's counter` for each term."""

    start: int = 0
    terms: tuple[tuple[int, int], ...] = ()  # (loop, step); windows have two: which one, and where in it

    @classmethod
    def of_loop(cls, loop: int) -> "Index":
        return cls(0, ((loop, 1),))

    def scaled(self, step: int, start: int = 0) -> "Index":
        return Index(start + step * self.start, tuple((loop, step * own) for loop, own in self.terms))


Access = tuple[Index, ...]
ZERO = Index()


def identity_access(shape: Shape) -> Access:
    """The access in which loop k runs along axis k."""
    return broadcast(tuple(map(Index.of_loop, range(len(shape)))), shape)


def is_view(node: Node) -> bool:
    if node.op is array_ops.reshape:
        return same_but_for_ones(node.shape, node.inputs[0].shape)
    if node.op is array_ops.index:
        return all(map(_is_basic_forward_index, node.options["index"]))
    return node.op in (array_ops.transpose, array_ops.broadcast_to, windows)


def _is_basic_forward_index(part: object) -> bool:
    if isinstance(part, slice):
        return part.step is None or part.step > 0
    is_integer = isinstance(part, int | np.integer) and not isinstance(part, bool)
    return is_integer or part is None or part is Ellipsis


def broadcast(access: Access, shape: Shape) -> Access:
    """Where an input of this shape is read, when the result is read at `access`."""
    return tuple(ZERO if n == 1 else index for n, index in zip(shape, access[len(access) - len(shape) :]))


def resolve_views(node: Node, access: Access) -> tuple[Node, Access]:
    """The node that holds the data of `node`, and where it is read when `node` is read at `access`."""
    while is_view(node):
        node, access = node.inputs[0], _through_view(node, access)
    return node, access


def _through_view(view: Node, access: Access) -> Access:
    shape = view.inputs[0].shape
    if view.op is array_ops.transpose:
        return tuple(access[view.options["axes"].index(axis)] for axis in range(len(shape)))
    if view.op is array_ops.reshape:
        long_axes = (index for index, n in zip(access, view.shape) if n != 1)
        return tuple(ZERO if n == 1 else next(long_axes) for n in shape)
    if view.op is array_ops.broadcast_to:
        return broadcast(access, shape)
    if view.op is windows:
        return _through_windows(view.options["stride"], access)
    return _through_index(view.options["index"], shape, access)


def _through_windows(stride: tuple[int, ...], access: Access) -> Access:
    k = len(stride)
    batch, which, within = access[: -2 * k], access[-2 * k : -k], access[-k:]
    corners = map(Index.scaled, which, stride)
    return *batch, *(Index(a.start + b.start, a.terms + b.terms) for a, b in zip(corners, within))


def written_at(node: Node, access: Access) -> Access:
    """Where `fold` or `zero_pad` puts the element of its input that is read at `access`."""
    if node.op is fold:
        return _through_windows(node.options["stride"], access)
    widths = node.options["widths"]
    lead = len(access) - len(widths)
    return *access[:lead], *(index.scaled(1, before) for index, (before, _) in zip(access[lead:], widths))


def _through_index(
    parts: tuple[int | slice | EllipsisType | None, ...], shape: Shape, access: Access
) -> Access:
    found: list[Index] = []
    remaining = iter(access)
    for part in parts:
        if part is Ellipsis:
            skipped = len(shape) - sum(other is not None and other is not Ellipsis for other in parts)
            found += [next(remaining) for _ in range(skipped)]
        elif part is None:
            next(remaining)
        elif isinstance(part, slice):
            start, _, step = part.indices(shape[len(found)])
            found.append(next(remaining).scaled(step, start))
        else:
            found.append(Index(int(part) % shape[len(found)]))
    return broadcast((*found, *remaining), shape)


def base_of(node: Node) -> Node:
    """The node that holds a view's data."""
    while is_view(node):
        node = node.inputs[0]
    return node


def numpy_view(node: Node, base: np.ndarray) -> np.ndarray:
    """The NumPy view of `base`, an array shaped like `base_of(node)`, that `node` stands for."""
    if node.op is None or not is_view(node):
        return base
    view = window_view if node.op is windows else node.op.forward
    return np.asarray(view(numpy_view(node.inputs[0], base), **node.options))
