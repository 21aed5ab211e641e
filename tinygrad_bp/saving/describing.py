"""Writing down everything that a model reaches, as a table of records and a set of arrays."""

from collections import Counter, deque
from typing import Any

import numpy as np

from .. import nn
from ..autograd import Value
from .limits import MAX_DEPTH, inside, parts_of
from .objects import ATOMS, Pieces, taken_apart

LONG = 32  # Longer lists of numbers or of text are kept as arrays.


class Description:
    """One record for each object. Records hold atoms as they are, and other objects as `[their place]`."""

    def __init__(self, model: nn.Module) -> None:
        self.records: list[dict[str, Any]] = []
        self.arrays: dict[str, np.ndarray] = {}
        self.sizes: Counter[str] = Counter()  # roughly the bytes that each attribute takes
        self.code: list[Any] = []  # the classes and functions met
        self._names = {id(part): name for name, part in reversed(parts_of(model, "This model").items())}
        self._places: dict[int, tuple[int, Any]] = {}  # Holding an object keeps its id from being reused.
        self._waiting: deque[tuple[dict[str, Any], Any, str, int]] = deque()

    def add(self, item: Any) -> Any:
        reference = self._refer(item, "", 0)
        while self._waiting:
            self._write(*self._waiting.popleft())
        return reference

    def _refer(self, item: Any, owner: str, depth: int) -> Any:
        if type(item) in ATOMS:
            self.sizes[owner] += len(item) if type(item) is str else 8
            return item
        if id(item) not in self._places:
            self._places[id(item)] = len(self.records), item
            self.records.append({})
            self._waiting.append((self.records[-1], item, owner, depth + 1))
        return [self._places[id(item)][0]]

    def _write(self, record: dict[str, Any], item: Any, owner: str, depth: int) -> None:
        too_deep = depth > MAX_DEPTH and not isinstance(item, nn.Module | Value)
        pieces = Pieces("unknown", {"type": type(item).__name__}) if too_deep else taken_apart(item)
        record |= {"kind": pieces.kind, **pieces.details}
        self.sizes[owner] += 50
        if "type" in pieces.details and pieces.kind != "unknown":
            self.code.append(item if pieces.kind == "code" else type(item))
        if isinstance(item, nn.Module):
            record["attributes"] = self._attributes(item, pieces, owner)
            return
        if pieces.kind == "Value" and not item.ndim and id(item) not in self._names:
            record["number"] = self._refer(np.asarray(pieces.array)[()], owner, 0)  # Logs hold thousands.
        elif pieces.array is not None:
            record["array"] = self._store(np.asarray(pieces.array), owner, self._names.get(id(item)))
        for field, items in (("keys", pieces.keys), ("items", pieces.items)):
            if (array := _packed(items)) is not None:
                record[field] = {"array": self._store(array, owner), "python": type(items[0]) in ATOMS}
            elif items:
                record[field] = [self._refer(inner, owner, depth) for inner in items]
        if pieces.attributes:
            record["attributes"] = {k: self._refer(v, owner, depth) for k, v in pieces.attributes.items()}

    def _attributes(self, module: nn.Module, pieces: Pieces, owner: str) -> dict[str, Any]:
        references = {}
        for key, item in pieces.attributes.items():
            computed = isinstance(item, Value) and item.op is not None and item.requires_grad
            is_layer = "from" in pieces.details and not isinstance(module, nn.Sequential | nn.Ensemble)
            if computed and is_layer and item.scope is None:
                raise ValueError(
                    f"{module!r} holds a computed Value, such as w.T. Compute it in a forward method."
                )
            references[key] = self._refer(item, inside(self._names.get(id(module), owner), key), 0)
        return references

    def _store(self, array: np.ndarray, owner: str, name: str | None = None) -> str:
        name = name or f"__data__/{len(self.arrays)}"
        self.arrays[name] = array
        self.sizes[owner] += array.nbytes // 256  # Arrays may take 256 times the room of the description.
        return name


def _packed(items: list[Any]) -> np.ndarray | None:
    """A long list of one type as an array, if that loses nothing."""
    if len(items) <= LONG or len(kinds := set(map(type, items))) > 1:
        return None
    kind = kinds.pop()
    if kind is str:
        fits = all(len(text) <= LONG and not text.endswith("\0") for text in items)
    elif kind is int:
        fits = max(map(abs, items)) < 2**63
    else:
        fits = kind in (float, bool) or (issubclass(kind, np.number) and kind is not np.timedelta64)
    return np.array(items) if fits else None
