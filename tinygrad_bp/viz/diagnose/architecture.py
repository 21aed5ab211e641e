"""Checks of `diagnose` for layers that are put together wrongly."""

from collections.abc import Iterator
from itertools import accumulate, chain
from operator import mul
from typing import NamedTuple

import numpy as np

from ...autograd import Value, array_ops, ops
from ...autograd.base.types import Shape
from ...autograd.internals.nan_safe import propagate_nan_safe
from ...autograd.internals.traversal import ancestors
from ...nn import GRU, LSTM, RNN, Dropout, MultiheadAttention
from ...nn.logits import unmoved
from ...nn.normalisation import BatchNorm
from ..common.network_info import NetworkInfo, WeightLayer, is_linear
from ..common.nodes import is_computed, module_calls, module_of, op_of
from .findings import Diagnosis, Finding
from .replay import Replay

MASK_SCORES = "np.where(mask, scores, -np.inf) before the softmax"


def weights_made_in_forward(net: Diagnosis) -> Iterator[Finding]:
    known = set(net.optimizer.params if net.optimizer else ())
    start = next((node.serial for node in net.nodes if node.inputs), 0)
    for weights in _weights(net):
        if weights.scope:  # A module may make a layer at its first call, and keep it.
            call = module_calls(weights.scope)[0]
            is_new = any(outer is call for outer in module_calls(net.uses[weights][0][0].scope))
            is_kept = net.optimizer is None and any(weights is p for p in call[0].parameters())
        else:  # `forward` is a plain function, or was called directly.
            is_new, is_kept = weights.serial > start, net.optimizer is None
        if is_new and not is_kept and weights not in known:
            yield Finding.at(
                net,
                weights,
                "new weights",
                f"Weights of shape {weights.shape} are made during the forward pass",
                "Each call starts them afresh, and no optimiser holds them, so they never train.",
                "Make the layer once, in __init__, and keep it in an attribute. "
                "If the numbers are a constant, pass requires_grad=False.",
            )


def _weights(net: NetworkInfo) -> Iterator[Value]:
    """The weights of the layers. Data may be made into a Value inside `forward`, as the left factor."""
    for node, layer in net.weight_layers.items():
        if layer.argnum == 1 or node.op is not array_ops.matmul:
            yield layer.weights
    yield from net.embedding_tables


def no_nonlinearity(net: Diagnosis) -> Iterator[Finding]:
    for node in chain(_redundant_layers(net), _redundant_neurons(net)):
        yield Finding.at(
            net,
            node,
            "linear",
            f"There is no nonlinearity between {net.name_with_module(node)} and the layer before it",
            "Two linear layers in a row compute no more than one does.",
            "Put an activation such as nn.ReLU() or np.tanh between them, and pass its result on.",
        )


def _redundant_layers(net: NetworkInfo) -> Iterator[Value]:
    """A narrow layer between two wider ones is not redundant: it limits the rank."""
    layers = list(net.weight_layers.values())
    deeper = [layer for layer in layers if is_computed(layer.input)]
    if not deeper:
        return
    # A network that is linear throughout. A recurrence, which comes back to its weights, may be meant so.
    if all(map(is_linear, net.hidden)) and not is_computed(layers[0].input):
        weights = [x.weights for node in ancestors(layers[-1].node) if (x := net.weight_layers.get(node))]
        ends = min(np.size(layers[0].input), layers[-1].node.size)
        if len(set(weights)) == len(weights) > 1 and all(layer.input.size >= ends for layer in deeper):
            yield deeper[0].node
    for layer in deeper:
        x = layer.input
        if isinstance(module_of(x), Dropout) and len(net.uses[x]) == 1:  # It is no activation.
            x = x.inputs[0]
        before = net.source_layer(x) if is_computed(x) else None
        if before and before.sums is x and _is_plain_hidden_layer(net, before, layer):
            yield layer.node


def _is_plain_hidden_layer(net: NetworkInfo, layer: WeightLayer, following: WeightLayer) -> bool:
    """A projection, a factor or the output of a block may go straight into other weights."""
    has_bias = layer.sums is not layer.node or any(layer.node.needs_input_grad[2:])
    first, second = (module_calls(x.node.scope)[:-1] for x in (layer, following))
    in_one_block = list(map(id, first)) == list(map(id, second))
    is_wide = layer.sums.size >= max(np.size(layer.input), following.sums.size) and layer.sums.ndim <= 2
    is_factor = not has_bias or any(layer.input is node for node in net.embeddings)
    return in_one_block and is_wide and not is_factor and len(net.uses[layer.sums]) == 1


