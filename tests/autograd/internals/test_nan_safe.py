"""A gradient of exactly zero contributes zero, even beside NaN and infinity, for every function."""

import os
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tests.autograd.cases import CASES, Pick, call_of
from tinygrad_bp import Value
from tinygrad_bp.autograd import array_ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

# Their results jump or switch with an element, so nudging it cannot tell which results use it.
CHOOSERS = {"max", "amax", "min", "amin", "fmax", "fmin", "ptp", "median", "sort", "interp", "clip"}


def assert_unused_element_is_harmless(f, arrays, which, position, bad):
    """Sum the results that do not use one element. Spoiling that element must not change the gradient."""

    def changed(number):
        copies = [x.copy() for x in arrays]
        copies[which].flat[position] = number
        return copies

    moved, spoiled = f(*changed(arrays[which].flat[position] + 0.01)), f(*changed(np.nan))
    kept = [(y == a) & (y == b) for y, a, b in zip(f(*arrays), moved, spoiled)]

    def score(*xs):
        return sum(np.where(mask, y, 0).sum() for mask, y in zip(kept, f(*xs)))

    gradient = bp.grad(score, tuple(range(len(arrays))))
    for wrap in (np.asarray, Value):
        for got, expected in zip(gradient(*map(wrap, changed(bad))), gradient(*arrays)):
            assert_allclose(got.data if wrap is Value else got, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    "function", [f for f in CASES if f.__name__ not in CHOOSERS], ids=lambda f: f.__name__
)
def test_an_unused_nan_or_infinity_stays_out_of_the_gradient(function):
    for seed in range(int(os.environ.get("EXAMPLES", 4))):
        choose = random.Random(seed)
        f, arrays = call_of(function, Pick(choose, seed))
        which = choose.randrange(len(arrays))
        if arrays[which].size and all(isinstance(y, Value) for y in f(*map(Value, arrays))):
            position, bad = choose.randrange(arrays[which].size), (np.nan, np.inf)[seed % 2]
            try:
                assert_unused_element_is_harmless(f, arrays, which, position, bad)
            except np.linalg.LinAlgError:
                # NumPy itself refuses NaN in these, or some builds of it do.
                decomposing = (
                    "cholesky",
                    "eigh",
                    "eigvalsh",
                    "svd",
                    "svdvals",
                    "pinv",
                    "norm",
                    "matrix_norm",
                )
                assert function.__name__ in decomposing


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "f",
    [
        *(bp.softmax, bp.log_softmax, np.sort, bp.sigmoid, bp.relu, bp.softplus),
        *(lambda x, f=f: f(x, axis=1) for f in (bp.logsumexp, np.max, np.min, np.median, np.ptp, np.std)),
        lambda x: np.clip(x, 0.2, 0.6),
        lambda x: array_ops.linear(x, x[1:], x[2, :2]),
    ],
)
def test_an_unused_row_stays_out_of_the_gradient(f, bad):
    x = np.random.default_rng(0).random((3, 3))
    gradient = bp.grad(lambda x: np.sin(f(x)[1:]).sum())
    expected, x[0] = gradient(x), bad
    assert_allclose(gradient(x), expected)


def test_a_singular_matrix_that_is_unused_does_not_stop_a_stack():
    stack = np.array([np.zeros((2, 2)), 2 * np.eye(2)])
    assert_allclose(bp.grad(lambda a: np.linalg.slogdet(a).logabsdet[1])(stack), stack / 4)
    assert_allclose(bp.grad(lambda a: np.linalg.det(a)[1])(stack), stack)


def test_a_nan_that_is_used_does_reach_the_gradient():
    x = np.array([[np.nan, 1.0], [2.0, 3.0]])
    assert_array_equal(bp.grad(lambda w: (x @ w).sum())(np.ones(2)), [np.nan, 4])
    assert_array_equal(bp.grad(np.prod)(x[0]), [1, np.nan])
    assert np.isnan(bp.grad(np.sqrt)(-1.0))


def test_both_ways_of_building_a_jacobian_keep_the_convention():
    assert_array_equal(bp.jacobian(np.sqrt)([0.0, 4.0]), [[np.inf, 0], [0, 0.25]])
    tall = bp.jacobian(lambda x: np.tile(np.sqrt(x), 4) * np.repeat([1, -1, 1, -1], 2))([0.0, 4.0])
    assert_array_equal(tall[:2], [[np.inf, 0], [0, 0.25]])
