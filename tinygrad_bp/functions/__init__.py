"""What NumPy's functions do with Values. Importing a module here registers its handlers.

A handler takes NumPy's own argument names, in NumPy's order.
"""

from . import (  # noqa: F401
    array_api,
    decompositions,
    elementwise,
    gamma,
    linalg,
    plain,
    products,
    rearranging,
    reductions,
    sampled,
    shapes,
    special,
    waves,
    windows,
)
from .activations import log_softmax, logsumexp, relu, sigmoid, softmax, softplus

__all__ = ["log_softmax", "logsumexp", "relu", "sigmoid", "softmax", "softplus"]
