"""Running epochs as machine code.

An epoch has three stages, each a traced function: "step" for each full batch, "last_step" for a last
batch of another size, and "end", which reports on the epoch. The compiler's driver calls them in turn. What
they pass to each other is held in Values, as the weights are, and between calls of `run` the Values hold all
the numbers.
"""

import copy
import threading
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from ...autograd import TraceError, Value, ops
from ...autograd.base.types import Operand
from ...autograd.internals.storage import array_of, assign, assign_grad
from ...autograd.value import leaf
from ...compiler.machine import SECONDS_PER_CALL, EpochMachine, check_llvm
from ...compiler.stage import Stage, StateSlots
from ...graph.guards.purity import pure_trace
from ...graph.guards.state import Guards
from ...graph.guards.watch import gc_paused
from ...graph.nodes import Grad, Graph
from ...graph.trace import trace
from ..data import Table
from ..problem import Problem, Score
from ..stopping import EpochReport
from .eager import EagerLoop, Order, movement

MOST_BLOCKS_MEASURED = 4  # in the "end" stage; a longer table is measured from Python, a block at a time
MOST_ROWS_AT_ONCE = 2**17  # bounds the memory of the row orders and the report
OPS_THAT_PASS_NAN_ON = (
    ops.add,
    ops.subtract,
    ops.multiply,
    ops.divide,
    ops.negative,
    ops.sqrt,
    ops.with_data,
)


class TracedStage(NamedTuple):
    graph: Graph
    arguments: list[Hashable]  # the names of the slots for its tables' columns


