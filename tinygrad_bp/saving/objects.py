"""Splits any Python object into its kind and the objects directly inside it.

`save` writes these contents down, and `load` compares them with the file. A file holds no code, so a function
or a class is recorded by its name, and a class is found again by its name.
"""

import copyreg
import enum
import gc
import importlib
import logging
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from .. import nn
from ..autograd import Op, Value
from ..autograd.internals.storage import array_of
from ..nn.module import is_parameter
from ..optim.optimizer import Optimizer
from .archive import Record
from .plain_data import constructor_call

PRIMITIVES = (type(None), bool, int, float, str)  # JSON holds these as they are.
ARRAY_KINDS = "biufcmMSU"  # the dtypes that `.npy` holds without pickle or fields
# An instance of one of these, or of a subclass written in Python, consists of its items and its attributes.
CONTAINERS: dict[str, Any] = {
    cls.__name__: cls
    for cls in (OrderedDict, defaultdict, dict, list, tuple, set, frozenset, SimpleNamespace, object)
}
_PACKAGE = __name__.partition(".")[0]
# Classes from these modules are "built in": a file may name them, and `load` rebuilds them with no instance.
_BUILT_IN_MODULES = tuple(f"{_PACKAGE}.{name}." for name in ("nn", "sklearn", "train.history"))
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # A class written in Python has the first flag alone.


@dataclass
class Contents:
    """One level of an object. Its `kind` and `fields` go into its record as they are."""

    kind: str
    fields: Record = field(default_factory=dict)
    items: list[Any] = field(default_factory=list)
    keys: list[Any] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    array: np.ndarray | None = None


def contents_of(item: Any) -> Contents:
    cls = type(item)
    if isinstance(item, Value):
        return _value_contents(item)
    if isinstance(item, nn.Module):
        return Contents("Module", _class_fields(cls), attributes=attributes_of(item))
    if cls in (np.ndarray, np.memmap) and item.dtype.kind in ARRAY_KINDS:
        return Contents("array", array=np.asarray(item))
    if call := constructor_call(item):
        constructor, arguments = call
        return Contents(constructor, items=arguments)
    if isinstance(item, enum.Enum):
        return Contents("enum", _class_fields(cls) | {"name": item.name})
    if isinstance(item, logging.Logger | Optimizer):  # Neither affects a prediction.
        return Contents("tool", {"type": cls.__name__})
    return _code_contents(item) or _container_contents(item) or _opaque_contents(item)


def _value_contents(value: Value) -> Contents:
    fields: Record = {"shape": list(value.shape)}
    if value.op is None:
        fields["trained"] = bool(value.requires_grad)
        fields["parameter"] = bool(is_parameter(value))
    if value.name is not None:
        fields["label"] = value.name
    attributes = dict(getattr(value, "__dict__", {}))
    return Contents("Value", fields, attributes=attributes, array=np.asarray(array_of(value)))


def _code_contents(item: Any) -> Contents | None:
    """A function, class, module or op: its name, and as items the state that it holds."""
    fields: Record = {"type": type(item).__name__}
    if _is_ours(item) and hasattr(item, "__wrapped__"):  # such as jit(f), in which all but f is a cache
        return Contents("code", {"type": "jit", "name": getattr(item, "__name__", "jit")}, [item.__wrapped__])
    if isinstance(item, FunctionType):
        fields |= {"name": item.__name__, "module": item.__module__}
        if item.__closure__ and not _is_ours(item):
            # Cells are sorted by name, so a renamed variable could be given another one's weights.
            fields["closure"] = list(item.__code__.co_freevars)
        return Contents("code", fields, [item.__defaults__, item.__kwdefaults__, *_closure_values(item)])
    if isinstance(item, type | ModuleType):
        return Contents("code", fields | {"name": item.__name__})
    if isinstance(item, Op):
        return Contents("code", fields | {"name": item.name}, [item.forward])
    return None


def _container_contents(item: Any) -> Contents | None:
    cls = type(item)
    base = next(base for base in CONTAINERS.values() if issubclass(cls, base))
    contents = Contents(base.__name__)
    if cls is not base:
        if not can_create_empty(cls, base):
            return None
        contents.fields = _class_fields(cls)
    if issubclass(base, dict):
        contents.keys, contents.items = list(base.keys(item)), list(base.values(item))
    elif base in (list, tuple):
        contents.items = list(base.__iter__(item))
    elif base in (set, frozenset):
        contents.items = sorted(item, key=repr)
    contents.attributes = attributes_of(item)
    return contents


