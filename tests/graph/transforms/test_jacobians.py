"""A Jacobian sends many seeds back at once. It must equal what `backward` gives for each seed alone."""

import contextlib
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_bp as bp
from tests.autograd.cases import CASES, Pick, call_of
from tinygrad_bp import Value
from tinygrad_bp.graph.transforms import jacobians


def seed_by_seed(f, x):
    rows = []
    for unit in np.eye(f(Value(x)).size):
        variable = Value(x)
        y = f(variable)
        y.backward(unit.reshape(y.shape))
        rows.append(np.zeros(np.shape(x)) if variable.grad is None else variable.grad)
    return np.reshape(rows, y.shape + np.shape(x))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_every_function(function, monkeypatch):
    monkeypatch.setattr(jacobians, "FEW_PASSES", 0)  # Trace the backward pass however few the seeds are.
    for seed in range(6):
        f, arrays = call_of(function, Pick(random.Random(seed), seed))
        for i, x in enumerate(arrays):

            def results(x, f=f, i=i, arrays=arrays):
                return f(*(x if j == i else Value(array) for j, array in enumerate(arrays)))

            for k, y in enumerate(results(Value(x))):
                if isinstance(y, Value) and y.requires_grad and y.size:
                    with bp.no_grad() if seed % 2 else contextlib.nullcontext():
                        together = bp.jacobian(lambda x, k=k: results(x)[k])(Value(x))
                    together = together if seed % 2 else together.data
                    assert_allclose(together, seed_by_seed(lambda x, k=k: results(x)[k], x), 1e-9, 1e-11)
                    if np.isfinite(together).all():
                        with bp.no_grad():
                            _, along_x = bp.jvp(lambda x, k=k: results(x)[k], x, x)
                        assert_allclose(along_x, np.tensordot(together, x, np.ndim(x)), 1e-9, 1e-9)


# A wide layer leaves room for few seeds at once. 40 rows take forward mode, and 1 row a plain pass per seed.
@pytest.mark.parametrize(("rows", "width"), [(1, 4), (5, 4), (40, 4), (5, 6000), (5, 15_000), (40, 1000)])
def test_layers_and_masked_nans_in_any_number_of_chunks(rows, width):
    model, t = bp.nn.MLP([9, width, 2]), np.linspace(-1, 1, rows)[:, None]

    def f(x):
        with np.errstate(invalid="ignore"):
            h = model(x * t) + model(x)
            return np.where(h > 0, np.sqrt(h), h[:, ::-1])

    x = np.cos(np.arange(9))
    with bp.no_grad():
        together = bp.jacobian(f)(x)
    assert_allclose(together, seed_by_seed(f, x), 1e-10)
