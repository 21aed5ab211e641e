"""A model that declares its columns and categories passes them on to what is written from it."""

import json

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.exports.readers import from_c, from_onnx, from_python
from tinygrad_bp import nn
from tinygrad_bp.exports.columns import encoded

pandas = pytest.importorskip("pandas")
LABELS = ['"""\nraise SystemExit', "nan", 7]
FRAME = pandas.DataFrame(
    {
        "kind": [7.0, "nan", LABELS[0], "new", None, pandas.NA],
        "size": pandas.array([1, 2, None, 4, 5, 6], "Int64"),
    }
)
NUMBERS = np.array([[1, 2], [2, 1], [np.nan, 0], [4, -1], [5, np.nan], [6, np.nan]])


class Doubled(nn.Module):
    def __init__(self):
        self.columns, self.categories = ["size", "kind"], {"kind": LABELS}

    def forward(self, x):
        return 2 * x


def test_the_python_file_takes_the_raw_table_in_any_form(tmp_path):
    predict = from_python(Doubled(), tmp_path)
    for table in (FRAME, FRAME[["size", "kind"]].to_numpy().tolist(), NUMBERS, np.ma.masked_invalid(NUMBERS)):
        np.testing.assert_array_equal(predict(table), 2 * NUMBERS)
    for row in (FRAME.iloc[1], {"kind": "nan", "size": 2}, [2, "nan"]):
        assert predict(row).tolist() == [4, 2]
    with pytest.raises(ValueError, match=r"lacks the columns \['kind'\]"):
        predict(FRAME[["size"]])
    with pytest.raises(ValueError, match="'size' must hold numbers"):
        predict(FRAME.assign(size="large"))


def test_a_model_that_encodes_its_own_input_can_be_traced(tmp_path):
    class Encoding(Doubled):
        def forward(self, x):
            return 2 * (x if isinstance(x, bp.Value) else encoded(x, self.columns, self.categories))

    np.testing.assert_array_equal(from_python(Encoding(), tmp_path)(FRAME), 2 * NUMBERS)


def test_the_onnx_file_lists_the_columns_and_categories(tmp_path):
    np.testing.assert_array_equal(from_onnx(Doubled(), tmp_path, example=FRAME)(NUMBERS), 2 * NUMBERS)
    entries = pytest.importorskip("onnx").load(tmp_path / "net.onnx").metadata_props
    assert {entry.key: json.loads(entry.value) for entry in entries} == vars(Doubled())


def test_the_c_file_lists_the_columns_and_categories(tmp_path):
    bp.export(Doubled(), tmp_path / "net.c")
    lines = [line.strip(" *") for line in (tmp_path / "net.c").read_text().splitlines()]
    wanted = ["x[0]  'size'", "x[1]  'kind'", f"0 for {LABELS[0]!r}", "1 for 'nan'", "2 for 7"]
    assert lines[lines.index(wanted[0]) :][:5] == wanted
    np.testing.assert_array_equal(from_c(Doubled(), tmp_path, example=FRAME)(NUMBERS), 2 * NUMBERS)


def test_equations_use_the_names_and_list_the_labels():
    assert bp.equations(Doubled()).splitlines() == [
        f"# 'kind' is an index into {LABELS!r}",
        "y1 = 2*size",
        "y2 = 2*kind",
    ]
