"""Which rows are not independent: the replicates of one sample, and the samples of one group."""

import math
from collections.abc import Collection

import numpy as np

from ..exports.columns import cells_of, is_gap
from ..train.data import Table
from .tables import TableLike


def group_numbers(groups: TableLike, rows: int) -> np.ndarray:
    """The user's groups, numbered."""
    if np.shape(groups) not in ((rows,), (rows, 1)):
        raise ValueError(
            f"groups needs one label for each of the {rows} rows, but has shape {np.shape(groups)}."
        )
    numbers: dict[object, int] = {}
    found = [-1 if is_gap(cell) else numbers.setdefault(cell, len(numbers)) for cell in cells_of(groups)]
    if -1 in found:
        raise ValueError(
            f"groups is missing in row {found.index(-1)}, counting from 0. Give every row a group."
        )
    return np.array(found)


class Samples:
    """Merges replicates: rows with equal inputs, in one group. For classes, their labels must be equal too.

    Attributes:
        groups: For each row, the group that is held out as a whole. By default that is its replicates.
        merged_into: For each row, its row in the merged table.
        first: For each row of the merged table, the first row that went into it.
        weights: For each row, its weight. n replicates count as √n samples.
    """

    def __init__(self, table: Table, categories: Collection[int], groups: np.ndarray | None) -> None:
        x, y, self.weights = table
        samples = _numbered(x if groups is None else np.c_[groups, x])
        if _must_repeat(x, categories, samples.max() + 1):
            samples = np.arange(table.rows)
        self.groups = samples if groups is None else _numbered(groups[:, None])
        if groups is not None and not self.groups.any():
            raise ValueError(
                "groups has only one group, so none can be held out. Give two or more, or leave groups out."
            )
        self.merged_into, self.first = samples, samples
        if (counts := np.bincount(samples)).max() > 1:
            self.weights = (1 if self.weights is None else self.weights) / np.sqrt(counts[samples])
            self.merged_into = _numbered(np.c_[samples, y]) if y.ndim == 1 else samples
            self.first = np.unique(self.merged_into, return_index=True)[1]

    def merged(self, table: Table) -> Table:
        """One row for each sample, with the mean of its targets and the sum of its weights."""
        if len(self.first) == table.rows and self.weights is table.weights:
            return table
        x, y, _ = table.take(self.first)
        totals = np.bincount(self.merged_into, self.weights)
        if y.ndim > 1:
            y = np.stack(
                [np.bincount(self.merged_into, self.weights * t) / totals for t in table.y.T], axis=1
            )
        return Table(x, y, totals / totals.mean())


def independent_rows(errors: np.ndarray, groups: np.ndarray) -> float:
    """How many independent rows would tell as much as these do: the rows over Kish's design effect."""
    columns = errors.reshape(len(errors), -1).T
    columns = columns / (abs(columns).max() or 1)
    together = sum((np.bincount(groups, column) ** 2).sum() for column in columns)
    rows = len(errors) * (columns**2).sum() / together if together else len(errors)
    return float(np.clip(rows, len(np.unique(groups)), len(errors)))


def _numbered(rows: np.ndarray) -> np.ndarray:
    """The same number for equal rows, counting in order of first appearance."""
    cells = np.ascontiguousarray(rows + 0.0)  # -0.0 becomes 0.0
    as_bytes = cells.view((np.void, cells[0].nbytes)).ravel()
    _, first, inverse = np.unique(as_bytes, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def _must_repeat(x: np.ndarray, categories: Collection[int], distinct: int) -> bool:
    """Whether there are more rows than possible inputs, as in a survey or a comparison of a few treatments.

    Equal inputs are then no sign of one sample, and new rows will have them too.
    """
    if distinct == len(x):
        return False
    possible, flags = 1, []
    for i, column in enumerate(x.T):
        levels = np.unique(column)
        if i in categories:
            possible *= len(levels)
        elif len(levels) == 2:
            flags.append(column == levels[1])
        elif len(levels) > 2:  # A new sample may lie in any of the intervals between them.
            possible *= len(levels) * (len(levels) - 1)
    most_set = int(np.sum(flags, axis=0).max())  # One-hot flags are never all set at once.
    return possible * sum(math.comb(len(flags), n) for n in range(most_set + 1)) < len(x)
