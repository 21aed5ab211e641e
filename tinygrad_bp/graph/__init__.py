"""Functions as graphs of ops, which `jit`, `vmap`, `scan`, the Jacobians and the exports all work on.

Read `nodes.py` (what a graph is), `tracer.py` and `trace.py` (how a function becomes one), in that order.

- `shapes.py`: the shape and dtype of an op's result
- `interpreter.py`: running a graph
- `simplify.py`: rewriting a graph in the ops that a back end knows
- `transforms/`: `vmap`, `scan`, `jacobian`, `hessian` and `jvp`
- `rows/`: whether a graph treats each row of a batch separately
- `guards/`: whether a function is pure, and when its graph is out of date
"""

from .transforms.jacobians import hessian, jacobian, jvp
from .transforms.scan import scan
from .transforms.vmap import vmap

__all__ = ["hessian", "jacobian", "jvp", "scan", "vmap"]
