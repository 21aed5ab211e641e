"""Any object, taken apart one level. Saving writes the pieces down; loading compares and replaces them."""

import copyreg
import enum
import gc
import logging
import weakref
from collections import OrderedDict, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from .. import nn
from ..autograd import Op, Value
from ..autograd.value import raw
from ..optim.optimizer import Optimizer
from .code import class_details, closed_over, function_details, is_ours
from .plain_data import form_of

ATOMS = (type(None), bool, int, float, str)  # JSON holds these as they are.
ARRAY_KINDS = "biufcmMSU"
# An instance of one of these, or of a subclass written in Python, is its items and its attributes.
CONTAINERS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (OrderedDict, defaultdict, dict, list, tuple, set, frozenset, SimpleNamespace, object)
}
HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8  # A class written in Python has the first flag and not the second.


@dataclass
class Pieces:
    kind: str
    details: dict[str, Any] = field(default_factory=dict)
    items: list[Any] = field(default_factory=list)
    keys: list[Any] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    array: Any = None


def taken_apart(item: Any) -> Pieces:
    kind = type(item)
    if isinstance(item, Value):
        return _value(item)
    if isinstance(item, nn.Module):
        return Pieces("Module", class_details(kind), attributes=attributes_of(item))
    if kind in (np.ndarray, np.memmap) and item.dtype.kind in ARRAY_KINDS:
        return Pieces("array", array=item)
    if form := form_of(item):
        return Pieces(form[0], items=form[1])
    if isinstance(item, enum.Enum):
        return Pieces("enum", class_details(kind) | {"name": item.name})
    if isinstance(item, logging.Logger | Optimizer):  # Neither has a say in a prediction.
        return Pieces("tool", {"type": kind.__name__})
    return _code(item) or _container(item) or _foreign(item)


def _value(value: Value) -> Pieces:
    details: dict[str, Any] = {"shape": list(value.shape)}
    details |= {"trained": bool(value.requires_grad)} if value.op is None else {}
    details |= {} if value.name is None else {"label": value.name}
    return Pieces("Value", details, attributes=dict(getattr(value, "__dict__", {})), array=raw(value))


def _code(item: Any) -> Pieces | None:
    details: dict[str, Any] = {"type": type(item).__name__}
    if is_ours(item) and hasattr(item, "__wrapped__"):  # bp.jit: all else in it is a cache
        return Pieces("code", {"type": "jit", "name": getattr(item, "__name__", "jit")}, [item.__wrapped__])
    if isinstance(item, FunctionType):
        held = [item.__defaults__, item.__kwdefaults__, *closed_over(item)]
        return Pieces("code", details | function_details(item), held)
    if isinstance(item, type | ModuleType):
        return Pieces("code", details | {"name": item.__name__})
    if isinstance(item, Op):
        return Pieces("code", details | {"name": item.name}, [item.forward])
    return None


def _container(item: Any) -> Pieces | None:
    kind = type(item)
    base = next(base for base in CONTAINERS.values() if issubclass(kind, base))
    if kind is not base and not can_be_blank(kind, base):
        return None
    pieces = Pieces(base.__name__, {} if kind is base else class_details(kind))
    if issubclass(base, dict):
        pieces.keys, pieces.items = list(base.keys(item)), list(base.values(item))
    elif base in (list, tuple):
        pieces.items = list(base.__iter__(item))
    elif base in (set, frozenset):
        pieces.items = sorted(item, key=repr)
    pieces.attributes = attributes_of(item)
    return pieces


def can_be_blank(kind: type, base: Any) -> bool:
    """Whether an instance can be made, and dropped again, without running any of its class's code."""
    added = [cls for cls in kind.__mro__ if cls not in base.__mro__]
    if not issubclass(kind, base) or hasattr(kind, "__del__"):
        return False
    if not all(cls.__flags__ & (HEAP_TYPE | IMMUTABLE_TYPE) == HEAP_TYPE for cls in added):
        return False
    try:
        base.__new__(kind)  # Python refuses this if compiled code keeps more state in the object.
    except TypeError:
        return False
    return True


def _foreign(item: Any) -> Pieces:
    """An object that cannot be rebuilt, as the state that it would be pickled with."""
    details = {"type": type(item).__name__}
    if isinstance(item, weakref.ref):
        return Pieces("foreign", details, [item()])
    try:
        reducer = copyreg.dispatch_table.get(type(item))
        reduced: Any = reducer(item) if reducer else item.__reduce_ex__(4)
        if isinstance(reduced, str):  # a ufunc, or another function that goes by its name
            return Pieces("code", details | {"name": reduced})
        return Pieces("foreign", details, [*reduced[1:3], *(list(more or ()) for more in reduced[3:5])])
    except Exception:  # Each class refuses in its own way.
        if hasattr(type(item), "__exit__"):  # a lock, an open file, a connection
            return Pieces("resource", details)
        held = [inner for inner in gc.get_referents(item) if inner is not type(item)]
        if type(item).__module__ == "builtins" and held:  # such as a read-only view of a dict
            return Pieces("foreign", details, held)
        return Pieces("unknown", details)


def _slots(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(kind.__mro__)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and name not in ("__dict__", "__weakref__")
    }


def attributes_of(item: Any) -> dict[str, Any]:
    if type(item) in (dict, list, tuple):
        return {}
    attributes = dict(getattr(item, "__dict__", {}))
    for name, slot in _slots(type(item)).items():
        with suppress(AttributeError):
            attributes[name] = slot.__get__(item)
    return attributes


def set_attributes(item: Any, attributes: dict[str, Any]) -> None:
    """Make these an object's only attributes, without running its `__setattr__` or its properties."""
    slots = _slots(type(item))
    for name, slot in slots.items():
        if name in attributes:
            slot.__set__(item, attributes[name])
        else:
            with suppress(AttributeError):
                slot.__delete__(item)
    if hasattr(item, "__dict__"):
        vars(item).clear()
        vars(item).update({name: inner for name, inner in attributes.items() if name not in slots})
