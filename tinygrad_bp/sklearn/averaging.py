"""The mean of the folds' networks, as one network. It predicts with a fifth of an `nn.Ensemble`'s ops."""

import copy

import numpy as np

from .. import nn
from ..autograd import Value
from ..autograd.base.types import Operand
from .modules import Dense, Ramps


def wide_mlp(networks: list[nn.Sequential]) -> nn.Module:
    """For MLPs with at most one hidden layer: the MLP that has the hidden units of them all."""
    *hidden, outputs = zip(*networks)
    weights, bias = [x.weight.data for x in outputs], np.mean([x.bias.data for x in outputs], axis=0)
    if not hidden:
        return nn.Sequential(_linear(np.mean(weights, axis=0), bias))
    firsts, activations = hidden
    first = _linear(np.vstack([x.weight.data for x in firsts]), np.hstack([x.bias.data for x in firsts]))
    return nn.Sequential(first, activations[0], _linear(np.hstack(weights) / len(networks), bias))


def _linear(weight: np.ndarray, bias: np.ndarray) -> nn.Linear:
    layer = nn.Linear(*weight.T.shape, rng=0)
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


class StackedRamps(nn.Module):
    """The mean of networks of `Ramps` and of `Dense` layers with SiLU between, as batched products.

    Their ramps have the same knots, so they are computed once.
    """

    def __init__(self, networks: list[nn.Sequential]) -> None:
        self.ramps: Ramps | None = None
        self.weights, self.biases, self.activation = [], [], nn.SiLU()
        for layers in zip(*networks):
            if isinstance(layers[0], Ramps):
                self.ramps = copy.copy(layers[0])
                self.ramps.heights = Value(np.concatenate([x.heights.data for x in layers], axis=1))
            elif isinstance(layers[0], Dense):
                weights, biases = zip(*(x.scaled() for x in layers))
                self.weights.append(Value(np.stack([weight.data.T for weight in weights])))
                self.biases.append(Value(np.stack([bias.data[None] for bias in biases])))

    def forward(self, x: Operand) -> Operand:
        members, features, _ = self.weights[0].shape
        inputs = x.shape[-1]
        rows = x.reshape(-1, inputs)
        h = rows @ self.weights[0][:, :inputs] + self.biases[0]  # (member, row, unit)
        if self.ramps is not None:
            columns, curves, _ = self.ramps.heights.shape
            by_member = (
                self.ramps.curves(rows).reshape(columns, members, curves // members, -1).swapaxes(0, 1)
            )
            h = h + by_member.reshape(members, features - inputs, -1).mT @ self.weights[0][:, inputs:]
        for weight, bias in zip(self.weights[1:], self.biases[1:]):
            h = self.activation(h) @ weight + bias
        return h.mean(axis=0).reshape(*x.shape[:-1], h.shape[-1])

    def __repr__(self) -> str:
        return f"StackedRamps({len(self.weights[0])} networks)"
