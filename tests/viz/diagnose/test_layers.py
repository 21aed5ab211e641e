"""diagnose on networks whose numbers are all finite."""

import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp import Value, nn, optim

X = np.random.default_rng(0).normal(size=(64, 4))
Y = np.sin(X[:, :1])


def stack(activation, layers, width=16, gain=1):
    parts = [nn.Linear(4, width), activation()]
    for _ in range(layers - 1):
        parts += [nn.Linear(width, width), activation()]
    model = nn.Sequential(*parts, nn.Linear(width, 1))
    for parameter in model.parameters():
        parameter.data *= gain
    return model


def kinds(model, x=X, y=Y):
    return [finding.kind for finding in bp.diagnose(nn.mse_loss(model(x), y), model)]


@pytest.mark.parametrize("activation", [nn.Tanh, nn.Sigmoid])
def test_large_weights_saturate_a_layer(activation):
    (finding,) = bp.diagnose(nn.mse_loss(stack(activation, 1, gain=100)(X), Y))
    assert finding.kind == "saturated"
    assert f"1: {activation.__name__}" in finding.summary


def test_the_remedy_works_for_a_decoder_whose_code_is_wider_than_its_initialisation_expects():
    def report(**options):
        return bp.diagnose(nn.mse_loss(nn.MLP([1, 16, 4], rng=0, **options)(4 * X[:, :1]), X[::-1]))

    (finding,) = report()
    assert finding.kind == "saturated" and "nn.init.glorot" in finding.remedy
    assert not report(init=nn.init.glorot)


def test_a_scalar_network_is_judged_layer_by_layer():
    hidden = [np.tanh(Value(w) * 500 + 1) for w in (0.3, -0.7, 0.2, 0.9, -0.4)]
    assert [finding.kind for finding in bp.diagnose((sum(hidden) - 5) ** 2)] == ["saturated"]


def test_an_output_that_is_sure_and_wrong_is_saturated():
    model = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
    model[0].weight.data *= 1000
    assert kinds(model, X, (X[:, 0] > 0) != (X[:, 1] > 0)) == ["saturated"]


def test_dead_relus_are_counted():
    model = stack(nn.ReLU, 1)
    model[0].bias.data[:14] = -100
    (finding,) = bp.diagnose(nn.mse_loss(model(X), Y))
    assert finding.kind == "dead"
    assert "14 of 16 units" in finding.summary


@pytest.mark.parametrize("y", [Y, 0 * Y])
def test_gradients_vanish_through_many_sigmoids_or_tiny_weights(y):
    assert kinds(stack(nn.Sigmoid, 10), y=y) == ["vanishing"]
    assert kinds(stack(nn.Tanh, 5, gain=0.01), y=y) == ["vanishing"]


def test_gradients_vanish_through_a_scalar_chain():
    y = Value(0.3)
    for _ in range(12):
        y = y.sigmoid()
    assert [finding.kind for finding in bp.diagnose(y)] == ["vanishing"]


def test_gradients_explode_through_large_weights():
    assert kinds(stack(nn.ReLU, 8, gain=10)) == ["exploding"]


def test_parameters_without_a_gradient_are_listed_with_the_reason():
    class Forgetful(nn.Module):
        def __init__(self):
            self.body, self.head, self.spare = nn.Linear(4, 3, False), nn.Linear(3, 1), Value(1.0)
            self.frozen = Value(1.0, requires_grad=False)

        def forward(self, x):
            return self.head(self.body(x).detach())

    model = Forgetful()
    (finding,) = bp.diagnose(model(X).sum(), model)
    assert finding.summary == "body.weight and spare get no gradient"
    assert "detach()" in finding.cause
    assert "cut off" in finding.cause and "never used" in finding.cause


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "relu"])
@pytest.mark.parametrize("sizes", [[1, 5, 1], [1, 100, 1], [2, 2, 1], [4, 16, 16, 1], [4, 32, 32, 32, 1]])
@pytest.mark.parametrize("rows", [1, 64])
def test_fresh_networks_are_healthy(activation, sizes, rows):
    x = np.random.default_rng(1).uniform(-1, 1, (rows, sizes[0]))
    for seed in range(10):
        assert kinds(nn.MLP(sizes, activation, rng=seed), x, Y[:rows]) == []


