"""`fit`: the whole training loop in one call. It sets up a `Problem` and a loop, and then runs the epochs."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import nn, optim
from ..autograd import Value
from ..autograd.base.mode import set_mode
from ..autograd.base.types import ArrayLike
from ..nn.module import evaluating
from ..nn.randomness import generator
from ..optim.optimizer import GradientOptimizer, Optimizer
from ..optim.settings import checked, checked_count
from .batches import holds_a
from .checkpoints import Checkpoint, Checkpoints
from .checks import check_problem, check_settings
from .data import InputForm, Table, check_same_columns, checked_tables, input_forms
from .history import History
from .loops.auto import AutoLoop
from .loops.compiled import CompiledLoop, CompileOnce
from .loops.eager import EagerLoop, Order
from .loops.second_order import SecondOrderLoop, is_deterministic, is_small
from .loss_info import SQUARED_ERRORS, Loss
from .problem import Model, Problem
from .progress import display_for
from .stopping import BLOWN_UP_AT_THE_END, DivergenceError, EpochReport, StopRules
from .units import StandardUnits, StandardUnitsLoop, why_nothing_was_learned


def fit(
    model: Model,
    X: ArrayLike,
    Y: ArrayLike,
    optimizer: Optimizer | None = None,
    loss: Callable[..., Any] = nn.mse_loss,
    epochs: int = 1000,
    goal: float | None = None,
    batch_size: int | None = None,
    shuffle: bool = True,
    validation: float | Sequence[ArrayLike] | None = None,
    compile: bool | str | CompileOnce = "auto",
    progress: bool | str = "auto",
    *,
    sample_weight: ArrayLike | None = None,
    patience: int = 20,
    min_change: float | None = None,
    time_limit: float | None = None,
    callback: Callable[[History], object] | None = None,
    rng: "int | np.random.Generator | None" = None,
) -> History:
    """Train `model` to map the rows of `X` to the rows of `Y`, and say how it went.

    >>> model = nn.Linear(1, 1)
    >>> fit(model, [0, 1, 2], [1, 3, 5], optim.SGD(model.parameters(), lr=0.1), goal=1e-9).stop_reason
    'goal'

    Args:
        optimizer: By default Levenberg-Marquardt for a small squared-error problem, otherwise Adam.
            Those, and your own Levenberg-Marquardt, make up for data that is far from ±1.
        loss: A function of (prediction, target), and of `sample_weight=` if rows have weights.
            If the model returns a tuple, that is the prediction.
        epochs: The most passes over the data.
        goal: Stop once the loss on all training rows is this low.
        batch_size: Rows per step: 1 for per-sample training, None for all of them.
        shuffle: Take the rows in a new random order each epoch.
        validation: `(X, Y)`, or the fraction of rows to hold out. Training stops after `patience` epochs
            without a new lowest validation loss, and the model keeps the weights that gave the lowest.
        compile: Run as machine code: True, False, or "auto" for when it is safe and pays; see
            `history.compile_reason`. Levenberg-Marquardt is never compiled, so True makes Adam the default.
        progress: Show a bar: True, False, or "auto" for long runs in a terminal or notebook.
            "plot" draws the loss as it falls in a notebook, and shows the bar elsewhere.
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
    seconds = np.inf if time_limit in (None, np.inf) else checked("time_limit", time_limit)
    deadline = time.perf_counter() + seconds
    once = None
    if isinstance(compile, CompileOnce):
        once, compile = compile, True
    check_settings(model, optimizer, loss, callback, goal, compile=compile, progress=progress)
    epochs, patience = checked_count("epochs", epochs, least=0), checked_count("patience", patience)
    batch_size = None if batch_size is None else checked_count("batch_size", batch_size)
    min_change = None if min_change is None else checked("min_change", min_change)
    check_same_columns(X, Y, validation)
    params = optimizer.params if optimizer else model.parameters()  # type: ignore[attr-defined]
    dtype = params[0].dtype if params else np.dtype(float)
    # One draw, however long the run: later random numbers must not depend on which loop ran.
    seed = generator(rng).integers(2**63)

    def set_up(form: InputForm) -> tuple[Problem, "np.random.Generator"]:
        own_rng = np.random.default_rng(seed)
        train, held_out = checked_tables(X, Y, sample_weight, validation, dtype, form, own_rng)
        chosen = optimizer or _default_optimizer(model, loss, train, batch_size, compile)
        problem = Problem(model, loss, chosen, train, held_out, batch_size)
        problem.measures_train_loss, problem.has_callback = goal is not None, callback is not None
        check_problem(problem)
        return problem, own_rng

    # Overflows get no warning, since divergence has an error of its own.
    with set_mode(grad_enabled=True, jit_disabled=True, fuses_layers=False), np.errstate(all="ignore"):
        with evaluating(model):  # If anything is refused, the model keeps its mode.
            problem, own_rng = _first_that_works(set_up, input_forms(X, dtype, holds_a(nn.Embedding, model)))
            history = History(goal=goal, optimizer=type(problem.optimizer).__name__)
            history.initial_loss = problem.initial_loss
            second_order = isinstance(problem.optimizer, optim.LevenbergMarquardt)
            if second_order and optimizer is not None:
                _check_second_order(problem, compile)
            # The user's own SGD or Adam takes the very steps that its settings describe.
            units = StandardUnits(problem) if second_order or optimizer is None else None
            if min_change is None:
                # Levenberg-Marquardt has a stop of its own, and a schedule may rise from zero.
                min_change = 0 if second_order or getattr(optimizer, "schedule", None) else 1e-12
            problem.measures_movement = min_change > 0
            loop = _choose_loop(problem, units, history, once or compile, epochs)
        problem.modes.set(False)  # and so it stays, ready to predict, but for the steps themselves

        rules = StopRules(goal, min_change, patience if problem.validation else None, problem.initial_loss)
        shuffler = own_rng if shuffle and problem.batch_size < problem.train.rows else None
        with closing(display_for(progress, history, epochs)) as display:
            _Run(loop, rules, history, epochs, shuffler, deadline, callback).train(display.show)
        if history.epochs and history.stop_reason != "goal":
            history.learned_nothing = why_nothing_was_learned(problem, history.final_loss, units)
    # Validation may have gone back to an earlier epoch.
    history.effective_parameters = problem.optimizer.state.get("effective_parameters")
    if history.epochs and isinstance(optimizer, GradientOptimizer):
        history.last_lr = optimizer.last_scheduled_lr()
    return history


