"""Checks of `diagnose` for a bad start: equal hidden units, unscaled inputs, and a loss above chance."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise

import numpy as np

from ...autograd import Value, ops
from ...autograd.base.types import Operand
from ...autograd.internals.traversal import parents
from ...nn.logits import Classification, trained_leaves, unmoved
from ..common.network_info import NetworkInfo, WeightLayer
from ..common.nodes import is_computed, is_trainable_leaf, only_argnum_needing_grad, other_operand
from ..common.text import magnitude, number
from .findings import Diagnosis, Finding
from .replay import Replay

STEPS = 4  # A layer at zero holds back those before it for one step.
LARGE, TINY = 30, 1e-3  # the size of an input
MIN_ROWS = 8  # Fewer may all be unlucky.
SCALE_THEM = "Standardise each column, as in (X - X.mean(0)) / X.std(0), or start the model with nn.Rescale."
SCALE_ALL = "Scale them all alike, as in (X - X.mean()) / X.std()."  # A border pixel may never vary.

ValueOf = Callable[[Value], Operand]  # gives a node's numbers, now or after some steps


def _rms(x: Operand, axis: int | None = None) -> Operand:
    return np.sqrt(np.mean(np.square(x, dtype=float), axis))


def _span(x: Operand) -> str:
    return f"from {number(np.min(x))} to {number(np.max(x))}"


def equal_units(net: Diagnosis) -> Iterator[Finding]:
    """Units that are equal now are reported only if some steps of gradient descent leave them so."""
    net.skip_without_gradients()
    replay = cache(lambda: _after_some_steps(net))
    yield from _equal_units_in_layers(net, replay)
    yield from _equal_scalar_neurons(net, replay)


def _equal_units_in_layers(net: NetworkInfo, replay: Callable[[], Replay]) -> Iterator[Finding]:
    for layer in {layer.weights: layer for layer in net.weight_layers.values()}.values():
        if layer.node in net.hidden and _has_equal_slices(net.value(layer.weights)) and layer.unit_axes:
            units = _units(layer, net.value)
            groups = _equal_rows(list(units))
            equal = _still_equal(groups, list(_units(layer, replay().value))) if groups else []
            at_zero = magnitude(units[equal]) < 1e-12
            is_pruned = at_zero and (2 * len(equal) < len(units) or net.has_learned)  # or decayed away
            if equal and not is_pruned:
                which = f"of {net.name(layer.weights)}"
                yield _symmetry_finding(net, layer.node, which, len(equal), len(units), at_zero)


def _equal_scalar_neurons(net: NetworkInfo, replay: Callable[[], Replay]) -> Iterator[Finding]:
    neurons = net.neurons
    if len(neurons) < 2:
        return
    sums = [_neuron(nodes, net.value) for nodes in neurons]
    groups = [
        g for g in _equal_rows(sums) if trained_leaves(neurons[g[0]][0]) != trained_leaves(neurons[g[1]][0])
    ]
    if groups and (equal := _still_equal(groups, [_neuron(nodes, replay().value) for nodes in neurons])):
        node, at_zero = neurons[equal[0]][0], not sums[equal[0]].any()
        yield _symmetry_finding(net, node, f"such as {net.name(node)}", len(equal), len(neurons), at_zero)


def _symmetry_finding(
    net: NetworkInfo, node: Value, which: str, count: int, total: int, at_zero: bool
) -> Finding:
    return Finding.at(
        net,
        node,
        "symmetric",
        f"{count:,} of {total:,} hidden units {which} are {'at zero' if at_zero else 'equal'}, "
        "and will stay identical",
        "Units with the same weights in and out get the same gradient, so they stay copies of each other "
        "and do the work of one.",
        "Start hidden weights at random, as nn.Linear does. Biases and the last layer may start at zero.",
    )


def _has_equal_slices(weights: np.ndarray) -> bool:
    totals = (
        np.moveaxis(weights, axis, 0).reshape(n, -1).sum(1) for axis, n in enumerate(weights.shape) if n
    )
    return any(len(np.unique(total)) < len(total) for total in totals)


def _units(layer: WeightLayer, value: ValueOf) -> np.ndarray:
    """A row for each unit: its weights, and the sums that they give."""
    parts = zip((layer.node.inputs[layer.argnum], layer.sums), layer.unit_axes or ())
    return np.hstack([np.moveaxis(value(x), axis, 0).reshape(x.shape[axis], -1) for x, axis in parts])


def _neuron(nodes: list[Value], value: ValueOf) -> np.ndarray:
    """A scalar neuron's sums. Its outputs would not do: all ReLUs that are off give the same."""
    return np.concatenate([value(parents(x)[0] if len(parents(x)) == 1 else x) for x in nodes], axis=None)


def _equal_rows(rows: list[np.ndarray]) -> list[list[int]]:
    groups = defaultdict(list)
    for i, row in enumerate(rows):
        groups[(row.astype(np.float32) + 0).tobytes()].append(i)  # Rounded, as sums may differ in order.
    return [group for group in groups.values() if len(group) > 1]


def _still_equal(groups: list[list[int]], rows: list[np.ndarray]) -> list[int]:
    pairs = [(i, j) for group in groups for i, j in pairwise(group)]
    return sorted({k for i, j in pairs if np.allclose(rows[i], rows[j], 1e-6, 1e-9) for k in (i, j)})


