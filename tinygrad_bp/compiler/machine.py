"""Compile stages with LLVM, and run them.

An `Executable` is machine code with no data in it, so models of the same structure reuse it from a cache.
A `Machine` is an Executable with memory of its own: fill its `slots`, call a stage, and read the slots.
"""

import ctypes
import functools
import re
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ..autograd.base.allocator import tune_allocator
from ..autograd.base.locks import ForkSafeLock
from ..extras import require
from ..graph.nodes import structure
from .codegen.module import ModuleWriter
from .planning.buffers import CACHE_LINE, round_up
from .planning.plan import Plan
from .primitives import is_literal
from .stage import FAILED_CHECKS, Stage, with_loop_bodies
from .threads import MIN_PARALLEL_CALL, JobState

OLDEST_LLVMLITE = [0, 45]
CACHED_EXECUTABLES = 32
SECONDS_PER_INSTRUCTION = 3e-10  # a first guess, good enough to size a slice of work
SECONDS_PER_CALL = 0.05  # Python cannot see Ctrl-C until native code returns

# Every use of llvmlite holds this. A fork in the middle of one would leave llvmlite's own lock held for ever.
_using_llvm = ForkSafeLock(fork_waits=True)


class Target(NamedTuple):
    """A processor to compile for."""

    cpu: str
    features: str
    vector_bytes: int
    accumulators: int  # how many registers a product may fill with sums, leaving room for its operands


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
def _llvm() -> ModuleType:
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


class _CacheKey:
    """Stages that compare equal when they would compile to the same code."""

    def __init__(self, stages: dict[str, Stage]) -> None:
        self.stages = stages
        self.key = tuple((name, _structure(stage)) for name, stage in stages.items())

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CacheKey) and self.key == other.key


def _structure(stage: Stage) -> Hashable:
    """Constant arrays are left out: they are loaded like any slot, so other numbers can reuse the code."""
    inputs, outputs = list(stage.reads), list(stage.writes.values())
    graph = replace(stage.graph, arguments=inputs, outputs=outputs, captured={}, assigned={})
    slots = [stage.reads.values(), stage.writes, stage.fed, stage.logged]
    return structure(graph, is_literal), stage.exits_if is None, *map(tuple, slots)


class Executable:
    def __init__(self, key: _CacheKey, target: Target) -> None:
        self.plan = Plan(key.stages, target.vector_bytes, target.accumulators)
        del key.stages  # The cache keeps its key, which must not keep the model alive.
        self.module = ModuleWriter(self.plan)
        self._compile(target)

    @_using_llvm.holding
    def _compile(self, target: Target) -> None:
        llvm = _llvm()
        processor = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=target.cpu, features=target.features, opt=1, jit=True
        )
        # The code is already vectorised and tiled, so LLVM's optimiser would only add compile time.
        context = llvm.create_context()
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(self.module.text(), context), processor)
        self.engine.finalize_object()
        names = [*self.plan.stages, "epochs", "worker"]  # Found now, so that no Machine waits for LLVM.
        self._addresses = {name: self.engine.get_function_address(name) for name in names}
        # The garbage collector might free the context first, and the engine would then crash as it closes.
        weakref.finalize(self, _close, self.engine, context).atexit = False

    def function(self, name: str, pointers: int, integers: int = 0) -> Callable[..., None]:
        """A compiled function that takes so many pointers, and then so many integers."""
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * pointers, *[ctypes.c_int64] * integers)
        return signature(self._addresses[name])


@_using_llvm.holding
def _close(engine: Any, context: Any, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    for handle in (engine, context):
        if is_finalizing():  # llvmlite may be gone already, and so may our globals.
            handle.detach()
        else:
            handle.close()


compiled = functools.lru_cache(CACHED_EXECUTABLES)(Executable)


def allocate(size: int) -> np.ndarray:
    """Zeroed bytes that start on a cache line."""
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size]


class Machine:
    """Compiled stages with their memory. Numbers go in and out through `slots`, which are views of it."""

    def __init__(self, stages: dict[str, Stage]) -> None:
        stages = with_loop_bodies(stages)
        self.executable = compiled(_CacheKey(stages), host())
        plan, module = self.executable.plan, self.executable.module
        arena = allocate(round_up(max(plan.arena.size, plan.arena.furthest_read), CACHE_LINE))
        tune_allocator(arena)
        self.address, self.nbytes = arena.ctypes.data, arena.nbytes
        self.slots = {name: buffer.view(arena) for name, buffer in plan.slots.items()}
        for name, stage in stages.items():
            for i, node in enumerate(stage.graph.constants):
                self.slots[name, i][...] = node.data
        self.job_state = None
        if module.job_state is not None:
            worker = self.executable.function("worker", pointers=1)
            self.job_state = JobState(
                arena, module.job_state, worker, module.most_chunks, owner=self.executable
            )
        for offset, array in plan.arena.embedded.items():
            arena[offset : offset + array.nbytes] = array.view(np.uint8)

    def stage(self, name: str) -> Callable[[], None]:
        """A function that runs one stage. It is valid while this Machine lives."""
        run: Callable[[], None] = functools.partial(self.executable.function(name, pointers=1), self.address)
        if self.job_state and self.executable.plan.stages[name].cost > MIN_PARALLEL_CALL:
            run = self.job_state.workers_running()(run)
        return run

    def failed_a_check(self) -> bool:
        """Whether a runtime check has failed since this was last asked."""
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
        self.epoch_loop = self.executable.function("epochs", pointers=4, integers=7)
        if self.job_state:
            self.epoch_loop = self.job_state.workers_running()(self.epoch_loop)
        step, end = (self.executable.plan.stages[n].cost * SECONDS_PER_INSTRUCTION for n in ("step", "end"))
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
            # Seen as unsigned, a negative row is too large as well.
            if orders.shape != (count, self.rows) or orders.view(np.uint64).max() >= self.rows:
                raise IndexError(f"Each epoch needs an order of the {self.rows} rows.")
        order, order_stride = (self.in_order, 0) if orders is None else (orders, 8 * self.rows)
        log = np.empty((count, self.columns))
        addresses = self.address, self.pointers.ctypes.data, order.ctypes.data, log.ctypes.data
        strides = order_stride, 8 * self.columns
        full = self.rows - self.rest  # the rows in full batches
        rows_per_call = full if count > 1 else self.rows_per_call
        for start in range(first_step * self.batch, full, rows_per_call):
            stop = min(start + rows_per_call, full)
            self.epoch_loop(*addresses, *strides, count, start, stop, self.batch, stop == full)
        return log
