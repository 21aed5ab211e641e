"""A column such as Unix time needs more digits than the others, whatever the model first does with it."""

import copy

import numpy as np
import pytest

from tests.exports.models import Net, X
from tests.exports.readers import from_equations, from_python

# Each gives a layer its inputs, from the raw columns and their means and spreads.
PREPROCESSING = {
    "clip first": lambda x, mean, std: (np.clip(x, mean - 4 * std, mean + 4 * std) - mean) / std,
    "clip second": lambda x, mean, std: np.clip((x - mean) / std, -4, 4),
    "where": lambda x, mean, std: (np.where(x < mean - 4 * std, mean - 4 * std, x) - mean) / std,
    "soft clip": lambda x, mean, std: (z := (x - mean) / std) / np.sqrt(1 + z * z / 9),
    "radial basis": lambda x, mean, std: np.exp(-(((x - mean) / std) ** 2)),
    "scale first": lambda x, mean, std: np.sin(x / std - mean / std),
    "rows last": lambda x, mean, std: np.tanh(((x - mean) / std).T).T,
}


def unix_times(unit=1):
    return np.array([0, 1_700_001_234.5 * unit, 0]), np.array([1, 2000 * unit, 1])


def check_the_times_are_kept(model, x, folder):
    wanted = model(x).data
    got = from_equations(model, folder, digits="auto")(x)
    assert np.abs(got - wanted).max() < 3e-3 * np.ptp(wanted)
    with pytest.raises(ValueError, match="cannot resolve input column 1"):
        from_python(copy.deepcopy(model).astype(np.float32), folder)


@pytest.mark.parametrize("unit", [1, 1e9], ids=["seconds", "nanoseconds"])
@pytest.mark.parametrize("name", PREPROCESSING)
def test_a_module_keeps_its_times_in_equations_and_is_refused_in_float32(name, unit, tmp_path):
    mean, std = unix_times(unit)
    model = Net(lambda m, x: np.tanh(m.square(PREPROCESSING[name](x, mean, std))))
    model.in_features = 3
    check_the_times_are_kept(model, mean + std * X, tmp_path)


def test_a_classifier_keeps_its_times_in_equations_and_is_refused_in_float32(tmp_path):
    pytest.importorskip("sklearn")
    from tinygrad_bp.sklearn import BPClassifier

    mean, std = unix_times()
    x = mean + std * X
    check_the_times_are_kept(BPClassifier(random_state=0).fit(x, X[:, 1] > 0).model_, x, tmp_path)
