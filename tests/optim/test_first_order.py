# ruff: noqa: E501
import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tinygrad_bp import Value, nn
from tinygrad_bp.optim import SGD, Adam, AdamW, RMSprop

# The weights after steps 1, 2 and 30 of `descend` from [1.5, -0.5], in PyTorch 2.13 with float64.
# fmt: off
PYTORCH = [
    (SGD, {"lr": 0.05},
     [[1.403464668054, -0.2768223866483], [1.354286096265, -0.1283058895656], [1.420721158738, 0.5113436556624]]),
    (SGD, {"lr": 0.05, "momentum": 0.9},
     [[1.403464668054, -0.2768223866483], [1.267404297513, 0.07255396245098], [0.2232926847833, 3.632699755824]]),
    (SGD, {"lr": 0.05, "momentum": 0.9, "nesterov": True},
     [[1.316582869302, -0.07596253463176], [1.198747490943, 0.2855259737061], [0.2778687715522, 3.055304739559]]),
    (SGD, {"lr": 0.05, "weight_decay": 0.1},
     [[1.395964668054, -0.2743223866483], [1.340162499357, -0.1263150104054], [1.227494681555, 0.5291493460887]]),
    (SGD, {"lr": 0.05, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
     [[1.312736402497, -0.09378029596693], [1.192715558501, 0.2276665553698], [0.6510147630706, 0.9059009326823]]),
    (Adam, {},
     [[1.499000000005, -0.4990000000022], [1.498000070767, -0.4980000604086], [1.470203123787, -0.470173842066]]),
    (Adam, {"lr": 0.1},
     [[1.400000000518, -0.400000000224], [1.301641117828, -0.3013210789381], [0.3455830310857, 0.7469327450621]]),
    (Adam, {"lr": 0.1, "betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1},
     [[1.400478307182, -0.400221065203], [1.305440809944, -0.3044930000475], [-0.9240456642966, -0.7420298013086]]),
    (Adam, {"lr": 0.1, "betas": (0.0, 0.0)},
     [[1.400000000518, -0.400000000224], [1.300000001201, -0.3000000005087], [-1.09999993454, -1.099999995847]]),
]
# fmt: on


def descend(w, optimizer, steps):
    path = []
    for _ in range(steps):
        optimizer.zero_grad()
        ((w[0] * w[1] - 1) ** 2 + w[0].tanh() + w[1].tanh()).backward()
        optimizer.step()
        path.append([w[0].item(), w[1].item()])
    return np.array(path)


@pytest.mark.parametrize(("kind", "settings", "expected"), PYTORCH)
class TestAgainstPyTorch:
    def test_an_array_takes_the_same_path(self, kind, settings, expected):
        w = Value([1.5, -0.5])
        assert_allclose(descend(w, kind([w], **settings), 30)[[0, 1, 29]], expected, rtol=1e-10)

    def test_scalars_take_the_same_path(self, kind, settings, expected):
        w = [Value(1.5), Value(-0.5)]
        assert_allclose(descend(w, kind(w, **settings), 30)[[0, 1, 29]], expected, rtol=1e-10)

    def test_float32_stays_float32_on_the_same_path(self, kind, settings, expected):
        w = Value(np.float32([1.5, -0.5]))
        optimizer = kind([w], **settings)
        assert_allclose(descend(w, optimizer, 30)[[0, 1, 29]], expected, rtol=1e-4)
        assert {part.dtype for part in (w, *optimizer.state[w])} == {np.dtype(np.float32)}

    @pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
    def test_a_copy_resumes_on_the_same_path(self, kind, settings, expected, clone):
        w = Value([1.5, -0.5])
        optimizer = kind([w], **settings)
        descend(w, optimizer, 2)
        assert_allclose(descend(*clone((w, optimizer)), 28)[-1], expected[2], rtol=1e-10)
        assert_allclose(w.data, expected[1], rtol=1e-10)


def test_a_parameter_listed_twice_moves_once():
    w = Value(1.0)
    optimizer = SGD([w, w], lr=0.1)
    (w * w).backward()
    optimizer.step()
    assert w.item() == pytest.approx(0.8)


@pytest.mark.parametrize("kind", [SGD, Adam])
def test_a_parameter_without_a_gradient_stays_put_even_under_weight_decay(kind):
    used, unused = Value(1.0), Value(1.0)
    optimizer = kind([used, unused], lr=0.1, weight_decay=0.5)
    (used * 2).backward()
    optimizer.step()
    assert used.item() < 1 == unused.item()


def test_a_step_changes_neither_the_gradient_nor_a_recorded_graph():
    w = Value([3.0])
    optimizer = SGD([w], lr=0.1, momentum=0.9, weight_decay=0.1)
    loss = (w * w).sum()
    for _ in range(2):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert_array_equal(w.grad, [6.0])


def test_settings_may_change_between_steps():
    w = Value(0.0)
    optimizer = SGD([w], lr=1.0)
    w.backward()
    optimizer.step()
    optimizer.lr, optimizer.momentum = 0.1, 0.5
    optimizer.step()
    optimizer.step()
    assert w.item() == pytest.approx(-1 - 0.1 - 0.15)
    optimizer.lr = -1
    with pytest.raises(ValueError, match="learning rate"):
        optimizer.step()


def test_a_pickle_of_version_0_2_keeps_a_refused_setting():
    optimizer = SGD([Value(0.0)])
    optimizer.momentum = -1
    old = pickle.dumps(optimizer, protocol=2).replace(b"\nHyperparameter\n", b"\nRate\n")
    assert b"Rate\n" in old
    with pytest.raises(ValueError, match="momentum"):
        pickle.loads(old).step()


def test_a_gradient_clipped_by_hand_is_used():
    w = Value(np.float32([1, 1]))
    (w * [10, -0.5]).sum().backward()
    w.grad = np.clip(w.grad.astype(float), -1, 1)
    SGD([w], lr=1.0).step()
    assert w.dtype == np.float32
    assert_array_equal(w.data, [0, 1.5])


def test_an_optimiser_follows_its_model_into_float32():
    model = nn.Linear(2, 1)
    optimizer = Adam(model.parameters())
    for dtype in (np.float64, np.float32):
        model.astype(dtype)([[1, 2]]).sum().backward()
        optimizer.step()
        assert model.weight.dtype == optimizer.state[model.weight][0].dtype == dtype


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        (SGD, {"lr": -0.1}, "learning rate"),
        (SGD, {"lr": np.nan}, "learning rate"),
        (SGD, {"lr": "0.1"}, "learning rate"),
        (SGD, {"momentum": -0.5}, "momentum"),
        (SGD, {"nesterov": True}, "needs a momentum"),
        (SGD, {"weight_decay": -1}, "weight_decay"),
        (Adam, {"lr": np.inf}, "learning rate"),
        (Adam, {"betas": (0.9, 1.0)}, "below 1"),
        (Adam, {"betas": 0.9}, "two numbers"),
        (Adam, {"eps": -1e-8}, "eps"),
    ],
)
def test_a_bad_setting_is_named(kind, settings, cause):
    with pytest.raises(ValueError, match=cause):
        kind([Value(1.0)], **settings)


