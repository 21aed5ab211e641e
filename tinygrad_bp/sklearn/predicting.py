"""Running a fitted model on new rows: in Python at first, and compiled once it is asked enough."""

import math
from collections import Counter
from weakref import WeakKeyDictionary

import numpy as np

from .. import nn
from ..autograd import TraceError, no_grad
from ..autograd.internals.storage import array_of
from ..compiler.function import Compiled
from ..compiler.machine import can_compile

ROWS_AT_ONCE = 512  # The arrays of more would not stay in the cache.
BLOCK_SIZES = (1, 32, ROWS_AT_ONCE)  # Compiled code takes a fixed number of rows.
MOST_SMALL_BLOCKS = 8  # More take longer than one block of the next size.
CALLS_TO_REPAY = 64  # on up to ROWS_AT_ONCE rows each: in Python they take about as long as compiling


class Predictor:
    """Compiles its model only when the work so far and at hand, in Python, would take as long as that."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.compiled: Compiled | None = Compiled(model)
        self.calls: Counter[int] = Counter()  # by block size

    def __call__(self, x: np.ndarray) -> np.ndarray:
        size = next((n for n in BLOCK_SIZES if len(x) <= MOST_SMALL_BLOCKS * n), ROWS_AT_ONCE)
        self.calls[size] += math.ceil(len(x) / ROWS_AT_ONCE)
        if self.calls[size] >= CALLS_TO_REPAY and (compiled := self.compiled) and can_compile():
            try:
                return _in_equal_blocks(compiled, x, size)
            except TraceError:  # The user has put in a layer that only Python can run.
                self.compiled = None
        return in_blocks(self.model, x)


# Kept outside the estimators, so that their pickles and copies hold no compiled code.
_predictors: WeakKeyDictionary[object, Predictor] = WeakKeyDictionary()


def predictor_for(estimator: object, model: nn.Module) -> Predictor:
    predictor = _predictors.get(estimator)
    if predictor is None or predictor.model is not model:
        predictor = _predictors[estimator] = Predictor(model)
    return predictor


def in_blocks(model: nn.Module, x: np.ndarray) -> np.ndarray:
    # The last block takes the odd rows too: alone, a single row would be rounded differently.
    blocks = np.split(x, range(ROWS_AT_ONCE, len(x) - ROWS_AT_ONCE, ROWS_AT_ONCE))
    with no_grad():
        return np.concatenate([model(block).data for block in blocks])


def _in_equal_blocks(compiled: Compiled, x: np.ndarray, size: int) -> np.ndarray:
    blocks = [x[start : start + size] for start in range(0, len(x), size)]
    if len(blocks[-1]) < size:
        blocks[-1] = np.resize(blocks[-1], (size, x.shape[1]))  # with its rows repeated
    with no_grad():
        return np.concatenate([array_of(compiled(block)) for block in blocks])[: len(x)]
