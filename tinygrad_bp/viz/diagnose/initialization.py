"""Bad starts: hidden units that are all alike, inputs in raw units, and a loss worse than a guess."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from ...autograd import Value, ops
from ...autograd.internals.traversal import inputs_needing_grad, parents
from ...nn.logits import trained_leaves, unmoved
from ..common.network_info import NetworkInfo, WeightLayer, is_computed, is_trainable_leaf
from ..common.text import magnitude, number
from .findings import Finding
from .replay import Replay

STEPS = 4  # A layer at zero holds back those before it for one step.
LARGE, TINY = 30, 1e-3  # the size of an input
ROWS = 8  # Fewer may all be unlucky.
SCALE_THEM = "Standardise each column, as in (X - X.mean(0)) / X.std(0), or start the model with nn.Rescale."
SCALE_ALL = "Scale them all alike, as in (X - X.mean()) / X.std()."  # A border pixel may never vary.

Reader = Callable[[Value], Any]


def rms(x: Any, axis: Any = None) -> Any:
    return np.sqrt(np.mean(np.square(x, dtype=float), axis))


def equal_units(net: NetworkInfo) -> Iterator[Finding]:
    """Units that are equal now are reported only if some steps of gradient descent leave them so."""
    later = cache(lambda: _after_some_steps(net).value)
    for layer in {layer.weights: layer for layer in net.weight_layers.values()}.values():
        if layer.node in net.hidden and _has_equal_slices(net.value(layer.weights)) and layer.unit_axes:
            units = _units(layer, net.value)
            groups = _equal_rows(list(units))
            twins = _still_equal(groups, list(_units(layer, later()))) if groups else []
            at_zero = magnitude(units[twins]) < 1e-12
            is_pruned = at_zero and (2 * len(twins) < len(units) or net.has_learned)  # or decayed away
            if twins and not is_pruned:
                yield _twins(
                    net, layer.node, f"of {net.name(layer.weights)}", len(twins), len(units), at_zero
                )
    neurons = net.neurons if len(net.neurons) > 1 else []
    sums = [_neuron(nodes, net.value) for nodes in neurons]
    groups = [
        g for g in _equal_rows(sums) if trained_leaves(neurons[g[0]][0]) != trained_leaves(neurons[g[1]][0])
    ]
    if groups and (twins := _still_equal(groups, [_neuron(nodes, later()) for nodes in neurons])):
        node, at_zero = neurons[twins[0]][0], not sums[twins[0]].any()
        yield _twins(net, node, f"such as {net.name(node)}", len(twins), len(neurons), at_zero)


def _twins(net: NetworkInfo, node: Value, which: str, count: int, total: int, at_zero: bool) -> Finding:
    return Finding.at(
        net,
        node,
        "symmetric",
        f"{count:,} of {total:,} hidden units {which} are {'at zero' if at_zero else 'equal'}, "
        "and cannot diverge",
        "Units with the same weights in and out get the same gradient, so they stay copies of each other "
        "and do the work of one.",
        "Start hidden weights at random, as nn.Linear does. Biases and the last layer may start at zero.",
    )


def _has_equal_slices(weights: Any) -> bool:
    totals = (
        np.moveaxis(weights, axis, 0).reshape(n, -1).sum(1) for axis, n in enumerate(weights.shape) if n
    )
    return any(len(np.unique(total)) < len(total) for total in totals)


def _units(layer: WeightLayer, value: Reader) -> np.ndarray:
    """A row for each unit: its weights, and the sums that they give."""
    parts = zip((layer.node.inputs[layer.slot], layer.sums), layer.unit_axes or ())
    return np.hstack([np.moveaxis(value(x), axis, 0).reshape(x.shape[axis], -1) for x, axis in parts])


def _neuron(nodes: list[Value], value: Reader) -> np.ndarray:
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
        gradients = (replay := Replay(net, weights)).gradients()
    return replay


def unscaled_inputs(net: NetworkInfo) -> Iterator[Finding]:
    for node, data, sums in _inputs(net):
        size = np.max(rms(data, 0) if np.ndim(data) == 2 else rms(data))
        # Weights may make up for the units, as they do after `fit`.
        if size > LARGE and not 0 < rms(sums) < 5:
            effect = (
                "The first layer's sums and gradients grow with them, so units saturate and steps overshoot."
            )
        elif 0 < size < TINY and np.size(data) >= ROWS and np.ptp(sums, 0).max() < 0.02:
            effect = "All rows look alike to the first layer, and its weights get almost no gradient."
        else:
            continue
        span = f"from {number(np.min(data))} to {number(np.max(data))}"
        summary = f"The inputs of {net.name_with_module(node)} are far from unit scale: they run {span}"
        yield Finding.at(net, node, "scale", summary, effect, SCALE_THEM if np.ndim(data) < 4 else SCALE_ALL)
        return


def _inputs(net: NetworkInfo) -> Iterator[tuple[Value, Any, Any]]:
    """Each place where data meets weights: the node, the data and the result."""
    for node, layer in net.weight_layers.items():
        if not is_computed(layer.input) and node.size and np.size(data := node.saved[2 - layer.slot]):
            yield node, data, np.atleast_1d(net.value(layer.sums))
    if len(net.neurons) > 1:  # Outside a network, a large factor is just part of a formula.
        scalings = [
            node for node in net.nodes if node.op is ops.multiply and len(inputs_needing_grad(node)) == 1
        ]
        if scalings := [
            node for node in scalings if is_trainable_leaf(node.inputs[inputs_needing_grad(node)[0]])
        ]:
            data = np.concatenate(
                [node.saved[2 - inputs_needing_grad(node)[0]] for node in scalings], axis=None
            )
            yield scalings[0], data, np.concatenate([node.saved[0] for node in scalings], axis=None)


def loss_above_chance(net: NetworkInfo) -> Iterator[Finding]:
    for scores in net.classifications[:1]:
        rows, classes = scores.logits.shape
        far_above = scores.loss > max(2.5 * scores.chance, scores.chance + 3)
        # Similarities over a temperature, as in a contrastive loss, start high by design.
        from_weights = not net.products or net.source_layer(unmoved(scores.node))
        if rows >= ROWS and far_above and not scores.is_mostly_right and from_weights:
            yield Finding.at(
                net,
                scores.node,
                "high loss",
                f"The loss is far above chance: {number(scores.loss)} a row, where an even guess among "
                f"{classes:,} classes gives {number(scores.chance)}",
                f"The logits in {net.name_with_module(scores.node)} reach "
                f"±{number(magnitude(scores.logits))}, so the model is sure and wrong, and training must "
                "first undo that.",
                "Start the last layer from small weights and zero biases, and scale the inputs to about ±1.",
            )


def error_above_chance(net: NetworkInfo) -> Iterator[Finding]:
    if (node := net.comparison) is not None and net.weight_layers and not net.classifications:
        guess, targets = node.saved[1:3] if inputs_needing_grad(node)[0] == 0 else node.saved[2:0:-1]
        error, spread = rms(guess - targets), rms(targets - targets.mean(0))
        if len(targets) >= ROWS and spread and error > 10 * max(spread, 1):
            yield Finding.at(
                net,
                node,
                "high loss",
                f"The loss is far above chance: predictions are off by {number(error)}, where always "
                f"guessing the mean is off by {number(spread)}",
                f"They run from {number(guess.min())} to {number(guess.max())}, but the targets from "
                f"{number(targets.min())} to {number(targets.max())}, so the first steps are huge.",
                "Scale the inputs and targets to about ±1, and start the last layer from small weights.",
            )
