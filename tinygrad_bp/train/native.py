"""The training loop as machine code, and when it is worth it."""

import importlib.util
import math
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .. import optim
from ..autograd import TraceError, Value
from ..autograd.backward import propagate
from ..autograd.graph import ancestors
from ..autograd.value import assign, seed_for
from ..compiler.fuse import has_lowering
from ..compiler.machine import SECONDS_PER_CALL, EpochMachine
from ..compiler.plan import Stage
from ..graph.surroundings import Surroundings
from ..graph.trace import trace
from ..nn import Module
from ..nn.losses import LOSSES
from ..optim.optimizer import GradientOptimizer
from .data import Table
from .eager import EagerLoop
from .history import History
from .problem import Problem, foreign_part, movement

MEASURED_NATIVELY = 16384  # rows; a longer table is measured between epochs, a block at a time
MOST_ROWS_AT_ONCE = 2**17  # bounds the memory of the row orders and the log
REPORT = ["loss", "val_loss", "change", "size"]

Slots = dict[Hashable, Any]


def first_order_loop(problem: Problem, history: History, compile: bool | str, epochs: int) -> EagerLoop:
    """The eager or the native loop, as `compile` asks. The history is told which, and why."""
    if compile == "auto":
        history.compiled, history.compile_reason = _auto(problem, epochs)
    else:
        history.compiled, history.compile_reason = bool(compile), f"compile={compile} was given"
    return NativeLoop(problem) if history.compiled else EagerLoop(problem)


def can_compile() -> bool:
    return importlib.util.find_spec("llvmlite") is not None


def _auto(problem: Problem, epochs: int) -> tuple[bool, str]:
    """Decide from the job alone, never from a clock or the cache, so a seeded run repeats bit for bit."""
    foreign = [foreign_part(problem.model), None if problem.loss in LOSSES else problem.loss]
    if type(problem.optimizer) not in (optim.SGD, optim.Adam) or "step" in vars(problem.optimizer):
        foreign.append(problem.optimizer)
    for part in foreign:
        if part is not None:
            name = getattr(part, "__name__", type(part).__name__)
            return False, f"{name} may have Python side effects; pass compile=True if it has none"
    if _microseconds_saved(problem) * epochs < _microseconds_to_compile(problem):
        return False, "the run is too short to repay compiling"
    if not can_compile():
        return False, 'llvmlite is not installed; pip install ".[fast]" brings it'
    return True, "the run is long enough to repay compiling"


def _microseconds_saved(problem: Problem) -> float:
    """Per epoch: Python's time for each array, and NumPy's extra passes over parameters and activations."""
    params, steps = problem.optimizer.params, math.ceil(problem.train.rows / problem.batch_size)
    passes = 3 if isinstance(problem.optimizer, optim.Adam) else 1
    per_step = sum(4 + 2 * passes + p.size * passes * 4e-4 for p in params)
    per_row = sum(p.shape[0] * 2e-3 for p in params if p.ndim == 2)
    return 20 + steps * per_step + problem.train.rows * per_row


def _microseconds_to_compile(problem: Problem) -> float:
    """LLVM's time for each stage, and tracing it, which costs about three eager steps."""
    params, stages = problem.optimizer.params, 1 + bool(problem.train.rows % problem.batch_size)
    tracing = sum(p.size for p in params) * (1e-2 + problem.batch_size * 1e-4)
    return 10_000 + stages * (6_000 * len(params) + tracing)


