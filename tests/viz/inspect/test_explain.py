import io
import re
from contextlib import redirect_stdout

import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp import Value, nn


def test_the_sum_is_shown_where_paths_meet():
    x = Value(3.0, name="x")
    h = x * x
    y = h * h + h
    h.name, y.name = "h", "y"
    told = bp.explain(y, x)
    assert told.startswith("dy/dx = 114, the sum over 6 paths.")
    assert "dy/dh = 1 + 9 + 9 = 19" in told
    assert told.count("19 × 3 = 57") == 2
    assert repr(told) == str(told)


@pytest.mark.parametrize(("exponent", "slope"), [(2, "2·x"), (3, "3·x^2"), (0.5, "0.5·x^(-0.5)")])
def test_a_constant_exponent_is_worked_out_in_the_slope(exponent, slope):
    x = Value(3.0)
    assert bp.explain(x**exponent, x).endswith(f"slope {slope}")


def test_only_the_way_to_x_is_told():
    x, other = Value(1.0, name="x"), Value(2.0, name="other")
    assert "sin(x)" in (told := bp.explain(np.sin(x) + np.cos(other), x))
    assert "cos(other)" not in told


def test_it_stays_short_when_paths_double_at_every_step():
    y = x = Value(1.0, name="x")
    for _ in range(2000):
        y = (y + y) / 2
    told = bp.explain(y, x)
    assert "/dx = 1, the sum over at least 1e308 paths" in told
    assert len(told.splitlines()) < 50


def test_it_stays_short_when_x_is_used_everywhere():
    x = Value(1.0, name="x")
    told = bp.explain(np.stack([x * n for n in range(101)]).sum(), x)
    assert "97 more = 5050" in told
    assert len(told.splitlines()) < 50


def test_gradients_of_earlier_passes_do_not_count():
    x = Value(2.0, name="x")
    y = 3 * x
    y.backward(5.0)
    assert "/dx = 3," in bp.explain(y, x)


def test_parameters_are_named_and_tensors_summarised():
    model = nn.MLP([3, 5, 1])
    told = bp.explain(model(np.ones((4, 3))), model[0].weight)
    assert "d(0.weight) = " in told and "(5, 3)" in told and "1 - tanh²" in told


@pytest.mark.parametrize(
    ("pick", "name"),
    [
        (lambda w: w[2, 1], "0.weight[2, 1]"),
        (lambda w: w[2][1], "0.weight[2][1]"),
        (lambda w: w.T[1, 2], "transpose(0.weight)[1, 2]"),
    ],
)
def test_one_element_of_a_weight_is_explained_by_arrays_for_a_large_batch(pick, name):
    model = nn.MLP([2, 5, 1])
    loss = nn.mse_loss(model([[1, 2], [3, -1]] * 20), [0, 1] * 20)
    loss.backward()
    lines = bp.explain(loss, pick(model[0].weight)).splitlines()
    assert f"/d({name}) = {model[0].weight.grad[2, 1]:.4g}, along 1 path" in lines[0]
    assert "gradᵀ @ data" in lines[-1] and f"= {model[0].weight.grad[2, 1]:.4g} " in lines[-1]


def test_a_small_matrix_is_shown_in_full_and_an_element_adds_up_its_uses():
    w = Value([[1, 2, 3], [4, 5, 6]], name="W")
    y = (w * w).sum() + w[0, 1]
    assert "/dW = [[2, 5, 6], [8, 10, 12]]," in bp.explain(y, w)
    assert "/d(W[0, 1]) = 1 + 2 + 2 = 5," in bp.explain(y, w[0, 1])
    assert "no gradient for" in bp.explain(y, Value([1.0, 2.0])[0])


def test_a_graph_of_lecture_size_is_shown_whole():
    y = x = Value(0.5, name="x")
    for _ in range(15):
        y = np.sin(y + x)
    told = bp.explain(y, x)
    assert "…" not in told and told.count("through") == 45


def test_a_list_is_explained_value_by_value():
    a, b = Value(2.0, name="a"), Value(3.0, name="b")
    y = a * b
    assert bp.explain(y, [a, b]) == f"{bp.explain(y, a)}\n\n{bp.explain(y, b)}"
    with pytest.raises(TypeError, match="parameters"):
        bp.explain(y, nn.Linear(1, 1))


def test_swapped_arguments_are_pointed_out():
    a = Value([2.0, 3.0], name="a")
    y = (a * a).sum()
    assert "Swap" in bp.explain(a, y) and "Swap" in bp.explain(a[0], y)
    assert "Swap" not in bp.explain(y, np.sin(a))


