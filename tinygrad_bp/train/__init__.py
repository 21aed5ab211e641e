"""Training: `fit`, its history and stop rules."""

from .fit import fit
from .history import History
from .stopping import DivergenceError

__all__ = ["DivergenceError", "History", "fit"]
