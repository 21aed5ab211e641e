"""`compile="auto"`: train eagerly until real calls have shown that compiling is safe, and then compile."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from ..compiler.payoff import FEWEST_STEPS, calls_to_repay
from ..graph.guards.state import Guards
from ..graph.guards.watch import Watch
from .data import Table
from .eager import EagerLoop, Totals
from .history import History
from .native import NativeLoop
from .problem import Problem

T = TypeVar("T")

TOO_SHORT = "the run is too short to repay compiling"


class AutoLoop(EagerLoop):
    """An epoch has up to three stages: "step" for each full batch, "last_step" for the rest, and "end".

    No stage is traced before a real call of it has been watched, and was pure. Those calls are part of the
    training, so a model that stays eager does just what it would do under `compile=False`.
    The job alone decides, never a clock or the cache, so a seeded run repeats bit for bit.
    """

    def __init__(self, problem: Problem, history: History, epochs: int) -> None:
        super().__init__(problem)
        self.history, self.epochs = history, epochs
        self.is_decided = epochs * problem.steps_per_epoch < FEWEST_STEPS
        self.steps_to_repay = 0.0
        self.eager_until = 0.0  # the epoch, after a change that may be one of many
        self._forget(TOO_SHORT)

    def _forget(self, reason: str) -> None:
        self.history.compiled, self.history.compile_reason = False, reason
        self.native: NativeLoop | None = None
        self.had_effects: set[str] = set()
        self._watch_again()

    def _watch_again(self) -> None:
        self.guards: list[Guards] = []
        self.unwatched = {"step"}
        if self.problem.last_batch:
            self.unwatched.add("last_step")
        if self.problem.exact_loss or self.problem.validation:
            self.unwatched.add("end")

    def _stay_eager(self, reason: str) -> None:
        self._forget(reason)
        self.is_decided = True

    def epochs_at_once(self) -> int:
        return self.native.epochs_at_once() if self.native and self.native.whole_epochs else 1

    def run(self, count: int, orders: np.ndarray | None) -> np.ndarray:
        if not all(guards.hold() for guards in (self.native or self).guards):
            self._forget("the callback changes something that the step reads")
            self.eager_until = self.history.epochs + max(
                self.steps_to_repay / self.problem.steps_per_epoch, 1
            )
        self._compile_if_ready(self.problem.full_batches)
        if self.native and self.native.whole_epochs:
            return self.native.run(count, orders)
        return super().run(count, orders)

    def steps(self, order: np.ndarray | None, batches: range, totals: Totals) -> Totals:
        full, done = self.problem.full_batches, batches.start
        while done < full and self._is_watching("step"):
            totals = self._watched("step", partial(super().steps, order, range(done, done + 1), totals))
            done += 1
        if done < full:
            self._compile_if_ready(full - done)
            if self.native and (compiled := self.native.rest_of_epoch(order, done, totals)):
                totals, done = compiled, batches.stop if self.native.whole_epochs else full
        totals = super().steps(order, range(done, full), totals)
        if max(done, full) < batches.stop:
            totals = self._watched("last_step", partial(super().steps, order, range(full, full + 1), totals))
        return totals

    def score(self, table: Table) -> tuple[float, float]:
        return self._watched("end", partial(super().score, table))

    def _is_watching(self, stage: str) -> bool:
        return stage in self.unwatched and not self.is_decided and self.history.epochs >= self.eager_until - 1

    def _watched(self, stage: str, call: Callable[[], T]) -> T:
        if not self._is_watching(stage):
            return call()
        watch = Watch(*self.problem.roots)
        result = watch.run(call)
        effect = next(iter(watch.effects), "") or watch.output or watch.unseen
        if not effect:
            self.guards.append(watch.guards.finish())
            self.unwatched.remove(stage)
            if not watch.users_code:  # Our own layers are pure in either mode and for any batch.
                self.unwatched.clear()
        elif stage in self.had_effects:
            self._stay_eager(f"the {'model' if stage == 'end' else 'training step'} {effect}")
        else:
            self.had_effects.add(stage)  # It may only have filled a cache, which other stages may read.
            self.native = None
            self._watch_again()
        return result

    def _compile_if_ready(self, steps_at_hand: int) -> None:
        """Compile whole epochs once all is watched; before that, the steps at hand if they alone repay it."""
        is_done = self.native and (self.native.whole_epochs or self.unwatched)
        if is_done or self.is_decided or "step" in self.unwatched or self.history.epochs < self.eager_until:
            return
        if self.unwatched and steps_at_hand <= self.steps_to_repay:
            return
        try:
            native = NativeLoop(self.problem, whole_epochs=not self.unwatched)
            self.steps_to_repay = calls_to_repay(native.traced_steps)
            if (self.epochs - self.history.epochs) * self.problem.steps_per_epoch <= self.steps_to_repay:
                self.is_decided = True
            elif not self.unwatched or steps_at_hand > self.steps_to_repay:
                native.compile()
                self.native = native
                self.history.compiled = True
                self.history.compile_reason = "the run is long enough to repay compiling"
        except Exception as error:  # Whatever a trace cannot do, the eager loop can, or has the words for.
            self._stay_eager(str(error).rstrip("."))
