"""Ops that users declare."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tinygrad_bp import Value


def test_a_users_op_nests_and_checks_like_a_built_in_one():
    cube = bp.Op("cube", lambda x: x**3, lambda g, y, x: g * 3 * x**2)
    assert bp.grad(bp.grad(cube))(2.0) == 12
    assert bp.gradcheck(bp.grad(lambda x: cube(x).sum()), [1.0, 2.0])


@pytest.mark.parametrize(
    ("rule", "words"),
    [(lambda g, y, x: None, "returned None"), (lambda g, y, x: np.ones(5), r"shape \(5,\)")],
)
def test_a_rule_that_gives_no_usable_gradient_is_named(rule, words):
    with pytest.raises((TypeError, ValueError), match=f"faulty.*{words}"):
        bp.Op("faulty", np.exp, rule)(Value([1.0, 2.0])).sum().backward()


def test_a_users_op_may_work_in_place():
    def doubled(array):
        array *= 2
        return array

    double = bp.Op("double", doubled, lambda g, y, x: doubled(g))
    x = Value([1.0, 2.0])
    ((x * x + double(x)) * 3).sum().backward()
    assert_array_equal([x.data, x.grad], [[1, 2], [12, 18]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_users_op_with_a_boolean_result_carries_a_fractional_gradient(dtype):
    step = bp.Op("step", lambda x: x > 0, lambda g, y, x: g)
    x = Value(np.array([-1, 2], dtype))
    y = step(x)
    (y * 0.25).sum().backward()
    assert y.dtype == dtype
    assert_array_equal([y.data, x.grad], [[0, 1], [0.25, 0.25]])


def test_a_rule_for_arrays_alone_gives_first_derivatives_and_is_named_for_second_ones():
    sine = bp.Op("sine", np.sin, lambda g, y, x: g * np.cos(np.asarray(x)))
    t = np.arange(9.0)
    assert_allclose(bp.jacobian(lambda a: sine(a * t))(1.0), t * np.cos(t))
    with pytest.raises(TypeError) as caught:
        bp.hessian(sine)(1.0)
    assert "rule of sine" in caught.value.__notes__[0]
