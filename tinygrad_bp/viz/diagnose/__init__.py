"""`diagnose`, which looks for what is wrong with a graph. `checks.py` lists the checks; start there."""

from .checks import diagnose

__all__ = ["diagnose"]
