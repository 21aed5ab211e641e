"""Checks of `diagnose` for code that runs, but does not compute what was meant."""

from collections.abc import Iterator

import numpy as np

from ...autograd import Value, array_ops, ops
from ...autograd.internals.traversal import parents
from ...nn import Dropout, Module
from ...nn.logits import REMEDY, adds_up_to_one, in_unit_range, probabilities_behind, trained_leaves, unmoved
from ...nn.normalisation import BatchNorm
from ..common.network_info import NetworkInfo
from ..common.nodes import is_computed, module_calls, module_of, op_of, other_operand
from .findings import Diagnosis, Finding, SkipCheck

REDUCTIONS = ("sum", "mean", "norm")
HEAVY_DROPOUT = 0.9


def probabilities_as_logits(net: Diagnosis) -> Iterator[Finding]:
    for scores in net.classifications:
        if (source := probabilities_behind(scores.node)) is not None:
            best = np.e / (np.e + scores.logits.shape[1] - 1)
            yield Finding.at(
                net,
                source,
                "probabilities",
                f"{net.name_with_module(source)} holds probabilities, but the loss takes them as logits",
                "The loss applies a softmax or sigmoid of its own. From numbers between 0 and 1, that can "
                f"make no class more than {best:.0%} likely, so the loss stays high and learning is slow.",
                REMEDY,
            )


def column_meets_vector(net: Diagnosis) -> Iterator[Finding]:
    broadcasts = {node: sides for node in net.arrays if (sides := _column_and_vector(node))}
    # A graph that pairs some numbers with themselves is about pairs.
    about_pairs = {node.shape for node, sides in broadcasts.items() if _pairs_on_purpose(node, *sides)}
    for node, (column, vector) in broadcasts.items():
        if node.shape not in about_pairs and _is_only_reduced(net, node, set(broadcasts)):
            n = len(node)
            yield Finding.at(
                net,
                node,
                "broadcast",
                f"A column met a vector and became a square in {net.name(node)}: "
                f"shapes ({n}, 1) and ({n},) gave ({n}, {n})",
                f"Broadcasting paired each row of the column ({net.operand(node, column)}) with all of the "
                f"vector ({net.operand(node, vector)}). A model trained so learns only the mean.",
                "Give both one shape, with .ravel() on the column or [:, None] on the vector.",
            )


def _column_and_vector(node: Value) -> tuple[int, int] | None:
    """The argnums of a column and a vector of one length that an op broadcasts against each other."""
    if op_of(node).kind != "elementwise" or node.ndim != 2 or len(node) < 2:
        return None
    n, shapes = len(node), [np.shape(x) for x in node.saved[1:]]
    if (n, 1) in shapes and (n,) in shapes and (n, n) not in shapes:
        return shapes.index((n, 1)), shapes.index((n,))
    return None


def _pairs_on_purpose(node: Value, column_argnum: int, vector_argnum: int) -> bool:
    column, vector = node.inputs[column_argnum], node.inputs[vector_argnum]
    if not isinstance(column, Value):
        return False
    if column.op is array_ops.index and any(part is None for part in column.options["index"]):
        return True  # x[:, None] is how pairs are asked for.
    if not isinstance(vector, Value):
        return False
    return (vector.requires_grad and unmoved(column).ndim == 1) or unmoved(column) is unmoved(vector)


def labels_pick_columns(net: Diagnosis) -> Iterator[Finding]:
    for node in net.arrays:
        if _is_columns_of_labels(node) and _is_only_reduced(net, node, {node}):
            yield Finding.at(
                net,
                node,
                "broadcast",
                f"{net.operand(node, 0)}[:, labels] gave a table of shape {node.shape}, "
                "not one element of each row",
                "It takes a whole column for each label, so each sample is scored on all the labels. "
                "A model trained so learns only how common each class is.",
                "Index the rows too: [np.arange(len(labels)), labels].",
            )


def _is_columns_of_labels(node: Value) -> bool:
    if node.op is not array_ops.index or np.ndim(node.saved[1]) != 2 or len(node.options["index"]) != 2:
        return False
    n, (rows, labels) = len(node.saved[1]), node.options["index"]
    is_table = node.shape == (n, n) and np.shape(labels) == (n,) and (rows is ... or isinstance(rows, slice))
    # A choice of columns, by number or by mask, takes none twice.
    return is_table and len(np.unique(np.arange(node.inputs[0].shape[1])[labels])) < n


