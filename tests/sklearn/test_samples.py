"""Replicates and groups: what is held out together, and how much evidence it gives."""

import numpy as np
import pytest

pytest.importorskip("sklearn")

import sklearn
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import GroupKFold, cross_validate

from tinygrad_bp.sklearn import BPClassifier, BPRegressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1060, 4))
Y = 2 * X[:, 0] + 0.5 * RNG.normal(size=1060)
COINS = RNG.integers(2, size=60)
SAMPLE = np.repeat(np.arange(60), 3)
NEARLY_EQUAL = X[SAMPLE] + 0.01 * RNG.normal(size=(180, 4))
REPEATED = [(X[SAMPLE], None), (NEARLY_EQUAL, [f"sample {i}" for i in SAMPLE])]
QUICK = {"max_iter": 8, "random_state": 0}


@pytest.mark.parametrize(("rows", "groups"), REPEATED, ids=["replicates", "groups"])
def test_the_errors_and_intervals_are_those_of_new_samples(rows, groups):
    model = BPRegressor(**QUICK).fit(rows, Y[SAMPLE], groups=groups)
    low, high = model.predict_interval(X[60:], 0.9)
    assert 0.85 < ((low < Y[60:]) & (Y[60:] < high)).mean() < 0.97
    assert model.cv_error_ == pytest.approx(root_mean_squared_error(Y[60:], model.predict(X[60:])), rel=0.2)


@pytest.mark.parametrize(("rows", "groups"), REPEATED, ids=["replicates", "groups"])
def test_repeated_coin_flips_give_no_confidence(rows, groups):
    model = BPClassifier(**QUICK).fit(rows, COINS[SAMPLE], groups=groups)
    assert model.predict_proba(X[60:]).max(1).mean() < 0.65
    assert model.cv_error_ == pytest.approx(log_loss(COINS, np.full(60, COINS.mean())), abs=0.05)


def test_triplicates_predict_as_their_means_do():
    noise = np.tile([-0.1, 0, 0.1], 60)
    means, triplicates = (
        BPRegressor(2, **QUICK).fit(*rows).predict(X)
        for rows in [(X[:60], Y[:60]), (X[SAMPLE], Y[SAMPLE] + noise)]
    )
    np.testing.assert_allclose(triplicates, means, atol=0.01)


@pytest.mark.parametrize("rows", [[["a"], ["b"], ["c"]], [[0], [5], [10]], np.eye(9).tolist()])
def test_a_few_treatments_with_many_rows_each_are_learned(rows):
    means = np.resize([1, 9, 2], len(rows))
    model = BPRegressor(n_networks=2, **QUICK).fit(
        rows * 20, np.tile(means, 20) + 0.1 * X[: 20 * len(rows), 0]
    )
    np.testing.assert_allclose(model.predict(rows), means, atol=0.5)


def test_each_output_has_its_own_error_in_its_own_units():
    model = BPRegressor(2, **QUICK).fit(X[:200], np.c_[Y, 1000 * X[:, 1] + 500 * RNG.normal(size=1060)][:200])
    assert model.cv_error_ == pytest.approx([0.5, 500], rel=0.25)


def test_groups_are_routed_by_scikit_learn():
    with sklearn.config_context(enable_metadata_routing=True):
        model = BPRegressor(2, n_networks=1, **QUICK).set_fit_request(groups=True)
        options = {"params": {"groups": SAMPLE}, "return_estimator": True, "return_indices": True}
        found = cross_validate(model, NEARLY_EQUAL, Y[SAMPLE], cv=GroupKFold(2), **options)
    rows = found["indices"]["train"][0]
    model.fit(NEARLY_EQUAL[rows], Y[SAMPLE][rows], groups=SAMPLE[rows])
    assert found["estimator"][0].cv_error_ == model.cv_error_


@pytest.mark.parametrize("kind", [BPRegressor, BPClassifier])
@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([1, 2, 3], "one label for each of the 4 rows"),
        ([7, 7, 7, 8], "only one group"),  # The last row has no weight.
        (["a", None, "b", "b"], "missing in row 1"),
    ],
)
def test_bad_groups_are_refused(kind, groups, message):
    model = kind()
    with pytest.raises(ValueError, match=message):
        model.fit(X[:4], [0, 1, 0, 1], [1, 1, 1, 0], groups)
    assert not hasattr(model, "n_features_in_")
