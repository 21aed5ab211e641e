"""A graph's ops as a tree of parts: calls of Modules, loops, and the iterations of those.

Module calls and the steps of a `scan` are recorded. A Python loop is not: it shows as statements that recur.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, pairwise, takewhile
from typing import Literal

from ...autograd import Value
from ...autograd.base.mode import Scope
from ...autograd.internals.traversal import ancestors, parents
from ...graph.transforms.scan import TimeStep, steps_ending_in
from ...nn.logits import unmoved
from ..common.graph_info import GraphInfo
from ..common.nodes import expression, is_built_in, is_trainable_leaf, module_calls

MIN_ITERATIONS = 3  # of a loop that is no recurrence

Kind = Literal["op", "call", "loop", "iteration", "recurrence", "time step"]


@dataclass(eq=False)
class Part:
    """Ops that belong together, oldest first. A loop has iterations, and a recurrence time steps."""

    kind: Kind
    nodes: list[Value]
    info: GraphInfo
    level: int  # how many module calls it lies in
    call: Scope | None = None
    time: str = ""  # of a time step, such as "3 of 16"
    scans: frozenset[object] = frozenset()  # those that it lies in
    grouped: list["Part"] = field(default_factory=list)  # its parts, if it was put together from them

    @cached_property
    def parts(self) -> list["Part"]:
        if self.kind in ("op", "loop", "recurrence"):
            return self.grouped
        statements = self.grouped or list(self._statements())
        caller = call_at(self.nodes[0], self.level - 1) if self.kind == "time step" and self.level else None
        if self.info.is_built_in_layer(self.call or caller):
            return statements  # All its ops come from one line of the user's.
        statements = _gathered(statements, _recurrences(statements), "recurrence")
        return _gathered(statements, _loops(statements), "loop")

    @cached_property
    def recurrences(self) -> int:
        return sum(part.kind == "recurrence" for part in self.parts)

    def path_to(self, node: Value) -> Iterator["Part"]:
        """The parts inside this one that hold one of its ops, outermost first."""
        part = self
        while part.parts:
            part = part.parts[bisect_right(part.parts, node.serial, key=lambda p: p.nodes[0].serial) - 1]
            yield part

    @cached_property
    def code(self) -> object:
        """What is the same in each iteration of a loop."""
        if self.call:
            return type(self.call[0]), expression(self.nodes[0]) if is_built_in(self.call[0]) else None
        return self.kind, self.nodes[0].op, expression(self.nodes[0])

    @property
    def weights(self) -> tuple[int, ...]:
        """The ids of an op's trainable leaves, or the id of a module that has weights."""
        if self.call:
            has_weights = any(self.info.is_module_state(x) for node in self.nodes for x in parents(node))
            return (id(self.call[0]),) if has_weights else ()
        inputs = map(unmoved, parents(self.nodes[0])) if self.kind == "op" else ()
        return tuple(id(x) for x in inputs if is_trainable_leaf(x))

    def feeds(self, later: "Part") -> bool:
        return not set(self.nodes).isdisjoint(ancestors(*later.nodes, since=self.nodes[-1].serial))

    def _statements(self) -> Iterator["Part"]:
        """The ops, module calls and scans that it is directly made of."""
        level = self.level + (self.call is not None)
        steps = self._scan_steps(level)
        for scan, nodes in groupby(self.nodes, lambda node: steps[node].scan if node in steps else None):
            if scan is not None:
                time_steps, scans = [], self.scans | {scan}
                for step, same in groupby(nodes, steps.__getitem__):
                    time = f"{step.number} of {step.length}"
                    time_steps.append(Part("time step", list(same), self.info, level, time=time, scans=scans))
                yield _joined("recurrence", time_steps)
                continue
            for _, same in groupby(nodes, lambda node: id(call_at(node, level) or node)):
                made = list(same)
                call = call_at(made[0], level)
                yield Part("call" if call else "op", made, self.info, level, call, scans=self.scans)

    def _scan_steps(self, level: int) -> dict[Value, TimeStep]:
        """For each op that a scan made at this level, the step of the outermost."""
        steps, current = {}, None
        for node in reversed(self.nodes):
            if current is None or node.serial < current.start:
                current = None
                for step in steps_ending_in(node):
                    if step.scan not in self.scans and len(module_calls(step.scope)) == level:
                        current = step
            if current:
                steps[node] = current
        return steps


