"""The pass behind `vmap`: run a graph that was traced for one row on many, stacked along a new first axis."""

import math
import re
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...autograd import Op, TraceError, Value, array_ops, ops
from ...autograd.base.mode import mode, set_mode
from ...autograd.functional.gradients import gradients_at
from ...autograd.internals.storage import array_of
from ...autograd.numpy_api.indexing import flat_positions
from ...autograd.value import leaf
from ...functions.products import contract
from ...functions.windows import fold, windows, zero_pad
from ..interpreter import NaNInGradient, as_they_are, captured_inputs, computed, run
from ..nodes import Graph, Node
from ..shapes import FORMS, Form, form_of
from ..trace import trace

# A rule takes the node, the number of rows, which operands have them, and the operands.
Rule = Callable[..., Any]


def run_batched(graph: Graph, inputs: Sequence[Any], mapped: Sequence[bool], rows: int) -> list[Any]:
    """Like `run`, where the `mapped` inputs and all the outputs have a first axis of `rows` more."""
    with_rows = {node for node, has_rows in zip(graph.inputs, mapped) if has_rows}

    def compute(node: Node, operands: list[Any]) -> Any:
        flags = [x in with_rows for x in node.inputs]
        if not any(flags):
            return computed(node, operands)
        with_rows.add(node)
        return _rule_for(node)(node, rows, flags, *operands)

    outputs = run(graph, inputs, compute)
    return repeated(outputs, [node in with_rows for node in graph.outputs], rows)


def mapped_call(
    function: Callable[..., Sequence[Any]], inputs: Sequence[Any], mapped: Sequence[bool], rows: int
) -> list[Any]:
    """`function`, from a list of arrays or Values to another, for each row of the `mapped` ones."""
    examples = [row_like(x) if has_rows else x for x, has_rows in zip(inputs, mapped)]

    def attempt(nan_safe: bool) -> list[Any]:
        graph = trace(function, examples, nan_safe)
        return run_batched(graph, [*inputs, *captured_inputs(graph)], mapped, rows)

    return nan_safe_if_needed(attempt)


def nan_safe_if_needed(attempt: Callable[[bool], Any]) -> Any:
    try:
        return attempt(False)
    except NaNInGradient:
        return attempt(True)


def row_like(x: Any) -> Any:
    """An example for `trace`: one row of `x`."""
    row = Node(x.shape[1:], x.dtype)
    return leaf(row, x.requires_grad) if isinstance(x, Value) else row


def repeated(operands: Sequence[Any], mapped: Sequence[bool], rows: int) -> list[Any]:
    """The operands, all with rows."""
    return [x if has else np.broadcast_to(x, (rows, *x.shape)) for x, has in zip(operands, mapped)]


def _rule_for(node: Node) -> Rule:
    assert node.op is not None
    by_kind = {"elementwise": _elementwise, "axis": _along_axes} if node.op.built_in else {}
    return BATCHING_RULES.get(node.op) or by_kind.get(node.op.kind) or _by_its_parts


def _aligned(x: Any, ndim: int) -> Any:
    """Rows with axes of length 1 in front of their own, so that each has `ndim` and broadcasts as it did."""
    missing = ndim + 1 - x.ndim
    return x.reshape((len(x), *(1,) * missing, *x.shape[1:])) if missing else x


def _elementwise(node: Node, rows: int, mapped: list[bool], *operands: Any) -> Any:
    return computed(node, [_aligned(x, len(node.shape)) if has else x for x, has in zip(operands, mapped)])


def _along_axes(node: Any, rows: int, mapped: list[bool], x: Any) -> Any:
    return node.op(x, **node.options | {"axis": tuple(i + 1 for i in node.options["axis"])})


def _matmul(node: Node, rows: int, mapped: list[bool], a: Any, b: Any) -> Any:
    left, right = (x.shape for x in node.inputs)
    if not mapped[1] and len(right) <= 2:  # One large product is quicker than many small ones.
        product = a.reshape((rows * math.prod(left[:-1]), left[-1])) @ b if len(left) > 1 else a @ b
    elif not mapped[0] and len(left) <= 2 and len(right) == 1:
        product = b @ a.T
    else:
        a, b = a[..., None, :] if len(left) == 1 else a, b[..., None] if len(right) == 1 else b
        a, b = (_aligned(x, max(len(left), len(right), 2)) if has else x for x, has in zip((a, b), mapped))
        product = a * b if left[-1] == 1 else a @ b
    return product if product.shape == (rows, *node.shape) else product.reshape((rows, *node.shape))


def _linear(node: Node, rows: int, mapped: list[bool], x: Any, w: Any, b: Any) -> Any:
    if mapped[1] or mapped[2] or w.ndim != 2 or b.ndim > len(node.inputs[0].shape):
        return _by_its_parts(node, rows, mapped, x, w, b)
    return array_ops.linear(x, w, b)


def _contract(node: Node, rows: int, mapped: list[bool], a: Any, b: Any) -> Any:
    subscripts = node.options["subscripts"]
    row = next(letter for letter in string.ascii_letters if letter not in subscripts)
    left, right, result = (
        row * has + term for term, has in zip(re.split(",|->", subscripts), [*mapped, True])
    )
    return contract(a, b, subscripts=f"{left},{right}->{result}")


def _is_basic(index: tuple[Any, ...]) -> bool:
    """Whether an index holds no arrays, which would move their axes in front of the rows."""
    return not any(isinstance(part, np.ndarray | np.bool_ | bool) for part in index)


def _flat(x: Any) -> Any:
    return x.reshape((len(x), math.prod(x.shape[1:])))


