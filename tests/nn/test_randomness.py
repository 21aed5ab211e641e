"""`rand`, `randn` and `randint` under every transform, and the masks of copied dropout layers."""

import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tinygrad_bp import Value, nn, optim


@pytest.fixture
def jit():
    pytest.importorskip("llvmlite")
    return bp.jit


def seeded(f, calls=3):
    """Each call's result, and a draw after it, which shows where the call left the sequence."""
    bp.manual_seed(0)
    return np.array([np.append(f(), bp.rand()) for _ in range(calls)])


def draws():
    return np.concatenate([bp.rand(3), bp.randn(2, 2).ravel(), bp.randint(-5, 10**9, 2), bp.randn()[None]])


def test_they_have_their_distributions():
    bp.manual_seed(0)
    n = 40_000
    assert_allclose(np.histogram(bp.rand(n), 4, (0, 1))[0] / n, 0.25, atol=0.01)
    assert_allclose(np.bincount(bp.randint(-2, 3, n) + 2) / n, [0.2] * 5, atol=0.01)
    z = bp.randn(2, n)
    assert_allclose([np.mean(z**k) for k in (1, 2, 3, 4)], [0, 1, 0, 3], atol=0.1)
    assert abs(np.corrcoef(z)[0, 1]) < 0.02 and abs(np.corrcoef(z[0, 1:], z[0, :-1])[0, 1]) < 0.02