def whole(info: GraphInfo) -> Part:
    """All of a graph, as the one iteration of the user's program."""
    return Part("iteration", [node for node in info.nodes if node.inputs], info, 0)


def call_at(node: Value, level: int) -> Scope | None:
    calls = module_calls(node.scope)
    return calls[level] if level < len(calls) else None


def _joined(kind: Kind, parts: list[Part], time: str = "") -> Part:
    nodes = [node for part in parts for node in part.nodes]
    return Part(kind, nodes, parts[0].info, parts[0].level, time=time, grouped=parts)


def _gathered(statements: list[Part], loops: Iterator[list[int]], kind: Kind) -> list[Part]:
    """The statements, with each loop as one. A loop is given by the bounds of its iterations."""
    parts, end = [], 0
    for bounds in loops:
        if bounds[0] >= end:
            each: Kind = "time step" if kind == "recurrence" else "iteration"
            iterations = [
                _joined(each, statements[start:stop], f"{n} of {len(bounds) - 1}")
                for n, (start, stop) in enumerate(pairwise(bounds), 1)
            ]
            parts += [*statements[end : bounds[0]], _joined(kind, iterations)]
            end = bounds[-1]
    return parts + statements[end:]


def _positions(keys: Sequence[object]) -> list[list[int]]:
    """Where each key occurs, in the order of their first positions."""
    positions = defaultdict(list)
    for i, key in enumerate(keys):
        positions[key].append(i)
    return list(positions.values())


def _recurrences(statements: list[Part]) -> Iterator[list[int]]:
    """Loops in which a statement applies the same weights to something that came of their last use."""
    uses = [[(statement.code, weight) for weight in statement.weights] for statement in statements]
    counts = Counter(use for listed in uses for use in listed)
    keys = []
    for statement, listed in zip(statements, uses):
        # An input or the first state is a leaf too, but used less.
        shared = [use for use in listed if counts[use] > 1]
        keys.append(max(shared, key=counts.__getitem__, default=(statement.code, 0)))
    found: list[list[int]] = []
    for positions in _positions(keys):
        first = positions[0]
        if len(positions) < 2 or not keys[first][1] or any(loop[0] <= first < loop[-1] for loop in found):
            continue
        if statements[first].feeds(statements[positions[1]]):
            runs = [[first]]  # The state may start afresh, for the next sequence.
            for last, position in pairwise(positions):
                if not statements[last].feeds(statements[position]):
                    runs.append([])
                runs[-1].append(position)
            found += [_bounds(keys, run) for run in runs if len(run) > 1]
    yield from sorted(found)


def _loops(statements: list[Part]) -> Iterator[list[int]]:
    """Stretches in which statements recur. Most of a loop's statements run once in each iteration."""
    keys = [statement.code for statement in statements]
    stretches: list[list[list[int]]] = []
    end = 0
    for positions in _positions(keys):
        if len(positions) >= MIN_ITERATIONS:
            if positions[0] >= end:
                stretches.append([])
            stretches[-1].append(positions)
            end = max(end, positions[-1] + 1)
    for stretch in stretches:
        votes = Counter(sorted(map(len, stretch)))
        positions = next(positions for positions in stretch if len(positions) == votes.most_common(1)[0][0])
        first, second = statements[positions[0]], statements[positions[1]]
        # Side by side, a few are rather gates or heads: one `split`, or a helper's calls.
        if first.feeds(second) or len(positions) > MIN_ITERATIONS + 1:
            yield _bounds(keys, positions)


def _bounds(keys: Sequence[object], positions: list[int]) -> list[int]:
    """Where a loop's iterations start and end, given the `positions` of a statement that runs once in each.

    Each ends as the last one does. The first is no guide: what it does to plain arrays is not recorded.
    """
    between = max((b - a - 1 for a, b in pairwise(positions)))
    body = set(keys[positions[0] : positions[-1]]) - {keys[positions[0]]}
    head = list(takewhile(body.__contains__, reversed(keys[max(0, positions[0] - between) : positions[0]])))
    tail = list(
        takewhile(body.__contains__, keys[positions[-1] + 1 : positions[-1] + 1 + between - len(head)])
    )
    bounds = [positions[0] - len(head)]
    for position, following in pairwise([*positions, positions[-1] + len(tail) + 1]):
        end = position + 1
        for key in tail:
            end = next((i + 1 for i in range(end, following) if keys[i] == key), end)
        bounds.append(end)
    return bounds
