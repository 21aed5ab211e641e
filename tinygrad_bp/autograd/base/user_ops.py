"""Checks around the forward and the rules of an op that a user declares.

The user's code gets copies of the graph's arrays, so it may work in place, and what it returns is checked.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from .convert import as_numbers
from .types import GraphArray, Operand, TracerBase

Function = Callable[..., Any]


def check_signatures(name: str, rules: tuple[Function | None, ...]) -> None:
    for code in (rule.__code__ for rule in rules if inspect.isfunction(rule)):
        if code.co_argcount < 2 + len(rules) and not code.co_flags & inspect.CO_VARARGS:
            raise TypeError(
                f"Each rule of Op {name!r} must take the gradient, the result and all {len(rules)} input(s), "
                f"as in lambda g, y, x: ..., but one takes {code.co_argcount} argument(s)."
            )


def copy_arrays(item: Any) -> Any:
    """A copy of an array, or of a list or tuple with any in it. Anything else is returned as it is."""
    if type(item) in (list, tuple):
        return type(item)(map(copy_arrays, item))
    return item.copy() if type(item) is np.ndarray or isinstance(item, TracerBase) else item


def checked_forward(name: str, forward: Function, is_differentiable: bool) -> Function:
    @functools.wraps(forward)
    def checked(*args: Operand, **options: Any) -> Operand:
        result = forward(*copy_arrays(args), **options)
        dtypes = [x.dtype for x in args if hasattr(x, "dtype")]
        if type(result) is float and not dtypes:
            return result
        y = _as_array(result, f"The result of {name}")
        if is_differentiable and y.dtype.kind in "iub":  # Only floats can carry a gradient.
            y = y.astype(np.result_type(1.0, *dtypes))
        return y[()] if type(y) is np.ndarray else y

    return checked


def checked_rule(name: str, rule: Function, variadic: bool) -> Function:
    def as_gradient(grad: Any, given: Iterable[Operand]) -> Operand:
        if grad is None:
            return _MissingGradient(name)
        if isinstance(grad, GraphArray):
            if any(isinstance(x, GraphArray) for x in given):
                return grad
            grad = grad.detach()  # type: ignore[attr-defined]
        return _as_array(grad, f"The gradient from {name}")

    @functools.wraps(rule)
    def checked(*given: Operand, **options: Any) -> Any:
        result = rule(*copy_arrays(given), **options)
        return [as_gradient(grad, given) for grad in result] if variadic else as_gradient(result, given)

    return checked


def _as_array(result: Any, what: str) -> Operand:
    """What the user's code returned for plain arrays, as an array of our own."""
    if isinstance(result, GraphArray) and not (result.requires_grad or isinstance(result, TracerBase)):
        result = result.data  # type: ignore[attr-defined]
    elif type(result) in (list, tuple) and any(isinstance(item, TracerBase) for item in result):
        result = np.stack(result)
    return copy_arrays(as_numbers(result, what))


class _MissingGradient:
    """What a rule's None becomes. It is an error only if that input needs a gradient."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def shape(self) -> NoReturn:
        raise TypeError(f"A rule of {self.name} returned None, not a gradient.")
