import copy
import json
import subprocess
import sys

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.exports.models import MODELS, Net, X
from tests.exports.readers import EXPORTS, READERS, from_equations, from_onnx, from_python
from tinygrad_bp import Value, nn
from tinygrad_bp.nn.compiled import uncompiled


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("read", [from_python, from_onnx, from_equations])  # C compiles them all at once.
@pytest.mark.parametrize("name", MODELS)
def test_what_is_written_predicts_as_the_model_for_any_number_of_rows(name, read, dtype, tmp_path):
    model, x = MODELS[name]().astype(dtype), X.astype(dtype)
    predict = read(model, tmp_path, example=x[:2])
    slack = 1e-12 if dtype is np.float64 else 2e-5
    for rows in (1, 3, 40):
        wanted, got = model(Value(x[:rows])).data, predict(x[:rows])
        if read is from_equations:
            got = got.reshape(wanted.shape)
        else:
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got, wanted, rtol=slack, atol=slack * np.abs(wanted).max())


@pytest.mark.parametrize("read", READERS)
def test_network_trained_on_scaled_data_predicts_the_same_from_raw_inputs(read, tmp_path):
    u = np.linspace(-1, 1, 50)[:, None]
    x, y = 5000 + 1000 * u, 1e-6 * np.sin(3 * u)
    inner = nn.MLP([1, 6, 1])
    bp.fit(inner, u, 1e6 * y, epochs=60, progress=False)
    model = nn.Sequential(nn.Rescale(5000, 1e-3), inner, nn.Rescale(0, 1e-6))
    got = read(model, tmp_path)(x)
    np.testing.assert_allclose(got, model(x).data, rtol=0, atol=1e-17)
    np.testing.assert_allclose(got, y, rtol=0, atol=2e-8)


@pytest.fixture(scope="module")
def estimators():
    pytest.importorskip("sklearn")
    from tinygrad_bp.sklearn import BPClassifier, BPRegressor

    x = X * [1000, 1, 1e-3] + [5000, 0, 7]
    regressor = BPRegressor(random_state=0).fit(x, 1e-6 * np.sin(X[:, 0]))
    classifier = BPClassifier(random_state=0).fit(x, np.where(X[:, 1] > 0, "Af", "Apf"))
    return x, regressor, classifier


@pytest.mark.parametrize("read", READERS)
def test_estimators_models_reproduce_predict_from_raw_inputs(read, estimators, tmp_path):
    x, regressor, classifier = estimators
    for estimator, wanted in ((regressor, regressor.predict(x)), (classifier, classifier.predict_proba(x))):
        bp.save(estimator.model_, tmp_path / "net.npz")
        model = bp.load(tmp_path / "net.npz")
        assert (model(x).data == estimator.model_(x).data).all()
        got = read(model, tmp_path)(x).reshape(wanted.shape)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-6 * np.ptp(wanted))


@pytest.mark.parametrize("read", EXPORTS)
@pytest.mark.parametrize("column", ["input column 1", "output column 0"])
def test_float32_is_refused_where_an_offset_swamps_the_column(read, column, tmp_path):
    mean_in, mean_out = (1.7e9, 0) if column.startswith("input") else (0, 1.7e9)
    first, last = nn.Rescale([0, mean_in], [1, 1 / 270]), nn.Rescale(-mean_out / 270, 270)
    model = nn.Sequential(first, nn.MLP([2, 3, 1]), last)
    with pytest.raises(ValueError, match=f"cannot resolve {column}.*float64 model"):
        read(copy.deepcopy(model).astype(np.float32), tmp_path)
    assert not list(tmp_path.iterdir())
    x = X[:, :2] * [1, 270] + [0, mean_in]
    np.testing.assert_allclose(read(model, tmp_path)(x), model(x).data, rtol=1e-12)


