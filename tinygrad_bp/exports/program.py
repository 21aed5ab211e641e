"""Tracing a model's forward pass into a `Program`: a graph that holds for any number of rows."""

import copy
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ..autograd import Op, TraceError, array_ops, ops
from ..autograd.base.mode import set_mode
from ..autograd.internals.inputs import stacked
from ..autograd.internals.storage import array_of
from ..graph.guards.watch import Watch
from ..graph.interpreter import Interpreter
from ..graph.nodes import Graph, Node, needed_steps
from ..graph.rows.independence import for_any_rows, most_rows, with_row_count
from ..graph.simplify import simplified
from ..graph.trace import trace
from ..nn import Module
from ..nn.module import evaluating
from .inputs import accepts, predict

Adjust = Callable[..., np.ndarray]  # from a step, its result and its operands, the result to use

COMPARISONS = (ops.less, ops.less_equal, ops.greater, ops.greater_equal, ops.equal, ops.not_equal)
MAX_NUMBERS = 10_000_000  # in a source file
_NO_FORM = "has no form here. Build it from simpler NumPy functions; a .py export knows the most."


@dataclass
class Program:
    """The steps from `input` to `output`. In their shapes and options, `Rows` stands for the batch size."""

    input: Node
    steps: list[Node]
    output: Node
    names: dict[Node, str]  # of the constants that are the model's Values
    checks: list[Node] = field(default_factory=list)  # on the data; the model raises an error if one is false

    @property
    def constants(self) -> list[Node]:
        nodes = [*(node for step in self.steps for node in step.inputs), self.output, *self.checks]
        return [node for node in dict.fromkeys(nodes) if node.data is not None]

    def run(self, x: np.ndarray, target: Node | None = None, adjust: Adjust | None = None) -> np.ndarray:
        """The output, or another node, for a batch. A float32 program computes a float64 one in float64."""

        def compute(step: Node, *operands: np.ndarray) -> np.ndarray:
            assert step.op is not None
            if step.op is ops.astype and step.dtype == self.input.dtype == np.float32:
                return operands[0].astype(x.dtype)
            if step.op is array_ops.gather:  # Random rows may hold any index.
                operands = operands[0], operands[1] % len(operands[0])
            result = step.op.forward(*operands, **with_row_count(step.options, len(x)))
            return adjust(step, result, *operands) if adjust else result

        outputs = [target or self.output]
        graph = Graph([self.input], {}, needed_steps(self.steps, outputs), outputs)
        with np.errstate(all="ignore"):
            return Interpreter(graph, lambda step: partial(compute, step))([x])[0]


def one_row_shape(node: Node) -> tuple[int, ...]:
    return with_row_count(node.shape, 1)


def has_rows(node: Node) -> bool:
    return node.shape != one_row_shape(node)


@contextmanager
def predicting(model: Module) -> Iterator[None]:
    """The modes in which a model is written out: evaluation, and no compiled code."""
    with evaluating(model), set_mode(jit_disabled=True):
        yield


def program_of(model: Module, primitives: Collection[Op], sample: np.ndarray) -> Program:
    """Trace `model` on rows like those of `sample`. Other ops are decomposed into the `primitives`."""
    model, name = _safe_to_trace(model, sample[:16]), type(model).__name__
    try:
        # 97 rows are unlikely to be mistaken for a width. The other counts expose an `if` on len(x).
        most = most_rows(for_any_rows(model, sample, [97], primitives.__contains__))
        counts = [97, *(2**n for n in range(1, 11) if 2**n < most), most, max(len(sample), 2)]
        graph = for_any_rows(model, sample, counts, primitives.__contains__)
    except TraceError as error:
        why = re.sub(r"cannot be compiled. Run it.*", _NO_FORM, str(error))
        raise TraceError(f"This {name} cannot be written out. {why}") from error
    program = _with_weights(model, graph)
    if 0 in program.output.shape:
        raise ValueError(f"This {name} gives no outputs: their shape is {program.output.shape}.")
    return program


def check_single_rows(model: Module, program: Program, sample: np.ndarray) -> None:
    """A trace cannot tell one row from an axis that broadcasts, so there the numbers must agree."""
    for row in sample[:8, None]:
        if accepts(model, row) and not _agree(predict(model, row), program.run(row)):
            raise TraceError(
                f"This {type(model).__name__} cannot be written out. What it computes changes when the "
                "number of rows is 1. Use len(x) in shapes alone, not in arithmetic or an `if`."
            )


def program_for_one_row(model: Module, primitives: Collection[Op], program: Program) -> Program:
    """The model's `program` with its checks on the data, which are about one row only in a batch of one."""
    row = Node(one_row_shape(program.input), program.input.dtype)
    shape = one_row_shape(program.output)
    try:
        model = _safe_to_trace(model, np.zeros(row.shape, row.dtype))
        graph = trace(lambda x: [stacked(model(x)).reshape(shape)], [row], nan_safe=True)
        graph = simplified(graph, primitives)
    except (ValueError, IndexError, AssertionError):  # It takes no batch of one, as after a squeeze().
        return program
    return _with_weights(model, graph)


def _safe_to_trace(model: Module, x: np.ndarray) -> Module:
    """The model or, if its forward stores things, a copy: tracers must not be left in the user's objects."""
    watch = Watch(model)
    watch.run(lambda: accepts(model, x))
    return copy.deepcopy(model) if watch.effects else model


def _with_weights(model: Module, graph: Graph) -> Program:
    values = {value: name for name, value in reversed(model.named_values())}
    for value, node in graph.captured.items():
        node.data = np.asarray(array_of(value))
    names = {node: values.get(value, "constant") for value, node in graph.captured.items()}
    return Program(graph.arguments[0], graph.steps, graph.outputs[0], names, graph.runtime_checks)


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two outputs differ by no more than rounding."""
    a, b = np.ravel(a), np.ravel(b)
    tolerance = 1e-9 if a.dtype == np.float64 else 1e-4
    size = np.abs(a[np.isfinite(a)]).max(initial=0)
    return a.shape == b.shape and np.allclose(a, b, 0, tolerance * size, equal_nan=True)


def check_source_size(numbers: int, language: str) -> None:
    if numbers > MAX_NUMBERS:
        raise ValueError(
            f"A {language} file holds at most {MAX_NUMBERS:,} numbers. Export this model to .onnx."
        )


def array_names(arrays: list[Node], given: dict[Node, str]) -> dict[Node, str]:
    """WEIGHT_0 for "0.weight", and so on. Only letters and digits of a user's name reach the source."""
    taken: dict[str, Node] = {}
    for node in arrays:
        *place, last = re.findall("[A-Z0-9]+", given.get(node, "").upper()) or ["CONSTANT"]
        name = "_".join(["CONSTANT", *place, last] if last[0].isdigit() else [last, *place])
        taken[f"{name}__{len(taken)}" if name in taken else name] = node
    return {node: name for name, node in taken.items()}
