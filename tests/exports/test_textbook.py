import numpy as np
import pytest

import tinygrad_bp as bp
from tests.exports.models import MODELS, Net, X
from tests.exports.readers import evaluated, from_equations
from tinygrad_bp import nn


def mosquito():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sigmoid(), nn.Linear(2, 1), nn.Sigmoid())
    state = {
        "0.weight": [[1 / 3, -2], [-1, 1.5e-7]],
        "0.bias": [0.5, -4],
        "2.weight": [[3, 1]],
        "2.bias": [0],
    }
    model.load_state_dict(state)
    return model


def test_text_reads_like_the_textbook():
    assert bp.equations(mosquito(), inputs=["wing", "antenna"]).splitlines() == [
        "u1 = 0.3333*wing - 2*antenna + 0.5",
        "u2 = -wing + 1.5e-07*antenna - 4",
        "a1 = sigmoid(u1)",
        "a2 = sigmoid(u2)",
        "u3 = 3*a1 + a2",
        "y = sigmoid(u3)",
    ]


def test_latex_is_a_string_that_jupyter_typesets():
    source = bp.equations(mosquito(), latex=True)
    assert isinstance(source, str) and source._repr_latex_() == source
    assert not hasattr(bp.equations(mosquito()), "_repr_latex_")


def test_latex_has_subscripts_powers_of_ten_and_escaped_names():
    lines = bp.equations(mosquito(), ["a_b & 5%", "\\x{$#}^~"], "p", latex=True, digits=2).splitlines()
    first, second = (
        r"\text{a\_b \& 5\%}",
        r"\text{\textbackslash{}x\{\$\#\}\textasciicircum{}\textasciitilde{}}",
    )
    assert lines[:3] == [
        r"\begin{align*}",
        rf"u_{{1}} &= 0.33 \cdot {first} - 2 \cdot {second} + 0.5 \\",
        rf"u_{{2}} &= -{first} + 1.5 \times 10^{{-7}} \cdot {second} - 4 \\",
    ]
    assert lines[-2:] == [r"\text{p} &= \operatorname{sigmoid}(u_{3})", r"\end{align*}"]


def test_a_name_between_dollars_is_maths_and_is_kept_apart_from_the_units():
    lines = bp.equations(mosquito(), ["$x_1$", "$u_1$"], r"$\hat y$", latex=True, digits=2).splitlines()
    assert lines[1] == r"uu_{1} &= 0.33 \cdot x_1 - 2 \cdot u_1 + 0.5 \\"
    assert lines[-2].startswith(r"\hat y &= ")


def test_pythons_sum_leaves_no_zero():
    model = Net(lambda m, x: sum([x[:, 0], -2 * x[:, 1]]))
    assert bp.equations(model, example=X) == "y = x1 - 2*x2"


@pytest.mark.parametrize("name", MODELS)
def test_latex_braces_balance(name):
    text = bp.equations(MODELS[name](), latex=True, example=X)
    assert text.count("{") == text.count("}") and "#" not in text and "*" not in text.replace("align*", "")


@pytest.mark.parametrize(
    ("typed", "spelled"),
    [
        (["u1", "a2"], ["u1", "a2"]),
        (["翼长", "θ"], ["翼长", "θ"]),
        (["wing length", "wing_length"], ["wing_length_", "wing_length"]),
        (["lambda", "sigmoid"], ["lambda_", "sigmoid_"]),
        ([0, "area (m²)"], ["x0", "area_m2"]),
        (["a\nraise SystemExit", "#0:1"], ["a_raise_SystemExit", "x0_1"]),
    ],
)
def test_awkward_names_still_evaluate_and_are_shown_as_typed(typed, spelled):
    model = mosquito()
    text = bp.equations(model, typed, digits=None)
    np.testing.assert_allclose(evaluated(text, spelled, X[:, :2]), model(X[:, :2]).data, rtol=1e-13)
    for name, new in zip(typed, spelled):
        assert name == new or f"# {new} is {str(name)!r}" in text


