"""What all optimisers share, and the form of those that step along the gradient."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from ..autograd import Value
from ..autograd.convert import FLOAT64, StandIn, as_floats
from ..autograd.mode import switched
from ..autograd.observer import Observer
from ..autograd.storage import assign, forget_gradients, raw, with_gradients
from ..autograd.value import leaf

State = tuple[Any, ...]
Rates = dict[str, Any]


def checked(name: str, number: Any, below: float = math.inf) -> float:
    """A setting that must lie in [0, below)."""
    if not (isinstance(number, Real) and 0 <= float(number) < below):
        limit = "" if below == math.inf else f" and below {below:g}"
        raise ValueError(f"{name} must be a finite number of 0 or more{limit}, not {number!r}.")
    return float(number)


class Optimizer:
    """Holds the parameters to train, each once, and whatever it remembers between steps."""

    def __init__(self, params: Iterable[Value]) -> None:
        if isinstance(params, Value) or not isinstance(params, Iterable):
            raise TypeError(f"{type(self).__name__} needs a list of Values, such as model.parameters().")
        params = list(params)
        for p in params:
            if not isinstance(p, Value):
                raise TypeError(
                    f"An optimiser trains Values, not a {type(p).__name__}: pass model.parameters()."
                )
            if p.inputs:
                raise ValueError("An optimiser cannot train a computed Value. Pass the Values it came from.")
        if not params:
            raise ValueError(
                f"{type(self).__name__} got no parameters. Keep the model's Values in attributes."
            )
        self.params = list(dict.fromkeys(params))
        # Under each parameter, Values. Under names, entries that are replaced but never changed.
        self.state: dict[Any, Any] = {}

    def zero_grad(self) -> None:
        """Forget the gradients, which would otherwise add up from one backward pass to the next."""
        forget_gradients(self.params)

    def remembered_values(self) -> dict[str, Value]:
        """The Values that its steps update, apart from the parameters."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of its settings and all that it remembers, from which training can go on."""
        shapes = str([p.shape for p in self.params])
        values = {name: np.array(raw(value)) for name, value in self.remembered_values().items()}
        state = {f"state.{name}": item for name, item in self.state.items() if type(name) is str}
        return {"type": type(self).__name__, "shapes": shapes, **self._settings(), **values, **state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`. If anything does not fit, nothing changes."""
        own, values = self.state_dict(), self.remembered_values()
        for name, what in {"type": "kind of optimiser", "shapes": "shapes of parameters"}.items():
            if state.get(name) != own[name]:
                raise ValueError(f"The state is for the {what} {state.get(name)}, not {own[name]}.")
        for name in [*self._settings(), *values]:
            if name not in state or np.shape(state[name]) != np.shape(own[name]):
                raise ValueError(f"The optimiser's state has no {name} of shape {np.shape(own[name])}.")
        arrays = {name: as_floats(state[name], None, name) for name in values}
        settings = self._settings()
        try:
            self._set({name: state[name] for name in settings})
        except (TypeError, ValueError):
            self._set(settings)
            raise
        for name, value in values.items():
            assign(value, arrays[name])
        self.state = {key: item for key, item in self.state.items() if type(key) is not str}
        self.state |= {
            name.removeprefix("state."): state[name] for name in state if name.startswith("state.")
        }

    def _settings(self) -> dict[str, Any]:
        return {}

    def _set(self, settings: dict[str, Any]) -> None:
        for name, setting in settings.items():
            setattr(self, name, setting)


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
        number = raw(optimizer._rates[self.name])
        return number if isinstance(number, StandIn) else float(number)

    def __set__(self, optimizer: Any, number: Any) -> None:
        is_traced = isinstance(number := raw(number), StandIn)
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


class GradientOptimizer(Optimizer):
    """An optimiser whose rule is array arithmetic from (parameter, gradient, state) to (parameter, state).

    All that changes from step to step is kept in Values, so the same `step` runs eagerly and under a trace.
    """

    remembers: tuple[str, ...] = ()  # what the state of each parameter consists of
    switches: tuple[str, ...] = ()  # the attributes that are settings, apart from the Rates

    def __init__(self, params: Iterable[Value]) -> None:
        super().__init__(params)
        self._rates: dict[str, Value] = {}
        self._in_use: dict[str, bool] = {}
        self._refused: dict[str, tuple[Rate, Any]] = {}
        for p in self.params:
            self.state_of(p)

    def initial_state(self, p: Value) -> State:
        return tuple(np.zeros(p.shape, p.dtype)[()] for _ in self.remembers)

    def rates(self) -> Rates:
        """The numbers that `update` needs, as float64. One that is off is left out."""
        for rate, number in self._refused.values():
            rate.checked(number)
        return {name: raw(value) for name, value in self._rates.items() if self._in_use[name]}

    def rates_for_a_step(self, moving: list[tuple[Value, Any, Any]]) -> Rates:
        """`rates`, and what follows from them for one step of these (parameter, data, gradient)s."""
        return self.rates()

    def needs_state(self, rates: Rates) -> bool:
        return True

    def update(self, p: Any, g: Any, state: State, rates: Rates, place: int) -> tuple[Any, State]:
        """The new parameter and the new state. `place` is its position among those that move."""
        raise NotImplementedError

    def step(self) -> None:
        """Move every parameter that has a gradient."""
        moving = list(with_gradients(self.params))
        rates, dtype = self.rates_for_a_step(moving), None
        remembering = self.needs_state(rates)
        for place, (p, old, g) in enumerate(moving):
            if old.dtype is not dtype:
                dtype = old.dtype
                typed = rates if dtype is FLOAT64 else {name: x.astype(dtype) for name, x in rates.items()}
            new, state = self.update(old, g, self.state_of(p) if remembering else (), typed, place)
            if new.shape == old.shape and new.dtype is dtype:
                assign(p, new)
            else:
                p.data = new  # The user set an odd .grad: convert it or complain.
            for value, part in zip(self.state[p], state) if state else ():
                assign(value, part if part.dtype is dtype else part.astype(dtype))

    def state_of(self, p: Value) -> State:
        """What it remembers about one parameter."""
        memory = self.state.get(p)
        if memory is None:
            memory = self.state[p] = tuple(leaf(part, False) for part in self.initial_state(p))
        if memory and memory[0].dtype != p.dtype:  # The model was converted, which a trace must not repeat.
            with switched(observer=Observer()):
                for value in memory:
                    assign(value, raw(value).astype(p.dtype))
        return tuple(map(raw, memory))

    def remembered_values(self) -> dict[str, Value]:
        memories = enumerate(self.state.values())
        return {f"{i}.{name}": x for i, memory in memories for name, x in zip(self.remembers, memory)}

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*self._rates, *self.switches)}

    def _set(self, settings: dict[str, Any]) -> None:
        super()._set(settings)
        self.rates()
