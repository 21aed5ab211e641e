"""`compile="auto"`: train eagerly until real calls have shown that compiling is safe, and then compile.

No stage of an epoch (see `compiled.py`) is traced before a real call of it has been watched, and was pure.
Those calls are part of the training, so a model that stays eager does just what it does under
`compile=False`. The job alone decides, never a clock or the cache, so a seeded run repeats bit for bit.

Watching and tracing take as long as a hundred small steps, so a short run's first step is a plain one, whose
graph shows whether the run is too short to be worth them.

If not, it watches, traces, estimates the gain, and compiles, in up to two rounds: the full batches alone as
soon as "step" is watched, if the rest of that epoch repays it; then whole epochs, once every stage is
watched. If a guard fails later, as after a callback's change, it trains eagerly for about as long as
compiling takes, and then starts over.
"""

from collections.abc import Callable
from functools import partial

from ...compiler.payoff import FEWEST_STEPS, MAYBE_TOO_FEW_STEPS, calls_to_repay, fewest_steps_to_repay
from ...graph.guards.state import Guards
from ...graph.guards.watch import Watch
from ..data import Table
from ..history import History
from ..problem import Problem, Score
from ..stopping import EpochReport
from .compiled import CompiledLoop
from .eager import EagerLoop, Order


class AutoLoop(EagerLoop):
    def __init__(self, problem: Problem, history: History, epochs: int) -> None:
        super().__init__(problem)
        self.history, self.epochs = history, epochs
        self.total_steps = epochs * problem.steps_per_epoch
        self.gave_up = self.total_steps < FEWEST_STEPS
        self.needs_plain_step = self.total_steps <= MAYBE_TOO_FEW_STEPS
        self.steps_to_repay = 0.0
        self.eager_until = 0.0  # an epoch; after a change, which may be one of many, compiling waits
        self.had_effects: set[str] = set()  # Each stage gets a second try, as its first may fill a cache.
        self._start_over("the run is too short to repay compiling")  # unless another reason turns up

    def _start_over(self, reason: str) -> None:
        self.history.compiled, self.history.compile_reason = False, reason
        self.compiled: CompiledLoop | None = None
        self.guards: list[Guards] = []  # of the calls that were watched
        self.unwatched = {"step"}
        if self.problem.last_batch:
            self.unwatched.add("last_step")
        if self.problem.measures_train_loss or self.problem.validation:
            self.unwatched.add("end")

    def _give_up(self, reason: str) -> None:
        self._start_over(reason)
        self.gave_up = True

    def epochs_at_once(self) -> int:
        return self.compiled.epochs_at_once() if self.compiled and self.compiled.whole_epochs else 1

    def run(self, count: int, orders: Order) -> EpochReport:
        if not (self.compiled.guards_hold() if self.compiled else all(x.hold() for x in self.guards)):
            self._start_over("the callback changes something that the step reads")
            self.had_effects.clear()
            epochs_to_repay = self.steps_to_repay / self.problem.steps_per_epoch
            self.eager_until = self.history.epochs + max(epochs_to_repay, 1)
        self._compile_if_ready(self.problem.full_batches)
        if self.compiled and self.compiled.whole_epochs:
            return self.compiled.run(count, orders)
        return super().run(count, orders)

    def steps(self, order: Order, batches: range, total: Score) -> Score:
        """An epoch that begins eagerly. Machine code takes over in the middle of it, if it can."""
        full, done = self.problem.full_batches, batches.start
        while done < full and (self.needs_plain_step or self._is_watching("step")):
            total = self._watch("step", partial(super().steps, order, range(done, done + 1), total))
            done += 1
        if done < full:
            self._compile_if_ready(full - done)
            if self.compiled and (score := self.compiled.rest_of_epoch(order, done, total)):
                if self.compiled.whole_epochs:
                    return score
                total = score
            else:
                total = super().steps(order, range(done, full), total)
        if full < batches.stop:
            total = self._watch("last_step", partial(super().steps, order, range(full, batches.stop), total))
        return total

    def step(self, batch: Table) -> Score:
        loss, score = self.problem.step(batch)
        if self.needs_plain_step:
            self.needs_plain_step = False
            self.gave_up |= self.total_steps <= fewest_steps_to_repay(loss)
        return score

    def score(self, table: Table) -> Score:
        return self._watch("end", partial(super().score, table))

    def _is_watching(self, stage: str) -> bool:
        # Watching resumes an epoch before compiling may, to see whether things now stay as they are.
        return stage in self.unwatched and not self.gave_up and self.history.epochs + 1 >= self.eager_until

    def _watch(self, stage: str, call: Callable[[], Score]) -> Score:
        if self.needs_plain_step or not self._is_watching(stage):
            return call()
        watch = Watch(*self.problem.roots)
        score = watch.run(call)
        effect = watch.effects[0] if watch.effects else watch.output or watch.unseen
        if not effect:
            self.guards.append(watch.guards.finish())
            self.unwatched.remove(stage)
            if not watch.users_code:  # Our own layers are pure in either mode and for any batch.
                self.unwatched.clear()
        elif stage in self.had_effects:
            self._give_up(f"the {'model' if stage == 'end' else 'training step'} {effect}")
        else:  # It may only have filled a cache, which the other stages may read.
            self.had_effects.add(stage)
            self._start_over(self.history.compile_reason)
        return score

    def _compile_if_ready(self, steps_at_hand: int) -> None:
        """Compile whole epochs once all is watched; before that, the steps at hand if they alone repay it."""
        if self.gave_up or "step" in self.unwatched or self.history.epochs < self.eager_until:
            return
        if self.compiled and self.compiled.whole_epochs:
            return
        if self.unwatched and (self.compiled or steps_at_hand <= self.steps_to_repay):
            return
        try:
            loop = CompiledLoop(self.problem, whole_epochs=not self.unwatched)
            self.steps_to_repay = calls_to_repay([stage.graph for stage in loop.traced.values()])
            if (self.epochs - self.history.epochs) * self.problem.steps_per_epoch <= self.steps_to_repay:
                self.gave_up = True
            elif loop.whole_epochs or steps_at_hand > self.steps_to_repay:
                loop.compile()
                self.compiled, self.history.compiled = loop, True
                self.history.compile_reason = "the run is long enough to repay compiling"
        except Exception as error:  # Whatever a trace cannot do, the eager loop can, or explains.
            self._give_up(str(error).rstrip("."))
