import io
import json
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.exports.models import BUILT_IN, MODELS, Net, X, tied
from tinygrad_bp import Value, nn


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.npz"


def assert_same_bits(a, b):
    assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def rewrite(path, objects=lambda objects: None, write=np.savez, **changes):
    with np.load(path) as file:
        arrays = dict(file)
    description = json.loads(arrays["__parts__"].item())
    objects(description["objects"])
    write(path, **arrays | {"__parts__": json.dumps(description).encode()} | changes)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", MODELS)
def test_loaded_models_predict_bit_for_bit(name, dtype, path):
    model = MODELS[name]().astype(dtype)
    bp.save(model, path)
    for loaded in [bp.load(path, MODELS[name]())] + ([bp.load(path)] if name in BUILT_IN else []):
        assert_same_bits(loaded(Value(X.astype(dtype))).data, model(Value(X.astype(dtype))).data)
        assert (type(loaded), repr(loaded)) == (type(model), repr(model))


def test_sharing_freezing_names_and_settings_are_kept(path):
    model = tied()
    model[1].bias.name = "β"
    model[1].weight = Value(np.asfortranarray(X[:3]))
    bp.save(model, path)
    loaded = bp.load(path)
    assert loaded[1] is loaded[2][1] and loaded[0].weight is loaded[3].weight
    assert (loaded[0].bias, loaded[4].axis, loaded[1].bias.name) == (None, 1, "β")
    assert [name for name, _ in loaded.named_parameters()] == ["0.weight", "1.weight", "1.bias", "3.bias"]
    assert [p.requires_grad for p in loaded.parameters()] == [True, True, True, False]
    assert_same_bits(loaded(X).data, model(X).data)


def test_a_loaded_model_trains_as_the_original(path):
    model = nn.MLP([3, 4, 1])
    bp.save(model, path)
    losses = [bp.fit(m, X, X[:, 0], epochs=3, progress=False).final_loss for m in (model, bp.load(path))]
    assert losses[0] == losses[1]


@pytest.mark.parametrize("name", ["format1.npz", "format2.npz"])
def test_every_format_still_opens(name):
    """The files are never rewritten: they stand for those that users have."""
    model = bp.load(Path(__file__).with_name(name))
    x = np.array([[1.0, 2.0], [-3.0, 0.5]])
    z = (x - [1, -1]) * [0.5, 2]
    w, b = np.array([[0.25, -0.5], [1.5, 0.125]]), np.array([0.5, -1])
    first = np.tanh(z @ w.T + b) @ w.T + b
    second = 1 / (1 + np.exp(-np.maximum(z @ w.T, 0)))
    powers = np.exp((first + second) / 2)
    np.testing.assert_allclose(model(x).data, powers / powers.sum(1, keepdims=True), rtol=1e-14)
    mlp, other = model[1].members
    assert type(mlp) is nn.MLP and mlp[0] is mlp[2] and other[0].weight is mlp[0].weight
    assert mlp[0].bias.dtype == np.float32 and not mlp[0].bias.requires_grad
    assert model.parameters() == [mlp[0].weight, mlp[0].bias]


def test_plain_data_in_format_2_still_opens():
    notes = bp.load(Path(__file__).with_name("format2.npz")).notes
    assert notes.pop("rng").random() == np.random.default_rng(5).random()
    assert notes.pop("labels").tolist() == ["a", None] and notes.pop("days").tolist() == [3, 4]
    assert notes == {"columns": ("wing", "β"), "losses": [0.5] * 40, 3: {True}, "gain": np.float32(0.1)}


def test_format_1_fills_an_instance_or_leaves_it_alone():
    path = Path(__file__).with_name("format1.npz")
    model = bp.load(path)
    wanted = model(X[:, :2]).data
    model.parameters()[0].data = np.zeros((2, 2))
    assert_same_bits(bp.load(path, model)(X[:, :2]).data, wanted)
    with pytest.raises(ValueError, match="the whole is a Sequential in the file, but a Linear"):
        bp.load(path, nn.Linear(2, 2))


