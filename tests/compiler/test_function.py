"""`bp.jit`, as people call it."""

import dataclasses
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp import Value, nn
from tinygrad_bp.compiler import machine

pytest.importorskip("llvmlite")


def test_it_traces_once_for_each_shape_and_dtype(capsys):
    @bp.jit
    def double(x):
        print(x.shape, x.dtype)
        return 2 * x

    for x in (np.ones(3), np.zeros(3), np.ones(4), np.ones(3, np.float32), np.arange(3.0)):
        np.testing.assert_array_equal(double(x), 2 * x, strict=True)
    assert capsys.readouterr().out.splitlines() == ["(3,) float64", "(4,) float64", "(3,) float32"]


def test_results_are_not_overwritten_by_later_calls():
    double = bp.jit(lambda x: 2 * x)
    first = double(np.ones(3))
    double(np.zeros(3))
    assert first.tolist() == [2, 2, 2]


def test_nested_arguments_settings_and_results():
    @bp.jit
    def f(p, x, times, mode="add"):
        for _ in range(times):
            x = x + p["b"] if mode == "add" else x * p["w"][0]
        return {"y": x, "extra": (p["w"][1], None, mode)}

    p = {"w": (2.0, np.ones(2)), "b": [1, 2]}
    assert f(p, [1.0, 1.0], 3)["y"].tolist() == [4, 7]
    answer = f(p, [1.0, 1.0], 2, mode="multiply")
    assert answer["y"].tolist() == [4, 4]
    assert answer["extra"][1:] == (None, "multiply")


def test_strided_and_read_only_arrays_are_read_rightly():
    table = np.arange(60.0).reshape(6, 10)
    table.flags.writeable = False
    square = bp.jit(lambda x: x * x)
    for x in (table[::2, ::-3], table.T[:3, :4], np.broadcast_to(table[0, :4], (3, 4)), table.astype(">f8")):
        np.testing.assert_array_equal(square(x), x * x)


def test_it_reads_the_current_weights_of_a_model_that_it_closes_over():
    model, x = nn.MLP([2, 3, 1]), np.ones((4, 2))
    predict = bp.jit(lambda x: model(x))
    changes = [
        lambda: None,
        lambda: model[0].weight.data.fill(0.5),
        lambda: model.load_state_dict(nn.MLP([2, 3, 1]).state_dict()),
        lambda: setattr(model[2], "bias", Value([7.0])),
        lambda: model.layers.append(nn.Sigmoid()),
        lambda: model.astype(np.float32),
    ]
    for change in changes:
        change()
        np.testing.assert_allclose(predict(x).data, model(x).data, 1e-6)


def test_it_notices_changed_numbers_and_arrays_that_it_closes_over():
    rate, table = 2.0, np.ones(2)
    slope = bp.jit(bp.grad(lambda x: (rate * x * table).sum()))
    assert slope(1.0) == 4
    rate = 3.0
    assert slope(1.0) == 6
    table[0] = 5
    assert slope(1.0) == 18


def test_a_scalar_program_may_call_backward():
    @bp.jit
    def f(a, b):
        a, b = Value(a), Value(b)
        c = (a * b + b**3).relu() / a
        c.backward()
        return c, a.grad, b.grad

    assert f(2.0, 3.0) == pytest.approx((16.5, -6.75, 14.5))
    assert f(2.0, -3.0) == (0, 0, 0)


def test_a_long_scalar_chain_compiles():
    def chain(x):
        y = x
        for _ in range(1500):
            y = y * 0.999 + x
        return y

    assert bp.jit(bp.grad(chain))(1.0) == pytest.approx((1 - 0.999**1501) / 0.001)


def test_second_derivatives_and_jacobians_compile():
    x = np.array([1.0, 2.0, 3.0])
    np.testing.assert_allclose(bp.jit(bp.hessian(lambda x: (x**3).sum()))(x), np.diag(6 * x))
    np.testing.assert_allclose(bp.jit(bp.jacobian(lambda a: a * np.arange(9.0)))(2.0), np.arange(9.0))


def test_gradients_pass_through_a_compiled_function():
    cube = bp.jit(lambda x: x**3)
    x = Value(2.0)
    cube(x).backward()
    assert x.grad == bp.grad(cube)(2.0) == bp.jit(bp.grad(cube))(2.0) == 12


def test_a_users_op_compiles_from_its_forward_and_keeps_its_own_rule():
    straight_through = bp.Op("stairs", lambda x, step: np.floor(x / step) * step, lambda g, y, x, step: g)
    assert bp.jit(bp.value_and_grad(lambda x: straight_through(x, step=2.0) ** 2))(5.0) == (16, 8)


def test_indices_are_inputs_and_are_checked():
    pick = bp.jit(bp.value_and_grad(lambda x, labels: x[np.arange(3), labels].sum() + x[labels][:, 1].sum()))
    x = np.arange(12.0).reshape(3, 4)
    for labels in ([0, 1, 2], [2, 2, -1]):
        total, gradient = pick(x, np.array(labels))
        expected = np.zeros((3, 4))
        np.add.at(expected, (np.arange(3), labels), 1)
        np.add.at(expected, (labels, 1), 1)
        np.testing.assert_array_equal(gradient, expected)
        assert total == (x * expected).sum()
    for bad in (4, -5, 10**15):
        with pytest.raises(IndexError, match="out of bounds"):
            pick(x, np.array([0, bad, 0]))


