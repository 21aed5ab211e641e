"""The losses of small models from a course on deep learning."""

import numpy as np

import tinygrad_bp as bp
from tinygrad_bp import Value, nn


def numbers(*shape):
    return np.random.default_rng(0).normal(size=shape)


class Forecaster(nn.Module):
    def __init__(self, **options):
        self.lstm, self.head = nn.LSTM(3, 8, **options), nn.Linear(8, 1)

    def forward(self, x):
        output, _ = self.lstm(x)
        return self.head(output[-1])


def built_in_lstm():
    return nn.mse_loss(Forecaster()(numbers(16, 5, 3)), numbers(5, 1))


class Cell(nn.Module):
    def __init__(self):
        self.ih, self.hh = nn.Linear(3, 32), nn.Linear(8, 32)

    def forward(self, x, h, c):
        i, f, g, o = np.split(self.ih(x) + self.hh(h), 4, axis=-1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h, c


def lstm_cell_in_a_loop():
    cell, state = Cell(), np.zeros((2, 5, 8))
    for x in numbers(16, 5, 3):
        state = cell(x, *state)
    return state[0].mean()


def lstm_of_plain_values():
    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    W, U = Value(numbers(3, 32)), Value(numbers(8, 32))
    h = c = np.zeros((5, 8))
    for x in numbers(16, 5, 3):
        z = x @ W + h @ U
        c = sigmoid(z[:, :8]) * c + sigmoid(z[:, 8:16]) * np.tanh(z[:, 16:24])
        h = sigmoid(z[:, 24:]) * np.tanh(c)
    return h.mean()


class VAE(nn.Module):
    def __init__(self):
        self.encoder, self.mu, self.logvar = nn.Linear(9, 6), nn.Linear(6, 2), nn.Linear(6, 2)
        self.decoder = nn.MLP([2, 6, 9], "relu")

    def forward(self, x):
        h = self.encoder(x).relu()
        mu, logvar = self.mu(h), self.logvar(h)
        z = mu + np.exp(0.5 * logvar) * bp.randn(*mu.shape)
        kl = -0.5 * (1 + logvar - mu**2 - np.exp(logvar)).sum(1).mean()
        return nn.mse_loss(self.decoder(z), x) + kl


def vae():
    return VAE()(numbers(5, 9))


class Block(nn.Module):
    def __init__(self):
        self.conv1, self.conv2 = nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 3, padding=1)
        self.bn1, self.bn2 = nn.BatchNorm2d(2), nn.BatchNorm2d(2)

    def forward(self, x):
        return (x + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))).relu()


def resnet():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), Block(), Block(), Block(), nn.Flatten(), nn.Linear(32, 3))
    return nn.cross_entropy(model(numbers(5, 1, 6, 6)), [0, 1, 2, 0, 1])


class Attend(nn.Module):
    def __init__(self):
        self.norm, self.attention = nn.LayerNorm(8), nn.MultiheadAttention(8, 2)

    def forward(self, x):
        h = self.norm(x)
        return x + self.attention(h, h, h, is_causal=True)[0]


def transformer():
    return nn.Sequential(nn.Embedding(6, 8), Attend(), Attend(), nn.Linear(8, 6))([0, 1, 2, 3, 4]).mean()


def rnn_of_small_matrices():
    ih, hh, h = nn.Linear(3, 4), nn.Linear(4, 4), np.zeros((4, 4))
    for x in numbers(5, 4, 3):
        h = np.tanh(ih(x) + hh(h))
    return nn.cross_entropy(nn.Linear(4, 2)(h), [0, 1, 0, 1])
