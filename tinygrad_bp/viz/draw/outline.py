"""`Outline`: the boxes and edges that `draw` shows, after folding, and summarising a large graph."""

from collections import deque
from itertools import takewhile

import numpy as np

from ...autograd import Value
from ...autograd.base.mode import Scope
from ...autograd.internals.traversal import parents
from ..common.graph_info import GraphInfo
from ..common.nodes import Edge, is_in_built_in, is_loss, module_calls
from .folding import Fold

FAN_IN = 6  # how many inputs of one node a summary shows
EDGES_PER_BOX = 4  # at most, on average


class Outline:
    """The boxes of a drawing, oldest first. A fold is one box, represented by its last node.

    It shows the whole graph, or just what is `inside` one fold, with that fold's inputs.
    """

    def __init__(self, info: GraphInfo, folds: list[Fold], inside: Fold | None = None) -> None:
        self.info, self.inside = info, inside
        self.folded = {fold.members[-1]: fold for fold in folds}
        self._box = {node: box for box, fold in self.folded.items() for node in fold.members}
        self._data = {x for fold in folds for x in self._wrapped_data(fold)}
        nodes, self.given = info.nodes, set()  # `given` are shown without what they were made from
        if inside:
            self.given = {x for node in inside.members for x in parents(node)}.difference(inside.members)
            nodes = sorted([*self.given, *inside.members], key=lambda node: node.serial)
        self.boxes = [node for node in nodes if self.box(node) is node]
        self.total = len(self.boxes)
        self.in_edges = {box: self._in_edges(box) for box in self.boxes}
        self.shown_in_edges = self.in_edges
        self.jumps: dict[tuple[Value, Value], int] = {}  # how many boxes of a path are left out between two
        self.summarised = False

    def box(self, node: Value) -> Value:
        return self._box.get(node, node)

    def members(self, box: Value) -> list[Value]:
        return self.folded[box].members if box in self.folded else [box]

    def edges(self, box: Value) -> list[Edge]:
        """The inputs of all the ops in a box."""
        return [(node, argnum) for node in self.members(box) for argnum in range(len(node.inputs))]

    def results(self, box: Value) -> list[Value]:
        """What a box computes for others to use."""
        used = (x for x in self.members(box)[:-1] if x.inputs)
        return [*(x for x in used if any(self.box(user) is not box for user, _ in self.info.uses[x])), box]

    def module_calls(self, box: Value) -> list[Scope]:
        """The module calls that a box is drawn in."""
        chain = module_calls(self.info.anchor(box).scope)
        return chain[: self.folded[box].level] if box in self.folded else chain

    def source(self, edge: Edge) -> Value | None:
        """The box that an edge comes from, or None for a plain constant or a folded layer's data."""
        x = edge[0].inputs[edge[1]]
        return self.box(x) if isinstance(x, Value) and x not in self._data else None

    def constant_name(self, edge: Edge) -> str:
        """What to call the input of an edge that comes from no box."""
        return "data" if isinstance(edge[0].inputs[edge[1]], Value) else self.info.operand(*edge)

    def sources(self, box: Value) -> list[Value | None]:
        return [self.source(edge) for edge in self.shown_in_edges[box]]

    def exceeds(self, max_nodes: int) -> bool:
        return self.total > max_nodes or sum(map(len, self.in_edges.values())) > EDGES_PER_BOX * max_nodes

    def _wrapped_data(self, fold: Fold) -> list[Value]:
        """The distinct arrays that a built-in layer made into constants before it computed anything."""
        info = self.info
        inputs = {x for node in fold.members for x in parents(node)}.difference(fold.members, fold.weights)
        data: list[Value] = []
        for x in takewhile(lambda node: not node.inputs, fold.members):
            if is_in_built_in(x) and not x.requires_grad and x not in fold.weights:
                is_empty_state = (inputs or data) and not np.any(info.value(x))
                is_repeated = any(np.array_equal(info.value(x), info.value(y), equal_nan=True) for y in data)
                if not (is_empty_state or is_repeated):
                    data.append(x)
        return data

    def _in_edges(self, box: Value) -> list[Edge]:
        """The ways by which something enters a box from outside. A fold has one edge to each neighbour."""
        if box in self.given:
            return []
        fold, in_edges = self.folded.get(box), self.edges(box)
        if fold:
            in_edges = [edge for edge in in_edges if self._enters_fold(edge, box)]
        elif is_loss(box) and box.inputs and isinstance(box.inputs[-1], float):
            in_edges.pop()  # A loss's constant factor, 1/n, shows in its slope: a box would be clutter.
        distinct: dict[object, Edge] = {}
        for edge in in_edges:
            x, source = edge[0].inputs[edge[1]], self.source(edge)
            if source in self.folded and self.info.is_module_state(x):
                continue  # Shared weights are not what that fold computes.
            if source is None and isinstance(x, Value):
                source = x  # Each of a layer's data has a card.
            is_merged = source in self.folded or (fold and (source is not None or not fold.formula))
            distinct.setdefault(source if is_merged else edge, edge)
        return list(distinct.values())

    def _enters_fold(self, edge: Edge, box: Value) -> bool:
        node, argnum = edge
        if (source := self.source(edge)) is not None:
            return source is not box and source not in self.folded[box].weights
        if isinstance(node.inputs[argnum], Value):
            return True
        if self.folded[box].formula:
            return np.size(node.inputs[argnum]) > 1
        # Of the constants, only the data are worth a card: they come before anything computed.
        is_first = argnum == 0 and all(map(self.info.is_module_state, parents(node)))
        return is_first and hasattr(node.inputs[0], "__len__")

    def summarise(self, must_keep: list[Value], max_nodes: int, at_a_glance: bool) -> None:
        """Keep the `must_keep` nodes and their paths to the result, then what is nearest to those.

        A picture that cannot be zoomed or searched keeps only what can be taken in `at_a_glance`.
        """
        self.summarised, self.shown_in_edges, self.jumps = True, self.in_edges, {}
        on_path, skipped = self._paths(must_keep, max_nodes, at_a_glance)
        kept = {self.box(self.info.root), *on_path}
        budget, fan_in = max_nodes, max_nodes
        if at_a_glance:
            budget = min(max_nodes, len(kept) + max(FAN_IN, max_nodes // (16 if must_keep else 8)))
            fan_in = FAN_IN
        waiting = deque(map(self.box, [*must_keep, self.info.root]))
        visited = {*waiting, *skipped}
        while waiting and len(kept) < budget:
            for source in self.sources(waiting.popleft())[:fan_in]:
                if source is not None and source not in visited and len(kept) < budget:
                    visited.add(source)
                    kept.add(source)
                    waiting.append(source)
        self.boxes = [box for box in self.in_edges if box in kept]
        self.shown_in_edges = {box: self._between(box, kept) for box in self.boxes}

    def _between(self, box: Value, kept: set[Value]) -> list[Edge]:
        """A box's first few edges, and one from each other box that is kept."""
        visible = [
            edge for edge in self.in_edges[box] if (source := self.source(edge)) is None or source in kept
        ]
        one_each = {self.source(edge): edge for edge in reversed(visible)}
        shown = {*visible[:FAN_IN], *one_each.values()}
        return [edge for edge in visible if edge in shown]

    def _paths(
        self, must_keep: list[Value], max_nodes: int, at_a_glance: bool
    ) -> tuple[set[Value], set[Value]]:
        """The boxes on the paths from `must_keep` to the result: those to show, and those to skip."""
        found: set[Value] = set()
        skipped: set[Value] = set()
        for node in must_keep:
            path = list(dict.fromkeys(map(self.box, self._path_to_root(node))))
            if len(path) > max(2, max_nodes // len(must_keep) - FAN_IN):
                end = max(1, min(max_nodes // 3 // len(must_keep), 4 if at_a_glance else max_nodes))
                self.jumps[path[end - 1], path[-end]] = len(path) - 2 * end
                skipped.update(path[end:-end])
                path = path[:end] + path[-end:]
            found.update(path)
        return found, skipped

    def _path_to_root(self, start: Value) -> list[Value]:
        """A shortest path from a node to the root."""
        root = self.info.root
        towards_root, waiting = {root: root}, deque([root])
        while start not in towards_root:
            node = waiting.popleft()
            for parent in parents(node):
                if parent not in towards_root:
                    towards_root[parent] = node
                    waiting.append(parent)
        path = [start]
        while path[-1] is not root:
            path.append(towards_root[path[-1]])
        return path
