"""The one traced graph, and the walks over it.

`trace` makes a `Graph` from a function, `run` interprets it, and `simplified` prepares it for a back end.
`vmap`, `scan` and the Jacobians are built on those.
"""

from .jacobians import hessian, jacobian, jvp
from .mapping import vmap
from .scanning import scan

__all__ = ["hessian", "jacobian", "jvp", "scan", "vmap"]
