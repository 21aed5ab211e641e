"""`least_squares`: from the user's call to a `Solution`."""

import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ...autograd.base.mode import set_mode
from ...autograd.value import leaf
from ..jacobian import check_size
from ..settings import checked_count
from .function import Function, check_form, first_failure
from .local import Inverse, Local
from .losses import Robust, loss_named
from .objective import Objective
from .parameters import Parameters
from .residuals import Residuals, ways_for
from .search import Found, rescaled, search
from .solution import Solution
from .verdict import undetermined

USUAL_PASSES = 10  # over the data in a fit, for judging whether compiling pays


def least_squares(
    residuals: Callable[[Any], Any],
    start: Any,
    sigma: Any = None,
    bounds: Any = None,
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
    function = Function(residuals, parameters, sigma)
    with set_mode(grad_enabled=True, jit_disabled=True), np.errstate(all="ignore"):
        for way in ways_for(function, parameters.start, USUAL_PASSES):
            lead = Residuals(function) if way.is_slow else way
            first = rescaled(Objective(lead), _at_the_start(Objective(lead)))
            guide = Objective(lead, robust)
            first = guide.near(first.x) if robust else first
            found = search(Objective(way, robust), first, max_steps, guide if way.is_slow else None)
            x = _last_step(found)
            if not way.fault(x, final := function.numbers(x), found.local.signal):
                break
        solution = _solution(found, x, final, way, robust)
    if found.verdict.remedy:
        message = f"least_squares has not converged: {found.verdict.reason}. {found.verdict.remedy}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return solution


def _at_the_start(objective: Objective) -> Local:
    function = objective.residuals.function
    x, shape = function.parameters.start, function.shape or ()
    if math.prod(shape) == 1 or (len(shape) == 2 and shape[0] == shape[1]):
        recorded = None
        with contextlib.suppress(Exception):  # A black box cannot be looked into.
            recorded = function(leaf(x, True))
        check_form(recorded, len(x))
    local = objective.near(x)
    if local.is_finite:
        return local
    values = objective.residuals.values(x).reshape(shape)
    if not (finite := np.isfinite(values)).all():
        where, number = first_failure(finite, values)
        raise ValueError(
            f"The residual{where} is {number} at the start. Drop or fill missing data, "
            "or start from other values. To see where it comes from, call the function on bp.Value "
            "parameters and pass its result to bp.diagnose."
        )
    raise ValueError(
        "The residuals or their slopes are too large to square at the start. Start from other values."
    )


def _last_step(found: Found) -> np.ndarray:
    """A step too short to be checked still adds digits."""
    local = found.local
    step, promised = local.newton
    is_short = promised <= 1e-13 * local.cost and (abs(step) <= 1e-3 * local.sizes).all()
    return local.moved(step) if is_short and not found.verdict.remedy else local.x


def _solution(
    found: Found, x: np.ndarray, final: np.ndarray, way: Residuals, robust: Robust | None
) -> Solution:
    function, local = way.function, found.local
    parameters, active = function.parameters, np.zeros(len(x), int)
    softened = robust.softened(final)[0] if robust else final
    cost = float(softened @ softened)
    if robust:
        local = Objective(way).near(x)
    if parameters.bounds:
        active = np.where(x == parameters.bounds[0], -1, x == parameters.bounds[1])
    inverse = local.inverse_for(active == 0) if parameters.bounds else local.inverse
    spare = len(final) - inverse.rank
    if function.sigma is not None and not robust:
        variance = 1.0
    elif not spare:
        variance = np.nan
    else:
        variance = robust.variance(final, spare) if robust else cost / spare
    root = inverse.root * np.sqrt(variance)
    covariance = root @ root.T
    if inverse.idle.size:
        free = undetermined(local, inverse)
        covariance[free] = covariance[:, free] = np.nan
        covariance[free, free] = np.inf
    return Solution(
        x=parameters.holding(x.copy()),
        standard_errors=parameters.holding(np.sqrt(covariance.diagonal())),
        active=parameters.holding(active),
        covariance=covariance,
        residuals=final.reshape(function.shape),
        cost=cost,
        degrees_of_freedom=spare,
        reduced_chi_squared=None if function.sigma is None else cost / spare if spare else np.nan,
        steps=found.steps,
        converged=not found.verdict.remedy,
        stop_reason=found.verdict.reason,
        derivatives=f"finite differences, because {way.why}" if way.why else "exact",
        _parameters=parameters,
        _vector=x,
        _spread=Inverse(root, inverse.idle),
    )
