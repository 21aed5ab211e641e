"""Each way to the Jacobian: traced, in blocks of rows, compiled, recorded anew, and by differences."""

import math

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.autograd.op_nodes import differentiable_ops, nodes_by_op, skip_if_it_needs_scipy
from tests.optim.test_levenberg_jacobian import INDEPENDENT, MIXED, draw
from tinygrad_bp.graph.trace import trace
from tinygrad_bp.optim.curves import runners

T = np.linspace(0, 4, 30)
Y = 5 * np.exp(-0.7 * T) + 0.05 * np.random.default_rng(0).normal(size=30)
GRAPHS = INDEPENDENT | {f"mixed {name}": f for name, f in MIXED.items()}
GRAPHS = {name: f for name, f in GRAPHS.items() if "user's" not in name and "undeclared" not in name}


def decay(p):
    return p[0] * np.exp(-p[1] * T) - Y


def assert_is_the_decay_fit(result, rtol=1e-7):
    plain = bp.least_squares(decay, [1, 1])
    assert result.converged
    np.testing.assert_allclose(result.x, plain.x, rtol=rtol)
    np.testing.assert_allclose(result.standard_errors, plain.standard_errors, rtol=100 * rtol)


def check_jacobian(f, flat, passes=1):
    graph = trace(lambda p: [f(p)], [flat])
    with np.errstate(all="ignore"):
        runner = runners.runner_for(graph, passes, True)
        found = np.hstack([block.copy() for block in runner.blocks(flat)])
        ends = [
            [np.ravel(f(bp.Value(flat + h)).data) for h in side * np.eye(len(flat))] for side in (1e-6, -1e-6)
        ]
        np.testing.assert_allclose(found[:-1], np.subtract(*ends) / 2e-6, rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(
            [found[-1], runner.residuals(flat)], [np.ravel(f(bp.Value(flat)).data)] * 2
        )
    return runner


THRESHOLDS = {
    "whole": {},
    "in blocks": {"BLOCK": 100, "FEWEST_ROWS": 7, "MANY_PARAMETERS": 99},
    "backwards": {"BLOCK": 100, "FEWEST_ROWS": 7, "MANY_PARAMETERS": 1},
}


@pytest.mark.parametrize("way", THRESHOLDS)
@pytest.mark.parametrize("name", GRAPHS)
def test_a_traced_jacobian_matches_central_differences(name, way, monkeypatch):
    for constant, number in THRESHOLDS[way].items():
        monkeypatch.setattr(runners, constant, number)
    x, flat = draw(23)
    check_jacobian(lambda p: GRAPHS[name](x, p[:9].reshape(3, 3), p[9:]), flat)


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("op", differentiable_ops(), ids=lambda op: op.name)
def test_every_op_carries_tangents(op):
    skip_if_it_needs_scipy(op)
    for operands, options in nodes_by_op()[op][:3]:
        varied = [i for i, x in enumerate(operands) if (op.variadic or op.rules[i]) and np.isfinite(x).all()]
        rng = np.random.default_rng(1)
        ways = {i: rng.uniform(0.01, 0.02, (*np.shape(operands[i]), 2)) for i in varied}

        def f(p, operands=operands, options=options, ways=ways):
            return op(*(x + ways[i] @ p if i in ways else x for i, x in enumerate(operands)), **options)

        if varied and np.size(f(np.ones(2))):
            check_jacobian(f, np.ones(2))


def scanned(p):
    def step(carry, x):
        state, count = carry
        state = state + 0.1 * (p[0] * state[::-1] / np.linalg.norm(state) + x * p[1])
        return (state, count + 1), state * count

    (last, _), states = bp.scan(step, (p[1:], 0), np.sin(p[2] * T))
    return states + last


@pytest.mark.parametrize(
    "f", [scanned, lambda p: np.where(T > 0, np.sqrt(p[0] * T) * p[1], p[2]).reshape(15, 2)]
)
def test_a_compiled_jacobian_matches_central_differences(f, monkeypatch):
    pytest.importorskip("llvmlite")
    monkeypatch.setattr(runners, "BLOCK", 32)
    monkeypatch.setattr(runners, "FEWEST_ROWS", 8)
    runner = check_jacobian(f, np.array([0.5, 1.5, 2.0]), passes=10**9)
    assert isinstance(getattr(runner, "runner", runner), runners.CompiledRunner)


def test_many_rows_give_the_textbook_polynomial():
    x = np.linspace(5, 6, 60_001)
    y = np.sin(x) + np.random.default_rng(0).normal(0, 0.1, len(x))
    result = bp.least_squares(
        lambda p: ((((p[0] * x + p[1]) * x + p[2]) * x + p[3]) * x + p[4]) - y, np.ones(5)
    )
    expected = np.polyfit(x, y, 4)
    assert result.converged and result.derivatives == "exact"
    np.testing.assert_allclose(result.x, expected, rtol=1e-6)


@pytest.mark.parametrize("branch", [False, True])
def test_a_simulation_in_a_python_loop_is_recorded_only_a_few_times(branch):
    pushes, recordings = np.random.default_rng(0).normal(size=500), []

    def simulated(p):
        recordings.append(type(p) not in (np.ndarray, list))
        y = [0.0]
        for u in pushes:
            y.append(p[0] * y[-1] + p[1] * u if not branch or p[0] > 0 else u)
        return np.stack(y)

    measured = simulated([0.9, 0.3])
    result = bp.least_squares(lambda p: simulated(p) - measured, [0.2, 1])
    assert result.x == pytest.approx([0.9, 0.3], rel=1e-12) and result.derivatives == "exact"
    assert sum(recordings) <= (6 if branch else 1)


exp = bp.Op("exp of mine", np.vectorize(math.exp), lambda g, y, x: g * y)


@pytest.mark.parametrize(
    "residuals",
    [
        lambda p: decay(p) if p[1] < 0.9 else 2 * decay(p),
        lambda p: decay([max(p[0], 0), p[1]]),
        lambda p: decay(p) + 0 * p.data[0] + 0 * p.tanh().sum(),
        lambda p: p[0] * (-p[1] * T).exp() - Y,
        lambda p: p[0] * exp(-p[1] * T) - Y,
        lambda p: decay(p) * bp.Value(1.0),
        lambda p: [decay(p)[:10], decay(p)[10:]],
        lambda p: (part for part in (decay(p)[:10], decay(p)[10:])),
        lambda p: bp.grad(lambda t: (-p[0] / p[1] * np.exp(-p[1] * t)).sum())(T) - Y,
    ],
)
def test_python_that_can_take_values_has_exact_derivatives(residuals):
    result = bp.least_squares(residuals, [1, 1])
    assert result.derivatives == "exact"
    assert_is_the_decay_fit(result, rtol=1e-9)


wrong = bp.Op("exp with a wrong rule", np.exp, lambda g, y, x: 2 * g * y)


@pytest.mark.parametrize(
    ("residuals", "why"),
    [
        (lambda p: np.array([p[0] * math.exp(-p[1] * t) for t in T]) - Y, "cannot take Values"),
        (lambda p: decay([p[0], p[1].data]), "by x[1] disagrees"),
        (lambda p: decay([p[0].item(), p[1]]), "by x[0] disagrees"),
        (lambda p: p[0] * wrong(-p[1] * T) - Y, "by x[1] disagrees"),
    ],
)
def test_a_black_box_is_fitted_by_differences_and_the_result_says_so(residuals, why):
    result = bp.least_squares(residuals, [1, 1])
    assert_is_the_decay_fit(result)
    assert "finite differences" in result.derivatives and result.derivatives in repr(result)
    assert why in result.derivatives


def test_a_lost_derivative_that_is_zero_at_the_start_is_caught_at_the_end():
    assert_is_the_decay_fit(bp.least_squares(lambda p: decay([p[0], p[1].item()]), [0, 1]))


@pytest.mark.parametrize("rate", [lambda k: k, lambda k: k.data])
def test_scipys_ode_solver_may_be_in_the_residuals(rate):
    odeint = pytest.importorskip("scipy.integrate").odeint

    def residuals(p):
        k = rate(p[1])
        return p[0] * odeint(lambda y, t: -k * y, 1.0, T)[:, 0] - Y

    assert_is_the_decay_fit(bp.least_squares(residuals, [1, 1]), rtol=1e-5)


@pytest.mark.parametrize(("units", "start"), [([1e12, 1e-9], [1, 1]), ([1, 1], [0, 0]), ([1, 1e-9], [1, 0])])
def test_differences_suit_parameters_of_any_size(units, start):
    result = bp.least_squares(lambda p: decay(np.array(p, float) / units), np.multiply(start, units))
    np.testing.assert_allclose(result.x / units, bp.least_squares(decay, [1, 1]).x, rtol=1e-7)


def test_series_are_paired_by_label_as_pandas_does():
    series = pytest.importorskip("pandas").Series
    t, y, sigma = series(T), series(Y)[::-1], series(1 + T)[::-1]
    assert_is_the_decay_fit(bp.least_squares(lambda p: p[0] * np.exp(-p[1] * t) - y, [1, 1]))
    weighted = bp.least_squares(lambda p: p[0] * np.exp(-p[1] * t) - Y, [1, 1], sigma=sigma)
    assert weighted.x == pytest.approx(bp.least_squares(decay, [1, 1], sigma=1 + T).x, rel=1e-7)


def test_fresh_noise_at_each_call_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="other numbers each time"):
        bp.least_squares(lambda p: decay(p) + rng.normal(size=30), [1, 1])


