"""Spares large steps the cost of asking the system for fresh memory. It never changes a result.

glibc maps new pages for each large array, and hands them back when a graph frees all its arrays at once.
After it has freed one larger block, it keeps and reuses memory up to that size instead.
"""

from typing import Any

import numpy as np

MAPPED_BYTES = 128 * 2**10  # from this size on, glibc starts out by mapping each array
BLOCK_BYTES = 30 * 2**20  # just under the largest block that it learns from

_tuned = False


def tune_allocator_if_large(result: np.ndarray, operands: list[Any]) -> None:
    """Tuning holds for the whole process, so it waits for the first op on a large array."""
    global _tuned
    if _tuned:
        return
    for x in (result, *operands):
        if type(x) is np.ndarray and x.nbytes >= MAPPED_BYTES:
            np.empty(BLOCK_BYTES, np.uint8)
            _tuned = True
            return
