"""A function compiled for one set of shapes, dtypes and settings, with the state that it reads and sets."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ..autograd import TraceError, Value
from ..autograd.base.mode import mode, set_mode
from ..autograd.base.trees import flatten, unflatten
from ..autograd.base.types import GraphArray
from ..autograd.internals.storage import (
    Aliased,
    array_of,
    assign,
    assign_grad,
    grad_of,
    stored_data,
    stored_grad,
)
from ..autograd.internals.traversal import ancestors
from ..autograd.value import leaf
from ..graph.guards.purity import pure_trace
from ..graph.guards.state import Guards
from ..graph.nodes import Grad
from ..graph.trace import trace
from ..graph.transforms.arguments import argument_names
from .backward import Differentiable
from .machine import Machine, check_llvm, host
from .stage import FAILED_CHECKS, Stage, StateSlots

ARRAYS = (np.ndarray, np.generic, GraphArray)


class Version:
    """`items` are the arguments as a flat list, and `nesting` says how to put them together again."""

    def __init__(
        self, f: Callable[..., Any], key: Hashable, items: list[Any], nesting: Any, jit: Callable[..., Any]
    ) -> None:
        check_llvm()
        self.f, self.key, self.nesting, self.jit = f, key, nesting, jit
        self.places = [i for i, x in enumerate(items) if isinstance(x, ARRAYS)]
        self.settings = [None if isinstance(x, ARRAYS) else x for x in items]
        self._compile(items, nan_safe=False)

    def _on_tracers(self, *arguments: Any) -> list[Any]:
        """`f`'s arrays as a flat list. Notes how to nest them again, and which of them want gradients."""
        items = list(self.settings)
        for place, argument in zip(self.places, arguments):
            items[place] = argument
        args, kwargs = (items, {}) if self.nesting is None else unflatten(items, self.nesting)
        results, self.result_nesting, is_step = _call(self.f, args, kwargs)
        if self.nesting is not None:
            after, nesting = flatten((args, kwargs))
            if nesting != self.nesting or any(map(operator.is_not, after, items)):
                raise TraceError(
                    "A compiled function cannot change a list or dict that is its argument. "
                    "Return a new one, or let the function close over Values and set their .data."
                )
        tracing: Any = mode.trace
        if any(_wants_gradient(x) and tracing.storage_of(x).has_used_grad() for x in arguments):
            raise TraceError("A compiled function cannot use the .grad of its argument.")
        self.result_places = [i for i, y in enumerate(results) if isinstance(y, (*ARRAYS, list))]
        self.results = [None if isinstance(y, (*ARRAYS, list)) else y for y in results]
        for other in filter(_holds_tracers, self.results):
            raise TraceError(
                f"A compiled function cannot return its arrays inside a {type(other).__name__}. "
                "Return them in a tuple, a named tuple or a dict, and build that object outside."
            )
        outputs = [results[i] for i in self.result_places]
        # Results that reach the same inputs make one node, so an unused one gives none a gradient.
        sources: dict[Value, Any] = {x: i for i, x in enumerate(arguments) if _wants_gradient(x)}
        sources |= {x: x for x in tracing.captured if _wants_gradient(x)}
        self.groups: dict[frozenset[Any], list[int]] = {}
        for i, y in enumerate(outputs):
            if _wants_gradient(y) and not is_step:
                reached = frozenset(sources[x] for x in ancestors(y, since=tracing.start) if x in sources)
                self.groups.setdefault(reached, []).append(i)
        return outputs

    def _compile(self, items: list[Any], nan_safe: bool) -> None:
        names = argument_names(self.f, len(items)) if self.nesting is None else []
        names = [f"the argument {name}" for name in names] or ["an argument"] * len(items)
        examples, names = [items[i] for i in self.places], [names[i] for i in self.places]
        graph, self.guards = pure_trace(
            lambda: trace(self._on_tracers, examples, nan_safe, names),
            [self.f, *self.settings],
            getattr(self.f, "__name__", type(self.f).__name__),
        )
        sources = [*range(len(graph.arguments)), *graph.captured]
        self.differentiable = [
            Differentiable(graph, wanted, tuple(i for i, x in enumerate(sources) if x in reached), self.jit)
            for reached, wanted in self.groups.items()
        ]
        self.has_nan_checks = bool(graph.nan_checks)
        reads: list[Hashable] = list(range(len(graph.arguments)))
        writes: list[Hashable] = [("out", i) for i in range(len(graph.outputs))]
        self.state = State()
        stage = Stage.of(graph, reads, writes, self.state.slot_of, all_or_nothing=True)
        # NumPy is slow to change an array's order as it copies, so we do that, if its rows fill a vector.
        passed = zip([*reads, *writes], [*graph.arguments, *graph.outputs])
        stage.by_rows = [
            slot for slot, x in passed if x.shape and x.shape[-1] * x.dtype.itemsize >= host().vector_bytes
        ]
        self.machine = Machine({"main": stage})
        self.nbytes = self.machine.nbytes + self.guards.nbytes
        self.state.attach(self.machine, stage)
        self.run, self.failed_checks = self.machine.stage("main"), self.machine.slots.get(FAILED_CHECKS)
        self.arguments = [(place, self.machine.slots[slot]) for place, slot in zip(self.places, reads)]
        self.outputs = [(self.machine.slots[slot], node.dtype) for slot, node in zip(writes, graph.outputs)]
        self.state.load()

    def __call__(self, items: list[Any]) -> Any:
        wants_graph = self.differentiable and mode.grad_enabled
        if wants_graph:
            inputs, numbers = self.differentiable[0].inputs_for([items[i] for i in self.places])
        for place, slot in self.arguments:
            slot[...] = x if type(x := items[place]) is np.ndarray else array_of(x)
        self.run()
        if self.failed_checks:
            return self._after_failed_checks(items)
        self.state.set_gradients()
        arrays = [slot.astype(dtype, "C")[()] for slot, dtype in self.outputs]
        if wants_graph:
            for group in self.differentiable:
                group.record(arrays, inputs, numbers)
        if self.result_nesting is None and arrays:
            return arrays[0]
        results = list(self.results)
        for place, array in zip(self.result_places, arrays):
            results[place] = array
        return unflatten(results, self.result_nesting)

    def _after_failed_checks(self, items: list[Any]) -> Any:
        before = self.state.after_a_failed_check()
        if self.has_nan_checks:
            self._compile(items, nan_safe=True)
            return self(items)
        try:  # Python has the words for bad data, and NumPy the answer for integers that overflow.
            return call_in_python(self.f, items, self.nesting)
        except BaseException:
            for value, numbers in before:
                assign(value, numbers)
            raise


