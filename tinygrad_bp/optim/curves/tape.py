"""Forward-mode derivatives of a graph, for all parameters in one pass.

A node's tangent is its derivative with respect to each parameter. It has a first axis for the parameters, and
otherwise broadcasts to the node's shape. The derivatives come from the ops' own rules. A tape runs on arrays,
or under a trace, to be compiled.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ...autograd import Op, array_ops, ops
from ...autograd.base.mode import mode, set_mode
from ...autograd.base.types import Operand
from ...autograd.internals.storage import array_of
from ...graph.interpreter import Interpreter, captured_inputs, forward_of
from ...graph.nodes import Graph, Node, hashable
from ...graph.trace import trace
from ...graph.transforms.batching import BATCHING_RULES, run_batched
from ...graph.transforms.jacobians import jvp
from ...graph.transforms.loops import apply_loop, loop, output, split

ONE = np.float64(1)
LINEAR = (array_ops.sum, array_ops.mean)

Index = tuple[slice | int | None, ...]
# An operand of an elementwise op: its rule, its slot, and the index that adds the axes that it lacks.
ChainTerm = tuple[Callable[..., Operand], int, Index]


class TangentStep(NamedTuple):
    """How to compute one node's tangent. Slots are the `Interpreter`'s, for results and tangents alike."""

    node: Node
    slot: int
    sources: list[int]  # its operands' slots
    active: list[int]  # which operands have tangents
    terms: list[ChainTerm]  # one for each active operand, if the op is elementwise
    last_uses: list[int]  # the slots whose tangents no later step reads


class Tape:
    """`seeded` are the positions of the inputs that have tangents. With `nan_safe`, 0 × ∞ counts as 0.

    All that can be decided beforehand is, since a small fit spends its time on Python and not on arithmetic.
    """

    def __init__(self, graph: Graph, seeded: Sequence[int] = (0,), nan_safe: bool = False) -> None:
        self.graph, self.seeded, self.nan_safe = graph, seeded, nan_safe
        interpreter = Interpreter(graph, _forward_of if mode.trace is None else _op_of)
        self.results = interpreter.results  # from the inputs to every node's result, by slot
        self._steps: list[TangentStep] = []
        self._elements: dict[tuple[int, Index], int] = {}  # such as p[0]: (the input's slot, index) -> slot
        self._jvp_graphs: dict[Hashable, Graph] = {}

        slots, has_tangent = dict(interpreter.slots), set(seeded)
        last_readers: dict[int, tuple[Node, TangentStep]] = {}
        for node in graph.steps:
            op, slot, sources = node.op, slots[node], [slots[x] for x in node.inputs]
            assert op is not None
            if op is ops.detach or op is ops.with_data:  # A fit needs the true derivative of the numbers.
                slots[node] = sources[-1]
                continue
            differentiable = range(len(sources)) if op.variadic else op.with_rules
            active = [i for i in differentiable if sources[i] in has_tangent]
            if not active or node.dtype.kind != "f":
                continue
            has_tangent.add(slot)
            if op is array_ops.index and sources[0] in seeded and _has_integer_index(node):
                # A simulation takes p[0] again at every step, and one tangent serves them all.
                slots[node] = self._elements.setdefault((sources[0], node.options["index"]), slot)
                continue
            step = TangentStep(node, slot, sources, active, _terms(node, op, sources, active), [])
            self._steps.append(step)
            for i in active:
                last_readers[sources[i]] = node.inputs[i], step
        self.outputs = [slots[node] for node in graph.outputs]
        for slot, (operand, step) in last_readers.items():
            if operand.shape and slot not in self.outputs:
                step.last_uses.append(slot)

    def with_results(self, inputs: Sequence[Operand], of_steps: Sequence[Operand]) -> list[Operand]:
        """What `results` gives, when the steps have been computed already."""
        return [*inputs, *(node.data[()] for node in self.graph.constants), *of_steps]

    def tangents(self, results: list[Operand], seeds: Sequence[Operand]) -> list[Operand]:
        """The outputs' tangents, given the `results` and the seeded inputs' tangents."""
        tangents: list[Operand] = [None] * len(results)
        count, multiply = len(seeds[0]), _nan_safe_product if self.nan_safe else operator.mul
        for slot, seed in zip(self.seeded, seeds):
            tangents[slot] = seed
        for (source, index), slot in self._elements.items():
            tangents[slot] = tangents[source][:, *index]
        for node, slot, sources, active, terms, last_uses in self._steps:
            operands, total = [*map(results.__getitem__, sources)], None
            if not terms:
                total = self._general_tangent(node, operands, [tangents[i] for i in sources], active, count)
            for rule, source, new_axes in terms:  # the chain rule: Σ tangent × derivative
                term = tangents[source][new_axes] if new_axes else tangents[source]
                derivative = rule(ONE, results[slot], *operands)
                if derivative is not ONE:
                    term = multiply(term, derivative)
                total = term if total is None else total + term
            tangents[slot] = total
            for source in last_uses:
                tangents[source] = None
        return [_broadcast(tangents[i], node, count) for i, node in zip(self.outputs, self.graph.outputs)]

    def _general_tangent(
        self, node: Node, operands: list[Operand], tangents: list[Operand], active: list[int], count: int
    ) -> Operand:
        """The tangent of a step that is not elementwise."""
        op = node.op
        assert op is not None
        if op is output:
            return tangents[0][node.options["k"]]
        if op is loop:
            return self._loop_tangents(operands, tangents, count, **node.options)
        batched = [op.variadic or i in active for i in range(len(operands))]
        given = [
            _broadcast(tangent, x, count) if is_batched else operand
            for tangent, x, operand, is_batched in zip(tangents, node.inputs, operands, batched)
        ]
        # A linear op does to a tangent what it does to its operand.
        if op in LINEAR:
            return op(*given, **node.options | {"axis": tuple(i + 1 for i in node.options["axis"])})
        if op in BATCHING_RULES and (op.kind == "move" or (op is array_ops.matmul and len(active) == 1)):
            return BATCHING_RULES[op](node, count, batched, *given)
        graph = self._jvp_graph(node, active)
        inputs = [*operands, *(given[i] for i in active), *captured_inputs(graph)]
        return array_of(run_batched(graph, inputs, [False] * len(operands) + [True] * len(active), count)[0])

    def _jvp_graph(self, node: Node, active: list[int]) -> Graph:
        """The graph from a step's operands, and one tangent for each active one, to its own tangent."""

        def tangent_of(*arguments: Operand) -> list[Operand]:
            operands, tangents = split(arguments, len(node.inputs))

            def step(variables: tuple[Operand, ...]) -> Operand:
                given = dict(enumerate(operands)) | dict(zip(active, variables))
                return _op_of(node)(*given.values())

            return [jvp(step, tuple(operands[i] for i in active), tuple(tangents))[1]]

        key = node.op, hashable(node.options), *active, *((x.shape, x.dtype) for x in node.inputs)
        if key not in self._jvp_graphs:
            with set_mode(grad_enabled=True):
                examples = [*node.inputs, *(node.inputs[i] for i in active)]
                self._jvp_graphs[key] = trace(tangent_of, examples, nan_safe=True)
        return self._jvp_graphs[key]

    def _loop_tangents(
        self,
        operands: list[Operand],
        tangents: list[Operand],
        count: int,
        body: Graph,
        carries: int,
        scanned: int,
        **options: Any,
    ) -> dict[int, Operand]:
        """The tangents of a loop's outputs, by position: the same loop, with tangents beside its operands.

        The operands come in three groups: carried, scanned and constant. Only a trace gets here.
        """
        groups = split(range(len(operands)), carries, scanned)
        active = [[i for i in groups[0] if body.arguments[i].dtype.kind == "f"]]
        active += [[i for i in group if tangents[i] is not None] for group in groups[1:]]
        stacked = [k for k, y in enumerate(body.outputs) if k >= carries and y.dtype.kind == "f"]
        tape = Tape(body, [i for group in active for i in group], self.nan_safe)

        def step(*arguments: Operand) -> list[Operand]:
            """Each group of arguments is followed by its tangents."""
            parts = split(arguments, *(len(part) for pair in zip(groups, active) for part in pair))
            results = tape.results([x for part in parts[::2] for x in part])
            new_tangents = tape.tangents(results, [t for part in parts[1::2] for t in part])
            carry = [results[i] for i in tape.outputs[:carries]]
            return [*carry, *(new_tangents[k] for k in active[0] + stacked)]

        examples, extended = [], []
        for group, with_tangents in zip(groups, active):
            examples += [body.arguments[i] for i in group]
            examples += [Node((count, *body.arguments[i].shape), ONE.dtype) for i in with_tangents]
            seeds = [_broadcast(tangents[i], operands[i], count) for i in with_tangents]
            if group is groups[1]:  # The axis that is scanned must come first.
                seeds = [t.swapaxes(0, 1) for t in seeds]
            extended.append([*(operands[i] for i in group), *seeds])
        outputs = apply_loop(trace(step, examples), extended[0], extended[1], extended[2], **options)
        _, last, rows = split(outputs, carries, len(active[0]))
        return dict(zip(active[0], last)) | {k: t.swapaxes(0, 1) for k, t in zip(stacked, rows)}


