"""plot_histograms shows each layer's own numbers."""

import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp import Value, nn

pyplot = pytest.importorskip("matplotlib.pyplot")
X = np.random.default_rng(0).normal(size=(32, 4))


@pytest.fixture(autouse=True)
def closed_afterwards():
    yield
    pyplot.close("all")


def titles(y):
    return [ax.get_ylabel() for ax in bp.plot_histograms(y).axes[::2]]


def test_the_bars_count_a_layers_activations_and_gradients():
    model = nn.MLP([4, 8, 2], rng=0)
    hidden = model[:2](X)
    loss = (model[2](hidden) ** 2).mean()
    left, right = bp.plot_histograms(loss).axes[:2]
    assert model[0].weight.grad is None
    loss.backward()
    for ax, numbers in ((left, hidden.data), (right, abs(hidden.grad))):
        counts, edges, _ = ax.patches[0].get_data()
        assert counts.sum() > 0.95 * numbers.size
        np.testing.assert_array_equal(counts, np.histogram(numbers, edges)[0])


def test_layers_are_found_however_they_are_written():
    model = nn.Sequential(nn.Embedding(5, 2), nn.Flatten(), nn.Linear(4, 3), nn.GELU(), nn.Linear(3, 1))
    assert titles(model([[0, 1], [2, 4]]).sum()) == ["0: Embedding", "3: GELU", "4: Linear"]
    w = Value(np.eye(4))
    h, _ = bp.scan(lambda h, _: (1 / (1 + np.exp(-(h @ w))), None), X, None, length=20)
    assert len(titles((h @ Value(np.ones(4))).sum())) == 3  # the steps, the state read out, and the output
    scalars = sum(np.tanh(Value(0.5) * sum(np.tanh(Value(w) * 2) for w in X[0])) for _ in range(3))
    assert len(titles(scalars)) == 2


def test_a_modules_name_stands_only_for_its_output():
    class Block(nn.Module):
        def __init__(self):
            self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 4)

        def forward(self, x):
            inner = self.up(x).tanh()
            return x + self.down(inner)

    model = nn.Sequential(Block(), nn.Linear(4, 1))
    assert titles(model(X).sum()) == ["inner, inside\n0: Block", "0: Block", "1: Linear"]
    output, _ = nn.GRU(4, 3)(X[:, None])
    ax = bp.plot_histograms(nn.Linear(3, 1)(output).sum()).axes[-4]
    assert ax.get_ylabel().endswith("GRU") and ax.texts[0].get_text() == f"std {output.data.std():.2g}"


def test_a_deep_network_is_thinned_but_keeps_both_ends():
    shown = titles(nn.MLP([4] * 31, rng=0)(X).sum())
    assert (len(shown), shown[0], shown[-1]) == (12, "1: Tanh", "58: Linear")


@pytest.mark.parametrize(("bias", "note"), [(-100, "100% zero"), (np.nan, "100% not finite")])
def test_dead_and_spoilt_layers_say_so(bias, note):
    model = nn.MLP([4, 8, 1], "relu", rng=0)
    model[0].bias.data += bias
    assert bp.plot_histograms(model(X).sum()).axes[0].texts[0].get_text() == note


def test_a_graph_without_layers_is_refused():
    with bp.no_grad(), pytest.raises(ValueError, match="no_grad"):
        bp.plot_histograms(nn.MLP([4, 8, 1])(X).sum())
