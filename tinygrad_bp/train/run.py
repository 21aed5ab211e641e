"""Driving a loop to its end: the same bookkeeping for eager, compiled and second-order training."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..autograd import Value
from ..autograd.base.mode import set_mode
from ..nn import Module
from ..optim.optimizer import GradientOptimizer
from .data import Table
from .eager import REPORT, EagerLoop
from .history import History
from .problem import Snapshot
from .progress import Progress
from .stopping import BLOWN_UP_AT_THE_END, DivergenceError, StopRules

# A point in training: a snapshot, and the epochs to run again from it, with their row orders.
Bookmark = tuple[Snapshot, int, np.ndarray | None]


@dataclass
class Run:
    loop: EagerLoop
    rules: StopRules
    history: History
    epochs: int
    shuffler: "np.random.Generator | None"
    deadline: float
    callback: Callable[[History], Any] | None
    progress: Progress
    best: Bookmark | None = None
    fault: Value | None = None  # the graph of the step where a NaN began

    def complete(self) -> History:
        """Train until a rule says stop. However that ends, leave the model with good weights."""
        problem, history = self.loop.problem, self.history
        self.last_good = problem.snapshot()  # the weights after the history's last epoch
        self.before_last_epoch: Bookmark = (self.last_good, 0, None)
        # In a notebook nobody catches an interrupt, so the model keeps that history, until its next fit.
        attributes = vars(problem.model) if isinstance(problem.model, Module) else {}
        if getattr(attributes.get("history"), "stop_reason", None) == "interrupted":
            del attributes["history"]
        if self.rules.goal is not None and problem.initial_loss <= self.rules.goal:
            history.stop_reason = "goal"
        began = time.perf_counter()
        try:
            while not history.stop_reason:
                history.stop_reason = self._advance() or ""
                self.progress.show(history, time.perf_counter() - began)
        except KeyboardInterrupt as interrupt:
            self._finish_early()
            interrupt.history = history  # type: ignore[attr-defined]
            if isinstance(attributes.get("history", history), History):
                attributes["history"] = history
            raise
        except BaseException:
            self._rewind(self.best or (self.last_good, 0, None))
            raise
        finally:
            self.progress.close()
            problem.optimizer.zero_grad()
        self._finish()
        if history.stop_reason == "diverged":
            raise DivergenceError(history, self.fault)
        return history

    def _advance(self) -> str | None:
        """Run some epochs, and return the reason to stop if there is one."""
        loop, history, done = self.loop, self.history, self.history.epochs
        if done == self.epochs:
            return "epochs"
        count = 1 if self.callback else min(loop.epochs_at_once(), self.epochs - done)
        orders = self._orders(count)
        if self.callback:  # It may have changed the weights.
            self.last_good = loop.problem.snapshot()
        start = self.last_good
        report = loop.run(count, orders)
        kept, reason = self.rules.judge(report, done)
        if kept < count:
            self._rewind((start, kept, orders))
        if reason == "diverged" and isinstance(loop.problem.optimizer, GradientOptimizer):
            self.fault = loop.first_fault(None if orders is None else orders[kept], self.rules.diverged)
        self.last_good = loop.problem.snapshot()
        history.loss += report[:kept, 0].tolist()
        if loop.problem.hits:
            history.accuracy += _shares(report[:kept, REPORT.index("right")], loop.problem.train)
            history.val_accuracy += _shares(report[:kept, REPORT.index("val_right")], loop.problem.validation)
        if loop.problem.validation:
            history.val_loss += report[:kept, 1].tolist()
            if (best := self.rules.best_epoch - done) > 0:
                self.best = (self.last_good, 0, None) if best == kept else (start, best, orders)
                history.best_epoch = self.rules.best_epoch
        if kept:
            self.before_last_epoch = (start, kept - 1, orders)
            # Only True stops: a lambda that draws or logs returns whatever its last call did.
            if self.callback and isinstance(answer := self._call_back(), bool | np.bool_) and answer:
                reason = reason or "callback"
        if reason is None and loop.settled:
            return "settled"
        return reason or (
            "time" if done + kept < self.epochs and time.perf_counter() > self.deadline else None
        )

    def _call_back(self) -> Any:
        assert self.callback
        with set_mode(jit_disabled=False):
            return self.callback(self.history)

    def _orders(self, count: int) -> np.ndarray | None:
        if self.shuffler is None:
            return None
        orders = np.tile(np.arange(self.loop.problem.train.rows), (count, 1))
        return self.shuffler.permuted(orders, axis=1, out=orders)

    def _rewind(self, bookmark: Bookmark) -> None:
        snapshot, count, orders = bookmark
        self.loop.problem.restore(snapshot)
        if count:
            self.loop.run(count, orders)

    def _finish(self) -> None:
        problem, history = self.loop.problem, self.history
        if self.best is not None:
            self._rewind(self.best)
        history.final_loss = problem.measure(problem.train)
        # A loss summed during an epoch does not see what the epoch's last step did.
        if self.rules.diverged(history.final_loss, limit=BLOWN_UP_AT_THE_END):
            history.stop_reason, history.best_epoch = "diverged", None
            self._rewind(self.before_last_epoch)
            for record in (history.loss, history.val_loss, history.accuracy, history.val_accuracy):
                del record[-1:]
            history.final_loss = problem.measure(problem.train)

    def _finish_early(self) -> None:
        """After Ctrl-C, which may come in the middle of a step: keep unfinished work only if it helped."""
        problem, history = self.loop.problem, self.history
        history.stop_reason = "interrupted"
        unfinished, its_loss = problem.snapshot(), problem.measure(problem.train)
        self._rewind(self.best or (self.last_good, 0, None))
        history.final_loss = problem.measure(problem.train)
        if self.best is None and its_loss < history.final_loss:
            problem.restore(unfinished)
            history.final_loss = its_loss


def _shares(right: np.ndarray, table: Table | None) -> list[float]:
    return np.minimum(right / table.total_weight, 1).tolist() if table else []
