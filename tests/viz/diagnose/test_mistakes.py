"""diagnose finds each everyday mistake, however it is spelled."""

import linecache

import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp import Value, nn, optim

RNG = np.random.default_rng(0)
X = RNG.normal(size=(24, 4))
Y = np.sin(X[:, 0]) + X[:, 1] / 2
LABELS, YES = X[:, :3].argmax(1), 1.0 * (X[:, 0] > 0)
ONE_HOT, ROWS = np.eye(3)[LABELS], np.arange(24)


def kinds(*args, **options):
    return [finding.kind for finding in bp.diagnose(*args, **options)]


def mlp(outputs, activation="tanh"):
    return nn.MLP([4, 8, outputs], activation, rng=0)


def weights(*shape, seed=1):
    return Value(np.random.default_rng(seed).normal(size=shape) / 2)


def softmax(z, axis=-1):
    powers = np.exp(z - z.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def log_loss(p, t=YES):
    return -(t * np.log(p) + (1 - t) * np.log(1 - p)).mean()


def scalar_softmax(scores):
    powers = [z.exp() for z in scores]
    total = sum(powers)
    return [power / total for power in powers]


def scalar_scores(x=X[:8]):
    w = [[Value(v) for v in row] for row in weights(3, 4).data]
    return [[sum(a * b for a, b in zip(unit, row)) for unit in w] for row in x]


def scalar_network(start, x=X[:6], squash=np.tanh):
    """A 4-3-1 network as micrograd writes it. Returns its parameters, and a function for its loss."""
    w, v = [[Value(start()) for _ in range(5)] for _ in range(3)], [Value(start()) for _ in range(3)]

    def predict(row):
        hidden = [squash(sum((a * b for a, b in zip(unit, row)), unit[-1])) for unit in w]
        return sum(a * h for a, h in zip(v, hidden))

    return [*w[0], *w[1], *w[2], *v], lambda: sum((predict(row) - y) ** 2 for row, y in zip(x, Y)) / len(x)


def at_random():
    return np.random.default_rng(2).normal


def spelled(**spellings):
    return pytest.mark.parametrize("loss", spellings.values(), ids=spellings)


@spelled(
    module=lambda: nn.cross_entropy(nn.Sequential(mlp(3), nn.Softmax())(X), LABELS),
    function=lambda: nn.cross_entropy(bp.softmax(mlp(3).astype("float32")(X)), ONE_HOT),
    softmax_by_hand=lambda: nn.cross_entropy(softmax(X @ weights(4, 3)), LABELS),
    exp_of_log=lambda: nn.cross_entropy(bp.log_softmax(mlp(3)(X)).exp(), LABELS),
    loss_by_hand=lambda: -bp.log_softmax(bp.softmax(mlp(3)(X)))[ROWS, LABELS].mean(),
    both_by_hand=lambda: -(ONE_HOT * np.log(softmax(softmax(mlp(3)(X))) + 1e-9)).sum(),
    sigmoid_for_classes=lambda: nn.cross_entropy(mlp(3)(X).sigmoid(), LABELS),
    binary=lambda: nn.binary_cross_entropy_with_logits(nn.Sequential(mlp(1), nn.Sigmoid())(X), YES),
    sigmoid_by_hand=lambda: nn.binary_cross_entropy_with_logits(sigmoid(mlp(1)(X))[:, 0], YES),
    sigmoid_by_tanh=lambda: nn.binary_cross_entropy_with_logits((np.tanh(mlp(1)(X) / 2) + 1) / 2, YES),
    binary_by_hand=lambda: log_loss(sigmoid(sigmoid(X @ weights(4)))),
    one_scalar=lambda: -(Value(0.3) * 2).sigmoid().sigmoid().log(),
    scalars=lambda: sum(-scalar_softmax(scalar_softmax(z))[k].log() for z, k in zip(scalar_scores(), LABELS)),
    stacked_scalars=lambda: nn.cross_entropy([scalar_softmax(z) for z in scalar_scores()], LABELS[:8]),
)
def test_probabilities_given_as_logits_are_found(loss):
    assert kinds(loss()) == ["probabilities"]


@spelled(
    squares=lambda: ((mlp(1)(X) - Y) ** 2).mean(),
    column_of_targets=lambda: abs(Y[:, None] - X @ weights(4)).sum(),
    in_two_steps=lambda: np.square(mlp(1)(X) - Value(Y)).sum(1).mean(),
    log_loss=lambda: log_loss(mlp(1)(X).sigmoid()),
    norm=lambda: np.linalg.norm(np.subtract((X @ weights(4)).reshape(-1, 1), Y)),
    row_weights=lambda: ((mlp(1)(X) - Y[:, None]) ** 2 * (1 + YES)).mean(),
    huber=lambda: np.where(abs(e := mlp(1)(X) - Y) < 1, e * e / 2, abs(e) - 0.5).mean(),
)
def test_a_column_that_met_a_vector_is_found(loss):
    assert kinds(loss()) == ["broadcast"]


@spelled(
    module=lambda: nn.mse_loss(nn.Sequential(mlp(3), nn.Softmax(axis=0))(X), ONE_HOT),
    logarithms=lambda: -bp.log_softmax(mlp(3)(X), axis=0)[ROWS, LABELS].mean(),
    by_hand=lambda: -(ONE_HOT * np.log(softmax(X @ weights(4, 3), 0))).sum(),
    by_logsumexp=lambda: -(((z := mlp(3)(X)) - bp.logsumexp(z, 0)) * ONE_HOT).mean(),
    no_axis=lambda: -np.log(softmax(mlp(3)(X), None)[ROWS, LABELS]).mean(),
    samples_in_columns=lambda: -(ONE_HOT.T * np.log(softmax(weights(3, 4) @ X.T, 1))).sum(),
    table_of_counts=lambda: -np.log(((c := weights(5, 3)[ROWS % 5].exp()) / c.sum(0))[ROWS, LABELS]).mean(),
    unit_length=lambda: nn.cross_entropy((z := mlp(3)(X)) / np.linalg.norm(z, axis=0), LABELS),
    prediction=lambda: bp.softmax(mlp(3)(X), axis=0),
)
def test_a_softmax_along_the_rows_is_found(loss):
    assert kinds(loss()) == ["axis"]


@spelled(
    logarithms=lambda: -bp.log_softmax(mlp(3)(X))[:, LABELS].mean(),
    by_hand=lambda: -np.log(softmax(X @ weights(4, 3))[..., list(LABELS)]).sum(),
    by_logsumexp=lambda: (bp.logsumexp(z := mlp(3)(X), 1) - z[:, LABELS]).mean(),
    action_values=lambda: ((mlp(3)(X)[:, LABELS] - Y) ** 2).mean(),
)
def test_labels_that_pick_whole_columns_are_found(loss):
    (finding,) = bp.diagnose(loss())
    assert finding.kind == "broadcast" and "np.arange" in finding.remedy


def test_dropout_is_no_activation():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.Dropout(0.2), nn.Linear(8, 3))
    assert kinds(nn.cross_entropy(model(X), LABELS)) == ["linear"]


