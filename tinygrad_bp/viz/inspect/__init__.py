"""A close look at one gradient: `explain` writes out its chain rule, and `gradcheck` tests it numerically."""

from .chain_rule import explain
from .gradient_check import gradcheck

__all__ = ["explain", "gradcheck"]
