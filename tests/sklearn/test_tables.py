"""Tables as people hold them: text, categories, gaps and mistakes."""

import json
import pickle
import runpy
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("sklearn")
pytest.importorskip("pandas")

import pandas

import tinygrad_bp as bp
from tests.exports.readers import EXPORTS, compiled, from_c, from_onnx, from_python
from tinygrad_bp.sklearn import BPClassifier, BPRegressor

RNG = np.random.default_rng(0)
ROWS = 300
FRAME = pandas.DataFrame(
    {
        "size": RNG.uniform(1000, 2000, ROWS),
        "colour": RNG.choice(["red", "green", "blue"], ROWS),
        "doors": pandas.Categorical(RNG.choice([2, 4, 10], ROWS)),
        "new": RNG.random(ROWS) < 0.5,
        "owners": pandas.array(RNG.integers(1, 4, ROWS), "Int64"),
        "id": [f"car {i}" for i in range(ROWS)],
        "empty": np.nan,
    }
)
FRAME.loc[::5, "owners"], FRAME.loc[::7, "colour"] = None, None
PRICE = (
    FRAME["size"] / 500
    + FRAME["colour"].map({"red": 1, "green": -1, "blue": 0}).fillna(3)
    + 2 * (FRAME["doors"] == 4)
    + FRAME["new"]
    + FRAME["owners"].fillna(-1).astype(float)
).rename("price")
TRAIN, TEST = FRAME[:200], FRAME[200:]
QUICK = {"hidden_layer_sizes": 3, "n_networks": 1, "max_iter": 10, "random_state": 0}


@pytest.fixture(scope="module")
def regressor():
    return BPRegressor(n_networks=2, max_iter=15, random_state=0).fit(TRAIN, PRICE[:200])


@pytest.fixture(scope="module")
def classifier():
    labels = np.where(abs(PRICE[:200] - 6) < 1.5, "usual", "odd")
    model = BPClassifier(n_networks=2, max_iter=30, random_state=0).fit(TRAIN, labels)
    assert "ramps" in model.weights_
    return model


def test_text_categories_booleans_and_gaps_all_count_and_ids_do_not(regressor):
    assert regressor.score(TEST, PRICE[200:]) > 0.999
    assert regressor.model_.columns == list(FRAME)
    assert regressor.model_.categories == {"colour": ["blue", "green", "red"], "doors": [2, 4, 10], "id": []}
    assert regressor.extrapolates(TEST).mean() < 0.1


def test_an_unknown_label_counts_as_the_average_one_and_is_an_extrapolation(regressor):
    red, green, pink = (regressor.predict(TEST.assign(colour=name)) for name in ("red", "green", "pink"))
    assert ((green < pink) & (pink < red)).all()
    assert regressor.extrapolates(TEST.assign(colour="pink")).all()


def test_a_gap_in_a_column_that_had_none_counts_as_the_median(regressor):
    filled = regressor.predict(TEST.assign(size=TRAIN["size"].median()))
    np.testing.assert_allclose(regressor.predict(TEST.assign(size=None)), filled)


