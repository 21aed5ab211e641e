"""Refuse a float32 export whose offsets are so large that rounding blurs what it predicts."""

from typing import Any

import numpy as np

from ..autograd.convert import as_floats
from ..autograd.value import raw
from ..graph.nodes import Node
from .rounding import ACTIVATIONS, PRODUCTS, first_layer, working_inputs
from .traced import Program

BLUR = 1e-3  # the share of an output's range that rounding may move it by


@np.errstate(all="ignore")
def check_resolution(program: Program, example: Any) -> None:
    """The graph's numbers tell where the model works: a layer's input is about ±1 there."""
    if program.input.dtype != np.float32:
        return
    row = program.input.shape[1:]
    x = np.random.default_rng(0).uniform(-1, 1, (64, *row))
    for node in filter(None, first_layer(program)):
        # An offset below 100 costs float32 two of its seven digits, and is not worth a search.
        if 100 < np.abs(program.run(0 * x[:1], node)).max() < np.inf:
            x = working_inputs(program, node)
            _check_inputs(program, x, lambda y: np.ptp(y, axis=0) + np.abs(y).max(axis=0) / 100)
    if example is not None:  # A few rows say little of the range, so the outputs' size stands for it.
        rows = as_floats(raw(example), np.float64).reshape(-1, *row)[:64]
        _check_inputs(program, rows, lambda y: np.abs(y).max() + BLUR)
    _check_outputs(program, x)


def _check_inputs(program: Program, x: np.ndarray, range_of: Any) -> None:
    exact, rounded = (program.run(x.astype(dtype)).astype(float) for dtype in (np.float64, np.float32))
    blur = np.median(np.abs(rounded - exact), axis=0) / range_of(exact)
    if (blur > BLUR).any():
        columns = x.reshape(len(x), -1)
        offsets = np.abs(columns.mean(axis=0)) / np.where(
            np.ptp(columns, axis=0), columns.std(axis=0), np.inf
        )
        _refuse("input", int(offsets.argmax()), columns[0, offsets.argmax()], np.nanmax(blur))


def _check_outputs(program: Program, x: np.ndarray) -> None:
    """An output's range is how far it moves when the hidden units move by about 1."""
    hidden = {step for step in program.steps if step.op in ACTIVATIONS}
    hidden = hidden or {step for step in program.steps[:-1] if step.op in PRODUCTS}
    rng = np.random.default_rng(0)

    def stirred(step: Node, result: Any) -> Any:
        return result + rng.uniform(-1, 1, np.shape(result)) if step in hidden else result

    y = program.run(x, then=stirred).reshape(len(x), -1).astype(float)
    blur = np.spacing(np.abs(y).min(axis=0).astype(np.float32)) / np.ptp(y, axis=0)
    blur[~(blur < 2**20)] = 0  # Not even float64 resolves this well: the output is a constant.
    if hidden and blur.max() > BLUR:
        _refuse("output", int(blur.argmax()), y[0, blur.argmax()], blur.max())


def _refuse(side: str, column: int, offset: float, blur: float) -> None:
    raise ValueError(
        f"float32 cannot resolve {side} column {column}: beside its offset of {offset:.4g}, rounding moves "
        f"the output by {blur:.1%} of its range. Export the original float64 model, or subtract the column's "
        "mean from the data and train again."
    )
