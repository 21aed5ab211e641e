"""Showing a run as it goes: a loss curve, or a bar, which costs nothing until the run proves long."""

import sys
import time
from typing import Any

from ..extras import is_interactive
from .history import History
from .loss_curve import loss_curve

SECONDS_BEFORE_SHOWING = 1.0
SECONDS_BETWEEN_FRAMES = 0.2


class Bar:
    def __init__(self, progress: bool | str, history: History, epochs: int) -> None:
        self.wanted = is_interactive() if progress == "auto" else bool(progress)
        self.delay = SECONDS_BEFORE_SHOWING if progress == "auto" else 0.0
        self.history, self.epochs, self.began = history, epochs, time.perf_counter()
        self.bar: Any = None

    def show(self) -> None:
        history = self.history
        if not (self.wanted and time.perf_counter() - self.began >= self.delay and history.loss):
            return
        if self.bar is None:
            from tqdm import tqdm

            self.bar = tqdm(total=self.epochs, initial=history.epochs, unit="epoch")
        self.bar.set_postfix_str(f"loss {history.loss[-1]:.4g}", refresh=False)
        self.bar.update(history.epochs - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


class LivePlot:
    """One picture under a notebook's cell, which each frame replaces."""

    def __init__(self, history: History, epochs: int) -> None:
        self.history, self.epochs = history, epochs
        self.handle = sys.modules["IPython.display"].display(self._frame(), raw=True, display_id=True)
        self.due = 0.0

    def _frame(self) -> dict[str, str]:
        return {"image/svg+xml": loss_curve(self.history, self.epochs), "text/plain": repr(self.history)}

    def show(self) -> None:
        began = time.perf_counter()
        if began >= self.due:
            self.handle.update(self._frame(), raw=True)
            # A history of millions of epochs is slow to draw, so drawing gets a tenth of the time at most.
            self.due = began + max(SECONDS_BETWEEN_FRAMES, 10 * (time.perf_counter() - began))

    def close(self) -> None:
        self.handle.update(self._frame(), raw=True)


def display_for(progress: bool | str, history: History, epochs: int) -> Bar | LivePlot:
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    if progress == "plot" and hasattr(shell, "kernel"):  # IPython in a terminal has none.
        return LivePlot(history, epochs)
    return Bar(progress, history, epochs)
