"""Every dispatched function, over shapes, broadcasts, axes and dtypes that Hypothesis picks."""

import os
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tests.autograd.cases import CASES, Pick, call_of, plain
from tests.autograd.reference import as_one_number, assert_two_derivatives

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def assert_same(got, expected, tolerance):
    for ours, theirs in zip(map(plain, got), expected, strict=True):
        assert np.shape(ours) == np.shape(theirs)
        assert np.asarray(ours).dtype == np.asarray(theirs).dtype
        if np.asarray(theirs).dtype.kind == "f":
            assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
        else:
            assert_array_equal(ours, theirs)


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
@hypothesis.settings(max_examples=int(os.environ.get("EXAMPLES", 12)))
@hypothesis.given(st.integers(0, 2**32))
def test_value_and_two_derivatives_are_right_in_both_dtypes(function, seed):
    f, arrays = call_of(function, Pick(random.Random(seed), seed))
    arrays = [x.astype(np.float32).astype(np.float64) for x in arrays]
    assert_same(f(*map(bp.Value, arrays)), f(*arrays), 1e-12)
    if np.isnan(as_one_number(f)(*arrays)):  # The mean of nothing.
        return
    first = assert_two_derivatives(f, arrays)

    singles = [x.astype(np.float32) for x in arrays]
    expected = f(*singles)
    # NumPy and SciPy may widen these; here float32 stays.
    if function.__name__ in ("interp", "cov", "inner", "clip", "xlogy", "betaln"):
        expected = [y.astype(np.float32) for y in expected]
    assert_same(f(*map(bp.Value, singles)), expected, 1e-4)
    for single, double in zip(bp.grad(as_one_number(f), tuple(range(len(arrays))))(*singles), first):
        assert single.dtype == np.float32
        assert_allclose(single, double, rtol=2e-3, atol=2e-3 * (1 + abs(double).max(initial=0)))
