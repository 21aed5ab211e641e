"""Lower a traced graph to LLVM and run it. It knows ops, not layers.

The way through: `stage` → `fuse` → `schedule` and `plan` → `lower` → `machine`.
"""
