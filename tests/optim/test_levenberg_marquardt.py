import tracemalloc

import numpy as np
import pytest

from tinygrad_bp import Value, grad, nn, no_grad
from tinygrad_bp.optim import LevenbergMarquardt

X, Y = np.array([0.0, 1, 2]), np.array([1.0, 3, 4])


def settle(optimizer, closure, most=300):
    costs = [optimizer.step(closure)]
    while not optimizer.stop_reason:
        costs.append(optimizer.step(closure))
        assert len(costs) < most
    return costs


def test_a_line_ends_at_the_least_squares_fit_and_says_why():
    slope, offset = Value(0.0), Value(0.0)
    optimizer = LevenbergMarquardt([slope, offset])
    costs = settle(optimizer, lambda: slope * X + offset - Y)
    assert (slope.item(), offset.item(), costs[-1]) == pytest.approx((1.5, 7 / 6, 1 / 6), rel=1e-7)
    assert costs == sorted(costs, reverse=True)
    assert optimizer.stop_reason == "no step lowers the sum of squares"


@pytest.mark.parametrize("x", [X, X[1:]], ids=["by parameters", "by rows"])
def test_a_singular_system_gets_its_shortest_solution(x):
    a, b, c = params = [Value(0.0) for _ in range(3)]
    settle(LevenbergMarquardt(params), lambda: (a + b) * x + 0 * c - 4 * x)
    assert [p.item() for p in params] == pytest.approx([2, 2, 0], abs=1e-9)


def test_parameters_of_very_different_sizes_are_all_fitted():
    w = Value([0.0, 0.0])
    settle(LevenbergMarquardt([w]), lambda: 1e8 * w[0] * X + 1e-8 * w[1] - Y)
    np.testing.assert_allclose(w.data, [1.5e-8, 7e8 / 6], rtol=1e-6)


def test_residuals_may_be_a_list_of_scalars_or_come_in_parts():
    for closure in (list, iter):
        w = Value([0.0, 0.0])
        settle(LevenbergMarquardt([w]), lambda: closure([w[0] * x + w[1] - y for x, y in zip(X, Y)]))  # noqa: B023
        np.testing.assert_allclose(w.data, [1.5, 7 / 6], rtol=1e-7)


def test_a_settled_optimiser_moves_again_for_new_data_and_leaves_grad_alone():
    w = Value(0.0)
    optimizer = LevenbergMarquardt([w, w])
    settle(optimizer, lambda: w - 1)
    with no_grad():
        settle(optimizer, lambda: w - 5)
    assert (w.item(), w.grad) == (pytest.approx(5), None)


def test_an_error_in_a_trial_step_leaves_the_parameters_as_they_were():
    w = Value(1.0)

    def residual():
        if w.item() != 1:
            raise KeyboardInterrupt
        return w - 3

    with pytest.raises(KeyboardInterrupt):
        LevenbergMarquardt([w]).step(residual)
    assert w.item() == 1


def test_far_more_parameters_than_rows_are_solved_by_rows():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(12, 1000)) / 30, rng.normal(size=(12, 1))
    model = nn.MLP([1000, 100, 1])
    optimizer = LevenbergMarquardt(model.parameters())
    assert [optimizer.step(lambda: model(x) - y) for _ in range(6)][-1] < 1e-8


def test_a_problem_too_big_for_either_form_is_refused_before_allocating():
    model, x = nn.MLP([1000, 100, 1]), np.zeros((1000, 1000))
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"100,201.*Adam"):
        LevenbergMarquardt(model.parameters()).step(lambda: model(x) - 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


@pytest.mark.parametrize("rows", [60, 15], ids=["by parameters", "by rows"])
def test_the_bayesian_penalty_maximises_the_evidence_of_a_linear_model(rows):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(rows, 20)) * 0.7 ** np.arange(20)
    y = x @ rng.normal(size=20) + 0.3 * rng.normal(size=rows)
    w = Value(np.zeros(20))
    optimizer = LevenbergMarquardt([w], bayesian=True)
    settle(optimizer, lambda: x @ w - y)

    def surprise(penalty):  # -2·log of the evidence, with the noise's size at its best
        spread = np.eye(rows) + x @ x.T / penalty
        return rows * np.log(y @ np.linalg.solve(spread, y)) + np.linalg.slogdet(spread)[1]

    penalty = optimizer.penalty
    assert surprise(penalty) < min(surprise(penalty * 1.01), surprise(penalty / 1.01))
    inverse = np.linalg.inv(x.T @ x + penalty * np.eye(20))
    np.testing.assert_allclose(w.data, inverse @ x.T @ y, atol=1e-5)
    assert optimizer.effective_parameters == pytest.approx(np.trace(x @ inverse @ x.T), rel=1e-4)


def test_a_winding_valley_is_followed_to_the_constant_of_a_differential_equation():
    network, k = nn.MLP([1, 10, 1], rng=2), Value(1.0)
    t, seen = np.linspace(0, 1, 20)[:, None], np.linspace(0.1, 0.9, 9)[:, None]
    slope = grad(lambda t: network(t).sum())
    bend = grad(lambda t: slope(t).sum())

    def residuals():
        misfit = network(seen) - np.cosh(3 - 3 * seen) / np.cosh(3)
        return np.concatenate([bend(t) - k * network(t), network(t[:1]) - 1, slope(t[-1:]), misfit])

    optimizer = LevenbergMarquardt([*network.parameters(), k])
    for _ in range(100):
        optimizer.step(residuals)
    assert k.item() == pytest.approx(9, abs=5e-4)


def test_misuse_names_its_remedy():
    w, other = Value(1.0), Value(1.0)
    with pytest.raises(TypeError, match="no learning rate"):
        LevenbergMarquardt([w], 0.01)
    with pytest.raises(TypeError, match="function that returns the residuals"):
        LevenbergMarquardt([w]).step(w - 1)
    with pytest.raises(ValueError, match="do not depend on"):
        LevenbergMarquardt([w]).step(lambda: w.detach() - 2)
    with pytest.raises(ValueError, match="do not depend on"):
        LevenbergMarquardt([w]).step(lambda: other - 2)


@pytest.mark.parametrize("rows", [1, 200_000])
def test_residuals_may_hold_a_derivative(rows):
    w = Value(1.0)
    optimizer = LevenbergMarquardt([w])
    for _ in range(8):
        optimizer.step(lambda: (grad(lambda x: (w * x) ** 2)(1.5) - 6) * np.ones(rows))
    assert w.item() == pytest.approx(2**0.5)