def _has_integer_index(node: Node) -> bool:
    return set(map(type, node.options["index"])) <= {int}


def _forward_of(node: Node) -> Callable[..., Operand]:
    if node.op is array_ops.index and _has_integer_index(node):
        return operator.itemgetter(node.options["index"])  # quicker, and a simulation has one at every step
    return forward_of(node)


def _op_of(node: Node) -> Callable[..., Operand]:
    """A step's op, which takes tracers, unlike its forward."""
    assert node.op is not None
    return partial(node.op, **node.options)


def _terms(node: Node, op: Op, sources: list[int], active: list[int]) -> list[ChainTerm]:
    """The VJP of an elementwise op is g × its derivative, so its rule gives that derivative for g = 1."""
    terms = []
    if op.kind == "elementwise" and op.built_in and not op.variadic:
        for i in active:
            rule = partial(op.rules[i], **node.options) if node.options else op.rules[i]
            terms.append((rule, sources[i], _new_axes(len(node.shape) - len(node.inputs[i].shape))))
    return terms


@cache
def _new_axes(count: int) -> Index:
    """The index that gives a tangent more axes, so that it broadcasts as its node does."""
    return (slice(None), *[None] * count) if count else ()


def _nan_safe_product(tangent: Operand, derivative: Operand) -> Operand:
    return np.where((tangent == 0) | (derivative == 0), 0, tangent * derivative)


def _broadcast(tangent: Operand | None, like: Operand | Node, count: int) -> Operand:
    """A tangent with all the elements of `like`. None stands for zeros."""
    shape = (count, *like.shape)
    if tangent is None:
        return np.broadcast_to(0.0, shape)
    return tangent if tangent.shape == shape else np.broadcast_to(tangent, shape)
