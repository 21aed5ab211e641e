"""The items of `least_squares(..., each=data)`: their data, starts and sigmas, checked and lined up."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ...autograd.base.convert import as_numbers
from ...autograd.base.types import Operand, Shape, Tree
from ...autograd.internals.storage import array_of
from .function import ResidualFunction, aligned_shape, check_shape, checked_sigma, is_masked, sigma_array
from .parameters import Parameters, without_pandas


class Items:
    """`data`, `starts` and `sigma` have a row for each item. What the items share is a view, not a copy."""

    def __init__(self, f: Callable[..., Tree], start: Tree, sigma: Tree, bounds: Tree, each: Tree) -> None:
        self.f, self.data = f, _checked_data(each)
        self.count, self.sigma = len(self.data[0]), None
        try:
            self._read_start(start, bounds, self.count)
        except (TypeError, ValueError, IndexError) as error:
            try:  # Three shared parameters look like one start for each of three items.
                self._read_start(start, bounds, None)
            except (TypeError, ValueError, IndexError):
                error.add_note(
                    "With each, the function gets the parameters and then one item, as a plain array; from a "
                    "tuple, one item of each of its arrays. The start is shared, or has a row for each of "
                    f"the {self.count} items, as from np.column_stack. A dict may mix the two."
                )
                raise error from None
        else:
            self._refuse_ambiguous(start, bounds)
        if sigma is not None:
            self.sigma = _sigma_rows(sigma_array(sigma), self.count, self.shape)

    def _refuse_ambiguous(self, start: Tree, bounds: Tree) -> None:
        """A vector as long as the data may hold one number for each item, or parameters that all share."""
        parts = start.values() if isinstance(start, Mapping) else [start]
        if self.count == 1 or (self.count,) not in map(np.shape, parts):
            return
        try:
            shared = Parameters(start, bounds)
            function = self._function_of([table[0] for table in self.data], shared)
            function.evaluate(shared.start)
        except (TypeError, ValueError, IndexError, ArithmeticError):
            return
        if function.shape == self.shape:
            raise ValueError(
                f"The start has a vector of {self.count} numbers, and there are {self.count} items. If they "
                f"all start from that vector, pass np.tile(vector, ({self.count}, 1)). If it has one number "
                "for each, pass it as a column."
            )

    def _read_start(self, start: Tree, bounds: Tree, rows: int | None) -> None:
        """A part of the start whose first axis has `rows` elements holds a value for each item."""
        start = dict(start.items()) if hasattr(start, "columns") else without_pandas(start)
        given = start if isinstance(start, Mapping) else {"x": start}
        parts = {name: as_numbers(array_of(part), "The start") for name, part in given.items()}
        parts = {name: part if part.shape[:1] == (rows,) else part[None] for name, part in parts.items()}
        height = max(map(len, parts.values()), default=1)
        columns = [
            np.broadcast_to(part.reshape(len(part), -1), (height, part[0].size)) for part in parts.values()
        ]
        starts = np.hstack([np.zeros((height, 0)), *columns])
        self.starts = np.broadcast_to(starts, (self.count, starts.shape[1]))
        # One bad item must not spoil the call, so the first that works shows the shapes.
        for i in range(self.count):
            first = {name: part[i % len(part)] for name, part in parts.items()}
            try:
                self.parameters = Parameters(first if isinstance(start, Mapping) else first["x"], bounds)
                function = self.function(i)
                function.evaluate(self.parameters.start)
            except (ValueError, ArithmeticError) as error:
                if i == 0:
                    first_error = error
                continue
            check_shape(function)
            self.shape: Shape = function.shape or ()
            self.size = math.prod(self.shape)
            return
        raise first_error

    def function(self, i: int) -> ResidualFunction:
        """The residuals of one item, as for a single fit."""
        parameters = copy.copy(self.parameters)
        parameters.start = self.starts[i].copy()
        sigma = None if self.sigma is None else self.sigma[i]
        return self._function_of([table[i] for table in self.data], parameters, sigma)

    def unweighted(self, x: Operand, *item: Operand) -> list[Operand]:
        """The residuals of any item, for tracing."""
        return [self._function_of(item, self.parameters)(x).astype(float)]

    def _function_of(
        self, item: Sequence[Operand], parameters: Parameters, sigma: Tree = None
    ) -> ResidualFunction:
        """The function gets a copy of the item each time, as it may write to it."""
        return ResidualFunction(lambda p: self.f(p, *(part.copy() for part in item)), parameters, sigma)

    def can_start(self, rows: np.ndarray) -> np.ndarray:
        low, high = self.parameters.bounds or (-np.inf, np.inf)
        starts = self.starts[rows]
        is_valid = (np.isfinite(starts) & (low <= starts) & (starts <= high)).all(1)
        if self.sigma is not None:
            is_valid &= (self.sigma[rows] > 0).reshape(len(rows), -1).all(1)
        return is_valid


def _checked_data(each: Tree) -> list[np.ndarray]:
    if isinstance(each, Mapping):
        raise TypeError("each must be an array or a tuple of arrays, not a dict. Pass tuple(data.values()).")
    parts = each if isinstance(each, tuple) else (each,)
    data = list(map(_as_table, parts))
    lengths = {table.shape[:1] for table in data}
    if lengths == {(0,)}:
        raise ValueError("each holds no items, so there is nothing to fit.")
    if len(lengths) != 1 or () in lengths:
        raise ValueError(
            "each must be an array with a row for each fit, or a tuple of such arrays, but the shapes are "
            f"{[table.shape for table in data]}. Use what all fits share directly in the function."
        )
    return data


def _as_table(items: Tree) -> np.ndarray:
    if hasattr(type(items), "ngroups"):
        raise TypeError(
            "each must be a table with a row for each fit, not a groupby. Make one with table = "
            'df.pivot(index="group", columns="x", values="y"), and pass np.ma.masked_invalid(table). '
            "Its x values are table.columns.to_numpy()."
        )
    if isinstance(items, list | tuple):
        if len(set(map(np.shape, items))) > 1:
            raise ValueError(
                "The items in each have different lengths. Pad the short ones with NaN, and pass "
                "np.ma.masked_invalid of the whole table."
            )
        if any(map(is_masked, items)):
            items = np.ma.stack(items)
    return items if is_masked(items) else as_numbers(array_of(items), "each")


def _sigma_rows(sigma: np.ndarray, count: int, residuals: Shape) -> np.ndarray:
    """A sigma that suits one item's residuals is shared. Otherwise its first axis is for the items."""
    if sigma.shape == (count,) == residuals and len(np.unique(sigma)) > 1:
        raise ValueError(
            f"sigma has {count} numbers, and there are {count} items of {count} points. Pass sigma[None] for "
            "one number for each point, or sigma[:, None] for one for each item."
        )
    try:
        rows = sigma.reshape(1, *aligned_shape(sigma.shape, residuals))
    except ValueError:
        if len(sigma) != count:
            raise
        is_shared = False
    else:  # Only a column can be read both ways.
        is_shared = sigma.shape[:1] != (count,) or sigma.ndim <= len(residuals)
    if is_shared:
        checked_sigma(sigma)
    else:
        rows = sigma.reshape(count, *aligned_shape(sigma.shape[1:], residuals))
    return np.broadcast_to(rows, (count, *residuals))
