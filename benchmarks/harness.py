"""What every section shares: timing each contestant in a process of its own, and one row of results.

A contestant's function is sent to its process by name, and its module is imported there.
So sections import the competing libraries inside those functions, never at the top.
"""

import gc
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

OURS = "tinygrad_bp"
RIVALS = {OURS, "torch", "jax", "autograd", "micrograd", "pyrenn"}  # No process may import two of these.
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "PJRT_NPROC": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
}

_processes: dict[tuple[str, bool], ProcessPoolExecutor] = {}


class Task(NamedTuple):
    """`run` is timed. `answer` is called after the first run, for numbers that all contestants must share."""

    run: Callable[[], Any]
    answer: Callable[[], Any] = lambda: None
    steps: int = 1  # in one run; the figure is the time for each


class Contestant:
    """`function(*arguments)`, in a library's own process. The name is "library" or "library, settings"."""

    def __init__(self, name, function, *arguments, one_thread=False):
        self.name = name + ", one thread" * one_thread
        self.function, self.arguments, self.one_thread = function, arguments, one_thread

    def result(self):
        """What the function returns, for a contestant that does its own measuring."""
        return self._call(self.function, *self.arguments)

    def timed(self, cold=False, least=0.03, check=False):
        """The seconds for a step of the Task that the function returns, and the Task's answer."""
        return self._call(_timed, self.function, self.arguments, cold, least, check, fresh=cold)

    def _call(self, *call, fresh=False):
        key = self.name.split(",")[0], self.one_thread
        if fresh and key in _processes:
            _processes.pop(key).shutdown()
        if key not in _processes:
            _processes[key] = ProcessPoolExecutor(1, get_context("spawn"))
        with patch.dict(os.environ, ONE_THREAD if self.one_thread else {}):  # The first call starts it.
            return _processes[key].submit(_alone, *call).result()


def ours(function, *arguments):
    return Contestant(OURS, function, *arguments)


def on_any_threads(name, function, *arguments):
    """A peer with its default number of threads, and with one."""
    return [Contestant(name, function, *arguments, one_thread=one) for one in (False, True)]


def end_processes():
    while _processes:
        _processes.popitem()[1].shutdown()


class Row(NamedTuple):
    """One comparison. Smaller figures are better, so a ratio above 1 is a win."""

    job: str
    ours: float
    peer: str
    theirs: float
    unit: str = "s"
    target: float | None = None  # the least ratio that we aim for
    default: float | None = None  # the peer's figure with its default settings, where others were tried

    @property
    def ratio(self):
        return self.theirs / self.ours

    @property
    def missed(self):
        return self.target is not None and bool(self.ratio < self.target)


def compare(job, us, *peers, target=None, **how):
    """Our time beside the best of a peer's settings. Its defaults come first."""
    our_time, *theirs = race(us, *peers, **how)
    best = int(np.argmin(theirs))
    return Row(job, our_time, peers[best].name, theirs[best], "s", target, theirs[0] if peers[1:] else None)


def race(*contestants, cold=False, least=0.03, turns=2):
    """Each contestant's best seconds, once their answers agree. `cold` times a new process's first run."""
    seconds, answers = zip(*(each.timed(cold, least, check=True) for each in contestants))
    for each, answer in zip(contestants[1:], answers[1:]):
        if answers[0] is not None:
            tolerance = 1e-2 if answers[0].dtype == np.float32 else 1e-7
            close = np.linalg.norm(answer - answers[0]) < tolerance * np.linalg.norm(answers[0])
            assert close and answer.dtype == answers[0].dtype, f"{each.name} computes something else"
    for _ in range(turns - 1):
        seconds = [min(best, each.timed(cold, least)[0]) for best, each in zip(seconds, contestants)]
    return seconds


def flat(arrays):
    return np.concatenate([np.asarray(array).ravel() for array in arrays])


def seconds_for(run, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        result = run()  # noqa: F841 (freeing the last one is not timed)
    return (time.perf_counter() - start) / repeats


def _timed(function, arguments, cold, least, check):
    task = function(*arguments)
    first = seconds_for(task.run)
    answer = task.answer() if check else None
    seconds = first if cold else seconds_for(task.run)
    if not cold and seconds < 4 * least:
        seconds = min(seconds_for(task.run, max(1, round(least / seconds))) for _ in range(3))
    return seconds / task.steps, answer


def _alone(function, *arguments):
    try:
        return function(*arguments)
    finally:
        gc.enable()
        gc.collect()  # The next job must not pay for this one's garbage.
        together = RIVALS & set(sys.modules)
        assert len(together) < 2, f"{together} were imported in one process"
