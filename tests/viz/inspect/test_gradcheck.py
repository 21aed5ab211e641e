import os
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tinygrad_bp as bp
from tests.autograd.cases import CASES, Pick, call_of
from tinygrad_bp import Value, nn
from tinygrad_bp.autograd import ops

X = np.array([0.5, -1.2, 2.0])
bad_cube = bp.Op("bad_cube", lambda x: x**3, lambda g, y, x: g * np.where(x > 1, 2, 3) * x**2)
good_cube = bp.Op("good_cube", lambda x: x**3, lambda g, y, x: g * 3 * x**2)


def test_a_wrong_rule_is_named_with_its_input_element_and_line():
    with pytest.raises(AssertionError) as caught:
        bp.gradcheck(lambda a, p: good_cube(a) * bad_cube(p["w"]).sum(), 1.0, {"b": 1.0, "w": X})
    message = str(caught.value)
    assert "argument 1['w']" in message and "element [2]" in message
    assert "backward gives 8, finite differences give 12" in message
    assert "'bad_cube'" in message and __file__ in message and "good_cube" not in message


def test_a_wrong_rule_planted_in_a_built_in_op_is_named(monkeypatch):
    monkeypatch.setattr(ops.multiply, "rules", (ops.multiply.rules[0], lambda g, y, a, b: g * b))
    with pytest.raises(AssertionError, match=r"(?s)argument 1.*The op '\*'.*input 1"):
        bp.gradcheck(lambda a, b: np.tanh(np.exp(a) * b).sum(), X, X / 2)


@pytest.mark.parametrize(
    "rule",
    [
        lambda g, y, x: np.cos(x),
        lambda g, y, x: abs(g) * np.cos(x),
        lambda g, y, x: g * np.cos(x) * 1.0002,
        lambda g, y, x: g * 0,
        lambda g, y, x: g * np.nan,
    ],
    ids=["forgets g", "loses g's sign", "slightly off", "zero", "NaN"],
)
@pytest.mark.parametrize(("inner", "outer"), [(1, 1), (1e-9, 1), (1e9, 1), (1, 1e-20), (1, 1e20)])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_wrong_rules_are_caught_at_every_scale(rule, inner, outer, dtype):
    sine = bp.Op("sine", np.sin, rule)
    with pytest.raises(AssertionError, match="'sine'"):
        bp.gradcheck(lambda x: outer * sine(x / inner), (X * inner).astype(dtype))


def test_one_wrong_output_among_many_is_caught():
    x = np.linspace(-1, 1.01, 100)
    with pytest.raises(AssertionError, match=r"(?s)element \[99\].*bad_cube"):
        bp.gradcheck(bad_cube, x)


@pytest.mark.parametrize("at", [0.0, 1e-8, 3.0, 1e6])
@pytest.mark.parametrize("cut", [lambda x: x.data, lambda x: x.detach()])
def test_a_gradient_lost_between_right_ops_is_explained(cut, at):
    with pytest.raises(AssertionError, match=r"lost on the way \(by \.data"):
        bp.gradcheck(lambda x: np.sin(cut(x)) + 1, at)


HARMLESS = {
    "tiny inputs": (lambda x: np.log(abs(x)), X * 1e-30),
    "huge inputs": (lambda x: x**3, X * 1e30),
    "mixed scales": (lambda x: np.sqrt(x).sum(), np.array([1e-12, 1.0, 1e12])),
    "fast wave": (lambda x: np.sin(1e7 * x), X),
    "fast wave at zero": (lambda x: np.sin(1e9 * x), 0.0),
    "far wave": (np.sin, X * 1e9),
    "large offset": (lambda x: 1e12 + x**2, X),
    "cancellation": (lambda x: (x + 1e9) - 1e9, X),
    "constant in disguise": (lambda x: bp.softmax(x).sum() - 1, X),
    "zero in disguise": (lambda x: 0.1 * x + 0.2 * x - 0.3 * x, np.array([0.0, 1.0])),
    "flat point": (lambda x: x**3 + 1, 0.0),
    "saturation": (lambda x: np.tanh(30 * x), X),
    "narrow bump": (lambda x: np.exp(-((1e5 * (x - 1)) ** 2)), 1.00001),
    "float32 inside": (lambda x: np.exp(x.astype(np.float32)).sum(), X),
    "on kinks": (lambda x: bp.relu(x) + abs(x - 1) + x.max(), np.array([0.0, 1.0, 1.0])),
    "beside a kink": (bp.relu, np.array([-1e-7, 1e-7])),
    "narrow dead zone": (lambda x: x - np.clip(x, -1e-4, 1e-4), 0.0),
    "on a step": (np.floor, 1.0),
    "at the edge of the domain": (np.sqrt, np.array([0.0, 1e-10])),
    "barely positive definite": (np.linalg.cholesky, np.array([[1, 0], [1 - 1e-7, 1]])),
    "masked outputs": (lambda x: bp.log_softmax(x + np.array([0, 0, -np.inf])), X),
    "integers": (np.square, [1, 2]),
    "trees": (lambda p: {"y": p[0]["a"] * p[1], "z": [p[1], 2.0]}, [{"a": X.astype(np.float32)}, 2.0]),
    "empty": (np.exp, np.zeros((0, 2))),
    "a computed Value": (np.exp, Value(X) * 2),
}


