"""`vmap`: a function written for one row, run on many at once."""

import functools
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ...autograd import TraceError, Value
from ...autograd.base.mode import mode
from ...autograd.internals.storage import array_of
from ..interpreter import captured_inputs
from ..nodes import are_alike
from ..trace import trace
from .arguments import Tree, argument_names, common_length, like, users_line
from .batching import nan_safe_if_needed, row_like, run_batched


def vmap(f: Callable[..., Any], in_axes: int | Sequence[int | None] = 0) -> Callable[..., Any]:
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
    def mapped_function(*args: Any, **kwargs: Any) -> Any:
        return _Call(f, args, kwargs, _axes(in_axes, len(args))).result()

    return mapped_function


def _axes(in_axes: Any, count: int) -> list[Any]:
    axes = list(in_axes) if isinstance(in_axes, tuple | list) else [in_axes] * count
    if len(axes) != count or not all(isinstance(axis, Integral | None) for axis in axes):
        raise ValueError(
            f"in_axes={in_axes!r} must give one axis, or None, for the whole of each of {count} argument(s)."
        )
    return axes


class _Call:
    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any, axes: list[Any]) -> None:
        self.f, self.args, self.kwargs = f, args, kwargs
        names = argument_names(f, len(args))
        self.trees = {i: Tree(args[i], names[i]) for i, axis in enumerate(axes) if axis is not None}
        self.mapped = {
            name: _rows_first(x, axes[i], name)
            for i, tree in self.trees.items()
            for name, x in zip(tree.names, tree.leaves)
        }
        if not self.mapped:
            raise ValueError("vmap has nothing to run along. Pass an array by position, with an axis for it.")
        self.rows = common_length("vmap", {name: len(x) for name, x in self.mapped.items()})

    def on_one_row(self, *row: Any) -> list[Any]:
        args, rest = list(self.args), (x if isinstance(x, Value) else x.copy() for x in row)
        for i, tree in self.trees.items():
            args[i] = tree.holding([next(rest) for _ in tree.leaves])
        self.results = Tree(self.f(*args, **self.kwargs), "The mapped function's result")
        return self.results.leaves

    def result(self) -> Any:
        try:
            return nan_safe_if_needed(self._on_all_rows)
        except (ValueError, IndexError):
            if mode.trace is None:  # The function has the words for the row that is at fault.
                for row in zip(*self.mapped.values()):
                    self.on_one_row(*row)
            raise

    def _on_all_rows(self, nan_safe: bool) -> Any:
        examples = [row_like(x) for x in self.mapped.values()]
        names = [f"vmap's mapped argument {name}" for name in self.mapped]
        first, graph = (trace(self.on_one_row, examples, nan_safe, names) for _ in range(2))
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
        return self.results.holding(list(map(like, outputs, self.results.leaves)))


def _rows_first(x: Any, axis: int, name: str) -> Any:
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(
            f"vmap, at {users_line()}, cannot run along axis {axis} of {name}, which has shape {x.shape}. "
            "Give an argument that all rows share None in in_axes."
        )
    return np.moveaxis(x, axis, 0) if axis else x