class CompiledLoop(EagerLoop):
    """Building one traces the steps, and `compile` does the rest.

    Without `whole_epochs` it leaves out the odd last batch and the measuring, for `rest_of_epoch` alone.
    """

    def __init__(self, problem: Problem, whole_epochs: bool = True) -> None:
        super().__init__(problem)
        self.whole_epochs = whole_epochs
        self.has_one_batch = problem.batch_size == problem.train.rows
        most = MOST_BLOCKS_MEASURED * problem.blocks.size
        # All or none, so that a model that draws random numbers meets the tables in the eager loop's order.
        self.too_long = any(table.rows > most for table in self._measured().values())
        self.seconds_at_once = 0.002  # It doubles, so a run that stops early wastes little.
        self._make_variables()
        self._trace_steps(nan_safe=False)

    def _make_variables(self) -> None:
        self.total_loss, self.total_correct = _variable(0), _variable(0)
        params = self.problem.optimizer.params if self.problem.measures_movement else []
        self.old_weights = [leaf(array_of(p), False) for p in params]

    @property
    def _variables(self) -> list[Value]:
        return [self.total_loss, self.total_correct, *self.old_weights]

    def _measured(self) -> dict[str, Table]:
        """The tables that are scored after each epoch."""
        problem, tables = self.problem, {}
        if self.whole_epochs and problem.measures_train_loss:
            tables["train"] = problem.train
        if self.whole_epochs and problem.validation:
            tables["validation"] = problem.validation
        return tables

    # The stages.

    def _step(self, batch: Table, weight_in_epoch: Value) -> list[Operand]:
        with self.problem.training():
            _, score = self.problem.step(batch)
        self.total_loss.data += score.loss.astype(np.float64) * weight_in_epoch.data
        if self.problem.is_correct:
            self.total_correct.data += score.correct
        return []

    def _end(self, **tables: Table) -> list[Operand]:
        """One epoch's entry in each field of the EpochReport."""
        problem = self.problem
        scores = {"train": Score(self.total_loss.data, self.total_correct.data), "validation": Score(np.nan)}
        for name, table in tables.items():
            prediction = problem.forward(table.x)
            scores[name] = Score(problem.loss(prediction, table).data, problem.correct_in(prediction, table))
        weights = [array_of(p) for p in problem.optimizer.params]
        change, size = movement([array_of(old) for old in self.old_weights], weights)
        self._start_epoch(Score())
        train, validation = scores["train"], scores["validation"]
        report = [train.loss, validation.loss, change, size, train.correct, validation.correct]
        return [(x + np.float64(0)).astype(np.float64) for x in report]

    def _start_epoch(self, total: Score) -> None:
        self.total_loss.data, self.total_correct.data = np.float64(total.loss), np.float64(total.correct)
        for old, p in zip(self.old_weights, self.problem.optimizer.params):
            assign(old, array_of(p))

    # Tracing and compiling.

    def _trace_steps(self, nan_safe: bool) -> None:
        problem = self.problem
        self.nan_safe = nan_safe
        self.guards: list[Guards] = []
        self.traced = {
            "step": self._trace_step("train" if self.has_one_batch else "step", problem.batch_size)
        }
        if problem.last_batch and self.whole_epochs:
            self.traced["last_step"] = self._trace_step("last_step", problem.last_batch)

    def _trace_step(self, table: str, rows: int) -> TracedStage:
        weight = _variable(self.problem.weight_in_epoch(rows))  # So tables of other lengths share the code.
        batch = self.problem.train.take(slice(rows))
        return self._trace(lambda **tables: self._step(tables[table], weight), {table: batch})

    def _trace(self, stage: Callable[..., list[Operand]], tables: dict[str, Table]) -> TracedStage:
        arguments = _columns(tables)

        def on_columns(*columns: Operand) -> list[Operand]:
            given = dict(zip(arguments, columns))
            return stage(**{name: Table(*(given.get((f, name)) for f in Table._fields)) for name in tables})

        def make() -> Graph:
            return trace(on_columns, list(arguments.values()), self.nan_safe, ["the data"] * len(arguments))

        graph, guards = pure_trace(make, self.problem.roots, "the training step")
        self.guards.append(guards)
        return TracedStage(graph, list(arguments))

    @gc_paused()  # Its many small objects would set off a full collection, which can take half as long again.
    def compile(self) -> None:
        check_llvm()
        problem, slot_of = self.problem, StateSlots().slot_of
        self.traced["end"] = self._trace(self._end, {} if self.too_long else self._measured())
        self.stages: dict[str, Stage] = {}
        for name, (graph, arguments) in self.traced.items():
            self._drop_gradients(graph)
            outputs: list[Hashable] = list(EpochReport._fields) if name == "end" else []
            self.stages[name] = stage = Stage.of(graph, arguments, outputs, slot_of)
            stage.logged = outputs
            if name != "end" and not self.has_one_batch:
                stage.fed = arguments
        graphs = [stage.graph for stage in self.stages.values()]
        self.reads = {state: slot_of(state, x) for graph in graphs for state, x in graph.captured.items()}
        self.writes = {
            state: slot_of(state, x) for graph in graphs for state, x in graph.assigned.items() if x
        }
        for variable in self._variables:
            self.writes.pop(variable, None)
        problem.add_state([state for state in self.writes if isinstance(state, Value)])
        self._start_machine()

    def _start_machine(self) -> None:
        problem = self.problem
        self.machine = EpochMachine(self.stages, problem.train.rows, problem.batch_size, problem.last_batch)
        self.seconds_per_epoch = self.machine.seconds_per_epoch
        self._load_data()

    def twin(self, problem: Problem) -> "CompiledLoop":
        """The same code, with memory of its own, for a problem that differs only in its numbers."""
        twin = copy.copy(self)
        twin.problem, twin.guards = problem, []
        twin._make_variables()
        ours, theirs = ([*x.problem.state, x.problem.mean_row_weight, *x._variables] for x in (self, twin))
        counterpart = dict(zip(ours, theirs, strict=True))
        twin.reads = {counterpart.get(state, state): slot for state, slot in self.reads.items()}
        twin.writes = {counterpart[state]: slot for state, slot in self.writes.items()}
        twin._start_machine()
        return twin

    def _drop_gradients(self, graph: Graph) -> None:
        """Nothing reads a step's gradients afterwards, unless a callback does. Nor may the next step."""
        params = set(self.problem.optimizer.params)
        if any(state.value in params for state in graph.none_grads if state in graph.assigned):
            raise TraceError("The optimiser keeps gradients from one step to the next. Pass compile=False.")
        shown = params if self.problem.has_callback else set()
        for state in list(graph.assigned):
            if isinstance(state, Grad) and state.value not in shown:
                del graph.assigned[state]
        _drop_needless_nan_checks(graph, params)
        if any(isinstance(state, Grad) for state in graph.pruned().captured):
            raise TraceError("The step reads a .grad that is left from before it. Pass compile=False.")

    def _recompile(self, nan_safe: bool) -> None:
        self._make_variables()  # A callback may have changed the weights' dtype.
        self._trace_steps(nan_safe)
        self.compile()

    # Running.

    def guards_hold(self) -> bool:
        same_dtypes = all(value.dtype == self.machine.slots[slot].dtype for value, slot in self.reads.items())
        return same_dtypes and all(guards.hold() for guards in self.guards)

    def epochs_at_once(self) -> int:
        if self.too_long:
            return 1
        most = MOST_ROWS_AT_ONCE // max(self.problem.train.rows, 16)
        return max(1, min(most, int(self.seconds_at_once / self.seconds_per_epoch)))

    def run(self, count: int, orders: Order) -> EpochReport:
        if not self.guards_hold():  # A callback has changed something that the step reads.
            self._recompile(self.nan_safe)
        report = self._run_machine(count, orders, 0, Score())
        if report is None:
            return super().run(count, orders)
        self.seconds_at_once = min(2 * self.seconds_at_once, SECONDS_PER_CALL)
        unscored = self._measured() if self.too_long else {}
        if "train" in unscored:
            report.loss[-1], report.correct[-1] = self.problem.score(unscored["train"])
        if "validation" in unscored:
            report.val_loss[-1], report.val_correct[-1] = self.problem.score(unscored["validation"])
        return report

    def rest_of_epoch(self, order: Order, steps_done: int, total: Score) -> Score | None:
        """The epoch's total after its remaining steps; or None, if Python must take them."""
        report = self._run_machine(1, None if order is None else order[None], steps_done, total)
        return None if report is None else Score(report.loss[0], report.correct[0])

    def _run_machine(self, count: int, orders: Order, steps_done: int, total: Score) -> EpochReport | None:
        """None, with nothing changed, if the data fail a runtime check. An eager run then says why."""
        if self.problem.has_callback:  # It may have refilled the arrays.
            self._load_data()
        self._start_epoch(total)
        for value, slot in self.reads.items():
            self.machine.slots[slot][...] = array_of(value)
        began = time.perf_counter()
        report = EpochReport(*self.machine.run(count, orders, steps_done).T)
        self.seconds_per_epoch = (time.perf_counter() - began) / count
        failed = self.machine.failed_a_check()
        if not self.nan_safe and (failed or _turns_nan_at_once(report.size)):
            self._recompile(nan_safe=True)  # The NaN may be a mere 0 × inf, which the convention makes 0.
            return self._run_machine(count, orders, steps_done, total)
        if failed:
            return None
        for state, slot in self.writes.items():
            array = np.array(self.machine.slots[slot], order="C")[()]
            if isinstance(state, Grad):
                assign_grad(state.value, array)
            else:
                assign(state, array)
        return report

    def _load_data(self) -> None:
        self.machine.feed([column for column in self.problem.train if column is not None])
        tables = {} if self.too_long else self._measured()
        if self.has_one_batch:
            tables["train"] = self.problem.train
        for slot, column in _columns(tables).items():
            self.machine.slots[slot][...] = column


