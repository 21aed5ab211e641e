"""A graph as a flat list of calls, with forward-mode derivatives by its first input.

A node's tangent has a first axis with an entry for each parameter, and otherwise broadcasts to the node's
shape. The slopes come from the ops' own rules. A tape runs on arrays, or under a trace, to be compiled.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from ...autograd import array_ops, ops
from ...autograd.base.mode import mode, set_mode
from ...autograd.internals.storage import array_of
from ...graph.interpreter import captured_inputs
from ...graph.nodes import Graph, Node, hashable
from ...graph.trace import trace
from ...graph.transforms.batching import BATCHING_RULES, run_batched
from ...graph.transforms.jacobians import jvp
from ...graph.transforms.loops import apply_loop, loop, output, split

ONE = np.float64(1)
LINEAR = (array_ops.sum, array_ops.mean)

Call = tuple[Callable[..., Any], tuple[int, ...], int]  # a forward, the places of its operands, and its own
# A step with a tangent: its place; its operands'; if it is elementwise, a (rule, source, widening) for each
# operand that moves; which ones those are; and the places of the tangents that no later step reads.
Push = tuple[int, tuple[int, ...], Any, list[int], list[int]]


class Tape:
    """`moving` are the places of the inputs that have tangents. With `careful`, 0 × ∞ counts as 0.

    All that can be decided beforehand is, since a small fit spends its time on Python and not on arithmetic.
    """

    def __init__(self, graph: Graph, moving: Sequence[int] = (0,), nan_safe: bool = False) -> None:
        self.graph, self.moving, self.nan_safe = graph, moving, nan_safe
        self.nodes = graph.inputs
        self.blank: list[Any] = [None] * len(self.nodes)  # a place for each node's numbers
        self.calls: list[Call] = []
        self.pushes: list[Push] = []
        self.picks: list[tuple[int, int, Any]] = []  # from the inputs: the place, the source and the index
        self._places = {node: i for i, node in enumerate(self.nodes)}
        self._derivatives: dict[Any, Graph] = {}
        self._live = set(moving)
        self._last_readers: dict[int, Push] = {}
        picked: dict[Any, Node] = {}
        for node in graph.steps:
            if node.op is ops.detach or node.op is ops.with_data:  # A fit needs the numbers' own slope.
                self._places[node] = self._place(node.inputs[-1])
            elif node.op is array_ops.index and (twin := picked.setdefault(_pick(node), node)) is not node:
                self._places[node] = self._places[twin]  # as p[0] is, at every step of a simulation
            else:
                self._add(node)
        self.outputs = [self._place(node) for node in graph.outputs]
        for source, push in self._last_readers.items():
            if self.nodes[source].shape and source not in self.outputs:
                push[-1].append(source)

    def _place(self, node: Node) -> int:
        place = self._places.get(node)
        if place is None:
            place = self._places[node] = len(self.nodes)
            self.nodes.append(node)
            self.blank.append(None if node.data is None else node.data[()])
        return place

    def _add(self, node: Any) -> None:
        op, options = node.op, node.options
        sources, place = tuple(map(self._place, node.inputs)), self._place(node)
        function = op if mode.trace is not None else op.forward
        self.calls.append((partial(function, **options) if options else function, sources, place))
        moved = [
            i for i in (range(len(sources)) if op.variadic else op.with_rules) if sources[i] in self._live
        ]
        if not moved or node.dtype.kind != "f":
            return
        self._live.add(place)
        if op is array_ops.index and sources[0] in self.moving and _pick(node) is not node:
            self.picks.append((place, sources[0], (slice(None), *options["index"])))
            return
        terms = None
        if op.kind == "elementwise" and op.built_in and not op.variadic:
            terms = [
                (
                    partial(op.rules[i], **options) if options else op.rules[i],
                    sources[i],
                    _widening(len(node.shape) - len(node.inputs[i].shape)),
                )
                for i in moved
            ]
        push: Push = (place, sources, terms, moved, [])
        self.pushes.append(push)
        for i in moved:
            self._last_readers[sources[i]] = push

    def values(self, inputs: Sequence[Any]) -> list[Any]:
        """The numbers of every node. Those of the graph's outputs are at the places `outputs`."""
        known = [*inputs, *self.blank[len(inputs) :]]
        for function, sources, place in self.calls:
            if len(sources) == 2:
                known[place] = function(known[sources[0]], known[sources[1]])
            else:
                known[place] = function(*map(known.__getitem__, sources))
        return known

    def given(self, inputs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """The same from the results of the graph's steps, where those are known already."""
        known = [*inputs, *self.blank[len(inputs) :]]
        for node, result in zip(self.graph.steps, results):
            known[self._places[node]] = result
        return known

    def tangents(self, known: list[Any], seeds: Sequence[Any]) -> list[Any]:
        """The outputs' tangents, given the `values` and the moving inputs' tangents."""
        found: list[Any] = [None] * len(known)
        count, multiply = len(seeds[0]), _careful_product if self.nan_safe else operator.mul
        for place, seed in zip(self.moving, seeds):
            found[place] = seed
        for place, source, index in self.picks:
            found[place] = found[source][index]
        for place, sources, terms, moved, spent in self.pushes:
            operands, total = [*map(known.__getitem__, sources)], None
            if terms is None:
                total = self._across(self.nodes[place], operands, [found[i] for i in sources], moved, count)
            for rule, source, widening in terms or ():
                share = found[source][widening] if widening else found[source]
                if (slope := rule(ONE, known[place], *operands)) is not ONE:
                    share = multiply(share, slope)
                total = share if total is None else total + share
            found[place] = total
            for source in spent:
                found[source] = None
        return [_whole(found[i], self.nodes[i], count) for i in self.outputs]

    def _across(
        self, node: Any, operands: list[Any], tangents: list[Any], moved: list[int], count: int
    ) -> Any:
        """The tangent of a step that works across elements."""
        op = node.op
        if op is output:
            return tangents[0][node.options["k"]]
        if op is loop:
            return self._through_loop(operands, tangents, count, **node.options)
        mapped = [op.variadic or i in moved for i in range(len(operands))]
        given = [
            _whole(t, x, count) if has_tangent else operand
            for t, x, operand, has_tangent in zip(tangents, node.inputs, operands, mapped)
        ]
        if op in LINEAR:
            return op(*given, **node.options | {"axis": tuple(i + 1 for i in node.options["axis"])})
        if op in BATCHING_RULES and (op.kind == "move" or (op is array_ops.matmul and len(moved) == 1)):
            return BATCHING_RULES[op](
                node, count, mapped, *given
            )  # It is linear, so it does the same to a tangent.
        graph = self._derivative(node, moved)
        flags = [False] * len(operands) + [True] * len(moved)
        return array_of(
            run_batched(
                graph, [*operands, *(given[i] for i in moved), *captured_inputs(graph)], flags, count
            )[0]
        )

    def _derivative(self, node: Any, moved: list[int]) -> Graph:
        """The graph from any step's operands, and the changes in those that move, to its own change."""

        def change(*arguments: Any) -> list[Any]:
            operands, changes = split(arguments, len(node.inputs))

            def step(variables: tuple[Any, ...]) -> Any:
                given = dict(enumerate(operands)) | dict(zip(moved, variables))
                return node.op(*given.values(), **node.options)

            return [jvp(step, tuple(operands[i] for i in moved), tuple(changes))[1]]

        key = node.op, hashable(node.options), *moved, *((x.shape, x.dtype) for x in node.inputs)
        if key not in self._derivatives:
            with set_mode(grad_enabled=True):
                examples = [*node.inputs, *(node.inputs[i] for i in moved)]
                self._derivatives[key] = trace(change, examples, nan_safe=True)
        return self._derivatives[key]

    def _through_loop(
        self, operands: list[Any], tangents: list[Any], count: int, body: Graph, **plan: Any
    ) -> dict[int, Any]:
        """The same loop, with tangents beside what it carries, scans and shares. Only a trace meets one."""
        carries, scanned = plan.pop("carries"), plan.pop("scanned")
        places = split(range(len(operands)), carries, scanned)
        moving = [[i for i in places[0] if body.arguments[i].dtype.kind == "f"]]
        moving += [[i for i in group if tangents[i] is not None] for group in places[1:]]
        stacked = [k for k, y in enumerate(body.outputs) if k >= carries and y.dtype.kind == "f"]
        tape = Tape(body, [i for group in moving for i in group], self.nan_safe)

        def step(*arguments: Any) -> list[Any]:
            groups = split(arguments, *(len(group) for pair in zip(places, moving) for group in pair))
            known = tape.values([x for group in groups[::2] for x in group])
            changes = tape.tangents(known, [t for group in groups[1::2] for t in group])
            carry = [known[i] for i in tape.outputs[:carries]]
            return [*carry, *(changes[k] for k in moving[0] + stacked)]

        examples, groups = [], []
        for group, moved in zip(places, moving):
            examples += [body.arguments[i] for i in group]
            examples += [Node((count, *body.arguments[i].shape), ONE.dtype) for i in moved]
            seeds = [_whole(tangents[i], operands[i], count) for i in moved]
            seeds = [t.swapaxes(0, 1) for t in seeds] if group is places[1] else seeds
            groups.append([*(operands[i] for i in group), *seeds])
        results = apply_loop(trace(step, examples), groups[0], groups[1], groups[2], **plan)
        _, last, rows = split(results, carries, len(moving[0]))
        return dict(zip(moving[0], last)) | {k: t.swapaxes(0, 1) for k, t in zip(stacked, rows)}


def _pick(node: Node) -> Any:
    index = node.options["index"]
    return (node.inputs[0], index) if {int}.issuperset(map(type, index)) else node


@cache
def _widening(axes: int) -> Any:
    """The index that gives a tangent more axes, so that it broadcasts as its node does."""
    return (slice(None), *(None,) * axes) if axes else None


def _careful_product(tangent: Any, slope: Any) -> Any:
    return np.where((tangent == 0) | (slope == 0), 0, tangent * slope)


def _whole(tangent: Any, like: Any, count: int) -> Any:
    """A tangent with all the elements of `like`. None stands for zeros."""
    shape = (count, *like.shape)
    if tangent is None:
        return np.broadcast_to(0.0, shape)
    return tangent if tangent.shape == shape else np.broadcast_to(tangent, shape)
