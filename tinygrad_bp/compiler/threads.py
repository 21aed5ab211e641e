"""Run a long kernel on several threads.

The kernel is split into chunks that write different elements, so the result does not depend on which thread
runs which. The calling thread publishes the job in the job state, and runs chunks until none is left. The
pool's workers do the same for as long as the compiled call lasts. If they start late or never, the caller
runs more chunks itself. The caller claims chunks from the front and the workers from the back, so that from
kernel to kernel a core tends to get the rows that are in its cache.
"""

import ctypes
import functools
import os
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np

from .cores import usable_cores

MIN_PARALLEL_KERNEL = 100_000  # instructions: some tens of microseconds
MIN_PARALLEL_CALL = 1_000_000  # instructions in a whole call, to be worth waking the workers
FEW_CHUNKS, MOST_CHUNKS = 8, 64
TRIPS_PER_CHUNK = 16  # enough to reuse one operand of a product, while the other's rows stay in the cache

# The job state is 64-bit words in the arena:
#   0: the chunks not yet claimed: the first in the high half, and how many in the low half
#   1: the chunks done   2: the kernel   3: the system's thread-yield function   4: the kernel's argument
#   8, in the next cache line: whether the compiled call is still running
JOB_STATE_BYTES, YIELD_WORD, RUNNING_WORD = 128, 3, 8
RUNTIME = """
define void @run_chunks(ptr %state, i1 %from_front) #0 {
entry:
  %done = getelementptr i64, ptr %state, i64 1
  %job = getelementptr i64, ptr %state, i64 2
  br label %poll
poll:
  %range = load atomic i64, ptr %state acquire, align 8
  %left = and i64 %range, 4294967295
  %none = icmp eq i64 %left, 0
  br i1 %none, label %exit, label %claim
claim:
  %first = lshr i64 %range, 32
  %end = add i64 %first, %left
  %last = sub i64 %end, 1
  %chunk = select i1 %from_front, i64 %first, i64 %last
  %change = select i1 %from_front, i64 4294967295, i64 -1
  %rest = add i64 %range, %change
  %swap = cmpxchg ptr %state, i64 %range, i64 %rest acq_rel acquire
  %ours = extractvalue {i64, i1} %swap, 1
  br i1 %ours, label %work, label %poll
work:
  %kernel = load ptr, ptr %job
  %place = getelementptr i64, ptr %state, i64 4
  %argument = load ptr, ptr %place
  call void %kernel(ptr %argument, i64 %chunk)
  %before = atomicrmw add ptr %done, i64 1 release
  br label %poll
exit:
  ret void
}
define void @yield(ptr %state) #0 {
  %place = getelementptr i64, ptr %state, i64 3
  %function = load ptr, ptr %place
  %ignored = call i32 %function()
  ret void
}
define void @parallel_for(ptr %argument, ptr %state, ptr %kernel, i64 %chunks) #0 {
entry:
  %done = getelementptr i64, ptr %state, i64 1
  %job = getelementptr i64, ptr %state, i64 2
  %place = getelementptr i64, ptr %state, i64 4
  store ptr %kernel, ptr %job
  store ptr %argument, ptr %place
  store atomic i64 0, ptr %done monotonic, align 8
  store atomic i64 %chunks, ptr %state release, align 8
  call void @run_chunks(ptr %state, i1 true)
  br label %poll
poll:
  %finished = load atomic i64, ptr %done acquire, align 8
  %all = icmp eq i64 %finished, %chunks
  br i1 %all, label %exit, label %wait
wait:
  call void @yield(ptr %state)
  br label %poll
exit:
  ret void
}
define void @worker(ptr %state) #0 {
entry:
  %flag = getelementptr i64, ptr %state, i64 8
  br label %poll
poll:
  call void @run_chunks(ptr %state, i1 false)
  call void @yield(ptr %state)
  %running = load atomic i64, ptr %flag monotonic, align 8
  %over = icmp eq i64 %running, 0
  br i1 %over, label %exit, label %poll
exit:
  ret void
}
"""


def chunk_count(trips: int, cost: float) -> int:
    """Into how many chunks to split a loop of so many trips, in a kernel of this cost."""
    many = min(trips // TRIPS_PER_CHUNK, int(cost // MIN_PARALLEL_KERNEL), MOST_CHUNKS)
    return max(min(trips, FEW_CHUNKS), many)


class _ThreadPool:
    """Daemon threads. Unlike an executor's, they still take jobs after the main thread has ended."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.size = 0

    def submit(self, job: Callable[[], None], copies: int) -> None:
        # Python may refuse a new thread, as it does during shutdown. The caller then runs more chunks.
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


class JobState:
    """Python's side of a Machine's job state. `worker` is the compiled @worker, whose code `owner` holds."""

    def __init__(
        self, arena: np.ndarray, offset: int, worker: Callable[..., None], chunks: int, owner: object
    ) -> None:
        self.worker, self.owner = worker, owner
        self.words = arena[offset : offset + JOB_STATE_BYTES].view(np.uint64)
        yield_ = ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
        self.words[YIELD_WORD] = ctypes.cast(yield_, ctypes.c_void_p).value or 0
        self.address = self.words.ctypes.data
        self.workers = min(usable_cores(), chunks) - 1

    def _work(self) -> None:
        self.worker(self.address)  # A late worker holds `self`, and so keeps the code and the arena alive.

    @contextmanager
    def workers_running(self) -> Iterator[None]:
        try:
            self.words[RUNNING_WORD] = 1
            _pool(os.getpid()).submit(self._work, self.workers)
            yield
        finally:
            self.words[RUNNING_WORD] = 0
