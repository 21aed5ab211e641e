"""Telling logits from probabilities in a recorded graph, for `fit` and `diagnose`.

Both are known by their numbers and their slopes, so it does not matter which ops spell them.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..autograd import Value, array_ops, ops
from ..autograd.internals.nan_safe import gradients_of
from ..autograd.internals.storage import array_of
from ..autograd.internals.traversal import ancestors, inputs_needing_grad, parents
from ..autograd.value import leaf, seed_for
from .losses import binary_cross_entropy_with_logits, binary_op, class_op, cross_entropy

TAKE_LOGITS = (cross_entropy, binary_cross_entropy_with_logits)
CLOSE = 2e-5  # Room for float32, and for the 1e-7 that people add before a logarithm.
NEAR_THE_LOSS = 40  # Among this many last nodes, even a lone number is examined.
REMEDY = "Give the loss the scores from before the softmax or sigmoid, and apply that only to predict."


class Classification(NamedTuple):
    """Numbers that a loss takes as logits. A yes-or-no score z is written as the two logits (0, z)."""

    node: Value
    logits: np.ndarray  # (rows, classes)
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
        right = np.mean(self.logits.argmax(1) == self.targets.argmax(1))
        return bool(right > (1 + 1 / self.logits.shape[1]) / 2)


def numbers(node: Value) -> Any:
    return node.saved[0] if node.inputs else array_of(node)


def trained_leaves(node: Value) -> set[Value]:
    return {x for x in ancestors(node) if x.requires_grad and not x.inputs}


def unmoved(node: Any) -> Any:
    """The Value whose elements a node holds, before they were reshaped, picked or copied."""
    while parents(node) and (node.op.kind == "move" or node.op in (ops.identity, ops.astype)):
        node = parents(node)[0]
    return node


def classifications(nodes: list[Value], gradients: dict[Value, Any]) -> list[Classification]:
    """What the graph of a loss, whose `nodes` are given oldest first, takes as logits."""
    declared = [node for node in nodes if node.op in (class_op, binary_op) and 0 in inputs_needing_grad(node)]
    declared = [node for node in declared if node.inputs[0].size]
    if declared:
        return list(map(_declared, declared))
    found: list[Classification] = []
    for group in _alike(nodes, gradients) if nodes[-1].size == 1 else ():
        z, g = np.array([numbers(x) for x in group], float), np.array([gradients[x] for x in group], float)
        if match := next(filter(None, (_by_slope(group[0], *form) for form in _forms(z, g))), None):
            # Behind a weight of 1 the slope is the same, but those numbers are not the logits.
            weights = trained_leaves(match.node)
            if not any(weights < trained_leaves(later.node) for later in found):
                found.append(match)
    return found


def _declared(loss: Any) -> Classification:
    z, t = np.asarray(loss.saved[1]), np.asarray(loss.saved[2], float)
    if loss.op is binary_op:
        z, t = np.stack([np.zeros_like(z), z], -1), np.stack([1 - t, t], -1)
    z, t = z.reshape(-1, z.shape[-1]), t.reshape(-1, z.shape[-1])
    return Classification(loss.inputs[0], z, t / (t.sum(1).mean() or 1))  # Class weights are folded into t.


def _alike(nodes: list[Value], gradients: dict[Value, Any]) -> list[list[Value]]:
    """Nodes in groups that a loop over rows or classes made, newest first."""
    depths: dict[Value, int] = {}
    for node in nodes:
        depth = 0
        for x in node.inputs:
            if isinstance(x, Value) and depths[x] >= depth:
                depth = depths[x] + 1
        depths[node] = depth
    widths, last = Counter(depths.values()), set(nodes[-NEAR_THE_LOSS:])
    groups = defaultdict(list)
    for node, depth in depths.items():
        # The links of a long chain of scalars would each make a group, only to be dropped.
        if (widths[depth] > 1 or node.shape or node in last) and node in gradients:
            groups[depth, node.op, id(node.origin[0]), node.origin[1], node.shape].append(node)
    return [g for g in reversed(groups.values()) if len(g) * g[0].size > 1 or (g[0].size and g[0] in last)]


def _forms(z: np.ndarray, g: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each way to read numbers and their gradients as rows of logits. A row's gradients add up to 0."""
    size = abs(g).max()
    if not 0 < size < np.inf:
        return
    if z.ndim == 1:  # Scalars come row after row.
        ends = np.flatnonzero(abs(np.cumsum(g)) < CLOSE * size)
        if ends.size and z.size % (ends[0] + 1) == 0:
            z, g = z.reshape(-1, ends[0] + 1), g.reshape(-1, ends[0] + 1)
    for axis in range(z.ndim - 1, 0, -1):
        if (classes := z.shape[axis]) > 1 and abs(g.sum(axis)).max() < 50 * CLOSE * size:
            yield np.moveaxis(z, axis, -1).reshape(-1, classes), np.moveaxis(g, axis, -1).reshape(-1, classes)
    yield np.stack([np.zeros(z.size), z.ravel()], 1), np.stack([-g.ravel(), g.ravel()], 1)