@pytest.mark.parametrize("params", [Value([1.0, 2.0]), nn.Linear(1, 1), nn.MLP([1, 2, 1]), [np.ones(2)]])
def test_anything_but_values_is_pointed_to_parameters(params):
    with pytest.raises(TypeError, match=r"model\.parameters\(\)"):
        SGD(params)


def test_no_parameters_and_computed_values_are_refused():
    with pytest.raises(ValueError, match="no parameters"):
        SGD(iter([]))
    with pytest.raises(ValueError, match="computed"):
        SGD([Value(1.0) * 2])


@pytest.mark.parametrize("base", [object, nn.Module])
@pytest.mark.parametrize("kind", [SGD, Adam])
def test_a_model_in_micrograds_style_trains(base, kind):
    class Unit(base):
        def __init__(self):
            self.w, self.b = [Value(0.1), Value(-0.2)], Value(0)

        def __call__(self, row):
            return sum((w * x for w, x in zip(self.w, row)), self.b)

        def parameters(self):
            return [*self.w, self.b]

    unit = Unit()
    optimizer = kind(unit.parameters(), lr=0.1)
    for _ in range(300):
        for p in unit.parameters():
            p.grad = 0
        sum((unit(row) - y) ** 2 for row, y in [([0, 0], 1), ([1, 0], 3), ([0, 1], 0)]).backward()
        optimizer.step()
    assert_allclose([p.data for p in unit.parameters()], [2, -1, 1], atol=1e-4)


def test_changed_betas_correct_the_bias_as_in_pytorch():
    w, expected, mean, square = Value(1.0), 1.0, 0.0, 0.0
    optimizer = Adam([w], lr=0.1)
    for t in range(1, 13):
        b1, b2 = optimizer.betas = (0.9, 0.999) if t < 5 else (0.5, 0.9)
        optimizer.zero_grad()
        (w * w).backward()
        optimizer.step()
        mean, square = b1 * mean + (1 - b1) * 2 * expected, b2 * square + (1 - b2) * 4 * expected**2
        expected -= 0.1 * mean / (1 - b1**t) / (np.sqrt(square / (1 - b2**t)) + 1e-8)
    assert w.item() == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("kind", [Adam, AdamW, RMSprop])
def test_a_large_parameter_whose_update_compiles_moves_as_a_small_one_does(kind):
    large, small = Value(np.ones((300, 200))), Value(np.ones(3))
    optimizer = kind([large, small], lr=0.1, weight_decay=0.1)
    for step in range(12):
        optimizer.zero_grad()
        ((large**3).sum() + (small**3).sum()).backward()
        optimizer.step()
        if step == 6:
            optimizer.lr, optimizer.centered, checkpoint = 0.02, True, optimizer.state_dict()
        if step == 9:
            optimizer.load_state_dict(checkpoint)
        np.testing.assert_allclose(large.data[-1, :3], small.data, rtol=1e-10)
