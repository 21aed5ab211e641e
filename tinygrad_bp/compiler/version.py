"""A function compiled for one set of shapes, dtypes and settings, with the state that it reads and sets."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ..autograd import TraceError, Value
from ..autograd.inputs import stacked
from ..autograd.mode import switched
from ..autograd.observer import Shared
from ..autograd.op import Operand
from ..autograd.storage import assign, assign_grad, kept_data, kept_grad, raw, raw_grad
from ..autograd.trees import flatten, unflatten
from ..autograd.value import leaf
from ..graph.arguments import argument_names
from ..graph.nodes import Grad, Graph
from ..graph.purity import pure_traces
from ..graph.reach import Reach
from ..graph.trace import trace
from .machine import Machine, check_llvm, host
from .stage import DOUBTS, Stage, StateSlots

ARRAYS = (np.ndarray, np.generic, Operand)


class Version:
    def __init__(self, f: Callable[..., Any], items: list[Any], nesting: Any) -> None:
        check_llvm()
        self.f, self.nesting = f, nesting
        self.places = [i for i, x in enumerate(items) if isinstance(x, ARRAYS)]
        self.settings = [None if isinstance(x, ARRAYS) else x for x in items]
        self._compile(items, careful=False)
        self.load_state()

    def _call_python(self, *arguments: Any) -> list[Any]:
        """`f`'s arrays as a flat list. Notes how to nest them again, and among which other results."""
        items, self.ran_python = list(self.settings), True
        for place, argument in zip(self.places, arguments):
            items[place] = argument
        args, kwargs = (items, {}) if self.nesting is None else unflatten(items, self.nesting)
        with switched(recording=True):
            results, self.result_nesting = flatten(self.f(*args, **kwargs))
        if self.nesting is not None:
            after, nesting = flatten((args, kwargs))
            if nesting != self.nesting or any(map(operator.is_not, after, items)):
                raise TraceError(
                    "A compiled function cannot change a list or dict that is its argument. "
                    "Return a new one, or let the function close over Values and set their .data."
                )
        self.result_places = [i for i, y in enumerate(results) if isinstance(y, (*ARRAYS, list))]
        self.results = [None if isinstance(y, (*ARRAYS, list)) else y for y in results]
        for other in filter(lambda y: y is not None and Reach(y).tracers, self.results):
            raise TraceError(
                f"A compiled function cannot return its arrays inside a {type(other).__name__}. "
                "Return them in a tuple, a named tuple or a dict, and build that object outside."
            )
        return [results[i] for i in self.result_places]

    def _compile(self, items: list[Any], careful: bool) -> None:
        def traced() -> list[Graph]:
            names = argument_names(self.f, len(items)) if self.nesting is None else []
            names = [f"the argument {name}" for name in names] or ["an argument"] * len(items)
            return [
                trace(
                    self._call_python,
                    [items[i] for i in self.places],
                    careful,
                    [names[i] for i in self.places],
                )
            ]

        name = getattr(self.f, "__name__", type(self.f).__name__)
        (graph,), self.changed_its_surroundings = pure_traces(traced, [self.f, tuple(self.settings)], name)
        self.may_need_care = bool(graph.rare_cases)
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
        self.state.attach(self.machine, stage)
        self.run, self.doubts = self.machine.stage("main"), self.machine.slots.get(DOUBTS)
        self.arguments = [(place, self.machine.slots[slot]) for place, slot in zip(self.places, reads)]
        self.outputs = [(self.machine.slots[slot], node.dtype) for slot, node in zip(writes, graph.outputs)]

    def load_state(self) -> bool:
        return self.state.load()

    def __call__(self, items: list[Any]) -> Any:
        for place, slot in self.arguments:
            slot[...] = raw(items[place])
        self.run()
        if self.doubts and self.may_need_care:
            self.state.after_a_doubt()
            self._compile(items, careful=True)
            self.load_state()
            return self(items)
        if self.doubts:
            arrays = self._run_python(items)
        else:
            self.state.set_gradients()
            arrays = [slot.astype(dtype, "C")[()] for slot, dtype in self.outputs]
        if self.result_nesting is None and arrays:
            return arrays[0]
        results = list(self.results)
        for place, array in zip(self.result_places, arrays):
            results[place] = array
        return unflatten(results, self.result_nesting)

    def _run_python(self, items: list[Any]) -> list[Any]:
        """Python has the words for bad data, and NumPy the answer for integers that overflow."""
        before = self.state.after_a_doubt()
        try:
            results = self._call_python(*(as_given(items[i]) for i in self.places))
        except BaseException:
            for value, numbers in before:
                assign(value, numbers)
            raise
        arrays = [np.array(raw(stacked(y)), dtype)[()] for y, (_, dtype) in zip(results, self.outputs)]
        return arrays


def as_given(argument: Any) -> Any:
    """An argument for a call in plain Python. It needs a Value's methods, as its stand-in had them."""
    numbers = np.array(raw(argument))[()]
    return leaf(numbers, False) if numbers.dtype.kind == "f" else numbers


class State(StateSlots):
    """The Values and gradients that a compiled function reads and sets.

    What it sets stays in the machine's memory from call to call. The Value shares that memory, and copies
    from it only when someone else uses it, so a loop of steps moves no weights.
    """

    def attach(self, machine: Machine, stage: Stage) -> None:
        graph = stage.graph
        read = {state: machine.slots[self.slot_of(state, x)] for state, x in graph.captured.items()}
        homes = {
            state: x and Shared(machine.slots[self.slot_of(state, x)], with_user=False)
            for state, x in graph.assigned.items()
        }
        self.values = [state for state in read if not isinstance(state, Grad)]
        self.slots = [(read[value], homes.get(value)) for value in self.values]
        self.loaded: list[Any] = [None] * len(self.values)  # what each Value kept when its slot was filled
        self.read_gradients = [(x.value, read[x], graph.captured[x]) for x in read if isinstance(x, Grad)]
        self.absent = [x.value for x in graph.absent]
        self.gradients = [(x.value, home) for x, home in homes.items() if isinstance(x, Grad)]
        self.carried = {x.value for x in read if isinstance(x, Grad)}

    def load(self) -> bool:
        """Bring the slots up to date. False if the state no longer has the form that was traced."""
        if self.absent and any(kept_grad(value) is not None for value in self.absent):
            return False
        for value, slot, node in self.read_gradients:
            g = raw_grad(value)
            if g is None or (np.shape(g), np.result_type(g)) != (node.shape, node.dtype):
                return False
            slot[...] = g
        if all(map(operator.is_, map(kept_data, self.values), self.loaded)):
            return True
        for i, (value, (slot, home)) in enumerate(zip(self.values, self.slots)):
            if (kept := kept_data(value)) is not self.loaded[i]:
                if (kept.shape, kept.dtype) != (slot.shape, slot.dtype):
                    return False
                slot[...] = kept.array if type(kept) is Shared else kept
                self.loaded[i] = home or (None if type(kept) is Shared else kept)
                if home:
                    assign(value, home)
        return True

    def set_gradients(self) -> None:
        for value, home in self.gradients:
            assign_grad(value, home)

    def after_a_doubt(self) -> list[tuple[Value, Any]]:
        """Drop the gradients that the run overwrote. Returns the Values that it sets, with numbers."""
        for value, home in self.gradients:
            if kept_grad(value) is home and value not in self.carried:
                assign_grad(value, None)
        return [(value, raw(value)) for value, (_, home) in zip(self.values, self.slots) if home]
