"""`equations`: a network written out unit by unit."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np

from ..autograd import Op, array_ops, ops
from ..autograd.base.convert import as_floats
from ..autograd.base.types import ArrayLike
from ..autograd.internals.storage import array_of
from ..graph.nodes import Node
from ..graph.rows.independence import with_row_count
from ..nn import Module, Sequential
from ..saving.save_load import check_module
from .columns import columns_of
from .inputs import sample_batch
from .notation import ATOM, TEMPLATES, Formula, Notation, as_names, check_counts, check_distinct
from .precision import ACTIVATIONS, PRODUCTS, first_layer_inputs, round_numbers, typical_inputs
from .program import Program, check_single_rows, has_rows, one_row_shape, predicting, program_of

MAX_TERMS, MAX_INPUTS = 200_000, 2_000
_REDUCTIONS = {array_ops.sum: ops.add, array_ops.max: ops.maximum, array_ops.min: ops.minimum}
_MOVES = (
    *(array_ops.reshape, array_ops.transpose, array_ops.broadcast_to, array_ops.index),
    *(array_ops.concatenate, array_ops.stack, ops.identity, ops.detach),
)
_PRIMITIVES = {*TEMPLATES, *PRODUCTS, *_REDUCTIONS, *_MOVES, array_ops.softmax, ops.astype}


def equations(
    model: Module,
    inputs: str | Iterable[object] | None = None,
    outputs: str | Iterable[object] | None = None,
    *,
    latex: bool = False,
    digits: int | Literal["auto"] | None = "auto",
    example: ArrayLike | None = None,
) -> str:
    """The model as a textbook writes it: a weighted sum `u` and an activation `a` for each unit.

    >>> from tinygrad_bp import nn
    >>> model = nn.Sequential(nn.Linear(2, 1), nn.Sigmoid())
    >>> model.load_state_dict({"0.weight": [[2.5, -1]], "0.bias": [0.25]})
    >>> print(equations(model, inputs=["wing", "antenna"]))
    u1 = 2.5*wing - antenna + 0.25
    y = sigmoid(u1)

    `inputs` and `outputs` are names, such as a DataFrame's columns; with `latex`, one like "$x_1$" is
    maths. `digits` counts significant digits: None keeps all, and "auto" keeps 4, or more where the
    predictions need them. `example` is a few rows of input, if the first layer does not tell their shape.
    """
    check_module(model, "equations")
    if digits not in ("auto", None) and not (isinstance(digits, Integral) and digits > 0):
        raise ValueError(f'digits must be a whole number above 0, "auto", or None for all, not {digits!r}.')
    _check_size(sum(value.size for value in dict.fromkeys(v for _, v in model.named_values())))
    columns, example = columns_of(model, example)
    if isinstance(model, Sequential) and getattr(model, "fill_gaps_with", None):
        model = Sequential(*model)  # A formula is for numbers, and tests for gaps would bury it.
    x_names = as_names(columns.names if inputs is None else inputs)
    y_names = as_names(outputs)
    with predicting(model):
        sample = sample_batch(model, example, len(x_names))
        program = program_of(model, _PRIMITIVES, sample)
        check_single_rows(model, program, sample)
    row = program.input.shape[1:]
    _check_size(sum(map(_terms_in, program.steps)), math.prod(row))
    check_distinct(x_names + y_names)
    check_counts(x_names, y_names, math.prod(row), math.prod(one_row_shape(program.output)))

    _fold_constants(program)
    batches = [typical_inputs(program, node or program.output) for node in first_layer_inputs(program)]
    if example is not None:
        batches.append(np.resize(as_floats(array_of(example), np.float64), batches[0].shape))
    round_numbers(program, digits, batches)
    notation = Notation(latex)
    for name, labels in columns.categories.items():
        meaning = "one of" if name in columns.codes else "an index into"
        notation.legend.append(f"# {name!r} is {meaning} {columns.codes.get(name, labels)!r}")
    return _Expansion(program).written(notation, x_names, y_names)


def _check_size(terms: int, inputs: int = 0) -> None:
    if terms > MAX_TERMS or inputs > MAX_INPUTS:
        raise ValueError(
            f"This network is too large to write as equations: the limits are {MAX_TERMS:,} terms and "
            f'{MAX_INPUTS:,} inputs. bp.export(model, "net.py") writes it with matrices.'
        )


def _terms_in(step: Node) -> int:
    size = math.prod(one_row_shape(step))
    if step.op in PRODUCTS:
        return size * one_row_shape(step.inputs[0])[-1]
    return size if step.op in TEMPLATES else 0


def _fold_constants(program: Program) -> None:
    """Compute what depends on the parameters alone, in float64 as a reader of the equations would."""
    for node in program.constants:
        if node.dtype.kind == "f":
            node.data = np.asarray(node.data, np.float64)
    for step in program.steps:
        assert step.op is not None
        data = [node.data for node in step.inputs]
        if step.op is ops.astype:
            if step.dtype.kind != "f":
                raise ValueError(f"The equations cannot show astype({step.dtype}). Use np.floor or np.where.")
            step.options = {"dtype": np.float64}
        if not has_rows(step) and all(isinstance(item, np.ndarray | np.generic) for item in data):
            step.data = step.op.forward(*data, **step.options)
    program.steps = [step for step in program.steps if step.data is None]


@dataclass(eq=False, slots=True)
class _Term:
    """One scalar. Its operands are terms and plain numbers."""

    op: Op | None = None
    operands: tuple["_Term | float", ...] = ()
    letter: str = "z"  # of its name: u for a weighted sum, a for an activation, z for the rest
    own_line: bool = False


class _Expansion:
    """A program run on one row of symbols. Its arrays hold `_Term`s, which NumPy moves about like numbers."""

    def __init__(self, program: Program) -> None:
        self.terms: list[_Term] = []
        shape = one_row_shape(program.input)
        self.inputs = [_Term() for _ in range(math.prod(shape))]
        known = {node: np.asarray(node.data).astype(object) for node in program.constants}
        known[program.input] = np.array(self.inputs).reshape(shape)
        for step in program.steps:
            assert step.op is not None
            op = ops.logical_or if step.op is ops.add and step.dtype.kind == "b" else step.op
            operands = [known[node] for node in step.inputs]
            if op in (ops.logical_and, ops.logical_or):  # Python's `2 and 3` is 3, not True.
                operands = [
                    known[x] if x.dtype == bool else self.step(ops.not_equal, known[x], 0)
                    for x in step.inputs
                ]
            result = self.step(op, *operands, **with_row_count(step.options, 1))
            known[step] = np.asarray(result, object).reshape(one_row_shape(step))
        self.outputs = list(known[program.output].flat)

    def step(self, op: Op, x: Any, *others: Any, **options: Any) -> Any:
        if op in _MOVES:
            return op.forward(x, *others, **options)
        if op is ops.astype:
            return x
        if op is array_ops.linear:
            return self.step(ops.add, self.step(array_ops.matmul, x, others[0].T), others[1])
        if op is array_ops.matmul:
            return self.product(x, others[0])
        if op is array_ops.softmax:
            top = self.step(array_ops.max, x, **options)
            powers = self.step(ops.exp, self.step(ops.subtract, x, top))  # Less the largest: no overflow.
            return self.step(ops.divide, powers, self.step(array_ops.sum, powers, **options))
        if op in _REDUCTIONS:
            axis = options["axis"]
            shape = [1 if i in axis else n for i, n in enumerate(x.shape)]
            groups = np.moveaxis(x, axis, range(-len(axis), 0)).reshape(math.prod(shape), -1)
            totals = [self.term(_REDUCTIONS[op], *group) if len(group) > 1 else group[0] for group in groups]
            return np.array(totals, object).reshape(shape)
        return np.frompyfunc(lambda *operands: self.term(op, *operands), 1 + len(others), 1)(x, *others)

    def product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        for factor in (*a.flat, *b.flat):
            if isinstance(factor, _Term):
                factor.own_line = True
        columns = b.mT if b.ndim > 1 else b[None]
        parts = self.step(ops.multiply, np.atleast_2d(a)[..., None, :], columns[..., None, :, :])
        sums = [self.new(ops.add, tuple(row), "u") for row in parts.reshape(-1, parts.shape[-1])]
        return np.array(sums).reshape(parts.shape[:-1])

    def term(self, op: Op, *operands: Any) -> Any:
        """`op` of the operands, tidied as one would by hand."""
        a, b = operands[0], operands[-1]
        if op in ACTIVATIONS:
            if isinstance(a, _Term) and a.letter == "z":
                a.letter, a.own_line = "u", True
            return self.new(op, operands, "a")
        if op is ops.not_equal and a is b:
            return self.new(ops.isnan, (a,))
        if op is ops.subtract and not isinstance(b, _Term):
            return self.term(ops.add, a, -b)
        if op is ops.multiply and not isinstance(b, _Term):
            a, b = operands = b, a
        if op is ops.multiply and a in (1, -1):
            return b if a == 1 else self.new(ops.negative, (b,))
        if op is ops.add and len(operands) == 2:
            if 0 in operands:  # no bias, or the start of Python's sum()
                return a if b == 0 else b
            is_weighted_sum = isinstance(a, _Term) and a.letter == "u" and a.op is ops.add
            if is_weighted_sum and isinstance(a.operands[-1], _Term) and not isinstance(b, _Term):
                return self.new(ops.add, (*a.operands, b), "u")  # The bias joins its weighted sum.
        return self.new(op, operands)

    def new(self, op: Op, operands: tuple[_Term | float, ...], letter: str = "z") -> _Term:
        self.terms.append(_Term(op, operands, letter, letter != "z"))
        return self.terms[-1]

    def written(self, notation: Notation, inputs: list[str], outputs: list[str]) -> str:
        """A line for each unit, output, reused term and long term. The rest are written inline."""
        given = notation.given(inputs + outputs)
        x_names = given[: len(inputs)] or notation.series("x", len(self.inputs) == 1)
        y_names = given[len(inputs) :] or notation.series("y", len(self.outputs) == 1)
        series = {letter: notation.series(letter) for letter in "uaz"}
        texts: dict[_Term, Formula] = {term: (name, ATOM) for term, name in zip(self.inputs, x_names)}
        uses = Counter(self.outputs)
        for term in reversed(self.terms):
            if term in uses:
                uses.update(term.operands)

        def text(item: _Term | float) -> Formula:
            return texts[item] if isinstance(item, _Term) else notation.number(item)

        lines, ends = [], set(self.outputs)
        for term in filter(uses.__contains__, self.terms):
            assert term.op is not None
            texts[term] = notation.operation(term.op, [text(operand) for operand in term.operands])
            if uses[term] > 1 or (term not in ends and (term.own_line or len(texts[term][0]) > 200)):
                lines.append((next(series[term.letter]), texts[term][0]))
                texts[term] = lines[-1][0], ATOM
        return notation.page(lines + [(name, text(term)[0]) for term, name in zip(self.outputs, y_names)])
