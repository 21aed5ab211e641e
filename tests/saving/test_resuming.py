"""A run that was saved and loaded goes on, bit for bit, as one that never stopped."""

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.exports.models import X
from tinygrad_bp import Value, nn
from tinygrad_bp.optim import SGD, Adam, LevenbergMarquardt

Y = np.sin(X[:, :1])
SETTINGS = {
    SGD: {"lr": 0.05, "momentum": 0.9, "nesterov": True},
    Adam: {"lr": 0.02, "betas": (0.8, 0.99), "weight_decay": 0.01},
    LevenbergMarquardt: {"bayesian": True},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.npz"


def network(dropout=False):
    return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), *[nn.Dropout(0.3)] * dropout, nn.Linear(6, 1))


def by_hand(model, optimizer, steps):
    for _ in range(steps):
        if isinstance(optimizer, LevenbergMarquardt):
            optimizer.step(lambda: model(X) - Y)
        else:
            optimizer.zero_grad()
            nn.mse_loss(model(X), Y).backward()
            optimizer.step()


def by_fit(model, optimizer, steps):
    bp.fit(model, X, Y, optimizer=optimizer, epochs=steps, progress=False)


def bits(model):
    return {name: (array.dtype, array.tobytes()) for name, array in model.state_dict().items()}


@pytest.mark.parametrize("train", [by_hand, by_fit])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize("kind", SETTINGS)
def test_a_resumed_run_equals_an_unbroken_one(kind, dropout, dtype, train, path):
    if (kind, dropout, train) == (LevenbergMarquardt, True, by_fit):
        pytest.skip("fit refuses noise under Levenberg-Marquardt")
    model = network(dropout).astype(dtype)
    optimizer = kind(model.parameters(), **SETTINGS[kind])
    train(model, optimizer, 4)
    bp.save(model, path, optimizer)
    halfway = bits(model)
    train(model, optimizer, 4)
    assert bits(model) != halfway
    for resumed in (network(dropout), bp.load(path)):
        again = kind(resumed.parameters())  # Its settings come from the file.
        bp.load(path, resumed, again)
        train(resumed, again, 4)
        assert bits(resumed) == bits(model)


@pytest.mark.parametrize("training", [True, False])
def test_the_mode_is_restored(training, path):
    model = network(dropout=True)
    if not training:
        model.eval()
    bp.save(model, path)
    wanted = model(X).data
    for instance in (None, network(dropout=True), network(dropout=True).eval()):
        loaded = bp.load(path, instance)
        assert loaded.training is loaded[2].training is training and (loaded(X).data == wanted).all()


def test_a_loaded_dropout_follows_manual_seed_as_the_saved_one_does(path):
    model = network(dropout=True)
    bp.save(model, path)
    loaded = [bp.load(path), bp.load(path, network(dropout=True))]
    bp.manual_seed(7)
    wanted = model(X).data
    assert all((other(X).data == wanted).all() for other in loaded)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda model: SGD(model.parameters()), "state of Adam, not of SGD"),
        (lambda model: Adam(model.parameters()[::-1]), r"trained \['0.weight'"),
        (lambda model: Adam(network().parameters()), "not in this model"),
    ],
)
def test_another_optimiser_is_refused_and_nothing_changes(optimizer, message, path):
    saved, model = network(), network()
    bp.save(saved, path, Adam(saved.parameters()))
    before = bits(model)
    with pytest.raises(ValueError, match=message):
        bp.load(path, model, optimizer(model))
    assert bits(model) == before


def test_a_state_that_the_optimiser_refuses_leaves_the_model_as_it_was(path):
    class Picky(Adam):
        def load_state_dict(self, state):
            raise ValueError("no")

    saved, model = network().astype(np.float32).eval(), network()
    bp.save(saved, path, Picky(saved.parameters()))
    before = bits(model)
    with pytest.raises(ValueError, match="no"):
        bp.load(path, model, Picky(model.parameters()))
    assert bits(model) == before and model.training


def test_a_model_that_does_not_fit_leaves_the_optimiser_as_it_was(path):
    saved, model = nn.MLP([3, 2, 1]), nn.MLP([3, 4, 1])
    bp.save(saved, path, Adam(saved.parameters(), lr=0.5))
    optimizer = Adam(model.parameters(), lr=0.25)
    with pytest.raises(ValueError, match="does not fit"):
        bp.load(path, model, optimizer)
    assert optimizer.lr == 0.25


def test_an_optimiser_needs_its_model_and_a_file_that_holds_one(path):
    model = network()
    with pytest.raises(ValueError, match="Values that are not in this model"):
        bp.save(model, path, Adam([*model.parameters(), Value(1.0)]))
    with pytest.raises(TypeError, match="must be an optimiser"):
        bp.save(model, path, "adam")
    assert not path.exists()
    bp.save(model, path)
    with pytest.raises(ValueError, match="holds no optimiser"):
        bp.load(path, model, Adam(model.parameters()))
    with pytest.raises(ValueError, match=r"model = bp.load\(path\); optimizer ="):
        bp.load(path, optimizer=Adam(model.parameters()))


def test_a_rate_that_replaced_a_schedule_replaces_it_on_loading_too(path):
    model = network()
    optimizer = SGD(model.parameters(), bp.optim.cosine(0.1, 100))
    optimizer.lr = 0.001
    bp.save(model, path, optimizer)
    again = SGD(model.parameters(), bp.optim.cosine(0.1, 100))
    bp.load(path, model, again)
    assert again.lr == 0.001


def test_a_refused_state_leaves_a_schedule_where_it_was():
    model = network()
    optimizer = SGD(model.parameters(), lambda step: 0.1 / (1 + step))
    by_hand(model, optimizer, 3)
    with pytest.raises(ValueError, match="momentum"):
        optimizer.load_state_dict(SGD(model.parameters()).state_dict() | {"momentum": -1})
    assert optimizer.lr == 0.025


def test_an_optimiser_with_a_trained_parameter_that_the_saved_one_lacked_is_refused(path):
    saved, model = network(), network()
    bp.save(saved, path, Adam(saved[2].parameters()))
    before = bits(model)
    with pytest.raises(ValueError, match=r"trained \['2.weight', '2.bias'\]"):
        bp.load(path, model, Adam(model.parameters()))
    assert bits(model) == before
