import tracemalloc

import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp import Value, nn, optim

X = np.linspace(-1, 1, 21)
CURVE = [-0.9602, -0.5770, -0.0729, 0.3771, 0.6405, 0.6600, 0.4609, 0.1336, -0.2013, -0.4344, -0.5000]
CURVE += [-0.3930, -0.1647, 0.0988, 0.3072, 0.3960, 0.3449, 0.1816, -0.0312, -0.2189, -0.3201]
NOISY = np.sin(3 * X) + 0.2 * np.random.default_rng(0).normal(size=21)


def fit(model, x=X, y=CURVE, bayesian=False, **settings):
    return bp.fit(model, x, y, optim.LevenbergMarquardt(model.parameters(), bayesian), **settings)


def weights(model):
    return np.concatenate([np.ravel(p.data) for p in model.parameters()])


def test_the_textbook_curve_reaches_its_goal_from_nearly_every_seed():
    runs = [fit(nn.MLP([1, 5, 1], rng=seed), loss=nn.sse_loss, goal=1e-4) for seed in range(100)]
    assert sum(run.stop_reason == "goal" and run.final_loss < 1e-4 for run in runs) >= 97


@pytest.mark.parametrize("loss", [nn.mse_loss, nn.sse_loss])
@pytest.mark.parametrize(("row_weights", "line"), [(None, [1.5, 7 / 6]), ([1, 1, 2], [16 / 11, 13 / 11])])
def test_a_line_settles_at_its_weighted_least_squares_fit(loss, row_weights, line):
    model = nn.Linear(1, 1)
    history = fit(model, [0, 1, 2], [1, 3, 4], loss=loss, sample_weight=row_weights)
    assert weights(model) == pytest.approx(line, rel=1e-7)
    assert history.stop_reason == "settled" and history.epochs < 20
    assert history.loss[-1] == pytest.approx(history.final_loss)


def test_several_outputs_and_many_blocks_of_rows_match_linear_regression():
    rng = np.random.default_rng(0)
    x, y, w = rng.normal(size=(9000, 2)), rng.normal(size=(9000, 3)), rng.uniform(size=(9000, 1))
    model = nn.Linear(2, 3)
    fit(model, x, y, sample_weight=w)
    expected = np.linalg.lstsq(np.c_[x, np.ones(9000)] * w**0.5, y * w**0.5)[0]
    np.testing.assert_allclose(np.c_[model.weight.data, model.bias.data], expected.T, atol=1e-7)


def test_a_model_that_mixes_rows_is_not_cut_into_blocks():
    class Centred(nn.Module):
        def __init__(self):
            self.slope = Value(0.0)

        def forward(self, x):
            return self.slope * (x - x.mean(0))

    x, model = np.linspace(0, 1, 10_000), Centred()
    assert fit(model, x, 3 * (x - 0.5)).final_loss < 1e-20
    assert model.slope.item() == pytest.approx(3)


@pytest.mark.parametrize("mixes_in_training", [False, True])
def test_your_own_module_is_cut_into_blocks_in_the_modes_that_treat_rows_apart(mixes_in_training):
    class Own(nn.Module):
        def __init__(self):
            self.slope, self.seen = Value(0.0), {True: [], False: []}

        def forward(self, x):
            if type(x) is np.ndarray:
                self.seen[self.training].append(len(x))
            return self.slope * (x - x.mean(0) if self.training and mixes_in_training else x)

    x, model = np.linspace(-1, 1, 10_000), Own()
    assert fit(model, x, 3 * x, epochs=8).final_loss < 1e-20
    assert max(model.seen[False]) == 4096
    assert model.seen[True][-1] == (10_000 if mixes_in_training else 10_000 % 4096)


