"""Loads format 2: walks a file's records beside the objects that an instance holds in the same places.

Modules and Values are filled in place, once everything is known to fit. No other object is changed, since
another model may share it: one that equals the saved object stays, and one that differs is replaced.

Throughout, `current` is what the instance holds at a place, or `MISSING`; `name` is the place's dotted name.
"""

import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from .. import nn
from ..autograd import Value
from ..autograd.base.convert import FLOATS
from ..autograd.internals.storage import array_of, assign
from ..autograd.value import leaf
from ..nn.compiled import CompiledModule
from ..nn.module import is_parameter
from .archive import Record, dotted, named_parts
from .mismatch import MISSING, Mismatch, NotRestorable, describe, describe_record, mismatch
from .objects import (
    CONTAINERS,
    PRIMITIVES,
    Contents,
    attributes_of,
    built_in_class,
    can_create_empty,
    class_in_scope,
    contents_of,
    is_built_in,
    set_attributes,
)
from .plain_data import CONSTRUCTORS
from .records import RecordReader, RecordWriter, Reference

# Two equal objects of these kinds must stay two objects, since either may change later.
_MUTABLE = {*CONTAINERS, "array", "deque", "Generator", "RandomState", "Random"} - {"tuple", "frozenset"}
# `Module.parameters` searches these, so the Modules and Values in them are part of the architecture.
_SEARCHED = {"list", "tuple", "dict", "OrderedDict", "defaultdict"}
_RESOURCES = ("tool", "resource")  # loggers, optimisers, locks and open files: the instance keeps its own


