import re
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tests.autograd.cases import NOT_IN_THIS_NUMPY
from tinygrad_bp import Value
from tinygrad_bp.autograd.numpy_api.dispatch import HANDLERS


@pytest.fixture
def x():
    return Value([[2.0, 1.0], [1.0, 3.0]])


def add_in_place(x):
    total = np.zeros((2, 2))
    total += x


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (np.linalg.qr, r"np\.linalg\.qr is not supported.*bp\.Op.*\.data"),
        (np.fft.fft, r"np\.fft\.fft"),
        (np.unique, r"np\.unique"),
        (np.spacing, r"np\.spacing"),
        (np.add.reduce, r"np\.add\.reduce"),
        (lambda x: np.add.at(np.zeros((2, 2)), [0, 1], x), r"np\.add\.at"),
        (lambda x: np.exp(x, out=np.empty((2, 2))), r"np\.exp with this out="),
        (lambda x: np.exp(x, where=x > 1), r"where=.*np\.where"),
        (lambda x: np.exp(x, dtype=np.float32), r"dtype=.*astype"),
        (lambda x: np.sum(x, where=x > 1), r"np\.sum with this where="),
        (lambda x: np.sum(x, 0, None, np.empty(2)), r"out="),
        (lambda x: x.max(0, np.empty(2)), r"out="),
        (lambda x: np.dot(x, x, np.empty((2, 2))), r"out="),
        (lambda x: np.sum(x, initial=1), r"initial="),
        (lambda x: np.pad(x, 1, "mean"), r"mode=.*reflect"),
        (lambda x: np.pad(x, 1, "reflect", reflect_type="odd"), r"reflect_type="),
        (lambda x: np.pad(x, 1, constant_values=x[0, 0]), r"np\.concatenate"),
        (lambda x: np.linalg.norm(x[0], 0), r"np\.linalg\.norm with this ord="),
        (lambda x: np.copyto(np.empty((2, 2)), x), r"np\.copyto"),
        (add_in_place, r"a = a \+ x"),
        (lambda x: x.__setitem__(0, 1), r"Item assignment.*np\.where"),
        (lambda x: x > 0 & x, r"brackets"),
    ],
)
def test_what_is_unsupported_is_named_with_the_way_round(x, call, words):
    with pytest.raises(TypeError, match=words):
        call(x)


def test_unsupported_functions_run_when_no_gradient_is_at_stake(x):
    assert_array_equal(np.unique(x.detach()), [1, 2, 3])
    total = np.ones((2, 2))
    with bp.no_grad():
        total += x
        assert_allclose(np.linalg.eigvals(x).sum(), 5)
    assert_array_equal(total, x.data + 1)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.copyto(x, 0),
        lambda x: np.exp(x, out=x),
        lambda x: np.add.at(x, 0, 1),
        lambda x: np.fill_diagonal(x, 0),
    ],
)
def test_a_write_to_a_value_is_never_dropped_in_silence(x, write):
    with bp.no_grad(), pytest.raises((TypeError, ValueError)):
        write(x)
    assert_array_equal(x.data, [[2, 1], [1, 3]])


def test_functions_without_a_derivative_give_plain_results(x):
    results = [x.argmax(), np.zeros_like(x), np.isclose(x, 1), x > 1, x.any(), x.astype(int), np.argsort(x)]
    assert all(isinstance(result, np.ndarray | np.generic) for result in results)


@pytest.mark.parametrize(
    "f",
    [
        *(np.var, np.std, np.linalg.norm, np.sort, np.prod, np.median, np.trace, np.diff, np.square, np.triu),
        *(np.linalg.det, np.linalg.cholesky, bp.softmax, bp.logsumexp),
        lambda x: np.clip(x, 0, 1),
        lambda x: np.dot(x, x),
        lambda x: np.tensordot(x, x),
        lambda x: np.einsum("ij,jk,kl", x, x, x),
        lambda x: np.pad(x, 1, constant_values=2),
        lambda x: np.vstack([x, x]),
    ],
)
def test_one_step_is_one_node(x, f):
    assert {parent for parent in f(x).inputs if isinstance(parent, Value)} == {x}


def test_arguments_go_by_numpys_names_and_order(x):
    calls = [
        lambda x: np.sum(x, 0, None, None, True),
        lambda x: np.std(a=x, axis=0, dtype=None, out=None, ddof=1),
        lambda x: x.var(1, None, None, 1, True),
        lambda x: np.transpose(x, axes=(1, 0)),
        lambda x: np.flip(m=x, axis=0),
        lambda x: np.roll(x, shift=(1, 1), axis=(0, 1)),
        lambda x: np.clip(a=x, a_min=1.5, a_max=None),
        lambda x: x.clip(max=2),
        lambda x: x.reshape(4, 1, order="F"),
        lambda x: np.einsum("ij->j", x, optimize=True),
        lambda x: np.zeros_like(a=x, dtype=int),
        lambda x: np.argmax(x, axis=1, keepdims=True),
        lambda x: x.mean(dtype=np.float32),
    ]
    for call in calls:
        got, expected = call(x), call(x.data)
        assert_allclose(got.data if isinstance(got, Value) else got, expected, strict=True)


