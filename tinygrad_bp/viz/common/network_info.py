"""The parts of a network in a graph: its layers of weights, its scalar neurons, and what it classifies."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...autograd import Value, array_ops, ops
from ...autograd.internals.traversal import inputs_needing_grad, parents
from ...nn.logits import Classification, classifications, unmoved
from .graph_info import GraphInfo, is_loss


def is_trainable_leaf(x: Any) -> bool:
    return isinstance(x, Value) and x.requires_grad and not x.inputs


def is_computed(x: Any) -> bool:
    """Whether an input follows from something trainable, as data and weights themselves do not."""
    return isinstance(x, Value) and x.requires_grad and bool(unmoved(x).inputs)


@dataclass(eq=False)
class WeightLayer:
    """A product of weights and a layer's input."""

    node: Any
    slot: int  # of the weights; the input has the other of the first two
    sums: Value  # the product with its bias added

    @property
    def weights(self) -> Value:
        return unmoved(self.node.inputs[self.slot])

    @property
    def input(self) -> Any:
        return self.node.inputs[1 - self.slot]

    @cached_property
    def unit_axes(self) -> tuple[int, int] | None:
        """The axis along which the units lie, in the weights as given and in the result."""
        node = self.node
        operands = [np.zeros(np.shape(x)) + (slot < 2) for slot, x in enumerate(node.saved[1:])]
        shape = operands[self.slot].shape
        for axis in (axis for axis, n in enumerate(shape) if n > 1 and node.size):
            # One unit's weights alone light up one slice of the result.
            operands[self.slot] = np.zeros(shape)
            np.moveaxis(operands[self.slot], axis, 0)[0] = 1
            lit = np.asarray(node.op.forward(*operands, **node.options)) != 0
            for place, n in enumerate(lit.shape):
                if n == shape[axis] and not np.moveaxis(lit, place, 0)[1:].any():
                    return axis, place
        return None


