"""The progress bar, which costs nothing until a run turns out to be long."""

import sys
import time
from typing import Any

from .history import History

SECONDS_BEFORE_SHOWING = 1.0


class Progress:
    def __init__(self, progress: bool | str, epochs: int) -> None:
        someone_watches = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self.wanted = someone_watches if progress == "auto" else bool(progress)
        self.delay = SECONDS_BEFORE_SHOWING if progress == "auto" else 0.0
        self.epochs, self.began = epochs, time.perf_counter()
        self.bar: Any = None

    def show(self, history: History) -> None:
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
