"""The ops that work across elements: reductions, products and moves.

`axis` is always a tuple of non-negative axes here, except in joins.
"""

import math
from typing import Any

import numpy as np

from .base.types import Operand
from .op import Op

Axes = tuple[int, ...]


def with_axes(reduced: Operand, x: Operand, axis: Axes) -> Operand:
    """Give a reduction of `x` its axes back, with length 1, so that it broadcasts against `x`."""
    shape = tuple(1 if i in axis else n for i, n in enumerate(x.shape))
    return reduced if reduced.ndim in (0, x.ndim) else reduced.reshape(shape)


def count(x: Operand, axis: Axes) -> int:
    return math.prod(x.shape[i] for i in axis)


def _sum_rule(g: Operand, y: Operand, x: Operand, axis: Axes, keepdims: bool) -> Operand:
    return broadcast_to(with_axes(g, x, axis), shape=x.shape)


def extreme_rule(g: Operand, y: Operand, x: Operand, axis: Axes, keepdims: bool) -> Operand:
    winners = (x == with_axes(y, x, axis)) | (x != x)
    ties = winners.astype(x.dtype).sum(axis, keepdims=True)
    return np.where(winners, with_axes(g, x, axis) / ties, 0)


def _shifted(x: Operand, axis: Axes) -> tuple[Operand, Operand]:
    """x less its largest element, so that exp cannot overflow; and that element."""
    largest = np.finfo(x.dtype).max  # A finite shift keeps inf - inf out.
    top = np.minimum(x.max(axis, keepdims=True, initial=-largest), largest)
    return x - top, top


def _logsumexp(x: Operand, axis: Axes, keepdims: bool) -> Operand:
    shifted, top = _shifted(x, axis)
    total = np.exp(shifted).sum(axis, keepdims=keepdims)
    with np.errstate(divide="ignore"):  # a row of -inf rightly gives -inf
        return np.log(total) + top.reshape(total.shape)


def _softmax(x: Operand, axis: Axes) -> Operand:
    powers = np.exp(_shifted(x, axis)[0])
    return powers / powers.sum(axis, keepdims=True)


def _log_softmax(x: Operand, axis: Axes) -> Operand:
    shifted = _shifted(x, axis)[0]
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _matmul_left_rule(g: Operand, y: Operand, a: Operand, b: Operand) -> Operand:
    if b.ndim == 1:
        return g[..., None] * b
    if a.ndim == 1 and b.ndim > 2:
        return (b @ g[..., None])[..., 0]
    return g @ b.mT


def _matmul_right_rule(g: Operand, y: Operand, a: Operand, b: Operand) -> Operand:
    if a.ndim == 1:
        return g[..., None] * a if b.ndim == 1 else a[:, None] * g[..., None, :]
    if b.ndim == 1:
        return g @ a if a.ndim == 2 else (g[..., None, :] @ a)[..., 0, :]
    return a.mT @ g


class SparseGrad:
    """A gradient that is zero outside some indices. Kept apart, n indexings of a Value cost n, not n²."""

    __array_ufunc__ = None  # so that `array + sparse` comes here

    def __init__(self, index: Any, gradient: Operand, shape: tuple[int, ...]) -> None:
        self.indices, self.gradients, self.shape, self.dtype = [index], [gradient], shape, gradient.dtype
        self.rest: Any = None

    def __add__(self, other: Operand) -> "SparseGrad":
        if type(other) is SparseGrad:
            self.indices += other.indices
            self.gradients += other.gradients
        else:
            self.rest = other if self.rest is None else self.rest + other
        return self

    __radd__ = __add__

    def to_dense(self) -> Operand:
        total = scatter(*self.gradients, indices=tuple(self.indices), shape=self.shape)
        return total if self.rest is None else self.rest + total


def _scatter(*pieces: Operand, indices: tuple[Any, ...], shape: tuple[int, ...]) -> Operand:
    total = np.zeros(shape, pieces[0].dtype)
    for index, piece in zip(indices, pieces):
        if any(isinstance(part, np.ndarray) for part in index):
            np.add.at(total, index, piece)  # an array may name one element twice
        else:
            total[index] += piece
    return total[()]


