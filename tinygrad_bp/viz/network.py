"""`draw_network`: the textbook's diagram of circles and arrows."""

import os
from collections.abc import Iterable
from itertools import pairwise, product
from typing import TYPE_CHECKING, Any

import numpy as np

from ..exports.atomic import write
from ..exports.notation import as_names, check_counts
from ..nn import Module
from .layers import Layer, read_layers
from .text import magnitude, number

if TYPE_CHECKING:
    import graphviz

WIDEST = 8  # A wider layer shows its first three neurons and its last.
RADIUS = 30  # points


def draw_network(
    model: Module,
    path: str | os.PathLike[str] | None = None,
    *,
    inputs: Iterable[str] | None = None,
    outputs: Iterable[str] | None = None,
) -> "graphviz.Digraph":
    """Draw a model's neurons, with the weights on the arrows and the thresholds (θ = -bias) inside.

    `inputs` and `outputs` name the columns. `path` ends in .svg, .png, .pdf or .dot; without one nothing
    is written, and Jupyter shows the result. Any Module will do whose layers follow one another.
    """
    from .render import checked_path

    if not isinstance(model, Module):
        raise TypeError(
            f"draw_network needs an nn.Module, but got {type(model).__name__}. "
            "For a Value use bp.draw; for a fitted estimator pass its .model_."
        )
    file = checked_path(path, "svg", "png", "pdf", "dot")
    layers = read_layers(model)
    inputs, outputs = as_names(inputs), as_names(outputs)
    check_counts(inputs, outputs, layers[0].size, layers[-1].size)
    drawing = _diagram(layers, inputs or _numbered("x", layers[0]), outputs or _numbered("y", layers[-1]))
    if file is not None:
        write(file, drawing.picture(file.suffix.lower()[1:]))
    return drawing


def _numbered(letter: str, layer: Layer) -> list[str]:
    return [f"{letter}{i + 1}" if layer.size > 1 else letter for i in range(layer.size)]


def _caption(layer: Layer) -> str:
    if not layer.before:
        return ", ".join(layer.steps)
    steps = layer.steps if all(step.isidentifier() for step in layer.steps) else ["custom activation"]
    return ", ".join(["linear", *steps] if steps[:1] in ([], ["rescaled"]) else steps)


def _diagram(layers: list[Layer], inputs: list[str], outputs: list[str]) -> Any:
    from .render import BLUE, FONT, GREY, INK, RED, Drawing, cell, span, table

    drawing = Drawing(
        graph_attr={"layout": "neato", "inputscale": "72", "outputorder": "edgesfirst", "pad": "0.25"},
        node_attr={"fontname": FONT, "shape": "plain"},
        edge_attr={"arrowsize": "0.6"},
    )

    def put(name: str, x: float, y: float, *rows: str, **look: str) -> None:
        drawing.node(name, f"<{table(*rows, padding=0)}>", pos=f"{x:.1f},{y:.1f}!", **look)

    columns: list[list[int | None]] = [
        [*range(layer.size)] if layer.size <= WIDEST else [0, 1, 2, None, layer.size - 1] for layer in layers
    ]
    # At 1/(n + 1) of the way from the wider layer, the arrows from n neurons are evenly spaced.
    parts = [min(len(a), len(b)) + 1 for a, b in pairwise(columns)]
    pitch = max(2 * RADIUS + 16, 19 * max(parts))
    xs = np.cumsum([0, *(max(210, 66 * n) for n in parts)])
    ys = [{i: pitch * ((len(rows) - 1) / 2 - n) for n, i in enumerate(rows)} for rows in columns]
    top = max(y for column in ys for y in column.values()) + RADIUS + 30
    circle = {"shape": "circle", "fixedsize": "shape", "width": f"{RADIUS / 36}", "style": "filled"}

    for k, layer in enumerate(layers):
        last = k == len(layers) - 1
        title = "Output" if last else "Hidden" if k else "Input"
        caption = cell(span(_caption(layer), GREY, 12))
        put(f"title{k}", xs[k], top, cell(span(f"{title} ({layer.size:,})", size=14, bold=True)), caption)
        for i, y in ys[k].items():
            if i is None:
                more = cell(span(f"{layer.size - 4:,} more", GREY, 11))
                put(f"gap{k}", xs[k], y, cell(span("⋮", GREY, 20, bold=True)), more)
                continue
            inside = [] if layer.bias is None else [span("θ", GREY, 11), span(number(-layer.bias[i]))]
            fill = "#fff7df" if k else "#eef0f2"
            put(f"n{k}_{i}", xs[k], y, *map(cell, inside or [""]), **circle, color=INK, fillcolor=fill)
            if last or not k:
                name = (outputs if last else inputs)[i]
                reach = RADIUS + 34 + sum(4.2 if c.isascii() else 7.5 for c in name)
                words = cell(span(name, size=14, bold=True), cellpadding=4)
                put(f"name{k}_{i}", xs[k] + (reach if last else -reach), y, words)
                ends = [f"n{k}_{i}", f"name{k}_{i}"]
                drawing.edge(*(ends if last else ends[::-1]), color=INK)

    strongest = max(magnitude(layer.weight[np.isfinite(layer.weight)]) for layer in layers[1:]) or 1
    for k, layer in enumerate(layers[1:], 1):
        along = 1 / parts[k - 1] if len(columns[k - 1]) > len(columns[k]) else 1 - 1 / parts[k - 1]
        for (i, start), (j, end) in product(ys[k - 1].items(), ys[k].items()):
            if i is not None and j is not None:
                weight = float(layer.weight[j, i])
                colour, width = BLUE if weight >= 0 else RED, 0.6 + 2.2 * np.fmin(abs(weight) / strongest, 1)
                drawing.edge(f"n{k - 1}_{i}", f"n{k}_{j}", color=f"{colour}b0", penwidth=f"{width:.2f}")
                x, y = xs[k - 1] + along * (xs[k] - xs[k - 1]), start + along * (end - start)
                put(f"w{k}_{j}_{i}", x, y, cell(span(number(weight), colour), bgcolor="white", cellpadding=1))

    notes = ["Each neuron computes f(Σ weight × input − θ), so the threshold θ is −bias."]
    if members := max(layer.members for layer in layers) - 1:
        notes.append(f"This is the first of {members + 1} networks whose outputs are averaged.")
    put("notes", xs[-1] / 2, -top, *(cell(span(note, GREY, 11)) for note in notes))
    return drawing
