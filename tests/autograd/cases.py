"""A random call for every NumPy function that works on Values.

`CASES[function](pick)` gives the arguments, and optionally a dict of keywords last. Each `Variable`
among them is an array to differentiate by.
"""

import importlib.util

import numpy as np

import tinygrad_bp as bp
from tinygrad_bp.autograd.base.trees import flatten, unflatten


class Variable:
    def __init__(self, array):
        self.array = np.asarray(array)


class Pick:
    """Random choices. `structure` picks shapes and options; `seed` picks the numbers alone."""

    def __init__(self, structure, seed):
        self.one, self.int, self.sample = structure.choice, structure.randint, structure.sample
        self.numbers = np.random.default_rng(seed)

    def shape(self, least=0, most=3, empty=True):
        return tuple(self.one([2, 3, 1, 4, 2, 3, 0][: 6 + empty]) for _ in range(self.int(least, most)))

    def array(self, shape=None, low=-2, high=2):
        return Variable(self.numbers.uniform(low, high, self.shape() if shape is None else shape))

    def narrower(self, shape):
        """A shape that broadcasts to `shape`."""
        return tuple(self.one([n, n, 1]) for n in shape[self.one([0, self.int(0, len(shape))]) :])

    def broadcast(self, count, low=-2, high=2):
        shape = self.shape()
        arrays = [self.array(self.narrower(shape), low, high) for _ in range(count)]
        if count > 1 and (kind := self.one([None, None, "array", "number"])):
            i = self.int(0, count - 1)
            arrays[i] = np.full(arrays[i].array.shape, 0.75, np.float32) if kind == "array" else 0.75
        return arrays

    def axis(self, ndim):
        return self.int(-ndim, ndim - 1)

    def axes(self, ndim):
        several = tuple(self.sample(range(ndim), self.int(0, ndim)))
        return self.one([None, several, self.axis(ndim) if ndim else None])

    def with_axis(self, least=1, empty=True):
        shape = self.shape(least, empty=empty)
        return self.array(shape), self.axis(len(shape))

    def flag(self):
        return self.one([False, True])

    def matrices(self, batch=None, n=None):
        """Far from singular, and with a lower and an upper triangle that are each positive definite."""
        n = self.one([2, 3, 1, 0]) if n is None else n
        batch = self.shape(0, 2) if batch is None else batch
        return Variable(self.array((*batch, n, n), -0.6, 0.6).array + 2 * np.eye(n))


CASES = {}


NEWER_OR_RETIRING = {"unstack", "cumulative_sum", "cumulative_prod", "matvec", "vecmat", "fix"}
NOT_IN_THIS_NUMPY = {name for name in NEWER_OR_RETIRING if not hasattr(np, name)}


def case(names, build, module=np):
    CASES.update({getattr(module, name): build for name in names.split() if name not in NOT_IN_THIS_NUMPY})


def call_of(function, pick):
    """`(f, arrays)`, where `f(*arrays)` is a list of the call's results."""
    arguments = list(CASES[function](pick))
    keywords = arguments.pop() if isinstance(arguments[-1], dict) else {}
    leaves, structure = flatten((arguments, keywords))

    def f(*arrays):
        arrays = iter(arrays)
        args, kwargs = unflatten([next(arrays) if type(x) is Variable else x for x in leaves], structure)
        result = function(*args, **kwargs)
        return list(result) if isinstance(result, list | tuple) else [result]

    return f, [x.array for x in leaves if type(x) is Variable]


def plain(x):
    return x.data if isinstance(x, bp.Value) else x


# Elementwise

