"""Model files and pickles that versions 0.1.0 (commit 2c4958d) and 0.2.0 wrote still open, whole."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.exports.readers import from_python
from tests.released import write_frozen
from tests.released.models import COLUMNS, Own
from tinygrad_bp import optim

FOLDER = Path(__file__).parent / "0.1.0"
with np.load(FOLDER / "expected.npz") as file:
    EXPECTED = dict(file)
X = EXPECTED["inputs"]
MODELS = ["mlp", "ensemble", "float32", "tied_and_frozen", "own", "module", "own_module"]
ESTIMATORS = ["regressor_lm", "regressor_adam", "regressor_after_backward", "classifier"]


def opened(name):
    if (FOLDER / f"{name}.npz").exists():
        return bp.load(FOLDER / f"{name}.npz", Own(seed=1) if name == "own" else None)
    if name not in MODELS:
        pytest.importorskip("sklearn")
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def assert_as_released(found, name):
    """Equal but for rounding, which differs between processors."""
    expected = EXPECTED[name]
    if expected.dtype.kind == "f":
        tolerance = 100 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, strict=True)
    else:
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_predicts_as_it_did_and_again_after_todays_saving(name, tmp_path):
    model = opened(name)
    assert_as_released(model(X).data, name)
    bp.save(model, tmp_path / "again.npz")
    again = bp.load(tmp_path / "again.npz", Own(seed=2) if "own" in name else None)
    assert_as_released(again(X).data, name)
    assert_as_released(pickle.loads(pickle.dumps(model))(X).data, name)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_further(name):
    model, targets = opened(name), EXPECTED[name][::-1]
    bp.fit(model, X, targets, optim.SGD(model.parameters(), lr=0.001), epochs=3)
    assert np.square(model(X).data - targets).sum() < np.square(EXPECTED[name] - targets).sum()


@pytest.mark.parametrize("name", ["tied_and_frozen", "module"])
def test_weights_stay_tied_and_frozen(name):
    model = opened(name)
    assert model[0] is model[4] and model[0].weight is model[2].weight
    trained = [name for name, p in model.named_parameters() if p.requires_grad]
    assert trained == ["0.weight", "0.bias", "2.bias"] and "5.weight" in model.state_dict()


def test_a_pickled_module_keeps_its_gradients_and_can_compute_them_anew():
    model = opened("module")
    assert_as_released(model[0].weight.grad, "gradient")
    model.zero_grad()
    model(X).sum().backward()
    assert_as_released(model[0].weight.grad, "gradient")


@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_predicts_as_it_did_and_can_be_copied_and_refitted(name):
    estimator = opened(name)
    assert_as_released(estimator.predict(X), name)
    assert_as_released(copy.deepcopy(estimator).predict(X), name)
    assert "max_iter=5" in repr(estimator)
    y = np.concatenate([EXPECTED[name]] * 5) if name != "classifier" else np.arange(20) % 2
    assert estimator.fit(np.tile(X, (5, 1)), y).predict(X).shape == EXPECTED[name].shape


@pytest.mark.parametrize("method", ["predict_interval", "extrapolates"])
def test_an_estimator_asks_to_be_fitted_again_for_what_it_did_not_keep(method):
    with pytest.raises(ValueError, match=f"for {method}, fit it again"):
        getattr(opened("regressor_lm"), method)(X)


def test_a_classifier_keeps_its_classes_and_probabilities():
    classifier = opened("classifier")
    assert classifier.classes_.tolist() == ["af", "apf", "other"]
    assert_as_released(classifier.predict_proba(X), "probabilities")


def test_an_estimator_keeps_its_histories():
    history = opened("regressor_lm").histories_[0]
    assert_as_released(np.asarray(history.loss), "losses")
    assert "Levenberg" in str(history)


def test_an_estimator_keeps_its_column_names():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=COLUMNS)
    regressor = opened("regressor_frame")
    assert_as_released(regressor.predict(frame), "regressor_frame")
    with pytest.raises(ValueError, match="feature names"):
        regressor.predict(frame[COLUMNS[::-1]])


@pytest.mark.parametrize("source", ["file", "file into an instance", "pickle", "state_dict"])
def test_a_checkpoint_with_frozen_layers_resumes(source):
    folder, model = FOLDER.with_name("0.2.0"), write_frozen.network()
    if source == "pickle":
        model, optimizer = pickle.loads((folder / "frozen.pickle").read_bytes())
    elif source == "state_dict":
        weights, state = pickle.loads((folder / "state.pickle").read_bytes())
        model[0].weight.requires_grad = model[0].bias.requires_grad = False
        optimizer = optim.Adam(model.parameters())
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        model[1].bias.requires_grad = False
    else:
        model = bp.load(folder / "frozen.npz") if source == "file" else model
        optimizer = optim.Adam(model.parameters())
        bp.load(folder / "frozen.npz", model, optimizer)
        assert [p.requires_grad for p in model.parameters()] == [False, False, True, False, True, True]
    write_frozen.train(model, optimizer)
    with np.load(folder / "expected.npz") as expected:
        for name, array in model.state_dict().items():
            np.testing.assert_allclose(array, expected[name], atol=1e-9)


def test_a_table_model_whose_labels_are_numbers_still_takes_their_indices(tmp_path):
    pytest.importorskip("sklearn")
    pytest.importorskip("pandas")
    from tests.released.write_tables import FRAME, GAP, INDICES

    folder = FOLDER.with_name("0.2.0")
    blend, plain = pickle.loads((folder / "estimators.pickle").read_bytes())
    with np.load(folder / "tables.npz") as expected:
        np.testing.assert_allclose(blend.predict(FRAME), expected["y"])
        np.testing.assert_allclose(blend.predict_interval(FRAME), expected["ends"])
        np.testing.assert_allclose(plain.predict(GAP), expected["gap"])
        for model in (blend.model_, bp.load(folder / "blend.npz")):
            exported = from_python(model, tmp_path)
            for found in (model(FRAME).data, model(INDICES).data, exported(FRAME), exported(INDICES)):
                np.testing.assert_allclose(found[:, 0], expected["y"])
