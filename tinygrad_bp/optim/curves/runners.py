"""Running a traced function and its derivatives, in the way that suits the size of the job."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...autograd import TraceError, array_ops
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
from ...graph.transforms.loops import loop
from ..jacobian import LARGEST_MATRIX, check_size
from .local import Blocks
from .tape import Tape

BLOCK = 2**15  # numbers in a block of the Jacobian: it and its makings stay in the processor's cache
FEWEST_ROWS = 256  # in a block, however many the parameters
MANY_PARAMETERS = 16  # Beyond this, one backward pass for each row beats carrying all their tangents.


class Interpreted:
    """A graph of the parameters and any further inputs, on NumPy."""

    def __init__(self, graph: Graph, nan_safe: bool) -> None:
        self.tape, self.seed = Tape(graph, nan_safe=nan_safe), np.eye(graph.arguments[0].shape[0])
        self._last: tuple[bytes, Any] = b"", None

    def _known(self, x: np.ndarray, data: Sequence[Any]) -> list[Any]:
        if data or x.tobytes() != self._last[0]:  # The trial that is accepted serves the next Jacobian.
            self._last = x.tobytes(), self.tape.values([x, *data])
        return self._last[1]

    def values(self, x: np.ndarray, *data: Any) -> np.ndarray:
        return self._known(x, data)[self.tape.outputs[0]].reshape(-1)

    def blocks(self, x: np.ndarray, *data: Any) -> Blocks:
        known = self._known(x, data)
        return [_block(known[self.tape.outputs[0]], *self.tape.tangents(known, [self.seed]))]


class Backwards(Interpreted):
    """With the Jacobian that networks use."""

    def __init__(self, graph: Graph, jacobian: GraphJacobian) -> None:
        super().__init__(graph, nan_safe=False)
        self.jacobian = jacobian

    def blocks(self, x: np.ndarray, *data: Any) -> Blocks:
        residuals = self.values(x)
        whole = np.empty((len(residuals), len(x) + 1))
        whole[:, -1] = residuals
        for block, rows in self.jacobian.blocks(
            [x], np.arange(len(whole)).reshape(self.tape.graph.outputs[0].shape)
        ):
            whole[rows, :-1] = block
        return [whole.T]


class Compiled:
    """The same as machine code. One routine does both jobs, since compiling takes longer than running."""

    def __init__(self, both: Graph) -> None:
        places: list[Any] = list(range(len(both.arguments)))
        self.machine = Machine({"both": Stage.of(both, places, ["block"], StateSlots().slot_of)})
        self.run, self.inputs = self.machine.stage("both"), [self.machine.slots[place] for place in places]

    def _block(self, inputs: Sequence[Any]) -> np.ndarray:
        for slot, numbers in zip(self.inputs, inputs):
            slot[...] = numbers
        self.run()
        block = self.machine.slots["block"]
        return block * np.nan if self.machine.failed_a_check() else block

    def values(self, *inputs: Any) -> np.ndarray:
        return self._block(inputs)[-1].copy()

    def blocks(self, *inputs: Any) -> Blocks:
        block = self._block(inputs)
        return [block if len(inputs) > 1 else block.copy()]  # A block of rows is used up at once.


class ByRows:
    """Runs the graph of `height` rows on each stretch of the `tables` in turn. Each has its axis of rows."""

    def __init__(self, runner: Any, tables: list[tuple[np.ndarray, int]], rows: int, height: int) -> None:
        self.runner, self.stretches = runner, []
        for start in range(0, rows, height):
            first = min(start, rows - height)  # The last stretch overlaps the one before.
            data = [_rows_of(table, axis, rows, first, height) for table, axis in tables]
            self.stretches.append((data, start - first))
        self.height = height

    def values(self, x: np.ndarray) -> np.ndarray:
        parts = ((self.runner.values(x, *data), done) for data, done in self.stretches)
        return np.concatenate([part[done * len(part) // self.height :] for part, done in parts])

    def blocks(self, x: np.ndarray) -> Iterator[np.ndarray]:
        for data, done in self.stretches:
            (block,) = self.runner.blocks(x, *data)
            yield block[:, done * block.shape[1] // self.height :]


def runner_for(graph: Graph, passes: int, nan_safe: bool) -> Any:
    """Something with the `values` and `blocks` of a graph's output, for about this many passes."""
    graph = _closed(graph)
    width, count = graph.arguments[0].shape[0], math.prod(graph.outputs[0].shape)
    if width > MANY_PARAMETERS and width * count <= LARGEST_MATRIX and not _has_loop(graph):
        tangent = width * max(math.prod(node.shape) for node in [*graph.steps, *graph.outputs])
        if tangent > 2 * BLOCK:
            jacobian = GraphJacobian(simplified(graph, lambda op: True), 1)
            if jacobian.dense_rows <= width or tangent > LARGEST_MATRIX // 4:
                return Backwards(graph, jacobian)
    if width * count > 2 * BLOCK:
        by_rows = _by_rows(graph, lambda part, parts: _quickest(part, passes * parts, nan_safe))
        if by_rows:
            return by_rows
    check_size(count, width)
    if _has_loop(graph):
        return _quickest(graph, passes, nan_safe)
    return Interpreted(graph, nan_safe)


