"""One version of a function: its trace for one set of shapes, dtypes and settings, as machine code."""

from collections.abc import Callable, Hashable
from typing import Any

from numpy import ndarray

from ..autograd.base.mode import mode
from ..autograd.base.trees import Structure
from ..autograd.base.types import Tree
from ..autograd.internals.storage import array_of, assign
from ..graph.guards.purity import pure_trace
from ..graph.nodes import Graph
from ..graph.trace import trace
from ..graph.transforms.arguments import argument_names
from .backward import Differentiable
from .calls import FlatFunction, call_in_python
from .machine import Machine, check_llvm, host
from .stage import FAILED_CHECKS, Stage, StateSlots
from .state import State


class Version:
    """It may be called while its `guards` hold, and its `state` loads. `jit` compiles its backward pass."""

    def __init__(
        self,
        f: Callable[..., Tree],
        key: Hashable,
        items: list[Any],
        nesting: Structure,
        jit: Callable[..., Any],
    ) -> None:
        check_llvm()
        self.flat, self.key, self.jit = FlatFunction(f, items, nesting), key, jit
        self._compile(self._trace(items, nan_safe=False))

    def _trace(self, items: list[Any], nan_safe: bool) -> Graph:
        flat, f = self.flat, self.flat.f
        if flat.nesting is None:
            names = [f"the argument {name}" for name in argument_names(f, len(items))]
        else:
            names = ["an argument"] * len(items)
        examples, names = [items[i] for i in flat.array_positions], [names[i] for i in flat.array_positions]
        graph, self.guards = pure_trace(
            lambda: trace(flat, examples, nan_safe, names),
            roots=[f, *flat.settings],
            name=getattr(f, "__name__", type(f).__name__),
        )
        sources = [*range(len(graph.arguments)), *graph.captured]
        self.differentiable = [
            Differentiable(graph, outputs, tuple(x in reached for x in sources), self.jit)
            for reached, outputs in flat.outputs_by_sources.items()
        ]
        return graph

    def _compile(self, graph: Graph) -> None:
        self.has_nan_checks = bool(graph.nan_checks)
        arguments: list[Hashable] = list(range(len(graph.arguments)))  # the names of their slots
        outputs: list[Hashable] = [("out", i) for i in range(len(graph.outputs))]
        state_slots = StateSlots()
        stage = Stage.of(graph, arguments, outputs, state_slots.slot_of, all_or_nothing=True)
        # NumPy is slow to change an array's order as it copies, so we do that, if its rows fill a vector.
        passed = zip([*arguments, *outputs], [*graph.arguments, *graph.outputs])
        stage.by_rows = [
            slot for slot, x in passed if x.shape and x.shape[-1] * x.dtype.itemsize >= host().vector_bytes
        ]
        machine = self.machine = Machine({"main": stage})
        self.nbytes = machine.nbytes + self.guards.nbytes
        self.run, self.failed_checks = machine.stage("main"), machine.slots.get(FAILED_CHECKS)
        self.arguments = [(i, machine.slots[slot]) for i, slot in zip(self.flat.array_positions, arguments)]
        self.outputs = [(machine.slots[slot], node.dtype) for slot, node in zip(outputs, graph.outputs)]
        self.state = State(stage.graph, machine, state_slots)
        self.state.try_load()

    def __call__(self, items: list[Any]) -> Tree:
        records = self.differentiable and mode.grad_enabled
        if records:
            inputs, arrays = self.differentiable[0].inputs_for([items[i] for i, _ in self.arguments])
        for i, slot in self.arguments:
            x = items[i]
            slot[...] = x if type(x) is ndarray else array_of(x)
        self.run()
        if self.failed_checks:
            return self._after_failed_checks(items)
        self.state.store()
        outputs = [slot.astype(dtype, "C")[()] for slot, dtype in self.outputs]
        if records:
            for group in self.differentiable:
                group.record(outputs, inputs, arrays)
        return self.flat.nested_results(outputs)

    def _after_failed_checks(self, items: list[Any]) -> Tree:
        """The run changed no Value. It met bad data, or a NaN that may be a mere 0 × inf."""
        before = self.state.after_a_failed_check()
        if self.has_nan_checks:
            self._compile(self._trace(items, nan_safe=True))
            return self(items)
        try:  # Python has the error for bad data, and NumPy the answer for integers that overflow.
            return call_in_python(self.flat.f, items, self.flat.nesting)
        except BaseException:
            for value, array in before:
                assign(value, array)
            raise