def test_numpy_alone_reads_the_weights_by_their_state_dict_names(path):
    model = nn.MLP([3, 4, 1])
    bp.save(model, path)
    with np.load(path, allow_pickle=False) as file:
        assert set(file) == {"__format__", "__parts__", *model.state_dict()}
        assert_same_bits(file["2.weight"], model[2].weight.data)


def test_saving_and_loading_draw_no_random_numbers(path):
    model = MODELS["regressor"]()
    bp.manual_seed(3)
    bp.save(model, path)
    bp.load(path)
    assert nn.randomness.generator().random() == np.random.default_rng(3).random()


class Features(nn.Module):
    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.mean, self.waves, self.gain = rng.normal(size=3), [rng.normal(size=(3, 2))], rng.random()
        self.file, self.computed, self.later = Value(rng.random()), 0.1 * Value(rng.random()), None

    def forward(self, x):
        self.seen = np.sin((x - self.mean) @ self.waves[0]) * self.gain * self.file + self.computed
        return self.seen + self.later


def test_plain_numbers_in_a_users_module_are_kept_too(path):
    model = nn.Sequential(Features(0), nn.Linear(2, 1), np.tanh)
    model[0].later = np.arange(2)
    wanted = model(X).data
    bp.save(model, path)
    fresh = nn.Sequential(Features(1), nn.Linear(2, 1), np.tanh)
    assert bp.load(path, fresh) is fresh
    assert_same_bits(fresh(X).data, wanted)


class Tanh(nn.Module):
    """Named like a built-in layer."""


@pytest.mark.parametrize(("layer", "name"), [(Net(None), "Net"), (np.sin, "sin"), (Tanh(), "Tanh")])
def test_a_users_own_code_needs_an_instance(layer, name, path):
    bp.save(nn.Sequential(nn.Linear(1, 3), nn.Sequential(layer)), path)
    with pytest.raises(ValueError, match=rf"uses {name}.*bp.load\(path, model\)"):
        bp.load(path)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (nn.MLP([3, 3, 2]), r"'2.weight' is a Value, shape \[3, 3\] in the file"),
        (nn.MLP([3, 3, 3], "relu"), "'1' is a Tanh in the file, but a ReLU in the model"),
        (nn.MLP([3, 3, 3, 3]), "'3' is missing in the file"),
        (nn.Sequential(*nn.MLP([3, 3, 3]), np.exp), "'3' is missing in the file, but the function exp"),
        (nn.Sequential(shared := nn.Linear(3, 3), nn.Tanh(), shared), "tied to 0.weight"),
    ],
)
def test_another_architecture_is_refused_and_left_untouched(other, message, path):
    bp.save(nn.MLP([3, 3, 3]), path)
    before = other(X).data
    with pytest.raises(ValueError, match=message):
        bp.load(path, other)
    assert_same_bits(other(X).data, before)


def test_a_file_cut_off_or_changed_anywhere_never_gives_other_numbers(path):
    saved, model = nn.Linear(3, 1), nn.Linear(3, 1)
    bp.save(saved, path)
    whole, before = path.read_bytes(), model(X).data
    for end in range(0, len(whole), 7):
        path.write_bytes(whole[:end])
        with pytest.raises(ValueError, match="cut off"):
            bp.load(path, model)
        path.write_bytes(whole[:end] + bytes([whole[end] ^ 0x55]) + whole[end + 1 :])
        other = pickle.loads(pickle.dumps(model))
        try:
            bp.load(path, other)
        except ValueError as error:
            assert "net.npz" in str(error)
            assert_same_bits(other(X).data, before)
        else:  # The byte was one that means nothing, such as a date.
            assert_same_bits(other(X).data, saved(X).data)
    assert_same_bits(model(X).data, before)


