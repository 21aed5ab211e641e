"""The names of a model's input columns, and the labels of those that hold categories."""

from typing import Any, NamedTuple

import numpy as np

from ..nn import Module
from .notation import as_names

Categories = dict[str, list[Any]]
Codes = dict[str, list[float]]


class Columns(NamedTuple):
    """In an array of numbers, a label is its entry in `codes`, or its index if its column has none there."""

    names: list[str]
    categories: Categories
    codes: Codes


def columns_of(model: Module, example: Any) -> tuple[Columns, Any]:
    """The model's own columns and categories, or else the example's names; and the example as numbers."""
    columns, categories = getattr(model, "columns", None), getattr(model, "categories", None)
    if not (isinstance(columns, list) and columns and isinstance(categories, dict)):
        return Columns(as_names(getattr(example, "columns", None)), {}, {}), example
    columns = Columns(as_names(columns), categories, getattr(model, "label_codes", {}))
    return columns, None if example is None else encoded(example, *columns)


# A Python export holds the source of the functions below, so they may use only NumPy, Any and each other.


def encoded(
    x: Any, columns: list[str], categories: dict[str, list[Any]], codes: dict[str, list[float]] | None = None
) -> Any:
    """A table as numbers: its columns in order, a label as its code or its index, a gap as NaN."""
    x = from_arrow(x)
    # One row of a DataFrame has names too, as keys; but the keys of a lone column are its row numbers.
    if hasattr(x, "columns") or (hasattr(x, "keys") and len(columns) > 1):
        found = {str(name): name for name in (x.columns if hasattr(x, "columns") else x.keys())}
        if missing := [name for name in columns if name not in found]:
            raise ValueError(f"The input lacks the columns {missing}. It needs {columns}.")
        parts = [x[found[name]] for name in columns]
    elif categories and (x if isinstance(x, np.ndarray) else np.asarray(x)).dtype.kind in "OU":
        if len(columns) == 1 and np.ndim(x) == 1 and len(x) > 1:
            x = np.ma.asarray(x, object)[:, None]  # A vector is the one column.
        if np.shape(x)[-1:] != (len(columns),):
            raise ValueError(f"The input needs the columns {columns}, but has shape {np.shape(x)}.")
        parts = list(np.ma.asarray(x, object).T)
    elif isinstance(x, np.ma.MaskedArray) and x.mask.any():
        return np.ma.filled(x.astype(float), np.nan)
    else:
        return x
    parts = [numbers(part, name, categories.get(name)) for part, name in zip(parts, columns)]
    return with_codes(np.stack(parts, -1), columns, codes or {})


def from_arrow(x: Any) -> Any:
    return x.to_pandas() if hasattr(type(x), "column_names") else x


def with_codes(x: np.ndarray, columns: list[str], codes: dict[str, list[float]]) -> np.ndarray:
    """With codes in place of indices. An unknown label gets a number below all its column's codes."""
    x = x.astype(float) if codes else x
    for name, known in codes.items():
        column = x[..., columns.index(name), None]
        present = ~np.isnan(column)
        column[present] = np.take([*known, min(0, *known) - 1], column[present].astype(int))
    return x


def numbers(column: Any, name: str, labels: list[Any] | None) -> np.ndarray:
    """One column as numbers. A label that is not among `labels` becomes -1."""
    cells = np.ma.asarray(column)
    if labels is None and cells.dtype.kind in "biuf" and not cells.mask.any():
        return cells.data
    if labels is None and cells.dtype.kind in "mM":
        raise ValueError(f"The column {name!r} must hold numbers, as it did in training, not dates or times.")
    # A CSV reader gives the same label as "1", 1 or 1.0, depending on the other rows.
    texts = {str(label).removesuffix(".0"): i for i, label in enumerate(labels or ())}
    index = texts | {label: i for i, label in enumerate(labels or ())}
    convert = float if labels is None else lambda c: index.get(c, texts.get(str(c).removesuffix(".0"), -1))
    try:
        found = [np.nan if is_gap(cell) else convert(cell) for cell in cells_of(column)]
    except (TypeError, ValueError) as error:
        kind = "numbers" if labels is None else "labels"
        raise ValueError(f"The column {name!r} must hold {kind}, as it did in training: {error}") from None
    return np.reshape(found, cells.shape)


def cells_of(column: Any) -> list[Any]:
    return np.ma.asarray(column, object).ravel().tolist()  # A masked cell becomes None.


def is_gap(cell: Any) -> bool:
    return not isinstance(cell, str) and str(cell) in ("None", "nan", "<NA>", "NaT")
