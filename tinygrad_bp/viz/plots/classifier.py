"""Plots of a classifier: which classes it confuses, and where it draws the line between them."""

from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from ...autograd import no_grad
from ...autograd.base.types import ArrayLike
from ...exports.notation import as_names
from ...nn.module import evaluating
from .helpers import add_legend, as_float_array, axes_for
from .labels import as_rows, classified

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_IN_MATRIX, MAX_IN_PLANE = 50, 20  # classes
GRID = 250  # points along each side of the plane


def plot_confusion_matrix(
    actual: ArrayLike,
    predicted: ArrayLike,
    ax: "Axes | None" = None,
    *,
    classes: Sequence[object] | None = None,
    threshold: float | None = None,
) -> "Axes":
    """Count how often each class, a row, was taken for each class, a column. Right answers are blue.

    Both arguments hold labels, which may be text, or a row of scores for each sample, such as `model(X)`.
    `classes` names the classes in the order of their numbers or columns; by default they are sorted.
    A single score is compared with `threshold`: see `plot_decision_boundary`. It draws on `ax`, or on a new
    figure, and returns the axes.
    """
    truth, output = as_rows(actual, "actual"), as_rows(predicted, "predicted")
    if len(truth) != len(output):
        raise ValueError(
            f"plot_confusion_matrix got {len(truth)} rows for actual and {len(output)} for predicted. "
            "Both need one row per sample."
        )
    if output.dtype.kind == "f" and np.isnan(output).any():
        row = np.argwhere(np.isnan(output))[0, 0]
        raise ValueError(f"predicted is NaN at row {row}, so it has no class. bp.diagnose finds the cause.")
    result = classified(truth, output, classes, threshold, MAX_IN_MATRIX)
    n = len(result.names)
    counts = np.zeros((n, n), int)
    np.add.at(counts, (result.actual, result.scores.argmax(axis=1)), 1)

    side = max(4.8, 1.5 + 0.08 * n * (1 + len(str(counts.max()))))  # inches, with room for the numbers
    ax = axes_for(ax, "plot_confusion_matrix", (side, side))
    # Fractions of a row, so that a rare class shows as well. The root keeps a few mistakes visible.
    shades = np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    ax.imshow(np.where(np.eye(n), shades, -shades), cmap="RdBu", vmin=-1.2, vmax=1.2)
    for row, column in np.argwhere(counts):
        ink = "white" if shades[row, column] > 0.7 else "black"
        ax.text(column, row, str(counts[row, column]), color=ink, ha="center", va="center", fontsize=9)
    slant: dict[str, Any] = {}
    if _crowded(result.names):
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(n), result.names, parse_math=False, **slant)
    ax.set_yticks(range(n), result.names, parse_math=False)
    title = f"{counts.trace():,} of {counts.sum():,} right ({counts.trace() / counts.sum():.1%})"
    note = "" if result.threshold is None else f", with the threshold at {result.threshold:g}"
    ax.set(title=title, xlabel=f"predicted{note}", ylabel="actual")
    ax.grid(False)
    ax.spines[:].set_visible(False)
    return ax


def _crowded(names: list[str]) -> bool:
    longest = max(map(len, names))
    return longest > 2 and longest * len(names) > 30


