"""How far to trust a prediction: the errors on held-out rows, and the region that the training rows cover."""

from numbers import Real

import numpy as np
from scipy.stats import t as student
from sklearn.metrics import pairwise_distances_chunked

from ..train.data import Table
from .samples import independent_rows

ROWS_PER_BIN, MOST_BINS = 60, 10
MOST_KEPT, PROBES = 20_000, 1000  # rows
MARGIN = 0.02  # of a column's range
FAR = 1.5  # times the distance within which 99% of the training rows have a neighbour


class Errors:
    """One output's out-of-fold errors, as multiples of the usual error at predictions of that size."""

    def __init__(self, held_out: Table, groups: np.ndarray, fitted: int) -> None:
        """`fitted` numbers, the kinds' weights and the mean, were fitted here, which shrinks the errors."""
        samples = independent_rows(held_out.y - held_out.x, groups)
        self.allowance = np.sqrt((samples + fitted) / max(samples - fitted, 1))
        sizes, predicted = abs(held_out.y - held_out.x), held_out.x
        count = int(np.clip(samples // ROWS_PER_BIN, 1, MOST_BINS))
        bins = np.array_split(np.argsort(predicted), count)
        self.centres = np.array([predicted[rows].mean() for rows in bins])
        self.usual = np.array([sizes[rows].mean() for rows in bins]) + 0.05 * sizes.mean() + 1e-300
        self.multiples, self.weights = sizes / self._usual_at(predicted), held_out.weights

    def _usual_at(self, predicted: np.ndarray) -> np.ndarray:
        return np.interp(predicted, self.centres, self.usual)

    def half_width(self, predicted: np.ndarray, level: float) -> np.ndarray:
        if not (isinstance(level, Real) and 0 < float(level) < 1):
            raise ValueError(f"level must be a probability between 0 and 1, such as 0.95, not {level!r}.")
        count = len(self.multiples)
        quantile = float(level) * (count + 1) / count  # A new row is one more among them.
        multiple = np.quantile(self.multiples, min(quantile, 1), weights=self.weights, method="inverted_cdf")
        if quantile > 1:  # Too few rows to show so rare an error: take the errors to be normal.
            spread = np.sqrt(np.average(self.multiples**2, weights=self.weights))
            multiple = max(multiple, spread * student.ppf((1 + float(level)) / 2, count))
        return self.allowance * multiple * self._usual_at(predicted)


class Region:
    """Where the training rows lie: the range of each column, and the neighbourhood of each row."""

    def __init__(
        self, x: np.ndarray, features: np.ndarray, numeric: list[int], rng: np.random.Generator
    ) -> None:
        """`x` is the table as `model_` takes it. Its `numeric` columns come first among the `features`."""
        low, high = np.fmin.reduce(x), np.fmax.reduce(x)
        margin = np.isin(np.arange(len(low)), numeric) * (MARGIN * high - MARGIN * low)
        self.low, self.high = np.nan_to_num(low - margin, nan=np.inf), high + margin
        self.has_gaps = np.isnan(x).any(axis=0)

        # Distances are Mahalanobis's, so that a row which breaks a correlation is far.
        features = features[rng.permutation(len(features))[:MOST_KEPT]]
        numbers = features[: 2 * PROBES, : len(numeric)]
        _, lengths, self.axes = np.linalg.svd(numbers, full_matrices=False)
        ridge = 1e-3 + (len(numeric) / len(numbers)) ** 2  # Few rows show correlations that are not there.
        self.stretch, self.stretch_elsewhere = (lengths**2 / len(numbers) + ridge) ** -0.5, ridge**-0.5

        rows = self._whitened(features)
        distinct = np.unique(rows @ rng.normal(size=rows.shape[1]), return_index=True)[1]
        self.rows = rows[np.sort(distinct)].astype(np.float32)
        nearest = self._distances(self.rows[:PROBES], rank=min(1, len(self.rows) - 1))
        self.reach = FAR * np.quantile(nearest, 0.99) + 1e-3

    def _whitened(self, features: np.ndarray) -> np.ndarray:
        numbers, indicators = np.split(features, [self.axes.shape[1]], axis=1)
        along_axes = (numbers @ self.axes.T * (self.stretch - self.stretch_elsewhere)) @ self.axes
        return np.c_[numbers * self.stretch_elsewhere + along_axes, indicators]

    def _distances(self, rows: np.ndarray, rank: int = 0) -> np.ndarray:
        def nearest(block: np.ndarray, start: int) -> np.ndarray:
            return np.partition(block, rank, axis=1)[:, rank].copy()

        blocks = pairwise_distances_chunked(rows, self.rows, reduce_func=nearest, working_memory=32)
        return np.concatenate(list(blocks))

    def excludes(self, x: np.ndarray, features: np.ndarray) -> np.ndarray:
        outside = ((x < self.low) | (x > self.high) | (np.isnan(x) & ~self.has_gaps)).any(axis=1)
        if not outside.all():
            outside[~outside] = self._distances(self._whitened(features[~outside])) > self.reach
        return outside
