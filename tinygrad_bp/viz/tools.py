"""`draw`."""

import os
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np

from ..autograd import Value
from ..exports.atomic import write
from .diagnosis import diagnose
from .faults import faults
from .outline import Outline
from .survey import Survey

if TYPE_CHECKING:
    import graphviz


@np.errstate(all="ignore")
def draw(
    y: Value,
    path: str | os.PathLike[str] | None = None,
    *,
    rankdir: str = "LR",
    depth: int | None = None,
    gradients: bool = True,
    chain_rule: bool = True,
    max_nodes: int = 200,
) -> "graphviz.Digraph":
    """Draw the graph that computed `y`, with values, gradients and the chain rule on its edges.

    >>> x = Value(3.0, name="x")
    >>> "1 × 3 = 3" in draw(x * x).source
    True

    `path` ends in .svg, .png, .pdf, .dot, or .html for a page that steps through both passes. Without
    one nothing is written, and Jupyter shows the result. The gradients are this graph's own, whether or
    not `backward()` has run, and the origin of any NaN or infinity is marked.

    `rankdir` is the direction of the arrows: "LR" for left to right, "TB" for top to bottom.
    `depth` folds modules into single boxes: 0 folds the model, 1 its layers. `gradients=False` shows the
    forward pass alone, and `chain_rule=False` leaves the edges bare. A graph of more than `max_nodes`
    is summarised: the nodes nearest to `y`, and the way to any fault.
    """
    from .graph_picture import GraphPicture
    from .page import page
    from .render import checked_path

    if rankdir not in ("LR", "TB", "RL", "BT"):
        raise ValueError(f'rankdir must be "LR" (left to right), "TB", "RL" or "BT", not {rankdir!r}.')
    if not (depth is None or (isinstance(depth, Integral) and depth >= 0)):
        raise ValueError(f"depth must be a whole number from 0, or None to open every module, not {depth!r}.")
    if not (isinstance(max_nodes, Integral) and max_nodes >= 2):
        raise ValueError(f"max_nodes must be a whole number from 2, not {max_nodes!r}.")
    file = checked_path(path, "svg", "png", "pdf", "dot", "html")
    survey = Survey(y, "draw")
    found = faults(survey)
    outline = Outline(survey, [fault.node for fault in found], depth, max_nodes)
    picture = GraphPicture(outline, found, gradients, chain_rule, rankdir)
    if file is not None:
        format = file.suffix.lower()[1:]
        write(file, page(picture, diagnose(y)) if format == "html" else picture.drawing.picture(format))
    return picture.drawing