class CompileOnce:
    """For `fit`'s `compile`, in fits that differ only in their numbers, as the folds of a table do.

    The first is traced and compiled, and the others reuse that, on any thread. Nothing checks that their
    models and settings are alike, so this is for our own use.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.loops: dict[Hashable, CompiledLoop] = {}  # by the lengths of the tables

    def loop_for(self, problem: Problem) -> CompiledLoop:
        lengths = problem.train.rows, problem.validation and problem.validation.rows
        with self.lock:
            if lengths not in self.loops:
                loop = CompiledLoop(problem)
                loop.compile()
                self.loops[lengths] = loop
        return self.loops[lengths].twin(problem)

    def __reduce__(self) -> tuple[object, ...]:
        return CompileOnce, ()  # A worker process compiles for itself.


def _columns(tables: dict[str, Table]) -> dict[Hashable, np.ndarray]:
    """The tables' columns, by the names of their slots."""
    return {
        (field, name): column
        for name, table in tables.items()
        for field, column in table._asdict().items()
        if column is not None
    }


def _drop_needless_nan_checks(graph: Graph, params: set[Value]) -> None:
    """A NaN that goes on into the weights shows in the report, and needs no check of its own."""
    reach_weights = {node for state, node in graph.assigned.items() if state in params}
    for node in reversed(graph.steps):
        if node in reach_weights and node.op in OPS_THAT_PASS_NAN_ON:
            reach_weights.update(node.inputs)
    graph.nan_checks = [
        x for x in graph.nan_checks if not (x.op is ops.not_equal and x.inputs[0] in reach_weights)
    ]


def _variable(number: float) -> Value:
    return Value(number, requires_grad=False)


def _turns_nan_at_once(sizes: np.ndarray) -> bool:
    """Whether the weights turned NaN without overflowing first, which would be plain divergence."""
    return bool(np.isnan(sizes[-1]) and np.isnan(sizes[np.isfinite(sizes).argmin()]))
