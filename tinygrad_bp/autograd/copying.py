"""Copying and pickling Values. A graph may be far deeper than Python's recursion limit."""

import threading
from collections.abc import Iterator
from typing import Any

from .graph import Cut, ancestors
from .storage import raw, raw_grad

FIELDS = ("name", "requires_grad", "op", "inputs", "live", "options")

_progress = threading.local()


class _OldestFirst:
    """Has a Value's ancestors copied before it, so that each finds its inputs done and none recurses."""

    def __init__(self, root: Any) -> None:
        self.root = root

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, self._items()

    def _items(self) -> Iterator[Any]:
        _progress.listing = True
        try:
            yield from ancestors(self.root)[:-1]
            yield from (None, None)  # pickle reads ahead, which must not end the listing early
        finally:
            _progress.listing = False


def reduce(value: Any) -> tuple[Any, ...]:
    first = _OldestFirst(value) if value.inputs and not getattr(_progress, "listing", False) else None
    fields = {field: getattr(value, field) for field in FIELDS} | getattr(value, "__dict__", {})
    fields["_code"], fields["_offset"] = value.source
    fields |= {"_data": raw(value), "grad": raw_grad(value), "saved": value.cut or value.saved}
    return _blank, (type(value),), (first, fields)


def restore(value: Any, state: tuple[Any, ...], serial: int) -> None:
    fields = dict(state[1])
    cut = fields["saved"] if type(fields["saved"]) is Cut else None
    # The modules that made it stay behind: they may hold later Values, which would be rebuilt out of order.
    value.origin = fields.pop("_code"), fields.pop("_offset"), None, cut
    value.serial, value._grad = serial, fields.pop("grad")
    fields |= {"options": fields["options"] or {}, "saved": () if cut else fields["saved"]}
    for field, content in fields.items():
        setattr(value, field, content)


def recast(value: Any, subclass: type) -> Any:
    """The same Value as an instance of a user's subclass."""
    twin = _blank(subclass)
    restore(twin, reduce(value)[2], value.serial)
    twin.origin = value.origin
    return twin


def _blank(cls: type) -> Any:
    return object.__new__(cls)