def test_an_input_named_y_is_not_overwritten():
    assert bp.equations(mosquito(), ["x", "y"]).endswith("\nyy = sigmoid(u3)")


def test_names_come_from_a_data_frame():
    table = pytest.importorskip("pandas").DataFrame(X[:, :2], columns=["wing", "antenna"])
    wanted = bp.equations(mosquito(), ["wing", "antenna"])
    assert bp.equations(mosquito(), table.columns) == bp.equations(mosquito(), example=table) == wanted


def test_names_tell_the_width_of_a_model_that_takes_any():
    assert bp.equations(Net(lambda m, x: m.gain * x + 1), "t") == "y = 1.5*t + 1"


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize(
    ("centre", "spread"), [(5000, 1000), (5000.123, 0.01), (1.7e9 + 0.3, 7), (1e-9, 1e-12), (0, 1e12)]
)
def test_default_rounding_keeps_models_in_odd_units(centre, spread, folded):
    inner = nn.MLP([3, 5, 1])
    offset, scale = np.array([centre, 0, 1 / 3]), np.array([1 / spread, 1, 1 / 7])
    model = nn.Sequential(nn.Rescale(offset, scale), inner, nn.Rescale(-centre / spread, spread))
    if folded:  # as if it had been trained on the raw numbers
        inner[0].weight.data *= scale
        inner[0].bias.data -= inner[0].weight.data @ offset
        model = model[1:]
    x = offset + X / scale
    wanted = model(x).data
    assert np.abs(from_equations(model, None, digits="auto")(x) - wanted).max() < 3e-3 * np.ptp(wanted)


def test_default_rounding_keeps_large_weights_that_cancel():
    model = nn.MLP([1, 2, 1])
    state = {"0.weight": [[1.00001], [1.00003]], "0.bias": [0, 0], "2.weight": [[5e4, -5e4]], "2.bias": [0]}
    model.load_state_dict(state)
    got = from_equations(model, None, digits="auto")(X[:, :1])
    np.testing.assert_allclose(got, model(X[:, :1]).data, atol=2e-3)


def test_default_rounding_keeps_the_digits_of_weights_that_forward_computes():
    model = Net(lambda m, x: np.tanh(x @ (m.gain * np.array([[1.00001, 1.00003]]))) @ [[5e4], [-5e4]])
    got = from_equations(model, None, digits="auto")(X[:, :1])
    np.testing.assert_allclose(got, model(X[:, :1]).data, atol=2e-3)


@pytest.mark.parametrize("is_missing", [np.isnan, lambda x: x != x])
def test_a_test_for_a_missing_value_is_written_as_isnan(is_missing):
    model = Net(lambda m, x: np.where(is_missing(x), 2, x))
    text = bp.equations(model, example=np.ones((3, 1)))
    assert text == "y = (2 if isnan(x) else x)"
    assert evaluated(text, ["x"], [[np.nan], [5]]).tolist() == [[2], [5]]
    assert r"\operatorname{isnan}(x)" in bp.equations(model, example=np.ones((3, 1)), latex=True)


def test_writing_equations_leaves_the_weights_alone():
    model = mosquito()
    bp.equations(model, digits=1)
    assert model[0].weight.data[0, 0] == 1 / 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["wing"]}, "1 names, but the model has 2"),
        ({"outputs": ["p", "q"]}, "2 names, but the model has 1"),
        ({"inputs": ["wing", "wing"]}, "'wing' is given 2 times"),
        ({"digits": 0}, "digits must be"),
        ({"digits": 2.5}, "digits must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        bp.equations(mosquito(), **options)


def test_a_model_that_mixes_rows_has_no_equations():
    with pytest.raises(bp.TraceError, match="other rows"):
        bp.equations(Net(lambda m, x: m.square(x - x.mean(axis=0))))


@pytest.mark.parametrize("model", [nn.MLP([784, 512, 10]), nn.Sequential(*[nn.Linear(100, 100)] * 30)])
def test_a_large_network_is_refused(model):
    with pytest.raises(ValueError, match="too large"):
        bp.equations(model)
