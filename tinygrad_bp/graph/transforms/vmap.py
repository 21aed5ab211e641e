"""`vmap`: trace a function on one row of its arguments, then run that graph on all the rows at once."""

import functools
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ...autograd import TraceError, Value
from ...autograd.base.convert import explain_lost_labels
from ...autograd.base.mode import mode
from ...autograd.base.types import Operand, Tree
from ...autograd.internals.storage import array_of
from ...functions.randomness import global_counter
from ..interpreter import captured_inputs
from ..nodes import are_alike
from ..trace import trace
from .arguments import FlatTree, argument_names, common_length, like_traced, users_line
from .batching import nan_safe_if_needed, row_like, run_batched


def vmap(f: Callable[..., Tree], in_axes: int | Sequence[int | None] = 0) -> Callable[..., Tree]:
    """The function that runs `f` on each row of its arguments, and stacks the results, with no Python loop.

    >>> vmap(np.dot, in_axes=(0, None))([[1, 2], [3, 4]], [10, 1])
    array([12, 34])

    `in_axes` is the axis to run along: one for all the positional arguments, or one for each, with None
    for an argument that all rows share. Arguments and results may be tuples and dicts. `f` is traced,
    so it may not branch on its numbers.
    """
    if not callable(f):
        raise TypeError(f"vmap needs a function, not {f!r}.")

    @functools.wraps(f, updated=())
    def mapped_function(*args: Tree, **kwargs: Tree) -> Tree:
        axes = _axes(in_axes, len(args))
        try:
            return _MappedCall(f, args, kwargs, axes).result()
        except Exception as error:
            explain_lost_labels(error, [x for x, axis in zip(args, axes) if axis is not None])
            raise

    return mapped_function


def _axes(in_axes: object, count: int) -> list[Any]:
    axes = list(in_axes) if isinstance(in_axes, tuple | list) else [in_axes] * count
    if len(axes) != count or not all(isinstance(axis, Integral | None) for axis in axes):
        raise ValueError(
            f"in_axes={in_axes!r} must give one axis, or None, for the whole of each of {count} argument(s)."
        )
    return axes


class _MappedCall:
    """One call of a mapped function. `mapped` has the arrays to run along, by name, with that axis first."""

    def __init__(self, f: Callable[..., Tree], args: Tree, kwargs: Tree, axes: list[int | None]) -> None:
        self.f, self.args, self.kwargs = f, args, kwargs
        names = argument_names(f, len(args))
        self.trees: dict[int, FlatTree] = {}
        self.mapped: dict[str, Operand] = {}
        for i, axis in enumerate(axes):
            if axis is not None:
                tree = self.trees[i] = FlatTree(args[i], names[i])
                self.mapped |= {name: _rows_first(x, axis, name) for name, x in zip(tree.names, tree.leaves)}
        if not self.mapped:
            raise ValueError("vmap has nothing to run along. Pass an array by position, with an axis for it.")
        self.rows = common_length("vmap", {name: len(x) for name, x in self.mapped.items()})

    def on_one_row(self, *row: Operand) -> list[Operand]:
        args, rest = list(self.args), (x if isinstance(x, Value) else x.copy() for x in row)
        for i, tree in self.trees.items():
            args[i] = tree.with_leaves([next(rest) for _ in tree.leaves])
        self.results = FlatTree(self.f(*args, **self.kwargs), "The mapped function's result")
        return self.results.leaves

    def result(self) -> Tree:
        try:
            return nan_safe_if_needed(self._on_all_rows)
        except (ValueError, IndexError):
            if mode.trace is None:  # A real call on the faulty row gives a better message.
                for row in zip(*self.mapped.values()):
                    self.on_one_row(*row)
            raise

    def _on_all_rows(self, nan_safe: bool) -> Tree:
        examples = [row_like(x) for x in self.mapped.values()]
        names = [f"vmap's mapped argument {name}" for name in self.mapped]
        # Two traces differ if the function is not pure.
        first, graph = (trace(self.on_one_row, examples, nan_safe, names) for _ in range(2))
        if global_counter in graph.assigned:
            raise TraceError(
                f"The function that vmap runs at {users_line()} draws random numbers, and all rows would get "
                "the same. Draw them for all rows outside it, and pass them as an argument."
            )
        if graph.assigned:
            raise TraceError(
                f"The function that vmap runs at {users_line()} sets a Value or a .grad from outside, which "
                "has no meaning for all rows at once. Use bp.grad for gradients, model.eval() to switch off "
                "dropout and running statistics, or bp.scan to take the rows in turn."
            )
        if not are_alike(first, graph):
            raise TraceError(
                f"The function that vmap runs at {users_line()} does something else each time, as with "
                "NumPy's random numbers, a counter or a clock, and all rows would share one. Pass what "
                "varies as an argument."
            )
        inputs = [*self.mapped.values(), *captured_inputs(graph)]
        if not any(isinstance(y, Value) for y in self.results.leaves):
            inputs = [array_of(x) for x in inputs]
        outputs = run_batched(graph, inputs, [True] * len(self.mapped), self.rows)
        return self.results.with_leaves(list(map(like_traced, outputs, self.results.leaves)))


def _rows_first(x: Operand, axis: int, name: str) -> Operand:
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(
            f"vmap, at {users_line()}, cannot run along axis {axis} of {name}, which has shape {x.shape}. "
            "Give an argument that all rows share None in in_axes."
        )
    return np.moveaxis(x, axis, 0) if axis else x
