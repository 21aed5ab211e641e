"""Running epochs in plain Python."""

from collections.abc import Callable

import numpy as np

from ...autograd import Value
from ...autograd.base.types import Operand
from ...autograd.internals.storage import array_of
from ..data import Table
from ..problem import Problem, Score
from ..stopping import EpochReport

MOST_STEPS_REPLAYED = 50_000

Order = np.ndarray | None  # of the rows, in one epoch or in each of several; None leaves them as they are


class EagerLoop:
    """Other loops replace `epoch` or `steps`, or all of `run`."""

    has_converged = False  # set by a loop that knows that it can get no further

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def epochs_at_once(self) -> int:
        """How many epochs `run` should get. More than one means that it can be rewound and run again."""
        return 1

    def run(self, count: int, orders: Order) -> EpochReport:
        """Train for `count` epochs."""
        problem, params, rows = self.problem, self.problem.optimizer.params, []
        for i in range(count):
            before = [array_of(p) for p in params]
            train = self.epoch(None if orders is None else orders[i])
            validation = self.score(problem.validation) if problem.validation else Score(np.nan)
            change, size = movement(before, [array_of(p) for p in params])
            rows.append((train.loss, validation.loss, change, size, train.correct, validation.correct))
        return EpochReport(*np.array(rows, float).T)

    def epoch(self, order: Order) -> Score:
        """One pass over the rows."""
        total = self.steps(order, range(self.problem.steps_per_epoch), Score())
        return self.score(self.problem.train) if self.problem.measures_train_loss else total

    def steps(self, order: Order, batches: range, total: Score) -> Score:
        """Take a step on each of these batches, and add their scores to the epoch's `total`."""
        problem, (loss, correct) = self.problem, total
        with problem.training():
            for number in batches:
                batch = problem.batch(number, order)
                score = self.step(batch)
                loss += float(score.loss) * problem.weight_in_epoch(batch.rows)
                correct += score.correct
        return Score(loss, correct)

    def step(self, batch: Table) -> Score:
        return self.problem.step(batch)[1]

    def score(self, table: Table) -> Score:
        return self.problem.score(table)

    def first_nan(self, order: Order, is_huge: Callable[[float], bool]) -> Value | None:
        """Replay a failed epoch, for the loss of a step where a NaN or infinity came before any blow-up."""
        problem = self.problem
        with problem.training():
            for number in range(min(problem.steps_per_epoch, MOST_STEPS_REPLAYED)):
                loss, _ = problem.step(problem.batch(number, order))
                if np.isfinite(loss.data) and is_huge(loss.data):
                    break
                grads = [p.grad for p in problem.optimizer.params if p.grad is not None]
                if not all(np.isfinite(x).all() for x in [loss.data, *grads]):
                    return loss
        return None


def movement(before: list[Operand], after: list[Operand]) -> tuple[Operand, Operand]:
    """The squared length of the weights' change, which is 0 if `before` is empty, and of the weights."""
    steps = (new - old for old, new in zip(before, after))
    change, size = (sum(np.vdot(x, x) for x in arrays) for arrays in (steps, after))
    return change, size
