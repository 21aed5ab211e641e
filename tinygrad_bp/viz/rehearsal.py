"""Running a recorded graph again on copies of its weights, to see what training would do to it."""

from typing import Any

from ..autograd import Value
from ..autograd.mode import switched
from ..autograd.value import apply, leaf
from ..autograd.zero_gradient import gradients_of
from .survey import Survey


class Rehearsal:
    """The same ops on the same data, masks and branches, with other numbers in some of the leaves."""

    def __init__(self, survey: Survey, weights: dict[Value, Any]) -> None:
        self.survey, self.weights = survey, weights
        self.copies: dict[Value, Value] = {node: leaf(numbers, True) for node, numbers in weights.items()}
        with switched(recording=True):
            for node in survey.nodes:
                changed = [isinstance(x, Value) and x in self.copies for x in node.inputs]
                if node.op and any(changed):
                    given = zip(node.inputs, node.saved[1:], changed)
                    inputs = [self.copies[x] if is_new else old for x, old, is_new in given]
                    self.copies[node] = apply(node.op, *inputs, **node.options)

    def value(self, node: Value) -> Any:
        return self.survey.value(node) if node not in self.copies else self.copies[node].data

    @property
    def loss(self) -> float:
        return float((self.value(self.survey.root) * self.survey.seed).sum())

    def gradients(self) -> dict[Value, Any]:
        found = gradients_of(self.copies[self.survey.root], self.survey.seed)
        return {node: found[self.copies[node]] for node in self.weights}
