"""diagnose finds nothing in healthy models, at any point of a training loop."""

import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp import Value, nn, optim

N = 16
RNG = np.random.default_rng(0)
X, OTHERS = RNG.normal(size=(2, N, 4))
Y, LABELS, YES = np.sin(X[:, 0]) + X[:, 1] / 2, X[:, :3].argmax(1), 1.0 * (X[:, 0] > 0)
ROWS, ONE_HOT, TOKENS = np.arange(N), np.eye(3)[LABELS], RNG.integers(7, size=(N, 3))
IMAGES = RNG.uniform(size=(N, 1, 6, 6))
HEALTHY = []


def healthy(build):
    """`build` returns a model and a function for its loss."""
    HEALTHY.append(build)
    return build


def classifier(*layers, x=X, **options):
    model = nn.Sequential(*layers)
    return model, lambda: nn.cross_entropy(model(x), LABELS, **options)


def zeros(inputs, outputs):
    return nn.Linear(inputs, outputs, init=nn.init.uniform(0, 0))


def on_outputs(width, loss):
    model = nn.MLP([4, 8, width])
    return model, lambda: loss(model(X))


def unit(z):
    return z / np.linalg.norm(z, axis=1, keepdims=True)


@healthy
def attention():
    q, k, v, out = model = nn.Sequential(*(nn.Linear(4, n) for n in (4, 4, 4)), nn.Linear(4, 1))
    return model, lambda: nn.mse_loss(out(bp.softmax(q(X) @ k(X).T / 2) @ v(X)), Y)


@healthy
def attention_by_columns_with_no_layer_after():
    return on_outputs(4, lambda z: nn.mse_loss(bp.softmax(z @ z.T, axis=0).T @ z, OTHERS))


@healthy
def attention_pooling():
    return on_outputs(4, lambda z: (((bp.softmax(z, axis=0) * X).sum(0) - 1) ** 2).sum())


@healthy
def a_mixture_of_one_expert():
    gate, expert = model = nn.Sequential(nn.Linear(4, 1), nn.Linear(4, 1))
    return model, lambda: nn.mse_loss(bp.softmax(gate(X)) * expert(X), Y)


@healthy
def ranking_a_list():
    return on_outputs(1, lambda z: -(bp.log_softmax(z, axis=0)[:, 0] * YES).mean())


@healthy
def pointing_at_two_rows():
    return on_outputs(2, lambda z: -bp.log_softmax(z, axis=0)[[3, 5], [0, 1]].sum())


@healthy
def samples_in_columns():
    model = nn.Linear(4, 3)
    return (
        model,
        lambda: -(ONE_HOT.T * np.log(bp.softmax(model.weight @ X.T + model.bias[:, None], 0))).mean(),
    )


@healthy
def batch_normalisation():
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3)
    return classifier(*layers, nn.BatchNorm1d(3))


@healthy
def batch_normalisation_by_hand():
    return classifier(nn.Linear(4, N), lambda h: (h - h.mean(0)) / h.std(0), nn.Tanh(), nn.Linear(N, 3))


@healthy
def pairwise_distances():
    def loss(z):
        squares = (z * z).sum(1)
        return ((squares[:, None] + squares - 2 * z @ z.T - abs(Y[:, None] - Y)) ** 2).mean()

    return on_outputs(2, loss)


@healthy
def distances_between_two_sets():
    return on_outputs(
        4, lambda z: ((z * z).sum(1, keepdims=True) + (OTHERS**2).sum(1) - 2 * z @ OTHERS.T).mean()
    )


@healthy
def energy_distance():
    return on_outputs(1, lambda z: 2 * abs(z - Y).mean() - abs(z - z.ravel()).mean())


@healthy
def nearest_points():
    return on_outputs(1, lambda z: ((z - Y) ** 2).min(1).mean())


@healthy
def ranking_pairs():
    return on_outputs(1, lambda z: (bp.softplus(z[:, 0] - z) * (Y[:, None] > Y)).mean())


@healthy
def the_diagonal_of_the_labels_columns():
    return on_outputs(3, lambda z: -np.diag(bp.log_softmax(z)[:, LABELS]).mean())


@healthy
def the_labels_columns_under_a_mask():
    return on_outputs(3, lambda z: -(bp.log_softmax(z)[:, LABELS] * np.eye(N)).sum() / N)


