"""NumPy's functions that only copy elements, such as `roll`, `tile` and `pad`, all by one forward and rule.

NumPy rearranges an array of positions, which then says where each element of the result comes from.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd.array_ops import scatter_add
from ..autograd.base.types import Operand
from ..autograd.numpy_api.dispatch import HANDLERS, Unsupported, handles, numpy_functions, on_numbers
from ..autograd.op import Op
from .common import operand

Numbers = tuple[float, ...]


def _gather(x: Operand, positions: np.ndarray, fill: Numbers = ()) -> Operand:
    """Negative positions count back through `fill`, the constants that pad the result."""
    flat = x.reshape(-1)
    return (np.concatenate([flat, np.array(fill, x.dtype)]) if fill else flat)[positions]


def _scatter(g: Operand, y: Operand, x: Operand, positions: np.ndarray, fill: Numbers = ()) -> Operand:
    if not fill:
        return scatter_add(g, positions, size=x.size).reshape(x.shape)
    size = x.size + len(fill)
    return scatter_add(g, positions % size, size=size)[: x.size].reshape(x.shape)


def _positions(function: Callable[..., Operand], x: Operand, /, *args: Any, **kwargs: Any) -> np.ndarray:
    """Counting from 1 leaves the zeros that NumPy pads with to become position -1."""
    return np.asarray(on_numbers(function, np.arange(1, x.size + 1).reshape(x.shape), *args, **kwargs) - 1)


def _rearrangement(function: Callable[..., Operand], first: str) -> Callable[..., Operand]:
    op = Op(function.__name__, _gather, _scatter, kind="move")

    def handler(*args: Any, **kwargs: Any) -> Operand:
        x = operand(args[0] if args else kwargs.pop(first))
        positions = _positions(function, x, *args[1:], **kwargs)
        if (positions < 0).any():
            return op(x, positions=positions, fill=(0,))
        return op(x, positions=positions)

    return handler


# By the name of their first argument, which a caller may pass as a keyword.
for _first, _names in {
    "a": ("roll", "repeat", "diagonal", "resize"),
    "m": ("flip", "fliplr", "flipud", "rot90", "triu", "tril"),
    "v": ("diag", "diagflat"),
    "A": ("tile",),
    "arr": ("delete",),
}.items():
    for _function in numpy_functions(*_names):
        HANDLERS[_function] = _rearrangement(_function, _first)

pad = Op("pad", _gather, _scatter, kind="move")
trace = Op(
    "trace",
    lambda x, positions: _gather(x, positions).sum(-1),
    lambda g, y, x, positions: _scatter(np.broadcast_to(g[..., None], positions.shape), y, x, positions),
    kind="other",
)


@handles("pad")
def _pad(array: Operand, pad_width: Any, mode: str = "constant", *, constant_values: Operand = 0) -> Operand:
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return pad(array, positions=_positions(np.pad, array, pad_width, mode))
    if mode != "constant":
        raise Unsupported("mode", "Use constant, edge, reflect, symmetric or wrap.")
    fill = operand(constant_values)
    if not isinstance(fill, np.ndarray):
        raise Unsupported("constant_values", "Join Values with np.concatenate.")
    codes = np.arange(1 - fill.size, 1).reshape(fill.shape)
    positions = _positions(np.pad, array, pad_width, constant_values=codes)
    return pad(array, positions=positions, fill=tuple(fill.ravel().tolist()))


@handles("trace")
def _trace(a: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Operand:
    return trace(a, positions=_positions(np.diagonal, a, offset, axis1, axis2))
