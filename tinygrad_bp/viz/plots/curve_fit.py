"""`plot_fit`: the data, the curve that `least_squares` fitted to it, and the residuals."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...autograd.base.types import ArrayLike, Tree
from ...exports.notation import as_names
from ...optim.curves import Solution, Solutions
from .helpers import add_legend, as_float_array, axes_for, split_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MANY_POINTS = 2000  # Beyond this they are drawn as specks, with no error bars.


def plot_fit(
    result: Solution,
    model: Callable[[Tree, np.ndarray], ArrayLike],
    x: ArrayLike,
    y: ArrayLike,
    sigma: ArrayLike | None = None,
    ax: "Axes | None" = None,
    *,
    at: ArrayLike | None = None,
    labels: Sequence[str] | None = None,
) -> "Axes":
    """Plot the data, the curve `model(result.x, x)` with a band of two standard errors, and the residuals.

    `y` may have a column for each of several curves, and `sigma` gives it error bars. The curve is drawn at
    400 even points, or `at` those given. It draws on `ax`, or on a new figure, and returns the upper axes.
    """
    if isinstance(result, Solutions):
        raise TypeError("plot_fit draws one fit. Pass result[i], with item i's data.")
    if not (isinstance(result, Solution) and callable(model)):
        raise TypeError("plot_fit needs the result of least_squares, then a function model(parameters, x).")
    points = as_float_array(x, "x")
    if points.squeeze().ndim > 1:
        raise ValueError(
            f"plot_fit draws a curve over one variable, but x has shape {points.shape}. "
            "For several, use plot_predictions(y, model(result.x, x))."
        )
    points = points.reshape(-1)
    data = _table(_aligned(y, x, "y"), len(points), "y")
    if isinstance(labels, str) and data.shape[1] > 1:
        labels = list(labels)  # a letter for each column
    names = as_names(labels) or as_names(getattr(y, "columns", None))
    bars = None if sigma is None else _bars(_aligned(sigma, x, "sigma"), data)
    if names and len(names) != data.shape[1]:
        raise ValueError(f"plot_fit got {len(names)} labels for {data.shape[1]} column(s) of y.")
    grid = np.linspace(points.min(), points.max(), 400) if at is None else np.sort(as_float_array(at, "at"))
    what, hint = "The model's result", " If the model works at the data's points alone, pass at=x."
    curves, errors = (
        _table(part, len(grid), what, hint) for part in result.derived(lambda p: model(p, grid))
    )
    fitted = _table(as_float_array(model(result.x, points), what), len(points), what)
    if fitted.shape != data.shape:
        raise ValueError(f"The model gives {fitted.shape[1]} column(s), but y has {data.shape[1]}.")

    top = axes_for(ax, "plot_fit", (6.4, 5.2))
    panels = split_axes(top, 2, 1, height_ratios=(3, 1))
    top.tick_params(labelbottom=False)
    bottom = axes_for(top.figure.add_subplot(panels[1], sharex=top), "plot_fit")
    if not names:
        names = ["data"] if data.shape[1] == 1 else [f"y[:, {i}]" for i in range(data.shape[1])]
    for i, name in enumerate(names):
        colour, own_bars = f"C{i}", None if bars is None else bars[:, i]
        line = colour if data.shape[1] > 1 else "C1"
        _dots(top, points, data[:, i], own_bars, colour, name)
        _dots(bottom, points, data[:, i] - fitted[:, i], own_bars, colour, None)
        top.plot(grid, curves[:, i], color=line, linewidth=1.2, zorder=4)
        band = (curves[:, i] + side * errors[:, i] for side in (-2, 2))
        top.fill_between(grid, *band, color=line, alpha=0.25, linewidth=0, zorder=3)
    key = "0.35" if data.shape[1] > 1 else "C1"
    top.plot([], [], color=key, linewidth=1.2, label="fit" if result.converged else "fit, not converged")
    top.fill_between([], [], color=key, alpha=0.25, linewidth=0, label="± 2 standard errors")
    add_legend(top)
    bottom.axhline(0, color="0.35", linewidth=1)
    bottom.set_ylabel("data - fit")
    for axis, series in ((bottom.xaxis, x), (top.yaxis, y)):
        if isinstance(title := getattr(series, "name", None), str):
            axis.set_label_text(title, parse_math=False)
    return top


def _dots(
    ax: "Axes", x: np.ndarray, y: np.ndarray, bars: np.ndarray | None, colour: str, label: str | None
) -> None:
    if len(x) > MANY_POINTS:
        ax.plot(x, y, ".", color=colour, markersize=1, alpha=0.4, label=label, rasterized=True)
        return
    ax.plot(x, y, "o", color=colour, markersize=3.5, label=label)
    if bars is not None:
        ax.vlines(x, y - bars, y + bars, color=colour, linewidth=0.8, alpha=0.7)


def _aligned(data: Any, x: Any, what: str) -> np.ndarray:
    if hasattr(data, "reindex") and hasattr(x, "reindex") and not data.index.equals(x.index):
        data = data.reindex(x.index)  # paired by label, as in the fit
    return as_float_array(data, what)


def _table(array: np.ndarray, rows: int, what: str, hint: str = "") -> np.ndarray:
    if not rows or array.shape[:1] != (rows,) or array.ndim > 2:
        raise ValueError(f"{what} has shape {array.shape}, but needs a row for each of {rows} x.{hint}")
    return array.reshape(rows, -1)


def _bars(sigma: np.ndarray, data: np.ndarray) -> np.ndarray:
    rows, columns = data.shape
    if sigma.shape == (rows,) and rows != columns:
        sigma = sigma[:, None]
    if sigma.ndim > 2 or any(n not in (1, m) for n, m in zip(sigma.shape[::-1], data.shape[::-1])):
        raise ValueError(f"sigma has shape {sigma.shape}. Give one number, or one for each element of y.")
    return np.broadcast_to(sigma, data.shape)
