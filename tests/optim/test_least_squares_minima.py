"""A result that says "converged" is a minimum, in any units."""

import warnings

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.optim import nist

T = np.linspace(0, 10, 40)
MODELS = [
    (lambda p: p[0] * np.exp(-p[1] * T) + p[2], [5, 0.6, 1]),
    (lambda p: p[0] * np.exp(-0.5 * ((T - p[1]) / p[2]) ** 2) + p[3], [3, 5, 1, 0.5]),
    (lambda p: p[0] * np.exp(-p[1] * T) + p[2] * np.exp(-p[3] * T), [3, 2, 1, 0.2]),
    (lambda p: p[0] / (1 + np.exp(-p[1] * (T - p[2]))), [4, 1.5, 5]),
    (lambda p: p[0] * np.sin(p[1] * T + p[2]), [2, 1.3, 0.5]),
    (lambda p: p[0] * T / (p[1] + T), [3, 2]),
    (lambda p: p[0] / (1 + ((T - p[1]) / p[2]) ** 2), [3, 4, 1]),
    (lambda p: p[0] * abs(T - p[1]) + p[2], [1, 4, 2]),
]


def is_minimum(residuals, x):
    """Whether every nearby point, along the axes and along the flattest directions, costs more."""
    steps = 1e-6 * np.diag(x)
    slopes = np.array([residuals(x + step) - residuals(x - step) for step in steps])
    directions = np.vstack([np.eye(len(x)), np.linalg.svd(slopes)[0].T]) * x
    least = (residuals(x) ** 2).sum()
    costs = [[(residuals(x + h * d) ** 2).sum() for h in (1e-3, -1e-3, 1e-5, -1e-5)] for d in directions]
    return (np.array(costs) > least * (1 - 1e-12)).all() and (np.array(costs)[:, :2] > least).all()


@pytest.mark.parametrize("model", range(len(MODELS)))
def test_from_poor_starts_converged_means_a_minimum_and_anything_else_warns(model):
    (curve, truth), rng, converged = MODELS[model], np.random.default_rng(model), 0
    for _ in range(30):
        y = curve(truth) + rng.normal(0, 0.1, len(T))
        start = truth * 10 ** rng.uniform(-0.8, 0.8, len(truth)) * rng.choice([1] * 9 + [-1], len(truth))
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            result = bp.least_squares(lambda p, y=y: curve(p) - y, start, max_steps=50)
        assert len(said) == (not result.converged)
        with np.errstate(all="ignore"):
            assert not result.converged or is_minimum(lambda p, y=y: curve(p) - y, result.x), start
        converged += result.converged
    assert converged >= 15


@pytest.mark.parametrize("size", [1e-60, 1e-16, 1e-4, 1e18, 1e60])
def test_tiny_and_huge_data_are_fitted_from_a_start_of_ones(size):
    x = np.arange(6)
    result = bp.least_squares(lambda p: p[0] * np.exp(-p[1] * x) - size * np.exp(-0.5 * x), [1, 1])
    assert result.converged
    np.testing.assert_allclose(result.x, [size, 0.5], rtol=1e-10)


@pytest.mark.skipif(nist.FOLDER is None, reason="TINYGRAD_BP_DATA is not set")
@pytest.mark.parametrize("factor", [1e-18, 1e18])
@pytest.mark.parametrize("name", nist.AMPLITUDES)
def test_nist_is_reached_in_other_units_whether_or_not_the_start_is_in_them(name, factor):
    reference = nist.load(name, factor)
    units = np.ones(len(reference.certified))
    units[nist.AMPLITUDES[name]] = factor
    for start in (*reference.starts, *reference.starts * units):
        result = bp.least_squares(reference.residuals, start)
        assert result.converged
        np.testing.assert_allclose(result.x / units, reference.certified, rtol=1e-7)


def test_a_plateau_is_not_called_converged_and_a_nearer_start_succeeds():
    x = np.arange(30, 61, 3)

    def residuals(p):
        return p[0] * np.exp(-p[1] * x) + p[2] - np.round(0.5 * np.exp(0.12 * x) + 10)

    with pytest.warns(RuntimeWarning, match="not converged.*Start nearer"):
        assert not bp.least_squares(residuals, [1, 1, 1]).converged
    assert bp.least_squares(residuals, [1, -0.1, 1]).cost == pytest.approx(0.877889, rel=1e-6)


@pytest.mark.parametrize(("model", "start"), [(1, [3, 500, 1, 0]), (7, [1, -8, 2]), (0, [1, 1e5, 1])])
def test_a_term_that_misses_the_data_is_a_plateau_though_the_others_fit(model, start):
    curve, truth = MODELS[model]
    with pytest.warns(RuntimeWarning, match=r"plateau.*x\[1\]"):
        assert not bp.least_squares(lambda p: curve(p) - curve(truth), start).converged


