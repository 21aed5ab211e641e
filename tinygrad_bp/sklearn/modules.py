"""The Modules that an estimator's `model_` is made of. They need no scikit-learn."""

from collections.abc import Sequence

import numpy as np

from .. import nn
from ..autograd import Value
from ..autograd.base.types import ArrayLike, Operand, TracerBase
from ..autograd.functional.gradients import as_value
from ..exports.columns import Categories, Codes, encoded


def _buffer(numbers: ArrayLike) -> Value:
    return Value(np.asarray(numbers, float), requires_grad=False)


class TableModel(nn.Sequential):
    """Layers from a raw table to raw outputs. A DataFrame's columns are picked by name, and its text encoded.

    In an array of numbers, a gap is NaN. A column in `label_codes` takes its labels' own numbers. Any other
    category takes an index into `categories[column]`, or -1 for an unknown label.
    """

    fill_gaps_with: Sequence[float] = ()  # only on a plain network, which has no `Encode` layer

    def __init__(self, columns: list[str], categories: Categories, codes: Codes, *layers: nn.Module) -> None:
        if codes:
            by_position = {columns.index(name): known for name, known in codes.items()}
            layers = (CodeToIndex(len(columns), by_position), *layers)
        super().__init__(*layers)
        self.columns, self.categories, self.label_codes = columns, categories, codes

    @property
    def in_features(self) -> int | None:
        return len(self.fill_gaps_with) or None

    def forward(self, x: Operand) -> Operand:
        if isinstance(x, np.ma.MaskedArray) or (self.columns and not isinstance(x, Value | TracerBase)):
            codes = getattr(self, "label_codes", {})  # Version 0.2 had none.
            x = encoded(x, self.columns, self.categories, codes)
        if self.fill_gaps_with:
            x = _with_columns(x, len(self.fill_gaps_with))
            x = np.where(x != x, np.array(self.fill_gaps_with, x.dtype), x)
        return super().forward(x)


def _with_columns(x: Operand, width: int) -> Value:
    x = as_value(x)
    if x.shape[-1:] == (width,):
        return x
    if width > 1 or x.ndim > 1:
        raise ValueError(f"The model needs {width} columns, but the input has shape {x.shape}.")
    return x[..., None]


class CodeToIndex(nn.Module):
    """Turns each column in `codes` into its number's index there, or -1 for another number. NaN stays."""

    def __init__(self, width: int, codes: dict[int, list[float]]) -> None:
        self.in_features, self.coded = width, list(codes)
        self.codes = [_buffer(known) for known in codes.values()]

    def forward(self, x: Operand) -> Operand:
        x = _with_columns(x, self.in_features)
        parts, order = [x], list(range(self.in_features))
        for i, codes in zip(self.coded, self.codes):
            column, counted_from_one = x[..., i : i + 1], np.arange(1, codes.size + 1, dtype=x.dtype)
            index = np.where(column == codes, counted_from_one, 0).sum(axis=-1, keepdims=True) - 1
            order[i] = self.in_features + len(parts) - 1
            parts.append(np.where(column != column, column, index))
        return np.concatenate(parts, axis=-1)[..., order]


class Encode(nn.Module):
    """Gives the numbers with their gaps filled, a flag for each `flagged` column's gaps, and indicators.

    `frequencies` has, for each column of categories, the fraction of the rows that each label has. An unknown
    label or a gap gets those fractions for its one-hot indicators, and so counts as the average label.
    """

    def __init__(self, fill: Sequence[float], flagged: list[int], frequencies: dict[int, np.ndarray]) -> None:
        self.fill, self.flagged = _buffer(fill), flagged
        self.numeric = [i for i in range(len(fill)) if i not in frequencies]
        self.sources = [i for i, labels in frequencies.items() for _ in labels]  # each indicator's column
        self.indices = _buffer([index for labels in frequencies.values() for index in range(len(labels))])
        self.shares = _buffer([p for labels in frequencies.values() for p in labels])  # Files hold this name.

    @property
    def in_features(self) -> int:
        return self.fill.size

    def forward(self, x: Operand) -> Operand:
        width = self.fill.size
        x = _with_columns(x, width)
        gaps = x != x  # NaN
        filled = np.where(gaps, self.fill, x)
        parts = [filled[..., self.numeric] if self.sources or len(self.numeric) < width else filled]
        if self.flagged:
            parts.append(gaps[..., self.flagged].astype(filled.dtype))
        if self.sources:
            labels = filled[..., self.sources]
            parts.append(np.where(labels < 0, self.shares, (labels == self.indices).astype(filled.dtype)))
        return np.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]

    def __repr__(self) -> str:
        return f"Encode({self.fill.size}, {len(self.numeric) + len(self.flagged) + len(self.sources)})"


