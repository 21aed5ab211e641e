"""Training on raw units exactly as if the data had been standardised.

Optimisers treat all weights alike, so far from ±1 the hidden units saturate and the fit goes flat. A first or
last `Linear` can absorb any change of units. During the steps its parameters hold weights for standard units,
and each forward pass computes the user's from those. So `forward` sees the user's own data and weights, while
the optimiser sees standard ones. Between the steps the parameters are in the user's units.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType

import numpy as np

from .. import nn, optim
from ..autograd import Value, array_ops
from ..autograd.base.types import DType, Operand
from ..autograd.internals.inputs import as_operand
from ..autograd.internals.storage import array_of, assign
from ..autograd.value import leaf
from .end_layers import end_layers
from .loops.eager import EagerLoop, Order
from .problem import Problem
from .stopping import EpochReport

Weights = tuple[Operand, Operand]  # a Linear's weight and bias


class Scale:
    """The mean and the spread of a table's columns, and whether they are far from ±1."""

    def __init__(self, data: np.ndarray, width: int, dtype: DType, shared: bool = False) -> None:
        columns = data.reshape(-1, width)
        mean, variance = columns.mean(0, dtype=float), columns.var(0, dtype=float)
        spread = np.sqrt(np.full(width, variance.mean()) if shared else variance)
        varies = spread > 100 * np.finfo(dtype).eps * abs(mean)
        self.is_badly_scaled = bool(((abs(mean) > 3) | (spread > 2) | (varies & (spread < 0.02))).any())
        # A constant column keeps its size, so that what was not learned about it stays small.
        spread = np.where(varies, spread, 1 if shared else np.maximum(abs(mean), 1))
        self.mean, self.spread = mean.astype(dtype), spread.astype(dtype)


def badly_scaled(problem: Problem) -> tuple[bool, bool]:
    """Whether the inputs, and the targets, are measurements far from ±1."""
    x, y, dtype = problem.train.x, problem.train.y, problem.optimizer.params[0].dtype
    bad_x = x.dtype.kind == "f" and Scale(x, x.shape[-1], dtype).is_badly_scaled
    bad_y = Scale(y, y[0].size, dtype, shared=True).is_badly_scaled
    return bad_x, bad_y and problem.loss.compares_directly(problem.prediction, problem.sample)


class StandardUnits:
    """Centres and scales the inputs and the targets, each if it is far from ±1 and a layer can follow."""

    def __init__(self, problem: Problem) -> None:
        self.problem, train = problem, problem.train
        bad_x, bad_y = badly_scaled(problem)
        first, last = end_layers(problem) if bad_x or bad_y else ([], [])
        self.first, self.last = first if bad_x else [], last if bad_y else []
        if self.first:
            self.x = Scale(train.x, self.first[0].in_features, train.x.dtype)
        if self.last:  # One spread for all outputs keeps the balance between them.
            self.y = Scale(train.y, train.y[0].size, self.last[0].weight.dtype, shared=True)
            if isinstance(problem.optimizer, optim.Adam):  # Small targets give small gradients.
                problem.optimizer.eps *= min(1.0, float(self.y.spread[0])) ** 2
        self.layers = list(dict.fromkeys(self.first + self.last))
        self.params = [p for layer in self.layers for p in _parameters(layer)]
        # The weights as last seen, in both units. Converting back and forth would add rounding at each step.
        self.raw = [leaf(array_of(p), False) for p in self.params]
        self.standard = [leaf(array_of(p), False) for p in self.params]
        starts = [x for layer in self.layers for x in self._starting_weights(layer)]
        _assign_all(self.standard, starts)
        problem.add_state(self.raw + self.standard)

    def forward(self, x: np.ndarray) -> Operand:
        """The model's output, while its parameters hold standard weights."""
        own = [(vars(layer), _parameters(layer)) for layer in self.layers]
        plain = [layer for layer in self.layers if layer.forward == MethodType(nn.Linear.forward, layer)]
        try:
            for layer, (attributes, (weight, bias)) in zip(self.layers, own):
                attributes["weight"], attributes["bias"] = self._to_raw(layer, weight, bias)
                if layer in plain:
                    scales = self.x if layer in self.first else None, self.y if layer in self.last else None
                    attributes["forward"] = partial(_scaling_the_data, layer, weight, bias, *scales)
            return self.problem.model(x)
        finally:
            for attributes, (weight, bias) in own:
                attributes.update(weight=weight, bias=bias)
            for layer in plain:
                vars(layer).pop("forward", None)

    @contextmanager
    def in_forward(self) -> Iterator[None]:
        """Within this block, the problem calls the model through `forward`."""
        self.problem.forward = self.forward
        try:
            yield
        finally:
            self.problem.forward = self.problem.model

    @contextmanager
    def in_parameters(self) -> Iterator[None]:
        """Within this block, the parameters also hold weights for standard units."""
        if all(np.array_equal(array_of(p), array_of(old)) for p, old in zip(self.params, self.raw)):
            _assign_all(self.params, list(map(array_of, self.standard)))
        else:  # A callback has changed them.
            _assign_all(self.params, [x for layer in self.layers for x in self._to_standard(layer)])
        try:
            with self.in_forward():
                yield
        finally:
            _assign_all(self.standard, list(map(array_of, self.params)))
            _assign_all(
                self.params, [x for layer in self.layers for x in self._to_raw(layer, *_weights(layer))]
            )
            _assign_all(self.raw, list(map(array_of, self.params)))

    def _to_standard(self, layer: nn.Linear) -> Weights:
        weight, bias = _weights(layer)
        if layer in self.first:
            weight, bias = weight * self.x.spread, bias + weight @ self.x.mean
        if layer in self.last:
            weight, bias = weight / self.y.spread[:, None], (bias - self.y.mean) / self.y.spread
        return weight, bias

    def _to_raw(self, layer: nn.Linear, weight: Operand, bias: Operand) -> Weights:
        if layer in self.last:
            weight, bias = weight * self.y.spread[:, None], bias * self.y.spread + self.y.mean
        if layer in self.first:
            weight = weight / self.x.spread
            bias = bias - weight @ self.x.mean
        return weight, bias

    def _starting_weights(self, layer: nn.Linear) -> Weights:
        """A trained layer's weights are converted. A new one's were drawn for standard units, and stay.

        Weights that predict no better than the mean have nothing to preserve, so they are read in whichever
        units give them the more ordinary size. A new network may beat the mean by luck, so better weights
        can be read anew too, but the better they are, the further out of scale they must be.
        """
        loss, baseline = self.problem.initial_loss, self.problem.baseline_loss(self.problem.prediction)
        margin = 1.25
        if loss < baseline:
            margin = max(2, 0.4 * baseline / loss) if loss > 0 else np.inf
        converted, given = self._to_standard(layer), _weights(layer)
        return given if _scale_mismatch(*converted) > margin * _scale_mismatch(*given) else converted