@pytest.mark.parametrize("read", EXPORTS)
@pytest.mark.parametrize("sizes", [[2, 4, 1], [2, 1]])
def test_float32_is_refused_for_a_network_fitted_on_unix_times(sizes, read, tmp_path):
    x, model = X[:, :2] * [1, 270] + [0, 1.7e9], nn.MLP(sizes, "sigmoid")
    bp.fit(
        model, x, np.sin(X[:, 1]), bp.optim.LevenbergMarquardt(model.parameters()), epochs=5, progress=False
    )
    example = x if len(sizes) == 2 else None  # With no hidden layer, the weights do not tell the range.
    with pytest.raises(ValueError, match=r"cannot resolve input column 1.*float64 model"):
        read(copy.deepcopy(model).astype(np.float32), tmp_path, example=example)
    np.testing.assert_allclose(from_python(model, tmp_path)(x), model(x).data, atol=1e-7)


def test_float32_serves_where_signals_fade_or_a_bias_is_large(tmp_path):
    faded, prices = nn.MLP([3, *[4] * 20, 1], "sigmoid", init=nn.init.fan_in), nn.Linear(3, 1)
    prices.bias.data = [5e5]
    for model in (faded.astype(np.float32), prices.astype(np.float32)):
        np.testing.assert_allclose(from_python(model, tmp_path)(X), model(X).data, rtol=1e-5)


@pytest.mark.parametrize("last", [nn.Softmax(), lambda h: np.exp(h) / np.exp(h).sum(axis=1, keepdims=True)])
def test_float32_serves_for_a_classifier_that_is_all_but_certain(last, tmp_path):
    model, x = (
        nn.Sequential(nn.Rescale([2000, 0, 0], [1, 1, 1]), nn.MLP([3, 4, 2]), last),
        X + np.array([2000, 0, 0]),
    )
    model[1][-1].bias.data = [10, -10]
    predict = from_python(copy.deepcopy(model).astype(np.float32), tmp_path)
    np.testing.assert_allclose(predict(x), model(x).data, atol=1e-6)


def test_float32_serves_for_years_prices_and_constant_columns(tmp_path):
    pytest.importorskip("sklearn")
    from tinygrad_bp.sklearn import BPRegressor

    x, y = X * [10, 1e5, 0] + [2000, 5e5, 1.7e9], X[:, :2] * [1e5, 0] + [5e5, 7]
    regressor = BPRegressor(random_state=0).fit(x, y)
    predict = from_python(copy.deepcopy(regressor.model_).astype(np.float32), tmp_path)
    np.testing.assert_allclose(predict(x), regressor.predict(x), rtol=1e-4)


def test_columns_of_an_example_data_frame_are_picked_by_name(tmp_path):
    names = ['"""{x}\nraise SystemExit', "翼长", 7]
    model, table = nn.MLP([3, 4, 1]), pytest.importorskip("pandas").DataFrame(X, columns=names)
    predict, wanted = from_python(model, tmp_path, example=table), model(X).data
    shuffled = table[names[::-1]].assign(note="unused")
    for x in (X, table, shuffled):
        np.testing.assert_allclose(predict(x), wanted, rtol=1e-12)
    np.testing.assert_allclose(predict(shuffled.iloc[3]), wanted[3], rtol=1e-12)
    with pytest.raises(ValueError, match=r"lacks the columns \['翼长'\]"):
        predict(table.drop(columns="翼长"))
    with pytest.raises(ValueError, match="2 times"):
        from_python(model, tmp_path, example=table.set_axis(["a", "a", "b"], axis=1))


def test_a_lone_named_column_may_come_as_a_series(tmp_path):
    model, table = nn.Linear(1, 1), pytest.importorskip("pandas").DataFrame({"t": X[:, 0]})
    np.testing.assert_allclose(from_python(model, tmp_path, example=table)(table["t"]), model(X[:, :1]).data)


def test_onnx_metadata_has_the_column_names(tmp_path):
    onnx, table = (
        pytest.importorskip("onnx"),
        pytest.importorskip("pandas").DataFrame(X, columns=["a", "翼", ","]),
    )
    bp.export(nn.Linear(3, 1), tmp_path / "net.onnx", example=table)
    (entry,) = onnx.load(tmp_path / "net.onnx").metadata_props
    assert (entry.key, json.loads(entry.value)) == ("columns", ["a", "翼", ","])


