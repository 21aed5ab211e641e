import gc
import pickle
import runpy
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("sklearn")

import joblib
from sklearn import datasets
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_info, threadpool_limits

import tinygrad_bp as bp
from tinygrad_bp import nn
from tinygrad_bp.sklearn import BPClassifier, BPRegressor

RNG = np.random.default_rng(0)
U = RNG.uniform(-1, 1, (120, 2))
SURFACE = np.sin(2 * U[:, 0]) * U[:, 1]
QUICK = {"n_networks": 2, "hidden_layer_sizes": 6, "random_state": 0}
NOT_REPEATED_ROWS = "Weights are relative: they do not add rows to the evidence or to the held-out share."


@parametrize_with_checks(
    [BPRegressor(3, n_networks=1, max_iter=8), BPClassifier(20, n_networks=1, max_iter=8)],
    expected_failed_checks=lambda _: {"check_sample_weight_equivalence_on_dense_data": NOT_REPEATED_ROWS},
)
def test_scikit_learns_own_checks_pass(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1, 1e-6), (1e-200, 1e200)])
def test_units_do_not_matter(x_unit, y_unit):
    X, y = (5000 + 1000 * U[:, :1]) * x_unit, np.sin(3 * U[:, 0])
    model = BPRegressor(n_networks=1, max_iter=20, random_state=0).fit(X[:80], y[:80] * y_unit)
    errors = model.predict(X[80:]) / y_unit - y[80:]
    assert 1 - (errors**2).mean() / y[80:].var() >= 0.999


def test_outputs_in_different_units_are_all_fitted_and_constants_are_kept():
    X = np.c_[U, np.full(120, 0.1)]
    Y = np.c_[1e9 * SURFACE, 1e-9 * U[:, 0] ** 2, np.full(120, 7.3), np.zeros(120)]
    model = BPRegressor(10, n_networks=1, random_state=0).fit(X, Y)
    predicted = model.predict(X)
    assert ((predicted - Y)[:, :2].std(0) < 0.03 * Y[:, :2].std(0)).all()
    np.testing.assert_allclose(predicted[:, 2:], Y[:, 2:], rtol=1e-15, atol=1e-100)
    assert (model.predict(X + np.array([0, 0, 50])) == predicted).all()


def test_rows_count_by_their_weights_whatever_the_weights_unit():
    X, y = np.r_[U, U, [[1e9, 0]]], np.r_[SURFACE, SURFACE + 1, 1e9]
    weights = np.r_[np.full(120, 3.0), np.ones(120), 0]
    fits = [BPRegressor(**QUICK, solver="lm").fit(X, y, weights * unit).predict(U) for unit in (1, 2.0**-30)]
    assert (fits[0] - SURFACE).mean() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_allclose(*fits)
    classifier = BPClassifier(4, max_iter=12, random_state=0).fit(X, np.arange(241) < 120, weights)
    assert classifier.predict_proba(U)[:, 1].mean() == pytest.approx(0.75, abs=0.03)


def test_class_weights_move_the_probabilities_as_row_weights_do():
    labels = np.where(np.arange(120) % 4, "common", "rare")
    settings = {"hidden_layer_sizes": 4, "n_networks": 2, "max_iter": 5, "random_state": 0}
    by_class = BPClassifier(class_weight="balanced", **settings).fit(U, labels).predict_proba(U)
    by_row = BPClassifier(**settings).fit(U, labels, np.where(labels == "rare", 3, 1)).predict_proba(U)
    assert by_class[:, 1].mean() == pytest.approx(0.5, abs=0.03)
    np.testing.assert_allclose(by_class, by_row, atol=1e-4)
    weighted = BPClassifier(class_weight="balanced", **settings).fit(
        U, labels, np.where(labels == "rare", 9, 1)
    )
    np.testing.assert_allclose(weighted.predict_proba(U), by_class, atol=1e-4)
    with pytest.raises(ValueError, match="class_weight must be"):
        BPClassifier(class_weight={"rare": -1}).fit(U, labels)


@pytest.mark.parametrize("kind", [BPRegressor, BPClassifier])
def test_the_module_is_the_whole_model_saved_exported_or_pickled(kind, tmp_path):
    X = 5000 + U * [1000, 0.01]
    model = kind(**QUICK, max_iter=10).fit(X, 1e6 * SURFACE if kind is BPRegressor else SURFACE > 0)
    expected = model.predict(X)[:, None] if kind is BPRegressor else model.predict_proba(X)
    assert (model.model_(X).data == expected).all()
    assert (pickle.loads(pickle.dumps(model)).predict(X) == model.predict(X)).all()
    bp.save(model.model_, tmp_path / "net.npz")
    assert (bp.load(tmp_path / "net.npz")(X).data == expected).all()
    bp.export(model.model_, tmp_path / "net.py")
    np.testing.assert_allclose(runpy.run_path(str(tmp_path / "net.py"))["predict"](X), expected, rtol=1e-9)


def test_fitting_works_where_gradients_are_switched_off():
    with bp.no_grad():
        assert BPClassifier(**QUICK, max_iter=5).fit(U, U[:, 0] > 0).score(U, U[:, 0] > 0) > 0.9


def test_a_long_table_is_predicted_in_blocks_with_the_modules_own_numbers():
    model, X = BPRegressor(**QUICK).fit(U, SURFACE), np.random.default_rng(1).normal(size=(3 * 4096 + 1, 2))
    assert (model.predict(X) == model.model_(X).data[:, 0]).all()


