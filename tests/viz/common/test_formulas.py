"""Every formula that is printed for an op is evaluated, and compared with what the op computes."""

import math
import re
from functools import partial

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.autograd.op_nodes import nodes_by_op
from tinygrad_bp import Value
from tinygrad_bp.autograd.backward import unbroadcast
from tinygrad_bp.autograd.internals.nan_safe import contributions
from tinygrad_bp.autograd.op import op_table
from tinygrad_bp.autograd.value import apply
from tinygrad_bp.viz.common import text

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

AS_PYTHON = [
    (r"(\w+)⁻ᵀ", r"linalg.inv(\1).mT"),
    (r"(\d)π", r"\1·π"),
    (r"\[not (\w+)\]", r"(\1 == 0)"),
    (r"\[(\w+)\]", r"(\1 != 0)"),
    (r"\[(\S+) ≤ (\S+) ≤ (\S+)\]", r"((\1 <= \2) & (\2 <= \3))"),
    (r"\[(.*?)\]", r"(1.0 * (\1))"),
    *{" = ": " == ", "≤": "<=", "≥": ">=", "[×·]": "*", r"\^": "**", "²": "**2", "³": "**3"}.items(),
    *{"√π": "sqrt(π)", "√": "sqrt", "π": "pi", "ᵀ": ".mT"}.items(),
]
FUNCTIONS = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Φ": np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2),
    "φ": lambda x: np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    "polygamma": lambda order, x: pytest.importorskip("scipy.special").polygamma(order, x),
    "i1": lambda x: pytest.importorskip("scipy.special").i1(x),
    "j2": lambda x: pytest.importorskip("scipy.special").jv(2, x),
}


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def evaluated(formula, axis, **arrays):
    """A formula may call NumPy's functions, those above, and any op by its name."""
    for pattern, replacement in AS_PYTHON:
        formula = re.sub(pattern, replacement, formula)
    along = {"mean": partial(np.mean, axis=axis, keepdims=True), "softmax": partial(softmax, axis=axis)}
    return eval(formula, {op.name: op.forward for op in op_table()} | vars(np) | FUNCTIONS | along | arrays)


def recorded_uses(op):
    """The op's nodes on the operands of the op tests, moved a little so that none lies on a kink or a tie."""
    rng = np.random.default_rng(0)
    for operands, options in nodes_by_op().get(op, [])[:40]:
        inputs = [
            Value(x * rng.uniform(1, 1 + 1e-7, np.shape(x))) if np.asarray(x).dtype.kind == "f" else x
            for x in operands
        ]
        if any(isinstance(x, Value) for x in inputs):
            node = apply(op, *inputs, **options)
            if isinstance(node, Value) and node.inputs:
                yield node, {f"x{argnum}": np.asarray(x) for argnum, x in enumerate(node.saved[1:])}


def assert_agrees(found, expected, formula):
    defined = np.isfinite(found) & np.isfinite(expected)
    found, expected = np.broadcast_arrays(found, expected)
    np.testing.assert_allclose(found[defined], expected[defined], rtol=1e-4, atol=1e-5, err_msg=formula)


@pytest.mark.parametrize("op", sorted(op_table(), key=lambda op: op.name), ids=lambda op: op.name)
def test_printed_formulas_give_what_the_op_and_its_rules_do(op):
    fields = set(re.findall(r"\{(\w+)\}", " ".join(filter(None, [op.formula, *op.slopes]))))
    checked = 0
    for node, arrays in recorded_uses(op):
        assert fields <= {"g", "y", "n", *op.input_names, *node.options}
        y, axis = np.asarray(node.saved[0]), node.options.get("axis", -1)
        if op.formula and not op.formula.startswith(f"{op.name}("):
            formula = text.formula(node, list(arrays))
            assert_agrees(evaluated(formula, axis, **arrays), y, formula)
        g = np.random.default_rng(1).normal(size=y.shape)
        for argnum, sent in enumerate(contributions(node, g.astype(y.dtype)[()])):
            if sent is None or not (printed := text.contribution(node, argnum, "y", list(arrays))):
                continue
            formula, note = printed[0], "".join(printed[1:])
            lined_up = {"grad": g, "y": y}
            if note.startswith("along axis") and y.ndim < arrays["x0"].ndim:
                lined_up = {name: np.expand_dims(x, axis) for name, x in lined_up.items()}
            found = evaluated(formula, axis, **arrays, **lined_up)
            if note.startswith("summed"):
                found = unbroadcast(found, sent.shape)
            assert np.size(found) <= np.size(sent), f"{formula} does not say that it is summed"
            assert_agrees(found.reshape(sent.shape) if found.size == sent.size else found, sent, formula)
            checked += 1
    if op not in nodes_by_op():
        pytest.importorskip("scipy")  # The cases of its special functions need it.
    assert checked or not any(op.slopes), "No case in tests/autograd records this op."


def test_a_contraction_is_not_passed_off_as_an_elementwise_product():
    a, b = Value(np.ones((5, 5)), name="A"), Value(np.ones((5, 5)), name="B")
    for product in (np.tensordot(a, b, 1), np.inner(a, b)):
        told = bp.explain(product.sum(), a)
        assert "grad × B" not in told and "einsum(" in told
    assert "grad × v" in bp.explain(np.inner(u := Value([1.0, 2.0]), Value([3.0, 4.0], name="v")), u)