class Restorer:
    """Plans the changes that turn `instance`, or nothing, into the saved model, and then applies them."""

    def __init__(self, records: RecordReader, instance: nn.Module | None, keep: Collection[str]) -> None:
        self.kept: set[str] = set()  # the names in `keep` that were met
        self.left_out: list[str] = []  # attributes that only the file has, and that it cannot rebuild
        self.not_in_file: list[str] = []  # attributes that only the instance has
        self._records, self._instance, self._keep = records, instance, keep
        self._parts = {} if instance is None else named_parts(instance)
        self._restored: dict[int, Any] = {}  # the object for each record met, by the record's index
        self._reused: dict[int, tuple[str, Any]] = {}  # the instance's objects that stand for a record, by id
        self._unfinished: dict[int, bool] = {}  # containers being filled, and whether each holds itself
        self._modules: list[tuple[Record, nn.Module, Any, str]] = []  # arguments for `_fill_module`
        self._changes: list[tuple[Callable[[], None], Callable[[], None]]] = []  # how to apply and undo each
        self._may_add_parts = True  # whether the current place may gain Modules and parameters

    def plan(self, reference: Reference) -> nn.Module:
        """The model that `apply` will complete. Nothing is changed yet."""
        if self._records.kind(reference) != "Module":
            raise TypeError("it holds no Module")
        model = self.restore(reference, MISSING if self._instance is None else self._instance, "")
        for arguments in self._modules:  # Filling one appends those inside it.
            self._fill_module(*arguments)
        for name, part in self._parts.items():
            is_kept = any(f"{name}.".startswith(f"{kept}.") for kept in self.kept)
            if is_parameter(part) and id(part) not in self._reused and not is_kept:
                raise Mismatch(name, "missing", describe(part))
        return model

    def apply(self) -> None:
        for apply, _ in self._changes:
            apply()

    def undo(self) -> None:
        for _, undo in reversed(self._changes):
            undo()

    def restore(self, reference: Reference, current: Any, name: str) -> Any:
        """The object for a place where the file has `reference` and the instance has `current`."""
        if name in self._keep and current is not MISSING:
            self.kept.add(name)
            return current
        if type(reference) in PRIMITIVES:
            return reference
        record, index = self._records.record(reference), reference[0]
        if isinstance(current, CompiledModule):
            if record["kind"] == "code" and record["type"] == "jit":  # as 0.2.0 wrote it
                (reference,) = record["items"]
            module = self.restore(reference, current.__wrapped__, name)
            return current if module is current.__wrapped__ else module
        if index in self._restored:
            return self._shared(index, current, name)

        kind, contents = record["kind"], _contents_or_missing(current)
        if contents.kind != kind:
            if is_parameter(current) or (contents.kind == "Module" and not self._may_add_parts):
                raise mismatch(record, current, name)
            contents = Contents("missing")
        result: Any
        if kind == "Module":
            result = self._module(record, current, name)
        elif kind == "Value":
            result = self._value(record, current, name)
        elif kind in _SEARCHED:
            result = self._container(record, index, current, contents, name)
        else:  # Whatever lies inside is no part of the architecture, and `keep` can excuse it.
            may_add_parts, self._may_add_parts = self._may_add_parts, True
            try:
                result = self._data(record, index, current, contents, name)
            except Mismatch as error:
                raise NotRestorable(error.name, error.saved, error.current, error.needs) from None
            self._may_add_parts = may_add_parts
        if result is current:
            self._reused[id(current)] = name, current
        self._restored[index] = result
        return result

    def _shared(self, index: int, current: Any, name: str) -> Any:
        """The object for a record that was met before."""
        result = self._restored[index]
        if is_parameter(current) and current is not result:
            first_name, _ = self._reused.get(id(result), ("another", None))
            raise Mismatch(name, f"tied to {first_name}", "a Value of its own")
        if index in self._unfinished:
            self._unfinished[index] = True
        return result

    # Modules and Values

    def _module(self, record: Record, current: Any, name: str) -> nn.Module:
        if isinstance(current, nn.Module):
            same_origin = ("from" in record) == is_built_in(type(current))
            if not same_origin or describe_record(record) != describe(current):
                raise mismatch(record, current, name)
            module = object.__new__(type(current)) if id(current) in self._reused else current
        elif not self._may_add_parts:
            raise mismatch(record, current, name)
        elif "from" in record:
            module, current = object.__new__(built_in_class(record)), MISSING
            if not isinstance(module, nn.Module):
                raise TypeError(f"{record['type']} is no Module")
        else:
            raise mismatch(record, current, name, needs=record["type"])
        self._modules.append((record, module, current, name))
        return module

    def _fill_module(self, record: Record, module: nn.Module, current: Any, prefix: str) -> None:
        saved = record["attributes"]
        before = {} if current is MISSING else attributes_of(current)
        after = dict(before)
        for key in before | saved:
            old, name = before.get(key, MISSING), dotted(prefix, key)
            if name in self._keep:
                self.kept.add(name)
            elif key in saved:
                is_placeholder = type(old) in PRIMITIVES and not is_built_in(type(module))
                self._may_add_parts = current is MISSING or is_placeholder
                new = self._attribute(saved[key], old, module, prefix, key)
                if new is not MISSING:
                    after[key] = new
            elif _has_default(type(module), key):
                del after[key]  # The attribute goes back to the default, which the saved model used.
            elif isinstance(old, nn.Module) or is_parameter(old):
                raise Mismatch(name, "missing", describe(old))
            elif not _is_resource(old):
                self.not_in_file.append(name)
        apply, undo = partial(set_attributes, module, after), partial(set_attributes, module, before)
        self._changes.append((apply, undo))

    def _attribute(self, reference: Reference, current: Any, module: nn.Module, prefix: str, key: str) -> Any:
        """A Module's attribute, or `MISSING` if it is an extra that has to be left out."""
        if self._records.kind(reference) == "tool" or (reference is None and _is_resource(current)):
            return current
        name = dotted(prefix, key)
        if key == "layers" and isinstance(module, nn.Sequential):
            name = prefix  # Its layers are named "0", not "layers.0".
        n_restored, n_reused = len(self._restored), len(self._reused)
        n_modules, n_changes = len(self._modules), len(self._changes)
        try:
            return self.restore(reference, current, name)
        except NotRestorable:
            if current is not MISSING or _declares(type(module), key):
                raise
        # Drop the part of the plan that was made for this attribute.
        while len(self._restored) > n_restored:
            self._restored.popitem()
        while len(self._reused) > n_reused:
            self._reused.popitem()
        del self._modules[n_modules:], self._changes[n_changes:]
        self._unfinished.clear()
        self.left_out.append(dotted(prefix, key))
        return MISSING

    def _value(self, record: Record, current: Any, name: str) -> Value:
        data = self._records.value_data(record)
        is_leaf = "trained" in record
        if isinstance(current, Value):
            if is_parameter(current) and id(current) in self._reused:
                first_name, _ = self._reused[id(current)]
                raise Mismatch(name, "a Value of its own", f"tied to {first_name}")
            if current.shape == data.shape:
                # A Value that a call of the model computed is a result, which the caller may still hold.
                may_overwrite = current.op is None or (current.scope is None and not is_leaf)
                if may_overwrite and id(current) not in self._reused:
                    self._fill_value(record, current, data, name)
                    return current
            elif is_parameter(current) or (is_leaf and current.op is None and current.ndim > 0):
                raise mismatch(record, current, name)  # Only a scalar buffer can be a placeholder.
        elif record.get("trained") and not self._may_add_parts:
            raise mismatch(record, current, name)
        value = leaf(data, record.get("trained", False))
        value._is_parameter = is_leaf and was_parameter(record, current, name)
        if not is_leaf and data.dtype in FLOATS:
            value = value.detach()  # A leaf would become part of the `state_dict`.
        value.name = record.get("label")
        return value

    def _fill_value(self, record: Record, value: Value, data: np.ndarray, name: str) -> None:
        for key, reference in record.get("attributes", {}).items():  # those of a subclass of Value
            old = getattr(value, "__dict__", {}).get(key, MISSING)
            new = self.restore(reference, old, dotted(name, key))
            if not _identical(new, old):
                raise NotRestorable(dotted(name, key), describe(new), describe(old))
        requires_grad = record.get("trained", value.requires_grad)
        flags = Flags(requires_grad, was_parameter(record, value, name), record.get("label"))
        old_flags = Flags(value.requires_grad, is_parameter(value), value.name)
        apply = partial(set_value, value, data, None, flags)
        undo = partial(set_value, value, array_of(value), value.grad, old_flags)
        self._changes.append((apply, undo))

    # All other objects. `contents` are those of `current`, if it has the same kind as the record.

    def _data(self, record: Record, index: int, current: Any, contents: Contents, name: str) -> Any:
        kind = record["kind"]
        if kind == "array":
            array = self._records.array(record)
            return current if self._may_reuse(current, contents) and _same_bits(array, current) else array
        if kind in CONTAINERS:
            return self._container(record, index, current, contents, name)
        if kind in CONSTRUCTORS:
            return self._plain_data(record, current, contents, name)
        if kind in ("code", "foreign"):
            return self._matched(record, index, current, contents, name)
        if kind == "enum":
            members = getattr(self._class(record, current, name), "__members__", {})
            if _same_name(record, contents):
                return current
            if record["name"] in members:
                return members[record["name"]]
        elif kind in _RESOURCES:
            if _is_resource(current):
                return current
        elif kind != "unknown":
            raise KeyError(kind)
        raise mismatch(record, current, name)

    def _plain_data(self, record: Record, current: Any, contents: Contents, name: str) -> Any:
        may_reuse = self._may_reuse(current, contents)
        arguments = self._items(record, "items", contents.items, lambda _: name)
        if may_reuse and _all_identical(arguments, contents.items):
            return current
        try:
            return CONSTRUCTORS[record["kind"]](*arguments)
        except (ValueError, TypeError, ImportError) as error:
            saved = f"a {record['kind']} that cannot be rebuilt ({error})"
            raise Mismatch(name, saved, describe(current)) from error

    def _matched(self, record: Record, index: int, current: Any, contents: Contents, name: str) -> Any:
        """The instance's own function or opaque object, which must have the saved name and state."""
        needs = record["name"] if record["kind"] == "code" else None
        if not _same_name(record, contents):
            raise mismatch(record, current, name, needs)
        self._restored[index] = current  # A function may hold itself.
        if "closure" not in record or record["closure"] == contents.fields.get("closure"):
            with suppress(Mismatch):  # The error below names the attribute, not a place inside it.
                items = self._items(record, "items", contents.items, lambda _: name)
                if _all_identical(items, contents.items):
                    return current
        other = "one with other defaults or closure variables" if needs else "another one"
        raise Mismatch(name, describe_record(record), other, needs)

    def _container(self, record: Record, index: int, current: Any, contents: Contents, name: str) -> Any:
        base = cls = CONTAINERS[record["kind"]]
        if "type" in record:
            cls = self._class(record, current, name)
        if cls is not base and (issubclass(cls, nn.Module | Value) or not can_create_empty(cls, base)):
            raise NotRestorable(name, describe_record(record), describe(current))
        may_reuse = self._may_reuse(current, contents) and type(current) is cls
        is_immutable = base in (tuple, frozenset)
        if not is_immutable:  # Create it first, so that its items can refer to it.
            # Only a built-in class may run its own `__new__`, which can register the object.
            self._restored[index] = cls.__new__(cls) if "from" in record else base.__new__(cls)
            self._unfinished[index] = False

        keys, items, attributes = self._children(record, contents, name)
        new = [*keys, *items, *attributes, *attributes.values()]
        old = [*contents.keys, *contents.items, *contents.attributes, *contents.attributes.values()]
        holds_itself = self._unfinished.pop(index, False)
        if may_reuse and not holds_itself and _all_identical(new, old):
            return current

        result: Any = self._restored.get(index)
        if is_immutable:
            if result is None:  # Otherwise it holds itself, and was created along with its items.
                result = base.__new__(cls, items)
            self._records.check_tuple(result)
        elif issubclass(base, dict):
            for key, item in zip(keys, items, strict=True):
                base.__setitem__(result, key, item)
        elif base is list:
            base.extend(result, items)
        elif items:
            base.update(result, items)
        if attributes:
            set_attributes(result, attributes)
        return result

    def _children(
        self, record: Record, contents: Contents, name: str
    ) -> tuple[list[Any], list[Any], dict[str, Any]]:
        """A container's restored keys, items and attributes."""
        keys = self._items(record, "keys", contents.keys, lambda _: name)
        old_items = contents.items
        if issubclass(CONTAINERS[record["kind"]], dict):
            by_key = dict(zip(contents.keys, contents.items))
            old_items = [by_key.get(key, MISSING) for key in keys]
        items = self._items(record, "items", old_items, lambda i: dotted(name, keys[i] if keys else i))
        for i in range(len(items), len(old_items)):  # The instance's list is longer than the file's.
            if dotted(name, i) in self._keep:
                self.kept.add(dotted(name, i))
                items.append(old_items[i])
            elif callable(old_items[i]):
                raise NotRestorable(dotted(name, i), "missing", describe(old_items[i]))
        attributes = {
            key: self.restore(reference, contents.attributes.get(key, MISSING), dotted(name, key))
            for key, reference in record.get("attributes", {}).items()
        }
        return keys, items, attributes

    def _items(self, record: Record, field: str, old: list[Any], name_of: Callable[[int], str]) -> list[Any]:
        """A record's "keys" or "items", each restored beside the one at the same position in `old`."""
        references = record.get(field, [])
        if isinstance(references, dict):
            return self._records.long_list(references)
        return [
            self.restore(reference, old[i] if i < len(old) else MISSING, name_of(i))
            for i, reference in enumerate(references)
        ]

    def _may_reuse(self, current: Any, contents: Contents) -> bool:
        """Whether the instance's object may stay, should it equal the saved one."""
        return contents.kind != "missing" and not (contents.kind in _MUTABLE and id(current) in self._reused)

    def _class(self, record: Record, current: Any, name: str) -> type:
        """The class that a record names. It must be built in, or in the instance's scope."""
        if "from" in record:
            return built_in_class(record)
        if type(current).__name__ == record["type"]:
            return type(current)
        cls = self._find_class(record["type"])
        if cls is None:
            raise NotRestorable(name, describe_record(record), describe(current), needs=record["type"])
        return cls

    @cached_property
    def _find_class(self) -> Callable[[str], type | None]:
        """Looks for a class by name, once for each name. The instance is searched only if one is needed."""
        if self._instance is None:
            return lambda name: None
        writer = RecordWriter(self._instance)
        writer.add(self._instance)
        return cache(lambda name: class_in_scope(name, writer.code))


