"""Tracing: calling a function on tracers in place of arrays, and keeping what it did as a `Graph`.

1. `trace` makes an input node and a tracer for each argument, sets `mode.trace`, and calls the function.
2. Each op on a tracer calls `Trace.add`, which appends a step: a node with an op. An array is a constant.
3. The nodes of the tracers that the function returns are the graph's outputs.

Values, `backward` and the optimisers run as they always do, but the arrays inside the Values are tracers. So
a backward pass or a whole training step is recorded as more steps, like any other arithmetic.

A Value from outside the function, such as a parameter, is never changed. The trace keeps its `.data` and
`.grad` in a `TracedStorage`: reading one adds an input to the graph, and setting one adds an assignment.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from ..autograd import Op, TraceError, Value, array_ops, ops
from ..autograd.base.call_sites import call_site, format_line, line_of
from ..autograd.base.convert import as_numbers
from ..autograd.base.mode import mode, set_mode
from ..autograd.base.types import Operand
from ..autograd.internals.inputs import stacked, unpack
from ..autograd.internals.storage import array_of, grad_of, snapshot_of, stored_data
from ..autograd.value import constant, leaf, next_serial
from ..autograd.value import node as value_node
from .interpreter import captured_inputs, run
from .nodes import Grad, Graph, Node, needed_steps
from .shapes import shape_and_dtype
from .tracer import LeakedTracerError, Tracer

_UNREAD = object()  # a `.grad` that the function has neither read nor set


def trace(
    function: Callable[..., Sequence[Operand]],
    examples: Sequence[Operand | Node],
    nan_safe: bool = False,
    names: Sequence[str] = (),
) -> Graph:
    """The graph of `function(*examples)`, which returns a list of Values or arrays.

    Only the examples' shapes and dtypes count, and whether they are Values. With `nan_safe`, backward passes
    include the masks that make 0 × NaN zero; without it, the graph gets `nan_checks` instead. `names` is what
    errors call the arguments.
    """
    arguments = [Node(x.shape, x.dtype) for x in examples]
    recording = Trace(dict(zip(arguments, examples)), dict(zip(arguments, names)), nan_safe)
    try:
        with set_mode(trace=recording), np.errstate(all="ignore"):
            given = [_argument(Tracer(node, recording), x) for node, x in zip(arguments, examples)]
            outputs = [recording.node_for(array_of(stacked(y))) for y in function(*given)]
            if recording.error:  # The function caught it, and so took a path that a real call would not.
                raise recording.error
            for x, node in zip(given, arguments):
                recording.check_unchanged(x, node, outputs)
            return recording.graph(arguments, outputs)
    finally:
        recording.close()


def active_trace() -> "Trace | None":
    """The innermost trace that this thread is recording."""
    return cast("Trace | None", mode.trace)


def _argument(tracer: Tracer, example: Operand | Node) -> Tracer | Value:
    """What the function is called with: the tracer, inside a Value if the example is one."""
    if not isinstance(example, Value):
        return tracer
    with set_mode(grad_enabled=True):  # A copy is no parameter, so `h += x` is not taken for an update.
        return leaf(tracer, example.requires_grad).copy()


class Trace:
    """A graph that is being recorded. Traces nest, as in `jit(vmap(f))`: `outer` is the enclosing one."""

    def __init__(self, examples: dict[Node, Operand], names: dict[Node, str], nan_safe: bool) -> None:
        self.examples, self.names = examples, names
        self.outer: Trace | None = active_trace()
        self.nan_safe: bool = nan_safe or (self.outer is not None and self.outer.nan_safe)
        self.start = next_serial()  # Older Values come from outside.
        self.is_open = True
        self.error: Exception | None = None  # the last TraceError that was raised
        self.storages: dict[Value, TracedStorage] = {}
        self.from_outer_traces: dict[Node, Node] = {}  # our input for each of their nodes
        # These become the fields of the Graph.
        self.steps: list[Node] = []
        self.captured: dict[Any, Node] = {}
        self.runtime_checks: list[Node] = []
        self.nan_checks: list[Node] = []
        self.none_grads: list[Grad] = []

    def add(self, op: Op, inputs: Sequence[Operand], options: dict[str, Any]) -> Tracer:
        """Append a step, and return a tracer for its result."""
        weak = (int, float, bool) if op.kind == "elementwise" else ()  # These take their dtype from the rest.
        given = [x if type(x) in weak else self.node_for(x) for x in inputs]
        shape, dtype = shape_and_dtype(op, given, options)
        nodes = tuple([x if type(x) is Node else self.node_for(_weakly_typed(x, given)) for x in given])
        self.steps.append(Node(shape, dtype, op, nodes, options, None, call_site()[:2]))
        return Tracer(self.steps[-1], self)

    def node_for(self, x: Operand) -> Node:
        """A tracer's node; a constant for an array; or a captured input for a tracer of an outer trace."""
        if not isinstance(x, Tracer):
            return self._constant(as_numbers(x, "What a traced function computes with or returns"))
        if x.owner is self:
            return x.node
        if not x.owner.is_open:
            raise LeakedTracerError(x.node)
        if x.node not in self.from_outer_traces:
            self.from_outer_traces[x.node] = self.capture(x.copy(), x).node
        return self.from_outer_traces[x.node]

    def _constant(self, array: np.ndarray) -> Node:
        if 0 in array.strides and array.size > 1:  # A broadcast stays one, and takes no memory.
            once = array[tuple(slice(None if stride else 1) for stride in array.strides)]
            if once.size < array.size:
                return self.add(array_ops.broadcast_to, [once], {"shape": array.shape}).node
        return Node(array.shape, array.dtype, data=np.array(array))

    def capture(self, source: Value | Grad | Tracer, example: Operand) -> Tracer:
        """Add an input that is read from `source` whenever the graph is run."""
        is_loop = isinstance(example, Tracer) and example.node.is_loop
        options = example.node.options if is_loop else {}  # They give the shapes of the loop's results.
        self.captured[source] = Node(example.shape, example.dtype, options=options)
        return Tracer(self.captured[source], self)

    def check_unchanged(self, argument: Operand, node: Node, outputs: list[Node]) -> None:
        """A graph cannot write to its caller's array, so it may change an argument only to return it."""
        if isinstance(argument, Value):
            is_changed = self.storage_of(argument).has_new_data()
        else:
            is_changed = argument.node not in (node, *outputs)
        if is_changed:
            raise TraceError(
                "A traced function cannot change its own argument in place. Write `x = x - step` and "
                "return that, or let the function close over a Value and set its .data."
            )

    def graph(self, arguments: list[Node], outputs: list[Node]) -> Graph:
        assigned: dict[Any, Node | None] = {}
        for value, storage in list(self.storages.items()):
            if storage.is_outside and storage.has_new_data():
                if storage._data.dtype != value.dtype:
                    raise TraceError(
                        "A traced function cannot change a Value's dtype. Call astype outside it."
                    )
                assigned[value] = self.node_for(self.array_of(value))
            if storage.is_outside and storage.has_new_grad():
                g = snapshot_of(storage._grad)
                assigned[Grad(value)] = None if g is None else self.node_for(g)
        checks = self.runtime_checks, self.nan_checks
        return Graph(
            arguments, self.captured, self.steps, outputs, *checks, assigned, self.none_grads
        ).pruned()

    def close(self) -> None:
        self.is_open = False
        self.error = None
        self.storages.clear()  # They point back here, and such a cycle would keep a model alive.

    def concretization_error(self, node: Node) -> TraceError:
        """The error for Python that asks for a tracer's numbers."""
        if not self.is_open:
            return LeakedTracerError(node)
        read = {node, *(x for step in needed_steps(self.steps, [node]) for x in step.inputs)}
        names = " and ".join(name for argument, name in self.names.items() if argument in read)
        where = format_line(*line_of(call_site()))
        return TraceError(
            f"The code at {where} needs numbers that depend on {names or 'a Value'}, but a traced "
            "function must do the same for any numbers: it cannot use `if`, .item(), float(), np.asarray() "
            "or an array's .data on them. Use np.where and other NumPy functions; to index a plain array, "
            "write Value(array, requires_grad=False)[index], with .astype(int) if it holds integers. "
            "Pass a length or a slice's bound as a Python int."
        )

    # The rest is what autograd calls while `mode.trace` is set.

    def apply(self, op: Op, inputs: tuple[Operand, ...], options: dict[str, Any]) -> Operand:
        """An op on Values: call it on their tracers, which adds a step, and wrap the result in a Value."""
        inputs, args, needs_input_grad = unpack(op, inputs)
        args = [self.array_of(x) if isinstance(x, Value) else arg for x, arg in zip(inputs, args)]
        result = op(*args, **options)
        result = result[()] if type(result) is np.ndarray else result
        if True in needs_input_grad and mode.grad_enabled:
            return value_node(result, op, inputs, (result, *args), needs_input_grad, options)
        return constant(result, op, inputs, args, options)

    def storage_of(self, value: Value) -> Any:
        """What holds the Value's `_data` and `_grad` during this trace: a TracedStorage, or the Value."""
        if value not in self.storages:
            if value.serial > self.start and not isinstance(stored_data(value), Tracer):
                return value  # The function made it, from real numbers.
            self.storages[value] = TracedStorage(self, value)
        return self.storages[value]

    def array_of(self, value: Value) -> Operand:
        """The Value's data, as a tracer if it can differ from call to call."""
        storage = self.storage_of(value)
        if storage is value:
            return snapshot_of(stored_data(value))
        # The graph may be run again on Values, and gradients must then pass just where they do now.
        tracer = storage.first_data
        if storage.has_new_data():
            tracer = ops.with_data(tracer, snapshot_of(storage._data))
        if value.op and not value.requires_grad and not tracer.node.is_loop:
            return tracer.detach()
        return tracer

    def still_has(self, value: Value, array: Operand) -> bool:
        """Whether the Value's data is still the `array` that an op saved."""
        storage = self.storages.get(value)
        if storage and storage.has_new_data():
            return False
        if storage and storage.first_data is array:
            return True
        return stored_data(value) is array if self.outer is None else self.outer.still_has(value, array)

    def add_check(self, condition: Tracer) -> None:
        self.runtime_checks.append(self.node_for(condition))

    def assume_false(self, found_nan: Tracer) -> bool:
        """Whether to assume that the condition is false, which the graph then checks at each run."""
        if not self.nan_safe:
            self.nan_checks.append(self.node_for(found_nan))
        return not self.nan_safe


