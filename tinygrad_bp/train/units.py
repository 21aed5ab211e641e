"""Training on raw units exactly as if the data had been scaled.

Optimisers treat all weights alike, so far from ±1 the hidden units saturate and the fit goes flat. A first or
last `Linear` can absorb any change of units: steps are taken in standard ones, and between them the model
is in the user's.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np

from .. import nn
from ..autograd import Value, no_grad
from ..autograd.internals.storage import array_of, assign
from .data import Table
from .eager import EagerLoop
from .end_layers import Layer, end_layers
from .problem import Problem
from .second_order import is_deterministic


class Scale:
    """The mean and the spread of a table's columns, and whether they are far from ±1."""

    def __init__(self, data: np.ndarray, width: int, dtype: Any, shared: bool = False) -> None:
        columns = data.reshape(-1, width)
        mean, variance = columns.mean(0, dtype=float), columns.var(0, dtype=float)
        spread = np.sqrt(np.full(width, variance.mean()) if shared else variance)
        varies = spread > 100 * np.finfo(dtype).eps * abs(mean)
        self.is_odd = bool(((abs(mean) > 3) | (spread > 2) | (varies & (spread < 0.02))).any())
        # A constant column keeps its size, so that what was not learned about it stays small.
        spread = np.where(varies, spread, 1 if shared else np.maximum(abs(mean), 1))
        self.mean, self.spread = mean.astype(dtype), spread.astype(dtype)

    def standard(self, data: np.ndarray) -> np.ndarray:
        return ((data.reshape(-1, self.mean.size) - self.mean) / self.spread).reshape(data.shape)


def odd_units(problem: Problem) -> tuple[bool, bool]:
    """Whether the inputs, and the targets, are measurements far from ±1."""
    x, y, dtype = problem.train.x, problem.train.y, problem.optimizer.params[0].dtype
    return (
        x.dtype.kind == "f" and Scale(x, x.shape[-1], dtype).is_odd,
        Scale(y, y[0].size, dtype, shared=True).is_odd and problem.takes_errors,
    )


