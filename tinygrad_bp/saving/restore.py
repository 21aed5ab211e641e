"""Walking a file's records beside the objects that an instance holds in the same places.

Modules and Values are filled in place, once everything is known to fit. Nothing else is ever changed, since
others may share it: an object that equals the saved one stays, and one that differs is replaced by a new one.
"""

import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from .. import nn
from ..autograd import Value
from ..autograd.convert import FLOATS
from ..autograd.value import assign, leaf, raw
from .code import built_in, class_details, visible_classes
from .describing import Description
from .limits import inside, parts_of
from .objects import ATOMS, CONTAINERS, Pieces, attributes_of, can_be_blank, set_attributes, taken_apart
from .plain_data import MAKERS
from .records import ABSENT, Misfit, NotRestorable, Record, Records, identical, in_words, same_bits, words_for

# Two of these that are equal must still be two objects, as one may change later.
MUTABLE = {*CONTAINERS, "array", "deque", "Generator", "RandomState", "Random"} - {"tuple", "frozenset"}
# Only the Modules and Values in these are part of a model's architecture.
SEARCHED = {"list", "tuple", "dict", "OrderedDict", "defaultdict"}


class Restoration:
    """The changes that turn `instance`, or nothing, into the model that a file describes."""

    def __init__(self, records: Records, instance: nn.Module | None, keep: Collection[str]) -> None:
        self.records, self.instance, self.keep = records, instance, keep
        self.parts = {} if instance is None else parts_of(instance, "This model")
        self.kept: set[str] = set()
        self.skipped: list[str] = []  # attributes that could not be restored, and that the instance lacks
        self.extra: list[str] = []  # attributes that only the instance has
        self._made: dict[int, Any] = {}  # what each record has become
        self._taken: dict[int, tuple[str, Any]] = {}  # the instance's objects that are spoken for
        self._unfinished: dict[int, bool] = {}  # containers being filled, and whether each holds itself
        self._modules: list[tuple[Record, nn.Module, Any, str]] = []
        self._changes: list[tuple[Callable[[], None], Callable[[], None]]] = []  # how to make and undo each
        self._may_add = True  # whether the place being filled may get Modules and parameters that it lacks

    def plan(self, reference: Any) -> nn.Module:
        if self.records.find(reference)["kind"] != "Module":
            raise TypeError("it holds no Module")
        model = self.restored(reference, ABSENT if self.instance is None else self.instance, "")
        for waiting in self._modules:  # The list grows on the way.
            self._fill(*waiting)
        for name, part in self.parts.items():
            unmet = _is_parameter(part) and id(part) not in self._taken
            if unmet and not any(f"{name}.".startswith(f"{kept}.") for kept in self.kept):
                raise Misfit(name, "missing", words_for(part))
        return model

    def apply(self) -> None:
        for change, _ in self._changes:
            change()

    def undo(self) -> None:
        for _, undo in reversed(self._changes):
            undo()

    @cached_property
    def held_code(self) -> list[Any]:
        if self.instance is None:
            return []
        description = Description(self.instance)
        description.add(self.instance)
        return description.code

    def restored(self, reference: Any, present: Any, name: str) -> Any:
        """The object for a place where the file has `reference` and the instance has `present`."""
        if name in self.keep and present is not ABSENT:
            self.kept.add(name)
            return present
        if type(reference) in ATOMS:
            return reference
        record, place = self.records.find(reference), reference[0]
        if place in self._made:
            made = self._made[place]
            if _is_parameter(present) and present is not made:
                first = self._taken.get(id(made), ("another",))[0]
                raise Misfit(name, f"tied to {first}", "a Value of its own")
            if place in self._unfinished:
                self._unfinished[place] = True
            return made
        here = Pieces("absent") if type(present) in ATOMS or present is ABSENT else taken_apart(present)
        if here.kind != record["kind"]:
            if _is_parameter(present) or (here.kind == "Module" and not self._may_add):
                raise Misfit(name, in_words(record), words_for(present))
            here = Pieces("absent")
        if record["kind"] in ("Module", "Value"):
            made = (self._module if record["kind"] == "Module" else self._value)(record, present, name)
        elif record["kind"] in SEARCHED:
            made = self._data(record, place, present, here, name)
        else:
            may_add, self._may_add = self._may_add, True
            try:
                made = self._data(record, place, present, here, name)
            except Misfit as misfit:
                raise NotRestorable(misfit.name, misfit.saved, misfit.present, misfit.code) from None
            self._may_add = may_add
        if made is present:
            self._taken[id(present)] = name, present
        self._made[place] = made
        return made

    def _module(self, record: Record, present: Any, name: str) -> nn.Module:
        if isinstance(present, nn.Module):
            if in_words(record) != words_for(present) or ("from" in record) != _is_built_in(present):
                raise Misfit(name, in_words(record), words_for(present))
            module = object.__new__(type(present)) if id(present) in self._taken else present
        elif not self._may_add:
            raise Misfit(name, in_words(record), words_for(present))
        elif "from" in record:
            module, present = object.__new__(built_in(record)), ABSENT
            if not isinstance(module, nn.Module):
                raise TypeError(f"{record['type']} is no Module")
        else:
            raise Misfit(name, in_words(record), words_for(present), code=record["type"])
        self._modules.append((record, module, present, name))
        return module

    def _fill(self, record: Record, module: nn.Module, present: Any, name: str) -> None:
        before = {} if present is ABSENT else attributes_of(present)
        saved, after = record["attributes"], dict(before)
        for key in before | saved:
            old, path = before.get(key, ABSENT), inside(name, key)
            if path in self.keep:
                self.kept.add(path)
            elif key not in saved:
                if _has_class_default(module, key):
                    del after[key]  # The saved model used the default.
                elif isinstance(old, nn.Module) or _is_parameter(old):
                    raise Misfit(path, "missing", words_for(old))
                elif not _is_tool(old):
                    self.extra.append(path)
            else:
                is_placeholder = type(old) in ATOMS and not _is_built_in(module)
                self._may_add = present is ABSENT or is_placeholder
                after[key] = self._attribute(saved[key], old, module, name, key)
        after = {key: item for key, item in after.items() if item is not ABSENT}
        self._changes.append(
            (partial(set_attributes, module, after), partial(set_attributes, module, before))
        )

    def _attribute(self, reference: Any, present: Any, module: nn.Module, prefix: str, key: str) -> Any:
        is_layers = key == "layers" and isinstance(module, nn.Sequential)  # They go by their numbers alone.
        if (reference is None and _is_tool(present)) or self.records.kind(reference) == "tool":
            return present
        marks = len(self._made), len(self._taken), len(self._modules), len(self._changes)
        try:
            return self.restored(reference, present, prefix if is_layers else inside(prefix, key))
        except NotRestorable:
            if present is not ABSENT or _declares(type(module), key):
                raise
        # It was attached to the saved model from outside. Forget what was begun.
        for table, mark in zip((self._made, self._taken), marks):
            while len(table) > mark:
                table.popitem()
        del self._modules[marks[2] :], self._changes[marks[3] :]
        self._unfinished.clear()
        self.skipped.append(inside(prefix, key))
        return present

    def _value(self, record: Record, present: Any, name: str) -> Value:
        numbers, is_state = self.records.numbers(record), "trained" in record
        if isinstance(present, Value):
            fits = present.shape == numbers.shape
            if _is_parameter(present) and id(present) in self._taken:
                raise Misfit(name, "a Value of its own", f"tied to {self._taken[id(present)][0]}")
            if not fits and (_is_parameter(present) or (is_state and present.op is None and present.ndim)):
                raise Misfit(name, in_words(record), words_for(present))
            # One computed by a call of the model is a result that the caller may still hold.
            is_fixture = present.op is None or (present.scope is None and not is_state)
            if fits and is_fixture and id(present) not in self._taken:
                extras = getattr(present, "__dict__", {})
                for key, reference in record.get("attributes", {}).items():
                    old = extras.get(key, ABSENT)
                    if not identical(self.restored(reference, old, inside(name, key)), old):
                        raise NotRestorable(inside(name, key), "one thing", "another")
                flags = record.get("trained", present.requires_grad), record.get("label")
                change = partial(_set_value, present, numbers, None, *flags)
                before = raw(present), present.grad, present.requires_grad, present.name
                self._changes.append((change, partial(_set_value, present, *before)))
                return present
        elif record.get("trained") and not self._may_add:
            raise Misfit(name, in_words(record), words_for(present))
        value = leaf(numbers, record.get("trained", False))
        value = value.detach() if not is_state and numbers.dtype in FLOATS else value
        value.name = record.get("label")
        return value

    def _data(self, record: Record, place: int, present: Any, here: Pieces, name: str) -> Any:
        kind = record["kind"]
        reusable = here.kind == kind and not (kind in MUTABLE and id(present) in self._taken)
        if kind == "array":
            array = self.records.array(record)
            return present if reusable and same_bits(array, present) else array
        if kind in CONTAINERS:
            return self._container(record, place, present, here, name, reusable)
        if kind in MAKERS:
            items = self._items(record, "items", here.items, lambda _: name)
            if reusable and _all_identical(items, here.items):
                return present
            try:
                return MAKERS[kind](*items)
            except (ValueError, TypeError, ImportError) as error:
                raise NotRestorable(
                    name, f"a {kind} that cannot be rebuilt ({error})", words_for(present)
                ) from error
        if kind == "enum":
            members = getattr(self._class(record, present, name), "__members__", {})
            if here.details.get("name") == record["name"] and here.details["type"] == record["type"]:
                return present
            if record["name"] in members:
                return members[record["name"]]
        elif kind in ("tool", "resource"):
            if _is_tool(present):
                return present
        elif kind not in ("code", "foreign", "unknown"):
            raise KeyError(kind)
        elif reusable and kind != "unknown" and here.details["type"] == record["type"]:
            self._made[place] = present  # A function may hold itself.
            closure = here.details.get("closure")
            if record.get("name") == here.details.get("name") and record.get("closure", closure) == closure:
                with suppress(Misfit):  # Its insides would mean nothing to the user.
                    if _all_identical(self._items(record, "items", here.items, lambda _: name), here.items):
                        return present
        code = record["name"] if kind == "code" else None
        raise NotRestorable(name, in_words(record), words_for(present), code=code)

    def _container(
        self, record: Record, place: int, present: Any, here: Pieces, name: str, reusable: bool
    ) -> Any:
        base = CONTAINERS[record["kind"]]
        kind = self._class(record, present, name) if "type" in record else base
        if kind is not base and (issubclass(kind, nn.Module | Value) or not can_be_blank(kind, base)):
            raise NotRestorable(name, in_words(record), words_for(present))
        is_frozen = base in (tuple, frozenset)
        if not is_frozen:
            maker: Any = kind if "from" in record else base  # Ours may note each instance, as for a copy.
            made = self._made[place] = maker.__new__(kind)
            self._unfinished[place] = False
        keys = self._items(record, "keys", here.keys, lambda _: name)
        olds = here.items
        if issubclass(base, dict):
            by_key = dict(zip(here.keys, here.items))
            olds = [by_key.get(key, ABSENT) for key in keys]
        items = self._items(record, "items", olds, lambda i: inside(name, keys[i] if keys else i))
        for i, extra in enumerate(olds[len(items) :], len(items)):
            if inside(name, i) in self.keep:
                items.append(self.restored(None, extra, inside(name, i)))
            elif callable(extra):
                raise NotRestorable(inside(name, i), "missing", words_for(extra))
        attributes = {
            key: self.restored(reference, here.attributes.get(key, ABSENT), inside(name, key))
            for key, reference in record.get("attributes", {}).items()
        }
        new = [*keys, *items, *attributes, *attributes.values()]
        old = [*here.keys, *here.items, *here.attributes, *here.attributes.values()]
        holds_itself = self._unfinished.pop(place, False)
        if reusable and type(present) is kind and not holds_itself and _all_identical(new, old):
            return present
        if is_frozen:
            made = self._made.get(place) or base.__new__(kind, items)  # It may have been met inside itself.
            self.records.weigh(made)
        elif issubclass(base, dict):
            for key, item in zip(keys, items, strict=True):
                base.__setitem__(made, key, item)
        elif items:
            (list.extend if base is list else set.update)(made, items)
        if attributes:
            set_attributes(made, attributes)
        return made

    def _items(self, record: Record, field: str, olds: list[Any], name_of: Callable[[int], str]) -> list[Any]:
        references = record.get(field, [])
        if isinstance(references, dict):
            return self.records.unpacked(references)
        return [
            self.restored(reference, olds[i] if i < len(olds) else ABSENT, name_of(i))
            for i, reference in enumerate(references)
        ]

    def _class(self, record: Record, present: Any, name: str) -> type:
        """A file cannot choose just any class: it is built in, or the instance holds or mentions it."""
        if "from" in record:
            return built_in(record)
        if type(present).__name__ == record["type"]:
            return type(present)
        if len(found := visible_classes(record["type"], self.held_code)) == 1:
            return found.pop()
        raise NotRestorable(name, in_words(record), words_for(present), code=record["type"])


def _all_identical(new: list[Any], old: list[Any]) -> bool:
    return len(new) == len(old) and all(map(identical, new, old))


def _has_class_default(module: nn.Module, key: str) -> bool:
    return hasattr(type(module), key) and not inspect.isdatadescriptor(getattr(type(module), key))


def _declares(kind: type, key: str) -> bool:
    constructors = [vars(base)["__init__"] for base in kind.__mro__[:-1] if "__init__" in vars(base)]
    return hasattr(kind, key) or any(key in inspect.signature(init).parameters for init in constructors)


def _is_parameter(item: Any) -> bool:
    return isinstance(item, Value) and item.op is None and item.requires_grad


def _is_built_in(module: nn.Module) -> bool:
    return "from" in class_details(type(module))


def _is_tool(item: Any) -> bool:
    return type(item) not in ATOMS and taken_apart(item).kind in ("tool", "resource")


def _set_value(value: Value, numbers: Any, grad: Any, trained: bool, label: str | None) -> None:
    assign(value, numbers)
    value.grad, value.requires_grad, value.name = grad, trained, label
