"""Accuracy, class weights, images, tokens and batch normalisation in `fit`."""

import pickle
import tracemalloc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_bp as bp
from tinygrad_bp import nn, optim

RNG = np.random.default_rng(0)
X, ROW_WEIGHTS = RNG.normal(size=(23, 3)), RNG.uniform(0.5, 3, 23)
LABELS = X.argmax(1)
WEIGHTED = partial(nn.cross_entropy, weight=[1, 5, 100 / 101], label_smoothing=0.3)


def standing_still(model, x, y, loss, **options):
    return bp.fit(model, x, y, optim.SGD(model.parameters(), 0), loss, 2, min_change=0, **options)


@pytest.mark.parametrize(
    ("loss", "y", "weights"),
    [
        (nn.cross_entropy, np.eye(3)[LABELS], None),
        (WEIGHTED, LABELS, None),
        (WEIGHTED, LABELS[:, None], ROW_WEIGHTS),
        (partial(WEIGHTED, reduction="sum"), LABELS, ROW_WEIGHTS),
        (lambda p, t: nn.cross_entropy(p, t, weight=[100 / 101] * 3), LABELS, None),
        (lambda p, t: nn.cross_entropy(p / 2, t, reduction="none").mean(), LABELS, None),
    ],
)
def test_batches_add_up_to_the_loss_and_accuracy_of_all_rows(loss, y, weights, compile):
    model = nn.Linear(3, 3, rng=1)
    options = {"batch_size": 5, "sample_weight": weights, "validation": (X[:9], y[:9]), "compile": compile}
    history, right = standing_still(model, X, y, loss, **options), model(X).data.argmax(1) == LABELS
    options = {} if weights is None else {"sample_weight": weights}
    assert_allclose(history.loss, [loss(model(X), y, **options).item()] * 2)
    assert_allclose(history.accuracy, [np.average(right, weights=weights)] * 2)
    assert_allclose(history.val_accuracy, [right[:9].mean()] * 2)
    assert f"{right[:9].mean():.1%} in validation" in str(history)


def test_yes_or_no_scores_have_an_accuracy_which_with_a_goal_is_that_after_the_epoch(compile):
    model, y = nn.Linear(3, 1, rng=0), X[:, 0] > 0
    history = bp.fit(
        model, X, y, loss=nn.binary_cross_entropy_with_logits, epochs=30, goal=0, compile=compile
    )
    assert history.accuracy[-1] == np.mean((model(X).data[:, 0] > 0) == y) > history.accuracy[0]
    assert len(history.accuracy) == 30 and history.val_accuracy == []


@pytest.mark.parametrize(
    ("loss", "y"),
    [(nn.mse_loss, X), (lambda p, t: nn.cross_entropy(p, 2 - t), LABELS)],
    ids=["errors", "recoded"],
)
def test_other_losses_give_no_accuracy(loss, y):
    assert standing_still(nn.Linear(3, 3), X, y, loss).accuracy == []


def test_a_history_from_before_accuracy_loads_and_prints():
    old = bp.History([0.5], final_loss=0.5, stop_reason="epochs", optimizer="Adam")
    del old.accuracy, old.val_accuracy
    loaded = pickle.loads(pickle.dumps(old))
    assert loaded.accuracy == loaded.val_accuracy == [] and "Final loss 0.5" in str(loaded)


@pytest.mark.parametrize(("batch_size", "sizes"), [(11, [11, 12]), (22, [23]), (7, [7, 7, 7, 2])])
def test_a_last_row_joins_the_batch_before_it_under_batch_normalisation(batch_size, sizes, compile):
    model, twin = (nn.Sequential(nn.Linear(3, 3, rng=0), nn.BatchNorm1d(3)) for _ in range(2))
    options = {"batch_size": batch_size, "shuffle": False, "compile": compile}
    bp.fit(model, X, X**2, optim.SGD(model.parameters()), epochs=2, **options)
    optimizer = optim.SGD(twin.parameters())
    for x in np.split(X, np.cumsum(sizes)[:-1]) * 2:
        optimizer.zero_grad()
        nn.mse_loss(twin(x), x**2).backward()
        optimizer.step()
    assert_allclose(model(X).data, twin.eval()(X).data)


def test_batch_normalisation_gets_adam_and_raw_units():
    model = nn.Sequential(nn.Linear(3, 8, rng=0), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 1, rng=1))
    y = 5000 + 100 * X[:, 0]
    assert bp.fit(model, 300 + 50 * X, y, epochs=200, compile=False).optimizer == "Adam"
    assert abs(model(300 + 50 * X).data[:, 0] - y).max() < 20


@pytest.mark.parametrize("dtype", [np.uint8, float])
def test_a_vector_of_ids_stays_a_vector(dtype, compile):
    model, ids = nn.Embedding(5, 5, rng=0), np.arange(5).astype(dtype)
    history = bp.fit(
        model,
        ids,
        [1, 2, 3, 4, 0],
        optim.Adam(model.parameters(), 0.3),
        nn.cross_entropy,
        20,
        compile=compile,
    )
    assert history.accuracy[-1] == 1


def test_images_of_bytes_are_learned():
    images = np.random.default_rng(0).integers(128, size=(80, 1, 4, 4)).astype(np.uint8)
    images[::2, :, 0] += 127
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2, rng=0))
    bp.fit(model, images, np.arange(80) % 2, loss=nn.cross_entropy, epochs=50, compile=False)
    assert (model(images).data.argmax(1) == np.arange(80) % 2).all()


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_scores_of_many_tokens_are_measured_a_block_at_a_time(reduction):
    rng, model = np.random.default_rng(0), nn.Embedding(400, 400, rng=0).astype(np.float32)
    (x, y), weights = rng.integers(400, size=(2, 100, 8)), rng.uniform(1, 2, 100)
    loss = partial(nn.cross_entropy, weight=np.arange(400), reduction=reduction)
    copies = 350  # of the table, whose loss is then known from one of them
    long_x, long_y, times = (
        np.tile(x, (copies, 1)),
        np.tile(y, (copies, 1)),
        1 if reduction == "mean" else copies,
    )
    options = {
        "batch_size": 64,
        "sample_weight": np.tile(weights, copies),
        "validation": (x, y),
        "compile": False,
    }
    tracemalloc.start()
    history = bp.fit(model, long_x, long_y, optim.SGD(model.parameters(), 0), loss, epochs=1, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < copies * model(x).data.nbytes / 2
    assert_allclose(
        [history.final_loss, history.loss[0]], times * loss(model(x), y, sample_weight=weights).item(), 1e-5
    )
    assert_allclose(history.val_loss[0], loss(model(x), y).item(), 1e-5)
    assert_allclose(history.val_accuracy[0], np.mean(model(x).data.argmax(-1) == y))