def _redundant_neurons(net: NetworkInfo) -> Iterator[Value]:
    """Likewise for a network whose weights are scalars."""
    if len(net.neurons) > 1:
        hidden = ancestors(*chain.from_iterable(net.neurons))
        if all(map(is_linear, hidden)):
            yield net.uses[net.neurons[0][0]][0][0]


def reshape_for_transpose(net: Diagnosis) -> Iterator[Finding]:
    for node in net.arrays:
        if node.op is array_ops.reshape and not net.is_module_state(unmoved(node)):
            old = node.saved[1].shape
            if length := _axis_moved_by_reshape(old, node.shape):
                yield Finding.at(
                    net,
                    node,
                    "reshape",
                    f"The reshape from {old} to {node.shape} in {net.name_with_module(node)} mixes up "
                    f"the {length:,} samples or positions",
                    "A reshape keeps the numbers in their order and only cuts them anew, so each new slice "
                    "is made of pieces of several old ones.",
                    "Move axes with .T, .transpose or .swapaxes. A reshape only joins or splits them.",
                )


def _axis_moved_by_reshape(old_shape: Shape, new_shape: Shape) -> int | None:
    """The length of an axis that turns up in another place, though none were just joined or split."""
    old, new = ([n for n in shape if n != 1] for shape in (old_shape, new_shape))
    is_first_axis = old[:1] != new[:1]
    while old and new and old[0] == new[0]:
        del old[0], new[0]
    if not (old and new) or new[0] in accumulate(old, mul) or old[0] in accumulate(new, mul):
        return None
    if old[0] in new:
        return old[0]
    return new[0] if is_first_axis and new[0] in old else None


def sequence_along_batch(net: Diagnosis) -> Iterator[Finding]:
    if net.prediction is None:
        return
    for node in net.arrays:
        module = module_of(node)
        if isinstance(module, RNN | GRU | LSTM) and node.op is array_ops.stack and node.ndim == 3:
            length, batch, _ = node.shape
        elif isinstance(module, MultiheadAttention) and node.op is array_ops.softmax and node.ndim == 4:
            batch, _, length, _ = node.shape
        else:
            continue
        # The targets show which is which: there is one for each sample, or they are the next tokens.
        one_each = len(net.prediction.targets) == length and batch not in net.prediction.node.shape
        steps = {x.tokens.shape[axis] for x in _sequences(net) for axis in x.time_axes}
        if length != batch > 1 and (one_each or steps == {batch}):
            yield Finding.at(
                net,
                node,
                "batch axis",
                f"Module {net.title(module)} runs along the batch: it takes the {length:,} samples for "
                f"steps, and their {batch:,} steps for samples",
                "So each prediction depends on other samples, and not on the rest of its own sequence.",
                f"Build it with batch_first={not module.batch_first}.",
            )
        return  # Later layers get their axes from the first.


def attention_axis(net: Diagnosis) -> Iterator[Finding]:
    for _, weights, keys in _attention(net):
        axes = [axis for axis in range(weights.ndim) if np.allclose(net.value(weights).sum(axis), 1)]
        if axes and keys not in axes:
            yield Finding.at(
                net,
                weights,
                "axis",
                f"The attention weights {net.name_with_module(weights)} add up to 1 along axis {axes[-1]}, "
                f"but the product that follows sums over axis {keys}",
                "So each query's result is no average of the values, and depends on the other queries.",
                f"Take the softmax over the keys, with axis={keys - weights.ndim}.",
            )


def mask_of_zeros(net: Diagnosis) -> Iterator[Finding]:
    for scores, weights, _ in _attention(net):
        is_masked = any(
            x.op in (ops.multiply, ops.where) for x in ancestors(weights) if x.serial > scores.serial
        )
        if is_masked and weights.op is array_ops.softmax and net.value(scores)[weights.saved[1] == 0].any():
            yield Finding.at(
                net,
                weights.inputs[0],
                "mask",
                f"A mask sets attention scores to 0 in {net.name_with_module(weights.inputs[0])}",
                "The softmax still gives weight to a score of 0, so the masked positions are seen.",
                f"Use {MASK_SCORES}.",
            )


