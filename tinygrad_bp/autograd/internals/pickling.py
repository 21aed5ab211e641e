"""Copying and pickling Values. A graph may be far deeper than Python's recursion limit."""

import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ..backward import Node
from .storage import array_of, grad_of
from .traversal import ancestors

FIELDS = ("name", "requires_grad", "op", "inputs", "saved", "needs_input_grad", "options", "detached_by")

_progress = threading.local()


class _OldestFirst:
    """Has a Value's ancestors copied before it, so that each finds its inputs done and none recurses."""

    def __init__(self, root: Node) -> None:
        self.root = root

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, self._items()

    def _items(self) -> Iterator[Node]:
        _progress.listing = True
        try:
            yield from ancestors(self.root)[:-1]
            yield from (None, None)  # pickle reads ahead, which must not end the listing early
        finally:
            _progress.listing = False


def reduce(value: Node) -> tuple[Any, ...]:
    first = _OldestFirst(value) if value.inputs and not getattr(_progress, "listing", False) else None
    fields = {field: getattr(value, field) for field in FIELDS} | getattr(value, "__dict__", {})
    if value.op is None:
        fields["_is_parameter"] = value._is_parameter
    file, line = value.source
    # A pickle may go to other people, so it has the file's name but not the folders that lead to it.
    fields |= {
        "_data": array_of(value),
        "grad": grad_of(value),
        "_code": os.path.basename(file),
        "_offset": line,
    }
    return _blank, (type(value),), (first, fields)


def restore(value: Node, state: tuple[Any, ...], serial: int) -> None:
    fields = _migrated(state[1]) if "live" in state[1] else dict(state[1])
    if fields["op"] is None:  # Pickles from 0.2.0 and before do not tell a frozen parameter from a buffer.
        fields.setdefault("_is_parameter", fields["requires_grad"])
    # The modules that made it stay behind: they may hold later Values, which would be rebuilt out of order.
    value.origin = fields.pop("_code"), fields.pop("_offset"), None
    value.serial, value._grad = serial, fields.pop("grad")
    for field, content in fields.items():
        setattr(value, field, content)


def as_subclass(value: Node, subclass: type) -> Node:
    """The same Value as an instance of a user's subclass."""
    twin = _blank(subclass)
    restore(twin, reduce(value)[2], value.serial)
    twin.origin = value.origin
    return twin


def _blank(cls: type) -> Node:
    return object.__new__(cls)


# Pickles from 0.1.0 and 0.2.0 have other fields, and name two modules whose contents are now here.


class Cut:
    reason: str


def _migrated(old: dict[str, Any]) -> dict[str, Any]:
    fields = old | {"options": old["options"] or {}, "detached_by": None}
    positions = fields.pop("live")
    fields["needs_input_grad"] = tuple(i in positions for i in range(len(old["inputs"]))) if positions else ()
    if isinstance(old["saved"], Cut):
        fields |= {"saved": (), "detached_by": old["saved"].reason}
    return fields


for _old_name in ("tinygrad_bp.autograd.copying", "tinygrad_bp.autograd.graph"):
    sys.modules[_old_name] = sys.modules[__name__]
