"""Convolution and pooling against plain loops and, where it is installed, PyTorch."""

import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_bp as bp
from tinygrad_bp import nn, optim

RNG = np.random.default_rng(0)

# The layer, its arguments, and the shape of an input.
CASES = [
    ("Conv2d", (1, 4, 3), (3, 1, 6, 7)),
    ("Conv2d", (3, 9, (2, 5), (3, 2), (1, 2)), (11, 3, 9, 8)),
    ("Conv2d", (2, 3, 4, 1, "same"), (1, 2, 5, 4)),
    ("Conv2d", (4, 6, 3, 2, 1, 2, 2, False), (2, 4, 8, 7)),
    ("Conv2d", (1, 1, 1, 2), (1, 1, 5, 5)),
    ("Conv2d", (5, 17, 3), (9, 5, 3, 3)),
    ("Conv1d", (2, 5, 4, 3, 2), (4, 2, 13)),
    ("Conv1d", (3, 3, 3, 1, "same", 2, 3), (2, 3, 9)),
    ("MaxPool2d", (2,), (10, 3, 5, 6)),
    ("MaxPool2d", ((3, 2), (2, 1), 1), (2, 9, 7, 5)),
    ("AvgPool2d", (3, 2, 1), (3, 2, 6, 7)),
    ("AvgPool2d", (2, 3), (1, 1, 8, 7)),
]
each_case = pytest.mark.parametrize(("kind", "arguments", "shape"), CASES, ids=lambda x: str(x))


