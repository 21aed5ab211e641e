"""Training. Start at `fit.py`, which has the loop over epochs; `problem.py` has the step that it repeats."""

from .fit import fit
from .history import History
from .stopping import DivergenceError

__all__ = ["DivergenceError", "History", "fit"]