@dataclass
class _Run:
    """The loop over epochs, with the same bookkeeping for eager, compiled and second-order training."""

    loop: EagerLoop
    rules: StopRules
    history: History
    epochs: int
    shuffler: "np.random.Generator | None"
    deadline: float
    callback: Callable[[History], object] | None
    first_nan: Value | None = None  # the loss of the step where a NaN began

    def train(self, show_progress: Callable[[], None]) -> None:
        """Train until a rule says stop. However that ends, leave the model with good weights."""
        problem, history = self.loop.problem, self.history
        self.checkpoints = checkpoints = Checkpoints(self.loop)
        # In a notebook nobody catches an interrupt, so the model keeps that history, until its next fit.
        attributes = vars(problem.model) if isinstance(problem.model, nn.Module) else {}
        if getattr(attributes.get("history"), "stop_reason", None) == "interrupted":
            del attributes["history"]
        if self.rules.goal is not None and problem.initial_loss <= self.rules.goal:
            history.stop_reason = "goal"
        try:
            while not history.stop_reason:
                history.stop_reason = self._some_epochs() if history.epochs < self.epochs else "epochs"
                show_progress()
        except KeyboardInterrupt as interrupt:
            self._finish_interrupted()
            interrupt.history = history  # type: ignore[attr-defined]
            if isinstance(attributes.get("history", history), History):
                attributes["history"] = history
            raise
        except BaseException:
            checkpoints.go_to(checkpoints.best or checkpoints.latest)
            raise
        finally:
            problem.optimizer.zero_grad()
        self._finish()

    def _some_epochs(self) -> str:
        """Run one epoch or, if compiled, many. Returns the reason to stop, or "" to go on."""
        loop, history, checkpoints = self.loop, self.history, self.checkpoints
        done = history.epochs
        count = 1 if self.callback else min(loop.epochs_at_once(), self.epochs - done)
        orders = self._row_orders(count)
        if self.callback:  # It may have changed the weights.
            checkpoints.latest = checkpoints.now()
        start = checkpoints.latest.snapshot

        report = loop.run(count, orders)
        kept, reason = self.rules.judge(report, done)
        if kept < count:
            checkpoints.go_to(Checkpoint(start, kept, orders))
        checkpoints.latest = checkpoints.now()
        if reason == "diverged" and isinstance(loop.problem.optimizer, GradientOptimizer):
            self.first_nan = loop.first_nan(None if orders is None else orders[kept], self.rules.diverged)
            checkpoints.go_to(checkpoints.latest)

        self._record(report, kept)
        best = self.rules.best_epoch - done
        if best > 0:
            checkpoints.best = checkpoints.latest if best == kept else Checkpoint(start, best, orders)
            history.best_epoch = self.rules.best_epoch
        if kept:
            checkpoints.before_latest = Checkpoint(start, kept - 1, orders)
            if self._callback_says_stop():
                return reason or "callback"
        if reason or loop.has_converged:
            return reason or "settled"
        return "time" if history.epochs < self.epochs and time.perf_counter() > self.deadline else ""

    def _row_orders(self, count: int) -> Order:
        if self.shuffler is None:
            return None
        orders = np.tile(np.arange(self.loop.problem.train.rows), (count, 1))
        return self.shuffler.permuted(orders, axis=1, out=orders)

    def _record(self, report: EpochReport, kept: int) -> None:
        problem, history = self.loop.problem, self.history
        history.loss += report.loss[:kept].tolist()
        if problem.is_correct:
            history.accuracy += _accuracies(report.correct[:kept], problem.train)
        if problem.validation:
            history.val_loss += report.val_loss[:kept].tolist()
        if problem.validation and problem.is_correct:
            history.val_accuracy += _accuracies(report.val_correct[:kept], problem.validation)

    def _callback_says_stop(self) -> bool:
        if self.callback is None:
            return False
        with set_mode(jit_disabled=False, fuses_layers=True):
            answer = self.callback(self.history)
        # Only True stops: a lambda that draws or logs returns whatever its last call did.
        return isinstance(answer, bool | np.bool_) and bool(answer)

    def _finish(self) -> None:
        problem, history, checkpoints = self.loop.problem, self.history, self.checkpoints
        if checkpoints.best:
            checkpoints.go_to(checkpoints.best)
        history.final_loss = problem.score(problem.train).loss
        # A loss summed during an epoch does not see what the epoch's last step did.
        if self.rules.diverged(history.final_loss, limit=BLOWN_UP_AT_THE_END):
            history.stop_reason, history.best_epoch = "diverged", None
            checkpoints.go_to(checkpoints.before_latest)
            for record in (history.loss, history.val_loss, history.accuracy, history.val_accuracy):
                del record[-1:]
            history.final_loss = problem.score(problem.train).loss
        if history.stop_reason == "diverged":
            raise DivergenceError(history, self.first_nan)

    def _finish_interrupted(self) -> None:
        """After Ctrl-C, which may come in the middle of a step: keep unfinished work only if it helped."""
        problem, history, checkpoints = self.loop.problem, self.history, self.checkpoints
        history.stop_reason = "interrupted"
        unfinished, unfinished_loss = checkpoints.now(), problem.score(problem.train).loss
        checkpoints.go_to(checkpoints.best or checkpoints.latest)
        history.final_loss = problem.score(problem.train).loss
        if checkpoints.best is None and unfinished_loss < history.final_loss:
            checkpoints.go_to(unfinished)
            history.final_loss = unfinished_loss