@healthy
def a_softmax_over_the_labels_in_the_batch():
    return on_outputs(3, lambda z: nn.cross_entropy(z[:, LABELS], ROWS))


@healthy
def as_many_chosen_columns_as_rows():
    return on_outputs(2 * N, lambda z: ((z[:, 2 * ROWS] - 1) ** 2).mean())


@healthy
def a_mask_that_keeps_every_column_of_a_square():
    return on_outputs(N, lambda z: ((z[:, ROWS >= 0] - 1) ** 2).mean())


@healthy
def dropout_on_the_inputs_and_in_a_bottleneck():
    first = nn.Dropout(0.1), nn.Linear(4, 8), nn.Dropout(0.1), nn.Tanh()
    return classifier(*first, nn.Linear(8, 2), nn.Dropout(0.1), nn.Linear(2, 3))


@healthy
def as_many_centres_as_rows():
    model = nn.Linear(N, 1)
    model.centres = Value(np.linspace(-2, 2, N))
    return model, lambda: nn.mse_loss(model(np.exp(-((X[:, :1] - model.centres) ** 2))), Y)


@healthy
def contrastive():
    def loss():
        similar = unit(model(X)) @ unit(model(OTHERS)).T / 0.07
        return -(bp.log_softmax(similar, 0) + bp.log_softmax(similar, 1))[ROWS, ROWS].mean()

    return (model := nn.MLP([4, 8, 4])), loss


@healthy
def similarities_between_zero_and_one():
    return on_outputs(4, lambda z: nn.cross_entropy(unit(z.sigmoid()) @ unit(z.sigmoid()).T, ROWS))


@healthy
def recurrent_by_scan():
    read, mix, out = model = nn.Sequential(nn.Linear(1, 6), nn.Linear(6, 6, bias=False), nn.Linear(6, 1))

    def loss():
        h, _ = bp.scan(lambda h, x: (np.tanh(read(x) + mix(h)), None), np.zeros((N, 6)), X.T)
        return nn.mse_loss(out(h), Y)

    return model, loss


@healthy
def row_by_row_with_vmap():
    model = nn.MLP([4, 8, 3])
    return model, lambda: bp.vmap(lambda x, t: nn.cross_entropy(model(x), t))(X, ONE_HOT).mean()


@healthy
def embeddings():
    layers = nn.Embedding(7, 4), nn.Flatten(), nn.Linear(12, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3)
    return classifier(*layers, x=TOKENS, weight=[1, 20, 5], label_smoothing=0.1)


@healthy
def convolutions():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.LeakyReLU(), nn.MaxPool2d(2), nn.Flatten()
    return classifier(*layers, nn.Linear(16, 3), x=IMAGES)


@healthy
def last_layer_at_zero():
    return classifier(nn.Linear(4, 8), nn.ReLU(), zeros(8, 3))


@healthy
def first_layer_at_zero():
    return classifier(zeros(4, 8), nn.Tanh(), nn.Linear(8, 3))


@healthy
def residual_branch_and_head_at_zero():
    first, branch, head = model = nn.Sequential(nn.Linear(4, 8), zeros(8, 8), zeros(8, 1))
    return model, lambda: nn.mse_loss(head((h := first(X)) + branch(h.tanh())), Y)


@healthy
def logistic_regression_from_zero():
    model = zeros(4, 1)
    return model, lambda: nn.binary_cross_entropy_with_logits(model(X), YES, reduction="none").mean()


@healthy
def logits_that_happen_to_look_like_probabilities():
    model = zeros(4, 3)
    model.bias.data += 1 / 3
    return classifier(model)


@healthy
def a_sigmoid_behind_a_weight_of_one():
    model = nn.Linear(4, 1)
    model.gain = Value(1.0)
    return model, lambda: bp.softplus((model.gain * model(X).sigmoid())[:, 0]).mean()


@healthy
def log_probabilities_as_logits():
    return classifier(nn.MLP([4, 8, 3]), bp.log_softmax)


@healthy
def probabilities_with_a_loss_that_suits_them():
    def loss(z):
        p = z[:, 0].sigmoid()
        return nn.mse_loss(bp.softmax(z), ONE_HOT) - (YES * np.log(p) + (1 - YES) * np.log(1 - p)).mean()

    return on_outputs(3, loss)


@healthy
def raw_units_behind_a_rescale():
    return classifier(nn.Rescale(np.full(4, 500), np.full(4, 0.01)), nn.MLP([4, 8, 3]), x=500 + 100 * X)