def _is_only_reduced(net: NetworkInfo, square: Value, broadcasts: set[Value]) -> bool:
    """Whether nothing ever uses a square as a matrix: it is worked on by the element, and then added up."""
    squares = set(broadcasts)
    for node in net.nodes:
        if node.inputs and node.shape == square.shape and node.op and node.op.kind == "elementwise":
            whole = [x for x in node.inputs if np.shape(x) == square.shape]
            from_squares = [isinstance(x, Value) and x in squares for x in whole]
            if node.op is ops.where:  # Its mask comes from a comparison, which is not recorded.
                from_squares = from_squares[1:]
            if whole and all(from_squares):
                squares.add(node)
    reached = {square}
    for node in net.nodes:
        if node.op and any(x in reached for x in parents(node)):
            if node not in squares and node.op.name not in REDUCTIONS:
                return False
            if node.size > 1:
                reached.add(node)
    return True


def wrong_axis(net: Diagnosis) -> Iterator[Finding]:
    yield from _normalised_along_rows(net)
    yield from _softmax_of_one(net)


def _normalised_along_rows(net: NetworkInfo) -> Iterator[Finding]:
    for node in net.arrays:
        if node in net.gradients and node.size and node not in net.hidden:
            classes = _class_axis(net, node)
            if classes is None or _is_averaging_weights(net, node):
                continue
            others = [(axis,) for axis in range(node.ndim) if axis != classes] + [tuple(range(node.ndim))]
            wrong = next((axis for axis in others if _is_normalised(net, node, axis)), None)
            if wrong is None or _is_normalised(net, node, (classes,)) or _picks_one(net, node, wrong):
                continue
            along = f"along axis {wrong[0]}" if len(wrong) == 1 else "over the whole array"
            yield Finding.at(
                net,
                node,
                "axis",
                f"{net.name_with_module(node)} is normalised {along}, across the rows, "
                f"but its {node.shape[classes]} classes lie along axis {classes}",
                "The samples compete with each other, not the classes, so each prediction depends on "
                "the rest of its batch.",
                f"Use axis={-1 if classes == node.ndim - 1 else classes}, with keepdims=True in a sum.",
            )


def _softmax_of_one(net: NetworkInfo) -> Iterator[Finding]:
    for node in net.arrays:
        # Attention over one token is such a softmax too, but it weighs something.
        if _is_certain_class(node) and net.source_layer(node) and not _is_averaging_weights(net, node):
            yield Finding.at(
                net,
                node,
                "axis",
                f"{net.name_with_module(node)} takes a softmax over a single score",
                "A lone class has the probability 1 whatever its score, so the weights get no gradient.",
                "Give the last layer an output for each class. For yes or no, keep the one output and use "
                "binary_cross_entropy_with_logits, or a sigmoid.",
            )


def _is_certain_class(node: Value) -> bool:
    """Whether a node is a column of probabilities that are all 1, or of their logarithms."""
    if node.shape[-1] != 1 or not node.size:
        return False
    if node.op is array_ops.log_softmax:
        return not node.saved[0].any()
    return node.op in (array_ops.softmax, ops.divide) and bool((node.saved[0] == 1).all())


def _class_axis(net: NetworkInfo, node: Value) -> int | None:
    """That of the last layer's units or, with no such layer, the one along which the loss picks a label."""
    if layer := net.source_layer(node):
        return layer.unit_axes[1] if layer.unit_axes else None
    axes = [axis for axis in range(node.ndim) if node.shape[axis] > 1 and _picks_one(net, node, (axis,))]
    return axes[0] if len(axes) == 1 else None


def _picks_one(net: NetworkInfo, node: Value, axis: tuple[int, ...]) -> bool:
    return bool((np.count_nonzero(net.gradients[node], axis) == 1).all())


def _is_normalised(net: NetworkInfo, node: Value, axis: tuple[int, ...]) -> bool:
    x = net.value(node)
    if in_unit_range(x) and adds_up_to_one(node, x, 1, axis):
        return True
    if x.max() <= 0:
        return adds_up_to_one(node, np.exp(x), np.exp(x), axis)
    is_scores = any(scores.node is node for scores in net.classifications)
    return is_scores and adds_up_to_one(node, x * x, x, axis)


def _is_averaging_weights(net: NetworkInfo, node: Value) -> bool:
    """Whether a node's numbers are the weights of an average, as in attention and pooling."""
    for user, argnum in net.uses.get(node, ()):
        if op_of(user).kind == "product" or (op_of(user).kind == "move" and _is_averaging_weights(net, user)):
            return True
        if user.op is ops.multiply:
            other = user.inputs[1 - argnum]
            is_label = in_unit_range(other_operand(user, argnum)) and not is_computed(other)
            if np.size(other) > 1 and not is_label:
                return True
    return False