def call_in_python(f: Callable[..., Any], items: list[Any], nesting: Any) -> Any:
    """Call `f` with no compiling, but with arguments and results of the types that compiling gives."""
    given = [_as_given(x) if isinstance(x, ARRAYS) and not _wants_gradient(x) else x for x in items]
    args, kwargs = (given, {}) if nesting is None else unflatten(given, nesting)
    results, form, is_step = _call(f, args, kwargs)
    keep_graph = mode.grad_enabled and not is_step
    for i, y in enumerate(results):
        if isinstance(y, (*ARRAYS, list)) and not (keep_graph and _wants_gradient(y)):
            results[i] = np.array(array_of(y))[()]
    return unflatten(results, form)


def _call(f: Callable[..., Any], args: Any, kwargs: Any) -> tuple[list[Any], Any, bool]:
    """The results as a flat list, their nesting, and whether `f` is a step: one that calls `backward()`."""
    before = mode.backward_passes
    with set_mode(grad_enabled=True):
        results, nesting = flatten(f(*args, **kwargs))
    return results, nesting, mode.backward_passes > before


def _as_given(argument: Any) -> Any:
    """An argument for a call in plain Python. It needs a Value's methods, as its tracer had them."""
    numbers = np.array(array_of(argument))[()]
    return leaf(numbers, False) if numbers.dtype.kind == "f" else numbers


def _wants_gradient(x: Any) -> bool:
    return isinstance(x, Value) and x.requires_grad


def _holds_tracers(result: Any) -> bool:
    inside = Guards(result)
    inside.open([result])
    return inside.has_tracers


class State(StateSlots):
    """The Values and gradients that a compiled function reads and sets.

    What it sets stays in the machine's memory from call to call. The Value shares that memory, and copies
    from it only when someone else uses it, so a loop of steps moves no weights.
    """

    def attach(self, machine: Machine, stage: Stage) -> None:
        graph = stage.graph
        read = {state: machine.slots[self.slot_of(state, x)] for state, x in graph.captured.items()}
        homes = {
            state: x and Aliased(machine.slots[self.slot_of(state, x)], with_user=False)
            for state, x in graph.assigned.items()
        }
        self.values = [state for state in read if not isinstance(state, Grad)]
        self.slots = [(read[value], homes.get(value)) for value in self.values]
        self.loaded: list[Any] = [None] * len(self.values)  # what each Value kept when its slot was filled
        self.read_gradients = [(x.value, read[x], graph.captured[x]) for x in read if isinstance(x, Grad)]
        self.absent = [x.value for x in graph.none_grads]
        self.gradients = [(x.value, home) for x, home in homes.items() if isinstance(x, Grad)]
        self.carried = {x.value for x in read if isinstance(x, Grad)}

    def load(self) -> bool:
        """Bring the slots up to date. False if the state no longer has the form that was traced."""
        if self.absent and any(stored_grad(value) is not None for value in self.absent):
            return False
        for value, slot, node in self.read_gradients:
            g = grad_of(value)
            if g is None or (np.shape(g), np.result_type(g)) != (node.shape, node.dtype):
                return False
            slot[...] = g
        if all(map(operator.is_, map(stored_data, self.values), self.loaded)):
            return True
        for i, (value, (slot, home)) in enumerate(zip(self.values, self.slots)):
            if (kept := stored_data(value)) is not self.loaded[i]:
                if (kept.shape, kept.dtype) != (slot.shape, slot.dtype):
                    return False
                slot[...] = kept.array if type(kept) is Aliased else kept
                self.loaded[i] = home or (None if type(kept) is Aliased else kept)
                if home:
                    assign(value, home)
        return True

    def set_gradients(self) -> None:
        for value, home in self.gradients:
            assign_grad(value, home)

    def after_a_failed_check(self) -> list[tuple[Value, Any]]:
        """Drop the gradients that the run overwrote. Returns the Values that it sets, with numbers."""
        for value, home in self.gradients:
            if stored_grad(value) is home and value not in self.carried:
                assign_grad(value, None)
        return [(value, array_of(value)) for value, (_, home) in zip(self.values, self.slots) if home]
