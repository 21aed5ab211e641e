"""`export`: a model in a form that runs without this package."""

import os
from collections.abc import Collection
from typing import Any

import numpy as np

from ..autograd import Op
from ..nn import Module
from ..saving.atomic import Path, write
from ..saving.save_load import check_module
from .c import C_PRIMITIVES, c_source
from .columns import columns_of
from .notation import check_distinct
from .onnx_model import OPERATORS, onnx_model
from .python_source import SOURCE, python_source
from .resolution import check_resolution
from .traced import for_one_row, program_of

_PRIMITIVES: dict[str, Collection[Op]] = {".py": SOURCE, ".c": C_PRIMITIVES, ".onnx": OPERATORS}


def export(model: Module, path: Path, example: Any = None) -> None:
    """Write a model as a `.py` file that needs only NumPy, a `.c` file that needs only math.h, or `.onnx`.

    `net.py` defines `predict(x)`; it and ONNX take any number of rows. `net.c` defines `net_predict(x, y)`,
    for one row. `example` is some rows of input, for a model whose layers do not tell its input's shape.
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
    columns, categories, example = columns_of(model, example)
    check_distinct(columns)
    primitives = _PRIMITIVES[suffix]
    program = program_of(model, primitives, example, len(columns))
    if program.input.dtype == np.float32:  # Python's graph is judged, as it keeps the activations whole.
        judged = program if primitives is SOURCE else program_of(model, SOURCE, example, len(columns))
        check_resolution(judged, example)
    if suffix == ".c":
        write(path, c_source(for_one_row(model, primitives, program), columns, categories, stem))
    else:
        write(path, (python_source if suffix == ".py" else onnx_model)(program, columns, categories))
