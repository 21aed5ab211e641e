"""Recurrent layers and attention, against loops in plain NumPy and finite differences."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tests.exports.readers import EXPORTS
from tinygrad_bp import Value, nn

close = partial(assert_allclose, rtol=1e-9, atol=1e-11)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def rnn_step(a, b, h, c):
    return np.tanh(a + b), c


def gru_step(a, b, h, c):
    a, b = a.reshape(3, -1), b.reshape(3, -1)
    r, z = sigmoid(a[:2] + b[:2])
    return (1 - z) * np.tanh(a[2] + r * b[2]) + z * h, c


def lstm_step(a, b, h, c):
    i, f, g, o = (a + b).reshape(4, -1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(c), c


def two_layers_both_ways(step, w, x, h, c):
    """One sequence, one step at a time."""
    h, c = h.copy(), c.copy()
    for layer in range(2):
        y = np.zeros((len(x), 2, h.shape[1]))
        for way, (name, times) in enumerate(
            [(f"l{layer}", range(len(x))), (f"l{layer}_reverse", reversed(range(len(x))))]
        ):
            k = 2 * layer + way
            for t in times:
                a = w[f"weight_ih_{name}"] @ x[t] + w[f"bias_ih_{name}"]
                b = w[f"weight_hh_{name}"] @ h[k] + w[f"bias_hh_{name}"]
                h[k], c[k] = step(a, b, h[k], c[k])
                y[t, way] = h[k]
        x = y.reshape(len(x), -1)
    return x, h, c


def assert_slopes(loss, values, compile):
    """The gradient by each Value, along a random direction, is what finite differences give."""
    (bp.jit(loss) if compile else loss)().backward()
    for value in values:
        start, direction, ends = value.data.copy(), normal(*value.shape, seed=9), []
        for step in (1e-6, -1e-6, 0):
            value.data = start + step * direction
            ends.append(loss().item())
        assert_allclose((value.grad * direction).sum(), (ends[0] - ends[1]) / 2e-6, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize(("kind", "step"), [(nn.RNN, rnn_step), (nn.GRU, gru_step), (nn.LSTM, lstm_step)])
def test_a_recurrent_layer_follows_its_equations(kind, step, compile):
    layer = kind(3, 2, 2, batch_first=True, bidirectional=True)
    x, h, c = Value(normal(5, 4, 3)), Value(normal(4, 5, 2, seed=1)), Value(normal(4, 5, 2, seed=2))
    starts = [h, c] if kind is nn.LSTM else [h]

    def run():
        y, state = layer(x, (h, c) if kind is nn.LSTM else h)
        return [y, *state] if kind is nn.LSTM else [y, state]

    results = (bp.jit(run) if compile else run)()
    for n in range(5):
        y, *state = two_layers_both_ways(step, layer.state_dict(), x.data[n], h.data[:, n], c.data[:, n])
        close(results[0].data[n], y)
        for ours, expected in zip(results[1:], state):
            close(ours.data[:, n], expected)
    assert_slopes(lambda: sum(np.sin(y).sum() for y in run()), [x, *starts, *layer.parameters()], compile)


def test_a_relu_rnn_with_weights_of_one_adds_up_its_input_from_zero():
    layer = nn.RNN(1, 1, 1, "relu", False)
    layer.load_state_dict({"weight_ih_l0": [[1]], "weight_hh_l0": [[1]]})
    output, h_n = layer([[1], [2], [-5], [4]])
    assert output.data.tolist() == [[1], [3], [0], [4]] and h_n.data.tolist() == [[4]]


def test_a_sequence_in_two_parts_continues_from_the_state():
    layer, x = nn.LSTM(3, 2, 2), normal(6, 4, 3)
    close(layer(x[2:], layer(x[:2])[1])[0].data, layer(x)[0].data[2:])


def test_dropout_acts_between_layers_and_only_in_training():
    layer, top, x = nn.GRU(3, 2, 2, dropout=1), nn.GRU(2, 2), normal(6, 4, 3)
    top.load_state_dict({name[:-1] + "0": w for name, w in layer.state_dict().items() if name[-1] == "1"})
    close(layer(x)[0].data, top(np.zeros((6, 4, 2)))[0].data)
    assert not np.allclose(layer.eval()(x)[0].data, top(np.zeros((6, 4, 2)))[0].data)


def test_compiled_code_sees_a_weight_that_was_replaced():
    pytest.importorskip("llvmlite")
    layer, x = nn.RNN(3, 2), normal(6, 3)
    compiled = bp.jit(lambda x: layer(x)[0])
    compiled(x)
    layer.weight_hh_l0 = Value(normal(2, 2))
    close(compiled(x).data, layer(x)[0].data)


def attention_by_loops(layer, query, key, value, added):
    """For inputs with the batch first. `added` is (batch, heads, queries, keys)."""
    w, width = layer.state_dict(), layer.head_dim
    parts = zip((query, key, value), np.split(w["in_proj_weight"], 3), np.split(w["in_proj_bias"], 3))
    q, k, v = (x @ weight.T + bias for x, weight, bias in parts)
    mixed, weights = np.zeros_like(q), np.zeros(added.shape)
    for n, head, i in np.ndindex(added.shape[:3]):
        columns = slice(head * width, (head + 1) * width)
        powers = np.exp(k[n, :, columns] @ q[n, i, columns] / np.sqrt(width) + added[n, head, i])
        weights[n, head, i] = powers / (powers.sum() or 1)
        mixed[n, i, columns] = weights[n, head, i] @ v[n, :, columns]
    return mixed @ w["out_proj.weight"].T + w["out_proj.bias"], weights


def test_attention_with_all_its_masks_follows_its_equations_also_where_no_key_is_left(compile):
    layer = nn.MultiheadAttention(6, 2, batch_first=True)
    layer.in_proj_bias.data, layer.out_proj.bias.data = normal(18), normal(6)
    inputs = [Value(normal(3, length, 6, seed=i)) for i, length in enumerate((4, 5, 5))]
    learned, padding = Value(normal(6, 4, 5)), np.array([[0, 0, 0, 1, 1], [1, 1, 0, 0, 0], [1] * 5], bool)
    hidden = padding[:, None, None] | (np.arange(5) > np.arange(4)[:, None])

    def run(padding=padding):
        return layer(*inputs, padding, attn_mask=learned, average_attn_weights=False, is_causal=True)

    added = np.where(hidden, -np.inf, learned.data.reshape(3, 2, 4, 5))
    expected = attention_by_loops(layer, *(x.data for x in inputs), added)
    for ours, theirs in zip((bp.jit(run) if compile else run)(padding), expected):
        close(ours.data, theirs)
    assert_slopes(
        lambda: sum(np.sin(y).sum() for y in run()), [*inputs, learned, *layer.parameters()], compile
    )


def test_attention_takes_the_length_first_or_one_sequence_and_averages_its_heads():
    layer, x = nn.MultiheadAttention(6, 3), normal(2, 4, 6)
    expected, weights = attention_by_loops(layer, x, x, x, np.zeros((2, 3, 4, 4)))
    output, mean = layer(*[x.swapaxes(0, 1)] * 3)
    close(output.data.swapaxes(0, 1), expected)
    close(mean.data, weights.mean(1))
    output, nothing = layer(x[1], x[1], x[1], need_weights=False)
    close(output.data, expected[1])
    assert nothing is None


def test_attentions_dropout_zeroes_weights_and_scales_the_rest():
    layer, x = nn.MultiheadAttention(4, 1, 0.5), normal(20, 4)
    dropped, whole = layer(x, x, x)[1].data, layer.eval()(x, x, x)[1].data
    close(dropped, np.where(dropped, 2 * whole, 0))
    assert 0.4 < (dropped == 0).mean() < 0.6


def test_starting_weights_are_spread_as_in_pytorch_and_follow_rng():
    for weights in nn.LSTM(30, 100).state_dict().values():
        assert 0.095 < abs(weights).max() <= 0.1
    w = nn.MultiheadAttention(100, 4).state_dict()
    assert_allclose([abs(w[name]).max() for name in w], [np.sqrt(6 / 400), 0, 0.1, 0], rtol=0.01)
    x = normal(5, 4)
    assert_array_equal(*(nn.GRU(4, 3, 2, dropout=0.5, rng=1)(x)[0].data for _ in range(2)))
    assert_array_equal(*(nn.MultiheadAttention(4, 2, 0.5, rng=1)(x, x, x)[0].data for _ in range(2)))


X = np.ones((5, 3, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.LSTM(4, 0), "sizes above 0"),
        (lambda: nn.RNN(4, 2, 1, True), "nonlinearity"),
        (lambda: nn.LSTM(4, 2, proj_size=1), "lacks PyTorch's option proj_size"),
        (lambda: nn.GRU(4, 2)(X[:0]), "input of length 0"),
        (lambda: nn.GRU(4, 2, batch_first=True)(X[:, :0]), "input of length 0"),
        (lambda: nn.GRU(3, 2)(X), r"input of shape \(length, batch, 3\)"),
        (lambda: nn.GRU(1, 2)(X[0]), r"x\[..., None\]"),
        (lambda: nn.GRU(4, 2)(X, np.ones((3, 2))), r"hx of shape \(1, 3, 2\)"),
        (lambda: nn.LSTM(4, 2)(X, np.ones((2, 1, 3, 2))), r"pair \(h_0, c_0\) as hx"),
        (lambda: nn.LSTM(4, 2)(X, (np.ones((1, 3, 2)), np.ones((1, 1, 2)))), "c_0 in hx of shape"),
        (lambda: nn.MultiheadAttention(4, 3), "num_heads=3 does not divide"),
        (lambda: nn.MultiheadAttention(4, 2, kdim=3), "lacks PyTorch's option kdim"),
        (lambda: nn.MultiheadAttention(4, 2, 0, True, True), "lacks PyTorch's option add_bias_kv"),
        (lambda: nn.MultiheadAttention(4, 2)(X, X[:0], X[:0]), "key of length 0"),
        (lambda: nn.MultiheadAttention(4, 2)(X, X, X[..., :3]), "value of shape"),
        (lambda: nn.MultiheadAttention(4, 2)(X[:, :1], X, X), "same batch"),
        (
            lambda: nn.MultiheadAttention(4, 2)(X, X, X, np.ones((5, 3))),
            r"key_padding_mask of shape \(3, 5\)",
        ),
        (
            lambda: nn.MultiheadAttention(4, 2)(X, X, X, attn_mask=np.ones((3, 5, 5))),
            r"attn_mask.*\(6, 5, 5\)",
        ),
        (lambda: nn.MultiheadAttention(4, 2)(X, X, X, attn_mask=np.eye(5, dtype=int)), "attn_mask must hold"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        call()


def test_a_state_passed_on_by_a_sequential_is_explained_and_the_remedy_works():
    lstm, head = nn.LSTM(4, 2), nn.Linear(2, 1)
    with pytest.raises(ValueError, match=r"Linear\(2, 1\) was given a tuple"):
        nn.Sequential(lstm, head)(X)
    assert nn.Sequential(lstm, lambda result: result[0], head)(X).shape == (5, 3, 1)


class Reader(nn.Module):
    def __init__(self):
        self.lstm = nn.LSTM(2, 2, batch_first=True, bidirectional=True)
        self.attention = nn.MultiheadAttention(4, 2, 0.5, batch_first=True)

    def forward(self, x):
        h, _ = self.lstm(x)
        return self.attention(h, h, h, x[..., 0] > 0, is_causal=True)[0]


@pytest.mark.parametrize("exported", EXPORTS)
def test_they_export_and_stay_in_float32(exported, tmp_path):
    model, x = Reader().astype(np.float32).eval(), normal(5, 2, 2).astype(np.float32)
    y = exported(model, tmp_path, example=x[:2])(x)
    assert y.dtype == model(x).dtype == np.float32
    assert_allclose(y, model(x).data, atol=1e-6)


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (lambda: nn.RNN(4, 2, 2, "relu", dropout=0.5), 1),
        (lambda: nn.GRU(4, 2, bias=False, batch_first=True), 1),
        (lambda: nn.LSTM(4, 2, bidirectional=True), 1),
        (lambda: nn.MultiheadAttention(4, 2, 0.5), 3),
    ],
)
def test_they_load_without_an_instance(build, inputs, tmp_path):
    layer, x = build().eval(), [normal(5, 3, 4)] * inputs
    bp.save(layer, tmp_path / "layer.npz")
    loaded = bp.load(tmp_path / "layer.npz")
    assert repr(loaded) == repr(layer)
    assert_array_equal(loaded(*x)[0].data, layer(*x)[0].data)


class LanguageModel(nn.Module):
    def __init__(self, letters):
        self.embedding = nn.Embedding(letters, 8)
        self.lstm = nn.LSTM(8, 16, num_layers=2, dropout=0.1, batch_first=True)
        self.head = nn.Linear(16, letters)

    def forward(self, ids):
        output, _ = self.lstm(self.embedding(ids))
        return self.head(output)


def test_an_lstm_language_model_learns_and_repeats_under_a_seed_compiled_or_not():
    pytest.importorskip("llvmlite")
    letters, ids = np.unique(list("hello world. " * 3), return_inverse=True)
    rows = np.lib.stride_tricks.sliding_window_view(ids, 8)

    def train(epochs, **options):
        bp.manual_seed(1)
        model = LanguageModel(len(letters))
        adam = bp.optim.Adam(model.parameters(), 0.03)
        history = bp.fit(model, rows[:, :-1], rows[:, 1:], adam, nn.cross_entropy, epochs=epochs, **options)
        return model, history

    model, history = train(80, batch_size=16, compile=True)
    assert_allclose(train(3, batch_size=16, compile=False)[1].loss, history.loss[:3], rtol=1e-8)
    text = list(ids[:2])
    while len(text) < 19:
        text.append(model([text[-7:]]).data[0, -1].argmax())
    assert "".join(letters[text]) == "hello world. hello "


def test_a_state_is_not_stacked_with_an_output_of_the_same_shape():
    with pytest.raises(ValueError, match="was given a tuple"):
        nn.Sequential(nn.GRU(4, 2), nn.Linear(2, 1))(X[:1])
    with pytest.raises(ValueError, match=r"pick one, as in result\[0\]"):
        Value(1.0) + nn.GRU(4, 2)(X)


def test_a_boolean_mask_that_a_value_made_floats_is_refused_and_the_remedy_works():
    x, attention = np.ones((3, 1, 4)), nn.MultiheadAttention(4, 2)
    mask = Value(~np.tri(3, dtype=bool), requires_grad=False)
    with pytest.raises(ValueError, match="pass mask == 1"):
        attention(x, x, x, attn_mask=mask)
    assert attention(x, x, x, attn_mask=mask == 1)[1].data[0, 0].tolist() == [1, 0, 0]
