"""Layers that enlarge images: by trained filters, or by a fixed rule."""

import math
from collections.abc import Sequence

import numpy as np

from ..autograd import Value
from ..autograd.base.types import ArrayLike, Shape
from ..functions.products import contract
from ..functions.windows import Widths, fold, inside, zero_pad
from .convolution import Size, _Convolution
from .layers import as_input, whole_sizes
from .module import Module
from .pytorch_hints import refuse_options
from .types import Seed


class ConvTranspose2d(_Convolution):
    """`Conv2d` in reverse: each pixel scales a filter, and these are added up, `stride` apart.

    >>> ConvTranspose2d(8, 1, 4, stride=2, padding=1)(np.zeros((5, 8, 14, 14))).shape
    (5, 1, 28, 28)

    `padding` is cut off each side of the output, and `output_padding` is added at the bottom and right.
    `weight` has shape (in_channels, out_channels / groups, *kernel_size).
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        padding_mode: str = "zeros",
        *,
        rng: Seed = None,
    ) -> None:
        refuse_options("ConvTranspose2d", padding_mode=padding_mode != "zeros")
        padding = self._per_axis("padding", padding, least=0)  # A convolution would take "same" too.
        self.output_padding = self._per_axis("output_padding", output_padding, least=0)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, rng=rng
        )
        # As in PyTorch, the starting weights' spread is that of the Conv2d from out_channels to in_channels.
        scale = math.sqrt(in_channels / out_channels)
        self.weight = Value(scale * self.weight.data.reshape(in_channels, -1, *self.kernel_size))
        self.bias = None if self.bias is None else Value(scale * self.bias.data)
        if any(n >= max(steps) for n, *steps in zip(self.output_padding, self.stride, self.dilation)):
            raise ValueError(f"{self!r} needs an output_padding below its stride or its dilation.")

    def forward(self, x: ArrayLike, output_size: None = None) -> Value:
        refuse_options("ConvTranspose2d", output_size=output_size is not None)
        images = as_input(self._checked_input(x, (1, 1), self.in_channels), like=self.weight)
        if images.ndim == 3:  # one image, with no batch axis
            return self.forward(images[None])[0]
        window = self._dilated_size()
        numbers = max(self.out_channels * math.prod(window), self.in_channels) * math.prod(self.stride)
        settings = {"window": window, "dilation": self.dilation, "groups": self.groups}
        y = self._slide(
            _convolve_transposed,
            images,
            numbers,
            weight=self.weight,
            bias=self.bias,
            output_padding=self.output_padding,
            **settings,
        )
        if 0 in y.shape[2:]:
            raise ValueError(
                f"{self!r} cuts off all of its output for shape {images.shape}. Use less padding."
            )
        return y

    def __repr__(self) -> str:
        extra = self._describe(output_padding=0)
        return f"{super().__repr__()[:-1]}, {extra})" if extra else super().__repr__()


def _convolve_transposed(
    x: Value,
    weight: Value,
    bias: Value | None,
    window: Shape,
    stride: Shape,
    borders: Widths,
    dilation: Shape,
    groups: int,
    output_padding: Shape,
) -> tuple[Value]:
    lengths = tuple((n - 1) * step + size for n, step, size in zip(x.shape[2:], stride, window))
    y = fold(_patches(x, weight, window, dilation, groups), lengths=lengths, stride=stride)
    if any(output_padding):
        y = zero_pad(y, widths=tuple((0, extra) for extra in output_padding))
    y = y[inside(borders)]
    return (y if bias is None else y + bias.reshape(-1, 1, 1),)


def _patches(x: Value, weight: Value, window: Shape, dilation: Shape, groups: int) -> Value:
    """What each pixel adds to the output, in the shape (batch, out_channels, height, width, *window)."""
    g, shape, (rows, columns) = "", (len(x), groups * weight.shape[1], *x.shape[2:]), weight.shape[2:]
    if groups > 1:
        x = x.reshape(len(x), groups, len(weight) // groups, *x.shape[2:])
        weight, g = weight.reshape(groups, -1, *weight.shape[1:]), "g"
    patches = contract(weight, x, subscripts=f"{g}coij,n{g}chw->n{g}ohwij")  # Conv2d's letters
    if groups > 1:
        patches = patches.reshape(*shape, rows, columns)
    if max(dilation) > 1:  # Follow each row and column with zeros, and drop those at the end.
        down, across = dilation
        patches = patches.reshape(*shape, rows, 1, columns, 1)
        patches = zero_pad(patches, widths=((0, down - 1), (0, 0), (0, across - 1)))
        patches = patches.reshape(*shape, rows * down, columns * across)[..., *map(slice, window)]
    return patches


class Upsample(Module):
    """Resizes the axes after (batch, channels) to `size`, or by `scale_factor`. It has no parameters.

    >>> Upsample(scale_factor=2, mode="linear")([[[0, 4]]]).data
    array([[[0., 1., 3., 4.]]])

    `mode` is "nearest", "linear" for signals, or "bilinear" for images. The last two line up the outer edges
    of the old and new pixels; or, with `align_corners`, the centres of the corner pixels.
    """

    def __init__(
        self,
        size: Size | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        refuse_options("Upsample", recompute_scale_factor=bool(recompute_scale_factor))
        if mode not in ("nearest", "linear", "bilinear"):
            raise ValueError(f'Upsample has no mode {mode!r}. Choose "nearest", "linear" or "bilinear".')
        if mode == "nearest" and align_corners is not None:
            raise ValueError('Upsample takes align_corners only in the modes "linear" and "bilinear".')
        if (size is None) == (scale_factor is None):
            raise ValueError("Upsample needs a size or a scale_factor, and not both.")
        if size is not None:
            whole_sizes("Upsample", *np.ravel(size).tolist())
        elif not all(0 < n < math.inf for n in np.asarray(scale_factor, float).flat):
            raise ValueError(f"Upsample needs a scale_factor above 0, not {scale_factor!r}.")
        self.size, self.scale_factor, self.mode, self.align_corners = size, scale_factor, mode, align_corners

    def forward(self, x: ArrayLike) -> Value:
        x = as_input(x)
        given, count = np.asarray(self.scale_factor if self.size is None else self.size), x.ndim - 2
        if count < 1 or count != {"linear": 1, "bilinear": 2}.get(self.mode, count):
            raise ValueError(
                f'{self!r} got shape {x.shape}. The mode "linear" takes (batch, channels, length), '
                '"bilinear" takes (batch, channels, height, width), and "nearest" takes either.'
            )
        if given.shape not in ((), (count,)):
            raise ValueError(
                f"{self!r} needs one number, or one for each axis after (batch, channels), "
                f"but the input has shape {x.shape}."
            )
        for axis, number in enumerate(np.broadcast_to(given, count).tolist(), 2):
            x = self._resized(x, axis, number)
        return x

    def _resized(self, x: Value, axis: int, number: float) -> Value:
        """`x` with one axis resized. `number` is that axis's size or scale factor."""
        old = x.shape[axis]
        new = int(old * number if self.size is None else number)
        if not (old and new):
            raise ValueError(f"{self!r} leaves no pixels along axis {axis} of an input of shape {x.shape}.")
        if new == old:
            return x
        step = 1 / number if self.size is None else old / new  # between new pixels, measured in old ones

        def pixels(positions: np.ndarray) -> Value:
            return x[(slice(None),) * axis + (np.minimum(positions.astype(int), old - 1),)]

        if self.mode == "nearest":
            return pixels(np.arange(new, dtype=np.float32) * np.float32(step))  # rounded as in PyTorch
        if self.align_corners:
            centres = np.linspace(0, old - 1, new)
        else:
            centres = np.maximum((np.arange(new) + 0.5) * step - 0.5, 0)
        fraction = (centres % 1).reshape(-1, *[1] * (x.ndim - axis - 1))
        return pixels(centres) * (1 - fraction) + pixels(centres + 1) * fraction

    def __repr__(self) -> str:
        amount = f"scale_factor={self.scale_factor}" if self.size is None else f"size={self.size}"
        corners = ", align_corners=True" if self.align_corners else ""
        return f"Upsample({amount}, mode={self.mode!r}{corners})"
