"""The special functions, against the C library, SciPy and closed forms."""

import math
import runpy
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_bp as bp
from tinygrad_bp import Value, nn
from tinygrad_bp.functions import special

UNARY = ["erf", "erfc", "ndtr", "log_ndtr", "expit", "logit", "gamma", "gammaln", "digamma", "i0", "j0", "j1"]
SIZES = [0, 1e-30, 1e-5, 0.25, 0.5, 0.500001, 0.9, 1, 2.3, 7.7, 24.9, 25.1, 33.3, 90.5, 712.5]


@pytest.fixture
def sp():
    return pytest.importorskip("scipy.special")


def slope(f, order=1):
    for _ in range(order):
        f = bp.grad(lambda x, f=f: f(x).sum())
    return f


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_erf_and_ndtr_keep_their_digits_in_the_tails(dtype):
    x = np.concatenate([np.linspace(-12, 12, 2401), [0, 1e-30, 1e30, np.inf, -np.inf, np.nan]]).astype(dtype)
    eps = np.finfo(dtype).eps
    assert special.erf(x).dtype == special.ndtr(x).dtype == dtype
    np.testing.assert_allclose(special.erf(x), [math.erf(v) for v in x.tolist()], 4 * eps)
    exact = np.array([math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()])
    np.testing.assert_allclose(special.ndtr(x), exact, 200 * eps)  # Rounding x alone costs x²·eps.
    np.testing.assert_allclose(special.ndtr(x), exact, 0, 2 * eps)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
def test_values_are_scipys_near_and_far(sp, dtype, tolerance, compiled):
    x = np.array([np.nan, *SIZES, *(-size for size in SIZES[1:])], dtype)
    a, b = np.meshgrid(*[np.array([0, 0.5, 3, 1200, 1e12, np.nan], dtype)] * 2)

    def results(x, a, b):
        return [*(getattr(sp, name)(x) for name in UNARY), sp.xlogy(a, b), sp.betaln(a + 1, b + 1)]

    if compiled:
        pytest.importorskip("llvmlite")
    got = bp.jit(results)(x, a, b) if compiled else [y.data for y in results(*map(Value, (x, a, b)))]
    exact = results(*(array.astype(float) for array in (x, a, b)))
    exact[UNARY.index("i0")] = (
        sp.i0e(x.astype(float)) * np.exp(abs(x) / 2.0, dtype=float) * np.exp(abs(x) / 2.0, dtype=float)
    )
    for name, ours, theirs in zip([*UNARY, "xlogy", "betaln"], got, exact):
        with np.errstate(over="ignore"):
            theirs = theirs.astype(dtype)
        assert_allclose(ours, theirs, tolerance, np.finfo(dtype).tiny, err_msg=name, strict=True)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_higher_derivatives_are_scipys_own_families(sp, order):
    x = np.array([-30.4, -2.7, -0.1, 1e-8, 0.7, 9.9, 26, 400])
    assert_allclose(slope(sp.gammaln, order + 1)(x), sp.polygamma(order, x), 1e-12)
    x = np.append(x, 0)
    assert_allclose(slope(sp.j0, order)(x), sp.jvp(0, x, order), 1e-11)
    assert_allclose(slope(sp.j1, order)(x), sp.jvp(1, x, order), 1e-11)
    assert_allclose(slope(np.i0, order)(x), sp.ivp(0, x, order), 1e-13)


def test_compiled_derivatives_equal_eager_ones(sp):
    pytest.importorskip("llvmlite")
    functions = [*(getattr(sp, name) for name in UNARY), np.sinc, lambda x: sp.betaln(x, 2 * x)]

    def curvatures(x):
        return [slope(f, 2)(x) for f in functions]

    x = np.array([0.01, 0.3, 0.8])
    assert_allclose(bp.jit(curvatures)(x), curvatures(x), 1e-11)


def test_log_ndtr_has_its_derivatives_far_left(sp):
    x = np.array([-1e3, -1e8, -1e100])
    assert_allclose(slope(sp.log_ndtr)(x), -x - 1 / x + 2 / x**3, 1e-14)
    assert_allclose(slope(sp.log_ndtr, 2)(x), -1 + x**-2 - 6 * x**-4, 1e-14)
    either_side = slope(sp.log_ndtr, 2)(np.array([-15 - 1e-12, -15 + 1e-12]))
    assert_allclose(*either_side, 1e-12)


def test_slopes_keep_their_digits_where_the_plain_formula_cancels(sp):
    assert_allclose(bp.grad(sp.expit)(50.0), math.exp(-50), 1e-14)
    a = np.array([3, 999, 1001, 1e12])
    assert_allclose(slope(lambda a: sp.betaln(a, 2))(a), -1 / a - 1 / (a + 1), 1e-12)


def test_xlogy_is_flat_in_y_where_x_is_zero(sp):
    assert slope(lambda y: sp.xlogy([0, 0, 3], y))(np.array([0.0, 2, 2])).tolist() == [0, 0, 1.5]
    assert_allclose(bp.hessian(lambda p: sp.xlogy(p[0], p[1]))(np.array([0.0, 2])), [[0, 0.5], [0.5, 0]])


def test_sinc_has_its_derivatives_at_and_near_zero():
    x = np.array([0, 1e-9])
    assert_allclose(slope(np.sinc)(x), -(np.pi**2) * x / 3, 1e-14)
    assert_allclose(slope(np.sinc, 2)(x), -(np.pi**2) / 3, 1e-14)
    assert_allclose(slope(np.sinc, 4)(x), np.pi**4 / 5, 1e-14)


def test_an_export_needs_no_scipy_or_is_refused(sp, tmp_path):
    class Curve(nn.Module):
        def __init__(self, *names):
            self.names = names

        def forward(self, x):
            return sum(getattr(sp, name)(x) for name in self.names)

    x, model = np.array([[0.2], [0.7]]), Curve("erf", "erfc", "log_ndtr", "expit", "logit", "digamma", "i0")
    bp.export(model, tmp_path / "curve.py", x)
    assert_allclose(runpy.run_path(tmp_path / "curve.py")["predict"](x), model.forward(x), 1e-13)
    with pytest.raises(bp.TraceError, match="gammaln"):
        bp.export(Curve("gammaln"), tmp_path / "other.py", x)


def test_a_refusal_names_what_to_use_instead(sp):
    import scipy.linalg

    x = Value(np.eye(2))
    for f, words in [
        (sp.logsumexp, "bp.logsumexp"),
        (sp.softmax, "bp.softmax"),
        (sp.log_softmax, "bp.log_softmax"),
        (scipy.linalg.inv, "np.linalg"),
        (sp.expm1, "np.expm1"),
        (sp.k0, "scipy.special.k0 is not supported"),
    ]:
        with pytest.raises(TypeError, match=words):
            f(x)


def test_numpys_functions_never_import_scipy():
    script = (
        "import sys, numpy as np, tinygrad_bp as bp; bp.hessian(np.i0)(1.0); print('scipy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