class NativeLoop(EagerLoop):
    """Traces one step and one epoch's bookkeeping. Between calls of `run`, the model holds the numbers."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        optimizer: Any = problem.optimizer
        if getattr(optimizer.step, "__func__", None) is not GradientOptimizer.step:
            raise TraceError(f"{type(optimizer).__name__} has a step() of its own. Pass compile=False.")
        self.optimizer: GradientOptimizer = optimizer
        tables = {"loss": problem.train if problem.exact_loss else None, "val_loss": problem.validation}
        self.measured = {name: table for name, table in tables.items() if table is not None}
        self.measured_later = {n: t for n, t in self.measured.items() if t.rows > MEASURED_NATIVELY}
        self.seconds_at_once = 0.002  # It doubles, so a run that stops early wastes little.
        self._compile(careful=False)

    def _structure(self) -> Any:
        """What a callback might change that the code depends on."""
        switches = {
            name: setting for name, setting in vars(self.optimizer).items() if isinstance(setting, bool)
        }
        return list(self.optimizer.rates()), switches, [p.requires_grad for p in self.optimizer.params]

    def _compile(self, careful: bool) -> None:
        problem, train = self.problem, self.problem.train
        self.careful, self.structure = careful, self._structure()
        self.values = {p: i for i, p in enumerate(self.optimizer.params)}  # and any others that are read
        whole, rest = problem.batch_size == train.rows, train.rows % problem.batch_size
        fixed: Slots = {}
        stages = {}
        for name, rows in {"step": problem.batch_size, "last_step": rest}.items():
            if rows:
                table = "loss" if whole else name
                batch = _slots_of(table, train.take(slice(rows)))
                share = {("share", table): np.float64(problem.share_of_epoch(rows))}
                stages[name] = self._stage(self._step, table, batch | share)
                stages[name].fed = [] if whole else list(batch)
                fixed |= share | batch
        tables: Slots = {}
        for name, rows_to_measure in self.measured.items():
            tables |= {} if name in self.measured_later else _slots_of(name, rows_to_measure)
        stages["end"] = self._stage(self._end, "", tables)
        stages["end"].logged = list(REPORT)
        columns = [column for column in train if column is not None]
        self.machine = EpochMachine(stages, columns, train.rows, problem.batch_size)
        self.trained = [(p, i) for p, i in self.values.items() if i in stages["step"].writes]
        self.seconds_per_epoch = self.machine.seconds_per_epoch
        self._load(fixed | tables)
        self.surroundings = Surroundings(problem.model, problem.loss)

    def _stage(self, function: Callable[[Slots, str], Slots], table: str, examples: Slots) -> Stage:
        examples = self._carried() | examples
        writes: list[Hashable] = []

        def on_lists(*arguments: Value) -> list[Any]:
            written = function(dict(zip(examples, arguments)), table)
            writes.extend(written)
            return list(written.values())

        with _no_running_state(self.problem.model):
            graph = trace(on_lists, list(examples.values()), has_lowering, self.careful)
        captured = [self.values.setdefault(value, len(self.values)) for value in graph.captured]
        return Stage(graph, [*examples, *captured], writes)

    def _carried(self) -> Slots:
        """The numbers that each run starts from, apart from the Values themselves."""
        slots: Slots = {"total": np.float64(0)}
        rates = self.optimizer.rates()
        for i, p in enumerate(self.optimizer.params):
            slots["before", i] = p._data
            slots |= {("state", i, j): part for j, part in enumerate(self.optimizer.state_of(p))}
            slots |= {(name, p.dtype): p.dtype.type(rate) for name, rate in rates.items()}
        return slots

    def _step(self, slots: Slots, table: str) -> Slots:
        """One step of `EagerLoop.epoch`, from slots to slots."""
        loss = self.problem.batch_loss(_table_in(slots, table))
        if not loss.requires_grad:
            loss.backward()  # for its error
        gradients = propagate(loss, seed_for(loss), as_graph=True)
        written: Slots = {"total": slots["total"] + loss.astype(np.float64) * slots["share", table]}
        for i, p in enumerate(self.optimizer.params):
            if p in gradients:
                names = [("state", i, j) for j in range(len(self.optimizer.state_of(p)))]
                rates = {name: slots[name, p.dtype] for name in self.optimizer.rates()}
                new, state = self.optimizer.update(p, gradients[p], tuple(slots[n] for n in names), rates)
                written[i] = new
                written.update(zip(names, state))
        return written

    def _end(self, slots: Slots, _: str) -> Slots:
        """One row of `EagerLoop.run`'s report."""
        before: Slots = {("before", i): p for i, p in enumerate(self.optimizer.params)}
        report = {"loss": slots["total"], "val_loss": np.float64(np.nan)}
        for name in self.measured:
            if name not in self.measured_later:
                report[name] = self.problem.table_loss(_table_in(slots, name))
        report["change"], report["size"] = movement([slots[name] for name in before], self.optimizer.params)
        written: Slots = {name: report[name].astype(np.float64) for name in REPORT}
        written["total"] = np.float64(0)
        return written | before

    def _load(self, slots: Slots) -> None:
        for name, numbers in slots.items():
            self.machine.slots[name][...] = numbers

    def epochs_at_once(self) -> int:
        if self.measured_later:
            return 1
        most = MOST_ROWS_AT_ONCE // max(self.problem.train.rows, 16)
        return max(1, min(most, int(self.seconds_at_once / self.seconds_per_epoch)))

    def run(self, count: int, orders: np.ndarray | None) -> np.ndarray:
        if self._structure() != self.structure or self.surroundings.changed():  # by a callback
            self._compile(self.careful)
        self._load(
            self._carried() | {i: value._data for value, i in self.values.items() if i in self.machine.slots}
        )
        began = time.perf_counter()
        report = self.machine.run(count, orders)
        self.seconds_per_epoch = (time.perf_counter() - began) / count
        self.seconds_at_once = min(2 * self.seconds_at_once, SECONDS_PER_CALL)
        doubted = self.machine.doubted()
        if not self.careful and (doubted or _starts_with_nan(report)):
            self._compile(careful=True)  # The NaN may be a mere 0 × inf, which the convention makes 0.
            return self.run(count, orders)
        if doubted:
            return super().run(count, orders)  # The data are bad, and Python has the words for it.
        slots = self.machine.slots
        for p, i in self.trained:
            assign(p, np.array(slots[i], order="C")[()])
            parts = range(len(self.optimizer.state_of(p)))
            self.optimizer.state[p] = tuple(np.array(slots["state", i, j], order="C")[()] for j in parts)
        for name, table in self.measured_later.items():
            report[-1, REPORT.index(name)] = self.problem.measure(table)
        return report


@contextmanager
def _no_running_state(model: Any) -> Iterator[None]:
    """Refuse a model that updates a Value from call to call, as a running mean does: a trace runs once."""
    modules = [vars(module) for _, module in model.named_modules()] if isinstance(model, Module) else []
    before = [dict(attributes) for attributes in modules]
    try:
        yield
    finally:
        rebound = [
            (attributes, name, old, attributes[name])
            for attributes, then in zip(modules, before)
            for name, old in then.items()
            if isinstance(attributes.get(name), Value) and attributes[name] is not old
        ]
        for attributes, name, old, _ in rebound:
            attributes[name] = old
    for _, name, old, new in rebound:
        if isinstance(old, Value) and old in set(ancestors(new)):
            raise TraceError(
                f"The model updates its {name} in forward(), which cannot be compiled. Pass compile=False."
            )


def _starts_with_nan(report: np.ndarray) -> bool:
    """Whether the weights turned NaN without overflowing first, which would be plain divergence."""
    sizes = report[:, REPORT.index("size")]
    return bool(np.isnan(sizes[-1]) and np.isnan(sizes[np.isfinite(sizes).argmin()]))


def _slots_of(name: str, table: Table) -> Slots:
    return {(field, name): column for field, column in table._asdict().items() if column is not None}


def _table_in(slots: Slots, name: str) -> Table:
    return Table(*(slots.get((field, name)) for field in Table._fields))
