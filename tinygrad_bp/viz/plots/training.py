"""`plot_history` and `plot_predictions`: how a training run went, and how well the model fits."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...autograd.base.types import ArrayLike, Operand
from ...autograd.internals.storage import array_of
from ...exports.notation import as_names
from ...extras import require
from ...train.history import History
from .helpers import add_legend, as_float_array, axes_for, split_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_OUTPUTS, MAX_RUNS = 36, 20

LossCurve = History | ArrayLike


def plot_history(
    history: LossCurve | Sequence[LossCurve] | Mapping[str, LossCurve],
    ax: "Axes | Sequence[Axes] | None" = None,
) -> "Axes":
    """Plot the loss per epoch on a log scale, with the validation loss, the goal and the best epoch.

    `history` is what `fit` returns, or a list of losses. To compare runs, give a dict from their names to
    either, or a list of them. It returns the loss's axes: `plot_history(h).figure.savefig("loss.png")`.
    A classifier's accuracy gets a second panel on a new figure, or if `ax` is a pair of axes.
    """
    runs = _runs(history)
    if ax is None:
        count = 2 if any(len(run.accuracy) for run in runs.values()) else 1
        pyplot = require("matplotlib.pyplot", "plot", "plot_history")
        ax = pyplot.subplots(1, count, figsize=(10, 4) if count == 2 else None, layout="constrained")[1]
    panels = [axes_for(panel, "plot_history") for panel in np.ravel(np.array(ax, object))[:2]]
    first = panels[0]

    for name, run in runs.items():
        colour = _curves(first, name, run.loss, run.val_loss)
        for panel in panels[1:]:
            _curves(panel, name, 100 * np.array(run.accuracy), 100 * np.array(run.val_accuracy), colour)
        if best := run.best_epoch:
            ring = {"color": colour} if name else {"color": "k", "label": f"best epoch, {best}"}
            first.plot(best, run.val_loss[best - 1], "o", fillstyle="none", ms=9, **ring)
    for goal in sorted({run.goal for run in runs.values() if run.goal}):
        first.axhline(goal, color="0.35", linestyle="--", linewidth=1, label=f"goal {goal:g}")

    losses = np.concatenate([[*run.loss, *run.val_loss] for run in runs.values()])
    losses = losses[np.isfinite(losses)]
    if (losses > 0).any() and not (losses < 0).any():  # A loss of the user's own may be negative.
        first.set_yscale("log")
        low, high = first.get_ylim()
        if high < 10 * low:  # Within a decade, "0.6" reads better than "6 × 10⁻¹".
            first.yaxis.set_major_formatter("{x:g}")
            first.yaxis.set_minor_formatter("{x:g}")
    unit = "epoch" if any(not isinstance(run, _Losses) for run in runs.values()) else "step"
    for panel, quantity in zip(panels, ("loss", "accuracy (%)")):
        panel.set(xlabel=unit, ylabel=quantity)
        panel.locator_params(axis="x", integer=True)
        add_legend(panel)
    return first


class _Losses(History):
    """A run from the user's own loop."""


def _runs(history: Any) -> dict[str, History]:
    if isinstance(history, Mapping) or hasattr(history, "columns"):
        named = {str(name): history[name] for name in getattr(history, "columns", history)}
    elif isinstance(history, list | tuple | np.ndarray) and any(map(_is_run, history)):
        named = {f"run {n}": run for n, run in enumerate(history, 1)}
    else:
        named = {"": history}
    if not 0 < len(named) <= MAX_RUNS:
        raise ValueError(
            f"plot_history shows 1 to {MAX_RUNS} runs, not {len(named):,}. Give one list of losses for each "
            'run, as in {"training": [...], "validation": [...]}.'
        )
    return {name: _as_history(run) for name, run in named.items()}


def _is_run(item: Any) -> bool:
    return isinstance(item, History) or (len(item) if isinstance(item, list | tuple) else np.size(item)) > 1


def _as_history(run: object) -> History:
    if isinstance(run, History):
        return run
    if isinstance(run, str) or not np.iterable(run):
        raise TypeError(
            f"plot_history needs the History that fit returns or a list of losses, not {type(run).__name__}."
        )
    losses = _columns([array_of(loss) for loss in run], "The list of losses")
    if losses.size != len(losses):
        raise ValueError(f"plot_history needs one loss for each step, but a run has shape {losses.shape}.")
    return _Losses(loss=losses.ravel().tolist())


def _curves(
    ax: "Axes", name: str, training: Operand, validation: Operand, colour: str | None = None
) -> str | None:
    """Draw one run, and return its colour. Among several, a run's validation is dashed in that colour."""

    def draw(curve: Operand, **style: Any) -> Any:
        if len(curve) < 40:
            style["marker"] = "."
        elif name:
            style |= {"linewidth": 1, "alpha": 0.85}
        return ax.plot(np.arange(1, len(curve) + 1), curve, **style)[0].get_color()

    if len(training):
        colour = draw(training, label=name or "training", color=colour if name else None)
    if len(validation):
        style = {"color": colour, "linestyle": "--"} if name else {}
        draw(validation, label=f"{name}, validation" if name else "validation", **style)
    return colour


def plot_predictions(actual: "ArrayLike", predicted: "ArrayLike", ax: "Axes | None" = None) -> "Axes":
    """Plot predicted against actual values, with R² for each output. A perfect fit lies on the diagonal.

    It draws on `ax`, or on a new figure, and returns the axes. Several outputs divide that space, a
    panel each, and the first is returned. A DataFrame's columns name them.
    """
    names, others = (as_names(getattr(data, "columns", None)) for data in (actual, predicted))
    truth, guess = _columns(actual, "actual"), _columns(predicted, "predicted")
    if truth.shape != guess.shape or truth.ndim != 2 or not truth.size or truth.shape[1] > len(truth):
        raise ValueError(
            f"plot_predictions got shape {truth.shape} for actual and {guess.shape} for predicted. Both need "
            "one row per sample and one column per output. Rows are samples: pass .T if yours are columns."
        )
    outputs = truth.shape[1]
    if outputs > MAX_OUTPUTS:
        raise ValueError(
            f"plot_predictions shows up to {MAX_OUTPUTS} outputs, not {outputs}. Pick some columns."
        )
    if names != others and sorted(names) == sorted(others):
        guess = guess[:, [others.index(name) for name in names]]
    titles = names or others or [f"output {n + 1}" if outputs > 1 else "" for n in range(outputs)]

    rows = math.isqrt(outputs)
    across = math.ceil(outputs / rows)
    size = 3.8 * across, 4.1 * rows  # Square panels need the extra height for their titles.
    ax = axes_for(ax, "plot_predictions", size if outputs > 1 else None)
    panels = [ax]
    if outputs > 1:
        grid = split_axes(ax, rows, across)
        panels += [axes_for(ax.figure.add_subplot(grid[n]), "plot_predictions") for n in range(1, outputs)]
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


def _columns(data: ArrayLike, what: str) -> np.ndarray:
    array = np.atleast_1d(as_float_array(data, what))
    return array[:, None] if array.ndim == 1 else array
