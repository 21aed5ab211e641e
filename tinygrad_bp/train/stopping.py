"""The stop rules. They judge many epochs at once, because a compiled loop runs many at once."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..autograd import Value
from .history import History

BLOWN_UP = 1e12  # times the first loss: no run comes back from that, though it may stay finite for long
BLOWN_UP_AT_THE_END = 1e6  # with no epochs left to come back in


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

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.history, self.loss)  # so that it can come back from a worker process


@dataclass
class StopRules:
    goal: float | None
    min_change: float
    patience: int | None  # None without validation data
    initial_loss: float
    best_val_loss: float = np.inf
    best_epoch: int = 0

    def diverged(self, loss: Any, size: Any = 0.0, limit: float = BLOWN_UP) -> Any:
        sound = (abs(loss) < limit * max(abs(self.initial_loss), 1.0)) & (size < np.inf)  # False for NaN
        return sound ^ True

    def judge(self, report: np.ndarray, done: int) -> tuple[int, str | None]:
        """How many reported epochs to keep, after `done` earlier ones; and why to stop there."""
        # One epoch at a time, as in the eager loop, is judged ten times as fast in plain floats.
        loss, val_loss, change, size = report[0, :4].tolist() if len(report) == 1 else report.T[:4]
        met = {"diverged": self.diverged(loss, size)}
        if self.goal is not None:
            met["goal"] = loss <= self.goal
        if self.patience is not None:
            epochs = np.arange(done + 1, done + 1 + len(report))
            lowest = np.fmin.accumulate(np.append(self.best_val_loss, val_loss))
            best = np.maximum.accumulate(np.where(val_loss < lowest[:-1], epochs, self.best_epoch))
            met["validation"] = epochs - best >= self.patience
            if self.goal is not None:
                # The best epoch's weights are kept, so they must meet it.
                met["goal"] = met["goal"] & (best == epochs)
        met["settled"] = change < self.min_change**2 * size
        kept, reason = len(report), None
        for rule, when in met.items():
            if when is not False and np.any(when) and (reason is None or np.argmax(when) + 1 < kept):
                kept, reason = int(np.argmax(when)) + 1, rule
        if reason == "diverged":
            kept -= 1
        if self.patience is not None and kept:
            self.best_val_loss, self.best_epoch = lowest[kept], int(best[kept - 1])
        return kept, reason
