"""Known noise, bounds, robust losses and derived quantities."""

import pickle

import numpy as np
import pytest

import tinygrad_bp as bp

T = np.linspace(0, 4, 30)
Y = 5 * np.exp(-0.7 * T) + 1 + 0.05 * np.random.default_rng(0).normal(size=30)
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "jac": "cs"}


def curve(p):
    return p[0] * np.exp(-p[1] * T) + p[2]


def named(p):
    return curve([p["size"], *p["rest"]]) - Y


def test_known_noise_gives_absolute_errors_and_a_reduced_chi_squared():
    t, y = np.arange(1, 5), np.array([2.01, 4, 5.99, 8.01])
    result = bp.least_squares(lambda p: p * t - y, 1, sigma=0.5)
    assert result.standard_errors == pytest.approx(0.5 / 30**0.5)
    assert result.reduced_chi_squared == pytest.approx((((result.x * t - y) / 0.5) ** 2).sum() / 3)
    assert "on 3 degrees of freedom" in repr(result)
    assert bp.least_squares(lambda p: p * t - y, 1).reduced_chi_squared is None


@pytest.mark.parametrize("form", [np.array, list, lambda sigma: sigma[:, None]])
def test_each_point_may_have_its_own_sigma(form):
    sigma = 0.1 + T
    result = bp.least_squares(lambda p: p[0] * T + p[1] - Y, [0, 0], sigma=form(sigma))
    expected, covariance = np.polyfit(T, Y, 1, w=1 / sigma, cov="unscaled")
    np.testing.assert_allclose(result.x, expected, rtol=1e-10)
    np.testing.assert_allclose(result.covariance, covariance, rtol=1e-10)


@pytest.mark.parametrize("seed", range(20))
def test_bounded_fits_agree_with_scipy(seed):
    rng = np.random.default_rng(seed)
    low = np.array([5, 0.7, 1]) * rng.uniform(0.4, 1.2, 3)
    high = low * rng.uniform(1.1, 2.5, 3)
    start = np.clip(rng.uniform(0, 4, 3), low, high)

    def residuals(p):
        assert ((low <= p.real) & (p.real <= high)).all() if seed % 2 else True
        return curve(p) - Y

    result = bp.least_squares(residuals, start, bounds=(low, high))
    theirs = pytest.importorskip("scipy.optimize").least_squares(
        residuals, start, bounds=(low, high), **TIGHT
    )
    assert result.converged
    np.testing.assert_allclose(result.x, theirs.x, rtol=1e-7)
    at = [np.isclose(theirs.x, bound, rtol=1e-9, atol=0) for bound in (low, high)]
    assert result.active.tolist() == (1 * at[1] - at[0]).tolist()


def test_equal_bounds_fix_a_parameter_and_the_rest_are_fitted_as_if_it_were_a_constant():
    bounds = {"rest": [None, 1.1]}, {"rest": [np.inf, 1.1]}
    result = bp.least_squares(named, {"size": 1, "rest": [1, 1.1]}, bounds=bounds)
    plain = bp.least_squares(lambda p: curve([*p, 1.1]) - Y, [1, 1])
    assert [result.x["size"], *result.x["rest"]] == pytest.approx([*plain.x, 1.1], rel=1e-8)
    assert result.standard_errors["rest"] == pytest.approx([plain.standard_errors[1], 0])
    assert result.active["rest"].tolist() == [0, -1] and result.degrees_of_freedom == 28
    assert "rest[1] = 1.1 (fixed)" in repr(result)


def test_a_term_that_its_bound_switches_off_is_a_minimum():
    result = bp.least_squares(lambda p: curve(p) - T, [1, 1, 1], bounds=([0, 0.5, 0], np.inf))
    assert result.converged and result.x[[0, 2]] == pytest.approx([0, 2])
    assert f"x[0] = 0 ± {result.standard_errors[0]:.3g} (at its lower bound)" in repr(result)


def test_all_parameters_may_be_fixed():
    result = bp.least_squares(lambda p: curve(p) - Y, [5, 1, 1], bounds=([5, 1, 1], [5, 1, 1]))
    assert result.converged and result.cost == pytest.approx(((curve([5, 1, 1]) - Y) ** 2).sum())


