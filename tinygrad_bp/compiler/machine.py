"""Compile stages for a processor, keep the code for reuse, and run it on memory of its own."""

import ctypes
import functools
import re
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..autograd.base.allocator import tune_allocator
from ..autograd.base.locks import ForkSafeLock
from ..extras import require
from ..graph.nodes import structure
from .codegen.module import Lowering
from .planning.buffers import CACHE_LINE, round_up
from .planning.fusion import is_number
from .planning.plan import Plan
from .planning.views import base_of, seen_as
from .stage import FAILED_CHECKS, Stage, with_bodies
from .threads import WORTH_A_TEAM, Team

OLDEST_LLVMLITE = [0, 45]
CACHED_EXECUTABLES = 32
SECONDS_PER_INSTRUCTION = 3e-10  # a first guess, good enough to size a slice of work
SECONDS_PER_CALL = 0.05  # Python cannot see Ctrl-C until native code returns

# Every use of llvmlite holds this. A fork in the middle of one would leave llvmlite's own lock shut for good.
_using_llvm = ForkSafeLock(fork_waits=True)


class Target(NamedTuple):
    cpu: str
    features: str
    vector_bytes: int
    accumulators: int  # how many registers a product may fill with sums, leaving room for its operands


@_using_llvm.holding
def check_llvm() -> None:
    """Raise an ImportError unless an llvmlite is installed that can read our code."""
    version = require("llvmlite", "fast", "Compiling").__version__
    if [int(part) for part in re.findall(r"\d+", version)[:2]] < OLDEST_LLVMLITE:
        raise ImportError(
            f"Compiling needs llvmlite {'.'.join(map(str, OLDEST_LLVMLITE))} or later, not {version}: "
            'run pip install ".[fast]" in the tinygrad_bp folder.'
        )


def can_compile() -> bool:
    try:
        check_llvm()
    except ImportError:
        return False
    return True


@functools.cache
def _llvm() -> Any:
    llvm = require("llvmlite.binding", "fast", "Compiling")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@functools.cache
@_using_llvm.holding
def host() -> Target:
    llvm = _llvm()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system; the processor's name implies them.
        features = llvm.FeatureMap()
    vector_bytes = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
    many_registers = vector_bytes == 64 or not llvm.get_process_triple().startswith("x86")
    return Target(llvm.get_host_cpu_name(), features.flatten(), vector_bytes, 20 if many_registers else 12)


class _Keyed:
    """Stages that compare equal when they would compile to the same code."""

    def __init__(self, stages: dict[str, Stage]) -> None:
        self.stages = stages
        self.key = tuple((name, _structure(stage)) for name, stage in stages.items())

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Keyed) and self.key == other.key


def _structure(stage: Stage) -> Hashable:
    graph = replace(stage.graph, arguments=list(stage.reads), captured={}, assigned={})
    graph.outputs = list(stage.writes.values())
    slots = [stage.reads.values(), stage.writes, stage.fed, stage.logged]
    return structure(graph, is_number), *map(tuple, slots)


class Executable:
    """Machine code. It holds no numbers, so any number of Machines can share it."""

    @_using_llvm.holding
    def __init__(self, keyed: _Keyed, target: Target) -> None:
        llvm = _llvm()
        self.plan = Plan(keyed.stages, target.vector_bytes, target.accumulators)
        del keyed.stages  # The cache keeps its key, which must not keep the model alive.
        self.lowering = Lowering(self.plan)
        processor = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=target.cpu, features=target.features, opt=2, jit=True
        )
        # The code is already vectorised and tiled, so LLVM's optimiser would only add compile time.
        context = llvm.create_context()
        self.engine = llvm.create_mcjit_compiler(
            llvm.parse_assembly(self.lowering.text(), context), processor
        )
        self.engine.finalize_object()
        # The garbage collector might free the context first, and the engine would then crash as it closes.
        weakref.finalize(self, _close, self.engine, context).atexit = False

    @_using_llvm.holding
    def function(self, name: str, pointers: int, integers: int = 0) -> Any:
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * pointers, *[ctypes.c_int64] * integers)
        return signature(self.engine.get_function_address(name))


@_using_llvm.holding
def _close(engine: Any, context: Any, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    for handle in (engine, context):
        if is_finalizing():  # llvmlite may be gone already, and so may our globals.
            handle.detach()
        else:
            handle.close()


compiled = functools.lru_cache(CACHED_EXECUTABLES)(Executable)


def _allocate(size: int) -> np.ndarray:
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size]


