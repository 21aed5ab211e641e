"""The points in a run that `fit` may go back to, so that it leaves good weights however the run ends."""

from typing import NamedTuple

from .loops.eager import EagerLoop, Order
from .problem import Snapshot


class Checkpoint(NamedTuple):
    """A compiled loop runs many epochs at once, so a point among them is reached by running them again."""

    snapshot: Snapshot
    epochs: int = 0  # to run from the snapshot
    orders: Order = None


class Checkpoints:
    def __init__(self, loop: EagerLoop) -> None:
        self.loop = loop
        self.latest = self.now()  # after the history's last epoch
        self.before_latest = self.latest  # one epoch earlier
        self.best: Checkpoint | None = None  # after the epoch with the lowest validation loss

    def now(self) -> Checkpoint:
        return Checkpoint(self.loop.problem.snapshot())

    def go_to(self, checkpoint: Checkpoint) -> None:
        self.loop.problem.restore(checkpoint.snapshot)
        if checkpoint.epochs:
            self.loop.run(checkpoint.epochs, checkpoint.orders)
