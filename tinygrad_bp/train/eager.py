"""The training loop in plain Python."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..autograd import Value
from ..autograd.value import raw
from .problem import Problem, movement

MOST_STEPS_REPLAYED = 50_000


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

        Returns one row per epoch: loss, validation loss, and the two numbers of `movement`.
        """
        problem, params = self.problem, self.problem.optimizer.params
        report = np.empty((count, 4))
        for i in range(count):
            before = [raw(p) for p in params]
            loss = self.epoch(None if orders is None else orders[i])
            val_loss = problem.measure(problem.validation) if problem.validation else np.nan
            report[i] = loss, val_loss, *movement(before, [raw(p) for p in params])
        return report

    def epoch(self, order: np.ndarray | None) -> float:
        """One pass over the rows. Returns its loss."""
        problem, total = self.problem, 0.0
        with problem.training():
            for loss, rows in self._steps(order):
                total += float(raw(loss)) * problem.share_of_epoch(rows)
        return problem.measure(problem.train) if problem.exact_loss else total

    def _steps(self, order: np.ndarray | None) -> Iterator[tuple[Value, int]]:
        """Takes each step of an epoch, and gives its loss and its number of rows."""
        problem = self.problem
        for start in range(0, problem.train.rows, problem.batch_size):
            rows: Any = slice(start, start + problem.batch_size)
            batch = problem.train.take(rows if order is None else order[rows])
            yield problem.step(batch), batch.rows

    def first_fault(self, order: np.ndarray | None, is_huge: Callable[[float], bool]) -> Value | None:
        """Replay a failed epoch, for the graph of a step where a NaN or infinity came before any blow-up."""
        problem, start = self.problem, self.problem.snapshot()
        try:
            with problem.training():
                for loss, _ in itertools.islice(self._steps(order), MOST_STEPS_REPLAYED):
                    if np.isfinite(raw(loss)) and is_huge(raw(loss)):
                        break
                    numbers = [raw(loss), *(p.grad for p in problem.optimizer.params if p.grad is not None)]
                    if not all(np.isfinite(x).all() for x in numbers):
                        return loss
            return None
        finally:
            problem.restore(start)
