"""The engine: ops, the Value graph and the backward pass. It imports NumPy alone."""

import numpy as np

from .functional import grad, hessian, jacobian, jvp, value_and_grad
from .mode import TraceError, no_grad
from .op import Op
from .value import Value

__all__ = [
    "Op",
    "TraceError",
    "Value",
    "grad",
    "hessian",
    "jacobian",
    "jvp",
    "no_grad",
    "value_and_grad",
]

# Once glibc has freed one large block, it reuses blocks up to that size instead of mapping fresh pages
# for each. A graph frees all its arrays at once, so this halves the time of large steps.
np.empty(30 * 2**20, np.uint8)