case(
    "negative positive conjugate real exp exp2 expm1 sin cos arctan sinh cosh tanh arcsinh square absolute "
    "fabs sign floor ceil trunc fix rint deg2rad rad2deg radians degrees isnan isinf isfinite signbit "
    "isposinf isneginf logical_not copy nan_to_num",
    lambda p: [p.array()],
)
case("log log2 log10 log1p sqrt cbrt reciprocal", lambda p: [p.array(None, 0.2, 3)])
case("arcsin arccos arctanh tan", lambda p: [p.array(None, -0.9, 0.9)])
case("arccosh", lambda p: [p.array(None, 1.1, 3)])
case(
    "add subtract multiply maximum minimum fmax fmin arctan2 hypot logaddexp copysign heaviside less "
    "less_equal greater greater_equal equal not_equal logical_and logical_or logical_xor",
    lambda p: p.broadcast(2),
)
case("divide power float_power", lambda p: p.broadcast(2, 0.3, 2))
case("remainder fmod floor_divide divmod", lambda p: [p.array(p.shape(0, 1)), p.array((), 0.3, 1)])
case("round around", lambda p: [p.array(), p.int(0, 1)])
case("clip", lambda p: p.one([p.broadcast(3), [p.array(), None, 0.5], [p.array(), -0.5, None]]))
case("where", lambda p: p.one([[(a := p.broadcast(2)) and p.flag(), *a], [p.array(p.shape(1))]]))
case(
    "select", lambda p: [[np.arange(3) > 1, np.arange(3) > 0], [p.array((2, 3)), p.array(())], p.array((3,))]
)
case("polyval", lambda p: [p.array((p.int(1, 3),)), p.array()])
case("interp", lambda p: [p.array(), Variable(np.sort(p.array((n := p.int(1, 4),)).array)), p.array((n,))])
case("sinc i0", lambda p: [p.array()])
case("astype", lambda p: [p.array(p.shape(1)), np.float64])


HAS_SCIPY = importlib.util.find_spec("scipy") is not None
if HAS_SCIPY:
    import scipy.special

    case("erf erfc expit ndtr log_ndtr i0 j0 j1", lambda p: [p.array(None, -4, 4)], scipy.special)
    case("gamma gammaln digamma", lambda p: [p.array(None, *p.one([(0.3, 4), (-1.8, -1.2)]))], scipy.special)
    case("logit", lambda p: [p.array(None, 0.1, 0.9)], scipy.special)
    case("xlogy betaln", lambda p: p.broadcast(2, 0.3, 2), scipy.special)


def on_masks(function):
    def masked(*arrays):
        # Comparisons give plain masks, except under a trace: that is when these are dispatched.
        return function(*(x > 0 for x in arrays))

    masked.__name__, masked.wrapped = function.__name__, function
    CASES[masked] = lambda p: p.broadcast(function.nin)


for _function in (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert):
    on_masks(_function)


# Along axes


def reduction(p, empty=True, **more):
    shape = p.shape(empty=empty)
    return p.array(shape), p.axes(len(shape)), {"keepdims": p.flag(), **more}


def extreme(p):
    return p.one([reduction(p, empty=False), reduction(p, initial=0.5)])


def average(p):
    x, axis = p.with_axis(empty=False)
    weights = p.one([None, p.array(x.array.shape, 1, 2), p.array((x.array.shape[axis],), 1, 2)])
    return x, axis, weights, {"keepdims": p.flag()}


def trapezoid(p):
    y, axis = p.with_axis()
    x = p.one([None, p.array(y.array.shape), p.array((y.array.shape[axis],))])
    return y, x, p.array(()), axis


def along_one_axis(p, empty=True):
    return p.one([p.with_axis(empty=empty), (p.array(p.shape(empty=empty)), None)])


def gradient(p):
    f = p.array(tuple(p.int(3, 4) for _ in range(p.int(1, 2))))
    shape, axis = f.array.shape, p.axis(f.array.ndim)
    places = [Variable(np.cumsum(p.array((n,), 0.5, 1).array)) for n in shape]
    spacings, axis = p.one(
        [([], None), ([p.array((), 0.5, 1)], None), (places, None), ([places[axis]], axis)]
    )
    return f, *spacings, {"axis": axis, "edge_order": p.int(1, 2)}


def linspace(p):
    start, stop = p.array(shape := p.shape(0, 2)), p.one([3.0, p.array(p.narrower(shape))])
    num = p.int(0, 4)
    return start, stop, num, p.flag(), num > 1 and p.flag(), {"axis": p.one([0, -1])}


