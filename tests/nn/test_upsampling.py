"""The layers of a decoder, against what they undo and against NumPy's interpolation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tests.exports.readers import EXPORTS
from tests.nn.test_sequence_layers import assert_slopes, close, normal
from tinygrad_bp import Value, nn


@pytest.mark.parametrize(
    "options",
    [
        {"stride": (2, 3), "padding": (1, 0), "output_padding": (1, 2)},
        {"padding": 2, "output_padding": (1, 0), "groups": 2, "dilation": (2, 3)},
    ],
)
def test_a_transposed_convolution_adds_up_one_filter_for_each_pixel(options, compile):
    layer, x = nn.ConvTranspose2d(4, 6, (3, 2), **options), Value(normal(2, 4, 3, 5))
    stride, padding, extra, dilation = (
        np.array(n) for n in (layer.stride, layer.padding, layer.output_padding, layer.dilation)
    )
    size = stride * (2, 4) + dilation * (2, 1) + 1 + extra - 2 * padding
    expected = np.zeros((2, 6, *size)) + layer.bias.data[:, None, None]
    for c, o, i, j, h, w in np.ndindex(*layer.weight.shape, 3, 5):
        place = stride * (h, w) + dilation * (i, j) - padding
        channel = c * layer.groups // 4 * layer.weight.shape[1] + o
        if (place >= 0).all() and (place < size).all():
            expected[:, channel, *place] += x.data[:, c, h, w] * layer.weight.data[c, o, i, j]
    close((bp.jit(layer) if compile else layer)(x).data, expected)
    close(layer(x[1]).data, expected[1])
    assert_slopes(lambda: np.sin(layer(x)).sum(), [x, *layer.parameters()], compile)


def test_a_transposed_convolution_starts_within_the_limit_of_its_output_channels():
    for weights in nn.ConvTranspose2d(6, 200, 2, groups=2).state_dict().values():
        assert 0.048 < abs(weights).max() <= 0.05


def test_nearest_repeats_pixels():
    x = normal(2, 3, 4, 5)
    assert_array_equal(nn.Upsample(scale_factor=(2, 3))(x).data, x.repeat(2, 2).repeat(3, 3))
    assert nn.Upsample(5)([[[1, 2, 3]]]).data.tolist() == [[[1, 1, 2, 2, 3]]]


@pytest.mark.parametrize("align_corners", [False, True])
def test_bilinear_interpolates_along_each_axis(align_corners, compile):
    def resized(row, size):
        old, new = (
            np.linspace(0, 1, n) if align_corners else (np.arange(n) + 0.5) / n for n in (len(row), size)
        )
        return np.interp(new, old, row)

    layer, x = nn.Upsample((7, 4), mode="bilinear", align_corners=align_corners), Value(normal(2, 3, 3, 5))
    expected = np.apply_along_axis(resized, 3, np.apply_along_axis(resized, 2, x.data, 7), 4)
    close((bp.jit(layer) if compile else layer)(x).data, expected)
    assert_slopes(lambda: np.sin(layer(x)).sum(), [x], compile)


def test_unflatten_undoes_flatten():
    x = normal(2, 3, 4, 5)
    assert_array_equal(nn.Unflatten(-2, [-1, 4])(nn.Flatten(1, 2)(x)).data, x)


def test_a_layer_of_a_sequential_can_be_replaced():
    model, head = nn.MLP([2, 4, 1]), nn.Linear(4, 3)
    model[-1] = head
    assert model(np.ones((5, 2))).shape == (5, 3) and dict(model.named_parameters())["2.bias"] is head.bias
    with pytest.raises(TypeError, match=r"Write Tanh\(\)"):
        model[1] = nn.Tanh


X = np.ones((2, 3, 1, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.ConvTranspose2d(3, 2, 3, padding="same"), "as its padding"),
        (lambda: nn.ConvTranspose2d(3, 2, 3, 2, 0, 2), "output_padding below its stride"),
        (lambda: nn.ConvTranspose2d(3, 2, 3, padding_mode="reflect"), "lacks PyTorch's option padding_mode"),
        (lambda: nn.ConvTranspose2d(3, 2, 3)(X, output_size=(3, 6)), "lacks PyTorch's option output_size"),
        (lambda: nn.ConvTranspose2d(3, 2, 3, padding=2)(X), "less padding"),
        (lambda: nn.ConvTranspose2d(2, 2, 3)(X), "in_channels=3"),
        (lambda: nn.Upsample(), "a size or a scale_factor"),
        (lambda: nn.Upsample(2.5), "whole sizes"),
        (lambda: nn.Upsample(scale_factor=0), "scale_factor above 0"),
        (lambda: nn.Upsample(4, mode="bicubic"), "no mode 'bicubic'"),
        (lambda: nn.Upsample(4, align_corners=True), "align_corners"),
        (lambda: nn.Upsample(4, mode="linear")(X), r'"linear" takes \(batch, channels, length\)'),
        (lambda: nn.Upsample((4, 4))(X[0]), "one for each axis"),
        (lambda: nn.Upsample(scale_factor=0.5)(X), "no pixels along axis 2"),
        (lambda: nn.Unflatten(1, 3), "unflattened_size"),
        (lambda: nn.Unflatten(1, (-1, -1)), "at most one -1"),
        (lambda: nn.Unflatten(1, (2, -1))(X), "cannot split axis 1"),
        (lambda: nn.Unflatten(4, (2, 2))(X), "cannot split axis 4"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        call()


def decoder():
    return nn.Sequential(
        nn.Linear(3, 8),
        nn.Unflatten(1, (2, 2, 2)),
        nn.ConvTranspose2d(2, 2, (3, 2), 2, 1, 1, groups=2, dilation=(1, 2)),
        nn.Upsample(scale_factor=2),
        nn.Upsample((3, 5), mode="bilinear"),
    ).astype(np.float32)


def test_a_decoder_loads_without_an_instance_and_stays_in_float32(tmp_path):
    model, x = decoder(), normal(5, 3)
    bp.save(model, tmp_path / "decoder.npz")
    y = bp.load(tmp_path / "decoder.npz")(x)
    assert y.dtype == np.float32
    assert_array_equal(y.data, model(x).data)


@pytest.mark.parametrize("exported", EXPORTS)
def test_a_decoder_exports(exported, tmp_path):
    model, x = decoder(), normal(5, 3).astype(np.float32)
    assert_allclose(exported(model, tmp_path)(x), model(x).data, atol=1e-6)