class StandardUnits:
    """Centres and scales the inputs and the targets, each if it is far from ±1 and a layer can follow."""

    def __init__(self, problem: Problem) -> None:
        self.problem, train = problem, problem.train
        odd_x, odd_y = odd_units(problem)
        first, last = end_layers(problem) if odd_x or odd_y else ([], [])
        self.first, self.last = first if odd_x else [], last if odd_y else []
        if self.first:
            self.x = Scale(train.x, self.first[0].weight.shape[1], train.x.dtype)
            self.first = self.first if self._inputs_are_absorbed() else []
        if self.last:  # One spread for all outputs keeps the balance between them.
            self.y = Scale(train.y, train.y[0].size, self.last[0].weight.dtype, shared=True)
        self.layers = list(dict.fromkeys(self.first + self.last))
        self.params = [p for layer in self.layers for p in layer]
        self.already_standard = [layer for layer in self.layers if self._suits_standard_units(layer)]

    def standard_problem(self) -> Problem:
        """The same job for a model in standard units. Its losses are still in the user's."""
        problem = copy(self.problem)
        if self.first:
            problem.train = self._with_standard_inputs(problem.train)
            problem.validation = problem.validation and self._with_standard_inputs(problem.validation)
        if self.last:
            to_raw = nn.Rescale(-self.y.mean / self.y.spread, self.y.spread)
            as_vector = [np.ravel] if problem.prediction.ndim == 1 else []
            problem.model = nn.Sequential(problem.model, to_raw, *as_vector)
        return problem

    def _with_standard_inputs(self, table: Table) -> Table:
        return table._replace(x=self.x.standard(table.x))

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Within this block, the model maps scaled inputs to scaled targets."""
        latest = self.problem.in_both_units
        if latest and all(np.array_equal(array_of(p), old) for p, (old, _) in zip(self.params, latest)):
            for p, (_, standard) in zip(self.params, latest):
                assign(p, standard)  # Converting back and forth would add rounding at each step.
        else:
            for layer in self.layers:
                if latest or layer not in self.already_standard:
                    layer.set(*self._to_standard(layer))
        try:
            yield
        finally:
            standards = [array_of(p) for p in self.params]
            for layer in self.layers:
                layer.set(*self._to_raw(layer))
            self.problem.in_both_units = [
                (array_of(p), standard) for p, standard in zip(self.params, standards)
            ]

    def _to_standard(self, layer: Layer) -> tuple[Any, Any]:
        weight, bias = layer.numbers()
        if layer in self.first:
            weight, bias = weight * self.x.spread, bias + weight @ self.x.mean
        if layer in self.last:
            weight, bias = weight / self.y.spread[:, None], (bias - self.y.mean) / self.y.spread
        return weight, bias

    def _to_raw(self, layer: Layer) -> tuple[Any, Any]:
        weight, bias = layer.numbers()
        if layer in self.last:
            weight, bias = weight * self.y.spread[:, None], bias * self.y.spread + self.y.mean
        return self._for_raw_inputs(weight, bias) if layer in self.first else (weight, bias)

    def _for_raw_inputs(self, weight: Any, bias: Any) -> tuple[Any, Any]:
        weight = weight / self.x.spread
        return weight, bias - weight @ self.x.mean

    def _suits_standard_units(self, layer: Layer) -> bool:
        """Whether to take a layer's numbers as standard ones, as an initialiser's are, whatever they meant.

        Weights that predict no better than the mean have nothing to preserve, so they are read in whichever
        units give them the more ordinary size. A new network may beat the mean by luck, so better weights
        can be read anew too, but the better they are, the further out of scale they must be.
        """
        loss, baseline = self.problem.initial_loss, self.problem.loss_of_the_mean(self.problem.prediction)
        margin = 1.25
        if loss < baseline:
            margin = max(2, 0.4 * baseline / loss) if loss > 0 else np.inf
        return _oddness(*self._to_standard(layer)) > margin * _oddness(*layer.numbers())

    def _inputs_are_absorbed(self) -> bool:
        """The graph does not show every use of the inputs: `x > 3000` leaves no node."""
        model, x = self.problem.model, self.problem.train.x
        x = x[:: len(x) // 256 + 1] if self.problem.independent_rows else x
        if not is_deterministic(model, x):
            return True
        start = self.problem.snapshot()
        try:
            with no_grad():
                expected = array_of(model(self.x.standard(x)))
                for layer in self.first:
                    layer.set(*self._for_raw_inputs(*layer.numbers()))
                return bool(abs(array_of(model(x)) - expected).max() <= 0.01 * abs(expected).max())
        except (ValueError, IndexError):  # The model takes them for ids too.
            return False
        finally:
            self.problem.restore(start)


def _oddness(weight: np.ndarray, bias: np.ndarray) -> float:
    """By what factor a layer lies outside the sizes that initialisers draw for data near ±1."""
    outputs, inputs = weight.shape
    gain = np.sqrt((weight**2).sum(1).mean()) + 1e-30
    least, most = 0.5, max(1.5, 0.7 * outputs ** (1 / inputs))  # fan-in's; He's or Nguyen-Widrow's
    return float(max(1, gain / most, least / gain) * max(1, np.sqrt((bias**2).mean()) / gain))


class RawUnitsLoop(EagerLoop):
    """Runs a loop over the standard problem, and shows everyone else the model in the user's units."""

    def __init__(self, units: StandardUnits, loop: EagerLoop) -> None:
        super().__init__(units.problem)
        self.units, self.loop = units, loop

    def epochs_at_once(self) -> int:
        return self.loop.epochs_at_once()

    def run(self, count: int, orders: np.ndarray | None) -> np.ndarray:
        with self.units.in_force():
            report = self.loop.run(count, orders)
        self.settled = self.loop.settled
        return report

    def first_fault(self, order: np.ndarray | None, is_huge: Callable[[float], bool]) -> Value | None:
        start = self.problem.snapshot()
        try:
            with self.units.in_force():
                return self.loop.first_fault(order, is_huge)
        finally:
            self.problem.restore(start)


def why_nothing_was_learned(problem: Problem, final_loss: float, scaled: StandardUnits | None) -> str:
    """Empty if the model predicts better than a constant does, or if there was nothing to tell apart."""
    y = problem.train.y
    baseline = problem.loss_of_the_mean()
    if not final_loss >= baseline - 0.01 * abs(baseline) or (y == y[0]).all():
        return ""
    absorbed = (scaled.first, scaled.last) if scaled else ([], [])
    odd = [
        f"{name} runs from {data.min():.4g} to {data.max():.4g}"
        for name, data, is_odd, layers in zip("XY", problem.train, odd_units(problem), absorbed)
        if is_odd and not layers
    ]
    verdict = f"the loss is about that of one answer for all rows ({baseline:.6g}), or worse. "
    if not odd:
        return verdict + "Try more epochs or another learning rate, and check that X says something about Y."
    return (
        f"{verdict}{' and '.join(odd)}, but networks train on numbers near ±1. "
        f"Scale the data{'' if scaled else ', or leave out the optimiser and fit will do so'}."
    )
