"""After `load`, a model predicts as it did, or an error or a warning has named the attribute."""

import collections
import dataclasses
import datetime
import enum
import functools
import logging
import random
import threading
import types
import weakref
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.exports.models import X
from tinygrad_bp import Value, nn

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.npz"


class Holder(nn.Module):
    def __init__(self, thing):
        self.layer, self.thing = nn.Linear(3, 1), thing

    def forward(self, x):
        return self.layer(x), self.thing


def reloaded(thing, other, path):
    bp.save(Holder(thing), path)
    return bp.load(path, Holder(other)).thing


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    gain: float = 1.0
    columns: tuple = ()


class Options(dict):
    pass


Point = collections.namedtuple("Point", "x y")
Mode = enum.Enum("Mode", "SUM MEAN")

PLAIN = [
    *(7, 10**30, True, "β\0", -0.0, float("nan"), 1j, b"\0raw", None, ..., range(1, 9, 2), slice(2, None)),
    *([1, 2.0, "3", None], (0.5, (1,)), {"a": 1.0, 2: [3], (4, 5): {}}, {1, (2,)}, frozenset({2.5})),
    *([0.1] * 99, [2**63] * 99, [-3] * 99, [True] * 99, ["é", ""] * 99, ["\0"] * 99, [np.float32(0.1)] * 99),
    *(
        np.float32(0.1),
        np.uint8(3),
        np.bool_(True),
        np.str_("a"),
        np.datetime64("2020-01-02"),
        np.dtype("f4"),
    ),
    *(
        np.arange(6).reshape(2, 3).astype(dtype)
        for dtype in ("?", "i1", "u8", "f2", "c16", "U3", "S2", "m8[s]")
    ),
    *(np.array(2.0), np.empty((0, 2)), np.array([["a", None], [1, 2.5]], object), np.array(["ab", "c"], "T")),
    *(np.array([(1, 2.5)], [("ñ翼", "i4"), ("b", "f8")]), np.ma.masked_less([1.0, 2.0], 1.5)),
    *(collections.OrderedDict(b=1, a=2), collections.deque([1.5], 3), types.SimpleNamespace(gain=2, on=True)),
    *(datetime.datetime(2020, 1, 2, 3), datetime.date(2020, 1, 2), datetime.timedelta(1, 2)),
    *(Decimal("0.10"), Path("runs/1")),
]


@pytest.mark.parametrize("placeholder", [None, 0, [], np.zeros(3)], ids=repr)
def test_plain_data_takes_the_place_of_whatever_the_instance_has(placeholder, path):
    for thing in PLAIN:
        loaded = reloaded(thing, placeholder, path)
        assert (type(loaded), repr(loaded)) == (type(thing), repr(thing))


def test_plain_data_on_built_in_layers_needs_no_instance(path):
    model = nn.Linear(3, 1)
    model.things = PLAIN
    bp.save(model, path)
    assert repr(bp.load(path).things) == repr(PLAIN)


@pytest.mark.parametrize(
    ("thing", "other"),
    [
        (Settings(2.0, ("a",)), Settings()),
        (Point(1, 2.0), Point(0, 0)),
        (Mode.MEAN, Mode.SUM),
        (Options(a=1), Options()),
        (collections.defaultdict(list, a=[1]), collections.defaultdict(list)),
        (collections.Counter("aab"), collections.Counter()),
        (Fraction(1, 3), Fraction(1)),
        (functools.partial(np.clip, a_min=0.5), functools.partial(np.clip, a_min=0)),
        ([Point(1, 2), Point(3, 4)], [Point(0, 0)]),
    ],
    ids=lambda thing: type(thing).__name__,
)
def test_objects_of_a_class_that_the_instance_holds_are_restored_and_its_own_left_alone(thing, other, path):
    before = repr(other)
    assert repr(reloaded(thing, other, path)) == repr(thing)
    assert repr(other) == before  # Another model may share it.


