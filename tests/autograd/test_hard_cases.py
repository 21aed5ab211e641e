"""Small inputs on which autograd libraries have gone wrong. Gradients are of the sum."""

import gc
import math
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tinygrad_bp import Value

nan, inf = np.nan, np.inf


def gradients(f, *arrays):
    values = [Value(x) for x in arrays]
    with np.errstate(all="ignore"):
        y = f(*values).sum()
    y.backward()
    return [x.grad for x in values]


# fmt: off
KNOWN = {
    "shared node": (lambda x: (h := x * x) * h + h, [3], [114]),
    "repeated index": (lambda x: x[[2, 0, 2, 2]] * [1, 10, 100, 1000], [[1, 2, 3]], [[10, 0, 1101]]),
    "broadcast": (np.multiply, [[[1], [2]], [10, 20, 30]], [[[60], [60]], [3, 3, 3]]),
    "where broadcasts": (lambda a, b: np.where([[1, 0, 1], [0, 0, 1]], a, b), [2, [1, 2, 3]], [3, [1, 2, 0]]),
    "array on the left": (lambda x: np.array([2.0, 5.0]) * x, [[1, 1]], [[2, 5]]),
    "integers": (lambda x: x**-1, [[2, 4]], [[-0.25, -0.0625]]),
    "branch not taken": (lambda x: np.where(x > 0, np.sqrt(x), 0 * x), [[-4, 0, 9]], [[0, 0, 1 / 6]]),
    "unused element": (lambda x: np.log(x)[1], [[0, 4]], [[0, 0.25]]),
    "the convention's price": (lambda x: np.sqrt(x) ** 2, [0], [0]),
    "zero base": (lambda x: x ** [0.0, 1.0, 2.0], [0], [1]),
    "zero base and exponent": (lambda x: x**0, [0], [0]),
    "zero base, varying exponent": (np.power, [[0, 2], 3], [[0, 12], 5.545177444]),
    "negative base": (lambda b: b**2, [-3], [-6]),
    "constant base": (lambda x: 2**x, [4], [11.09035489]),
    "norm at zero": (np.linalg.norm, [[0, 0]], [[0, 0]]),
    "3-norm at zero": (lambda x: np.linalg.norm(x, 3), [[0, 0]], [[0, 0]]),
    "norm of a zero row": (lambda x: np.linalg.norm(x, axis=1), [[[0, 0], [3, 4]]], [[[0, 0], [0.6, 0.8]]]),
    "hypot at zero": (np.hypot, [0, 0], [0, 0]),
    "std of equal numbers": (np.std, [[3, 3, 3]], [[0, 0, 0]]),
    "std of equal numbers with an inexact mean": (np.std, [[0.1, 0.1, 0.1]], [[0, 0, 0]]),
    "ties in max": (np.max, [[7, 2, 7]], [[0.5, 0, 0.5]]),
    "ties in min": (np.min, [[2, 2, 7]], [[0.5, 0.5, 0]]),
    "ties in median": (np.median, [[2, 2, 7]], [[0.5, 0.5, 0]]),
    "ties in maximum": (lambda x: np.maximum(x, x), [1], [1]),
    "relu at zero": (bp.relu, [0], [0]),
    "abs at zero": (abs, [0], [0]),
    "clip at its bounds": (lambda x: np.clip(x, 2, 5), [[2, 3, 5, 6]], [[1, 1, 1, 0]]),
    "no false kink in softplus": (bp.softplus, [0], [0.5]),
    "no false kink in logaddexp": (np.logaddexp, [0, 0], [0.5, 0.5]),
    "infinite gradient after relu": (lambda x: np.sqrt(bp.relu(x)), [[-1, 4]], [[0, 0.25]]),
    "infinite gradient after clip": (lambda x: np.sqrt(x.clip(min=0)), [[-1, 4]], [[0, 0.25]]),
    "one zero in a product": (np.prod, [[2, 0, 3]], [[0, 6, 0]]),
    "two zeros in a product": (np.prod, [[0, 0, 3]], [[0, 0, 0]]),
    "a zero in a running product": (np.cumprod, [[2, 0, 3]], [[1, 8, 0]]),
    "singular determinant": (np.linalg.det, [[[1, 2], [2, 4]]], [[[4, -2], [-2, 1]]]),
    "nearly singular determinant": (np.linalg.det, [np.arange(1, 10).reshape(3, 3) / 10],
                                    [np.outer([1, -2, 1], [1, -2, 1]) * -0.03]),
    "masked score": (lambda x: bp.logsumexp(x), [[0, -inf]], [[1, 0]]),
    "fmax skips NaN": (np.fmax, [[nan, 1], [2, nan]], [[0, 1], [1, 0]]),
    "nanmean skips NaN": (np.nanmean, [[1, nan, 3]], [[0.5, 0, 0.5]]),
    "nan_to_num": (np.nan_to_num, [[1, nan, -inf]], [[1, 0, 0]]),
}
# fmt: on


