"""Batching, the pass behind `vmap`: run a graph that was traced for one row on many rows at once.

The rows are stacked along a new first axis. An operand that has this axis is "mapped". A step with a mapped
operand goes through its op's batching rule, which computes it for all the rows and gives a mapped result.
"""

import math
import re
import string
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ...autograd import Op, TraceError, Value, array_ops, ops
from ...autograd.base.mode import mode, set_mode
from ...autograd.base.types import Operand
from ...autograd.functional.gradients import gradients_at, new_variable
from ...autograd.internals.storage import array_of
from ...autograd.numpy_api.indexing import flat_positions
from ...autograd.value import leaf
from ...functions.products import contract
from ...functions.windows import fold, windows, zero_pad
from ..interpreter import NaNInGradient, apply_keeping_dtypes, captured_inputs, computed, run
from ..nodes import Graph, Node
from ..shapes import SHAPE_RULES, ShapeDType, shape_and_dtype
from ..trace import trace

# A rule takes the node, the number of rows, which operands are mapped, and the operands.
BatchingRule = Callable[..., Operand]
T = TypeVar("T")


def run_batched(graph: Graph, inputs: Sequence[Operand], mapped: Sequence[bool], rows: int) -> list[Operand]:
    """Like `run`, where the `mapped` inputs and all the outputs have a first axis of `rows` more."""
    with_rows = {node for node, has_rows in zip(graph.inputs, mapped) if has_rows}

    def compute(node: Node, operands: list[Operand]) -> Operand:
        flags = [x in with_rows for x in node.inputs]
        if not any(flags):
            return computed(node, operands)
        with_rows.add(node)
        return _rule_for(node)(node, rows, flags, *operands)

    outputs = run(graph, inputs, compute)
    return broadcast_rows(outputs, [node in with_rows for node in graph.outputs], rows)


def nan_safe_if_needed(attempt: Callable[[bool], T]) -> T:
    """Call `attempt(nan_safe)` without the masks for NaN, which cost time, and again if a NaN turns up."""
    try:
        return attempt(False)
    except NaNInGradient:
        return attempt(True)


def row_like(x: Operand) -> Operand:
    """An example for `trace`: one row of `x`."""
    row = Node(x.shape[1:], x.dtype)
    return leaf(row, x.requires_grad) if isinstance(x, Value) else row


def broadcast_rows(operands: Sequence[Operand], mapped: Sequence[bool], rows: int) -> list[Operand]:
    """The operands, with those that are not mapped repeated for each row."""
    return [x if has else np.broadcast_to(x, (rows, *x.shape)) for x, has in zip(operands, mapped)]


def _rule_for(node: Node) -> BatchingRule:
    assert node.op is not None
    by_kind = {"elementwise": _elementwise, "axis": _along_axes} if node.op.built_in else {}
    return BATCHING_RULES.get(node.op) or by_kind.get(node.op.kind) or _generic


def _aligned(x: Operand, ndim: int) -> Operand:
    """Rows with axes of length 1 in front of their own, so that each has `ndim` and broadcasts as it did."""
    missing = ndim + 1 - x.ndim
    return x.reshape((len(x), *(1,) * missing, *x.shape[1:])) if missing else x


def _elementwise(node: Node, rows: int, mapped: list[bool], *operands: Operand) -> Operand:
    return computed(node, [_aligned(x, len(node.shape)) if has else x for x, has in zip(operands, mapped)])


def _along_axes(node: Node, rows: int, mapped: list[bool], x: Operand) -> Operand:
    assert node.op is not None
    return node.op(x, **node.options | {"axis": tuple(i + 1 for i in node.options["axis"])})


