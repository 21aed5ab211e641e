"""Convolution and pooling. Each takes the windows that slide over an image, and sums or picks within them."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from ..autograd import Value
from ..autograd.base.types import ArrayLike, Operand, Shape
from ..autograd.internals.inputs import as_operand
from ..autograd.value import apply
from ..functions.products import contract
from ..functions.windows import Widths, bordered, first_max, windows, zero_pad
from .fusing import Layer, fused
from .init import Initialiser, fan_in
from .layers import Linear
from .module import Module
from .types import Seed

Size: TypeAlias = int | Sequence[int]  # one number for all the spatial axes, or one for each


class _SlidingWindow(Module):
    """The base of convolution and pooling: a window's size, stride and padding, and the input's checks."""

    axes: tuple[str, ...] = ("height", "width")  # the spatial axes
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    borders: tuple[tuple[int, int], ...]  # the padding before and after, along each axis

    def _per_axis(self, name: str, given: Any, least: int = 1) -> tuple[int, ...]:
        """Check a `Size` argument, and return one number for each axis."""
        sizes = tuple(given) if isinstance(given, tuple | list) else (given,) * len(self.axes)
        are_whole = all(isinstance(n, Integral) and int(n) >= least for n in sizes)
        if len(sizes) != len(self.axes) or not are_whole:
            raise ValueError(
                f"{type(self).__name__} needs a whole number from {least} as its {name}, "
                f"or one for each of ({', '.join(self.axes)}), not {given!r}."
            )
        return tuple(map(int, sizes))

    def _checked_input(self, data: ArrayLike, window: Shape, channels: int | None = None) -> Operand:
        """The input, which must have these channels and room for the window. The batch axis is optional."""
        x, count = as_operand(data, "The input"), len(self.axes)
        layout = f"(batch, {channels or 'channels'}, {', '.join(self.axes)})"
        if x.ndim not in (count + 1, count + 2) or channels not in (None, x.shape[-count - 1]):
            remedy = self._remedy(x.shape, channels)
            raise ValueError(f"{self!r} needs an input of shape {layout}, but got shape {x.shape}. {remedy}")
        if any(n + sum(border) < size for n, border, size in zip(x.shape[-count:], self.borders, window)):
            raise ValueError(
                f"{self!r} has a window of {'×'.join(map(str, window))}, which is larger than the image, "
                f"but got shape {x.shape}. "
                f"Use a smaller kernel, more padding or fewer layers, and check that the order is {layout}."
            )
        return x

    def _remedy(self, shape: Shape, channels: int | None) -> str:
        count = len(self.axes)
        if len(shape) == count + 2 and shape[-1] == channels:
            return "Its channels seem to be last: pass np.moveaxis(x, -1, 1)."
        if len(shape) == count + 1 and channels == 1:
            return "Give it a channel axis: pass x[:, None]."
        if len(shape) == count + 2:
            return f"Build the layer with in_channels={shape[1]}."
        # A reshape would make these fit too, by mixing up their channels or their samples.
        if len(shape) == count + 1 and shape[-1] == channels:
            return "If it is one sample with its channels last, pass np.moveaxis(x, -1, 0)[None]."
        if len(shape) == count + 1:
            return "If each sample has one channel, pass x[:, None], and build the layer with in_channels=1."
        return f"Reshape it, as in x.reshape(-1, {channels or 1}, {', '.join(self.axes)})."

    def _slide(self, function: Layer, x: Operand, numbers_per_window: int, **arguments: Any) -> Value:
        """Call one of the functions at the end of this file."""
        size = len(x) * math.prod(x.shape[-len(self.axes) :]) // math.prod(self.stride) * numbers_per_window
        by_sample = x.ndim > len(self.axes) + 1
        arguments |= {"stride": self.stride, "borders": self.borders}
        return fused(self, function, size=size, by_sample=by_sample, x=x, **arguments)[0]

    def _describe(self, **defaults: object) -> str:
        """For `repr`: those of these attributes that differ from their defaults, with (3, 3) written as 3."""
        shown = []
        for name, default in defaults.items():
            setting = getattr(self, name)
            short = setting[0] if isinstance(setting, tuple) and len(set(setting)) == 1 else setting
            if default not in (setting, short):
                shown.append(f"{name}={short!r}")
        return ", ".join(shown)


class _Convolution(_SlidingWindow):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        init: Initialiser = fan_in,
        rng: Seed = None,
    ) -> None:
        counts = in_channels, out_channels, groups
        if not all(isinstance(n, Integral) and n > 0 for n in counts) or math.gcd(*counts) != groups:
            raise ValueError(
                f"{type(self).__name__} needs whole numbers of channels above 0, which groups={groups!r} "
                f"divides, not {in_channels!r} and {out_channels!r}."
            )
        self.in_channels, self.out_channels, self.groups = map(int, counts)
        self.kernel_size = self._per_axis("kernel_size", kernel_size)
        self.stride = self._per_axis("stride", stride)
        self.dilation: tuple[int, ...] = self._per_axis("dilation", dilation)
        self._set_padding(0 if padding == "valid" else padding)
        # Each output channel is a neuron on one window, so it starts as a Linear's would.
        shape = (self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        neurons = Linear(math.prod(shape[1:]), shape[0], bias, init=init, rng=rng)
        self.weight, self.bias = Value(neurons.weight.data.reshape(shape)), neurons.bias

    def _set_padding(self, padding: Size | str) -> None:
        if padding != "same":
            sizes = self._per_axis("padding", padding, least=0)
            self.padding: Size | str = sizes
            self.borders = tuple((n, n) for n in sizes)
        elif max(self.stride) == 1:
            self.padding = padding
            self.borders = tuple(((n - 1) // 2, n // 2) for n in self._dilated_size())
        else:
            raise ValueError('padding="same" needs a stride of 1. Give the padding as a number.')

    def _dilated_size(self) -> Shape:
        return tuple((n - 1) * step + 1 for n, step in zip(self.kernel_size, self.dilation))

    def forward(self, x: ArrayLike) -> Value:
        window, count = self._dilated_size(), len(self.axes)
        images = self._checked_input(x, window, self.in_channels)
        if images.ndim == count + 1:  # one image, with no batch axis
            return self.forward(images[None])[0]
        if not isinstance(images, Value):
            images = images.astype(self.weight.dtype)
        numbers = max(self.in_channels * math.prod(window), self.out_channels)
        settings = {"window": window, "dilation": self.dilation, "groups": self.groups}
        return self._slide(_convolve, images, numbers, weight=self.weight, bias=self.bias, **settings)

    def __repr__(self) -> str:
        settings = self._describe(kernel_size=None, stride=1, padding=0, dilation=1, groups=1)
        bias = ", bias=False" if self.bias is None else ""
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, {settings}{bias})"


class Conv1d(_Convolution):
    """Slides `out_channels` filters along a signal of shape (batch, in_channels, length). See `Conv2d`."""

    axes = ("length",)


class Conv2d(_Convolution):
    """Slides `out_channels` filters over images of shape (batch, in_channels, height, width).

    >>> Conv2d(1, 8, 3, padding="same")(np.zeros((5, 1, 28, 28))).shape
    (5, 8, 28, 28)

    The arguments are PyTorch's, and `weight` has shape (out_channels, in_channels / groups, *kernel_size).
    The filter is not flipped, and the padding is zeros.
    """


class _Pool(_SlidingWindow):
    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Size = 0) -> None:
        self.kernel_size = self._per_axis("kernel_size", kernel_size)
        self.stride = self._per_axis("stride", kernel_size if stride is None else stride)
        self.padding = self._per_axis("padding", padding, least=0)
        self.borders = tuple((n, n) for n in self.padding)
        if any(2 * n > size for n, size in zip(self.padding, self.kernel_size)):
            raise ValueError(f"{self!r} would pool padding alone. Make it at most half of the kernel_size.")

    def _pool(self, function: Layer, x: ArrayLike) -> Value:
        images = self._checked_input(x, self.kernel_size)
        channels = images.shape[1] if images.ndim == 4 else 1
        return self._slide(function, images, channels * math.prod(self.kernel_size), window=self.kernel_size)

    def __repr__(self) -> str:
        settings = self._describe(kernel_size=None, stride=self.kernel_size, padding=0)
        return f"{type(self).__name__}({settings})"


class MaxPool2d(_Pool):
    """The largest number in each window. The stride is the window's size unless given."""

    def forward(self, x: ArrayLike) -> Value:
        return self._pool(_max_pool, x)


