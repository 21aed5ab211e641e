"""Many fits at once give what each would give alone."""

import math
import pickle
import tracemalloc
import warnings

import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp.optim.curves import many_fits, runners

T = np.linspace(0, 5, 20)
RNG = np.random.default_rng(0)
TRUTH = RNG.uniform([2, 0.5, -0.1], [8, 2, 0.5], (12, 3))
SIGMA = RNG.uniform(0.05, 0.2, (12, 20))


def curve(p, t=T):
    return p[0] * np.exp(-p[1] * t) + p[2]


def decay(p, y):
    return curve(p) - y


Y = RNG.normal(curve(TRUTH.T[..., None]), 0.1)
SPIKED = Y + 4 * (T[6] == T)
GAPS = RNG.random(Y.shape) < 0.2


def assert_agree(many, singles, rtol=1e-5):
    """A fit ends within 1e-12 of its least cost, which leaves a few millionths of a standard error."""
    for name in ("x", "standard_errors", "covariance", "correlation", "residuals", "cost"):
        expected = [getattr(one, name) for one in singles]
        np.testing.assert_allclose(getattr(many, name), expected, rtol, atol=rtol, err_msg=name)
    for name in ("converged", "stop_reason", "active", "degrees_of_freedom"):
        np.testing.assert_array_equal(getattr(many, name), [getattr(one, name) for one in singles], name)


def alone(residuals, start, data, **options):
    with warnings.catch_warnings(action="ignore"):
        return [bp.least_squares(lambda p, y=y: residuals(p, y), start, **options) for y in data]


def test_lines_have_the_textbook_estimates_and_covariances():
    result = bp.least_squares(lambda p, y: p[0] * T + p[1] - y, [0, 0], each=Y)
    expected, covariance = np.polyfit(T, Y.T, 1, cov=True)
    np.testing.assert_allclose(result.x, expected.T, rtol=1e-10)
    np.testing.assert_allclose(result.covariance, covariance.T, rtol=1e-10)
    assert "12 of 12 fits converged" in repr(result)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (Y, {}),
        (Y * 1e9, {}),
        ((100 * Y + 50).astype(np.uint16), {}),
        (Y, {"bounds": (0, [6, 9, 9])}),
        (Y, {"bounds": ([0, 1, -9], [99, 1, 9])}),
        (Y, {"sigma": SIGMA[0]}),
        (SPIKED, {"loss": "huber", "f_scale": 0.1}),
        (SPIKED, {"loss": "cauchy", "sigma": 0.1}),
        (np.ma.array(Y, mask=GAPS), {}),
    ],
)
def test_each_fit_agrees_with_a_single_fit(data, options):
    assert_agree(
        bp.least_squares(decay, [1, 1, 1], each=data, **options), alone(decay, [1, 1, 1], data, **options)
    )


def test_each_item_has_its_own_robust_scale():
    data = SPIKED * np.logspace(-2, 2, 12)[:, None]
    result = bp.least_squares(decay, [1, 1, 1], loss="soft_l1", each=data)
    assert_agree(result, alone(decay, [1, 1, 1], data, loss="soft_l1"), rtol=1e-3)


def test_compiled_fits_in_several_batches_agree_too(monkeypatch):
    pytest.importorskip("llvmlite")
    monkeypatch.setattr(runners, "repays_compiling", lambda *_: True)
    monkeypatch.setattr(many_fits, "BATCH", 200)
    assert_agree(bp.least_squares(decay, [1, 1, 1], each=Y), alone(decay, [1, 1, 1], Y))


@pytest.mark.parametrize("sigma", [np.where(GAPS, np.inf, SIGMA), SIGMA[:, 0], SIGMA[:, :1]])
def test_items_may_have_their_own_points_start_and_sigma(sigma):
    times, starts = T * RNG.uniform(0.8, 1.2, (12, 1)), TRUTH * 1.3
    result = bp.least_squares(lambda p, t, y: curve(p, t) - y, starts, sigma, each=(times, Y))
    singles = [
        bp.least_squares(lambda p, i=i: curve(p, times[i]) - Y[i], starts[i], sigma[i]) for i in range(12)
    ]
    assert_agree(result, singles)
    np.testing.assert_allclose(result.reduced_chi_squared, [one.reduced_chi_squared for one in singles])


