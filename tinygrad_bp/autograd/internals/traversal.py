"""Reading a recorded graph: a node's parents, all its ancestors, and why it has none."""

from operator import attrgetter
from typing import Any

from .. import ops
from ..backward import Node
from ..base.mode import mode
from ..op import Op
from .storage import Storage


def parents(node: Node) -> list[Node]:
    """The inputs of a node that are Values, not plain constants."""
    return [x for x in node.inputs if isinstance(x, Storage)]


def inputs_needing_grad(node: Node) -> list[int]:
    """The positions of the inputs that a node sends a gradient to."""
    return [i for i, needed in enumerate(node.needs_input_grad) if needed]


def ancestors(*roots: Node, since: int = -1) -> list[Node]:
    """The roots and every Value that they were computed from, oldest first, back to the serial `since`."""
    seen = set(roots)
    found = list(seen)
    for node in found:
        if node.serial <= since:
            continue
        for x in node.inputs:
            if isinstance(x, Storage) and x not in seen:
                seen.add(x)
                found.append(x)
    found.sort(key=attrgetter("serial"))
    return found


def column_meets_vector(root: Node) -> Node | None:
    """The first node that broadcasts shape (n, 1) against (n,) into a square, which is seldom meant."""
    for node in ancestors(root):
        if node.op and node.op.kind == "elementwise" and node.ndim == 2 and len(node) > 1:
            shapes = {getattr(x, "shape", ()) for x in node.inputs}
            if {(len(node),), (len(node), 1)} <= shapes:
                return node
    return None


def why_detached(op: Op, inputs: tuple[Any, ...]) -> str | None:
    """Why an op's result has no way back to its inputs; None if it simply comes from constants."""
    if op is ops.detach:
        return "detach()"
    if not mode.grad_enabled:
        return "no_grad()"
    for x in inputs:
        if reason := getattr(x, "detached_by", None):
            return reason
    return None