def _weakly_typed(number: Operand, inputs: list[Operand]) -> Operand:
    """A Python number in the dtype that NumPy gives it beside the other inputs."""
    others = [x.dtype if type(x) is Node else x for x in inputs if getattr(x, "dtype", None) != np.bool_]
    try:
        return np.result_type(*others).type(number)
    except OverflowError:  # as in a comparison of bytes with 300
        return np.asarray(number)


class TracedStorage:
    """Holds a Value's `_data` and `_grad` in its place, for as long as the trace lasts."""

    def __init__(self, trace: Trace, value: Value) -> None:
        self.trace, self.value, self.is_outside = trace, value, value.serial < trace.start
        data = stored_data(value)
        if isinstance(data, Tracer) and not data.owner.is_open:
            raise LeakedTracerError(data.node)
        self._data = self.first_data = trace.capture(value, data) if self.is_outside else data
        self.gradient = self.first_gradient = _UNREAD

    @property
    def _grad(self) -> Operand:
        # Captured only when it is read, so that a step which clears it first does not depend on it.
        if self.gradient is _UNREAD:
            with set_mode(trace=self.trace.outer if self.is_outside else None):
                g = grad_of(self.value)
            if self.is_outside and g is None:
                self.trace.none_grads.append(Grad(self.value))
            elif self.is_outside:
                g = self.trace.capture(Grad(self.value), as_numbers(g, "A .grad"))
            self.gradient = self.first_gradient = g
        return self.gradient

    @_grad.setter
    def _grad(self, gradient: Operand) -> None:
        self.gradient = gradient

    def has_new_data(self) -> bool:
        return not _is_unchanged(self._data, self.first_data)

    def has_used_grad(self) -> bool:
        return self.gradient is not _UNREAD

    def has_new_grad(self) -> bool:
        return not _is_unchanged(self.gradient, self.first_gradient)


def _is_unchanged(stored: Operand, first: Operand) -> bool:
    """Whether a storage holds what it began with, or the copy of that which reading `.data` leaves there."""
    if stored is first:
        return True
    now = snapshot_of(stored)
    if not (isinstance(now, Tracer) and isinstance(first, Tracer)):
        return False
    return now.node is first.node or (now.node.op is ops.detach and now.node.inputs[0] is first.node)


def evaluated(x: object) -> Operand | None:
    """What a leaked tracer, or a Value around one, would have been in a real call; otherwise None."""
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
