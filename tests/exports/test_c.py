"""What only the C export does. The tests that read the text alone need no compiler."""

import ast
import re

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.exports.models import MODELS, Net, X
from tests.exports.readers import compiled, from_c, row_by_row
from tinygrad_bp import Value, nn
from tinygrad_bp.exports.c.expressions import EXPRESSIONS, CFunction

DTYPES = [np.float64, np.float32]


def source_of(model, folder, name="net.c", **options):
    bp.export(model, folder / name, **options)
    return (folder / name).read_text("utf-8")


def working_arrays(text):
    return [int(size) for size in re.findall(r"double h\d+\[(\d+)\];", text)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kind_of_model_compiles_cleanly_and_predicts_the_same(dtype, tmp_path):
    models = {name.replace(" ", "_") + ".c": make().astype(dtype) for name, make in MODELS.items()}
    x, slack = X.astype(dtype), 1e-12 if dtype is np.float64 else 2e-5
    sources = [source_of(model, tmp_path, name, example=x[:2]) for name, model in models.items()]
    (tmp_path / "all.c").write_text("".join(sources))
    library = compiled(tmp_path / "all.c")
    for name, model in models.items():
        wanted, got = model(Value(x)).data, row_by_row(library, tmp_path / name)(x)
        np.testing.assert_allclose(got, wanted, slack, slack * abs(wanted).max(), err_msg=name, strict=True)


@pytest.mark.parametrize(("dtype", "kind"), [(np.float64, "double"), (np.float32, "float")])
def test_the_file_needs_only_math_h_and_follows_the_dtype(dtype, kind, tmp_path):
    text = source_of(nn.MLP([3, 4, 2], "sigmoid").astype(dtype), tmp_path)
    assert re.findall("#include.*", text) == ["#include <math.h>"]
    assert set(re.findall(r"\b(?:double|float)\b", text)) == {kind}
    assert set(re.findall(r"(?m)^(?!static)\w.*\)", text)) == {
        f"void net_predict(const {kind} *x, {kind} *y)"
    }


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_bit_of_the_weights_is_kept(dtype, tmp_path):
    info, model = np.finfo(dtype), Net(lambda m, x: x * m.gain).astype(dtype)
    edges = [np.inf, -np.inf, np.nan, -0.0, info.max, info.tiny, info.smallest_subnormal, 1e7, 1e16, 0.1]
    numbers = np.concatenate([edges, X.ravel() * 10.0 ** np.linspace(-35, 35, X.size)]).astype(dtype)
    model.gain, ones = Value(numbers), np.ones((2, len(numbers)))
    listed = re.search(r"GAIN.*?\{(.*?),\s*\}", source_of(model, tmp_path, example=ones), re.DOTALL)[1]
    assert np.array([float(n.rstrip("f")) for n in listed.split(",")], dtype).tobytes() == numbers.tobytes()
    got = from_c(model, tmp_path, example=ones)(ones)[0]
    np.testing.assert_array_equal(got, numbers, strict=True)
    assert np.signbit(got[3])


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_function_agrees_with_numpy_on_awkward_numbers(dtype, tmp_path):
    functions = [op for op, form in EXPRESSIONS.items() if isinstance(form, CFunction) and op.name != "round"]

    def each(m, x):
        results = [op(*[x[:, 0], x[:, 1]][: op.arity]) for op in functions]
        return np.stack([*results, *(np.round(x[:, 0], decimals) for decimals in (-1, 0, 1))], axis=1)

    numbers = [np.nan, np.inf, -np.inf, 0, 1, -1, 0.25, -0.7, 2.5, -3, 45]
    x, model = np.array([(a, b) for a in numbers for b in numbers], dtype), Net(each).astype(dtype)
    with np.errstate(all="ignore"):
        wanted = model(Value(x)).data
    got = from_c(model, tmp_path, example=np.full((2, 2), 0.5))(x)
    np.testing.assert_allclose(got, wanted, rtol=50 * np.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_convolutional_network_with_every_kind_of_layer(dtype, tmp_path):
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.GELU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 3, 2, 2), nn.SiLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Dropout()),
        *(nn.Linear(3, 5), nn.LayerNorm(5), nn.LeakyReLU(), nn.Softmax()),
    ).astype(dtype)
    x = np.random.default_rng(0).normal(size=(6, 2, 8, 9)).astype(dtype)
    model(x)  # This moves the running statistics.
    got = from_c(model, tmp_path, example=x)(x)
    np.testing.assert_allclose(got, model.eval()(x).data, rtol=1000 * np.finfo(dtype).eps, strict=True)


def test_ids_that_the_model_refuses_give_nan(tmp_path):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Flatten(), nn.Linear(4, 2))
    predict = from_c(model, tmp_path, example=[[0.0, 1.0]])
    np.testing.assert_allclose(predict([[2, 0]]), model([[2, 0]]).data, rtol=1e-13)
    assert np.isnan(predict([[0, bad] for bad in (-1, 3, 0.5, np.nan, np.inf, 1e300)])).all()