@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0, [9, 0.6, 9])])
@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_robust_fits_agree_with_scipy(loss, bounds):
    y, options = Y + 3 * (np.arange(30) % 9 == 4), {"loss": loss, "f_scale": 0.1, "bounds": bounds}
    result = bp.least_squares(lambda p: curve(p) - y, [4.8, 0.6, 0.9], **options)
    scipy = pytest.importorskip("scipy.optimize")
    theirs = scipy.least_squares(lambda p: curve(p) - y, [4.8, 0.6, 0.9], **options, **TIGHT)
    assert result.converged and result.cost == pytest.approx(2 * theirs.cost, rel=1e-10)
    np.testing.assert_allclose(result.x, theirs.x, rtol=1e-6)


def test_robust_errors_match_the_scatter_of_repeated_fits():
    rng = np.random.default_rng(0)
    tables = rng.normal(size=(150, 100)) * rng.choice([1] * 9 + [30], (150, 100))
    fits = [bp.least_squares(lambda p, y=y: p - y, 1, loss="huber", f_scale=1.5) for y in tables]
    assert np.mean([f.standard_errors for f in fits]) == pytest.approx(np.std([f.x for f in fits]), rel=0.15)


def test_derived_numbers_and_curves_follow_the_covariance():
    result = pickle.loads(pickle.dumps(bp.least_squares(lambda p: curve(p) - Y, [1, 1, 1])))
    size, rate, _ = result.x
    half_life = np.log(2) / rate
    expected = half_life, half_life / rate * result.standard_errors[1]
    assert result.derived(lambda p: np.log(2) / p[1]) == pytest.approx(expected)
    assert result.derived(lambda p: np.log(2) / float(p[1])) == pytest.approx(expected)
    values, errors = result.derived(lambda p: curve(p).reshape(5, 6))
    slopes = np.c_[np.exp(-rate * T), -size * T * np.exp(-rate * T), np.ones(30)]
    np.testing.assert_allclose(values.ravel(), curve(result.x))
    np.testing.assert_allclose(errors.ravel() ** 2, (slopes @ result.covariance @ slopes.T).diagonal())


def test_a_combination_may_be_determined_where_its_parameters_are_not():
    result = bp.least_squares(lambda p: (p[0] + p[1]) * T - Y, [1, 2])
    plain = bp.least_squares(lambda p: p * T - Y, 1)
    assert result.derived(np.sum) == pytest.approx((plain.x, plain.standard_errors))
    assert result.derived(lambda p: p[0] - p[1])[1] == np.inf


def test_the_printout_has_digits_down_to_the_error():
    assert "x = 1700000002.74 ± 0.2" in repr(bp.least_squares(lambda p: p - 1.7e9 - Y / Y.mean() * 2.74, 1))


def test_the_printout_shows_strong_correlations():
    printout = repr(bp.least_squares(lambda p: p["a"] * (T + 20) + p["b"] - Y, {"a": 1, "b": 1}))
    assert f"a and b {-(T + 20).mean() / np.sqrt(((T + 20) ** 2).mean()):.3f}" in printout
    assert "correlation" not in repr(bp.least_squares(lambda p: p[0] * (T - 2) + p[1] - Y, [1, 1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (2, 3)}, "start of size is 1, outside its bounds"),
        ({"bounds": ({"size": 3}, {"size": 0})}, "bounds of size are 3 and 0"),
        ({"bounds": (np.nan, 5)}, "bounds of size are nan"),
        ({"bounds": ({"rest": [0, 0, 0]}, 9)}, r"bound of rest has shape \(3,\)"),
        ({"bounds": ({"sise": 0}, 9)}, "names 'sise'"),
        ({"bounds": ([0, 0, 0], 9)}, "like the start, a dict"),
        ({"bounds": [(0, 9)] * 3}, r"pair \(low, high\)"),
        ({"sigma": 0}, "sigma is 0.0.*positive"),
        ({"sigma": np.inf}, "Every point is masked"),
        ({"sigma": 2 - T}, "sigma at row 15 is -"),
        ({"sigma": T[1:]}, r"sigma has shape \(29,\), but the residuals have shape \(30,\)"),
        ({"loss": "l1"}, "one of linear, soft_l1"),
        ({"loss": "huber", "f_scale": 0}, "f_scale must be a positive"),
    ],
)
def test_bad_options_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        bp.least_squares(named, {"size": 1, "rest": [1, 1]}, **options)


