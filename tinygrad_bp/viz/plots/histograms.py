"""`plot_histograms`: each layer's activations and gradients, as histograms one above the other."""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...autograd import Value
from ...autograd.base.types import Operand
from ...autograd.internals.traversal import parents
from ...extras import require
from ...nn.logits import unmoved
from ..common.network_info import NetworkInfo
from ..common.nodes import is_computed, module_calls, op_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_LAYERS, BINS = 12, 60
ORANGE, BLUE, GREY = "#d9822b", "#2b6cb0", "0.3"


class _LayerData(NamedTuple):
    title: str
    activations: np.ndarray
    gradients: np.ndarray


@np.errstate(all="ignore")
def plot_histograms(y: Value) -> "Figure":
    """Plot a histogram of each layer's activations, and one of the sizes of their gradients.

    `y` is usually the loss on a batch. The layers run down the figure from first to last, and share their
    axes, so that saturation and gradients that vanish or explode stand out. Of more than 12, an even choice
    is shown. It needs no `backward()`, and returns the figure: `plot_histograms(loss).savefig("layers.png")`.
    """
    layers = _layers(NetworkInfo(y, "plot_histograms"))
    shown = [layers[i] for i in np.unique(np.linspace(0, len(layers) - 1, MAX_LAYERS).round().astype(int))]
    pyplot = require("matplotlib.pyplot", "plot", "plot_histograms")
    height = min(1.2 + 0.9 * len(shown), 5.8)
    figure, axes = pyplot.subplots(len(shown), 2, figsize=(10, height), squeeze=False, layout="constrained")
    figure.get_layout_engine().set(h_pad=0.03, hspace=0, wspace=0.04)

    edges = _activation_edges([layer.activations for layer in shown])
    powers = 10 ** _edges([np.log10(abs(layer.gradients)) for layer in shown], 1)
    for row, (layer, (left, right)) in enumerate(zip(shown, axes)):
        x, size, is_last = layer.activations, abs(layer.gradients), layer is shown[-1]
        right.set_xscale("log")
        _histogram(left, x, edges[row], ORANGE, is_last or edges[row] is not edges[row + 1])
        _histogram(right, size, powers, BLUE, is_last)
        _note(left, x, "std", np.std)
        _note(right, size, "median", lambda g: np.median(g[g > 0]))
        left.set_ylabel(layer.title, rotation=0, ha="right", va="center", fontsize=12, parse_math=False)
    some = f" ({len(shown)} of {len(layers):,} layers)" if len(shown) < len(layers) else ""
    axes[0, 0].set_title(f"Activations{some}", fontsize=14)
    axes[0, 1].set_title("Gradients", fontsize=14)
    axes[-1, 0].set_xlabel("value", fontsize=12)
    axes[-1, 1].set_xlabel("size", fontsize=12)
    return figure


def _layers(net: NetworkInfo) -> list[_LayerData]:
    """What each layer of weights is given by the one before it, and what the last ones put out."""
    by_weights = defaultdict(list)  # A recurrence, or a loop over rows, uses the same weights again.
    for layer in net.weight_layers.values():
        if is_computed(layer.input):
            by_weights[layer.weights, "in"].append(_before_reshaping(net, layer.input))
        elif picked := _embedding(net, layer.input):
            by_weights[layer.weights, "in"] += picked
        if layer.node not in net.hidden:
            by_weights[layer.weights, "out"].append(layer.sums)
    groups = list({nodes[0]: nodes for nodes in by_weights.values()}.values())
    if len(groups) < 2:  # The weights may be scalars.
        groups = net.activation_layers or groups
    if not groups:
        raise ValueError(
            "plot_histograms found no layer that gets a gradient. Pass a network's loss, computed outside "
            "no_grad()."
        )
    return [
        _LayerData(
            _title(net, nodes[0]),
            np.concatenate([net.value(node) for node in nodes], axis=None, dtype=float),
            np.concatenate([net.gradients[node] for node in nodes], axis=None, dtype=float),
        )
        for nodes in sorted(groups, key=lambda nodes: nodes[0].serial)
    ]


