"""Reading a recorded graph: its nodes in order, where they were made, and where it was cut."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from . import ops
from .mode import mode
from .op import Op
from .storage import Storage

REMEMBERED_BEHIND_A_CUT = 128
_serial = attrgetter("serial")


def parents(node: Any) -> list[Any]:
    """The inputs of a node that are Values, not plain constants."""
    return [x for x in node.inputs if isinstance(x, Storage)]


def ancestors(*roots: Any, since: int = -1) -> list[Any]:
    """The roots and every Value that they were computed from, oldest first, back to the serial `since`."""
    seen = set(roots)
    found = [*seen]
    for node in found:
        for x in node.inputs if node.serial > since else ():
            if isinstance(x, Storage) and x not in seen:
                seen.add(x)
                found.append(x)
    found.sort(key=_serial)
    return found


def column_meets_vector(root: Any) -> Any:
    """The first node that broadcasts shape (n, 1) against (n,) into a square, which is seldom meant."""
    for node in ancestors(root):
        if node.op and node.op.kind == "elementwise" and node.ndim == 2 and len(node) > 1:
            shapes = {getattr(x, "shape", ()) for x in node.inputs}
            if {(len(node),), (len(node), 1)} <= shapes:
                return node
    return None


@dataclass(slots=True)
class Cut:
    """What is left of a graph that a Value let go of: enough for `explain` to say why no gradient came."""

    reason: str  # "detach()" or "no_grad()"
    behind: tuple[int, ...] | None  # the serials of the Values let go of, or None if there were too many


def cut_from(op: Op, inputs: tuple[Any, ...]) -> Cut | None:
    """The Cut for an untracked result, or None if it comes from constants alone and may keep them."""
    reason = "detach()" if op is ops.detach else None if mode.recording else "no_grad()"
    unvisited: list[Any] = [x for x in inputs if isinstance(x, Storage)]
    reason = reason or next((x.cut.reason for x in unvisited if x.cut), None)
    if reason is None:
        return None
    behind: tuple[int, ...] = ()
    for node in unvisited:
        if cut := node.cut:
            if cut.behind is None:
                return Cut(reason, None)
            behind += cut.behind
        elif node.serial in behind:
            continue
        elif node.inputs:
            unvisited += [x for x in node.inputs[: REMEMBERED_BEHIND_A_CUT + 1] if isinstance(x, Storage)]
        behind += (node.serial,)
        if len(behind) > REMEMBERED_BEHIND_A_CUT:
            return Cut(reason, None)
    return Cut(reason, behind)