def test_pandas_objects_are_restored(path):
    pd = pytest.importorskip("pandas")
    days = pd.date_range("2020-01-01", periods=3, tz="Europe/Paris", name="day")
    columns = {
        "number": np.float32([1, np.nan, 3]),
        "text": ["a", None, "c"],
        "object": pd.Series(["a", "b", "c"], days, object),
        "kind": pd.Categorical(["x", "y", "x"], ["y", "x"], ordered=True),
        "count": pd.array([1, None, 3], "Int64"),
        "when": pd.to_datetime(["2020-01-01", None, "2021-01-01"]),
    }
    frame = pd.DataFrame(columns, days)
    for table in (frame, frame.set_index(["kind", "count"]), frame.reset_index(), frame[[]], frame[:0]):
        pd.testing.assert_frame_equal(reloaded(table, None, path), table, check_exact=True)
    for order in "CF":
        table = pd.DataFrame(np.array(X, order=order), copy=False)
        assert reloaded(table, None, path).to_numpy().strides == table.to_numpy().strides
    means = pd.DataFrame(X, columns=list("abc")).mean()
    pd.testing.assert_series_equal(reloaded(means, means * 0, path), means, check_exact=True)
    pd.testing.assert_index_equal(reloaded(frame.columns, None, path), frame.columns)


def test_fitted_scikit_learn_objects_are_restored(path):
    pytest.importorskip("sklearn")
    from sklearn.decomposition import PCA
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler

    class Lazy(Holder):
        def prepare(self, x):
            self.thing = StandardScaler().fit(x)

    for make in (StandardScaler, OneHotEncoder, lambda: make_pipeline(MinMaxScaler(), PCA(2))):
        fitted = make().fit(X)
        for other in (make(), make().fit(X + 1)):
            assert not (reloaded(fitted, other, path).transform(X) != fitted.transform(X)).sum()
    model = Lazy(None)
    model.prepare(X)
    bp.save(model, path)
    assert (bp.load(path, Lazy(None)).thing.transform(X) == model.thing.transform(X)).all()
    with pytest.raises(ValueError, match="'thing' is a StandardScaler in the file, but None"):
        reloaded(model.thing, None, path)


@pytest.mark.parametrize(
    "make",
    [
        np.random.default_rng,
        lambda seed: np.random.Generator(np.random.MT19937(seed)),
        lambda seed: np.random.Generator(np.random.Philox(seed)),
        np.random.RandomState,
        random.Random,
    ],
)
def test_random_generators_go_on_where_they_were(make, path):
    generator = make(1)
    generator.random()
    loaded = [reloaded(generator, other, path) for other in (None, make(2))]
    assert loaded[0].random() == loaded[1].random() == generator.random()


def scaled(gain):
    return lambda x: gain * x


def double(x):
    return 2 * x


CODE = [
    *(
        np.tanh,
        np.sin,
        np.sum,
        abs,
        bp.relu,
        bp.sigmoid,
        Value.tanh,
        Value.relu,
        double,
        np.float32,
        np.float64,
    ),
    *(scaled(2), scaled(3), lambda x: x + 1, lambda x, k=1: x * k, lambda x, k=2: x * k),
    *(lambda x, *, k=1: x * k, lambda x, *, k=2: x * k),
    *(bp.jit(double), bp.jit(np.cos), types.MappingProxyType({"a": 1}), types.MappingProxyType({"a": 2})),
]


def test_what_a_file_cannot_rebuild_must_be_the_same_in_the_instance(path):
    for thing in CODE:
        bp.save(Holder(thing), path)
        for other in [*CODE, None]:
            model = Holder(other)
            if other is thing:
                assert bp.load(path, model).thing is thing
                continue
            weight = model.layer.weight.data.copy()
            with pytest.raises(ValueError, match=r"'thing' is .*keep=\['thing'\]"):
                bp.load(path, model)
            assert model.thing is other and (model.layer.weight.data == weight).all()


