"""`scan` must be the Python loop: eagerly, mapped and compiled, and inside any derivative."""

import random
from importlib.util import find_spec

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_bp as bp
from tinygrad_bp import Value, nn, optim
from tinygrad_bp.compiler.primitives import is_primitive
from tinygrad_bp.graph.simplify import simplified
from tinygrad_bp.graph.trace import trace

RNG = np.random.default_rng(0)


def as_one_row(f):
    """`f` through a trace and the interpreter, which needs no compiler."""
    return lambda x: bp.vmap(f)(np.asarray(x)[None])[0]


@pytest.fixture(params=["eager", "traced", "compiled"])
def run(request):
    if request.param == "compiled":
        pytest.importorskip("llvmlite")
    return {"eager": lambda f: f, "traced": as_one_row, "compiled": bp.jit}[request.param]


def test_compound_interest_and_its_derivatives(run):
    def wealth(rate):
        return bp.scan(lambda money, _: (money * (1 + rate), None), 1, None, length=30)[0]

    assert run(wealth)(0.05) == pytest.approx(1.05**30)
    assert run(bp.grad(wealth))(0.05) == pytest.approx(30 * 1.05**29)
    assert run(bp.grad(bp.grad(wealth)))(0.05) == pytest.approx(30 * 29 * 1.05**28)


def test_carries_inputs_and_results_may_be_trees_and_integers(run):
    table = RNG.normal(size=(4, 2))

    def f(x):
        def step(carry, row):
            picked = Value(table)[row["i"]] * row["x"]
            new = {"count": carry["count"] + 1, "pair": (carry["pair"][1], carry["pair"][0] + picked)}
            return new, (carry["count"], [picked[0], row["x"]])

        start = {"count": 0, "pair": (np.zeros(2), np.ones(2))}
        end, (counts, rows) = bp.scan(step, start, {"x": x, "i": [3, 0, 3]})
        assert counts.dtype.kind == "i"
        return np.concatenate([*end["pair"], counts, rows.ravel()]).data

    x = np.array([2.0, 3.0, 5.0])
    picks = table[[3, 0, 3]] * x[:, None]
    assert_allclose(
        run(f)(x), [*(1 + picks[1]), *(picks[0] + picks[2]), 0, 1, 2, *np.c_[picks[:, 0], x].flat]
    )


def plain_scan(f, carry, xs):
    ys = []
    for x in xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, np.stack(ys)


def plain_vmap(f):
    return lambda xs: np.stack([f(x) for x in xs])


def random_program(seed, scan, vmap):
    """A function from three numbers to three, of nested transforms."""
    pick, rng = random.Random(seed), np.random.default_rng(seed)

    def make(depth):
        m, v = rng.normal(size=(3, 3)) / 2, rng.normal(size=3)
        if not depth:
            return pick.choice(
                [
                    lambda x: np.tanh(m @ x + v),
                    lambda x: np.sin(x) * x[::-1] / 2,
                    lambda x: bp.softmax(x * v) + x[0] / 3,
                    lambda x: np.where(x > 0, np.log1p(x * x), v * x),
                ]
            )
        f = make(depth - 1)

        def scanned(x):
            end, ys = scan(lambda h, row: (f(h * row + x) / 2, h * x), x, m + x[1])
            return end + ys[1:].mean(0)

        return pick.choice(
            [
                scanned,
                scanned,
                lambda x: vmap(lambda row: f(row * x))(m + x).mean(0),
                lambda x: bp.grad(lambda z: (f(z) * x).sum())(x),
                lambda x: bp.jacobian(f)(x) @ v,
                lambda x: bp.hessian(lambda z: f(z) @ v)(x)[0],
                lambda x: bp.jvp(f, x, x * v)[1],
            ]
        )

    return make(3), rng.normal(size=3)


@pytest.mark.parametrize("seed", range(24))
def test_random_nestings_agree_with_plain_loops(seed):
    plain, x = random_program(seed, plain_scan, plain_vmap)
    f, expected = random_program(seed, bp.scan, bp.vmap)[0], plain(x)
    for run in (f, as_one_row(f), *([bp.jit(f)] if find_spec("llvmlite") else [])):
        assert_allclose(run(x), expected, 1e-8, 1e-11)


def test_the_traced_graph_does_not_grow_with_the_length():
    def steps(length):
        f = bp.grad(lambda xs: bp.scan(lambda h, x: (np.tanh(h + x), h), np.zeros(3), xs)[1].sum())
        return len(trace(lambda xs: [f(xs)], [np.zeros((length, 3))]).steps)

    assert steps(5) == steps(100_000)


def test_the_backward_pass_does_not_compute_a_steps_product_again():
    def loss(w, xs):
        return bp.scan(lambda h, x: (np.tanh(h @ w + x), None), np.ones((2, 3)), xs)[0].sum()

    graph = simplified(trace(lambda *a: [bp.grad(loss)(*a)], [np.eye(3), np.ones((5, 2, 3))]), is_primitive)
    bodies = [node.options["body"] for node in graph.steps if node.is_loop]
    assert [sum(node.op.name == "@" for node in body.steps) for body in bodies] == [1, 2]


