"""The row pass, against running the same function on other numbers of rows."""

import numpy as np
import pytest

from tinygrad_bp import Op, TraceError, Value
from tinygrad_bp.graph.rows.independence import (
    for_any_rows,
    independent_rows,
    topological_order,
    with_row_count,
)
from tinygrad_bp.graph.rows.rules import has_row_rule

W = np.random.default_rng(0).normal(size=(6, 6))

# Each takes and gives shape (rows, 6).
APART = {
    "fold": lambda x: np.tanh(x.reshape(-1, 3) @ W[:3, :3]).reshape(-1, 6),
    "columns first": lambda x: (W @ x.T).T,
    "flat by columns": lambda x: np.sin(x.T.ravel()).reshape(6, -1).T,
    "vector first": lambda x: (W[0, :2] @ x.reshape(-1, 2, 3)).repeat(2, 1),
    "vector first, rows last": lambda x: (W[0] @ x.T)[:, None] * x,
    "vector last": lambda x: (x @ W[0])[:, None] * x,
    "stacked products": lambda x: (x.reshape(-1, 2, 3).transpose(1, 0, 2) @ W[:3].reshape(2, 3, 3))[0].repeat(
        2, 1
    ),
    "outer": lambda x: (x[:, :, None] @ x[:, None, :]).mean(1),
    "roll": lambda x: np.roll(x, 1, 1),
    "roll, rows last": lambda x: np.roll(x.T, 2, 0).T,
    "pad": lambda x: np.pad(x, ((0, 0), (2, 1)), constant_values=(3, 4))[:, 1:7],
    "pad, rows in the middle": lambda x: (
        np.pad(x.T.reshape(2, 3, -1).mT, ((1, 0), (0, 0), (0, 1)))[1:, :, 1:]
        .transpose(1, 0, 2)
        .reshape(-1, 6)
    ),
    "picks around the rows": lambda x: x.reshape(-1, 2, 3).transpose(1, 0, 2)[[0, 1] * 3, :, [0, 1, 2] * 2].T,
    "mask": lambda x: x.T[np.arange(6) % 2 == 0, ...].T.repeat(2, 1),
    "reversed twice in one go": lambda x: x[np.arange(len(x))[::-1][::-1]],
    "halves": lambda x: np.subtract(*np.split(np.tanh(np.concatenate([x, 2 * x])), 2)),
    "stack": lambda x: np.stack([x, x * x]).max(0) + np.stack([x, -x], 2).std(2),
    "ones": lambda x: np.hstack([np.ones((len(x), 1)), x[:, 1:]]),
    "einsum": lambda x: np.einsum("ij,kj,ik->ik", x, W, x),
    "along a row": lambda x: np.sort(x.cumsum(1), 1).softmax(),
    "own op": Op("cube", lambda x: x**3, lambda g, y, x: 3 * g * x**2),
}
MIXED = {
    "mean": lambda x: x - x.mean(0),
    "softmax": lambda x: x.softmax(0),
    "roll": lambda x: np.roll(x, 1),
    "reshape for transpose": lambda x: x.T.reshape(-1, 6),
    "first row": lambda x: x * x[0],
    "reversed": lambda x: x[::-1],
    "shifted": lambda x: np.concatenate([x[1:], x[:1]]),
    "padded": lambda x: np.pad(x, ((1, 0), (0, 0)))[:-1],
    "products": lambda x: x @ (x.T @ x),
    "running sum": lambda x: x.cumsum(0),
    "own op": Op("centre", lambda x: x - x.mean(0), lambda g, y, x: g - g.mean(0)),
}


def draw(rows):
    return np.random.default_rng(rows).normal(size=(rows, 6))


def run(graph, x):
    known = {graph.arguments[0]: x}
    for node in topological_order(graph.outputs[0]):
        if node.op:
            known[node] = node.op.forward(
                *map(known.get, node.inputs), **with_row_count(node.options, len(x))
            )
            assert known[node].shape == with_row_count(node.shape, len(x))
        known.setdefault(node, node.data)
    return known[graph.outputs[0]]


@pytest.mark.parametrize("name", APART)
def test_the_graph_of_independent_rows_holds_at_sizes_that_were_not_traced(name):
    graph = for_any_rows(APART[name], draw(1), [2, 3, 6, 12], has_row_rule)  # Each is also a width.
    for x in map(draw, (1, 5, 36)):
        np.testing.assert_allclose(run(graph, x), APART[name](Value(x)).data, atol=1e-12)


@pytest.mark.parametrize("rows", [2, 3, 6, 7])
@pytest.mark.parametrize("name", MIXED)
def test_mixed_rows_are_found_even_where_their_number_equals_a_width(name, rows):
    with pytest.raises(TraceError, match="other rows"):
        for_any_rows(MIXED[name], draw(1), [rows], has_row_rule)


def test_random_programs_are_independent_exactly_if_all_their_parts_are():
    rng, x = np.random.default_rng(0), draw(5)
    for _ in range(40):
        parts = list(rng.choice(list(APART.values()), 3))

        def program(x, parts=parts):
            return parts[0](parts[1](x)) + parts[2](x)

        graph = for_any_rows(program, x, [4, 6], has_row_rule)
        np.testing.assert_allclose(run(graph, x), program(Value(x)).data, atol=1e-10)
        assert independent_rows(program, draw(12), 6)
        parts[rng.integers(3)] = rng.choice(list(MIXED.values()))
        assert not independent_rows(program, draw(12), 6)


def test_the_op_that_mixes_rows_is_named():
    with pytest.raises(TraceError, match="`cumsum`"):
        for_any_rows(lambda x: np.tanh(x.cumsum(0)) @ W, draw(1), [7], has_row_rule)


@pytest.mark.parametrize(
    "model",
    [lambda x: x / len(x), lambda x: x if len(x) < 10 else -x, lambda x: x * x.data.max(), lambda x: x.sum()],
)
def test_what_a_trace_cannot_vouch_for_is_not_independent(model):
    assert not independent_rows(model, draw(20), 8)
