"""For `draw_network`: layers of neurons as Graphviz DOT, with every position worked out here."""

from itertools import pairwise, product

import numpy as np

from ...autograd import Value
from ...autograd.internals.storage import array_of
from ..common.graph_info import GraphInfo
from ..common.text import magnitude, number, shortened
from .network_layers import NeuronLayer
from .render import BLUE, FONT, GREY, INK, RED, Drawing, cell, span, table

MAX_NEURONS = 8  # A wider layer shows its first three neurons and its last.
GREEN = "#1a7f4b"  # for gradients


class NetworkPicture:
    """Builds `drawing`. With `activations` it shows the row that the layers were read on."""

    def __init__(
        self,
        layers: list[NeuronLayer],
        inputs: list[str],
        outputs: list[str],
        biases: bool,
        activations: bool,
        loss: Value | None,
    ) -> None:
        self.layers, self.biases, self.activations, self.loss = layers, biases, activations, loss
        self.gradients = {} if loss is None else GraphInfo(loss, "draw_network").gradients
        self.drawing = Drawing(
            graph_attr={"layout": "neato", "inputscale": "72", "outputorder": "edgesfirst", "pad": "0.25"},
            node_attr={"fontname": FONT, "shape": "plain"},
            edge_attr={"arrowsize": "0.6"},
        )
        columns: list[list[int | None]] = [
            [*range(layer.size)] if layer.size <= MAX_NEURONS else [0, 1, 2, None, layer.size - 1]
            for layer in layers
        ]
        # At 1/(n + 1) of the way from the wider layer, the arrows from n neurons are evenly spaced.
        parts = [min(len(a), len(b)) + 1 for a, b in pairwise(columns)]
        self.radius = 36 if activations else 30  # points
        if self.gradients:
            self.radius = 42
        label_height, label_width = (42, 104) if self.gradients else (19, 66)
        pitch = max(2 * self.radius + 16, label_height * max(parts))
        self.xs = np.cumsum([0, *(max(7 * self.radius, label_width * n) for n in parts)])
        self.ys = [{i: pitch * ((len(rows) - 1) / 2 - n) for n, i in enumerate(rows)} for rows in columns]
        self.top = max(y for column in self.ys for y in column.values()) + self.radius + 30

        self._add_neurons(0, "Input", inputs)
        for k in range(1, len(layers) - 1):
            self._add_neurons(k, "Hidden", [])
        self._add_neurons(len(layers) - 1, "Output", outputs)
        strongest = max(magnitude(layer.weight[np.isfinite(layer.weight)]) for layer in layers[1:]) or 1
        for k, n in enumerate(parts, 1):
            self._add_weights(k, 1 / n if len(columns[k - 1]) > len(columns[k]) else 1 - 1 / n, strongest)
        notes = self._notes()
        self._put("notes", self.xs[-1] / 2, -self.top - 4 * (len(notes) - 1), *map(cell, notes))

    def _put(self, name: str, x: float, y: float, *rows: str, **look: str) -> None:
        self.drawing.node(name, f"<{table(*rows, padding=0)}>", pos=f"{x:.1f},{y:.1f}!", **look)

    def _delta(self, layer: NeuronLayer, i: int) -> float:
        """The gradient of a neuron's weighted sum, and so of its bias."""
        return np.ravel(self.gradients[layer.first])[i] if layer.first in self.gradients else 0

    def _add_neurons(self, k: int, title: str, names: list[str]) -> None:
        layer, x = self.layers[k], self.xs[k]
        heading = span(f"{title} ({layer.size:,})", size=14, bold=True)
        self._put(f"title{k}", x, self.top, cell(heading), cell(span(_caption(layer), GREY, 12)))
        circle = {"shape": "circle", "fixedsize": "shape", "width": f"{self.radius / 36}", "style": "filled"}
        fill = "#fff7df" if k else "#eef0f2"
        for i, y in self.ys[k].items():
            if i is None:
                more = cell(span(f"{layer.size - 4:,} more", GREY, 11))
                self._put(f"gap{k}", x, y, cell(span("⋮", GREY, 20, bold=True)), more)
                continue
            inside = map(cell, self._inside(layer, i) or [""])
            self._put(f"n{k}_{i}", x, y, *inside, **circle, color=INK, fillcolor=fill)
            if names:
                name = shortened(names[i])
                reach = self.radius + 34 + sum(4.2 if c.isascii() else 7.5 for c in name)
                words = cell(span(name, size=14, bold=True), cellpadding=4)
                self._put(f"name{k}_{i}", x + (reach if k else -reach), y, words)
                ends = [f"n{k}_{i}", f"name{k}_{i}"]
                self.drawing.edge(*(ends if k else ends[::-1]), color=INK)

    def _inside(self, layer: NeuronLayer, i: int) -> list[str]:
        lines = []
        if layer.bias is not None:
            letter, shown = ("b", number(layer.bias[i])) if self.biases else ("θ", number(-layer.bias[i]))
            if not self.activations:
                return [span(letter, GREY, 11), span(shown)]
            lines.append(span(f"{letter} {shown}", GREY, 11))
        if self.activations:
            lines.append(span(number(np.ravel(array_of(layer.last))[i]), size=13, bold=True))
        if self.gradients and layer.before:
            lines.append(span(f"δ {number(self._delta(layer, i))}", GREEN, 11))
        return lines

    def _add_weights(self, k: int, along: float, strongest: float) -> None:
        """The arrows into layer `k`, each labelled that far `along` its way."""
        layer, incoming = self.layers[k], np.ravel(array_of(self.layers[k - 1].last))
        for (i, start), (j, end) in product(self.ys[k - 1].items(), self.ys[k].items()):
            if i is None or j is None:
                continue
            weight = float(layer.weight[j, i])
            colour, width = BLUE if weight >= 0 else RED, 0.6 + 2.2 * np.fmin(abs(weight) / strongest, 1)
            self.drawing.edge(f"n{k - 1}_{i}", f"n{k}_{j}", color=f"{colour}b0", penwidth=f"{width:.2f}")
            lines = [span(number(weight), colour)]
            if self.gradients:
                lines.append(span(f"grad {number(self._delta(layer, j) * incoming[i])}", GREEN, 11))
            x, y = self.xs[k - 1] + along * (self.xs[k] - self.xs[k - 1]), start + along * (end - start)
            self._put(f"w{k}_{j}_{i}", x, y, *(cell(line, bgcolor="white", cellpadding=1) for line in lines))

    def _notes(self) -> list[str]:
        rule = "+ b)" if self.biases else "− θ), so the threshold θ is −bias"
        notes = [f"Each neuron computes f(Σ weight × input {rule}."]
        if self.activations:
            notes[0] += " The result is in bold."
        members = max(layer.members for layer in self.layers)
        if members > 1:
            notes.append(f"This is the first of {members} networks whose outputs are averaged.")
        lines = [span(note, GREY, 11) for note in notes]
        if self.loss is not None:
            deltas = "δ is the gradient of a neuron's sum. A weight's gradient is δ × its input."
            lines.append(span(f"The loss is {number(array_of(self.loss).item())}. {deltas}", GREEN, 11))
        return lines


def _caption(layer: NeuronLayer) -> str:
    if not layer.before:
        return ", ".join(layer.steps)
    steps = layer.steps if all(step.isidentifier() for step in layer.steps) else ["custom activation"]
    if not steps or steps[0] == "rescaled":
        steps = ["linear", *steps]
    return ", ".join(steps)
