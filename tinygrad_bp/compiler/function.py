"""A function under `jit`: finding the compiled version for a call, or making one.

A call is compiled again when no version has its key (the arguments' shapes, dtypes and settings), when a
variable that the function reads has changed (the guards), or when a Value that it reads has another shape or
dtype, or has gained or lost its gradient (the state). It is also compiled again after its version was
evicted, and once with NaN masks after a run met a NaN. After many traces in a row, new calls run in Python
for a while.
"""

import copy
import functools
import operator
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any

import numpy as np
from numpy import ndarray

from ..autograd import Value
from ..autograd.base.convert import FLOATS, as_numbers, explain_lost_labels
from ..autograd.base.mode import mode
from ..autograd.base.trees import Structure, flatten, unflatten
from ..graph.guards.purity import Impure
from .calls import ARRAYS, call_in_python, needs_grad
from .version import Version

MOST_VERSIONS = 32
MOST_BYTES = 2**28  # in the versions that are kept beside the two latest
MOST_TRACES_IN_A_ROW = 8
PLAIN_ARGUMENT_TYPES = {np.ndarray, np.float64, np.float32, float}  # These need no flattening.


class Compiled:
    """What `jit` returns for a function. It keeps a version for each set of shapes, dtypes and settings."""

    def __init__(self, f: Callable[..., Any]) -> None:
        functools.update_wrapper(self, f, updated=())
        self.__wrapped__ = f
        self._python_only: set[Hashable] = set()
        self._misses_in_a_row = self._python_calls_left = 0
        self._last_change = ""  # the variable that made a guard fail
        self._forget()
        _everything_compiled.add(self)

    def _forget(self) -> None:
        self._versions: list[Version] = []  # the latest to be used comes first
        self._lock = threading.RLock()  # A version has one block of memory.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if mode.trace is not None or mode.jit_disabled:
                return _call_inline(self.__wrapped__, args, kwargs)
            return self._call_compiled(args, kwargs)
        except Exception as error:
            explain_lost_labels(error, (args, kwargs))
            raise

    def _call_compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves: Any = args
        nesting = None
        if kwargs or not PLAIN_ARGUMENT_TYPES.issuperset(map(type, args)):
            leaves, nesting = flatten((args, kwargs))
        float_type = _float_type(leaves) if float in map(type, leaves) else np.float64
        # The key has the nesting, then the shape and dtype of each array, or the value of each setting.
        items, key = [], [nesting]
        for x in leaves:
            if type(x) is not ndarray or x.dtype not in FLOATS:
                x = _prepared(x, float_type)
            items.append(x)
            key.append((x.shape, x.dtype) if type(x) is ndarray else _key(x))
        with self._lock:
            version = self._cached(tuple(key)) or self._compile_new(tuple(key), items, nesting)
            if version:
                return version(items)
        return call_in_python(self.__wrapped__, items, nesting)

    def _cached(self, key: Hashable) -> Version | None:
        for place, version in enumerate(self._versions):
            if version.key == key:
                if not version.guards.hold():
                    self._last_change = next(iter(version.guards.changes()), "")
                    del self._versions[place]
                    return self._cached(key)
                if version.state.try_load():
                    if place:
                        self._versions.insert(0, self._versions.pop(place))
                    self._misses_in_a_row = self._python_calls_left = 0
                    return version
        return None

    def _compile_new(self, key: Hashable, items: list[Any], nesting: Structure) -> Version | None:
        """A new version, or None if this call is for plain Python."""
        if key in self._python_only or self._is_backing_off():
            return None
        try:
            version = Version(self.__wrapped__, key, items, nesting, jit=Compiled)
        except Exception as error:
            # With a trainable argument, Python does what a trace cannot, such as updating that argument.
            if isinstance(error, Impure) or not any(map(needs_grad, items)):
                raise
            self._python_only.add(key)
            return None
        versions = self._versions = [version, *self._versions][:MOST_VERSIONS]
        while sum(older.nbytes for older in versions[2:]) > MOST_BYTES:
            versions.pop()
        self._misses_in_a_row += 1
        if self._misses_in_a_row >= MOST_TRACES_IN_A_ROW:
            self._python_calls_left = 50 * self._misses_in_a_row  # A trace costs about 100 plain calls.
        if self._misses_in_a_row == MOST_TRACES_IN_A_ROW:
            variable = f"`{self._last_change}`" if self._last_change else "a variable that it reads"
            warnings.warn(
                f"{self!r} had to be traced for {MOST_TRACES_IN_A_ROW} calls in a row, so for a while "
                f"such calls run as plain Python. An integer argument, a shape or {variable} "
                "changes before every call. Pass a number that varies as a float or an array, or keep it "
                "in a Value.",
                RuntimeWarning,
                stacklevel=4,
            )
        return version

    def _is_backing_off(self) -> bool:
        self._python_calls_left = max(self._python_calls_left - 1, 0)
        return self._python_calls_left > 0

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return self if owner is None else MethodType(self, owner)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiled":
        return Compiled(copy.deepcopy(self.__wrapped__, memo))  # A copied model's method must be the copy's.

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        is_decorated = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_decorated else (Compiled, (self.__wrapped__,))

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"


_everything_compiled: "weakref.WeakSet[Compiled]" = weakref.WeakSet()


def _after_fork() -> None:
    """A call that another thread was making will never end in the child, nor release its lock."""
    for function in _everything_compiled:
        if function._lock.acquire(blocking=False):
            function._lock.release()
        else:
            function._forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _call_inline(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `f` as part of a larger program. Lists and tables reach it as arrays, as when it is compiled."""
    leaves, nesting = flatten((args, kwargs))
    items = [x if isinstance(x, ARRAYS) else _prepared(x, float) for x in leaves]
    if any(map(operator.is_not, items, leaves)):
        args, kwargs = unflatten(items, nesting)
    return f(*args, **kwargs)


def _prepared(x: Any, float_type: type) -> Any:
    """An argument as an array or Value to trace, or unchanged if it is a setting."""
    if type(x) is float:
        return float_type(x)
    if not isinstance(x, Value) and (isinstance(x, list | complex) or hasattr(x, "__array__")):
        array = as_numbers(x, "An argument of a compiled function")
        return array.astype(float) if array.dtype.kind == "f" and array.dtype not in FLOATS else array
    return x


def _float_type(arguments: list[Any]) -> type:
    """As in NumPy, a Python float does not widen float32."""
    widths = {x.dtype.char for x in arguments if isinstance(x, ARRAYS)} & {"f", "d"}
    return np.float32 if widths == {"f"} else np.float64


def _key(x: Any) -> tuple[Any, ...]:
    if isinstance(x, ARRAYS):
        return x.shape, x.dtype, type(x), needs_grad(x)
    # Its version keeps an unhashable setting alive, and guards its contents.
    return type(x), x if isinstance(x, Hashable) else id(x)
