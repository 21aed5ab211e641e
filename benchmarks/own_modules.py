"""Modules as users write them. `in_jax.py` has their twins."""

import numpy as np

import tinygrad_bp as bp
from tinygrad_bp import nn


class NextToken(nn.Module):
    """Scores for the next of 27 tokens, from the ids of the last three."""

    def __init__(self):
        self.table = bp.Value(np.random.default_rng(0).normal(size=(27, 10)))
        self.hidden, self.out = nn.Linear(30, 200), nn.Linear(200, 27)

    def forward(self, ids):
        return self.out(np.tanh(self.hidden(self.table[ids].reshape(len(ids), -1))))


class GatedResidual(nn.Module):
    def __init__(self):
        self.first, self.out = nn.Linear(8, 32), nn.Linear(32, 1)
        self.gates = [nn.Linear(32, 32) for _ in range(3)]
        self.updates = [nn.Linear(32, 32) for _ in range(3)]

    def forward(self, x):
        h = self.first(x)
        for gate, update in zip(self.gates, self.updates):
            h = h + bp.sigmoid(gate(h)) * np.tanh(update(h))
        return self.out(h)


class Recurrent(nn.Module):
    def __init__(self):
        self.read, self.recur, self.out = nn.Linear(4, 32), nn.Linear(32, 32, bias=False), nn.Linear(32, 1)

    def forward(self, x):
        def step(h, x_t):
            return np.tanh(self.read(x_t) + self.recur(h)), None

        h, _ = bp.scan(step, np.zeros((len(x), 32), x.dtype), x.transpose(1, 0, 2))
        return self.out(h)


class Attention(nn.Module):
    def __init__(self):
        self.query, self.key, self.value = (nn.Linear(32, 32, bias=False) for _ in range(3))
        self.mix, self.out = nn.Linear(32, 32), nn.Linear(32, 1)

    def forward(self, x):
        q, k, v = self.query(x), self.key(x), self.value(x)
        x = x + self.mix(bp.softmax(q @ k.transpose(0, 2, 1) / 32**0.5, axis=-1) @ v)
        return self.out(x.mean(1))


class Poisson(nn.Module):
    """u'' for a u that is 0 at both ends of [0, 1]. Fitting it to f solves u'' = f."""

    def __init__(self):
        self.net = nn.MLP([1, 32, 32, 1], init=nn.init.fan_in)

    def u(self, x):
        return x * (1 - x) * self.net(x.reshape(1))[0]

    def forward(self, x):
        return bp.vmap(bp.grad(bp.grad(self.u)))(x[:, 0])[:, None]