def test_a_named_start_may_be_shared_in_part():
    start = {"size": Y[:, 0], "rest": [1, 0]}
    result = bp.least_squares(lambda p, y: decay([p["size"], *p["rest"]], y), start, each=Y)
    plain = bp.least_squares(decay, [1, 1, 1], each=Y)
    np.testing.assert_allclose(np.c_[result.x["size"], result.x["rest"]], plain.x, atol=1e-5)


def test_three_parameters_may_be_shared_by_three_items():
    assert_agree(bp.least_squares(decay, [1, 1, 1], each=Y[:3]), alone(decay, [1, 1, 1], Y[:3]))


def test_a_point_at_zero_where_the_chain_rule_meets_zero_times_infinity():
    result = bp.least_squares(lambda p, y: np.sqrt(p * T) - y, 1, each=np.sqrt(TRUTH[:, :1] * T))
    np.testing.assert_allclose(result.x, TRUTH[:, 0])


@pytest.mark.parametrize(
    "residuals",
    [
        lambda p, y: decay(p, y) if y[0] > 0 else y,
        lambda p, y: np.array([p[0] * math.exp(-p[1] * t) + p[2] for t in T]) - y,
    ],
)
def test_code_that_cannot_be_traced_runs_in_a_loop(residuals):
    assert_agree(bp.least_squares(residuals, [1, 1, 1], each=Y[:4]), alone(decay, [1, 1, 1], Y[:4]))


@pytest.mark.parametrize("residuals", [decay, lambda p, y: decay(p, y) if p[0] < 1e99 else y])
def test_bad_items_are_marked_and_spoil_no_others_with_one_warning(residuals):
    data, starts, sigma = Y.copy(), np.ones((12, 3)), np.ones(12)
    data[0, 3], data[1], data[2], starts[3, 1], starts[4, 0], sigma[5] = np.nan, 0, 0, 1e5, np.nan, 0
    with pytest.warns(RuntimeWarning, match="4 of 12 fits have not converged.*such as item 1") as said:
        result = bp.least_squares(residuals, starts, sigma, each=data)
    assert len(said) == 1 and np.flatnonzero(~result.converged).tolist() == [0, 3, 4, 5]
    assert np.isnan(result.x[[0, 4, 5]]).all() and "plateau" in result.stop_reason[3]
    assert np.isinf(result.standard_errors[1:3, 1]).all() and "not valid" in repr(result[0])
    np.testing.assert_allclose(result.x[6:], [one.x for one in alone(decay, [1, 1, 1], Y[6:])], atol=1e-5)


def test_an_item_on_which_a_black_box_raises_spoils_no_other():
    with pytest.warns(RuntimeWarning, match="1 of 3 fits"):
        result = bp.least_squares(lambda p, y: p - math.log(y), 1, each=[2.0, -1, 3])
    np.testing.assert_allclose(result.x, [math.log(2), np.nan, math.log(3)])


def test_running_out_of_steps_is_not_silent():
    with pytest.warns(RuntimeWarning, match="12 of 12.*max_steps"):
        result = bp.least_squares(decay, [1, 1, 1], each=Y, max_steps=2)
    assert_agree(result, alone(decay, [1, 1, 1], Y, max_steps=2))


def test_an_item_of_the_result_is_a_solution():
    result = pickle.loads(pickle.dumps(bp.least_squares(decay, [1, 1, 1], each=Y)))
    (single,) = alone(decay, [1, 1, 1], Y[-1:])
    np.testing.assert_allclose(result[-1].derived(curve), single.derived(curve), rtol=1e-6)
    assert repr(result[-1]).splitlines()[1:] == repr(single).splitlines()[1:]
    with pytest.raises(TypeError, match=r"result\[i\].derived"):
        result.derived(curve)


def test_converting_the_units_of_x_in_place_leaves_the_items_as_they_were():
    result = bp.least_squares(lambda p, y: p * T - y, 1, each=np.outer([2, 3], T))
    result.x[:] *= 1000
    assert result[1].x == pytest.approx(3)


