"""Checks of `diagnose` for saturated and dead layers, and for vanishing and exploding gradients."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ...autograd import Value, ops
from ...autograd.base.types import Operand
from ...autograd.internals.storage import record_of
from ...autograd.internals.traversal import parents
from ...nn.logits import trained_leaves
from ..common import text
from ..common.network_info import NetworkInfo
from ..common.nodes import expression, module_of, op_of
from .findings import Diagnosis, Finding

FLAT = 0.01  # of an activation's steepest slope
MAX_DEPTH = 200  # More layers than this are steps of a recurrence.
VANISHING, EXPLODING = 1e-4, 1e3  # the first layer's gradient over the last one's


def layers_that_cannot_learn(net: Diagnosis) -> Iterator[Finding]:
    net.skip_if_trained()
    yield from _flat_layers(net, net.activation_layers)
    layers = net.by_depth(net.products)
    if len(layers) <= 2:  # The weights may be scalars, so go by what the activations are given.
        layers = [[node.inputs[0] for node in layer] for layer in net.activation_layers]
    yield from _vanishing_or_exploding(net, layers)


def _flat_layers(net: NetworkInfo, layers: list[list[Value]]) -> Iterator[Finding]:
    groups: dict[tuple[object, ...], list[Value]] = defaultdict(list)
    for depth, layer in enumerate(layers):
        for node in layer:
            if len(layers) <= MAX_DEPTH and node.size > 1:
                groups[node.op, depth, expression(node), id(module_of(node))].append(node)
            else:  # One number says little, as does one link of a long chain: judge them together.
                groups[node.op, depth if len(layer) > 3 else len(layers) - 1].append(node)
    for (op, layer_index, *_), nodes in groups.items():
        is_output = layer_index == len(layers) - 1 and not _feeds_weights(net, nodes[0])
        judge = _dead if op is ops.relu else _saturated
        if finding := judge(net, nodes, is_output):
            yield finding


def _feeds_weights(net: NetworkInfo, node: Value) -> bool:
    return any(x is node for product in net.products for x in product.inputs)


def _weights_before(node: Value) -> Value | None:
    """The product whose result, with a bias perhaps, an activation is applied to."""
    x = node.inputs[0]
    candidates = parents(x) if x.op is ops.add else [x]
    return next((p for p in candidates if p.inputs and p.op.kind == "product"), None)


def _joined(arrays: list[Operand]) -> np.ndarray:
    return np.concatenate(arrays, axis=None)


def _saturated(net: NetworkInfo, nodes: list[Value], is_output: bool) -> Finding | None:
    node, op = nodes[0], op_of(nodes[0])
    (rule,) = op.rules
    y, x = (_joined([n.saved[i] for n in nodes]) for i in (0, 1))
    flat = rule(1, y, x) < FLAT * rule(1, op.forward(0.0), 0.0)
    if not flat.size or flat.mean() < (0.8 if flat.size >= 32 else 1):
        return None
    # A confident output is flat too, but its gradient does not try to pull it back.
    pulled_back = flat & (np.sign(_joined([net.gradients[n] for n in nodes])) == np.sign(x))
    if is_output and node.op is ops.sigmoid and pulled_back.mean() < 0.2:
        return None
    # Many units on one input divide its range between them, so each is flat for most samples by design.
    product = _weights_before(node)
    one_input = product is not None and np.shape(product.saved[1])[-1:] == (1,)
    if one_input and (~flat).mean() * node.shape[-1] >= 2:
        return None
    return Finding.at(
        net,
        node,
        "saturated",
        f"{net.name_with_module(node)} is saturated: {flat.mean():.0%} of its outputs are on the flat ends",
        f"Its inputs reach ±{text.number(text.magnitude(x))}, where the slope is under {FLAT:.0%} of its "
        "steepest, so the weights before it hardly learn.",
        "Scale the inputs of its layer to about ±1, or start from smaller weights, as with nn.init.glorot.",
    )


def _dead(net: NetworkInfo, nodes: list[Value], is_output: bool) -> Finding | None:
    node = nodes[0]
    if is_output and _weights_before(node) is None and not node.scope:
        return None  # a hinge or a penalty, which is meant to reach zero
    outputs = [n.saved[0] for n in nodes]
    alike = node.ndim and node.size and all(n.shape == node.shape for n in nodes)
    if alike and node.ndim > 2 and (layer := net.source_layer(node)) and layer.unit_axes:
        outputs = [np.moveaxis(y, layer.unit_axes[1], -1) for y in outputs]  # a convolution's channels
    y = _joined(outputs)
    units = outputs[0].shape[-1] if alike else y.size
    if y.size < 12:  # So few may all be off by chance.
        return None
    dead = ~y.reshape(-1, units).any(axis=0)
    rows = y.size // units
    if not (dead.all() or (dead.mean() >= 0.75 and dead.sum() >= 12 and rows >= 16)):
        return None
    remedy = "Centre the data and start the biases at zero, or use nn.LeakyReLU."
    if any(record_of(p).was_updated for p in trained_leaves(node)):
        remedy = "Steps that are too long do this: start afresh with a lower learning rate."
    return Finding.at(
        net,
        node,
        "dead",
        f"{net.name_with_module(node)} has dead ReLUs: {dead.sum():,} of {units:,} units gave only zeros",
        "Their inputs are never positive, so their slope is 0 and the weights before them cannot recover.",
        remedy,
    )


def _vanishing_or_exploding(net: NetworkInfo, layers: list[list[Value]]) -> Iterator[Finding]:
    sizes = np.array([max([text.magnitude(net.gradients[n]) for n in layer]) for layer in layers])
    reached = np.flatnonzero((sizes > 0) & np.isfinite(sizes))
    if len(reached) < 3:
        return
    steps = -np.diff(np.log10(sizes[reached]))
    if abs(steps.mean()) < np.log10(1.05):  # Any long chain drifts.
        return
    # One large step is a change of units, or a flat layer. A trend remains without it.
    if steps.sum() < np.log10(VANISHING) and steps.sum() - steps.min() < -2:
        kind, verb, effect = "vanishing", "vanishes", "the first layers hardly learn"
        remedy = 'Use fewer layers, or nn.MLP(sizes, "relu"), which starts from weights that suit depth.'
    elif steps.sum() > np.log10(EXPLODING) and steps.sum() - steps.max() > 1.5:
        kind, verb, effect = "exploding", "explodes", "a step that suits the last layer wrecks the first"
        remedy = "Start from smaller weights, as with nn.init.glorot, and lower the learning rate."
    else:
        return
    first, last = layers[reached[0]][0], layers[reached[-1]][0]
    yield Finding.at(
        net,
        first,
        kind,
        f"The gradient {verb}: it is {text.number(sizes[reached[-1]])} at {net.name_with_module(last)}, "
        f"but {text.number(sizes[reached[0]])} at {net.name_with_module(first)}",
        f"Each of {len(steps):,} layers multiplies it by about {10 ** steps.mean():.2g}, so {effect}.",
        remedy,
    )
