from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tinygrad_bp import Value, nn


def test_grad_nests_to_any_order():
    f = np.sin
    for order in range(1, 6):
        f = bp.grad(f)
        assert f(0.3) == pytest.approx(np.sin(0.3 + order * np.pi / 2))


def test_gradients_come_in_the_structure_of_the_arguments():
    Pair = namedtuple("Pair", "a b")
    params = {"w": np.array([1, 2]), "more": [Pair(3.0, np.float32(4)), np.ones((1, 2))]}
    value, (found, by_x) = bp.value_and_grad(
        lambda p, x, scale: scale * (p["w"] @ x) * p["more"][0].a, argnums=(0, -1)
    )(params, [5, 6], scale=2)
    assert value == 102
    assert_array_equal(found["w"], [30, 36])
    assert found["more"][0] == Pair(34, 0) and found["more"][0].b.dtype == np.float32
    assert_array_equal(found["more"][1], [[0, 0]], strict=False)
    assert_array_equal(by_x, [6, 12])


def test_the_same_array_given_twice_is_two_variables():
    x = Value(3.0)
    assert [g.data for g in bp.grad(lambda a, b: a * b**2, (0, 1))(x, x)] == [9, 18]


def test_results_are_the_callers_own_arrays():
    first, second = bp.grad(lambda a, b: (a + b).sum(), (0, 1))(np.ones(2), np.ones(2))
    first += 1
    assert_array_equal(second, [1, 1])


@pytest.mark.parametrize("rows", [1, 2, 30])
def test_wide_and_tall_jacobians_match_the_closed_form(rows):
    rng = np.random.default_rng(0)
    a, x = rng.normal(size=(rows, 3)), rng.normal(size=(3, 2))
    expected = np.einsum("ij,ik,jl->ijkl", np.cos(a @ x), a, np.eye(2))
    assert_allclose(bp.jacobian(lambda x: np.sin(a @ x))(x), expected, atol=1e-14)
    assert bp.gradcheck(bp.jacobian(lambda x: np.sin(a @ x)), x)


def test_jacobians_of_lists_trees_constants_and_empty_arrays():
    assert_array_equal(bp.jacobian(lambda x: [x[0] * x[1], x[0], 1.0])([2, 3]), [[3, 2], [1, 0], [0, 0]])
    found = bp.jacobian(lambda a, b: {"sum": a + b, "twice": 2 * b}, (0, 1))(1.0, np.ones(2))
    assert_array_equal(found["sum"][0], [1, 1])
    assert_array_equal(found["twice"][1], 2 * np.eye(2))
    assert_array_equal(bp.jacobian(lambda x: np.ones(9))(1.0), np.zeros(9))
    assert bp.jacobian(lambda x: x)(np.zeros((0, 2))).shape == (0, 2, 0, 2)


def test_hessians_over_several_arguments_and_dicts():
    assert bp.hessian(lambda a, b: a**2 * b, (0, 1))(3.0, 5.0) == ((10, 6), (6, 0))
    assert bp.hessian(lambda p: p["a"] ** 2 * p["b"])({"a": 3.0, "b": 5.0})["a"] == {"a": 10, "b": 6}
    assert bp.hessian(lambda x: (x**3).sum())(np.ones(2, np.float32)).dtype == np.float32


def test_jvp_works_on_trees_and_nests():
    y, change = bp.jvp(lambda p: p["a"] * p["b"], {"a": 2.0, "b": np.ones(2)}, {"a": 1.0, "b": [10, 20]})
    assert_array_equal([y, change], [[2, 2], [21, 41]])
    assert bp.grad(lambda x: bp.jvp(lambda t: t**3, x, 1.0)[1])(2.0) == 12
    assert bp.grad(lambda v: bp.jvp(lambda t: t**3, 2.0, v)[1])(1.0) == 12
    assert_array_equal(bp.jvp(bp.grad(lambda x: (x**3).sum()), [1.0, 2.0], [1.0, 1.0])[1], [6, 12])


