"""`export`: a model in a form that runs without this package."""

import os
from collections.abc import Collection

import numpy as np

from ..autograd import Op
from ..autograd.base.types import ArrayLike
from ..nn import Module
from ..saving.atomic import Path, write
from ..saving.save_load import check_module
from .c import C_PRIMITIVES, c_source
from .columns import columns_of
from .inputs import sample_batch
from .notation import check_distinct
from .onnx_model import OPERATORS, onnx_model
from .precision import check_resolution
from .program import check_single_rows, predicting, program_for_one_row, program_of
from .python_source import SOURCE, python_source

_PRIMITIVES: dict[str, Collection[Op]] = {".py": SOURCE, ".c": C_PRIMITIVES, ".onnx": OPERATORS}


def export(model: Module, path: Path, example: ArrayLike | None = None) -> None:
    """Write a model as a `.py` file that needs only NumPy, a `.c` file that needs only math.h, or `.onnx`.

    `net.py` defines `predict(x)`; it and ONNX take any number of rows. `net.c` defines `net_predict(x, y)`,
    for one row. `example` is some rows of input, needed unless the model's first layer tells their shape.
    If it is a DataFrame, the file keeps the columns' names, and `predict` picks a DataFrame's columns by
    them. An estimator's `model_` brings its own names and categories. The old file stays whole until the
    new one is complete.
    """
    check_module(model, "export")
    stem, suffix = os.path.splitext(os.path.basename(path))
    suffix = suffix.lower()
    if suffix not in _PRIMITIVES:
        raise ValueError(
            f"export writes .c, .py and .onnx files, not {os.fspath(path)!r}. "
            "To load a model again, use bp.save."
        )
    columns, example = columns_of(model, example)
    check_distinct(columns.names)
    primitives = _PRIMITIVES[suffix]
    with predicting(model):
        sample = sample_batch(model, example, len(columns.names))
        program = program_of(model, primitives, sample)
        if program.input.dtype == np.float32:
            # The check looks for activations, which only Python's primitives never decompose.
            check_resolution(program if suffix == ".py" else program_of(model, SOURCE, sample), example)
        check_single_rows(model, program, sample)  # Second, as rounding in float32 would fail it too.
        if suffix == ".c":
            contents = c_source(program_for_one_row(model, primitives, program), columns, stem)
        elif suffix == ".py":
            contents = python_source(program, columns)
        else:
            contents = onnx_model(program, columns)
    write(path, contents)
