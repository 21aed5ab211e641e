"""What all optimisers share, and the form of those that step along the gradient."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..autograd import Value
from ..autograd.base.convert import FLOAT64, as_floats
from ..autograd.base.mode import runtime_check, set_mode
from ..autograd.base.pytorch_hints import explains
from ..autograd.internals.storage import array_of, assign, clear_grads, with_gradients
from ..autograd.value import leaf
from .schedules import Schedule
from .settings import LearningRate, Limit, Rate

State = tuple[Any, ...]
Rates = dict[str, Any]
Moving = list[tuple[Value, Any, Any]]  # each parameter that has a gradient, its numbers, and that gradient

SCHEDULED = "schedule"  # what a state_dict, which holds no code, has for such an lr


@explains({"param_groups": "optimizer.lr for the rate, and optimizer.params"})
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
        clear_grads(self.params)

    def remembered_values(self) -> dict[str, Value]:
        """The Values that its steps update, apart from the parameters."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of its settings and all that it remembers, from which training can go on."""
        shapes = str([p.shape for p in self.params])
        values = {name: np.array(array_of(value)) for name, value in self.remembered_values().items()}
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


class GradientOptimizer(Optimizer):
    """An optimiser whose rule is array arithmetic from (parameter, gradient, state) to (parameter, state).

    All that changes from step to step is kept in Values, so the same `step` runs eagerly and under a trace.
    """

    lr, max_grad_norm = LearningRate("The learning rate lr"), Limit(optional=True)
    remembers: tuple[str, ...] = ()  # what the state of each parameter consists of
    switches: tuple[str, ...] = ()  # the attributes that are settings, apart from the Rates

    def __init__(self, params: Iterable[Value], lr: float | Schedule, max_grad_norm: float | None) -> None:
        super().__init__(params)
        self.schedule: Schedule | None = None
        self.schedule_step = Value(0.0, requires_grad=False)  # how many steps it has set the rate of
        self._rates: dict[str, Value] = {}
        self._in_use: dict[str, bool] = {}
        self._refused: dict[str, tuple[Rate, Any]] = {}
        self.lr, self.max_grad_norm = lr, max_grad_norm
        for p in self.params:
            self.state_of(p)

    def initial_state(self, p: Value) -> State:
        return tuple(np.zeros(p.shape, p.dtype)[()] for _ in self.remembers)

    def rates(self) -> Rates:
        """The numbers that `update` needs, as float64. One that is off is left out."""
        for rate, number in self._refused.values():
            rate.checked(number)
        return {name: array_of(value) for name, value in self._rates.items() if self._in_use[name]}

    def rates_for_a_step(self, rates: Rates, moving: Moving) -> Rates:
        """The rates, and what follows from them for this one step."""
        return rates

    def needs_state(self, rates: Rates) -> bool:
        return True

    def update(self, p: Any, g: Any, state: State, rates: Rates, place: int) -> tuple[Any, State]:
        """The new parameter and the new state. `place` is its position among those that move."""
        raise NotImplementedError

    def step(self) -> None:
        """Move every parameter that has a gradient."""
        moving, rates = list(with_gradients(self.params)), self.rates()
        if self.schedule is not None:
            rates["lr"] = self._next_in_schedule(self.schedule)
        if "max_grad_norm" in rates:
            moving = _clipped(moving, rates.pop("max_grad_norm"))
        rates, dtype = self.rates_for_a_step(rates, moving), None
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

    def _next_in_schedule(self, schedule: Schedule) -> Any:
        step = array_of(self.schedule_step)
        lr = as_floats(array_of(schedule(step)), FLOAT64, "The schedule's result")
        if lr.ndim or not runtime_check((lr >= 0) & (lr < math.inf)):
            raise ValueError(
                f"The schedule gives the learning rate {lr} at step {step:.0f}, counting from 0. "
                "It must give one finite number of 0 or more; np.maximum(rate, 0) keeps it from going lower."
            )
        assign(self.schedule_step, step + 1)
        return lr

    def state_of(self, p: Value) -> State:
        """What it remembers about one parameter."""
        memory = self.state.get(p)
        if memory is None:
            memory = self.state[p] = tuple(leaf(part, False) for part in self.initial_state(p))
        if memory and memory[0].dtype != p.dtype:  # The model was converted, which a trace must not repeat.
            with set_mode(trace=None):
                for value in memory:
                    assign(value, array_of(value).astype(p.dtype))
        return tuple(map(array_of, memory))

    def remembered_values(self) -> dict[str, Value]:
        memories = enumerate(self.state.values())
        values = {f"{i}.{name}": x for i, memory in memories for name, x in zip(self.remembers, memory)}
        return values | {"schedule_step": self.schedule_step}

    def _settings(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in (*self._rates, *self.switches)}
        return settings if self.schedule is None else settings | {"lr": SCHEDULED}

    def _set(self, settings: dict[str, Any]) -> None:
        if self.schedule is None and settings["lr"] == SCHEDULED:
            raise ValueError(
                "The state is of an optimiser whose lr is a schedule, and it holds no code. "
                "Build the optimiser with that schedule as its lr, and it will go on from the same step."
            )
        super()._set(settings if self.schedule is None else settings | {"lr": self.schedule})
        self.rates()


def _clipped(moving: Moving, limit: Any) -> Moving:
    """With the gradients shortened, all by one factor, so that together they are no longer than `limit`."""
    length = np.sqrt(sum(np.vdot(g, g).astype(FLOAT64) for _, _, g in moving))
    factor = np.minimum(limit / (length + 1e-6), 1.0)
    return [(p, old, g * factor.astype(old.dtype)) for p, old, g in moving]
