"""Round a program's numbers for reading, no further than its predictions allow."""

import math
from typing import Any

import numpy as np

from ..autograd import array_ops, ops
from ..graph.nodes import Node
from .traced import Program

ACTIVATIONS = (ops.tanh, ops.sigmoid, ops.relu, ops.softplus)
PRODUCTS = (array_ops.linear, array_ops.matmul)


def first_layer(program: Program) -> list[Node | None]:
    """What the first weights take and what the first activation takes, where those are computed."""
    return [
        next((step.inputs[0] for step in program.steps if step.op in kinds and step.inputs[0].op), None)
        for kinds in (PRODUCTS, (*ACTIVATIONS, array_ops.softmax))
    ]


def working_inputs(program: Program, node: Node) -> np.ndarray:
    """A batch in the model's own units: rows that bring `node` to within about 1 of 0, by Newton's method."""
    row = program.input.shape[1:]
    width = math.prod(row)
    centre, unit = np.ones(width), np.ones(width)
    for _ in range(4 if node.shape[:1] == program.input.shape[:1] else 0):
        corners = centre + np.eye(width + 1, width, -1) * unit
        u = program.run(corners.reshape(-1, *row), node).reshape(width + 1, -1).astype(float)
        if not np.isfinite(u).all():
            break
        slopes = u[1:] - u[0]
        steepest = np.abs(slopes).max(axis=1)
        steepest[steepest == 0] = 1
        unit /= steepest
        centre += unit * np.linalg.lstsq(slopes.T / steepest, -u[0], rcond=1e-4)[0]
    return (centre + unit * np.random.default_rng(0).uniform(-1, 1, (64, width))).reshape(-1, *row)


def round_numbers(program: Program, digits: Any, batches: list[np.ndarray]) -> None:
    """Round to `digits` significant digits.

    "auto" takes the fewest, from 4, that move no output by more than 0.1% of its range over a batch.
    Weights are counted apart from the other numbers, as an offset in odd units may need many more.
    """
    exact = {node: node.data for node in program.constants if np.asarray(node.data).dtype.kind == "f"}
    weights = {node for step in program.steps if step.op in PRODUCTS for node in step.inputs} & set(exact)

    def keep(nodes: Any, count: int) -> None:
        for node in nodes:
            numbers = [float(f"{number:.{count}g}") for number in np.ravel(exact[node]).tolist()]
            node.data = np.reshape(numbers, np.shape(exact[node]))

    def outputs() -> Any:
        return np.concatenate([program.run(x).reshape(len(x), -1) for x in batches], axis=1, dtype=float)

    if digits != "auto":
        return keep(exact, digits or 17)
    y = np.ma.masked_invalid(outputs())
    spread = np.ma.masked_equal(y.max(axis=0) - y.min(axis=0), 0)
    for share, nodes in ((0.5, set(exact) - weights), (1, weights)) if spread.count() else ():
        for count in range(4, 18):
            keep(nodes, count)
            if (np.abs(outputs() - y) <= share * 1e-3 * spread).all():
                break
