"""Second derivatives at a kink that cancels, as in `norm(x) ** 2` at the origin.

A cone has no slope at its tip, where we give 0. If the gradient `g` that reaches the tip is 0 as well, the
whole may be smooth. `g · slope` is then `dg/dy` times `y · slope`, the slope of y²/2 and has no kink.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import ops
from .array_ops import with_axes
from .mode import mode
from .op import Op


def _root(*_: Any) -> Any:
    return [0.5] if mode.differentiating else None  # A lone first derivative keeps the zero convention.


# For each op with a cusp at y = 0: the slopes of y²/2 by its inputs, or None if these have no such cusp.
HALF_SQUARES: dict[Op, Any] = {
    ops.absolute: lambda x: [x],
    ops.sqrt: _root,
    ops.power: lambda a, b: _root() if type(b) is float and b == 0.5 else None,
}


def rounded_off(shares: list[Any], step: Any, g: Any, slope_of_g: Callable[[Any], Any]) -> list[Any]:
    """The shares of a step, with the curvature that they lack at its tips. `slope_of_g(seed)` is dg/dy."""
    y, *inputs = step.saved
    slopes = HALF_SQUARES[step.op](*inputs, **step.options)
    if slopes is None or mode.observer.rules_out((tips := (y == 0) & (g == 0)).any()):
        return shares
    curvature = np.where(tips, slope_of_g(tips.astype(g.dtype)), 0)
    if step.op.kind == "axis":
        curvature = with_axes(curvature, inputs[0], step.options["axis"])
    terms = [curvature * np.where(curvature == 0, 0, slopes[i]) for i in step.live]
    return [share + term for share, term in zip(shares, terms)]
