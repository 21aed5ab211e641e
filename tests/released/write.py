"""Write a release's fixtures into the current folder, which is named after its version.

Run it from an environment with that release installed. Fixtures are written once and never again.
"""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd

import tinygrad_bp as bp
from tests.released.models import COLUMNS, Own, X
from tinygrad_bp import nn
from tinygrad_bp.sklearn import BPClassifier, BPRegressor


def tied_and_frozen():
    first, second, last = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1, bias=False)
    second.weight = first.weight
    last.weight.requires_grad = False
    return nn.Sequential(first, nn.Tanh(), second, nn.ReLU(), first, last)


def after_backward(model):
    model(X).sum().backward()
    return model


def main():
    bp.manual_seed(0)
    members = nn.MLP([3, 2, 2], "sigmoid"), nn.MLP([3, 3, 2], "relu")
    files = {
        "mlp": nn.MLP([3, 4, 2]),
        "ensemble": nn.Sequential(nn.Rescale([1, 0, -1], [0.5, 2, 1]), nn.Ensemble(*members), nn.Softmax()),
        "float32": nn.MLP([3, 4, 1]).astype(np.float32),
        "tied_and_frozen": tied_and_frozen(),
        "own": Own(0),
    }
    modules = {"module": after_backward(tied_and_frozen()), "own_module": Own(0)}

    x = np.random.default_rng(0).normal(size=(40, 3))
    y, labels = 100 + 10 * np.sin(x[:, :2]), np.array(["af", "apf", "other"])[x.argmax(1)]
    small = {"hidden_layer_sizes": 3, "max_iter": 5, "random_state": 0}
    frame = pd.DataFrame(x, columns=COLUMNS)
    estimators = {
        "regressor_lm": BPRegressor(solver="lm", n_networks=2, **small).fit(x, y[:, 0]),
        "regressor_adam": BPRegressor(solver="adam", n_networks=1, **small).fit(x, y),
        "regressor_frame": BPRegressor(solver="lm", n_networks=1, **small).fit(frame, y[:, 0]),
        "regressor_after_backward": BPRegressor(solver="lm", n_networks=1, **small).fit(x, y[:, 0]),
        "classifier": BPClassifier(n_networks=2, **small).fit(x, labels),
    }
    after_backward(estimators["regressor_after_backward"].model_)

    expected = {name: model(X).data for name, model in (files | modules).items()}
    for name, estimator in estimators.items():
        expected[name] = estimator.predict(pd.DataFrame(X, columns=COLUMNS) if "frame" in name else X)
    expected["probabilities"] = estimators["classifier"].predict_proba(X)
    expected["gradient"] = modules["module"][0].weight.grad
    expected["losses"] = estimators["regressor_lm"].histories_[0].loss
    np.savez("expected.npz", inputs=X, **expected)
    for name, model in files.items():
        bp.save(model, f"{name}.npz")
    for name, item in (modules | estimators).items():
        Path(f"{name}.pickle").write_bytes(pickle.dumps(item, protocol=4))


if __name__ == "__main__":
    main()