def _index(node: Node, rows: int, mapped: list[bool], x: Any) -> Any:
    index = node.options["index"]
    if _is_basic(index):
        return array_ops.index(x, index=(slice(None), *index))
    return array_ops.index(_flat(x), index=(slice(None), np.asarray(flat_positions(x.shape[1:], index))))


def _scatter(node: Node, rows: int, mapped: list[bool], *pieces: Any) -> Any:
    indices, shape = node.options["indices"], node.shape
    if not all(map(_is_basic, indices)):
        indices, shape = (
            [(np.asarray(flat_positions(shape, index)),) for index in indices],
            (math.prod(shape),),
        )
    indices = tuple((slice(None), *index) for index in indices)
    total = array_ops.scatter(*repeated(pieces, mapped, rows), indices=indices, shape=(rows, *shape))
    return total if shape == node.shape else total.reshape((rows, *node.shape))


def _joined(node: Any, rows: int, mapped: list[bool], *parts: Any) -> Any:
    return node.op(*repeated(parts, mapped, rows), axis=node.options["axis"] + 1)


def _in_own_row(positions: Any, has_rows: bool, rows: int, size: int) -> Any:
    """Positions within one row, as positions within all the rows laid end to end."""
    starts = (np.arange(rows) * size).reshape((rows, *(1,) * (positions.ndim - has_rows)))
    return positions + starts


def _gather(node: Node, rows: int, mapped: list[bool], x: Any, positions: Any) -> Any:
    if mapped[0]:
        x, positions = (
            x.reshape((rows * x.shape[1], *x.shape[2:])),
            _in_own_row(positions, mapped[1], rows, x.shape[1]),
        )
    return array_ops.gather(x, positions)


def _scatter_add(node: Node, rows: int, mapped: list[bool], x: Any, positions: Any) -> Any:
    size, x = node.options["size"], repeated([x], mapped, rows)[0]
    positions = _in_own_row(positions, mapped[1], rows, size)
    return array_ops.scatter_add(x, positions, size=rows * size).reshape((rows, *node.shape))


BATCHING_RULES: dict[Op, Any] = {
    ops.with_data: lambda node, rows, mapped, *operands: ops.with_data(*repeated(operands, mapped, rows)),
    array_ops.matmul: _matmul,
    array_ops.linear: _linear,
    array_ops.reshape: lambda node, rows, mapped, x: x.reshape((rows, *node.shape)),
    array_ops.transpose: lambda node, rows, mapped, x: x.transpose(0, *(i + 1 for i in node.options["axes"])),
    array_ops.broadcast_to: lambda node, rows, mapped, x: np.broadcast_to(
        _aligned(x, len(node.shape)), (rows, *node.shape)
    ),
    **dict.fromkeys((windows, fold, zero_pad), lambda node, rows, mapped, x: computed(node, [x])),
    contract: _contract,
    array_ops.index: _index,
    array_ops.scatter: _scatter,
    array_ops.concatenate: _joined,
    array_ops.stack: _joined,
    array_ops.gather: _gather,
    array_ops.scatter_add: _scatter_add,
}


# Any other op, a user's included, is mapped by mapping its forward and its rules.


def _by_its_parts(node: Any, rows: int, mapped: list[bool], *operands: Any) -> Any:
    if node.dtype.kind != "f":
        operands = tuple(map(array_of, operands))
    return as_they_are(each, operands, op=node.op, mapped=tuple(mapped), settings=node.options)


def _for_each_row(function: Callable[..., list[Any]], inputs: Sequence[Any], mapped: Sequence[bool]) -> Any:
    rows = len(inputs[mapped.index(True)])
    try:
        return mapped_call(function, inputs, mapped, rows)
    except TypeError:  # It works on real arrays alone.
        if mode.trace is not None:
            raise
    results = [function(*(x[i] if has else x for x, has in zip(inputs, mapped))) for i in range(rows)]
    return [np.stack(column) for column in zip(*results)]


def _each(*inputs: Any, op: Op, mapped: tuple[bool, ...], settings: dict[str, Any]) -> Any:
    def opened(*row: Any) -> list[Any]:
        result = op.forward(*row, **settings)
        if getattr(getattr(result, "node", None), "op", None) is op:
            raise TraceError(f"The op {op.name} is not made of others.")
        return [result]

    return array_of(_for_each_row(opened, inputs, mapped)[0])


def _each_rule(g: Any, y: Any, *inputs: Any, op: Op, mapped: tuple[bool, ...], settings: Any) -> list[Any]:
    def shares(g: Any, *row: Any) -> list[Any]:
        create_graph = any(isinstance(x, Value) for x in (g, *row))
        with set_mode(grad_enabled=True):
            row = tuple(_variable(x) if i in places else x for i, x in enumerate(row))
            return gradients_at([row[i] for i in places], as_they_are(op, row, **settings), g, create_graph)

    places = [i for i, x in enumerate(inputs) if x.dtype.kind == "f" and (op.variadic or op.rules[i])]
    found = dict(zip(places, _for_each_row(shares, (g, *inputs), (True, *mapped))))
    return [found[i] if i in found else np.zeros(x.shape) for i, x in enumerate(inputs)]


def _variable(x: Any) -> Value:
    return x.copy() if isinstance(x, Value) and x.requires_grad else leaf(array_of(x), True)


def _form_of_each(*inputs: Node, op: Op, mapped: tuple[bool, ...], settings: dict[str, Any]) -> Form:
    row = [Node(x.shape[1:], x.dtype) if has_rows else x for x, has_rows in zip(inputs, mapped)]
    shape, dtype = form_of(op, row, settings)
    return (inputs[mapped.index(True)].shape[0], *shape), dtype


each: Op = Op("vmap", _each, _each_rule, kind="other", variadic=True)
FORMS[each] = _form_of_each
