"""Notice when something that a compiled function reaches for has changed.

A trace freezes whatever is not a Value: a global rate, a table of data, which layer a model holds.
Looking at those before each call turns a silently stale answer into a new trace.
"""

import functools
import operator
import os
import sys
from collections import deque
from itertools import chain
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from ..autograd import Op, Value
from ..autograd.source import PACKAGE

MOST_WATCHED = 100_000  # objects
PLAIN = (float, int, str, bytes, type(None), Value, BuiltinFunctionType)  # nothing inside to watch
LIBRARIES = (PACKAGE, os.path.dirname(os.__file__), os.path.dirname(np.__path__[0]))

_cell_contents = operator.attrgetter("cell_contents")


class Surroundings:
    """What can be reached from some objects, through closures, globals, attributes and containers."""

    def __init__(self, *roots: Any) -> None:
        self.cells: list[Any] = []
        self.containers: list[Any] = []
        self.keys: list[Any] = []
        self.owners: list[Any] = []
        self.names: list[str] = []
        self.collections: list[Any] = []
        self.frames: list[tuple[Any, Any]] = []  # pandas objects, each with a copy
        self.arrays: list[np.ndarray] = []
        seen: set[int] = set()
        waiting = deque(roots)
        while waiting and len(seen) < MOST_WATCHED:
            item = waiting.popleft()
            if id(item) not in seen and not isinstance(item, PLAIN):
                seen.add(id(item))
                waiting += self._watch(item)
        self.then, self.contents = self._references(), self._contents()

    def _references(self) -> list[Any]:
        return [
            *map(_cell_contents, self.cells),
            *map(operator.getitem, self.containers, self.keys),
            *map(getattr, self.owners, self.names),
            *chain.from_iterable(self.collections),
        ]

    def _contents(self) -> list[Any]:
        return [
            *map(len, self.collections),
            *map(np.ndarray.tobytes, self.arrays),
            *[frame.equals(copy) for frame, copy in self.frames],
        ]

    def changed(self) -> bool:
        try:
            return (
                any(map(operator.is_not, self._references(), self.then)) or self._contents() != self.contents
            )
        except (LookupError, ValueError, AttributeError):  # It was deleted.
            return True

    def _entries(self, container: Any, keys: Any) -> list[Any]:
        self.keys += keys
        self.containers += [container] * len(keys)
        return [container[key] for key in keys]

    def _watch(self, item: Any) -> list[Any]:
        """Watch what one object holds, and return it."""
        if isinstance(item, ModuleType) or (isinstance(item, Op) and item.built_in):
            return []
        if isinstance(item, type):
            return [] if _is_library(item) else [*item.__bases__, *self._entries(vars(item), _members(item))]
        if isinstance(item, np.ndarray):
            self.arrays.append(item)
            return []
        if isinstance(item, tuple):
            return list(item)
        if isinstance(item, list | dict | set | deque):
            self.collections += [item, item.values()] if isinstance(item, dict) else [item]
            return list(item.values() if isinstance(item, dict) else item)
        if isinstance(item, MethodType):
            return [item.__self__, item.__func__]
        if isinstance(item, functools.partial):
            return [item.func, item.args, item.keywords]
        if isinstance(item, FunctionType):
            return self._watch_function(item)
        if type(item).__module__.startswith("pandas") and hasattr(item, "equals"):
            self.frames.append((item, item.copy()))
            return []
        slots = [n for n, slot in vars(type(item)).items() if type(slot) is MemberDescriptorType]
        slots = [] if _is_library(type(item)) else [name for name in slots if hasattr(item, name)]
        self.owners += [item] * len(slots)
        self.names += slots
        return [type(item), *(getattr(item, name) for name in slots), getattr(item, "__dict__", None)]

    def _watch_function(self, function: FunctionType) -> list[Any]:
        cells = [cell for cell in function.__closure__ or () if _is_filled(cell)]
        found = [cell.cell_contents for cell in cells]
        if function.__code__.co_filename.startswith(LIBRARIES):
            return found  # Libraries do not change under us, but may wrap a function that does.
        self.cells += cells
        names = _names(function.__code__)
        found += self._entries(function.__globals__, [*(names & function.__globals__.keys())])
        for module in [item for item in found if isinstance(item, ModuleType) and not _is_library(item)]:
            found += self._entries(vars(module), [*(names & vars(module).keys())])
        return [*found, function.__defaults__, function.__kwdefaults__]


def _members(cls: type) -> list[str]:
    return [name for name in vars(cls) if name == "__call__" or not name.startswith("__")]


def _is_library(item: type | ModuleType) -> bool:
    module = sys.modules.get(item.__module__) if isinstance(item, type) else item
    file = getattr(module, "__file__", None)
    return file.startswith(LIBRARIES) if file else getattr(module, "__name__", "") in sys.builtin_module_names


def _is_filled(cell: Any) -> bool:
    try:
        _cell_contents(cell)
    except ValueError:
        return False
    return True


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    )