case("gradient", gradient)
case("linspace", linspace)
case("convolve", lambda p: [*(p.array((p.int(1, 11),)) for _ in "av"), p.one(["full", "same", "valid"])])
case("sum mean prod nansum nanmean any all count_nonzero", reduction)
case("var std", lambda p: reduction(p, ddof=p.one([0, 0, 0.5])))
case("max amax min amin", extreme)
case("ptp median", lambda p: reduction(p, empty=False))
case("average", average)
case("trapezoid", trapezoid)
case("cumsum cumprod sort argsort", along_one_axis)
case("argmax argmin nanargmax nanargmin", lambda p: along_one_axis(p, empty=False))
case(
    "diff",
    lambda p: [
        (pair := p.with_axis())[0],
        p.int(0, 3),
        pair[1],
        p.one([{}, {"prepend": p.array(())}, {"append": p.array(pair[0].array.shape)}]),
    ],
)

# Shapes


def joined(p):
    shape = list(p.shape(1))
    axis, parts = p.axis(len(shape)), []
    for _ in range(p.int(1, 3)):
        shape[axis] = p.int(0, 2)
        parts.append(p.array(tuple(shape)))
    return [np.ones(shape, np.float32), *parts][p.int(0, 1) :], p.one([axis, axis, None])


def alike(p, most=3):
    shape = p.shape(0, most)
    return [p.array(shape) for _ in range(p.int(1, 3))]


def two_axes(p):
    shape = p.shape(2)
    first, second = p.sample(range(len(shape)), 2)
    return p.array(shape), first, second - len(shape)


def take_along_axis(p):
    x, axis = p.with_axis(empty=False)
    shape = list(x.array.shape)
    length, shape[axis] = shape[axis], 5
    return x, np.arange(np.prod(shape)).reshape(shape) // 2 % length, axis


def pad(p):
    x = p.array(p.shape(1, empty=False))
    width = p.one([1, (0, 2), [[p.int(0, 5), p.int(0, 2)] for _ in x.array.shape]])
    filled = {"constant_values": p.one([3, (1.5, -2)])}
    return x, width, p.one([{}, filled, {"mode": p.one(["edge", "reflect", "symmetric", "wrap"])}])


case(
    "reshape", lambda p: [x := p.array(), p.one([x.array.shape[::-1], x.array.size]), {"order": p.one("CF")}]
)
case("ravel", lambda p: [p.array(), p.one("CF")])
case("transpose", lambda p: [x := p.array(), p.one([None, p.sample(range(n := x.array.ndim), n) or None])])
case("swapaxes moveaxis", two_axes)
case("matrix_transpose fliplr flipud", lambda p: [p.array(p.shape(2))])
case("expand_dims", lambda p: [p.array(), p.one([0, -1, (0, -1)])])
case("squeeze", lambda p: [p.array((1, *p.shape())), p.one([None, 0])])
case("atleast_1d atleast_2d atleast_3d", alike)
case("broadcast_to", lambda p: [p.array(p.narrower(shape := p.shape())), shape])
case("broadcast_arrays", lambda p: [p.array(p.narrower(shape := p.shape())), p.array(shape)])
case(
    "meshgrid",
    lambda p: [p.array((2,)), p.array((3,)), {"indexing": p.one(["xy", "ij"]), "sparse": p.flag()}],
)
case("concatenate", joined)
case("append", lambda p: [p.array((2, 3)), p.array((2, 3)), p.one([None, 0, -1])])
case("stack", lambda p: [parts := alike(p), p.axis(parts[0].array.ndim + 1)])
case("hstack vstack dstack", lambda p: [alike(p)])
case("column_stack", lambda p: [alike(p, 2)])
case("split", lambda p: [p.array((4, 2)), p.one([2, [1], [3, 1, 9]]), p.axis(2)])
case("array_split", lambda p: [(pair := p.with_axis())[0], p.one([3, [1, -1]]), pair[1]])
case("hsplit vsplit", lambda p: [p.array((4, 2, *p.shape(0, 1))), p.one([2, [1]])])
case(
    "take",
    lambda p: [(pair := along_one_axis(p, False))[0], p.one([0, [0, -1, 0], [[0], [-1]], []]), pair[1]],
)
case("take_along_axis", take_along_axis)
case("roll", lambda p: [(pair := along_one_axis(p))[0], p.int(-3, 3), pair[1]])
case("repeat", lambda p: [(pair := along_one_axis(p))[0], p.int(0, 2), pair[1]])
case("delete", lambda p: [(pair := along_one_axis(p, False))[0], p.one([0, [-1]]), pair[1]])
case("flip", lambda p: [x := p.array(), p.axes(x.array.ndim)])
case("tile resize", lambda p: [p.array(), p.one([2, (2, 1), (0,), (1, 2, 1, 2)])])
case("rot90 triu tril", lambda p: [p.array(p.shape(2)), p.int(-2, 2)])
case("diag diagflat", lambda p: [p.array(p.shape(1, 2)), p.int(-2, 2)])
case("diagonal trace", lambda p: [(three := two_axes(p))[0], p.int(-1, 1), *three[1:]])
case("pad", pad)
case("sliding_window_view", lambda p: [p.array((4, 3)), 2, p.axis(2)], np.lib.stride_tricks)

