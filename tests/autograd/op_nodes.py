"""Operands for every op, gathered by running the cases."""

import functools
import importlib
import pkgutil
import random
import sys
from unittest import mock

import numpy as np
import pytest

import tinygrad_bp as bp
from tests.autograd.cases import CASES, HAS_SCIPY, Pick, call_of
from tinygrad_bp import Value, nn
from tinygrad_bp.autograd import array_ops, ops, value
from tinygrad_bp.autograd.functional import cusps
from tinygrad_bp.autograd.numpy_api.dispatch import SCIPY_SPECIAL
from tinygrad_bp.autograd.op import op_table
from tinygrad_bp.compiler.backward import call
from tinygrad_bp.functions import decompositions, gamma, special, waves
from tinygrad_bp.functions.randomness import uniform
from tinygrad_bp.graph.transforms.loops import loop, output
from tinygrad_bp.nn.fusing import fused_op

for _module in pkgutil.walk_packages(nn.__path__, "tinygrad_bp.nn."):
    importlib.import_module(_module.name)

POSITIONS = np.array([[2, 0], [2, 2]])
TABLE, ROW = (3, 4), (4,)


def weighted(loss, target=lambda t: t):
    return lambda p, t, w: loss(p, target(t), sample_weight=np.exp(w)), TABLE, TABLE, (3,)


# The ops that the random NumPy calls do not record: a function, then the shapes of its inputs.
OTHER_CASES = [
    *((f, TABLE) for f in (bp.sigmoid, bp.relu, bp.softplus, bp.softmax, bp.log_softmax, bp.logsumexp)),
    (lambda x: x.astype(np.float64), ROW),
    (lambda x: ops.with_data(x, x.data), ROW),
    (bp.vmap(np.linalg.solve), (2, 3, 3), (2, 3)),
    (lambda x: uniform(x), ROW),
    (Value.detach, ROW),
    *((f, TABLE) for f in (special.erf, special.ndtr, special.log_ndtr_slope)),
    *((functools.partial(op, order=2), TABLE) for op in (waves.sinc_derivative, waves.iv)),
    *([(lambda x: waves.jv(x, order=2), TABLE)] if HAS_SCIPY else []),
    (lambda x: gamma.polygamma(x / 8 - 1.5, order=1), TABLE),
    (lambda x: decompositions.checked(x, np.ones(4, bool)), TABLE),
    (lambda x: cusps.unknown_slope(x, np.zeros(4)), TABLE),
    (lambda x: array_ops.gather(x, POSITIONS), TABLE),
    (lambda x: array_ops.scatter_add(x, POSITIONS, size=4), (2, 2, 3)),
    (lambda x: bp.grad(lambda x: np.sin(nn.Conv2d(2, 3, 2, (1, 2), 1, rng=0)(x)).sum())(x), (2, 2, 3, 4)),
    (nn.MaxPool2d(2, 1), (1, 2, 3, 3)),
    (nn.LeakyReLU(0.2), TABLE),
    (np.dot, TABLE, (2, 4, 2)),
    (array_ops.linear, TABLE, (2, 4), (2,)),
    (array_ops.linear, ROW, (2, 4), (2,)),
    (array_ops.linear, (2, 3, 4), (2, 4), (2,)),
    (lambda x: array_ops.gather(x, POSITIONS), ROW),
    (lambda x: array_ops.scatter_add(x, POSITIONS, size=4), (2, 2)),
    (lambda a, b: array_ops.scatter(a, b, indices=((POSITIONS,), (1,)), shape=ROW), (2, 2), ()),
    (lambda a: bp.grad(lambda m: np.linalg.det(m).sum())(a), (2, 3, 3)),
    *map(weighted, (nn.mse_loss, nn.sse_loss, nn.mae_loss, nn.huber_loss)),
    weighted(nn.binary_cross_entropy_with_logits, bp.sigmoid),
    weighted(nn.cross_entropy, bp.softmax),
]


def skip_if_it_needs_scipy(op):
    if op is waves.jv or op in SCIPY_SPECIAL.values():
        pytest.importorskip("scipy")


def calls():
    for function in CASES:
        for seed in range(6):
            yield call_of(function, Pick(random.Random(seed), seed))
    for f, *shapes in OTHER_CASES:
        rng = np.random.default_rng(0)
        yield (lambda *xs, f=f: [f(*xs)]), [rng.uniform(-2, 2, shape) for shape in shapes]


@functools.cache
def nodes_by_op():
    """For each op, the (operands, options) that it was given, the largest first."""
    found, unpack = {}, value.unpack

    def noting(op, inputs):
        unpacked = unpack(op, inputs)
        options = sys._getframe(1).f_locals["options"]
        if all(np.size(x) for x in unpacked[1]) and np.size(op.forward(*unpacked[1], **options)):
            found.setdefault(op, []).append((unpacked[1], options))
        return unpacked

    with mock.patch.object(value, "unpack", noting), np.errstate(all="ignore"):
        for f, arrays in calls():
            f(*map(Value, arrays))
    return {op: sorted(uses, key=lambda use: -np.size(use[0][0])) for op, uses in found.items()}


def plain_ops():
    """All but those that hold a graph, which the tests of `scan`, `jit` and fusing check."""
    return [op for op in op_table() if op not in (loop, output, call, fused_op)]


def differentiable_ops():
    # `refilled` passes a gradient to an input that its numbers do not depend on, as it is meant to.
    return [op for op in plain_ops() if op.with_rules and op is not ops.with_data]
