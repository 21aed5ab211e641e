"""`jit`: a function of arrays and Values, run as machine code."""

import copy
import functools
import sys
import threading
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any

import numpy as np

from ..autograd import Value
from ..autograd.convert import FLOATS, as_numbers
from ..autograd.mode import mode
from ..autograd.trees import flatten
from ..graph.surroundings import Surroundings
from .machine import CACHED_PROGRAMS
from .version import ARRAYS, Version

PLAIN = {np.ndarray, np.float64, float}


def jit(f: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function of arrays, and of lists, tuples and dicts of them. It returns arrays.

    ```
    slope = jit(grad(lambda x: np.tanh(x).sum()))
    ```

    `f` is traced on stand-ins, and again only for new shapes or dtypes, or when something that it reaches
    has changed. Integers, text and other objects are settings: each new one is traced anew. The Values
    that it closes over are read at every call, and those that it sets are updated, so it may be a whole
    training step. It may not branch on its numbers, and its other side effects happen only while tracing.
    Where a gradient must pass through the call, `f` runs as plain Python. Needs the `fast` extra.
    """
    if not callable(f):
        raise TypeError(f"jit needs a function, not {f!r}.")
    return Compiled(f)


class Compiled:
    """A function's compiled versions, all dropped when something that it reaches changes."""

    def __init__(self, f: Callable[..., Any]) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f = f
        self._versions: dict[Any, list[Version]] = {}
        self._surroundings = Surroundings()
        self._lock = threading.RLock()  # A version has one block of memory.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        observer = mode.observer
        if observer.tracing or (mode.recording and (mode.differentiating or mode.fitting or observer.scope)):
            return self._f(*args, **kwargs)
        leaves: Any = args
        nesting = None
        if kwargs or not PLAIN.issuperset(map(type, args)):
            leaves, nesting = flatten((args, kwargs))
            if mode.recording and any(isinstance(x, Value) and x.requires_grad for x in leaves):
                return self._f(*args, **kwargs)
        number = np.float32 if float in map(type, leaves) and _all_float32(leaves) else np.float64
        items = [x if type(x) is np.ndarray and x.dtype in FLOATS else _prepared(x, number) for x in leaves]
        key = (nesting, *[(type(x), x.shape, x.dtype) if isinstance(x, ARRAYS) else _key(x) for x in items])
        with self._lock:
            if self._surroundings.changed():
                self._versions.clear()
            for version in self._versions.get(key, ()):
                if version.load_state():
                    break
            else:
                version = self._add(key, Version(self._f, items, nesting))
            result = version(items)
            if version.ran_python:
                self._watch(version)
            return result

    def _add(self, key: Any, version: Version) -> Version:
        if version.changed_its_surroundings:
            self._versions.clear()
        self._versions[key] = [version, *self._versions.get(key, ())][:CACHED_PROGRAMS]
        if len(self._versions) > CACHED_PROGRAMS:
            del self._versions[next(iter(self._versions))]
        return version

    def _watch(self, latest: Version) -> None:
        """The function's own side effects, such as counting its calls, are no reason to trace it again."""
        latest.ran_python = False
        settings = [tuple(version.settings) for versions in self._versions.values() for version in versions]
        self._surroundings = Surroundings(self._f, *settings)

    def __reaches__(self) -> list[Any]:
        return [self._f]

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return self if owner is None else MethodType(self, owner)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiled":
        return Compiled(copy.deepcopy(self._f, memo))  # A copied model's method must be the copy's.

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        is_decorated = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_decorated else (Compiled, (self._f,))

    def __repr__(self) -> str:
        return f"jit({self._f!r})"


def _prepared(x: Any, number: type) -> Any:
    """An argument as an array or Value to trace, or unchanged if it is a setting."""
    if type(x) is float:
        return number(x)  # As in NumPy, it does not widen float32.
    if not isinstance(x, Value) and (isinstance(x, list | complex) or hasattr(x, "__array__")):
        array = as_numbers(x, "An argument of a compiled function")
        return array.astype(float) if array.dtype.kind == "f" and array.dtype not in FLOATS else array
    return x


def _all_float32(arguments: Any) -> bool:
    return {x.dtype.char for x in arguments if isinstance(x, ARRAYS)} & {"f", "d"} == {"f"}


def _key(setting: Any) -> Any:
    # Its version keeps an unhashable setting alive, and its contents are watched.
    return type(setting), setting if isinstance(setting, Hashable) else id(setting)