def _attention(net: NetworkInfo) -> Iterator[tuple[Value, Value, int]]:
    """Each product of queries and keys, its softmax, and the axis of that which the next product sums."""
    layers = {node for node, layer in net.weight_layers.items() if layer.weights not in net.embedding_tables}
    for weights in net.arrays:
        uses = net.uses.get(weights, ())
        # Weights that have a second use may be normalised again, as in slot attention.
        if weights.op not in (array_ops.softmax, ops.divide) or len(uses) != 1 or not weights.size:
            continue
        user, argnum = uses[0]
        if isinstance(module_of(user), Dropout) and net.uses.get(user):
            user, argnum = net.uses[user][0]
        if op_of(user).kind == "product" and len(user.inputs) == 2:
            scores = next((x for x in ancestors(weights)[::-1] if x.op and x.op.kind == "product"), None)
            if scores is not None and scores not in layers and scores.shape == weights.shape:
                yield from ((scores, weights, axis) for axis in _summed_axes(user, argnum))


def _summed_axes(product: Value, argnum: int) -> Iterator[int]:
    """If one factor adds up to 1 along the summed axis, and the other is all ones, so is the result."""
    factors = [np.ones(np.shape(x)) for x in product.saved[1:]]
    uneven = np.random.default_rng(0).uniform(1, 2, factors[argnum].shape)
    for axis in range(uneven.ndim):
        factors[argnum] = uneven / uneven.sum(axis, keepdims=True)
        if np.allclose(op_of(product).forward(*factors, **product.options), 1):
            yield axis


def sees_its_targets(net: Diagnosis) -> Iterator[Finding]:
    for sequence in _sequences(net):
        if any(_first_depends_on(net, sequence, axis)[1] for axis in sequence.time_axes):
            cause = "Its output at one position depends on the next input, which is that position's target."
            remedy = (
                f"Let it look only backwards: mask attention with is_causal=True or, by hand, {MASK_SCORES}; "
                "pad a convolution on the left alone; and run a recurrence in one direction."
            )
        elif net.classifications and np.array_equal(sequence.tokens, sequence.targets):
            if any(_first_depends_on(net, sequence, axis)[1:].any() for axis in (0, 1)):
                continue  # An autoencoder has such targets too, but it reads the whole sequence first.
            cause = "The targets are the inputs themselves, so it learns to copy them."
            remedy = "Shift them by one: tokens[..., :-1] are the inputs, and tokens[..., 1:] the targets."
        else:
            continue
        summary = "The model sees the token that it must predict"
        yield Finding.at(net, sequence.source, "leak", summary, cause, remedy)


class Sequences(NamedTuple):
    """A batch of inputs that has a target for each token. The batch and the time are the first two axes."""

    source: Value  # holds a vector for each token
    tokens: np.ndarray
    targets: np.ndarray

    @property
    def time_axes(self) -> list[int]:
        """The axes along which each target is the next token."""
        found = []
        for axis in (0, 1):
            tokens, targets = np.moveaxis(self.tokens, axis, 0), np.moveaxis(self.targets, axis, 0)
            if len(tokens) > 2 and (tokens != tokens[0]).any() and np.array_equal(tokens[1:], targets[:-1]):
                found.append(axis)
        return found


def _sequences(net: NetworkInfo) -> Iterator[Sequences]:
    if net.prediction is None:
        return
    inputs = [(node, node.options["index"][0]) for node in net.embeddings]
    for node, layer in net.weight_layers.items():
        data = unmoved(layer.input) if isinstance(layer.input, Value) else layer.input
        if not is_computed(data) and np.ndim(data) == 3:
            inputs.append((data, net.value(data)) if isinstance(data, Value) else (node, data))
    for source, tokens in inputs:
        targets = net.prediction.targets
        if net.classifications and tokens.ndim < 3:
            targets = targets.argmax(1)
        # One row of ids is a sequence, unless batch normalisation takes it for a batch.
        if tokens.ndim == 1 and not any(isinstance(module_of(x), BatchNorm) for x in net.arrays):
            tokens = tokens[None]
        if tokens.ndim in (2, 3) and tokens.size == targets.size:
            yield Sequences(source, tokens, targets.reshape(tokens.shape))


def _first_depends_on(net: NetworkInfo, sequence: Sequences, axis: int) -> np.ndarray:
    """For each position along `axis`, whether the predictions at the first position depend on its token."""
    assert net.prediction is not None
    source, shape = sequence.source, sequence.tokens.shape[:2]
    copies = Replay(net, {source: net.value(source)}).copies
    output = copies.get(net.prediction.node)
    if output is None or output.size % np.prod(shape) or source.size % np.prod(shape):
        return np.zeros(shape[axis], bool)
    seed = np.cos(np.arange(output.size, dtype=output.dtype)).reshape(*shape, -1)
    np.moveaxis(seed, axis, 0)[1:] = 0
    g = propagate_nan_safe(output, seed.reshape(output.shape)).get(copies[source], np.zeros(source.shape))
    return g.reshape(*shape, -1).any((1 - axis, 2))