def _quickest(graph: Graph, calls: int, nan_safe: bool) -> Interpreted | Compiled:
    def both(x: Any, *data: Any) -> list[Any]:
        tape = Tape(graph, nan_safe=nan_safe)
        known = tape.values([x, *data])
        return [_block(known[tape.outputs[0]], *tape.tangents(known, [np.eye(len(x))]))]

    whole = trace(both, graph.arguments, nan_safe=True)
    if repays_compiling([whole], calls) and can_compile():
        with contextlib.suppress(TraceError):  # An op may have no lowering.
            return Compiled(whole)
    return Interpreted(_unrolled(graph), nan_safe)


def _block(residuals: Any, slopes: Any) -> Any:
    return np.concatenate([slopes.reshape(len(slopes), -1), residuals.reshape(1, -1)])


def _closed(graph: Graph) -> Graph:
    """With the Values that it reads as constants, and no checks. It refuses a user's op, which may err."""
    for node, value in zip(graph.captured.values(), captured_inputs(graph)):
        node.data = np.asarray(array_of(value))
    _check_ops(graph)
    return Graph(graph.arguments, {}, graph.steps, graph.outputs)


def _check_ops(graph: Graph) -> None:
    for node in graph.steps:
        if node.op is loop:
            _check_ops(node.options["body"])
        elif not (op := node.options.get("op", node.op)) or not op.built_in:
            raise TypeError("A user's op is checked against differences.")


def _has_loop(graph: Graph) -> bool:
    return any(node.op is loop for node in graph.steps)


def _unrolled(graph: Graph) -> Graph:
    return simplified(graph, lambda op: op is not loop) if _has_loop(graph) else graph


def _by_rows(graph: Graph, runner: Callable[[Graph, int], Any]) -> ByRows | None:
    """None unless each row of the output comes from that row of the data, and small things that all share."""
    (x,), (y,) = graph.arguments, graph.outputs
    rows = y.shape[0]
    height = max(BLOCK // (x.shape[0] + 1), FEWEST_ROWS) * rows // math.prod(y.shape)
    height = height // 16 * 16 or height  # whole vector registers, so that compiled blocks have no gaps
    if not 1 <= height < rows:
        return None
    row = one_row([node for node in graph.steps if node.op and has_row_rule(node.op)], y)
    sources = list(row.sliced.values())
    is_small = all(math.prod(node.shape) < BLOCK for node in needed_steps(graph.steps, row.shared))
    if not (
        is_small
        and sources
        and all(
            node.data is not None and place.run * rows == node.shape[place.axis] for node, place in sources
        )
    ):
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
    return ByRows(runner(part, -(-rows // height)), tables, rows, height)


def _rows_of(table: np.ndarray, axis: int, rows: int, first: int, count: int) -> np.ndarray:
    run = table.shape[axis] // rows
    return table[(slice(None),) * axis + (slice(first * run, (first + count) * run),)]
