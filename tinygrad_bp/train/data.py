"""Checking the data that `fit` is given, before any weight moves."""

from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ..autograd.base.convert import as_floats, as_numbers, position
from ..autograd.base.types import ArrayLike, Operand
from ..autograd.internals.storage import array_of
from ..nn.losses import row_weights

IDS = np.dtype(np.int64)


class InputForm(NamedTuple):
    """A way in which a model may want its inputs."""

    dtype: np.dtype
    keeps_vector: bool = False  # Otherwise a vector becomes a column.


class Table(NamedTuple):
    """Inputs, targets and, if the user gave any, row weights."""

    x: Operand
    y: Operand
    weights: Operand = None

    @property
    def rows(self) -> int:
        return len(self.x)

    @property
    def total_weight(self) -> float:
        return self.rows if self.weights is None else float(self.weights.sum(dtype=float))

    def take(self, rows: slice | np.ndarray) -> "Table":
        return Table(self.x[rows], self.y[rows], None if self.weights is None else self.weights[rows])


def checked_tables(
    x: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None,
    validation: object,
    dtype: np.dtype,
    form: InputForm,
    rng: "np.random.Generator",
) -> tuple[Table, Table | None]:
    """The training rows and the validation rows, from `fit`'s arguments."""
    train, held_out = _split(_checked_table(x, y, weights, dtype, form.dtype), validation, dtype, rng)
    if form.keeps_vector:
        train = train._replace(x=train.x[:, 0])
        held_out = held_out._replace(x=held_out.x[:, 0]) if held_out else None
    return train, held_out


def _checked_table(
    x: Any, y: Any, weights: ArrayLike | None, dtype: np.dtype, x_dtype: np.dtype, prefix: str = ""
) -> Table:
    """Finite, contiguous arrays with one row per sample. Integer targets stay so, to serve as labels."""
    _check_same_index(x, y, prefix)
    x = _checked_array(x, f"{prefix}X", x_dtype)
    y = _checked_array(y, f"{prefix}Y", dtype, keep_integers=True)
    if len(x) != len(y):
        transposed = x.shape[-1] == y.shape[-1] or x.shape[-1] == len(y) or len(x) == y.shape[-1]
        raise ValueError(
            f"{prefix}X has {len(x)} rows but Y has {len(y)}. Rows are samples: "
            + ("pass the transpose (.T) if yours are columns." if transposed else "give one target for each.")
        )
    table = Table(x[:, None] if x.ndim == 1 else x, y)
    if weights is None:
        return table
    table = table._replace(weights=row_weights(as_floats(array_of(weights), dtype, "sample_weight"), len(x)))
    # A batch of nothing but weightless rows would have no mean.
    return table if table.weights.all() else table.take(table.weights > 0)


def input_forms(x: ArrayLike, dtype: np.dtype, has_embedding: bool) -> list[InputForm]:
    """The forms to try, likeliest first.

    Integers are measurements, unless the model has an Embedding, or fails on floats as it indexes with them.
    """
    given = _as_rows(x, "X")
    are_integers, is_vector = given.dtype.kind in "iu", given.ndim == 1
    if has_embedding:
        return [InputForm(IDS if are_integers else dtype, is_vector), InputForm(dtype)]
    forms = [InputForm(dtype)]
    if are_integers and is_vector:
        forms.append(InputForm(IDS, keeps_vector=True))
    if are_integers:
        forms.append(InputForm(IDS))
    return forms


def _check_same_index(x: Any, y: Any, prefix: str) -> None:
    both_pandas = all(hasattr(getattr(data, "index", None), "equals") for data in (x, y))
    if both_pandas and not x.index.equals(y.index) and set(x.index) == set(y.index):
        raise ValueError(
            f"{prefix}X and Y have the same row labels in different orders. To pair rows by label, pass "
            "Y.loc[X.index]; to pair them by position, pass Y.to_numpy()."
        )


def _as_rows(data: ArrayLike, name: str) -> np.ndarray:
    if isinstance(data, Iterator):
        raise TypeError(
            f"{name} is a {type(data).__name__}, but fit needs all the rows at once. Pass list(...) of it "
            "if it yields rows, or np.concatenate(list(...)) and a batch_size= if it yields batches."
        )
    return as_numbers(array_of(data), name)


def _checked_array(data: Any, name: str, dtype: np.dtype, keep_integers: bool = False) -> np.ndarray:
    given = _as_rows(data, name)
    if given.ndim == 0:
        raise ValueError(f"{name} is a single number. Pass a list or array with one row per sample.")
    if given.size == 0:
        raise ValueError(f"{name} is empty, with shape {given.shape}. Pass at least one sample.")
    if dtype == IDS and given.dtype.kind == "f" and not (np.isfinite(given) & (given == given.round())).all():
        raise ValueError(f"{name} must hold whole numbers, as the model uses them as indices.")
    with np.errstate(over="ignore"):
        whole = {"b": bool, "i": np.int64, "u": np.int64}.get(given.dtype.kind) if keep_integers else None
        array = np.ascontiguousarray(given, whole or dtype)
    if not (np.isfinite(array.min()) and np.isfinite(array.max())):
        index: Any = np.unravel_index(np.argmin(np.isfinite(array)), array.shape)
        column = f" ({data.columns[index[1]]!r})" if hasattr(data, "columns") else ""
        remedy = (
            f"That is too large for {dtype}: rescale it" if np.isfinite(given[index]) else "Drop or fill it"
        )
        raise ValueError(
            f"{name} has {given[index]} at {position(index)}{column}, counting from 0. {remedy}."
        )
    return array


def check_same_columns(x: Any, y: Any, validation: Any) -> None:
    """Columns are taken by position, so validation DataFrames must not hold them in another order."""
    for name, ours, theirs in zip("XY", (x, y), validation if isinstance(validation, tuple | list) else ()):
        expected, found = (list(getattr(frame, "columns", ())) for frame in (ours, theirs))
        if expected != found and set(expected) == set(found):
            raise ValueError(
                f"The validation {name} has the columns {found}, but {name} has {expected}. "
                "Put them in the same order."
            )


def _split(
    table: Table, validation: object, dtype: np.dtype, rng: "np.random.Generator"
) -> tuple[Table, Table | None]:
    if validation is None:
        return table, None
    if isinstance(validation, tuple | list) and len(validation) in (2, 3):
        x, y, weights = (*validation, None)[:3]
        held_out = _checked_table(x, y, weights, dtype, table.x.dtype, "The validation ")
        if held_out.x.shape[1:] != table.x.shape[1:]:
            raise ValueError(f"The validation X has shape {held_out.x.shape}, but X has {table.x.shape}.")
        return table, held_out
    if not (isinstance(validation, Real) and 0 < float(validation) < 1):
        raise ValueError("validation must be a fraction between 0 and 1, or a pair (X, Y).")
    count = max(1, round(float(validation) * table.rows))
    if count >= table.rows:
        raise ValueError(f"validation={validation} leaves none of the {table.rows} row(s) to train on.")
    order = rng.permutation(table.rows)
    return table.take(np.sort(order[count:])), table.take(np.sort(order[:count]))
