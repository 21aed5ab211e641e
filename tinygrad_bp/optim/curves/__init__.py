"""Curve fitting: Levenberg-Marquardt for formulas, whose parameters come in any units.

The way through: `fitting` checks the call, `residuals` chooses how to differentiate, `search` takes the
steps, `verdict` says whether they ended at a minimum, and `solution` holds the answer.
"""

from .fitting import least_squares
from .solution import Solution

__all__ = ["Solution", "least_squares"]
