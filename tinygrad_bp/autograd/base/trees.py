"""Nested lists, tuples and dicts of arrays, taken apart and put back together."""

from collections.abc import Iterator
from typing import Any

Structure = Any  # hashable: None for a leaf, else (type, keys, the structures inside)


def flatten(tree: Any, vectors: bool = False) -> tuple[list[Any], Structure]:
    """The leaves of a tree, and the structure that `unflatten` needs.

    A list of plain numbers, or of such lists, is data as people type it: one leaf, not many.
    With `vectors`, so is a list of scalars of any kind, such as Values.
    """
    leaves: list[Any] = []
    return leaves, _visit(tree, leaves, vectors)


def _visit(item: Any, leaves: list[Any], vectors: bool) -> Structure:
    if isinstance(item, dict):
        return dict, tuple(item), tuple([_visit(inner, leaves, vectors) for inner in item.values()])
    if isinstance(item, tuple | list) and _typed_shape(item) is None and not (vectors and _is_vector(item)):
        return type(item), None, tuple([_visit(inner, leaves, vectors) for inner in item])
    leaves.append(item)
    return None


def _is_vector(item: Any) -> bool:
    scalars = (isinstance(x, int | float) or getattr(x, "shape", None) == () for x in item)
    return type(item) is list and bool(item) and all(scalars)


def _typed_shape(item: Any) -> tuple[int, ...] | None:
    """The shape of a number or of an evenly nested list of numbers; otherwise None."""
    if isinstance(item, int | float):
        return ()
    if type(item) is list and item and {float, int}.issuperset(map(type, item)):
        return (len(item),)
    if type(item) is not list or not item or (first := _typed_shape(item[0])) is None:
        return None
    return (len(item), *first) if all(_typed_shape(x) == first for x in item[1:]) else None


def paths(structure: Structure) -> list[tuple[Any, ...]]:
    """The keys and positions that lead to each leaf."""
    if structure is None:
        return [()]
    _, keys, inner = structure
    return [(key, *path) for key, part in zip(keys or range(len(inner)), inner) for path in paths(part)]


def unflatten(leaves: Any, structure: Structure) -> Any:
    return _build(iter(leaves), structure)


def _build(leaves: Iterator[Any], structure: Structure) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, inner = structure
    items = [next(leaves) if part is None else _build(leaves, part) for part in inner]
    if kind is dict:
        return dict(zip(keys, items))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)
