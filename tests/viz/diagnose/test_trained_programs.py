"""After some steps of training, diagnose names a program's one mistake, and nothing in a correct program."""

import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp import Value, nn, optim

N = 12
RNG = np.random.default_rng(0)
X, STEPS, TEXT = RNG.normal(size=(N, 4)), RNG.normal(size=(N, 6, 4)), RNG.integers(7, size=(N, 6))
Y, LABELS, YES = 2 * np.sin(2 * X[:, 0]) + X[:, 1], X[:, :3].argmax(1), 1.0 * (X[:, 0] * X[:, 1] > 0)
ROWS, ONE_HOT = np.arange(N), np.eye(3)[LABELS]
CAUSAL = np.tri(5, dtype=bool)


class Net(nn.Module):
    def __init__(self, function, *layers):
        self.function, self.layers = function, layers

    def forward(self, x):
        return self.function(x, *self.layers)


def mlp(outputs, *after):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs), *after)


def linear(*sizes):
    return nn.Sequential(*map(nn.Linear, sizes, sizes[1:]))


def weights(*shape):
    return Value(np.random.default_rng(1).normal(size=shape) / 2)


def kinds(*args):
    return [finding.kind for finding in bp.diagnose(*args)]


def step(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def regression(model, x=X, y=Y):
    return model, lambda: nn.mse_loss(model(x), y)


def scored(outputs, loss):
    model = mlp(outputs)
    return model, lambda: loss(model(X))


def language_model(mix, layer, width=8, x=TEXT[:, :-1], y=TEXT[:, 1:], embed=None):
    layers = embed or nn.Embedding(7, 8), layer, nn.Linear(width, 7)
    model = Net(lambda x, embed, layer, out: out(mix(layer, embed(x))), *layers)
    return model, lambda: nn.cross_entropy(model(x).reshape(-1, 7), y.ravel())


def transformer(is_causal, **data):
    layer = nn.MultiheadAttention(8, 2, batch_first=True)
    return language_model(lambda layer, h: h + layer(h, h, h, is_causal=is_causal)[0], layer, **data)


def attention(weigh):
    return language_model(lambda key, h: h + weigh(h @ key(h).mT / 8) @ h, nn.Linear(8, 8))


def slot_attention(x, key, out):
    shares = bp.softmax(key(x[:, :2]) @ key(x).mT, axis=1)
    return out((shares @ x / shares.sum(-1, keepdims=True))[:, 0].tanh())


def frozen_backbone():
    backbone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout())
    for p in backbone.parameters():
        p.requires_grad = False
    return regression(nn.Sequential(backbone, nn.Linear(4, 1)).eval())


def recurrent(read, **options):
    model = Net(lambda x, rnn, out: out(read(rnn(x)[0])), nn.GRU(4, 5, **options), nn.Linear(5, 1))
    return regression(model, STEPS)


def forecaster(**options):
    layers = nn.RNN(4, 3, batch_first=True, **options), nn.Linear(6 if options else 3, 4)
    return regression(Net(lambda x, rnn, out: out(rnn(x)[0]), *layers), STEPS[:, :-1], STEPS[:, 1:])


def scalar_network(squash):
    def predict(x, *units):
        return sum(v * squash(w * x + b) for w, b, v in units)

    model = Net(predict, *([Value(w) for w in row] for row in weights(3, 3).data))
    return model, lambda: sum((model(x) - y) ** 2 for x, y in zip(X[:4, 0], Y)) / 4


def log_density(z):
    return (-0.5 * ((Y - z[:, 0]) / z[:, 1].exp()) ** 2 - z[:, 1]).mean()


def yes_or_no(p):
    return (YES * np.log(p + 1e-9) + (1 - YES) * np.log(1 - p + 1e-9)).mean()