def test_named_sizes_give_just_that_network_with_readable_equations():
    model = BPRegressor(2, n_networks=1, random_state=0).fit(U, SURFACE)
    assert [type(layer) for layer in model.model_] == [nn.Rescale, nn.MLP, nn.Rescale]
    assert model.weights_ == {"network": 1} and model.histories_[0].optimizer == "LevenbergMarquardt"
    assert bp.equations(model.model_).count("tanh") == 2
    assert model.predict([[np.nan, 0.5]]) == model.predict([[np.median(U[:, 0]), 0.5]])


def test_a_named_network_too_large_for_levenberg_marquardt_trains_by_adam():
    model = BPRegressor((200, 200), n_networks=1, max_iter=15, random_state=0).fit(U, SURFACE)
    assert model.histories_[0].optimizer == "Adam" and model.score(U, SURFACE) > 0.9


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_workers_and_blas_threads_do_not_change_the_result(backend):
    X, y = datasets.make_friedman1(600, random_state=0)
    model = BPRegressor(solver="lm", n_networks=3, max_iter=4, random_state=0)
    with threadpool_limits(1):
        alone = clone(model).fit(X, y).model_.state_dict()
    with threadpool_limits(2), joblib.parallel_config(backend):
        together = model.set_params(n_jobs=2).fit(X, y).model_.state_dict()
        assert {pool["num_threads"] for pool in threadpool_info()} == {2}
    np.testing.assert_equal(alone, together)


@pytest.mark.parametrize("kind", [BPRegressor, BPClassifier])
def test_the_blend_is_the_same_on_any_number_of_cores(kind, monkeypatch):
    y, fits = SURFACE + U[:, 0] > 0, []
    for n_jobs, cores in [(1, 1), (None, 1), (None, 2), (None, 16), (2, 2)]:
        monkeypatch.setattr("tinygrad_bp.sklearn.stacking.usable_cores", lambda cores=cores: cores)
        fits.append(kind(max_iter=25, n_jobs=n_jobs, random_state=0).fit(U, y).model_.state_dict())
        np.testing.assert_equal(fits[-1], fits[0])
    assert gc.isenabled()


def test_a_grid_search_on_a_local_dask_cluster_matches_one_process():
    distributed = pytest.importorskip("distributed")
    pipeline = make_pipeline(PolynomialFeatures(1), BPRegressor(**QUICK, max_iter=10, n_jobs=-1))
    search = GridSearchCV(pipeline, {"bpregressor__hidden_layer_sizes": [1, 6]}, cv=2, n_jobs=-1)
    with joblib.parallel_config("sequential"):
        local = clone(search).fit(U, SURFACE)
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    settings["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, **settings) as cluster,
        distributed.Client(cluster),
        distributed.get_task_stream() as tasks,
        joblib.parallel_config("dask"),
    ):
        search.fit(U, SURFACE)
    assert tasks.data
    assert search.best_params_ == {"bpregressor__hidden_layer_sizes": 6}
    assert (search.predict(U) == local.predict(U)).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"solver": "sgd"}, "solver must be"),
        ({"n_networks": 0}, "n_networks must be"),
        ({"max_iter": 1.5}, "max_iter must be"),
        ({"hidden_layer_sizes": (4, 0)}, "hidden_layer_sizes must be"),
        ({"activation": "cube"}, "no activation 'cube'"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        BPRegressor(**settings).fit(U, SURFACE)


def asked_often(model, X):
    """What `predict` gives once it has been called often enough to run compiled."""
    return [model.predict(X) for _ in range(70)][-1]


@pytest.fixture(scope="module")
def pickled_blend():
    return pickle.dumps(BPRegressor(n_networks=2, max_iter=5, random_state=0).fit(U, SURFACE + (U[:, 0] > 0)))


@pytest.mark.parametrize("rows", [1, 7, 33, 1025])
def test_repeated_predictions_are_the_modules_own_and_leave_the_pickle_as_it_was(pickled_blend, rows):
    model, X = pickle.loads(pickled_blend), np.random.default_rng(1).normal(size=(rows, 2))
    X[0, 0], before = np.nan, pickle.dumps(model)
    np.testing.assert_allclose(asked_often(model, X), model.model_(X).data[:, 0], atol=1e-12)
    assert len(pickle.dumps(model)) == len(before)


def test_repeated_predictions_follow_every_change_to_the_module():
    class Branching(nn.Module):
        def forward(self, x):
            return x * 2 if x.data.sum() > -1e9 else x

    model, X = BPRegressor(**QUICK, max_iter=5).fit(U, SURFACE), U[:1]
    weight, seen = model.model_.parameters()[0], [asked_often(model, X)]
    for change in [
        lambda: setattr(weight, "data", weight.data * 2),
        lambda: weight.data.fill(0.3),
        lambda: setattr(model.model_[1], "members", model.model_[1].members[:1]),
        lambda: model.fit(U, -SURFACE),
        lambda: setattr(model, "model_", nn.Sequential(*model.model_, Branching())),
    ]:
        change()
        expected = model.model_(X).data[:, 0]
        assert expected != seen[-1]
        seen += [model.predict(X), asked_often(model, X)]
        np.testing.assert_allclose(seen[-2:], [expected] * 2, atol=1e-12)


def test_threads_that_predict_at_once_each_get_their_own_rows(pickled_blend):
    model = pickle.loads(pickled_blend)
    with ThreadPoolExecutor(4) as pool:
        predicted = list(pool.map(model.predict, np.tile(U, (4, 1))[:, None]))
    np.testing.assert_allclose(predicted, np.tile(model.model_(U).data, (4, 1)), atol=1e-12)


def test_an_estimator_that_predicted_often_is_freed_with_its_module(pickled_blend):
    model = pickle.loads(pickled_blend)
    asked_often(model, U[:1])
    module = weakref.ref(model.model_)
    del model
    gc.collect()
    assert module() is None
