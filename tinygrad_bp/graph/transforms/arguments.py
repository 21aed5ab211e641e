"""For `vmap` and `scan`: flattening nested arguments and results, and naming them in errors."""

import inspect
from collections.abc import Callable, Sequence

import numpy as np

from ...autograd import Value
from ...autograd.base.call_sites import call_site, format_line, line_of
from ...autograd.base.trees import Structure, flatten, paths, unflatten
from ...autograd.base.types import Operand, Tree
from ...autograd.internals.inputs import as_operand
from ...autograd.internals.storage import copy_for_user


class FlatTree:
    """A pytree as its `leaves`, the arrays and Values, and its `layout`. A list of scalars is one leaf."""

    def __init__(self, tree: Tree, name: str) -> None:
        items, nesting = flatten(tree, vectors=True)
        self.name = name
        self.layout: tuple[Structure, list[bool]] = nesting, [item is None for item in items]
        arrays = [as_operand(item, name) for item in items if item is not None]
        self.leaves = [x[()] if type(x) is np.ndarray else x for x in arrays]

    @property
    def names(self) -> list[str]:
        """What errors call each leaf, such as `carry['h']`."""
        nesting, is_none = self.layout
        keys = [path for path, none in zip(paths(nesting), is_none) if not none]
        return [self.name + "".join(f"[{key!r}]" for key in path) for path in keys]

    def with_leaves(self, leaves: Sequence[Operand]) -> Tree:
        """The same nesting around other leaves."""
        (nesting, is_none), rest = self.layout, iter(leaves)
        return unflatten([None if none else next(rest) for none in is_none], nesting)

    def __str__(self) -> str:
        return str(self.with_leaves([f"shape {np.shape(x)}" for x in self.leaves])).replace("'shape ", "'")


def argument_names(f: Callable[..., object], count: int) -> list[str]:
    """What to call the first positional arguments of a function."""
    try:
        parameters = inspect.signature(getattr(f, "forward", f)).parameters.values()
    except (TypeError, ValueError):  # Functions written in C may not tell.
        parameters = {}.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"args[{i}]" for i in range(len(names), count))][:count]


def users_line() -> str:
    return format_line(*line_of(call_site()))


def common_length(tool: str, lengths: dict[str, int]) -> int:
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {n}" for name, n in lengths.items())
        raise ValueError(
            f"{tool}, at {users_line()}, needs the same length in all that it runs along: {listed}."
        )
    return next(iter(lengths.values()))


def like_traced(result: Operand, traced: Operand) -> Operand:
    """A result of the type that the traced function gave: a Value, or an array of the user's own."""
    if isinstance(traced, Value):
        return result if isinstance(result, Value) else Value(result, requires_grad=False)
    return result.data if isinstance(result, Value) else copy_for_user(result)
