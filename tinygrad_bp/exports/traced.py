"""A model's forward pass as a graph that holds for any number of rows."""

import copy
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..autograd import Op, TraceError, Value, array_ops, no_grad
from ..autograd.base.convert import as_floats, as_numbers
from ..autograd.base.mode import set_mode
from ..autograd.internals.inputs import stacked
from ..autograd.internals.storage import array_of
from ..graph.guards.watch import Watch
from ..graph.nodes import Graph, Node
from ..graph.rows.independence import for_any_rows, most_rows, topological_order, with_row_count
from ..graph.simplify import simplified
from ..graph.trace import trace
from ..nn import Module
from ..nn.module import evaluating

_NO_FORM = "has no form here. Build it from simpler NumPy functions; a .py export knows the most."


@dataclass
class Program:
    """The steps from `input` to `output`. Shapes and options may hold `Rows`."""

    input: Node
    steps: list[Node]
    output: Node
    names: dict[Node, str]  # of the constants that are the model's Values
    checks: list[Node] = field(default_factory=list)  # on the data; the model raises an error if one is false

    @property
    def constants(self) -> list[Node]:
        nodes = [*(node for step in self.steps for node in step.inputs), self.output, *self.checks]
        return [node for node in dict.fromkeys(nodes) if node.data is not None]

    def run(self, x: np.ndarray, target: Node | None = None, then: Callable[..., Any] | None = None) -> Any:
        """The output, or another node, for a batch. `then(step, result)` may change each step's result."""
        target, known = target or self.output, {self.input: x}
        with np.errstate(all="ignore"):
            for node in topological_order(target):
                if node.op is None:
                    known.setdefault(node, node.data)
                else:
                    operands = [known[operand] for operand in node.inputs]
                    if node.op is array_ops.gather:  # Rows that were made up to probe it may hold any id.
                        operands[1] = operands[1] % len(operands[0])
                    result = node.op.forward(*operands, **with_row_count(node.options, len(x)))
                    known[node] = then(node, result) if then else result
        return known[target]


def program_of(model: Module, primitives: Collection[Op], example: Any, width: int | None = None) -> Program:
    """Trace `model`. `width` is the number of inputs, for when neither the model nor an example tells."""
    with evaluating(model), set_mode(jit_disabled=True):
        return _program_of(model, primitives, example, width)


def _program_of(model: Module, primitives: Collection[Op], example: Any, width: int | None) -> Program:
    values = [value for _, value in model.named_values()]
    dtype = np.result_type(*{value.dtype for value in values} or {np.dtype(float)})
    if example is None:
        shape = 16, _width(model, {n for value in values for n in value.shape}, dtype, width)
        sample = np.random.default_rng(0).normal(size=shape).astype(dtype)
    else:
        sample = _as_batch(model, example, dtype)
    model = _safe_to_trace(model, sample[:16])
    try:
        # 97 is no likely width, which keeps errors apt. The others lie on both sides of an `if` on len(x).
        most = most_rows(for_any_rows(model, sample, [97], primitives.__contains__))
        counts = [97, *(2**n for n in range(1, 11) if 2**n < most), most]
        graph = for_any_rows(model, sample, counts, primitives.__contains__)
    except TraceError as error:
        why = re.sub(r"has no lowering.*", _NO_FORM, str(error))
        raise TraceError(f"This {type(model).__name__} cannot be written out. {why}") from error
    program = _with_weights(model, graph)
    if 0 in program.output.shape:
        raise ValueError(
            f"This {type(model).__name__} gives no outputs: their shape is {program.output.shape}."
        )
    # In a batch of one, rows cannot be told from an axis that broadcasts, so there the numbers must agree.
    for row in sample[:8, None]:
        if _takes(model, row) and not _agree(_predict(model, row), program.run(row)):
            raise TraceError(
                f"This {type(model).__name__} cannot be written out. What it computes changes when the "
                "number of rows is 1. Use len(x) in shapes alone, not in arithmetic or an `if`."
            )
    return program


