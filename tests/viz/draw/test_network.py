import re

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.viz.rendered import AWKWARD, groups, needs_graphviz, texts
from tinygrad_bp import Value, nn


@needs_graphviz
def test_weights_are_on_the_edges_and_thresholds_in_the_neurons(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sigmoid(), nn.Linear(2, 1), nn.Sigmoid())
    model.load_state_dict(
        {"0.weight": [[1, 2], [3, 4]], "0.bias": [5, -6], "2.weight": [[7, -8]], "2.bias": [9]}
    )
    bp.draw_network(model, tmp_path / "net.svg", inputs=["wing", "antenna"], outputs="species")
    shown = dict(groups((tmp_path / "net.svg").read_bytes(), "node"))
    assert [shown[key] for key in ("n1_0", "n1_1", "n2_0")] == [["θ", "-5"], ["θ", "6"], ["θ", "-9"]]
    assert [shown[key] for key in ("w1_0_1", "w1_1_0", "w2_0_1")] == [["2"], ["3"], ["-8"]]
    assert [shown[key] for key in ("name0_1", "name2_0")] == [["antenna"], ["species"]]
    assert shown["title1"] == ["Hidden (2)", "sigmoid"]
    assert [file.name for file in tmp_path.iterdir()] == ["net.svg"]


@needs_graphviz
def test_names_are_shown_as_typed():
    drawing = bp.draw_network(nn.Linear(8, len(AWKWARD) - 8), inputs=AWKWARD[:8], outputs=AWKWARD[8:])
    assert set(AWKWARD) <= set(texts(drawing.picture("svg")))


def test_equal_weights_are_equally_thick_in_every_layer():
    model = nn.MLP([1, 2, 1])
    model[0].weight.data, model[2].weight.data = [[1], [0.5]], [[1, 8]]
    one, half, same, eight = map(float, re.findall(r"penwidth=([\d.]+)", bp.draw_network(model).source))
    assert half < one == same < eight


def test_a_model_of_scalar_weights_is_told_so():
    model = nn.Module()
    model.w = [Value(1.0), Value(2.0)]
    model.forward = lambda x: (model.w[0] * x[0] + model.w[1] * x[1]).tanh()
    with pytest.raises(ValueError, match=r"each weight as a scalar\. Use bp\.draw"):
        bp.draw_network(model)


def test_wide_layers_are_abbreviated():
    source = bp.draw_network(nn.MLP([784, 256, 10], "relu")).source
    assert "780 more" in source and "252 more" in source and source.count("->") < 50


def test_nesting_and_hand_written_layers_give_the_same_diagram():
    model = nn.MLP([2, 3, 1])
    model[2].bias.data = [0.5]

    class ByHand(nn.Module):
        def __init__(self):
            self.w2, self.b2 = Value(model[2].weight.data), Value(model[2].bias.data)
            self.w1, self.theta = Value(model[0].weight.data.T), Value(-model[0].bias.data)

        def forward(self, x):
            return self.b2 + np.tanh(x @ self.w1 - self.theta) @ self.w2.T

    expected = bp.draw_network(model).source
    assert bp.draw_network(ByHand()).source == expected
    with bp.no_grad():
        assert bp.draw_network(nn.Sequential(nn.Sequential(model[0], np.tanh), model[2])).source == expected


def test_an_estimators_model_is_drawn_by_both():
    members = nn.Ensemble(*(nn.MLP([2, 3, 1]) for _ in range(3)))
    model = nn.Sequential(nn.Rescale([1, 2], [3, 4]), members, nn.Rescale([5], [6]))
    source = bp.draw_network(model).source
    assert "first of 3 networks" in source and source.count("rescaled") == 2
    assert "1.members.2.0.weight" in bp.draw(model(np.ones((4, 2))).sum(), depth=None).source


def test_what_is_not_a_row_of_layers_is_refused_with_a_way_out():
    inner = nn.Linear(2, 2)
    for model in (nn.Sequential(nn.Linear(2, 2), lambda x: x + inner(x)), nn.Tanh(), nn.Rescale([0], [1])):
        with pytest.raises(ValueError, match=r"Use bp\.draw\(model\(x\)\)"):
            bp.draw_network(model)
    with pytest.raises(TypeError, match="model_"):
        bp.draw_network(Value(1.0))
    with pytest.raises(ValueError, match="one name for each"):
        bp.draw_network(inner, inputs=["only"])


@needs_graphviz
@pytest.mark.parametrize(("loss", "target"), [(nn.mse_loss, [0.1, 0.9]), (nn.cross_entropy, 1)])
def test_one_rows_activations_and_gradients_are_shown_with_the_biases(loss, target):
    model, row = nn.MLP([2, 3, 2], rng=0), [0.5, -1.0]
    drawing = bp.draw_network(model, biases=True, row=row, target=target, loss=loss)
    shown = dict(groups(drawing.picture("svg"), "node"))
    assert all(parameter.grad is None for parameter in model.parameters())
    loss(model([row]), [target]).backward()
    weight, bias = model[0].weight, model[0].bias
    hidden = np.tanh(weight.data @ row + bias.data)
    assert shown["n0_1"] == ["-1"]
    assert shown["n1_2"] == [f"b {bias.data[2]:.4g}", f"{hidden[2]:.4g}", f"δ {bias.grad[2]:.4g}"]
    assert shown["w1_2_1"] == [f"{weight.data[2, 1]:.4g}", f"grad {weight.grad[2, 1]:.4g}"]
    assert "δ" not in bp.draw_network(model, row=row).source


def test_layers_of_many_ops_are_one_step_and_drawing_leaves_their_state_alone():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.GELU(), nn.Dropout(), nn.Linear(3, 1))
    before = model.state_dict()
    assert "batchnorm1d, gelu" in bp.draw_network(model, row=[1, 2], target=0).source
    np.testing.assert_equal(model.state_dict(), before)
    assert model.training


def test_a_batch_for_a_row_and_a_target_without_one_are_refused():
    with pytest.raises(ValueError, match="one row, of 2 numbers"):
        bp.draw_network(nn.Linear(2, 1), row=np.ones((4, 2)))
    with pytest.raises(ValueError, match="row="):
        bp.draw_network(nn.Linear(2, 1), target=1)
