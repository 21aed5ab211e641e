"""What `fit` takes as data, and what it refuses."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tinygrad_bp as bp
from tests.train.lines import descend, line, weights
from tinygrad_bp import Value, nn, optim

X = np.array([[0.0, 1], [1, 0], [1, 1], [2, 1]])
Y = np.array([[1.0], [0], [1], [0]])


def trained(x, y, **settings):
    model = nn.MLP([2, 3, 1], rng=0)
    descend(model, x, y, epochs=3, batch_size=3, rng=0, **settings)
    return weights(model)


def spoiled(array, index, item):
    array = array.astype(object)
    array[index] = item
    return array.tolist()


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X.tolist(), Y.ravel().tolist()),
        (X.astype(np.uint8), Y.astype(bool)),
        (X.astype(np.float32), tuple(Y.astype(int))),
        (np.asfortranarray(X), Y.astype(object)),
        (Value(X), Value(Y)),
    ],
)
def test_data_as_people_hold_it_trains_like_clean_arrays(x, y, compile):
    assert_array_equal(trained(x, y, compile=compile), trained(X, Y, compile=compile))


def test_dataframes_are_taken_by_position():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": X[:, 0].astype(int), "b": X[:, 1] > 0, "y": Y[:, 0]}, index=[9, 3, 7, 1])
    expected = trained(X, Y, sample_weight=[1, 2, 2, 3])
    for given in (frame, frame.convert_dtypes()):
        assert_array_equal(trained(given[["a", "b"]], given["y"], sample_weight=given["a"] + 1), expected)


def test_faults_in_dataframes_are_named():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(X, columns=["wing", "antenna"], copy=True)
    with pytest.raises(ValueError, match="same order"):
        trained(frame, Y, validation=(frame[["antenna", "wing"]], Y))
    frame.loc[2, "antenna"] = None
    with pytest.raises(ValueError, match=r"row 2, column 1 \('antenna'\)"):
        trained(frame, Y)
    with pytest.raises((TypeError, ValueError), match="row 2, column 1"):
        trained(frame.convert_dtypes(), Y)


def test_the_callers_arrays_are_only_read(compile):
    x, y = X.copy(), Y.copy()
    x.flags.writeable = y.flags.writeable = False
    assert_array_equal(trained(x, y, compile=compile), trained(X, Y, compile=compile))


def test_a_users_loss_gets_targets_shaped_like_the_predictions():
    def squared(prediction, target):
        return ((prediction - target) ** 2).mean()

    assert trained(X, Y.ravel(), loss=squared) == pytest.approx(trained(X, Y))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": np.ones((4, 3))}, r"Linear\(2, 3\) needs 2 columns.*\(4, 3\)"),
        ({"x": X.T, "y": Y.T}, "transpose"),
        ({"y": Y[:3]}, "X has 4 rows but Y has 3"),
        ({"y": X}, r"shape \(4, 1\) but targets of shape \(4, 2\)"),
        ({"x": [], "y": []}, "X is empty"),
        ({"x": 1.0}, "single number"),
        ({"x": [[1, 2], [3]]}, "different lengths"),
        ({"x": spoiled(X, (2, 1), np.nan)}, "X has nan at row 2, column 1"),
        ({"x": np.ma.masked_equal(X, 2)}, "X has nan at row 3, column 0"),
        ({"y": spoiled(Y, (3, 0), -np.inf)}, "Y has -inf at row 3, column 0"),
        ({"x": spoiled(X, (1, 0), None)}, "None at row 1, column 0"),
        ({"x": spoiled(X, (2, 1), "n/a")}, "text 'n/a' at row 2, column 1"),
        ({"y": ["Af", "Apf", "Af", "Af"]}, "Y has the text 'Af'"),
        ({"x": X + 1j}, "complex"),
        ({"sample_weight": [1, 1, 1, 2], "loss": lambda p, t: p.sum()}, "fit calls loss"),
        ({"sample_weight": [1, 1]}, "each of 4 rows"),
        ({"sample_weight": [1, 1, -1, 1]}, "not negative"),
        ({"validation": (X[:, :1], Y)}, "validation X has shape"),
        ({"validation": (X, spoiled(Y, (0, 0), np.nan))}, "validation Y has nan"),
        ({"validation": (X, X)}, "targets of shape"),
        ({"validation": 20}, "fraction"),
        ({"validation": 0.95}, "leaves none"),
        ({"y": Y * 2, "loss": nn.binary_cross_entropy_with_logits, "batch_size": 1}, "from 0 to 1"),
        ({"loss": lambda p, t: (p - t) ** 2}, r"\.mean\(\)"),
        ({"loss": lambda p, t: ((p.data - t) ** 2).mean()}, r"\.data"),
        ({"loss": lambda p, t: np.log(-1 - p * p).mean()}, "before training"),
        ({"loss": "mse"}, "function"),
        ({"lr": -0.1}, "learning rate"),
        ({"epochs": -1}, "epochs"),
        ({"batch_size": 0}, "batch_size"),
        ({"goal": np.nan}, "goal"),
        ({"time_limit": -1}, "time_limit"),
        ({"progress": "yes"}, "progress"),
    ],
)
def test_bad_input_is_named_before_any_weight_moves(change, cause):
    model = nn.MLP([2, 3, 1])
    before = weights(model)
    with pytest.raises((ValueError, TypeError), match=cause):
        descend(model, **{"x": X, "y": Y} | change)
    assert_array_equal(weights(model), before)


def test_data_too_large_for_float32_is_named():
    with pytest.raises(ValueError, match="too large for float32"):
        descend(line().astype(np.float32), [1, 1e100], [1, 2])


@pytest.mark.parametrize("own_too", [False, True])
def test_another_models_optimiser_is_refused(own_too):
    model, other = line(), line()
    with pytest.raises(ValueError, match="another model"):
        bp.fit(model, [1, 2], [3, 4], optim.SGD(other.parameters() + model.parameters() * own_too))
    assert not weights(model).any() and not weights(other).any()


def test_a_weight_that_was_computed_once_and_would_never_learn_is_refused():
    model = line()
    model.weight = Value([[1.0]]) * 0.1
    with pytest.raises(ValueError, match="weight was computed"):
        descend(model)


@pytest.mark.parametrize("column", [False, True])
@pytest.mark.parametrize(
    "loss",
    [
        lambda p, y: ((p - y) ** 2).mean(),
        lambda p, y: ((p[:, 0] - y) ** 2).mean(),
        lambda p, y: ((p - y[:, None]) ** 2).mean(),
    ],
    ids=["written for a column", "written for a vector", "making its own column"],
)
@pytest.mark.parametrize("optimizer", [lambda p: bp.optim.SGD(p, 0.3), bp.optim.LevenbergMarquardt])
def test_a_users_loss_gets_targets_that_do_not_broadcast(loss, column, optimizer):
    model, x = nn.Linear(1, 1), np.linspace(-1, 1, 50)
    y = 2 * (x[:, None] if column else x)
    bp.fit(model, x, y, optimizer(model.parameters()), loss, epochs=200, validation=(x, 2 * x))
    assert model.weight.item() == pytest.approx(2)


def test_boolean_targets_stay_boolean(compile):
    model, x = nn.Linear(1, 1), np.linspace(-1, 1, 20)

    def loss(score, y):
        return np.where(~y, score, -score).softplus().mean()

    bp.fit(model, x, x > 0, bp.optim.SGD(model.parameters(), 1), loss, epochs=50, compile=compile)
    assert ((model(x).data[:, 0] > 0) == (x > 0)).all()


def test_pandas_rows_in_different_orders_are_refused():
    x = pytest.importorskip("pandas").Series([0.0, 1.0, 2.0])
    with pytest.raises(ValueError, match=r"Y\.loc\[X\.index\]"):
        bp.fit(nn.Linear(1, 1), x[::-1], 2 * x)


class Bigram(nn.Module):
    def __init__(self, look_up=lambda table, x: table[x]):
        self.table, self.look_up = Value(np.zeros((5, 5))), look_up

    def forward(self, x):
        return self.look_up(self.table, x)


IDS = np.arange(20) % 5


@pytest.mark.parametrize(
    ("x", "look_up"),
    [
        (IDS, lambda table, x: table[x]),
        (IDS.tolist(), lambda table, x: table[x[:, 0]]),
        (np.c_[IDS, IDS].astype(np.uint8), lambda table, x: table[x].sum(1)),
    ],
)
def test_token_ids_index_a_table(x, look_up, compile):
    model, y = Bigram(look_up), (IDS + 1) % 5
    settings = {"epochs": 30, "batch_size": 8, "validation": (x[:5], y[:5]), "compile": compile}
    history = bp.fit(model, x, y, loss=nn.cross_entropy, **settings)
    assert model.table.data.argmax(1).tolist() == [1, 2, 3, 4, 0] and history.best_epoch == 30


def test_token_ids_index_a_plain_array():
    model = Bigram(lambda table, x: np.eye(5)[x] @ table)
    assert bp.fit(model, IDS, 100 * np.eye(5)[IDS], validation=0.2, rng=0).final_loss < 1e-9


def test_bad_token_ids_are_named():
    with pytest.raises(IndexError, match="5 is out of bounds"):
        bp.fit(Bigram(), IDS + 1, IDS, loss=nn.cross_entropy)
    with pytest.raises(ValueError, match="validation X must hold whole numbers"):
        bp.fit(Bigram(), IDS, IDS, loss=nn.cross_entropy, validation=(IDS / 2, IDS))


def test_integer_pixels_train_exactly_as_floats_do_in_a_model_that_would_overflow_them():
    def run(x):
        rng = np.random.default_rng(0)
        model = nn.Sequential(lambda x: x * x * rng.random() / 6e4, nn.Linear(2, 1, rng=0))
        return bp.fit(model, x, Y, epochs=3).loss

    assert run((100 * X).astype(np.uint8)) == run(100 * X)


def test_a_generator_is_told_to_become_a_list():
    with pytest.raises(TypeError, match=r"X is a generator.*list\(\.\.\.\)"):
        bp.fit(nn.Linear(1, 1), (x for x in range(3)), [0, 1, 2])
