"""SciPy's robust losses, each as new residuals whose squares are the loss."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

# Of z, the squared residual over f_scale²: the loss, and its first and second derivatives.
LOSSES: dict[str, Callable[[Any], tuple[Any, Any, Any]]] = {
    "soft_l1": lambda z: (2 * z / (np.sqrt(1 + z) + 1), (1 + z) ** -0.5, -0.5 * (1 + z) ** -1.5),
    "huber": lambda z: (
        np.where(z <= 1, z, 2 * np.sqrt(z) - 1),
        np.maximum(z, 1) ** -0.5,
        np.where(z <= 1, 0, -0.5 * z**-1.5),
    ),
    "cauchy": lambda z: (np.log1p(z), 1 / (1 + z), -((1 + z) ** -2)),
    "arctan": lambda z: (np.arctan(z), 1 / (1 + z * z), -2 * z / (1 + z * z) ** 2),
}


class Robust:
    def __init__(self, name: str, scale: float) -> None:
        self.terms, self.scale = LOSSES[name], scale

    def softened(self, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residuals to square in place of these, and their slopes by these."""
        z = (residuals / self.scale) ** 2
        loss, slope, _ = self.terms(z)
        shrunk = np.where(z > 0, np.sqrt(loss / z), 1)
        return residuals * shrunk, slope / shrunk

    def softened_block(self, block: np.ndarray) -> np.ndarray:
        values, slopes = self.softened(block[-1])
        return np.concatenate([block[:-1] * slopes, values[None]])

    def variance(self, residuals: np.ndarray, spare: int) -> float:
        """What takes the place of the noise's variance in the covariance, by Huber's formula."""
        stiffness = self._stiffness(residuals, spare)
        return float((self._pull(residuals) ** 2).sum() / spare / stiffness**2) if stiffness > 0 else np.nan

    def _pull(self, residuals: np.ndarray) -> np.ndarray:
        """Huber's ψ: half of the loss's slope."""
        return residuals * self.terms((residuals / self.scale) ** 2)[1]

    def _stiffness(self, residuals: np.ndarray, spare: int) -> float:
        """The mean slope of ψ."""
        # With a scale far below the noise, the curve passes through one point for each parameter, and those
        # alone have a slope. So leave them out, and take secants wide enough to span several of the others.
        others = np.sort(abs(residuals))[-spare:]
        if (width := others[int(spare ** (2 / 3)) - 1]) > self.scale:
            return float(np.mean(self._pull(others + width) - self._pull(others - width)) / (2 * width))
        z = (residuals / self.scale) ** 2
        _, slope, bend = self.terms(z)
        return float(np.mean(slope + 2 * z * bend))


def loss_named(name: Any, scale: Any) -> Robust | None:
    """None for plain squares."""
    if not (isinstance(name, str) and (name == "linear" or name in LOSSES)):
        raise ValueError(f"loss must be one of linear, {', '.join(LOSSES)}, not {name!r}.")
    if not (isinstance(scale, Real) and 0 < float(scale) < np.inf):
        raise ValueError(
            f"f_scale must be a positive number, the size of an ordinary residual, not {scale!r}."
        )
    return None if name == "linear" else Robust(name, float(scale))
