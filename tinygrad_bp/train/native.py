"""The training loop as machine code: the step that `Problem` defines, traced and run over the batches."""

import time
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ..autograd import TraceError, ops
from ..autograd.storage import assign, assign_grad, raw
from ..compiler.machine import SECONDS_PER_CALL, EpochMachine, check_llvm
from ..compiler.payoff import FEWEST_STEPS, calls_to_repay
from ..compiler.stage import Stage, StateSlots
from ..graph.nodes import Grad, Graph
from ..graph.purity import pure_traces
from ..graph.surroundings import Surroundings
from ..graph.trace import trace
from .data import Table
from .eager import REPORT, EagerLoop
from .history import History
from .problem import Problem, movement

MEASURED_NATIVELY = 4  # blocks of rows; a longer table is measured between epochs, a block at a time
MOST_ROWS_AT_ONCE = 2**17  # bounds the memory of the row orders and the log
RIGHT = {"loss": "right", "val_loss": "val_right"}  # the columns of the report that go together
PASS_NAN_ON = (ops.add, ops.subtract, ops.multiply, ops.divide, ops.negative, ops.sqrt, ops.refilled)

Slots = dict[Hashable, Any]


def first_order_loop(problem: Problem, history: History, compile: bool | str, epochs: int) -> EagerLoop:
    """The eager or the native loop, as `compile` asks. The history is told which, and why."""
    if compile != "auto":
        history.compiled, history.compile_reason = bool(compile), f"compile={compile} was given"
        return NativeLoop(problem) if compile else EagerLoop(problem)
    # The job alone decides, never a clock or the cache, so a seeded run repeats bit for bit.
    history.compiled, history.compile_reason = False, "the run is too short to repay compiling"
    if epochs * problem.steps_per_epoch < FEWEST_STEPS:
        return EagerLoop(problem)
    return NativeLoop(problem, history, epochs)


