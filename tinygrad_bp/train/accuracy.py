"""Whether a model is a classifier, read from its loss's graph, and how many rows it gets right."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd import Value
from ..autograd.internals.traversal import ancestors
from ..nn.losses import binary_op, class_op
from .data import Table

Hits = Callable[[Any, Any], Any]  # from (scores, targets), which answers are right; also under a trace


def hits_for(loss: Value, scores: np.ndarray, y: np.ndarray) -> Hits | None:
    """None, unless the loss holds a cross-entropy of the model's own scores against the targets as given."""
    for node in ancestors(loss):
        if node.op not in (binary_op, class_op) or not node.saved or node.saved[1].size != scores.size:
            continue
        p, t = (np.reshape(x, scores.shape) for x in node.saved[1:3])
        if node.op is binary_op and _are_the_same_answers(p, t, scores, y):
            return _says_yes
        has_classes_last = node.op is class_op and node.saved[1].shape[-1] == scores.shape[-1]
        if has_classes_last and _are_the_same_classes(p, t, scores, y):
            return _picks_the_class
    return None


def rows_right(hits: Hits, scores: Any, table: Table) -> Any:
    """Rows count by their weights, and one with several answers by the share of them that is right."""
    right = hits(scores, table.y).astype(np.float64).reshape(table.rows, -1)
    if table.weights is not None:
        right = right * table.weights[:, None]
    return right.sum() / right.shape[1]


def _says_yes(scores: Any, y: Any) -> Any:
    return (scores > 0) == (y.reshape(scores.shape) > 0.5)


def _picks_the_class(scores: Any, y: Any) -> Any:
    return scores.argmax(-1) == _labels(y, scores.shape)


def _labels(y: Any, shape: tuple[int, ...]) -> Any:
    return y.reshape(shape).argmax(-1) if y.size == math.prod(shape) else y.reshape(shape[:-1])


def _are_the_same_answers(p: Any, t: Any, scores: Any, y: Any) -> bool:
    return y.size == t.size and np.array_equal(p > 0, scores > 0) and _says_yes(t - 0.5, y).all()


def _are_the_same_classes(p: Any, t: Any, scores: Any, y: Any) -> bool:
    """Class weights and smoothing may change the loss's targets, but those follow from the labels."""
    if y.size not in (t.size, t[..., 0].size):
        return False
    labels, classes = _labels(y, t.shape), np.arange(t.shape[-1])
    if not (np.array_equal(p.argmax(-1), scores.argmax(-1)) and np.isin(labels, classes).all()):
        return False
    # A class's share must be larger in its own rows than in the others.
    own, t = (labels[..., None] == classes).reshape(-1, len(classes)), t.reshape(-1, len(classes))
    return bool(((t * own).sum(0) * len(t) >= t.sum(0) * own.sum(0) * (1 - 1e-3)).all())
