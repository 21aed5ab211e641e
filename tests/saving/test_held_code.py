"""A file that holds functions opens on every Python, and after their code was edited."""

from pathlib import Path

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.saving.held_code import HeldCode, X, powers, written

pytestmark = pytest.mark.filterwarnings("error")
pytest.importorskip("llvmlite")


@pytest.fixture(params=["released", "new"])
def path(request, tmp_path):
    if request.param == "released":
        return Path(__file__).with_name("held_code.npz")
    bp.save(written(), tmp_path / "net.npz")
    return tmp_path / "net.npz"


def renamed(gain=0.5):
    return lambda rows, orders=(1, 2): sum([gain * rows**n for n in orders])


def rewritten(gain=0.5):
    return lambda x, degrees=(1, 2): gain * (x ** degrees[0] + x ** degrees[1])


def other_default(gain=0.5):
    return lambda x, degrees=(1, 3): sum([gain * x**k for k in degrees])


@pytest.mark.parametrize("make", [powers, renamed, rewritten])
def test_it_loads_whole_however_its_lambda_is_spelled(make, path):
    model = bp.load(path, HeldCode(seed=1, features=make()))
    np.testing.assert_allclose(model(X).data, model.expected, rtol=1e-12)


@pytest.mark.parametrize("features", [powers(gain=0.75), other_default()], ids=["closure", "default"])
def test_a_lambda_that_holds_other_numbers_is_refused(features, path):
    with pytest.raises(
        ValueError, match=r"'features' is the function <lambda>.*closure.*keep=\['features'\]"
    ):
        bp.load(path, HeldCode(seed=1, features=features))
