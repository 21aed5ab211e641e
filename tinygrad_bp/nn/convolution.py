"""Convolution and pooling. Each takes the windows that slide over an image, and sums or picks within them."""

import math
from numbers import Integral
from typing import Any

import numpy as np

from ..autograd import Value
from ..autograd.internals.inputs import as_operand
from ..autograd.value import apply
from ..functions.products import contract
from ..functions.windows import bordered, first_max, windows, zero_pad
from .init import Initialiser, fan_in
from .layers import Linear
from .module import Module


class _Sliding(Module):
    """What layers that slide a window share: its size, stride and padding, and the checks on their input."""

    axes: tuple[str, ...] = ("height", "width")
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    borders: tuple[tuple[int, int], ...]  # before and after, along each axis

    def _for_each_axis(self, name: str, given: Any, least: int = 1) -> tuple[int, ...]:
        sizes = tuple(given) if isinstance(given, tuple | list) else (given,) * len(self.axes)
        if len(sizes) != len(self.axes) or not all(
            isinstance(n, Integral) and int(n) >= least for n in sizes
        ):
            raise ValueError(
                f"{type(self).__name__} needs a whole number from {least} as its {name}, "
                f"or one for each of ({', '.join(self.axes)}), not {given!r}."
            )
        return tuple(map(int, sizes))

    def _checked(self, x: Any, reach: tuple[int, ...], channels: int | None = None) -> Any:
        """The input, once it is known to have these channels, and room for a window of this reach."""
        x, count = as_operand(x, "The input"), len(self.axes)
        wanted = f"(batch, {channels or 'channels'}, {', '.join(self.axes)})"
        if x.ndim not in (count + 1, count + 2) or channels not in (None, x.shape[-count - 1]):
            fault, remedy = f"needs an input of shape {wanted}", self._remedy(x.shape, channels)
        elif any(n + sum(border) < size for n, border, size in zip(x.shape[-count:], self.borders, reach)):
            fault = f"has a window of {'×'.join(map(str, reach))}, which is larger than the image"
            remedy = (
                f"Use a smaller kernel, more padding or fewer layers, and check that the order is {wanted}."
            )
        else:
            return x
        raise ValueError(f"{self!r} {fault}, but got shape {x.shape}. {remedy}")

    def _remedy(self, shape: tuple[int, ...], channels: int | None) -> str:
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

    def _windows(self, x: Any, size: tuple[int, ...]) -> Value:
        """Shaped (..., *positions, *size)."""
        if any(map(any, self.borders)):
            x = apply(zero_pad, x, widths=self.borders)
        return apply(windows, x, size=size, stride=self.stride)

    def _settings(self, **usual: Any) -> str:
        sizes = {name: getattr(self, name) for name in usual}
        sizes = {name: n[0] if isinstance(n, tuple) and len(set(n)) == 1 else n for name, n in sizes.items()}
        return ", ".join(f"{name}={n!r}" for name, n in sizes.items() if n != usual[name])


class _Convolution(_Sliding):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        init: Initialiser = fan_in,
        rng: Any = None,
    ) -> None:
        counts = in_channels, out_channels, groups
        if not all(isinstance(n, Integral) and n > 0 for n in counts) or math.gcd(*counts) != groups:
            raise ValueError(
                f"{type(self).__name__} needs whole numbers of channels above 0, which groups={groups!r} "
                f"divides, not {in_channels!r} and {out_channels!r}."
            )
        self.in_channels, self.out_channels, self.groups = map(int, counts)
        self.kernel_size = self._for_each_axis("kernel_size", kernel_size)
        self.stride: tuple[int, ...] = self._for_each_axis("stride", stride)
        self.dilation: tuple[int, ...] = self._for_each_axis("dilation", dilation)
        self._set_padding(0 if padding == "valid" else padding)
        # Each output channel is a neuron on one window, so it starts as a Linear's would.
        shape = (self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        neurons = Linear(math.prod(shape[1:]), shape[0], bias, init=init, rng=rng)
        self.weight, self.bias = Value(neurons.weight.data.reshape(shape)), neurons.bias

    def _set_padding(self, padding: Any) -> None:
        if padding != "same":
            self.padding: Any = self._for_each_axis("padding", padding, least=0)
            self.borders = tuple((n, n) for n in self.padding)
        elif max(self.stride) == 1:
            self.padding, self.borders = padding, tuple(((n - 1) // 2, n // 2) for n in self._reach())
        else:
            raise ValueError('padding="same" needs a stride of 1. Give the padding as a number.')

    def _reach(self) -> tuple[int, ...]:
        return tuple((n - 1) * gap + 1 for n, gap in zip(self.kernel_size, self.dilation))

    def forward(self, x: Any) -> Value:
        x, count = self._checked(x, self._reach(), self.in_channels), len(self.axes)
        if x.ndim == count + 1:  # one image alone
            return self.forward(x[None])[0]
        x, weight, group = x if isinstance(x, Value) else x.astype(self.weight.dtype), self.weight, ""
        if self.groups > 1:  # Each group of output channels sees its own group of input channels.
            x = x.reshape(len(x), self.groups, weight.shape[1], *x.shape[2:])
            weight, group = weight.reshape(self.groups, -1, *weight.shape[1:]), "g"
        patches = self._windows(x, self._reach())
        if max(self.dilation) > 1:
            patches = patches[(..., *(slice(None, None, gap) for gap in self.dilation))]
        at, within = "hw"[:count], "ij"[:count]
        y = contract(weight, patches, subscripts=f"{group}oc{within},n{group}c{at}{within}->n{group}o{at}")
        y = y.reshape(len(y), self.out_channels, *y.shape[3:]) if group else y
        return y if self.bias is None else y + self.bias.reshape(-1, *[1] * count)

    def __repr__(self) -> str:
        settings = self._settings(kernel_size=None, stride=1, padding=0, dilation=1, groups=1)
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{type(self).__name__}({channels}, {settings}{', bias=False' * (self.bias is None)})"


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


class _Pool(_Sliding):
    def __init__(self, kernel_size: Any, stride: Any = None, padding: Any = 0) -> None:
        self.kernel_size = self._for_each_axis("kernel_size", kernel_size)
        self.stride = self._for_each_axis("stride", kernel_size if stride is None else stride)
        self.padding = self._for_each_axis("padding", padding, least=0)
        self.borders = tuple((n, n) for n in self.padding)
        if any(2 * n > size for n, size in zip(self.padding, self.kernel_size)):
            raise ValueError(f"{self!r} would pool padding alone. Make it at most half of the kernel_size.")

    def __repr__(self) -> str:
        same = self.stride if len(set(self.stride)) > 1 else self.stride[0]
        usual = same if self.stride == self.kernel_size else None
        return f"{type(self).__name__}({self._settings(kernel_size=None, stride=usual, padding=0)})"


class MaxPool2d(_Pool):
    """The largest number in each window. The stride is the window's size unless given."""

    def forward(self, x: Any) -> Value:
        x = self._checked(x, self.kernel_size)
        if any(self.padding):
            x = bordered(x if x.dtype.kind == "f" else x.astype(float), self.borders, -np.inf)
        patches = apply(windows, x, size=self.kernel_size, stride=self.stride)
        return first_max(patches, axis=(x.ndim, x.ndim + 1), keepdims=False)


class AvgPool2d(_Pool):
    """The mean of each window, padding of zeros included. The stride is the window's size unless given."""

    def forward(self, x: Any) -> Value:
        return self._windows(self._checked(x, self.kernel_size), self.kernel_size).mean((-2, -1))