def test_a_pipeline_is_told_that_its_earlier_steps_would_be_left_out(tmp_path):
    pytest.importorskip("sklearn")
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    from tinygrad_bp.sklearn import BPRegressor

    with pytest.raises(TypeError, match="leaves out the pipeline's earlier steps"):
        bp.export(make_pipeline(StandardScaler(), BPRegressor()), tmp_path / "net.py")


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("last", [nn.Sigmoid(), nn.Softmax(), Value.softplus, Value.log_softmax, nn.Tanh()])
def test_huge_inputs_do_not_overflow(read, last, tmp_path):
    model, x = nn.Sequential(nn.Linear(3, 3), last), X * 1e4
    predict = read(model, tmp_path)
    with np.errstate(over="raise", invalid="raise"):
        np.testing.assert_allclose(predict(x), model(x).data, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("read", EXPORTS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid"])
def test_nan_is_not_hidden(read, dtype, activation, tmp_path):
    predict = read(nn.MLP([2, 4, 1], activation).astype(dtype), tmp_path)
    assert np.isnan(predict(np.array([[np.nan, 1], [0, 1]], dtype))).tolist() == [[True], [False]]


@pytest.mark.parametrize("read", EXPORTS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_small_probabilities_and_nan_in_a_maximum_survive(read, dtype, tmp_path):
    model = Net(lambda m, x: np.log(x.max(axis=1).sigmoid())).astype(dtype)
    x = np.array([[-60, -50, -70], [1, np.nan, -3]], dtype)
    np.testing.assert_allclose(read(model, tmp_path, example=X)(x), [-50, np.nan], rtol=1e-6)


@pytest.mark.parametrize("read", EXPORTS)
def test_an_embedding_table_is_looked_up_by_the_input(read, tmp_path):
    model, x = Net(lambda m, x: m.square.weight[x[:, :2].astype(int)].sum(axis=1)), np.floor(X) % 3
    np.testing.assert_allclose(read(model, tmp_path, example=x)(x), model(Value(x)).data, rtol=1e-13)


@pytest.mark.parametrize("read", EXPORTS)
@pytest.mark.parametrize("shape", [(40,), (20, 2)])
def test_an_integer_example_gives_integer_inputs_to_a_model_that_needs_them(read, shape, tmp_path):
    model = Net(lambda m, x: m.square(np.tanh(m.square.weight[x])))
    x = np.random.default_rng(0).integers(-3, 3, shape)
    np.testing.assert_allclose(read(model, tmp_path, example=x[:2])(x), model(x).data, rtol=1e-13)


@pytest.mark.parametrize("read", EXPORTS)
def test_a_float32_model_may_look_up_ids(read, tmp_path):
    model = nn.Sequential(np.floor, nn.Embedding(2, 4), nn.Flatten(), nn.Linear(12, 2)).astype(np.float32)
    x = (X % 2).astype(np.float32)
    np.testing.assert_allclose(read(model, tmp_path, example=x)(x), model(x).data, atol=1e-6)


def test_python_predict_does_not_round_floats_to_integer_inputs(tmp_path):
    with pytest.raises(TypeError, match="Cannot cast"):
        from_python(Net(lambda m, x: m.square.weight[x]), tmp_path, example=[0, 1])([0.5, 1])


@pytest.mark.parametrize("read", EXPORTS)
def test_an_integer_example_leaves_other_models_their_floats(read, tmp_path):
    model = nn.MLP([3, 4, 1])
    np.testing.assert_allclose(read(model, tmp_path, example=[[1, 2, 3]])(X), model(X).data, rtol=1e-12)


@pytest.mark.parametrize("read", READERS)
def test_evaluation_mode_is_written_and_each_layer_keeps_its_mode(read, tmp_path):
    model = Net(lambda m, x: m.square(x - x.mean(0) if m.training else x))
    model.two.eval()
    np.testing.assert_allclose(read(model, tmp_path)(X), model.square(X).data, rtol=1e-12)
    assert (model.training, model.square.training, model.two.training) == (True, True, False)


def test_an_example_that_the_model_refuses_gets_the_models_error(tmp_path):
    with pytest.raises(ValueError, match=r"\(3, 40\).*x\.T"):
        bp.export(nn.Linear(3, 1), tmp_path / "net.py", example=X.T)


@pytest.mark.parametrize("read", EXPORTS)
def test_float32_network_between_float64_rescalings(read, tmp_path):
    model = nn.Sequential(nn.Rescale([1, 2, 3], [1, 1, 1]), nn.MLP([3, 4, 1]).astype(np.float32))
    np.testing.assert_allclose(read(model, tmp_path)(X), model(X).data, rtol=1e-12)


@pytest.mark.parametrize("read", EXPORTS)
def test_rows_may_be_images_and_batches_may_be_empty(read, tmp_path):
    model, x = Net(lambda m, x: m.four(x.reshape(-1, 4))), X.reshape(30, 2, 2)
    predict = read(model, tmp_path, example=x)
    np.testing.assert_allclose(predict(x), model(x).data, rtol=1e-12)
    assert predict(x[:0]).shape == (0, 2)


@pytest.mark.parametrize(
    ("width", "x"),
    [(2, [[1, 2], [3, 4]]), (2, [1, 2]), (1, [1, 2, 3]), (1, [[1], [2]]), (1, [4]), (1, 4), (1, range(3))],
)
def test_python_predict_takes_inputs_as_the_model_does(width, x, tmp_path):
    model = nn.MLP([width, 3, 2])
    np.testing.assert_allclose(from_python(model, tmp_path)(x), model(x).data, rtol=1e-13, strict=True)


def test_python_predict_names_the_shape_that_it_needs(tmp_path):
    with pytest.raises(ValueError, match=r"shape \(rows, 3\), not \(3, 40\)"):
        from_python(nn.Linear(3, 1), tmp_path)(X.T)


def test_python_file_runs_without_this_package(tmp_path):
    model = MODELS["classifier"]()
    bp.export(model, str(tmp_path / "net.py"))
    code = "import sys; sys.modules['tinygrad_bp'] = None; import net; print(net.predict([1, 2, 3])[0])"
    printed = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, check=True)
    assert float(printed.stdout) == pytest.approx(model([1, 2, 3]).data[0], rel=1e-13)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("size", [3, 120])
def test_python_file_holds_every_bit_of_the_weights(dtype, size, tmp_path):
    model = nn.Linear(size, size).astype(dtype)
    model.weight.data[0] = [np.inf, -np.inf, np.nan, *model.weight.data[0, 3:]]
    bp.export(model, tmp_path / "net.py")
    exec((tmp_path / "net.py").read_text(), weight := {})
    np.testing.assert_array_equal(weight["WEIGHT"], model.weight.data, strict=True)


@pytest.mark.parametrize("read", EXPORTS)
def test_awkward_parameter_names_stay_text(read, tmp_path):
    model = Net(lambda m, x: sum(part * x for part in m.parts.values()))
    names = ['"""\nraise SystemExit', "a b", "a-b", "翼长", "7", "x", "np", ""]
    model.parts = {name: Value(i + 1.0) for i, name in enumerate(names)}
    np.testing.assert_allclose(read(model, tmp_path, example=X)(X), 36 * X)


@pytest.mark.parametrize(
    "make",
    [
        *(MODELS[name] for name in ("skip", "flatten", "layer norm", "own matrices", "tied", "regressor")),
        lambda: nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Tanh(), nn.Linear(3, 1)),
        lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)),
        lambda: nn.LayerNorm(3),
        lambda: bp.jit(nn.Rescale([1, 2, 3], [4, 5, 6])),
        lambda: Net(lambda m, x: m.square((x - X.mean(0)) / X.std(0))),
        lambda: Net(lambda m, x: m.two(np.ones((len(x), 2))) * m.square(x=x)[:, :2]),
    ],
)
def test_the_first_layer_that_gets_the_input_tells_its_width(make, tmp_path):
    model = make().eval()
    np.testing.assert_allclose(from_python(model, tmp_path)(X), uncompiled(model)(X).data, rtol=1e-12)