def _scaling_the_data(
    layer: nn.Linear, weight: Value, bias: Value, inputs: Scale | None, outputs: Scale | None, x: Operand
) -> Value:
    """`layer.forward(x)` from the standard weights. Levenberg-Marquardt is twice as quick on this form."""
    x = as_operand(x, "The input")
    if x.shape[-1:] != (layer.in_features,):
        return nn.Linear.forward(layer, x)
    y = array_ops.linear((x - inputs.mean) / inputs.spread if inputs else x, weight, bias)
    return y * outputs.spread + outputs.mean if outputs else y


def _parameters(layer: nn.Linear) -> list[Value]:
    assert layer.bias is not None
    return [layer.weight, layer.bias]


def _weights(layer: nn.Linear) -> Weights:
    weight, bias = _parameters(layer)
    return array_of(weight).astype(float), array_of(bias).astype(float)


def _assign_all(values: list[Value], arrays: list[np.ndarray]) -> None:
    for value, array in zip(values, arrays):
        assign(value, array.astype(value.dtype, copy=False))


def _scale_mismatch(weight: np.ndarray, bias: np.ndarray) -> float:
    """By what factor a layer lies outside the sizes that initialisers draw for data near ±1."""
    outputs, inputs = weight.shape
    gain = np.sqrt((weight**2).sum(1).mean()) + 1e-30
    least, most = 0.5, max(1.5, 0.7 * outputs ** (1 / inputs))  # fan-in's; He's or Nguyen-Widrow's
    return float(max(1, gain / most, least / gain) * max(1, np.sqrt((bias**2).mean()) / gain))


class StandardUnitsLoop(EagerLoop):
    """Runs another loop in standard units, and shows everyone else the model in the user's."""

    def __init__(self, units: StandardUnits, loop: EagerLoop) -> None:
        super().__init__(units.problem)
        self.units, self.loop = units, loop

    def epochs_at_once(self) -> int:
        return self.loop.epochs_at_once()

    def run(self, count: int, orders: Order) -> EpochReport:
        with self.units.in_parameters():
            report = self.loop.run(count, orders)
        self.has_converged = self.loop.has_converged
        return report

    def first_nan(self, order: Order, is_huge: Callable[[float], bool]) -> Value | None:
        with self.units.in_parameters():
            return self.loop.first_nan(order, is_huge)


def why_nothing_was_learned(problem: Problem, final_loss: float, scaled: StandardUnits | None) -> str:
    """Empty if the model predicts better than a constant does, or if there was nothing to tell apart."""
    if problem.has_several_outputs:  # One may be the target of another, as a diffusion model's noise is.
        return ""
    y = problem.train.y
    baseline = problem.baseline_loss()
    if not final_loss >= baseline - 0.01 * abs(baseline) or (y == y[0]).all():
        return ""
    absorbed = (scaled.first, scaled.last) if scaled else ([], [])
    ranges = [
        f"{name} runs from {data.min():.4g} to {data.max():.4g}"
        for name, data, is_bad, layers in zip("XY", problem.train, badly_scaled(problem), absorbed)
        if is_bad and not layers
    ]
    verdict = f"the loss is about that of one answer for all rows ({baseline:.6g}), or worse. "
    if not ranges:
        return verdict + "Try more epochs or another learning rate, and check that X says something about Y."
    return (
        f"{verdict}{' and '.join(ranges)}, but networks train on numbers near ±1. "
        f"Scale the data{'' if scaled else ', or leave out the optimiser and fit will do so'}."
    )