def test_a_shape_is_integers_or_a_tuple():
    assert bp.rand(2, 3).shape == bp.randn((2, 3)).shape == bp.randint(0, 2, [2, 3]).shape == (2, 3)
    assert isinstance(bp.randn(), float) and bp.randint(4, 5, ()) == 4 and bp.rand(0, 3).shape == (0, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bp.rand(2.5), "rand needs a shape"),
        (lambda: bp.randn(np.ones(3)), "such as x.shape"),
        (lambda: bp.randint(0, 2, -1), "randint needs a shape"),
        (lambda: bp.randint(3, 3, 1), "high above low"),
        (lambda: bp.randint(0, 2**60, 1), "at most"),
        (lambda: bp.randint(0.5, 3, 1), "integers for low and high"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_seed_repeats_them_and_each_call_is_fresh():
    first = seeded(draws)
    assert_array_equal(first, seeded(draws))
    assert len(np.unique(first)) == first.size
    bp.manual_seed(1)
    assert not np.isin(draws(), first).any()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_unseeded_processes_differ_even_if_forked():
    code = "import os, tinygrad_bp as bp\nbp.rand()\nif os.fork(): os.wait()\nprint(bp.rand(), flush=True)"
    runs = [subprocess.check_output([sys.executable, "-c", code]) for _ in range(2)]
    assert len(set(b"".join(runs).split())) == 4


def test_compiled_code_draws_the_same_numbers(jit):
    compiled = jit(draws)
    for _ in range(2):
        assert_allclose(seeded(compiled), seeded(draws), rtol=1e-12)


def test_each_step_of_a_scan_draws_afresh(jit):
    def walk():
        return bp.scan(lambda x, _: (x + bp.randn(2), x), np.zeros(2), None, length=5)[1]

    assert_allclose(seeded(jit(walk)), seeded(walk), rtol=1e-12)


def test_the_gradient_of_a_compiled_call_uses_that_calls_numbers(jit):
    w = Value(np.ones(3))
    noisy = jit(lambda: w * bp.randn(3))
    first, _ = noisy(), noisy()
    first.sum().backward()
    assert_allclose(w.grad, first.data)


def test_a_call_that_is_rerun_for_a_nan_draws_once(jit):
    def slope():
        return bp.grad(lambda x: np.where(x > 0, np.sqrt(x), 0).sum())(bp.randn(8))

    with np.errstate(invalid="ignore"):
        assert_allclose(seeded(jit(slope)), seeded(slope), rtol=1e-12)


def test_random_integers_index_in_compiled_code(jit):
    table = np.arange(10.0) ** 2
    constant = Value(table, requires_grad=False)

    def pick(table):
        return table[bp.randint(0, 10, 4)] + constant[bp.randint(0, 10, ())].data

    compiled = jit(pick)
    assert_array_equal(seeded(lambda: compiled(table)), seeded(lambda: pick(table)))
    with pytest.raises(bp.TraceError, match=r"Value\(array, requires_grad=False\)\[index\]"):
        jit(lambda: table[bp.randint(0, 10, 4)])()


def test_float32_stays_float32(jit):
    layer = nn.Linear(2, 2).astype(np.float32)

    def forward(x):
        return layer(x + bp.rand(*x.shape)) * bp.randn(2) + bp.randint(0, 3, 2) + bp.randn()

    x = np.ones((3, 2), np.float32)
    assert forward(x).dtype == jit(forward)(x).dtype == np.float32


def test_threads_never_draw_the_same_numbers(jit):
    functions = [lambda: bp.rand(50), jit(lambda: bp.rand(50)), jit(lambda: bp.rand(5, 10).ravel())]
    with ThreadPoolExecutor(4) as pool:
        numbers = np.array(list(pool.map(lambda i: functions[i % 3](), range(900))))
    assert len(np.unique(numbers)) == numbers.size


def test_threads_that_take_turns_at_a_compiled_function_draw_as_they_do_eagerly(jit):
    def in_turns(f):
        with ThreadPoolExecutor(1) as pool:
            return seeded(lambda: [f(), pool.submit(f).result()])

    assert_allclose(in_turns(jit(draws)), in_turns(draws), rtol=1e-12)


def test_what_cannot_draw_says_so(jit, tmp_path):
    with pytest.raises(bp.TraceError, match=r"draws random numbers.*pass them as an argument"):
        bp.vmap(lambda x: x + bp.randn())(np.zeros(3))
    with pytest.raises(bp.TraceError, match=r"bp\.randn"):
        jit(lambda x: x + np.random.randn())(1.0)
    with pytest.raises(bp.TraceError, match="calls manual_seed"):
        jit(lambda: bp.manual_seed(0) or bp.rand())()
    with pytest.raises(bp.TraceError, match="draws random numbers"):
        bp.export(Noisy(), tmp_path / "net.py")
    with pytest.raises(ValueError, match="same outputs from the same weights"):
        model = Noisy()
        bp.fit(model, np.eye(2), np.ones(2), optimizer=optim.LevenbergMarquardt(model.parameters()))


class Noisy(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(2, 1)

    def forward(self, x):
        y = self.layer(x + 0.3 * bp.randn(x.shape))
        return y + 0.1 * np.where(y > 0, np.sqrt(y), 0)  # Its NaNs make a compiled step run again.


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("rows", "held_out", "options"),
    [
        (70, 20, {"batch_size": 4, "epochs": 2000, "patience": 5}),
        (70, 5000, {"batch_size": 4, "epochs": 2000, "patience": 3}),
        (17_000, 20, {"batch_size": 5000, "epochs": 3, "goal": 0, "compile": True}),
    ],
)
def test_a_compiled_fit_draws_what_an_eager_one_does(jit, rows, held_out, options):
    X = np.random.default_rng(0).normal(size=(rows + held_out, 2))
    y = X[:, 0] - X[:, 1]

    def run(**options):
        bp.manual_seed(0)
        model = Noisy()
        options |= {"optimizer": optim.SGD(model.parameters(), 0.02), "validation": (X[rows:], y[rows:])}
        history = bp.fit(model, X[:rows], y[:rows], progress=False, **options)
        return history, [*history.loss, *history.val_loss, *model.layer.weight.data[0], bp.rand()]

    history, compiled = run(**options)
    assert history.compiled and history.epochs < 2000
    assert_allclose(compiled, run(**options | {"compile": False})[1], rtol=1e-9)


def masks(*layers):
    return np.array([layer(np.ones(200)).data for layer in layers])


@pytest.mark.parametrize("rng", [None, 0])
def test_copies_of_a_dropout_have_masks_of_their_own(rng):
    bp.manual_seed(0)
    first = nn.Dropout(0.5, rng=rng)
    three = [copy.deepcopy(first) for _ in range(3)]
    assert abs(nn.Sequential(*three)(np.ones(20_000)).data.mean() - 1) < 0.1
    alike = np.corrcoef(masks(first, *three, *copy.deepcopy(three)))
    assert abs(alike - np.eye(7)).max() < 0.3


def test_copies_repeat_under_a_seed_and_use_up_no_random_numbers():
    layer = nn.Dropout()
    assert_array_equal(*(seeded(lambda: masks(copy.deepcopy(layer))) for _ in range(2)))
    assert_array_equal(*(masks(copy.deepcopy(nn.Dropout(rng=0))) for _ in range(2)))
    bp.manual_seed(0)
    weight = nn.Linear(2, 2).weight.data
    bp.manual_seed(0)
    copy.deepcopy(layer)
    assert_array_equal(nn.Linear(2, 2).weight.data, weight)


def test_a_saved_or_pickled_copy_goes_on_with_the_same_masks(tmp_path):
    layer = copy.deepcopy(nn.Dropout())
    masks(layer)
    bp.save(layer, tmp_path / "layer.npz")
    pickled, loaded, original = masks(
        pickle.loads(pickle.dumps(layer)), bp.load(tmp_path / "layer.npz").train(), layer
    )
    assert_array_equal(pickled, original)
    assert_array_equal(loaded, original)
