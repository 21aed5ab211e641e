"""Memory layout. All arrays lie in one allocation, the arena, at offsets that are fixed when compiling."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ...autograd.base.types import DType, Shape
from ...graph.nodes import Node
from ..instructions.ir import BYTES, lane_type_of

CACHE_LINE = 64


@dataclass(eq=False)
class Buffer:
    """An array's place in the arena. Its layout is final once `strides` or `nbytes` has been read.

    It is padded, so that loops may run past the end of an axis in whole vectors and tiles and need no
    code for remainders. Reductions skip the padding, so what lands there does not matter.
    """

    shape: Shape
    dtype: DType
    contiguous: int | None = None  # the axis whose elements are neighbours; the others are in C order
    padded: dict[int, int] = field(default_factory=dict)  # axis -> its length with padding
    offset: int = -1  # until it is placed

    @cached_property
    def lane_type(self) -> str:
        return lane_type_of(self.dtype)

    def default_to_c_order(self) -> None:
        if self.contiguous is None:
            self.contiguous = max((axis for axis, n in enumerate(self.shape) if n > 1), default=None)

    def pad(self, axis: int, multiple: int) -> None:
        self.padded[axis] = max(self.padded.get(axis, 0), round_up(self.shape[axis], multiple))

    @cached_property
    def _layout(self) -> tuple[tuple[int, ...], int]:
        strides, size = [0] * len(self.shape), BYTES[self.lane_type]
        for axis in sorted(range(len(self.shape)), key=lambda axis: (axis != self.contiguous, -axis)):
            strides[axis] = size
            size *= self.padded.get(axis, self.shape[axis])
            if size % 1024 == 0:
                size += CACHE_LINE  # Rows a power of two apart would compete for the same cache sets.
        return tuple(strides), size

    @property
    def strides(self) -> tuple[int, ...]:
        return self._layout[0]

    @property
    def nbytes(self) -> int:
        return self._layout[1]

    def view(self, arena: np.ndarray) -> np.ndarray:
        dtype = np.float32 if self.lane_type == "float" else np.float64
        return np.ndarray(self.shape, dtype, arena, self.offset, self.strides)

    @cached_property
    def addresses(self) -> np.ndarray:
        """Each element's offset in the arena."""
        along_axes = (np.arange(n) * stride for n, stride in zip(self.shape, self.strides))
        return np.asarray(sum(np.ix_(*along_axes), self.offset))


Buffers = dict[Node, Buffer]


class Arena:
    """Hands out offsets, and reuses those of buffers that are no longer read."""

    def __init__(self) -> None:
        self.size = 0
        self.furthest_read = 0  # A whole vector or tile may read past the last buffer.
        self.free: dict[int, list[int]] = {}  # size -> offsets
        self.embedded: dict[int, np.ndarray] = {}  # offset -> an array to copy there before the first run

    def place(self, buffer: Buffer) -> None:
        free = self.free.get(buffer.nbytes)
        buffer.offset = free.pop() if free else self.extend(buffer.nbytes)

    def release(self, buffer: Buffer) -> None:
        self.free.setdefault(buffer.nbytes, []).append(buffer.offset)

    def extend(self, size: int) -> int:
        """The offset of `size` new bytes."""
        offset = round_up(self.size, CACHE_LINE if size > 8 else 8)
        self.size = offset + size
        return offset

    def embed(self, array: np.ndarray) -> int:
        """The offset at which the code will find a copy of `array`."""
        offset = self.extend(array.nbytes)
        self.embedded[offset] = array
        return offset


def round_up(n: int, multiple: int) -> int:
    return math.ceil(n / multiple) * multiple
