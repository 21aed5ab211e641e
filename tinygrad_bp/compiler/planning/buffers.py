"""Where arrays live: all in one block of memory, the arena, at offsets fixed when compiling."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..instructions.elementwise import kind_of
from ..instructions.ir import BYTES

CACHE_LINE = 64


@dataclass(eq=False)
class Buffer:
    """An array's place in the arena.

    It is padded, so that loops may run past the end of an axis in whole vectors and tiles and need no
    code for remainders. Reductions never take in the padding, so what lands there does not matter.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    contiguous: int | None = None  # the axis whose elements are neighbours
    padded: dict[int, int] = field(default_factory=dict)
    offset: int = -1

    @cached_property
    def kind(self) -> str:
        return kind_of(self.dtype)

    def settle(self) -> None:
        """Fall back on NumPy's own order if nothing has asked for another."""
        if self.contiguous is None:
            self.contiguous = max((axis for axis, n in enumerate(self.shape) if n > 1), default=None)

    def pad(self, axis: int, multiple: int) -> None:
        self.padded[axis] = max(self.padded.get(axis, 0), round_up(self.shape[axis], multiple))

    @cached_property
    def layout(self) -> tuple[tuple[int, ...], int]:
        """The strides and the size, in bytes. Final once read."""
        strides, size = [0] * len(self.shape), BYTES[self.kind]
        for axis in sorted(range(len(self.shape)), key=lambda axis: (axis != self.contiguous, -axis)):
            strides[axis] = size
            size *= self.padded.get(axis, self.shape[axis])
            if size % 1024 == 0:
                size += CACHE_LINE  # Rows a power of two apart would fight over the same cache sets.
        return tuple(strides), size

    def view(self, arena: np.ndarray) -> np.ndarray:
        dtype = np.float32 if self.kind == "float" else np.float64
        return np.ndarray(self.shape, dtype, arena, self.offset, self.layout[0])

    @cached_property
    def addresses(self) -> np.ndarray:
        """Each element's offset in the arena."""
        along_axes = (np.arange(n) * stride for n, stride in zip(self.shape, self.layout[0]))
        return np.asarray(sum(np.ix_(*along_axes), self.offset))


class Arena:
    """Hands out offsets, reusing the room of buffers that are no longer read."""

    def __init__(self) -> None:
        self.size = 0
        self.reach = 0  # how far any loop reads, which may be past the last buffer
        self.free: dict[int, list[int]] = {}

    def reserve(self, size: int) -> int:
        if self.free.get(size):
            return self.free[size].pop()
        return self.extend(size)

    def extend(self, size: int) -> int:
        offset = round_up(self.size, CACHE_LINE if size > 8 else 8)
        self.size = offset + size
        return offset

    def release(self, buffer: Buffer) -> None:
        self.free.setdefault(buffer.layout[1], []).append(buffer.offset)


def round_up(n: int, multiple: int) -> int:
    return math.ceil(n / multiple) * multiple