@pytest.mark.parametrize(("f", "arrays", "expected"), KNOWN.values(), ids=KNOWN)
def test_known_gradient_on_arrays_and_as_a_graph(f, arrays, expected):
    with np.errstate(all="ignore"):
        create_graph = bp.grad(lambda *xs: f(*xs).sum(), tuple(range(len(arrays))))(*map(Value, arrays))
    for first, second, right in zip(gradients(f, *arrays), create_graph, expected, strict=True):
        assert_allclose(first, right, rtol=1e-9, atol=1e-14)
        assert_allclose(second.data, right, rtol=1e-9, atol=1e-14)


def chain(x, length):
    y = x
    for _ in range(length):
        y = y + x
    return y


@pytest.mark.parametrize("depth", [5_000, 1_000_000])
def test_a_deep_graph_builds_runs_backward_and_is_freed(depth):
    x = Value(1.0)
    first = x + 0
    y, gone = chain(first, depth), weakref.ref(first)
    y.backward()
    assert x.grad == depth + 1
    del y, first
    assert gone() is None


def test_a_scalar_node_takes_under_600_bytes():
    tracemalloc.start()
    chain(Value(1.0), 20_000).backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak / 20_000 < 600


def test_every_grad_adds_up_but_old_gradients_are_not_passed_on_again():
    x = Value(2.0)
    h = x * 3
    y = h * x
    y.backward()
    assert (x.grad, h.grad) == (12, 2)
    y.backward()
    assert (x.grad, h.grad) == (24, 4)


def test_two_losses_share_a_node():
    x = Value(1.0)
    h = 3 * x
    (2 * h).backward()
    (5 * h).backward()
    assert x.grad == 21


@pytest.mark.parametrize("start", [3.0, [3.0, 3.0]])
@pytest.mark.parametrize("held_before", [False, True])
def test_data_changed_after_the_forward_pass_does_not_change_the_gradient(start, held_before):
    w = Value(start)
    if held_before:
        w.data += 0
    y = (w * w).sum()
    w.data -= 1
    y.backward()
    assert np.all(w.grad == 6)
    w.data -= 0.5 * w.grad
    assert np.all(w.data == -1)


def test_data_changed_inside_grad_does_not_change_the_gradient():
    scale = Value([3.0, 4.0])

    def f(x):
        y = np.exp(x * scale)
        total = y.sum()
        scale.data[:] = y.data[:] = 0
        return total

    gradient = bp.grad(f)(np.zeros(2))
    assert_array_equal(gradient.data, [3, 4])
    gradient.sum().backward()
    assert_array_equal(scale.grad, [1, 1])


scaled = bp.Op("scaled", lambda x, by: x * by, lambda g, y, x, by: g * by)


@pytest.mark.parametrize(
    ("f", "array", "expected"),
    [
        (lambda x, a: x * a, [2.0, 5.0], [2, 5]),
        (lambda x, a: x @ a, [2.0, 5.0], [2, 5]),
        (lambda x, a: np.einsum("i,i", x, a), [2.0, 5.0], [2, 5]),
        (lambda x, a: x * Value(a), [2.0, 5.0], [2, 5]),
        (lambda x, a: scaled(x, by=a), [2.0, 5.0], [2, 5]),
        (lambda x, a: x[a], [1, 1], [0, 2]),
        (lambda x, a: x[a], [False, True], [0, 1]),
        (lambda x, a: np.where(a, x, 0), [False, True], [0, 1]),
        (lambda x, a: np.take(x, a), [1, 1], [0, 2]),
        (lambda x, a: np.repeat(x, a), [2, 5], [2, 5]),
    ],
)
def test_the_callers_array_may_change_afterwards(f, array, expected):
    x, a = Value([1.0, 1.0]), np.array(array)
    y = f(x, a).sum()
    a[:] = 0
    y.backward()
    assert_array_equal(x.grad, expected)


def test_writing_to_a_view_or_a_gradient_reaches_nothing_else():
    x, other = Value([1.0, 2.0]), Value([0.0, 0.0])
    for view in (x.reshape(2, 1), x[:], x.T, x.detach(), np.diag(x), np.einsum("i->i", x), x.copy()):
        view.data[...] = 9
    assert_array_equal(x.data, [1, 2])
    (x + other).sum().backward()
    x.grad *= 5
    assert_array_equal(other.grad, [1, 1])