@pytest.mark.parametrize("name", ["regressor", "classifier"])
def test_the_module_and_its_exports_reproduce_predict_from_columns_in_any_order(name, request, tmp_path):
    estimator, table = request.getfixturevalue(name), TEST.replace({"colour": {"blue": "pink"}})
    wanted = estimator.predict(table)[:, None] if name == "regressor" else estimator.predict_proba(table)
    bp.save(estimator.model_, tmp_path / "net.npz")
    model, backwards = bp.load(tmp_path / "net.npz"), table[table.columns[::-1]]
    np.testing.assert_allclose(model(backwards).data, wanted, rtol=1e-12)
    np.testing.assert_allclose(model(backwards.iloc[3]).data, wanted[3], rtol=1e-12)
    np.testing.assert_allclose(from_python(model, tmp_path)(backwards), wanted, rtol=1e-9)
    assert (pickle.loads(pickle.dumps(estimator)).predict(table) == estimator.predict(table)).all()

    run = from_onnx(model, tmp_path)
    entries = pytest.importorskip("onnx").load(tmp_path / "net.onnx").metadata_props
    metadata = {entry.key: json.loads(entry.value) for entry in entries}
    for column, labels in metadata["categories"].items():
        if column not in metadata["label_codes"]:
            indices = pandas.Index(labels).get_indexer(table[column])
            table[column] = np.where(table[column].isna(), np.nan, indices)
    numbers = table[metadata["columns"]].astype(float).to_numpy()
    np.testing.assert_allclose(run(numbers), wanted, rtol=1e-9)
    np.testing.assert_allclose(from_c(model, tmp_path)(numbers), wanted, rtol=1e-9)


def test_a_saved_module_loads_without_scikit_learn(classifier, tmp_path):
    bp.save(classifier.model_, tmp_path / "net.npz")
    code = (
        "import sys; sys.modules.update(sklearn=None, scipy=None, pandas=None); import tinygrad_bp as bp\n"
        "print(bp.load(sys.argv[1])([1500, 'red', 4, True, None, 'car', None]).data[0])"
    )
    shown = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "net.npz"], check=True, capture_output=True
    )
    row = pandas.DataFrame([[1500, "red", 4, True, None, "car", None]], columns=FRAME.columns)
    assert float(shown.stdout) == pytest.approx(classifier.predict_proba(row)[0, 0])


def test_lists_and_masked_arrays_give_what_a_data_frame_does():
    frame = FRAME[["size", "colour", "owners"]]
    wanted, rows = BPRegressor(**QUICK).fit(frame, PRICE).predict(frame), frame.to_numpy().tolist()
    np.testing.assert_allclose(BPRegressor(**QUICK).fit(rows, PRICE).predict(rows), wanted)
    gaps = FRAME[["size", "owners"]].astype(float).to_numpy()
    masked, model = np.ma.masked_equal(np.nan_to_num(gaps, nan=-999), -999), BPRegressor(**QUICK)
    wanted = model.fit(gaps, PRICE).predict(gaps)
    np.testing.assert_allclose(model.fit(masked, PRICE).predict(masked), wanted)
    np.testing.assert_allclose(model.model_(masked).data[:, 0], wanted)


def test_columns_whose_names_are_numbers_are_picked_by_name_too():
    frame = FRAME[["size", "new"]].set_axis([10, 20], axis=1)
    model = BPRegressor(**QUICK).fit(frame, PRICE)
    assert (model.predict(frame[[20, 10]]) == model.predict(frame)).all()


def test_a_lone_column_of_text_may_come_as_a_vector():
    model = BPRegressor(**QUICK).fit(FRAME[["colour"]], PRICE)
    np.testing.assert_allclose(model.model_(FRAME["colour"]).data[:, 0], model.predict(FRAME[["colour"]]))


def test_every_label_is_kept_or_else_the_commonest_with_a_warning(monkeypatch):
    frame = pandas.DataFrame({"shop": [f"shop {i % 1000}" for i in range(3000)] + ["the big one"] * 50})
    model = BPClassifier(**QUICK | {"max_iter": 1}).fit(frame, np.arange(3050) % 2)
    assert len(model.model_.categories["shop"]) == 1001
    monkeypatch.setattr("tinygrad_bp.sklearn.tables.MOST_INDICATORS", 256 * len(frame))
    with pytest.warns(UserWarning, match="'shop' has 1,001 labels"):
        model.fit(frame, np.arange(3050) % 2)
    assert len(model.model_.categories["shop"]) == 256 and "the big one" in model.model_.categories["shop"]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (np.r_[1, np.inf, np.ones(ROWS - 2)], "'odd' has inf in row 1"),
        (pandas.date_range("2020", periods=ROWS), "'odd' holds dates"),
        (pandas.date_range("2020", periods=ROWS, tz="UTC"), "'odd' holds dates"),
        (pandas.date_range("2020", periods=ROWS).date, "'odd' holds dates"),
        (
            ["?", *map(str, range(ROWS - 1))],
            r"'odd' seems to hold numbers or dates, but has text such as \['\?'\]",
        ),
    ],
)
def test_a_bad_column_is_named_and_the_fitted_model_stays(regressor, column, message):
    before = regressor.predict(TEST)
    with pytest.raises(ValueError, match=message):
        regressor.fit(FRAME.assign(odd=column), PRICE)
    assert (regressor.predict(TEST) == before).all()


