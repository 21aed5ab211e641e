"""Rewriting a graph for a back end: no dead code, no repeated subexpressions, and constants folded.

A back end names the ops that it knows: its primitives. Any other op is decomposed by tracing its own forward,
so `linear`, the losses and users' ops need no second definition. The result is for computing only: `detach`
is gone from it, so it must not be differentiated.
"""

from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from ..autograd import Op, TraceError, array_ops, ops
from ..autograd.base.types import Operand
from .nodes import Graph, Node, hashable
from .trace import trace
from .transforms.loops import loop, output, split

# These do nothing if the result has the shape and dtype of the input.
IDENTITIES = (ops.identity, ops.detach, ops.astype, array_ops.reshape, array_ops.broadcast_to)


@np.errstate(all="ignore")
def simplified(graph: Graph, primitives: Collection[Op] | Callable[[Op], bool]) -> Graph:
    """The same function in `primitives` alone. Loops are unrolled unless `loop` is one of them."""
    simplifier = _Simplifier(
        primitives if callable(primitives) else primitives.__contains__, dict(graph.captured)
    )
    new = simplifier.inline(graph, graph.inputs)
    result = replace(
        graph,
        captured=simplifier.captured,
        steps=simplifier.steps,
        outputs=[new(node) for node in graph.outputs],
        runtime_checks=[
            x for x in dict.fromkeys(simplifier.runtime_checks) if x.data is None or not x.data.all()
        ],
        nan_checks=[x for x in dict.fromkeys(simplifier.nan_checks) if x.data is None or x.data.any()],
        assigned={state: node and new(node) for state, node in graph.assigned.items()},
    )
    _trim_loops(result)
    return result.pruned()


