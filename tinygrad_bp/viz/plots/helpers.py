"""What the plots have in common: their axes, their legends and how they read data."""

from typing import TYPE_CHECKING

import numpy as np

from ...autograd.base.convert import as_floats
from ...autograd.base.types import ArrayLike
from ...autograd.internals.inputs import stacked
from ...autograd.internals.storage import array_of
from ...extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.gridspec import GridSpecBase


def as_float_array(data: ArrayLike, what: str) -> np.ndarray:
    return np.asarray(as_floats(array_of(stacked(data)), np.float64, what))


def axes_for(ax: "Axes | None", tool: str, size: tuple[float, float] | None = None) -> "Axes":
    """The user's axes, or those of a new figure of that `size`, in the style of all the plots."""
    if ax is None:
        ax = require("matplotlib.pyplot", "plot", tool).subplots(figsize=size, layout="constrained")[1]
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def add_legend(ax: "Axes") -> None:
    """A legend of whatever has a label. The labels are the user's text, so `$` starts no formula."""
    if ax.get_legend_handles_labels()[0]:
        for words in ax.legend(edgecolor="none", framealpha=0.9).get_texts():
            words.set_parse_math(False)


def split_axes(
    ax: "Axes", rows: int, columns: int, height_ratios: tuple[int, ...] | None = None
) -> "GridSpecBase":
    """Divide the space of `ax` into a grid of panels, and shrink `ax` to the first."""
    space = ax.get_subplotspec()
    if space is None:
        raise ValueError("This plot has several panels, so ax= must be a subplot, as plt.subplots() makes.")
    grid = space.subgridspec(rows, columns, height_ratios=height_ratios)
    ax.set_subplotspec(grid[0])
    return grid
