"""The layers that bring their inputs to mean 0 and variance 1, and then learn a scale and a shift."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from ..autograd import Value
from ..autograd.base.types import ArrayLike, Operand
from ..autograd.internals.storage import array_of
from .fusing import fused
from .layers import as_input, whole_sizes
from .module import Module


class BatchNorm(Module):
    """Normalises each channel, which is axis 1, over all the other axes.

    In training mode it uses the batch's own mean and variance, and keeps running averages of them for
    evaluation mode. `momentum` is the newest batch's weight in those; with None, all batches count alike.
    """

    dimensions: tuple[int, ...]  # the numbers of axes that an input may have
    layout: str  # the input's shape in words, for errors

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        name = type(self).__name__
        (self.num_features,) = whole_sizes(name, num_features)
        self.eps = _checked_eps(name, eps)
        if not (momentum is None or (isinstance(momentum, Real) and 0 <= float(momentum) <= 1)):
            raise ValueError(f"{name} needs a momentum from 0 to 1, or None, not {momentum!r}.")
        self.momentum, self.track_running_stats = momentum, track_running_stats
        self.weight = Value(np.ones(num_features)) if affine else None
        self.bias = Value(np.zeros(num_features)) if affine else None
        if track_running_stats:
            self.running_mean = Value(np.zeros(num_features), requires_grad=False)
            self.running_var = Value(np.ones(num_features), requires_grad=False)
            self.num_batches_tracked = Value(0.0, requires_grad=False)

    def forward(self, x: ArrayLike) -> Value:
        x = as_input(x, like=self.running_mean if self._has_averages() else self.weight)
        self._check_input(x)
        arguments: dict[str, Any] = {"x": x, "weight": self.weight, "bias": self.bias, "eps": self.eps}
        if self._has_averages() and not self.training:
            arguments |= {"mean": self.running_mean, "variance": self.running_var}
            return fused(self, _norm_by_averages, size=x.size, by_sample=True, **arguments)[0]
        y, mean, variance = fused(self, _norm_by_batch, size=x.size, by_sample=False, **arguments)
        if self._has_averages() and self.track_running_stats:
            self._update_averages(array_of(mean), array_of(variance), x.size // self.num_features)
        return y

    def _has_averages(self) -> bool:
        """As in PyTorch, setting `track_running_stats = False` later only stops their updates."""
        return getattr(self, "running_mean", None) is not None

    def _update_averages(self, mean: Operand, variance: Operand, count: int) -> None:
        self.num_batches_tracked.data = batches = array_of(self.num_batches_tracked) + 1
        momentum = 1 / batches if self.momentum is None else self.momentum
        unbiased_variance = variance * (count / (count - 1))
        for average, new in ((self.running_mean, mean), (self.running_var, unbiased_variance)):
            average.data = (1 - momentum) * array_of(average) + momentum * new

    def _check_input(self, x: Value) -> None:
        if x.ndim not in self.dimensions or x.shape[1] != self.num_features:
            if x.ndim not in self.dimensions:
                remedy = (
                    "Keep an axis for the batch; BatchNorm2d is for images, and BatchNorm1d for the rest."
                )
            elif x.shape[-1] == self.num_features:
                remedy = "If the channels come last, pass np.moveaxis(x, -1, 1)."
            else:
                remedy = "Give the layer the number of channels that the one before it puts out."
            layout = self.layout.format(self.num_features)
            raise ValueError(f"{self!r} needs the shape {layout}, but the input has {x.shape}. {remedy}")
        if x.size <= self.num_features and (self.training or not self._has_averages()):
            remedy = "call model.eval() first" if self._has_averages() else "track running statistics"
            raise ValueError(
                f"{self!r} needs more than one row to find a variance, but the input has shape {x.shape}. "
                f"To train, use batches of 2 rows or more. To predict, {remedy}."
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.num_features})"


class BatchNorm1d(BatchNorm):
    """Batch normalisation of (batch, channels) or (batch, channels, length). Its base class has the details.

    >>> BatchNorm1d(1)([[10], [30]]).data.round(3).tolist()
    [[-1.0], [1.0]]
    """

    dimensions, layout = (2, 3), "(batch, {0}) or (batch, {0}, length)"


class BatchNorm2d(BatchNorm):
    """Batch normalisation of (batch, channels, height, width). Its base class has the details."""

    dimensions, layout = (4,), "(batch, {0}, height, width)"


class LayerNorm(Module):
    """Normalises each sample by itself, over its last axes, in training and in evaluation alike.

    >>> LayerNorm(2)([[10, 30]]).data.round(3).tolist()
    [[-1.0, 1.0]]
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        if isinstance(normalized_shape, list | tuple) and normalized_shape:
            shape = whole_sizes("LayerNorm", *normalized_shape)
        else:
            shape = whole_sizes("LayerNorm", normalized_shape)
        self.normalized_shape = shape
        self.eps = _checked_eps("LayerNorm", eps)
        self.weight = Value(np.ones(shape)) if elementwise_affine else None
        self.bias = Value(np.zeros(shape)) if elementwise_affine and bias else None

    def forward(self, x: ArrayLike) -> Value:
        x, count = as_input(x, like=self.weight), len(self.normalized_shape)
        if x.shape[-count:] != self.normalized_shape:
            raise ValueError(
                f"{self!r} needs a shape that ends in {self.normalized_shape}, but the input has {x.shape}. "
                "Give the layer the sizes of the last axes, or move the features there with np.moveaxis."
            )
        arguments = {"x": x, "weight": self.weight, "bias": self.bias, "count": count, "eps": self.eps}
        return fused(self, _layer_norm, size=x.size, by_sample=x.ndim > count, **arguments)[0]

    def __repr__(self) -> str:
        shape = self.normalized_shape
        return f"LayerNorm({shape[0] if len(shape) == 1 else shape})"


def _norm_by_batch(x: Value, weight: Value | None, bias: Value | None, eps: float) -> tuple[Value, ...]:
    other_axes = (0, *range(2, x.ndim))
    mean = x.mean(other_axes)
    centred = x - _by_channel(mean, x)
    variance = (centred * centred).mean(other_axes)
    return _scaled(centred, variance, weight, bias, eps), mean, variance


def _norm_by_averages(
    x: Value, mean: Value, variance: Value, weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value]:
    return (_scaled(x - _by_channel(mean, x), variance, weight, bias, eps),)


def _scaled(centred: Value, variance: Value, weight: Value | None, bias: Value | None, eps: float) -> Value:
    y = centred * _by_channel(1 / (variance + eps).sqrt(), centred)
    if weight is not None:
        y = y * _by_channel(weight, y)
    return y if bias is None else y + _by_channel(bias, y)


def _by_channel(numbers: Value, x: Value) -> Value:
    return numbers.reshape(-1, *[1] * (x.ndim - 2)) if x.ndim > 2 else numbers


def _layer_norm(x: Value, weight: Value | None, bias: Value | None, count: int, eps: float) -> tuple[Value]:
    last_axes = tuple(range(-count, 0))
    centred = x - x.mean(last_axes, keepdims=True)
    variance = (centred * centred).mean(last_axes, keepdims=True)
    y = centred * (1 / (variance + eps).sqrt())
    if weight is not None:
        y = y * weight
    return (y if bias is None else y + bias,)


def _checked_eps(layer: str, eps: float) -> float:
    if not (isinstance(eps, Real) and 0 <= float(eps) < np.inf):
        raise ValueError(f"{layer} needs a small eps of 0 or more, such as 1e-5, not {eps!r}.")
    return float(eps)
