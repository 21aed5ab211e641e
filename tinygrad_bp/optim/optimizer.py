"""The base classes: `Optimizer` holds parameters and state, and `GradientOptimizer` has the `step`."""

import copy
import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..autograd import Value
from ..autograd.base.convert import FLOAT64, as_floats
from ..autograd.base.mode import mode, runtime_check, set_mode
from ..autograd.base.pytorch_hints import explains
from ..autograd.base.types import Operand
from ..autograd.internals.storage import (
    array_of,
    assign,
    clear_grads,
    record_empty_step,
    restart_records,
    with_gradients,
)
from ..autograd.value import leaf
from ..compiler.hot import Job, count_call
from ..graph.guards.objects import is_ours
from .schedules import Schedule
from .settings import Hyperparameter, LearningRate, Limit

State = tuple[Operand, ...]  # of one parameter, such as Adam's two moments
Hyperparameters = dict[str, Operand]
ParamGrads = list[tuple[Value, Operand, Operand]]  # (parameter, data, grad) for each that has a gradient

FEWEST_COMPILED = 2**15  # numbers in a parameter
SCHEDULED = "schedule"  # what a state_dict, which holds no code, has for such an lr


@explains({"param_groups": "optimizer.lr for the rate, and optimizer.params"})
class Optimizer:
    """Holds the parameters to train, each once, and the state that lasts from step to step."""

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
        restart_records(self.params)  # `diagnose` asks what has become of them since.
        # A parameter maps to a tuple of Values. A name maps to an immutable item, such as the damping.
        self.state: dict[Value | str, Any] = {}

    def trained_params(self) -> list[Value]:
        """The parameters that are not frozen. A step leaves the others, and their state, alone."""
        return [p for p in self.params if p.requires_grad]

    def zero_grad(self) -> None:
        """Forget the gradients, which would otherwise add up from one backward pass to the next."""
        clear_grads(self.params)

    def remembered_values(self) -> dict[str, Value]:
        """The Values that its steps update, apart from the parameters."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of its settings and its state, from which training can go on."""
        shapes = _shapes(self.params)
        values = {name: np.array(array_of(value)) for name, value in self.remembered_values().items()}
        state = {f"state.{name}": item for name, item in self.state.items() if type(name) is str}
        settings = {name: SCHEDULED if callable(x) else x for name, x in self._settings().items()}
        return {"type": type(self).__name__, "shapes": shapes, **settings, **values, **state}

    def completed_state(self, state: Mapping[str, Any], covered: list[Value]) -> dict[str, Any]:
        """The `state_dict` of an optimiser that held only the `covered` parameters, with the rest afresh."""
        return {**state, "shapes": _shapes(self.params)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`. It may lack the frozen parameters. If it fails, nothing changes."""
        trained = self.trained_params()
        if len(trained) < len(self.params) and state.get("shapes") == _shapes(trained):
            state = self.completed_state(state, trained)
        own, settings, values = self.state_dict(), self._settings(), self.remembered_values()
        for name, what in {"type": "kind of optimiser", "shapes": "shapes of parameters"}.items():
            if state.get(name) != own[name]:
                raise ValueError(f"The state is for the {what} {state.get(name)}, not {own[name]}.")
        for name in [*settings, *values]:
            if name not in state or np.shape(state[name]) != np.shape(own[name]):
                raise ValueError(f"The optimiser's state has no {name} of shape {np.shape(own[name])}.")
        arrays = {name: as_floats(state[name], None, name) for name in values}
        try:
            self._load_settings({name: state[name] for name in settings})
        except (TypeError, ValueError):
            self._load_settings(settings)
            for name, value in values.items():  # Setting `lr` restarts a schedule.
                assign(value, own[name][()])
            raise
        for name, value in values.items():
            assign(value, arrays[name])
        self.state = {key: item for key, item in self.state.items() if type(key) is not str}
        self.state |= {
            name.removeprefix("state."): state[name] for name in state if name.startswith("state.")
        }

    def _settings(self) -> dict[str, Any]:
        return {}

    def _load_settings(self, settings: dict[str, Any]) -> None:
        for name, setting in settings.items():
            setattr(self, name, setting)


class GradientOptimizer(Optimizer):
    """An optimiser whose `update` is arithmetic from (parameter, gradient, state) to (parameter, state).

    All that changes from step to step is kept in Values, so the same `step` runs eagerly and under a trace.
    """

    lr = LearningRate("The learning rate lr")
    max_grad_norm = Limit(optional=True)
    state_names: tuple[str, ...] = ()  # of the arrays in each parameter's state
    flags: tuple[str, ...] = ()  # the attributes that are True or False, for `state_dict`

    def __init__(self, params: Iterable[Value], lr: float | Schedule, max_grad_norm: float | None) -> None:
        super().__init__(params)
        self.schedule: Schedule | None = None
        self.schedule_step = Value(0.0, requires_grad=False)  # the steps taken since the schedule was set
        self._rates: dict[str, Value] = {}  # `Hyperparameter` fills these three.
        self._in_use: dict[str, bool] = {}
        self._refused: dict[str, tuple[Hyperparameter, object]] = {}
        self.lr, self.max_grad_norm = lr, max_grad_norm
        for p in self.params:
            self.state_values(p)

    def step(self) -> None:
        """Update every parameter that has a gradient and is not frozen."""
        params, h = with_gradients(self.trained_params()), self.hyperparameters()
        if not params:
            record_empty_step(self.trained_params())
        if self.schedule is not None:
            h["lr"] = self._next_in_schedule(self.schedule)
        if "max_grad_norm" in h:
            params = _clip_grad_norm(params, h.pop("max_grad_norm"))
        has_state = self.begin_step(h, params)

        # NumPy is as quick as compiled code for an update with less state.
        job = self._hot_job(h) if len(self.state_names) > 1 else None
        dtype, h_in_dtype = FLOAT64, h
        for i, (p, data, grad) in enumerate(params):
            if data.dtype is not dtype:  # A float64 rate would promote a float32 parameter.
                dtype = data.dtype
                h_in_dtype = {name: x.astype(dtype) for name, x in h.items()}
            if not has_state:
                new, _ = self.update(data, grad, (), h_in_dtype, i)
            elif job and data.size >= FEWEST_COMPILED:
                # A copy, since what a job holds must not keep its owner alive.
                update = partial(_update_with_state, copy.copy(self), self.state_values(p), tuple(h), i)
                new = job.run((p, i), update, data, grad, *h_in_dtype.values())
            else:
                new = self._updated(data, grad, self.state_values(p), h_in_dtype, i)
            if new.shape == data.shape and new.dtype is dtype:
                assign(p, new)
            else:
                p.data = new  # The user set a .grad of another shape or dtype: convert it, or raise.

    def _updated(
        self, p: Operand, g: Operand, state: tuple[Value, ...], h: Hyperparameters, i: int
    ) -> Operand:
        """Move one parameter's state on, and return its new data."""
        new, arrays = self.update(p, g, tuple(map(array_of, state)), h, i)
        for value, array in zip(state, arrays):
            assign(value, array if array.dtype is p.dtype else array.astype(p.dtype))
        return new

    def _hot_job(self, h: Hyperparameters) -> Job | None:
        """The job that compiles large updates, once it is hot. A user's own update may not be pure."""
        if mode.trace is not None or mode.jit_disabled or not is_ours(self.update.__module__):
            return None
        job = count_call(self, (*h, *(getattr(self, flag) for flag in self.flags)))
        return job if job.is_hot else None

    def begin_step(self, h: Hyperparameters, params: ParamGrads) -> bool:
        """Add to `h` what `update` needs for all parameters. Returns whether this step uses the state."""
        raise NotImplementedError

    def update(
        self, p: Operand, g: Operand, state: State, h: Hyperparameters, i: int
    ) -> tuple[Operand, State]:
        """The new data and the new state of the `i`th parameter that has a gradient."""
        raise NotImplementedError

    def hyperparameters(self) -> Hyperparameters:
        """Those that are on, as float64. Raises if one has been set to a bad number."""
        if self._refused:
            hyperparameter, number = next(iter(self._refused.values()))
            hyperparameter.checked(number)
        h = {}
        for name, is_on in self._in_use.items():
            if is_on:
                h[name] = array_of(self._rates[name])
        return h

    def last_scheduled_lr(self) -> float | None:
        """The learning rate of the last step, if the present schedule gave it."""
        steps = array_of(self.schedule_step)
        if self.schedule is None or steps == 0:
            return None
        return float(array_of(self.schedule(steps - 1)))

    def _next_in_schedule(self, schedule: Schedule) -> Operand:
        step = array_of(self.schedule_step)
        lr = as_floats(array_of(schedule(step)), FLOAT64, "The schedule's result")
        if lr.ndim or not runtime_check((lr >= 0) & (lr < math.inf)):
            raise ValueError(
                f"The schedule gives the learning rate {lr} at step {step:.0f}, counting from 0. "
                "It must give one finite number of 0 or more; np.maximum(rate, 0) keeps it from going lower."
            )
        assign(self.schedule_step, step + 1)
        return lr

    def state_values(self, p: Value) -> tuple[Value, ...]:
        """One parameter's state, which starts as zeros."""
        values = self.state.get(p)
        if values is None:
            values = tuple(leaf(np.zeros(p.shape, p.dtype)[()], False) for _ in self.state_names)
            self.state[p] = values
        if values[0].dtype != p.dtype:  # The model was converted. A trace must not repeat this conversion.
            with set_mode(trace=None):
                for value in values:
                    assign(value, array_of(value).astype(p.dtype))
        return values

    def remembered_values(self) -> dict[str, Value]:
        values = {
            f"{i}.{name}": value
            for i, state in enumerate(self.state.values())
            for name, value in zip(self.state_names, state)
        }
        return values | {"schedule_step": self.schedule_step}

    def completed_state(self, state: Mapping[str, Any], covered: list[Value]) -> dict[str, Any]:
        completed, places = super().completed_state(state, covered), {p: i for i, p in enumerate(covered)}
        for i, p in enumerate(self.params):
            for name in self.state_names:
                saved = state.get(f"{places[p]}.{name}") if p in places else np.zeros(p.shape, p.dtype)
                completed[f"{i}.{name}"] = saved
        return completed

    def _settings(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in (*self._rates, *self.flags)}
        return settings if self.schedule is None else settings | {"lr": self.schedule}

    def _load_settings(self, settings: dict[str, Any]) -> None:
        if settings["lr"] == SCHEDULED:
            if self.schedule is None:
                raise ValueError(
                    "The state is of an optimiser whose lr is a schedule, and it holds no code. "
                    "Build the optimiser with that schedule as its lr, and it will go on from the same step."
                )
            settings = settings | {"lr": self.schedule}
        super()._load_settings(settings)
        self.hyperparameters()


def _shapes(params: list[Value]) -> str:
    return str([p.shape for p in params])


def _update_with_state(
    optimizer: GradientOptimizer, state: tuple[Value, ...], names: tuple[str, ...], i: int, *arrays: Operand
) -> Operand:
    p, g, *hyperparameters = arrays
    return optimizer._updated(p, g, state, dict(zip(names, hyperparameters)), i)


def _clip_grad_norm(params: ParamGrads, max_norm: Operand) -> ParamGrads:
    """Scale all gradients by one factor, so that their joint norm is at most `max_norm`."""
    norm = np.sqrt(sum(np.vdot(grad, grad).astype(FLOAT64) for _, _, grad in params))
    factor = np.minimum(max_norm / (norm + 1e-6), 1.0)
    return [(p, data, grad * factor.astype(data.dtype)) for p, data, grad in params]