def test_a_function_is_recognised_when_made_again(path):
    assert reloaded(scaled(np.ones(2)), scaled(np.ones(2)), path)(3).tolist() == [3, 3]
    in_script, in_notebook = {}, {"np": np}
    exec("import numpy as np\nf = lambda x: np.tanh(x) if x else 0", in_script)
    exec("f = lambda x: np.tanh(x) if x else 0", in_notebook)
    assert reloaded(in_script["f"], in_notebook["f"], path) is in_notebook["f"]


def test_a_function_is_matched_by_its_name_whatever_its_code(path):
    assert reloaded(lambda x: x + 1, lambda row: row - 1, path)(3) == 2
    elsewhere = {"__name__": "elsewhere"}
    exec("def double(row): return row + row", elsewhere)
    assert reloaded(double, elsewhere["double"], path) is elsewhere["double"]


def test_renamed_closure_variables_do_not_swap_their_weights(path):
    a, b, y, z = (nn.Linear(3, 3) for _ in range(4))
    with pytest.raises(ValueError, match="'thing' is the function <lambda>"):
        reloaded(lambda x: b(a(x)), lambda x: y(z(x)), path)


def test_weights_that_only_a_function_holds_are_restored(path):
    def build():
        hidden = nn.Linear(3, 2)
        return nn.Sequential(lambda x: hidden(x))

    model = build()
    bp.save(model, path)
    assert (bp.load(path, build())(X).data == model(X).data).all()


def test_keep_leaves_an_attribute_as_the_instance_has_it(path):
    saved = Holder(np.tanh)
    bp.save(saved, path)
    loaded = bp.load(path, Holder(np.sin), keep=["thing"])
    assert loaded.thing is np.sin and (loaded.layer(X).data == saved.layer(X).data).all()
    with pytest.raises(ValueError, match=r"keep names \['thnig'\]"):
        bp.load(path, Holder(np.tanh), keep=["thnig"])


def test_state_that_cannot_be_seen_is_an_error(path):
    with pytest.raises(ValueError, match="'thing' is a _local whose contents could not be saved"):
        reloaded(threading.local(), threading.local(), path)


class Centred(nn.Module):
    def __init__(self, start):
        self.layer, self.mean = nn.Linear(3, 1), start

    def forward(self, x):
        if x.shape[0] > 5:
            with bp.no_grad():
                self.mean = 0.9 * self.mean + 0.1 * Value(x).mean(0)
        return self.layer(x - self.mean) * getattr(self, "gain", 1)


@pytest.mark.parametrize(
    "start", [lambda: 0, lambda: Value(0.0, None, False), lambda: Value(X[0], None, False)]
)
def test_a_mean_rebound_under_no_grad_is_restored_and_is_no_parameter(start, path):
    model = Centred(start())
    model(X)
    model.gain = 3
    bp.save(model, path)
    loaded = bp.load(path, Centred(start()))
    assert (loaded(X[:2]).data == model(X[:2]).data).all() and (loaded(X).data == model(X).data).all()
    assert len(loaded.parameters()) == 2


@pytest.mark.parametrize("thing", [Value([1.0, 2.0]), nn.MLP([2, 3, 1])], ids=["Value", "Module"])
def test_parameters_may_replace_a_placeholder_but_not_the_reverse(thing, path):
    assert repr(reloaded(thing, None, path)) == repr(thing)
    with pytest.raises(ValueError, match=r"'thing.*' is missing in the file"):
        reloaded(None, thing, path)


def test_a_layer_without_a_bias_does_not_gain_one(path):
    bp.save(nn.Linear(3, 1), path)
    with pytest.raises(ValueError, match=r"'bias' is a Value, shape .* but None"):
        bp.load(path, nn.Linear(3, 1, bias=False))


class Gained(Holder):
    offset = 0

    @functools.cached_property
    def norm(self):
        return np.linalg.norm(self.layer.weight.data)

    def forward(self, x):
        return self.layer(x) * getattr(self, "gain", 1) / self.norm + self.offset


