"""Catches a common mistake: a model ends in a softmax or sigmoid, and its loss applies another.

`fit` refuses that (`refuse_probabilities`) and `diagnose` reports it. Both ask two things of a graph:

1. Which nodes does the loss take as logits? `classifications` answers. Our cross-entropies are known by their
   ops. One written by hand is known by its gradient, which at the logits is always a multiple of
   softmax(logits) - one_hot(label).
2. Does such a node hold probabilities already? `probabilities_behind` answers. A softmax is known by results
   that add up to 1 whatever the weights, and a sigmoid by results that are the sigmoid of an earlier node.

These tests look at numbers and not at ops, because there are many ways to write each function.
Nothing here affects what a model computes.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..autograd import Value, array_ops, ops
from ..autograd.base.call_sites import format_line
from ..autograd.base.types import Operand
from ..autograd.internals.nan_safe import propagate_nan_safe
from ..autograd.internals.storage import array_of
from ..autograd.internals.traversal import ancestors, inputs_needing_grad, parents
from ..autograd.value import leaf, seed_for
from .losses import binary_cross_entropy_with_logits, binary_op, class_op, cross_entropy

TAKE_LOGITS = (cross_entropy, binary_cross_entropy_with_logits)
TOLERANCE = 2e-5  # allows for float32, and for the 1e-7 that people add before a logarithm
SATURATED = 0.02  # a probability this close to 0 or 1
RECENT = 40  # nodes; a search that would be slow on a whole graph looks back this far
REMEDY = "Give the loss the scores from before the softmax or sigmoid, and apply that only to predict."


def refuse_probabilities(
    loss: Callable[[Value], Value], prediction: object, predict: Callable[[], Operand]
) -> None:
    """Raise if `loss` takes probabilities as logits. `predict` runs the model again, to record its graph."""
    if not (isinstance(prediction, np.ndarray) and prediction.dtype.kind == "f"):
        return  # A loss of the user's own may take anything, such as a pair.
    output = leaf(prediction, requires_grad=True)
    root = loss(output)
    if not root.requires_grad:
        return
    nodes, gradients = ancestors(root), propagate_nan_safe(root, seed_for(root))
    # The full search is slow, so first try just the few nodes that could be probabilities.
    if not classifications(nodes, {x: g for x, g in gradients.items() if in_unit_range(_result(x))}):
        return
    for found in classifications(nodes, gradients):
        if not in_unit_range(_result(found.node)):
            continue
        source = probabilities_behind(predict() if unmoved(found.node) is output else found.node)
        if source is not None:
            where = format_line(*source.source)
            if source.scope and not source.scope[0].parameters():
                where = f"the layer {source.scope[0]!r}"
            raise ValueError(
                f"The loss takes logits, but it is given probabilities, from {where}. It applies a "
                f"softmax or sigmoid of its own, so the model could never be sure of a class. {REMEDY}"
            )


# 1. Which nodes does the loss take as logits?


class Classification(NamedTuple):
    """A node that a loss takes as logits, and the targets that it compares them with."""

    node: Value
    logits: np.ndarray  # (samples, classes); a yes-or-no score z is written as the two logits (0, z)
    targets: np.ndarray  # likewise, as probabilities

    @property
    def loss(self) -> float:
        return float(class_op.forward(self.logits, self.targets, 1 / len(self.logits)))

    @property
    def chance(self) -> float:
        """The loss of giving every class the same probability."""
        return float(np.log(self.logits.shape[1]))

    @property
    def is_mostly_right(self) -> bool:
        """Whether its accuracy is nearer to perfect than to that of guessing."""
        accuracy = np.mean(self.logits.argmax(1) == self.targets.argmax(1))
        return bool(accuracy > (1 + 1 / self.logits.shape[1]) / 2)


def classifications(nodes: list[Value], gradients: dict[Value, np.ndarray]) -> list[Classification]:
    """What the graph of a loss, whose `nodes` are given oldest first, takes as logits."""
    ours = [x for x in nodes if x.op in (class_op, binary_op) and 0 in inputs_needing_grad(x)]
    found = [_from_our_loss(x) for x in ours if x.inputs[0].size]
    if found or nodes[-1].size != 1:
        return found
    for group in _candidates(nodes, gradients):
        z = np.array([_result(x) for x in group], float)
        g = np.array([gradients[x] for x in group], float)
        for logits, grads in _layouts(z, g):
            targets = _targets_from_gradient(logits, grads)
            if targets is not None:
                # The node before a layer whose weight is 1 has the same gradient, but is not the logits.
                weights = trained_leaves(group[0])
                if not any(weights < trained_leaves(later.node) for later in found):
                    found.append(Classification(group[0], logits, targets))
                break
    return found


def _from_our_loss(loss: Value) -> Classification:
    z, t = np.asarray(loss.saved[1]), np.asarray(loss.saved[2], float)
    if loss.op is binary_op:
        z, t = _two_columns(np.zeros_like(z), z), _two_columns(1 - t, t)
    z, t = z.reshape(-1, z.shape[-1]), t.reshape(-1, z.shape[-1])
    return Classification(loss.inputs[0], z, t / (t.sum(1).mean() or 1))  # Class weights are folded into t.


def _candidates(nodes: list[Value], gradients: dict[Value, np.ndarray]) -> Iterator[list[Value]]:
    """Groups of nodes that may be logits, newest first.

    A Python loop over samples or classes spreads the logits over many nodes. Those come from one call site,
    and have the same op, shape and depth in the graph.
    """
    depths = _depths(nodes)
    nodes_at_depth, recent = Counter(depths.values()), set(nodes[-RECENT:])
    groups = defaultdict(list)
    for node, depth in depths.items():
        # Skip the links of a long chain of scalars now, rather than make a group of each.
        if (nodes_at_depth[depth] > 1 or node.shape or node in recent) and node in gradients:
            code, offset, _ = node.origin
            groups[id(code), offset, node.op, node.shape, depth].append(node)
    for group in reversed(groups.values()):
        size = len(group) * group[0].size
        if size > 1 or (size == 1 and group[0] in recent):
            yield group


def _layouts(z: np.ndarray, g: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each way to arrange a group's numbers `z` and their gradients `g` as (samples, classes).

    Over one sample's classes, the gradients of a cross-entropy add up to 0.
    """
    scale = abs(g).max()
    if scale == 0 or not np.isfinite(scale):
        return
    if z.ndim == 1:  # Scalars come sample by sample, so the first sample ends where the sum is first 0.
        ends = np.flatnonzero(abs(np.cumsum(g)) < TOLERANCE * scale)
        if ends.size and z.size % (ends[0] + 1) == 0:
            z, g = z.reshape(-1, ends[0] + 1), g.reshape(-1, ends[0] + 1)
    for axis in reversed(range(1, z.ndim)):
        classes = z.shape[axis]
        if classes > 1 and abs(g.sum(axis)).max() < 50 * TOLERANCE * scale:
            yield np.moveaxis(z, axis, -1).reshape(-1, classes), np.moveaxis(g, axis, -1).reshape(-1, classes)
    yield _two_columns(np.zeros_like(z), z), _two_columns(-g, g)  # Each number may be a yes-or-no score.


