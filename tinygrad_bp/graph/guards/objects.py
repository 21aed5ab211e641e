"""Looking inside any Python object: what it holds, and how to tell later that it has changed."""

import contextlib
import contextvars
import functools
import gc
import io
import pickle
import random
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import numpy as np

from ...autograd import Op, Value
from ...autograd.base.mode import mode

# Code goes by who wrote it: one of our packages, such as "nn"; a library whose globals bear on no result; or
# anyone else, wherever it is installed.
USER, LIBRARY = "user", "library"
NUMERICAL = ("numpy", "scipy", "pandas")
SCALARS = (float, int, complex, str, bytes, type(None))
CONTAINERS = (dict, list, set, deque)
STATELESS = (*SCALARS, np.number, np.bool_, np.dtype, np.ufunc, type(np.sum), CodeType, FrameType)
IMMUTABLE_TYPE = 1 << 8  # CPython's flag for a class that is written in C


@functools.cache
def author_of(module: Any) -> str:
    top, _, rest = str(module).partition(".")
    if top == "tinygrad_bp":
        return rest.partition(".")[0]
    is_library = top in NUMERICAL or top in sys.stdlib_module_names or top.startswith("namedtuple_")
    return LIBRARY if is_library else USER


def is_ours(module: Any) -> bool:
    return author_of(module) not in (USER, LIBRARY)


def is_same(a: Any, b: Any) -> bool:
    """Whether two references are to one object, or to constants that nothing could tell apart."""
    if type(a) is type(b) is tuple:
        return len(a) == len(b) and all(map(is_same, a, b))
    return a is b or (type(a) is type(b) and type(a) in SCALARS and repr(a) == repr(b))


def is_stateless(item: Any) -> bool:
    kind = type(item)
    if issubclass(kind, type):
        return bool(item.__flags__ & IMMUTABLE_TYPE) or author_of(item.__module__) == "autograd"
    if kind is list:  # In such lists pandas notes each view that is taken.
        return bool(item) and type(item[0]) is weakref.ref
    if kind is dict:  # a module's globals, as functions written in Cython hold them
        return "__spec__" in item or item is sys.modules
    if kind is FunctionType:
        return is_ours(item.__globals__.get("__name__")) and not item.__closure__
    if is_ours(kind.__module__) and hasattr(kind, "__get__") and not callable(item):
        return True  # our descriptors, such as `lr`
    if item is sys.stdout or item is sys.stderr or item is mode:
        return True
    return issubclass(kind, STATELESS) or (issubclass(kind, Op) and item.built_in)


def is_part_of_a_model(item: Any, seen: set[int]) -> bool:
    if isinstance(item, list | tuple | dict) and id(item) not in seen:
        seen.add(id(item))
        return any(is_part_of_a_model(x, seen) for x in (item.values() if isinstance(item, dict) else item))
    return item.op is None if isinstance(item, Value) else hasattr(type(item), "named_parameters")


def attributes(item: Any) -> dict[str, Any] | None:
    if issubclass(type(item), type):
        return gc.get_referents(vars(item))[0]  # the dict behind the read-only view
    with contextlib.suppress(Exception):  # It has none, or a __getattr__ that fails.
        if type(vars(item)) is dict and type(item) is not MethodType:
            return vars(item)
    return None


def held_by(item: Any, attributes: dict[str, Any] | None) -> list[Any]:
    """What an object refers to apart from its attributes: items, slots, and the fields of a C type."""
    if isinstance(item, np.ndarray):
        return list(item.flat) if item.dtype == object else []
    if isinstance(item, weakref.ref | contextvars.ContextVar):
        return [item() if isinstance(item, weakref.ref) else item.get(None)]
    if isinstance(item, Value | threading.local):
        return []
    known = () if isinstance(item, CONTAINERS) else {id(type(item)), *map(id, (attributes or {}).values())}
    return [x for x in gc.get_referents(item) if x is not attributes and id(x) not in known]


def contents(holder: Any) -> tuple[Any, ...]:
    return *gc.get_referents(holder), *(list(holder) if isinstance(holder, dict) else ())


def is_random(item: Any) -> bool:
    return isinstance(item, random.Random) or str(type(item).__module__).startswith("numpy.random")


def has_position(item: Any) -> bool:
    return (
        is_random(item)
        or isinstance(item, io.IOBase)
        or (isinstance(item, Iterator) and not attributes(item))
    )


def position(item: Any) -> Any:
    """How far a random generator or a file has come. An iterator cannot say, so it counts as moved."""
    try:
        return pickle.dumps(item) if is_random(item) else item.tell()
    except Exception:
        return None if is_random(item) or getattr(item, "closed", False) else object()


def memory(item: Any) -> Any:
    """An array, or one over the memory of another object, such as a bytearray; otherwise None."""
    with contextlib.suppress(TypeError, ValueError, BufferError):
        return np.asarray(item if isinstance(item, np.ndarray | np.void) else memoryview(item))
    return None


def memory_check(item: Any) -> Callable[[], bool]:
    """A function that says whether the item's memory is as it is now. Large arrays are compared in place."""
    if _is_read_only(item):
        return lambda: _is_read_only(item)

    def read() -> tuple[Any, Any]:
        array = memory(item)
        block = array.tobytes() if array.dtype.hasobject else array.ravel("K").view(np.uint8).data
        return (array.shape, array.dtype), block

    shape_and_dtype, block = read()
    copy = bytes(block)

    def is_unchanged() -> bool:
        found, block = read()
        return found == shape_and_dtype and copy.startswith(block)  # `==` on a memoryview is far slower.

    return is_unchanged


def _is_read_only(array: Any) -> bool:
    """Whether neither an array, nor those that it is a view of, nor their owner can be written to."""
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    if array is None or isinstance(array, np.ndarray | memoryview):
        return array is None
    return (owner := memory(array)) is not None and not owner.flags.writeable
