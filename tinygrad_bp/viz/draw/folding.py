"""Folds: groups of nodes that `draw` shows as one box, so that a large graph fits.

A fold is a call of a Module, or all the iterations of a loop but the first.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...autograd import Value
from ...autograd.internals.traversal import parents
from ...nn import Module
from ..common import text
from ..common.graph_info import GraphInfo
from ..common.nodes import module_calls

MIN_ITERATIONS = 4  # Three calls may be of one helper, as for queries, keys and values.


@dataclass(eq=False)
class Fold:
    """Nodes that are drawn as one box, oldest first. The last stands for them all."""

    title: str
    level: int  # how many module calls it lies in
    members: list[Value] = field(default_factory=list)


@dataclass
class _Statement:
    """One thing that a `forward` does: an op, or a call of another module."""

    module: Module | None
    nodes: list[Value] = field(default_factory=list)

    @property
    def key(self) -> tuple[object, ...]:
        """What is the same in each iteration of a loop."""
        last = self.nodes[-1]
        return type(self.module), last.op, id(last.origin[0]), last.origin[1]


def fold_to_depth(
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
        if node in fold_of or info.is_module_state(node):
            continue
        for level, call in enumerate(module_calls(node.scope)):
            if level == depth or (layers and info.is_layer(call)):
                fold_of[node] = of_call.setdefault(id(call), Fold(info.title(call[0]), level))
                break
    for node in info.nodes:
        if fold := fold_of.get(info.anchor(node)):
            fold.members.append(node)
    return [fold for fold in dict.fromkeys(fold_of.values()) if fold.members]


def _is_in_a_layer(info: GraphInfo, loop: Fold) -> bool:
    return loop.level > 0 and info.is_layer(module_calls(loop.members[0].scope)[loop.level - 1])


def ways_to_fold(info: GraphInfo) -> Iterator[list[Fold]]:
    """Ways to fold a graph, from none to the one that hides whole models."""
    deepest = max(len(module_calls(node.scope)) for node in info.nodes)
    loops = list(_loops(info))
    for depth, layers in [(None, False), *((depth, True) for depth in reversed(range(deepest)))]:
        yield fold_to_depth(info, depth, (), layers)
        if loops:
            yield fold_to_depth(info, depth, loops, layers)


def _loops(info: GraphInfo) -> Iterator[Fold]:
    """For each loop over arrays or in a module, all its iterations but the first."""
    statements: dict[tuple[int, int], dict[int, _Statement]] = defaultdict(dict)
    for node in info.nodes:
        if node.op is None:
            continue
        chain = module_calls(node.scope)
        for level, (scope, call) in enumerate(zip([None, *chain], [*chain, None])):
            statement = _Statement(call[0] if call else None)
            statements[level, id(scope)].setdefault(id(call or node), statement).nodes.append(node)
    for (level, _), found in statements.items():
        listed = list(found.values())
        for starts, end in _repeats([statement.key for statement in listed]):
            if end - starts[-1] < starts[-1] - starts[-2]:  # An output layer is not one more iteration.
                end = starts.pop()
            later = listed[starts[1] : end]
            members = [node for statement in later for node in statement.nodes]
            if 2 * sum(bool(node.scope or node.ndim) for node in members) > len(members):
                yield Fold(_title(later, len(starts) - 1), level, members + _own_leaves(info, members))


def _own_leaves(info: GraphInfo, members: list[Value]) -> list[Value]:
    """The leaves that only these nodes use, such as the later layers' weights in a list of the user's."""
    inside = set(members)
    leaves = dict.fromkeys(x for node in members for x in parents(node) if x.op is None)
    return [x for x in leaves if all(user in inside for user, _ in info.uses[x])]


def _repeats(keys: Sequence[object]) -> Iterator[tuple[list[int], int]]:
    """For each stretch in which keys recur: where its iterations start, and where it ends."""
    places = defaultdict(list)
    for i, key in enumerate(keys):
        places[key].append(i)
    starts: list[int] = []
    end = 0
    for recurring in (found for found in places.values() if len(found) >= MIN_ITERATIONS):
        if recurring[0] >= end:
            if starts:
                yield starts, end
            starts = recurring
        end = max(end, recurring[-1] + 1)
    if starts:
        yield starts, end


def _title(statements: list[_Statement], iterations: int) -> str:
    kinds = dict.fromkeys(type(statement.module).__name__ for statement in statements)
    if all(statement.module is not None for statement in statements):
        return f"{iterations:,} more × {', '.join(kinds)}"
    return text.count(iterations, "more step")
