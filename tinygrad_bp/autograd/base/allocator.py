"""Spares large steps the cost of asking the system for fresh memory. It never changes a result.

glibc maps new pages for each large array, and hands them back when a graph frees all its arrays at once.
After it has freed one larger block, it keeps and reuses memory up to that size instead.
"""

import ctypes
import sys

from numpy import ndarray

LARGE = 128 * 2**10  # bytes; from this size on, glibc starts out by mapping each array
BLOCK_BYTES = 30 * 2**20  # just under the largest block that it learns from

_tuned = sys.platform != "linux"  # Other systems have no glibc.


def tune_allocator(*arrays: object) -> None:
    """Tuning holds for the whole process, so it waits for the first op on a large array."""
    global _tuned
    if not _tuned:
        for x in arrays:
            if type(x) is ndarray and x.nbytes >= LARGE:
                _tuned = True
                return _free_one_block()


def _free_one_block() -> None:
    """Straight through the C library, so that `tracemalloc` does not count it as the program's memory."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.free(ctypes.c_void_p(libc.malloc(BLOCK_BYTES)))
