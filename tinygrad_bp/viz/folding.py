"""The ways to draw many nodes as one box: a call of a module, or the later rounds of a loop."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..autograd import Value
from . import text
from .survey import Survey, calls

ROUNDS = 4  # What happens less often may be a helper called thrice, as for queries, keys and values.


@dataclass(eq=False)
class Fold:
    """Nodes that are drawn as one box, oldest first. The last stands for them all."""

    title: str
    level: int  # how many module calls it lies in
    members: list[Value] = field(default_factory=list)


@dataclass
class _Part:
    """One thing that a `forward` does: an op, or a call of another module."""

    module: Any
    nodes: list[Value] = field(default_factory=list)

    @property
    def key(self) -> tuple[Any, ...]:
        """What is the same in each round of a loop."""
        last = self.nodes[-1]
        return type(self.module), last.op, id(last.origin[0]), last.origin[1]


def to_depth(survey: Survey, depth: int | None, loops: list[Fold]) -> list[Fold]:
    """Fold the calls that lie `depth` calls deep, and those of the `loops` that are outside them."""
    fold_of: dict[Value, Fold] = {}
    for loop in sorted(loops, key=lambda loop: -loop.level):  # An outer loop swallows an inner one.
        if depth is None or loop.level <= depth:
            fold_of |= dict.fromkeys(loop.members, Fold(loop.title, loop.level))
    of_call: dict[int, Fold] = {}
    for node in survey.nodes if depth is not None else ():
        chain = calls(node.scope)
        if node not in fold_of and depth is not None and len(chain) > depth and not survey.is_held(node):
            if id(chain[depth]) not in of_call:
                of_call[id(chain[depth])] = Fold(survey.title(chain[depth][0]), depth)
            fold_of[node] = of_call[id(chain[depth])]
    for node in survey.nodes:
        if fold := fold_of.get(survey.anchor(node)):
            fold.members.append(node)
    return [fold for fold in dict.fromkeys(fold_of.values()) if fold.members]


def choices(survey: Survey) -> Iterator[list[Fold]]:
    """Ways to fold a graph, from the one that shows the most to the one that hides whole models."""
    deepest = max(len(calls(node.scope)) for node in survey.nodes)
    depths = [None, *range(deepest - 1, 0, -1)]
    yield from (to_depth(survey, depth, []) for depth in depths)
    if loops := list(_loops(survey)):
        yield from (to_depth(survey, depth, loops) for depth in depths)
    if deepest:
        yield to_depth(survey, 0, [])
        yield to_depth(survey, 0, loops)


def _loops(survey: Survey) -> Iterator[Fold]:
    """For each loop over arrays or in a module, all its rounds but the first."""
    parts: dict[tuple[int, int], dict[int, _Part]] = defaultdict(dict)
    for node in survey.nodes:
        chain = calls(node.scope)
        for level, scope in enumerate([None, *chain] if node.op else ()):
            call = chain[level] if level < len(chain) else None
            parts[level, id(scope)].setdefault(id(call or node), _Part(call and call[0])).nodes.append(node)
    for (level, _), found in parts.items():
        listed = list(found.values())
        for starts, end in _repeats([part.key for part in listed]):
            if end - starts[-1] < starts[-1] - starts[-2]:  # An output layer is not one more round.
                end = starts.pop()
            later = listed[starts[1] : end]
            members = [node for part in later for node in part.nodes]
            if 2 * sum(bool(node.scope or node.ndim) for node in members) > len(members):
                yield Fold(_title(later, len(starts) - 1), level, members)


def _repeats(keys: list[Any]) -> Iterator[tuple[list[int], int]]:
    """For each stretch in which keys recur: where its rounds start, and where it ends."""
    places = defaultdict(list)
    for i, key in enumerate(keys):
        places[key].append(i)
    starts: list[int] = []
    end = 0
    for recurring in (found for found in places.values() if len(found) >= ROUNDS):
        if recurring[0] >= end:
            if starts:
                yield starts, end
            starts = recurring
        end = max(end, recurring[-1] + 1)
    if starts:
        yield starts, end


def _title(parts: list[_Part], rounds: int) -> str:
    kinds = dict.fromkeys(type(part.module).__name__ for part in parts)
    if all(part.module is not None for part in parts):
        return f"{rounds:,} more × {', '.join(kinds)}"
    return text.count(rounds, "more step")
