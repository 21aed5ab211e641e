"""Reading a table as people hold it: which columns are categories, and how they all become features."""

import datetime
import re
import warnings
from collections import Counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_array

from ..exports.columns import Categories, Codes, cells_of, is_gap, numbers
from ..exports.notation import as_names, check_distinct
from .modules import Encode

MOST_INDICATORS = 20_000_000  # in the table, one for each row and label
QUANTITY = re.compile(
    r"""(?!\d+th$)  # "12th" is a rank.
    [<>~$€£]?\ ?[-+−]?\.?\d([\d.,:/']|\ \d)*([eE][-+]?\d+)?\ ?(?P<unit>[^\d\s+-]\D*\d?)?  # "$1,200", "8.3 in"
    | \d{4}-\d\d-\d\d([\ T]\d\d:.*)?""",
    re.VERBOSE,
)

TableLike: TypeAlias = Any  # an array, a list of rows, or a pandas or Polars table or column
Label = str | int | float


class Layout(NamedTuple):
    """A table's column names, which are "0", "1"... if it has none, and the labels in its categories."""

    columns: list[str]
    categories: Categories

    @classmethod
    def of(cls, table: TableLike) -> "Layout":
        names = as_names(getattr(table, "columns", range(table.shape[1])))
        check_distinct(names)
        found = {name: _labels_in(column, name) for name, column in zip(names, _columns(table))}
        repeated = {name: _without_ids(labels) for name, labels in found.items() if labels is not None}
        most = _most_labels([len(set(labels)) for labels in repeated.values()], MOST_INDICATORS // len(table))
        categories = {name: _commonest(labels, most, name) for name, labels in repeated.items()}
        if len(categories) == len(names) and not any(categories.values()):
            raise ValueError(f"There is nothing to learn from: no label in the columns {names} occurs twice.")
        return cls(names, categories)

    def codes(self) -> Codes:
        """The labels as numbers, for each category whose labels are all different numbers."""
        codes = {}
        for name, labels in self.categories.items():
            found = [float(label) for label in labels if _is_number(label)]
            if labels and len(set(found)) == len(labels) and (np.abs(found) < 2**53).all():
                codes[name] = [int(code) if code.is_integer() else code for code in found]
        return codes

    def numbers(self, table: TableLike) -> np.ndarray:
        """The table as `Encode` takes it: a category as its index, a gap as NaN."""
        if not self.categories and _is_array_of_numbers(cells := _as_array(table)):
            x = np.ascontiguousarray(cells, np.float64)
        else:
            x = np.empty(table.shape)
            for i, (column, name) in enumerate(zip(_columns(table), self.columns)):
                if name not in self.categories and _is_array_of_numbers(cells := _as_array(column)):
                    x[:, i] = cells
                else:
                    x[:, i] = numbers(column, name, self.categories.get(name))
        if (infinite := np.isinf(x)).any():
            row, column = np.argwhere(infinite)[0]
            raise ValueError(
                f"The column {self.columns[column]!r} has {x[row, column]} in row {row}, counting from 0. "
                "Replace it by a finite number, or by NaN if it stands for a gap."
            )
        if isinstance(table, np.ndarray) and table.dtype.kind in "iuf":
            self._refuse_indices(x)
        return x

    def _refuse_indices(self, x: np.ndarray) -> None:
        """Numbers in a column of text labels would all count as unknown labels, in silence."""
        for name, labels in self.categories.items():
            is_text = labels and all(isinstance(label, str) for label in labels)
            if is_text and (x[:, self.columns.index(name)] == -1).any():
                raise ValueError(f"The column {name!r} needs labels. Only model_ takes their indices.")

    def encoder(self, x: np.ndarray) -> Encode:
        """The layer that fills this table's gaps and one-hot encodes its categories."""
        fill, frequencies = [], {}
        for i, (name, column) in enumerate(zip(self.columns, x.T)):
            if name in self.categories:
                counts = np.bincount(column[column >= 0].astype(int), minlength=len(self.categories[name]))
                frequencies[i] = counts / max(counts.sum(), 1)
                fill.append(-1.0)
            else:
                fill.append(_median(column[:: len(x) // 10_000 + 1]))  # of a sample, in a long table
        return Encode(fill, np.flatnonzero(np.isnan(x).any(0)).tolist(), frequencies)


def as_table(X: TableLike, estimator: BaseEstimator) -> TableLike:
    """A DataFrame as it is, and anything else as a 2-D array. scikit-learn checks the shape."""
    if (hasattr(X, "columns") or (_is_array_of_numbers(X) and X.ndim == 2)) and 0 not in X.shape:
        return X
    if isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
        X = np.array(X, object)  # or its numbers and gaps would become text too
    if isinstance(X, list | tuple) and any(map(np.ma.is_masked, X)):
        X = np.ma.array(X)
    table = check_array(X, dtype=None, ensure_all_finite=False, estimator=estimator, input_name="X")
    return X if np.ma.is_masked(X) else table


def target_name(y: TableLike) -> str:
    return getattr(y, "name", None) or "y"


def check_targets(y: TableLike) -> None:
    """Refuse a gap or an infinity among the targets, by name and row."""
    cells = np.ma.asarray(y)
    if cells.dtype.kind not in "biufOU":
        return
    bad = np.ma.getmaskarray(cells)
    if cells.dtype.kind == "f":
        bad = bad | ~np.isfinite(cells.data)
    elif cells.dtype.kind in "OU":
        bad = np.reshape([is_gap(cell) for cell in cells_of(y)], cells.shape)
    if bad.any() and bad.ndim:
        row, *column = np.argwhere(bad)[0]
        name = y.columns[column[0]] if hasattr(y, "columns") else target_name(y)
        raise ValueError(
            f"The target {name!r} is missing (NaN) or inf in row {row}, counting from 0. Drop such rows."
        )


def _is_array_of_numbers(table: TableLike) -> bool:
    return type(table) is np.ndarray and table.dtype.kind in "biuf"


def _as_array(table: TableLike) -> np.ndarray:
    return table if isinstance(table, np.ndarray) else table.to_numpy()


def _columns(table: TableLike) -> list[TableLike]:
    return [table[name] for name in table.columns] if hasattr(table, "columns") else list(table.T)


def _labels_in(column: TableLike, name: str) -> list[Label] | None:
    """The label of each row that has one, or None for a column of numbers."""
    declared = str(column.dtype).lower().startswith(("categor", "enum"))
    kind = np.asarray(column).dtype.kind
    if kind in "biuf" and not declared:
        return None
    if kind == "c":
        raise ValueError(f"The column {name!r} is complex. Give its real and imaginary parts a column each.")
    cells = [cell for cell in cells_of(column) if not is_gap(cell)]
    if not declared and (kind in "mM" or str(column.dtype).startswith("period") or any(map(_is_time, cells))):
        raise ValueError(
            f"The column {name!r} holds dates or times. Drop it, or turn it into the numbers that matter, "
            "such as the days since a start or the hour of the day."
        )
    labels = [_as_label(cell) for cell in cells]
    by_text = {str(label): label for label in labels}  # 1 and "1" are one label.
    labels = [by_text[str(label)] for label in labels]
    if declared:
        return labels
    distinct = set(labels)
    words = sorted(str(label) for label in distinct if not _is_number(label))
    if words and _are_quantities(distinct):  # As labels, they would say nothing of any other amount.
        raise ValueError(
            f"The column {name!r} seems to hold numbers or dates, but has text such as {words[:5]}. Convert "
            "it to numbers, with NaN for a gap. If they are labels, give it as a DataFrame's column, "
            'with .astype("category").'
        )
    return labels if words else None


def _are_quantities(distinct: set[Label]) -> bool:
    """Whether most are dates or numbers in one unit. Lone digits may be codes, so it takes three others."""
    matches = [match for label in distinct if (match := QUANTITY.fullmatch(str(label).strip()))]
    units = Counter(match["unit"] for match in matches)
    return sum(len(match[0]) > 1 for match in matches) >= 3 and max(units.values()) > len(distinct) / 2


def _without_ids(labels: list[Label]) -> list[Label]:
    """In a column of ids, the labels that occur once teach nothing."""
    counts = Counter(labels)
    if len(counts) <= max(len(labels) / 2, 10):
        return labels
    return [label for label in labels if counts[label] > 1]


def _most_labels(sizes: list[int], room: int) -> int:
    """The most labels that a column may keep, for `room` in all. Short columns leave theirs to the rest."""
    for done, size in enumerate(sorted(sizes)):
        if size > (share := max(room // (len(sizes) - done), 8)):
            return share
        room -= size
    return max(sizes, default=0)


def _commonest(labels: list[Label], most: int, name: str) -> list[Label]:
    counts = Counter(labels)
    if len(counts) > most:
        warnings.warn(
            f"The column {name!r} has {len(counts):,} labels, but only the commonest {most:,} fit; "
            "the rest count as the average label. To use them all, put scikit-learn's TargetEncoder first.",
            stacklevel=2,
        )
    kept = [label for label, _ in counts.most_common(most)]
    return sorted(kept, key=lambda label: (isinstance(label, str), label))


def _as_label(cell: Any) -> Label:
    """A label as data that any file can hold."""
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if type(cell) in (str, int, bool) or (type(cell) is float and abs(cell) < np.inf):
        return cell
    return str(cell)


def _is_time(cell: object) -> bool:
    return isinstance(cell, (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64))


def _is_number(label: Label) -> bool:
    try:
        float(label)
    except ValueError:
        return False
    return True


def _median(column: np.ndarray) -> float:
    known = column[~np.isnan(column)]
    return float(np.median(known)) if known.size else 0.0
