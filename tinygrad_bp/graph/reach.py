"""Everything that a function can reach.

One walk over what the garbage collector sees finds it, with the globals that code on the way names.
"""

import contextlib
import dis
import functools
import gc
import io
import os
import random
import re
import sys
import weakref
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ..autograd import Op, Value
from ..autograd.observer import PACKAGE
from ..autograd.storage import kept_data
from .tracer import Tracer

INSTALLED = os.path.dirname(np.__path__[0]) + os.sep
LIBRARIES = (PACKAGE, INSTALLED, os.path.dirname(os.__file__) + os.sep, "<frozen ")
SCALARS = (float, int, complex, str, bytes, type(None), np.number, np.bool_)
OPAQUE = (CodeType, FrameType, np.dtype, np.ufunc, io.IOBase)  # nothing in them bears on a result
FIXED = (tuple, frozenset, MethodType, BuiltinFunctionType, slice)  # what they hold cannot be swapped


class Reach:
    """What can be reached from some objects, sorted by the ways in which it could change."""

    def __init__(self, *roots: Any) -> None:
        self.holders: list[Any] = []  # whatever can be made to refer to something else
        self.spaces: list[dict[str, Any]] = []  # modules' namespaces, in which one name each is watched
        self.names: list[str] = []
        self.values: list[Value] = []
        self.tracers: list[Tracer] = []
        self.arrays: list[np.ndarray] = []
        self.buffers: list[Any] = []  # other objects whose memory can be written to
        self.generators: list[Any] = []  # of random numbers
        self.iterators: list[Any] = []
        self.foreign: set[int] = set()  # what lies inside other libraries' objects
        self._seen: dict[int, Any] = {}
        self.attributes: set[int] = set()  # the dicts that are an object's attributes
        self._words: set[str] = set()  # every attribute name and text met, which may pick from a module
        self._modules: list[ModuleType] = []
        self._watched: set[tuple[int, str]] = set()
        waiting = list(roots)
        while waiting:
            self._walk(waiting)
            waiting = [x for m in self._modules for x in self._watch(vars(m), self._words & vars(m).keys())]

    def _walk(self, waiting: list[Any]) -> None:
        for item in waiting:
            if type(item) is str:
                self._words.add(item)
            elif id(item) not in self._seen and type(item) is not float:
                self._seen[id(item)] = item
                inside = self._inside(item)
                if id(item) in self.foreign or _file_of(type(item)).startswith(INSTALLED):
                    self.foreign.update(map(id, inside) if not _is_ours(item) else ())
                waiting += inside

    def _inside(self, item: Any) -> list[Any]:
        """Start to watch one object, and return what it leads to."""
        kind = type(item)  # An object may claim another `__class__`.
        if issubclass(kind, Tracer):
            self.tracers.append(item)
        if issubclass(kind, (*SCALARS, *OPAQUE, Tracer)) or _is_bookkeeping(item):
            return []
        if issubclass(kind, Value):
            self.values.append(item)
            self.tracers += [x for x in [kept_data(item)] if type(x) is Tracer]
            return [] if kind is Value else [kind, getattr(item, "__dict__", None)]
        if issubclass(kind, ModuleType):
            self._modules.append(item)
            return []
        if issubclass(kind, type) and _file_of(item).startswith(LIBRARIES):
            return []
        if hasattr(kind, "__reaches__"):
            return list(item.__reaches__())
        if kind is FunctionType:
            return self._inside_function(item)
        if _is_generator(item):
            self.generators.append(item)
        elif issubclass(kind, Iterator):
            self.iterators.append(item)
        return self._inside_object(item)

    def _inside_object(self, item: Any) -> list[Any]:
        more = []
        if type(item).__dictoffset__ and not isinstance(item, type):
            # Asking for the attributes makes their dict, which would otherwise appear later as a change.
            with contextlib.suppress(AttributeError):  # A TypeVar has attributes, but does not show them.
                more.append(attributes := object.__getattribute__(item, "__dict__"))
                self.attributes.add(id(attributes))
        if isinstance(item, np.ndarray):
            self.arrays.append(item)
            return [*more, *item.flat] if item.dtype == object else more
        if isinstance(item, weakref.ref):
            more.append(item())
        with contextlib.suppress(TypeError, ValueError, BufferError), memoryview(item) as view:
            if not view.readonly or isinstance(item, memoryview):
                self.buffers.append(item)
        if type(item) not in FIXED:
            self.holders.append(item)
        return [*gc.get_referents(item), *more, *(item if isinstance(item, dict) else ())]

    def _inside_function(self, function: FunctionType) -> list[Any]:
        code, attributes = function.__code__, function.__dict__
        self.attributes.add(id(attributes))
        if code.co_filename.startswith(LIBRARIES):  # It will not change, but may wrap a function that does.
            return [function.__closure__, *attributes.values()]
        self.holders.append(function)
        names, words, imports = _named_by(code)
        self._words |= words
        found = self._watch(function.__globals__, names) + [sys.modules.get(name) for name in imports]
        return [*found, function.__closure__, function.__defaults__, function.__kwdefaults__, attributes]

    def _watch(self, space: dict[str, Any], names: Any) -> list[Any]:
        new = [name for name in names if (id(space), name) not in self._watched]
        self._watched.update((id(space), name) for name in new)
        self.spaces += [space] * len(new)
        self.names += new
        return [space.get(name) for name in new]


def _file_of(kind: type) -> str:
    module = kind.__dict__.get("__module__") if kind.__flags__ & (1 << 9) else "builtins"  # made in Python?
    if module == "__main__" or not isinstance(module, str):  # A profiler or a REPL may lend it its own file.
        return ""
    if module in sys.builtin_module_names:
        return "<frozen builtins>"
    return getattr(sys.modules.get(module), "__file__", None) or ""


def _is_ours(item: Any) -> bool:
    return _file_of(type(item)).startswith(PACKAGE)


def _is_bookkeeping(item: Any) -> bool:
    """Our own ops, loggers, and lists of weak references, in which pandas notes each view that is taken."""
    if type(item) is list:
        return bool(item) and type(item[0]) is weakref.ref
    if isinstance(item, Op):
        return item.built_in
    return "logging" in sys.modules and isinstance(item, sys.modules["logging"].Logger)


def _is_generator(item: Any) -> bool:
    from_numpy = "numpy.random" in sys.modules and isinstance(item, np.random.BitGenerator)
    return from_numpy or isinstance(item, random.Random)


@functools.lru_cache(4096)
def _named_by(code: CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """The globals that some code uses; its attribute names and texts; and the modules that it imports."""
    steps = list(dis.get_instructions(code))
    names = {step.argval for step in steps if step.opname.endswith(("_GLOBAL", "_NAME"))}
    imports = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    texts = {item for item in code.co_consts if isinstance(item, str)}
    words = texts | {step.argval for step in steps if step.opname.endswith(("_ATTR", "_METHOD", "_FROM"))}
    if names & {"globals", "eval"}:
        names |= {word for text in texts for word in re.findall(r"\w+", text)}
    imports |= {name.partition(".")[0] for name in imports}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names, words, imports = (a | b for a, b in zip((names, words, imports), _named_by(inner)))
    return frozenset(names), frozenset(words), frozenset(imports)