MISTAKES = {
    "linear": [
        lambda: regression(linear(4, 8, 8, 1)),
        lambda: regression(linear(4, 3, 1)),
        lambda: regression(Net(lambda x, a, b: x @ a @ b, weights(4, 8), weights(8))),
        lambda: regression(nn.Sequential(*linear(4, 8, 8), nn.ReLU(), nn.Linear(8, 1))),
        lambda: regression(
            nn.Sequential(nn.Conv1d(6, 4, 2), nn.Flatten(), nn.Dropout(), linear(12, 1)), STEPS
        ),
        lambda: scalar_network(lambda z: z),
        lambda: regression(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))),
    ],
    "sign": [
        lambda: scored(3, lambda z: bp.log_softmax(z)[ROWS, LABELS].mean()),
        lambda: scored(3, lambda z: (ONE_HOT * np.log(z.exp() / z.exp().sum(1, keepdims=True))).sum()),
        lambda: scored(3, lambda z: (z[ROWS, LABELS] - bp.logsumexp(z, 1)).mean()),
        lambda: scored(3, lambda z: -nn.cross_entropy(z, LABELS)),
        lambda: scored(1, lambda z: yes_or_no(z[:, 0].sigmoid())),
        lambda: scored(2, log_density),
    ],
    "no minimum": [
        lambda: scored(3, lambda z: -z[ROWS, LABELS].mean()),
        lambda: scored(1, lambda z: (z[:, 0] - Y).mean()),
    ],
    "scale": [lambda: regression(mlp(1), y=1000 * Y)],
    "dropout": [lambda: regression(nn.Sequential(nn.Dropout(0.9), mlp(1)))],
    "new weights": [
        lambda: regression(Net(lambda x, first: nn.Linear(8, 1)(first(x).tanh()), nn.Linear(4, 8))),
        lambda: regression(Net(lambda x, last: last((x @ weights(4, 8)).tanh()), nn.Linear(8, 1))),
        lambda: regression(Net(lambda x, last: last(nn.Embedding(7, 8)(x)), nn.Linear(8, 1)), TEXT[:, 0]),
        lambda: scored(8, lambda h: nn.mse_loss(nn.Linear(8, 1)(h.tanh()), Y)),
    ],
    "output activation": [
        lambda: regression(mlp(1, nn.ReLU())),
        lambda: regression(mlp(1, nn.Sigmoid()), y=100 + 50 * Y),
        lambda: regression(mlp(1, nn.Dropout())),
        lambda: regression(mlp(1, lambda z: 2 * z.sigmoid() - 1)),
        lambda: scored(1, lambda z: ((Y - np.tanh(z).ravel()) ** 2).mean()),
        lambda: scored(1, lambda z: nn.mae_loss(1 / (1 + np.exp(-z)), Y)),
        lambda: scored(3, lambda z: nn.cross_entropy(z.relu(), LABELS)),
    ],
    "reshape": [
        lambda: scored(3, lambda z: nn.mse_loss(z.reshape(3, N), ONE_HOT.T)),
        lambda: recurrent(lambda h: h.reshape(6, N, 5)[-1], batch_first=True),
    ],
    "batch axis": [
        lambda: recurrent(lambda h: h[:, -1]),
        lambda: language_model(lambda rnn, h: rnn(h)[0], nn.RNN(8, 8)),
    ],
    "leak": [
        lambda: transformer(False),
        lambda: transformer(False, x=np.eye(7)[TEXT[:, :-1]], embed=nn.Linear(7, 8)),
        lambda: transformer(False, x=TEXT[0, :-1], y=TEXT[0, 1:]),
        lambda: transformer(True, x=TEXT, y=TEXT),
        lambda: language_model(lambda conv, h: conv(h.mT).mT.relu(), nn.Conv1d(8, 8, 3, padding=1)),
        lambda: language_model(
            lambda rnn, h: rnn(h)[0], nn.LSTM(8, 4, bidirectional=True), x=TEXT.T[:-1], y=TEXT.T[1:]
        ),
        lambda: forecaster(bidirectional=True),
    ],
    "axis": [lambda: attention(lambda s: bp.softmax(np.where(CAUSAL, s, -np.inf), axis=1))],
    "mask": [lambda: attention(lambda s: bp.softmax(s * CAUSAL))],
    "step function": [lambda: regression(mlp(1, np.round))],
    "evaluation mode": [
        lambda: regression(nn.Sequential(nn.Dropout(), mlp(1)).eval()),
        lambda: regression(nn.Sequential(nn.BatchNorm1d(4), mlp(1)).eval()),
    ],
    None: [
        lambda: regression(linear(4, 1)),
        lambda: regression(linear(4, 2, 4), y=X),
        lambda: regression(nn.Sequential(*linear(4, 2, 8), nn.ReLU(), nn.Linear(8, 1))),
        lambda: regression(mlp(1, nn.Sigmoid()), y=YES + 0.02 * X[:, 3]),
        lambda: regression(
            nn.Sequential(nn.Embedding(7, 2), *linear(2, 8, 8), nn.Tanh(), linear(8, 1)), TEXT[:, 0]
        ),
        lambda: regression(nn.Sequential(nn.Linear(4, 8), lambda h: h * (h > 0), nn.Linear(8, 1))),
        lambda: scalar_network(np.tanh),
        lambda: scored(1, lambda z: z[:6].mean() - z[6:].mean()),
        lambda: scored(2, lambda z: -log_density(z) - 9),
        lambda: scored(3, lambda z: (bp.softmax(z) * bp.log_softmax(z)).sum()),
        lambda: scored(3, lambda z: -(bp.log_softmax(z)[ROWS, LABELS] * -(1 + ROWS)).mean()),
        lambda: scored(1, lambda z: np.log(1 - z.sigmoid()).mean()),
        lambda: scored(3, lambda z: -(z**2).mean()),
        lambda: recurrent(lambda h: h[:, -1], batch_first=True),
        lambda: transformer(True),
        lambda: transformer(False, x=TEXT, y=TEXT),
        lambda: transformer(False, x=TEXT, y=TEXT[:, ::-1]),
        forecaster,
        frozen_backbone,
        lambda: attention(lambda s: bp.softmax(np.where(CAUSAL, s, -np.inf))),
        lambda: regression(Net(slot_attention, nn.Linear(4, 4), nn.Linear(4, 1)), STEPS),
        lambda: regression(mlp(1, lambda z: 10 * z.sigmoid() - 5)),
        lambda: scored(3, lambda z: -(bp.log_softmax(z)[ROWS, LABELS] * -YES).mean()),
        lambda: scored(3, lambda z: (YES * bp.log_softmax(z)[ROWS, LABELS]).mean()),
    ],
}


