"""Nothing that is computed from a Value's numbers may be frozen into a trace."""

import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tests.autograd.cases import CASES, Pick, call_of
from tests.autograd.reference import as_one_number
from tinygrad_bp.autograd import array_ops, ops
from tinygrad_bp.autograd.op import op_table
from tinygrad_bp.graph.interpreter import run
from tinygrad_bp.graph.simplify import simplified
from tinygrad_bp.graph.trace import trace as traced

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

CORE = {op for op in op_table() if op.module in (ops.__name__, array_ops.__name__)}
MUST_OPEN = {
    *(np.square, np.clip, np.var, np.std, np.dot, np.outer, np.inner, np.tensordot, np.einsum, np.trace),
    *(np.linalg.norm, np.hstack, np.pad, np.roll, np.tile, np.triu, np.cumsum, np.prod, np.diff, np.any),
    *(np.all, np.expm1, np.log10, np.sinh, np.logaddexp, np.take, np.zeros_like),
    *(np.convolve, np.gradient, np.linspace, np.sinc, np.i0),
}


def trace(f, examples, primitives, nan_safe=False):
    return simplified(traced(f, list(map(np.asarray, examples)), nan_safe), primitives)


def replay(graph, arrays):
    return run(graph, [np.asarray(x)[()] for x in arrays])


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_a_trace_is_refused_or_right_for_other_numbers(function):
    if function is np.result_type:
        pytest.skip("It gives a dtype, which is no result for a graph.")
    for seed in range(40 if function is np.einsum else 3):
        f, examples = call_of(function, Pick(random.Random(seed), 0))
        others = call_of(function, Pick(random.Random(seed), 1))[1]
        gradient = bp.grad(as_one_number(f), tuple(range(len(examples))))
        for tried, primitives in ((f, CORE), (gradient, CORE), (gradient, op_table())):
            try:
                graph = trace(tried, examples, primitives, nan_safe=seed == 2)
            except bp.TraceError:
                assert function not in MUST_OPEN
                continue
            for got, expected in zip(replay(graph, others), tried(*others), strict=True):
                assert got.shape == np.shape(expected)
                assert_allclose(got, expected, rtol=1e-9, atol=1e-11)


def test_indices_that_are_arguments_are_not_frozen():
    def f(x, i):
        return [
            x[i],
            x[1, i],
            np.take(x, i, axis=1),
            np.take_along_axis(x, i[:, None], 1),
            x[i, ::-1][..., i],
        ]

    x = np.arange(9.0).reshape(3, 3)
    graph = trace(f, [x, np.array([0, 1, 2])], CORE)
    for got, expected in zip(replay(graph, [-x, np.array([2, -1, 0])]), f(-x, np.array([2, -1, 0]))):
        assert_array_equal(got, expected)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n: np.roll(x, n),
        lambda x, n: np.tile(x, n),
        lambda x, n: np.repeat(x, n),
        lambda x, n: np.split(x, n)[0],
        lambda x, n: np.pad(x, n),
        lambda x, n: np.var(x, ddof=n),
        lambda x, n: np.unique(x),
        lambda x, n: x[x > n],
        lambda x, n: x * int(n),
        lambda x, n: x if x.any() else -x,
        lambda x, n: np.zeros_like(x, shape=n),
        lambda x, n: np.linalg.norm(x, n),
    ],
)
def test_settings_that_are_arguments_are_refused(f):
    with pytest.raises(bp.TraceError):
        trace(lambda x, n: [f(x, n)], [np.arange(4.0), 2], CORE)


@pytest.mark.parametrize("transform", [bp.vmap, bp.jit])
@pytest.mark.parametrize("lookup", [lambda table, i: table[i], lambda table, i: np.take(table, i, axis=0)])
def test_the_remedy_for_indexing_a_plain_array_works(transform, lookup):
    if transform is bp.jit:
        pytest.importorskip("llvmlite")
    table, labels, rows = np.arange(6.0).reshape(3, 2), np.array([2, 0, 1]), np.array([2, -1, 0])
    with pytest.raises(bp.TraceError, match=r"Value\(array, requires_grad=False\)\[index\]") as refusal:
        transform(lambda i: lookup(table, i))(rows)
    assert "write np.take" not in str(refusal.value)

    def remedied(i):
        label = bp.Value(labels, requires_grad=False)[i].astype(int)
        return bp.Value(table, requires_grad=False)[label]

    assert_array_equal(transform(remedied)(rows), table[labels[rows]])