# Products


def matmul(p):
    batch, (n, k, m) = p.shape(0, 2), p.shape(3, 3)
    return p.array(p.one([(*p.narrower(batch), n, k), (k,)])), p.array(
        p.one([(*p.narrower(batch), k, m), (k,)])
    )


def einsum(p):
    length = dict(zip("ijkL", p.shape(4, 4)))
    terms = ["".join(p.one("ijkL") for _ in range(p.int(0, 3))) for _ in range(p.int(1, 3))]
    dots, batch = p.one(["", "..."]), p.shape(0, 2)
    arrays = []
    for term in terms:
        own = {letter: p.one([n, n, n, 1]) for letter, n in length.items()}
        arrays.append(p.array((p.narrower(batch) if dots else ()) + tuple(own[letter] for letter in term)))
    letters = sorted(set("".join(terms)))
    output = p.one(["", " -> " + "".join(p.sample(letters, p.int(0, len(letters)))) + dots])
    return ",".join(dots + term for term in terms) + output, *arrays


def tensordot(p):
    shared = p.shape(0, 2)
    left = p.shape(0, 1) + shared
    if p.flag():
        return p.array(left), p.array(shared + p.shape(0, 1)), len(shared)
    pairs = (tuple(range(-len(shared), 0)), tuple(range(len(shared)))[::-1])
    return p.array(left), p.array(shared[::-1] + p.shape(0, 1)), pairs


case("matmul", matmul)
case("dot", lambda p: p.one([matmul(p), (p.array(()), p.array())]))
case(
    "inner", lambda p: p.one([(p.array((*p.shape(0, 2), 3)), p.array((*p.shape(0, 2), 3))), (2.0, p.array())])
)
case("outer kron", lambda p: [p.array(p.shape(0, 2)), p.array(p.shape(0, 2))])
case("vdot", lambda p: [x := p.array(), p.array(x.array.shape)])
case("einsum", einsum)
case("tensordot", tensordot)
case("cross", lambda p: [p.array((*(shape := p.shape(0, 2)), 3)), p.array((*p.narrower(shape), 3))])
case(
    "cov",
    lambda p: [
        *[p.array(s) for s in [p.one([(3,), (3, 4)])] * p.int(1, 2)],
        {"rowvar": p.flag(), "bias": p.flag()},
    ],
)
for _ufunc in (np.add, np.subtract, np.multiply):
    case("outer", CASES[np.outer], _ufunc)

# Linear algebra


def norm(p):
    x, axis = p.with_axis(empty=False)
    matrix, *two = two_axes(p)
    calls = [(p.array(), None, None), (x, p.one([None, 1, 2, 3, 0.5, -1, np.inf, -np.inf]), axis)]
    if matrix.array.size:
        calls.append((matrix, p.one(["fro", "nuc", 2, -2, 1, -1, np.inf, -np.inf]), tuple(two)))
    return *p.one(calls), p.flag()


def solve(p):
    batch, n = p.shape(0, 2), p.one([2, 3, 1, 0])
    return p.matrices(p.narrower(batch), n), p.array(p.one([(n,), (*p.narrower(batch), n, p.int(1, 2))]))


def graded(p, m, n, batch=None):
    """Matrices whose singular values, and the eigenvalues of either triangle, are far apart and from 0."""
    batch = p.shape(0, 2) if batch is None else batch
    return Variable(p.array((*batch, m, n), 0.05, 0.2).array + np.eye(m, n) * (1 + np.arange(n)))


def svd(p):
    m, n = p.int(1, 4), p.int(1, 4)
    return graded(p, m, n), abs(m - n) < 2 and p.flag(), p.one([True, True, False]), m == n and p.flag()


