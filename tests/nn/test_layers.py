import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_bp as bp
from tinygrad_bp import Value, nn

X = np.array([[1.0, -2.0, 0.5], [0.0, 3.0, -1.0]])


@pytest.mark.parametrize("x", [X, X[0], np.stack([X, 2 * X]), X[:0]])
def test_linear_and_its_gradients_have_their_closed_forms(x):
    layer, x_value = nn.Linear(3, 4), Value(x)
    weight = layer.weight.data
    y = layer(x_value)
    y.sum().backward()
    rows = x.reshape(-1, 3)
    assert_allclose(y.data, x @ weight.T + layer.bias.data)
    assert_allclose(layer.weight.grad, np.tile(rows.sum(0), (4, 1)))
    assert_allclose(layer.bias.grad, np.full(4, len(rows)))
    assert_allclose(x_value.grad, np.broadcast_to(weight.sum(0), x.shape))


def test_linear_without_a_bias_has_one_parameter():
    layer = nn.Linear(3, 2, bias=False)
    assert list(layer.state_dict()) == ["weight"]
    assert_allclose(layer(X).data, X @ layer.weight.data.T)


@pytest.mark.parametrize("layer", [nn.Linear(1, 2), nn.Rescale(1, 2)])
def test_a_layer_with_one_input_takes_a_vector_as_a_column(layer):
    assert_array_equal(layer([1, 2, 3]).data, layer([[1.0], [2.0], [3.0]]).data)
    assert_array_equal(layer(2).data, layer([[2.0]]).data[0])


@pytest.mark.parametrize("layer", [nn.Linear(3, 5), nn.Rescale([0, 0, 0], [1, 1, 1])])
def test_a_wrong_width_is_refused_and_never_broadcast(layer):
    with pytest.raises(ValueError, match=r"\(3.*\) needs 3 columns.*\(3, 100\).*x\.T"):
        layer(np.ones((3, 100)))
    for x in (np.ones((4, 1)), np.ones(4), 1.0):
        with pytest.raises(ValueError, match="needs 3 columns"):
            layer(x)


@pytest.mark.parametrize("sizes", [(0, 1), (1, -1), (1.5, 2), ("2", 2)])
def test_linear_needs_whole_sizes(sizes):
    with pytest.raises(ValueError, match="whole sizes"):
        nn.Linear(*sizes)


@pytest.mark.parametrize(
    ("layer", "formula"),
    [
        (nn.Tanh(), np.tanh),
        (nn.Sigmoid(), lambda x: 1 / (1 + np.exp(-x))),
        (nn.ReLU(), lambda x: x.clip(0)),
        (nn.Softmax(), lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
        (nn.Softmax(0), lambda x: np.exp(x) / np.exp(x).sum(0)),
    ],
)
def test_activations_take_values_arrays_and_lists_of_integers(layer, formula):
    x = 2 * X
    for given in (Value(x), x, x.astype(int).tolist()):
        assert_allclose(layer(given).data, formula(x))


@pytest.mark.filterwarnings("error")
def test_softmax_is_stable_and_has_the_closed_form_jacobian():
    assert_array_equal(nn.Softmax()([1000, 1000, -1000]).data, [0.5, 0.5, 0])
    p = nn.Softmax()(X[0]).data
    assert_allclose(bp.jacobian(nn.Softmax())(X[0]), np.diag(p) - np.outer(p, p))


def test_rescale_is_saved_but_not_trained_and_passes_gradients_on():
    layer, x = nn.Rescale([1, 2, 3], [2, 0.5, -1]), Value(X)
    y = layer(x)
    y.sum().backward()
    assert_array_equal(y.data, [[0, -2, 2.5], [-2, 0.5, 4]])
    assert_array_equal(x.grad, [[2, 0.5, -1]] * 2)
    assert layer.parameters() == []
    assert list(layer.state_dict()) == ["offset", "scale"]


@pytest.mark.parametrize(("offset", "scale"), [([0, 0], [1]), ([[0]], [[1]]), ([], []), ([0], [np.inf])])
def test_rescale_needs_a_finite_pair_for_each_column(offset, scale):
    with pytest.raises(ValueError, match="Rescale needs"):
        nn.Rescale(offset, scale)


def test_an_ensemble_gives_the_mean_and_divides_the_gradient():
    a, b = nn.Linear(3, 1), nn.MLP([3, 2, 1])
    ensemble = nn.Ensemble(a, b)
    y = ensemble(X)
    y.sum().backward()
    assert_allclose(y.data, (a(X).data + b(X).data) / 2)
    assert_allclose(a.weight.grad, [X.sum(0) / 2])
    assert len(ensemble.parameters()) == 6


def test_an_ensemble_needs_members_of_one_shape():
    with pytest.raises(ValueError, match="one shape"):
        nn.Ensemble(nn.Linear(3, 1), nn.Linear(3, 2))(X)
    with pytest.raises(ValueError, match="at least one"):
        nn.Ensemble()


def test_a_float32_model_gives_float32_from_any_plain_input():
    members = nn.Ensemble(nn.MLP([3, 2, 2]), nn.Linear(3, 2, bias=False))
    model = nn.Sequential(nn.Rescale([1, 2, 3], [1, 1, 2]), members, nn.Softmax()).astype(np.float32)
    assert {model(x).dtype for x in (X, X.astype(int), X.tolist())} == {np.dtype(np.float32)}


def test_sequential_takes_functions_and_can_be_sliced():
    first, last = nn.Linear(3, 2), nn.Linear(2, 1)
    model = nn.Sequential(first, np.sin, last)
    assert_allclose(model(X).data, last(np.sin(first(X).data)).data)
    assert_allclose(model[:2](X).data, np.sin(first(X).data))
    assert (len(model), model[-1], list(model)) == (3, last, [first, np.sin, last])


@pytest.mark.parametrize("container", [nn.Sequential, nn.Ensemble])
def test_a_class_or_a_list_in_place_of_a_layer_is_explained(container):
    with pytest.raises(TypeError, match=r"Write Tanh\(\)"):
        container(nn.Tanh)
    with pytest.raises(TypeError, match="Unpack"):
        container([nn.Tanh()])


def test_mlp_has_an_activation_between_layers_and_none_at_the_end():
    model = nn.MLP(np.array([3, 4, 5, 2]), "relu")
    assert list(map(repr, model)) == ["Linear(3, 4)", "ReLU()", "Linear(4, 5)", "ReLU()", "Linear(5, 2)"]
    assert len(nn.MLP((3, 2))) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"), [(([3],), "list of sizes"), ((3, 4), "list of sizes"), (([1, 1], "gelu"), "tanh")]
)
def test_mlp_explains_bad_arguments(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        nn.MLP(*arguments)
