"""How many rows a model is given at once: in a step, and when it is only measured."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ..autograd import no_grad
from ..autograd.base.types import Operand
from ..autograd.internals.storage import array_of
from ..autograd.internals.traversal import ancestors
from ..autograd.value import leaf
from ..graph.guards.state import Guards
from ..graph.guards.watch import Watch
from ..graph.rows.independence import independent_rows
from ..nn.module import Module
from ..nn.normalisation import BatchNorm

ROWS_AT_ONCE = 4096
FEWEST_ROWS_AT_ONCE = 64
NUMBERS_AT_ONCE = 2**22  # in any one array


def holds_a(kind: type, model: object) -> bool:
    return isinstance(model, Module) and any(isinstance(m, kind) for _, m in model.named_modules())


def batch_sizes(model: object, rows: int, wanted: int | None) -> tuple[int, int]:
    """The rows of a full batch, and of an odd last one, or 0."""
    size = min(wanted or rows, rows)
    if rows % size == 1 and holds_a(BatchNorm, model):  # One row has no variance, so it joins the others.
        return (rows, 0) if rows == size + 1 else (size, size + 1)
    return size, rows % size


class Blocks:
    """Runs a model on a block of rows at a time, where it treats rows apart, so that memory stays bounded."""

    def __init__(self, model: Callable[..., Any], x: np.ndarray) -> None:
        self.model, self.size = model, ROWS_AT_ONCE
        self._rows_at_once: dict[tuple[int, bool], int] = {}  # by the table's length, and the model's mode
        if len(x) > FEWEST_ROWS_AT_ONCE and (x.ndim > 2 or x.dtype.kind != "f"):
            # Images and tokens grow into large arrays, so their blocks have fewer rows.
            with suppress(Exception):  # A real fault shows when the model runs on all the rows.
                fitting = NUMBERS_AT_ONCE // _numbers_per_row(model, x)
                self.size = int(np.clip(fitting, FEWEST_ROWS_AT_ONCE, ROWS_AT_ONCE))

    def rows_at_once(self, x: np.ndarray) -> int:
        """All rows, unless there are many and the model, in the mode that it is in, treats each apart."""
        key = len(x), getattr(self.model, "training", False)
        if key not in self._rows_at_once:
            self._rows_at_once[key] = len(x)
            with suppress(Exception):  # What a trace cannot follow may mix the rows.
                if len(x) > self.size and independent_rows(_safe_to_trace(self.model, x), x, self.size):
                    self._rows_at_once[key] = self.size
        return self._rows_at_once[key]

    @no_grad()
    def predict(self, forward: Callable[..., Any], x: np.ndarray) -> Operand:
        rows = self.rows_at_once(x)
        if rows == len(x):
            return forward(x)
        parts = [array_of(forward(x[start : start + rows])) for start in range(0, len(x), rows)]
        return leaf(np.concatenate(parts), False)

    def stride_for_scores(self, x: np.ndarray) -> int:
        """1 if the outputs for all of `x` fit in memory; otherwise n, where those of every nth row do."""
        if self.rows_at_once(x) == len(x):
            return 1
        return np.size(self.predict(self.model, x[:1])) * len(x) // NUMBERS_AT_ONCE + 1


def _numbers_per_row(model: Callable[..., Any], x: np.ndarray) -> int:
    """In the input, or in the largest array that the model makes from it."""
    return max(x[0].size, *(node.size // 2 for node in ancestors(model(x[:2])) if node.op))


def _safe_to_trace(model: Callable[[Any], Any], x: np.ndarray) -> Callable[[Any], Any]:
    """The model, if a real call changes nothing; or a copy, if it changes only the model's own attributes."""

    def watched() -> Watch:
        watch = Watch(model)
        with no_grad(), watch.guards.values_put_back():
            watch.run(lambda: model(x[:2]))
        return watch

    watch = watched()
    if not (watch.effects or watch.output):
        return model
    own = Guards(model)
    own.open([model])
    watch = watched()
    if watch.output or len(watch.effects) > len(set(watch.guards.changes()) & set(own.changes())):
        raise ValueError("Tracing the model would change something outside it.")
    return copy.deepcopy(model)
