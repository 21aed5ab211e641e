import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tinygrad_bp import Value, nn, optim

KINDS = [optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop]
X = np.linspace(-1, 1, 12)


def descend(optimizer, *gradients):
    for gradient in gradients:
        for p, g in zip(optimizer.params, gradient):
            p.grad = np.float64(g)
        optimizer.step()
    return [p.item() for p in optimizer.params]


def test_adamw_and_rmsprop_follow_their_formulas():
    a = r = 1.0
    mean = square = slow = 0.0
    for t, g in enumerate(gradients := [0.5, -2.0, 1.0], 1):
        mean, square, slow = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g * g, 0.99 * slow + 0.01 * g * g
        a = a * (1 - 0.1 * 0.01) - 0.1 * mean / (1 - 0.9**t) / ((square / (1 - 0.999**t)) ** 0.5 + 1e-8)
        r -= 0.1 * g / (slow**0.5 + 1e-8)
    for kind, expected in ((optim.AdamW, a), (optim.RMSprop, r)):
        assert_allclose(descend(kind([Value(1.0)], 0.1), *zip(gradients)), expected, rtol=1e-12)


def test_clipping_shortens_all_gradients_together_and_only_long_ones():
    optimizer = optim.SGD([Value(0.0), Value(0.0)], 1, max_grad_norm=1)
    assert_allclose(descend(optimizer, (30, 40)), [-0.6, -0.8])
    assert optimizer.params[0].grad == 30
    assert_allclose(descend(optimizer, (0.3, 0)), [-0.9, -0.8])
    optimizer.max_grad_norm = None
    assert_allclose(descend(optimizer, (30, 0)), [-30.9, -0.8])


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (optim.cosine(3, 2, final=1), [3, 2, 1, 1, 1]),
        (optim.step_decay(8, 2, 0.5), [8, 8, 4, 4, 2]),
        (optim.warm_up(3, 3), [1, 2, 3, 3, 3]),
        (optim.warm_up(optim.cosine(4, 2), 2), [2, 4, 4, 2, 0]),
    ],
)
def test_a_schedule_sets_the_rate_of_each_step(schedule, rates):
    optimizer = pickle.loads(pickle.dumps(optim.SGD([Value(0.0)], schedule)))
    for rate, total in zip(rates, np.cumsum(rates)):
        assert optimizer.lr == pytest.approx(rate)
        assert_allclose(descend(optimizer, [-1]), total)


def test_a_new_schedule_begins_when_it_is_set_and_a_number_ends_it():
    optimizer = optim.SGD([Value(0.0)], lambda step: 1)
    descend(optimizer, [-1], [-1])
    optimizer.lr = lambda step: 10 * step
    assert descend(optimizer, [-1], [-1]) == [12]
    optimizer.lr = 100
    assert descend(optimizer, [-1]) == [112]


def test_a_negative_rate_is_refused_before_anything_moves():
    optimizer = optim.Adam([Value(0.0)], lambda step: -1 - step)
    with pytest.raises(ValueError, match=r"-1\.0 at step 0"):
        descend(optimizer, [1])
    assert optimizer.params[0].item() == optimizer.steps.item() == 0


@pytest.mark.parametrize(
    "build",
    [
        lambda: optim.cosine(0.1, 0),
        lambda: optim.cosine(100, 0.1),
        lambda: optim.step_decay(0.1, 0.5, 10),
        lambda: optim.warm_up(-1, 5),
        lambda: optim.SGD([Value(0.0)], max_grad_norm=0),
        lambda: optim.RMSprop([Value(0.0)], alpha=1),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(ValueError, match="must be"):
        build()


def started(kind, lr):
    model = nn.MLP([1, 3, 1], rng=0)
    return model, kind(model.parameters(), lr, max_grad_norm=0.5)


def fitted(model, optimizer, epochs, **options):
    return bp.fit(model, X, X**2, optimizer, epochs=epochs, batch_size=5, shuffle=False, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_run_goes_on_at_the_same_step(kind, tmp_path):
    whole, half, resumed = (started(kind, optim.cosine(0.05, 12)) for _ in range(3))
    fitted(*whole, 4), fitted(*half, 2)
    bp.save(half[0], tmp_path / "run.npz", half[1])
    with pytest.raises(ValueError, match="that schedule"):
        bp.load(tmp_path / "run.npz", *started(kind, 0.05))
    bp.load(tmp_path / "run.npz", *resumed)
    fitted(*resumed, 2)
    assert_array_equal(resumed[0](X).data, whole[0](X).data)


@pytest.mark.parametrize("kind", KINDS)
def test_a_users_schedule_compiles_and_is_rewound_to_the_best_epoch(kind):
    pytest.importorskip("llvmlite")
    runs = [started(kind, lambda step: 0.05 / np.sqrt(1 + step)) for _ in range(2)]
    for (model, optimizer), compile in zip(runs, (False, True)):
        history = fitted(model, optimizer, 50, compile=compile, validation=(X, -X), patience=3)
        assert optimizer.schedule_step.item() == 3 * history.best_epoch < 3 * history.epochs
    assert_allclose(runs[0][0](X).data, runs[1][0](X).data, rtol=1e-9)


def test_a_schedule_with_an_if_stays_eager_and_may_start_at_zero():
    history = fitted(*started(optim.SGD, lambda step: 0 if step < 9 else 0.1), 400)
    assert (history.compiled, history.epochs) == (False, 400) and "`if`" in history.compile_reason
