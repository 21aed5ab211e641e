"""Random numbers as a pure function of a counter, so that eager and compiled code draw the same ones."""

import os
import random
import threading

import numpy as np

from ..autograd import Value
from ..autograd.base.types import Operand
from ..autograd.op import Op

MAX_START = 2**51  # A counter is a float64, which counts exactly up to four times that.
ONE = 0x3FF0000000000000  # the bits of 1.0


def scrambled(bits: Operand) -> Operand:
    """From any 64-bit integer, the bits of a float in [1, 2). The steps are those of SplitMix64."""

    def folded(z: Operand, shift: int) -> Operand:
        return z ^ ((z >> shift) & (2 ** (64 - shift) - 1))

    z = bits * (0x9E3779B97F4A7C15 - 2**64)
    z = folded(z, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    z = folded(z, 27) * (0x94D049BB133111EB - 2**64)
    return ((folded(z, 31) >> 12) & (2**52 - 1)) | ONE


@np.errstate(over="ignore")
def _uniform(counter: Operand) -> Operand:
    return scrambled(np.asarray(counter, np.float64).view(np.int64)).view(np.float64) - 1


uniform = Op("uniform", _uniform, None)


class _PerThread(threading.local):
    def __init__(self, starts: random.Random) -> None:  # Python calls this in each thread, on first use.
        self.count = np.float64(starts.randrange(MAX_START))


_threads, _is_seeded = _PerThread(random.SystemRandom()), False


class _ThreadCounter(Value):
    """It holds another number in each thread, so threads need no lock and never draw the same numbers."""

    __slots__ = ()

    @property
    def _data(self) -> Operand:
        return _threads.count

    @_data.setter
    def _data(self, count: Operand) -> None:
        _threads.count = count


# How far `rand`, `randn` and `randint` have come.
global_counter = _ThreadCounter(_threads.count, requires_grad=False)


def restart_global_counter(seed: int | None) -> None:
    """Give this thread a new start, and then each other one as it next uses the counter."""
    global _threads, _is_seeded
    _threads, _is_seeded = _PerThread(random.Random(seed)), seed is not None


def _after_fork() -> None:
    if not _is_seeded:
        restart_global_counter(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
