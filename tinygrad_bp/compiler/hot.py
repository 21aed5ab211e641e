"""Compiling a function of arrays once it is hot: once it has been called a few times for the same job.

Heavy layers and optimisers use this to be fast in a plain loop. Each of them counts its own calls, so which
calls are compiled depends on the program alone, and a seeded run repeats bit for bit.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from ..autograd.base.mode import set_mode

COLD_CALLS = 3
MOST_HOT_JOBS = 4  # for each owner, so that inputs whose shapes keep changing do not keep compiling

Function = Callable[..., Any]


class Job:
    """One kind of call that an owner makes: the same settings, and arrays of the same shapes and dtypes."""

    def __init__(self) -> None:
        self.calls, self.is_hot = 0, False
        self._compiled: dict[Hashable, Function] = {}

    def run(self, name: Hashable, function: Function, *arrays: Any) -> Any:
        """`function(*arrays)`, compiled. All functions with this `name` must compute the same."""
        if name not in self._compiled:
            from .function import Compiled

            self._compiled[name] = Compiled(function)
        with set_mode(jit_disabled=False):  # That setting is for the user's own `jit`.
            return self._compiled[name](*arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, ()


_jobs: dict[int, dict[Hashable, Job]] = {}  # by the owner's id; they go when it does


def count_call(owner: object, key: Hashable) -> Job:
    """Note one more call of the owner's job that has this key. The key must not keep the owner alive."""
    if id(owner) not in _jobs:
        _jobs[id(owner)] = {}
        weakref.finalize(owner, _jobs.pop, id(owner), None)
    jobs = _jobs[id(owner)]
    job = jobs.get(key) or jobs.setdefault(key, Job())
    job.calls += 1
    if job.calls == COLD_CALLS + 1:
        from .machine import can_compile  # Only now, so that importing a layer does not load the compiler.

        job.is_hot = sum(other.is_hot for other in list(jobs.values())) < MOST_HOT_JOBS and can_compile()
    return job