def _matmul(node: Node, rows: int, mapped: list[bool], a: Operand, b: Operand) -> Operand:
    left, right = (x.shape for x in node.inputs)
    if not mapped[1] and len(right) <= 2:  # One large product is quicker than many small ones.
        product = a.reshape((rows * math.prod(left[:-1]), left[-1])) @ b if len(left) > 1 else a @ b
    elif not mapped[0] and len(left) <= 2 and len(right) == 1:
        product = b @ a.T
    else:
        a = a[..., None, :] if len(left) == 1 else a
        b = b[..., None] if len(right) == 1 else b
        a, b = (_aligned(x, max(len(left), len(right), 2)) if has else x for x, has in zip((a, b), mapped))
        product = a * b if left[-1] == 1 else a @ b
    return product if product.shape == (rows, *node.shape) else product.reshape((rows, *node.shape))


def _linear(node: Node, rows: int, mapped: list[bool], x: Operand, w: Operand, b: Operand) -> Operand:
    if mapped[1] or mapped[2] or w.ndim != 2 or b.ndim > len(node.inputs[0].shape):
        return _generic(node, rows, mapped, x, w, b)
    return array_ops.linear(x, w, b)


def _contract(node: Node, rows: int, mapped: list[bool], a: Operand, b: Operand) -> Operand:
    subscripts = node.options["subscripts"]
    row = next(letter for letter in string.ascii_letters if letter not in subscripts)
    terms = zip(re.split(",|->", subscripts), [*mapped, True])
    left, right, result = (row + term if has_rows else term for term, has_rows in terms)
    return contract(a, b, subscripts=f"{left},{right}->{result}")


def _is_basic(index: tuple[object, ...]) -> bool:
    """Whether an index holds no arrays, which would move their axes in front of the rows."""
    return not any(isinstance(part, np.ndarray | np.bool_ | bool) for part in index)


def _index(node: Node, rows: int, mapped: list[bool], x: Operand) -> Operand:
    index = node.options["index"]
    if _is_basic(index):
        return array_ops.index(x, index=(slice(None), *index))
    flat = x.reshape((len(x), math.prod(x.shape[1:])))
    return array_ops.index(flat, index=(slice(None), np.asarray(flat_positions(x.shape[1:], index))))


def _scatter(node: Node, rows: int, mapped: list[bool], *pieces: Operand) -> Operand:
    indices, shape = node.options["indices"], node.shape
    if not all(map(_is_basic, indices)):
        indices = [(np.asarray(flat_positions(shape, index)),) for index in indices]
        shape = (math.prod(shape),)
    indices = tuple((slice(None), *index) for index in indices)
    total = array_ops.scatter(*broadcast_rows(pieces, mapped, rows), indices=indices, shape=(rows, *shape))
    return total if shape == node.shape else total.reshape((rows, *node.shape))


def _join(node: Node, rows: int, mapped: list[bool], *parts: Operand) -> Operand:
    assert node.op is not None
    return node.op(*broadcast_rows(parts, mapped, rows), axis=node.options["axis"] + 1)


def _offset_by_row(positions: Operand, has_rows: bool, rows: int, size: int) -> Operand:
    """Positions within one row, as positions within all the rows laid end to end."""
    ndim = positions.ndim - 1 if has_rows else positions.ndim
    return positions + _aligned(np.arange(rows) * size, ndim)


def _gather(node: Node, rows: int, mapped: list[bool], x: Operand, positions: Operand) -> Operand:
    if mapped[0]:
        positions = _offset_by_row(positions, mapped[1], rows, x.shape[1])
        x = x.reshape((rows * x.shape[1], *x.shape[2:]))
    return array_ops.gather(x, positions)


def _scatter_add(node: Node, rows: int, mapped: list[bool], x: Operand, positions: Operand) -> Operand:
    size, x = node.options["size"], broadcast_rows([x], mapped, rows)[0]
    positions = _offset_by_row(positions, mapped[1], rows, size)
    return array_ops.scatter_add(x, positions, size=rows * size).reshape((rows, *node.shape))


