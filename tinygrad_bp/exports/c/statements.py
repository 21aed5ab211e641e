"""The body of the C function: a nest of loops for each step of one row's program."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ...autograd import Op, array_ops, ops
from ...graph.nodes import Node
from ...graph.rows.independence import with_row_count
from ..program import Program, array_names, one_row_shape
from .arrays import ArrayView, CArray, CArrays, full_view
from .expressions import EXPRESSIONS, INT64, Expression, ExpressionBuilder, c_type, literal

MOVES = (array_ops.reshape, array_ops.transpose, array_ops.broadcast_to, array_ops.index)
_MAX_FUSED = 4  # elementwise steps in one expression; more are hard to read


class FunctionBody:
    """Writes `lines`. The arrays that they use are then in `storage`, and the functions in `expressions`."""

    def __init__(self, program: Program, prefix: str) -> None:
        self.program, self.storage, self.expressions = program, CArrays(prefix), ExpressionBuilder(prefix)
        self.lines: list[str] = []
        self.depth = 0  # of the loops that are open
        self.now = 0  # the number of the step being written
        self.x = CArray("x", program.input.dtype, math.prod(one_row_shape(program.input)))
        self.y = CArray("y", program.output.dtype, math.prod(one_row_shape(program.output)))
        self.failure_value = literal({"f": np.nan, "b": 0}.get(self.y.dtype.kind, -1), self.y.dtype).text
        self.may_fail = False
        self.views = {program.input: full_view(self.x, one_row_shape(program.input))}
        names = array_names([node for node in program.constants if node in program.names], program.names)
        self.views |= {x: self.storage.constant(x.data, names.get(x, "")) for x in program.constants}
        self.fused = _fused(program)
        self.last_read = _last_reads(program, self.fused)
        for now, step in enumerate(program.steps):
            self.now = now
            self._write(step)
        self._write_output()

    def _write(self, step: Node) -> None:
        assert step.op is not None
        options, known = with_row_count(step.options, 1), [self.views.get(x) for x in step.inputs]
        if step.op in MOVES:
            source = self.views[step.inputs[0]]
            self.views[step] = source.at(step.op.forward(source.positions, **options))
        elif 0 in one_row_shape(step):
            self.views[step] = self.storage.constant(np.empty(one_row_shape(step), step.dtype))
        elif all(view and view.array.data is not None for view in known):  # It needs only the weights.
            with np.errstate(all="ignore"):
                data = step.op.forward(*(x.array.data.ravel()[x.positions] for x in known if x), **options)
            self.views[step] = self.storage.constant(np.asarray(data, step.dtype))
        elif step not in self.fused:
            result = self.storage.reserve(one_row_shape(step), step.dtype, self.now, self.last_read[step])
            STATEMENTS.get(step.op, _elementwise)(self, step, result)
            self.views[step] = result
        if step in self.program.checks and 0 not in one_row_shape(step):
            with self.loops(one_row_shape(step)) as counters:
                self.fail_if(f"!{self.value(step, counters).bracketed}")

    def _write_output(self) -> None:
        """y is written last, from scratch, so that it may be the same array as x."""
        result, end = self.views[self.program.output], len(self.program.steps)
        if result.array is self.x:
            source, result = result, self.storage.reserve(result.positions.shape, self.x.dtype, end, end)
            self.copy(source, result)
        self.copy(result, full_view(self.y, result.positions.shape))

    def line(self, text: str) -> None:
        self.lines.append("    " * (self.depth + 1) + text)

    @contextmanager
    def loops(self, shape: Sequence[int], is_block: bool = False) -> Iterator[list[str]]:
        """Loops over a shape, and their counters. A block may declare variables, even if it needs no loop."""
        outside, counters = self.depth, []
        for length in shape:
            counters.append("0" if length == 1 else "ijklmn"[self.depth % 6] + str(self.depth // 6 or ""))
            if length != 1:
                self.line("for (int {0} = 0; {0} < {1}; {0}++) {{".format(counters[-1], length))
                self.depth += 1
        if is_block and self.depth == outside:
            self.line("{")
            self.depth += 1
        yield counters
        while self.depth > outside:
            self.depth -= 1
            self.line("}")

    def value(self, node: Node, counters: Sequence[str]) -> Expression:
        """A node's element: read if it is stored, and else computed inline."""
        if node in self.views:
            return self.storage.element(self.views[node], counters)
        assert node.op is not None
        operands = [self.value(x, counters) for x in node.inputs]
        if "decimals" in node.options:
            operands.append(literal(node.options["decimals"], INT64))
        return self.expressions.apply(node.op, operands, node.dtype)

    def store(self, target: ArrayView, counters: Sequence[str], x: Expression) -> None:
        self.line(
            f"{self.storage.place(target, counters)} = {self.expressions.cast(x, target.array.dtype).text};"
        )

    def copy(self, source: ArrayView, target: ArrayView) -> None:
        if target.positions.size:
            with self.loops(target.positions.shape) as counters:
                self.store(target, counters, self.storage.element(source, counters))

    def fail_if(self, condition: str) -> None:
        """Where the model would raise an error, a function that returns nothing can only mark its outputs."""
        self.may_fail = True
        body = f"for (int i = 0; i < {self.y.size}; i++) {{\n    y[i] = {self.failure_value};\n}}"
        name = self.expressions.define("no_answer", "void", f"{c_type(self.y.dtype)} *y", body)
        self.line(f"if ({condition}) {{ {name}(y); return; }}")

    def accumulate(
        self, op: Op, start: float, factors: list[ArrayView], result: ArrayView, inner: Sequence[int]
    ) -> None:
        """Fold the factors' product with `op` over their last axes, of shape `inner`."""
        dtype, apply = result.array.dtype, self.expressions.apply
        total = Expression("total", dtype)
        with self.loops(result.positions.shape, is_block=True) as outer:
            self.line(f"{c_type(dtype)} total = {literal(start, dtype).text};")
            if math.prod(inner):
                with self.loops(inner) as counters:
                    terms = [self.storage.element(factor, outer + counters) for factor in factors]
                    term = apply(ops.multiply, terms, dtype) if len(terms) > 1 else terms[0]
                    if op is ops.add and dtype.kind == "f":
                        self.line(f"total += {self.expressions.cast(term, dtype).text};")
                    else:
                        self.line(f"total = {apply(op, [total, term], dtype).text};")
            self.store(result, outer, total)


