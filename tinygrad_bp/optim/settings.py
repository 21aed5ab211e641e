"""An optimiser's hyperparameters, such as `lr`, and the checks on numeric options.

A hyperparameter reads and is set as a plain number. It is stored in a Value, which is an input of a compiled
step, so changing it needs no new compilation.
"""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np

from ..autograd import Value
from ..autograd.base.types import Operand, TracerBase
from ..autograd.internals.storage import array_of, assign


def checked(name: str, number: object, below: float = math.inf) -> float:
    """An option that must lie in [0, below)."""
    if not (isinstance(number, Real) and 0 <= float(number) < below):
        limit = "" if below == math.inf else f" and below {below:g}"
        raise ValueError(f"{name} must be a finite number of 0 or more{limit}, not {number!r}.")
    return float(number)


def checked_count(name: str, number: Any, least: int = 1) -> int:
    """An option that must be a whole number."""
    whole = isinstance(number, Integral) or (isinstance(number, float) and number.is_integer())
    if not whole or number < least:
        raise ValueError(f"{name} must be a whole number of {least} or more, not {number!r}.")
    return int(number)


class _Owner(Protocol):
    """What a `GradientOptimizer` stores for its hyperparameters."""

    _rates: dict[str, Value]
    _in_use: dict[str, bool]
    _refused: dict[str, tuple["Hyperparameter", object]]  # bad numbers, which the next step raises for
    schedule: Callable[[Operand], Operand] | None
    schedule_step: Value


class Hyperparameter:
    """A descriptor for a number in [0, below). An `optional` one is left out of the update while it is 0."""

    def __init__(self, words: str = "", below: float = math.inf, optional: bool = False) -> None:
        self.words, self.below, self.optional = words, below, optional  # `words` names it in errors

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, optimizer: _Owner | None, owner: type | None = None) -> Any:
        if optimizer is None:
            return self
        if self.name in optimizer._refused:
            return optimizer._refused[self.name][1]
        return self.read(optimizer)

    def __set__(self, optimizer: _Owner, number: Operand) -> None:
        number = array_of(number)
        is_traced = isinstance(number, TracerBase)
        if not is_traced:
            try:
                number = self.checked(number)
            except ValueError:  # The next step raises. A hand-written decay may overshoot after the last one.
                optimizer._refused[self.name] = self, number
                return
        optimizer._refused.pop(self.name, None)
        if self.name not in optimizer._rates:
            optimizer._rates[self.name] = Value(0.0, requires_grad=False)
        optimizer._rates[self.name].data = number
        optimizer._in_use[self.name] = is_traced or not self.optional or number != 0

    def read(self, optimizer: _Owner) -> Operand:
        return _float_or_tracer(optimizer._rates[self.name])

    def checked(self, number: object) -> float:
        return checked(self.words or self.name, number, self.below)


Rate = Hyperparameter  # its name in the pickles of version 0.2


class LearningRate(Hyperparameter):
    """A number, or a schedule, which begins when it is set. It reads as the rate of the next step."""

    def __set__(self, optimizer: _Owner, lr: Operand) -> None:
        schedule = lr if callable(lr) else None
        if schedule is not optimizer.schedule:
            optimizer.schedule = schedule
            assign(optimizer.schedule_step, np.float64(0))
        super().__set__(optimizer, lr if schedule is None else 0.0)

    def read(self, optimizer: _Owner) -> Operand:
        if optimizer.schedule is None:
            return super().read(optimizer)
        return _float_or_tracer(optimizer.schedule(array_of(optimizer.schedule_step)))


class Limit(Hyperparameter):
    """A number above 0, or None for no limit, which is stored as 0."""

    def read(self, optimizer: _Owner) -> Operand:
        return super().read(optimizer) if optimizer._in_use[self.name] else None

    def checked(self, number: object) -> float:
        if number is None:
            return 0.0
        if not (isinstance(number, Real) and float(number) > 0):
            raise ValueError(f"{self.name} must be a number above 0, or None for no limit, not {number!r}.")
        return 0.0 if number == math.inf else float(number)


def _float_or_tracer(number: Operand) -> Operand:
    number = array_of(number)
    return number if isinstance(number, TracerBase) else float(number)