@pytest.mark.parametrize(
    "write",
    [
        lambda file: file.write(b"wing,antenna\n1,2\n"),
        lambda file: pickle.dump({"weight": 1}, file),
        lambda file: np.save(file, X),
        lambda file: np.savez(file, weight=X),
    ],
)
def test_a_foreign_file_is_named_as_such(write, path):
    with path.open("wb") as file:
        write(file)
    with pytest.raises(ValueError, match="not a model file"):
        bp.load(path)


def test_a_newer_file_asks_for_an_upgrade(path):
    np.savez(path, __format__=3)
    with pytest.raises(ValueError, match=r"format 3.*Upgrade"):
        bp.load(path)


def test_a_file_that_was_zipped_again_or_written_big_endian_opens(path):
    model = nn.Linear(3, 2)
    bp.save(model, path)
    rewrite(path, write=np.savez_compressed, weight=model.weight.data.astype(">f8"))
    assert_same_bits(bp.load(path)(X).data, model(X).data)


def chain(length, width):
    """Each level holds the next one `width` times: a few lines can stand for millions of layers."""

    def change(objects):
        objects.clear()
        for place in range(0, 2 * length, 2):
            objects.append(built_in("Sequential", layers=[place + 1]))
            objects.append({"kind": "list", "items": [[place + 2]] * width})
        objects.append(built_in("Tanh"))

    return change


def built_in(name, **attributes):
    return {"kind": "Module", "type": name, "from": "tinygrad_bp.nn", "attributes": attributes}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": np.array([[print]], object)}, "damaged"),
        ({"weight": np.ones((2, 3), np.float16)}, "damaged"),
        ({"__format__": "one"}, "damaged"),
        ({"__parts__": b"[" * 100_000}, "damaged"),
        ({"__parts__": b"[]"}, "damaged"),
        ({"objects": lambda objects: objects[1].update(shape=[10**6, 10**6])}, "damaged"),
        ({"objects": lambda objects: objects[2].update(trained="yes")}, "damaged"),
        ({"objects": lambda objects: objects[2].update(objects[1])}, "damaged"),
        ({"objects": lambda objects: objects[1].update(kind="eval")}, "damaged"),
        ({"objects": lambda objects: objects[0].update(type="Transformer")}, "damaged"),
        ({"objects": lambda objects: objects[0].update(type="mse_loss")}, "damaged"),
        ({"objects": lambda objects: objects[0].update({"from": "pathlib", "type": "Path"})}, "damaged"),
        ({"objects": lambda objects: objects[0]["attributes"].update(bias=[99])}, "damaged"),
        ({"objects": chain(500, 1)}, "too large"),
        ({"objects": chain(17, 2)}, "too large"),
        ({"weight": np.broadcast_to(0.0, (3000, 1000)), "write": np.savez_compressed}, "too large"),
    ],
)
def test_nonsense_in_a_file_is_refused(changes, message, path):
    bp.save(nn.Linear(3, 2), path)
    rewrite(path, **changes)
    with pytest.raises(ValueError, match=message):
        bp.load(path)


def test_a_huge_declared_array_is_refused_before_it_is_allocated(path):
    bp.save(nn.Linear(3, 2), path)
    with zipfile.ZipFile(path) as file:
        entries = {name: file.read(name) for name in file.namelist()}
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**9,)})
    with zipfile.ZipFile(path, "w") as file:
        for name, contents in (entries | {"weight.npy": header.getvalue()}).items():
            file.writestr(name, contents)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="0 bytes are declared as float64"):
            bp.load(path)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_a_model_that_could_not_be_loaded_is_not_saved(path):
    deep, transposed = nn.Linear(1, 1), nn.Linear(2, 2)
    for _ in range(150):
        deep = nn.Sequential(deep)
    transposed.weight = transposed.weight.T
    for model, message in ((deep, "nested 100 deep"), (transposed, "computed Value")):
        with pytest.raises(ValueError, match=message):
            bp.save(model, path)
    assert not path.exists()