def test_a_term_that_a_bound_switches_off_in_the_wrong_place_is_a_plateau():
    curve, truth = MODELS[7]
    with pytest.warns(RuntimeWarning, match=r"plateau.*x\[1\]"):
        bp.least_squares(lambda p: curve(p) - curve(truth), [0, 18, 3], bounds=(0, np.inf))


def test_a_threshold_that_has_no_slope_is_not_called_converged():
    with pytest.warns(RuntimeWarning, match=r"plateau.*x\[0\]"):
        bp.least_squares(lambda p: np.where(p[0] < T, p[1], p[2]) - (T > 7), [2, 1, 1])


@pytest.mark.parametrize("curve", [lambda p: p[0] * p[1] * T, lambda p: (p[0] + p[1]) * T])
def test_parameters_that_are_redundant_everywhere_do_not_spoil_a_minimum(curve):
    result = bp.least_squares(lambda p: curve(p) - 2 * T - np.cos(T), [1, 3])
    assert result.converged and np.isinf(result.standard_errors).all()


def test_a_start_at_a_saddle_or_a_maximum_is_left():
    assert bp.least_squares(lambda p: p[0] * p[1] * T - 2 * T, [0, 0]).x.prod() == pytest.approx(2)
    assert abs(bp.least_squares(lambda p: [p, 3 - p * p], 0).x) == pytest.approx(2.5**0.5)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_saddle_in_a_corner_of_the_bounds_is_left(offset):
    def rise(p):
        return p[0] * (1 - np.exp(-p[1] * T)) + p[2]

    result = bp.least_squares(lambda p: rise(p) - rise([2, 0.5, 1]), [0, 0, offset], bounds=(0, np.inf))
    assert result.converged and result.x == pytest.approx([2, 0.5, 1])


def test_a_start_at_the_answer_is_converged():
    curve, truth = MODELS[2]
    first = bp.least_squares(lambda p: curve(p) - curve(truth) - 0.01 * np.cos(5 * T), truth)
    again = bp.least_squares(lambda p: curve(p) - curve(truth) - 0.01 * np.cos(5 * T), first.x)
    assert again.converged and again.x == pytest.approx(first.x, rel=1e-8)


def test_a_minimum_where_the_jacobian_is_singular_is_converged():
    def freudenstein_roth(x):
        return [-13 + x[0] + ((5 - x[1]) * x[1] - 2) * x[1], -29 + x[0] + ((x[1] + 1) * x[1] - 14) * x[1]]

    result = bp.least_squares(freudenstein_roth, [15, -2])
    assert result.converged and result.cost == pytest.approx(48.9842, rel=1e-5)
    assert bp.least_squares(lambda p: p * p + 1, 3).converged


def test_a_minimum_at_a_kink_is_converged():
    result = bp.least_squares(lambda p: [abs(p[0] - 2) + 1, p[1] - p[0]], [5, 1])
    assert result.converged and result.x == pytest.approx([2, 2], rel=1e-4)


@pytest.mark.parametrize("offset", [0, 500, 5e6])
def test_a_peak_takes_few_steps_at_any_offset(offset):
    def peak(p):
        return p[0] * np.exp(-0.5 * ((offset + np.arange(-3, 4) - p[1]) / p[2]) ** 2)

    result = bp.least_squares(lambda p: peak(p) - peak([10, offset, 1]), [7, offset + 0.4, 0.3], max_steps=15)
    assert result.x - [0, offset, 0] == pytest.approx([10, 0, 1], abs=1e-6)


def test_a_small_amplitude_does_not_push_another_parameter_across_a_pole():
    c = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2)  # Treloar's puromycin data, from Bates and Watts
    rate = np.array([76, 47, 97, 107, 123, 139, 159, 152, 191, 201, 207, 200])
    result = bp.least_squares(lambda p: p[0] * c / (p[1] + c) - rate, [1, 1])
    assert result.x == pytest.approx([212.68, 0.06412], rel=1e-4)


@pytest.mark.parametrize("seed", [0, 7])
def test_loose_bounds_do_not_switch_terms_off(seed):
    rng, x = np.random.default_rng(seed), np.linspace(-1, 2, 151)[:, None]

    def peaks(p):
        return np.exp(-0.5 * ((x - p[5:10]) / p[10:]) ** 2) @ p[:5]

    truth = np.r_[rng.uniform(0, 10, 5), rng.uniform(-0.2, 1, 5), [0.26] * 5]
    y, bounds = rng.normal(peaks(truth), 0.1), np.repeat([[0, -2, 0.01], [200, 2, 3]], 5, axis=1)
    with warnings.catch_warnings(action="ignore"):  # Five such peaks are more than the data can tell apart.
        result = bp.least_squares(
            lambda p: peaks(p) - y, np.repeat([0.5, 0.4, 0.3], 5), bounds=bounds, max_steps=250
        )
    assert result.cost < 1.1 * ((peaks(truth) - y) ** 2).sum()
