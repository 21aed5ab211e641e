"""Index arithmetic. Transposes, broadcasts, slices and windows are views: they only change where loops read.

An `Access` says which element of an array a loop nest touches, with an `Index` for each axis. For example,
reading `x.T[2:]` at (i, j) is reading `x` at (j, 2 + i).
"""

import math
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from ...autograd import array_ops
from ...autograd.base.convert import same_but_for_ones
from ...autograd.base.types import Shape
from ...functions.windows import fold, window_view, windows
from ...graph.nodes import Node
from ..primitives import VIEW_WRITES

WIDEST_VECTOR = 16  # lanes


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
        shape = node.inputs[0].shape
        return same_but_for_ones(node.shape, shape) or _splits(node.shape, shape)
    if node.op is array_ops.index:
        return all(map(_is_basic_forward_index, node.options["index"]))
    return node.op in (array_ops.transpose, array_ops.broadcast_to, windows)


def writes_view(node: Node) -> bool:
    """Whether a node is its input, written into a view of its result. A reshape that merges axes is."""
    if node.op is array_ops.reshape:
        return not is_view(node) and _splits(node.inputs[0].shape, node.shape)
    return node.op in VIEW_WRITES


def _splits(fine: Shape, coarse: Shape) -> bool:
    """Whether `fine` only splits axes of `coarse`, and leaves a last axis that suits whole vectors."""
    if not (fine and coarse and set(_strides(coarse)) <= {*_strides(fine), math.prod(fine)}):
        return False
    return fine[-1] % WIDEST_VECTOR == 0 or (fine[-1] == coarse[-1] and fine[-1] > WIDEST_VECTOR)


def _strides(shape: Shape) -> list[int]:
    """In elements, and in C order."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _merged(access: Access, fine: Shape, coarse: Shape) -> Access:
    """An element of the shape `fine`, in the shape `coarse` whose axes it splits."""
    parts = list(zip(access, _strides(fine), fine))
    merged = []
    for n, stride in zip(coarse, _strides(coarse)):
        own = [
            i.scaled(step // stride) for i, step, size in parts if size > 1 and stride <= step < stride * n
        ]
        merged.append(Index(sum(i.start for i in own), tuple(term for i in own for term in i.terms)))
    return tuple(merged)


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
        return _merged(access, view.shape, shape)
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
    """Where a node that `writes_view` puts the element of its input that is read at `access`."""
    if node.op is array_ops.reshape:
        return _merged(access, node.inputs[0].shape, node.shape)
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