@pytest.mark.parametrize(("kind", "build"), [(kind, x) for kind, builds in MISTAKES.items() for x in builds])
def test_the_mistake_is_the_only_finding(kind, build):
    model, loss_of = build()
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    for _ in range(6):
        step(loss := loss_of(), optimizer)
    assert kinds(loss, model, optimizer) == ([kind] if kind else [])


def by_hand(update):
    def run(loss, optimizer):
        for p in optimizer.params:
            p.grad = np.zeros(p.shape)
        loss.backward()
        for p in optimizer.params:
            update(p)

    return run


def in_place(p):
    p.data[...] -= 0.01 * p.grad


def in_turn(*names):
    return lambda loss, optimizer: [getattr(loss if x == "backward" else optimizer, x)() for x in names]


@pytest.mark.parametrize(
    ("loop", "found"),
    [
        (in_turn("zero_grad", "backward"), ["no step"]),
        (in_turn("backward", "zero_grad", "step"), ["no step"]),
        (by_hand(lambda p: p - 0.01 * p.grad), ["no step"]),
        (in_turn("zero_grad", "step"), ["no backward"]),
        (in_turn("backward", "step"), ["leftover"]),
        (in_turn("backward", "step", "zero_grad"), []),
        (in_turn("backward"), []),
        (by_hand(in_place), []),
    ],
)
def test_the_order_of_a_loop_is_recorded(loop, found):
    model, loss_of = regression(mlp(1))
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    for _ in range(6):
        loop(loss := loss_of(), optimizer)
    assert kinds(loss, model, optimizer) == kinds(loss_of()) == found


@pytest.mark.parametrize("loop", [in_turn("zero_grad", "backward"), in_turn("backward", "step")])
@pytest.mark.parametrize("by_fit", [False, True])
def test_a_slip_is_forgotten_after_compiled_training(loop, by_fit):
    pytest.importorskip("llvmlite")
    model, loss_of = regression(nn.Linear(4, 1))
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    for _ in range(6):
        loop(loss_of(), optimizer)
    if by_fit:
        bp.fit(model, X, Y, optimizer, epochs=3, compile=True)
    else:
        bp.jit(lambda: step(loss_of(), optimizer))()
    assert kinds(loss_of(), model, optimizer) == []


def test_weight_decay_is_reported_without_the_layers_that_it_has_emptied():
    model, loss_of = regression(nn.MLP([4, 16, 16, 1], "relu"))
    optimizer = optim.SGD(model.parameters(), lr=0.05, weight_decay=10)
    for _ in range(20):
        step(loss := loss_of(), optimizer)
    assert kinds(loss, model, optimizer) == ["weight decay"]


def test_evaluation_mode_is_a_mistake_only_for_a_loss_that_is_trained_on():
    model, loss_of = regression(nn.Sequential(nn.Dropout(), mlp(1)))
    optimizer = optim.Adam(model.parameters())
    bp.fit(model, X, Y, optimizer, epochs=1, compile=False)
    loss = loss_of()
    assert kinds(loss, model, optimizer) == []
    loss.backward()
    assert kinds(loss, model, optimizer) == ["evaluation mode"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("rule", "lr", "steps", "activation"),
    [
        (optim.SGD, 2, 3, "relu"),
        (optim.SGD, 2, 12, "relu"),
        (optim.Adam, 2, 2, "relu"),
        (optim.SGD, 0.4, 12, "tanh"),
    ],
)
def test_a_rate_that_has_ruined_the_weights_comes_first_with_a_rate_that_works(rule, lr, steps, activation):
    def report_after(steps, lr):
        model, loss_of = regression(nn.MLP([4, 16, 1], activation, rng=0))
        optimizer = rule(model.parameters(), lr=lr)
        for _ in range(steps):
            step(loss_of(), optimizer)
        return bp.diagnose(loss_of(), model, optimizer)

    first, *others = report_after(steps, lr)
    assert first.kind == "diverged"
    assert all(finding.kind in ("nan", "inf") for finding in others)
    advised = float(first.remedy.split("lr=")[1].split()[0])
    assert advised >= 0.02 and not report_after(20, advised)