class AvgPool2d(_Pool):
    """The mean of each window, padding of zeros included. The stride is the window's size unless given."""

    def forward(self, x: ArrayLike) -> Value:
        return self._pool(_average_pool, x)


def _windows(x: Operand, window: Shape, stride: Shape, borders: Widths) -> Value:
    """Every window of the zero-padded input, in the shape (..., *positions, *window)."""
    if any(map(any, borders)):
        x = apply(zero_pad, x, widths=borders)
    return apply(windows, x, size=window, stride=stride)


def _convolve(
    x: Operand,
    weight: Value,
    bias: Value | None,
    window: Shape,
    stride: Shape,
    borders: Widths,
    dilation: Shape,
    groups: int,
) -> tuple[Value]:
    # As in einsum: n is the sample, g the group, c and o the channels in and out,
    # hw the window's position, and ij the position within it.
    count = len(window)
    g, hw, ij = "", "hw"[:count], "ij"[:count]
    if groups > 1:  # Each group of output channels sees its own group of input channels.
        x = x.reshape(len(x), groups, weight.shape[1], *x.shape[2:])
        weight, g = weight.reshape(groups, -1, *weight.shape[1:]), "g"
    patches = _windows(x, window, stride, borders)
    if max(dilation) > 1:
        patches = patches[..., *(slice(None, None, step) for step in dilation)]
    y = contract(weight, patches, subscripts=f"{g}oc{ij},n{g}c{hw}{ij}->n{g}o{hw}")
    if groups > 1:
        y = y.reshape(len(y), groups * y.shape[2], *y.shape[3:])
    return (y if bias is None else y + bias.reshape(-1, *[1] * count),)


def _max_pool(x: Operand, window: Shape, stride: Shape, borders: Widths) -> tuple[Value]:
    if any(map(any, borders)):
        x = bordered(x if x.dtype.kind == "f" else x.astype(float), borders, -np.inf)
    patches = apply(windows, x, size=window, stride=stride)
    return (first_max(patches, axis=(x.ndim, x.ndim + 1), keepdims=False),)


def _average_pool(x: Operand, window: Shape, stride: Shape, borders: Widths) -> tuple[Value]:
    return (_windows(x, window, stride, borders).mean((-2, -1)),)
