"""What `fit` reads from a loss's graph."""

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.train.lines import X, Y, descend, line, weights
from tinygrad_bp import nn, optim

SQUARES = [
    nn.mse_loss,
    nn.sse_loss,
    lambda p, t: 0.5 * nn.mse_loss(p, t),
    lambda p, t: 1.01 * nn.mse_loss(p, t),
    lambda p, t: nn.sse_loss(p, t) / 101,
    lambda p, t: np.square(t - p).mean(),
    lambda p, t: 100 * ((p - t) * (p - t)).mean(),
    lambda p, t: ((p - t) ** 2).sum() / len(t),
    lambda p, t: ((p - t) ** 2).sum() * (0.3 / len(t)),
    lambda p, t: ((p - t) ** 2).sum() / 100,
    lambda p, t: (p - t).ravel() @ (p - t).ravel(),
    lambda p, t: np.dot((p - t).ravel(), (p - t).ravel()) / t.size,
    lambda p, t: np.einsum("ij,ij->", p - t, p - t),
    lambda p, t: np.linalg.norm(p - t) ** 2,
    lambda p, t: (abs(p / 3 - t / 3) ** 2).sum(1).mean(),
    lambda p, t: sum((p - t) ** 2),
    lambda p, t: sum((a - b) ** 2 for a, b in zip(p, t)) / len(t),
]
OTHERS = [
    nn.mae_loss,
    lambda p, t: nn.huber_loss(p, t, delta=1e9),
    lambda p, t: nn.mse_loss(p, t) + 1,
    lambda p, t: -nn.mse_loss(p, t),
    lambda p, t: nn.mse_loss(p, t) + nn.mae_loss(p, t),
    lambda p, t: ((p - t) ** 4).sum(),
    lambda p, t: ((p - 2 * t) ** 2).sum(),
    lambda p, t: np.minimum((p - t) ** 2, 1e9).mean(),
    lambda p, t: ((p - t) * abs(p - t)).sum(),
]


@pytest.mark.parametrize("loss", SQUARES + OTHERS)
def test_the_batches_losses_make_up_the_loss_on_all_rows(loss):
    history = descend(line(), lr=0, loss=loss, batch_size=3, epochs=1)
    assert history.loss[0] == pytest.approx(history.final_loss)


@pytest.mark.parametrize("loss", SQUARES)
def test_levenberg_marquardt_takes_a_squared_error_however_it_is_spelled(loss):
    model = line()
    history = bp.fit(model, X, Y + X**2, optim.LevenbergMarquardt(model.parameters()), loss)
    assert weights(model) == pytest.approx(np.polyfit(X[:, 0], (Y + X**2)[:, 0], 1))
    assert history.loss[-1] == pytest.approx(history.final_loss)


@pytest.mark.parametrize("loss", OTHERS)
def test_levenberg_marquardt_refuses_any_other_loss(loss):
    model = line()
    with pytest.raises(ValueError, match="squared errors"):
        bp.fit(model, X, Y, optim.LevenbergMarquardt(model.parameters()), loss)


@pytest.mark.parametrize(
    "weighted",
    [
        lambda e, w: (w * e**2).sum() / w.sum(),
        lambda e, w: np.average(e**2, weights=w),
        lambda e, w: (w / w.sum()) @ e**2,
        lambda e, w: ((np.sqrt(w) * e) ** 2).mean(),
        lambda e, w: w @ e**2,
    ],
)
def test_weighted_batches_make_up_the_weighted_loss(weighted):
    def loss(p, t, sample_weight):
        return weighted((p - t)[:, 0], sample_weight)

    settings = {"loss": loss, "sample_weight": np.arange(1, 11), "epochs": 1}
    model = line()
    for history in (
        descend(model, lr=0, batch_size=3, **settings),
        bp.fit(model, X, X**2, optim.LevenbergMarquardt(model.parameters()), **settings),
    ):
        assert history.loss[0] == pytest.approx(history.final_loss)
