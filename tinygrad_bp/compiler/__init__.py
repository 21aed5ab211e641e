"""Trace a function, lower it to LLVM and run it. It knows ops, not layers.

The way through: `trace` → `fuse` → `schedule` and `plan` → `lower` → `machine`.
"""

from .function import jit

__all__ = ["jit"]
