"""What a drawing shows on its edges must add up to what it shows on its nodes."""

import operator
import re

import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp import Value

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

STEPS = [
    operator.add,
    operator.sub,
    operator.mul,
    np.maximum,
    lambda a, b: a / (1 + b * b),
    lambda a, b: np.tanh(a),
    lambda a, b: a.relu() - 2,
    lambda a, b: np.where(a > b, a, b**2),
]
picks = st.integers(0, 100)


@hypothesis.settings(derandomize=True, database=None, deadline=None, max_examples=100)
@hypothesis.given(
    st.lists(st.integers(-200, 200), min_size=1, max_size=3),
    st.lists(st.tuples(st.sampled_from(STEPS), picks, picks), min_size=1, max_size=8),
)
def test_contributions_on_a_nodes_edges_add_up_to_its_gradient(starts, program):
    nodes = [Value(start / 100) for start in starts]
    for step, a, b in program:
        nodes.append(step(nodes[a % len(nodes)], nodes[b % len(nodes)]))
    y = sum(nodes)
    y.backward()
    for n, node in enumerate(nodes):
        node.name = f"v{n}"
    source = bp.draw(y, rankdir="TB").source  # Each label is then one line.
    for node in nodes:
        key, shown = re.search(rf"\t(n\d+) \[.*<b>{node.name}</b>.*>grad (\S+?)<", source).groups()
        edges = np.array(re.findall(rf"\t{key} -> .*> (\S+) × (\S+) = (\S+) <", source), float)
        assert float(shown) == pytest.approx(node.grad, rel=1e-3)
        np.testing.assert_allclose(edges[:, 0] * edges[:, 1], edges[:, 2], rtol=2e-3)
        assert edges[:, 2].sum() == pytest.approx(float(shown), abs=1e-3 * abs(edges[:, 2]).sum())
