import numpy as np
import pytest

import tinygrad_bp as bp
from tests.optim import nist

T = np.linspace(0, 4, 30)
NOISE = 0.05 * np.random.default_rng(0).normal(size=30)
DECAY = 5 * np.exp(-0.7 * T) + NOISE


def decay(p):
    return p[0] * np.exp(-p[1] * T) - DECAY


@pytest.mark.skipif(nist.FOLDER is None, reason="TINYGRAD_BP_DATA is not set")
@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("name", nist.MODELS)
def test_defaults_reach_the_values_certified_by_nist(name, start):
    reference = nist.load(name)
    result = bp.least_squares(reference.residuals, reference.starts[start])
    assert result.converged
    np.testing.assert_allclose(result.x, reference.certified, rtol=1e-7)
    if name != "Lanczos1":  # Its residuals are rounding errors.
        np.testing.assert_allclose(result.standard_errors, reference.standard_errors, rtol=1e-4)


def test_a_line_has_the_textbook_estimates_and_covariance():
    result = bp.least_squares(lambda p: p[0] * T + p[1] - DECAY, [0, 0])
    expected, covariance = np.polyfit(T, DECAY, 1, cov=True)
    np.testing.assert_allclose(result.x, expected, rtol=1e-12)
    np.testing.assert_allclose(result.covariance, covariance, rtol=1e-10)
    np.testing.assert_allclose(result.standard_errors**2, covariance.diagonal(), rtol=1e-10)
    assert result.cost == pytest.approx(((np.polyval(expected, T) - DECAY) ** 2).sum())
    assert result.converged and "no step lowers" in result.stop_reason


@pytest.mark.parametrize("units", [(1e12, 1e-9, 1), (1e-15, 1e8, 1e-20), (1, 1, 1e30)])
def test_units_do_not_matter(units):
    result = bp.least_squares(lambda p: units[2] * decay(p / np.array(units[:2])), units[:2])
    plain = bp.least_squares(decay, [1, 1])
    np.testing.assert_allclose(result.x / units[:2], plain.x, rtol=1e-10)
    np.testing.assert_allclose(result.standard_errors / units[:2], plain.standard_errors, rtol=1e-8)


@pytest.mark.parametrize("start", [[0, 0], (1e-12, 1e-12), [-3, -1], [1e4, 20], np.ones(2, np.float32)])
def test_poor_starts_reach_the_same_fit(start):
    np.testing.assert_allclose(
        bp.least_squares(decay, start).x, bp.least_squares(decay, [5, 1]).x, rtol=1e-10
    )


def test_an_ill_conditioned_polynomial_keeps_its_digits():
    powers = np.arange(21.0)[:, None] ** np.arange(8)
    np.testing.assert_allclose(bp.least_squares(lambda p: powers @ (p - 1), np.zeros(8)).x, 1, rtol=1e-8)


def test_the_answer_has_the_form_of_the_start():
    named = bp.least_squares(lambda p: decay([p["size"], p["rate"][0]]), {"size": 1, "rate": [1]})
    plain = bp.least_squares(decay, [1, 1])
    assert named.x["size"] == pytest.approx(plain.x[0])
    assert named.standard_errors["rate"] == pytest.approx(plain.standard_errors[1:])
    assert "rate[0] = 0.7" in repr(named)
    root = bp.least_squares(lambda x: x * x - 2, 1).x
    assert isinstance(root, float) and root == pytest.approx(2**0.5, rel=1e-15)


def test_residuals_may_be_a_list():
    result = bp.least_squares(lambda p: [10 * (p[1] - p[0] ** 2), 1 - p[0]], [-1.2, 1])
    np.testing.assert_allclose(result.x, [1, 1], rtol=1e-12)


def test_undetermined_parameters_stay_put_and_have_infinite_errors():
    result = bp.least_squares(lambda p: (p[0] + p[1]) * T + 0 * p[2] + p[3] - 4 * T - NOISE, np.zeros(4))
    (slope, offset), covariance = np.polyfit(T, 4 * T + NOISE, 1, cov=True)
    np.testing.assert_allclose(result.x, [slope / 2, slope / 2, 0, offset], rtol=1e-8)
    np.testing.assert_allclose(result.standard_errors, [np.inf] * 3 + [covariance[1, 1] ** 0.5])


def test_steps_outside_the_domain_are_turned_down():
    assert bp.least_squares(lambda x: np.log(x) + 20, 5.0).x == pytest.approx(np.exp(-20), rel=1e-10)


def test_running_out_of_steps_is_not_silent():
    with pytest.warns(RuntimeWarning, match="max_steps"):
        result = bp.least_squares(decay, [100, 9], max_steps=2)
    assert (result.converged, result.steps) == (False, 2)


def test_a_start_on_a_plateau_is_not_called_converged():
    with pytest.warns(RuntimeWarning, match="do not change with the parameters"):
        assert not bp.least_squares(lambda centre: np.exp(-((T - centre) ** 2)) - DECAY, 500).converged


def powell(x):
    return [x[0] + 10 * x[1], 5**0.5 * (x[2] - x[3]), (x[1] - 2 * x[2]) ** 2, 10**0.5 * (x[0] - x[3]) ** 2]


