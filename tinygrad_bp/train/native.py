"""The training loop as machine code: the step that `Problem` defines, traced and run over the batches."""

import time
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ..autograd import TraceError, ops
from ..autograd.internals.storage import array_of, assign, assign_grad
from ..compiler.machine import SECONDS_PER_CALL, EpochMachine, check_llvm
from ..compiler.stage import Stage, StateSlots
from ..graph.guards.purity import pure_trace
from ..graph.guards.state import Guards
from ..graph.nodes import Grad, Graph
from ..graph.trace import trace
from .data import Table
from .eager import REPORT, EagerLoop, Totals
from .problem import Problem, movement

MEASURED_NATIVELY = 4  # blocks of rows; a longer table is measured between epochs, a block at a time
MOST_ROWS_AT_ONCE = 2**17  # bounds the memory of the row orders and the log
RIGHT = {"loss": "right", "val_loss": "val_right"}  # the columns of the report that go together
PASS_NAN_ON = (ops.add, ops.subtract, ops.multiply, ops.divide, ops.negative, ops.sqrt, ops.with_data)

Slots = dict[Hashable, Any]


class NativeLoop(EagerLoop):
    """Traces one step and one epoch's bookkeeping. Between calls of `run`, the Values hold the numbers.

    Without `whole_epochs` it leaves out the odd last batch and the measuring, for `rest_of_epoch` alone.
    """

    def __init__(self, problem: Problem, whole_epochs: bool = True) -> None:
        super().__init__(problem)
        self.whole_epochs = whole_epochs
        tables = {"loss": problem.train if problem.exact_loss else None, "val_loss": problem.validation}
        self.measured = {name: table for name, table in tables.items() if table and whole_epochs}
        self.measured_later = {
            n: t for n, t in self.measured.items() if t.rows > MEASURED_NATIVELY * problem.block
        }
        self.columns = [name for name in REPORT if problem.hits or name not in RIGHT.values()]
        self.whole = problem.batch_size == problem.train.rows
        self.seconds_at_once = 0.002  # It doubles, so a run that stops early wastes little.
        self._trace_steps(nan_safe=False)

    def _jobs(self) -> dict[str, tuple[Callable[[Slots], Slots], Slots]]:
        """For each stage: a function from slots to slots, and examples of those that it reads."""
        problem, train = self.problem, self.problem.train
        jobs: dict[str, Any] = {}
        for name, rows in {"step": problem.batch_size, "last_step": problem.last_batch}.items():
            if rows and (name == "step" or self.whole_epochs):
                table = "loss" if self.whole else name
                scalars: Slots = {
                    **self._no_totals(),
                    ("share", table): np.float64(problem.share_of_epoch(rows)),
                }
                jobs[name] = (
                    lambda slots, table=table: self._step(slots, table),
                    _slots_of(table, train.take(slice(rows))) | scalars,
                )
        jobs["end"] = self._end, self._tables(self.measured) | self._at_the_start()
        return jobs

    def _trace_steps(self, nan_safe: bool) -> None:
        self.nan_safe, self.jobs = nan_safe, self._jobs()
        self.guards: list[Guards] = []
        self.written: dict[str, list[Hashable]] = {}
        self.traced_steps = [self._traced(name) for name in self.jobs if name != "end"]

    def _traced(self, name: str) -> Graph:
        function, examples = self.jobs[name]

        def on_lists(*arguments: Any) -> list[Any]:
            results = function(dict(zip(examples, arguments)))
            self.written[name] = list(results)
            return list(results.values())

        def make() -> Graph:
            return trace(on_lists, list(examples.values()), self.nan_safe, ["the data"] * len(examples))

        graph, guards = pure_trace(make, self.problem.roots, "the training step")
        self.guards.append(guards)
        return graph

    def compile(self) -> None:
        check_llvm()
        problem, jobs, written = self.problem, self.jobs, self.written
        graphs = [*self.traced_steps, self._traced("end")]
        self.state, stages = StateSlots(), {}
        for (name, (_, examples)), graph in zip(jobs.items(), graphs):
            stages[name] = Stage.of(self._trimmed(graph), list(examples), written[name], self.state.slot_of)
            if name != "end" and not self.whole:
                stages[name].fed = [(field, name) for field in Table._fields if (field, name) in examples]
        stages["end"].logged = list(self.columns)
        self.machine = EpochMachine(stages, problem.train.rows, problem.batch_size, problem.last_batch)
        self.seconds_per_epoch = self.machine.seconds_per_epoch
        self.read, self.assigned = (
            {state: self.state.slot_of(state, x) for stage in stages.values() for state, x in of(stage) if x}
            for of in (lambda stage: stage.graph.captured.items(), lambda stage: stage.graph.assigned.items())
        )
        problem.also_rewind([state for state in self.assigned if not isinstance(state, Grad)])
        for _, examples in jobs.values():
            self._load(examples)
        self._load_data()

    def _trimmed(self, graph: Graph) -> Graph:
        """Without the gradients, unless a callback may look at them, and the checks that the report makes."""
        params = set(self.problem.optimizer.params)
        if any(state.value in params for state in graph.none_grads if state in graph.assigned):
            raise TraceError("The optimiser keeps gradients from one step to the next. Pass compile=False.")
        shown = params if self.problem.has_callback else set()
        graph.assigned = {
            s: x for s, x in graph.assigned.items() if not isinstance(s, Grad) or s.value in shown
        }
        spoil_weights = {node for state, node in graph.assigned.items() if state in params}
        for node in reversed(graph.steps):
            if node in spoil_weights and node.op in PASS_NAN_ON:
                spoil_weights.update(node.inputs)
        graph.nan_checks = [
            x for x in graph.nan_checks if not (x.op is ops.not_equal and x.inputs[0] in spoil_weights)
        ]
        if any(isinstance(state, Grad) for state in graph.pruned().captured):
            raise TraceError("The step reads a .grad that is left from before it. Pass compile=False.")
        return graph

    def _step(self, slots: Slots, table: str) -> Slots:
        """One step of `EagerLoop.epoch`."""
        with self.problem.training():
            _, loss, right = self.problem.step(_table_in(slots, table))
        parts = {"total": loss.astype(np.float64) * slots["share", table], "total right": right}
        return {name: slots[name] + parts[name] for name in self._no_totals()}

    def _no_totals(self) -> dict[Any, Any]:
        return dict.fromkeys(["total", "total right"] if self.problem.hits else ["total"], np.float64(0))

    def _end(self, slots: Slots) -> Slots:
        """One row of `EagerLoop.run`'s report."""
        now: Slots = {("before", i): array_of(p) for i, p in enumerate(self.problem.optimizer.params)}
        report = {"loss": slots["total"], "val_loss": np.float64(np.nan)}
        report |= {"right": slots.get("total right", np.float64(0)), "val_right": np.float64(0)}
        for name in (name for name in self.measured if name not in self.measured_later):
            prediction = self.problem.model((table := _table_in(slots, name)).x)
            report[name] = array_of(self.problem.loss_of(prediction, table))
            report[RIGHT[name]] = self.problem.right_in(prediction, table)
        report["change"], report["size"] = movement([slots[name] for name in now], list(now.values()))
        written: Slots = {name: report[name].astype(np.float64) for name in self.columns}
        return written | self._no_totals() | now

    def _at_the_start(self) -> Slots:
        before: Slots = {("before", i): array_of(p) for i, p in enumerate(self.problem.optimizer.params)}
        return before | self._no_totals()

    def _tables(self, tables: dict[str, Table]) -> Slots:
        wanted = [_slots_of(name, table) for name, table in tables.items() if name not in self.measured_later]
        return {name: column for slots in wanted for name, column in slots.items()}

    def _load(self, slots: Slots) -> None:
        for name, numbers in slots.items():
            self.machine.slots[name][...] = numbers

    def _load_data(self) -> None:
        train = self.problem.train
        self.machine.feed([column for column in train if column is not None])
        self._load(self._tables(self.measured) | (_slots_of("loss", train) if self.whole else {}))

    def epochs_at_once(self) -> int:
        if self.measured_later:
            return 1
        most = MOST_ROWS_AT_ONCE // max(self.problem.train.rows, 16)
        return max(1, min(most, int(self.seconds_at_once / self.seconds_per_epoch)))

    def run(self, count: int, orders: np.ndarray | None) -> np.ndarray:
        if not all(guards.hold() for guards in self.guards):  # A callback has changed something.
            self._trace_steps(self.nan_safe)
            self.compile()
        report = self._run_machine(count, orders, 0, (0.0, 0.0))
        if report is None:
            return super().run(count, orders)
        self.seconds_at_once = min(2 * self.seconds_at_once, SECONDS_PER_CALL)
        for name, table in self.measured_later.items():
            report[-1, REPORT.index(name)], right = self.problem.score(table)
            if self.problem.hits:
                report[-1, REPORT.index(RIGHT[name])] = right
        return report

    def rest_of_epoch(self, order: np.ndarray | None, done: int, totals: Totals) -> Totals | None:
        """The totals after the steps that follow those `done`; or None, if Python must take them."""
        report = self._run_machine(1, None if order is None else order[None], done, totals)
        if report is None:
            return None
        return report[0, REPORT.index("loss")], report[0, REPORT.index("right")] if self.problem.hits else 0

    def _run_machine(
        self, count: int, orders: np.ndarray | None, done: int, totals: Totals
    ) -> np.ndarray | None:
        """The report of some epochs; or None, with nothing changed, if the data fail a runtime check."""
        if self.problem.has_callback:  # It may have refilled the arrays.
            self._load_data()
        self._load(self._at_the_start() | dict(zip(self._no_totals(), totals)))
        self._load({slot: array_of(value) for value, slot in self.read.items()})
        began = time.perf_counter()
        report = self.machine.run(count, orders, done)
        self.seconds_per_epoch = (time.perf_counter() - began) / count
        failed_a_check = self.machine.failed_a_check()
        if not self.nan_safe and (failed_a_check or _starts_with_nan(report)):
            self._trace_steps(nan_safe=True)  # The NaN may be a mere 0 × inf, which the convention makes 0.
            self.compile()
            return self._run_machine(count, orders, done, totals)
        if failed_a_check:
            return None
        for state, slot in self.assigned.items():
            numbers = np.array(self.machine.slots[slot], order="C")[()]
            assign_grad(state.value, numbers) if isinstance(state, Grad) else assign(state, numbers)
        return report


def _starts_with_nan(report: np.ndarray) -> bool:
    """Whether the weights turned NaN without overflowing first, which would be plain divergence."""
    sizes = report[:, REPORT.index("size")]
    return bool(np.isnan(sizes[-1]) and np.isnan(sizes[np.isfinite(sizes).argmin()]))


def _slots_of(name: str, table: Table) -> Slots:
    return {(field, name): column for field, column in table._asdict().items() if column is not None}


def _table_in(slots: Slots, name: str) -> Table:
    return Table(*(slots.get((field, name)) for field in Table._fields))
