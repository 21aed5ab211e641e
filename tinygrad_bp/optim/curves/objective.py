"""What a curve fit minimises: the residuals under their loss, within the bounds."""

from collections.abc import Callable
from numbers import Real

import numpy as np

from .derivatives import Derivatives
from .local import Blocks, LocalModel


class Objective:
    """The search asks it for the cost at a point, or for the linear model there."""

    def __init__(self, derivatives: Derivatives, loss: "RobustLoss | None" = None) -> None:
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


# Of z, the squared residual over f_scale²: the loss, and its first and second derivatives.
LOSSES: dict[str, Callable[[np.ndarray], tuple[np.ndarray, ...]]] = {
    "soft_l1": lambda z: (2 * z / (np.sqrt(1 + z) + 1), (1 + z) ** -0.5, -0.5 * (1 + z) ** -1.5),
    "huber": lambda z: (
        np.where(z <= 1, z, 2 * np.sqrt(z) - 1),
        np.maximum(z, 1) ** -0.5,
        np.where(z <= 1, 0, -0.5 * z**-1.5),
    ),
    "cauchy": lambda z: (np.log1p(z), 1 / (1 + z), -((1 + z) ** -2)),
    "arctan": lambda z: (np.arctan(z), 1 / (1 + z * z), -2 * z / (1 + z * z) ** 2),
}


class RobustLoss:
    """One of SciPy's robust losses, as new residuals whose squares are the loss."""

    def __init__(self, name: str, scale: float) -> None:
        self.terms, self.scale = LOSSES[name], scale

    def transform(self, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residuals to square in place of these, and their derivatives with respect to these."""
        z = (residuals / self.scale) ** 2
        loss, first, _ = self.terms(z)
        shrunk = np.where(z > 0, np.sqrt(loss / z), 1)
        return residuals * shrunk, first / shrunk

    def transform_block(self, block: np.ndarray) -> np.ndarray:
        values, derivatives = self.transform(block[-1])
        return np.concatenate([block[:-1] * derivatives, values[None]])

    def variance(self, residuals: np.ndarray, degrees_of_freedom: int) -> float:
        """What takes the place of the noise's variance in the covariance, by Huber's formula."""
        derivative = self._mean_psi_derivative(residuals, degrees_of_freedom)
        return (
            float((self._psi(residuals) ** 2).sum() / degrees_of_freedom / derivative**2)
            if derivative > 0
            else np.nan
        )

    def _psi(self, residuals: np.ndarray) -> np.ndarray:
        """Huber's ψ: half of the loss's derivative."""
        return residuals * self.terms((residuals / self.scale) ** 2)[1]

    def _mean_psi_derivative(self, residuals: np.ndarray, degrees_of_freedom: int) -> float:
        """The mean derivative of ψ."""
        # With a scale far below the noise, the curve passes through one point for each parameter, and those
        # alone have a derivative. So leave them out, and take secants that span several of the others.
        others = np.sort(abs(residuals))[-degrees_of_freedom:]
        width = others[int(degrees_of_freedom ** (2 / 3)) - 1]
        if width > self.scale:
            return float(np.mean(self._psi(others + width) - self._psi(others - width)) / (2 * width))
        z = (residuals / self.scale) ** 2
        _, first, second = self.terms(z)
        return float(np.mean(first + 2 * z * second))


def loss_named(name: str, scale: float) -> RobustLoss | None:
    """None for plain squares."""
    if not (isinstance(name, str) and (name == "linear" or name in LOSSES)):
        raise ValueError(f"loss must be one of linear, {', '.join(LOSSES)}, not {name!r}.")
    if not (isinstance(scale, Real) and 0 < float(scale) < np.inf):
        raise ValueError(
            f"f_scale must be a positive number, the size of an ordinary residual, not {scale!r}."
        )
    return None if name == "linear" else RobustLoss(name, float(scale))
