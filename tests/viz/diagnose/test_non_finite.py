"""diagnose traces each NaN and infinity to the op and the line where it began."""

import inspect
import os
import subprocess
import sys

import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp import Value, nn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
PLANTED = []


def planted(op, phase="forward", kind="nan", index=(), says=""):
    """The function's line that ends in "# here" is the origin."""

    def register(build):
        PLANTED.append(pytest.param(build, (op, phase, kind, index), says, id=build.__name__))

    return register


@planted("log", says="log(-1) = NaN")
def log_of_negative_then_squared():
    y = np.log(Value(-1.0))  # here
    return y**2


@planted("log", kind="inf", index=(1,), says="log(0)")
def log_of_zero_probability():
    y = np.log(Value([0.5, 0.0]))  # here
    return -y.mean()


@planted("sqrt", "backward", "inf", index=(1, 0), says="1 of 2 affected")
def sqrt_at_zero_behind_an_index_and_a_reshape():
    picked = Value([0.0, 1.0, 4.0])[[2, 0]].reshape(2, 1)
    y = np.sqrt(picked)  # here
    return y.sum()


@planted("sqrt", "backward", "inf", says="slope")
def sqrt_at_zero():
    y = np.sqrt(Value(0.0))  # here
    return 3 * y + 1


@planted("sqrt", "backward", "inf", index=(1,))
def distance_between_equal_points():
    squares = ((Value([[1.0, 2.0], [3.0, 4.0]]) - [3.0, 4.0]) ** 2).sum(1)
    distances = np.sqrt(squares)  # here
    return distances.mean()


@planted("exp", kind="inf", index=(1,), says="became NaN in powers / sum")
def softmax_by_hand():
    powers = np.exp(Value([1.0, 800.0]))  # here
    return (powers / powers.sum())[1]


@planted("exp", kind="inf", index=(0,), says="float32")
def overflow_in_float32():
    y = np.exp(Value(np.float32([100, 1])))  # here
    return y.sum()


@planted("*", kind="inf", says="became NaN")
def infinity_minus_infinity():
    big = Value(1e200) * 1e200  # here
    return big - big


@planted("/", index=(0, 1), says="0 / 0")
def constant_column_normalised():
    x = Value([[1.0, 5.0], [3.0, 5.0]])
    centred = x - x.mean(0)
    z = centred / abs(centred).mean(0)  # here
    return (z @ np.ones(2)).sum()


@planted("/", kind="inf", says="division by zero")
def division_by_zero():
    y = 1 / Value(0.0)  # here
    return y + 1


@planted("**", says="fractional power")
def root_of_negative():
    y = Value(-9.0) ** 0.5  # here
    return y.relu()


@planted("**", "backward", says="exponent")
def exponent_of_negative_base():
    y = (-2.0) ** Value(2.0)  # here
    return y * 2


@planted("*", "backward", "inf", says="overflowed")
def gradient_overflows_while_values_do_not():
    y = Value(1e-300) * 1e200  # here
    return y * 1e200


@planted("linear", index=(2, 1), says="as they were given")
def missing_number_in_the_data():
    x = np.ones((4, 2))
    x[2, 1] = np.nan
    y = nn.MLP([2, 3, 1])(x)  # here
    return nn.mse_loss(y, np.ones(4))


@planted("mse_loss", index=(1, 0), says="target")
def missing_target():
    return nn.mse_loss(nn.Linear(1, 1)([1.0, 2.0]), [1.0, np.nan])  # here


@planted(None, index=(1, 0), says="0.weight")
def spoilt_parameter():
    model = nn.MLP([2, 3, 1])  # here
    model[0].weight.data[1, 0] = np.nan
    return model(np.ones((4, 2))).sum()


@planted("softmax", index=(1, 0), says="Every score")
def whole_row_masked():
    scores = Value(np.ones((2, 2))) + np.array([[0, -np.inf], [-np.inf, -np.inf]])
    p = scores.softmax()  # here
    return p.sum()


@planted("*", kind="inf", says="np.where")
def mask_by_multiplying_with_infinity():
    y = Value([0.0, 1.0]) * np.inf  # here
    return y[0]


@planted("mean", says="empty")
def mean_of_nothing():
    x = Value([1.0, 2.0])
    return x[x > 5].mean()  # here


@planted("sqrt", index=(2,))
def harmful_beside_a_masked_one():
    x = Value([-1.0, 4.0, -9.0])
    masked = np.where(x > 0, np.log(x), 0)
    roots = np.sqrt(x)  # here
    return (masked + roots)[1:].sum()


@planted("log", index=(0, 1))
def through_moves_and_products():
    y = np.log(Value([[-1.0, -2.0], [3.0, 4.0]]))  # here
    return (np.concatenate([y.T, np.ones((1, 2))]) @ np.ones((2, 2)))[1].sum()


