"""BPRegressor and BPClassifier on raw units, beside scikit-learn's networks on standardised ones."""

import time
import warnings

import numpy as np
from harness import Contestant, Row, ours
from sklearn import datasets, neural_network
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import root_mean_squared_error, zero_one_loss
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

# scikit-learn's guide advises L-BFGS for small tables, and early stopping suits large ones.
LBFGS = {"hidden_layer_sizes": 30, "activation": "tanh", "solver": "lbfgs", "max_iter": 1000, "tol": 0}
TUNED = {
    "L-BFGS, 30 tanh": LBFGS,
    "1,000 epochs": {"max_iter": 1000},
    "early stopping": {"early_stopping": True},
}
QUICK = {"hidden_layer_sizes": 20, "solver": "lm", "n_networks": 1, "max_iter": 40}


def estimator(kind, **settings):
    if kind.startswith("BP"):
        import tinygrad_bp.sklearn

        return getattr(tinygrad_bp.sklearn, kind)(**settings)
    network = make_pipeline(StandardScaler(), getattr(neural_network, kind)(**settings))
    if kind == "MLPClassifier":
        return network
    return TransformedTargetRegressor(network, transformer=StandardScaler())


def scores(kind, settings, X, y, splits):
    """The mean test error, and the mean seconds to fit. Compiling counts."""
    error = root_mean_squared_error if "Regressor" in kind else lambda *pair: 100 * zero_one_loss(*pair)
    results = []
    for seed, (train, test) in enumerate(splits):
        model = estimator(kind, random_state=seed, **settings)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            start = time.perf_counter()
            model.fit(X[train], y[train])
            seconds = time.perf_counter() - start
        results.append((error(y[test], model.predict(X[test])), seconds))
    return np.mean(results, 0).tolist()


def contest(kind, tunings, *table):
    """Rows for the error and the time, both against the peer's settings with the least error."""
    our_scores, name = ours(scores, f"BP{kind}", {}, *table).result(), f"MLP{kind}"
    peers = [Contestant(name, scores, name, {}, *table)]
    peers += [
        Contestant(f"{name}, {how}", scores, name, TUNED[how], *table, one_thread=True) for how in tunings
    ]
    theirs = {peer.name: peer.result() for peer in peers}
    best = min(theirs, key=theirs.get)
    return [
        Row("", figure, best, at_best, unit, default=default)
        for figure, at_best, default, unit in zip(our_scores, theirs[best], theirs[name], ("", "s"))
    ]


def long_table():
    X, y = datasets.make_friedman1(210_000, 50, noise=1, random_state=0)
    error, fit = contest("Regressor", ["early stopping"], X, y, [(slice(200_000), slice(200_000, None))])
    yield error._replace(job="200,000 rows by 50, RMSE")
    yield fit._replace(job="200,000 rows by 50, fit", target=1)


def classes():
    for name in ("iris", "wine", "breast_cancer", "digits"):
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        splits = list(StratifiedKFold(5, shuffle=True, random_state=0).split(X, y))
        error, fit = contest("Classifier", ["L-BFGS, 30 tanh", "1,000 epochs"], X, y, splits)
        yield error._replace(
            job=f"{name}, 5-fold error", unit="%", target=error.theirs / (error.theirs + 0.5)
        )
        yield fit._replace(job=f"{name}, fit", target=2 if name == "digits" else None)


def quick_network():
    X, y = datasets.make_friedman1(3000, 5, noise=0.1, random_state=0)
    table = X, y, [(slice(1000), slice(1000, None))] * 3
    quick = ours(scores, "BPRegressor", QUICK, *table).result()
    for row, figure in zip(contest("Regressor", ["L-BFGS, 30 tanh"], *table), quick):
        job = f"1,000 smooth rows, {'fit' if row.unit else 'RMSE'}"
        yield row._replace(job=job)
        yield row._replace(job=f"{job}, one quick network", ours=figure)


def rows():
    yield from quick_network()
    yield from classes()
    yield from long_table()
