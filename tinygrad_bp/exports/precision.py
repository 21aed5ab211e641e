"""How many digits a model needs: for rounding its equations, and for refusing a float32 export.

Both run the model on typical inputs: rows in the range where it responds. There may be no data to take
those from, so they are solved for: a trained network's first layer sees numbers of about ±1.
"""

import math
from collections.abc import Iterable
from typing import Literal, NoReturn

import numpy as np

from ..autograd import array_ops, ops
from ..autograd.base.convert import as_floats
from ..autograd.base.types import ArrayLike
from ..autograd.internals.storage import array_of
from ..graph.nodes import Node
from ..graph.rows.rules import Rows
from .program import Program, has_rows

ACTIVATIONS = (ops.tanh, ops.sigmoid, ops.relu, ops.softplus)
PRODUCTS = (array_ops.linear, array_ops.matmul)
TOLERANCE = 1e-3  # the fraction of an output's range that rounding may move it by
_AFFINE = (*PRODUCTS, ops.add, ops.subtract, ops.multiply, ops.negative, ops.astype)
_CHOICES = (ops.maximum, ops.minimum, ops.where)  # between their last two operands


def first_layer_inputs(program: Program) -> list[Node | None]:
    """The inputs of the first product, the first activation and the first nonlinear function of any kind.

    Only what is computed from the rows counts. None stands for one that the program lacks.
    """

    def first_input(steps: Iterable[Node]) -> Node | None:
        return next((x for step in steps for x in step.inputs if x.op and has_rows(x)), None)

    products = (step for step in program.steps if step.op in PRODUCTS)
    activations = (step for step in program.steps if step.op in (*ACTIVATIONS, array_ops.softmax))
    nonlinear = filter(_is_nonlinear, program.steps)
    return list(dict.fromkeys(map(first_input, (products, activations, nonlinear))))


def typical_inputs(program: Program, node: Node) -> np.ndarray:
    """A batch in the model's own units: rows that bring `node` to within about 1 of 0, by Newton's method."""
    row = program.input.shape[1:]
    width = math.prod(row)
    centre, scale = np.ones(width), np.ones(width)
    responds = np.zeros(width, bool)
    iterations = 5 if Rows() in node.shape else 0
    for _ in range(iterations):
        x = centre + np.eye(width + 1, width, -1) * scale  # the centre, and a step along each column
        u = program.run(x.reshape(-1, *row), node, adjust=_unclipped)
        u = np.moveaxis(u, node.shape.index(Rows()), 0).reshape(width + 1, -1).astype(float)
        if not np.isfinite(u).all():
            break
        jacobian = u[1:] - u[0]
        steepest = np.abs(jacobian).max(axis=1)
        responds |= steepest > 0
        # Beside a large offset, such as a time in nanoseconds, a short step is lost in rounding: lengthen it.
        steepest[~responds] = 1e-6
        steepest[steepest == 0] = 1
        scale /= steepest
        centre += scale * np.linalg.lstsq(jacobian.T / steepest, -u[0], rcond=1e-4)[0]
    scale[~responds] = 1
    return (centre + scale * np.random.default_rng(0).uniform(-1, 1, (64, width))).reshape(-1, *row)


def _unclipped(step: Node, result: np.ndarray, *operands: np.ndarray) -> np.ndarray:
    """A choice between the data and a constant gives the data. Past a limit, Newton's method has no slope."""
    if step.op not in _CHOICES:
        return result
    data = [operand for node, operand in zip(step.inputs[-2:], operands[-2:]) if has_rows(node)]
    return np.broadcast_to(data[0], result.shape) if len(data) == 1 else result


def round_numbers(program: Program, digits: int | Literal["auto"] | None, batches: list[np.ndarray]) -> None:
    """Round to `digits` significant digits.

    "auto" takes the fewest, from 4, that move no output by more than 0.1% of its range over a batch.
    Weights are counted apart from the other numbers, as an offset in odd units may need many more.
    """
    exact = {node: node.data for node in program.constants if np.asarray(node.data).dtype.kind == "f"}
    weights = {node for step in program.steps if step.op in PRODUCTS for node in step.inputs} & set(exact)

    def round_to(nodes: Iterable[Node], count: int) -> None:
        for node in nodes:
            numbers = [float(f"{number:.{count}g}") for number in np.ravel(exact[node]).tolist()]
            node.data = np.reshape(numbers, np.shape(exact[node]))

    def outputs() -> np.ndarray:
        return np.concatenate([program.run(x).reshape(len(x), -1) for x in batches], axis=1, dtype=float)

    if digits != "auto":
        round_to(exact, digits or 17)
        return
    y = np.ma.masked_invalid(outputs())
    spread = np.ma.masked_equal(y.max(axis=0) - y.min(axis=0), 0)
    if not spread.count():  # No output varies, so nothing says how far they may move.
        return
    for nodes, tolerance in ((set(exact) - weights, TOLERANCE / 2), (weights, TOLERANCE)):
        for count in range(4, 18):
            round_to(nodes, count)
            if (np.abs(outputs() - y) <= tolerance * spread).all():
                break


