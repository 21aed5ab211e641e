"""Deep models are folded and wound into rows until they fit a slide."""

import re

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.viz.draw import models
from tests.viz.rendered import groups, needs_graphviz, texts
from tinygrad_bp import Value, nn

pytestmark = needs_graphviz


def mlp_loss(hidden):
    return nn.mse_loss(nn.MLP([2, *[8] * hidden, 1], rng=0)(np.eye(5, 2)), np.zeros(5))


class Recurrent(nn.Module):
    def __init__(self):
        self.embed, self.cell, self.head = nn.Embedding(5, 6), nn.Linear(6, 6), nn.Linear(6, 5)

    def forward(self, tokens):
        def step(h, x):
            h = np.tanh(self.cell(h) + x)
            return h, h

        return self.head(bp.scan(step, np.zeros((3, 6)), self.embed(tokens))[1])


def recurrent_loss():
    tokens = np.arange(60).reshape(20, 3) % 5
    return Recurrent()(tokens).mean()


def convolutional_loss():
    model = nn.Sequential(
        *(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.GELU(), nn.MaxPool2d(2), nn.Dropout(), nn.Flatten()),
        *(nn.LayerNorm(18), nn.Linear(18, 3)),
    )
    return nn.cross_entropy(model(np.random.default_rng(0).normal(size=(4, 1, 8, 8))), [0, 1, 2, 0])


def titles(y, **options):
    return [lines[0] for _, lines in groups(bp.draw(y, **options).picture("svg"), "node")]


@pytest.mark.parametrize(
    "make",
    [lambda: mlp_loss(3), lambda: mlp_loss(10), lambda: mlp_loss(80), recurrent_loss, convolutional_loss],
)
def test_a_deep_model_fits_a_slide(make):
    svg = bp.draw(make()).picture("svg").decode()
    width, height = map(int, re.search(r'width="(\d+)pt" height="(\d+)pt"', svg).groups())
    card = max(float(n) for n in re.findall(r'font-size="([\d.]+)"', svg)) * 14  # Fonts set every size.
    assert width < 12 * card and height < 6 * card and "left out" not in svg


@pytest.mark.parametrize(
    ("make", "shown"),
    [
        (models.built_in_lstm, {"lstm: LSTM", "16 time steps"}),
        (models.lstm_cell_in_a_loop, {"c_1", "h_1", "15 more time steps", "the same 416 parameters"}),
        (models.lstm_of_plain_values, {"W", "c_1", "h_1", "15 more time steps"}),
        (models.rnn_of_small_matrices, {"4 more time steps"}),
        (models.vae, {"mu: Linear", "logvar: Linear", "z", "mu + exp(0.5 * logvar) * array", "kl"}),
        (models.resnet, {"1.conv1: Conv2d", "1.bn2: BatchNorm2d", "relu_1"}),
        (models.transformer, {"1.attention: MultiheadAttention"}),
    ],
)
def test_a_courses_models_fit_a_slide_and_show_their_structure(make, shown):
    svg = bp.draw(make()).picture("svg")
    width, height = map(int, re.search(rb'width="(\d+)pt" height="(\d+)pt"', svg).groups())
    assert width < 1600 and height < 900  # With room for wider fonts.
    assert shown <= set(texts(svg)) and not any("more steps" in line for line in texts(svg))


def test_a_formula_on_a_card_computes_the_cards_value():
    a, b = Value(np.arange(1.0, 6), name="a"), Value(np.arange(2.0, 7), name="b")
    h = -((a - (b - a)) ** 2) / (a * b) - (a + b)[::-1] * np.exp(-a / b) + (a**b) ** 0.5 / (a / b)
    y = ((1 - (h / b - (a + h))) * -(h - a) / (h * (a - 9)) - (-h) ** 2 / (b**a) ** 2).sum()
    names = {"a": a.data, "b": b.data, "exp": np.exp, "sum": np.sum}
    for _, (name, *lines) in sorted(groups(bp.draw(y, gradients=False).picture("svg"), "node"))[2:]:
        names[name] = eval(" ".join(line for line in lines[:-1] if line != "(5,)"), dict(names))
    assert len(names) < 12 and names["y"] == pytest.approx(y.item())


def test_a_small_model_stays_open_and_any_can_be_opened():
    assert "0.weight" in titles(mlp_loss(1))
    assert "0.weight" not in titles(mlp_loss(10)) and "20.weight" in titles(mlp_loss(10), depth=None)


def test_each_layer_is_one_box():
    kinds = ["Conv2d", "BatchNorm2d", "GELU", "MaxPool2d", "Dropout", "Flatten", "LayerNorm", "Linear"]
    layers = [f"{n}: {kind}" for n, kind in enumerate(kinds)]
    assert sorted(titles(convolutional_loss())) == [*layers, "cross_entropy", "data", "target"]


def test_a_loop_shows_its_first_round_and_folds_the_rest():
    assert {"embed: Embedding", "cell: Linear", "19 more time steps", "head: Linear"} <= set(
        titles(recurrent_loss())
    )
    assert "79 more × Linear, Tanh" in titles(mlp_loss(80))


def test_rows_run_downwards_and_every_arrow_still_points_along_the_computation():
    drawing = bp.draw(mlp_loss(10))
    title_of = {key: lines[0] for key, lines in groups(drawing.picture("svg"), "node")}
    layer_of = {key: int(title.split(":")[0]) for key, title in title_of.items() if ":" in title}
    edges = re.findall(r"(\w+) -> (\w+) \[(.*)", drawing.source)
    arrows = [(b, a) if "dir=back" in look else (a, b) for a, b, look in edges if {a, b} <= set(layer_of)]
    assert [(layer_of[a], layer_of[b]) for a, b in arrows] == [(n, n + 1) for n in range(20)]
    heights = dict(re.findall(r"^node (\w+) \S+ (\S+)", drawing.pipe(format="plain").decode(), re.MULTILINE))
    assert float(heights[arrows[0][0]]) > float(heights[arrows[10][0]]) > float(heights[arrows[-1][1]])


def test_a_fault_in_a_folded_loop_is_marked_on_it():
    h, w = Value(np.ones(5)), Value(np.full(5, 1e10))
    with np.errstate(over="ignore"):
        for _ in range(100):
            h = h * w + 1
    cards = [lines for _, lines in groups(bp.draw(h.sum()).picture("svg"), "node")]
    assert ["inf begins here", "99 more time steps"] in [lines[:2] for lines in cards]


def test_a_deep_network_of_plain_values_folds_with_its_weights():
    h = np.ones((5, 5))
    for w in [Value(np.eye(5)) for _ in range(40)]:
        h = np.tanh(h @ w)
    shown = titles(h.sum())
    assert "39 more steps" in shown and len(shown) < 8


def test_the_layers_inside_a_nested_module_are_shown_if_they_fit():
    model = nn.Sequential(Recurrent(), nn.LayerNorm(5), nn.Linear(5, 5))
    shown = titles(model(np.zeros((20, 3), int)).mean())
    assert {"0.cell: Linear", "19 more time steps", "1: LayerNorm"} <= set(shown)


@pytest.mark.parametrize("x", [models.numbers(5, 2, 8), np.zeros((5, 2, 8))])
def test_a_folded_layer_shows_the_data_that_it_wrapped_once_each(x):
    def cards(output):
        return titles(output[0].sum(), depth=0).count("data")

    gru, attention = nn.GRU(8, 3), nn.MultiheadAttention(8, 2)
    assert cards(gru(x)) == cards(attention(x, x, x)) == 1
    assert cards(attention(x, x + 1, x + 1)) == 2
    assert cards(gru(Value(x))) == 0