def test_working_memory_does_not_grow_with_the_items(monkeypatch):
    monkeypatch.setattr(many_fits, "BATCH", 2**14)
    monkeypatch.setattr(runners, "repays_compiling", lambda *_: False)

    def working_memory(copies):
        data = np.tile(Y, (copies, 1))
        tracemalloc.start()
        result = bp.least_squares(lambda p, y: p[0] * T + p[1] - y, [1, 1], each=data)
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert result.converged.all()
        return peak - kept

    assert working_memory(800) < 1.5 * working_memory(200)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"each": (Y, Y[1:])}, r"shapes are \[\(12, 20\), \(11, 20\)\]"),
        ({"each": Y[:0]}, "holds no items"),
        ({"each": 3}, "a row for each fit"),
        ({"each": Y[:, 1:]}, r"\(20,\) \(19,\)"),
        ({"each": Y, "sigma": SIGMA[1:]}, r"sigma has shape \(11, 20\)"),
        ({"each": Y, "sigma": 0}, "positive"),
        ({"each": Y, "bounds": (2, 3)}, "outside its bounds"),
    ],
)
def test_bad_calls_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        bp.least_squares(decay, [1, 1, 1], **options)


def test_a_list_of_masked_arrays_keeps_its_masks():
    items = [np.ma.array([1.0, 2, 3, -999], mask=[0, 0, 0, 1])] * 2
    np.testing.assert_allclose(bp.least_squares(lambda p, y: p - y, 0.0, each=items).x, [2, 2])


def test_a_masked_point_is_left_out_even_if_a_comparison_would_hide_it():
    data = np.ma.masked_equal([[1, 2, 0], [1, -999, 0], [0, 0, 3]], -999)
    np.testing.assert_allclose(
        bp.least_squares(lambda p, y: p - (y > 0), 0.0, each=data).x, [2 / 3, 1 / 2, 1 / 3]
    )


def test_a_start_that_reads_both_ways_is_refused_and_the_remedy_works():
    powers = np.arange(12.0)[:, None] ** [0, 1]

    def line(p, y):
        return (p * powers).sum(1) - y

    lines = np.stack([powers @ [1, 2]] * 2)
    with pytest.raises(ValueError, match=r"np.tile\(vector, \(2, 1\)\)"):
        bp.least_squares(line, [0.0, 0.0], each=lines)
    np.testing.assert_allclose(bp.least_squares(line, np.zeros((2, 2)), each=lines).x, [[1, 2]] * 2)


def test_a_sigma_that_reads_both_ways_is_refused_and_the_remedies_work():
    def errors(sigma):
        return bp.least_squares(lambda p, y: p - y, 0.0, sigma, each=np.eye(2)).standard_errors

    sigma = np.array([3.0, 4.0])
    with pytest.raises(ValueError, match="2 items of 2 points"):
        errors(sigma)
    np.testing.assert_allclose(errors(sigma[None]), [2.4, 2.4])
    np.testing.assert_allclose(errors(sigma[:, None]), sigma / 2**0.5)


def test_items_with_different_numbers_of_residuals_are_named():
    with pytest.raises(ValueError, match="Item 1 has residuals of shape"):
        bp.least_squares(lambda p, y: (p - y)[y > 0], 0.0, each=[[1, 2, 0], [1, 2, 3]])


def test_a_table_is_not_taken_for_a_groupby_by_the_name_of_a_column():
    table = pytest.importorskip("pandas").DataFrame({"ngroups": [1, 2], "other": [3, 4]})
    np.testing.assert_allclose(bp.least_squares(lambda p, y: p - y, 0.0, each=table).x, [2, 3])


def test_a_groupby_is_refused_with_a_remedy_that_works():
    columns = {"group": list("aaabb"), "x": [1, 2, 3, 3, 1], "y": [2, 4, 6, 9, 3]}
    df = pytest.importorskip("pandas").DataFrame(columns)
    for groups in (df.groupby("group"), df.groupby("group").y):
        with pytest.raises(TypeError, match=r"pivot.*masked_invalid"):
            bp.least_squares(lambda p, rows: p * rows.x - rows.y, 1, each=groups)
    table = df.pivot(index="group", columns="x", values="y")
    x = table.columns.to_numpy()
    fits = bp.least_squares(lambda p, y: p * x - y, 1, each=np.ma.masked_invalid(table))
    np.testing.assert_allclose(fits.x, [2, 3])
