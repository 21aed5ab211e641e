"""What kind of loss `fit` was given, read from the graph that it records.

Most answers are a degree: the power of the rows' count, of their weights or of the prediction that the loss
grows with. A product adds its factors' degrees, a quotient subtracts them, and a sum has the largest.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from ..autograd import Value
from ..autograd.internals.nan_safe import gradients_of
from ..autograd.internals.storage import array_of
from ..autograd.internals.traversal import ancestors
from ..autograd.value import leaf, seed_for
from ..nn import losses
from .data import Table

Loss = Callable[[Value, Table], Value]

PRODUCTS = {"*", "@", "dot", "inner", "tensordot", "einsum"}
LINEAR = {"+", "-", "neg", "abs", "identity", "astype", "sum", "mean", "norm"}  # abs and norm, by degree
SQUARED = {"mse_loss", "sse_loss"}
OF_ERRORS = SQUARED | {"mae_loss", "huber_loss"}
# The graph holds len(t) or weights.sum() as a bare number, so these two are chosen to be recognisable.
PRIMES = (101, 103, 107)
HEAVY = 2.0**100


def declared(loss: Any) -> Any:
    """Which of our losses this is, with or without options bound by `partial`; None for a user's own."""
    function = loss.func if isinstance(loss, partial) and not loss.args else loss
    return function if function in losses.LOSSES else None


def class_weight(loss: Value) -> Any:
    """The rows' mean class weight, if the loss is a cross-entropy that is divided by it; otherwise None."""
    return loss.saved[2] if loss.inputs and _is_class_weight(loss.inputs[-1]) else None


def _is_class_weight(x: Any) -> bool:
    return isinstance(x, Value) and x.name == losses.MEAN_CLASS_WEIGHT


def adds_up(loss: Loss, prediction: Any, table: Table) -> bool:
    """Whether the loss is a sum over the rows, rather than a mean."""
    count = next(n for n in PRIMES if array_of(prediction)[0].size % n)
    p, root = _recorded(loss, prediction, table, np.repeat([0, -1], count), 1.0)

    def of_constant(numbers: np.ndarray) -> float:
        number = float(numbers.flat[0])
        if not (number and np.isfinite(number) and (numbers == number).all()):
            return 0
        ratio = Fraction(number).limit_denominator(10**7)
        exact = math.isclose(ratio, number, rel_tol=1e-15)
        return exact * ((ratio.numerator % count == 0) - (ratio.denominator % count == 0))

    def of_node(node: Any, degrees: list[float], usual: float) -> float:
        if node.size % count == 0:  # It still has its rows.
            return usual
        if node.op.name == "+" and all(getattr(x, "inputs", ()) for x in node.inputs):
            return math.log(sum(count**degree for degree in degrees), count)  # as in a loop over the rows
        if all(np.size(x) % count for x in node.saved[1:]):
            return usual
        if node.op.name == "norm":
            return usual + 1 / (node.options["ord"] or 1)
        return usual + (node.op.name in PRODUCTS | {"sum"} or _is_ours(node))

    return _degree(root, p, 0, of_constant, of_node) > 0.6  # The root of a sum is nearer to a mean.


def normalises_weights(loss: Loss, prediction: Any, table: Table) -> bool:
    """Whether only the ratios of the row weights matter."""

    def of_constant(numbers: np.ndarray) -> float:
        size = float(abs(numbers).max())
        return round(2 * math.log(size, HEAVY)) / 2 if 0 < size < np.inf else 0

    p, root = _recorded(loss, prediction, table, np.arange(min(table.rows, 16)), HEAVY)
    return _degree(root, p, 0, of_constant, lambda node, degrees, usual: usual) < 0.5


