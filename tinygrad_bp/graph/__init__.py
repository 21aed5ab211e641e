"""The one traced graph, and the walks over it.

`trace` makes a `Graph` from a function, `run` interprets it, and `simplified` prepares it for a back end.
`vmap`, `scan` and the Jacobians are built on those.
"""

from .transforms.jacobians import hessian, jacobian, jvp
from .transforms.scan import scan
from .transforms.vmap import vmap

__all__ = ["hessian", "jacobian", "jvp", "scan", "vmap"]
