"""`vmap` must be the Python loop over the rows."""

import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tests.autograd.cases import CASES, Pick, call_of
from tests.autograd.op_nodes import nodes_by_op, plain_ops, skip_if_it_needs_scipy
from tinygrad_bp import Value, nn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

RNG = np.random.default_rng(0)


def numbers(x):
    return x.data if isinstance(x, Value) else x


def in_a_loop(f, mapped):
    def looped(*args):
        rows = len(args[mapped.index(True)])
        return np.stack([f(*(x[i] if has else x for x, has in zip(args, mapped))) for i in range(rows)])

    return looped


@pytest.mark.parametrize("op", plain_ops(), ids=lambda op: op.name)
def test_every_op_and_its_gradient_map_as_in_a_loop(op):
    skip_if_it_needs_scipy(op)
    assert op in nodes_by_op(), f"No case records {op}."
    for operands, options in nodes_by_op()[op][:3]:
        count = len(operands)
        for mapped in {(True,) * count, *(tuple(i == j for j in range(count)) for i in range(min(count, 3)))}:
            args = [
                np.stack([x * (1 + k / 16) if np.asarray(x).dtype.kind == "f" else x for k in range(3)])
                if has
                else x
                for x, has in zip(operands, mapped)
            ]

            def f(*xs, options=options):
                return op(*xs, **options)

            ours, plain = bp.vmap(f, [0 if has else None for has in mapped]), in_a_loop(f, mapped)
            assert_allclose(ours(*args), plain(*args), 1e-9, 1e-12, strict=True)
            varied = tuple(
                i
                for i, x in enumerate(args)
                if (op.variadic or op.rules[i]) and np.asarray(x).dtype.kind == "f"
            )
            if varied and plain(*args).dtype.kind == "f":
                gradients = [
                    bp.grad(lambda *xs, g=g: np.sin(g(*xs)).sum(), varied)(*args) for g in (ours, plain)
                ]
                for got, expected in zip(*gradients):
                    assert_allclose(got, expected, 1e-8, 1e-10)


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_a_numpy_function_is_refused_or_gives_each_rows_own_gradient(function):
    f, first = call_of(function, Pick(random.Random(1), 0))
    second = call_of(function, Pick(random.Random(1), 1))[1]

    def total(*xs):
        return sum((np.sin(y).sum() for y in f(*xs) if isinstance(y, Value)), 0 * xs[0].sum())

    gradient = bp.grad(total, tuple(range(len(first))))
    try:
        got = bp.vmap(gradient)(*map(np.stack, zip(first, second)))
    except bp.TraceError:  # only for what searches or counts, and has no derivative
        assert not any(getattr(y, "requires_grad", False) for y in f(*map(Value, first)))
        return
    for rows, *expected in zip(got, gradient(*first), gradient(*second)):
        assert_allclose(rows, np.stack(expected), 1e-8, 1e-10)


def test_axes_trees_lists_and_shared_arguments():
    def f(pair, scale, shift, power=1):
        return {"sum": (pair[0] + pair[1]["b"]) ** power * scale + shift, "none": None, "fixed": 7.0}

    a, b = RNG.normal(size=(2, 4, 3))
    got = bp.vmap(f, (1, None, -1))((a, {"b": b}), 2, [1, 2, 3], power=2)
    assert_allclose(got["sum"], ((a + b) ** 2 * 2 + [1, 2, 3]).T)
    assert got["none"] is None and got["fixed"].tolist() == [7, 7, 7]


def test_it_nests_and_an_inner_function_may_close_over_the_outer_row():
    a, b = RNG.normal(size=(3, 2)), RNG.normal(size=(4, 2))
    assert_allclose(bp.vmap(lambda x: bp.vmap(lambda y: x @ y)(b))(a), a @ b.T)


def test_a_model_trains_through_it():
    model, x = nn.MLP([2, 3, 1]), RNG.normal(size=(5, 2))
    gradients = []
    for predict in (model, bp.vmap(model)):
        model.zero_grad()
        (predict(x) ** 2).sum().backward()
        gradients.append([p.grad for p in model.parameters()])
    for got, expected in zip(*gradients):
        assert_allclose(got, expected)


def under_no_grad(x):
    with bp.no_grad():
        return x * 1


@pytest.mark.parametrize("stopped", [lambda x: x.data, Value.detach, under_no_grad])
def test_gradients_stop_where_they_stop_in_a_loop(stopped):
    w = Value(2.0)
    x = Value([[1.0], [3.0]])
    bp.vmap(lambda row: stopped(row) * row + stopped(w) * w)(x).sum().backward()
    assert x.grad.tolist() == [[1], [3]] and w.grad == 4


def test_a_users_op_keeps_its_own_rule_even_if_it_works_on_arrays_alone():
    rounded = bp.Op("rounded", lambda x: np.round(x), lambda g, y, x: 2 * g)
    bessel = bp.Op("bessel", lambda x: np.i0(np.asarray(x)), lambda g, y, x: np.asarray(g) * 3)
    x = RNG.normal(size=(3, 2))
    assert_allclose(bp.vmap(bessel)(x), np.i0(x))
    assert (bp.grad(lambda x: bp.vmap(lambda row: rounded(row) + bessel(row))(x).sum())(x) == 5).all()


def test_a_branch_not_taken_gives_no_nan():
    gradients = bp.vmap(bp.grad(lambda x: np.where(x > 0, np.sqrt(x), 0)))([-4.0, 0.0, 4.0])
    assert gradients.tolist() == [0, 0, 0.25]


def test_indices_and_labels_are_mapped_and_checked():
    table = RNG.normal(size=(4, 3))
    assert_array_equal(bp.vmap(lambda row, i: row[i])(table, [2, 0, -1, 1]), table[range(4), [2, 0, -1, 1]])
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        bp.vmap(lambda row, i: row[i])(table, [3, 0, 0, 0])
    with pytest.raises(ValueError, match="label 5"):
        bp.vmap(nn.cross_entropy)(table, [0, 5, 0, 0])


def test_no_rows_give_no_results():
    assert bp.vmap(lambda x: np.outer(x, x))(np.zeros((0, 3))).shape == (0, 3, 3)


def branching(height, weight):
    return height if weight > 0 else -height


def test_a_branch_on_a_mapped_value_names_the_argument_and_the_line():
    line = branching.__code__.co_firstlineno + 1
    with pytest.raises(bp.TraceError, match=rf"test_vmap.py:{line} .* mapped argument weight, .*np\.where"):
        bp.vmap(branching)(np.ones(2), np.ones(2))
    assert bp.vmap(branching, (0, None))(np.ones(2), -1.0).tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: bp.vmap(branching)([1, 2], [1, 2, 3]), r"test_vmap.py:\d+.*height has 2, weight has 3"),
        (lambda: bp.vmap(branching)([1, 2], 3.0), r"axis 0 of weight, which has shape \(\).*None"),
        (lambda: bp.vmap(branching, (0,))([1], [1]), "each of 2"),
        (lambda: bp.vmap(branching, None)([1], [1]), "nothing to run along"),
        (lambda: bp.vmap(lambda x: x + RNG.normal())([1, 2]), "random"),
        (lambda: bp.vmap(nn.Dropout())(np.ones((2, 2))), r"model\.eval\(\)"),
    ],
)
def test_bad_input_names_its_cause(call, words):
    with pytest.raises((ValueError, bp.TraceError), match=words):
        call()