def test_a_table_of_nothing_but_ids_is_refused():
    with pytest.raises(ValueError, match=r"nothing to learn from.*'id'"):
        BPRegressor().fit(FRAME[["id"]], PRICE)


def test_a_bad_column_at_prediction_is_named(regressor):
    for predict in (regressor.predict, regressor.model_):
        with pytest.raises(ValueError, match="colour"):
            predict(TEST.drop(columns="colour"))
        for wrong in ("large", pandas.Timestamp("2020").as_unit("ns")):
            with pytest.raises(ValueError, match="'size' must hold numbers"):
                predict(TEST.assign(size=wrong))
    with pytest.raises(ValueError, match="'size' has -inf"):
        regressor.predict(TEST.assign(size=-np.inf))


@pytest.mark.parametrize(
    ("kind", "y", "message"),
    [
        (BPRegressor, np.ma.masked_equal([1, 3, -999, 7], -999), "'y' is missing .* row 2"),
        (BPRegressor, pandas.DataFrame({"a": 1, "b": [1, None, 2, 3]}), "'b' is missing .* row 1"),
        (BPClassifier, pandas.Series(["a", "b", "a", None], name="kind"), "'kind' is missing .* row 3"),
        (BPClassifier, pandas.Series(["a"] * 4, name="kind"), "'kind' has only one class"),
    ],
)
def test_a_bad_target_is_named(kind, y, message):
    with pytest.raises(ValueError, match=message):
        kind().fit([[0], [1], [2], [3]], y)


def small(kind=BPRegressor):
    return kind(2, max_iter=3, n_networks=1, random_state=0)


@pytest.mark.parametrize(
    "cells",
    [
        [f"{1000 + 37.5 * i:,.1f}" for i in range(60)],
        [f"{8 + i / 10} in" for i in range(60)],
        ["?", *map(str, range(19))] * 3,
        ["0,5", "1,5", "2,5", "4"] * 15,
        ["?", "n/a", "-", "none", *map(str, range(56))],
        [str(np.datetime64("2020-01-01") + np.timedelta64(i, "D")) for i in range(60)],
    ],
)
def test_quantities_held_as_text_are_refused_and_not_dropped_as_ids(cells):
    with pytest.raises(ValueError, match="'reading' seems to hold numbers or dates"):
        small().fit(pandas.DataFrame({"reading": cells, "x": range(60)}), np.arange(60))


def test_a_label_is_the_same_whichever_dtype_a_csv_reader_gave_it():
    regressor = small().fit(pandas.DataFrame({"rooms": ["1", "2", "3+"] * 10}), [1, 5, 9] * 10)
    text, whole, real = (regressor.predict(pandas.DataFrame({"rooms": [x]})) for x in ("1", 1, 1.0))
    assert text == whole == real != regressor.predict(pandas.DataFrame({"rooms": ["other"]}))
    with pytest.raises(ValueError, match="'rooms' needs labels"), pytest.warns(UserWarning):
        regressor.predict(np.array([[0.0]]))


