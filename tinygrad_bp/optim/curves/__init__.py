"""Curve fitting: Levenberg-Marquardt for formulas, whose parameters come in any units.

From the call to one step: `fitting.least_squares` → `search.minimise` → `search._descend` →
`search._levenberg_marquardt_step` → `damping.damped_step`, which networks use too.

- The problem: `parameters` flattens the start, `function` calls the user's code, `objective` adds the loss.
- Its Jacobian: `derivatives` picks a method. A traced function is run by one of the `runners`, on a `tape`.
- The search: `local` is the linear model at one point, and `convergence` says whether that is a minimum.
- The answer: `solution`, with its standard errors.
"""

from .fitting import least_squares
from .solution import Solution

__all__ = ["Solution", "least_squares"]