def by_loops(layer, x):
    gaps = getattr(layer, "dilation", [1, 1])
    x = np.pad(
        x, [(0, 0), (0, 0), *layer.borders], constant_values=-np.inf if type(layer) is nn.MaxPool2d else 0
    )
    reach = [(n - 1) * gap + 1 for n, gap in zip(layer.kernel_size, gaps)]
    counts = [(n - size) // step + 1 for n, size, step in zip(x.shape[2:], reach, layer.stride)]
    y = np.empty((len(x), getattr(layer, "out_channels", x.shape[1]), *counts))
    for n, o, *at in np.ndindex(y.shape):
        patch = x[
            (n, ..., *(slice(i * s, i * s + r, gap) for i, s, r, gap in zip(at, layer.stride, reach, gaps)))
        ]
        if hasattr(layer, "weight"):
            group = np.split(patch, layer.groups)[o * layer.groups // layer.out_channels]
            y[n, o, *at] = (group * layer.weight.data[o]).sum() + (
                0 if layer.bias is None else layer.bias.data[o]
            )
        else:
            y[n, o, *at] = patch[o].max() if type(layer) is nn.MaxPool2d else patch[o].mean()
    return y


def output_and_gradients(layer):
    def both(x):
        layer.zero_grad()
        x = bp.Value(x)
        y = layer(x)
        np.sin(y).sum().backward()
        return [y.data, x.grad, *(p.grad for p in layer.parameters())]

    return both


@each_case
def test_outputs_match_plain_loops_and_gradients_finite_differences(kind, arguments, shape):
    layer, x = getattr(nn, kind)(*arguments), RNG.normal(size=shape)
    assert_allclose(layer(x).data, by_loops(layer, x), atol=1e-12)
    assert_allclose(layer(x[0]).data, layer(x).data[0], atol=1e-12)
    assert_allclose(bp.vmap(layer)(x).data, layer(x).data, atol=1e-12)
    along = RNG.normal(size=(3, *shape))
    assert bp.gradcheck(lambda t: np.sin(layer(x + np.tensordot(t, along, 1))).sum(), np.zeros(3))


def test_a_convolution_passes_gradcheck_by_its_weights_and_to_second_order():
    layer, x = nn.Conv2d(2, 2, 2, 2, 1), RNG.normal(size=(1, 2, 3, 3))
    assert bp.gradcheck(lambda: np.sin(layer(x)).sum())
    assert bp.gradcheck(bp.grad(lambda x: np.sin(layer(x)).sum()), x)


@each_case
def test_compiled_code_agrees(kind, arguments, shape, target):
    dtype = np.float32 if target.vector_bytes == 32 else np.float64
    both, x = (
        output_and_gradients(getattr(nn, kind)(*arguments).astype(dtype)),
        RNG.normal(size=shape).astype(dtype),
    )
    for got, expected in zip(bp.jit(both)(x), both(x), strict=True):
        assert_allclose(got, expected, 0, 1000 * np.finfo(dtype).eps, strict=True)


@each_case
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_pytorch_agrees_even_on_ties(kind, arguments, shape):
    torch = pytest.importorskip("torch")
    ours, theirs = getattr(nn, kind)(*arguments), getattr(torch.nn, kind)(*arguments).double()
    ours.load_state_dict({name: tensor.numpy() for name, tensor in theirs.state_dict().items()})
    x = torch.tensor(RNG.integers(3, size=shape), dtype=torch.float64, requires_grad=True)
    y = theirs(x)
    y.sin().sum().backward()
    expected = [y.detach(), x.grad, *(p.grad for p in theirs.parameters())]
    for got, tensor in zip(output_and_gradients(ours)(x.detach().numpy()), expected, strict=True):
        assert_allclose(got, tensor.numpy(), atol=1e-11)


def network():
    return nn.Sequential(
        *(nn.Conv2d(2, 5, 3, padding=1, rng=0), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(5, 4, 2, rng=0), nn.Tanh(), nn.AvgPool2d(2, 1)),
    )


IMAGES = RNG.normal(size=(13, 2, 7, 8))


def test_a_network_trains_alike_on_both_paths(target):
    models = network(), network()
    for model, compile in zip(models, (False, True)):
        optimizer = optim.Adam(model.parameters(), 0.01)
        bp.fit(model, IMAGES, np.ones((13, 4, 2, 2)), optimizer, epochs=12, compile=compile)
    for got, expected in zip(*(model.state_dict().values() for model in models)):
        assert_allclose(got, expected, atol=1e-9)


def test_a_network_loads_with_no_instance_and_exports(tmp_path):
    model = network()
    expected = model(IMAGES).data
    bp.save(model, tmp_path / "net.npz")
    assert (bp.load(tmp_path / "net.npz")(IMAGES).data == expected).all()
    bp.export(model, tmp_path / "net.py", IMAGES[:2])
    assert_allclose(runpy.run_path(tmp_path / "net.py")["predict"](IMAGES), expected)
    runtime = pytest.importorskip("onnxruntime")
    bp.export(model, tmp_path / "net.onnx", IMAGES[:2])
    assert_allclose(runtime.InferenceSession(tmp_path / "net.onnx").run(["y"], {"x": IMAGES})[0], expected)


def test_whole_number_pixels_and_float32_weights():
    pixels = RNG.integers(256, size=(2, 2, 7, 8), dtype=np.uint8)
    assert_allclose(network()(pixels).data, network()(pixels.astype(float)).data)
    assert network().astype(np.float32)(pixels.tolist()).dtype == np.float32
    assert_allclose(nn.AvgPool2d(2)(pixels).data, by_loops(nn.AvgPool2d(2), pixels.astype(float)))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: nn.Conv2d(3, 4, 3)(np.ones((2, 1, 8, 8))), r"Conv2d\(3, 4.*\(2, 1, 8, 8\).*in_channels=1"),
        (lambda: nn.Conv2d(3, 4, 3)(np.ones((2, 8, 8, 3))), r"\(2, 8, 8, 3\).*np\.moveaxis"),
        (lambda: nn.Conv2d(1, 4, 3)(np.ones((2, 8, 8))), r"x\[:, None\]"),
        (lambda: nn.Conv2d(1, 4, 3)(np.ones((2, 64))), r"reshape\(-1, 1, height, width\)"),
        (
            lambda: nn.Conv1d(1, 4, 9)(np.ones((2, 1, 8))),
            r"Conv1d.*larger than the image.*\(2, 1, 8\).*padding",
        ),
        (lambda: nn.MaxPool2d(2)(np.ones((2, 3, 1, 1))), r"MaxPool2d\(kernel_size=2\).*2×2"),
        (lambda: nn.Conv2d(3, 4, 3)(np.ones((8, 8, 3))), r"np\.moveaxis\(x, -1, 0\)"),
        (lambda: nn.Conv2d(3, 4, 3)(np.ones((6, 8, 8))), r"x\[:, None\].*in_channels=1"),
        (lambda: nn.Linear(72, 2)(np.ones((5, 2, 6, 6))), r"nn\.Flatten\(\)"),
        (lambda: nn.Linear(72, 2)(np.ones((5, 98))), "98 in all"),
        (lambda: nn.Conv2d(1, 4, 0), "kernel_size"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "groups=2"),
        (lambda: nn.Conv2d(1, 4, 3, 2, "same"), "stride of 1"),
        (lambda: nn.AvgPool2d(2, padding=2), "at most half"),
    ],
)
def test_bad_input_names_the_layer_the_shape_and_the_remedy(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_the_advice_for_pooling_signals_pools_along_their_length():
    with pytest.raises(AttributeError, match=r"MaxPool2d\(\(1, kernel_size\)\)"):
        _ = nn.MaxPool1d
    signals = RNG.normal(size=(2, 3, 8))
    assert_allclose(nn.MaxPool2d((1, 2))(signals).data, signals.reshape(2, 3, 4, 2).max(-1))
