"""`fit`: the whole training loop in one call."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from numbers import Real
from typing import Any

import numpy as np

from .. import nn, optim
from ..autograd.base.mode import set_mode
from ..nn.module import Modes, evaluating
from ..nn.randomness import generator
from ..optim.optimizer import Optimizer
from ..optim.settings import checked, checked_count
from .auto import AutoLoop
from .batches import holds_a
from .data import Table, check_same_columns, checked_table, input_forms, split
from .eager import EagerLoop
from .history import History
from .loss_reader import declared
from .native import NativeLoop
from .problem import Problem
from .progress import Progress
from .run import Run
from .second_order import SQUARED_ERRORS, SecondOrderLoop, check_steady, is_small, is_steady_in_training
from .stopping import StopRules
from .units import RawUnitsLoop, StandardUnits, why_nothing_was_learned


def fit(
    model: Callable[..., Any],
    X: Any,
    Y: Any,
    optimizer: Optimizer | None = None,
    loss: Callable[..., Any] = nn.mse_loss,
    epochs: int = 1000,
    goal: float | None = None,
    batch_size: int | None = None,
    shuffle: bool = True,
    validation: Any = None,
    compile: bool | str = "auto",
    progress: bool | str = "auto",
    *,
    sample_weight: Any = None,
    patience: int = 20,
    min_change: float | None = None,
    time_limit: float | None = None,
    callback: Callable[[History], Any] | None = None,
    rng: Any = None,
) -> History:
    """Train `model` to map the rows of `X` to the rows of `Y`, and say how it went.

    >>> model = nn.Linear(1, 1)
    >>> fit(model, [0, 1, 2], [1, 3, 5], optim.SGD(model.parameters(), lr=0.1), goal=1e-9).stop_reason
    'goal'

    Args:
        optimizer: By default Levenberg-Marquardt for a small squared-error problem, otherwise Adam.
            Those, and your own Levenberg-Marquardt, make up for data that is far from ±1.
        loss: A function of (prediction, target), and of `sample_weight=` if rows have weights.
        epochs: The most passes over the data.
        goal: Stop once the loss on all training rows is this low.
        batch_size: Rows per step: 1 for per-sample training, None for all of them.
        shuffle: Take the rows in a new random order each epoch.
        validation: `(X, Y)`, or the fraction of rows to hold out. Training stops after `patience` epochs
            without a new lowest validation loss, and the model keeps the weights that gave the lowest.
        compile: Run as machine code: True, False, or "auto" for when it is safe and pays.
        progress: Show a bar: True, False, or "auto" for long runs in a terminal or notebook.
        sample_weight: How much each row counts.
        min_change: Stop once an epoch moves the weights by less than this fraction of their length.
            By default 1e-12; Levenberg-Marquardt instead goes on until no step lowers the loss.
        time_limit: Stop after the epoch in which this many seconds have passed.
        callback: Called with the history after each epoch. Return True to stop.
        rng: A seed or Generator for the shuffling and the validation split.

    Raises:
        DivergenceError: The loss ran away. The model keeps its last finite weights. If a NaN
            was the cause, `.loss` is the graph of the step where it began, for `diagnose`.
        KeyboardInterrupt: On Ctrl-C, with the run so far in its `.history` and in `model.history`.
    """
    deadline = time.perf_counter() + (
        np.inf if time_limit in (None, np.inf) else checked("time_limit", time_limit)
    )
    _check_settings(model, optimizer, loss, callback, goal, compile=compile, progress=progress)
    epochs, patience = checked_count("epochs", epochs, least=0), checked_count("patience", patience)
    batch_size = None if batch_size is None else checked_count("batch_size", batch_size)

    min_change = None if min_change is None else checked("min_change", min_change)
    check_same_columns(X, Y, validation)
    params = optimizer.params if optimizer else model.parameters()  # type: ignore[attr-defined]
    dtype = params[0].dtype if params else np.dtype(float)
    # One draw, however long the run: later random numbers must not depend on which loop ran.
    seed = generator(rng).integers(2**63)

    def set_up(x_dtype: np.dtype, vector: bool) -> tuple[Problem, "np.random.Generator"]:
        rng = np.random.default_rng(seed)
        train, held_out = split(checked_table(X, Y, sample_weight, dtype, x_dtype), validation, dtype, rng)
        if vector:
            train = train._replace(x=train.x[:, 0])
            held_out = held_out and held_out._replace(x=held_out.x[:, 0])
        chosen = optimizer or _default_optimizer(model, loss, train, batch_size, compile)
        return Problem(
            model, loss, chosen, train, held_out, batch_size, goal is not None, callback is not None
        ), rng

    # Divergence has an error of its own.
    with (
        set_mode(grad_enabled=True, jit_disabled=True),
        np.errstate(all="ignore"),
        ExitStack() as unless_it_starts,
    ):
        unless_it_starts.enter_context(evaluating(model))
        problem, rng = _first_that_works(set_up, input_forms(X, dtype, holds_a(nn.Embedding, model)))
        history = History(goal=goal, optimizer=type(problem.optimizer).__name__)
        second_order = isinstance(problem.optimizer, optim.LevenbergMarquardt)
        if second_order and optimizer is not None:  # The default was chosen for a steady model alone.
            check_steady(problem)
        # The user's own SGD or Adam takes the very steps that its settings describe.
        units = StandardUnits(problem) if second_order or optimizer is None else None
        loop = _loop(problem, units, history, compile, epochs)
        if min_change is None:
            # Levenberg-Marquardt's steps are also tiny while its damping falls, and it has a stop of its own.
            # A schedule may rise from zero.
            min_change = 0 if second_order or getattr(optimizer, "schedule", None) else 1e-12
        rules = StopRules(goal, min_change, patience if problem.validation else None, problem.initial_loss)
        shuffler = rng if shuffle and problem.batch_size < problem.train.rows else None
        unless_it_starts.close()
        Modes(model).set(False)  # and so it stays, ready to predict, but for the steps themselves
        Run(loop, rules, history, epochs, shuffler, deadline, callback, Progress(progress, epochs)).complete()
        if history.epochs and history.stop_reason != "goal":
            history.learned_nothing = why_nothing_was_learned(problem, history.final_loss, units)
    # Validation may have gone back to an earlier epoch.
    history.effective_parameters = problem.optimizer.state.get("effective_parameters")
    return history


def _first_that_works(set_up: Callable[..., Any], forms: list[tuple[np.dtype, bool]]) -> Any:
    """Set up with floats or, if the model cannot index by those, with integers."""
    errors: list[Exception] = []
    for form in forms:
        try:
            return set_up(*form)
        except (IndexError, TypeError, ValueError) as error:
            if not errors and isinstance(error, ValueError):
                raise
            errors.append(error)
    raise errors[:2][-1]  # what the model says about the inputs as they were given


def _loop(
    problem: Problem, units: StandardUnits | None, history: History, compile: bool | str, epochs: int
) -> EagerLoop:
    if units and units.layers:
        if units.last and isinstance(problem.optimizer, optim.Adam):
            problem.optimizer.eps *= (
                min(1.0, float(units.y.spread[0])) ** 2
            )  # Small targets, small gradients.
        return RawUnitsLoop(units, _loop(units.standard_problem(), None, history, compile, epochs))
    if not isinstance(problem.optimizer, optim.LevenbergMarquardt):
        return _first_order_loop(problem, history, compile, epochs)
    if compile is True or problem.batch_size < problem.train.rows:
        raise ValueError(
            "Levenberg-Marquardt takes all rows in each step and is not compiled. "
            f"Leave out {'compile=True' if compile is True else 'batch_size'}, or train with optim.Adam."
        )
    return SecondOrderLoop(problem, history)


def _first_order_loop(problem: Problem, history: History, compile: bool | str, epochs: int) -> EagerLoop:
    if compile == "auto":
        return AutoLoop(problem, history, epochs)
    history.compiled, history.compile_reason = bool(compile), f"compile={compile} was given"
    if not compile:
        return EagerLoop(problem)
    loop = NativeLoop(problem)
    loop.compile()
    return loop


def _default_optimizer(
    model: Any, loss: Any, train: Table, batch_size: int | None, compile: bool | str
) -> Optimizer:
    params = model.parameters()
    possible = declared(loss) in SQUARED_ERRORS and batch_size is None and compile is not True
    if (
        possible
        and is_small(train.y.size, sum(p.size for p in params))
        and is_steady_in_training(model, train.x)
    ):
        return optim.LevenbergMarquardt(params)
    # A whole-batch gradient has no noise, so it bears longer steps.
    return optim.Adam(params, lr=1e-2 if batch_size is None else 1e-3)


def _check_settings(model: Any, optimizer: Any, loss: Any, callback: Any, goal: Any, **switches: Any) -> None:
    if isinstance(model, type) or not (isinstance(model, nn.Module) or (callable(model) and optimizer)):
        raise TypeError("fit needs a Module such as nn.MLP([1, 5, 1]), or a function with an optimizer=.")
    if not (optimizer is None or isinstance(optimizer, Optimizer)):
        raise TypeError(
            f"optimizer must be an object built from model.parameters(), not {optimizer!r}: "
            "optim.LevenbergMarquardt(...), optim.Adam(...) or optim.SGD(...)."
        )
    if not callable(loss) or not (callback is None or callable(callback)):
        raise TypeError("loss and callback must be functions, as in loss=nn.mse_loss.")
    if goal is not None and not (isinstance(goal, Real) and np.isfinite(float(goal))):
        raise ValueError(f"goal must be a finite number or None, not {goal!r}.")
    for name, setting in switches.items():
        if setting not in (True, False, "auto"):
            raise ValueError(f'{name} must be True, False or "auto", not {setting!r}.')
