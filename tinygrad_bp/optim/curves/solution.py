"""The result of `least_squares`: the parameters, their standard errors, and a printed summary."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...autograd.base.mode import set_mode
from ...autograd.base.types import Operand, Tree
from .derivatives import methods_for
from .function import ResidualFunction
from .local import Inverse
from .losses import RobustLoss
from .objective import Objective
from .parameters import Parameters

STRONG = 0.9  # a correlation that is worth printing
MOST_SHOWN = 6


def count_measurements(block: np.ndarray) -> Operand:
    """A residual that is 0 whatever the parameters, as a missing point's is, tells nothing of the noise."""
    return block.any(-2).sum(-1)


def cost_and_variance(
    residuals: np.ndarray,
    count: Operand,
    degrees_of_freedom: Operand,
    robust: RobustLoss | None,
    has_sigma: bool,
) -> tuple[Operand, Operand]:
    """The cost, and the factor that makes a covariance of JᵀJ's inverse; for one fit, or for each row."""
    transformed = robust.transform(residuals)[0] if robust else residuals
    cost = np.einsum("...i,...i", transformed, transformed)
    if has_sigma and not robust:
        return cost, np.ones_like(cost)
    variance = robust.variance(residuals, count, degrees_of_freedom) if robust else cost / degrees_of_freedom
    return cost, np.where(degrees_of_freedom > 0, variance, np.nan)


class Estimates:
    """What follows from the flat parameters and their covariance. For many fits, each has a first axis."""

    covariance: np.ndarray
    _parameters: Parameters
    _vector: np.ndarray

    @cached_property
    def x(self) -> Tree:
        """The parameters, in the form of `start`."""
        return self._parameters.unflatten(self._vector.copy())

    @cached_property
    def standard_errors(self) -> Tree:
        """In the form of `start`; inf for a parameter that the data do not determine, 0 for a fixed one."""
        return self._parameters.unflatten(self._flat_errors())

    @cached_property
    def active(self) -> Tree:
        """In the form of `start`: -1 if a parameter is fixed or at its lower bound, 1 at its upper, or 0."""
        return self._parameters.unflatten(self._parameters.active(self._vector))

    @cached_property
    def correlation(self) -> np.ndarray:
        """Of the parameters laid end to end."""
        errors = self._flat_errors()
        with np.errstate(all="ignore"):
            return self.covariance / errors[..., None, :] / errors[..., None]

    def _flat_errors(self) -> np.ndarray:
        return np.sqrt(self.covariance.diagonal(0, -2, -1))


@dataclass(frozen=True, repr=False, eq=False)
class Solution(Estimates):
    """What `least_squares` found: the parameters `x`, their `standard_errors`, and more. Print it."""

    covariance: np.ndarray
    """Of the parameters laid end to end."""
    residuals: np.ndarray
    """At the answer, each over its `sigma`; 0 for a point that is left out."""
    cost: float
    """The sum of the squared residuals, or of their robust loss."""
    degrees_of_freedom: int
    reduced_chi_squared: float | None
    """The cost per degree of freedom, if `sigma` was given. Near 1 if that and the model are right."""
    steps: int
    converged: bool
    stop_reason: str
    derivatives: str
    """The word "exact", or "finite differences" and the reason for those."""
    _parameters: Parameters
    _vector: np.ndarray
    _spread: Inverse  # scaled by the noise

    def derived(self, f: Callable[[Tree], Tree]) -> tuple[Tree, Tree]:
        """`f(x)` and its standard error, to first order. `f` may give a number or a whole curve."""
        if not callable(f):
            raise TypeError("derived needs a function of the parameters, such as lambda p: p[0] / p[1].")
        function, x = ResidualFunction(f, self._parameters), self._vector
        with set_mode(grad_enabled=True, jit_disabled=True, fuses_layers=False), np.errstate(all="ignore"):
            for method in methods_for(function, x, passes=1):
                local, values = Objective(method).linearise(x), function.evaluate(x)
                if not method.discrepancy(x, values, np.nan_to_num(local.term_size)):
                    break
            errors = np.concatenate([self._errors(block[:-1].T) for block in local.blocks()])
        values, errors = (
            np.where(function.missing, np.nan, a.reshape(function.shape)) for a in (values, errors)
        )
        return values[()], errors[()]

    def _errors(self, jacobian: np.ndarray) -> np.ndarray:
        root, null_space = self._spread
        is_undetermined = (abs(jacobian @ null_space) > 1e-6 * (abs(jacobian) @ abs(null_space))).any(axis=1)
        return np.where(is_undetermined, np.inf, np.linalg.norm(jacobian @ root, axis=1))

    def __repr__(self) -> str:
        lines = [
            f"Converged to a minimum after {self.steps} step(s)."
            if self.converged
            else f"Not converged: stopped after {self.steps} step(s) because {self.stop_reason}.",
            f"Cost {self.cost:.6g} (the sum of the squared residuals, or of their robust loss).",
        ]
        if self.reduced_chi_squared is not None:
            lines.append(
                f"Reduced χ² {self.reduced_chi_squared:.3g} on {self.degrees_of_freedom} degrees of freedom."
            )
        if self.derivatives != "exact":
            lines.append(f"Derivatives by {self.derivatives}.")
        if np.isinf(self.covariance).any():
            lines.append("± inf marks a parameter that the data do not determine.")
        if np.isnan(self.covariance.diagonal()).any() and np.isfinite(self.cost):
            lines.append(
                "± nan: the loss takes most points for outliers. Raise f_scale to the size of the noise."
                if self.degrees_of_freedom
                else "± nan: no points are left over to show the noise. Pass sigma, or add points."
            )
        names = self._parameters.names
        lines += [f"{name} = {self._line(i)}" for i, name in enumerate(names)]
        strong = np.argwhere(np.triu(abs(self.correlation) >= STRONG, 1))
        pairs = sorted(strong, key=lambda pair: -abs(self.correlation[*pair]))
        shown = [f"{names[i]} and {names[j]} {self.correlation[i, j]:+.3f}" for i, j in pairs[:MOST_SHOWN]]
        if len(pairs) > MOST_SHOWN:
            shown.append(f"and {len(pairs) - MOST_SHOWN} more")
        if shown:
            lines.append(f"Strong correlations: {', '.join(shown)}.")
        return "\n".join(lines)

    def _line(self, i: int) -> str:
        x, error, bounds = self._vector[i], np.sqrt(self.covariance[i, i]), self._parameters.bounds
        low, high = (bounds[0][i], bounds[1][i]) if bounds else (None, None)
        if x == low == high:
            return f"{x:.8g} (fixed)"
        note = f" (at its {'lower' if x == low else 'upper'} bound)" if x in (low, high) else ""
        digits = 3 + int(np.log10(abs(x) / error)) if 0 < error < abs(x) / 1e5 else 8  # down to its error's
        return f"{x:.{min(digits, 15)}g} ± {error:.3g}{note}"