def test_memory_is_far_below_the_jacobians():
    x, model = np.random.default_rng(0).normal(size=(100_000, 4)), nn.MLP([4, 16, 1])
    tracemalloc.start()
    fit(model, x, x[:, 0], epochs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(x) * weights(model).nbytes / 8


@pytest.mark.parametrize(
    ("sizes", "settings", "chosen"),
    [
        ([1, 5, 1], {}, "LevenbergMarquardt"),
        ([1, 5, 1], {"loss": nn.sse_loss}, "LevenbergMarquardt"),
        ([1, 5, 1], {"loss": nn.mae_loss}, "Adam"),
        ([1, 5, 1], {"batch_size": 4}, "Adam"),
        ([1, 100, 100, 1], {}, "Adam"),
    ],
)
def test_it_is_the_default_for_small_squared_error_problems(sizes, settings, chosen):
    assert bp.fit(nn.MLP(sizes), X, CURVE, epochs=1, **settings).optimizer == chosen


def test_a_model_with_dropout_gets_adam_and_is_refused_by_levenberg_marquardt():
    rng = np.random.default_rng(0)
    model = nn.Sequential(nn.Linear(1, 5), lambda h: h * (rng.random(h.shape) < 0.5), nn.Linear(5, 1))
    assert bp.fit(model, X, CURVE, epochs=1).optimizer == "Adam"
    with pytest.raises(ValueError, match="dropout"):
        fit(model)


def test_a_users_own_squared_error_is_recognised():
    history = fit(nn.MLP([1, 5, 1]), loss=lambda p, t: ((p - t) ** 2).sum() / 2, goal=1e-4)
    assert history.stop_reason == "goal"
    assert history.loss[-1] == pytest.approx(history.final_loss)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": nn.huber_loss}, "squared errors, and huber_loss"),
        ({"loss": lambda p, t: nn.huber_loss(p, t, delta=50)}, "squared errors"),
        ({"loss": lambda p, t: ((p - t) ** 2 * (2 + t)).sum()}, "squared errors"),
        ({"batch_size": 4}, "Leave out batch_size"),
        ({"compile": True}, "Leave out compile=True"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    model = nn.MLP([1, 5, 1])
    before = weights(model)
    with pytest.raises(ValueError, match=message):
        fit(model, **settings)
    assert (weights(model) == before).all()


@pytest.mark.parametrize("bayesian", [False, True])
def test_twenty_calls_of_one_epoch_equal_one_call_of_twenty(bayesian):
    once, often = nn.MLP([1, 5, 1], rng=0), nn.MLP([1, 5, 1], rng=0)
    fit(once, bayesian=bayesian, epochs=20)
    optimizer = optim.LevenbergMarquardt(often.parameters(), bayesian)
    for _ in range(20):
        bp.fit(often, X, CURVE, optimizer, epochs=1)
    assert (weights(once) == weights(often)).all()


def test_validation_restores_the_best_weights():
    model, between = nn.MLP([1, 15, 1]), X[:-1] + 0.05
    history = fit(model, y=NOISY, validation=(between, np.sin(3 * between)), patience=3)
    assert (history.stop_reason, history.epochs) == ("validation", history.best_epoch + 3)
    assert nn.mse_loss(model(between), np.sin(3 * between)).item() == pytest.approx(min(history.val_loss))


def test_callback_time_limit_and_ctrl_c_stop_it():
    assert fit(nn.MLP([1, 5, 1]), callback=lambda history: history.epochs == 3).epochs == 3
    assert fit(nn.MLP([1, 5, 1]), time_limit=0).stop_reason == "time"
    calls = iter(range(13))

    def impatient(x):
        if next(calls, None) == 12:
            raise KeyboardInterrupt
        return x

    model = nn.Sequential(nn.MLP([1, 5, 1]), impatient)
    with pytest.raises(KeyboardInterrupt):
        fit(model)
    assert nn.mse_loss(model(X), CURVE).item() == pytest.approx(model.history.loss[-1])


def test_float32_stays_float32_and_frozen_parameters_stay_put():
    model = nn.MLP([1, 8, 1]).astype(np.float32)
    optimizer = optim.LevenbergMarquardt(model.parameters())
    model[0].bias.requires_grad = False
    frozen = model[0].bias.data.copy()
    assert bp.fit(model, X, CURVE, optimizer, goal=1e-4).stop_reason == "goal"
    assert model[0].weight.dtype == np.float32 and (model[0].bias.data == frozen).all()
    assert fit(nn.Linear(1, 1).astype(np.float32)).stop_reason == "settled"


def test_a_layer_used_twice_is_trained_as_one():
    layer = nn.Linear(1, 1, bias=False)
    fit(nn.Sequential(layer, layer), X, 9 * X)
    assert abs(layer.weight.item()) == pytest.approx(3)


@pytest.mark.parametrize("seed", range(5))
def test_bayesian_regularisation_fits_the_curve_and_not_the_noise(seed):
    plain, bayesian, grid = (
        nn.MLP([1, 15, 1], rng=seed),
        nn.MLP([1, 15, 1], rng=seed),
        np.linspace(-1, 1, 200),
    )
    assert fit(plain, y=NOISY, epochs=200).effective_parameters is None
    history = fit(bayesian, y=NOISY, bayesian=True)
    errors = [nn.mse_loss(model(grid), np.sin(3 * grid)).item() for model in (plain, bayesian)]
    assert errors[1] < min(errors[0], 0.15**2)
    assert 3 < history.effective_parameters < 10 and history.stop_reason == "settled"


def error_in_units(x_units, y_units, bayesian):
    """The median test error of three fits to data that are given as `offset + unit × number`."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (650, 3))
    truth = np.sin(3 * x[:, 0]) + x[:, 1] * x[:, 2]
    x, y = x_units[0] + x * x_units[1], y_units[0] + y_units[1] * (truth + 0.1 * rng.normal(size=650))
    errors = []
    for seed in range(3):
        model = nn.MLP([3, 10, 1], rng=seed)
        bp.fit(model, x[:150], y[:150], optim.LevenbergMarquardt(model.parameters(), bayesian), epochs=80)
        errors.append((model(x[150:]).data[:, 0] - y_units[0]) / y_units[1] - truth[150:])
    return np.median(np.sqrt(np.mean(np.square(errors), axis=1)))


@pytest.mark.parametrize("bayesian", [False, True])
@pytest.mark.parametrize(
    ("x_units", "y_units"),
    [
        ((0, 1), (5000, 1000)),
        ((0, 1), (0, 1e6)),
        ((0, 1), (0, 1e-9)),
        ((0, 1), (1, 1e-3)),
        ((5000, 1000), (0, 1)),
        ((1.7e9, 300), (0, 1)),
        (([3300, 0.02, 1e5], [2700, 0.01, 2e4]), (200, 100)),
    ],
)
def test_data_may_come_in_any_units(x_units, y_units, bayesian):
    assert error_in_units(x_units, y_units, bayesian) < 1.5 * error_in_units((0, 1), (0, 1), bayesian) < 0.2


def test_a_network_trained_in_raw_units_is_not_restarted():
    x = np.linspace(600, 6000, 100)
    model = nn.MLP([1, 10, 1])
    trained = bp.fit(model, x, 50 * np.sin(x / 1000), epochs=30).final_loss
    assert bp.fit(model, x, 50 * np.sin(x / 1000), epochs=1).final_loss <= trained < 0.01


U = np.linspace(-1, 1, 61)
WAVE = np.sin(3 * U)


@pytest.mark.parametrize(
    ("sizes", "x", "y"),
    [
        ([1, 1], 1.7e9 + 1e5 * U, 3 + 2 * U),
        ([1, 8, 1], U, 101325 + 0.5 * WAVE),
        ([2, 8, 1], np.column_stack([U, np.full(61, 293.15)]), WAVE),
        ([1, 8, 1], 300 + 5 * U, 200 + 50 * WAVE),
        ([1, 8, 1], 5 * U, WAVE),
        ([1, 8, 1], 1000 * U, WAVE),
    ],
    ids=["timestamps", "large offset", "constant column", "kelvin", "range 5", "range 1000"],
)
def test_offsets_ranges_and_constant_columns_do_not_end_a_fit_early(sizes, x, y):
    for seed in range(5):
        assert bp.fit(nn.MLP(sizes, rng=seed), x, y, epochs=150).final_loss < 1e-3 * y.var()


def test_trained_weights_are_never_rescaled_however_badly_they_fit_new_data():
    model, x, y = nn.MLP([1, 8, 1]), 5000 + 1000 * U, 200 + 50 * WAVE
    bp.fit(model, x, y, epochs=50)
    before = model[0].weight.data.copy()
    assert bp.fit(model, x, y + 40, epochs=30).final_loss < 0.01
    assert np.linalg.norm(model[0].weight.data) > 0.3 * np.linalg.norm(before)
