"""The row-by-row Jacobian, against central differences."""

import math

import numpy as np
import pytest

from tinygrad_bp import Op, Value, nn, scan
from tinygrad_bp.graph.rows import jacobian as row_jacobian
from tinygrad_bp.graph.trace import trace
from tinygrad_bp.optim.jacobian import Jacobian

cube = Op("cube", lambda x: x**3, lambda g, y, x: g * 3 * x**2)
# It mixes rows, though its author left it declared as elementwise.
centre = Op("centre", lambda x: x - x.mean(0), lambda g, y, x: g - g.mean(0))

# These work on real arrays alone, as calls to other libraries do.
wave = Op("wave", np.vectorize(math.sin), lambda g, y, x: g * np.vectorize(math.cos)(x))
flip = Op("flip", lambda x: np.asarray(x)[::-1], lambda g, y, x: np.asarray(g)[::-1])
both = Op("both", lambda a, b: a * b * b, lambda g, y, a, b: g * b * b, lambda g, y, a, b: 2 * g * a * b)

# x is (rows, 3), w is (3, 3), b is (3,).
INDEPENDENT = {
    "product": lambda x, w, b: np.tanh(x @ w + b),
    "transposed weights": lambda x, w, b: np.tanh(x @ w.T) @ b,
    "shared weights": lambda x, w, b: np.tanh(np.tanh(x @ w) @ w + b) * b,
    "derived weights": lambda x, w, b: x @ (w @ w) / np.exp(b) + (b * b).sum(),
    "picked parameters": lambda x, w, b: b[0] * np.exp(-w[1, 2] * x[:, 0]) + b[0],
    "repeated pick": lambda x, w, b: x * b[[0, 0, 2]],
    "columns": lambda x, w, b: (x @ w)[:, 0] * (x * b)[..., 2] + (x @ w)[:, [1, 1]].sum(1),
    "joined columns": lambda x, w, b: np.concatenate([x, np.tanh(x @ w), x * b], 1).mean(1),
    "softmax": lambda x, w, b: (x @ w + b).softmax(1) * (x * b).max(1, keepdims=True),
    "sequences": lambda x, w, b: np.tanh(np.stack([x, x * b], 1) @ w + b).reshape(len(x), 6) ** 2,
    "embedding": lambda x, w, b: w[np.arange(len(x)) % 3] * x + b[None],
    "broadcast": lambda x, w, b: np.broadcast_to(b, x.shape) ** 2 * x,
    "user's op": lambda x, w, b: cube(x @ w + b),
    "user's op on arrays alone": lambda x, w, b: wave(x @ w) * wave(b),
    "user's op of two": lambda x, w, b: np.tanh(both(x @ w, b)),
    "user's op on parameters": lambda x, w, b: x @ centre(w) + b,
    "einsum": lambda x, w, b: np.einsum("ij,jk,k->ik", x, w, b),
    "rolled columns": lambda x, w, b: np.roll(x @ w, 1, 1) * np.pad(x * b, ((0, 0), (1, 0)))[:, :3],
    "columns first": lambda x, w, b: np.tanh(w @ x.T + b[:, None]).T * x,
    "labels": lambda x, w, b: (x @ w + b).softmax()[np.arange(len(x)), np.arange(len(x)) % 3],
    "batch norm": lambda x, w, b: (x @ w - (x @ w).mean(0)) ** 2 + b,
    "centred data": lambda x, w, b: (x - x.mean(0)) @ w + b,
    "penalty joined on": lambda x, w, b: np.concatenate([(x @ w).T.ravel(), np.ones(2), 0.1 * b]),
    "branch not taken": lambda x, w, b: np.where(x > 0, np.sqrt(x * b**2), 0) @ w,
    "idle product": lambda x, w, b: np.where(x[:, :1] > 0, np.log(x[:, :1]) @ w[:1], b),
    "along a row": lambda x, w, b: np.diff(np.sort(np.cumsum(x @ w, -1), 1)) * np.std(x * b, 1)[:, None],
    "a matrix to a row": lambda x, w, b: np.linalg.det(np.linalg.inv(w * x[:, None] + 9 * np.eye(3))) * 99,
    "unused parameter": lambda x, w, b: x @ w,
}
MIXED = {
    "softmax down the rows": lambda x, w, b: (x @ w + b).softmax(0),
    "reversed": lambda x, w, b: np.tanh(x @ w)[::-1] * (x + b),
    "differences": lambda x, w, b: (x @ w)[1:] * (x * b)[:-1],
    "attention": lambda x, w, b: ((x @ w) @ (x * b).T).softmax(1) @ x,
    "transposed": lambda x, w, b: np.tanh(w @ x.T + b[:, None]),
    "undeclared": lambda x, w, b: centre(np.tanh(x @ w + b)),
    "running sum": lambda x, w, b: np.cumsum(np.tanh(x @ w), -2) + np.roll(x * b, 1),
    "undeclared, on arrays alone": lambda x, w, b: flip(x @ w) * (x + b),
    "scan": lambda x, w, b: scan(lambda h, t: (np.tanh(h @ w + t[:, None]), None), x * b, x.T)[0],
    "one number": lambda x, w, b: (x @ w @ b).sum(),
    "branch not taken": lambda x, w, b: np.where(x > 0, np.sqrt(x * b**2), 0)[::-1] @ w,
    "detached part": lambda x, w, b: (x @ w)[::-1] + (0 * b).detach(),
}