def test_what_lies_under_a_mask_is_not_read(tmp_path):
    regressor = BPRegressor(max_iter=3, n_networks=1, random_state=0).fit(RNG.random((30, 2)), RNG.random(30))
    rows, expected = np.ma.array([[-999.0, 0]], mask=[[1, 0]]), regressor.predict([[np.nan, 0]])
    bp.export(regressor.model_, tmp_path / "net.py")
    np.testing.assert_allclose(runpy.run_path(str(tmp_path / "net.py"))["predict"](rows).ravel(), expected)
    assert regressor.predict(list(rows)) == expected


def test_a_target_of_durations_is_refused():
    with pytest.raises(ValueError, match="'wait' holds dates or times"):
        small().fit([[1], [2], [3]], pandas.Series(pandas.to_timedelta([np.nan, 1, 2], "D"), name="wait"))


@pytest.mark.parametrize("dtype", ["boolean", object])
def test_boolean_classes_come_back_as_booleans(dtype):
    classifier = small(BPClassifier).fit(
        [[1], [2], [8], [9]], pandas.Series([False, False, True, True], dtype=dtype)
    )
    assert classifier.predict([[1]]).dtype == bool


@pytest.mark.parametrize("labels", [[1, 2, 3, 4], ["-1", "0", "2.5", "700"]])
def test_a_category_of_numbers_takes_those_numbers_everywhere(labels, tmp_path):
    frame = pandas.DataFrame({"x": np.linspace(0, 1, 40), "code": pandas.Categorical(labels * 10)})
    regressor = BPRegressor(**QUICK).fit(frame, [5, 1, 9, 3] * 10)
    new = pandas.DataFrame({"x": 0.5, "code": [*labels, 99, None]})
    wanted, numbers = regressor.predict(new)[:, None], new.astype(float).to_numpy()
    np.testing.assert_allclose(wanted[:4, 0], [5, 1, 9, 3], atol=0.1)
    assert regressor.extrapolates(new).tolist() == [False] * 4 + [True] * 2
    bp.save(regressor.model_, tmp_path / "net.npz")
    model = bp.load(tmp_path / "net.npz")
    np.testing.assert_allclose([model(new).data, model(numbers).data], [wanted] * 2)
    np.testing.assert_allclose(from_python(model, tmp_path)(new), wanted)
    for export in EXPORTS:
        np.testing.assert_allclose(export(model, tmp_path)(numbers), wanted)


def test_a_named_network_fills_gaps_as_predict_does_wherever_it_runs(tmp_path):
    regressor, rows = (
        small().fit(RNG.random((30, 2)), RNG.random(30)),
        np.array([[np.nan, 0.3], [0.1, np.nan]]),
    )
    bp.save(regressor.model_, tmp_path / "net.npz")
    model = bp.load(tmp_path / "net.npz")
    assert np.isfinite(model(rows).data).all()
    for export in EXPORTS:
        np.testing.assert_allclose(export(model, tmp_path)(rows)[:, 0], regressor.predict(rows))
    with pytest.raises(AssertionError, match="tests for NaN"):
        compiled(tmp_path / "net.c", "-Ofast")


@pytest.mark.parametrize(
    "labels",
    [
        ["1", "2", "X"],
        [*"12345", "6+"],
        ["18-24", "25-34", "35-44", "65+"],
        ["A10", "A20", "A30"],
        ["9th", "10th", "11th"],
    ],
)
def test_labels_that_hold_digits_are_labels(labels):
    model = small().fit([[label] for label in labels * 5], np.arange(5 * len(labels))).model_
    assert model.categories == {"0": sorted(labels)} and not model.label_codes


def test_an_arrow_table_gives_what_a_data_frame_does():
    table = pytest.importorskip("pyarrow").Table.from_pandas(FRAME)
    regressor, wanted = small().fit(table, PRICE), small().fit(FRAME, PRICE).predict(FRAME)
    np.testing.assert_allclose([regressor.predict(table), regressor.model_(table).data[:, 0]], [wanted] * 2)
