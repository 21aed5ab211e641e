"""Runs a traced function and its Jacobian. `runner_for` picks the method that suits the size of the job.

A few parameters get forward mode, on NumPy or compiled. Many get reverse mode. Long data is run in blocks of
rows, so that the arrays stay in the processor's cache.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from ...autograd import TraceError, array_ops
from ...autograd.base.types import Operand
from ...autograd.internals.storage import array_of
from ...compiler.machine import Machine, can_compile
from ...compiler.payoff import repays_compiling
from ...compiler.stage import Stage, StateSlots
from ...graph.interpreter import captured_inputs
from ...graph.nodes import Graph, Node, needed_steps
from ...graph.rows.independence import one_row, topological_order, with_row_count
from ...graph.rows.jacobian import GraphJacobian
from ...graph.rows.rules import Rows, has_row_rule
from ...graph.simplify import simplified
from ...graph.trace import trace
from ...graph.transforms.batching import run_batched
from ...graph.transforms.loops import loop
from ..jacobian import LARGEST_MATRIX, check_size
from .local import Blocks
from .tape import Tape

BLOCK = 2**15  # elements in a block of the Jacobian, which then stays in cache with its temporaries
FEWEST_ROWS = 256  # in a block, however many the parameters
MANY_PARAMETERS = 16  # Beyond this, one backward pass for each row beats carrying all their tangents.


class Runner(Protocol):
    """Runs a graph whose arguments are the parameters `x` and any further `data`."""

    def residuals(self, x: np.ndarray, *data: np.ndarray) -> np.ndarray: ...
    def blocks(self, x: np.ndarray, *data: np.ndarray) -> Blocks: ...


class ForwardRunner:
    """Forward-mode derivatives on NumPy."""

    def __init__(self, graph: Graph, nan_safe: bool) -> None:
        self.tape, self.seed = Tape(graph, nan_safe=nan_safe), np.eye(graph.arguments[0].shape[0])
        self._last: tuple[bytes, list[Operand]] = b"", []

    def _results(self, x: np.ndarray, data: Sequence[np.ndarray]) -> list[Operand]:
        if data or x.tobytes() != self._last[0]:  # The trial that is accepted serves the next Jacobian.
            self._last = x.tobytes(), self.tape.results([x, *data])
        return self._last[1]

    def residuals(self, x: np.ndarray, *data: np.ndarray) -> np.ndarray:
        return self._results(x, data)[self.tape.outputs[0]].reshape(-1)

    def blocks(self, x: np.ndarray, *data: np.ndarray) -> Blocks:
        results = self._results(x, data)
        return [_block(results[self.tape.outputs[0]], *self.tape.tangents(results, [self.seed]))]


class ReverseRunner(ForwardRunner):
    """The Jacobian that networks use."""

    def __init__(self, graph: Graph, jacobian: GraphJacobian) -> None:
        super().__init__(graph, nan_safe=False)
        self.jacobian = jacobian

    def blocks(self, x: np.ndarray, *data: np.ndarray) -> Blocks:
        residuals = self.residuals(x)
        whole = np.empty((len(residuals), len(x) + 1))
        whole[:, -1] = residuals
        row_numbers = np.arange(len(whole)).reshape(self.tape.graph.outputs[0].shape)
        for block, rows in self.jacobian.blocks([x], row_numbers):
            whole[rows, :-1] = block
        return [whole.T]


class CompiledRunner:
    """Forward mode as machine code. One routine does both jobs, since compiling takes longer than running."""

    def __init__(self, both: Graph) -> None:
        places: list[Operand] = list(range(len(both.arguments)))
        self.machine = Machine({"both": Stage.of(both, places, ["block"], StateSlots().slot_of)})
        self.run, self.inputs = self.machine.stage("both"), [self.machine.slots[place] for place in places]

    def run_on(self, inputs: Sequence[np.ndarray]) -> np.ndarray | None:
        """The output, or None if a runtime check fails. An input may fill just the first rows of its slot."""
        for slot, numbers in zip(self.inputs, inputs):
            slot[: len(numbers)] = numbers
        self.run()
        return None if self.machine.failed_a_check() else self.machine.slots["block"]

    def _block(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        block = self.run_on(inputs)
        return self.machine.slots["block"] * np.nan if block is None else block

    def residuals(self, x: np.ndarray, *data: np.ndarray) -> np.ndarray:
        return self._block([x, *data])[-1].copy()

    def blocks(self, x: np.ndarray, *data: np.ndarray) -> Blocks:
        block = self._block([x, *data])
        return [block if data else block.copy()]  # A block of rows is used up at once.


class BlockRunner:
    """Runs a graph of `height` rows on each batch of the `tables`. A table comes with its row axis."""

    def __init__(self, runner: Runner, tables: list[tuple[np.ndarray, int]], rows: int, height: int) -> None:
        self.runner, self.batches = runner, []
        for start in range(0, rows, height):
            first = min(start, rows - height)  # The last batch overlaps the one before.
            data = [_rows_of(table, axis, rows, first, height) for table, axis in tables]
            self.batches.append((data, start - first))
        self.height = height

    def residuals(self, x: np.ndarray, *_: np.ndarray) -> np.ndarray:
        parts = ((self.runner.residuals(x, *data), overlap) for data, overlap in self.batches)
        return np.concatenate([part[overlap * len(part) // self.height :] for part, overlap in parts])

    def blocks(self, x: np.ndarray, *_: np.ndarray) -> Iterator[np.ndarray]:
        for data, overlap in self.batches:
            (block,) = self.runner.blocks(x, *data)
            yield block[:, overlap * block.shape[1] // self.height :]


class MappedRunner:
    """The blocks of many fits, by `vmap`: every argument has a row for each. It expects `total` rows."""

    def __init__(self, graph: Graph, total: int) -> None:
        self.function, self.total, self.nan_safe = _with_constants(graph), total, False
        self._prepare()

    def make_nan_safe(self) -> bool:
        """Count 0 × ∞ as 0 from now on. False if it does already."""
        if self.nan_safe:
            return False
        self.nan_safe = True
        self._prepare()
        return True

    def _prepare(self) -> None:
        self.graph = _with_jacobian(self.function, self.nan_safe)
        self.height = int(np.clip(2 * BLOCK // math.prod(self.graph.outputs[0].shape), 1, self.total))
        examples = [Node((self.height, *node.shape), node.dtype) for node in self.function.arguments]
        self.compiled = _compiled(trace(self._mapped, examples, nan_safe=True), self.total / self.height)

    def _mapped(self, *inputs: Operand) -> list[Operand]:
        return run_batched(self.graph, inputs, [True] * len(inputs), len(inputs[0]))

    def blocks(self, *inputs: np.ndarray) -> np.ndarray:
        """For up to `height` rows. The next call may overwrite the result."""
        if self.compiled and (blocks := self.compiled.run_on(inputs)) is not None:
            return blocks[: len(inputs[0])]
        return self._mapped(*inputs)[0]


def runner_for(graph: Graph, passes: int, nan_safe: bool) -> Runner:
    """The quickest runner of a graph, for about this many passes."""
    graph = _with_constants(graph)
    width, count = graph.arguments[0].shape[0], math.prod(graph.outputs[0].shape)
    if width > MANY_PARAMETERS and width * count <= LARGEST_MATRIX and not _has_loop(graph):
        tangent = width * max(math.prod(node.shape) for node in [*graph.steps, *graph.outputs])
        if tangent > 2 * BLOCK:
            jacobian = GraphJacobian(simplified(graph, lambda op: True), 1)
            if jacobian.dense_rows <= width or tangent > LARGEST_MATRIX // 4:
                return ReverseRunner(graph, jacobian)
    if width * count > 2 * BLOCK and (in_blocks := _block_runner(graph, passes, nan_safe)):
        return in_blocks
    check_size(count, width)
    if _has_loop(graph):
        return _forward_runner(graph, passes, nan_safe)
    return ForwardRunner(graph, nan_safe)


def _with_jacobian(graph: Graph, nan_safe: bool) -> Graph:
    """The graph that gives a block: Jᵀ, and then the residuals."""

    def both(x: Operand, *data: Operand) -> list[Operand]:
        tape = Tape(graph, nan_safe=nan_safe)
        results = tape.results([x, *data])
        return [_block(results[tape.outputs[0]], *tape.tangents(results, [np.eye(len(x))]))]

    return trace(both, graph.arguments, nan_safe=True)


def _compiled(graph: Graph, calls: float) -> CompiledRunner | None:
    if repays_compiling([graph], calls) and can_compile():
        with contextlib.suppress(TraceError):  # An op may have no lowering.
            return CompiledRunner(graph)
    return None


def _forward_runner(graph: Graph, calls: int, nan_safe: bool) -> ForwardRunner | CompiledRunner:
    return _compiled(_with_jacobian(graph, nan_safe), calls) or ForwardRunner(_decomposed(graph), nan_safe)


def _block(residuals: Operand, tangents: Operand) -> Operand:
    return np.concatenate([tangents.reshape(len(tangents), -1), residuals.reshape(1, -1)])


def _with_constants(graph: Graph) -> Graph:
    """With the Values that it reads as constants, and no checks. It refuses a user's op."""
    for node, value in zip(graph.captured.values(), captured_inputs(graph)):
        node.data = np.asarray(array_of(value))
    _check_ops(graph)
    return Graph(graph.arguments, {}, graph.steps, graph.outputs)


