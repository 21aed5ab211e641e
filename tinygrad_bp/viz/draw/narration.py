"""What the page says at each step: where it is, what is computed, and which gradients are sent."""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

from ...autograd import Value
from ...autograd.internals.traversal import parents
from ..common import text
from ..common.nodes import Edge, is_trainable_leaf
from .folding import Fold
from .graph_picture import GraphPicture
from .parts import Part

MAX_LISTED = 40  # of a box's results, or of its inputs


class _Use(NamedTuple):
    """One use of a Value: an edge into an op, or all its edges into one fold."""

    number: int  # from 1, in the order of the forward pass
    edges: list[Edge]


class Narration:
    """The words for the boxes of one picture."""

    def __init__(self, picture: GraphPicture, whole: Part) -> None:
        self.picture, self.outline, self.info, self.whole = picture, picture.outline, picture.info, whole
        self._uses = cache(self._find_uses)

    def enclosing(self, box: Value) -> list[str]:
        """The modules and time steps that a box lies in or is, outermost first."""
        return [name for _, name in self._path(box, self.outline.folded.get(box))]

    def enclosing_within_fold(self, node: Value) -> list[str]:
        """The modules and time steps that a node lies in, within its fold."""
        outside = self.enclosing(self.outline.box(node))
        return [name for _, name in self._path(node, None)[len(outside) :]]

    def place(self, box: Value) -> str:
        """A box's innermost module, whose name tells the outer ones, and its time steps."""
        fold = self.outline.folded.get(box)
        path = self._path(box, fold)
        modules = [name for part, name in path if part.call]
        names = [*modules[-1:], *(name for part, name in path if not part.call)]
        if fold and fold.parts[0].kind in ("iteration", "time step"):  # the rest of a loop
            names.append(fold.title)
        return ", ".join(names)

    def _path(self, box: Value, fold: Fold | None) -> list[tuple[Part, str]]:
        if not box.inputs:
            return []
        first = fold.parts[0].nodes[0] if fold else box
        path, outer, loop = [], self.whole, self.whole
        for part in self.whole.path_to(box):
            if part.nodes[0].serial > first.serial or (fold and part is fold.parts[-1]):
                break
            if part.call:
                path.append((part, self.info.title(part.call[0])))
            elif part.kind == "time step":
                path.append((part, f"time step {part.time}{self._which_recurrence(part, outer)}"))
            outer, loop = loop, part
        return path

    def _which_recurrence(self, step: Part, outer: Part) -> str:
        """Its first weight tells one layer or direction of a recurrent module from the others."""
        if outer.recurrences < 2:
            return ""
        weights = (x for node in step.nodes for x in parents(node) if is_trainable_leaf(x))
        return next((f" ({self.info.name(x)})" for x in weights), "")

    def sending_edges(self, x: Value) -> list[Edge]:
        """The uses of a Value that send it a gradient, oldest first."""
        return [
            (user, argnum)
            for user, argnum in self.info.uses.get(x, ())
            if user in self.picture.gradients and user.needs_input_grad and user.needs_input_grad[argnum]
        ]

    def sends(self, box: Value) -> bool:
        return any(node in self.picture.gradients for node in self.outline.members(box))

    def forward(self, box: Value) -> list[str]:
        if box in self.outline.folded:
            results = [f"{self._name(x)} = {text.summary(x.saved[0])}" for x in self.outline.results(box)]
            return [self._headline(box), *_cut_short([[line] for line in reversed(results)])]
        numbers = text.formula(box, [text.term(x) for x in box.saved[1 : text.LISTED + 2]])
        return [self._headline(box), f"= {numbers}", f"= {text.summary(box.saved[0])}"]

    def backward(self, box: Value) -> list[str]:
        """The gradient that a box has received, and what it sends to each of its inputs and weights."""
        gradients, is_fold = self.picture.gradients, box in self.outline.folded
        received = []
        for x in reversed(self.outline.results(box)):
            if x in gradients:
                name = f"{self._name(x)} " if is_fold else ""
                received.append([f"{name}has the gradient {text.summary(gradients[x])}"])
                if any(self.outline.box(user) is box for user, _ in self.sending_edges(x)):
                    received[-1].append("  counting its use in here")
        sent = []
        for node, argnum in self.outline.edges(box):
            x = node.inputs[argnum]
            is_inner = isinstance(x, Value) and x.inputs and self.outline.box(x) is box
            if isinstance(x, Value) and not is_inner and (use := self._uses(x).get((node, argnum))):
                sent.append((x, use))
        if is_fold:
            sent.sort(key=lambda pair: self.info.is_module_state(pair[0]))  # its inputs, then its weights
        told = [self._sent(x, use, is_fold) for x, use in sent[:MAX_LISTED]]
        return [self._headline(box), *_cut_short(received), *_cut_short(told, len(sent))]

    def _sent(self, x: Value, use: _Use, is_fold: bool) -> list[str]:
        if is_fold:
            within = f", {len(use.edges):,} uses in here" if len(use.edges) > 1 else ""
            sent = sum(self.info.chain_steps(node)[argnum].contribution for node, argnum in use.edges)
            lines = ["", f"to {self._name(x)}{within}", f"  {text.brief(sent)}"]
        else:
            ((node, argnum),) = use.edges
            step = self.info.chain_steps(node)[argnum]
            lines = ["", f"to {self._name(x)}{step.note}", f"  {step}"]
        if (uses := len(self._uses(x))) > 1:
            total = "running sum" if use.number > 1 else "total"
            lines.append(
                f"  use {use.number:,} of {uses:,}, {total}: {self.info.running_sums(x)[use.edges[-1]]}"
            )
        return lines

    def _find_uses(self, x: Value) -> dict[Edge, _Use]:
        """The uses that send `x` a gradient, each under its first edge."""
        grouped: dict[object, list[Edge]] = defaultdict(list)
        for edge in sorted(self.sending_edges(x), key=lambda edge: -edge[0].serial):
            box = self.outline.box(edge[0])
            grouped[box if box in self.outline.folded else edge].append(edge)
        return {edges[0]: _Use(len(grouped) - n, edges) for n, edges in enumerate(grouped.values())}

    def _name(self, x: Value) -> str:
        return text.shortened(self.info.name(x))

    def _headline(self, box: Value) -> str:
        if box in self.outline.folded:
            return f"{text.count(sum(bool(x.inputs) for x in self.outline.members(box)), 'op')} in one step"
        return f"{self._name(box)} = {self.info.formula(box)}"


def _cut_short(entries: list[list[str]], total: int = 0) -> list[str]:
    """The lines of the first few entries."""
    lines = [line for entry in entries[:MAX_LISTED] for line in entry]
    more = (total or len(entries)) - MAX_LISTED
    return [*lines, f"… and {more:,} more"] if more > 0 else lines
