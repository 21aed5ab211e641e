"""Second derivatives at a kink that cancels, as in `norm(x) ** 2` at the origin.

The graph of `y = norm(x)`, `abs(x)` and the like is a cone. Its tip, y = 0, has no dy/dx, and the rule
gives 0. Differentiating that rule would give `norm(x) ** 2` a second derivative of 0 in place of 2.

If the gradient `g` that reaches the tip is 0 as well, the whole function may be smooth. Near the tip, `g` is
`dg/dy · y`. So the rule's answer `g · dy/dx` is `dg/dy` times `y · dy/dx`, the derivative of y²/2, which has
no kink. `curvatures` finds `dg/dy`, and `with_curvature` adds that term to what the rule gives.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..array_ops import with_axes
from ..backward import Node
from ..base.mode import assume_false, mode
from ..base.types import Operand
from ..internals.storage import array_of
from ..internals.traversal import ancestors
from ..op import Op

Gradients = dict[Node, Operand]


def _root(*_: Operand) -> list[float] | None:
    return [0.5] if mode.differentiating else None  # A lone first derivative keeps the zero convention.


# For each op with a cusp at y = 0: the derivatives of y²/2 by its inputs, or None if these have no such cusp.
HALF_SQUARES: dict[Op, Any] = {
    ops.absolute: lambda x: [x],
    ops.sqrt: _root,
    ops.power: lambda a, b: _root() if isinstance(b, float | np.floating) and b == 0.5 else None,
}


def _times_unknown(x: Operand, mask: Operand) -> Operand:
    return np.where((mask != 0) & (x != 0), np.nan, 0).astype(x.dtype)[()]


# x times a slope that is unknown where the mask is set, and 0 elsewhere. Even so, 0 gives 0.
unknown_slope: Op = Op("unknown_slope", _times_unknown, lambda g, y, x, mask: unknown_slope(g, mask), None)


class Tips(NamedTuple):
    """Where one node is at a tip, and `dg/dy` there; 0 elsewhere."""

    mask: Operand
    curvature: Operand


def curvatures(gradients: Gradients, gradients_of: Callable[[Node], Gradients]) -> dict[Node, Tips]:
    """`dg/dy` at the tips that a backward pass on Values has met, by node.

    It is NaN where the `g` of one tip depends on another tip, as in `abs(x).sum() ** 2`, which is not smooth.
    """
    tips = {}
    for node, g in gradients.items():
        is_cone = node.op in HALF_SQUARES and node.needs_input_grad and getattr(g, "requires_grad", False)
        if is_cone and HALF_SQUARES[node.op](*node.saved[1:], **node.options):
            at_tip = (node.saved[0] == 0) & (array_of(g) == 0)
            if not assume_false(at_tip.any()):
                tips[node] = at_tip.astype(g.dtype)
    if not tips:
        return {}
    # Weighing each tip differently shows whether its `g` depends on it alone. Twins, which are the same op on
    # the same inputs, count as one tip.
    twins = {node: (node.op, node.shape, *map(id, node.inputs)) for node in tips}
    order = {twin: i for i, twin in enumerate(twins.values())}
    weights = {x: 2 + np.cos(order[twins[x]] + np.arange(x.size) * 2**0.5).reshape(x.shape) for x in tips}
    plain = gradients_of(sum((gradients[node] * tips[node]).sum() for node in tips))
    weighed = gradients_of(sum((gradients[node] * (tips[node] * weights[node])).sum() for node in tips))
    # A curvature may vary with any variable behind `g`. How is not known, so third derivatives are NaN.
    behind = ancestors(*(gradients[node] for node in tips))
    variables: Operand = sum(x.sum() for x in behind if x.requires_grad and x.op in (None, ops.identity))
    found = {}
    for node in filter(plain.__contains__, tips):
        is_own = abs(weighed[node] - plain[node] * weights[node]) <= 1e-4 * abs(weighed[node])
        curvature = np.where(tips[node], np.where(is_own, plain[node], np.nan), 0)
        unknown = unknown_slope(variables.astype(curvature.dtype), tips[node])
        found[node] = Tips(tips[node], ops.with_data(unknown, curvature))
    return found


def with_curvature(grads: list[tuple[int, Operand]], node: Node, tips: Tips) -> list[tuple[int, Operand]]:
    """The gradients that a node sends, with the curvature that they lack at its tips."""
    slopes = HALF_SQUARES[node.op](*node.saved[1:], **node.options)
    if node.op.kind == "axis":
        tips = Tips(*(with_axes(x, node.saved[1], node.options["axis"]) for x in tips))
    amended = []
    for i, grad in grads:
        term = tips.curvature * np.where(tips.mask, slopes[i], 0)
        # A NaN belongs to the next derivative, not to this one.
        amended.append((i, grad + ops.with_data(term, np.where(term == term, array_of(term), 0))))
    return amended