@pytest.mark.parametrize(
    ("residuals", "start"),
    [
        (powell, [3, -1, 0, 1]),
        (powell, [9, -3, 0, 3]),
        (powell, [30, -10, 0, 10]),
        (lambda x: x @ x * np.ones(3), [1, 3]),
    ],
)
def test_a_multiple_root_at_zero_ends(residuals, start):
    result = bp.least_squares(residuals, start, max_steps=300)
    assert result.converged and abs(result.x).max() < 1e-7


def test_it_works_under_no_grad_and_leaves_the_start_alone():
    start = np.ones(2)
    with bp.no_grad():
        assert bp.least_squares(decay, start).x == pytest.approx([5, 0.7], rel=0.02)
    assert start.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("residuals", "start", "message"),
    [
        (decay, [1, np.nan], "finite first guess"),
        (decay, [], "finite first guess"),
        (lambda p: np.log(p - 5), 1, "nan at the start"),
        (lambda p: p * np.array([1, np.nan]), 1, "at row 1 is nan"),
        (lambda p: p * np.arange(4.0) - np.ones((4, 1)), 1, r"column \(4, 1\) and a vector"),
        (lambda p: np.sum((p[0] * np.arange(4.0) - p[1]) ** 2), [1, 1], "one total"),
        (lambda p: None, 0, "computed from the parameters"),
        ([1, 2], decay, "needs a function"),
    ],
)
def test_bad_input_names_its_cause(residuals, start, message):
    with pytest.raises((ValueError, TypeError, FloatingPointError), match=message):
        bp.least_squares(residuals, start)


TIMES = np.linspace(0, 10, 40)


@pytest.mark.parametrize(
    ("curve", "truth"),
    [
        (lambda p: 1 - np.exp(-((TIMES / p[0]) ** p[1])), [3, 0.7]),
        (lambda p: np.sqrt(p[0] * TIMES) + p[1], [2, 1]),
        (lambda p: 1 / (1 + (TIMES / p[0]) ** p[1]), [2, 0.5]),
    ],
)
def test_a_point_at_zero_where_the_chain_rule_meets_zero_times_infinity(curve, truth):
    np.testing.assert_allclose(bp.least_squares(lambda p: curve(p) - curve(truth), [1, 0.9]).x, truth, 1e-8)


def test_a_start_on_an_infinite_slope():
    assert bp.least_squares(lambda p: np.sqrt(p) - 1, 0).x == pytest.approx(1)


def test_terms_that_start_alike_come_apart():
    def two_decays(p):
        return p[0] * np.exp(-p[1] * TIMES) + p[2] * np.exp(-p[3] * TIMES)

    found = bp.least_squares(lambda p: two_decays(p) - two_decays([3, 2, 1, 0.2]), [1, 1, 1, 1]).x
    np.testing.assert_allclose(sorted(found), [0.2, 1, 2, 3], 1e-8)


def test_a_named_series_is_a_start():
    start = pytest.importorskip("pandas").Series({"a": 1, "b": 1})
    found = bp.least_squares(lambda p: p["a"] * TIMES + p["b"] - (2 * TIMES + 3), start).x
    assert found == pytest.approx({"a": 2, "b": 3})


def test_the_summary_defines_the_cost_and_gives_a_reason_only_for_a_failure():
    first, second = str(bp.least_squares(decay, [1, 1])).splitlines()[:2]
    assert first.startswith("Converged to a minimum") and "because" not in first
    assert second.startswith("Cost") and "sum of the squared residuals" in second
    with pytest.warns(RuntimeWarning):
        assert "because the step limit" in str(bp.least_squares(decay, [1, 1], max_steps=1))


@pytest.mark.parametrize("in_pandas", [False, True])
def test_a_timedelta_is_to_be_divided_by_a_unit(in_pandas):
    t = np.arange(4).astype("timedelta64[s]")
    t = pytest.importorskip("pandas").Series(t) if in_pandas else t
    y = np.exp(-np.arange(4) / 2)
    with pytest.raises(TypeError, match="Divide a timedelta by a unit"):
        bp.least_squares(lambda p: np.exp(-t / p) - y, 1)
    seconds = t / np.timedelta64(1, "s")
    assert bp.least_squares(lambda p: np.exp(-seconds / p) - y, 1).x == pytest.approx(2)


def test_a_mask_that_pandas_drops_is_explained():
    table = pytest.importorskip("pandas").DataFrame({"t": [1, 2, 3], "y": [2, np.nan, 6]})
    y, whole = np.ma.masked_invalid(table.y), table.dropna()
    with pytest.raises(ValueError, match=r"pandas drops masks.*to_numpy.*dropna"):
        bp.least_squares(lambda p: p * table.t - y, 1)
    with pytest.warns(RuntimeWarning, match="pandas drops masks"):
        bp.least_squares(lambda p, y: p * table.t - y, 1, each=[y, y])
    assert bp.least_squares(lambda p: p * table.t.to_numpy() - y, 1).x == pytest.approx(2)
    assert bp.least_squares(lambda p: p * whole.t - whole.y, 1).x == pytest.approx(2)