@planted("log", index=(0,))
def beside_a_score_masked_on_purpose():
    scores = np.log(Value([-1.0, 1.0, 1.0]))  # here
    return nn.cross_entropy(scores + np.array([0, 0, -np.inf]), 1)


@planted("wrong", "backward", "inf", says="derivative rule of wrong")
def rule_of_the_users_own():
    wrong = bp.Op("wrong", np.square, lambda g, y, x: g / (x - 1))
    return wrong(Value(1.0))  # here


@pytest.mark.parametrize(("build", "expected", "says"), PLANTED)
def test_planted_fault_is_traced_to_its_op_and_line(build, expected, says):
    lines, first = inspect.getsourcelines(build)
    line = first + next(n for n, code in enumerate(lines) if code.endswith("# here\n"))
    y = build()
    (finding,) = bp.diagnose(y)
    assert (finding.op, finding.phase, finding.kind, finding.index) == expected
    assert (finding.file, finding.line) == (__file__, line)
    assert says in str(finding)
    assert f"{__file__}:{line}" in str(bp.diagnose(y))
    drawn = bp.draw(y).source
    assert drawn.count("begins here") == 1
    assert f"test_non_finite.py:{line}" in drawn


def test_finding_holds_the_operands_of_the_element():
    (finding,) = bp.diagnose((Value([[1.0], [2.0]]) / [4.0, 0.0]).sum())
    assert (finding.index, finding.operands) == ((0, 1), (1.0, 0.0))


def test_separate_origins_are_each_reported():
    a = np.log(Value(0.0))
    b = np.sqrt(Value(-1.0))
    assert [finding.op for finding in bp.diagnose(a + b)] == ["log", "sqrt"]


def test_one_line_in_a_loop_is_reported_once():
    assert len(bp.diagnose(sum(np.log(Value(-1.0)) for _ in range(50)))) == 1


@pytest.mark.parametrize(
    "harmless",
    [
        lambda x: np.where(x > 0, np.sqrt(x), 0 * x),
        lambda x: np.log(x)[2],
        lambda x: np.sqrt(np.where(x > 0, x, 0)),
        lambda x: np.sqrt(x * x)[[0, 2]],
        lambda x: np.where(x > 0, x, -np.inf).softmax(),
        lambda x: nn.cross_entropy(x + np.array([0, -np.inf, 0]), 2),
        lambda x: 1 / (1 + np.exp(-1000 * x)),
        lambda x: np.maximum(np.log(abs(x)), -100),
    ],
)
def test_values_that_do_no_harm_are_passed_over(harmless):
    assert not bp.diagnose(harmless(Value([-4.0, 0.0, 9.0])).sum())


def test_the_origin_is_found_after_the_weights_have_moved():
    w = Value([-1.0, 1.0])
    y = np.log(w).sum()
    w.data += 5
    assert bp.diagnose(y)[0].operands == (-1.0,)


def test_a_nan_left_in_grad_by_an_earlier_pass_is_reported():
    w = Value(0.0, name="w")
    (np.sqrt(w * w)).backward()
    assert "zero_grad" in str(bp.diagnose(w + 1))


def test_a_nan_made_under_no_grad_says_that_nothing_was_recorded():
    with bp.no_grad():
        y = np.log(Value(-1.0)) + 1
    assert "no_grad()" in bp.diagnose(y)[0].cause


def test_nothing_is_changed():
    x = Value(0.0)
    y = np.sqrt(x)
    bp.diagnose(y), bp.explain(y, x), bp.draw(y)
    assert x.grad is None and y.grad is None


def masked_entropy():
    scores = np.where([True, False], Value([1.0, 2.0]), -np.inf)
    return (scores.softmax() * scores.log_softmax()).sum()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("build", "says"),
    [
        (lambda: Value([0.0]).std(ddof=1), "ddof=0"),
        (masked_entropy, "Mask that factor too"),
        (lambda: np.log(np.exp(Value([-5000.0, -6000.0])).sum()), "Underflow: exp"),
        (lambda: 1 / np.exp(Value(np.float32(-110))), "too small for float32"),
        (lambda: np.log(1 - Value(np.float32(20)).sigmoid()), "rounded to exactly 1 in float32"),
        (lambda: np.arccos(np.clip(Value(1.0), -1, 1)), "small margin"),
    ],
)
def test_the_cause_and_the_remedy_fit_the_fault(build, says):
    assert says in str(bp.diagnose(build()))


def test_a_finding_in_a_notebook_names_the_cell(tmp_path):
    pytest.importorskip("IPython")
    program = """
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
shell.run_cell("import tinygrad_bp as bp\\ny = bp.Value(-1.0).log()", store_history=True)
shell.run_cell("print(bp.diagnose(y))", store_history=True)
"""
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert "  at     Cell In[1], line 2\n         y = bp.Value(-1.0).log()\n" in printed