def _is_output(net: NetworkInfo, node: Value) -> bool:
    """Whether the module that made a node gave it out."""
    users = [user for user, _ in net.uses.get(node, ())]
    is_kept = bool(users) and all(any(call is node.scope for call in module_calls(x.scope)) for x in users)
    return node.scope is not None and not is_kept


def _before_reshaping(net: NetworkInfo, node: Value) -> Value:
    """What a layer's input was reshaped or picked from: a module's output, if one is on the way."""
    path = [node]
    while op_of(node).kind == "move" and len(parents(node)) == 1 and parents(node)[0].inputs:
        node = parents(node)[0]
        path.append(node)
    return next((x for x in reversed(path) if _is_output(net, x)), node)


def _title(net: NetworkInfo, node: Value) -> str:
    """A module's name stands for its output alone."""
    if _is_output(net, node):
        return net.module(node)
    return f"{net.name(node)}, inside\n{net.module(node)}" if node.scope else net.name(node)


def _embedding(net: NetworkInfo, x: Operand) -> list[Value]:
    """The rows picked from a model's table, if that is what a layer's input was made of."""
    if not (isinstance(x, Value) and x.requires_grad):
        return []
    table = unmoved(x)
    if id(table) not in net.module_paths:
        return []
    return [user for user, _ in net.uses[table] if user.op and user.op.kind == "move" and user in net.hidden]


def _edges(layers: list[np.ndarray], tail: float) -> np.ndarray:
    """Bins for all layers, but for `tail` percent of each at either end, which would squeeze the rest."""
    ends = [np.percentile(finite, [tail, 100 - tail]) for x in layers if (finite := x[np.isfinite(x)]).size]
    low, high = (np.min(ends), np.max(ends)) if ends else (0, 0)
    margin = 0.04 * (high - low) or 1
    return np.linspace(low - margin, high + margin, BINS + 1)


def _activation_edges(layers: list[np.ndarray]) -> list[np.ndarray]:
    """The same bins for each layer, unless the outputs are so wide that they would squeeze the others."""
    shared, hidden = _edges(layers, 0.1), _edges(layers[:-1] or layers, 0.1)
    if np.ptp(shared) < 2 * np.ptp(hidden):
        return [shared] * len(layers)
    return [hidden] * (len(layers) - 1) + [shared]


def _histogram(ax: "Axes", x: np.ndarray, edges: np.ndarray, colour: str, ticks: bool) -> None:
    x = x[np.isfinite(x)]
    counts, without_zeros = np.histogram(x, edges)[0], np.histogram(x[x != 0], edges)[0]
    # A ReLU's zeros would flatten all else, so a spike of them is clipped. The note gives their fraction.
    top = min(counts.max(), 1.5 * without_zeros.max()) or counts.max() or 1
    ax.stairs(counts, edges, fill=True, color=colour)
    ax.set(xlim=(edges[0], edges[-1]), ylim=(0, 1.1 * top), yticks=[], axisbelow=True)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.tick_params(which="both", bottom=ticks, labelbottom=ticks, labelsize=11)
    ax.grid(axis="x", alpha=0.25)


def _note(ax: "Axes", x: np.ndarray, name: str, measure: Callable[[np.ndarray], Operand]) -> None:
    finite = x[np.isfinite(x)]
    fractions = {"zero": np.mean(x == 0), "not finite": 1 - finite.size / x.size} if x.size else {}
    lines = [f"{name} {measure(finite):.2g}"] if finite.any() else []
    lines += [f"{fraction:.0%} {what}" for what, fraction in fractions.items() if fraction >= 0.005]
    ax.text(1.01, 0.45, "\n".join(lines), transform=ax.transAxes, va="center", color=GREY, linespacing=1)
