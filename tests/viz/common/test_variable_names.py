"""Values without a name are called after their variables."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp import Value, nn
from tinygrad_bp.viz.common.graph_info import GraphInfo


def names(y):
    info = GraphInfo(y, "draw")
    return list(map(info.name, info.nodes))


def names_in(body, calls=1):
    """The names in the graph of a function that has returned, and has no source file."""
    space = {"Value": Value, "np": np, "nn": nn, "bp": bp, "box": SimpleNamespace()}
    exec("def f():\n    " + body.replace("; ", "\n    "), space)
    return [names(space["f"]()) for _ in range(calls)][-1]


@pytest.mark.parametrize("calls", [1, 40])  # Python rewrites the bytecode of what it runs often.
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("w = Value(1.0); loss = np.tanh(w * 2); return loss", "w mul loss"),
        ("a, b = Value(1.0), bp.Value(2.0); return a * b", "a b mul"),
        ("a, b, c = Value(1.0), Value(2.0), Value(3.0); return a * b + c", "a b c mul add"),
        (
            "a, b, c, d = Value(1), Value(2), Value(3), Value(4); return np.stack([a, b, c, d])",
            "a b c d stack",
        ),
        ("x = Value(1.0); p, q = x.exp().sin(), -x; return p / q", "x exp p q div"),
        ("x = Value(1.0); y = -(x + 1); return y", "x add y"),
        ("x = Value(1.0); y = x.exp() if x > 0 else x.sin(); z = y * y; return z", "x y z"),
        ("a = b = Value(1.0); return (c := a + b) * c", "a c mul"),
        ("box.w = Value(1.0); _ = box.w * 2; return _ + 1", "w mul add"),
        ("x = Value(1.0); total = sum([x, x, x]); return total", "x add_1 add_2 total"),
        ("h = Value(1.0); for _ in range(2): h = (h * 2).tanh(); return h", "h_1 mul_1 h_2 mul_2 h"),
        ("x = Value(1.0); x_1 = x + 1; x = x_1 * 2; return -x", "x_2 x_1 x_3 neg"),
        ("x = Value(1.0, name='y'); y = x + 1; return y", "y y_1"),
        ("out = nn.MLP([1, 2, 1])([1.0]); return out", "0.weight 0.bias 2.weight 2.bias linear tanh out"),
        ("layer = nn.Linear(1, 1); return layer.bias * 2", "variable mul"),
        ("both = [Value(1.0), Value(2.0)]; return both[0] * both[1]", "variable_1 variable_2 mul"),
    ],
)
def test_a_value_takes_the_name_of_its_variable(body, expected, calls):
    assert names_in(body, calls) == expected.split()


def test_what_was_returned_or_listed_is_named_by_the_callers_variables():
    weights = [Value(float(n)) for n in range(2)]
    settings = {"bias": Value(1.0)}
    for weight in weights:
        weight.grad = None
    loss = (lambda: weights[0] * weights[1] + settings["bias"])()
    log = [loss]
    source = bp.draw(log[0]).source
    for name in ("weights[0]", "weights[1]", "settings[&#x27;bias&#x27;]", "mul", "loss"):
        assert f"<b>{name}</b>" in source


def test_naming_changes_no_value_and_an_unpickled_graph_goes_by_its_ops():
    x = Value(1.0)
    y = x * x
    assert names(y) == ["x", "y"] and x.name is y.name is None
    assert names(pickle.loads(pickle.dumps(y))) == ["variable", "mul"]
