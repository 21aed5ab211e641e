"""The backward pass: the chain rule, applied to each node of a graph from the newest to the oldest."""

from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any, TypeAlias

import numpy as np

from .array_ops import SparseGrad
from .base.call_sites import format_line
from .base.types import Operand, Shape

Node: TypeAlias = Any  # a Value; `value.py` imports this module, so it cannot be named here
InputGrads = Callable[[Node, Operand], list[tuple[int, Operand]]]


def input_grads(node: Node, g: Operand) -> list[tuple[int, Operand]]:
    """One step of the chain rule: from a node's gradient `g`, (i, gradient) for each input that needs one."""
    op, args, options = node.op, (g, *node.saved), node.options
    if op.variadic:  # One rule answers for all the inputs.
        every_grad = op.rules[0](*args, **options)
        return [(i, every_grad[i]) for i, needed in enumerate(node.needs_input_grad) if needed]
    grads = []
    for i, needed in enumerate(node.needs_input_grad):
        if needed:
            grads.append((i, op.rules[i](*args, **options)))
    return grads


@np.errstate(all="ignore")  # Derivatives may be infinite where no gradient flows.
def propagate(root: Node, seed: Operand, input_grads: InputGrads = input_grads) -> dict[Node, Operand]:
    """The gradient of every Value that `root` depends on, given that of `root` itself."""
    grads = {root: seed}
    waiting = [(-root.serial, root)]  # A heap gives its smallest item, hence the minus.
    while waiting:
        _, node = heappop(waiting)  # It is the newest, so all that use it have added to its gradient.
        g = grads[node]
        if type(g) is SparseGrad:
            g = grads[node] = g.to_dense()
        if not node.needs_input_grad:
            continue
        try:
            for i, grad in input_grads(node, g):
                parent = node.inputs[i]
                grad = like_input(grad, node.saved[1 + i])
                if parent in grads:
                    grads[parent] = grads[parent] + grad
                else:
                    grads[parent] = grad
                    heappush(waiting, (-parent.serial, parent))
        except Exception as error:
            _name_the_rule(error, node)
            raise
    return grads


def like_input(grad: Operand, x: Operand) -> Operand:
    """A rule's answer, with the shape and dtype of the input `x`."""
    if grad.shape != x.shape:
        grad = unbroadcast(grad, x.shape)
    return grad if grad.dtype == x.dtype else grad.astype(x.dtype)


def unbroadcast(grad: Operand, shape: Shape) -> Operand:
    """An input that was stretched by broadcasting was used many times: add up the uses."""
    extra = grad.ndim - len(shape)
    if extra > 0:
        grad = grad.sum(tuple(range(extra)))
    if grad.shape == shape:
        return grad
    if extra < 0 or any(n not in (1, got) for n, got in zip(shape, grad.shape)):
        raise WrongShape(f"gave a gradient of shape {grad.shape} for an input of shape {shape}")
    return grad.sum(tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


class WrongShape(ValueError):
    """A rule's answer is not a gradient of its input."""


def _name_the_rule(error: Exception, node: Node) -> None:
    """Add the op's name and the user's line to an error from a rule."""
    if type(error) is WrongShape:
        remedy = "It must give the input's shape, or the shape that the input was broadcast to."
        error.args = (f"A rule of {node.op.name} {error}. {remedy}",)
    where = format_line(*node.source)
    error.add_note(f"This happened in the rule of {node.op.name}, which was used at {where}.")
