"""The model in `held_code.npz`, which holds functions in every way that a file records.

Version 0.2.0 wrote the file on Python 3.11, with `bp.save(written(), "held_code.npz")`. Never rewrite it.
"""

import dataclasses
import functools

import numpy as np

import tinygrad_bp as bp
from tinygrad_bp import Value, nn

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.5]])
cube = bp.Op("cube", lambda x: x**3, lambda g, y, x: g * 3 * x**2)


@dataclasses.dataclass
class Shift:
    by: float


def double(x):
    return 2 * x


def powers(gain=0.5):
    return lambda x, degrees=(1, 2): sum([gain * x**k for k in degrees])


class HeldCode(nn.Module):
    def __init__(self, seed, features=None):
        hidden = nn.Linear(3, 3, rng=seed)
        self.features = features or powers()
        self.own = nn.Sequential(lambda x: hidden(x), double, cube, bp.jit(double), bp.vmap(double))
        self.numpy = nn.Sequential(np.sin, functools.partial(np.clip, a_min=-0.9, a_max=0.9 + seed))
        self.built_in = nn.Sequential(
            bp.relu, bp.softplus, bp.sigmoid, Value.tanh, bp.log_softmax, bp.softmax
        )
        self.loss, self.shift = nn.mse_loss, None

    def calibrate(self, by):
        self.shift = Shift(by)

    def forward(self, x):
        return self.built_in(self.numpy(self.own(self.features(x)))) + self.shift.by


def written():
    model = HeldCode(seed=0)
    model.calibrate(0.25)
    model.expected = model(X).data
    return model
