"""Lists, integers and tables give the transforms what float arrays give, or an error that names the cause."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_bp as bp

pd = pytest.importorskip("pandas")

X = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 7.0]])
FRAME = pd.DataFrame(X, columns=["a", "b"], index=[7, 8, 9])


def jit(f):
    pytest.importorskip("llvmlite")
    return bp.jit(f)


def scan(f):
    return lambda xs: bp.scan(lambda total, x: (total + f(x), None), 0, xs)[0]


each_transform = pytest.mark.parametrize("transform", [jit, bp.grad, bp.jacobian, bp.vmap, scan])


@each_transform
def test_they_give_what_an_array_gives(transform):
    f = transform(lambda x: np.tanh(x / 4).std())
    for data in (X.tolist(), X.astype(int).tolist(), X.astype(int), FRAME, FRAME.astype({"a": "Int64"})):
        assert_allclose(f(data), f(X))


@each_transform
@pytest.mark.parametrize("use", [lambda d: d["a"], lambda d: d.a, lambda d: d.values])
def test_using_a_table_as_a_table_is_explained(transform, use):
    f = transform(lambda d: use(d).sum())
    with pytest.raises((IndexError, AttributeError)) as caught:
        f(FRAME)
    assert sum("DataFrame reaches this function as an array" in x for x in caught.value.__notes__) == 1
    with pytest.raises((IndexError, AttributeError)) as caught:
        f(X)
    assert not hasattr(caught.value, "__notes__")


@each_transform
def test_a_dict_of_the_columns_keeps_their_names(transform):
    found = transform(lambda d: (d["a"] * d["b"]).sum())(dict(FRAME))
    if isinstance(found, dict):
        assert_allclose(found["a"], FRAME["b"])
    else:
        assert np.sum(found) == FRAME["a"] @ FRAME["b"]


def test_a_compiled_function_gets_arrays_inside_another_too():
    inner = jit(lambda w, series, numbers: w * series.std() * (numbers * 2))
    outer = jit(lambda w: inner(w, FRAME["a"], numbers=[1, 2]))
    assert_allclose(outer(1.0), X[:, 0].std() * np.array([2, 4]))


@pytest.mark.parametrize("transform", [jit, bp.vmap])
@pytest.mark.parametrize("f", [lambda i: np.clip(i, 0, None), lambda i: np.clip(i, None, 2), np.nan_to_num])
def test_integers_stay_integers(transform, f):
    integers = np.array([-1, 0, 3])
    np.testing.assert_array_equal(transform(f)(integers), f(integers), strict=True)
