"""The engine: ops, the Value graph and the backward pass. It imports NumPy alone.

Read `ops.py`, `value.py` and `backward.py`, in that order.
"""

from .functional import grad, value_and_grad
from .mode import TraceError, no_grad
from .op import Op
from .value import Value

__all__ = ["Op", "TraceError", "Value", "grad", "no_grad", "value_and_grad"]
