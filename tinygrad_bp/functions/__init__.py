"""NumPy's and SciPy's functions on Values, such as `np.cumsum(x)`, and activations such as `bp.sigmoid`.

NumPy passes a call that has a Value among its arguments to a *handler* (`autograd/numpy_api/dispatch.py`).
A handler takes NumPy's own arguments, and calls an op or other NumPy functions. Each module here declares its
ops, then registers its handlers as it is imported. `elementwise.py` is the simplest.

Pickles name an op by its module, so moving one needs a migration in `autograd/op.py`.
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
