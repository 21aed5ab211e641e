"""`NetworkInfo`: a recorded graph read as a neural network, with layers, hidden units and a loss.

It goes by the ops and their numbers, so a network written without `nn` is read like any other.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ...autograd import Value, array_ops, ops
from ...autograd.base.types import Operand
from ...autograd.internals.traversal import parents
from ...nn import Dropout
from ...nn.logits import Classification, classifications, unmoved
from ...nn.normalisation import BatchNorm
from .graph_info import GraphInfo
from .nodes import is_computed, is_loss, is_trainable_leaf, module_of, op_of, other_operand

CHECKED_ACTIVATIONS = (ops.tanh, ops.sigmoid, ops.relu)
SUMS = (ops.add, ops.subtract, ops.negative, ops.identity, ops.astype, array_ops.sum, array_ops.mean)


@dataclass(eq=False)
class WeightLayer:
    """A product of weights and a layer's input."""

    node: Value
    argnum: int  # of the weights; the input has the other of the first two
    sums: Value  # the product with its bias added

    @property
    def weights(self) -> Value:
        return unmoved(self.node.inputs[self.argnum])

    @property
    def input(self) -> Operand:
        return self.node.inputs[1 - self.argnum]

    @cached_property
    def unit_axes(self) -> tuple[int, int] | None:
        """The axis along which the units lie, in the weights as given and in the result."""
        node = self.node
        # Ones for the two factors, and zeros for a bias.
        operands = [
            np.full(np.shape(x), 1.0 if argnum < 2 else 0.0) for argnum, x in enumerate(node.saved[1:])
        ]
        shape = operands[self.argnum].shape
        for axis, units in enumerate(shape):
            if units <= 1 or not node.size:
                continue
            # If all weights but one unit's are zero, so is all but one slice of the result.
            operands[self.argnum] = np.zeros(shape)
            np.moveaxis(operands[self.argnum], axis, 0)[0] = 1
            nonzero = np.asarray(op_of(node).forward(*operands, **node.options)) != 0
            for result_axis, n in enumerate(nonzero.shape):
                if n == units and not np.moveaxis(nonzero, result_axis, 0)[1:].any():
                    return axis, result_axis
        return None


class Prediction(NamedTuple):
    node: Value
    targets: np.ndarray


