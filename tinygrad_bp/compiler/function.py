"""`jit`: a pure function of arrays, run as machine code."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ..autograd import Value
from ..autograd.convert import FLOATS, as_numbers
from ..autograd.mode import mode, switched
from ..autograd.trees import flatten, unflatten
from ..autograd.value import leaf, raw, stacked
from ..graph.surroundings import Surroundings
from ..graph.trace import trace
from .fuse import has_lowering
from .machine import CACHED_PROGRAMS, Machine
from .plan import Stage

ARRAYS = (np.ndarray, np.generic, Value)
PLAIN = {np.ndarray, np.float64, float}


def jit(f: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function of arrays, and of lists, tuples and dicts of them. It returns arrays.

    ```
    slope = jit(grad(lambda x: np.tanh(x).sum()))
    ```

    `f` runs once on stand-in Values, and again only for new shapes or dtypes. Integers, text and other
    objects are settings: each new one is traced anew. Values and Modules that `f` closes over are read
    at every call. `f` may not branch on its numbers, and its side effects happen only while tracing.
    Where a gradient must pass through the call, `f` runs as plain Python. Needs the `fast` extra.
    """
    if not callable(f):
        raise TypeError(f"jit needs a function, not {f!r}.")
    versions = _Versions(f)

    @functools.wraps(f, updated=())
    def compiled_function(*args: Any, **kwargs: Any) -> Any:
        if mode.trace is not None or (mode.differentiating and mode.recording):
            return f(*args, **kwargs)
        leaves: Any = args
        structure = None
        if kwargs or not PLAIN.issuperset(map(type, args)):
            leaves, structure = flatten((args, kwargs))
            if mode.recording and any(isinstance(x, Value) and x.requires_grad for x in leaves):
                return f(*args, **kwargs)
        number = np.float32 if float in map(type, leaves) and _all_float32(leaves) else np.float64
        items = [x if type(x) is np.ndarray and x.dtype in FLOATS else _prepared(x, number) for x in leaves]
        return versions.call(items, structure)

    return compiled_function


class _Versions:
    """A function's compiled versions, all dropped when something that it reaches for changes."""

    def __init__(self, f: Callable[..., Any]) -> None:
        self.f = f
        self.versions: dict[Any, _Version] = {}
        self.surroundings = Surroundings()
        self.lock = threading.RLock()  # A version has one block of memory.

    def call(self, items: list[Any], structure: Any) -> Any:
        key = (structure, *[(x.shape, x.dtype) if isinstance(x, ARRAYS) else _setting_key(x) for x in items])
        with self.lock:
            if self.surroundings.changed():
                self.versions.clear()
            version = self.versions.get(key)
            if version is None or version.is_stale():
                version = self.versions[key] = _Version(self.f, items, structure)
                if len(self.versions) > CACHED_PROGRAMS:
                    del self.versions[next(iter(self.versions))]
            result = version(items)
            # Its own side effects, such as counting calls, are no reason to trace again.
            if version.ran_python:
                version.ran_python = False
                self.surroundings = Surroundings(self.f, *(tuple(v.settings) for v in self.versions.values()))
            return result


def _prepared(x: Any, number: type) -> Any:
    """An argument as an array to trace, or unchanged if it is a setting."""
    if type(x) is float:
        return number(x)  # As in NumPy, it does not widen float32.
    if isinstance(x, list | complex) or hasattr(x, "__array__"):
        array = as_numbers(raw(x), "An argument of a compiled function")
        return array.astype(float) if array.dtype.kind == "f" and array.dtype not in FLOATS else array
    return x


def _all_float32(arguments: Any) -> bool:
    return {x.dtype.char for x in arguments if isinstance(x, ARRAYS)} & {"f", "d"} == {"f"}


def _setting_key(x: Any) -> Any:
    # Its version keeps an unhashable setting alive, and its contents are watched.
    return type(x), x if isinstance(x, Hashable) else id(x)


class _Version:
    """The function compiled for one set of shapes, dtypes and settings."""

    def __init__(self, f: Callable[..., Any], items: list[Any], structure: Any) -> None:
        self.f, self.structure = f, structure
        self.places = [i for i, x in enumerate(items) if isinstance(x, ARRAYS)]
        self.settings = [None if isinstance(x, ARRAYS) else x for x in items]
        self._compile(items, careful=False)

    def _call_python(self, *arguments: Value) -> list[Any]:
        """`f`'s arrays as a flat list. Notes how to nest them again, and among which other results."""
        items, self.ran_python = list(self.settings), True
        for place, argument in zip(self.places, arguments):
            items[place] = argument
        args, kwargs = (items, {}) if self.structure is None else unflatten(items, self.structure)
        self.results, self.nesting = flatten(self.f(*args, **kwargs))
        self.result_places = [i for i, y in enumerate(self.results) if isinstance(y, (*ARRAYS, list))]
        arrays = [self.results[i] for i in self.result_places]
        self.results = [None if isinstance(y, (*ARRAYS, list)) else y for y in self.results]
        return arrays

    def _compile(self, items: list[Any], careful: bool) -> None:
        graph = trace(self._call_python, [items[i] for i in self.places], has_lowering, careful)
        reads: list[Hashable] = list(range(len(graph.arguments) + len(graph.captured)))
        writes: list[Hashable] = [("out", i) for i in range(len(graph.outputs))]
        self.machine = Machine({"main": Stage(graph, reads, writes)})
        self.run, self.careful = self.machine.stage("main"), careful
        inputs = [self.machine.slots[slot] for slot in reads]
        self.arguments = list(zip(self.places, inputs))
        self.captured = list(zip(graph.captured, inputs[len(self.places) :]))
        self.dtypes = [value.dtype for value in graph.captured]
        self.outputs = [(self.machine.slots[slot], node.dtype) for slot, node in zip(writes, graph.outputs)]

    def _run_python(self, items: list[Any]) -> list[Any]:
        with switched(recording=True):
            arguments = [leaf(np.array(items[i])[()], False) for i in self.places]
            return [np.array(raw(stacked(y)))[()] for y in self._call_python(*arguments)]

    def is_stale(self) -> bool:
        return [value._data.dtype for value, _ in self.captured] != self.dtypes

    def __call__(self, items: list[Any]) -> Any:
        for place, slot in self.arguments:
            slot[...] = items[place]
        for value, slot in self.captured:
            slot[...] = value._data
        self.run()
        if not self.machine.doubted():
            arrays = [slot.astype(dtype, "C")[()] for slot, dtype in self.outputs]
        elif not self.careful:
            self._compile(items, careful=True)
            return self(items)
        else:
            arrays = self._run_python(items)  # The data are bad, and Python has the words for it.
        if self.nesting is None and arrays:
            return arrays[0]
        results = list(self.results)
        for place, array in zip(self.result_places, arrays):
            results[place] = array
        return unflatten(results, self.nesting)
