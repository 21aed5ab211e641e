"""Write the checkpoints of 0.2.0 into the current folder, with that release (commit cb33eb2) installed."""

import pickle
from pathlib import Path

import numpy as np

import tinygrad_bp as bp
from tests.released.models import X
from tinygrad_bp import nn


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))


def train(model, optimizer):
    bp.fit(model, X, np.sin(X[:, :1]), optimizer, epochs=3)


def main():
    bp.manual_seed(0)
    model = network()
    model[0].weight.requires_grad = model[0].bias.requires_grad = False
    optimizer = bp.optim.Adam(model.parameters(), lr=0.01)
    train(model, optimizer)
    Path("state.pickle").write_bytes(pickle.dumps((model.state_dict(), optimizer.state_dict()), protocol=4))
    model[1].bias.requires_grad = False  # The optimiser holds this one, but not the first layer's.
    bp.save(model, "frozen.npz", optimizer)
    Path("frozen.pickle").write_bytes(pickle.dumps((model, optimizer), protocol=4))
    train(model, optimizer)
    np.savez("expected.npz", **model.state_dict())


if __name__ == "__main__":
    main()