def test_a_graph_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        x = Value([1.0, 2.0])
        h = np.tanh(x)
        y = (h[0] * np.std(h) + bp.grad(lambda v, h: (v * h).sum())(x, h)).sum()
        y.backward()
        gone = [weakref.ref(node) for node in (x, h, y)]
        del x, h, y
        assert [ref() for ref in gone] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "lose",
    [
        lambda x: np.array([2.0, 5.0]).dot(x),
        lambda x: np.array([x[0], x[1]]),
        lambda x: np.array([x[0], x[1]], dtype=object),
        lambda x: np.asarray(x),
        lambda x: np.ma.array([2.0, 5.0]) * x,
        lambda x: np.ma.exp(x),
        lambda x: np.sum([x[0], x[1]]),
        lambda x: np.full(3, x[0]),
        lambda x: float(x[0]),
        lambda x: math.exp(x[0]),
        lambda x: np.zeros(2).__setitem__(0, x[0] * x[1]),
        lambda x: np.zeros(2).__setitem__(slice(None), x),
        lambda x: np.zeros(2).fill(x[0]),
        lambda x: np.float64(x[0]),
    ],
)
def test_nothing_leaves_the_graph_unnoticed(lose):
    with pytest.raises((TypeError, ValueError)) as caught:
        lose(Value([1.0, 2.0]))
    message = str(caught.value.__cause__ or caught.value)
    assert "np.stack" in message and ".data" in message


def test_scalars_act_as_arrays_do():
    with pytest.warns(RuntimeWarning):
        results = [
            1 / Value(0.0),
            Value(1.0) / 0,
            Value(1000.0).exp(),
            Value(10.0) ** 400,
            Value(-9.0) ** 0.5,
        ]
    assert_array_equal([y.data for y in results], [inf, inf, inf, inf, nan])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (bp.sigmoid, [0, 0.25, 0]),
        (np.tanh, [0, 1, 0]),
        (bp.softplus, [0, 0.5, 1]),
        (bp.logsumexp, [0, 0, 1]),
        (bp.softmax, [0, 0, 0]),
        (bp.log_softmax, [1, 1, -2]),
    ],
)
def test_extreme_inputs_give_no_overflow_and_no_warning(f, expected, dtype):
    x = Value(np.array([-800, 0, 800], dtype))
    with warnings.catch_warnings(action="error"):
        y = f(x)
        y.sum().backward()
    assert np.isfinite(y.data).all() and y.dtype == dtype
    assert_array_equal(x.grad, expected)


@pytest.mark.parametrize("f", [bp.relu, abs, lambda x: np.maximum(x, 0), lambda x: np.clip(x, 0, 5)])
def test_nan_is_not_hidden(f):
    assert_array_equal(f(Value([nan, 0, 2])).data, [nan, 0, 2])


def test_nested_derivatives_are_kept_apart():
    assert bp.grad(lambda x: x * bp.grad(lambda y: x + y)(1.0))(1.0) == 1
    assert bp.grad(lambda x: x * bp.grad(lambda y: x + y)(x))(1.0) == 1
    assert bp.grad(lambda x: x * bp.grad(lambda y: x * y)(1.0))(3.0) == 6


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_second_derivatives_are_right_at_zeros_and_singular_matrices():
    assert_array_equal(bp.hessian(np.prod)([0.0, 0.0, 3.0]), [[0, 3, 0], [3, 0, 0], [0, 0, 0]])
    swap = np.array([[0, 1], [-1, 0]])
    assert_allclose(bp.hessian(np.linalg.det)(np.zeros((2, 2))), np.einsum("ik,jl", swap, swap), atol=1e-15)
    assert bp.grad(bp.grad(lambda x: x**2))(0.0) == 2
    assert bp.grad(bp.grad(bp.grad(lambda x: x**2)))(0.0) == 0
    assert bp.grad(bp.grad(bp.softplus))(0.0) == 0.25
    assert_allclose(bp.hessian(lambda x: np.log(x)[1])([0.0, 2.0]), [[0, 0], [0, -0.25]])


@pytest.mark.parametrize("start", [1.0, [1.0, 2.0]])
@pytest.mark.parametrize(
    "step",
    [
        "p *= 0.1",
        "p += np.ones(p.shape)",
        "p -= 0.1 * p",
        "p += Value(p.data)",
        "p /= p.sum()",
        "p **= 2",
        "p %= 2",
        "p += 0.1 * Value(p.data)",
        "p += np.dot(Value(np.eye(p.size).squeeze()), p.data)",
        "p -= Value(0.1, requires_grad=False) * p.data",
    ],
)
def test_a_step_in_place_is_refused_even_before_any_backward(start, step):
    with bp.no_grad(), pytest.raises(TypeError, match=r"p\.data"):
        exec(step, {"p": Value(start), "np": np, "Value": Value})


def test_a_sum_may_start_from_a_parameter_in_a_forward_pass():
    def neuron(x):
        total = bias
        total += 2 * x
        return total

    bias = Value(1.0)
    with bp.no_grad():
        assert bp.nn.Sequential(neuron)(Value(3.0)).item() == 7
    assert (neuron(3.0).item(), bias.item()) == (7, 1)


