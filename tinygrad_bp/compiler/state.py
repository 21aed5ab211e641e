"""Moving the Values and gradients that a compiled function reads and sets in and out of its memory.

What the function sets stays in the machine's memory from call to call. The Value aliases that memory, and
copies from it only when someone else uses it, so a loop of steps moves no weights.
"""

import operator

import numpy as np

from ..autograd import Value
from ..autograd.base.types import Operand
from ..autograd.internals import storage
from ..autograd.internals.storage import Aliased, stored_data, stored_grad
from ..functions.randomness import global_counter
from ..graph.nodes import Grad, Graph
from .machine import Machine
from .stage import StateSlots


class State:
    """The Values and gradients of one version. Their numbers may change, unlike what guards hold."""

    def __init__(self, graph: Graph, machine: Machine, slots: StateSlots) -> None:
        read = {state: machine.slots[slots.slot_of(state, x)] for state, x in graph.captured.items()}
        # What each Value or gradient that the function sets stores afterwards; None for a cleared gradient.
        aliases = {
            state: Aliased(machine.slots[slots.slot_of(state, x)], with_user=False) if x else None
            for state, x in graph.assigned.items()
        }
        self.values = [state for state in read if isinstance(state, Value)]
        self.slots = [(read[value], aliases.get(value)) for value in self.values]
        self.loaded: list[object] = [None] * len(self.values)  # what each stored when its slot was filled
        self.grads_read = {x.value: (read[x], graph.captured[x]) for x in read if isinstance(x, Grad)}
        self.grads_set = {x.value: alias for x, alias in aliases.items() if isinstance(x, Grad)}
        self.without_grad = [x.value for x in graph.none_grads]
        self.draws = global_counter in aliases

    def try_load(self) -> bool:
        """Bring the slots up to date. False if a shape, a dtype or which gradients exist is not as traced."""
        for value in self.without_grad:
            if stored_grad(value) is not None:
                return False
        for value, (slot, node) in self.grads_read.items():
            g = storage.grad_of(value)
            if g is None or (np.shape(g), np.result_type(g)) != (node.shape, node.dtype):
                return False
            slot[...] = g
        if all(map(operator.is_, map(stored_data, self.values), self.loaded)):
            return True
        for i, (value, (slot, alias)) in enumerate(zip(self.values, self.slots)):
            stored = stored_data(value)
            if stored is self.loaded[i]:
                continue
            if (stored.shape, stored.dtype) != (slot.shape, slot.dtype):
                return False
            is_aliased = type(stored) is Aliased  # Then it may change unseen, so it is loaded every time.
            slot[...] = stored.array if is_aliased else stored
            if alias:
                storage.assign(value, alias)
            self.loaded[i] = alias or (None if is_aliased else stored)
        return True

    def store(self) -> None:
        """After a call. The Values alias their slots already, which leaves the gradients."""
        for value, alias in self.grads_set.items():
            value._grad = alias
        if self.draws:  # Each thread has its own count, which must not stay in a slot that they all use.
            storage.assign(global_counter, storage.array_of(global_counter))

    def after_a_failed_check(self) -> list[tuple[Value, Operand]]:
        """Drop the gradients that the run overwrote. Returns the Values that it sets, with their data."""
        for value, alias in self.grads_set.items():
            if stored_grad(value) is alias and value not in self.grads_read:
                storage.assign_grad(value, None)
        return [
            (value, storage.array_of(value)) for value, (_, alias) in zip(self.values, self.slots) if alias
        ]