def under_no_grad(x):
    with bp.no_grad():
        return x * 2


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda x: x.detach() * Value(2.0), "detach()"),
        (lambda x: (x * 3).detach() + 1, "detach()"),
        (lambda x: under_no_grad(x) + Value(1.0), "no_grad()"),
        (lambda x: Value(x.item()) * 2, "the graph was cut"),
        (lambda x: Value(5.0).detach() * Value(2.0), "never used"),
        (lambda x: np.where(x, Value(1.0), 2.0), "no derivative"),
    ],
)
def test_it_says_why_there_is_no_gradient(make, reason):
    x = Value(1.0, name="x")
    told = bp.explain(make(x), x)
    assert "no gradient for x" in told and reason in told


def test_a_constant_is_called_one():
    c = Value(1.0, requires_grad=False)
    assert "constant" in bp.explain(c * Value(2.0), c)
    assert "constant" in bp.explain(Value(2.0) * 3, 3)


def test_it_says_where_a_gradient_became_zero_or_infinite():
    x = Value(-1.0, name="x")
    assert "becomes zero in relu = relu(mul)" in bp.explain((x * 2).relu() + 1, x)
    assert "cancel" in bp.explain(x - x, x)
    assert "began in the backward pass" in bp.explain(np.sqrt(x + 1), x)


def test_a_value_explains_itself():
    x = Value(1.0, name="x")
    assert bp.explain(x, x).startswith("dx/dx = 1")


@pytest.mark.parametrize("encoding", ["cp1252", "gbk", "ascii", "utf-8"])
def test_it_prints_under_any_code_page(encoding):
    x = Value([[0.5, 0.1]], name="翼")
    told = bp.explain(np.arcsin(np.clip(x, 0, 1)) @ Value(np.ones((2, 5)), name="w"), x)
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)) as out:
        print(told, f"{told}", bp.diagnose(np.arcsin(x * 2).sum()))
    printed = out.buffer.getvalue().decode(encoding)
    assert ("wᵀ" if encoding == "utf-8" else "w.T") in printed
    assert ("<=" in printed) == (encoding in ("cp1252", "ascii"))


def test_one_weight_of_a_2_2_2_network_gets_the_sum_over_both_outputs():
    w1, w2, x, target = (
        np.array([[0.3, -0.2], [0.1, 0.6]]),
        np.array([[0.7, 0.2], [-0.5, 0.9]]),
        [1, 2],
        [0, 1],
    )
    model = nn.Sequential(
        nn.Linear(2, 2, bias=False), nn.Sigmoid(), nn.Linear(2, 2, bias=False), nn.Sigmoid()
    )
    model.load_state_dict({"0.weight": w1, "2.weight": w2})
    told = bp.explain(nn.sse_loss(model(x), target), model[0].weight[0, 1])
    h = 1 / (1 + np.exp(-w1 @ x))
    y = 1 / (1 + np.exp(-w2 @ h))
    first, second = 2 * (y - target) * y * (1 - y) * w2[:, 0]
    assert f"= {(first + second) * h[0] * (1 - h[0]) * 2:.4g}, the sum over 2 paths" in told
    assert f"d(sigmoid_1[0]) = {first:.4g} + {second:.4g} = {first + second:.4g}, where 2 paths meet" in told
    assert re.findall(r"slope (2.weight.*|data.*)", told) == ["2.weight[0, 0]", "2.weight[1, 0]", "data[1]"]


@pytest.mark.parametrize(
    "f",
    [
        lambda w: bp.softmax(w * [1, 2, 3])[0, 2],
        lambda w: (w @ w.T).std(),
        lambda w: (w.max(0) * w).sum(1),
        lambda w: bp.relu(-w).sum() + np.einsum("ij,ij", w, w),
        lambda w: np.concatenate([w, w * 2])[::2].cumsum(),
        lambda w: (np.zeros(2) @ w).sum(),
    ],
)
def test_the_terms_for_one_element_multiply_and_add_up(f):
    w = Value([[0.5, 1.5, -1], [2, 0.3, 1]], name="w")
    told = bp.explain(f(w), w[0, 1])
    steps = re.split(r"\n(?=d)", told.split("\n\n")[1])
    for step in steps:
        terms = np.array(re.findall(r"^    (\S+) × (\S+) = (\S+)", step, re.MULTILINE), float)
        total = float(step.splitlines()[0].split(" = ")[-1].split(",")[0])
        assert terms[:, 0] * terms[:, 1] == pytest.approx(terms[:, 2], rel=2e-3)
        assert terms[:, 2].sum() == pytest.approx(total, rel=2e-3, abs=2e-3)
    assert total == pytest.approx(bp.grad(lambda w: f(w).sum())(w.data)[0, 1], rel=1e-3)