def test_lists_of_values_and_numbers_are_operands():
    a, b = Value(2.0), Value(3.0)
    v = Value([a, b])
    total = np.dot([a, 1], v) + np.hstack([v, 1, [a, b]]).sum() + Value([[a, 0], [1, b]]).trace()
    (total + bp.logsumexp([a, a])).backward()
    assert_allclose([a.grad, b.grad], [8, 4])


def test_large_einsums_take_the_planned_route_and_agree():
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=(3, 30, 30))
    assert_allclose(bp.grad(lambda a: np.einsum("ij,jk,ki", a, b, c))(a), (b @ c).T)
    row = rng.normal(size=(1, 30))
    got = bp.grad(lambda row: np.einsum("ij,jk,ik->", row, b, c))(row)
    assert_allclose(got, (b @ c.sum(0))[None])


@pytest.mark.parametrize("f", [bp.softmax, bp.log_softmax, bp.logsumexp, bp.softplus, bp.sigmoid, bp.relu])
def test_activations_take_lists_arrays_and_values(f):
    x = np.array([-1, 0, 2])
    e = np.exp(x)
    expected = {
        "softmax": e / e.sum(),
        "log_softmax": x - np.log(e.sum()),
        "logsumexp": np.log(e.sum()),
        "softplus": np.log(1 + e),
        "sigmoid": e / (1 + e),
        "relu": [0, 0, 2],
    }[f.__name__]
    for got in (f(x), f(x.tolist()), f(Value(x)).data, getattr(Value(x), f.__name__)().data):
        assert_allclose(got, expected)


def test_the_manual_lists_exactly_the_supported_functions():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "engine.md").read_text("utf-8")
    section = page[page.index("## What is supported") : page.index("### What raises")]
    names = re.findall(r"`(\S+)`", "".join(re.findall(r"^\|.*", section, re.MULTILINE)))
    assert {attrgetter(name)(np) for name in set(names) - NOT_IN_THIS_NUMPY} == set(HANDLERS)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.std(x, correction=1),
        lambda x: np.var(x, 0, correction=1),
        lambda x: np.cross(x[[0, 1, 0]], x[[1, 1, 0]] ** 2, axis=0),
        lambda x: np.median(x, 0, None),
        lambda x: np.median(x, 0, None, False, True),
        lambda x: np.interp(x - 0.5, [-2, 1.5, 3], [0, 1, np.inf]),
        lambda x: np.interp(x, [0, 1, 3], [-np.inf, 1, 2]),
    ],
)
def test_rarer_arguments_give_numpys_value(x, call):
    with np.errstate(invalid="ignore"):
        assert_allclose(call(x).data, call(x.data))


def test_a_refusal_never_advises_what_would_change_the_answer(x):
    with pytest.raises(TypeError, match=r"x\.sum\(\) \+ initial"):
        x.sum(initial=1.0)
    with pytest.raises(TypeError, match="Build what it does"):
        np.cov(x, fweights=[1, 2])


def test_too_many_arguments_name_the_users_function(x):
    with pytest.raises(TypeError, match=r"x\.ravel got too many arguments. It takes \(order\)"):
        x.ravel(0, 1)


def test_a_numpy_that_has_dropped_some_names_works():
    script = """
import numpy as np
for name in "fix around amax amin radians fabs fliplr dstack vdot array_str iscomplexobj atleast_3d".split():
    vars(np).pop(name, None)
del np.linalg.multi_dot
from tinygrad_bp import *
print(grad(lambda x: np.max(x * np.round(x)))(3.0))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3.0\n"


def test_astype_copies_unless_told_that_it_need_not(x):
    assert x.astype(float, copy=False) is np.astype(x, float, copy=False) is x
    assert x.astype(float) is not x
    x.astype(np.float32, copy=False).sum().backward()
    assert_array_equal(x.grad, np.ones((2, 2)))


@pytest.mark.parametrize(("copy", "expected"), [(True, 1), (False, 2)])
def test_a_traced_astype_aliases_as_numpys_does(copy, expected):
    def f(row):
        row = row * 1
        alias = row.astype(float, copy=copy)
        alias += 1
        return row

    assert_array_equal(bp.vmap(f)(np.ones((2, 3))), np.full((2, 3), expected))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.vecdot(x, x[:, :1]),
        lambda x: np.vecdot(x[0, 0], x[0, 0]),
        lambda x: np.linalg.outer(x, x),
    ],
)
def test_the_array_api_spellings_refuse_the_shapes_that_numpy_refuses(x, call):
    for given in (x.data, x):
        with pytest.raises(ValueError):
            call(given)
