"""What a curve fit minimises: the residuals under their loss, within the bounds."""

from collections.abc import Callable

import numpy as np

from .derivatives import Derivatives
from .local import Blocks, LocalModel
from .losses import RobustLoss


class Objective:
    """The search asks it for the cost at a point, or for the linear model there."""

    def __init__(self, derivatives: Derivatives, loss: RobustLoss | None = None) -> None:
        self.derivatives, self.loss = derivatives, loss
        self.parameters = derivatives.function.parameters

    def evaluate(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """The cost, and the residuals whose squares it sums."""
        residuals = self.derivatives.residuals(x)
        if self.loss:
            residuals = self.loss.transform(residuals)[0]
        return float(residuals @ residuals), residuals

    def linearise(self, x: np.ndarray) -> LocalModel:
        local = self._model(x, self.derivatives.blocks)
        if local.is_finite or not local.cost < np.inf:
            return local
        # The residuals are finite, but a derivative is not.
        if self.derivatives.make_nan_safe():
            return self.linearise(x)
        return self._model(x, self._finite_blocks)

    def gradient(self, x: np.ndarray) -> np.ndarray:
        """Jᵀr"""
        return sum(
            (block[:-1] @ block[-1] for block in self._under_loss(self.derivatives.blocks(x))),
            np.zeros(len(x)),
        )

    def _model(self, x: np.ndarray, blocks: Callable[[np.ndarray], Blocks]) -> LocalModel:
        return LocalModel(
            x, lambda: self._under_loss(blocks(x)), self.derivatives.precision, self.parameters.bounds
        )

    def _under_loss(self, blocks: Blocks) -> Blocks:
        return map(self.loss.transform_block, blocks) if self.loss else blocks

    def _finite_blocks(self, x: np.ndarray) -> Blocks:
        """With finite differences in place of infinite derivatives, such as that of sqrt(p) at 0."""
        block = np.hstack([block.copy() for block in self.derivatives.blocks(x)])
        for exact, difference in zip(block, self.derivatives.differences(x)):
            np.copyto(exact, difference.derivative, where=~np.isfinite(exact))
        return [block]