@healthy
def scalar_network_with_repeated_rows():
    model = nn.Module()
    model.w = [[Value(w) for w in row] for row in np.random.default_rng(1).normal(size=(3, 3))]

    def predict(x):
        return sum(v * (w * Value(x) + b).relu() for w, b, v in model.w)

    return model, lambda: sum((predict(x) - x) ** 2 for x in (0, 1, 1, -1)) / 4


@pytest.mark.parametrize("build", HEALTHY)
@pytest.mark.parametrize("rule", [optim.SGD, lambda p: optim.AdamW(p, lr=0.01)], ids=["SGD", "AdamW"])
def test_a_healthy_model_gives_no_finding_as_it_trains(build, rule):
    model, loss_of = build()
    optimizer = rule(model.parameters())
    for step in range(20):
        loss = loss_of()
        for action in (optimizer.zero_grad, loss.backward, optimizer.step, optimizer.zero_grad)[
            : 3 + step % 2
        ]:
            assert step not in (0, 19) or not bp.diagnose(loss, model, optimizer)
            action()
    assert not bp.diagnose(loss)


def test_a_model_fitted_in_raw_units_is_healthy():
    model, x, y = nn.MLP([4, 3, 1]), 1000 + 300 * X, 5000 + 100 * Y
    bp.fit(model, x, y, epochs=30)
    assert not bp.diagnose(nn.mse_loss(model(x), y), model, optim.LevenbergMarquardt(model.parameters()))


def test_units_that_decayed_away_in_a_fitted_model_are_not_copies():
    model = nn.MLP([4, 8, 1])
    model[0].weight.data[2:] *= 1e-60
    model[0].bias.data[2:] *= 1e-60
    model[2].weight.data[:, 2:] *= 1e-60
    assert not bp.diagnose(nn.mse_loss(model(X), model(X).data[:, 0] + 0.01 * Y))


def test_short_steps_are_healthy_at_a_minimum_and_in_a_warm_up():
    w = Value(np.linalg.lstsq(OTHERS, Y)[0])
    assert not bp.diagnose(nn.mse_loss(OTHERS @ w, Y), optimizer=optim.SGD([w]))
    assert not bp.diagnose(nn.mse_loss(X @ w, Y), optimizer=optim.SGD([w], lr=lambda step: 1e-9 * step))


def clipped(model, loss):
    loss.backward()
    for p in model.parameters():
        p.grad = np.clip(p.grad, -0.01, 0.01)
    return loss


def with_weight_decay(model, loss):
    (loss + sum((p * p).sum() for p in model.parameters())).backward()
    return loss


def one_of_two_tasks(model, loss):
    model.total = loss + nn.mse_loss(model(OTHERS), 5 + Y)
    model.total.backward()
    return loss


def batches_added_up(model, loss):
    for rows in (ROWS[:8], ROWS[8:]):
        (loss := nn.mse_loss(model(X[rows]), Y[rows]) / 2).backward()
    return loss


def not_yet_cleared(model, loss):
    loss.backward()
    return nn.mse_loss(model(OTHERS), Y)


@pytest.mark.parametrize(
    "use", [clipped, with_weight_decay, one_of_two_tasks, batches_added_up, not_yet_cleared]
)
def test_gradients_that_differ_on_purpose_are_not_left_over(use):
    model = nn.MLP([4, 8, 1])
    assert not bp.diagnose(use(model, nn.mse_loss(model(X), Y)))


def test_samples_added_up_on_purpose_can_be_diagnosed_before_each_backward_pass():
    model = nn.MLP([4, 8, 1])
    for x, y in zip(X[:4], Y):
        loss = (model(x) - y) ** 2
        assert not bp.diagnose(loss, model)
        loss.backward()


def test_a_parameter_may_itself_be_diagnosed():
    model = nn.Linear(4, 1, bias=False)
    assert not bp.diagnose(model.weight, model, optim.SGD(model.parameters()))


def test_a_sum_of_one_number_may_be_weighted():
    assert not bp.diagnose((Value(-0.5).sum() * ROWS).sum())


def test_the_gradient_of_data_may_pile_up():
    x, w, b = Value(X), Value(np.ones(4)), Value(0.0)
    for _ in range(3):
        w.grad = b.grad = None
        (loss := nn.mse_loss(x @ w + b, Y)).backward()
    assert not bp.diagnose(loss)