def _two_columns(no: np.ndarray, yes: np.ndarray) -> np.ndarray:
    return np.stack([no.ravel(), yes.ravel()], axis=1)


def _targets_from_gradient(z: np.ndarray, g: np.ndarray) -> np.ndarray | None:
    """The one-hot targets for which `g == factor * (softmax(z) - targets)`, if there are any."""
    samples, classes = z.shape
    labels = np.where(g.any(1), g.argmin(1), z.argmax(1))  # Only the label's gradient is negative.
    targets = labels[:, None] == np.arange(classes)
    p = array_ops.softmax(z, axis=(1,))
    p_label = p[targets]
    # A saturated sample proves nothing: many functions have the gradient 0, or with two classes ±1.
    informative = p_label < 1 - SATURATED
    if classes == 2:
        informative &= p_label > SATURATED
    if not informative.any():
        return None
    factor = np.max(g[targets][informative] / (p_label[informative] - 1))
    fits = abs(g - factor * (p - targets)).max(1) < TOLERANCE * factor
    informative &= fits
    # A sample that is confidently wrong need not fit: a guard against log(0) changes its gradient.
    if not (fits[p_label > SATURATED].all() and informative.any()):
        return None
    # Samples that are all alike fit some factor under any loss, so then it must be that of a sum or a mean.
    is_sum_or_mean = min(abs(factor - 1), abs(factor * samples - 1)) < TOLERANCE
    samples_differ = np.ptp(p_label[informative]) > 0.02
    return targets.astype(float) if is_sum_or_mean or samples_differ else None


