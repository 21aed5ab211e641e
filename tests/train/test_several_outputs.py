"""`fit` of a model that returns a tuple, a list or a dict."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_bp as bp
from tinygrad_bp import nn, optim

X = np.random.default_rng(0).normal(size=(30, 2))
Y = X[:, 0] - X[:, 1]


class Heads(nn.Module):
    """Gives a column, a wider array, an array with its rows second, and one number."""

    def __init__(self, pack=tuple):
        self.body, self.head, self.pack = nn.Linear(2, 20, rng=0), nn.Linear(20, 1, rng=1), pack

    def forward(self, x):
        hidden = self.body(x)
        return self.pack([self.head(hidden), hidden, hidden[None], (self.head.weight**2).sum()])


def mean_loss(outputs, y):
    return ((outputs[0] - y) ** 2).mean() + 0.01 * (outputs[1] ** 2).mean() + 0.01 * outputs[3]


def sum_loss(outputs, y):
    return ((outputs[0] - y) ** 2).sum() + (outputs[2][0] * y).sum()


@pytest.mark.parametrize("pack", [tuple, list, lambda outputs: dict(enumerate(outputs))])
def test_it_takes_the_steps_of_a_loop_by_hand(pack, compile):
    model, twin = Heads(pack), Heads()
    settings = {"validation": (X[:7], Y[:7]), "batch_size": 15, "shuffle": False, "compile": compile}
    history = bp.fit(model, X, Y, optim.SGD(model.parameters()), mean_loss, epochs=3, **settings)
    optimizer = optim.SGD(twin.parameters())
    for rows in [slice(15), slice(15, 30)] * 3:
        optimizer.zero_grad()
        mean_loss(twin(X[rows]), Y[rows, None]).backward()
        optimizer.step()
    assert_allclose(model.body.weight.data, twin.body.weight.data)
    assert history.val_loss[-1] == pytest.approx(mean_loss(twin(X[:7]), Y[:7, None]).item())


@pytest.mark.parametrize("loss", [mean_loss, sum_loss])
def test_the_batches_losses_make_up_the_loss_on_all_rows(loss):
    model = Heads()
    history = bp.fit(model, X, Y, optim.SGD(model.parameters(), lr=0), loss, epochs=1, batch_size=7)
    assert history.loss[0] == pytest.approx(loss(model(X), Y[:, None]).item())


def test_no_accuracy_is_claimed():
    labels = np.arange(30) % 3
    history = bp.fit(Heads(), X, labels, loss=lambda outputs, y: nn.cross_entropy(outputs[1], y), epochs=2)
    assert history.epochs == 2 and history.accuracy == []


def test_inputs_in_raw_units_are_made_up_for_and_a_second_fit_continues():
    model, raw = Heads(), 3000 + 1000 * X
    first = bp.fit(model, raw, Y, loss=mean_loss, epochs=200)
    assert nn.mse_loss(model(raw)[0], Y).item() < 0.01
    assert bp.fit(model, raw, Y, loss=mean_loss, epochs=1).loss[0] == pytest.approx(first.final_loss)


def test_what_takes_one_output_says_so():
    model = Heads()
    with pytest.raises(TypeError, match=r"tuple of outputs.*nn.mse_loss\(outputs\[0\], y\)"):
        bp.fit(model, X, Y)
    with pytest.raises(ValueError, match="returns several"):
        bp.fit(model, X, Y, optim.LevenbergMarquardt(model.parameters()), mean_loss)


class OwnLoss(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(2, 2, rng=0)

    def forward(self, x):
        return nn.mse_loss(self.layer(x), x)


@pytest.mark.parametrize("x", [X, 10 * X], ids=["standard", "raw units"])
def test_a_model_may_return_its_own_loss_for_whole_batches(x):
    model = OwnLoss()
    before = model(x).item()
    history = bp.fit(model, x, Y, loss=lambda own, y: own, epochs=20)
    assert history.final_loss == pytest.approx(model(x).item()) and history.final_loss < before
    with pytest.raises(ValueError, match="Return each row's outputs"):
        bp.fit(model, x, Y, loss=lambda own, y: own, batch_size=8)


class VAE(nn.Module):
    def __init__(self):
        self.encoder, self.decoder = nn.Linear(2, 2), nn.Linear(1, 2)

    def forward(self, x):
        mean, log_variance = np.split(self.encoder(x), 2, axis=1)
        return self.decoder(mean + np.exp(log_variance / 2) * bp.randn(*mean.shape)), mean, log_variance


def negative_elbo(outputs, x):
    reconstruction, mean, log_variance = outputs
    divergence = (mean**2 + np.exp(log_variance) - log_variance - 1).sum(1)
    return (((reconstruction - x) ** 2).sum(1) + divergence).mean() / 2


def test_a_linear_vae_finds_probabilistic_pca_and_compiles_and_repeats():
    pytest.importorskip("llvmlite")
    points = np.random.default_rng(0).normal(size=(200, 2)) * [1.9, 0.3]

    def trained():
        bp.manual_seed(0)
        vae = VAE()
        return vae, bp.fit(vae, points, points, loss=negative_elbo, epochs=600, batch_size=20)

    vae, history = trained()
    assert history.compiled and history.loss == trained()[1].loss
    # With noise of variance 1, the decoder's squared length is the largest variance less 1.
    assert np.square(vae.decoder.weight.data).sum() == pytest.approx(points[:, 0].var() - 1, rel=0.1)
    assert history.loss[-1] == pytest.approx(history.final_loss, rel=0.2)