def _check_ops(graph: Graph) -> None:
    for node in graph.steps:
        if node.op is loop:
            _check_ops(node.options["body"])
        elif not getattr(node.options.get("op", node.op), "built_in", False):
            raise TypeError("A user's op may have a wrong rule, so it must be checked against differences.")


def _has_loop(graph: Graph) -> bool:
    return any(node.op is loop for node in graph.steps)


def _decomposed(graph: Graph) -> Graph:
    return simplified(graph, lambda op: op is not loop) if _has_loop(graph) else graph


def _block_runner(graph: Graph, passes: int, nan_safe: bool) -> BlockRunner | None:
    """None unless each row of the output comes from that row of the data, and small common arrays."""
    (x,), (y,) = graph.arguments, graph.outputs
    rows = y.shape[0]
    height = max(BLOCK // (x.shape[0] + 1), FEWEST_ROWS) * rows // math.prod(y.shape)
    height = height // 16 * 16 or height  # whole vector registers, so that compiled blocks have no gaps
    if not 1 <= height < rows:
        return None
    row = one_row([node for node in graph.steps if node.op and has_row_rule(node.op)], y)
    sources = list(row.sliced.values())
    is_small = all(math.prod(node.shape) < BLOCK for node in needed_steps(graph.steps, row.shared))
    is_data = all(
        node.data is not None and place.run * rows == node.shape[place.axis] for node, place in sources
    )
    if not (is_small and sources and is_data):
        return None
    new: dict[Node, Node] = {}
    for node in topological_order(row.output):
        if node.op is array_ops.gather and Rows in map(type, node.inputs[0].shape):
            return None  # Its positions count from the start of their own row.
        inputs = tuple(new[operand] for operand in node.inputs)
        shape, options = with_row_count(node.shape, height), with_row_count(node.options, height)
        new[node] = replace(node, shape=shape, inputs=inputs, options=options)
    data = [new[node] for node in row.sliced]
    part = Graph([new.get(x, x), *data], {}, [node for node in new.values() if node.op], [new[row.output]])
    tables = [(node.data, place.axis) for node, place in sources]
    return BlockRunner(
        _forward_runner(part, passes * math.ceil(rows / height), nan_safe), tables, rows, height
    )


def _rows_of(table: np.ndarray, axis: int, rows: int, first: int, count: int) -> np.ndarray:
    run = table.shape[axis] // rows
    return table.swapaxes(0, axis)[first * run : (first + count) * run].swapaxes(0, axis)
