"""Sharing a long kernel among threads.

The kernel is cut into parts that write different elements, so the result does not depend on who does which.
The calling thread posts the job and takes parts until none is left. Helpers do the same for as long as the
call lasts, and it is no matter if they come late or never.
"""

import ctypes
import functools
import os
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from .cores import usable_cores

WORTH_SHARING = 100_000  # instructions in a kernel: some tens of microseconds
WORTH_A_TEAM = 1_000_000  # in a call, for which the helpers must be woken
MOST_PARTS = 8

# The board is four words: the parts not yet taken, the parts done, the job, and how to give way to others.
# The first word of the next cache line says whether the call is still running.
BOARD_BYTES, GIVE_WAY, RUNNING = 128, 3, 8
CODE = """
define void @take_parts(ptr %arena, ptr %board) #0 {
entry:
  %done = getelementptr i64, ptr %board, i64 1
  %job = getelementptr i64, ptr %board, i64 2
  br label %look
look:
  %left = load atomic i64, ptr %board acquire, align 8
  %none = icmp eq i64 %left, 0
  br i1 %none, label %rest, label %claim
claim:
  %part = sub i64 %left, 1
  %swap = cmpxchg ptr %board, i64 %left, i64 %part acq_rel acquire
  %ours = extractvalue {i64, i1} %swap, 1
  br i1 %ours, label %work, label %look
work:
  %kernel = load ptr, ptr %job
  call void %kernel(ptr %arena, i64 %part)
  %before = atomicrmw add ptr %done, i64 1 release
  br label %look
rest:
  ret void
}
define void @give_way(ptr %board) #0 {
  %place = getelementptr i64, ptr %board, i64 3
  %function = load ptr, ptr %place
  %ignored = call i32 %function()
  ret void
}
define void @share(ptr %arena, ptr %board, ptr %kernel, i64 %parts) #0 {
entry:
  %done = getelementptr i64, ptr %board, i64 1
  %job = getelementptr i64, ptr %board, i64 2
  store ptr %kernel, ptr %job
  store atomic i64 0, ptr %done monotonic, align 8
  store atomic i64 %parts, ptr %board release, align 8
  call void @take_parts(ptr %arena, ptr %board)
  br label %look
look:
  %finished = load atomic i64, ptr %done acquire, align 8
  %all = icmp eq i64 %finished, %parts
  br i1 %all, label %exit, label %wait
wait:
  call void @give_way(ptr %board)
  br label %look
exit:
  ret void
}
define void @help(ptr %arena, ptr %board) #0 {
entry:
  %flag = getelementptr i64, ptr %board, i64 8
  br label %look
look:
  call void @take_parts(ptr %arena, ptr %board)
  call void @give_way(ptr %board)
  %running = load atomic i64, ptr %flag monotonic, align 8
  %over = icmp eq i64 %running, 0
  br i1 %over, label %exit, label %look
exit:
  ret void
}
"""


def threads() -> int:
    return min(usable_cores(), MOST_PARTS)


class _ThreadPool:
    """Daemon threads. Unlike an executor's, they still take jobs after the main thread has ended."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.size = 0

    def submit(self, job: Callable[[], None], copies: int) -> None:
        # Python may refuse a new thread, as it does during shutdown. The caller then does more of the parts.
        with suppress(RuntimeError):
            while self.size < copies:
                threading.Thread(target=self._serve, name="tinygrad_bp", daemon=True).start()
                self.size += 1
        for _ in range(min(copies, self.size)):
            self.jobs.put(job)

    def _serve(self) -> None:
        while True:
            self.jobs.get()()


@functools.cache
def _pool(process: int) -> _ThreadPool:
    """One for each process, as threads do not survive a fork."""
    return _ThreadPool()


class Team:
    def __init__(self, program: Any, arena: np.ndarray, offset: int) -> None:
        self.program, self.board = program, arena[offset : offset + BOARD_BYTES].view(np.uint64)
        give_way = (
            ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
        )
        self.board[GIVE_WAY] = ctypes.cast(give_way, ctypes.c_void_p).value or 0
        self.native = functools.partial(
            program.function("help", 2), arena.ctypes.data, self.board.ctypes.data
        )
        self.helpers = threads() - 1

    def _help(self) -> None:
        self.native()  # A waiting helper holds this Team, and so keeps the code and the memory alive.

    @contextmanager
    def at_work(self) -> Iterator[None]:
        try:
            self.board[RUNNING] = 1
            _pool(os.getpid()).submit(self._help, self.helpers)
            yield
        finally:
            self.board[RUNNING] = 0
