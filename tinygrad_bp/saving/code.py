"""A file holds no code. This is how it names functions and classes, and finds a class by its name."""

import importlib
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from .. import nn

PACKAGE = __name__.partition(".")[0]
# Classes defined here are rebuilt from their attributes, so none of them needs a word in this package.
REBUILT = tuple(f"{PACKAGE}.{name}." for name in ("nn", "sklearn", "train.history"))


def is_ours(item: Any) -> bool:
    """Whether this package defines a function, or an object's class."""
    home = item.__globals__.get("__name__") if isinstance(item, FunctionType) else type(item).__module__
    return str(home).partition(".")[0] == PACKAGE


def class_details(kind: type) -> dict[str, Any]:
    """A class's name and, if it is built in, the module to take it from."""
    if getattr(nn, kind.__name__, None) is kind:
        return {"type": kind.__name__, "from": nn.__name__}
    if f"{kind.__module__}.".startswith(REBUILT):
        return {"type": kind.__name__, "from": kind.__module__}
    return {"type": kind.__name__}


def built_in(record: dict[str, Any]) -> type:
    """The class that `class_details` described."""
    if not f"{record['from']}.".startswith(REBUILT):
        raise KeyError(record["from"])
    kind = getattr(importlib.import_module(record["from"]), record["type"])
    if "from" not in class_details(kind):
        raise KeyError(record["type"])
    return kind


def function_details(function: FunctionType) -> dict[str, Any]:
    details: dict[str, Any] = {"name": function.__name__, "module": function.__module__}
    if function.__closure__ and not is_ours(function):
        details["closure"] = list(function.__code__.co_freevars)
    return details


def visible_classes(name: str, held: Iterable[Any]) -> set[type]:
    """The classes called `name` that are nearest to a model which holds these classes and functions."""
    held = list(held)
    variables = []
    for function in _functions_of(held):
        if not is_ours(function):
            variables += [*function.__globals__.values(), *closed_over(function)]
    modules = {item for item in variables if isinstance(item, ModuleType)}
    imported = [item for module in modules for item in vars(module).values()]
    for scope in (held, variables, imported):
        if found := {item for item in scope if isinstance(item, type) and item.__name__ == name}:
            return found
    return set()


def _functions_of(held: Iterable[Any]) -> Iterator[FunctionType]:
    for item in held:
        if isinstance(item, FunctionType):
            yield item
        elif isinstance(item, type) and issubclass(item, nn.Module):
            for member in (member for base in item.__mro__ for member in vars(base).values()):
                inner = (getattr(member, name, None) for name in ("fget", "func", "__wrapped__"))
                yield from (function for function in (member, *inner) if isinstance(function, FunctionType))


def closed_over(function: FunctionType) -> list[Any]:
    contents = []
    for cell in function.__closure__ or ():
        try:
            contents.append(cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            contents.append(None)
    return contents
