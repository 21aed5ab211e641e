"""BPRegressor and BPClassifier on raw units, beside CatBoost, and scikit-learn's networks on scaled ones."""

import time
import warnings

import numpy as np
from harness import Contestant, Row, Task, compare, ours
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
SMALL_TABLES = [(30, 3), (30, 30), (300, 3), (300, 8), (3000, 3), (3000, 30)]  # rows and columns


def estimator(kind, **settings):
    if kind.startswith("CatBoost"):
        import catboost

        return getattr(catboost, kind)(verbose=False, allow_writing_files=False, **settings)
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


def noisy_table(rows, columns):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + X @ rng.normal(size=columns) / columns**0.5
    return X, y + rng.normal(0, 0.3, rows)


def fitting(kind, rows, columns):
    (X, y), model = noisy_table(rows, columns), estimator(kind, random_state=0)
    return Task(lambda: model.fit(X, y if "Regressor" in kind else y > 0))


def predicting(kind, rows, as_frame, calls):
    import pandas

    X, y = noisy_table(100_000, 8)
    X = pandas.DataFrame(X, columns=list("abcdefgh")) if as_frame else X
    model, new = estimator(kind, random_state=0).fit(X[:1000], y[:1000]), X[:rows]
    return Task(lambda: [model.predict(new) for _ in range(calls)], steps=calls)


def beside_catboost(job, function, kind, *arguments, **how):
    peer = Contestant("CatBoost", function, f"CatBoost{kind}", *arguments)
    return compare(job, ours(function, f"BP{kind}", *arguments), peer, **how)


def small_tables():
    for kind in ("Regressor", "Classifier"):
        for size in SMALL_TABLES:
            job = "{}, {:,} rows by {}".format(kind.lower(), *size)
            yield beside_catboost(f"{job}, first fit", fitting, kind, *size, target=1, cold=True)
            yield beside_catboost(f"{job}, a later fit", fitting, kind, *size, target=1, turns=1)


def predictions():
    for job, arguments, how in [
        ("one row, repeatedly", (1, False, 100), {"target": 1}),
        ("one row of a DataFrame, repeatedly", (1, True, 100), {"target": 1}),
        ("100,000 rows", (100_000, False, 1), {"target": 1 / 7}),
        ("100,000 rows, first call", (100_000, False, 1), {"cold": True}),
    ]:
        yield beside_catboost(f"predict {job}", predicting, "Regressor", *arguments, **how)


def rows():
    yield from small_tables()
    yield from predictions()
    yield from quick_network()
    yield from classes()
    yield from long_table()
