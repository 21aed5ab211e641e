"""Random numbers: `rand` and its kin, dropout's streams, and a NumPy generator for weights and shuffling."""

import math
import weakref
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np

from ..autograd import Value
from ..autograd.base.types import Operand, Shape
from ..autograd.internals.storage import array_of, assign, snapshot_of, stored_data
from ..functions.randomness import MAX_START, global_counter, restart_global_counter, uniform
from ..graph.guards.watch import DRAWS, note_effect, note_value
from .types import Seed

WIDEST_RANGE = 2**52  # of `randint`: `uniform` gives this many different numbers

_default: "np.random.Generator | None" = None  # Made on first use: importing numpy.random takes time.
_seed_offset = 0  # added to the start of each stream that follows `manual_seed`
# Every stream, and how many copies have been made of it since `manual_seed`.
_streams: "weakref.WeakKeyDictionary[Stream, int]" = weakref.WeakKeyDictionary()


def manual_seed(seed: int) -> None:
    """Seed everything random that is not given an `rng`: weights, shuffling, dropout, `rand` and its kin."""
    global _default, _seed_offset
    note_effect("calls manual_seed")
    _default = np.random.default_rng(seed)
    _seed_offset = int(np.random.default_rng(seed).integers(MAX_START))
    restart_global_counter(_seed_offset)
    for stream in list(_streams):
        _streams[stream] = 0
        if stream.follows_seed:
            stream.restart()


def rand(*shape: int | Sequence[int]) -> Operand:
    """An array of numbers evenly spread over [0, 1). Unlike NumPy's, they are fresh in compiled code too.

    >>> rand(2, 3).shape, rand((2, 3)).shape
    ((2, 3), (2, 3))
    """
    return _draw(_checked_shape("rand", shape))


def randn(*shape: int | Sequence[int]) -> Operand:
    """Like `rand`, from the normal distribution with mean 0 and variance 1."""
    lengths = _checked_shape("randn", shape)
    radius = np.sqrt(-2 * np.log(1 - _draw(lengths)))  # the Box-Muller transform
    return radius * np.cos(2 * np.pi * _draw(lengths))


def randint(low: int, high: int, shape: int | Sequence[int]) -> Operand:
    """Like `rand`, for integers from `low` up to but not including `high`."""
    if not (isinstance(low, Integral) and isinstance(high, Integral)):
        raise TypeError(f"randint needs integers for low and high, not {low!r} and {high!r}.")
    span = int(high) - int(low)
    if not 0 < span <= WIDEST_RANGE:
        raise ValueError(f"randint needs a high above low, by at most 2**52, not low={low} and high={high}.")
    return (_draw(_checked_shape("randint", (shape,))) * span).astype(np.int64) + int(low)


def _checked_shape(name: str, given: tuple[Any, ...]) -> Shape:
    shape = given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given
    if not all(isinstance(length, Integral) and int(length) >= 0 for length in shape):
        raise ValueError(f"{name} needs a shape of integers from 0 up, such as x.shape, not {shape!r}.")
    return tuple(map(int, shape))


def _draw(shape: Shape) -> Operand:
    note_value(global_counter)
    return _next_uniform(global_counter, shape)


def _next_uniform(counter: Value, shape: Shape) -> Operand:
    count, size = array_of(counter), math.prod(shape)
    numbers = uniform(count + np.arange(size, dtype=float).reshape(shape))
    assign(counter, count + size)
    return numbers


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
        _streams[stream] = 0  # Here and not in `__init__`, so that copies follow `manual_seed` too.
        return stream

    def __init__(self, rng: Seed) -> None:
        self.key = int(generator(rng).integers(MAX_START))
        self.counter = Value(0.0, requires_grad=False)
        self.follows_seed = rng is None
        self.restart()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy draws other numbers, as a stack of copied layers needs. A pickle goes on with the same."""
        note_effect(DRAWS)
        _streams[self] = copies = _streams.get(self, 0) + 1
        count = int(snapshot_of(stored_data(self.counter)))
        twin = type(self)(np.random.default_rng([self.key, count, copies]))
        twin.follows_seed = self.follows_seed
        twin.restart()
        return twin

    def restart(self) -> None:
        offset = _seed_offset if self.follows_seed else 0
        assign(self.counter, np.float64((self.key + offset) % MAX_START))

    def uniform(self, shape: Shape) -> Operand:
        """The next numbers, evenly spread over [0, 1)."""
        return _next_uniform(self.counter, shape)