def filled(model, number):
    for p in model.parameters():
        p.data = np.full(p.shape, number)
    return model


@spelled(
    built_in=lambda: nn.mse_loss(bp.softmax(mlp(1)(X)), YES),
    by_hand=lambda: nn.mse_loss(softmax(X @ weights(4, 1)), YES),
    logarithm=lambda: -(bp.log_softmax(mlp(1)(X))[:, 0] * YES).mean(),
    one_row=lambda: nn.mse_loss(nn.Softmax()(mlp(1)(X[:1])), YES[:1]),
)
def test_a_softmax_over_a_single_output_is_found(loss):
    (finding,) = bp.diagnose(loss())
    assert finding.kind == "axis" and "single score" in finding.summary


def trained(model):
    bp.fit(model, X, Y, optim.Adam(model.parameters(), lr=0.01), epochs=20, compile=False)
    return model


def full(*shape):
    return Value(np.full(shape, 0.3))


@spelled(
    zeros=lambda: nn.mse_loss(filled(mlp(1), 0)(X), Y),
    zero_relus=lambda: nn.cross_entropy(filled(mlp(3, "relu"), 0)(X), LABELS),
    constant=lambda: nn.cross_entropy(filled(mlp(3, "sigmoid"), 0.5).astype("float32")(X), LABELS),
    after_training=lambda: nn.mse_loss(trained(filled(mlp(1), 0.1))(X), Y),
    matrices=lambda: nn.mse_loss(sigmoid(X @ full(4, 4) + full(4)) @ full(4), Y),
    samples_in_columns=lambda: nn.mse_loss(full(5) @ np.tanh(full(5, 4) @ X.T), Y),
    convolution=lambda: nn.mse_loss(
        filled(nn.Sequential(nn.Conv1d(1, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(9, 1)), 0.2)(X[:, None]),
        Y,
    ),
    einsum=lambda: nn.mse_loss(np.dot(np.einsum("ni,hi->nh", X, full(5, 4)).tanh(), full(5)), Y),
    scalars=lambda: scalar_network(lambda: 0.5)[1](),
    zero_scalars=lambda: scalar_network(lambda: 0.0, squash=sigmoid)[1](),
)
def test_hidden_units_that_stay_identical_are_found(loss):
    finding = bp.diagnose(loss())[0]
    assert finding.kind == "symmetric" and "stay identical" in finding.summary


def loop(parameters, loss_of, clear, steps=3, rule=optim.SGD):
    optimizer = rule(parameters, lr=0.01)
    for _ in range(steps):
        loss = loss_of()
        if clear:
            optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss


def penalised(model, factor):
    def loss_of():
        return nn.cross_entropy(model(X), LABELS) + factor * sum((p * p).sum() for p in model.parameters())

    return loop(model.parameters(), loss_of, True, steps=300)


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_a_strong_penalty_is_blamed_for_the_gradient_that_it_makes_vanish(activation):
    (finding,) = bp.diagnose(penalised(nn.MLP([4, 16, 16, 3], activation, rng=0), 3))
    assert finding.kind == "weight decay" and "penalty" in finding.summary
    assert kinds(penalised(nn.MLP([4, 16, 16, 3], activation, rng=0), 0.01)) == []


def test_a_weak_penalty_is_not_blamed_for_a_deep_networks_gradient():
    deep = nn.MLP([4, *[12] * 8, 3], "sigmoid", init=nn.init.fan_in, rng=0)
    assert kinds(penalised(deep, 1e-3)) == ["vanishing"]


def twice(loss):
    loss.backward()
    loss.backward()
    return loss


@spelled(
    module=lambda: loop((m := mlp(1)).parameters(), lambda: nn.mse_loss(m(X), Y), False),
    adam=lambda: loop(
        (m := mlp(3)).parameters(), lambda: nn.cross_entropy(m(X), LABELS), False, 30, optim.Adam
    ),
    matrices=lambda: loop([w := weights(4)], lambda: ((X @ w - Y) ** 2).mean(), False),
    scalars=lambda: loop(*scalar_network(at_random()), False),
    same_graph=lambda: twice(nn.mse_loss(mlp(1)(X), Y)),
)
def test_a_forgotten_zero_grad_is_found(loss):
    assert kinds(loss()) == ["leftover"]


@spelled(
    pixels=lambda: nn.cross_entropy(mlp(3, "relu")(128 + 60 * X), LABELS),
    one_column=lambda: nn.mse_loss(mlp(1, "relu")(X + 2000 * np.eye(4)[3]), Y),
    tiny=lambda: nn.mse_loss(mlp(1)(X * 1e-5), Y),
    from_zero=lambda: ((500 * X @ Value(np.zeros(4)) - Y) ** 2).mean(),
    data_as_a_value=lambda: nn.mse_loss((Value(300 * X) @ weights(4, 8)).relu() @ weights(8), Y),
    scalars=lambda: scalar_network(at_random(), 300 * X[:6], bp.relu)[1](),
)
def test_inputs_far_from_unit_scale_are_found(loss):
    assert "scale" in kinds(loss())


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_raw_inputs_are_reported_without_their_symptoms(activation):
    model = mlp(1, activation)
    assert kinds(nn.mse_loss(model(1000 * X), Y), model, optim.SGD(model.parameters())) == ["scale"]


@spelled(
    classes=lambda: nn.cross_entropy(30 * mlp(3)(X), (LABELS + 1) % 3),
    summed_by_hand=lambda: -np.log(softmax(X @ Value(-8 * np.eye(4, 3)))[ROWS, LABELS] + 1e-9).sum(),
    binary=lambda: nn.binary_cross_entropy_with_logits(X @ Value([-20.0, 0, 0, 0]), YES),
    binary_by_hand=lambda: log_loss(sigmoid(X @ Value([-8.0, 0, 0, 0]))),
    regression=lambda: nn.mse_loss(mlp(1)(X), Y + 500),
    regression_by_hand=lambda: ((Y - 100 * mlp(1)(X)[:, 0]) ** 2).mean(),
)
def test_a_loss_far_above_chance_is_found(loss):
    assert kinds(loss()) == ["high loss"]


def training_jobs():
    regressor, classifier, w = mlp(1), mlp(3, "relu"), weights(4)
    parameters, scalar_loss = scalar_network(at_random())
    return [
        (regressor.parameters(), nn.mse_loss(regressor(X), Y)),
        (classifier.parameters(), nn.cross_entropy(classifier(X), ROWS % 3)),
        ([w], ((X @ w - Y) ** 2).mean()),
        (parameters, scalar_loss()),
    ]


@pytest.mark.parametrize("rule", [optim.SGD, optim.Adam, lambda p, lr: optim.SGD(p, lr, momentum=0.9)])
@pytest.mark.parametrize(("lr", "found"), [(30, ["high rate"]), (1e-8, ["low rate"]), (0.02, []), (1e-3, [])])
def test_the_rate_is_judged_by_the_optimisers_own_step(rule, lr, found):
    for parameters, loss in training_jobs():
        assert kinds(loss, optimizer=rule(parameters, lr)) == found


def test_a_rate_is_too_high_just_where_descent_on_a_parabola_diverges():
    w = Value(1.0)
    assert kinds(w * w, optimizer=optim.SGD([w], lr=0.95)) == []
    assert kinds(w * w, optimizer=optim.SGD([w], lr=1.05)) == ["high rate"]


def test_a_step_is_given_as_a_percentage_of_the_weights():
    w = Value(1.0)
    assert bp.diagnose(w * w, optimizer=optim.SGD([w], lr=1.05))[0].summary.endswith("weights by 210%")


@pytest.mark.parametrize("schedule", [optim.cosine(0.1, 5), lambda step: step * np.maximum(5 - step, 0) / 50])
def test_a_schedule_is_reported_once_a_step_is_taken_past_its_end(schedule):
    model = mlp(1)
    optimizer = optim.SGD(model.parameters(), lr=schedule)
    for _ in range(6):
        loss = nn.mse_loss(model(X), Y)
        assert not bp.diagnose(loss, model, optimizer)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    (finding,) = bp.diagnose(loss, model, optimizer)
    assert "now 0" in finding.summary and "not epochs" in finding.cause


def test_a_step_that_leaves_an_ops_domain_is_too_long():
    matrix = Value(np.eye(2))
    assert kinds(np.linalg.cholesky(matrix).sum(), optimizer=optim.SGD([matrix], lr=10)) == ["high rate"]


def test_an_optimiser_of_another_model_is_found():
    assert kinds(nn.mse_loss(mlp(1)(X), Y), optimizer=optim.SGD(mlp(1).parameters())) == ["no gradient"]


class Noisy(nn.Module):
    def forward(self, x):
        return x + RNG.normal(size=x.shape) if self.training else x


@pytest.mark.parametrize("layer", [nn.Dropout, Noisy, lambda: nn.BatchNorm1d(8)])
@pytest.mark.parametrize(
    "predict", [lambda m: m(X), lambda m: bp.softmax(m(X)), bp.no_grad()(lambda m: m(X))]
)
def test_a_prediction_in_training_mode_is_found(layer, predict):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), layer(), nn.Linear(8, 3))
    (finding,) = bp.diagnose(predict(model))
    assert finding.kind == "training mode" and finding.remedy.startswith("Call model.eval()")
    assert kinds(nn.cross_entropy(model(X), LABELS), model) == []
    assert kinds(predict(model.eval())) == []


