"""Large layers are recorded as one node, and compile once hot. Nothing else about them may differ."""

import copy
import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp import Value, nn
from tinygrad_bp.autograd.base.mode import set_mode
from tinygrad_bp.compiler import hot, machine

CALLS = hot.COLD_CALLS + 2
LAYERS = {
    "convolution": (lambda: nn.Conv2d(4, 6, 3, padding=1, rng=0), (8, 4, 12, 12)),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, 2, dilation=2, groups=2, bias=False, rng=0), (8, 4, 17, 15)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 4, 2, 1, groups=2, rng=0), (8, 4, 7, 7)),
    "signal": (lambda: nn.Conv1d(3, 5, 7, rng=0), (9, 3, 200)),
    "max pool": (lambda: nn.MaxPool2d(3, 2, 1), (8, 6, 20, 20)),
    "one image": (lambda: nn.AvgPool2d(2), (6, 80, 80)),
    "batch norm": (lambda: nn.BatchNorm2d(6), (8, 6, 27, 27)),
    "running averages": (lambda: nn.BatchNorm1d(60).eval(), (600, 60)),
    "layer norm": (lambda: nn.LayerNorm(60), (20, 30, 60)),
    "GELU": (nn.GELU, (200, 170)),
    "LSTM": (lambda: nn.LSTM(5, 32, rng=0), (9, 30, 5)),
    "GRU": (lambda: nn.GRU(5, 40, bias=False, bidirectional=True, rng=0), (9, 31, 5)),
}


def numbers(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def loss_of(result):
    """It depends on every output, each element in its own way."""
    if isinstance(result, tuple):
        return sum(map(loss_of, result))
    return (result * numbers(result.shape, 1)).sum()


def step(layer, x):
    """The loss, the gradients and the layer's state, end to end."""
    layer.zero_grad()
    x = Value(x)
    loss = loss_of(layer(x))
    loss.backward()
    arrays = [loss.data, x.grad, *(p.grad for p in layer.parameters()), *layer.state_dict().values()]
    return np.concatenate(arrays, axis=None)


def small_network():
    bp.manual_seed(0)
    layers = nn.Conv2d(2, 16, 3, padding=1), nn.BatchNorm2d(16), nn.GELU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 64, 3))


IMAGES, LABELS = numbers((8, 2, 16, 16)), np.arange(8) % 3


@pytest.mark.parametrize("name", LAYERS)
def test_a_fused_layer_equals_its_ops_cold_and_hot(name):
    build, shape = LAYERS[name]
    layer, plain = build(), build()
    for seed in range(CALLS):
        with set_mode(fuses_layers=False):
            expected = step(plain, numbers(shape, seed))
        np.testing.assert_allclose(step(layer, numbers(shape, seed)), expected, rtol=1e-9, atol=1e-10)


def test_a_hot_layer_runs_machine_code_and_a_cold_one_does_not():
    pytest.importorskip("llvmlite")
    layer, x = nn.LayerNorm(61), numbers((700, 61))
    uses = []
    for _ in range(CALLS):
        layer(x)
        uses.append(sum(machine.compiled.cache_info()[:2]))
    assert np.diff(uses).tolist() == [0] * (hot.COLD_CALLS - 1) + [1, 0]


def test_a_seeded_run_repeats_bit_for_bit_whatever_ran_before():
    def train():
        model = small_network()
        optimizer = bp.optim.AdamW(model.parameters())
        for _ in range(CALLS + 1):
            optimizer.zero_grad()
            nn.cross_entropy(model(IMAGES), LABELS).backward()
            optimizer.step()
        return np.concatenate([p.data for p in model.parameters()], axis=None)

    assert np.array_equal(train(), train())


@pytest.mark.parametrize("calls", [1, CALLS])
def test_drawings_and_findings_show_the_ops_of_a_fused_layer(calls, tmp_path):
    def described(fuses):
        model = small_network()
        model[0].weight.data[3, 0, 0, 0] = np.nan
        with set_mode(fuses_layers=fuses):
            for _ in range(calls):
                loss = nn.cross_entropy(model(IMAGES), LABELS)
        bp.draw(loss, tmp_path / "graph.dot", depth=None, gradients=False)
        return str(bp.diagnose(loss, model)), (tmp_path / "graph.dot").read_text(encoding="utf-8")

    assert described(True) == described(False)


def test_a_graph_that_was_diagnosed_after_an_update_keeps_its_gradients():
    layer, x = LAYERS["LSTM"][0](), Value(numbers((9, 30, 5)))
    loss = loss_of(layer(x))
    loss.backward()
    before = [x.grad.copy(), layer.weight_hh_l0.grad.copy()]
    layer.weight_hh_l0.data *= 2
    bp.diagnose(loss)
    x.grad = layer.weight_hh_l0.grad = None
    loss.backward()
    np.testing.assert_allclose(x.grad, before[0], atol=1e-12)
    np.testing.assert_allclose(layer.weight_hh_l0.grad, before[1], atol=1e-12)


def test_a_zero_gradient_stops_a_nan_in_a_hot_layer():
    layer, x = nn.LayerNorm(60), numbers((600, 60))
    x[0, 0] = np.nan
    for _ in range(CALLS):
        value = Value(x)
        loss_of(layer(value)[1:]).backward()
        assert np.isfinite(value.grad).all() and value.grad[1:].any()


def test_a_large_convolution_takes_memory_for_its_output_and_not_its_windows():
    layer, x = nn.Conv2d(4, 1, 9, rng=0).astype(np.float32), numbers((200, 4, 40, 40)).astype(np.float32)
    windows = 200 * 4 * 32 * 32 * 81 * 4  # bytes
    tracemalloc.start()
    y = layer(x)
    y.sum().backward()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < windows / 4
    np.testing.assert_allclose(y.data[-1], layer(x[-1:]).data[0], atol=1e-5)
    np.testing.assert_allclose(layer.weight.grad[0, :, 0, 0], x[:, :, :32, :32].sum((0, 2, 3)), atol=0.05)


def test_a_hot_model_and_its_graph_can_be_pickled_copied_and_freed():
    model = small_network()
    for _ in range(CALLS):
        x = Value(IMAGES)
        loss = nn.cross_entropy(model(x), LABELS)
    twins = [pickle.loads(pickle.dumps((x, loss))), copy.deepcopy((x, loss))]
    loss.backward()
    for twin_x, twin_loss in twins:
        twin_loss.backward()
        np.testing.assert_allclose(twin_x.grad, x.grad, atol=1e-12)
    layer = weakref.ref(model[0])
    del model, loss, x
    gc.collect()
    assert layer() is None
