"""Has anything changed that a trace has frozen: a global rate, a table of data, which layer a model holds?"""

import functools
import gc
import operator
from collections import deque
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

from ..autograd.storage import kept_dtype
from .reach import SCALARS, Reach

CONTAINERS = (dict, list, set, deque)
COPIED_UP_TO = 4096  # bytes; a larger array is compared where it lies

_is_trained = operator.attrgetter("requires_grad")


class Surroundings(Reach):
    """A snapshot of what can be reached from some objects, apart from the numbers in Values."""

    def __init__(self, *roots: Any) -> None:
        super().__init__(*roots)
        self.memory = [*map(_array_watcher, self.arrays)]  # Each says whether its memory is as it was.
        self.memory += [functools.partial(_holds_bytes, x, memoryview(x).tobytes()) for x in self.buffers]
        self.containers = [x for x in self.holders if isinstance(x, CONTAINERS)]
        self.keyed = [x for x in self.containers if isinstance(x, dict) and id(x) not in self.attributes]
        self.then, self.lengths = self._references(), list(map(len, self.containers))

    def changed(self) -> bool:
        now = self._references()
        if len(now) != len(self.then) or list(map(len, self.containers)) != self.lengths:
            return True
        if any(map(operator.is_not, now, self.then)) and not all(map(is_same, now, self.then)):
            return True
        return not all(map(operator.call, self.memory))

    def _references(self) -> list[Any]:
        found = gc.get_referents(*self.holders)
        found += map(dict.get, self.spaces, self.names)
        found += chain.from_iterable(self.keyed)  # The collector passes over keys that are text.
        found += map(_is_trained, self.values)
        found += map(kept_dtype, self.values)
        return found


def is_same(a: Any, b: Any) -> bool:
    """Whether two references are to one object, or to numbers or texts that nothing could tell apart."""
    return a is b or (type(a) is type(b) and issubclass(type(a), SCALARS) and repr(a) == repr(b))


def _holds_bytes(buffer: Any, then: bytes) -> bool:
    with memoryview(buffer) as view:
        return view.nbytes == len(then) and then.startswith(view if view.c_contiguous else view.tobytes())


def _array_watcher(array: np.ndarray) -> Callable[[], bool]:
    """A function that says whether an array is as it is now."""
    form, lineage = (array.shape, array.dtype), [array]
    while isinstance(lineage[-1].base, np.ndarray):
        lineage.append(lineage[-1].base)
    if _is_frozen(lineage):
        return lambda: _is_frozen(lineage)
    block = next((np.asarray(x) for x in lineage if x.flags.forc), None)
    if array.nbytes <= COPIED_UP_TO or block is None or array.dtype.hasobject:
        then = np.ndarray.tobytes(array)
        return lambda: (array.shape, array.dtype) == form and np.ndarray.tobytes(array) == then
    memory = block.reshape(-1, order="A").view(np.uint8)
    copy = memory.tobytes()
    return lambda: (array.shape, array.dtype) == form and copy.startswith(memory.data)


def _is_frozen(lineage: list[np.ndarray]) -> bool:
    """Whether neither an array nor those that it is a view of, nor their owner, can be written to."""
    owner: Any = lineage[-1].base
    if any(array.flags.writeable for array in lineage):
        return False
    try:
        return owner is None or memoryview(owner).readonly
    except TypeError:
        return False
