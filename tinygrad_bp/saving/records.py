"""Writes and reads the table of records that describes a model in format 2.

Every object that the model reaches has one record, so shared objects and cycles survive. A record holds
`None`, flags, numbers and text as they are, and any other object as `[the index of its record]`.
"""

from collections import Counter, deque
from collections.abc import Collection
from typing import Any

import numpy as np

from .. import nn
from ..autograd import Value
from ..autograd.base.convert import FLOATS
from ..nn.compiled import uncompiled
from .archive import MAX_DEPTH, MAX_DESCRIPTION, Reader, Record, dotted, named_parts
from .objects import ARRAY_KINDS, PRIMITIVES, Contents, contents_of, is_built_in
from .plain_data import CONSTRUCTORS

Reference = Any  # a primitive, or `[index]`; in a damaged file, any JSON value
_SHORT = 32  # Longer lists of numbers, or of strings no longer than this, are stored as arrays.


class RecordWriter:
    """Collects the records and arrays for a model, and for anything else that is added."""

    def __init__(self, model: nn.Module) -> None:
        self.records: list[Record] = []
        self.arrays: dict[str, np.ndarray] = {}
        self.sizes: Counter[str] = Counter()  # roughly the bytes of description that each attribute takes
        self.code: list[object] = []  # the classes and functions met
        parts = reversed(named_parts(model).items())
        self._names = {id(uncompiled(part)): name for name, part in parts}
        self._indices: dict[int, tuple[int, object]] = {}  # Holding an object keeps its id from being reused.
        self._queue: deque[tuple[Record, object, str, int]] = deque()

    def add(self, item: object) -> Reference:
        """Record an object and all that it reaches."""
        reference = self._reference(item, "", 0)
        while self._queue:
            self._write(*self._queue.popleft())
        return reference

    def _reference(self, item: object, attribute: str, depth: int) -> Reference:
        """Refer to an object that lies `depth` levels inside a Module's `attribute`, and queue it if new."""
        if type(item) in PRIMITIVES:
            self.sizes[attribute] += len(item) if isinstance(item, str) else 8
            return item
        item = uncompiled(item)  # Compiling changes nothing that a file keeps.
        if id(item) not in self._indices:
            self._indices[id(item)] = len(self.records), item
            self.records.append({})
            self._queue.append((self.records[-1], item, attribute, depth + 1))
        index, _ = self._indices[id(item)]
        return [index]

    def _write(self, record: Record, item: object, attribute: str, depth: int) -> None:
        if depth > MAX_DEPTH and not isinstance(item, nn.Module | Value):
            contents = Contents("unknown", {"type": type(item).__name__})
        else:
            contents = contents_of(item)
        record |= {"kind": contents.kind, **contents.fields}
        self.sizes[attribute] += 50
        if "type" in record and contents.kind != "unknown":
            self.code.append(item if contents.kind == "code" else type(item))
        name = self._names.get(id(item))

        if isinstance(item, nn.Module):
            _check_weights(item)
            prefix = attribute if name is None else name
            record["attributes"] = {
                key: self._reference(inner, dotted(prefix, key), 0)
                for key, inner in contents.attributes.items()
            }
            return
        if contents.array is not None:
            if isinstance(item, Value) and item.ndim == 0 and name is None:
                # A list of losses holds thousands of these: too many for an archive entry each.
                record["number"] = self._reference(contents.array[()], attribute, 0)
            else:
                record["array"] = self._store(contents.array, attribute, name)
        for field, items in (("keys", contents.keys), ("items", contents.items)):
            if _fits_an_array(items):
                entry = self._store(np.array(items), attribute)
                record[field] = {"array": entry, "python": type(items[0]) in PRIMITIVES}
            elif items:
                record[field] = [self._reference(inner, attribute, depth) for inner in items]
        if contents.attributes:
            record["attributes"] = {
                key: self._reference(inner, attribute, depth) for key, inner in contents.attributes.items()
            }

    def _store(self, array: np.ndarray, attribute: str, name: str | None = None) -> str:
        name = name or f"__data__/{len(self.arrays)}"
        self.arrays[name] = array
        self.sizes[attribute] += array.nbytes // 256  # The limit on arrays is 256 times the description's.
        return name


def _check_weights(module: nn.Module) -> None:
    """Refuse a built-in layer whose weight is computed from another Value: the file would lose the tie."""
    if not is_built_in(type(module)):
        return
    for key in ("weight", "bias"):
        item = getattr(module, key, None)
        if isinstance(item, Value) and item.op is not None and item.requires_grad:
            raise ValueError(
                f"{module!r} holds a computed Value as {key!r}, and a file cannot keep how it was computed. "
                "Compute a weight such as w.T in a forward method; to keep only the numbers, use .detach()."
            )


def _fits_an_array(items: list[Any]) -> bool:
    """Whether a list is long, and an array would hold its items exactly."""
    if len(items) <= _SHORT or len(set(map(type, items))) > 1:
        return False
    cls = type(items[0])
    if cls is str:
        return all(len(text) <= _SHORT and not text.endswith("\0") for text in items)
    if cls is int:
        return max(map(abs, items)) < 2**63
    return cls in (float, bool) or (issubclass(cls, np.number) and cls is not np.timedelta64)


class RecordReader:
    """Looks up a file's records and their arrays, none of which is trusted to make sense."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._records: list[Record] = reader.description["objects"]
        self._arrays: dict[str, tuple[Record, np.ndarray]] = {}
        self._tuple_sizes: dict[int, int] = {}
        self._tuples: list[object] = []  # Holding them keeps their ids from being reused.

    def record(self, reference: Reference) -> Record:
        if type(reference) is not list or reference[0] < 0:
            raise TypeError(reference)
        return self._records[reference[0]]

    def kind(self, reference: Reference) -> str | None:
        return None if type(reference) in PRIMITIVES else self.record(reference)["kind"]

    def array(self, record: Record) -> np.ndarray:
        """The array that a record names. No other may name it, or a small file could fill the memory."""
        name = record["array"]
        if name not in self._arrays:
            self._arrays[name] = record, self._reader.array(name, ARRAY_KINDS)
        owner, array = self._arrays[name]
        if owner is not record:
            raise self._reader.damaged(f"{name} is used twice")
        return array

    def long_list(self, record: Record) -> list[Any]:
        """The items of a list that was stored as an array."""
        array = self.array(record).reshape(-1)
        return array.tolist() if record["python"] else list(array)

    def value_data(self, record: Record) -> np.ndarray:
        """The numbers of a Value."""
        if "number" in record:
            data = CONSTRUCTORS["scalar"](*self.record(record["number"])["items"])
        else:
            data = self.array(record)[()]
        trained, label = record.get("trained", False), record.get("label", "")
        valid_fields = type(trained) is bool and type(label) is str
        valid_dtype = data.dtype in FLOATS or (data.dtype.kind in "iub" and not trained)
        if not (valid_fields and valid_dtype and list(data.shape) == record["shape"]):
            raise self._reader.damaged(f"{record.get('array')} is not the array that its description says")
        return data

    def check_tuple(self, items: Collection[object]) -> None:
        """Refuse tuples that each hold the next one twice, since hashing them would never end."""
        size = sum(1 + self._tuple_sizes.get(id(item), 0) for item in items)
        if size > 16 * MAX_DESCRIPTION:
            raise self._reader.damaged("its tuples are too large")
        self._tuple_sizes[id(items)] = size
        self._tuples.append(items)
