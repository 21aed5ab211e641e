"""What the page says at each step, read from its data with no browser."""

import json
import re
from collections import defaultdict

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.viz.draw import models
from tests.viz.rendered import needs_graphviz
from tinygrad_bp import Value, nn
from tinygrad_bp.autograd.base.mode import set_mode
from tinygrad_bp.autograd.internals.traversal import ancestors
from tinygrad_bp.viz.common.graph_info import GraphInfo
from tinygrad_bp.viz.draw.parts import whole

pytestmark = needs_graphviz


def views(y, **options):
    """The whole graph's, then those inside its folds."""
    page = bp.draw(y, interactive=True, **options).page()
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


def backward_steps(view):
    return [step for step in view["steps"] if step["pass"] == "Backward"]


def numbers_in(words):
    return np.array(re.findall(r"-?\d[\d.]*(?:e-?\d+)?", words), float)


def sent_in(step):
    """For each input: its name, what it is sent, and which use that is, of how many, with the sum so far."""
    for name, sent, use, uses, total in re.findall(
        r"^to ([^,\n]+).*\n  (.*)(?:\n  use (\d+) of (\d+), .*: (.*))?", step["text"], re.MULTILINE
    ):
        sent = numbers_in(sent.split("=")[-1])
        yield name, sent, int(use or 1), int(uses or 1), numbers_in(total) if total else sent


class Random(nn.Module):
    """Random ops and calls on two inputs. It has two results, and may share weights and modules."""

    def __init__(self, rng, depth, shared):
        self.weight, self.shared = Value(rng.normal(size=(3, 2))), shared
        self.inner = [Random(rng, depth - 1, shared) for _ in range(2 if depth else 0)]
        self.layer = [nn.BatchNorm1d(2), nn.Linear(2, 2, rng=rng), nn.RNN(2, 2, rng=rng)][rng.integers(3)]
        self.program = rng.integers(0, 60, (4, 3))

    def forward(self, a, b):
        pool = [a, b, self.weight, self.shared]
        for kind, i, j in self.program:
            a, b = pool[-1 - i % 2], pool[j % len(pool)]
            if self.inner and kind % 2:
                pool += self.inner[i % 2](a, b)
            elif kind % 3 == 0:
                y = self.layer(a + b * b)
                pool.append(y[0] if isinstance(y, tuple) else y)
            else:
                pool.append([np.tanh(a * b), a - 3 * b * a, a * b.detach() + b.sum(0)][kind % 5 % 3])
        return pool[-1], pool[-2]


@pytest.mark.parametrize("seed", range(3))
def test_every_number_sent_or_received_agrees_with_backward_at_every_depth(seed):
    rng = np.random.default_rng(seed)
    x, shared = Value(rng.normal(size=(3, 2))), Value(rng.normal(size=(3, 2)))
    a, b = Random(rng, 2, shared)(x, np.sin(x))
    y = (np.sin(a) * b + x).sum()
    y.backward()
    for n, node in enumerate(nodes := ancestors(y)):
        node.name = f"v{n}"
    grads = {node.name: np.ravel(node.grad) for node in nodes if node.grad is not None}

    def check(shown, expected, scale=0):
        np.testing.assert_allclose(shown, expected, rtol=1e-3, atol=1e-3 * scale + 1e-12)

    def check_inside(view, outer_step):
        """What an opened fold sends adds up to what it sent as one step."""
        for name, sent, *_ in sent_in(outer_step):
            parts = [part for step in backward_steps(view) for to, part, *_ in sent_in(step) if to == name]
            check(sent, sum(parts), np.abs(parts).sum())

    for depth in ("auto", 0, 1, 2, 3, None):
        shown = views(y, depth=depth)
        for view in shown:
            received = defaultdict(list)
            for step in backward_steps(view):
                card = view["nodes"][step["node"]]
                for name, words in re.findall(r"^(\w*) ?has the gradient (\[.*\]|\S+)", step["text"], re.M):
                    check(numbers_in(words), grads[name or card["name"]])
                for name, sent, use, uses, total in sent_in(step):
                    received[name].append(sent)
                    if use == 1:
                        check(total, grads[name])
                    if view is shown[0]:
                        assert use == uses + 1 - len(received[name])
                        check(total, sum(received[name]), np.abs(received[name]).sum())
                if card["opens"]:
                    check_inside(shown[card["opens"]], step)
            if view is shown[0]:
                assert {node.name for node in nodes if not node.inputs} & set(grads) <= set(received)
                for name in re.findall(
                    r"(\w+) has .*\n  counting", "\n".join(s["text"] for s in view["steps"])
                ):
                    received.pop(name, None)
                for name, parts in received.items():
                    check(sum(parts), grads[name], np.abs(parts).sum())