def test_the_first_layer_need_not_be_the_first_attribute_and_is_left_as_it_was(tmp_path):
    model, x = Net(lambda m, x: m.two(m.four(x))), X.reshape(30, 4)
    np.testing.assert_allclose(from_python(model, tmp_path)(x), model(x).data, rtol=1e-12)
    assert not any("forward" in vars(layer) for _, layer in model.named_modules())


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x: m.two(x[:, :2]),
        lambda m, x: m.gain * x,
        lambda m, x: m.four(np.concatenate([x, x], axis=1)),
        lambda m, x: m.four(x.reshape(-1, 4)),
        lambda m, x: m.two(x) * x[:, 2:3] + x[:, 5:6] @ np.ones((1, 2)),
    ],
)
def test_width_is_never_guessed(formula, tmp_path):
    with pytest.raises(ValueError, match="example="):
        bp.export(Net(formula), tmp_path / "net.py")


def test_vector_example_is_one_row_or_one_column_as_the_model_reads_it(tmp_path):
    for model, x in (
        (nn.Linear(3, 2), X[0]),
        (nn.Linear(1, 2), X[:, 0]),
        (Net(lambda m, x: m.gain * x), X[0]),
    ):
        got = from_python(model, tmp_path, example=x)(x)
        np.testing.assert_allclose(got, model(x).data, rtol=1e-13, strict=True)


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda m, x: x * np.random.default_rng().random(x.shape), "dropout"),
        (lambda m, x: np.stack([m.square(row) for row in x]), "loops over rows"),
        (lambda m, x: x * np.arange(len(x))[:, None], "number of rows"),
        (lambda m, x: x if len(x) > 1 else -x, "number of rows"),
        (lambda m, x: x if len(x) < 32 else 2 * x, "number of rows"),
        (lambda m, x: x if len(x) < 1_000_000 else 2 * x, "number of rows"),
        (lambda m, x: 2 * x if 10 < len(x) < 30 else x, "number of rows"),
        (lambda m, x: x / len(x), "number of rows"),
        (lambda m, x: x * min(1, 300 / x.shape[0]), "number of rows"),
        (lambda m, x: x[:100], "other rows.*`index`"),
        (lambda m, x: x[: 10**12], "other rows.*`index`"),
        (lambda m, x: x[::-1], "other rows.*`index`"),
        (lambda m, x: x - x[-50:].mean(0), "other rows.*`index`"),
        (lambda m, x: m.square(x - x.mean(axis=0)), "other rows.*`(mean|sum)`"),
        (lambda m, x: x @ x.T @ x, "other rows.*`@`"),
        (lambda m, x: x if x.sum() > 0 else -x, "np.where"),
        (lambda m, x: (x, x), "one array"),
        (lambda m, x: x.sum(), "one array"),
        (lambda m, x: x[:, :0], "no outputs"),
        (lambda m, x: bp.Op("odd", np.vectorize(round), None)(x) * 1.0, "op odd .* no form"),
    ],
)
def test_what_no_fixed_graph_can_do_is_refused_and_writes_nothing(read, formula, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        read(Net(formula), tmp_path, example=X)
    assert not list(tmp_path.iterdir())


def test_a_branch_on_the_examples_own_length_is_refused(tmp_path):
    with pytest.raises(bp.TraceError, match="number of rows"):
        bp.export(Net(lambda m, x: 2 * x if len(x) == 50 else x), tmp_path / "net.py", np.ones((50, 3)))


def test_export_names_the_suffixes_that_it_knows(tmp_path):
    with pytest.raises(ValueError, match=r"\.c, \.py and \.onnx"):
        bp.export(nn.Linear(1, 1), tmp_path / "net.npz")


@pytest.mark.parametrize("call", [bp.save, bp.export, bp.equations, lambda model, path: bp.load(path, model)])
def test_an_estimator_is_told_to_pass_its_model(call, tmp_path):
    class Estimator:
        def fit(self): ...

    with pytest.raises(TypeError, match=r"pass its \.model_"):
        call(Estimator(), tmp_path / "net.py")
