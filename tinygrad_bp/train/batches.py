"""How many rows a model is given at once: in a step, and when it is only measured."""

import math
from typing import Any

import numpy as np

from ..graph.row_rules import Rows, is_followed
from ..graph.rows import for_any_rows, resolved
from ..nn.module import Module
from ..nn.normalisation import BatchNorm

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


def rows_in_a_block(model: Any, x: np.ndarray, most: int) -> int:
    """Images and tokens grow into large arrays, so fewer of those are measured at once."""
    if len(x) <= FEWEST_ROWS_AT_ONCE or (x.ndim <= 2 and x.dtype.kind == "f"):
        return most
    try:
        graph = for_any_rows(model, x, [97], is_followed)
    except Exception:  # What a trace cannot follow is never measured in blocks.
        return most
    sizes = [math.prod(resolved(node.shape, 1)) for node in graph.steps if Rows in map(type, node.shape)]
    return int(np.clip(NUMBERS_AT_ONCE // max([1, *sizes]), FEWEST_ROWS_AT_ONCE, most))