def test_a_computed_weight_adds_up_its_gradients():
    w = Value(np.ones(1)) * 0.1
    for x in (1, 2, 3):
        (w * x).sum().backward()
    assert w.grad == 6


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("f", "curvature"),
    [
        (lambda x: np.linalg.norm(x) ** 2, 2 * np.eye(2)),
        (lambda x: (n := np.linalg.norm(x)) * n, 2 * np.eye(2)),
        (lambda x: np.linalg.norm(x) * np.linalg.norm(x), 2 * np.eye(2)),
        (lambda x: ((abs(x) + abs(x)) ** 2 + (abs(x) - abs(x)) ** 2).sum(), 8 * np.eye(2)),
        (lambda x: abs(x).sum() ** 2, np.diag([nan, nan])),
        (lambda x: np.cos(np.hypot(x[0], x[1])), -np.eye(2)),
        (lambda x: (abs(x) ** 2).sum(), 2 * np.eye(2)),
        (lambda x: np.sqrt(x @ x) ** 2, 2 * np.eye(2)),
        (lambda x: np.square((x @ x) ** 0.5), 2 * np.eye(2)),
        (lambda x: np.std(x) ** 2, [[0.5, -0.5], [-0.5, 0.5]]),
        (lambda x: np.exp(-(np.linalg.norm(np.stack([x, 0 * x]), axis=1) ** 2)).sum(), -2 * np.eye(2)),
        (lambda x: np.linalg.norm(x) ** 3, np.zeros((2, 2))),
    ],
)
def test_curvature_survives_a_kink_that_cancels(f, curvature):
    assert_allclose(bp.hessian(f)(np.zeros(2)), curvature)
    assert_allclose(bp.vmap(bp.hessian(f))(np.zeros((1, 2)))[0], curvature)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "square", [lambda x: np.linalg.norm(x) ** 2, lambda x: np.sqrt(x @ x) ** 2, lambda x: (abs(x) ** 2).sum()]
)
def test_a_third_derivative_at_a_tip_is_right_or_nan(square):
    def third(square, x):
        return bp.jacobian(bp.hessian(lambda x: square(x) * np.exp(x[0] + 2 * x[1])))(x)

    found, right = third(square, np.zeros(2)), third(lambda x: x @ x, np.zeros(2))
    assert (np.isnan(found) | (found == right)).all()
    assert_allclose(third(square, np.ones(2)), third(lambda x: x @ x, np.ones(2)))
    w = Value(3.0)
    bp.hessian(lambda x: w * square(x))(np.zeros(2)).sum().backward()
    assert np.isnan(w.grad)


def test_an_operand_that_opts_out_of_numpy_gets_the_operator():
    class Unit:
        __array_ufunc__ = None
        __rmul__ = __rmatmul__ = __rmod__ = __gt__ = lambda self, other: "the unit's"

    x = Value([1.0])
    assert [x * Unit(), x @ Unit(), x % Unit(), x < Unit()] == ["the unit's"] * 4


def test_cyclic_garbage_is_collected_as_usual_while_a_large_graph_lives():
    settings = gc.get_threshold(), gc.isenabled(), gc.get_freeze_count()
    y = chain(Value(1.0), 50_000)
    assert (gc.get_threshold(), gc.isenabled(), gc.get_freeze_count()) == settings and y.data == 50_001


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_zero_convention_holds_on_inner_nodes_and_forwards():
    h = np.maximum(Value([-1.0, 4.0]), 0)
    np.sqrt(h)[1].backward()
    assert_array_equal(h.grad, [0, 0.25])
    assert bp.jvp(lambda x: np.sqrt(x) * x, 0.0, 1.0)[1] == 0


def test_a_users_op_cannot_drop_the_gradient_of_a_value_that_it_closes_over():
    k = Value(3.0)
    with pytest.raises(TypeError, match="lose its gradient"):
        bp.Op("scaled", lambda x: x * k, lambda g, y, x: g * k)(Value(2.0))


def test_a_users_op_may_reuse_a_buffer_or_return_a_matrix():
    buffer, x = np.zeros(2), Value([0.0, 1.0])
    exp = bp.Op("exp", lambda x: np.exp(x, out=buffer), lambda g, y, x: g * y)
    (exp(x) + exp(Value([2.0, 3.0]))).sum().backward()
    assert_allclose(x.grad, np.exp([0, 1]))
    with warnings.catch_warnings(action="ignore"):
        y = bp.Op("matrix", np.asmatrix, lambda g, y, x: g)(Value([[1.0, 2.0], [3.0, 4.0]]))
    assert_array_equal((y * y).data, [[1, 4], [9, 16]])