BATCHING_RULES: dict[Op, Any] = {
    ops.with_data: lambda node, rows, mapped, *operands: ops.with_data(
        *broadcast_rows(operands, mapped, rows)
    ),
    array_ops.matmul: _matmul,
    array_ops.linear: _linear,
    array_ops.reshape: lambda node, rows, mapped, x: x.reshape((rows, *node.shape)),
    array_ops.transpose: lambda node, rows, mapped, x: x.transpose(
        [0, *(i + 1 for i in node.options["axes"])]
    ),
    array_ops.broadcast_to: lambda node, rows, mapped, x: np.broadcast_to(
        _aligned(x, len(node.shape)), (rows, *node.shape)
    ),
    **dict.fromkeys((windows, fold, zero_pad), lambda node, rows, mapped, x: computed(node, [x])),
    contract: _contract,
    array_ops.index: _index,
    array_ops.scatter: _scatter,
    array_ops.concatenate: _join,
    array_ops.stack: _join,
    array_ops.gather: _gather,
    array_ops.scatter_add: _scatter_add,
}


# Any other op, a user's included, is wrapped in the op `each`, which maps its forward and its rules.


def _generic(node: Node, rows: int, mapped: list[bool], *operands: Operand) -> Operand:
    assert node.op is not None
    if node.dtype.kind != "f":
        operands = tuple(map(array_of, operands))
    return apply_keeping_dtypes(each, operands, op=node.op, mapped=tuple(mapped), settings=node.options)


def _for_each_row(
    function: Callable[..., list[Operand]], inputs: Sequence[Operand], mapped: Sequence[bool]
) -> list[Operand]:
    """Map a function over the rows: by tracing it, or in a Python loop if it works on real arrays alone."""
    rows = len(inputs[mapped.index(True)])
    examples = [row_like(x) if has_rows else x for x, has_rows in zip(inputs, mapped)]

    def attempt(nan_safe: bool) -> list[Operand]:
        graph = trace(function, examples, nan_safe)
        return run_batched(graph, [*inputs, *captured_inputs(graph)], mapped, rows)

    try:
        return nan_safe_if_needed(attempt)
    except TypeError:
        if mode.trace is not None:
            raise
    results = [function(*(x[i] if has else x for x, has in zip(inputs, mapped))) for i in range(rows)]
    return [np.stack(column) for column in zip(*results)]


def _each(*inputs: Operand, op: Op, mapped: tuple[bool, ...], settings: dict[str, Any]) -> Operand:
    def decomposed(*row: Operand) -> list[Operand]:
        result = op.forward(*row, **settings)
        if getattr(getattr(result, "node", None), "op", None) is op:
            raise TraceError(f"The op {op.name} is not made of others.")
        return [result]

    return array_of(_for_each_row(decomposed, inputs, mapped)[0])


def _each_rule(
    g: Operand, y: Operand, *inputs: Operand, op: Op, mapped: tuple[bool, ...], settings: dict[str, Any]
) -> list[Operand]:
    def vjp(g: Operand, *row: Operand) -> list[Operand]:
        create_graph = any(isinstance(x, Value) for x in (g, *row))
        with set_mode(grad_enabled=True):
            row = tuple(new_variable(x) if i in differentiable else x for i, x in enumerate(row))
            return gradients_at(
                [row[i] for i in differentiable], apply_keeping_dtypes(op, row, **settings), g, create_graph
            )

    differentiable = [i for i, x in enumerate(inputs) if x.dtype.kind == "f" and (op.variadic or op.rules[i])]
    found = dict(zip(differentiable, _for_each_row(vjp, (g, *inputs), (True, *mapped))))
    return [found[i] if i in found else np.zeros(x.shape) for i, x in enumerate(inputs)]


def _shape_of_each(*inputs: Node, op: Op, mapped: tuple[bool, ...], settings: dict[str, Any]) -> ShapeDType:
    row = [Node(x.shape[1:], x.dtype) if has_rows else x for x, has_rows in zip(inputs, mapped)]
    shape, dtype = shape_and_dtype(op, row, settings)
    return (inputs[mapped.index(True)].shape[0], *shape), dtype


each: Op = Op("vmap", _each, _each_rule, kind="other", variadic=True)
SHAPE_RULES[each] = _shape_of_each
