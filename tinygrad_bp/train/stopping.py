"""The stop rules. They judge many epochs at once, because a compiled loop runs many at once."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..autograd import Value
from ..autograd.base.types import Operand
from .history import History

BLOWN_UP = 1e12  # times the first loss: no run comes back from that, though it may stay finite for long
BLOWN_UP_AT_THE_END = 1e6  # with no epochs left to come back in


class EpochReport(NamedTuple):
    """What a loop says of the epochs that it ran. Each field has one number for each epoch."""

    loss: np.ndarray
    val_loss: np.ndarray
    change: np.ndarray  # the squared length of the weights' change
    size: np.ndarray  # the squared length of the weights
    correct: np.ndarray  # how many rows a classifier got right
    val_correct: np.ndarray


class DivergenceError(FloatingPointError):
    """Training ran away to huge or non-finite numbers. The model keeps its last finite weights.

    `history` is the run so far. If a NaN or infinity came first, `loss` is that step's graph, for `diagnose`.
    """

    def __init__(self, history: History, loss: Value | None = None) -> None:
        self.history, self.loss = history, loss
        if self.loss is None:
            cause = (
                "the loss or the weights became huge. Lower the learning rate, or scale X and Y to about ±1."
            )
        else:
            cause = (
                "a loss or a gradient became NaN or infinite. Catch this error and print "
                "bp.diagnose(error.loss) to see where; a lower learning rate may also keep clear of it."
            )
        epoch = history.epochs + 1
        super().__init__(
            f"Training diverged in epoch {epoch}: {cause} The model keeps its last finite weights."
        )

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.history, self.loss)  # so that it can come back from a worker process


@dataclass
class StopRules:
    goal: float | None
    min_change: float
    patience: int | None  # None without validation data
    initial_loss: float
    best_val_loss: float = np.inf
    best_epoch: int = 0

    def diverged(self, loss: Operand, size: Operand = 0.0, limit: float = BLOWN_UP) -> Operand:
        sound = (abs(loss) < limit * max(abs(self.initial_loss), 1.0)) & (size < np.inf)  # False for NaN
        return sound ^ True  # "not", for a bool and for an array alike

    def judge(self, report: EpochReport, done: int) -> tuple[int, str]:
        """How many reported epochs to keep, after `done` earlier ones; and why to stop there."""
        count = len(report.loss)
        # One epoch, as from the eager loop, is judged ten times as fast in plain floats.
        loss, val_loss, change, size = (x.item() if count == 1 else x for x in report[:4])
        met = {"diverged": self.diverged(loss, size)}
        if self.goal is not None:
            met["goal"] = loss <= self.goal
        if self.patience is not None:
            epochs = np.arange(done + 1, done + 1 + count)
            lowest = np.fmin.accumulate(np.append(self.best_val_loss, val_loss))
            best = np.maximum.accumulate(np.where(val_loss < lowest[:-1], epochs, self.best_epoch))
            met["validation"] = epochs - best >= self.patience
            if self.goal is not None:
                # The best epoch's weights are kept, so they must meet it.
                met["goal"] = met["goal"] & (best == epochs)
        met["settled"] = change < self.min_change**2 * size
        kept, reason = count, ""
        for rule, when in met.items():
            if when is not False and np.any(when) and (not reason or np.argmax(when) + 1 < kept):
                kept, reason = int(np.argmax(when)) + 1, rule
        if reason == "diverged":
            kept -= 1
        if self.patience is not None and kept:
            self.best_val_loss, self.best_epoch = lowest[kept], int(best[kept - 1])
        return kept, reason
