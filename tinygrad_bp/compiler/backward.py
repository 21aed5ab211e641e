"""A compiled call as one node of the caller's graph, whose backward pass is compiled when first needed."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..autograd import Op, TraceError, Value, grad
from ..autograd.base.types import Operand
from ..autograd.internals.storage import array_of
from ..autograd.value import node as value_node
from ..graph.interpreter import captured_inputs, run
from ..graph.nodes import Graph


class Differentiable:
    """The outputs of a graph that want a gradient, as a function of all its inputs.

    `wanted` has the positions of those outputs, and `needs_input_grad` says which inputs a gradient reaches.
    Several outputs are laid end to end, so that the node holds one array.
    """

    def __init__(
        self, graph: Graph, wanted: list[int], needs_input_grad: tuple[bool, ...], jit: Callable[..., Any]
    ) -> None:
        # The call has passed its checks and set its Values by the time that anyone asks for a gradient.
        outputs = [graph.outputs[i] for i in wanted]
        self.graph = replace(graph, outputs=outputs, runtime_checks=[], nan_checks=[], assigned={})
        self.wanted, self.needs_input_grad = wanted, needs_input_grad
        self.argnums = tuple(i for i, needed in enumerate(needs_input_grad) if needed)
        users_ops = tuple({node.op for node in graph.steps if node.op and not node.op.built_in})
        self.in_python = functools.partial(_vjp, self.graph, self.argnums, users_ops)
        self.compiled = jit(self.in_python)

    def inputs_for(self, arguments: list[Operand]) -> tuple[tuple[Operand, ...], list[Operand]]:
        """The inputs of a call that is about to be made, and their arrays, which the call may change."""
        inputs = (*(x if isinstance(x, Value) else x.copy() for x in arguments), *captured_inputs(self.graph))
        return inputs, [array_of(x) for x in inputs]

    def record(self, results: list[Operand], inputs: tuple[Operand, ...], arrays: list[Operand]) -> None:
        """Replace the results that want a gradient by Values."""
        joined = _joined([results[i] for i in self.wanted])
        node = value_node(joined, call, inputs, (joined, *arrays), self.needs_input_grad, {"function": self})
        if len(self.wanted) == 1:
            results[self.wanted[0]] = node
            return
        start = 0
        for i in self.wanted:
            part = node[start : start + results[i].size].reshape(results[i].shape)
            results[i] = part if part.dtype == results[i].dtype else part.astype(results[i].dtype)
            start += part.size

    def vjp(self, g: Operand, *inputs: Operand) -> list[Operand]:
        try:
            gradients = self.compiled(g, *inputs)
        except TraceError:  # A user's rule may work on real arrays alone.
            self.compiled = self.in_python
            gradients = self.compiled(g, *inputs)
        by_position = dict(zip(self.argnums, gradients))
        return [by_position.get(i) for i in range(len(inputs))]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Differentiable":
        return self


def _joined(outputs: list[Operand]) -> Operand:
    return outputs[0] if len(outputs) == 1 else np.concatenate([y.reshape(-1) for y in outputs])


def _vjp(
    graph: Graph, argnums: tuple[int, ...], users_ops: tuple[Op, ...], g: Operand, *inputs: Operand
) -> Operand:
    """Run the graph again, and differentiate it. `users_ops` are passed so that guards can reach them."""

    def weighted(*given: Operand) -> Operand:
        return (_joined(run(graph, given)) * g).sum()

    return grad(weighted, argnums)(*inputs)


call = Op(
    "jit",
    lambda *inputs, function: _joined(run(function.graph, inputs)),
    lambda g, y, *inputs, function: function.vjp(g, *inputs),
    kind="other",
    variadic=True,
)
