"""`draw`: a picture of a recorded graph. This module chooses how much of the graph to show."""

import functools
import os
from numbers import Integral
from typing import TYPE_CHECKING, Literal

import numpy as np

from ...autograd import Value
from ...saving.atomic import write
from ..common.graph_info import GraphInfo
from ..diagnose.checks import diagnose
from ..diagnose.findings import MAX_LISTED
from ..diagnose.non_finite import non_finite_findings
from .folding import Fold, Folder
from .outline import Outline
from .row_layout import MAX_CROSSINGS, RowLayout

if TYPE_CHECKING:
    import graphviz

PICTURE_NODES, PAGE_NODES = 200, 1000


@np.errstate(all="ignore")
def draw(
    y: Value,
    path: str | os.PathLike[str] | None = None,
    *,
    rankdir: str = "LR",
    depth: int | Literal["auto"] | None = "auto",
    gradients: bool = True,
    chain_rule: bool = True,
    max_nodes: int | None = None,
    interactive: bool = False,
) -> "graphviz.Digraph":
    """Draw the graph that computed `y`, with values, gradients and the chain rule on its edges.

    >>> x = Value(3.0, name="x")
    >>> "1 × 3 = 3" in draw(x * x).source
    True

    `path` ends in .svg, .png, .pdf, .dot, or .html for a page that steps through both passes. Without
    one nothing is written. Jupyter shows the result: the page, if it was written or `interactive` is set.
    The gradients are this graph's own, whether or not `backward()` has run, and the origin of any NaN or
    infinity is marked.

    `rankdir` is the direction of the arrows: "LR" for left to right, "TB" for top to bottom.
    `depth` folds modules into single boxes: 0 the model, 1 its layers, None nothing, and "auto" as little
    as makes the picture fit a slide, or on the page the built-in layers, which open there.
    `gradients=False` shows the forward pass alone, and `chain_rule=False` leaves the edges bare. A graph of
    more than `max_nodes`, 200 for a picture and 1,000 for the page, is summarised: the nodes nearest to `y`,
    and the path to any finding.
    """
    # These import graphviz, which only those who draw should wait for.
    from .graph_picture import GraphPicture
    from .page import page
    from .render import checked_path
    from .shades import ShadeScale

    if rankdir not in ("LR", "TB", "RL", "BT"):
        raise ValueError(f'rankdir must be "LR" (left to right), "TB", "RL" or "BT", not {rankdir!r}.')
    if not (depth in (None, "auto") or (isinstance(depth, Integral) and int(depth) >= 0)):
        raise ValueError(
            f'depth must be a whole number from 0, "auto", or None to open every module, not {depth!r}.'
        )
    if not (max_nodes is None or (isinstance(max_nodes, Integral) and max_nodes >= 2)):
        raise ValueError(f"max_nodes must be a whole number from 2, not {max_nodes!r}.")
    file = checked_path(path, "svg", "png", "pdf", "dot", "html")
    format = file.suffix.lower()[1:] if file else None
    is_page = interactive or format == "html"
    node_limit = max_nodes or (PAGE_NODES if is_page else PICTURE_NODES)

    info = GraphInfo(y, "draw")
    non_finite = non_finite_findings(info)
    findings = diagnose(y)[:MAX_LISTED] if is_page else non_finite[: max(1, node_limit // 20)]
    folder = Folder(info)
    if depth == "auto":
        outline = _least_folded(folder, node_limit, for_a_slide=not is_page)
    else:
        outline = Outline(info, folder.to_depth(depth))
    must_keep = [finding.node for finding in findings if finding.node in info.uses or finding.node is y]
    if outline.exceeds(node_limit):
        outline.summarise(must_keep, node_limit, at_a_glance=not is_page)
    while max_nodes is None and RowLayout(outline, wrap=False).crossings > MAX_CROSSINGS:
        node_limit = len(outline.boxes) * 3 // 4
        outline.summarise(must_keep, node_limit, at_a_glance=not is_page)
    wrap = rankdir == "LR" and not is_page and not outline.summarised
    shaded = info.nodes if is_page else outline.boxes  # The page's folds open.
    shades = ShadeScale(info, info.gradients if gradients and info.has_seed else {}, shaded)
    picture = GraphPicture(outline, non_finite, gradients, chain_rule, rankdir, wrap, shades)
    drawing = picture.drawing
    if is_page:
        drawing.page = functools.cache(lambda: page(picture, folder, findings, max_nodes or PAGE_NODES))
    if file and format:
        write(file, drawing.page().encode() if drawing.page and format == "html" else drawing.picture(format))
    return drawing


def _least_folded(folder: Folder, max_nodes: int, for_a_slide: bool) -> Outline:
    """The first way to fold the graph that fits; failing that, the one nearest to fitting."""
    tried: list[tuple[float, list[Fold]]] = []
    for folds in folder.for_a_slide(max_nodes) if for_a_slide else folder.for_the_page():
        boxes = len(folder.info.nodes) - sum(len(fold.members) - 1 for fold in folds)
        if boxes > max_nodes or (outline := Outline(folder.info, folds)).exceeds(max_nodes):
            overflow = float(max_nodes + boxes)
        else:
            layout = RowLayout(outline, wrap=for_a_slide)
            overflow = layout.overflow if for_a_slide else layout.crossings / MAX_CROSSINGS
            if overflow <= 1:
                return outline
        tried.append((overflow, folds))
    return Outline(folder.info, min(tried, key=lambda attempt: attempt[0])[1])
