"""`least_squares`: checks the call, runs one fit or many, and warns of any that has not converged."""

import warnings
from collections.abc import Callable

import numpy as np

from ...autograd.base.mode import set_mode
from ...autograd.base.types import Tree
from ..settings import checked_count
from .function import ResidualFunction
from .items import Items
from .losses import check_loss
from .many_fits import fit_each
from .one_fit import Settings, fit
from .parameters import Parameters
from .solution import Solution
from .solutions import Solutions


def least_squares(
    residuals: Callable[..., Tree],
    start: Tree,
    sigma: Tree = None,
    bounds: Tree = None,
    loss: str = "linear",
    f_scale: float | None = None,
    *,
    each: Tree = None,
    max_steps: int = 1000,
) -> Solution | Solutions:
    """Find the parameters that minimise the sum of `residuals(parameters)` squared.

    >>> t, y = np.array([0.0, 1, 2, 3]), np.array([5.1, 2.9, 1.9, 1.1])
    >>> least_squares(lambda p: p[0] * np.exp(-p[1] * t) - y, [1, 1]).x.round(3)
    array([5.06 , 0.514])

    `start` is a number, a list, an array or a dict of those, and `residuals` gets the parameters in that
    form. Written with NumPy, it has exact derivatives; any other code is differentiated by differences.

    `sigma` is the noise's standard deviation, for all points or for each; without it, the standard errors
    take that from the residuals. `bounds` is `(low, high)`, each a number or in the form of `start`; equal
    bounds fix a parameter. A `loss` of "soft_l1", "huber", "cauchy" or "arctan" gives less weight to
    residuals beyond `f_scale`, which by default is the size of the noise. If the answer is not a minimum,
    there is a RuntimeWarning.

    With `each`, an array or a tuple of arrays, there is one fit of `residuals(parameters, *item)` for each
    item along their first axis. The result's fields gain that axis, and `start` and `sigma` may have it.

    >>> least_squares(lambda p, y: p * t - y, 1, each=np.outer([2, 3], t)).x
    array([2., 3.])
    """
    if not callable(residuals):
        raise TypeError("least_squares needs a function from the parameters to the residuals, then a start.")
    check_loss(loss, f_scale)
    if f_scale is None and sigma is not None:
        f_scale = 1.0
    settings = Settings(loss, f_scale, checked_count("max_steps", max_steps))
    result: Solution | Solutions
    with set_mode(grad_enabled=True, jit_disabled=True, fuses_layers=False), np.errstate(all="ignore"):
        if each is None:
            result, verdict = fit(ResidualFunction(residuals, Parameters(start, bounds), sigma), settings)
            message = None
            if not verdict.converged:
                message = f"least_squares has not converged: {verdict.reason}. {verdict.remedy}"
        else:
            result, message = fit_each(Items(residuals, start, sigma, bounds, each), settings)
    if message:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return result
