"""The errors for an instance that differs from a saved model, and the words that describe each side."""

from typing import Any

from .archive import Record
from .objects import PRIMITIVES, contents_of

MISSING: Any = object()  # what an instance holds at a place that it does not have


class Mismatch(Exception):
    """The instance is built differently from the saved model. `needs` names code that it must supply."""

    def __init__(self, name: str, saved: str, current: str, needs: str | None = None) -> None:
        self.name, self.saved, self.current, self.needs = name, saved, current, needs

    def __str__(self) -> str:
        place = repr(self.name) if self.name else "the whole"
        current = "another one" if self.current == self.saved else self.current
        return f"{place} is {self.saved} in the file, but {current} in the model"


class NotRestorable(Mismatch):
    """An attribute holds something that the file cannot rebuild, and the instance does not hold the same."""


def mismatch(record: Record, current: object, name: str, needs: str | None = None) -> Mismatch:
    return Mismatch(name, describe_record(record), describe(current), needs)


def describe(item: object) -> str:
    if item is MISSING:
        return "missing"
    if type(item) in PRIMITIVES:
        return repr(item)[:40]
    contents = contents_of(item)
    return describe_record({"kind": contents.kind, **contents.fields})


def describe_record(record: Record) -> str:
    kind = record["kind"]
    name = record.get("type", kind)
    if kind == "Value":
        return f"a Value, shape {record['shape']}"
    if kind == "code":
        return f"the {'class' if name == 'type' else 'function'} {record['name']}"
    if kind == "unknown":
        return f"a {name} whose contents could not be saved"
    if name == "MLP" and "from" in record:
        return "a Sequential"  # Either loads into the other.
    return f"a {name}"