def _opaque_contents(item: Any) -> Contents:
    """An object that cannot be rebuilt. Its items, the state that pickle would take, serve to compare it."""
    cls = type(item)
    fields = {"type": cls.__name__}
    if isinstance(item, weakref.ref):
        return Contents("foreign", fields, [item()])
    try:
        reducer = copyreg.dispatch_table.get(cls)
        reduced: Any = reducer(item) if reducer else item.__reduce_ex__(4)
        if isinstance(reduced, str):  # a ufunc, or another function that is pickled by name
            return Contents("code", fields | {"name": reduced})
        arguments_and_state = reduced[1:3]
        list_and_dict_items = [list(iterator or ()) for iterator in reduced[3:5]]
        return Contents("foreign", fields, [*arguments_and_state, *list_and_dict_items])
    except Exception:  # Each class refuses to be pickled in its own way.
        if hasattr(cls, "__exit__"):  # a lock, an open file, a connection
            return Contents("resource", fields)
        referents = [inner for inner in gc.get_referents(item) if inner is not cls]
        if cls.__module__ == "builtins" and referents:  # such as a read-only view of a dict
            return Contents("foreign", fields, referents)
        return Contents("unknown", fields)


def _is_ours(item: object) -> bool:
    """Whether this package defines a function, or an object's class."""
    module = item.__globals__.get("__name__") if isinstance(item, FunctionType) else type(item).__module__
    return str(module).partition(".")[0] == _PACKAGE


def _closure_values(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            values.append(None)
    return values


# Attributes


def attributes_of(item: object) -> dict[str, Any]:
    """An object's attributes, from its `__dict__` and its slots."""
    cls: type = type(item)
    if cls in (dict, list, tuple):
        return {}
    attributes = dict(getattr(item, "__dict__", {}))
    for name, slot in _slots(cls).items():
        with suppress(AttributeError):
            attributes[name] = slot.__get__(item)
    return attributes


def set_attributes(item: object, attributes: dict[str, Any]) -> None:
    """Make these an object's only attributes, without running its `__setattr__` or its properties."""
    cls: type = type(item)
    slots = _slots(cls)
    for name, slot in slots.items():
        if name in attributes:
            slot.__set__(item, attributes[name])
        else:
            with suppress(AttributeError):
                slot.__delete__(item)
    if hasattr(item, "__dict__"):
        vars(item).clear()
        vars(item).update({name: inner for name, inner in attributes.items() if name not in slots})


@lru_cache
def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and name not in ("__dict__", "__weakref__")
    }


# Classes


def _class_fields(cls: type) -> Record:
    """A class's name and, if it is built in, the module to import it from."""
    if getattr(nn, cls.__name__, None) is cls:
        return {"type": cls.__name__, "from": nn.__name__}
    if f"{cls.__module__}.".startswith(_BUILT_IN_MODULES):
        return {"type": cls.__name__, "from": cls.__module__}
    return {"type": cls.__name__}


def is_built_in(cls: type) -> bool:
    return "from" in _class_fields(cls)


def built_in_class(record: Record) -> type:
    """The built-in class that a record names. Any other name is a `KeyError`, and is not imported."""
    if not f"{record['from']}.".startswith(_BUILT_IN_MODULES):
        raise KeyError(record["from"])
    cls = getattr(importlib.import_module(record["from"]), record["type"])
    if not is_built_in(cls):
        raise KeyError(record["type"])
    return cls


def class_in_scope(name: str, code: list[Any]) -> type | None:
    """The class called `name`, as seen from the classes and functions in `code`, unless it is ambiguous.

    The scopes are `code` itself, then its functions' globals and closures, then the modules among those.
    """
    variables: list[Any] = []
    for function in _functions_and_methods(code):
        if not _is_ours(function):
            variables += [*function.__globals__.values(), *_closure_values(function)]
    # These may be anything, and `isinstance` would run the code of a proxy object.
    modules = {item for item in variables if issubclass(type(item), ModuleType)}
    imported = [item for module in modules for item in vars(module).values()]
    for scope in (code, variables, imported):
        found = {item for item in scope if issubclass(type(item), type) and item.__name__ == name}
        if found:
            return found.pop() if len(found) == 1 else None
    return None


def _functions_and_methods(code: list[object]) -> Iterator[FunctionType]:
    """The functions in `code`, and the methods of the Module classes in it."""
    candidates = list(code)
    modules = [item for item in code if isinstance(item, type) and issubclass(item, nn.Module)]
    for cls in {base for module in modules for base in module.__mro__}:
        for member in vars(cls).values():
            # Properties, static methods and decorators keep the function in one of these.
            candidates += [member, *(getattr(member, key, None) for key in ("fget", "func", "__wrapped__"))]
    return (item for item in candidates if isinstance(item, FunctionType))


def can_create_empty(cls: type, base: Any) -> bool:
    """Whether `base.__new__(cls)` gives a whole object, which runs none of its class's code when dropped."""
    if not issubclass(cls, base) or hasattr(cls, "__del__"):
        return False
    for parent in set(cls.__mro__) - set(base.__mro__):
        if parent.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
            return False
    try:
        base.__new__(cls)  # Python refuses this if compiled code keeps more state in the object.
    except TypeError:
        return False
    return True