class _Simplifier:
    """Builds the new graph's steps, one old step at a time."""

    def __init__(self, is_primitive: Callable[[Op], bool], captured: dict[Any, Node]) -> None:
        self.is_primitive, self.captured = is_primitive, captured
        self.known: dict[Hashable, Node] = {}  # by what they compute, so that nothing is computed twice
        self.steps: list[Node] = []
        self.runtime_checks: list[Node] = []
        self.nan_checks: list[Node] = []
        self.decomposing: list[Op] = []  # An op that turns up inside its own forward is made of no others.

    def inline(self, graph: Graph, inputs: list[Any]) -> Callable[[Node], Any]:
        """Add a graph's steps. Returns the function from its nodes to the new ones."""
        rewritten: dict[Node, Any] = dict(zip(graph.inputs, inputs))

        def new(node: Node) -> Any:
            if node not in rewritten:
                rewritten[node] = self.constant(node.data)
            return rewritten[node]

        for node in graph.steps:
            rewritten[node] = self._step(node, tuple(map(new, node.inputs)))
        self.runtime_checks += map(new, graph.runtime_checks)
        self.nan_checks += map(new, graph.nan_checks)
        return new

    def constant(self, data: Operand) -> Node:
        data = np.asarray(data)
        return self.known.setdefault(hashable(data), Node(data.shape, data.dtype, data=data))

    def _step(self, node: Node, inputs: tuple[Any, ...]) -> Node | list[Node]:
        """The new node for a step, given its new inputs. An unrolled loop gives a list: its results."""
        op = node.op
        assert op is not None
        if op is loop:
            return self._loop(node, inputs)
        if op is output:
            is_unrolled = type(inputs[0]) is list
            return inputs[0][node.options["k"]] if is_unrolled else self._deduplicated(node, inputs)
        if 0 in node.shape:  # With no elements, it depends on nothing.
            return self.constant(np.empty(node.shape, node.dtype))
        if (same := _unchanged_input(node, inputs)) is not None:
            return same
        if op is not array_ops.broadcast_to and all(x.data is not None for x in inputs):
            return self.constant(op.forward(*(x.data[()] for x in inputs), **node.options))
        return (
            self._deduplicated(node, inputs) if self.is_primitive(op) else self._decomposed(node, op, inputs)
        )

    def _deduplicated(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        key = (node.op, inputs, hashable(node.options))
        if key not in self.known:
            self.known[key] = Node(node.shape, node.dtype, node.op, inputs, node.options, None, node.origin)
            self.steps.append(self.known[key])
        return self.known[key]

    def _decomposed(self, node: Node, op: Op, inputs: tuple[Node, ...]) -> Node:
        def forward(*operands: Operand) -> list[Operand]:
            # Constant scalars are passed as numbers, so that the forward may branch on them.
            given = [x if old.shape or old.data is None else old.data[()] for x, old in zip(operands, inputs)]
            return [op.forward(*given, **node.options).astype(node.dtype)]

        message = f"The op {op.name} ({node.location}) cannot be compiled. Run it without compiling."
        if op in self.decomposing and "op" not in node.options:  # The op "vmap" wraps others, and may nest.
            raise TraceError(message)
        try:
            inside = trace(forward, inputs)
        except (TypeError, AttributeError, ValueError, IndexError) as error:
            raise TraceError(f"{message} Its forward says: {error}") from error
        self.decomposing.append(op)
        try:
            captured = [self.captured.setdefault(key, x) for key, x in inside.captured.items()]
            return self.inline(inside, [*inputs, *captured])(inside.outputs[0])
        except TraceError as error:
            raise TraceError(message) from error
        finally:
            self.decomposing.pop()

    def _loop(self, node: Node, inputs: tuple[Node, ...]) -> Node | list[Node]:
        if not self.is_primitive(loop):
            return self._unrolled(inputs, **node.options)
        body = simplified(node.options["body"], self.is_primitive)
        # An op that was decomposed may have read Values of its own.
        inputs += tuple(self.captured.setdefault(key, replace(x)) for key, x in body.captured.items())
        body = replace(body, arguments=body.inputs, captured={})
        return self._deduplicated(replace(node, options=node.options | {"body": body}), inputs)

    def _unrolled(
        self, inputs: tuple[Node, ...], body: Graph, carries: int, scanned: int, length: int, reverse: bool
    ) -> list[Any]:
        carry, xs, shared = split(inputs, carries, scanned)
        rows, direction = [], -1 if reverse else 1
        for i in range(length)[::direction]:
            picks = [Node(x.shape[1:], x.dtype, array_ops.index, options={"index": (i,)}) for x in xs]
            row = [self._step(pick, (x,)) for pick, x in zip(picks, xs)]
            new = self.inline(body, [*carry, *row, *shared])
            carry, ys = split([new(node) for node in body.outputs], carries)
            rows.append(ys)
        stacks = [Node((length, *y.shape), y.dtype, array_ops.stack, options={"axis": 0}) for y in rows[0]]
        return [*carry, *(self._step(stack, ys[::direction]) for stack, ys in zip(stacks, zip(*rows)))]


def _unchanged_input(node: Node, inputs: tuple[Node, ...]) -> Node | None:
    """The input that an op merely passes on, as `x * 1` and a reshape to the same shape do."""
    op = node.op
    if op in IDENTITIES or (op in (ops.multiply, ops.divide, ops.power) and _is_one(inputs[1])):
        same = inputs[0]
    elif op is ops.with_data or (op is ops.multiply and _is_one(inputs[0])):
        same = inputs[1]
    elif op is array_ops.index and not node.options["index"]:
        same = inputs[0]
    else:
        return None
    return same if (same.shape, same.dtype) == (node.shape, node.dtype) else None


def _is_one(node: Node) -> bool:
    if node.op is array_ops.broadcast_to:
        return _is_one(node.inputs[0])
    return node.data is not None and bool((node.data == 1).all())


def _trim_loops(graph: Graph) -> None:
    """Drop the results of each loop that nothing reads, and the work and inputs that only they need."""
    needed = set(graph.all_outputs)
    results: dict[Node, list[Node]] = {}  # for each loop, the steps that pick out its results
    for node in reversed(graph.steps):
        if node in needed:
            if node.op is output:
                results.setdefault(node.inputs[0], []).append(node)
            elif node.op is loop:
                _trim(node, results[node])
            needed.update(node.inputs)


def _trim(node: Node, results: list[Node]) -> None:
    body, carries, scanned = (node.options[key] for key in ("body", "carries", "scanned"))
    wanted = {result.options["k"] for result in results}
    while True:  # A carry stays if a wanted result depends on it, and then it is wanted itself.
        trimmed = simplified(
            replace(body, outputs=[body.outputs[k] for k in sorted(wanted)]), lambda op: True
        )
        used = trimmed.used
        used_carries = {i for i in range(carries) if body.arguments[i] in used}
        if used_carries <= wanted:
            break
        wanted |= used_carries
    kept_carries = [i for i in range(carries) if i in wanted]
    kept = kept_carries + [i for i in range(carries, len(body.arguments)) if body.arguments[i] in used]
    trimmed.arguments = [body.arguments[i] for i in kept]
    node.inputs = tuple(node.inputs[i] for i in kept)
    scanned = sum(carries <= i < carries + scanned for i in kept)
    node.options = node.options | {"body": trimmed, "carries": len(kept_carries), "scanned": scanned}
    for result in results:
        result.options = {"k": sorted(wanted).index(result.options["k"])}