def _accuracies(correct: np.ndarray, table: Table) -> list[float]:
    return np.minimum(correct / table.total_weight, 1).tolist()


def _first_that_works(
    set_up: Callable[[InputForm], tuple[Problem, "np.random.Generator"]], forms: list[InputForm]
) -> tuple[Problem, "np.random.Generator"]:
    """Set up with floats or, if the model cannot index by those, with integers."""
    first, *others = forms
    try:
        return set_up(first)
    except (IndexError, TypeError) as error:
        errors: list[Exception] = [] if others else [error]
    for form in others:
        try:
            return set_up(form)
        except (IndexError, TypeError, ValueError) as error:
            errors.append(error)
    raise errors[0]  # what the model says about the inputs as they were given


def _default_optimizer(
    model: Any, loss: Callable[..., Any], train: Table, batch_size: int | None, compile: bool | str
) -> Optimizer:
    params = model.parameters()
    if (
        Loss(loss).ours in SQUARED_ERRORS
        and batch_size is None
        and compile is not True
        and is_small(train.y.size, sum(p.size for p in params if p.requires_grad))
        and is_deterministic(model, train.x)
    ):
        return optim.LevenbergMarquardt(params)
    # A whole-batch gradient has no noise, so it bears longer steps.
    return optim.Adam(params, lr=1e-2 if batch_size is None else 1e-3)


def _check_second_order(problem: Problem, compile: bool | str) -> None:
    if isinstance(problem.prediction, tuple | dict):
        raise ValueError(
            "Levenberg-Marquardt fits one output to Y, but this model returns several. Join them with "
            "np.concatenate(outputs, axis=1), or train with optim.Adam."
        )
    if not is_deterministic(problem.model, problem.train.x):
        raise ValueError(
            "Levenberg-Marquardt needs the same outputs from the same weights, but this model's differ "
            "from call to call. Take out its dropout, noise or running statistics, or train with optim.Adam."
        )
    if compile is True or problem.batch_size < problem.train.rows:
        raise ValueError(
            "Levenberg-Marquardt takes all rows in each step and is not compiled. "
            f"Leave out {'compile=True' if compile is True else 'batch_size'}, or train with optim.Adam."
        )


def _choose_loop(
    problem: Problem,
    units: StandardUnits | None,
    history: History,
    compile: bool | str | CompileOnce,
    epochs: int,
) -> EagerLoop:
    if units and units.layers:
        with units.in_forward():
            return StandardUnitsLoop(units, _choose_loop(problem, None, history, compile, epochs))
    if isinstance(problem.optimizer, optim.LevenbergMarquardt):
        return SecondOrderLoop(problem, history)
    if compile == "auto":
        return AutoLoop(problem, history, epochs)
    history.compiled, history.compile_reason = bool(compile), f"compile={bool(compile)} was given"
    if not compile:
        return EagerLoop(problem)
    if isinstance(compile, CompileOnce):
        return compile.loop_for(problem)
    loop = CompiledLoop(problem)
    loop.compile()
    return loop