def pinv(p):
    m, n = p.int(1, 4), p.int(1, 4)
    return graded(p, m, n), p.one([None, 0.6]), m == n and p.flag()


def lstsq(p):
    m, n = p.int(1, 4), p.int(1, 3)
    return graded(p, m, n, ()), p.array((m, *p.shape(0, 1, empty=False)))


case("eigh eigvalsh", lambda p: [graded(p, n := p.int(0, 3), n), p.one("LU")], np.linalg)
case("svd", svd, np.linalg)
case("svdvals", lambda p: [graded(p, p.int(0, 3), p.int(0, 3))], np.linalg)
case("pinv", pinv, np.linalg)
case("lstsq", lstsq, np.linalg)
case("norm", norm, np.linalg)
case("solve", solve, np.linalg)
case("inv det slogdet", lambda p: [p.matrices()], np.linalg)
case("cholesky", lambda p: [p.matrices(), {"upper": p.flag()}], np.linalg)
case("matrix_power", lambda p: [p.matrices(), p.int(-2, 3)], np.linalg)
case("multi_dot", lambda p: [[p.array((3,)), p.array((3, 2)), p.array((2, 4))]], np.linalg)
case("matrix_rank", lambda p: [p.matrices((), 3)], np.linalg)

# NumPy 2's spellings


def vecdot(p):
    shape, axis = p.shape(0, 2), p.one([0, -1])
    shapes = [(3, *rest) if axis == 0 else (*rest, 3) for rest in (shape, p.narrower(shape))]
    return *map(p.array, shapes), {"axis": axis}


def vector_norm(p):
    x, axis, options = reduction(p, empty=False, ord=p.one([2, 1, 3, np.inf]))
    return x, {"axis": axis, **options}


def matrix_norm(p):
    return graded(p, 3, 2), {"ord": p.one(["fro", "nuc", 1, 2, np.inf]), "keepdims": p.flag()}


def cumulative(p):
    x, axis = p.one([p.with_axis(), (p.array(p.shape(0, 1)), None)])
    return x, {"axis": axis, "include_initial": p.flag()}


case("unstack", lambda p: [(pair := p.with_axis(empty=False))[0], {"axis": pair[1]}])
case("cumulative_sum cumulative_prod", cumulative)
case(
    "vecdot", lambda p: p.one([vecdot(p), [p.array((3, 2)), p.array((3, 1)), {"axis": 0, "keepdims": True}]])
)
case("matvec", lambda p: [p.array((*(batch := p.shape(0, 2)), 2, 3)), p.array((*p.narrower(batch), 3))])
case("vecmat", lambda p: [p.array((*(batch := p.shape(0, 2)), 2)), p.array((*p.narrower(batch), 2, 3))])
case("vecdot", vecdot, np.linalg)
case("matmul", matmul, np.linalg)
case("outer", lambda p: [p.array(p.shape(1, 1)), p.array(p.shape(1, 1))], np.linalg)
case("cross", lambda p: [p.array((3, 3)), p.array((3, 3)), {"axis": p.axis(2)}], np.linalg)
case("tensordot", lambda p: [*(call := tensordot(p))[:2], {"axes": call[2]}], np.linalg)
case("trace diagonal", lambda p: [p.array(p.shape(2)), {"offset": p.int(-1, 1)}], np.linalg)
case("matrix_transpose", CASES[np.matrix_transpose], np.linalg)
case("vector_norm", vector_norm, np.linalg)
case("matrix_norm", matrix_norm, np.linalg)

# No derivative

case("shape ndim size result_type iscomplexobj isrealobj zeros_like ones_like", lambda p: [p.array()])
case("empty_like", lambda p: [p.array((0, 2))])
case("full_like", lambda p: [p.array(), p.one([2.5, p.array(())])])
case("nonzero flatnonzero argwhere array2string array_str", lambda p: [Variable(p.array((5,)).array.round())])
case("argpartition", lambda p: [p.array((4,)), 2])
case("searchsorted", lambda p: [np.array([-1.0, 0, 1]), p.array()])
case("digitize isin", lambda p: [Variable(p.array().array.round()), [-1.0, 0.0, 1.0]])
case("isclose allclose", lambda p: [*p.broadcast(2), {"atol": 1}])
case("array_equal", lambda p: [Variable(p.array(()).array > 0), 1.0])
