"""`fit` on data that is far from ±1."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tests.train.lines import weights
from tinygrad_bp import nn, optim

U = np.linspace(-1, 1, 64)[:, None]
WAVE = np.sin(3 * U)
X, Y = 3000 + 1000 * U, 200 + 50 * WAVE


def error(model, x=X, y=Y):
    return np.mean((model(x).data.reshape(y.shape) - y) ** 2)


def test_an_untrained_model_fits_the_same_after_saving_and_loading(tmp_path):
    model, copied = nn.MLP([1, 8, 1], rng=0), nn.MLP([1, 8, 1], rng=1)
    bp.save(model, tmp_path / "model.npz")
    copied.load_state_dict(model.state_dict())
    models = [model, bp.load(tmp_path / "model.npz"), copied]
    for each in models:
        assert bp.fit(each, X, Y, epochs=40).final_loss < 1e-3 * Y.var()
        assert_array_equal(weights(each), weights(model))


@pytest.mark.parametrize(
    ("sizes", "settings"),
    [([1, 40, 40, 1], {}), ([1, 10, 1], {"batch_size": 4}), ([1, 10, 1], {"loss": nn.mae_loss, "goal": 1})],
)
def test_the_default_adam_fits_raw_units(sizes, settings, compile):
    model = nn.MLP(sizes, rng=0)
    history = bp.fit(model, X, Y, rng=0, compile=compile, **{"goal": 0.01 * Y.var()} | settings)
    assert history.optimizer == "Adam" and error(model) <= 0.01 * Y.var() and not history.learned_nothing


@pytest.mark.parametrize("unit", [1e-9, 1e6])
def test_adam_takes_the_steps_that_it_would_on_scaled_data(unit):
    x, y = U / U.std(), WAVE / WAVE.std()
    scaled, in_units = (
        bp.fit(nn.MLP([1, 6, 1], rng=0), *data, epochs=20, batch_size=16, rng=0)
        for data in ((x, y), (3000 + 1000 * x, unit * (4 + y)))
    )
    assert_allclose(np.array(in_units.loss) / unit**2, scaled.loss, rtol=1e-4)


def test_callbacks_validation_and_the_goal_see_raw_units(compile):
    model, seen = nn.MLP([1, 40, 40, 1], rng=0), []

    def look(history):
        seen.append((error(model), error(model, X[::3], Y[::3])))

    history = bp.fit(model, X, Y, goal=100, validation=(X[::3], Y[::3]), callback=look, compile=compile)
    assert history.stop_reason == "goal" and error(model) <= 100
    assert_allclose(np.c_[history.loss, history.val_loss], seen)


@pytest.mark.parametrize("stop", [KeyboardInterrupt, RuntimeError])
def test_a_run_that_breaks_off_in_a_step_leaves_the_model_in_raw_units(stop):
    histories = []

    def loss(p, t):
        if len(histories) == 100:
            histories.append(None)
            raise stop
        return nn.mse_loss(p, t)

    model = nn.MLP([1, 10, 1], rng=0)
    with pytest.raises(stop):
        bp.fit(model, X, Y, loss=loss, callback=histories.append)
    assert error(model) < 0.1 * Y.var()


@pytest.mark.parametrize("y", [Y, WAVE])
@pytest.mark.parametrize("epochs", [1, 60])
def test_a_second_fit_continues_however_little_the_first_achieved(epochs, y):
    for seed in range(5):
        model = nn.MLP([1, 40, 40, 1], rng=seed)
        first = bp.fit(model, X, y, epochs=epochs)
        assert bp.fit(model, X, y, epochs=1).loss[0] == pytest.approx(first.final_loss)


def test_a_saturated_network_that_beats_the_mean_by_luck_still_fits():
    for seed in range(20):
        assert bp.fit(nn.MLP([1, 8, 1], rng=seed), 1000 * U, WAVE, goal=1e-4).stop_reason == "goal"


class Gated(nn.Module):
    def __init__(self):
        self.value, self.gate, self.out = (
            nn.Linear(1, 8, rng=0),
            nn.Linear(1, 8, rng=1),
            nn.Linear(8, 1, rng=2),
        )

    def forward(self, x):
        return self.out(self.value(x).tanh() * self.gate(x).sigmoid())[:, 0]


@pytest.mark.parametrize("loss", [nn.mse_loss, lambda p, t: ((p - t) ** 2).mean()])
def test_a_users_module_that_starts_and_ends_with_linear_layers_fits_raw_units(loss):
    model = Gated()
    bp.fit(model, X, Y, loss=loss, goal=0.01 * Y.var())
    assert error(model) <= 0.01 * Y.var()


def test_inputs_that_the_model_also_compares_are_left_in_their_units():
    class Switched(Gated):
        def forward(self, x):
            return self.out(self.value(x).tanh() * (x > 3000))

    history = bp.fit(Switched(), X, Y, epochs=5)
    assert history.loss[-1] == pytest.approx(history.final_loss)


def test_forward_sees_the_users_own_numbers(compile):
    class Noisy(nn.Module):
        def __init__(self):
            self.net, self.noise = (
                nn.MLP([1, 10, 1], rng=0),
                10 * np.random.default_rng(0).normal(size=X.shape),
            )

        def forward(self, x):
            y = self.net(x + self.noise if self.training else x)
            return np.maximum(y, 100) if self.training else y

    model = Noisy()
    bp.fit(model, X, Y, loss=nn.huber_loss, compile=compile)
    assert error(model) < 0.01 * Y.var()


@pytest.mark.parametrize("settings", [{}, {"loss": nn.huber_loss}])
def test_the_end_layers_may_be_called_directly_and_their_weights_used_by_hand(settings):
    class ByHand(Gated):
        def forward(self, x):
            if self.training:
                return (x @ self.value.weight.T + self.value.bias).tanh() @ self.out.weight.T + self.out.bias
            return self.out.forward(self.value.forward(x).tanh())

    model = ByHand()
    bp.fit(model, X, Y, epochs=500, **settings)
    assert error(model) < 0.01 * Y.var()


def test_class_numbers_are_not_scaled():
    labels, model = np.arange(64) // 8, nn.MLP([1, 10, 8], rng=0)
    bp.fit(model, X, labels, loss=nn.cross_entropy, epochs=300)
    assert (model(X).data.argmax(1) == labels).mean() > 0.9


@pytest.mark.parametrize("kind", [optim.Adam, lambda params: optim.SGD(params, 1e-3)])
def test_the_users_own_optimiser_is_not_rescaled_and_the_history_says_why_it_failed(kind):
    model = nn.MLP([1, 10, 1], rng=0)
    history = bp.fit(model, X, Y, kind(model.parameters()), epochs=50)
    assert "X runs from 2000 to 4000" in history.learned_nothing
    assert f"Nothing was learned: {history.learned_nothing}" in str(history)


def test_data_near_one_trains_as_under_the_users_own_adam():
    ours, theirs = nn.MLP([1, 5, 1], rng=0), nn.MLP([1, 5, 1], rng=0)
    bp.fit(ours, U, WAVE, epochs=5, batch_size=8, rng=0)
    bp.fit(theirs, U, WAVE, optim.Adam(theirs.parameters()), epochs=5, batch_size=8, rng=0)
    assert_array_equal(weights(ours), weights(theirs))


def test_a_loss_that_calls_the_model_gets_it_in_raw_units():
    model = nn.MLP([1, 5, 1], rng=0)

    def loss(p, t):
        return nn.mse_loss(p, t) + nn.mse_loss(model([[5000.0]]), [[200.0]])

    history = bp.fit(model, X, Y, loss=loss, epochs=3, goal=0)
    assert history.loss[-1] == pytest.approx(loss(model(X), Y).item())


def test_validation_goes_back_to_the_best_weights_in_raw_units(compile):
    model, wrong = nn.MLP([1, 10, 1], rng=0), 200 + 30 * U
    history = bp.fit(model, X, Y, batch_size=8, validation=(X, wrong), rng=0, compile=compile)
    assert history.stop_reason == "validation"
    assert error(model, X, wrong) == pytest.approx(min(history.val_loss), rel=1e-9)
