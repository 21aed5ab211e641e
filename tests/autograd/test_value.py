import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tinygrad_bp as bp
from tinygrad_bp import Value


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * np.float64(2) + 1,
        lambda x: np.ones(2) - x / [1, 2],
        lambda x: np.eye(2) @ x,
        lambda x: 2**x,
        lambda x: x[0] * 0.1,
        lambda x: np.concatenate([*[np.ones(1)] * 20, x]),
        lambda x: np.where([True, False], np.ones(2), x),
        lambda x: Value([x[0], 1.0]),
        lambda x: np.average(x, weights=[1.0, 2.0]),
        lambda x: np.polyval([1.0, 2.0], x),
        lambda x: np.linalg.solve(np.eye(2), x),
    ],
)
def test_constants_take_the_dtype_of_the_values_that_they_meet(f):
    x = Value(np.ones(2, np.float32))
    y = f(x).sum()
    y.backward()
    assert y.dtype == x.grad.dtype == np.float32


def test_each_gradient_has_its_own_values_dtype_and_scalars_have_scalar_gradients():
    single, double = Value(np.float32(2)), Value(3.0)
    (np.maximum(single, 1) * double[None][0]).backward()
    assert (type(single.grad), type(double.grad)) == (np.float32, np.float64)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Value([[0.0, 1.0], [1.0, "n/a"]]), "'n/a' at row 1, column 1"),
        (lambda: Value([1, 2j]), "complex at row 1"),
        (lambda: Value([[1], [1, 2]]), "different lengths"),
        (lambda: Value(None), "None"),
        (lambda: Value(1.0, 2.0), "pass one list"),
        (lambda: Value([1, 2]) + Value([1, 2, 3]), r"\(2,\) and \(3,\)"),
        (lambda: Value([1, 2]).backward(), "seed"),
        (lambda: Value([1, 2]).backward([1, 2, 3]), r"shape \(2,\)"),
        (lambda: Value(1).detach().backward(), r"detach\(\)"),
        (lambda: Value([1, 2])[Value(0)], "astype"),
        (lambda: Value(1).astype(np.float16), "float32 or float64"),
        (lambda: setattr(Value([1, 2]), "data", [1, 2, 3]), "shape"),
    ],
)
def test_bad_input_names_its_cause(make, words):
    with pytest.raises((TypeError, ValueError, IndexError), match=words):
        make()


def test_a_seed_starts_the_backward_pass_of_an_array():
    x = Value([1.0, 2.0])
    (x * x).backward([10, 100])
    assert_array_equal(x.grad, [20, 400])


def test_pandas_objects_are_constants_on_either_side():
    pd = pytest.importorskip("pandas")
    x, series = Value([1.0, 1.0]), pd.Series([2.0, 5.0], index=[7, 3])
    (series * x + x * series + pd.DataFrame(np.eye(2)) * x).sum().backward()
    assert_array_equal(x.grad, [9, 21])


def test_no_grad_is_local_to_its_thread_and_ends_with_its_block():
    x, seen = Value(1.0), []
    with pytest.raises(KeyError), bp.no_grad():
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        seen.append((x * 2).requires_grad)
        raise KeyError
    assert [*seen, (x * 2).requires_grad] == [True, False, True]


def test_no_grad_keeps_no_graph():
    with bp.no_grad():
        assert (Value([1.0]) * 2).inputs == ()


def test_a_value_knows_the_line_that_made_it():
    first = Value(1.0)
    second = np.std(first * 2)
    assert second.source == (__file__, first.source[1] + 1)


def test_a_gradients_own_graph_points_to_the_users_line():
    gradient = bp.grad(np.sqrt)(Value(4.0))
    assert gradient.source[0] == __file__


def test_slips_with_grad_and_op_name_their_cause():
    with pytest.raises(TypeError, match="differentiates a function"):
        bp.grad(Value(1.0) * 2)
    with pytest.raises(TypeError, match="one number, not a tuple"):
        bp.grad(lambda x: (x, {"also": x}))(1.0)
    with pytest.raises(TypeError, match="lambda g, y, x"):
        bp.Op("short", np.sin, lambda g, x: g * np.cos(x))


def test_relu_passes_a_nan_on_to_the_gradient():
    assert np.isnan([bp.grad(bp.relu)(np.nan), bp.jvp(bp.relu, np.nan, 1.0)[1]]).all()


def test_backward_accepts_retain_graph_and_says_how_to_create_a_graph():
    x = Value(2.0)
    y = x**3
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad == 24
    with pytest.raises(ValueError, match=r"bp.grad\(f\)\(x\)"):
        y.backward(create_graph=True)