def plot_decision_boundary(
    model: Any,
    X: ArrayLike,
    Y: ArrayLike,
    ax: "Axes | None" = None,
    *,
    classes: Sequence[object] | None = None,
    threshold: float | None = None,
) -> "Axes":
    """Colour the plane of two inputs by the class that `model` picks, under the samples `X` with labels `Y`.

    `model` is a Module, a function of rows, or an estimator with `predict`. `classes` is as in
    `plot_confusion_matrix`. A model with one output picks the second class above `threshold`. By default
    that is 0.5 for probabilities, 0 for logits, or halfway between two numeric labels, whichever the outputs
    fit best; the legend says which. It draws on `ax`, covering what that shows already, or on a new figure,
    and returns the axes.
    """
    if not callable(getattr(model, "predict", model)):
        raise TypeError(f"plot_decision_boundary takes the model first, but got {type(model).__name__}.")
    points, labels = as_float_array(X, "X"), as_rows(Y, "Y")
    if points.shape != (len(labels), 2):
        raise ValueError(
            f"plot_decision_boundary needs two inputs for each of the {len(labels)} labels, but X has shape "
            f"{points.shape}. With more inputs, pass two columns and a function that adds the rest."
        )
    complete = np.isfinite(points).all(axis=1)
    if not complete.any():
        raise ValueError("plot_decision_boundary found a missing number in every row of X. Fill them.")
    points, labels = points[complete], labels[complete]

    low, high = _limits(points, ax)
    plane = np.meshgrid(*np.linspace(low, high, GRID).T)
    output = _outputs(model, np.vstack([points, np.reshape(plane, (2, -1)).T]), X)
    result = classified(labels, output, classes, threshold, MAX_IN_PLANE)
    scores = result.scores[len(points) :].reshape(GRID, GRID, -1)

    ax = axes_for(ax, "plot_decision_boundary")
    for n, (name, marker) in enumerate(zip(result.names, cycle("os^DvP<X>"))):
        # Where a class leads the next best, it has the plane. Interpolating the lead gives a smooth edge.
        rival = np.delete(scores, n, axis=2).max(axis=2, initial=np.nanmin(scores) - 1)
        lead = scores[..., n] - rival
        if (lead > 0).any():
            ax.contourf(*plane, lead, levels=[0, np.inf], colors=f"C{n}", alpha=0.2, zorder=0)
            ax.contour(*plane, lead, levels=[0], colors="0.35", linewidths=1, zorder=0.5)
        x, y = points[result.actual == n].T
        ax.scatter(x, y, s=32, color=f"C{n}", marker=marker, edgecolors="white", linewidths=0.5, label=name)
    if result.threshold is not None:
        ax.plot([], [], color="0.35", linewidth=1, label=f"output = {result.threshold:g}")
    across, up = as_names(getattr(X, "columns", None)) or ("input 1", "input 2")
    ax.set_xlabel(across, parse_math=False)
    ax.set_ylabel(up, parse_math=False)
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    ax.grid(False)
    add_legend(ax)
    return ax


def _limits(points: np.ndarray, ax: "Axes | None") -> np.ndarray:
    """The plane's lower left and upper right corners."""
    margin = np.ptp(points, axis=0) / 10
    margin[margin == 0] = 1
    corners = [points.min(axis=0) - margin, points.max(axis=0) + margin]
    if ax is not None and (ax.has_data() or not ax.get_autoscale_on()):
        corners += list(np.transpose([ax.get_xlim(), ax.get_ylim()]))
    return np.array([np.min(corners, axis=0), np.max(corners, axis=0)])


def _outputs(model: Any, rows: np.ndarray, like: Any) -> np.ndarray:
    answer = model if callable(model) else model.predict
    owner = getattr(answer, "__self__", None)
    # An estimator that was fitted on a DataFrame looks for its columns' names.
    named = hasattr(owner, "feature_names_in_") and hasattr(like, "columns")
    with no_grad(), evaluating(model):
        output = answer(type(like)(dict(zip(like.columns, rows.T))) if named else rows)
    output = as_rows(output, "The model's output")
    if hasattr(model, "classes_") and output.dtype.kind == "f" and np.array_equal(output, output.round()):
        output = output.astype(int)  # A classifier's 2.0 is a label, not a score.
    if len(output) != len(rows):
        raise ValueError(
            f"The model gave shape {output.shape} for {len(rows):,} rows of input. It must answer each row: "
            "wrap a function of one sample in bp.vmap."
        )
    if output.dtype.kind == "f" and np.isnan(output).all():
        raise ValueError(
            "The model gives NaN everywhere, so it has no boundary. bp.diagnose finds the cause."
        )
    return output