def test_a_folded_module_sends_the_sum_of_its_paths():
    class Square(nn.Module):
        def forward(self, x):
            return x + 3 * x * x

    (step,) = backward_steps(views(Square()(Value(2.0, name="x")), depth=0)[0])
    assert step["place"] == "Square" and step["text"].endswith("to x, 3 uses in here\n  13")


def test_a_built_in_layer_is_one_step_with_the_gradients_of_its_input_and_weights():
    view, inside = views(nn.BatchNorm1d(2)(Value(models.numbers(3, 2), name="x"))[0].sum())
    assert [name for name, *_ in sent_in(view["steps"][-1])] == ["x", "weight", "bias"]
    assert len(view["steps"]) == 6 and {step["place"] for step in inside["steps"]} == {"BatchNorm1d"}


def time_steps(y):
    """For each named op, the time steps that it lies in."""
    graph = whole(GraphInfo(y, "test"))
    return {
        node.name: [part.time for part in graph.path_to(node) if part.kind == "time step"]
        for node in graph.nodes
        if node.name
    }


def named(name, x):
    if isinstance(x, Value):
        x.name = name
    return x


def product(x, w):
    return x @ w


@pytest.mark.parametrize("start", [np.zeros(2), Value(np.zeros(2))], ids=["array", "Value"])
def test_each_op_of_a_python_loop_is_in_its_own_time_step(start):
    w, u, v, head = (Value(models.numbers(n, 2)) for n in (4, 4, 2, 2))
    h, loss = start, 0
    for t, x in enumerate(models.numbers(20, 2), 1):  # long enough for Python to specialise its calls
        both = named(f"both {t}", np.concatenate([x, h]))
        h = named(f"h {t}", np.tanh(product(both, w)) * product(both, u).sigmoid())
        if t > 5:
            loss = named(f"loss {t}", loss + product(h, v).sum())
    found = time_steps(loss + named("after", product(h, head)).sum())
    assert found.pop("after") == [] and len(found) >= 54
    assert found == {name: [f"{name.split()[1]} of 20"] for name in found}


def test_layers_and_samples_are_not_time_steps():
    model = nn.MLP([2] * 7)
    assert time_steps(sum(named(f"y{n}", model(x)).sum() for n, x in enumerate(np.eye(2)))) == {
        "y0": [],
        "y1": [],
    }


def test_scans_give_their_time_steps_even_with_no_weights_or_nested():
    def outer(h, i):
        h, _ = bp.scan(lambda h, j: (np.sin(named(f"{i}{j}", h * 2)), None), h, [1, 2])
        return h, None

    found = time_steps(bp.scan(outer, Value(1.0), [1, 2, 3])[0])
    assert list(found.values()) == [[f"{i} of 3", f"{j} of 2"] for i in (1, 2, 3) for j in (1, 2)]


def test_a_cell_in_a_loop_names_its_time_step_and_each_use_of_its_weights():
    cell, state = models.Cell(), np.zeros((2, 5, 8))
    for x in models.numbers(3, 5, 3):
        state = cell(x, *state)
    steps = [step for step in views(state[0].sum())[0]["steps"] if "to hh.weight" in step["text"]]
    assert [step["place"] for step in steps] == [f"hh: Linear, time step {t} of 3" for t in (3, 2, 1)]
    assert all(f"use {t} of 3" in step["text"] for t, step in zip((3, 2, 1), steps))


def test_a_large_layer_has_the_same_steps_as_a_small_one():
    layer, x = nn.RNN(1, 8, num_layers=2, rng=0), models.numbers(2, 2100, 1)

    def told(fuses):
        with set_mode(fuses_layers=fuses):
            y = layer(x)[0].sum()
        assert (len(ancestors(y)) < 20) == fuses
        return [(step["place"], step["text"]) for view in views(y) for step in view["steps"]]

    assert (steps := told(True)) == told(False)
    assert "RNN, time step 2 of 2 (weight_hh_l1)" in dict(steps)
