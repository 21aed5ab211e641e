"""Native code against NumPy and the eager engine, on each processor that `target` provides."""

import math

import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp import Value
from tinygrad_bp.autograd import array_ops, ops
from tinygrad_bp.autograd.op import op_table
from tinygrad_bp.compiler import threads, version
from tinygrad_bp.compiler.instructions import elementwise
from tinygrad_bp.graph.interpreter import run
from tinygrad_bp.graph.trace import trace

pytest.importorskip("llvmlite")
pytest.importorskip("hypothesis")
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = [pytest.mark.usefixtures("target"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

DTYPES = [np.float64, np.float32]


@pytest.fixture(autouse=True, scope="module")
def no_fallback_on_python():
    """A compiled function falls back on Python to word an error. That must not hide a wrong answer here."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(version, "call_in_python", lambda *_: pytest.fail("fell back on Python"))
        yield


def awkward(dtype):
    info = np.finfo(dtype)
    sizes = [
        0,
        info.smallest_subnormal,
        info.tiny,
        1e-20,
        0.3,
        0.5,
        1,
        2,
        2.5,
        19,
        88.5,
        709.5,
        800,
        1e30,
        info.max,
    ]
    return np.array([np.nan, np.inf, -np.inf, *sizes, *(-float(size) for size in sizes)], dtype)


def assert_same(native, eager, ulps=8, slack=0.0):
    native, eager = np.asarray(native), np.asarray(eager)
    assert (native.shape, native.dtype) == (eager.shape, eager.dtype)
    if eager.dtype.kind != "f":
        return np.testing.assert_array_equal(native, eager)
    info = np.finfo(eager.dtype)
    scale = np.abs(eager[np.isfinite(eager)]).max(initial=1)
    np.testing.assert_allclose(native, eager, ulps * info.eps, max(info.tiny, slack * info.eps * scale))


NOT_NUMPYS = ("gamma", "gammaln", "j0", "j1", "jv")  # These are in tests/functions/test_special.py.
ELEMENTWISE = [
    op
    for op in op_table()
    if elementwise.is_elementwise(op) and op.name not in ("astype", "round", *NOT_NUMPYS)
]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_lowered_elementwise_op_matches_numpy_on_awkward_numbers(dtype):
    numbers = awkward(dtype)
    grids = np.array(np.meshgrid(numbers, numbers))
    operands = [grids[0], grids[1], grids[0].T[::-1]]
    results = bp.jit(lambda *xs: [op(*xs[: len(op.rules)]) for op in ELEMENTWISE])(*operands)
    for op, native in zip(ELEMENTWISE, results):
        eager = op.forward(*operands[: len(op.rules)])
        assert_same(native, eager)
        if eager.dtype.kind == "f" and op not in (ops.maximum, ops.minimum):  # theirs differ by processor
            zeros = (eager == 0) & (native == 0)
            assert (np.signbit(native) == np.signbit(eager))[zeros].all(), op


@pytest.mark.parametrize("dtype", DTYPES)
def test_constant_powers_match_numpy(dtype):
    exponents = [-3, -2, -1, 0, 0.5, 1, 1.7, 2, 3, 4]
    for p, native in zip(exponents, bp.jit(lambda x: [x**n for n in exponents])(awkward(dtype))):
        assert_same(native, awkward(dtype) ** p)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_follow_the_zero_gradient_convention_on_awkward_numbers(dtype):
    x = np.tile(awkward(dtype), (2, 1))
    seed = np.array([[0], [1]], dtype) * np.ones_like(x)
    chosen = [
        ops.exp,
        ops.log,
        ops.log1p,
        ops.sqrt,
        ops.tanh,
        ops.sigmoid,
        ops.relu,
        ops.softplus,
        ops.absolute,
    ]
    chosen += [lambda v: 1 / v, lambda v: v * v, lambda v: v**2.5, lambda v: np.maximum(v, 0.5), np.sin]

    def gradients(x, seed):
        return [bp.grad(lambda v, f=f: (f(v) * seed).sum())(x) for f in chosen]

    for native, eager in zip(bp.jit(gradients)(x, seed), gradients(x, seed)):
        assert not native[0].any()
        np.testing.assert_allclose(native, eager, 1e-5, 1e-6)


def test_rows_that_get_no_gradient_may_hold_anything():
    x = np.array([[1.0, 2.0], [np.nan, np.inf], [3.0, -1.0]])

    def loss(w, x):
        return np.where(np.isfinite(x[:, 0]), np.tanh(x @ w).logsumexp(1) + (x @ w).max(1), 0).sum()

    w = np.array([[0.1, 0.2, 0.3], [0.4, -0.5, 0.6]])
    assert_same(bp.jit(bp.grad(loss))(w, x), bp.grad(loss)(w, x[[0, 2]]), slack=8)


@pytest.mark.parametrize("dtype", DTYPES)
def test_exp_log_tanh_and_sigmoid_are_within_4_ulp_of_numpy(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    everywhere = np.exp(rng.uniform(math.log(info.smallest_subnormal), math.log(info.max), 50_000))
    spans = [rng.uniform(-limit, limit, 50_000) for limit in (0.5, 2, 20, -math.log(info.smallest_subnormal))]
    x = np.concatenate([everywhere, -everywhere, 1 + spans[0] / 100, *spans]).astype(dtype)
    functions = [ops.exp, ops.log, ops.tanh, ops.sigmoid, ops.log1p]
    for f, native in zip(functions, bp.jit(lambda x: [op(x) for op in functions])(x)):
        eager = f(x)
        finite = np.isfinite(eager)
        np.testing.assert_array_equal(native[~finite], eager[~finite])
        assert (np.abs(native - eager) / np.spacing(np.abs(eager)))[finite].max() <= 4, f


def ulps_apart(native, exact):
    rounded = exact.astype(native.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(native[~finite], rounded[~finite])
    return (np.abs(native - exact) / np.spacing(np.abs(rounded)))[finite].max()


@pytest.mark.parametrize("dtype", DTYPES)
def test_sin_and_cos_are_within_3_ulp_at_any_size_and_beside_their_zeros(dtype):
    rng = np.random.default_rng(0)
    sizes = 10 ** np.concatenate([rng.uniform(-3, 8, 20_000), rng.uniform(-30, 30, 2_000)])
    x = np.concatenate([sizes, -sizes, np.round(sizes) * (np.pi / 2)]).astype(dtype)
    for f, native in zip((math.sin, math.cos), bp.jit(lambda x: (np.sin(x), np.cos(x)))(x)):
        assert ulps_apart(native, np.array([f(angle) for angle in x.tolist()])) <= 3


@pytest.mark.parametrize("dtype", DTYPES)
def test_powers_are_within_2_ulp_and_exact_where_they_can_be(dtype):
    rng, power = np.random.default_rng(0), bp.jit(lambda x, p: x**p)
    x = np.exp(rng.normal(size=(3, 10_000)) * [[0.3], [3], [20]]).astype(dtype)
    p = rng.uniform(-65, 65, x.shape).astype(dtype)
    assert ulps_apart(power(x, p), x.astype(np.longdouble) ** p) <= 2
    pairs = [(n, k) for n in range(-300, 300) for k in range(54) if abs(n) ** k < 2 / np.finfo(dtype).eps]
    assert power(*np.array(pairs, dtype).T).tolist() == [n**k for n, k in pairs]


@pytest.mark.parametrize("dtype", DTYPES)
def test_reductions_and_products_pass_on_nan_and_infinity(dtype):
    x = np.ones((5, 19), dtype)
    x[0, 18], x[1, 0], x[2, 3], x[2, 7], x[3] = np.nan, np.inf, np.inf, -np.inf, -np.inf

    def f(x):
        reduced = [g(x, axis) for g in (np.sum, np.max, np.min) for axis in (0, 1, None)]
        return [*reduced, x @ x.T, x.T @ x, x @ x[4], x[:, 5] @ x]

    for native, eager in zip(bp.jit(f)(x), f(x)):
        assert_same(native, eager)


def test_a_long_float32_sum_does_not_drift():
    x = np.full(3_000_000, 0.1, np.float32)
    assert bp.jit(np.sum)(x) == pytest.approx(300_000, rel=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_large_products_agree(dtype):
    rng = np.random.default_rng(0)
    side = 330
    w, x = rng.normal(size=(side + 3, side)).astype(dtype), rng.normal(size=(side + 1, side)).astype(dtype)
    f = bp.grad(lambda w, x: np.tanh(x @ w.T / side).sum(), (0, 1))
    for native, eager in zip(bp.jit(f)(w, x), f(w, x)):
        assert_same(native, eager, slack=100)


@pytest.mark.parametrize("rows, terms, columns", [(1, 1500, 3), (7, 5001, 19), (40, 1025, 33)])
def test_a_long_product_is_summed_in_blocks_and_then_finished(rows, terms, columns):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(rows, terms)), rng.normal(size=(terms, columns))
    compiled = bp.jit(lambda a, b: np.tanh(a @ b / 50 + 1))
    for scale in (1, 2):  # The second call finds the first one's sums in memory.
        assert_same(compiled(scale * a, b), np.tanh(scale * a @ b / 50 + 1), slack=100)


def reshapes(seed):
    """A function that splits, merges and swaps axes between its products and sums, and its argument."""
    rng = np.random.default_rng(seed)
    factors = [*rng.choice([1, 2, 3, 5, 16], 3).tolist(), int(rng.choice([16, 17, 32, 48]))]

    def grouped(rng):
        cuts = sorted(rng.choice([1, 2, 3], rng.integers(4), replace=False))
        return [math.prod(part) for part in np.split(factors, cuts)]

    def f(x):
        rng = np.random.default_rng(seed)
        for _ in range(4):
            x = x.reshape(grouped(rng))
            axis, kind = _axis(x, rng), rng.integers(4)
            if kind == 0:
                x = x - np.sin(x).mean(axis, keepdims=True)
            elif kind == 1 and x.shape[-1] < 100:
                x = x @ (rng.normal(size=(x.shape[-1],) * 2) / 8).astype(x.dtype)
            else:
                x = np.sin(x).swapaxes(axis, _axis(x, rng))
        return (x * x.reshape(-1)[::-1].reshape(x.shape)).sum()

    return f, rng.normal(size=grouped(rng)).astype(DTYPES[seed % 2])


@pytest.mark.parametrize("seed", range(12))
def test_reshapes_that_are_only_index_arithmetic_agree(seed):
    f, x = reshapes(seed)
    graph = trace(lambda x: [bp.grad(f)(x)], [x])  # `jit` would refuse the random choices.
    assert_same(bp.jit(lambda x: run(graph, [x])[0])(x), bp.grad(f)(x), slack=1000)


# Each operation takes an array of any shape, a second array, and a source of random choices.
def _axis(x, rng):
    return int(rng.integers(x.ndim))


def _like(y, shape):
    return y.ravel()[np.arange(math.prod(shape)).reshape(shape) % y.size]


OPERATIONS = [
    lambda x, y, rng: np.tanh(x) * x,
    lambda x, y, rng: x.sigmoid() - x.softplus() + x.relu(),
    lambda x, y, rng: np.log(1 + x * x) / np.sqrt(2 + np.sin(x)),
    lambda x, y, rng: np.where(x > 0.123, np.sqrt(x), np.exp(np.minimum(x, 1))),
    lambda x, y, rng: x + _like(y, x.shape[_axis(x, rng) :]),
    lambda x, y, rng: x * _like(y, (*x.shape[:-1], 1)),
    lambda x, y, rng: x.sum(_axis(x, rng), keepdims=bool(rng.integers(2))),
    lambda x, y, rng: x - x.mean(_axis(x, rng), keepdims=True) / 2,
    lambda x, y, rng: x + x.max(_axis(x, rng), keepdims=True) * x.min(),
    lambda x, y, rng: x.softmax(_axis(x, rng)) + x.log_softmax(_axis(x, rng)),
    lambda x, y, rng: x @ _like(y, (x.shape[-1], int(rng.integers(1, 40)))) / x.shape[-1],
    lambda x, y, rng: _like(y, (int(rng.integers(1, 40)), x.shape[max(x.ndim - 2, 0)])) @ x / 8,
    lambda x, y, rng: x @ _like(y, x.shape[-1:]),
    lambda x, y, rng: x @ x.mT / x.shape[-1] if x.ndim > 1 else x @ x,
    lambda x, y, rng: x.transpose(rng.permutation(x.ndim).tolist()),
    lambda x, y, rng: x.reshape(-1, x.shape[0]),
    lambda x, y, rng: x[..., len(x.T) // 2 :: int(rng.integers(1, 4))],
    lambda x, y, rng: x[-1] * x[::-1],
    lambda x, y, rng: x[rng.integers(len(x), size=5)],
    lambda x, y, rng: x[None] if x.ndim < 3 else x[:, 0],
    lambda x, y, rng: np.concatenate([x, np.cos(x), x], _axis(x, rng)),
    lambda x, y, rng: np.stack([x, 2 * x], -1) if x.ndim < 3 else x,
    lambda x, y, rng: x + array_ops.broadcast_to(y.sum(), shape=x.shape) / y.size,
]


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([1, 2, 3, 5, 8, 13, 17, 32]), min_size=1, max_size=3),
    st.lists(st.integers(0, len(OPERATIONS) - 1), min_size=1, max_size=5),
    st.sampled_from(DTYPES),
    st.integers(0, 1000),
)
def test_random_graphs_and_their_gradients_agree(shape, operations, dtype, seed):
    check_random_graph(shape, operations, dtype, seed)


def check_random_graph(shape, operations, dtype, seed):
    def forward(x, y):
        rng = np.random.default_rng(seed)
        for operation in operations:
            x = OPERATIONS[operation](x if x.ndim else x[None], y, rng)
        return x

    def both(x, y):
        return forward(x, y), *bp.grad(lambda x, y: np.sin(forward(x, y)).sum(), (0, 1))(x, y)

    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=shape).astype(dtype), rng.normal(size=(7, 11)).astype(dtype)
    constants = [Value(array, requires_grad=False) for array in (x, y)]
    for native, eager in zip(bp.jit(both)(x, y), both(*constants)):
        assert_same(native, eager.data, slack=1e4)


def test_empty_arrays_give_what_numpy_gives():
    def f(x):
        return x * 2, x.sum(0), x.sum(), x.T @ x, np.concatenate([x, np.ones((1, 3))])

    for native, eager in zip(bp.jit(f)(np.zeros((0, 3))), f(np.zeros((0, 3)))):
        assert_same(native, eager)


def test_mixed_dtypes_convert_as_in_numpy():
    def f(single, double, whole, flag):
        joined = np.concatenate([single, double])
        return (
            single * double,
            whole + 1,
            whole / 2,
            flag * single,
            flag.sum(),
            joined,
            single.astype(int),
            ~flag,
        )

    arguments = (
        np.float32([1.5, -2.7, 0]),
        np.array([0.1, 2, 3]),
        np.array([1, 2, -3]),
        np.array([1, 0, 1], bool),
    )
    for native, eager in zip(bp.jit(f)(*arguments), f(*arguments)):
        assert_same(native, eager)


def test_the_number_of_threads_changes_no_bit_of_the_result(monkeypatch):
    model = bp.nn.Sequential(bp.nn.Conv2d(3, 16, 3, padding=1), bp.nn.MaxPool2d(3, 2), bp.nn.Conv2d(16, 9, 3))
    x, answers = np.random.default_rng(0).normal(size=(13, 3, 31, 33)), []
    gradient = bp.grad(lambda x: np.tanh(model(x)).sum())
    for count in (1, 3):
        monkeypatch.setattr(threads, "usable_cores", lambda count=count: count)
        compiled = bp.jit(gradient)
        answers += [compiled(x).data for _ in range(3)]
    assert all((answer == answers[0]).all() for answer in answers)
    np.testing.assert_allclose(answers[0], gradient(x).data, atol=1e-12)
