"""The shape and dtype of an op's result, which JAX calls abstract evaluation.

Ops do not declare these. Their forward is called on dummy arrays, as small as the op's kind allows.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd import Op, TraceError, array_ops
from ..autograd.base.mode import set_mode
from ..autograd.base.types import DType, Operand, Shape
from ..autograd.internals.inputs import explain_shapes
from ..functions.products import contract
from ..functions.windows import fold, window_view, windows
from .nodes import Node

ShapeDType = tuple[Shape, DType]


def _forward(op: Op, args: list[Operand], options: dict[str, Any]) -> Operand:
    try:
        return op.forward(*args, **options)
    except ValueError as error:
        explain_shapes(error, op, args)
        raise


def _matmul(a: Node, b: Node) -> ShapeDType:
    if not (a.shape and b.shape) or a.shape[-1] != b.shape[-min(2, len(b.shape))]:
        _forward(array_ops.matmul, [_dummy(a), _dummy(b)], {})  # raises the error of an eager call
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if a.shape[:-2] or b.shape[:-2] else ()
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    return (*batch, *a.shape[-2:-1], *columns), np.promote_types(a.dtype, b.dtype)


def _linear(x: Node, w: Node, b: Node) -> ShapeDType:
    shape, dtype = _matmul(x, Node(w.shape[::-1], w.dtype))
    return np.broadcast_shapes(shape, b.shape), np.promote_types(dtype, b.dtype)


def _contract(a: Node, b: Node, subscripts: str) -> ShapeDType:
    left, right, result = re.split(",|->", subscripts)
    length = dict(zip(left + right, a.shape + b.shape))
    return tuple(length[letter] for letter in result), np.promote_types(a.dtype, b.dtype)


# For the ops that would take long even on dummies.
SHAPE_RULES: dict[Op, Callable[..., ShapeDType]] = {
    array_ops.matmul: _matmul,
    array_ops.linear: _linear,
    array_ops.gather: lambda x, positions: (positions.shape + x.shape[1:], x.dtype),
    contract: _contract,
    windows: lambda x, size, stride: (window_view(_dummy(x), size, stride).shape, x.dtype),
    fold: lambda x, lengths, stride: (x.shape[: -2 * len(lengths)] + lengths, x.dtype),
}


def shape_and_dtype(op: Op, inputs: list[Operand], options: dict[str, Any]) -> ShapeDType:
    """The inputs are Nodes, or Python's own numbers for an elementwise op."""
    if op in SHAPE_RULES:
        return SHAPE_RULES[op](*inputs, **options)
    if not op.built_in:
        return _of_user_op(op, inputs, options)
    if op.kind == "elementwise":
        return _elementwise(op, inputs, options)
    if op.kind == "axis":
        return _along_axes(op, inputs[0], options)
    result = _on_dummies(op, inputs, options)
    return result.shape, result.dtype


def _elementwise(op: Op, inputs: list[Operand], options: dict[str, Any]) -> ShapeDType:
    shapes = {x.shape for x in inputs if type(x) is Node} - {()}
    try:
        shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
    except ValueError:
        shape = _on_dummies(op, inputs, options).shape  # raises the error of an eager call
    ones = [x.dtype.type(1) if type(x) is Node else x for x in inputs]
    return shape, np.asarray(op.forward(*ones, **options)).dtype


def _along_axes(op: Op, x: Node, options: dict[str, Any]) -> ShapeDType:
    """Try it with length 1 along the axes that it leaves alone."""
    others = {i: n for i, n in enumerate(x.shape) if i not in options["axis"]}
    one = Node(tuple(1 if i in others else n for i, n in enumerate(x.shape)), x.dtype)
    result = _on_dummies(op, [one], options)
    if result.ndim < len(x.shape):
        return tuple(others.values()), result.dtype
    return tuple(others.get(i, n) for i, n in enumerate(result.shape)), result.dtype


def _of_user_op(op: Op, inputs: list[Operand], options: dict[str, Any]) -> ShapeDType:
    try:
        with set_mode(trace=None):
            result = _on_dummies(op, inputs, options)
    except Exception as error:
        raise TraceError(
            f"The op {op.name} cannot be traced: to learn its result's shape, its forward is tried on "
            f"made-up numbers, and it said: {error}"
        ) from error
    return result.shape, result.dtype


def _on_dummies(op: Op, inputs: list[Operand], options: dict[str, Any]) -> Operand:
    dummies = [_dummy(x) for x in inputs]
    try:
        return _forward(op, dummies, options)
    except np.linalg.LinAlgError:  # A matrix of equal numbers is singular.
        dummies = [x + np.eye(*x.shape[-2:], dtype=x.dtype) if np.ndim(x) > 1 else x for x in dummies]
        return _forward(op, dummies, options)


def _dummy(x: Operand | Node) -> Operand:
    if type(x) is not Node:
        return x
    if x.data is not None:
        return x.data[()]
    number = np.array(0.5 if x.dtype.kind == "f" else 0, x.dtype)  # within most domains, and any axis
    return np.ndarray(x.shape, x.dtype, number, 0, (0,) * len(x.shape))[()]
