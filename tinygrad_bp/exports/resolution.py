"""Refuse a float32 export whose offsets are so large that rounding blurs what it predicts."""

from typing import Any

import numpy as np

from ..autograd import ops
from ..autograd.base.convert import as_floats
from ..autograd.internals.storage import array_of
from ..graph.nodes import Node
from .rounding import PRODUCTS, first_layer, working_inputs
from .traced import Program

BLUR = 1e-3  # the share of an output's range that rounding may move it by
_AFFINE = (*PRODUCTS, ops.add, ops.subtract, ops.multiply, ops.negative, ops.astype)


@np.errstate(all="ignore")
def check_resolution(program: Program, example: Any) -> None:
    """The graph's numbers tell where the model works: a layer's input is about ±1 there."""
    row = program.input.shape[1:]
    x = np.random.default_rng(0).uniform(-1, 1, (64, *row))
    for node in filter(None, first_layer(program)):
        # An offset below 100 costs float32 two of its seven digits, and is not worth a search.
        if 100 < np.abs(program.run(0 * x[:1], node)).max() < np.inf:
            x = working_inputs(program, node)
            # Where an output is saturated, its range on these rows is not its whole range.
            least = np.ptp(_stirred(program, x), axis=0) / 100
            _check_inputs(program, x, np.fmax(np.ptp(program.run(x), axis=0), least))
    if example is not None:  # A few rows say little of the range, so the outputs' size stands for it.
        rows = as_floats(array_of(example), np.float64).reshape(-1, *row)[:64]
        _check_inputs(program, rows, np.abs(program.run(rows)).max() + BLUR)
    y = _stirred(program, x).reshape(len(x), -1)
    blur = np.spacing(np.abs(y).min(axis=0).astype(np.float32)) / np.ptp(y, axis=0)
    blur[~(blur < 2**20)] = 0  # Not even float64 resolves this well: the output is a constant.
    if blur.max() > BLUR:
        _refuse("output", int(blur.argmax()), y[0, blur.argmax()], blur.max())


def _check_inputs(program: Program, x: np.ndarray, ranges: Any) -> None:
    errors = np.abs(program.run(x.astype(np.float32)) - program.run(x).astype(float))
    blur = np.quantile(errors, 0.9, axis=0) / ranges  # The worst row may lie on a jump.
    if (blur > BLUR).any():
        columns = x.reshape(len(x), -1)
        spreads = np.where(np.ptp(columns, axis=0), columns.std(axis=0), np.inf)
        worst = int((np.abs(columns[0]) / spreads).argmax())
        _refuse("input", worst, columns[0, worst], np.nanmax(blur))


def _stirred(program: Program, x: np.ndarray) -> np.ndarray:
    """The outputs when each hidden unit is moved by about 1, to show their range; NaN with no such unit."""
    hidden = {step for step in program.steps if step.dtype.kind == "f" and not _is_affine(step)}
    hidden = hidden or {step for step in program.steps[:-1] if step.op in PRODUCTS}
    rng = np.random.default_rng(0)

    def stir(step: Node, result: Any) -> Any:
        return result + rng.uniform(-1, 1, np.shape(result)) if step in hidden else result

    return program.run(x, then=stir).astype(float) * (1 if hidden else np.nan)


def _is_affine(step: Any) -> bool:
    return step.op in _AFFINE or step.op.kind == "move" or (step.op is ops.divide and not step.inputs[1].op)


def _refuse(side: str, column: int, offset: float, blur: float) -> None:
    raise ValueError(
        f"float32 cannot resolve {side} column {column}: beside its offset of {offset:.4g}, rounding moves "
        f"the output by {blur:.1%} of its range. Export the original float64 model, or subtract the column's "
        "mean from the data and train again."
    )