def test_mismatched_lengths_are_named():
    with pytest.raises(ValueError, match=r"\(30,\).*\(29,\)"):
        bp.least_squares(lambda p: p * T - Y[1:], 1)


def test_a_step_on_which_a_black_box_raises_is_turned_down():
    assert bp.least_squares(lambda x: math.log(x) + 20, 5.0).x == pytest.approx(math.exp(-20), rel=1e-8)


def test_a_branch_that_cannot_take_values_may_be_met_on_the_way():
    result = bp.least_squares(lambda p: decay(p if p[1] > 0.9 else [float(x) for x in p]), [1, 1])
    assert_is_the_decay_fit(result)
    assert "cannot take Values" in result.derivatives


def test_series_whose_labels_do_not_match_have_missing_rows():
    series = pytest.importorskip("pandas").Series
    with pytest.raises(ValueError, match="row 0 is nan"):
        bp.least_squares(lambda p: p * series(T) - series(Y, index=range(1, 31)), 1)


@pytest.mark.parametrize(("centre", "width"), [(0, 1e-20), (1.7e9, 10), (4.7e14, 1e6)])
def test_differences_do_not_step_over_a_narrow_peak(centre, width):
    u = np.linspace(-5, 5, 40)
    y = 3 * np.exp(-((u - 0.3) ** 2)) + np.random.default_rng(0).normal(0, 0.05, 40)

    def misfit(p, x):
        return p[0] * np.exp(-(((x - p[1]) / p[2]) ** 2)) - y

    plain = bp.least_squares(lambda p: misfit(p, u), [2, 0, 2])
    boxed = bp.least_squares(lambda p: misfit([*map(float, p)], centre + width * u), [2, centre, 2 * width])
    assert boxed.converged and boxed.derivatives != "exact"
    assert (boxed.x - [0, centre, 0]) / [1, width, width] == pytest.approx(plain.x, abs=1e-4)
    assert boxed.standard_errors / [1, width, width] == pytest.approx(plain.standard_errors, rel=3e-3)


def test_a_black_box_whose_noise_spoils_the_errors_says_so():
    def rough(p):  # The error of an adaptive solver is small, but changes quickly with the parameters.
        return decay(p) + 1e-3 * np.sin(3e4 * math.prod(map(float, p)) + 50 * T)

    with pytest.warns(RuntimeWarning, match="too noisy.*tolerances"):
        assert not bp.least_squares(rough, [5, 0.7]).converged
