"""Random numbers for layers. Their state is a Value, so they compile, and are saved and rewound."""

import math
import weakref
from typing import Any

import numpy as np

from ..autograd import Value
from ..autograd.internals.storage import array_of, assign
from ..functions.randomness import uniform
from ..graph.guards.watch import DRAWS, note_effect

STARTS = 2**51  # A float64 counts exactly up to four times that.

_default: "np.random.Generator | None" = None  # Made on first use: importing numpy.random takes time.
_shift = 0  # where the latest seed moves the streams' starts to
_streams: "weakref.WeakSet[Stream]" = weakref.WeakSet()


def manual_seed(seed: int) -> None:
    """Seed everything random that is not given an `rng`: new weights, shuffling, and dropout's masks."""
    global _default, _shift
    _default, _shift = np.random.default_rng(seed), int(np.random.default_rng(seed).integers(STARTS))
    for stream in list(_streams):
        if stream.follows_seed:
            assign(stream.counter, stream.start())


def generator(rng: Any = None) -> "np.random.Generator":
    """The generator for an `rng` argument: a Generator, a seed, or None for the default one."""
    global _default
    if rng is not None:
        return np.random.default_rng(rng)
    note_effect(DRAWS)
    _default = _default or np.random.default_rng()
    return _default


class Stream:
    """An endless row of random numbers, and a counter of how far along it a layer has come."""

    def __new__(cls, *args: Any) -> "Stream":
        stream = super().__new__(cls)
        _streams.add(stream)  # Copies too follow `manual_seed`.
        return stream

    follows_seed = False

    def __init__(self, rng: Any) -> None:
        self.key = int(generator(rng).integers(STARTS))
        self.counter = Value(0.0, requires_grad=False)
        self.follows_seed = rng is None
        assign(self.counter, self.start())

    def start(self) -> np.float64:
        return np.float64((self.key + _shift * self.follows_seed) % STARTS)

    def uniform(self, shape: tuple[int, ...]) -> Any:
        """The next numbers, evenly spread over [0, 1)."""
        counter, size = array_of(self.counter), math.prod(shape)
        assign(self.counter, counter + size)
        return uniform(counter + np.arange(size, dtype=float).reshape(shape))
