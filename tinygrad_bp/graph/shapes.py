"""The shape and dtype of an op's result, with next to no arithmetic: NumPy is asked about blank arrays."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd import Op, TraceError, array_ops
from ..autograd.base.mode import set_mode
from ..autograd.internals.inputs import explain_shapes
from ..functions.products import contract
from ..functions.windows import fold, window_view, windows
from .nodes import Node

Form = tuple[tuple[int, ...], np.dtype]


def _computed(op: Op, args: list[Any], options: dict[str, Any]) -> Any:
    try:
        return op.forward(*args, **options)
    except ValueError as error:
        explain_shapes(error, op, args)
        raise


def _matmul(a: Any, b: Any) -> Form:
    if not (a.shape and b.shape) or a.shape[-1] != b.shape[-min(2, len(b.shape))]:
        _computed(array_ops.matmul, [_blank(a), _blank(b)], {})  # for NumPy's words
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if a.shape[:-2] or b.shape[:-2] else ()
    return (*stack, *a.shape[-2:-1], *b.shape[1:][-1:]), np.promote_types(a.dtype, b.dtype)


def _linear(x: Any, w: Any, b: Any) -> Form:
    shape, dtype = _matmul(x, Node(w.shape[::-1], w.dtype))
    return np.broadcast_shapes(shape, b.shape), np.promote_types(dtype, b.dtype)


def _contract(a: Any, b: Any, subscripts: str) -> Form:
    left, right, result = re.split(",|->", subscripts)
    length = dict(zip(left + right, a.shape + b.shape))
    return tuple(length[letter] for letter in result), np.promote_types(a.dtype, b.dtype)


# For the ops that would take long even on blanks.
FORMS: dict[Op, Callable[..., Form]] = {
    array_ops.matmul: _matmul,
    array_ops.linear: _linear,
    array_ops.gather: lambda x, positions: (positions.shape + x.shape[1:], x.dtype),
    contract: _contract,
    windows: lambda x, size, stride: (window_view(_blank(x), size, stride).shape, x.dtype),
    fold: lambda x, lengths, stride: (x.shape[: -2 * len(lengths)] + lengths, x.dtype),
}


def form_of(op: Op, inputs: list[Any], options: dict[str, Any]) -> Form:
    """The inputs are Nodes, or Python's own numbers for an elementwise op."""
    if op in FORMS:
        return FORMS[op](*inputs, **options)
    if not op.built_in:
        return _users(op, inputs, options)
    if op.kind == "elementwise":
        return _elementwise(op, inputs, options)
    if op.kind == "axis":
        return _along_axes(op, inputs[0], options)
    result = _on_blanks(op, inputs, options)
    return result.shape, result.dtype


def _elementwise(op: Op, inputs: list[Any], options: dict[str, Any]) -> Form:
    shapes = {x.shape for x in inputs if type(x) is Node} - {()}
    try:
        shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
    except ValueError:
        shape = _on_blanks(op, inputs, options).shape  # for NumPy's words
    ones = [x.dtype.type(1) if type(x) is Node else x for x in inputs]
    return shape, np.asarray(op.forward(*ones, **options)).dtype


def _along_axes(op: Op, x: Node, options: dict[str, Any]) -> Form:
    others = {i: n for i, n in enumerate(x.shape) if i not in options["axis"]}
    one = Node(tuple(1 if i in others else n for i, n in enumerate(x.shape)), x.dtype)
    result = _on_blanks(op, [one], options)
    if result.ndim < len(x.shape):
        return tuple(others.values()), result.dtype
    return tuple(others.get(i, n) for i, n in enumerate(result.shape)), result.dtype


def _users(op: Op, inputs: list[Any], options: dict[str, Any]) -> Form:
    try:
        with set_mode(trace=None):
            result = _on_blanks(op, inputs, options)
    except Exception as error:
        raise TraceError(
            f"The op {op.name} cannot be traced: to learn its result's shape, its forward is tried on "
            f"made-up numbers, and it said: {error}"
        ) from error
    return result.shape, result.dtype


def _on_blanks(op: Op, inputs: list[Any], options: dict[str, Any]) -> Any:
    blanks = [_blank(x) for x in inputs]
    try:
        return _computed(op, blanks, options)
    except np.linalg.LinAlgError:  # A matrix of equal numbers is singular.
        blanks = [x + np.eye(*x.shape[-2:], dtype=x.dtype) if np.ndim(x) > 1 else x for x in blanks]
        return _computed(op, blanks, options)


def _blank(x: Any) -> Any:
    if type(x) is not Node:
        return x
    if x.data is not None:
        return x.data[()]
    number = np.array(0.5 if x.dtype.kind == "f" else 0, x.dtype)  # within most domains, and any axis
    return np.ndarray(x.shape, x.dtype, number, 0, (0,) * len(x.shape))[()]
