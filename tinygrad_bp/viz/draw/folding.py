"""The ways to draw many nodes as one box: a call of a module, or the later rounds of a loop."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...autograd import Value
from ...autograd.internals.traversal import parents
from ..common import text
from ..common.graph_info import GraphInfo, module_calls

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


def to_depth(
    info: GraphInfo, depth: int | None, loops: Sequence[Fold] = (), layers: bool = False
) -> list[Fold]:
    """Fold the calls that lie `depth` calls deep, and those of the `loops` that are outside them.

    With `layers`, also fold each call that calls no other module, at whatever depth.
    """
    fold_of: dict[Value, Fold] = {}
    for loop in sorted(loops, key=lambda loop: -loop.level):  # An outer loop swallows an inner one.
        if (depth is None or loop.level <= depth) and not (layers and _is_in_a_layer(info, loop)):
            fold_of |= dict.fromkeys(loop.members, Fold(loop.title, loop.level))
    of_call: dict[int, Fold] = {}
    for node in info.nodes:
        for level, call in enumerate(
            () if node in fold_of or info.is_module_state(node) else module_calls(node.scope)
        ):
            if level == depth or (layers and info.is_layer(call)):
                fold_of[node] = of_call.setdefault(id(call), Fold(info.title(call[0]), level))
                break
    for node in info.nodes:
        if fold := fold_of.get(info.anchor(node)):
            fold.members.append(node)
    return [fold for fold in dict.fromkeys(fold_of.values()) if fold.members]


def _is_in_a_layer(info: GraphInfo, loop: Fold) -> bool:
    return loop.level > 0 and info.is_layer(module_calls(loop.members[0].scope)[loop.level - 1])


def choices(info: GraphInfo) -> Iterator[list[Fold]]:
    """Ways to fold a graph, from none to the one that hides whole models."""
    deepest = max(len(module_calls(node.scope)) for node in info.nodes)
    loops = list(_loops(info))
    for depth, layers in [(None, False), *((depth, True) for depth in reversed(range(deepest)))]:
        yield to_depth(info, depth, (), layers)
        if loops:
            yield to_depth(info, depth, loops, layers)


def _loops(info: GraphInfo) -> Iterator[Fold]:
    """For each loop over arrays or in a module, all its rounds but the first."""
    parts: dict[tuple[int, int], dict[int, _Part]] = defaultdict(dict)
    for node in info.nodes:
        chain = module_calls(node.scope)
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
                yield Fold(_title(later, len(starts) - 1), level, members + _own_leaves(info, members))


def _own_leaves(info: GraphInfo, members: list[Value]) -> list[Value]:
    """The leaves that only these nodes use, such as the later layers' weights in a list of the user's."""
    inside = set(members)
    leaves = dict.fromkeys(x for node in members for x in parents(node) if x.op is None)
    return [x for x in leaves if all(user in inside for user, _ in info.uses[x])]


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