def test_an_attribute_that_only_the_instance_has_stays_with_a_warning(path):
    bp.save(Gained(None), path)
    model = Gained(None)
    model.gain, model.notes, model.logger = 2, "mine", logging.getLogger("net")
    with pytest.warns(UserWarning, match=r"keep=\['gain', 'notes'\]"):
        bp.load(path, model)
    bp.load(path, model, keep=["gain", "notes"])
    assert (model.gain, model.notes, model.logger.name) == (2, "mine", "net")


def test_what_the_saved_model_took_from_its_class_is_taken_from_there_again(path):
    saved, model = Gained(None), Gained(None)
    bp.save(saved, path)
    model.offset = 5
    model(X)
    assert (bp.load(path, model)(X).data == saved(X).data).all() and model.offset == 0


def test_an_attribute_that_the_class_has_gained_stays_with_a_warning(path):
    class Slotted(Holder):
        __slots__ = ("thing",)

    for kind in (Holder, Slotted):
        old = kind(1)
        del old.thing
        bp.save(old, path)
        with pytest.warns(UserWarning, match=r"keep=\['thing'\]"):
            assert bp.load(path, kind(1)).thing == 1


def test_sharing_and_cycles_are_kept(path):
    shared, loop, zeros = np.ones(2), [], np.zeros(2)
    loop.append(loop)
    a, b, c = reloaded([shared, shared, loop], [np.ones(2), np.ones(2), []], path)
    assert a is b and c[0] is c
    a, b = reloaded([np.zeros(2), np.zeros(2)], [zeros, zeros], path)
    assert a is not b


class Chatty(nn.Module):
    def __init__(self, log):
        self.layer, self.losses, self.lock, self.log = nn.Linear(3, 1), [], threading.Lock(), log
        self.logger, self.started = logging.getLogger(f"net{id(self)}"), datetime.datetime.now()
        self.optimizer, self.me = bp.optim.Adam(self.parameters()), weakref.ref(self)
        self.run, self.again = self.forward, lambda x: self.layer(x)

    def forward(self, x):
        with self.lock:
            self.logger.debug("%s %s %s %s %s", self.started, self.me(), self.run, self.again, self.optimizer)
            print(len(self.losses), file=self.log)
            self.seen = self.layer(x)
        return self.seen


def test_harmless_extras_do_not_get_in_the_way(path, tmp_path):
    with open(tmp_path / "a.log", "w") as first, open(tmp_path / "b.log", "w") as second:
        model, fresh = Chatty(first), Chatty(second)
        model.history = bp.fit(model, X, X[:, 0], optimizer=model.optimizer, epochs=2, progress=False)
        model.losses += [model(X).sum() for _ in range(3)]
        earlier = fresh(X)
        numbers = earlier.data.copy()
        bp.save(model, path)
        bp.load(path, fresh)
        assert (fresh(X).data == model(X).data).all() and (earlier.data == numbers).all()
    assert fresh.history == model.history and fresh.log is second
    assert [loss.item() for loss in fresh.losses] == [loss.item() for loss in model.losses]
    assert list(fresh.state_dict()) == ["layer.weight", "layer.bias"]


def test_an_extra_that_cannot_be_rebuilt_and_that_the_instance_lacks_is_left_out_with_a_warning(path):
    model = nn.MLP([3, 2, 1])
    model.logger, model.notes = logging.getLogger("net"), Settings(2.0, (Value(1.0), nn.Tanh()))
    bp.save(model, path)
    for instance in (None, nn.MLP([3, 2, 1])):
        with pytest.warns(UserWarning, match=r"\['notes'\] could not be restored"):
            loaded = bp.load(path, instance)
        assert (loaded(X).data == model(X).data).all() and not hasattr(loaded, "notes")