@pytest.mark.parametrize(("f", "x"), HARMLESS.values(), ids=HARMLESS)
def test_right_gradients_raise_no_alarm(f, x):
    assert bp.gradcheck(f, x) is True


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
def test_no_numpy_function_raises_an_alarm():
    for seed in range(int(os.environ.get("EXAMPLES", 1))):
        for function in CASES:
            f, arrays = call_of(function, Pick(random.Random(seed + 1), seed))
            results = f(*map(Value, arrays))
            if all(isinstance(y, Value) and np.isfinite(y).all() for y in results):
                assert bp.gradcheck(f, *arrays), function


def test_labels_and_settings_beside_floats_are_passed_as_they_are():
    def f(logits, labels, how, axis):
        return nn.cross_entropy(logits, labels) + getattr(logits, how)(axis)[labels].sum()

    assert bp.gradcheck(f, np.outer(X, X), np.array([0, 2, 1]), "mean", 0)


def test_a_models_parameters_are_checked_in_place_and_left_as_they_were():
    model = nn.Sequential(nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 1)).astype(np.float32)
    before, held = model.state_dict(), model[0].weight.data
    assert bp.gradcheck(lambda: nn.mse_loss(model(X), X))
    for args in ((), model.parameters()):
        with pytest.raises(AssertionError, match="bad_cube"):
            bp.gradcheck(lambda *_: bad_cube(model(X) + 5), *args)
    assert model[0].weight.data is held
    for name, parameter in dict(model.named_parameters()).items():
        assert_array_equal(parameter.data, before[name], strict=True)
        assert parameter.grad is None


@pytest.mark.parametrize(
    ("f", "args", "words"),
    [
        (np.log, [-1.0], "finite"),
        (lambda x: x * random.random(), [1.0], "same result"),
        (lambda: 1.0, [], "nothing to check"),
    ],
)
def test_what_cannot_be_checked_does_not_pass(f, args, words):
    with pytest.raises(ValueError, match=words):
        bp.gradcheck(f, *args)


@pytest.mark.parametrize("ids", [[0, 2], np.array([0, 2], np.uint8), np.array([0.0, 2.0])])
def test_given_token_ids_the_parameters_are_checked(ids):
    embedding = nn.Embedding(3, 1)
    embedding.weight.data = X[:, None]
    assert bp.gradcheck(nn.Sequential(embedding, good_cube), ids)
    with pytest.raises(AssertionError, match=r"(?s)parameter 0.*bad_cube"):
        bp.gradcheck(nn.Sequential(embedding, bad_cube), ids)


def test_integers_that_index_a_table_are_passed_as_they_are():
    table, ids = Value(X), np.array([0, 2])
    assert bp.gradcheck(lambda i: good_cube(table[i]), ids)
    with pytest.raises(AssertionError, match="bad_cube"):
        bp.gradcheck(lambda i: bad_cube(table[i]), ids)


def test_right_parameters_do_not_hide_an_argument_whose_gradient_is_lost():
    weight = Value(2.0)
    with pytest.raises(AssertionError, match="argument 0"):
        bp.gradcheck(lambda x: weight * x.data, 3)