def test_a_graph_through_a_scan_can_be_drawn_and_diagnosed():
    with np.errstate(invalid="ignore"):
        y = bp.vmap(lambda x: bp.scan(lambda h, _: (np.log(h), None), x, None, 3)[0])(
            Value([2.0, 30.0])
        ).sum()
    assert [finding.op for finding in bp.diagnose(y)] == ["log"]
    assert "log" in bp.draw(y).source


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_branch_not_taken_gives_no_nan(run):
    def f(xs):
        return bp.scan(lambda total, x: (total + np.where(x > 0, np.sqrt(x), 0), None), 0.0, xs)[0]

    assert run(bp.grad(f))(np.array([-4.0, 0.0, 4.0])).tolist() == [0, 0, 0.25]


def test_an_index_is_checked_at_every_step(run):
    with pytest.raises(IndexError, match="out of bounds"):
        run(lambda x: bp.scan(lambda i, _: (i + 1, x[i]), 0, None, 4)[1])(np.ones(3))


def test_no_steps_give_the_start_and_empty_results(run):
    assert run(lambda xs: bp.scan(lambda c, x: (c + x, c), np.ones(2), xs)[1])(np.zeros((0, 2))).shape == (
        0,
        2,
    )


@pytest.mark.parametrize("zero_grad", ["before", "after", "never"])
def test_a_training_step_in_a_compiled_scan_is_the_training_loop(zero_grad):
    pytest.importorskip("llvmlite")
    xs, outcomes = RNG.normal(size=(6, 4, 2)), []
    for wrap in (lambda f: f, bp.jit):
        model = nn.Sequential(nn.Linear(2, 3, rng=0), nn.Dropout(0.3, rng=0), nn.Linear(3, 1, rng=0))
        optimizer = optim.Adam(model.parameters(), 0.1)

        def step(_, x, model=model, optimizer=optimizer):
            if zero_grad == "before":
                optimizer.zero_grad()
            loss = nn.mse_loss(model(x), x[:, 0])
            loss.backward()
            optimizer.step()
            if zero_grad == "after":
                optimizer.zero_grad()
            return None, loss

        epoch = wrap(lambda xs, step=step: bp.scan(step, None, xs)[1].data)
        outcomes.append([epoch(xs), epoch(xs), *model.state_dict().values()])
    for got, expected in zip(*outcomes):
        assert_allclose(got, expected, 1e-9)


class Recurrent(nn.Module):
    def __init__(self):
        self.inward, self.around, self.out = (
            nn.Linear(2, 5, rng=0),
            nn.Linear(5, 5, rng=1),
            nn.Linear(5, 1, rng=2),
        )

    def forward(self, x):
        def step(h, x):
            h = np.tanh(self.inward(x) + self.around(h))
            return h, h

        last, every = bp.scan(step, np.zeros((len(x), 5)), x.swapaxes(0, 1))
        return self.out(last + every.mean(0))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_recurrent_network_trains_alike_on_both_paths(dtype):
    pytest.importorskip("llvmlite")
    x, models = RNG.normal(size=(21, 7, 2)), [Recurrent().astype(dtype) for _ in range(2)]
    for model, compile in zip(models, (False, True)):
        bp.fit(
            model,
            x,
            x[:, 0, 0],
            optim.SGD(model.parameters(), 0.1),
            epochs=3,
            batch_size=8,
            rng=0,
            compile=compile,
        )
    for got, expected in zip(*(model.state_dict().values() for model in models)):
        assert_allclose(got, expected, 0, 100 * np.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize(
    ("f", "init", "words"),
    [
        (
            lambda c, x: ({"h": c["h"] + np.ones(2)}, x),
            {"h": 0.0},
            r"test_scan.py:\d+, carry\['h'\] .*\(\).*\(2,\)",
        ),
        (lambda c, x: ((c, c), x), 0.0, "carry goes in as"),
        (lambda c, x: c + x, 0.0, r"pair \(carry, y\)"),
    ],
)
def test_a_carry_that_changes_its_structure_is_named(run, f, init, words):
    with pytest.raises((ValueError, TypeError), match=words):
        run(lambda xs: bp.scan(f, init, xs)[1])(np.ones(3))


@pytest.mark.parametrize(
    ("xs", "length", "words"),
    [
        (([1, 2], [1, 2, 3]), None, r"test_scan.py:\d+.*xs\[0\] has 2, xs\[1\] has 3"),
        ([1, 2], 3, "xs has 2, length= has 3"),
        (None, None, "length="),
        (5, None, "xs=None"),
        (None, -1, "whole number"),
    ],
)
def test_bad_lengths_are_named(xs, length, words):
    with pytest.raises(ValueError, match=words):
        bp.scan(lambda c, x: (c, None), 0.0, xs, length)


def test_numpy_noise_in_a_traced_body_is_refused():
    def walk(x):
        rng = np.random.default_rng(0)
        return bp.scan(lambda c, _: (c + rng.normal(), None), x, None, 5)[0]

    with pytest.raises(bp.TraceError, match="random"):
        as_one_row(walk)(0.0)
