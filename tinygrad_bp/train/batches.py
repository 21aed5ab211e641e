"""How many rows a model is given at once: in a step, and when it is only measured."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ..autograd import no_grad
from ..graph.guards.state import Guards
from ..graph.guards.watch import Watch
from ..graph.rows.independence import for_any_rows, independent_rows, with_row_count
from ..graph.rows.rules import Rows, has_row_rule
from ..nn.module import Module
from ..nn.normalisation import BatchNorm

ROWS_AT_ONCE = 4096
FEWEST_ROWS_AT_ONCE = 64
NUMBERS_AT_ONCE = 2**22  # in any one array


def holds_a(kind: type, model: Any) -> bool:
    return isinstance(model, Module) and any(isinstance(m, kind) for _, m in model.named_modules())


def batch_sizes(model: Any, rows: int, wanted: int | None) -> tuple[int, int]:
    """The rows of a full batch, and of an odd last one, or 0."""
    size = min(wanted or rows, rows)
    if rows % size == 1 and holds_a(BatchNorm, model):  # One row has no variance, so it joins the others.
        return (rows, 0) if rows == size + 1 else (size, size + 1)
    return size, rows % size


class Blocks:
    """How many rows to measure a model on at once, so that memory stays bounded. Traces of it tell."""

    def __init__(self, model: Callable[[Any], Any], x: np.ndarray) -> None:
        self.model, self.size = model, ROWS_AT_ONCE
        self._to_trace: dict[bool, Callable[[Any], Any]] = {}  # in each mode
        if len(x) > FEWEST_ROWS_AT_ONCE and (x.ndim > 2 or x.dtype.kind != "f"):
            with suppress(Exception):  # What a trace cannot follow is never measured in blocks.
                self.size = self._for_large_rows(x)

    def _for_large_rows(self, x: np.ndarray) -> int:
        """Images and tokens grow into large arrays, so fewer of those are measured at once."""
        graph = for_any_rows(self._traceable(x), x, [97], has_row_rule)
        sizes = [
            math.prod(with_row_count(node.shape, 1)) for node in graph.steps if Rows in map(type, node.shape)
        ]
        return int(np.clip(NUMBERS_AT_ONCE // max([1, *sizes]), FEWEST_ROWS_AT_ONCE, ROWS_AT_ONCE))

    def rows_at_once(self, x: np.ndarray) -> int:
        """All rows, unless there are many and the model, in the mode that it is in, treats each apart."""
        with suppress(Exception):  # A real fault shows when the model runs on all the rows.
            if len(x) > self.size and independent_rows(self._traceable(x), x, self.size):
                return self.size
        return len(x)

    def _traceable(self, x: np.ndarray) -> Callable[[Any], Any]:
        training = getattr(self.model, "training", False)
        if training not in self._to_trace:
            self._to_trace[training] = _safe_to_trace(self.model, x)
        return self._to_trace[training]


def _safe_to_trace(model: Callable[[Any], Any], x: np.ndarray) -> Callable[[Any], Any]:
    """The model, if a real call changes nothing; or a copy, if it changes only the model's own attributes."""

    def watched() -> Watch:
        watch = Watch(model)
        with no_grad():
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