class Flags(NamedTuple):
    requires_grad: bool
    is_parameter: bool
    name: str | None


def set_value(value: Value, data: np.ndarray, grad: np.ndarray | None, flags: Flags) -> None:
    assign(value, data)
    value.grad = grad
    value.requires_grad, value._is_parameter, value.name = flags


def was_parameter(record: Record, current: object, name: str) -> bool:
    """Whether a saved Value is a parameter. Files from 0.2.0 and before do not say so of a frozen one."""
    if "parameter" in record or record.get("trained"):
        return bool(record.get("parameter") or record.get("trained"))
    if current is MISSING:  # It is in a built-in layer, and those call their parameters so.
        return name.rpartition(".")[2] in ("weight", "bias")
    return is_parameter(current)


def _contents_or_missing(item: object) -> Contents:
    return Contents("missing") if item is MISSING or type(item) in PRIMITIVES else contents_of(item)


def _is_resource(item: object) -> bool:
    return _contents_or_missing(item).kind in _RESOURCES


def _has_default(cls: type, key: str) -> bool:
    """Whether the class supplies this attribute to an instance that has none. A slot does not."""
    return hasattr(cls, key) and not inspect.isdatadescriptor(getattr(cls, key))


def _declares(cls: type, key: str) -> bool:
    """Whether a class has an attribute or a constructor argument of this name."""
    for base in cls.__mro__:
        init = inspect.unwrap(vars(base).get("__init__", object.__init__))
        if inspect.isfunction(init):
            arguments = inspect.getargs(init.__code__)  # `signature` would evaluate the annotations.
            if key in (*arguments.args, arguments.varargs):
                return True
    return hasattr(cls, key)


# Comparing


def _same_name(record: Record, contents: Contents) -> bool:
    return record["type"] == contents.fields.get("type") and record.get("name") == contents.fields.get("name")


def _identical(new: Any, old: Any) -> bool:
    """Whether two objects are the same one, or scalars with the same type and bits."""
    if new is old:
        return True
    if type(new) is not type(old):
        return False
    if type(new) is float:
        return repr(new) == repr(old)  # Unlike ==, this is right for NaN and -0.0.
    if type(new) in PRIMITIVES:
        return new == old
    return isinstance(new, np.generic) and _same_bits(new, old)


def _all_identical(new: list[Any], old: list[Any]) -> bool:
    return len(new) == len(old) and all(map(_identical, new, old))


def _same_bits(a: np.ndarray | np.generic, b: np.ndarray | np.generic) -> bool:
    return (a.dtype, a.shape, a.flags.fnc) == (b.dtype, b.shape, b.flags.fnc) and a.tobytes() == b.tobytes()
