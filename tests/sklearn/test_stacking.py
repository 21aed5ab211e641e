"""What the default blend learns, and how well it knows its own errors."""

import os
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("sklearn")

from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import StandardScaler

from tinygrad_bp import Value, nn
from tinygrad_bp.sklearn import BPClassifier, BPRegressor
from tinygrad_bp.sklearn.kinds import Job, default_kinds
from tinygrad_bp.train.data import Table

QUICK = {"hidden_layer_sizes": 4, "max_iter": 10, "random_state": 0}


@pytest.mark.parametrize("curve", [lambda x: 2 * x, lambda x: np.exp(-x / 4), lambda x: x / (3 + x)])
def test_a_plain_curve_through_eight_points_is_followed_everywhere(curve):
    x, grid = np.linspace(0, 10, 8), np.linspace(0, 10, 101)
    predicted = BPRegressor(random_state=0).fit(x[:, None], curve(x)).predict(grid[:, None])
    assert abs(predicted - curve(grid)).max() < 0.05 * np.ptp(curve(grid))


@pytest.mark.parametrize("rows", [199, 200])
def test_random_labels_give_no_confidence(rows):
    rng = np.random.default_rng(rows)
    model = BPClassifier(random_state=0).fit(rng.normal(size=(rows, 7)), rng.integers(2, size=rows))
    assert model.predict_proba(rng.normal(size=(500, 7))).max(1).mean() < 0.6


def test_classes_that_no_line_parts_are_learned_in_raw_units_beside_a_class_of_one():
    X, y = datasets.make_moons(600, noise=0.1, random_state=0)
    X, labels = X * [1e4, 1e-4], np.array(["rare", *np.array(["upper", "lower"])[y[1:]]])
    model = BPClassifier(n_networks=2, random_state=0).fit(X[:300], labels[:300])
    assert model.classes_.tolist() == ["lower", "rare", "upper"]
    assert model.score(X[300:], labels[300:]) > 0.98 and model.predict_proba(X).max(1).mean() > 0.95


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("rows", "noise"), [(60, 4), (300, 2)])
def test_on_noisy_tables_it_is_no_worse_than_scaled_mlp_regressor(rows, noise):
    X, y = datasets.make_friedman1(rows + 2000, noise=noise, random_state=1)
    X, y = StandardScaler().fit_transform(X), (y - y.mean()) / y.std()
    ours, theirs = (
        kind(random_state=0).fit(X[:rows], y[:rows]).score(X[rows:], y[rows:])
        for kind in (BPRegressor, MLPRegressor)
    )
    assert ours >= theirs


@pytest.mark.parametrize("load", [datasets.load_iris, datasets.load_wine, datasets.load_breast_cancer])
def test_raw_classic_tables_are_classified_well(load):
    assert cross_val_score(BPClassifier(n_networks=1, random_state=0), *load(return_X_y=True)).mean() > 0.95


