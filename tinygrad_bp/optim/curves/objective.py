"""What a fit minimises: the residuals under their loss, within the bounds."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .local import Blocks, Local
from .losses import Robust
from .residuals import Residuals


class Objective:
    def __init__(self, residuals: Residuals, loss: Robust | None = None) -> None:
        self.residuals, self.loss = residuals, loss
        self.bounds = residuals.function.parameters.bounds

    def trial(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """The cost, and the numbers whose squares it sums."""
        values = self.residuals.values(x)
        if self.loss:
            values = self.loss.softened(values)[0]
        return float(values @ values), values

    def near(self, x: np.ndarray) -> Local:
        local = self._local(x, self.residuals.blocks)
        if not local.is_finite and local.cost < np.inf:
            return self.near(x) if self.residuals.take_care() else self._local(x, self._mended)
        return local

    def gradient(self, x: np.ndarray) -> Any:
        return sum(block[:-1] @ block[-1] for block in self._softened(self.residuals.blocks(x)))

    def _local(self, x: np.ndarray, blocks: Callable[[np.ndarray], Blocks]) -> Local:
        return Local(x, lambda: self._softened(blocks(x)), self.residuals.precision, self.bounds)

    def _softened(self, blocks: Blocks) -> Any:
        return map(self.loss.softened_block, blocks) if self.loss else blocks

    def _mended(self, x: np.ndarray) -> list[np.ndarray]:
        """With differences in place of infinite slopes, such as that of sqrt(p) at 0."""
        block = np.hstack([block.copy() for block in self.residuals.blocks(x)])
        for slopes, difference in zip(block, self.residuals.differences(x)):
            np.copyto(slopes, difference.slopes, where=~np.isfinite(slopes))
        return [block]
