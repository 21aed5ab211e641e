"""Spares large steps the cost of asking the system for fresh memory. It never changes a result.

glibc maps new pages for each large array, and hands them back when a graph frees all its arrays at once.
After it has freed one larger block, it keeps and reuses memory up to that size instead.
"""

import numpy as np
from numpy import ndarray

LARGE = 128 * 2**10  # bytes; from this size on, glibc starts out by mapping each array
BLOCK_BYTES = 30 * 2**20  # just under the largest block that it learns from

_tuned = False


def tune_allocator(*arrays: object) -> None:
    """Tuning holds for the whole process, so it waits for the first op on a large array."""
    global _tuned
    if not _tuned:
        for x in arrays:
            if type(x) is ndarray and x.nbytes >= LARGE:
                np.empty(BLOCK_BYTES, np.uint8)
                _tuned = True