def _fused(program: Program) -> set[Node]:
    """The elementwise steps that become part of their one reader's expression, and need no array."""
    readers = Counter([program.output, *program.checks, *(x for step in program.steps for x in step.inputs)])
    fused, sizes = set(), {}
    for step in program.steps:
        if step.op in EXPRESSIONS:
            sizes[step] = 1
            for x in step.inputs:
                has_one_reader = x in sizes and readers[x] == 1 and x.shape == step.shape
                if has_one_reader and sizes[step] + sizes[x] <= _MAX_FUSED:
                    fused.add(x)
                    sizes[step] += sizes[x]
    return fused | {check for check in program.checks if check in sizes and readers[check] == 1}


def _last_reads(program: Program, fused: set[Node]) -> dict[Node, int]:
    """For each node, the last step that reads its numbers, be it through a move or a fused step."""
    last = {program.output: len(program.steps)}
    for now, step in reversed(list(enumerate(program.steps))):
        last.setdefault(step, now)
        for x in step.inputs:
            last[x] = max(last.get(x, now), last[step] if step in fused or step.op in MOVES else now)
    return last


def _elementwise(body: FunctionBody, step: Node, result: ArrayView) -> None:
    with body.loops(one_row_shape(step)) as counters:
        body.store(result, counters, body.value(step, counters))


def _matmul(body: FunctionBody, step: Node, result: ArrayView) -> None:
    a, b = (body.views[x] for x in step.inputs)
    rows = np.atleast_2d(a.positions)[..., None, :]
    columns = (b.positions.mT if b.positions.ndim > 1 else b.positions[None])[..., None, :, :]
    result = result.at(result.positions.reshape(np.broadcast_shapes(rows.shape[:-1], columns.shape[:-1])))
    body.accumulate(ops.add, 0, [a.at(rows), b.at(columns)], result, rows.shape[-1:])


def _reduction(op: Op) -> Callable[[FunctionBody, Node, ArrayView], None]:
    def write(body: FunctionBody, step: Node, result: ArrayView) -> None:
        x, axis = body.views[step.inputs[0]], step.options["axis"]
        groups = np.moveaxis(x.positions, axis, range(-len(axis), 0))
        kept = groups.ndim - len(axis)
        low, high = (0, 1) if step.dtype.kind == "b" else (-np.inf, np.inf)
        if step.dtype.kind in "iu":
            low, high = np.iinfo(step.dtype).min, np.iinfo(step.dtype).max
        start = {ops.add: 0, ops.maximum: low, ops.minimum: high}[op]
        result = result.at(result.positions.reshape(groups.shape[:kept]))
        body.accumulate(op, start, [x.at(groups)], result, groups.shape[kept:])

    return write


def _join(body: FunctionBody, step: Node, result: ArrayView) -> None:
    axis, parts = step.options["axis"], [body.views[x] for x in step.inputs]
    lengths = [1 if step.op is array_ops.stack else part.positions.shape[axis] for part in parts]
    for part, target in zip(parts, np.split(result.positions, np.cumsum(lengths), axis)):
        body.copy(part, result.at(target.reshape(part.positions.shape)))


def _gather(body: FunctionBody, step: Node, result: ArrayView) -> None:
    table, ids = body.views[step.inputs[0]], step.inputs[1]
    with body.loops(one_row_shape(ids), is_block=True) as outer:
        body.line(f"long long row = {body.expressions.cast(body.value(ids, outer), INT64).text};")
        body.fail_if(f"row < 0 || row >= {len(table.positions)}")
        with body.loops(table.positions.shape[1:]) as inner:
            body.store(result, outer + inner, body.storage.element(table, ["row", *inner]))


STATEMENTS: dict[Op, Callable[[FunctionBody, Node, ArrayView], None]] = {
    array_ops.matmul: _matmul,
    array_ops.sum: _reduction(ops.add),
    array_ops.max: _reduction(ops.maximum),
    array_ops.min: _reduction(ops.minimum),
    array_ops.concatenate: _join,
    array_ops.stack: _join,
    array_ops.gather: _gather,
}
