"""Normalisation, Embedding, Flatten and ReLU's kin: their definitions, and what the engine gives them."""

import math
import re
import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tinygrad_bp import Value, nn

LAYERS = {
    "BatchNorm1d": (lambda: nn.BatchNorm1d(3), (3,)),
    "BatchNorm1d of sequences": (lambda: nn.BatchNorm1d(3, momentum=None), (3, 2)),
    "BatchNorm2d": (lambda: nn.BatchNorm2d(2), (2, 3, 2)),
    "LayerNorm": (lambda: nn.LayerNorm((2, 3)), (2, 2, 3)),
    "Embedding": (lambda: nn.Embedding(5, 3, rng=0), (2,)),
    "Flatten": (nn.Flatten, (2, 3)),
    "LeakyReLU": (lambda: nn.LeakyReLU(0.2), (3,)),
    "GELU": (nn.GELU, (3,)),
    "GELU by tanh": (lambda: nn.GELU("tanh"), (3,)),
    "SiLU": (nn.SiLU, (3,)),
}


@pytest.fixture(params=LAYERS)
def case(request):
    """A layer that has seen a batch and whose weights have moved, and an input for it."""
    build, shape = LAYERS[request.param]
    layer, rng = build(), np.random.default_rng(0)
    x = rng.integers(5, size=(4, *shape)) if request.param == "Embedding" else rng.normal(size=(4, *shape))
    for parameter in layer.parameters():
        parameter.data += rng.normal(size=parameter.shape)
    layer(x)
    return layer, x


class TestEveryLayer:
    def test_gradients_match_finite_differences(self, case):
        layer, x = case
        x = x if x.dtype.kind == "i" else Value(x)
        wanted = [*layer.parameters(), x] if isinstance(x, Value) else layer.parameters()
        np.sin(layer(x)).sum().backward()
        for value in wanted:
            for index in np.ndindex(value.shape):
                value.data[index] += 1e-6
                above = np.sin(layer(x)).sum().item()
                value.data[index] -= 2e-6
                below = np.sin(layer(x)).sum().item()
                value.data[index] += 1e-6
                assert value.grad[index] == pytest.approx((above - below) / 2e-6, abs=1e-6)

    @pytest.mark.parametrize("training", [True, False])
    def test_it_passes_gradcheck(self, case, training):
        layer, x = case
        before = layer.train(training).state_dict()
        assert (
            bp.gradcheck(lambda *_: layer(x), *layer.parameters())
            if x.dtype.kind == "i"
            else bp.gradcheck(layer, x)
        )
        np.testing.assert_equal(layer.state_dict(), before)

    def test_it_draws_as_one_node(self, case, tmp_path):
        layer, x = case

        def arrows(layer):
            bp.draw(nn.Sequential(layer, nn.Tanh())(x).sum(), tmp_path / "graph.dot", depth=1)
            return len(set(re.findall(r"\w+ -> \w+", (tmp_path / "graph.dot").read_text("utf-8"))))

        pytest.importorskip("graphviz")
        x = x if x.dtype.kind == "i" else Value(x)
        assert 0 < arrows(layer) <= arrows(nn.ReLU())

    def test_it_loads_with_no_instance(self, case, tmp_path):
        layer, x = case
        bp.save(layer, tmp_path / "layer.npz")
        loaded = bp.load(tmp_path / "layer.npz")
        assert_array_equal(loaded(x).data, layer(x).data)
        assert_array_equal(loaded.eval()(x).data, layer.eval()(x).data)

    def test_it_exports_to_python_in_evaluation_mode(self, case, tmp_path):
        layer, x = case
        bp.export(layer, tmp_path / "layer.py", x)
        predict = runpy.run_path(str(tmp_path / "layer.py"))["predict"]
        assert_allclose(predict(x[:3]), layer.eval()(x[:3]).data, atol=1e-12)

    def test_it_exports_to_onnx_in_evaluation_mode(self, case, tmp_path):
        pytest.importorskip("onnx")
        layer, x = case
        bp.export(layer, tmp_path / "layer.onnx", x)
        session = pytest.importorskip("onnxruntime").InferenceSession(str(tmp_path / "layer.onnx"))
        (given,) = session.get_inputs()
        (output,) = session.run(None, {given.name: x[:3].astype(int if "int" in given.type else float)})
        assert_allclose(output, layer.eval()(x[:3]).data, atol=1e-7)

    def test_float32_stays_float32(self, case):
        layer, x = case
        assert layer.astype(np.float32)(x if layer.parameters() else x.astype(np.float32)).dtype == np.float32
        assert {array.dtype.name for array in layer.state_dict().values()} <= {"float32"}


@pytest.mark.parametrize(
    ("layer", "formula"),
    [
        (nn.LeakyReLU(0.2), lambda x: max(x, 0.2 * x)),
        (nn.SiLU(), lambda x: x / (1 + math.exp(-x))),
        (nn.GELU(), lambda x: x * math.erfc(-x / math.sqrt(2)) / 2),
    ],
)
def test_an_activation_follows_its_formula(layer, formula):
    points = [-30, -2, -0.1, 0, 0.5, 3, 30]
    assert_allclose(layer(points).data, list(map(formula, points)), rtol=1e-12)


