"""Whether a model is a classifier, read from its loss's graph, and how many rows it gets right."""

import math
from collections.abc import Callable

import numpy as np

from ..autograd import Value
from ..autograd.base.types import Operand, Shape
from ..autograd.internals.traversal import ancestors
from ..nn.losses import binary_op, class_op
from .data import Table

IsCorrect = Callable[[Operand, Operand], Operand]  # from (scores, targets), which answers are right


def is_correct_for(loss: Value, scores: np.ndarray, y: np.ndarray) -> IsCorrect | None:
    """None, unless the loss holds a cross-entropy of the model's own scores against the targets as given."""
    for node in ancestors(loss):
        if node.op not in (binary_op, class_op) or not node.saved or node.saved[1].size != scores.size:
            continue
        p, t = (np.reshape(x, scores.shape) for x in node.saved[1:3])  # as the loss got them
        if node.op is binary_op and _are_the_same_answers(p, t, scores, y):
            return _says_yes
        has_classes_last = node.op is class_op and node.saved[1].shape[-1] == scores.shape[-1]
        if has_classes_last and _are_the_same_classes(p, t, scores, y):
            return _picks_the_class
    return None


def rows_correct(is_correct: IsCorrect, scores: Operand, table: Table) -> Operand:
    """Rows count by their weights, and one with several answers by the fraction of them that is right."""
    right = is_correct(scores, table.y).astype(np.float64).reshape(table.rows, -1)
    if table.weights is not None:
        right = right * table.weights[:, None]
    return right.sum() / right.shape[1]


def _says_yes(scores: Operand, y: Operand) -> Operand:
    return (scores > 0) == (y.reshape(scores.shape) > 0.5)


def _picks_the_class(scores: Operand, y: Operand) -> Operand:
    return scores.argmax(-1) == _labels(y, scores.shape)


def _labels(y: Operand, shape: Shape) -> Operand:
    return y.reshape(shape).argmax(-1) if y.size == math.prod(shape) else y.reshape(shape[:-1])


def _are_the_same_answers(p: Operand, t: Operand, scores: Operand, y: Operand) -> bool:
    return y.size == t.size and np.array_equal(p > 0, scores > 0) and _says_yes(t - 0.5, y).all()


def _are_the_same_classes(p: Operand, t: Operand, scores: Operand, y: Operand) -> bool:
    """Class weights and smoothing may change the loss's targets, but those follow from the labels."""
    if y.size not in (t.size, t[..., 0].size):
        return False
    labels, classes = _labels(y, t.shape), np.arange(t.shape[-1])
    if not (np.array_equal(p.argmax(-1), scores.argmax(-1)) and np.isin(labels, classes).all()):
        return False
    # A class's target must be larger in its own rows than in the others.
    own, t = (labels[..., None] == classes).reshape(-1, len(classes)), t.reshape(-1, len(classes))
    return bool(((t * own).sum(0) * len(t) >= t.sum(0) * own.sum(0) * (1 - 1e-3)).all())
