"""A file holds no code. This is how it recognises functions and classes, and what a model's code reads."""

import dis
import hashlib
import importlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from ... import nn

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
    if is_ours(function):
        return details
    details |= {"python": sys.implementation.cache_tag, "steps": _digest(_steps(function.__code__))}
    if "<" in function.__code__.co_qualname:  # A lambda or an inner function: many may share its name.
        try:
            lines = inspect.getsource(function.__code__).split()
        except (OSError, SyntaxError):
            lines = None
        details["text"] = lines and _digest([lines, sorted(function.__code__.co_names)])
    return details


def same_code(saved: dict[str, Any], present: dict[str, Any]) -> bool:
    """Whether two records stand for one function or class. A named one may be edited, or else moved."""
    if (saved["name"], saved["type"]) != (present["name"], present["type"]):
        return False
    if "steps" in saved and saved["steps"] == present.get("steps"):
        return True
    if "text" in saved or "text" in present:  # Each version of Python compiles it to other steps.
        other_python = saved.get("python") != present.get("python")
        return other_python and saved.get("text") is not None and saved["text"] == present.get("text")
    return saved.get("module") == present.get("module") or ("steps" not in saved and "steps" not in present)


def _digest(items: Iterable[Any]) -> str:
    return hashlib.sha256(ascii(list(items)).encode()).hexdigest()[:16]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)
        else:
            yield instruction


def _steps(code: CodeType) -> Iterator[tuple[str, Any]]:
    """What a function does, less the details of calls that differ between a script and a notebook."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
    for step in steps:
        argument = step.argval
        if step.opcode in dis.hasjrel:
            argument = sum(other.offset < argument for other in steps)
        elif isinstance(argument, CodeType):
            argument = list(_steps(argument))
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        yield step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument


class Usage:
    """What some classes and functions mention, along with the global functions that they call."""

    def __init__(self, code: Iterable[Any]) -> None:
        self.classes: dict[str, type] = {}
        self.constructed: set[str] = set()  # the attributes that an __init__ sets
        self._read: set[str] = set()
        self._reads_any = False
        self._seen: set[Any] = set()
        for item in code:
            if isinstance(item, type):
                self._add_class(item)
            else:
                self._add_function(item, is_models_own=True)

    def reads(self, attribute: str) -> bool:
        return self._reads_any or attribute in self._read

    def _add_class(self, kind: type) -> None:
        self.classes.setdefault(kind.__name__, kind)
        for base in set(kind.__mro__) - self._seen - {nn.Module}:
            self._seen.add(base)
            for member in vars(base).values():
                # Properties, static methods and decorators keep the function in one of these.
                inner = (getattr(member, name, None) for name in ("fget", "func", "__wrapped__"))
                for function in (member, *inner):
                    self._add_function(function, is_models_own=issubclass(kind, nn.Module))

    def _add_function(self, function: Any, is_models_own: bool) -> None:
        if not isinstance(function, FunctionType) or function in self._seen:
            return
        self._seen.add(function)
        steps = list(_instructions(function.__code__))
        if function.__name__ == "__init__":
            self.constructed |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
        self._read |= {
            step.argval
            for step in steps
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST") and isinstance(step.argval, str)
        }
        if is_ours(function):
            return
        names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")}
        self._reads_any |= is_models_own and _computes_names(steps)
        named = [function.__globals__.get(name) for name in names]
        named += closed_over(function)
        named += [vars(module).get(name) for module in filter(inspect.ismodule, named) for name in names]
        for item in named:
            if isinstance(item, type) and is_models_own:
                self.classes.setdefault(item.__name__, item)
            elif is_models_own or _beside(item, function):
                self._add_function(item, is_models_own and _beside(item, function))


def _computes_names(steps: list[dis.Instruction]) -> bool:
    """Whether code may read an attribute without spelling it out, as `getattr(self, name)` does."""
    for i, step in enumerate(steps):
        if step.argval in ("vars", "__dict__", "__getattribute__"):
            return True
        if step.argval == "getattr":
            name, after = [*(later.opname for later in steps[i + 2 : i + 4]), "", ""][:2]
            if name != "LOAD_CONST" or after not in ("LOAD_CONST", "PRECALL", "CALL"):
                return True
    return False


def _beside(item: Any, function: FunctionType) -> bool:
    return isinstance(item, FunctionType) and item.__globals__ is function.__globals__


def closed_over(function: FunctionType) -> list[Any]:
    contents = []
    for cell in function.__closure__ or ():
        try:
            contents.append(cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            contents.append(None)
    return contents
