"""`eigh`, `svd`, `pinv` and `lstsq` where values repeat or the rank is deficient."""

import numpy as np
import pytest
from numpy.linalg import LinAlgError, eigh, lstsq, pinv, svd
from numpy.testing import assert_allclose

import tinygrad_bp as bp
from tests.autograd.reference import assert_two_derivatives


def with_values(values, rows=None):
    """A matrix with these singular values. A square one is symmetric."""
    rng, n = np.random.default_rng(0), len(values)
    v = np.linalg.qr(rng.normal(size=(n, n)))[0]
    u = v if rows is None else np.linalg.qr(rng.normal(size=(rows, n)))[0]
    return u * values @ v.T


def test_repeated_values_have_a_gradient_when_treated_alike():
    a = with_values([2, 2, 5])
    assert_allclose(bp.grad(lambda a: np.log(svd(a).S).sum())(a), np.linalg.inv(a).T, atol=1e-14)
    assert_allclose(bp.grad(lambda a: (eigh((a + a.T) / 2)[0] ** 2).sum())(a), 2 * a, atol=1e-13)


def test_the_vectors_of_other_values_keep_their_gradient():
    a = with_values([2, 2, 5])
    for f in (lambda a: eigh(a)[1][0, -1] ** 2, lambda a: svd(a).U[0, 0] ** 2):
        assert bp.gradcheck(f, a)
        assert_allclose(bp.jvp(f, a, a * a)[1], (bp.grad(f)(a) * a * a).sum())
    assert_two_derivatives(lambda a: [np.linalg.norm(a, 2)], [a])


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (lambda a: eigh(a)[1][0, 0], with_values([2, 2, 5])),
        (lambda a: svd(a).Vh[2, 0], with_values([2, 2, 5])),
        (lambda a: svd(a).U[0, -1], with_values([1, 2], rows=4)),
        (lambda a: svd(a, False).U[0, -1], with_values([0, 2], rows=4)),
    ],
)
def test_arbitrary_vectors_are_refused_by_every_transform(f, a):
    for differentiate in (
        lambda: bp.grad(f)(a),
        lambda: bp.jvp(f, a, np.arange(a.size).reshape(a.shape)),
        lambda: bp.vmap(bp.grad(f))(np.stack([a, a])),
    ):
        with pytest.raises(LinAlgError, match="no derivative"):
            differentiate()


def test_a_null_vector_has_derivatives():
    for a in (with_values([0, 1, 3], rows=5), with_values([1, 3], rows=3).T):
        assert_two_derivatives(lambda a: [svd(a).Vh[-1] ** 2], [a])


@pytest.mark.parametrize("values", [[2, 2, 2], [3, 3, 0], [3, 0, 0], [3, 1, 0.05]])
def test_pinv_and_lstsq_are_right_at_repeated_zero_and_cut_off_values(values):
    a, b = with_values(values, rows=5), np.arange(5.0)
    for f in (lambda a: pinv(a, 0.1), lambda a: pinv(a.T, rtol=0.1), lambda a: lstsq(a, b, 0.1)[0]):
        assert bp.gradcheck(f, a)
    for ours, theirs in zip(lstsq(bp.Value(a), b), lstsq(a, b), strict=True):
        assert_allclose(ours.data if isinstance(ours, bp.Value) else ours, theirs, atol=1e-12, strict=True)


def test_lstsq_fits_an_ill_conditioned_polynomial_as_closely_as_numpy():
    t = np.linspace(0, 1, 50)
    a, b = np.vander(t, 12), np.exp(t)
    assert abs(a @ lstsq(bp.Value(a), b)[0].data - b).max() < 1e-13


def test_lstsq_maps_over_matrices_of_any_rank():
    a, b = np.stack([with_values(values, rows=4) for values in ([1, 2], [0, 2])]), np.arange(4.0)
    x, residuals, rank, _ = bp.vmap(lambda a: lstsq(a, b))(a)
    assert_allclose(x, [lstsq(matrix, b)[0] for matrix in a])
    assert rank.tolist() == [2, 1] and residuals.shape == (2, 1)


@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_singular_vectors_have_their_gradient_in_any_units(scale):
    a, slope = with_values([1, 3], rows=4), bp.grad(lambda a: (svd(a, False).Vh[0] ** 4).sum())
    assert_allclose(slope(a * scale) * scale, slope(a))


@pytest.mark.parametrize("order", [2, -2, "nuc"])
def test_a_norm_of_singular_values_is_flat_at_zero(order):
    assert not bp.grad(lambda a: np.linalg.norm(a, order))(np.zeros((2, 3))).any()


@pytest.mark.parametrize("values", [np.linalg.eigvalsh, np.linalg.svdvals])
def test_a_curvature_at_repeated_values_is_never_a_wrong_number(values):
    assert np.isnan(bp.hessian(lambda a: ((values(a) - 1) ** 2).sum())(np.eye(2))).any()
    gaps = bp.jacobian(lambda p: np.diff(values(p[0] * np.eye(9) + 1)))(np.ones(1))
    assert_allclose(gaps, 0, atol=1e-14)


@pytest.mark.parametrize("values", [np.linalg.eigvalsh, np.linalg.svdvals])
def test_repeated_values_have_a_derivative_in_forward_mode(values):
    assert_allclose(bp.jvp(lambda p: values(p * np.eye(3) + 1), 1.0, 1.0)[1], [1, 1, 1])


def matrix_log(a):
    w, v = eigh(a)
    return v * np.log(w) @ v.T


def sorted_log(a):
    w, v = eigh(a)
    order = np.argsort(-w)
    return v[:, order] * np.log(w[order]) @ v[:, order].T


def rebuilt(a, **options):
    u, s, vt = svd(a, False, **options)
    return u * s @ vt


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (matrix_log, np.eye(2)),
        (sorted_log, np.diag([1.0, 1, 2])),
        (rebuilt, np.diag([0.0, 0, 2])),
        (lambda a: rebuilt(a, hermitian=True), np.diag([0.0, 0, 2])),
        (rebuilt, np.eye(3, 2) * [2, 0]),
        (rebuilt, np.eye(2, 3) * [2, 0, 0]),
    ],
)
def test_tied_vectors_are_refused_even_where_they_are_multiplied_by_zero(f, a):
    for differentiate in (
        lambda: f(bp.Value(a)).sum().backward(),
        lambda: bp.jvp(f, a, np.ones_like(a)),
        lambda: bp.vmap(bp.grad(lambda a: f(a)[0, 1]))(a[None]),
        lambda: bp.vmap(f)(bp.Value(a[None])).sum().backward(),
    ):
        with pytest.raises(LinAlgError, match="no derivative"):
            differentiate()


def test_exact_ties_do_no_harm_to_vectors_that_are_picked_out():
    def whitened(a):
        w, v = eigh(a)
        return v[:, np.argsort(-w)][:, :2] ** 2 / w[::-1][:2]

    def truncated(a):
        u, s, vt = svd(a)
        return u[:, :2] * s[:2] @ vt[:2]

    for f in (whitened, truncated):
        assert bp.gradcheck(f, np.diag([0.0, 0, 2, 3]))