class NativeLoop(EagerLoop):
    """Traces one step and one epoch's bookkeeping. Between calls of `run`, the Values hold the numbers.

    Given a `history`, it compiles only what is pure and repays it, and otherwise says why and runs eagerly.
    """

    def __init__(self, problem: Problem, history: History | None = None, epochs: int = 0) -> None:
        super().__init__(problem)
        self.history, self.epochs = history, epochs
        tables = {"loss": problem.train if problem.exact_loss else None, "val_loss": problem.validation}
        self.measured = {name: table for name, table in tables.items() if table is not None}
        self.measured_later = {
            n: t for n, t in self.measured.items() if t.rows > MEASURED_NATIVELY * problem.block
        }
        self.columns = [name for name in REPORT if problem.hits or name not in RIGHT.values()]
        self.whole = problem.batch_size == problem.train.rows
        self.seconds_at_once = 0.002  # It doubles, so a run that stops early wastes little.
        self.roots = problem.model, problem.loss, problem.optimizer
        self.machine: Any = None
        self.surroundings: Any = None  # watched only if there is a callback to change them
        self.epochs_to_wait = self.epochs_to_repay = 0.0
        self._prepare(careful=False)

    def _prepare(self, careful: bool) -> None:
        if self.history is None:
            return self._compile(careful)
        self.machine = self.surroundings = None
        try:
            self._compile(careful)
        except Exception as error:  # Whatever a trace cannot do, the eager loop can, or has the words for.
            self.history.compile_reason = str(error).rstrip(".")
        self.history.compiled = self.machine is not None
        if self.machine:
            self.history.compile_reason = "the run is long enough to repay compiling"

    def _jobs(self) -> dict[str, tuple[Callable[[Slots], Slots], Slots]]:
        """For each stage: a function from slots to slots, and examples of those that it reads."""
        problem, train = self.problem, self.problem.train
        jobs: dict[str, Any] = {}
        for name, rows in {"step": problem.batch_size, "last_step": problem.last_batch}.items():
            if rows:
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

    def _compile(self, careful: bool) -> None:
        problem, jobs = self.problem, self._jobs()
        written: dict[str, list[Hashable]] = {}

        def traced(name: str) -> Graph:
            function, examples = jobs[name]

            def on_lists(*arguments: Any) -> list[Any]:
                results = function(dict(zip(examples, arguments)))
                written[name] = list(results)
                return list(results.values())

            return trace(on_lists, list(examples.values()), careful, ["the data"] * len(examples))

        def all_traced() -> list[Graph]:
            with problem.training():
                steps = [traced(name) for name in jobs if name != "end"]
            self.epochs_to_repay = calls_to_repay(steps) / problem.steps_per_epoch
            if self.history and self.epochs - self.history.epochs <= self.epochs_to_repay:
                raise TraceError("the run is too short to repay compiling")
            check_llvm()
            return [*steps, traced("end")]

        graphs, _ = pure_traces(all_traced, self.roots, "the training step", strict=self.history is not None)
        self.state, stages = StateSlots(), {}
        for (name, (_, examples)), graph in zip(jobs.items(), graphs):
            stages[name] = Stage.of(self._trimmed(graph), list(examples), written[name], self.state.slot_of)
            if name != "end" and not self.whole:
                stages[name].fed = [(field, name) for field in Table._fields if (field, name) in examples]
        stages["end"].logged = list(self.columns)
        self.machine = EpochMachine(stages, problem.train.rows, problem.batch_size, problem.last_batch)
        self.careful, self.seconds_per_epoch = careful, self.machine.seconds_per_epoch
        self.read, self.assigned = (
            {state: self.state.slot_of(state, x) for stage in stages.values() for state, x in of(stage) if x}
            for of in (lambda stage: stage.graph.captured.items(), lambda stage: stage.graph.assigned.items())
        )
        problem.also_rewind([state for state in self.assigned if not isinstance(state, Grad)])
        for _, examples in jobs.values():
            self._load(examples)
        self._load_data()
        self.surroundings = Surroundings(*self.roots) if problem.has_callback else None

    def _trimmed(self, graph: Graph) -> Graph:
        """Without the gradients, unless a callback may look at them, and the checks that the report makes."""
        params = set(self.problem.optimizer.params)
        if any(state.value in params for state in graph.absent if state in graph.assigned):
            raise TraceError("The optimiser keeps gradients from one step to the next. Pass compile=False.")
        shown = params if self.problem.has_callback else set()
        graph.assigned = {
            s: x for s, x in graph.assigned.items() if not isinstance(s, Grad) or s.value in shown
        }
        spoil_weights = {node for state, node in graph.assigned.items() if state in params}
        for node in reversed(graph.steps):
            if node in spoil_weights and node.op in PASS_NAN_ON:
                spoil_weights.update(node.inputs)
        graph.rare_cases = [
            x for x in graph.rare_cases if not (x.op is ops.not_equal and x.inputs[0] in spoil_weights)
        ]
        if any(isinstance(state, Grad) for state in graph.pruned().captured):
            raise TraceError("The step reads a .grad that is left from before it. Pass compile=False.")
        return graph

    def _step(self, slots: Slots, table: str) -> Slots:
        """One step of `EagerLoop.epoch`."""
        _, loss, right = self.problem.step(_table_in(slots, table))
        parts = {"total": loss.astype(np.float64) * slots["share", table], "total right": right}
        return {name: slots[name] + parts[name] for name in self._no_totals()}

    def _no_totals(self) -> dict[Any, Any]:
        return dict.fromkeys(["total", "total right"] if self.problem.hits else ["total"], np.float64(0))

    def _end(self, slots: Slots) -> Slots:
        """One row of `EagerLoop.run`'s report."""
        now: Slots = {("before", i): raw(p) for i, p in enumerate(self.problem.optimizer.params)}
        report = {"loss": slots["total"], "val_loss": np.float64(np.nan)}
        report |= {"right": slots.get("total right", np.float64(0)), "val_right": np.float64(0)}
        for name in (name for name in self.measured if name not in self.measured_later):
            prediction = self.problem.model((table := _table_in(slots, name)).x)
            report[name] = raw(self.problem.loss_of(prediction, table))
            report[RIGHT[name]] = self.problem.right_in(prediction, table)
        report["change"], report["size"] = movement([slots[name] for name in now], list(now.values()))
        written: Slots = {name: report[name].astype(np.float64) for name in self.columns}
        return written | self._no_totals() | now

    def _at_the_start(self) -> Slots:
        before: Slots = {("before", i): raw(p) for i, p in enumerate(self.problem.optimizer.params)}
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
        if self.measured_later or not self.machine:
            return 1
        most = MOST_ROWS_AT_ONCE // max(self.problem.train.rows, 16)
        return max(1, min(most, int(self.seconds_at_once / self.seconds_per_epoch)))

    def _follow_the_callback(self) -> None:
        """It may have changed what the trace froze. "auto" compiles again once that stays put."""
        if self.epochs_to_wait > 0:
            self.epochs_to_wait -= 1
        elif not self.surroundings.changed():
            if not self.machine:
                self._prepare(self.careful)
        elif self.history is None:
            self._prepare(self.careful)
        else:
            self.machine, self.epochs_to_wait = None, self.epochs_to_repay
            self.surroundings = Surroundings(*self.roots)
            self.history.compiled = False
            self.history.compile_reason = "the callback changes something that the step can reach"

    def run(self, count: int, orders: np.ndarray | None) -> np.ndarray:
        if self.surroundings:
            self._follow_the_callback()
        if not self.machine:
            return super().run(count, orders)
        if self.problem.has_callback:  # It may have refilled the arrays.
            self._load_data()
        self._load(self._at_the_start() | {slot: raw(value) for value, slot in self.read.items()})
        began = time.perf_counter()
        report = self.machine.run(count, orders)
        self.seconds_per_epoch = (time.perf_counter() - began) / count
        self.seconds_at_once = min(2 * self.seconds_at_once, SECONDS_PER_CALL)
        doubted = self.machine.doubted()
        if not self.careful and (doubted or _starts_with_nan(report)):
            self._prepare(careful=True)  # The NaN may be a mere 0 × inf, which the convention makes 0.
            return self.run(count, orders)
        if doubted:
            return super().run(count, orders)  # The data are bad, and Python has the words for it.
        for state, slot in self.assigned.items():
            numbers = np.array(self.machine.slots[slot], order="C")[()]
            assign_grad(state.value, numbers) if isinstance(state, Grad) else assign(state, numbers)
        for name, table in self.measured_later.items():
            report[-1, REPORT.index(name)], right = self.problem.score(table)
            if self.problem.hits:
                report[-1, REPORT.index(RIGHT[name])] = right
        return report


def _starts_with_nan(report: np.ndarray) -> bool:
    """Whether the weights turned NaN without overflowing first, which would be plain divergence."""
    sizes = report[:, REPORT.index("size")]
    return bool(np.isnan(sizes[-1]) and np.isnan(sizes[np.isfinite(sizes).argmin()]))


def _slots_of(name: str, table: Table) -> Slots:
    return {(field, name): column for field, column in table._asdict().items() if column is not None}


def _table_in(slots: Slots, name: str) -> Table:
    return Table(*(slots.get((field, name)) for field in Table._fields))
