"""Random numbers: a NumPy generator for starting weights and shuffling, and streams for dropout's masks."""

import math
import weakref
from typing import Self

import numpy as np

from ..autograd import Value
from ..autograd.base.types import Operand, Shape
from ..autograd.internals.storage import array_of, assign
from ..functions.randomness import uniform
from ..graph.guards.watch import DRAWS, note_effect
from .types import Seed

MAX_START = 2**51  # A stream's counter is a float64, which counts exactly up to four times that.

_default: "np.random.Generator | None" = None  # Made on first use: importing numpy.random takes time.
_seed_offset = 0  # added to the start of each stream that follows `manual_seed`
_streams: "weakref.WeakSet[Stream]" = weakref.WeakSet()


def manual_seed(seed: int) -> None:
    """Seed everything random that is not given an `rng`: new weights, shuffling, and dropout's masks."""
    global _default, _seed_offset
    _default = np.random.default_rng(seed)
    _seed_offset = int(np.random.default_rng(seed).integers(MAX_START))
    for stream in list(_streams):
        if stream.follows_seed:
            stream.restart()


def generator(rng: Seed = None) -> "np.random.Generator":
    """The generator for an `rng` argument: a Generator, a seed, or None for the default one."""
    global _default
    if rng is not None:
        return np.random.default_rng(rng)
    note_effect(DRAWS)
    if _default is None:
        _default = np.random.default_rng()
    return _default


class Stream:
    """A counter-based random generator: its nth number is a hash of n, as in JAX.

    The counter is a Value, so compiled code advances it too, and it is saved and restored with the model.
    """

    follows_seed = False

    def __new__(cls, *args: object) -> Self:
        stream = super().__new__(cls)
        _streams.add(stream)  # Here and not in `__init__`, so that copies follow `manual_seed` too.
        return stream

    def __init__(self, rng: Seed) -> None:
        self.key = int(generator(rng).integers(MAX_START))
        self.counter = Value(0.0, requires_grad=False)
        self.follows_seed = rng is None
        self.restart()

    def restart(self) -> None:
        offset = _seed_offset if self.follows_seed else 0
        assign(self.counter, np.float64((self.key + offset) % MAX_START))

    def uniform(self, shape: Shape) -> Operand:
        """The next numbers, evenly spread over [0, 1)."""
        counter, size = array_of(self.counter), math.prod(shape)
        assign(self.counter, counter + size)
        return uniform(counter + np.arange(size, dtype=float).reshape(shape))