# 2. Does a node hold probabilities?


def probabilities_behind(node: object) -> Value | None:
    """The softmax or sigmoid whose results a node holds, if it does."""
    if not (isinstance(node, Value) and in_unit_range(_result(node))):
        return None
    source = unmoved(node)
    if _is_softmax_or_sigmoid(source) or _is_scalar_softmax(source):
        return source
    # Scalar nodes add up to 1 only once they have been stacked.
    return source if node is not source and _is_softmax_or_sigmoid(node) else None


def in_unit_range(x: Operand) -> bool:
    return bool(np.size(x) and np.min(x) >= 0 and np.max(x) <= 1 + TOLERANCE)


def adds_up_to_one(node: Value, terms: Operand, derivatives: Operand, axis: tuple[int, ...]) -> bool:
    """Whether `terms` add up to 1 along `axis` whatever the weights: their sum is 1, and has no gradient.

    The terms are an elementwise function of the node, with these `derivatives` up to a constant factor.
    """
    if not (node.requires_grad and np.size(terms) and abs(terms.sum(axis) - 1).max() < 5 * TOLERANCE):
        return False

    def largest_gradient(coefficients: np.ndarray) -> float:
        gradients = propagate_nan_safe(node, (coefficients * derivatives).astype(node.dtype))
        return max(abs(g).max(initial=0) for x, g in gradients.items() if not x.inputs)

    # Rounding leaves some gradient, so compare it with that of an unevenly weighted sum.
    even, uneven = np.ones(node.shape), np.cos(np.arange(node.size)).reshape(node.shape)
    return largest_gradient(even) <= 1e-3 * largest_gradient(uneven) + np.finfo(node.dtype).eps


def _is_softmax_or_sigmoid(node: Value) -> bool:
    if not node.inputs:
        return False
    axes: list[tuple[int, ...]] = [(axis,) for axis in range(node.ndim)]
    if node.ndim > 1:
        axes.append(tuple(range(node.ndim)))
    return _is_sigmoid(node) or any(adds_up_to_one(node, _result(node), 1, axis) for axis in axes)


def _is_sigmoid(node: Value) -> bool:
    p = np.ravel(_result(node))
    same_size = [x for x in ancestors(node)[:-1] if x.size == node.size]
    for earlier in reversed(same_size[-RECENT:]):
        z = np.ravel(_result(earlier))
        if min(abs(ops.sigmoid(sign * z) - p).max() for sign in (1, -1)) < TOLERANCE:
            # A weight after the sigmoid may be 1 now, but training can take the result out of (0, 1).
            return trained_leaves(earlier) == trained_leaves(node)
    return False


def _is_scalar_softmax(node: Value) -> bool:
    """Whether it is one number, exp(z) / (... + exp(z) + ...)."""
    if node.op is not ops.divide or node.size > 1 or len(parents(node)) < 2:
        return False
    numerator, denominator = node.inputs
    terms = [denominator]
    for term in terms:
        if term.op is ops.add:
            terms += parents(term)
    return numerator.op is ops.exp and any(term is numerator for term in terms[1:])


# Reading the graph


def unmoved(node: Value) -> Value:
    """The Value whose elements a node holds, from before any ops that only reshape, index, copy or cast."""
    while node.op and parents(node) and (node.op.kind == "move" or node.op in (ops.identity, ops.astype)):
        node = parents(node)[0]
    return node


def trained_leaves(node: Value) -> set[Value]:
    """The parameters that a node depends on."""
    return {x for x in ancestors(node) if x.requires_grad and not x.inputs}


def _depths(nodes: list[Value]) -> dict[Value, int]:
    """The length of the longest path from a leaf to each of the nodes, which are given oldest first."""
    depths: dict[Value, int] = {}
    for node in nodes:
        depth = 0
        for x in node.inputs:
            if isinstance(x, Value) and depths[x] >= depth:
                depth = depths[x] + 1
        depths[node] = depth
    return depths


def _result(node: Value) -> Operand:
    """A node's numbers, as they were in the forward pass."""
    return node.saved[0] if node.inputs else array_of(node)
