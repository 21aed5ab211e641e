"""Models that between them use what people put in networks. Each takes rows of three numbers."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tinygrad_bp import Op, Value, nn, scan, vmap

X = np.random.default_rng(1).normal(size=(40, 3))

cube = Op("cube", lambda x: x * x * x, lambda g, y, x: g * 3 * x * x)


class Net(nn.Module):
    """A user's own Module, whose forward is `formula(self, x)`."""

    def __init__(self, formula):
        self.formula = formula
        self.square, self.two, self.four = nn.Linear(3, 3), nn.Linear(2, 2), nn.Linear(4, 2)
        self.gain = Value(1.5)

    def forward(self, x):
        return self.formula(self, x)


def recurrent(m, x):
    h = np.zeros((len(x), 2))
    for t in range(3):
        h = np.tanh(m.two(h) + x[:, t : t + 1])
    return h


def layer_norm(m, x):
    h = m.square(x)
    h = h - h.mean(axis=1, keepdims=True)
    return m.gain * h / np.sqrt((h**2).mean(axis=1, keepdims=True) + 1e-5)


def attention(m, x):
    tokens = m.square(x).reshape(len(x), 3, 1) * np.array([1.0, -0.5])
    return ((m.two(tokens) @ tokens.mT).softmax() @ tokens).sum(axis=1)


FORMULAS = {
    "skip": lambda m, x: x + m.square(np.tanh(m.square(x))),
    "flatten": lambda m, x: m.square(x.reshape(len(x), -1)),
    "fold into rows": lambda m, x: np.tanh(m.square(x).reshape(-1, 1) * m.gain).reshape(-1, 3),
    "slice": lambda m, x: m.two(x[:, :2]) * x[..., -1, None] + x[:, [2, 2]] + x[:, ::-1][:, 1:],
    "concatenate": lambda m, x: m.four(np.concatenate([x, np.ones((len(x), 1))], axis=1)),
    "no columns": lambda m, x: m.square(np.concatenate([np.tanh(x[..., []]), x], axis=1)),
    "stack": lambda m, x: m.two(np.stack([x[:, 0] * x[:, 1], np.sin(x[:, 2])], axis=1)),
    "columns first": lambda m, x: (m.square.weight @ x.T)[1:].T + m.square.bias[0],
    "own matrices": lambda m, x: np.tanh(x @ m.square.weight.T + m.square.bias) @ m.square.bias,
    "reductions": lambda m, x: m.square(x).max(axis=1) - x.min(axis=1) + x.mean(axis=1) * x.sum(axis=-1),
    "leaky": lambda m, x: np.where((x > 0) & ~(x >= 1), x, 0.1 * m.square(x)) + (x != 2) * x,
    "masks": lambda m, x: ((x > 0) * (x < 1)) * m.square(x) + ((x > 0) + (x > 1)) * x,
    "masks as numbers": lambda m, x: ((x > 0) + 0.0 + (x > 1) > 1) * x + np.logical_and(x, np.floor(x)) * x,
    "swish": lambda m, x: (h := m.square(x)) * h.sigmoid() + h * (1.702 * h).sigmoid(),
    "gelu": lambda m, x: 0.5 * (h := m.square(x)) * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h**3))),
    "scaled product": lambda m, x: (x / 3) @ m.square.weight * 0.1,
    "softplus": lambda m, x: m.square(x).softplus() + np.log1p(abs(x)),
    "log softmax": lambda m, x: m.square(x).log_softmax() + x.logsumexp(axis=1, keepdims=True),
    "signs": lambda m, x: 1 - (-x) ** 2 - (x - (2 - x)) / (-3 * np.exp(m.gain)) + 2 ** -np.cos(x) - -x * x,
    "clamp": lambda m, x: np.minimum(np.maximum(m.square(x), -0.5), x) + np.sign(x) * np.floor(x),
    "rearranged": lambda m, x: np.roll(m.square(x), 1, axis=1) * np.repeat(np.flip(x, 1), 2, axis=1)[:, 1:4],
    "convolution": lambda m, x: sliding_window_view(np.pad(x, ((0, 0), (1, 1))), 3, axis=1) @ m.square.bias,
    "einsum": lambda m, x: np.einsum("bi,oi->bo", x, m.square.weight) / x.std(axis=1, keepdims=True),
    "elu": lambda m, x: np.where(x > 0, np.arctan(m.square(x)), np.expm1(np.clip(x, -1, 0))).cumsum(axis=1),
    "twins": lambda m, x: (h := np.tanh(m.square(np.concatenate([x, -x]))))[: len(x)] * h[len(x) :],
    "tiled": lambda m, x: np.tile(m.square.bias, (len(x), 1)) * x[np.arange(len(x)), 1][:, None],
    "own op": lambda m, x: cube(m.square(x)).detach(),
    "recurrent": recurrent,
    "scan": lambda m, x: scan(lambda h, t: (np.tanh(m.two(h) + t[:, None]), None), x[:, :2], x.T)[0],
    "vmap": lambda m, x: vmap(lambda row: np.tanh(m.square(row)) * row.sum())(x),
    "layer norm": layer_norm,
    "attention": attention,
}


def scaled(last):
    members = nn.Ensemble(nn.MLP([3, 4, 2]), nn.MLP([3, 5, 2], "relu"))
    return nn.Sequential(nn.Rescale([0.5, -1, 0], [2, 0.3, 1]), members, last)


def tied():
    shared, first, last = nn.Linear(3, 3), nn.Linear(3, 3, bias=False), nn.Linear(3, 3)
    last.weight = first.weight
    last.bias.requires_grad = False
    return nn.Sequential(first, shared, nn.Sequential(nn.Tanh(), shared), last, nn.Softmax(axis=1))


BUILT_IN = {
    "linear": lambda: nn.Linear(3, 1),
    "sigmoid": lambda: nn.MLP([3, 5, 4, 2], "sigmoid"),
    "regressor": lambda: scaled(nn.Rescale([-5, 2], [1000, 1e-3])),
    "classifier": lambda: scaled(nn.Softmax()),
    "tied": tied,
}
MODELS = BUILT_IN | {name: lambda formula=formula: Net(formula) for name, formula in FORMULAS.items()}