def test_an_extra_on_a_users_class_is_left_out_with_a_warning(path):
    model = Holder(None)
    model.args = np.tanh
    bp.save(model, path)
    with pytest.warns(UserWarning, match=r"\['args'\] could not be restored"):
        bp.load(path, Holder(None))


def test_an_attribute_that_the_class_declares_is_never_left_out(path):
    class Squashed(nn.Module):
        squash = np.sin

    model = Squashed()
    model.squash = np.tanh
    for saved, instance in [
        (model, Squashed()),
        (nn.Ensemble(nn.Tanh(), np.sin), None),
        (nn.Softmax(enum.IntEnum("Axis", "COLUMNS").COLUMNS), None),
    ]:
        bp.save(saved, path)
        with pytest.raises(ValueError, match=r"'(squash|members.1|axis)'"):
            bp.load(path, instance)


def test_a_class_is_found_by_its_name_only_if_there_is_one_such(path):
    first, second = types.ModuleType("first"), types.ModuleType("second")
    first.Gain, second.Gain = type("Gain", (), {}), type("Gain", (), {})

    class Sure(Holder):
        def prepare(self):
            self.thing = first.Gain()

    class Unsure(Holder):
        def prepare(self):
            self.thing = first.Gain() if self.training else second.Gain()

    bp.save(Sure(first.Gain()), path)
    assert type(bp.load(path, Sure(None)).thing) is first.Gain
    bp.save(Unsure(second.Gain()), path)
    with pytest.raises(ValueError, match="'thing' is a Gain in the file, but None"):
        bp.load(path, Unsure(None))
    assert type(bp.load(path, Unsure(second.Gain())).thing) is second.Gain


def test_results_that_are_remembered_on_built_in_layers_are_saved(path):
    model = nn.MLP([3, 2, 1])
    model[0].seen, model.loss = model[0](X), model(X).sum()
    bp.save(model, path)
    loaded = bp.load(path)
    assert (loaded[0].seen.data == model[0].seen.data).all() and loaded.loss.item() == model.loss.item()


def by_helper(model, x):
    return model.squash(x)


@pytest.mark.parametrize(
    "forward",
    [lambda self, x: by_helper(self, x), lambda self, x: getattr(self, "SQUASH".lower())(x)],
    ids=["helper", "computed name"],
)
def test_another_function_is_refused_however_forward_reads_it(forward, path):
    kind = type("Indirect", (nn.Module,), {"forward": forward})
    model, other = kind(), kind()
    model.squash, other.squash = np.tanh, np.sin
    bp.save(model, path)
    with pytest.raises(ValueError, match="'squash' is the function tanh in the file, but the function sin"):
        bp.load(path, other)


def test_an_attribute_too_large_for_the_file_is_named_and_the_old_file_stays(path):
    model = Holder([0.123456789012345] * 10**6)  # As text, these numbers too would be over the limit.
    bp.save(model, path)
    model.log = ["epoch done " * 1000] * 2000
    with pytest.raises(ValueError, match=r"too large.*'log'"):
        bp.save(model, path)
    assert bp.load(path, Holder(None)).thing == model.thing


def test_loading_runs_no_code_of_the_classes_that_it_restores(path):
    calls = []

    class Watched:
        def __setstate__(self, state):
            calls.append("setstate")

        def __setattr__(self, name, item):
            calls.append("setattr")

    thing = Watched()
    vars(thing)["gain"] = 2
    assert reloaded(thing, Watched(), path).gain == 2 and not calls


def test_any_layer_that_nn_exports_is_rebuilt_with_no_instance(path, monkeypatch):
    class Picker(nn.Module):
        def __init__(self):
            self.columns, self.kinds = ("a", "b"), {"a": np.array(["x", "y"], object)}
            self.table, self.count = Value(X), Value(3.0, requires_grad=False)

    monkeypatch.setattr(nn, "Picker", Picker, raising=False)
    bp.save(nn.Sequential(Picker()), path)
    assert repr(vars(bp.load(path)[0])) == repr(vars(Picker()))