class NetworkInfo(GraphInfo):
    """Graph info that also finds the parts of a network. Parts that the graph lacks come out empty."""

    @cached_property
    def arrays(self) -> list[Value]:
        """The computed nodes that have rows and columns."""
        return [node for node in self.nodes if node.inputs and node.saved[0].ndim > 1]

    @cached_property
    def products(self) -> list[Value]:
        return [node for node in self.nodes if node.inputs and node.op and node.op.kind == "product"]

    @cached_property
    def weight_layers(self) -> dict[Value, WeightLayer]:
        """The products that have trainable weights for a factor, oldest first."""
        found = {}
        for node in self.products:
            sums, bias = self._with_bias(node)
            argnum = self._argnum_of_weights(node, bias)
            if argnum is not None and node in self.gradients:
                found[node] = WeightLayer(node, argnum, sums)
        return found

    def _with_bias(self, product: Value) -> tuple[Value, Value | None]:
        """The node that adds a trainable bias to a product, and that bias; or the product and None."""
        users = [user for user, _ in self.uses.get(product, ())]
        if len(users) == 1 and users[0].op is ops.add and users[0].shape == product.shape:
            for x in parents(users[0]):
                if is_trainable_leaf(unmoved(x)):
                    return users[0], x
        return product, None

    def _argnum_of_weights(self, node: Value, bias: Value | None) -> int | None:
        if len(node.inputs) < 2:
            return None
        factors = [
            unmoved(x) if needed else None for x, needed in zip(node.inputs[:2], node.needs_input_grad)
        ]
        argnums = [argnum for argnum, x in enumerate(factors) if is_trainable_leaf(x)]
        if node.op is array_ops.linear:
            return 1 if 1 in argnums else None
        if len(argnums) < 2:
            return argnums[0] if argnums else None
        if factors[0] is factors[1]:
            return None
        # The data is a Value too. Rows are samples, unless a Module or a column of biases says otherwise.
        if in_module := [argnum for argnum in argnums if id(factors[argnum]) in self.module_paths]:
            return in_module[-1]
        has_column_bias = bias is not None and bias.size > 1 and bias.shape[-1] == 1
        is_matrix_times_vector = node.inputs[0].ndim > 1 and node.inputs[1].ndim == 1
        return 0 if has_column_bias or is_matrix_times_vector else 1

    @cached_property
    def embeddings(self) -> list[Value]:
        """The nodes that pick rows of a trainable table by an array of ids."""
        picks = [x for x in self.arrays if x.op is array_ops.index and is_trainable_leaf(x.inputs[0])]
        return [x for x in picks if [np.shape(ids) for ids in x.options["index"]] == [x.shape[:-1]]]

    @cached_property
    def embedding_tables(self) -> dict[Value, None]:
        """The tables that those pick from, in the order of their first use."""
        return dict.fromkeys(node.inputs[0] for node in self.embeddings)

    @cached_property
    def hidden(self) -> set[Value]:
        """The nodes whose results go on to a layer of weights."""
        found: set[Value] = set()
        if not self.weight_layers:
            return found
        for node in reversed(self.nodes):
            if node in found or node in self.weight_layers:
                found.update(parents(node))
        return found

    @cached_property
    def neurons(self) -> list[list[Value]]:
        """The hidden neurons of a network whose weights are scalars, each as its nodes, one for each row."""
        scalars = {node for node in self.nodes if not node.inputs and node.size == 1}
        if len(scalars) <= 2:  # So few weights make no layer.
            return []
        outgoing = defaultdict(list)
        for node in self.nodes:
            if node.op is ops.multiply and sum(node.needs_input_grad) == 2:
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
    def loss_nodes(self) -> list[Value]:
        """The nodes after the last product, which make up the loss, newest first."""
        start = self.products[-1].serial if self.products else -1
        return [node for node in reversed(self.nodes) if node.inputs and node.serial > start]

    @cached_property
    def comparison(self) -> Value | None:
        """The loss, or the difference between predictions and targets, if there is one for several rows."""
        return next(filter(_compares_rows, self.loss_nodes), None)

    @cached_property
    def prediction(self) -> Prediction | None:
        """What the loss compares with its targets. Those of logits come as (samples, classes)."""
        if self.classifications:
            return Prediction(self.classifications[0].node, self.classifications[0].targets)
        if (node := self.comparison) is None:
            return None
        argnum = node.needs_input_grad.index(True)
        return Prediction(node.inputs[argnum], other_operand(node, argnum)) if argnum < 2 else None

    @cached_property
    def _relative_loss(self) -> float:
        """The loss, over what it would be if the predictions went with the wrong rows: 1 for a mere guess.

        With one row, or a loss of the user's own that hides its targets, 0 if the loss is near zero.
        """
        if self.classifications and len(self.classifications[0].logits) > 1:
            scores = self.classifications[0]
            if scores.loss > scores.chance and not scores.is_mostly_right:
                return 1
            return _relative_to_shuffled(lambda z: scores._replace(logits=z).loss, scores.logits)
        if (node := self.comparison) is not None:
            return _relative_to_shuffled(partial(_score, node), node.saved[1])
        signs = (ops.subtract, ops.log, ops.softplus)
        looks_like_loss = any(is_loss(node) or node.op in signs for node in self.loss_nodes)
        is_near_zero = self.root.size == 1 and 0 <= self.value(self.root).item() < 0.05
        return 0 if looks_like_loss and is_near_zero else 1

    @property
    def has_learned(self) -> bool:
        """Whether the loss is well below that of the same outputs in a shuffled order."""
        return self._relative_loss < 0.6

    @property
    def fits_closely(self) -> bool:
        """Whether it is far below that."""
        return self._relative_loss < 0.1

    def source_layer(self, node: Value) -> WeightLayer | None:
        """The layer that a node was made from, element by element or along an axis, with nothing moved."""
        while node not in self.weight_layers:
            if not node.inputs or op_of(node).kind not in ("elementwise", "axis"):
                return None
            sources = [x for x in parents(node) if x.shape == node.shape and x.requires_grad]
            if not sources:
                return None
            node = sources[0]
        return self.weight_layers[node]

    @cached_property
    def activation_layers(self) -> list[list[Value]]:
        return self.by_depth([node for node in self.nodes if node.op in CHECKED_ACTIVATIONS])

    def by_depth(self, chosen: list[Value]) -> list[list[Value]]:
        """Nodes as layers, by how many of them lie before each. A scalar network has one node per neuron."""
        members = {node for node in chosen if node in self.gradients and node.inputs}
        if not members:
            return []
        depths: dict[Value, int] = {}
        layers = defaultdict(list)
        for node in self.nodes:
            depth = 0
            for x in node.inputs:
                if isinstance(x, Value) and depths[x] > depth:
                    depth = depths[x]
            if node in members:
                layers[depth].append(node)
                depth += 1
            depths[node] = depth
        return list(layers.values())


def is_linear(node: Value) -> bool:
    """Whether a node is linear in what the layers before it computed."""
    if any(x.detached_by for x in parents(node)):
        return False
    computed = list(map(is_computed, node.inputs))
    if not any(computed) or node.op in SUMS or op_of(node).kind == "move":
        return True
    if isinstance(module_of(node), BatchNorm):  # It scales and shifts all samples alike.
        return True
    if sum(computed) > 1:
        return False
    if node.op is ops.multiply:  # A mask may come from a comparison, as in h * (h > 0).
        is_mask = node.size > 1 and np.shape(other_operand(node, computed.index(True))) == node.shape
        return not is_mask or isinstance(module_of(node), Dropout)
    return op_of(node).kind == "product" or (node.op is ops.divide and computed[0])


def _compares_rows(node: Value) -> bool:
    if not (is_loss(node) or node.op is ops.subtract):
        return False
    a, b = (np.shape(x) for x in node.saved[1:3])
    has_several_rows = len(a) > 0 and a[0] > 1
    return a == b and has_several_rows and sum(node.needs_input_grad) == 1


def _score(node: Value, first: Operand) -> float:
    result = op_of(node).forward(first, *node.saved[2:], **node.options)
    return np.sum(result) if is_loss(node) else np.mean(result * result)


def _relative_to_shuffled(score: Callable[[np.ndarray], float], rows: np.ndarray) -> float:
    shifts = np.unique(np.linspace(0, len(rows) - 1, 12).astype(int))
    return float(score(rows) / np.mean([score(np.roll(rows, n, 0)) for n in shifts]))