def test_jvp_matches_dicts_by_key():
    assert bp.jvp(lambda p: p["a"] + 10 * p["b"], {"a": 0.0, "b": 0.0}, {"b": 1.0, "a": 2.0})[1] == 12


@pytest.mark.parametrize(
    "derivative", [bp.grad, bp.jacobian, bp.hessian, lambda f: lambda x: bp.jvp(f, x, 1.0)[1]]
)
def test_results_are_values_only_if_a_gradient_may_be_wanted_from_them(derivative):
    w = Value(2.0)
    assert isinstance(derivative(lambda x: w * x**2 / 2)(1.0), Value)
    assert w.grad is None
    derivative(lambda x: w * x**2 / 2)(1.0).backward()
    assert w.grad == 1
    assert derivative(lambda x: w.detach() * x**2 / 2)(1.0) == 2
    assert isinstance(derivative(lambda x: w.detach() * x**2 / 2)(1.0), float)
    with bp.no_grad():
        assert isinstance(derivative(lambda x: w * x**2 / 2)(1.0), float)


def test_a_loss_may_hold_a_networks_derivative():
    model = nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1))
    t = np.linspace(0, 1, 4)[:, None]
    gradient = bp.grad(lambda t: model(t).sum())
    assert bp.gradcheck(lambda: ((gradient(t) + model(t)) ** 2).mean())


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: bp.grad(np.sin)([1.0, 2.0]), "jacobian"),
        (lambda: bp.grad(np.sin, 1)(1.0), "argnums"),
        (lambda: bp.grad(np.add, (0, 0))(1.0, 1.0), "argnums"),
        (lambda: bp.grad(np.sin)(), "argnums"),
        (lambda: bp.grad(lambda x: None)(1.0), "returned None"),
        (lambda: bp.grad(np.sin)("1"), "text"),
        (lambda: bp.jvp(np.sin, [1.0, 2.0], 1.0), "shaped"),
        (lambda: bp.jvp(Value(1.0), 1.0, 1.0), "differentiates a function"),
    ],
)
def test_misuse_is_explained(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def test_an_error_inside_the_function_leaves_the_mode_as_it_was():
    with bp.no_grad():
        with pytest.raises(ZeroDivisionError):
            bp.grad(lambda x: 1 / 0)(1.0)
        assert not (Value(1.0) * 2).requires_grad


@pytest.mark.parametrize(
    "derivative", [bp.grad, bp.jacobian, bp.hessian, lambda f: lambda w: bp.jvp(f, w, np.ones(w.shape))]
)
def test_a_function_that_reads_the_passed_value_in_place_of_its_argument_is_refused(derivative):
    model = nn.Linear(2, 1)
    with pytest.raises(ValueError, match="ignores its argument"):
        derivative(lambda w: (model(np.ones(2)) ** 2).sum())(model.weight)


def test_a_module_or_its_bypassed_parameters_are_refused_with_the_remedy():
    model = nn.Linear(2, 1)
    with pytest.raises(TypeError, match="backward"):
        bp.grad(lambda m: m(np.ones(2)).sum())(model)
    with pytest.raises(ValueError, match="backward"):
        bp.grad(lambda params: model(np.ones(2)).sum())(model.parameters())


def test_a_table_is_not_taken_for_a_module_by_the_name_of_a_column():
    table = pytest.importorskip("pandas").DataFrame({"parameters": [1, 2]})
    assert_array_equal(bp.grad(lambda x: (x * x).sum())(table), [[2], [4]])


@pytest.mark.parametrize("make", [float, Value])
def test_partial_derivatives_that_are_rightly_zero_are_given(make):
    x = make(3.0)
    square = x * x
    assert bp.grad(lambda x: x * x + x * bp.grad(lambda y: x)(x))(x) == 6
    assert bp.grad(lambda a, b: a * a, (0, 1))(x, x) == (6, 0)
    assert bp.grad(lambda a: 2 * square)(x) == 0