def test_labels_are_checked_at_every_call():
    loss = bp.jit(nn.cross_entropy)
    assert loss([[0.0, 1.0, 2.0]], [2.0]) == pytest.approx(0.4076059644)
    for bad in (-1.0, 3.0, 1.5):
        with pytest.raises(ValueError, match="whole numbers from 0 to 2"):
            loss([[0.0, 1.0, 2.0]], [bad])


opaque = bp.Op("opaque", np.spacing, lambda g, y, x: g)


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, "`if`"),
        (lambda x: x * x.data[0], r"\.data"),
        (lambda x: x[x > 0], r"np\.where"),
        (lambda x: np.isclose(x, 0), r"np\.isclose cannot be compiled"),
        (opaque, r"opaque \(.*\) cannot be compiled"),
        (lambda x: np.linalg.inv(x[:, None] * np.eye(2)), "inv .* cannot be compiled"),
    ],
)
def test_what_cannot_be_traced_is_named(f, words):
    with pytest.raises(bp.TraceError, match=words):
        bp.jit(f)(np.ones(2))
    assert (Value(1.0) * 2).data == 2  # The failed trace has ended.


def test_threads_can_share_a_compiled_function():
    total = bp.jit(lambda x: np.exp(x - x).sum() * x[0])
    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(lambda i: total(np.full(20_000, float(i))), range(200)))
    assert totals == [20_000 * i for i in range(200)]


def test_code_outlives_its_place_in_the_bounded_cache():
    first = bp.jit(lambda x: x + 0.25)
    first(0.0)
    for i in range(machine.CACHED_EXECUTABLES + 2):
        assert bp.jit(lambda x, i=i: x + i)(0.5) == i + 0.5
    assert machine.compiled.cache_info().currsize == machine.CACHED_EXECUTABLES
    assert first(1.0) == 1.25


def test_code_can_be_freed_by_the_cycle_collector():
    for i in range(5):
        cycle = [bp.jit(lambda x, i=i: x - i)]
        assert cycle[0](0.5) == 0.5 - i
        cycle.append(cycle)
        machine.compiled.cache_clear()
        del cycle
        gc.collect()


def test_the_cache_does_not_keep_models_alive():
    model = nn.MLP([2, 3, 1])
    weight = weakref.ref(model[0].weight)
    bp.jit(model)(np.ones((6, 2)))
    del model
    gc.collect()
    assert weight() is None


def test_without_llvmlite_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    machine.host.cache_clear()
    machine._llvm.cache_clear()
    with pytest.raises(ImportError, match=r"\[fast\]"):
        bp.jit(np.exp)(1.0)


def test_it_notices_changes_behind_slots_classes_and_users_ops():
    @dataclasses.dataclass(slots=True)
    class Settings:
        gain: float = 1.0

    class Constants:
        offset = 0.0

    settings, factor = Settings(), 1.0
    scale = bp.Op("scale", lambda x: x * factor, lambda g, y, x: g * factor)
    f = bp.jit(lambda x, given: scale(x) * settings.gain * given.gain + Constants.offset)
    argument = Settings()
    assert f(1.0, argument) == 1
    settings.gain = 2.0
    assert f(1.0, argument) == 2
    factor = 3.0
    assert f(1.0, argument) == 6
    Constants.offset = 1.0
    assert f(1.0, argument) == 7
    argument.gain = 0.0
    assert f(1.0, argument) == 1


def test_a_python_float_does_not_widen_float32():
    assert bp.jit(lambda x, s: x * s)(np.ones(2, np.float32), 2.0).dtype == np.float32


def test_rounding_compiles():
    x = np.array([-2.5, -0.04, 0.5, 1.26, 1234.5])
    for decimals, native in zip((-2, 0, 1), bp.jit(lambda x: [np.round(x, d) for d in (-2, 0, 1)])(x)):
        np.testing.assert_array_equal(native, np.round(x, decimals))


def test_it_notices_a_new_attribute_a_set_and_the_end_of_a_long_list():
    class Scaled:
        gain = 1.0

    scaled, numbers, flags = Scaled(), [1.0] * 30_000, set()
    f = bp.jit(lambda x: x * scaled.gain * numbers[-1] + len(flags))
    assert f(1.0) == 1
    scaled.gain = 2.0
    assert f(1.0) == 2
    numbers[-1] = 3.0
    assert f(1.0) == 6
    flags.add("on")
    assert f(1.0) == 7


def test_it_notices_a_changed_dataframe():
    frame = pytest.importorskip("pandas").DataFrame({"a": [1.0, 2.0], "name": ["x", "y"]})
    f = bp.jit(lambda x: x * frame["a"].to_numpy())
    assert f(1.0).tolist() == [1, 2]
    frame["a"] *= 10
    assert f(1.0).tolist() == [10, 20]


def test_masked_missing_data_in_a_gradient_that_is_constant():
    data = np.array([1.0, np.nan, 2.0])
    assert bp.jit(bp.grad(lambda x: np.where(np.isnan(data), 0, x * data).sum()))(2.0) == 3
    assert bp.jit(bp.grad(lambda x: (x * data)[0]))(2.0) == 1
