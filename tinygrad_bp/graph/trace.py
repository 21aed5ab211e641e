"""Tracing: running a function on tracers in place of arrays, and keeping what it did as a `Graph`.

While `mode.trace` is set, Values, the backward pass and optimisers run as they always do, but the arrays
inside them are tracers. A Value from outside gets a shadow: reading that adds an input to the graph, and
setting it adds an output. The Value itself is never changed.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from ..autograd import Op, TraceError, Value, array_ops, ops
from ..autograd.base.call_sites import call_site, line_of
from ..autograd.base.convert import as_numbers
from ..autograd.base.mode import mode, set_mode
from ..autograd.base.types import Operand
from ..autograd.internals.inputs import stacked, unpack
from ..autograd.internals.storage import array_of, grad_of, snapshot_of, stored_data
from ..autograd.value import constant, leaf, next_serial
from ..autograd.value import node as value_node
from .interpreter import captured_inputs, run
from .nodes import Grad, Graph, Node, needed_steps
from .shapes import form_of
from .tracer import Leak, Tracer

_UNREAD: Any = object()


def trace(
    function: Callable[..., Sequence[Any]],
    examples: Sequence[Any],
    nan_safe: bool = False,
    names: Sequence[str] = (),
) -> Graph:
    """The graph of `function(*examples)`, which returns a list of Values or arrays.

    Only the examples' shapes and dtypes count, and whether they are Values. `nan_safe` spells out the
    zero-gradient convention; otherwise the graph assumes that gradients hold no NaN. `names` is what
    errors call the arguments.
    """
    recording = Trace(active_trace(), nan_safe)
    arguments = [Node(x.shape, x.dtype) for x in examples]
    recording.names.update(zip(arguments, names))
    recording.examples.update(zip(arguments, examples))
    try:
        with set_mode(trace=recording), np.errstate(all="ignore"):
            given: list[Any] = [Tracer(node, recording) for node in arguments]
            given = [_as_value(t, x) if isinstance(x, Value) else t for t, x in zip(given, examples)]
            outputs = [recording.node_for(array_of(stacked(y))) for y in function(*given)]
            if recording.error:  # The function caught it, and went a way that it would not go on numbers.
                raise recording.error
            for x, node in zip(given, arguments):
                if (
                    recording.storage_of(x).is_changed()
                    if isinstance(x, Value)
                    else x.node not in (node, *outputs)
                ):
                    raise TraceError(
                        "A traced function cannot change its own argument in place. Write `x = x - step` and "
                        "return that, or let the function close over a Value and set its .data."
                    )
            return recording.graph(arguments, outputs)
    finally:
        recording.close()


def active_trace() -> "Trace | None":
    return cast("Trace | None", mode.trace)


def evaluated(x: Any) -> Any:
    """What a tracer, or a Value around one, would have been in a real call; None for anything else."""
    tracer = snapshot_of(stored_data(x)) if isinstance(x, Value) else x
    if type(tracer) is not Tracer:
        return None
    owner = tracer.owner
    if owner.is_open or owner.outer or Node in map(type, map(array_of, owner.examples.values())):
        return None  # Its inputs have no numbers either.
    graph = Graph(list(owner.examples), owner.captured, owner.steps, [tracer.node]).pruned()
    (numbers,) = run(
        graph, [array_of(source) for source in [*owner.examples.values(), *captured_inputs(graph)]]
    )
    return leaf(numbers, False) if isinstance(x, Value) else numbers.copy()


def _as_value(numbers: Tracer, example: Value) -> Value:
    with set_mode(grad_enabled=True):  # A copy is no parameter, so `h += x` is not taken for a step.
        return leaf(numbers, example.requires_grad).copy()


class Trace:
    def __init__(self, outer: "Trace | None", nan_safe: bool) -> None:
        self.outer = outer
        self.nan_safe: bool = nan_safe or (outer is not None and outer.nan_safe)
        self.start = next_serial()  # Older Values come from outside.
        self.is_open = True
        self.error: Exception | None = None
        self.names: dict[Node, str] = {}
        self.examples: dict[Node, Any] = {}
        self.steps: list[Node] = []
        self.captured: dict[Any, Node] = {}
        self.from_outer_traces: dict[Node, Node] = {}
        self.shadows: dict[Value, _Shadow] = {}
        self.runtime_checks: list[Node] = []
        self.nan_checks: list[Node] = []
        self.none_grads: list[Grad] = []

    # What the engine asks of a trace.

    def apply(self, op: Op, inputs: tuple[Any, ...], options: dict[str, Any]) -> Operand:
        """`value.apply`, where the op meets tracers and so adds a node to the graph."""
        inputs, args, needs_input_grad = unpack(op, inputs)
        args = [self.array_of(x) if isinstance(x, Value) else arg for x, arg in zip(inputs, args)]
        result = op(*args, **options)
        result = result[()] if type(result) is np.ndarray else result
        if True in needs_input_grad and mode.grad_enabled:
            return value_node(result, op, inputs, (result, *args), needs_input_grad, options)
        return constant(result, op, inputs, args, options)

    def storage_of(self, value: Any) -> Any:
        if value not in self.shadows:
            if value.serial > self.start and not isinstance(stored_data(value), Tracer):
                return value  # It is the function's own, and has real numbers.
            self.shadows[value] = _Shadow(self, value)
        return self.shadows[value]

    def array_of(self, value: Any) -> Any:
        shadow = self.storage_of(value)
        if shadow is value:
            return snapshot_of(stored_data(value))
        # The graph may be run again on Values, and gradients must then pass just where they do now.
        numbers = shadow.first
        if shadow.is_changed():
            numbers = ops.with_data(numbers, snapshot_of(shadow._data))
        return numbers.detach() if value.op and not (value.requires_grad or numbers.node.is_loop) else numbers

    def still_has(self, value: Any, numbers: Any) -> bool:
        shadow = self.shadows.get(value)
        if shadow and shadow.is_changed():
            return False
        if shadow and shadow.first is numbers:
            return True
        return stored_data(value) is numbers if self.outer is None else self.outer.still_has(value, numbers)

    def add_check(self, condition: Tracer) -> None:
        self.runtime_checks.append(self.node_for(condition))

    def rules_out(self, rare_case: Tracer) -> bool:
        if not self.nan_safe:
            self.nan_checks.append(self.node_for(rare_case))
        return not self.nan_safe

    # Building the graph.

    def add(self, op: Op, inputs: Sequence[Any], options: dict[str, Any]) -> Tracer:
        weak = (int, float, bool) if op.kind == "elementwise" else ()  # These take their dtype from the rest.
        given = [x if type(x) in weak else self.node_for(x) for x in inputs]
        shape, dtype = form_of(op, given, options)
        nodes = tuple([x if type(x) is Node else self.node_for(_typed(x, given)) for x in given])
        self.steps.append(Node(shape, dtype, op, nodes, options, None, call_site()[:2]))
        return Tracer(self.steps[-1], self)

    def node_for(self, x: Any) -> Node:
        if not isinstance(x, Tracer):
            return self._constant(as_numbers(x, "What a traced function computes with or returns"))
        if x.owner is self:
            return x.node
        if not x.owner.is_open:
            raise Leak(x.node)
        if x.node not in self.from_outer_traces:
            self.from_outer_traces[x.node] = self.capture(x.copy(), x).node
        return self.from_outer_traces[x.node]

    def _constant(self, array: np.ndarray) -> Node:
        if 0 in array.strides and array.size > 1:  # A broadcast stays one, and takes no memory.
            once = array[tuple(slice(None if stride else 1) for stride in array.strides)]
            if once.size < array.size:
                return self.add(array_ops.broadcast_to, [once], {"shape": array.shape}).node
        return Node(array.shape, array.dtype, data=np.array(array))

    def capture(self, source: Any, like: Any) -> Tracer:
        """A further input of the graph."""
        is_loop = isinstance(like, Tracer) and like.node.is_loop
        self.captured[source] = Node(like.shape, like.dtype, options=like.node.options if is_loop else {})
        return Tracer(self.captured[source], self)

    def graph(self, arguments: list[Node], outputs: list[Node]) -> Graph:
        assigned: dict[Any, Node | None] = {}
        for value, shadow in list(self.shadows.items()):
            if value.serial < self.start and shadow.is_changed():
                if shadow._data.dtype != value.dtype:
                    raise TraceError(
                        "A traced function cannot change a Value's dtype. Call astype outside it."
                    )
                assigned[value] = self.node_for(self.array_of(value))
            if value.serial < self.start and shadow.has_new_grad():
                g = snapshot_of(shadow._grad)
                assigned[Grad(value)] = None if g is None else self.node_for(g)
        checks = self.runtime_checks, self.nan_checks
        return Graph(
            arguments, self.captured, self.steps, outputs, *checks, assigned, self.none_grads
        ).pruned()

    def close(self) -> None:
        self.is_open = False
        self.error = None
        self.shadows.clear()  # They point back here, and such a cycle would keep a model alive.

    def refusal(self, node: Node) -> TraceError:
        """The error for Python that asks for a stand-in's numbers."""
        if not self.is_open:
            return Leak(node)
        read = {node, *(x for step in needed_steps(self.steps, [node]) for x in step.inputs)}
        names = " and ".join(name for argument, name in self.names.items() if argument in read)
        file, line = line_of(call_site())
        return TraceError(
            f"The line {file}:{line} needs numbers that depend on {names or 'a Value'}, but a traced "
            "function must do the same for any numbers: it cannot use `if`, .item(), float(), np.asarray() "
            "or an array's .data on them. Use np.where and other NumPy functions; to index a plain array, "
            "write Value(array, requires_grad=False)[index], with .astype(int) if it holds integers. "
            "Pass a length or a slice's bound as a Python int."
        )