class NetworkInfo(GraphInfo):
    """A survey that also reads the graph as a network, as far as it is one."""

    @cached_property
    def arrays(self) -> list[Value]:
        """The computed nodes that have rows and columns."""
        return [node for node in self.nodes if node.inputs and node.saved[0].ndim > 1]

    @cached_property
    def products(self) -> list[Value]:
        return [node for node in self.nodes if node.inputs and node.op and node.op.kind == "product"]

    @cached_property
    def weight_layers(self) -> dict[Value, WeightLayer]:
        """The products that have trained weights for a factor, oldest first."""
        found = {}
        for node in self.products:
            users = [user for user, _ in self.uses.get(node, ())]
            biased = len(users) == 1 and users[0].op is ops.add and users[0].shape == node.shape
            bias = (
                next((x for x in parents(users[0]) if is_trainable_leaf(unmoved(x))), None)
                if biased
                else None
            )
            if (slot := self._slot_of_weights(node, bias)) is not None and node in self.gradients:
                found[node] = WeightLayer(node, slot, node if bias is None else users[0])
        return found

    def _slot_of_weights(self, node: Any, bias: Value | None) -> int | None:
        factors = {
            slot: unmoved(node.inputs[slot])
            for slot in inputs_needing_grad(node)
            if slot < 2 <= len(node.inputs)
        }
        slots = [slot for slot, x in factors.items() if is_trainable_leaf(x)]
        if node.op is array_ops.linear:
            return 1 if 1 in slots else None
        if len(slots) < 2:
            return slots[0] if slots else None
        if factors[0] is factors[1]:
            return None
        # The data is a Value too. Rows are samples, unless a Module or a column of biases says otherwise.
        held = [slot for slot in slots if id(factors[slot]) in self.paths]
        by_columns = bias is not None and bias.size > 1 and bias.shape[-1] == 1
        return held[-1] if held else 0 if by_columns or node.inputs[0].ndim > node.inputs[1].ndim == 1 else 1

    @cached_property
    def hidden(self) -> set[Value]:
        """The nodes whose results go on to a layer of weights."""
        found: set[Value] = set()
        for node in reversed(self.nodes) if self.weight_layers else ():
            if node in found or node in self.weight_layers:
                found.update(parents(node))
        return found

    @cached_property
    def neurons(self) -> list[list[Value]]:
        """The hidden neurons of a network whose weights are scalars, each as its nodes, one for each row."""
        scalars = {node for node in self.nodes if not node.inputs and node.size == 1}
        outgoing = defaultdict(list)
        for node in self.nodes if len(scalars) > 2 else ():  # Fewer weights make no layer.
            if node.op is ops.multiply and len(inputs_needing_grad(node)) == 2:
                for x, weight in (node.inputs, node.inputs[::-1]):
                    if x.inputs and weight in scalars:
                        outgoing[x].append(weight)
        found = defaultdict(list)
        for x, weights in outgoing.items():
            found[frozenset(weights)].append(x)
        return list(found.values())

    @cached_property
    def classifications(self) -> list[Classification]:
        return classifications(self.nodes, self.gradients)

    @cached_property
    def _after_the_network(self) -> list[Any]:
        """The steps since the last product, newest first."""
        start = self.products[-1].serial if self.products else -1
        return [node for node in reversed(self.nodes) if node.inputs and node.serial > start]

    @cached_property
    def comparison(self) -> Any:
        """The loss, or the difference between predictions and targets, if there is one for several rows."""
        return next(filter(_compares_rows, self._after_the_network), None)

    @cached_property
    def _misfit(self) -> float:
        """The loss, over what it would be if the predictions went with the wrong rows: 1 for a mere guess.

        With one row, or a loss of the user's own that hides its targets, 0 if the loss is near zero.
        """
        if self.classifications and len((scores := self.classifications[0]).logits) > 1:
            if scores.loss > scores.chance and not scores.is_mostly_right:
                return 1
            return _over_other_rows(lambda z: scores._replace(logits=z).loss, scores.logits)
        if (node := self.comparison) is not None:
            return _over_other_rows(partial(_score, node), node.saved[1])
        signs = (ops.subtract, ops.log, ops.softplus)
        looks_like_loss = any(is_loss(node) or node.op in signs for node in self._after_the_network)
        return (
            0 if looks_like_loss and self.root.size == 1 and 0 <= self.value(self.root).item() < 0.05 else 1
        )

    @property
    def has_learned(self) -> bool:
        return self._misfit < 0.6

    @property
    def fits_closely(self) -> bool:
        return self._misfit < 0.1

    def source_layer(self, node: Any) -> WeightLayer | None:
        """The layer that a node was made from, element by element or along an axis, with nothing moved."""
        while node is not None and node not in self.weight_layers:
            if not node.inputs or node.op.kind not in ("elementwise", "axis"):
                return None
            node = next((x for x in parents(node) if x.shape == node.shape and x.requires_grad), None)
        return self.weight_layers.get(node)

    def name_with_module(self, node: Value) -> str:
        """A node's name, with the module that made it."""
        return self.name(node) + f" (module {self.module(node)})" * bool(node.scope)


def _compares_rows(node: Any) -> bool:
    if not (is_loss(node) or node.op is ops.subtract):
        return False
    a, b = (np.shape(x) for x in node.saved[1:3])
    return a == b and a[:1] > (1,) and len(inputs_needing_grad(node)) == 1


def _score(node: Any, first: Any) -> float:
    result = node.op.forward(first, *node.saved[2:], **node.options)
    return np.sum(result) if is_loss(node) else np.mean(result * result)


def _over_other_rows(score: Callable[[Any], float], rows: np.ndarray) -> float:
    shifts = np.unique(np.linspace(0, len(rows) - 1, 12).astype(int))
    return float(score(rows) / np.mean([score(np.roll(rows, n, 0)) for n in shifts]))
