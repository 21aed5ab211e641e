"""The user's side of the fixtures. The pickles name this module, so its classes must stay here."""

import numpy as np

from tinygrad_bp import Value, nn

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.5], [-2.0, 1.0, 0.75], [0.0, -0.5, -1.25]])
COLUMNS = ["wing", "antenna", "mass"]


class Own(nn.Module):
    """Keeps its numbers in every way that a model file records."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.inner = nn.Sequential(nn.Linear(3, 2, rng=rng), np.tanh)
        self.heads = {"main": nn.Linear(2, 1, rng=rng)}
        self.gain = Value(rng.normal(), name="gain")
        self.mean, self.order = rng.normal(size=3), rng.permutation(3)
        self.shifts = [rng.normal(size=2)]
        self.temperature, self.floor = float(rng.uniform(1, 2)), np.float64(rng.normal())

    def forward(self, x):
        hidden = self.inner((x - self.mean)[:, self.order]) + self.shifts[0]
        return self.gain * self.heads["main"](hidden) / self.temperature + self.floor