def _typed(number: Any, inputs: list[Any]) -> Any:
    """A Python number in the dtype that NumPy gives it beside the other inputs."""
    others = [x.dtype if type(x) is Node else x for x in inputs if getattr(x, "dtype", None) != np.bool_]
    try:
        return np.result_type(*others).type(number)
    except OverflowError:  # as in a comparison of bytes with 300
        return np.asarray(number)


class _Shadow:
    """Keeps a Value's numbers and gradient in its place, for as long as the trace lasts."""

    def __init__(self, trace: Trace, value: Value) -> None:
        self.trace, self.value, self.is_outer = trace, value, value.serial < trace.start
        kept = stored_data(value)
        if isinstance(kept, Tracer) and not kept.owner.is_open:
            raise Leak(kept.node)
        self._data = self.first = trace.capture(value, kept) if self.is_outer else kept
        self.gradient = self.first_gradient = _UNREAD

    @property
    def _grad(self) -> Any:
        if self.gradient is _UNREAD:
            with set_mode(trace=self.trace.outer if self.is_outer else None):
                g = grad_of(self.value)
            if self.is_outer and g is None:
                self.trace.none_grads.append(Grad(self.value))
            elif self.is_outer:
                g = self.trace.capture(Grad(self.value), as_numbers(g, "A .grad"))
            self.gradient = self.first_gradient = g
        return self.gradient

    @_grad.setter
    def _grad(self, gradient: Any) -> None:
        self.gradient = gradient

    def is_changed(self) -> bool:
        return not _is_still(self._data, self.first)

    def has_used_grad(self) -> bool:
        return self.gradient is not _UNREAD

    def has_new_grad(self) -> bool:
        return not _is_still(self.gradient, self.first_gradient)


def _is_still(kept: Any, first: Any) -> bool:
    """Whether a shadow keeps what it began with, or the user's untouched copy of that."""
    if kept is first:
        return True
    now = snapshot_of(kept)
    if not (isinstance(now, Tracer) and isinstance(first, Tracer)):
        return False
    return now.node is first.node or (now.node.op is ops.detach and now.node.inputs[0] is first.node)
