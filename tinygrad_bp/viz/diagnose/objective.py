"""Checks of `diagnose` for a loss that asks for the wrong thing, or for what the model cannot give."""

from collections.abc import Iterator

import numpy as np

from ...autograd import Value, array_ops, ops
from ...autograd.internals.traversal import parents
from ...nn import Dropout
from ...nn.logits import RECENT, classifications, probabilities_behind, unmoved
from ..common.network_info import NetworkInfo, is_linear
from ..common.nodes import is_computed, is_loss, module_of, only_argnum_needing_grad, op_of, other_operand
from ..common.text import number
from .findings import Diagnosis, Finding, SkipCheck

RANGES = {ops.tanh: (-1, 1), ops.relu: (0, np.inf), ops.softplus: (0, np.inf), ops.exp: (0, np.inf)}
OUT_OF_REACH = 0.05  # of the targets' variance; noise may put a few of them outside


def wrong_sign(net: Diagnosis) -> Iterator[Finding]:
    if net.root.size != 1 or not net.gradients or not net.value(net.root) < 0:
        return
    # An attack on a model moves its input, and a generator's loss gives all samples one label.
    attacks = net.optimizer and net.weight_layers and not any(id(p) in net.module_paths for p in net.trained)
    if (attacks and net.module_paths) or not any(map(_reads_targets, net.loss_nodes)):
        return
    if any(map(_weighs_by_rewards, net.loss_nodes)):
        return
    signs = [_sign_of_misfit(net, node) for node in net.loss_nodes if node in net.gradients]
    flipped = classifications(net.nodes, {x: -g for x, g in net.gradients.items()})
    if net.has_learned or any(scores.is_mostly_right and scores.loss < scores.chance for scores in flipped):
        return  # It has been maximised, as it should be.
    if 1 not in signs and (-1 in signs or flipped):
        yield Finding.at(
            net,
            net.root,
            "sign",
            f"The loss has the wrong sign: {net.name(net.root)} is {number(net.value(net.root).item())}, "
            "and falls as the predictions get worse",
            "It is a log-likelihood, or minus an error. Optimisers minimise, so they make the data unlikely.",
            "Negate it, as in -np.log(p).mean(), and train from fresh weights.",
        )


def no_minimum(net: Diagnosis) -> Iterator[Finding]:
    if net.optimizer is None:  # Any weighted sum of the outputs will do to look at a gradient.
        raise SkipCheck("pass optimizer=")
    steps = net.loss_nodes
    if not (net.root.size == 1 and net.products and net.products[-1] in net.weight_layers):
        return
    # A critic's loss is linear too, but it has no targets.
    if all(map(is_linear, steps)) and any(_reads_targets(x) and x.size > 1 for x in steps):
        yield Finding.at(
            net,
            net.root,
            "no minimum",
            f"The loss has no minimum: {net.name(net.root)} is linear in the model's outputs",
            "It falls for ever as the outputs run off, whether or not they are right.",
            "Square the errors before you add them up. For classes, give the scores to nn.cross_entropy.",
        )


def _reads_targets(node: Value) -> bool:
    if node.op is array_ops.index:
        return not all(isinstance(part, slice) for part in node.options["index"])
    constants = [x for x, needed in zip(node.saved[1:], node.needs_input_grad) if not needed]
    return any(np.size(x) > 1 and np.ptp(np.asarray(x, float)) > 0 for x in constants)


def _weighs_by_rewards(node: Value) -> bool:
    """Whether it multiplies by penalties, or multiplies the log-probabilities of choices by data."""
    argnum = only_argnum_needing_grad(node) if node.op is ops.multiply else None
    if argnum is None or np.size(rewards := other_operand(node, argnum)) < 2:
        return False
    x = node.inputs[argnum]
    source = x.inputs[0] if x.op is ops.log else x
    is_choice = source.op in (array_ops.index, array_ops.sum) and np.atleast_1d(source.saved[1]).shape[-1] > 1
    return bool(np.max(rewards) <= 0 or (is_choice and np.max(node.saved[1 + argnum]) <= 0))


def _sign_of_misfit(net: NetworkInfo, node: Value) -> int:
    """For a measure of fit, 1 if the loss rises as the fit gets worse, and -1 if it falls. Otherwise 0."""
    g, x = np.asarray(net.gradients[node]), node.inputs[0]
    g = g[g != 0]
    if not g.size:
        return 0
    if is_loss(node) or (_is_magnitude(node) and is_computed(x)):
        if g.max() > 0:
            return 1
        return -1 if is_loss(node) or _is_residual(x) else 0
    if node.op in (ops.log, array_ops.log_softmax):
        if g.min() < 0:
            return 1
        # An entropy or a policy gradient weighs each logarithm differently.
        is_probability = node.op is array_ops.log_softmax or _comes_from_probabilities(net, node)
        return -1 if is_probability and np.allclose(g, g[0], atol=0) else 0
    return 0


def _is_magnitude(node: Value) -> bool:
    if node.op is ops.multiply:
        return node.inputs[0] is node.inputs[1]
    is_square = node.op is ops.power and np.array_equal(node.saved[2], 2)
    return is_square or op_of(node).name in ("square", "abs")


def _is_residual(node: Value) -> bool:
    """Whether it is a difference from some data, perhaps over a scale."""
    if node.op in (ops.divide, ops.multiply):
        return any(x.op is ops.subtract and _reads_targets(x) for x in parents(node))
    return node.op is ops.subtract and _reads_targets(node)


def _comes_from_probabilities(net: NetworkInfo, log: Value) -> bool:
    earlier = [x for x in net.loss_nodes if x.serial < log.serial]
    return any(probabilities_behind(x) is not None for x in earlier[:RECENT])


def output_out_of_reach(net: Diagnosis) -> Iterator[Finding]:
    if net.prediction is None or not net.weight_layers:
        return
    output, targets = unmoved(net.prediction.node), net.prediction.targets
    if isinstance(module_of(output), Dropout):
        cause = "Dropout zeroes predictions at random, and no later layer can make up for that."
    elif (limits := _range_of(output)) is None:
        return
    elif net.classifications:
        if output.op not in (ops.relu, ops.tanh):
            return
        cause = "Logits must be free to take any size and sign, or the model cannot rule a class out."
    elif np.mean((targets - np.clip(targets, *limits)) ** 2) > OUT_OF_REACH * targets.var():
        cause = (
            f"It gives numbers from {number(limits[0])} to {number(limits[1])}, but the targets run from "
            f"{number(targets.min())} to {number(targets.max())}."
        )
    else:
        return
    yield Finding.at(
        net,
        output,
        "output activation",
        f"The output {net.name_with_module(output)} cannot reach the targets",
        cause,
        "Remove it, so that the model ends in a layer of weights.",
    )


def _range_of(node: Value) -> tuple[float, float] | None:
    if node.op is ops.maximum and np.array_equal(node.saved[2], 0):
        return RANGES[ops.relu]
    if node.op in RANGES:
        return RANGES[node.op]
    if probabilities_behind(node) is not None:
        return 0, 1
    argnum = only_argnum_needing_grad(node) if node.op in (ops.multiply, ops.add, ops.subtract) else None
    if argnum is None or np.size(constant := other_operand(node, argnum)) != 1:
        return None
    if limits := _range_of(unmoved(node.inputs[argnum])):  # They are scaled or shifted.
        operands = (np.array(limits), np.ravel(constant))
        ends = op_of(node).forward(operands[argnum], operands[1 - argnum])
        return ends.min(), ends.max()
    return None
