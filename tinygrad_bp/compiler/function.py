"""`jit`: a function of arrays and Values, run as machine code."""

import copy
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any

import numpy as np

from ..autograd import Value
from ..autograd.convert import FLOATS, as_numbers
from ..autograd.mode import mode, switched
from ..autograd.storage import raw
from ..autograd.trees import flatten, unflatten
from ..graph.surroundings import Surroundings
from .machine import CACHED_PROGRAMS
from .version import ARRAYS, Version, as_given

RESTLESS = 8  # calls in a row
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
        self._changes_in_a_row = self._python_calls_left = 0
        self._lock = threading.RLock()  # A version has one block of memory.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        observer = mode.observer
        if observer.tracing or mode.fitting or (mode.recording and (mode.differentiating or observer.scope)):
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
            if self._python_calls_left:
                self._python_calls_left -= 1
                return _in_python(self._f, items, nesting)
            if self._surroundings.changed():
                self._start_afresh()
            else:
                self._changes_in_a_row = 0
            for version in self._versions.get(key, ()):
                if version.load_state():
                    break
            else:
                version = self._add(key, Version(self._f, items, nesting))
            result = version(items)
            if version.ran_python:
                self._watch(version)
            return result

    def _start_afresh(self) -> None:
        """A trace costs a hundred plain calls or so. If each call needs one, take plain calls for a while."""
        self._versions.clear()
        self._changes_in_a_row += 1
        if self._changes_in_a_row == RESTLESS:
            warnings.warn(
                f"Something that {self!r} can reach changes before every call, such as a counter or a log on "
                "its object, so it runs as plain Python. Keep that elsewhere, or in a Value.",
                RuntimeWarning,
                stacklevel=3,
            )
        if self._changes_in_a_row >= RESTLESS:
            self._python_calls_left = 50 * self._changes_in_a_row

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


def _in_python(f: Callable[..., Any], items: list[Any], nesting: Any) -> Any:
    given = [as_given(x) if isinstance(x, ARRAYS) else x for x in items]
    args, kwargs = (given, {}) if nesting is None else unflatten(given, nesting)
    with switched(recording=True):
        results, form = flatten(f(*args, **kwargs))
    return unflatten([np.array(raw(y))[()] if isinstance(y, (*ARRAYS, list)) else y for y in results], form)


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
