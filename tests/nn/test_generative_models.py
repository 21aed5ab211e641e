"""A VAE and a diffusion model, as a student would write them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tinygrad_bp import Value, nn, optim

pytest.importorskip("llvmlite")

# Two tight clusters, at (1, 1) and at (-1, -1).
X = np.resize([1.0, -1.0], (256, 1)) + 0.05 * np.random.default_rng(0).normal(size=(256, 2))


def assert_look_like_the_data(samples):
    """A Gaussian with the data's covariance has under a third of its samples this near."""
    for centre in (1, -1):
        assert (np.linalg.norm(samples - centre, axis=1) < 0.35).mean() > 0.3


def assert_repeats_and_equals_eager(train):
    losses = train(20, bp.jit)[1]
    assert_array_equal(losses, train(20, bp.jit)[1])
    assert_allclose(losses, train(20, lambda step: step)[1], rtol=1e-8)


class VAE(nn.Module):
    def __init__(self):
        self.encoder, self.decoder = nn.MLP([2, 16, 2]), nn.MLP([1, 16, 2])

    def forward(self, x):
        mean, log_variance = np.split(self.encoder(x), 2, axis=1)
        z = mean + np.exp(log_variance / 2) * bp.randn(*mean.shape)
        return self.decoder(z), mean, log_variance


def vae_loss(outputs, x):
    reconstruction, mean, log_variance = outputs
    divergence = (mean**2 + np.exp(log_variance) - 1 - log_variance).mean() / 2
    return 20 * nn.mse_loss(reconstruction, x) + divergence


def train_vae(steps, jit):
    bp.manual_seed(0)
    model = VAE()
    optimizer = optim.Adam(model.parameters(), lr=0.01)

    @jit
    def step(data):
        x = data[bp.randint(0, len(data), 32)]
        optimizer.zero_grad()
        loss = vae_loss(model(x), x)
        loss.backward()
        optimizer.step()
        return loss

    return model, [step(X).item() for _ in range(steps)]


def test_a_vae_learns_by_jit():
    model, _ = train_vae(2000, bp.jit)
    assert_look_like_the_data(model.decoder(bp.randn(500, 1)).data)
    assert_repeats_and_equals_eager(train_vae)


def test_a_vae_learns_by_default_fit():
    def train(epochs=300, **options):
        bp.manual_seed(0)
        model = VAE()
        optimizer = optim.Adam(model.parameters(), lr=0.01)
        return model, bp.fit(
            model, X, X, loss=vae_loss, optimizer=optimizer, batch_size=32, epochs=epochs, **options
        )

    model, history = train()
    assert history.compiled
    assert_look_like_the_data(model.decoder(bp.randn(500, 1)).data)
    assert history.loss == train()[1].loss
    assert_allclose(history.loss[:5], train(5, compile=False)[1].loss, rtol=1e-8)


T = 30
BETAS = np.linspace(0.001, 0.3, T)
ALPHA_BARS = np.cumprod(1 - BETAS)


class Denoiser(nn.Module):
    def __init__(self):
        self.time, self.first = nn.Embedding(T, 32), nn.Linear(2, 32)
        self.rest = nn.Sequential(nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))

    def forward(self, x, t):
        return self.rest(self.first(x) + self.time(t))


def train_denoiser(steps, jit):
    bp.manual_seed(0)
    model, alpha_bars = Denoiser(), Value(ALPHA_BARS, requires_grad=False)
    optimizer = optim.Adam(model.parameters(), lr=0.005)

    @jit
    def step(x):
        t, noise = bp.randint(0, T, len(x)), bp.randn(*x.shape)
        kept = alpha_bars[t][:, None]
        optimizer.zero_grad()
        loss = nn.mse_loss(model(np.sqrt(kept) * x + np.sqrt(1 - kept) * noise, t), noise)
        loss.backward()
        optimizer.step()
        return loss

    return model, [step(X).item() for _ in range(steps)]


def test_a_diffusion_model_learns_and_samples_in_a_compiled_loop():
    model, _ = train_denoiser(1000, bp.jit)

    def denoise(x, level):
        t, beta, alpha_bar = level
        mean = (x - beta / np.sqrt(1 - alpha_bar) * model(x, t)) / np.sqrt(1 - beta)
        return mean + np.sqrt(beta) * bp.randn(*x.shape), None

    @bp.jit
    def sample():
        return bp.scan(denoise, bp.randn(500, 2), (np.arange(T)[::-1], BETAS[::-1], ALPHA_BARS[::-1]))[0]

    with bp.no_grad():
        assert_look_like_the_data(sample())
    assert_repeats_and_equals_eager(train_denoiser)
