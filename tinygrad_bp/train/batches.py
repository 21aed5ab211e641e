"""How many rows a model is given at once: in a step, and when it is only measured."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd import no_grad
from ..graph.guards.state import Guards
from ..graph.guards.watch import Watch
from ..graph.row_rules import Rows, is_followed
from ..graph.rows import for_any_rows, independent_rows, resolved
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


def rows_in_a_block(model: Any, x: np.ndarray) -> int:
    """Images and tokens grow into large arrays, so fewer of those are measured at once."""
    if len(x) <= FEWEST_ROWS_AT_ONCE or (x.ndim <= 2 and x.dtype.kind == "f"):
        return ROWS_AT_ONCE
    try:
        graph = for_any_rows(_safe_to_trace(model, x), x, [97], is_followed)
    except Exception:  # What a trace cannot follow is never measured in blocks.
        return ROWS_AT_ONCE
    sizes = [math.prod(resolved(node.shape, 1)) for node in graph.steps if Rows in map(type, node.shape)]
    return int(np.clip(NUMBERS_AT_ONCE // max([1, *sizes]), FEWEST_ROWS_AT_ONCE, ROWS_AT_ONCE))


def rows_at_once(model: Any, x: np.ndarray, block: int) -> int:
    """All rows, unless there are many and the model, in the mode that it is in, treats each apart."""
    try:
        in_blocks = len(x) > block and independent_rows(_safe_to_trace(model, x), x, block)
    except Exception:  # A real fault shows when the model runs on all the rows.
        in_blocks = False
    return block if in_blocks else len(x)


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