def _by_slope(node: Value, z: np.ndarray, g: np.ndarray) -> Classification | None:
    """The gradient of any cross-entropy at its logits is one factor times softmax(z) - target."""
    p = array_ops.softmax(z, axis=(1,))
    labels = np.where(g.any(1), g.argmin(1), z.argmax(1))
    targets = labels[:, None] == np.arange(z.shape[1])
    right = p[targets]
    # With two classes, a sure row has the slope 0 or ±1, as have many things that are not logits.
    telling = (right < 0.98) & ((right > 0.02) | (z.shape[1] > 2))
    if not telling.any():
        return None
    factor = np.max(g[targets][telling] / (right[telling] - 1))
    fits = abs(g - factor * (p - targets)).max(1) < CLOSE * factor
    # In a row that is surely wrong, a guard against log(0) bends the slope.
    if not (fits[right > 0.02].all() and (telling := telling & fits).any()):
        return None
    # Equal rows fit some factor whatever the loss, so there it must be that of a sum or a mean.
    is_plain = min(abs(factor - 1), abs(factor * len(z) - 1)) < CLOSE
    return Classification(node, z, targets * 1.0) if is_plain or np.ptp(right[telling]) > 0.02 else None


def probabilities_behind(node: Any) -> Value | None:
    """The softmax or sigmoid whose results a node holds, if it does."""
    if not (isinstance(node, Value) and in_unit_range(numbers(node))):
        return None
    source = unmoved(node)
    for x in dict.fromkeys([source, node]):
        every_axis = [(axis,) for axis in range(x.ndim)] + [tuple(range(x.ndim))] * (x.ndim > 1)
        if x.inputs and (_is_sigmoid(x) or any(adds_up_to_one(x, numbers(x), 1, a) for a in every_axis)):
            return source
    return source if _is_share(source) else None


def refuse_probabilities(loss: Callable[[Value], Value], prediction: Any, predict: Callable[[], Any]) -> None:
    """Raise if `loss` takes probabilities as logits. `predict` gives a graph like that of `prediction`."""
    if not (isinstance(prediction, np.ndarray) and prediction.dtype.kind == "f"):
        return  # A loss of the user's own may take anything, such as a pair.
    stand_in = leaf(prediction, True)
    root = loss(stand_in)
    if not root.requires_grad:
        return
    nodes, gradients = ancestors(root), gradients_of(root, seed_for(root))
    # Most losses are cleared by a quick look at the few nodes that could be probabilities.
    suspects = {node: g for node, g in gradients.items() if in_unit_range(numbers(node))}
    for scores in classifications(nodes, suspects) and classifications(nodes, gradients):
        if in_unit_range(numbers(scores.node)):
            source = probabilities_behind(predict() if unmoved(scores.node) is stand_in else scores.node)
            if source is not None:
                where = "{}:{}".format(*source.source)
                if source.scope and not source.scope[0].parameters():
                    where = f"the layer {source.scope[0]!r}"
                raise ValueError(
                    f"The loss takes logits, but it is given probabilities, from {where}. It applies a "
                    f"softmax or sigmoid of its own, so the model could never be sure of a class. {REMEDY}"
                )


def in_unit_range(x: Any) -> bool:
    return bool(np.size(x) and np.min(x) >= 0 and np.max(x) <= 1 + CLOSE)


def adds_up_to_one(node: Value, terms: Any, slopes: Any, axis: tuple[int, ...]) -> bool:
    """Whether `terms`, made of a node's elements with the given slopes, add up to 1 whatever the weights."""
    if not (node.requires_grad and np.size(terms) and abs(terms.sum(axis) - 1).max() < 5 * CLOSE):
        return False

    def pull(weights: Any) -> float:
        found = gradients_of(node, (weights * slopes * np.ones(node.shape)).astype(node.dtype))
        return max(abs(g).max(initial=0) for x, g in found.items() if not x.inputs)

    uneven = np.cos(np.arange(node.size)).reshape(node.shape)
    return pull(1) <= 1e-3 * pull(uneven) + np.finfo(node.dtype).eps


def _is_sigmoid(node: Value) -> bool:
    p, nodes = np.ravel(numbers(node)), ancestors(node)
    for z in reversed([x for x in nodes[:-1] if x.size == node.size][-NEAR_THE_LOSS:]):
        x = np.ravel(numbers(z))
        if min(abs(ops.sigmoid(sign * x) - p).max() for sign in (1, -1)) < CLOSE:
            return trained_leaves(z) == trained_leaves(node)  # or else a later weight may yet stretch it
    return False


def _is_share(node: Any) -> bool:
    """Whether a lone number is an exponential over a sum that includes it: one part of a scalar softmax."""
    if node.op is not ops.divide or node.size > 1 or len(parents(node)) < 2:
        return False
    part, terms = node.inputs[0], [node.inputs[1]]
    for term in terms:
        terms += parents(term) if term.op is ops.add else []
    return part.op is ops.exp and any(term is part for term in terms[1:])
