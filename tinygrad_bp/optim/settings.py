"""An optimiser's settings: attributes that read as numbers, and that compiled code follows."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..autograd import Value
from ..autograd.base.types import TracerBase
from ..autograd.internals.storage import array_of, assign


def checked(name: str, number: Any, below: float = math.inf) -> float:
    """A setting that must lie in [0, below)."""
    if not (isinstance(number, Real) and 0 <= float(number) < below):
        limit = "" if below == math.inf else f" and below {below:g}"
        raise ValueError(f"{name} must be a finite number of 0 or more{limit}, not {number!r}.")
    return float(number)


def checked_count(name: str, number: Any, least: int = 1) -> int:
    whole = isinstance(number, Integral) or (isinstance(number, float) and number.is_integer())
    if not whole or number < least:
        raise ValueError(f"{name} must be a whole number of {least} or more, not {number!r}.")
    return int(number)


class Rate:
    """A setting of an optimiser. It reads as a number but is kept in a Value, so compiled code follows it.

    An `optional` one is left out of the update while it is 0.
    """

    def __init__(self, words: str = "", below: float = math.inf, optional: bool = False) -> None:
        self.words, self.below, self.optional = words, below, optional

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, optimizer: Any, owner: Any = None) -> Any:
        if optimizer is None:
            return self
        if self.name in optimizer._refused:
            return optimizer._refused[self.name][1]
        number = array_of(optimizer._rates[self.name])
        return number if isinstance(number, TracerBase) else float(number)

    def __set__(self, optimizer: Any, number: Any) -> None:
        is_traced = isinstance(number := array_of(number), TracerBase)
        try:
            number = number if is_traced else self.checked(number)
        except ValueError:  # The next step says so. A schedule may well overshoot after the last one.
            optimizer._refused[self.name] = self, number
            return
        optimizer._refused.pop(self.name, None)
        if self.name not in optimizer._rates:
            optimizer._rates[self.name] = Value(0.0, requires_grad=False)
        optimizer._rates[self.name].data = number
        optimizer._in_use[self.name] = is_traced or not self.optional or number != 0

    def checked(self, number: Any) -> float:
        return checked(self.words or self.name, number, self.below)


class LearningRate(Rate):
    """A number, or a schedule, which begins when it is set. It reads as the rate of the next step."""

    def __get__(self, optimizer: Any, owner: Any = None) -> Any:
        if optimizer is None or optimizer.schedule is None:
            return super().__get__(optimizer)
        number = array_of(optimizer.schedule(array_of(optimizer.schedule_step)))
        return number if isinstance(number, TracerBase) else float(number)

    def __set__(self, optimizer: Any, lr: Any) -> None:
        schedule = lr if callable(lr) else None
        if schedule is not optimizer.schedule:
            optimizer.schedule = schedule
            assign(optimizer.schedule_step, np.float64(0))
        super().__set__(optimizer, lr if schedule is None else 0.0)


class Limit(Rate):
    """A number above 0, or None for no limit."""

    def __get__(self, optimizer: Any, owner: Any = None) -> Any:
        is_off = optimizer and not (optimizer._in_use.get(self.name) or self.name in optimizer._refused)
        return None if is_off else super().__get__(optimizer)

    def checked(self, number: Any) -> float:
        if number is not None and not (isinstance(number, Real) and float(number) > 0):
            raise ValueError(f"{self.name} must be a number above 0, or None for no limit, not {number!r}.")
        return 0.0 if number in (None, math.inf) else float(number)