class Clip(nn.Module):
    """Holds each column between its own limits."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        self.low, self.high = _buffer(low), _buffer(high)

    def forward(self, x: Operand) -> Operand:
        return np.minimum(np.maximum(x, self.low), self.high)


class SoftClip(nn.Module):
    """Leaves numbers near 0 as they are, and bends the rest towards ±3, so that no outlier can dominate."""

    def forward(self, x: Operand) -> Operand:
        return x / np.sqrt(1 + x * x / 9)


class Ramps(nn.Module):
    """Adds learned curves of some columns to the inputs. Each is a sum of smooth, overlapping ramps.

    A dense layer is slow to learn a threshold or a kink in one column, which is what trees are good at.
    `knots` has a rising row for each of `columns`. A ramp is twice as wide as the gap between its two knots.
    """

    is_smooth = False  # for those that version 0.2 saved, which are straight from knot to knot

    def __init__(self, columns: list[int], knots: np.ndarray, curves: int, rng: np.random.Generator) -> None:
        self.picked, low, high = columns, knots[:, :-1, None], knots[:, 1:, None]
        self.centres, self.slopes = _buffer((low + high) / 2), _buffer(1 / np.maximum(high - low, 1e-6))
        self.is_smooth = True
        self.heights = Value(rng.uniform(-1, 1, (len(columns), curves, low.shape[1])))

    def forward(self, x: Operand) -> Operand:
        count = len(self.picked) * self.heights.shape[1]
        added = self.curves(x.reshape(-1, x.shape[-1])).reshape(count, -1).T
        return np.concatenate([x, added.reshape(*x.shape[:-1], count)], axis=-1)

    def curves(self, rows: Operand) -> Operand:
        """With the axes (column, curve, row). Rows come last, for vector code."""
        ramps = (rows[:, self.picked].T[:, None, :] - self.centres) * self.slopes
        ramps = np.minimum(np.maximum(ramps, -1), 1)
        if self.is_smooth:  # Level at both ends, so the gradient by the inputs does not jump.
            ramps = ramps * (1.5 - 0.5 * ramps * ramps)
        return self.heights * self.heights.shape[2] ** -0.5 @ ramps

    def __repr__(self) -> str:
        return "Ramps({} columns, {} curves, {} ramps)".format(*self.heights.shape)


class Dense(nn.Module):
    """A linear layer whose weights are about 1 whatever its size, so that one learning rate suits all tables.

    If `gated`, it also learns a scale for each input, and learns it fast: that picks the inputs that matter.
    """

    def __init__(self, inputs: int, outputs: int, rng: np.random.Generator, gated: bool = False) -> None:
        self.weight, self.bias = Value(rng.normal(size=(outputs, inputs))), Value(np.zeros(outputs))
        self.gate = Value(np.full(inputs, 1 / 6)) if gated else None

    def forward(self, x: Operand) -> Operand:
        weight, bias = self.scaled()
        return x @ weight.T + bias

    def scaled(self) -> tuple[Value, Value]:
        """The weight and the bias of the `nn.Linear` that does the same."""
        scale = self.weight.shape[1] ** -0.5
        return self.weight * (scale if self.gate is None else self.gate * (6 * scale)), self.bias * 0.1

    def __repr__(self) -> str:
        return "Dense({1}, {0})".format(*self.weight.shape)


class Blend(nn.Module):
    """`offset` plus a weighted sum of the outputs of several kinds of model. `weights` has a row for each."""

    def __init__(self, kinds: dict[str, nn.Module], weights: np.ndarray, offset: np.ndarray) -> None:
        self.kinds, self.weights, self.offset = kinds, _buffer(weights), _buffer(offset)

    def forward(self, x: Operand) -> Operand:
        total = self.offset
        for i, kind in enumerate(self.kinds.values()):
            total = total + self.weights[i] * kind(x)
        return total
