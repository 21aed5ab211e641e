"""BPRegressor on five real tables, from the folder of reference data in TINYGRAD_BP_DATA."""

import os
from pathlib import Path

import numpy as np
from estimators import contest, scores
from harness import Row, ours

RMSE_GOALS = {"yacht": 0.335, "energy": 0.40, "concrete": 4.55, "power_plant": 3.95, "wine_red": 0.63}
QUICK = {"hidden_layer_sizes": 20, "solver": "lm", "n_networks": 1, "max_iter": 40}


def standard_splits(count):
    shuffler = np.random.RandomState(1)
    return [np.split(shuffler.permutation(count), [round(0.9 * count)]) for _ in range(20)]


def rows():
    folder = Path(os.environ["TINYGRAD_BP_DATA"], "tables")
    total = np.zeros(3)
    for name, goal in RMSE_GOALS.items():
        numbers = np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1)
        table = numbers[:, :-1], numbers[:, -1], standard_splits(len(numbers))
        error, fit = contest("Regressor", ["L-BFGS, 30 tanh"], *table)
        yield error._replace(job=f"{name}, RMSE", target=error.theirs / goal)
        yield fit._replace(job=f"{name}, fit")
        quick_error, quick_seconds = ours(scores, "BPRegressor", QUICK, *table).result()
        yield error._replace(job=f"{name}, RMSE, one quick network", ours=quick_error)
        yield fit._replace(job=f"{name}, fit, one quick network", ours=quick_seconds)
        total += fit.ours, fit.theirs, fit.default
    yield Row(
        "the five tables together, fit", total[0], "MLPRegressor, as above", total[1], "s", 1 / 5, total[2]
    )