def _after_some_steps(net: NetworkInfo) -> Replay:
    gradients = {x: g for x, g in net.gradients.items() if not x.inputs}
    weights = {x: net.value(x) for x in gradients}
    for _ in range(STEPS):
        rate = 0.1 / (max(map(magnitude, gradients.values())) or 1)
        weights = {x: weights[x] - rate * g for x, g in gradients.items()}
        replay = Replay(net, weights)
        gradients = replay.gradients()
    return replay


def unscaled_inputs(net: Diagnosis) -> Iterator[Finding]:
    net.skip_without_gradients()
    for node, data, sums in _inputs(net):
        # A model may learn in spite of its inputs, but hidden sums that are as large still give them away.
        if net.has_learned and not (node in net.hidden and _rms(sums) > LARGE):
            continue
        size = np.max(_rms(data, 0) if np.ndim(data) == 2 else _rms(data))
        # Weights may make up for the units, as they do after `fit`.
        if LARGE < size < np.inf and not 0 < _rms(sums) < 5:
            effect = (
                "The first layer's sums and gradients grow with them, so units saturate and steps overshoot."
            )
        elif 0 < size < TINY and np.size(data) >= MIN_ROWS and np.ptp(sums, 0).max() < 0.02:
            effect = "All rows look alike to the first layer, and its weights get almost no gradient."
        else:
            continue
        summary = (
            f"The inputs of {net.name_with_module(node)} are far from unit scale: they run {_span(data)}"
        )
        yield Finding.at(net, node, "scale", summary, effect, SCALE_THEM if np.ndim(data) < 4 else SCALE_ALL)


def unscaled_targets(net: Diagnosis) -> Iterator[Finding]:
    net.skip_if_trained()
    if net.prediction is None or len(net.weight_layers) < 2:  # A linear model takes any units.
        return
    node, targets = net.prediction
    is_unscaled = any(layer.sums is unmoved(node) for layer in net.weight_layers.values())
    if is_unscaled and len(targets) >= MIN_ROWS and targets.std() > LARGE:
        yield Finding.at(
            net,
            node,
            "scale",
            f"The targets are far from unit scale: they run {_span(targets)}",
            "A network starts with outputs of about ±1, so its gradients are huge and it has far to go.",
            "Train on (y - y.mean()) / y.std(), and scale the predictions back. bp.fit does that for you.",
        )


def _inputs(net: NetworkInfo) -> Iterator[tuple[Value, Operand, Operand]]:
    """Each place where data meets weights: the node, the data and the result."""
    for node, layer in net.weight_layers.items():
        data = other_operand(node, layer.argnum)
        if not is_computed(layer.input) and node.size and np.size(data):
            yield node, data, np.atleast_1d(net.value(layer.sums))
    if len(net.neurons) < 2:  # Outside a network, a large factor is just part of a formula.
        return
    data_of = {}  # for each product of a scalar weight and data
    for node in net.nodes:
        argnum = only_argnum_needing_grad(node) if node.op is ops.multiply else None
        if argnum is not None and is_trainable_leaf(node.inputs[argnum]):
            data_of[node] = other_operand(node, argnum)
    if data_of:
        results = np.concatenate([node.saved[0] for node in data_of], axis=None)
        yield next(iter(data_of)), np.concatenate(list(data_of.values()), axis=None), results


def loss_above_chance(net: Diagnosis) -> Iterator[Finding]:
    net.skip_if_trained()
    if net.classifications:
        yield from _cross_entropy_above_chance(net, net.classifications[0])
    elif net.prediction and net.weight_layers:
        yield from _error_above_chance(net, *net.prediction)


def _cross_entropy_above_chance(net: Diagnosis, scores: Classification) -> Iterator[Finding]:
    rows, classes = scores.logits.shape
    far_above = scores.loss > max(2.5 * scores.chance, scores.chance + 3)
    last = net.source_layer(unmoved(scores.node))
    if net.products and last is None:
        return  # Similarities over a temperature, as in a contrastive loss, start high by design.
    if rows >= MIN_ROWS and far_above and not scores.is_mostly_right:
        remedy = "Start the last layer from small weights, and scale the inputs to about ±1."
        if last and last.weights in net.embedding_tables:
            remedy = (
                f"The last layer is tied to the embedding {net.name(last.weights)}. Start that from small "
                "numbers, with a standard deviation such as 0.02."
            )
        yield Finding.at(
            net,
            scores.node,
            "high loss",
            f"The loss is far above chance: {number(scores.loss)} a row, where an even guess among "
            f"{classes:,} classes gives {number(scores.chance)}",
            f"The logits in {net.name_with_module(scores.node)} reach "
            f"±{number(magnitude(scores.logits))}, so the model is sure and wrong, and training must "
            "first undo that.",
            _unless_it_rose(net, remedy),
        )


def _error_above_chance(net: Diagnosis, node: Value, targets: np.ndarray) -> Iterator[Finding]:
    guess = net.value(node)
    error, spread = _rms(guess - targets), _rms(targets - targets.mean(0))
    if len(targets) >= MIN_ROWS and spread and error > 10 * max(spread, 1):
        yield Finding.at(
            net,
            node,
            "high loss",
            f"The loss is far above chance: predictions are off by {number(error)}, where always "
            f"guessing the mean is off by {number(spread)}",
            f"They run {_span(guess)}, but the targets {_span(targets)}, so the first steps are huge.",
            _unless_it_rose(net, "Scale the inputs and targets to about ±1, and start from small weights."),
        )


def _unless_it_rose(net: Diagnosis, remedy: str) -> str:
    if net.was_updated and net.optimizer is None:  # With an optimiser, its rate has been tried.
        return f"If the loss has risen, start afresh at a tenth of the learning rate. If not: {remedy}"
    return remedy
