"""`least_squares`: checks the call, runs the search, and builds the `Solution` with its covariance."""

import contextlib
import math
import warnings
from collections.abc import Callable

import numpy as np

from ...autograd.base.mode import set_mode
from ...autograd.base.types import Tree
from ...autograd.value import leaf
from ..jacobian import check_size
from ..settings import checked_count
from .convergence import last_step, undetermined
from .derivatives import Derivatives, methods_for
from .function import ResidualFunction, check_residuals, first_failure
from .local import Inverse, LocalModel
from .objective import Objective, RobustLoss, loss_named
from .parameters import Parameters
from .search import SearchResult, minimise, rescale_amplitudes
from .solution import Solution

USUAL_PASSES = 10  # over the data in a fit, for judging whether compiling pays


def least_squares(
    residuals: Callable[[Tree], Tree],
    start: Tree,
    sigma: Tree = None,
    bounds: Tree = None,
    loss: str = "linear",
    f_scale: float = 1.0,
    *,
    max_steps: int = 1000,
) -> Solution:
    """Find the parameters that minimise the sum of `residuals(parameters)` squared.

    >>> t, y = np.array([0.0, 1, 2, 3]), np.array([5.1, 2.9, 1.9, 1.1])
    >>> least_squares(lambda p: p[0] * np.exp(-p[1] * t) - y, [1, 1]).x.round(3)
    array([5.06 , 0.514])

    `start` is a number, a list, an array or a dict of those, and `residuals` gets the parameters in that
    form. Written with NumPy, it has exact derivatives; any other code is differentiated by differences.

    `sigma` is the noise's standard deviation, for all points or for each; without it, the standard errors
    take that from the residuals. `bounds` is `(low, high)`, each a number or in the form of `start`; equal
    bounds fix a parameter. A `loss` of "soft_l1", "huber", "cauchy" or "arctan" gives less weight to
    residuals beyond `f_scale`. If the answer is not a minimum, there is a RuntimeWarning.
    """
    if not callable(residuals):
        raise TypeError("least_squares needs a function from the parameters to the residuals, then a start.")
    max_steps, robust = checked_count("max_steps", max_steps), loss_named(loss, f_scale)
    parameters = Parameters(start, bounds)
    check_size(len(parameters.start), len(parameters.start))
    function = ResidualFunction(residuals, parameters, sigma)
    with set_mode(grad_enabled=True, jit_disabled=True, fuses_layers=False), np.errstate(all="ignore"):
        for method in methods_for(function, parameters.start, USUAL_PASSES):
            found = _search(method, robust, max_steps)
            x = found.local.x if found.verdict.remedy else last_step(found.local)
            final = function.evaluate(x)
            if not method.discrepancy(x, final, found.local.term_size):
                break  # Otherwise, fit again by the next method.
        solution = _solution(found, x, final, method, robust)
    if found.verdict.remedy:
        message = f"least_squares has not converged: {found.verdict.reason}. {found.verdict.remedy}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return solution


def _search(method: Derivatives, robust: RobustLoss | None, max_steps: int) -> SearchResult:
    """Where exact derivatives are slow, finite differences go most of the way."""
    quick = Derivatives(method.function) if method.is_slow else method
    squares, rough = Objective(quick), Objective(quick, robust)
    start = rescale_amplitudes(squares, _checked_start(squares))
    if robust:
        start = rough.linearise(start.x)
    return minimise(Objective(method, robust), start, start, max_steps, rough if method.is_slow else None)


def _checked_start(objective: Objective) -> LocalModel:
    """The model at the start, or an error that says what is wrong with the residuals there."""
    function = objective.derivatives.function
    x, shape = function.parameters.start, function.shape or ()
    if math.prod(shape) == 1 or (len(shape) == 2 and shape[0] == shape[1]):
        recorded = None
        with contextlib.suppress(Exception):  # A black box cannot be looked into.
            recorded = function(leaf(x, True))
        check_residuals(recorded, len(x))
    local = objective.linearise(x)
    if local.is_finite:
        return local
    values = objective.derivatives.residuals(x).reshape(shape)
    if not (finite := np.isfinite(values)).all():
        where, number = first_failure(finite, values)
        raise ValueError(
            f"The residual{where} is {number} at the start. Drop or fill missing data, "
            "or start from other values. To see where it comes from, call the function on bp.Value "
            "parameters and pass its result to bp.diagnose."
        )
    raise ValueError(
        "The residuals or their derivatives are too large to square at the start. Start from other values."
    )


def _solution(
    found: SearchResult, x: np.ndarray, final: np.ndarray, method: Derivatives, robust: RobustLoss | None
) -> Solution:
    function, local = method.function, found.local
    parameters, active = function.parameters, np.zeros(len(x), int)
    transformed = robust.transform(final)[0] if robust else final
    cost = float(transformed @ transformed)
    if robust:
        local = Objective(method).linearise(x)
    if parameters.bounds:
        active = np.where(x == parameters.bounds[0], -1, x == parameters.bounds[1])
    inverse = local.inverse_for(active == 0) if parameters.bounds else local.inverse
    degrees_of_freedom = len(final) - inverse.rank
    if function.sigma is not None and not robust:
        variance = 1.0
    elif not degrees_of_freedom:
        variance = np.nan
    else:
        variance = robust.variance(final, degrees_of_freedom) if robust else cost / degrees_of_freedom
    root = inverse.root * np.sqrt(variance)
    covariance = root @ root.T
    if inverse.null_space.size:
        unknown = undetermined(local, inverse)
        covariance[unknown] = covariance[:, unknown] = np.nan
        covariance[unknown, unknown] = np.inf
    reduced_chi_squared = None
    if function.sigma is not None:
        reduced_chi_squared = cost / degrees_of_freedom if degrees_of_freedom else np.nan
    return Solution(
        x=parameters.unflatten(x.copy()),
        standard_errors=parameters.unflatten(np.sqrt(covariance.diagonal())),
        active=parameters.unflatten(active),
        covariance=covariance,
        residuals=final.reshape(function.shape),
        cost=cost,
        degrees_of_freedom=degrees_of_freedom,
        reduced_chi_squared=reduced_chi_squared,
        steps=found.steps,
        converged=not found.verdict.remedy,
        stop_reason=found.verdict.reason,
        derivatives=f"finite differences, because {method.why_inexact}" if method.why_inexact else "exact",
        _parameters=parameters,
        _vector=x,
        _spread=Inverse(root, inverse.null_space),
    )
