"""The backward pass: the chain rule, applied to each node of a graph from the newest to the oldest."""

from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any

import numpy as np

from .array_ops import Pieces
from .convert import Array

Shares = Callable[[Any, Any], list[Any]]


def shares(node: Any, g: Any) -> list[Any]:
    """One step of the chain rule: what a node with gradient `g` sends to each of its live inputs."""
    rules, found = node.op.rules, []
    if node.op.variadic:
        together = rules[0](g, *node.saved, **node.options)
        return [together[i] for i in node.live]
    for i in node.live:
        found.append(rules[i](g, *node.saved, **node.options))
    return found


@np.errstate(all="ignore")  # Slopes may be infinite where no gradient flows.
def propagate(root: Any, seed: Any, shares: Shares = shares) -> dict[Any, Any]:
    """The gradient of every Value that `root` depends on, given that of `root` itself."""
    gradients = {root: seed}
    waiting = [(-root.serial, root)]  # A heap gives its smallest item, hence the minus.
    while waiting:
        _, node = heappop(waiting)  # It is the newest, so all its users have sent it their shares.
        if type(g := gradients[node]) is Pieces:
            g = gradients[node] = g.whole()
        if not node.live:
            continue
        try:
            for i, share in zip(node.live, shares(node, g)):
                parent, share = node.inputs[i], fitted(share, node.saved[1 + i])
                if parent in gradients:
                    gradients[parent] = gradients[parent] + share
                else:
                    gradients[parent] = share
                    heappush(waiting, (-parent.serial, parent))
        except Exception as error:
            blame(node, error)
            raise
    return gradients


def fitted(share: Any, x: Any) -> Any:
    """A rule's answer, with the shape and dtype of the input `x`."""
    if share.shape != x.shape:
        share = unbroadcast(share, x.shape)
    if share.dtype != x.dtype:
        share = share.astype(x.dtype)
    return share[()] if type(share) is Array and not share.ndim else share


def unbroadcast(share: Any, shape: tuple[int, ...]) -> Any:
    """An input that was stretched by broadcasting was used many times: add up the uses."""
    extra = share.ndim - len(shape)
    if extra > 0:
        share = share.sum(tuple(range(extra)))
    if share.shape == shape:
        return share
    if extra < 0 or any(n not in (1, got) for n, got in zip(shape, share.shape)):
        raise WrongShape(f"gave a gradient of shape {share.shape} for an input of shape {shape}")
    return share.sum(tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


class WrongShape(ValueError):
    """A rule's answer is not a gradient of its input."""


def blame(node: Any, error: Exception) -> None:
    """Add the op's name and the user's line to an error from a rule."""
    if type(error) is WrongShape:
        remedy = "It must give the input's shape, or the shape that the input was broadcast to."
        error.args = (f"A rule of {node.op.name} {error}. {remedy}",)
    file, line = node.source
    error.add_note(f"This happened in the rule of {node.op.name}, which was used at {file}:{line}.")
