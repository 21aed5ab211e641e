import copy
import pickle
import threading
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tinygrad_bp import Value, nn

MASK = np.arange(24).reshape(2, 3, 4) % 5 < 2
at = np.s_


@pytest.mark.parametrize(
    "index",
    [
        *(0, -1, np.int64(1), at[1, 2, 3], at[:, 1], at[..., ::-2], at[None, 1, ..., None], (), ..., None),
        *([0, 0, 1], [], [[0], [1]], range(2), np.array(1), at[[0, 1], :, [3, 3]], at[:, (0, 0)], at[5:]),
        *(MASK, MASK[..., 0], at[:, MASK[0]], [True, False], True, False, np.True_, np.ix_([1, 1], [0, 2])),
    ],
    ids=lambda index: "",
)
def test_every_form_of_index_works_to_second_order(index):
    data = np.arange(24.0).reshape(2, 3, 4)
    uses = np.bincount(np.ravel(data[index]).astype(int), minlength=24).reshape(data.shape)
    assert_array_equal(Value(data)[index].data, data[index], strict=True)
    slope = bp.grad(lambda x: (x[index] ** 2).sum())
    assert_array_equal(slope(data), 2 * data * uses)
    assert_array_equal(bp.grad(lambda x: slope(x).sum())(data), 2 * uses)


def test_picking_elements_one_by_one_makes_no_copy_of_the_whole_for_each():
    x = Value(np.ones(100_000))
    x.data[0] = 2
    tracemalloc.start()
    sum(x[i] for i in range(200)).backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.grad.sum() == 200 and peak < 4 * x.data.nbytes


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


COPIERS = pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])


@COPIERS
def test_a_copied_graph_is_separate_and_may_be_deep(clone):
    x = Value([1.0, 2.0], name="x")
    y = np.pad(x, 1).var()
    for _ in range(2000):
        y = y + x[0]
    twin_y, twin_x = clone((y, x))
    (twin_y + y).backward()
    assert twin_x.name == "x"
    assert_allclose(twin_x.grad, [2000.125, 0.625])
    assert_array_equal(twin_x.grad, x.grad)


def test_a_shallow_copy_has_numbers_of_its_own():
    x = Value([1.0])
    x.data[0] = 2
    twin = copy.copy(x)
    x.data[0] = 3
    assert twin.data[0] == 2


class Remembering(nn.Module):
    def __init__(self):
        self.w = Value(3.0)

    def forward(self, x):
        h = self.w * x
        self.kept = {"square": h * h}
        return self.kept["square"] + h


@COPIERS
def test_a_graph_can_be_copied_with_a_module_that_holds_part_of_it(clone):
    model = Remembering()
    y, twin = clone((model(1.0), model))
    y.backward()
    assert twin.w.grad == 7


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


def test_pytorchs_update_in_place_is_refused_rather_than_ignored():
    for p in (Value([1.0, 2.0]), Value(1.0)):
        (p * p).sum().backward()
        with bp.no_grad(), pytest.raises(TypeError, match=r"p\.data -="):
            p -= 0.1 * p.grad
        with bp.no_grad(), pytest.raises(TypeError, match=r"p\.data -="):
            p -= 0.1 * (p.grad + 0.01 * p)
        with bp.no_grad(), pytest.raises(TypeError, match=r"p\.data \*="):
            p *= 0.5


def test_adding_to_a_parameter_never_changes_it():
    total = bias = Value(1.0)
    bias.backward()
    total += 2
    assert (total.data, bias.data) == (3, 1)


def test_a_gradients_own_graph_points_to_the_users_line():
    slope = bp.grad(np.sqrt)(Value(4.0))
    assert slope.source[0] == __file__


def test_slips_with_grad_and_op_name_their_cause():
    with pytest.raises(TypeError, match="differentiates a function"):
        bp.grad(Value(1.0) * 2)
    with pytest.raises(TypeError, match="one number, not a tuple"):
        bp.grad(lambda x: (x, {"also": x}))(1.0)
    with pytest.raises(TypeError, match="lambda g, y, x"):
        bp.Op("short", np.sin, lambda g, x: g * np.cos(x))


def test_relu_passes_a_nan_on_to_the_gradient():
    assert np.isnan([bp.grad(bp.relu)(np.nan), bp.jvp(bp.relu, np.nan, 1.0)[1]]).all()