@np.errstate(all="ignore")
def check_resolution(program: Program, example: ArrayLike | None) -> None:
    """Refuse a float32 program whose offsets are so large that rounding would spoil its predictions."""
    row = program.input.shape[1:]
    x = np.random.default_rng(0).uniform(-1, 1, (64, *row))
    for node in filter(None, first_layer_inputs(program)):
        # An offset below 100 costs float32 two of its seven digits, and is not worth a search.
        if 100 < np.abs(program.run(0 * x[:1], node, _unclipped)).max() < np.inf:
            x = typical_inputs(program, node)
            # Where an output is saturated, its range on these rows is not its whole range.
            least = np.ptp(_perturbed_outputs(program, x), axis=0) / 100
            _check_inputs(program, x, np.fmax(np.ptp(program.run(x), axis=0), least))
    if example is not None:  # A few rows say little of the range, so the outputs' size stands for it.
        rows = as_floats(array_of(example), np.float64).reshape(-1, *row)[:64]
        _check_inputs(program, rows, np.abs(program.run(rows)).max() + TOLERANCE)
    y = _perturbed_outputs(program, x).reshape(len(x), -1)
    error = np.spacing(np.abs(y).min(axis=0).astype(np.float32)) / np.ptp(y, axis=0)
    error[~(error < 2**20)] = 0  # Not even float64 resolves this well: the output is a constant.
    if error.max() > TOLERANCE:
        _refuse("output", int(error.argmax()), y[0, error.argmax()], error.max())


def _check_inputs(program: Program, x: np.ndarray, ranges: np.ndarray) -> None:
    """Compare float32 with float64 on these rows, relative to the outputs' `ranges`."""
    errors = np.abs(program.run(x.astype(np.float32)) - program.run(x).astype(float))
    error = np.quantile(errors, 0.9, axis=0) / ranges  # The worst row may lie on a jump.
    if (error > TOLERANCE).any():
        columns = x.reshape(len(x), -1)
        spreads = np.where(np.ptp(columns, axis=0), columns.std(axis=0), np.inf)
        worst = int((np.abs(columns[0]) / spreads).argmax())
        _refuse("input", worst, columns[0, worst], np.nanmax(error))


def _perturbed_outputs(program: Program, x: np.ndarray) -> np.ndarray:
    """The outputs when each hidden unit is moved by about 1, to show their range; NaN with no such unit."""
    hidden = {step for step in program.steps if step.dtype.kind == "f" and not _is_affine(step)}
    hidden = hidden or {step for step in program.steps[:-1] if step.op in PRODUCTS}
    rng = np.random.default_rng(0)

    def perturb(step: Node, result: np.ndarray, *operands: np.ndarray) -> np.ndarray:
        return result + rng.uniform(-1, 1, np.shape(result)) if step in hidden else result

    y = program.run(x, adjust=perturb).astype(float)
    return y if hidden else np.full_like(y, np.nan)


def _is_affine(step: Node) -> bool:
    assert step.op is not None
    if step.op is ops.divide:
        return not has_rows(step.inputs[1])
    return step.op in _AFFINE or step.op.kind == "move"


def _is_nonlinear(step: Node) -> bool:
    """Whether it is a nonlinear elementwise function, such as `sin(x)` or `x * x`, other than a clip."""
    assert step.op is not None
    if step.op is ops.multiply:
        return all(map(has_rows, step.inputs))
    is_piecewise_affine = _is_affine(step) or step.op in _CHOICES
    return step.op.kind == "elementwise" and step.dtype.kind == "f" and not is_piecewise_affine


def _refuse(side: str, column: int, offset: float, error: float) -> NoReturn:
    raise ValueError(
        f"float32 cannot resolve {side} column {column}: beside its offset of {offset:.4g}, rounding moves "
        f"the output by {error:.1%} of its range. Export the original float64 model, or subtract the "
        "column's mean from the data and train again."
    )
