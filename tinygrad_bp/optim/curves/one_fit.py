"""One curve fit: picks the derivatives, runs the search, and builds the `Solution` with its covariance."""

from typing import NamedTuple

import numpy as np

from .convergence import NOISY, OUT_OF_STEPS, ZERO, Verdict, is_too_noisy, last_step, undetermined
from .derivatives import Derivatives, methods_for
from .function import MISSING_DATA, ResidualFunction, check_shape, first_failure
from .local import Inverse, LocalModel
from .losses import MOST_RESCALINGS, RobustLoss, has_settled, noise_scale
from .objective import Objective
from .search import SearchResult, minimise, rescale_amplitudes
from .solution import Solution, cost_and_variance, count_measurements

USUAL_PASSES = 10  # over the data in a fit, for judging whether compiling pays


class StartError(ValueError):
    """The residuals at the start are of no use."""


class Settings(NamedTuple):
    loss: str
    f_scale: float | None  # None to take it from the residuals
    max_steps: int

    @property
    def finds_scale(self) -> bool:
        return self.loss != "linear" and self.f_scale is None

    def robust_loss(self, scale: np.ndarray | float) -> RobustLoss | None:
        return None if self.loss == "linear" else RobustLoss(self.loss, scale)


class Progress(NamedTuple):
    """Where earlier steps have led."""

    x: np.ndarray
    steps: int


def fit(
    function: ResidualFunction, settings: Settings, progress: Progress | None = None
) -> tuple[Solution, Verdict]:
    for method in methods_for(function, function.parameters.start, USUAL_PASSES):
        # Where exact derivatives are slow, finite differences go most of the way.
        approximate = Derivatives(function) if method.is_slow else method
        start = Objective(approximate).linearise(function.parameters.start)
        if not start.is_finite:
            _check_values(function)
            if method.discrepancy(start.x, function.evaluate(start.x), 0.0):
                continue  # Masked data are NaN to a tracer.
        _check_start(function, start)
        start = rescale_amplitudes(Objective(approximate), start)
        found, robust = _search(method, approximate, start, settings, progress)
        x = last_step(found.local) if found.verdict.converged else found.local.x
        final = function.evaluate(x)
        if not method.discrepancy(x, final, found.local.term_size):
            break  # Otherwise, fit again by the next method.
    if robust:
        found = found._replace(local=Objective(method).linearise(x))
    if method.why_inexact and found.verdict is not ZERO and is_too_noisy(method, found.local):
        found = found._replace(verdict=NOISY)
    return _solution(found, x, final, method, robust), found.verdict


def _search(
    method: Derivatives,
    approximate: Derivatives,
    start: LocalModel,
    settings: Settings,
    progress: Progress | None,
) -> tuple[SearchResult, RobustLoss | None]:
    """With no `f_scale`, a robust fit and the scale of its residuals are found by turns."""
    x, steps = progress or (start.x, 0)
    scale = _scale_at(approximate, x) if settings.finds_scale else settings.f_scale or 1.0
    for _ in range(MOST_RESCALINGS):
        robust = settings.robust_loss(scale)
        local = Objective(approximate, robust).linearise(x) if robust or progress else start
        found = minimise(Objective(method, robust), approximate, local, start, settings.max_steps - steps)
        x, steps = found.local.x, steps + found.steps
        if not settings.finds_scale or found.verdict is OUT_OF_STEPS:
            break
        last_scale, scale = scale, _scale_at(approximate, x)
        if has_settled(scale, last_scale):
            break
    return found._replace(steps=steps), robust


def _scale_at(method: Derivatives, x: np.ndarray) -> float:
    local, residuals = Objective(method).linearise(x), method.residuals(x)
    degrees_of_freedom = _measurement_count(local, residuals) - method.function.parameters.is_variable.sum()
    return float(noise_scale(residuals, degrees_of_freedom, local.term_size))


def _measurement_count(local: LocalModel, residuals: np.ndarray) -> int:
    return len(residuals) if residuals.all() else int(sum(map(count_measurements, local.blocks())))


def _check_values(function: ResidualFunction) -> None:
    values = function.evaluate(function.parameters.start).reshape(function.shape or ())
    if not (finite := np.isfinite(values)).all():
        where, number = first_failure(finite, values)
        raise StartError(
            f"The residual{where} is {number} at the start. {MISSING_DATA} If no data are missing, "
            "start from other values. To see where it comes from, call the function on bp.Value "
            "parameters and pass its result to bp.diagnose."
        )


def _check_start(function: ResidualFunction, start: LocalModel) -> None:
    check_shape(function)
    if not start.is_finite:
        raise StartError(
            "The residuals or their derivatives are too large to square at the start. "
            "Start from other values."
        )
    if not start.cost and not start.curvature.any() and np.all(function.missing):
        raise StartError("Every point is masked, or has a sigma of inf. Leave some in.")


def _solution(
    found: SearchResult, x: np.ndarray, final: np.ndarray, method: Derivatives, robust: RobustLoss | None
) -> Solution:
    function, local = method.function, found.local
    parameters, has_sigma = function.parameters, function.sigma is not None
    inverse = local.inverse_for(parameters.is_variable) if parameters.bounds else local.inverse
    count = _measurement_count(local, final)
    degrees_of_freedom = count - inverse.rank
    cost, variance = cost_and_variance(final, count, degrees_of_freedom, robust, has_sigma)
    root = inverse.root * np.sqrt(variance)
    covariance = root @ root.T
    if inverse.null_space.size:
        unknown = undetermined(local, inverse)
        covariance[unknown] = covariance[:, unknown] = np.nan
        covariance[unknown, unknown] = np.inf
    reduced_chi_squared = float(cost / degrees_of_freedom) if degrees_of_freedom else np.nan
    return Solution(
        covariance=covariance,
        residuals=final.reshape(function.shape),
        cost=float(cost),
        degrees_of_freedom=degrees_of_freedom,
        reduced_chi_squared=reduced_chi_squared if has_sigma else None,
        steps=found.steps,
        converged=found.verdict.converged,
        stop_reason=found.verdict.reason,
        derivatives=f"finite differences, because {method.why_inexact}" if method.why_inexact else "exact",
        _parameters=parameters,
        _vector=x,
        _spread=Inverse(root, inverse.null_space),
    )