@pytest.mark.parametrize(("sizes", "y"), [(None, [0, 1, 1, 0]), (8, [0, 1, 1, 0]), (8, [0, 0, 0, 1])])
def test_a_truth_table_is_learned_though_its_rows_cannot_be_told_from_each_other(sizes, y):
    X = [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert BPClassifier(sizes, random_state=0).fit(X, y).predict(X).tolist() == y


def test_the_linear_kind_for_classes_is_logistic_regression():
    X, y = datasets.make_classification(300, 5, n_informative=3, n_classes=3, random_state=0)
    table = Table(StandardScaler().fit_transform(X), y, np.tile([0.5, 1.5], 150))
    linear = default_kinds(Job(table, 3, nn.cross_entropy, 5, None, np.arange(300), 0))[0]
    logits = linear.train(table, np.arange(60), np.random.default_rng(0)).predicted
    peer = LogisticRegression().fit(*table.take(slice(60, None)))
    np.testing.assert_allclose(nn.Softmax()(logits).data, peer.predict_proba(table.x[:60]), atol=0.03)


@pytest.mark.parametrize(("outputs", "loss"), [(1, nn.mse_loss), (3, nn.cross_entropy)])
@pytest.mark.parametrize("levels", [2, 50], ids=["no ramps", "ramps"])
def test_the_networks_of_the_folds_are_merged_into_one_that_gives_their_mean(outputs, loss, levels):
    rng = np.random.default_rng(0)
    table = Table(rng.integers(levels, size=(200, 3)) / levels, rng.integers(3, size=200), None)
    for kind in default_kinds(Job(table, outputs, loss, 5, None, np.arange(200), 0)):
        networks = [kind.build(rng=rng) for _ in range(3)]
        for p in nn.Ensemble(*networks).parameters():
            p.data = rng.normal(size=p.shape)
        for x in (table.x, table.x[0], table.x.reshape(4, 50, 3)):
            expected = np.mean([network(x).data for network in networks], axis=0)
            np.testing.assert_allclose(kind.average(networks)(x).data, expected, atol=1e-12, strict=True)


def test_a_threshold_is_found_despite_skew_and_a_wild_cell_and_a_useless_kind_is_left_out():
    X = np.random.default_rng(0).lognormal(0, 2, (1000, 2))
    y = (X[:, 0] > 1) * 1.0
    X[0, 0], X[-1, 1] = X[0, 0] + 1e12 * y[0], 1e12
    model = BPRegressor(n_networks=1, random_state=0).fit(X[:500], y[:500])
    assert model.score(X[500:], y[500:]) > 0.95
    assert "linear" not in model.weights_ and len(model.histories_) == len(model.weights_)


@pytest.mark.skipif("TINYGRAD_BP_DATA" not in os.environ, reason="TINYGRAD_BP_DATA is not set")
def test_the_first_yacht_splits_are_far_below_the_published_error():
    table = np.loadtxt(Path(os.environ["TINYGRAD_BP_DATA"], "tables", "yacht.csv"), delimiter=",", skiprows=1)
    shuffler, errors = np.random.RandomState(1), []
    for _ in range(3):
        train, test = np.split(table[shuffler.permutation(308)], [277])
        model = BPRegressor(random_state=0).fit(train[:, :-1], train[:, -1])
        errors.append(np.sqrt(((model.predict(test[:, :-1]) - test[:, -1]) ** 2).mean()))
    assert np.mean(errors) < 0.4


def test_intervals_cover_their_share_of_each_output_and_widen_with_the_noise():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 10, (6000, 1))
    Y = np.c_[x * (1 + 0.05 * rng.normal(size=x.shape)), 1e6 * (x + rng.laplace(size=x.shape))]
    model = BPRegressor(**QUICK).fit(x[:1000], Y[:1000])
    for level in (0.5, 0.9):
        low, high = model.predict_interval(x[1000:], level)
        assert ((low < Y[1000:]) & (Y[1000:] < high)).mean(0) == pytest.approx([level] * 2, abs=0.04)
    low, high = model.predict_interval([[2], [9]])
    assert (high - low)[1] / (high - low)[0] == pytest.approx([4.5, 1], rel=0.3)


def test_intervals_from_few_rows_are_finite_and_grow_with_the_level():
    model = BPRegressor(**QUICK).fit(np.arange(6)[:, None], [0, 1.2, 1.9, 3.3, 3.8, 5.1])
    highs = [model.predict_interval([[2.5]], level)[1].item() for level in (0.5, 0.95, 0.999)]
    assert model.predict([[2.5]]) < highs[0] < highs[1] < highs[2] < np.inf
    with pytest.raises(ValueError, match="level must be"):
        model.predict_interval([[2.5]], 95)


def test_the_hole_of_a_ring_is_an_extrapolation_though_it_is_within_each_range():
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 600)
    X = np.c_[1e6 * np.cos(angles), np.sin(angles)]
    model = BPRegressor(**QUICK, n_networks=1).fit(X[:300], angles[:300])
    assert not model.extrapolates(X[:300]).any() and model.extrapolates(X[300:]).mean() < 0.03
    assert model.extrapolates([[0, 0], [1.1e6, 0], [np.nan, 1], [1e300, 0]]).all()


def test_a_row_that_breaks_one_correlation_among_many_columns_is_an_extrapolation():
    X = np.random.default_rng(0).uniform(-1, 1, (1000, 15))
    X[:, 1] = X[:, 0] + 0.02 * X[:, 1]
    model = BPClassifier(4, n_networks=1, max_iter=1).fit(X[:500], X[:500, 2] > 0)
    assert model.extrapolates(X[500:]).mean() < 0.03
    X[:, :2] = 0.5, -0.5
    assert model.extrapolates(X).all()


def test_the_gradient_by_an_input_is_continuous_and_near_the_truth_beside_a_threshold():
    rng = np.random.default_rng(0)
    X = rng.random((500, 2))
    y = 2 * X[:, 0] + 3 * (X[:, 1] > 0.5) + 0.2 * rng.normal(size=500)
    model = BPRegressor(n_networks=2, random_state=0).fit(X, y)
    line = Value(np.c_[np.linspace(0.05, 0.95, 10_000), np.full(10_000, 0.8)])
    model.model_(line).sum().backward()
    slopes = line.grad[:, 0]
    assert "ramps" in model.weights_ and abs(np.diff(slopes)).max() < 0.1
    assert (abs(slopes - 2) < 1).mean() > 0.75