@pytest.mark.parametrize("loss", ["huber", "soft_l1"])
def test_robust_errors_hold_when_f_scale_is_far_below_the_noise(loss):
    y = np.random.default_rng(0).normal(0, 1e4, 2001)
    result = bp.least_squares(lambda p: p - y, 100, loss=loss, f_scale=1)
    error_of_a_median = 1e4 * np.sqrt(np.pi / 2 / len(y))
    assert result.standard_errors == pytest.approx(error_of_a_median, rel=0.2)


def test_data_sets_of_different_lengths_each_have_their_sigma():
    sigmas = [np.array([1.0, 2, 3]), np.array([4.0, 5])]
    result = bp.least_squares(lambda p: [p - Y[:3], p - Y[3:5]], 1, sigmas)
    assert result.x == pytest.approx(np.average(Y[:5], weights=np.arange(1, 6) ** -2.0))


def test_the_printout_says_why_an_error_is_nan():
    assert "Pass sigma" in repr(bp.least_squares(lambda p: p[0] + p[1] * T[:2] - Y[:2], [1, 1]))
    noisy = np.random.default_rng(0).normal(0, 1e4, (8, 15))
    printouts = [repr(bp.least_squares(lambda p, y=y: p - y, 1, loss="cauchy", f_scale=1)) for y in noisy]
    unknown = [text for text in printouts if "nan" in text]
    assert unknown and all("Raise f_scale" in text for text in unknown)


def test_a_parameter_at_its_bound_keeps_its_error():
    result = bp.least_squares(lambda p: curve(p) - Y + 1.1, [1, 1, 1], bounds=(0, np.inf))
    size, rate, _ = result.x
    slopes = np.c_[np.exp(-rate * T), -size * T * np.exp(-rate * T), np.ones(30)]
    assert result.active.tolist() == [0, 0, -1] and result.degrees_of_freedom == 27
    np.testing.assert_allclose(result.covariance, np.linalg.inv(slopes.T @ slopes) * result.cost / 27)


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_a_robust_fit_is_the_same_in_any_units(loss):
    y = Y + 30 * (T[7] == T)
    plain, tiny = (
        bp.least_squares(lambda p, k=k: k * (curve(p) - y), [4, 1, 1], loss=loss) for k in (1, 1e-6)
    )
    clean = bp.least_squares(lambda p: curve(p) - Y, [4, 1, 1])
    assert plain.converged and (abs(plain.x - clean.x) < 1.5 * clean.standard_errors).all()
    np.testing.assert_allclose([tiny.x, tiny.standard_errors], [plain.x, plain.standard_errors], rtol=1e-6)


@pytest.mark.parametrize("spike", [0, 3])
def test_a_robust_fit_of_data_with_no_noise_is_exact(spike):
    y = curve([5, 0.7, 1]) + spike * (T[7] == T)
    result = bp.least_squares(lambda p: curve(p) - y, [4, 1, 1], loss="soft_l1")
    assert result.converged and result.x == pytest.approx([5, 0.7, 1], rel=1e-9)


KEPT = np.arange(30) % 3 > 0
GAPPY = np.where(KEPT, Y, np.nan)
MASKED = np.ma.masked_invalid(GAPPY)


@pytest.mark.parametrize("loss", ["linear", "huber"])
@pytest.mark.parametrize(
    ("residuals", "sigma"),
    [
        (lambda p: curve(p) - GAPPY, np.where(KEPT, 0.05, np.inf)),
        (lambda p: curve(p) - GAPPY, np.ma.array(np.full(30, 0.05), mask=~KEPT)),
        (lambda p: curve(p) - MASKED, None),
        (lambda p: MASKED - curve(p), None),
        (lambda p: p[0] * np.exp(-p[1] * np.ma.array(T, mask=~KEPT)) + p[2] - Y, None),
        (lambda p: [curve(p)[:9] - MASKED[:9], curve(p)[9:] - MASKED[9:]], None),
        (lambda p: (curve(p) - Y) * KEPT, None),
    ],
)
def test_missing_points_are_as_if_dropped(residuals, sigma, loss):
    result = bp.least_squares(residuals, [4, 1, 1], sigma, loss=loss)
    dropped = bp.least_squares(
        lambda p: (curve(p) - Y)[KEPT], [4, 1, 1], None if sigma is None else 0.05, loss=loss
    )
    assert result.degrees_of_freedom == 17
    np.testing.assert_allclose([result.x, result.standard_errors], [dropped.x, dropped.standard_errors], 1e-6)