def per_square(loss: Loss, prediction: Any, table: Table) -> float | None:
    """The loss as a positive multiple of the weighted sum of squared errors; None if it is something else."""
    if np.size(prediction) != table.y.size:
        return None
    # The model's own errors may be zero, so the graph is recorded with unequal ones of both signs.
    y = table.y.reshape(table.rows, -1).astype(float)
    steps = np.arange(y.size).reshape(y.shape)
    errors = (1 + abs(y).max()) * (2 + np.sin(steps)) * (1 - 2 * (steps % 2))
    root = loss(p := leaf((y + errors).reshape(np.shape(prediction)), True), table)

    def of_node(node: Any, degrees: list[float], usual: float) -> float:
        if node.op.name in SQUARED:
            return 2 * max(degrees[:2]) + degrees[2]
        known = node.op.name in LINEAR | PRODUCTS | {"/", "**", "sqrt", "square"} or node.op.kind == "move"
        return usual if known else np.inf

    if _degree(root, p, 1, lambda numbers: 0, of_node) != 2:
        return None
    # It is a quadratic, so its slope tells how much each error counts.
    weighted = errors if table.weights is None else errors * table.weights[:, None]
    multiple = root.item() / float(np.vdot(weighted, errors))
    slope = np.reshape(gradients_of(root, seed_for(root)).get(p, np.zeros(p.shape)), errors.shape)
    return multiple if multiple > 0 and np.allclose(slope, 2 * multiple * weighted, 1e-5, 0) else None


def takes_errors(loss: Loss, prediction: Any, table: Table) -> bool:
    """Whether the loss subtracts the targets from the predictions, which are therefore in the same units."""
    if np.size(prediction) != table.y.size:
        return False
    root = loss(p := leaf(array_of(prediction).astype(float), True), table)
    errors = array_of(p).ravel() - table.y.ravel()

    def equals(numbers: Any, expected: Any) -> bool:
        same_size = np.size(numbers) == expected.size
        return same_size and np.allclose(abs(np.ravel(numbers)), abs(expected.ravel()), 1e-9, 0)

    return any(
        any(equals(x, array_of(p)) for x in node.saved[1:3])
        if node.op.name in OF_ERRORS
        else equals(array_of(node), errors)
        for node in ancestors(root)
        if node.op and node.needs_input_grad and node.op.name in OF_ERRORS | {"-", "+"}
    )


def _is_ours(node: Any) -> bool:
    """A node of one of our losses: the sum of `factor × penalty(prediction, target)`."""
    return node.op.module == losses.__name__


def _recorded(loss: Loss, prediction: Any, table: Table, rows: Any, weight: float) -> tuple[Value, Value]:
    p, few = leaf(array_of(prediction)[rows].astype(float), True), table.take(rows)
    return p, loss(p, few if few.weights is None else few._replace(weights=np.full(few.rows, weight)))


def _degree(
    root: Value,
    prediction: Value,
    start: float,
    of_constant: Callable[[np.ndarray], float],
    of_node: Callable[[Any, list[float], float], float],
) -> float:
    """The root's degree, if the prediction's is `start`. `of_node` may amend what the usual rules give."""
    found = {prediction: start}
    for node in ancestors(root):
        follows = [isinstance(x, Value) and x in found for x in node.inputs]
        if not (node.op and node.needs_input_grad and any(follows)):
            continue
        degrees = [
            found[x] if known else of_constant(np.asarray(numbers, float)) if np.size(numbers) else 0
            for x, numbers, known in zip(node.inputs, node.saved[1:], follows)
        ]
        if _is_class_weight(node.inputs[-1]):  # a mean, whatever its number looks like
            usual = degrees[0]
        elif node.op.name in PRODUCTS:
            usual = sum(degrees)
        elif node.op.name == "/":
            usual = degrees[0] - degrees[1]
        elif node.op.name == "**":
            usual = degrees[0] * float(np.max(node.saved[2]))
        elif _is_ours(node):
            usual = max(degrees[:2]) + degrees[2]
        else:
            largest = max(degree for degree, known in zip(degrees, follows) if known)
            usual = largest * {"sqrt": 0.5, "square": 2}.get(node.op.name, 1)
        found[node] = of_node(node, degrees, usual)
    return found.get(root, 0)
