"""Curve fitting: Levenberg-Marquardt for formulas, whose parameters come in any units.

From the call to one step: `fitting.least_squares` → `one_fit.fit` → `search.minimise` → `search._descend` →
`search._levenberg_marquardt_step` → `damping.damped_step`, which networks use too.

- The problem: `parameters` flattens the start, `function` calls the user's code, `objective` adds a loss.
- Its Jacobian: `derivatives` picks a method. A traced function is run by one of the `runners`, on a `tape`.
- The search: `local` is the linear model at one point, `steps` says how far to go from it, and `convergence`
  whether it is a minimum.
- The answer: `solution`, with its standard errors.
- Many fits at once: `many_fits` takes the `items` in batches that go in `lockstep`, and gives `solutions`.
"""

from .fitting import least_squares
from .solution import Solution
from .solutions import Solutions

__all__ = ["Solution", "Solutions", "least_squares"]