def test_the_trained_textbook_networks_are_healthy():
    x = np.linspace(-1, 1, 21)
    y = np.sin(6 * x) * np.exp(-x) / 2
    curve = nn.MLP([1, 5, 1])
    bp.fit(curve, x, y, epochs=100)
    assert kinds(curve, x, y) == []
    assert not any(kinds(curve, x[i : i + 1], y[i : i + 1]) for i in range(21))

    mosquito = nn.Sequential(nn.Linear(2, 2), nn.Sigmoid(), nn.Linear(2, 1), nn.Sigmoid())
    mosquito[0].weight.data, mosquito[0].bias.data = [[-5.5921, 7.5976], [-0.5787, -0.2875]], [0.5765, 0.2764]
    mosquito[2].weight.data, mosquito[2].bias.data = [[-8.4075, 0.4838]], [3.9829]
    assert (
        kinds(mosquito, [[1.78, 1.14], [1.96, 1.18], [1.64, 1.38], [1.82, 1.54]], [0.9, 0.9, 0.1, 0.1]) == []
    )


def test_a_confident_classifier_is_healthy_though_all_its_units_are_flat():
    x = np.sign(X[:, :2]) + X[:, 2:] / 10
    labels = 1.0 * (x[:, 0] * x[:, 1] > 0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1), nn.Sigmoid())
    model[0].weight.data, model[0].bias.data = [[20, 20], [-20, -20]], [-20, -20]
    model[2].weight.data, model[2].bias.data = [[10, 10]], [10]
    p = model(x)[:, 0]
    assert not bp.diagnose(-(labels * np.log(p) + (1 - labels) * np.log(1 - p)).mean())
    labels[:3] = 1 - labels[:3]
    assert not bp.diagnose(nn.mse_loss(p, labels))
    assert not bp.diagnose(((p - labels) ** 2).mean())
    assert not bp.diagnose(nn.binary_cross_entropy_with_logits(model[:3](x), labels))


def test_a_trained_deep_network_is_healthy():
    model = nn.MLP([4, 16, 16, 16, 1], "relu")
    bp.fit(model, X, Y, optimizer=optim.Adam(model.parameters(), lr=0.01), epochs=100, compile=False)
    assert kinds(model) == []


def test_a_hinge_loss_of_zero_is_not_a_dead_layer():
    scores = X @ Value([1e4, 0, 0, 0])
    assert not bp.diagnose((1 - np.sign(X[:, 0]) * scores).relu().mean())


def test_probabilities_are_not_taken_for_a_vanishing_gradient():
    report = bp.diagnose(nn.Sequential(nn.MLP([4, 8, 8, 8, 3]), nn.Softmax())(X))
    assert list(report) == []
    assert str(report).startswith("No problems found.")


def test_the_dead_units_of_a_convolution_are_its_channels():
    model = nn.Sequential(nn.Conv2d(1, 16, 3, rng=0), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2, rng=0))
    model[0].bias.data = np.where(np.arange(16) < 14, -99.0, 1.0)
    images = np.random.default_rng(0).normal(size=(8, 1, 5, 5))
    assert "14 of 16 units" in str(bp.diagnose(nn.cross_entropy(model(images), np.arange(8) % 2)))


def test_raw_pixels_are_to_be_scaled_all_alike():
    model = nn.Sequential(nn.Conv2d(1, 2, 3, rng=0), nn.Flatten())
    images = np.random.default_rng(0).integers(256, size=(8, 1, 3, 3))
    assert "X.std()" in str(bp.diagnose(nn.cross_entropy(model(images), np.arange(8) % 2)))