def test_batch_normalisation_uses_the_batch_in_training_and_the_averages_afterwards():
    layer, x = nn.BatchNorm2d(2), np.random.default_rng(0).normal(1e6, 3, (4, 2, 3, 5))
    trained, evaluated = layer(x).data, layer.eval()(x[:1]).data
    for c in range(2):
        assert_allclose(trained[:, c], (x[:, c] - x[:, c].mean()) / np.sqrt(x[:, c].var() + 1e-5), atol=1e-8)
        mean, variance = 0.1 * x[:, c].mean(), 0.9 + 0.1 * x[:, c].var(ddof=1)
        assert_allclose(evaluated[0, c], (x[0, c] - mean) / np.sqrt(variance + 1e-5))
    assert layer.num_batches_tracked.item() == 1


def test_batch_normalisation_keeps_its_weight_when_its_bias_is_removed():
    layer = nn.BatchNorm1d(1, eps=0)
    layer.weight.data, layer.bias = [3], None
    assert_allclose(layer([[10], [30]]).data, [[-3], [3]])


def test_layer_normalisation_treats_each_sample_apart():
    x = np.random.default_rng(0).normal(5, 3, (4, 3))
    assert_allclose(nn.LayerNorm(3)(x).data, [(row - row.mean()) / np.sqrt(row.var() + 1e-5) for row in x])


@pytest.mark.parametrize("form", [list, np.uint8, np.float32, Value])
def test_an_embedding_takes_whole_numbers_in_any_form(form):
    layer = nn.Embedding(300, 2, padding_idx=0, rng=0)
    output = layer(form([0, 255, 3, 3]))
    output.sum().backward()
    assert_array_equal(output.data, [[0, 0], *layer.weight.data[[255, 3, 3]]])
    assert_array_equal(layer.weight.grad[[0, 1, 3, 255], 0], [0, 0, 2, 1])


@pytest.mark.parametrize("token", [5, -1, 1.5, np.nan])
def test_a_token_out_of_range_is_named(token, compile):
    layer = nn.Embedding(5, 2)
    call = bp.jit(layer) if compile else layer
    with pytest.raises(
        ValueError, match=rf"Embedding\(5, 2\).*0 to 4.*\(1, 2\) holds {token}.*num_embeddings"
    ):
        call(np.array([[0, token]]))


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nn.BatchNorm1d(3), (1, 3), r"BatchNorm1d\(3\).*\(1, 3\).*model.eval\(\)"),
        (nn.BatchNorm1d(3), (4, 2), r"BatchNorm1d\(3\).*\(4, 2\).*number of channels"),
        (nn.BatchNorm1d(3), (4, 3, 2, 2), r"BatchNorm1d\(3\).*\(4, 3, 2, 2\).*BatchNorm2d"),
        (nn.BatchNorm2d(3), (4, 8, 8, 3), r"BatchNorm2d\(3\).*\(4, 8, 8, 3\).*moveaxis"),
        (nn.LayerNorm(3), (4, 1), r"LayerNorm\(3\).*\(4, 1\).*last axes"),
        (nn.Flatten(), (4,), r"Flatten\(\).*\(4,\).*batch"),
    ],
)
def test_a_wrong_shape_is_explained_and_changes_nothing(layer, shape, message):
    before = layer.state_dict()
    with pytest.raises(ValueError, match=message):
        layer(np.ones(shape))
    np.testing.assert_equal(layer.state_dict(), before)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.BatchNorm1d(0),
        lambda: nn.BatchNorm2d(3, momentum=2),
        lambda: nn.LayerNorm(()),
        lambda: nn.LayerNorm(3, -1),
        lambda: nn.Embedding(3, 2.5),
        lambda: nn.Embedding(3, 2, padding_idx=3),
        lambda: nn.GELU(True),
        lambda: nn.LeakyReLU("steep"),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(ValueError, match=r"needs|must be"):
        build()


@pytest.mark.parametrize("token", [5, -1, 1.5])
def test_an_exported_embedding_refuses_unknown_ids_too(token, tmp_path):
    bp.export(nn.Embedding(5, 2), tmp_path / "layer.py", [[0, 1], [2, 3]])
    with pytest.raises(IndexError):
        runpy.run_path(str(tmp_path / "layer.py"))["predict"]([[0, token]])


def test_batch_norm_that_stops_tracking_still_evaluates_by_its_averages():
    layer = nn.BatchNorm1d(1, eps=0)
    layer.running_mean.data, layer.running_var.data, layer.track_running_stats = [10], [4], False
    assert layer([[12], [16]]).data.tolist() == [[-1], [1]]
    assert layer.eval()([[12], [16]]).data.tolist() == [[1], [3]]
