"""The special functions, against the C library's."""

import math

import numpy as np
import pytest

from tinygrad_bp.functions import special


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_erf_and_ndtr_keep_their_digits_in_the_tails(dtype):
    x = np.concatenate([np.linspace(-12, 12, 2401), [0, 1e-30, 1e30, np.inf, -np.inf, np.nan]]).astype(dtype)
    eps = np.finfo(dtype).eps
    assert special.erf(x).dtype == special.ndtr(x).dtype == dtype
    np.testing.assert_allclose(special.erf(x), [math.erf(v) for v in x.tolist()], 4 * eps)
    exact = np.array([math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()])
    np.testing.assert_allclose(special.ndtr(x), exact, 200 * eps)  # Rounding x alone costs x²·eps.
    np.testing.assert_allclose(special.ndtr(x), exact, 0, 2 * eps)
