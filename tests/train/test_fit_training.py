"""The steps that `fit` takes."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tests.train.lines import X, Y, descend, line, mean_squared_error, weights
from tinygrad_bp import Value, nn, optim


@pytest.mark.parametrize("batch_size", [1, 4, None, 99])
def test_batches_take_the_steps_of_a_loop_written_by_hand(batch_size, compile):
    model, expected, losses = line(), np.zeros(2), []
    history = descend(model, epochs=5, batch_size=batch_size, shuffle=False, compile=compile)
    rows, size = np.c_[X, np.ones(10)], batch_size or 10
    for _ in range(5):
        errors = []
        for start in range(0, 10, size):
            batch = rows[start : start + size]
            errors.append(batch @ expected - Y[start : start + size, 0])
            expected -= 0.1 * 2 * errors[-1] @ batch / len(batch)
        losses.append(np.mean(np.concatenate(errors) ** 2))
    assert_allclose(weights(model), expected)
    assert_allclose(history.loss, losses)
    assert history.final_loss == pytest.approx(mean_squared_error(model))


@pytest.mark.parametrize("kind", [lambda params: optim.SGD(params, 0.05, momentum=0.9), optim.Adam])
def test_twenty_calls_of_one_epoch_equal_one_call_of_twenty(kind, compile):
    models = [nn.MLP([1, 3, 1], rng=0) for _ in range(2)]
    for model, calls in zip(models, (1, 20)):
        optimizer = kind(model.parameters())
        for _ in range(calls):
            bp.fit(model, X, Y, optimizer, epochs=20 // calls, batch_size=4, shuffle=False, compile=compile)
    assert_array_equal(*map(weights, models))


def test_shuffling_meets_each_row_once_with_its_own_target_in_a_new_order():
    seen = []

    def loss(prediction, target):
        seen.append(target.ravel())
        return nn.mse_loss(prediction, target)

    def forget(history):
        if history.epochs == 1:
            seen.clear()

    history = descend(
        line(2, 1), loss=loss, epochs=3, batch_size=5, min_change=0, callback=forget, compile=False
    )
    second, third = np.concatenate(seen[:2]), np.concatenate(seen[2:4])
    assert sorted(second) == sorted(third) == Y.ravel().tolist() != second.tolist() != third.tolist()
    assert max(history.loss) < 1e-30


def test_a_seed_repeats_a_shuffled_run_on_either_loop(compile):
    models = [line(), line(), line()]
    for model, seed, loop in zip(models, (1, 1, 2), (False, compile, compile)):
        descend(model, epochs=4, batch_size=3, validation=0.2, rng=seed, compile=loop)
    assert_allclose(weights(models[0]), weights(models[1]))
    assert not np.allclose(weights(models[0]), weights(models[2]))


@pytest.mark.parametrize("loss", [nn.mse_loss, nn.sse_loss])
def test_row_weights_give_the_weighted_least_squares_line(loss, compile):
    model = line()
    descend(model, [0, 1, 2, 3], [1, 3, 4, 99], 0.05, loss=loss, sample_weight=[1, 1, 2, 0], compile=compile)
    assert_allclose(weights(model), [16 / 11, 13 / 11], rtol=1e-6)


@pytest.mark.parametrize(
    "loss",
    [
        nn.mse_loss,
        nn.sse_loss,
        lambda p, t, sample_weight: nn.mse_loss(p, t, sample_weight),
        lambda p, t, sample_weight: (sample_weight * (p - t)[:, 0] ** 2).sum(),
        lambda p, t, sample_weight: (sample_weight * (p - t)[:, 0] ** 2).mean(),
    ],
)
def test_row_weights_still_count_when_each_row_is_a_batch(loss):
    model = line()
    history = descend(model, [0, 0], [0, 1], 0.005, loss=loss, sample_weight=[1, 3], batch_size=1, epochs=300)
    assert model.bias.item() == pytest.approx(0.75, abs=0.02)
    assert history.loss[-1] == pytest.approx(history.final_loss, rel=0.05)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_classifier_learns_from_class_numbers(dtype, compile):
    x, labels = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 2]
    model = nn.MLP([2, 6, 3], "relu").astype(dtype)
    optimizer = optim.Adam(model.parameters(), lr=0.05)
    bp.fit(model, x, labels, optimizer, nn.cross_entropy, goal=0.01, batch_size=3, compile=compile)
    assert model(x).data.argmax(1).tolist() == labels
    assert model(x).dtype == dtype


def test_frozen_and_omitted_parameters_stay_put(compile):
    model = nn.MLP([1, 2, 1])
    optimizer = optim.SGD([model[0].weight, *model[2].parameters()], weight_decay=0.1)
    model[0].weight.requires_grad = False
    before = model.state_dict()
    bp.fit(model, X, Y, optimizer, epochs=3, compile=compile)
    moved = [name for name, array in model.state_dict().items() if (array != before[name]).any()]
    assert moved == ["2.weight", "2.bias"]


def test_old_gradients_and_no_grad_make_no_difference(compile):
    model, clean = line(), line()
    model(X).sum().backward()
    with bp.no_grad():
        descend(model, epochs=2, compile=compile)
    descend(clean, epochs=2, compile=compile)
    assert_array_equal(weights(model), weights(clean))


def test_a_plain_function_is_a_model():
    slope, intercept = Value(0.0), Value(0.0)
    bp.fit(lambda x: slope * x + intercept, X, Y.ravel(), optim.SGD([slope, intercept], 0.5), goal=1e-16)
    assert_allclose([slope.item(), intercept.item()], [2, 1])


def test_a_loss_may_have_parameters_of_its_own():
    model, shift = nn.Linear(1, 1, bias=False), Value(0.0)
    optimizer = optim.SGD([model.weight, shift], 0.5)
    bp.fit(model, X, Y, optimizer, lambda p, t: nn.mse_loss(p + shift, t), goal=1e-16)
    assert shift.item() == pytest.approx(1)


def test_a_model_may_remember_its_last_output():
    class Remembering(nn.Linear):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last

    model = Remembering(1, 1)
    model(X)
    assert descend(model, goal=1e-6).stop_reason == "goal"


def test_mini_batches_never_hold_a_hidden_layer_for_all_rows():
    x = np.linspace(-1, 1, 100_000)
    model = nn.MLP([1, 50, 1])
    tracemalloc.start()
    history = descend(model, x, x, 0.001, epochs=1, batch_size=2000, compile=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 * 50 * 8 / 2
    assert history.final_loss == pytest.approx(mean_squared_error(model, x, x[:, None]))


@pytest.mark.parametrize("steps, ran_out", [(5, True), (20, False)])
def test_the_summary_says_when_a_schedule_ran_out_before_the_end(steps, ran_out):
    model, x = nn.Linear(1, 1), np.linspace(-1, 1, 8)
    optimizer = optim.SGD(model.parameters(), lr=optim.cosine(0.1, steps))
    history = bp.fit(model, x, 2 * x, optimizer, epochs=5, batch_size=2)
    assert history.last_lr == pytest.approx(0 if ran_out else 0.05 * (1 + np.cos(np.pi * 19 / 20)))
    assert ("counts steps" in str(history)) == ran_out


@pytest.mark.parametrize("lr, rose", [(0.1, False), (1.1, True)])
def test_the_summary_says_when_training_made_the_loss_worse(lr, rose):
    model, x = nn.Linear(1, 1), np.linspace(-1, 1, 8)
    model.weight.data, model.bias.data = [[2.0]], [0.5]
    history = bp.fit(model, x, 2 * x, optim.SGD(model.parameters(), lr=lr), epochs=3)
    assert history.initial_loss == pytest.approx(0.25)
    assert ("above the loss at the start, 0.25" in str(history)) == rose
