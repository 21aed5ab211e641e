"""The engine: ops, the graph of Values, and the backward pass. It imports NumPy alone.

Read `op.py`, `ops.py`, `value.py` and `backward.py`, in that order. They hold the two passes:

    a * b         → apply(ops.multiply, a, b) → op.forward → node
    y.backward()  → propagate_nan_safe → propagate → input_grads → op.rules; then `accumulate` adds to `.grad`

`array_ops.py` has more ops, and the folders have the details that those files call by name:

- `base/`: types, converting data, and the current thread's mode
- `numpy_api/`: the operators, methods and indexing that make a Value feel like an array
- `internals/`: what keeps a graph right, such as copying arrays that the user could write to
- `functional/`: `grad`, which differentiates a function
"""

from .base.mode import TraceError, no_grad
from .functional.gradients import grad, value_and_grad
from .op import Op
from .value import Value

__all__ = ["Op", "TraceError", "Value", "grad", "no_grad", "value_and_grad"]