def _concatenate_rule(g: Operand, y: Operand, *parts: Operand, axis: int) -> list[Operand]:
    ends = np.cumsum([part.shape[axis] for part in parts]).tolist()
    return [g[(slice(None),) * axis + (slice(start, end),)] for start, end in zip([0, *ends], ends)]


def _scatter_add(x: Operand, positions: Operand, size: int) -> Operand:
    row = x.shape[positions.ndim :]
    width = math.prod(row)
    elements = positions.reshape(-1, 1) * width + np.arange(width)
    return np.bincount(elements.ravel(), x.ravel(), size * width).astype(x.dtype).reshape(size, *row)


# fmt: off
sum = Op("sum", lambda x, axis, keepdims: x.sum(axis, keepdims=keepdims), _sum_rule, kind="axis", slope="1")
mean = Op("mean", lambda x, axis, keepdims: x.sum(axis, keepdims=keepdims) / count(x, axis),
          lambda g, y, x, axis, keepdims: _sum_rule(g / count(x, axis), y, x, axis, keepdims),
          kind="axis", slope="1 / {n}")
max = Op("max", lambda x, axis, keepdims: x.max(axis, keepdims=keepdims), extreme_rule,
         kind="axis", slope="[{x} = {y}]")
min = Op("min", lambda x, axis, keepdims: x.min(axis, keepdims=keepdims), extreme_rule,
         kind="axis", slope="[{x} = {y}]")
softmax = Op("softmax", _softmax, lambda g, y, x, axis: y * (g - (g * y).sum(axis, keepdims=True)),
             kind="axis")
logsumexp = Op("logsumexp", _logsumexp,
               lambda g, y, x, axis, keepdims: with_axes(g, x, axis) * softmax(x, axis=axis),
               kind="axis", slope="softmax({x})")
log_softmax = Op("log_softmax", _log_softmax,
                 lambda g, y, x, axis: g - np.exp(y) * g.sum(axis, keepdims=True), kind="axis")

matmul = Op("@", np.matmul, _matmul_left_rule, _matmul_right_rule,
            kind="product", formula="{a} @ {b}", slope=("{g} @ {b}ᵀ", "{a}ᵀ @ {g}"))
linear = Op("linear", lambda x, w, b: x @ w.T + b, lambda g, y, x, w, b: g @ w,
            lambda g, y, x, w, b: g.reshape(-1, w.shape[0]).T @ x.reshape(-1, w.shape[1]),
            lambda g, y, x, w, b: g,
            kind="product", formula="{x} @ {w}ᵀ + {b}", slope=("{g} @ {w}", "{g}ᵀ @ {x}", "{g}"))

reshape = Op("reshape", lambda x, shape: x.reshape(shape), lambda g, y, x, shape: g.reshape(x.shape),
             kind="move")
transpose = Op("transpose", lambda x, axes: x.transpose(axes),
               lambda g, y, x, axes: g.transpose(sorted(range(len(axes)), key=axes.__getitem__)), kind="move")
broadcast_to = Op("broadcast_to", np.broadcast_to, lambda g, y, x, shape: g, kind="move")
index = Op("index", lambda x, index: x[index], lambda g, y, x, index: SparseGrad(index, g, x.shape),
           kind="move")
scatter = Op("scatter", _scatter, lambda g, y, *pieces, indices, shape: [g[index] for index in indices],
             kind="move", variadic=True)
concatenate = Op("concatenate", lambda *parts, axis: np.concatenate(parts, axis), _concatenate_rule,
                 kind="move", variadic=True)
stack = Op("stack", lambda *parts, axis: np.stack(parts, axis),
           lambda g, y, *parts, axis: [g[(slice(None),) * axis + (i,)] for i in range(len(parts))],
           kind="move", variadic=True)

# Picking rows by positions that are themselves computed in the graph, as labels are under a trace.
gather: Op = Op("gather", lambda x, positions: x[positions],
                lambda g, y, x, positions: scatter_add(g, positions, size=len(x)), None, kind="move")
scatter_add: Op = Op("scatter_add", _scatter_add, lambda g, y, x, positions, size: gather(g, positions),
                     None, kind="move")
# fmt: on