def for_one_row(model: Module, primitives: Collection[Op], program: Program) -> Program:
    """The model's `program` with its checks on the data, which are about one row only in a batch of one."""
    row, shape = (
        Node(with_row_count(program.input.shape, 1), program.input.dtype),
        with_row_count(program.output.shape, 1),
    )
    try:
        with evaluating(model):
            model = _safe_to_trace(model, np.zeros(row.shape, row.dtype))
            graph = trace(lambda x: [stacked(model(x)).reshape(shape)], [row], nan_safe=True)
            graph = simplified(graph, primitives)
    except (ValueError, IndexError, AssertionError):  # It takes no batch of one, as after a squeeze().
        return program
    return _with_weights(model, graph)


def _safe_to_trace(model: Module, x: np.ndarray) -> Module:
    """The model or, if it keeps notes of its calls, a copy: tracers must not get into the user's notes."""
    watch = Watch(model)
    watch.run(lambda: _takes(model, x))
    return copy.deepcopy(model) if watch.effects else model


def _with_weights(model: Module, graph: Graph) -> Program:
    values = {value: name for name, value in reversed(model.named_values())}
    for value, node in graph.captured.items():
        node.data = np.asarray(array_of(value))
    names = {node: values.get(value, "constant") for value, node in graph.captured.items()}
    return Program(graph.arguments[0], graph.steps, graph.outputs[0], names, graph.runtime_checks)


def _agree(a: Any, b: Any) -> bool:
    """Whether two outputs differ by no more than rounding."""
    a, b = np.ravel(a), np.ravel(b)
    slack = 1e-9 if a.dtype == np.float64 else 1e-4
    size = np.abs(a[np.isfinite(a)]).max(initial=0)
    return a.shape == b.shape and np.allclose(a, b, 0, slack * size, equal_nan=True)


def _predict(model: Module, x: np.ndarray) -> np.ndarray:
    with no_grad(), np.errstate(all="ignore"):
        return np.asarray(
            array_of(stacked(model(Value(x, requires_grad=False) if x.dtype.kind == "f" else x)))
        )


def _takes(model: Module, x: np.ndarray) -> bool:
    try:
        _predict(model, x)
    except (ValueError, IndexError, AssertionError):
        return False
    return True


def _width(model: Module, lengths: set[int], dtype: Any, given: int | None) -> int:
    """The one number of columns that the model takes, found by trying."""

    def fitting(widths: Collection[int]) -> set[int]:
        return {n for n in widths if n > 0 and all(_takes(model, np.ones((k, n), dtype)) for k in (2, 3))}

    if given and fitting([given]):
        return given
    widths = fitting({*range(1, 33), *lengths})
    widths = widths - {1} or widths  # One column broadcasts against any number.
    if len(widths) == 1 and not fitting({n + step for n in widths for step in (-1, 1, n)} - {1}):
        return widths.pop()
    raise ValueError(
        f"The shape of this {type(model).__name__}'s input cannot be told from its layers. "
        "Pass a few rows of input as example=, such as example=X[:5]."
    )


def _as_batch(model: Module, example: Any, dtype: np.dtype) -> np.ndarray:
    """The example as rows of floats; or of integers, if it has those and the model takes nothing else."""
    given = as_numbers(array_of(example), "The example")
    if not given.size:
        raise ValueError(f"The example is empty, of shape {given.shape}. Pass at least one row.")
    x = as_floats(given, dtype, "The example")
    if given.dtype.kind in "iu" and not _takes(model, np.atleast_1d(x)[:16]):
        x = given.astype(np.int64)
    if x.ndim > 1:
        if not _takes(model, x[:16]):
            _predict(model, x)  # The model's own error names the shape that the user gave.
        return x
    # A vector is one sample per element if the model would also take a longer one, and else one row.
    longer = np.resize(x, x.size + 1)
    is_column = _takes(model, longer) and _predict(model, longer).shape[:1] == longer.shape
    return x.reshape(-1 if is_column else (1, -1))
