"""Plots of a training run and of its results."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ..autograd.convert import as_floats
from ..autograd.value import raw, stacked
from ..exports.notation import as_names
from ..extras import require
from ..train.history import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_OUTPUTS = 36


def _axes(ax: "Axes | None", tool: str, size: Any = None) -> "Axes":
    if ax is None:
        ax = require("matplotlib.pyplot", "plot", tool).subplots(figsize=size, layout="constrained")[1]
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def plot_history(history: History, ax: "Axes | None" = None) -> "Axes":
    """Plot the loss per epoch on a log scale, with the validation loss, the goal and the best epoch.

    It draws on `ax`, or on a new figure, and returns the axes: `plot_history(h).figure.savefig("loss.png")`.
    """
    if not isinstance(history, History):
        raise TypeError(f"plot_history needs the History that fit returns, but got {type(history).__name__}.")
    ax = _axes(ax, "plot_history")
    for curve, label in ((history.loss, "training"), (history.val_loss, "validation")):
        if len(curve):
            ax.plot(np.arange(1, len(curve) + 1), curve, marker="." if len(curve) < 40 else "", label=label)
    if history.goal:
        ax.axhline(history.goal, color="0.35", linestyle="--", linewidth=1, label=f"goal {history.goal:g}")
    if best := history.best_epoch:
        ax.plot(best, history.val_loss[best - 1], "ko", fillstyle="none", ms=9, label=f"best epoch, {best}")
    losses = np.array([*history.loss, *history.val_loss])
    if (losses > 0).any() and not (losses < 0).any():  # A loss of the user's own may be negative.
        ax.set_yscale("log")
    ax.set(xlabel="epoch", ylabel="loss")
    ax.locator_params(axis="x", integer=True)
    if losses.size:
        ax.legend(edgecolor="none", framealpha=0.9)
    return ax


def plot_predictions(actual: Any, predicted: Any, ax: "Axes | None" = None) -> "Axes":
    """Plot predicted against actual values, with R² for each output. A perfect fit lies on the diagonal.

    It draws on `ax`, or on a new figure, and returns the axes. Several outputs share out that space, a
    panel each, and the first is returned. A DataFrame's columns name them.
    """
    names, others = (as_names(getattr(data, "columns", None)) for data in (actual, predicted))
    truth, guess = _columns(actual, "actual"), _columns(predicted, "predicted")
    if truth.shape != guess.shape or truth.ndim != 2 or not 0 < truth.shape[1] <= len(truth):
        raise ValueError(
            f"plot_predictions got shape {truth.shape} for actual and {guess.shape} for predicted. Both need "
            "one row per sample and one column per output. Rows are samples: pass .T if yours are columns."
        )
    if (outputs := truth.shape[1]) > MAX_OUTPUTS:
        raise ValueError(
            f"plot_predictions shows up to {MAX_OUTPUTS} outputs, not {outputs}. Pick some columns."
        )
    if names != others and sorted(names) == sorted(others):
        guess = guess[:, [others.index(name) for name in names]]
    titles = names or others or [f"output {n + 1}" * (outputs > 1) for n in range(outputs)]

    rows = math.isqrt(outputs)
    across = math.ceil(outputs / rows)
    panels = [ax := _axes(ax, "plot_predictions", (3.8 * across, 3.8 * rows) if outputs > 1 else None)]
    if outputs > 1:
        if (space := ax.get_subplotspec()) is None:
            raise ValueError("For several outputs, ax= must be a subplot, as plt.subplots() makes.")
        grid = space.subgridspec(rows, across)
        ax.set_subplotspec(grid[0])
        panels += [_axes(ax.figure.add_subplot(grid[n]), "plot_predictions") for n in range(1, outputs)]
    for panel, title, t, p in zip(panels, titles, truth.T, guess.T):
        _scatter(panel, t, p)
        if title:
            panel.set_title(title, parse_math=False)
    return ax


def _scatter(ax: "Axes", t: np.ndarray, p: np.ndarray) -> None:
    known, words = np.isfinite(t) & np.isfinite(p), []
    if known.any() and (spread := t[known].var()):
        words.append(f"R² = {1 - np.mean((p - t)[known] ** 2) / spread:.4f}")
    if not known.all():
        words.append(f"{(~known).sum():,} not finite")
    ax.scatter(t, p, s=22, alpha=0.7, linewidths=0, label=", ".join(words))
    limits = min(*ax.get_xlim(), *ax.get_ylim()), max(*ax.get_xlim(), *ax.get_ylim())
    ax.plot(limits, limits, color="0.35", linestyle="--", linewidth=1, label="perfect fit", zorder=0)
    ax.set(xlabel="actual", ylabel="predicted", xlim=limits, ylim=limits, aspect="equal")
    ax.ticklabel_format(scilimits=(-3, 4))  # Longer numbers run into each other.
    ax.legend(edgecolor="none", framealpha=0.9, loc="upper left")


def _columns(data: Any, what: str) -> np.ndarray:
    array = np.atleast_1d(as_floats(raw(stacked(data)), np.float64, what))
    return array[:, None] if array.ndim == 1 else array
