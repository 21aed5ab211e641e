"""Routes NumPy's own functions to ops when they are given a Value. The handlers are in `functions/`."""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..base.mode import TraceError, mode
from ..base.pytorch_hints import refuse_keywords
from ..base.types import GraphArray
from ..op import Op

HANDLERS: dict[Any, Callable[..., Any]] = {}
SCIPY_SPECIAL: dict[str, Callable[..., Any]] = {}  # by name, so that SciPy need not be imported

_REMEDIES = {
    "": "Build it from supported functions, or declare it with bp.Op.",
    "out": "Nothing is written in place: use the result, and write `a = a + x` for `a += x`.",
    "where": "Select with np.where(mask, x, other) instead.",
    "initial": "Combine it with the result yourself: x.sum() + initial, or x.prod() * initial.",
    "dtype": "Convert with x.astype(dtype) instead.",
}


class Unsupported(Exception):
    """Raised by a handler, with the name of the argument that it cannot honour, then any remedy."""


def numpy_functions(*names: str) -> list[Any]:
    """The functions with names such as "linalg.norm". NumPy adds and removes names, so some may be absent."""
    found = []
    for name in names:
        with suppress(AttributeError):
            found.append(attrgetter(name)(np))
    return found


def handles(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register the decorated function as what the NumPy functions of these names do with Values."""

    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        HANDLERS.update(dict.fromkeys(numpy_functions(*names), handler))
        return handler

    return register


def add_handlers(handlers: dict[str, Callable[..., Any]]) -> None:
    """`handles`, for a table of names and their handlers."""
    for name, handler in handlers.items():
        handles(name)(handler)


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], method: str = "") -> Any:
    """What `function(*args, **kwargs)` gives when a Value is among the arguments."""
    if method and kwargs:
        refuse_keywords(method, kwargs)
    try:
        handler = HANDLERS.get(function) or (_is_scipys(function) and SCIPY_SPECIAL.get(function.__name__))
        if not handler:
            raise Unsupported("", *_numpy_instead(function))
        return _handled(function, handler, args, kwargs, method)
    except Unsupported as refusal:
        keyword, *given = refusal.args
    what = f"{method or _name_of(function)}{f' with this {keyword}=' if keyword else ''}"
    remedy = given[0] if given else _REMEDIES.get(keyword, "Build what it does from other functions.")
    if keyword == "out" and mode.trace is not None:
        raise TraceError(
            f"{what} cannot be traced. {remedy} To keep an array from call to call, hold it in a "
            "Value(..., requires_grad=False) and set its .data."
        )
    if not _needs_the_graph(function, args, kwargs):
        return on_numbers(function, *args, **kwargs)
    raise TypeError(
        f"{what} is not supported on Values. {remedy} If no gradient should flow through it, pass x.data."
    )


def _is_scipys(function: Any) -> bool:
    return getattr(sys.modules.get("scipy.special"), function.__name__, None) is function


def _numpy_instead(function: Any) -> list[str]:
    """The remedy for another library's function that NumPy has too."""
    name = function.__name__
    return [f"Use np.{name}."] if _is_scipys(function) and vars(np).get(name) in HANDLERS else []


def advice_for_scipy() -> str:
    """What to call instead, if it is SciPy that is asking for a plain array."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    names = {f.f_code.co_name for f in frames if f.f_globals.get("__name__", "").startswith("scipy.")}
    if ours := names & {"logsumexp", "softmax", "log_softmax"}:
        return f"Use bp.{min(ours)} in place of SciPy's. "
    general = "Of SciPy, only some of scipy.special takes Values; for scipy.linalg, use np.linalg. "
    return general if names else ""


def _handled(function: Any, handler: Any, args: tuple[Any, ...], kwargs: dict[str, Any], method: str) -> Any:
    """Call a handler, which may take fewer arguments than NumPy's function does."""
    most, known = _takes(handler)
    if len(args) > most or (kwargs and "kwargs" not in known):
        usual = _parameters(function)
        if len(args) > max(most, len(usual)):
            names = ", ".join(list(usual)[bool(method) :])
            raise TypeError(f"{method or _name_of(function)} got too many arguments. It takes ({names}).")
        args, kwargs = args[:most], dict(zip(list(usual)[most:], args[most:])) | kwargs
        for keyword, setting in list(kwargs.items()):
            if keyword == "out" or keyword not in known:
                default = usual[keyword].default if keyword in usual else None
                if not (setting is None or (type(setting) is type(default) and setting == default)):
                    raise Unsupported(keyword)
                del kwargs[keyword]
    return handler(*args, **kwargs)


def _parameters(function: Any) -> Any:
    try:
        return {} if isinstance(function, np.ufunc) else inspect.signature(function).parameters
    except ValueError:  # Some that are written in C have no signature.
        return {}


@functools.cache
def _takes(handler: Callable[..., Any]) -> tuple[int, frozenset[str]]:
    """How many arguments a handler takes by position, and the names of all."""
    if isinstance(handler, Op):
        return handler.arity, frozenset()
    spec = inspect.getfullargspec(handler)
    names = frozenset([*spec.args, *spec.kwonlyargs, spec.varkw or ""])
    return sys.maxsize if spec.varargs else len(spec.args), names


def _name_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"{_name_of(owner)}.{function.__name__}"
    if _is_scipys(function):
        return f"scipy.special.{function.__name__}"
    module = getattr(function, "__module__", "numpy" if hasattr(np, function.__name__) else "")
    return f"{module}.{function.__name__}".replace("numpy", "np", 1).lstrip(".")


def _values_in(item: Any) -> list[Any]:
    if isinstance(item, list | tuple):
        return [value for inner in item for value in _values_in(inner)]
    return [item] if isinstance(item, GraphArray) else []


def _needs_the_graph(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether running plain NumPy would lose a gradient, or a write that was meant for a Value."""
    if _values_in([kwargs.get("out"), args[0] if function.__name__ == "at" else None]):
        return True
    return mode.grad_enabled and any(value.requires_grad for value in _values_in([args, *kwargs.values()]))


def numbers(item: Any) -> Any:
    """`item` with each Value in it replaced by its numbers, read-only. A trace refuses this."""
    if type(item) in (list, tuple):
        return type(item)(map(numbers, item))
    if not isinstance(item, GraphArray):
        return item
    data = item.__numbers__()
    return np.broadcast_to(data, data.shape) if data.ndim else data


def on_numbers(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a NumPy function outside the graph."""
    try:
        args, kwargs = numbers(args), {keyword: numbers(setting) for keyword, setting in kwargs.items()}
    except TraceError as error:
        raise TraceError(f"{_name_of(function)} cannot be compiled, mapped or exported. {error}") from None
    return function(*args, **kwargs)


def axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """NumPy's `axis` argument as a tuple of non-negative axes."""
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)
