"""The training loop in plain Python."""

from collections.abc import Callable

import numpy as np

from ..autograd import Value
from ..autograd.internals.storage import array_of
from .data import Table
from .problem import Problem, movement

MOST_STEPS_REPLAYED = 50_000
# The losses, the two numbers of `movement`, and how many rows a classifier got right.
# For other models, a loop may leave out the last two.
REPORT = ["loss", "val_loss", "change", "size", "right", "val_right"]

Totals = tuple[float, float]  # a loss, and the rows that were right


class EagerLoop:
    """Runs epochs. Other loops replace `epoch`, or all of `run`."""

    settled = False  # set by a loop that knows that it can get no further

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def epochs_at_once(self) -> int:
        """How many epochs `run` should get. More than one means that it can be rewound and run again."""
        return 1

    def run(self, count: int, orders: np.ndarray | None) -> np.ndarray:
        """Train for `count` epochs, taking the rows in each of the `orders`.

        Returns the `REPORT` of each epoch, as a row.
        """
        problem, params = self.problem, self.problem.optimizer.params
        report = np.empty((count, len(REPORT)))
        for i in range(count):
            before = [array_of(p) for p in params]
            loss, right = self.epoch(None if orders is None else orders[i])
            val_loss, val_right = self.score(problem.validation) if problem.validation else (np.nan, 0)
            report[i] = loss, val_loss, *movement(before, [array_of(p) for p in params]), right, val_right
        return report

    def epoch(self, order: np.ndarray | None) -> Totals:
        """One pass over the rows."""
        totals = self.steps(order, range(self.problem.steps_per_epoch), (0.0, 0.0))
        return self.score(self.problem.train) if self.problem.exact_loss else totals

    def steps(self, order: np.ndarray | None, batches: range, totals: Totals) -> Totals:
        """Take a step on each of these batches, and add to the epoch's totals."""
        problem, (total, right) = self.problem, totals
        with problem.training():
            for number in batches:
                batch = problem.batch(number, order)
                _, loss, hits = problem.step(batch)
                total += float(loss) * problem.share_of_epoch(batch.rows)
                right += hits
        return total, right

    def score(self, table: Table) -> Totals:
        return self.problem.score(table)

    def first_fault(self, order: np.ndarray | None, is_huge: Callable[[float], bool]) -> Value | None:
        """Replay a failed epoch, for the graph of a step where a NaN or infinity came before any blow-up."""
        problem, start = self.problem, self.problem.snapshot()
        try:
            with problem.training():
                for number in range(min(problem.steps_per_epoch, MOST_STEPS_REPLAYED)):
                    loss, *_ = problem.step(problem.batch(number, order))
                    if np.isfinite(array_of(loss)) and is_huge(array_of(loss)):
                        break
                    numbers = [
                        array_of(loss),
                        *(p.grad for p in problem.optimizer.params if p.grad is not None),
                    ]
                    if not all(np.isfinite(x).all() for x in numbers):
                        return loss
            return None
        finally:
            problem.restore(start)
