"""What happened during a call of `fit`."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

STOP_REASONS = {
    "goal": "the goal was met",
    "epochs": "the epoch limit was reached",
    "settled": "the weights hardly change",
    "validation": "the validation loss stopped improving",
    "time": "the time limit was reached",
    "callback": "the callback asked to stop",
    "interrupted": "it was interrupted",
    "diverged": "it diverged",
}


@dataclass(repr=False)
class History:
    """The record of one `fit`. Print it for a summary."""

    loss: list[float] = field(default_factory=list)
    """Per epoch. With a goal or under Levenberg-Marquardt, the loss on all rows after that epoch;
    otherwise the batches' losses as they were met during it, which costs nothing extra."""
    val_loss: list[float] = field(default_factory=list)
    """The validation loss after each epoch; empty without validation data."""
    final_loss: float = float("nan")
    """The loss on all training rows, with the weights that the model was left with."""
    stop_reason: str = ""
    """One of "goal", "epochs", "settled", "validation", "time", "callback", "interrupted", "diverged"."""
    best_epoch: int | None = None
    """The epoch, from 1, with the lowest validation loss. The model is left with its weights."""
    goal: float | None = None
    optimizer: str = ""
    compiled: bool = False
    """Whether the loop was running as machine code when training ended."""
    compile_reason: str = ""
    """Why it was, or was not."""
    effective_parameters: float | None = None
    """Under Bayesian regularisation, how many parameters the data pin down."""
    learned_nothing: str = ""
    """If the model ends no better than one answer for all rows, the likely cause; otherwise empty."""
    accuracy: list[float] = field(default_factory=list)
    """Per epoch, the fraction of right answers, found as `loss` is. Only for a cross-entropy loss."""
    val_accuracy: list[float] = field(default_factory=list)
    """The same on the validation rows, after each epoch."""
    initial_loss: float = float("nan")
    """The loss on all training rows before the first step."""
    last_lr: float | None = None
    """Under a schedule, the learning rate of the last step."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> list[float]:
            if name in ("accuracy", "val_accuracy"):  # Histories saved by 0.1.0 have neither.
                return []
            raise AttributeError(f"'History' object has no attribute {name!r}")

    @property
    def epochs(self) -> int:
        """How many epochs ran."""
        return len(self.loss)

    def __repr__(self) -> str:
        epochs = "epoch" if self.epochs == 1 else "epochs"
        lines = [
            f"{self.optimizer} stopped after {self.epochs} {epochs} because "
            f"{STOP_REASONS[self.stop_reason]}. Final loss {self.final_loss:.6g}."
            if self.stop_reason
            else f"{self.optimizer} is at epoch {self.epochs}."
        ]
        if self.final_loss > self.initial_loss:
            lines.append(f"That is above the loss at the start, {self.initial_loss:.6g}.")
        if self.last_lr == 0:
            lines.append(
                "The schedule had reached a learning rate of 0, so the last steps changed nothing. "
                "It counts steps, one for each batch, not epochs."
            )
        if self.learned_nothing:
            lines.append(f"Nothing was learned: {self.learned_nothing}")
        if self.best_epoch is not None:
            lowest = self.val_loss[self.best_epoch - 1]
            lines.append(f"The best validation loss, {lowest:.6g}, was at epoch {self.best_epoch}.")
        if self.accuracy:
            epoch = self.best_epoch or len(self.accuracy)
            held_out = f", and {self.val_accuracy[epoch - 1]:.1%} in validation" if self.val_accuracy else ""
            lines.append(f"Accuracy at epoch {epoch}: {self.accuracy[epoch - 1]:.1%} in training{held_out}.")
        if self.effective_parameters is not None:
            lines.append(f"Effective parameters: {self.effective_parameters:.1f}.")
        if self.compile_reason:
            lines.append(f"It was {'compiled' if self.compiled else 'not compiled'}: {self.compile_reason}.")
        return "\n".join(lines)
