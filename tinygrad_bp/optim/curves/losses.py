"""SciPy's robust losses, and their scale. Residuals lie along the last axis; any other is for many fits."""

from collections.abc import Callable
from numbers import Real

import numpy as np

from ...autograd.base.types import Operand
from ..damping import EPS

MOST_RESCALINGS = 30
MEDIAN_OF_NORMAL = 0.6745  # the median size of a standard normal number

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

    def __init__(self, name: str, scale: Operand) -> None:
        self.name, self.terms, self.scale = name, LOSSES[name], np.asarray(scale)[..., None]

    def __getitem__(self, fits: np.ndarray | slice) -> "RobustLoss":
        return RobustLoss(self.name, self.scale[fits, 0])

    def transform(self, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residuals to square in place of these, and their derivatives with respect to these."""
        z = (residuals / self.scale) ** 2
        loss, first, _ = self.terms(z)
        shrunk = np.where(z > 0, np.sqrt(loss / z), 1)
        return residuals * shrunk, first / shrunk

    def transform_block(self, block: np.ndarray) -> np.ndarray:
        values, derivatives = self.transform(block[..., -1, :])
        transformed = block * derivatives[..., None, :]
        transformed[..., -1, :] = values
        return transformed

    def variance(self, residuals: np.ndarray, count: Operand, degrees_of_freedom: Operand) -> Operand:
        """What takes the place of the noise's variance in the covariance, by Huber's formula."""
        derivative = self._mean_psi_derivative(residuals, count, degrees_of_freedom)
        variance = (self._psi(residuals) ** 2).sum(-1) / degrees_of_freedom / derivative**2
        return np.where(derivative > 0, variance, np.nan)

    def _psi(self, residuals: np.ndarray) -> np.ndarray:
        """Huber's ψ: half of the loss's derivative."""
        return residuals * self.terms((residuals / self.scale) ** 2)[1]

    def _mean_psi_derivative(
        self, residuals: np.ndarray, count: Operand, degrees_of_freedom: Operand
    ) -> Operand:
        """The mean derivative of ψ, over the `count` residuals that are measurements."""
        z = (residuals / self.scale) ** 2
        _, first, second = self.terms(z)
        left_out = residuals.shape[-1] - count  # These are 0, where the derivative is 1.
        tangent = ((first + 2 * z * second).sum(-1) - left_out) / count
        # With a scale far below the noise, the curve passes through one point for each parameter, and those
        # alone have a derivative. So leave them out, and take secants that span several of the others.
        sizes, spare = _largest_first(residuals), np.asarray(degrees_of_freedom)[..., None]
        width = _at(sizes, spare - (spare ** (2 / 3)).astype(int))
        secants = (self._psi(sizes + width) - self._psi(sizes - width)) / (2 * width)
        secant = secants.sum(-1, where=np.arange(sizes.shape[-1]) < spare) / degrees_of_freedom
        return np.where((width > self.scale)[..., 0], secant, tangent)


def noise_scale(residuals: np.ndarray, degrees_of_freedom: Operand, term_size: Operand) -> Operand:
    """The noise's standard deviation, from the median residual, and no less than rounding.

    The curve can pass through one point for each parameter, so that many of the smallest are left out.
    """
    sizes, spare = _largest_first(residuals), np.asarray(degrees_of_freedom)[..., None]
    median = (_at(sizes, (spare - 1) // 2) + _at(sizes, spare // 2))[..., 0] / 2
    scale = np.maximum(median / MEDIAN_OF_NORMAL, 1e3 * EPS * term_size)
    return np.where(scale > 0, scale, np.where(sizes[..., 0] > 0, sizes[..., 0], 1))


def has_settled(scale: Operand, last_scale: Operand) -> Operand:
    return abs(scale - last_scale) <= 1e-3 * scale


def _largest_first(residuals: np.ndarray) -> np.ndarray:
    return -np.sort(-abs(residuals))


def _at(sizes: np.ndarray, position: np.ndarray) -> np.ndarray:
    return np.take_along_axis(sizes, np.clip(position, 0, sizes.shape[-1] - 1), -1)


def check_loss(name: str, scale: float | None) -> None:
    if not (isinstance(name, str) and (name == "linear" or name in LOSSES)):
        raise ValueError(f"loss must be one of linear, {', '.join(LOSSES)}, not {name!r}.")
    if not (scale is None or (isinstance(scale, Real) and 0 < float(scale) < np.inf)):
        raise ValueError(
            f"f_scale must be a positive number, the size of an ordinary residual, not {scale!r}."
        )