def test_an_index_past_its_own_axis_is_not_read_from_the_next_row(tmp_path):
    model = Net(lambda m, x: m.square.weight[x[:, 0], x[:, 1]])
    got = from_c(model, tmp_path, example=[[0, 1], [1, 2]])([[1, -1], [0, 3]])
    np.testing.assert_array_equal(got, [model.square.weight.data[1, 2], np.nan])


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x: m.square(x).argmax(axis=1),
        lambda m, x: m.square(x) > 0,
        lambda m, x: (x > 0).sum(axis=1) * 2 - x.astype(int).max(axis=1) % 2,
        lambda m, x: m.square(x)[:, :, None].squeeze(),
        lambda m, x: m.square(x)[:, None].squeeze().sum(axis=1),
        lambda m, x: np.broadcast_to(m.square.bias, (len(x), 3)),
        lambda m, x: x,
    ],
)
def test_outputs_may_be_integers_booleans_squeezed_or_constant(formula, tmp_path):
    model = Net(formula)
    wanted = model(Value(X))
    wanted = wanted.data if isinstance(wanted, Value) else wanted
    np.testing.assert_allclose(from_c(model, tmp_path, example=X)(X), wanted, rtol=1e-12, strict=True)


@pytest.mark.parametrize("formula", [lambda m, x: x[:, ::-1], lambda m, x: m.square(x)])
def test_the_output_may_overwrite_the_input(formula, tmp_path):
    model, state = Net(formula), X[0].copy()
    bp.export(model, tmp_path / "net.c", example=X)
    compiled(tmp_path / "net.c", "-O2").net_predict(state.ctypes, state.ctypes)
    np.testing.assert_allclose(state, model(Value(X)).data[0], rtol=1e-12)


def test_layers_and_members_share_their_working_arrays(tmp_path):
    model = nn.Ensemble(*(nn.MLP([3, *[100] * 3, 1]) for _ in range(5)))
    assert 200 <= sum(working_arrays(source_of(model, tmp_path))) < 220


def test_what_needs_only_the_weights_is_worked_out_beforehand(tmp_path):
    model = Net(lambda m, x: x @ np.tanh(m.square.weight.T * m.gain))
    assert working_arrays(source_of(model, tmp_path)) == [3]
    np.testing.assert_allclose(from_c(model, tmp_path)(X), model(Value(X)).data, rtol=1e-12)


def test_large_working_arrays_stay_off_the_stack_unless_asked(tmp_path):
    model, y = nn.MLP([1, 3000, 1]), np.empty(1)
    text = source_of(model, tmp_path)
    assert "ONE THREAD" in text
    assert not re.search(r"(?m)^ +double h\d", text)
    for flags in ([], ["-DTINYGRAD_BP_SCRATCH=auto"]):
        compiled(tmp_path / "net.c", *flags).net_predict(X[0].ctypes, y.ctypes)
        np.testing.assert_allclose(y, model(X[0, :1]).data, rtol=1e-10)


def test_any_stem_gives_a_name_and_files_can_share_a_program(tmp_path):
    names = {
        "my-net.v2": "my_net_v2",
        "2d": "net_2d",
        "_modèle": "modele",
        "翼": "net",
        "M": "M",
        "int": "int",
    }
    model = Net(lambda m, x: (x * m.pi).relu())
    model.pi = Value([1.0, 2, 3])  # M_PI is a macro in many a math.h.
    for stem, name in names.items():
        assert f"void {name}_predict(" in source_of(model, tmp_path, f"{stem}.c", example=X)
    together = "".join((tmp_path / f"{stem}.c").read_text() for stem in names)
    (tmp_path / "all.c").write_text(together)
    assert compiled(tmp_path / "all.c", "-D_XOPEN_SOURCE=700").net_2d_predict


def test_awkward_names_and_labels_stay_in_the_comment(tmp_path):
    model = nn.Linear(3, 1)
    model.columns = ["*/ int main; /*/", "why???/", "翼\\"]
    labels = ["a\n#error\r", "*\\\n/", "\u202e\0\ud800", "??=", "**//**"]
    model.categories = {model.columns[1]: labels}
    comment, code = source_of(model, tmp_path).split("*/")
    assert code.startswith("\n\n#include")
    assert "??" not in comment
    written = map(ast.literal_eval, re.findall(r"(?:x\[\d\] |\d for) (.*)", comment))
    assert list(written) == [*model.columns[:2], *labels, model.columns[2]]
    np.testing.assert_allclose(from_c(model, tmp_path)(X), model(X).data, rtol=1e-12)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda m, x: np.sort(x, axis=1), r"op sort .* no form .*\.py export"),
        (lambda m, x: x * (x > 0).astype(np.uint64), "no type for uint64"),
    ],
)
def test_what_c_cannot_hold_is_refused_and_the_old_file_stays(formula, message, tmp_path):
    (tmp_path / "net.c").write_text("old")
    with pytest.raises(bp.TraceError, match=message):
        bp.export(Net(formula), tmp_path / "net.c", example=X)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