def draw(rows):
    rng = np.random.default_rng(rows)
    return rng.normal(size=(rows, 3)), rng.normal(size=12)


def evaluate(f, x, flat):
    params = [Value(flat[:9].reshape(3, 3)), Value(flat[9:])]
    with np.errstate(invalid="ignore"):
        return f(x, *params), params


@pytest.mark.parametrize("rows", [1, 3, 40])  # With 3, rows and columns cannot be told apart by their number.
@pytest.mark.parametrize(
    "f", [*INDEPENDENT.values(), *MIXED.values()], ids=[*INDEPENDENT, *(f"mixed {name}" for name in MIXED)]
)
def test_jacobian_matches_central_differences(f, rows):
    x, flat = draw(rows)
    residuals, params = evaluate(f, x, flat)
    ends = [[np.ravel(evaluate(f, x, flat + h)[0].data) for h in side * np.eye(12)] for side in (1e-6, -1e-6)]
    with np.errstate(all="ignore"):
        found = Jacobian(params).matrix(residuals)
    np.testing.assert_allclose(found, np.subtract(*ends).T / 2e-6, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", INDEPENDENT)
def test_so_does_a_jacobian_of_several_blocks(name):
    test_jacobian_matches_central_differences(INDEPENDENT[name], 12_001)


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_come_in_blocks_of_bounded_size(name):
    residuals, params = evaluate(INDEPENDENT[name], *draw(25_000))
    with np.errstate(all="ignore"):
        sizes = [block.size for block, _ in Jacobian(params).blocks(residuals)]
    assert sum(sizes) == 12 * residuals.size
    assert max(sizes) <= row_jacobian.BLOCK


def test_a_structure_is_traced_once_and_then_serves_other_data_and_weights(monkeypatch):
    def check(rows):
        x, flat = draw(rows)
        residuals, params = evaluate(lambda x, w, b: x[:17] @ w + b, x, flat)
        expected = np.hstack([np.kron(x[:17], np.eye(3)), np.tile(np.eye(3), (17, 1))])
        np.testing.assert_allclose(Jacobian(params).matrix(residuals), expected)

    check(20)
    monkeypatch.setattr(row_jacobian, "trace", None)
    check(21)


@pytest.mark.parametrize("change", ["number", "index", "branch", "rule"])
def test_what_changes_between_steps_is_followed(change):
    x, w = np.arange(1.0, 9).reshape(4, 2), Value([1.0, 2.0])
    scaled = Op("scaled", lambda w: k * w[::-1], lambda g, y, w: k * g[::-1])
    for k in (0, 1):
        residuals, expected = {
            "number": (x @ w * (k + 2), x * (k + 2)),
            "index": ((x * w)[:, [k]], x * np.eye(2)[k]),
            "branch": (x @ w + 1 if k else 1 - x @ w, x if k else -x),
            "rule": (x @ scaled(w), k * x[:, ::-1]),
        }[change]
        np.testing.assert_allclose(Jacobian([w]).matrix(residuals), expected)


def test_a_traced_graph_has_a_jacobian_too():
    t, p = np.linspace(0, 1, 30), np.array([2.0, -0.5])
    graph = trace(lambda p, t: [np.where(t > p[0] - 2, p[0] * np.exp(p[1] * t), 0) - t.mean()], [p, t])
    ((block, rows),) = row_jacobian.GraphJacobian(graph, 1).blocks([p, t], np.arange(30))
    expected = np.c_[np.exp(-t / 2), 2 * t * np.exp(-t / 2)] * (t > 0)[:, None]
    np.testing.assert_allclose(block, expected[rows])


def test_values_that_are_not_trained_do_not_slow_the_pass():
    model = nn.MLP([2, 3, 1])
    residuals = model(Value(np.ones((50_000, 2))))
    blocks = Jacobian(model[2].parameters()).blocks(residuals)
    assert max(block.size for block, _ in blocks) <= row_jacobian.BLOCK
