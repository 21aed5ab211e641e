"""Reading labels and a classifier's outputs, in whatever form they come, as class numbers and scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...autograd.base.types import ArrayLike
from ...autograd.internals.inputs import stacked
from ...autograd.internals.storage import array_of
from ...functions import sigmoid


@dataclass
class Classified:
    names: list[str]
    actual: np.ndarray
    """Each labelled row's class, as an index into `names`."""
    scores: np.ndarray
    """A row for each output and a column for each class. The highest is the model's choice."""
    threshold: float | None = None
    """For a model with one output, where it passes from the first class to the second."""


def as_rows(data: ArrayLike, what: str) -> np.ndarray:
    """A vector of labels or numbers, or a table of scores."""
    array = np.asarray(array_of(stacked(data)))
    if array.dtype == object:  # pandas holds text so, and numbers that may be missing.
        for row, item in enumerate(array.ravel().tolist()):
            if not isinstance(item, str | int | float | np.generic) or item != item:
                raise ValueError(f"{what} has {item!r} at row {row}, which is no label. Fill or drop it.")
        array = np.array(array.tolist())
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"{what} has shape {array.shape}. Give one label, or one row of scores, per sample.")
    return array[:, 0] if array.shape[1:] == (1,) else array


def classified(
    actual: np.ndarray,
    output: np.ndarray,
    classes: Sequence[Any] | None,
    threshold: float | None,
    max_classes: int,
) -> Classified:
    """Pair the labels with the first rows of `output`. Any further rows are read in the same way."""
    if not _is_text(actual) and not np.isfinite(actual).all():
        raise ValueError(f"The label at row {np.argwhere(~np.isfinite(actual))[0, 0]} is missing. Drop it.")
    seen = np.arange(actual.shape[1]) if actual.ndim == 2 else np.unique(actual)
    if output.dtype == bool and output.ndim == 1 and classes is None and len(seen) == 2:
        output = seen[output.astype(int)]  # as from `model(X) > 0`
    is_label = output.ndim == 1 and threshold is None and _holds_labels(output, seen)
    known = _found(seen, output, is_label) if classes is None else as_rows(list(classes), "classes=")
    if len(known) > max_classes:
        raise ValueError(
            f"This plot shows up to {max_classes} classes, not {len(known):,}. Pick the rows of some "
            "classes, or for quantities use plot_predictions."
        )
    if len(np.unique(known)) != len(known):
        raise ValueError(f"classes= must name each class once, but it is {known.tolist()}.")
    for table in (actual, output):
        if table.ndim == 2 and table.shape[1] != len(known):
            raise ValueError(
                f"There are {table.shape[1]} columns of scores, but {len(known)} classes: {known.tolist()}. "
                "Rows are samples. Say which class each column stands for with classes=[...]."
            )
    numbers = actual.argmax(axis=1) if actual.ndim == 2 else _indices(actual, known)
    names = [str(name) if _is_text(known) or known.dtype == bool else _short(name) for name in known]
    if is_label:
        return Classified(names, numbers, np.eye(len(known))[_indices(output, known)])
    if output.ndim == 2:
        return Classified(names, numbers, output.astype(float))
    if len(known) != 2:
        raise ValueError(
            f"One output tells two classes apart, but the labels hold {len(known)}. Give each class a "
            "column of scores, round the output to labels, or name two classes with classes=[...]."
        )
    if threshold is None:
        threshold = _threshold(output, numbers, known)
    return Classified(names, numbers, np.column_stack([threshold - output, output - threshold]), threshold)


def _is_text(labels: np.ndarray) -> bool:
    return labels.dtype.kind not in "fiub"


def _short(number: float) -> str:
    return str(number).removesuffix(".0")


def _holds_labels(output: np.ndarray, seen: np.ndarray) -> bool:
    if output.dtype.kind != "f" or _is_text(seen):
        return output.dtype.kind != "f"
    # Between two classes, whole numbers could be logits.
    return bool(np.isin(output, seen).all()) or (len(seen) != 2 and np.array_equal(output, output.round()))


def _found(seen: np.ndarray, output: np.ndarray, is_label: bool) -> np.ndarray:
    """The classes that the data shows, in sorted order."""
    if is_label:
        return np.unique(np.concatenate([x for x in (seen, output) if _is_text(x)] or [seen, output]))
    columns = np.arange(output.shape[1] if output.ndim == 2 else 2)
    # A few rows may lack a class for which the model has a score.
    lacks_some = len(seen) < len(columns) and not _is_text(seen) and np.isin(seen, columns).all()
    return columns if lacks_some else seen


def _indices(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Where each label is among the classes. Beside classes that are text, a number counts from 0."""
    keys = range(len(classes)) if _is_text(classes) and not _is_text(labels) else classes.tolist()
    index = {key: n for n, key in enumerate(keys)}
    try:
        return np.array([index[label] for label in labels.tolist()])
    except KeyError as error:
        raise ValueError(
            f"The label {error} is none of the classes {classes.tolist()}. List them all in classes=[...], "
            "in the order of their numbers."
        ) from None


def _threshold(output: np.ndarray, second: np.ndarray, classes: np.ndarray) -> float:
    """One output is a probability, a logit, or the label itself: whichever comes nearest to the labels."""
    seen = output[: len(second)].astype(float)
    readings = {0.5: seen}  # for each threshold, the output on a scale from 0 to 1
    if ((output < 0) | (output > 1)).any():
        readings[0.0] = sigmoid(seen)
    if not _is_text(classes):
        low, high = classes.astype(float)
        readings.setdefault(float(low + high) / 2, (seen - low) / (high - low))
    return min(readings, key=lambda threshold: np.nansum((readings[threshold] - second) ** 2))
