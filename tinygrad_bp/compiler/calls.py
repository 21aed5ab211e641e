"""Calling the user's function on flat lists of arguments: with tracers, to trace it, or in plain Python."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd import TraceError, Value
from ..autograd.base.mode import mode, set_mode
from ..autograd.base.trees import Structure, flatten, unflatten
from ..autograd.base.types import GraphArray, Operand, Tree
from ..autograd.internals.storage import array_of
from ..autograd.internals.traversal import ancestors
from ..autograd.value import leaf
from ..graph.guards.state import Guards
from ..graph.trace import Trace, active_trace

ARRAYS = (np.ndarray, np.generic, GraphArray)  # Any other argument is a setting: it is fixed by tracing.
ARRAY_RESULTS = (*ARRAYS, list)

Source = int | Value  # an input of the graph: an argument by its position, or a Value that was captured


class FlatFunction:
    """`f` as a function from a list of arrays to a list of arrays, which is what a trace takes.

    `items` are the leaves of all its arguments. `nesting` says how to put them together again, and is None if
    they are simply its positional arguments. A call notes how to nest the results.
    """

    def __init__(self, f: Callable[..., Tree], items: list[Any], nesting: Structure) -> None:
        self.f, self.nesting = f, nesting
        self.array_positions = [i for i, x in enumerate(items) if isinstance(x, ARRAYS)]
        self.settings = [None if isinstance(x, ARRAYS) else x for x in items]

    def __call__(self, *arguments: Operand) -> list[Operand]:
        items = _filled(self.settings, self.array_positions, list(arguments))
        args, kwargs = _nested(items, self.nesting)
        results, self.result_nesting, is_step = _call(self.f, args, kwargs)
        trace = active_trace()
        assert trace is not None
        if self.nesting is not None:
            after, nesting = flatten((args, kwargs))
            if nesting != self.nesting or any(map(operator.is_not, after, items)):
                raise TraceError(
                    "A compiled function cannot change a list or dict that is its argument. "
                    "Return a new one, or let the function close over Values and set their .data."
                )
        if any(needs_grad(x) and trace.storage_of(x).has_used_grad() for x in arguments):
            raise TraceError("A compiled function cannot use the .grad of its argument.")
        self.result_positions = [i for i, y in enumerate(results) if isinstance(y, ARRAY_RESULTS)]
        self.other_results = [None if isinstance(y, ARRAY_RESULTS) else y for y in results]
        for result in self.other_results:
            _check_has_no_tracers(result)
        outputs = [results[i] for i in self.result_positions]
        self.outputs_by_sources = {} if is_step else _outputs_by_sources(outputs, arguments, trace)
        return outputs

    def nested_results(self, outputs: list[Operand]) -> Tree:
        if self.result_nesting is None and outputs:
            return outputs[0]
        return unflatten(_filled(self.other_results, self.result_positions, outputs), self.result_nesting)


def _outputs_by_sources(
    outputs: list[Operand], arguments: tuple[Operand, ...], trace: Trace
) -> dict[frozenset[Source], list[int]]:
    """The outputs that need a gradient, grouped by the inputs that it would reach.

    Each group becomes a node of its own, so one that the loss does not use sends nothing to its weights.
    """
    sources: dict[Value, Source] = {x: i for i, x in enumerate(arguments) if needs_grad(x)}
    sources |= {x: x for x in trace.captured if isinstance(x, Value) and x.requires_grad}
    groups: dict[frozenset[Source], list[int]] = {}
    for i, y in enumerate(outputs):
        if needs_grad(y):
            reached = frozenset(sources[x] for x in ancestors(y, since=trace.start) if x in sources)
            groups.setdefault(reached, []).append(i)
    return groups


def _check_has_no_tracers(result: object) -> None:
    inside = Guards(result)
    inside.open([result])
    if inside.has_tracers:
        raise TraceError(
            f"A compiled function cannot return its arrays inside a {type(result).__name__}. "
            "Return them in a tuple, a named tuple or a dict, and build that object outside."
        )


def call_in_python(f: Callable[..., Tree], items: list[Any], nesting: Structure) -> Tree:
    """Call `f` with no compiling, but with arguments and results of the types that compiling gives."""
    given = [_like_a_tracer(x) if isinstance(x, ARRAYS) and not needs_grad(x) else x for x in items]
    results, result_nesting, is_step = _call(f, *_nested(given, nesting))
    keeps_graph = mode.grad_enabled and not is_step
    for i, y in enumerate(results):
        if isinstance(y, ARRAY_RESULTS) and not (keeps_graph and needs_grad(y)):
            results[i] = np.array(array_of(y))[()]
    return unflatten(results, result_nesting)


def _call(f: Callable[..., Tree], args: Tree, kwargs: Tree) -> tuple[list[Any], Structure, bool]:
    """The results as a flat list, their nesting, and whether `f` is a step: one that calls `backward()`."""
    before = mode.backward_passes
    with set_mode(grad_enabled=True):
        results, nesting = flatten(f(*args, **kwargs))
    return results, nesting, mode.backward_passes > before


def _nested(items: list[Any], nesting: Structure) -> tuple[Tree, Tree]:
    return (items, {}) if nesting is None else unflatten(items, nesting)


def _filled(items: list[Any], positions: list[int], arrays: list[Operand]) -> list[Any]:
    filled = list(items)
    for position, array in zip(positions, arrays):
        filled[position] = array
    return filled


def _like_a_tracer(argument: Operand) -> Operand:
    """A copy with a Value's methods, which a tracer has too."""
    array = np.array(array_of(argument))[()]
    return leaf(array, False) if array.dtype.kind == "f" else array


def needs_grad(x: object) -> bool:
    return isinstance(x, Value) and x.requires_grad