def test_dropout_that_is_created_in_forward_must_move_to_init():
    class Forgetful(nn.Module):
        def forward(self, x):
            return nn.Dropout()(x)

    (finding,) = bp.diagnose(nn.Sequential(mlp(3), Forgetful()).eval()(X))
    assert finding.kind == "training mode" and "__init__" in finding.remedy


def test_a_finding_quotes_the_line_of_the_mistake():
    p = softmax(mlp(3)(X))
    (finding,) = bp.diagnose(nn.cross_entropy(p, LABELS))
    assert "return powers / powers.sum" in linecache.getline(finding.file, finding.line)
    assert all(part in str(finding) for part in ("powers.sum", finding.cause, finding.remedy))


def test_an_empty_report_says_what_was_checked_and_what_was_not():
    model = mlp(1)
    loss = nn.mse_loss(model(X), Y)
    report = bp.diagnose(loss)
    checked, skipped = str(report).splitlines()
    assert checked.startswith("No problems found.")
    assert any("logits" in check for check in report.checked)
    assert all(hint in skipped for hint in ("optimizer=", "model="))
    loss.backward()
    assert not bp.diagnose(loss, model, optim.Adam(model.parameters())).skipped


def test_diagnosing_changes_nothing():
    def run(look):
        bp.manual_seed(0)
        model = nn.Sequential(filled(nn.Linear(4, 8), 0.1), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = optim.Adam(model.parameters(), lr=lambda step: 2 / (1 + step))
        for _ in range(3):
            loss = nn.mse_loss(model(X), Y)
            for action in (loss.backward, optimizer.step):
                look(loss, model, optimizer)
                action()
        return model.state_dict(), optimizer.state_dict(), [p.grad for p in model.parameters()]

    np.testing.assert_equal(run(bp.diagnose), run(lambda *_: None))


def test_arguments_in_the_wrong_place_are_refused():
    w = Value(1.0)
    with pytest.raises(TypeError, match="optimizer="):
        bp.diagnose(w * w, optim.SGD([w]))
    with pytest.raises(TypeError, match="needs an optimiser"):
        bp.diagnose(w * w, optimizer=0.01)


@pytest.mark.parametrize(
    ("last", "loss", "targets"),
    [
        (nn.Softmax(), nn.cross_entropy, LABELS),
        (softmax, nn.cross_entropy, ONE_HOT),
        (sigmoid, nn.binary_cross_entropy_with_logits, ONE_HOT),
        (nn.Softmax(), lambda p, t: -(t * bp.log_softmax(p)).mean(), ONE_HOT),
        (nn.Sigmoid(), lambda p, t: nn.cross_entropy(p, t, label_smoothing=0.1), LABELS),
        (np.positive, lambda z, t: nn.cross_entropy(softmax(z), t), LABELS),
    ],
)
def test_fit_refuses_probabilities_as_logits_and_leaves_the_model(last, loss, targets):
    model = nn.Sequential(mlp(3), last)
    before = model.state_dict()
    with pytest.raises(ValueError, match="takes logits, but it is given probabilities"):
        bp.fit(model, X, targets, loss=loss)
    np.testing.assert_equal(model.state_dict(), before)


def test_fit_takes_probabilities_for_other_losses_and_logits_that_only_look_like_them():
    for loss in (nn.mse_loss, log_loss):
        assert bp.fit(nn.Sequential(mlp(3), nn.Softmax()), X, ONE_HOT, loss=loss, epochs=2).epochs == 2
    for start in (0, 1 / 3, 0.5):
        model = filled(nn.Linear(4, 3), 0)
        model.bias.data += start
        assert bp.fit(model, X, LABELS, loss=nn.cross_entropy, epochs=2).epochs == 2
