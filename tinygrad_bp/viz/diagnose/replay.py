"""Replaying a recorded graph with other weights, so that a check can see what training would do."""

import numpy as np

from ...autograd import Value
from ...autograd.base.mode import set_mode
from ...autograd.base.types import Operand
from ...autograd.internals.nan_safe import propagate_nan_safe
from ...autograd.internals.traversal import parents
from ...autograd.value import apply, leaf
from ..common.graph_info import GraphInfo
from ..common.nodes import op_of


class Replay:
    """The same ops on the same data, masks and branches, with other numbers in some of the leaves."""

    def __init__(self, info: GraphInfo, weights: dict[Value, Operand]) -> None:
        self.info, self.weights = info, weights
        self.copies: dict[Value, Value] = {node: leaf(numbers, True) for node, numbers in weights.items()}
        with set_mode(grad_enabled=True):
            for node in info.nodes:
                if any(x in self.copies for x in parents(node)):
                    self.copies[node] = self._recompute(node)

    def _recompute(self, node: Value) -> Value:
        given = zip(node.inputs, node.saved[1:])
        inputs = [self.copies.get(x, old) if isinstance(x, Value) else old for x, old in given]
        try:
            return apply(op_of(node), *inputs, **node.options)
        except (ValueError, ArithmeticError):  # The weights have left the op's domain, as with cholesky.
            return leaf(np.full(node.shape, np.nan, node.dtype)[()], True)

    def value(self, node: Value) -> Operand:
        return self.info.value(node) if node not in self.copies else self.copies[node].data

    @property
    def loss(self) -> float:
        return float((self.value(self.info.root) * self.info.seed).sum())

    def gradients(self) -> dict[Value, Operand]:
        found = propagate_nan_safe(self.copies[self.info.root], self.info.seed)
        return {node: found.get(self.copies[node], x * np.nan) for node, x in self.weights.items()}
