"""Walks the table of ops, so that a new one cannot go untested."""

import pickle

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.autograd.cases import CASES, HAS_SCIPY
from tests.autograd.op_nodes import differentiable_ops, nodes_by_op, skip_if_it_needs_scipy
from tests.autograd.reference import assert_two_derivatives
from tinygrad_bp.autograd import ops
from tinygrad_bp.autograd.numpy_api.dispatch import HANDLERS, SCIPY_SPECIAL
from tinygrad_bp.autograd.op import op_table

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def check_every_rule(op):
    """Run the op alone on the operands that the cases gave it, varying each one that has a rule."""
    skip_if_it_needs_scipy(op)
    assert op in nodes_by_op(), f"No case records {op}. Add one to tests/autograd/cases.py or op_nodes.py."
    for operands, options in nodes_by_op()[op][:4]:
        varied = [i for i, x in enumerate(operands) if (op.variadic or op.rules[i]) and np.isfinite(x).all()]

        def f(*arrays, options=options, operands=operands, varied=varied):
            given = dict(zip(varied, arrays))
            return [op(*(given.get(i, x) for i, x in enumerate(operands)), **options)]

        # Off the kinks and ties that a composed function may have put them on.
        rng = np.random.default_rng(1)
        assert_two_derivatives(
            f, [np.asarray(operands[i] + rng.uniform(0.01, 0.02, np.shape(operands[i]))) for i in varied]
        )


@pytest.mark.parametrize("op", differentiable_ops(), ids=lambda op: op.name)
def test_rules_match_finite_differences(op):
    check_every_rule(op)


def test_an_op_with_no_case_fails():
    with pytest.raises(AssertionError, match="No case records"):
        check_every_rule(bp.Op("new", np.exp, lambda g, y, x: g * y))


def test_a_wrong_rule_fails(monkeypatch):
    monkeypatch.setattr(ops.tanh, "rules", (lambda g, y, x: g * (1 - y),))
    with pytest.raises(AssertionError, match="Not equal"):
        check_every_rule(ops.tanh)


def test_the_table_holds_the_losses():
    assert {"mse_loss", "huber_loss", "cross_entropy"} <= {op.name for op in op_table()}


def test_every_dispatched_function_has_a_case():
    functions = {getattr(function, "wrapped", function) for function in CASES}
    assert functions >= set(HANDLERS)
    assert {f.__name__ for f in functions - set(HANDLERS)} == set(SCIPY_SPECIAL if HAS_SCIPY else ())
    assert len(HANDLERS) >= 100


def test_every_op_can_be_pickled():
    for op in op_table():
        assert pickle.loads(pickle.dumps(op)) is op
