"""A file's table of records, read with suspicion, and the words for how one differs from an object."""

from typing import Any

import numpy as np

from ..autograd.convert import FLOATS
from .archive import MAX_DESCRIPTION, Reader
from .objects import ARRAY_KINDS, ATOMS, taken_apart
from .plain_data import MAKERS

Record = dict[str, Any]
ABSENT: Any = object()


class Records:
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.table: list[Record] = reader.description["objects"]
        self._entries: dict[str, tuple[Any, np.ndarray]] = {}
        self._weights: dict[int, tuple[int, Any]] = {}

    def find(self, reference: Any) -> Record:
        if type(reference) is not list or reference[0] < 0:
            raise TypeError(reference)
        return self.table[reference[0]]

    def kind(self, reference: Any) -> str | None:
        return None if type(reference) in ATOMS else self.find(reference)["kind"]

    def array(self, owner: Record) -> np.ndarray:
        """The array that a record names. Each has one owner, so a file takes no more memory than its size."""
        name = owner["array"]
        if name not in self._entries:
            self._entries[name] = owner, self.reader.array(name, ARRAY_KINDS)
        if self._entries[name][0] is not owner:
            raise self.reader.damaged(f"{name} is used twice")
        return self._entries[name][1]

    def unpacked(self, packed: Record) -> list[Any]:
        array = self.array(packed).reshape(-1)
        return array.tolist() if packed["python"] else list(array)

    def numbers(self, record: Record) -> Any:
        """The numbers of a Value."""
        if "number" in record:
            numbers = MAKERS["scalar"](*self.find(record["number"])["items"])
        else:
            numbers = self.array(record)[()]
        trained, label = record.get("trained", False), record.get("label", "")
        usable = numbers.dtype in FLOATS or (numbers.dtype.kind in "iub" and not trained)
        if (
            not usable
            or list(numbers.shape) != record["shape"]
            or (type(trained), type(label)) != (bool, str)
        ):
            raise self.reader.damaged(f"{record.get('array')} is not the array that its description says")
        return numbers

    def weigh(self, items: Any) -> None:
        """Refuse tuples that each hold the next one twice, since hashing them would never end."""
        weight = sum(self._weights.get(id(item), (0,))[0] + 1 for item in items)
        if weight > 16 * MAX_DESCRIPTION:
            raise self.reader.damaged("its tuples are too large")
        self._weights[id(items)] = weight, items


class Misfit(Exception):
    """The instance is built differently from the saved model. `code` names what only an instance can give."""

    def __init__(self, name: str, saved: str, present: str, code: str | None = None) -> None:
        present = "another one" if present == saved else present
        super().__init__(
            f"{repr(name) if name else 'the whole'} is {saved} in the file, but {present} in the model"
        )
        self.name, self.saved, self.present, self.code = name, saved, present, code


class NotRestorable(Misfit):
    """An attribute holds something that the file cannot rebuild, and the instance does not hold the same."""


def in_words(record: Record) -> str:
    kind = record["kind"]
    if kind == "Value":
        return f"a Value, shape {record['shape']}"
    if kind == "code":
        return f"the {'class' if record['type'] == 'type' else 'function'} {record['name']}"
    name = record.get("type", kind)
    if kind == "unknown":
        return f"a {name} whose contents could not be saved"
    return f"a {'Sequential' if name == 'MLP' and 'from' in record else name}"  # An MLP is no more than that.


def words_for(item: Any) -> str:
    if item is ABSENT:
        return "missing"
    if type(item) in ATOMS:
        return repr(item)[:40]
    pieces = taken_apart(item)
    return in_words({"kind": pieces.kind, **pieces.details})


def identical(new: Any, old: Any) -> bool:
    """Whether one can stand for the other: the same object, or the same bits."""
    if new is old or type(new) is not type(old):
        return new is old
    if type(new) in ATOMS:
        return repr(new) == repr(old) if type(new) is float else new == old
    return isinstance(new, np.generic) and same_bits(new, old)


def same_bits(a: Any, b: Any) -> bool:
    return (a.dtype, a.shape, a.flags.fnc) == (b.dtype, b.shape, b.flags.fnc) and a.tobytes() == b.tobytes()