class Machine:
    """A Program with its memory. Numbers go in and out through `slots`, which are NumPy views of it."""

    def __init__(self, stages: dict[str, Stage]) -> None:
        stages = with_bodies(stages)
        self.program = compiled(_Keyed(stages), host())
        plan, lowering = self.program.plan, self.program.lowering
        arena = _allocate(round_up(max(plan.arena.size, plan.arena.reach), CACHE_LINE))
        tune_allocator(arena)
        self.address, self.nbytes = arena.ctypes.data, arena.nbytes
        self.slots = {name: buffer.view(arena) for name, buffer in plan.slots.items()}
        for name, stage in stages.items():
            for i, node in enumerate(stage.constants()):
                self.slots[name, i][...] = node.data
        self.team = None if lowering.board is None else Team(self.program, arena, lowering.board)
        self.callbacks = []
        tables = dict(lowering.mover.address_tables)
        for offset, (node, buffers) in lowering.products.items():
            a, b, out = (seen_as(x, buffers[base_of(x)].view(arena)) for x in (*node.inputs, node))
            # A partial runs no Python code, in which Ctrl-C would be raised and then lost.
            self.callbacks.append(ctypes.CFUNCTYPE(None)(functools.partial(np.matmul, a, b, out)))
            tables[offset] = np.array([ctypes.cast(self.callbacks[-1], ctypes.c_void_p).value], np.uint64)
        for offset, table in tables.items():
            arena[offset : offset + table.nbytes] = table.view(np.uint8)

    def stage(self, name: str) -> Any:
        """A function that runs one stage. It is valid while this Machine lives."""
        run: Any = functools.partial(self.program.function(name, 1), self.address)
        if self.team and self.program.plan.routines[name].cost > WORTH_A_TEAM:
            run = self.team.at_work()(run)
        return np.errstate(all="ignore")(run) if self.callbacks else run

    def failed_a_check(self) -> bool:
        """Whether an assumption has failed since this was last asked."""
        if not self.slots.get(FAILED_CHECKS):
            return False
        self.slots[FAILED_CHECKS][...] = 0
        return True


class EpochMachine(Machine):
    """Runs the stage "step" on each full batch of the tables, "last_step" on the rest, then "end"."""

    def __init__(self, stages: dict[str, Stage], rows: int, batch: int, rest: int) -> None:
        super().__init__(stages)
        self.fed = stages["step"].fed
        self.rows, self.batch, self.columns = rows, batch, len(stages["end"].logged)
        self.rest = rest
        self.in_order = np.arange(rows, dtype=np.int64)
        self.driver = self.program.function("epochs", 4, 7)
        self.driver = self.team.at_work()(self.driver) if self.team else self.driver
        step, end = (self.program.plan.routines[n].cost * SECONDS_PER_INSTRUCTION for n in ("step", "end"))
        self.seconds_per_epoch = step * rows / batch + end
        self.rows_per_call = batch * max(1, int(SECONDS_PER_CALL / step))

    def feed(self, tables: Sequence[np.ndarray]) -> None:
        """Say where the batches come from."""
        self.tables = [np.ascontiguousarray(t, self.slots[slot].dtype) for t, slot in zip(tables, self.fed)]
        self.pointers = np.array([table.ctypes.data for table in self.tables], np.uintp)

    def run(self, count: int, orders: np.ndarray | None, first_step: int = 0) -> np.ndarray:
        """Run `count` epochs, with the rows in order or as in each of `orders`. Returns what "end" logged.

        A single epoch may begin at a later step.
        """
        if orders is not None:
            orders = np.ascontiguousarray(orders[:count], np.int64)
            if orders.shape != (count, self.rows) or orders.view(np.uint64).max() >= self.rows:
                raise IndexError(f"Each epoch needs an order of the {self.rows} rows.")
        order, order_stride = (self.in_order, 0) if orders is None else (orders, 8 * self.rows)
        log = np.empty((count, self.columns))
        addresses = self.address, self.pointers.ctypes.data, order.ctypes.data, log.ctypes.data
        full = self.rows - self.rest
        stretch = full if count > 1 else self.rows_per_call
        for start in range(first_step * self.batch, full, stretch):
            stop = min(start + stretch, full)
            self.driver(
                *addresses, order_stride, 8 * self.columns, count, start, stop, self.batch, stop == full
            )
        return log