def prediction_in_training_mode(net: Diagnosis) -> Iterator[Finding]:
    root = net.root
    if root.grad is not None or not (root.ndim or root.detached_by):
        return  # It is a loss to train on.
    if root.detached_by:  # The graph is gone, so only the modules' present mode can tell.
        owners = [net.model] if net.model is not None else [call[0] for call in module_calls(root.scope)[:1]]
        used = [(module, root) for owner in owners for _, module in owner.named_modules() if module.training]
    else:
        made = [(node.scope[0], node) for node in net.nodes if node.scope and node.inputs]
        used = [(module, node) for module, node in made if module.training or isinstance(module, Dropout)]
    for module, node in used:
        if _depends_on_mode(module):
            remedy = "Call model.eval() before you predict or validate, and model.train() to go on training."
            if not root.detached_by and _is_held_by_no_caller(module, node):
                remedy = (
                    "Create the layer in __init__, not in forward, and keep it in an attribute. "
                    "Only then does model.eval() reach it."
                )
            yield Finding.at(
                net,
                node,
                "training mode",
                f"{net.name(root)} was computed in training mode (module {net.title(module)})",
                "In that mode dropout zeroes units at random and batch normalisation uses the batch's own "
                "statistics, so predictions are noisy or depend on the other rows.",
                remedy,
            )


def training_in_evaluation_mode(net: Diagnosis) -> Iterator[Finding]:
    if net.model is None:
        raise SkipCheck("pass model=")
    if net.model.training:
        return
    if net.root.grad is None or not (net.optimizer or any(map(net.was_stepped, net.trained))):
        raise SkipCheck("in evaluation mode, only backward() and optimizer= show that a loss is for training")
    # The mode may have been switched since, so go by the graph: a Dropout that is off records nothing.
    called = {id(module_of(node)) for node in net.nodes if node.inputs}
    modules = [module for _, module in net.model.named_modules()]
    off: list[Module] = [m for m in modules if isinstance(m, Dropout) and m.p and id(m) not in called]
    off += [m for m in modules if isinstance(m, BatchNorm) and getattr(m, "running_mean", None) in net.uses]
    if off := [module for module in off if not _is_frozen(net, module, modules)]:
        yield Finding.at(
            net,
            net.root,
            "evaluation mode",
            f"The model is being trained in evaluation mode (module {net.title(off[0])})",
            "In that mode dropout does nothing, and batch normalisation does not follow the data.",
            "Call model.train() before you train, and again after each validation or bp.fit.",
        )


def _is_frozen(net: Diagnosis, layer: Module, modules: list[Module]) -> bool:
    """Whether a layer has parameters that do not train. With none, the smallest block around it decides."""
    blocks = [m.parameters() for m in modules if any(layer is inner for _, inner in m.named_modules())]
    held = set(net.optimizer.params if net.optimizer else net.trained)
    return not all(p.requires_grad and p in held for p in min(filter(None, blocks), key=len, default=[]))


def heavy_dropout(net: Diagnosis) -> Iterator[Finding]:
    for node in net.arrays:
        if isinstance(module := module_of(node), Dropout) and module.p >= HEAVY_DROPOUT:
            yield Finding.at(
                net,
                node,
                "dropout",
                f"Module {net.title(module)} zeroes {module.p:.0%} of its inputs",
                "Its p is the fraction to drop, not to keep, so little of the signal gets through.",
                "Use a p from 0.1 to 0.5.",
            )


def step_function(net: Diagnosis) -> Iterator[Finding]:
    for node in net.nodes:
        if node.op and node.op.slopes == ("0",) and node in net.gradients:
            if not any(np.any(net.gradients.get(p, 0)) for p in trained_leaves(node)):
                yield Finding.at(
                    net,
                    node,
                    "step function",
                    f"No gradient passes through {net.name(node)} = {net.formula(node)}",
                    "Its slope is 0 everywhere, so the weights before it cannot learn.",
                    "Train on the numbers from before it, or on their sigmoid. Round only to predict.",
                )
            return  # Each try walks the graph, so only the first is made.


def _is_held_by_no_caller(module: Module, node: Value) -> bool:
    """Whether other modules called the one that made `node`, and none of them has it as a submodule."""
    callers = [call[0] for call in module_calls(node.scope)[:-1]]
    return bool(callers) and not any(m is module for caller in callers for _, m in caller.named_modules())


def _depends_on_mode(module: Module) -> bool:
    if isinstance(module, Dropout):
        return module.p > 0
    # Does any `forward` of its classes read `self.training`?
    codes = [getattr(vars(kind).get("forward"), "__code__", None) for kind in type(module).__mro__]
    return any(code and "training" in code.co_names for code in codes)