def test_a_bad_start_is_not_blamed_on_the_rate():
    model, loss_of = regression(mlp(1))
    model[2].weight.data *= 1000
    step(loss_of(), optimizer := optim.Adam(model.parameters()))
    assert kinds(loss_of(), model, optimizer) == ["high loss"]


def test_the_remedy_for_the_high_loss_of_tied_embeddings_works():
    model = Net(lambda x, embed, norm: norm(embed(x)) @ embed.weight.T, nn.Embedding(7, 16), nn.LayerNorm(16))

    def report():
        return bp.diagnose(nn.cross_entropy(model(TEXT[:, :-1]).reshape(-1, 7), TEXT[:, 1:].ravel()))

    (finding,) = report()
    assert finding.kind == "high loss" and "tied to the embedding layers.0.weight" in finding.remedy
    model.layers[0].weight.data *= 0.02
    assert not report()


def test_raw_inputs_are_found_though_the_model_fits_them():
    model = nn.MLP([4, 8, 1], "relu")
    assert kinds(nn.mse_loss(model(200 * X), model(200 * X).data + 0.1)) == ["scale"]


def test_heads_may_take_turns():
    body, *heads = model = nn.Sequential(mlp(4, nn.Tanh()), nn.Linear(4, 1), nn.Linear(4, 1))
    optimizer = optim.Adam(model.parameters())
    for turn in range(4):
        step(loss := nn.mse_loss(heads[turn % 2](body(X)), Y), optimizer)
        assert not turn or kinds(loss, model, optimizer) == []


def test_a_likelihood_may_be_maximised_by_hand():
    w = Value(np.zeros(4))
    for _ in range(20):
        w.grad = None
        (likelihood := -((X @ w - X[:, 0]) ** 2).mean()).backward()
        w.data += 0.1 * w.grad
    assert kinds(likelihood) == []


def test_a_nan_in_the_data_is_not_blamed_on_weights_that_are_updated_by_hand():
    w = weights(4)
    for _ in range(3):
        w.grad = None
        (loss := nn.mse_loss(X @ w, np.where(YES, Y, np.nan))).backward()
        w.data -= 0.1 * w.grad
    (finding,) = bp.diagnose(loss)
    assert "target" in finding.summary


def test_a_loss_computed_outside_the_loop_is_found():
    model = mlp(1)
    loss, optimizer = nn.mse_loss(model(X), Y), optim.SGD(model.parameters(), lr=0.01)
    for _ in range(3):
        step(loss, optimizer)
    (finding,) = bp.diagnose(loss, model, optimizer)
    assert "3 times" in finding.summary


def test_a_state_that_is_not_detached_is_found():
    model, h = nn.RNN(4, 1), None
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        output, h = model(X, h)
        step(loss := nn.mse_loss(output, Y / 9), optimizer)
    assert kinds(loss, model, optimizer) == ["old graph"]


@pytest.mark.parametrize(("layer", "found"), [(0, ["left out"]), (2, [])])
def test_only_a_backbone_may_be_left_out_of_the_optimiser(layer, found):
    model, loss_of = regression(mlp(1))
    optimizer = optim.SGD(model[layer].parameters(), lr=0.01)
    for _ in range(6):
        step(loss := loss_of(), optimizer)
    assert kinds(loss, model, optimizer) == found


def test_the_losses_of_a_gan_may_send_each_other_gradients():
    generator, critic = both = nn.Sequential(mlp(4), mlp(1))
    for_generator, for_critic = (optim.Adam(model.parameters()) for model in both)
    for _ in range(6):
        for_critic.zero_grad()
        for rows, label in ((X, 1), (generator(STEPS[:, 0]), 0)):
            critic_loss = nn.binary_cross_entropy_with_logits(critic(rows), np.full(N, label))
            critic_loss.backward()
        for_critic.step()
        step(loss := nn.binary_cross_entropy_with_logits(both(STEPS[:, 1]), np.ones(N)), for_generator)
    assert kinds(critic_loss) == kinds(critic_loss, critic, for_critic) == []
    assert kinds(loss) == kinds(loss, both, for_generator) == []


@pytest.mark.parametrize("spoilt", [0, 1], ids=["inputs", "targets"])
def test_a_nan_in_the_data_is_the_only_finding_after_it_has_spoilt_the_weights(spoilt):
    data = X.copy(), Y.copy()
    data[spoilt][3] = np.nan
    model, loss_of = regression(mlp(1), *data)
    step(loss_of(), optim.SGD(model.parameters()))
    (finding,) = bp.diagnose(loss_of(), model)
    assert "missing" in finding.remedy
