"""`export`: a model in a form that runs without this package."""

import os
from typing import Any

import numpy as np

from ..nn import Module
from .atomic import Path, write
from .columns import columns_of
from .notation import check_distinct
from .onnx_model import OPERATORS, onnx_model
from .python_source import SOURCE, python_source
from .resolution import check_resolution
from .traced import check_module, program_of

_TARGETS: dict[str, Any] = {".py": (SOURCE, python_source), ".onnx": (OPERATORS, onnx_model)}


def export(model: Module, path: Path, example: Any = None) -> None:
    """Write a model as a `.py` file that needs only NumPy and defines `predict(x)`, or as a `.onnx` file.

    Both take any number of rows. `example` is some rows of input, for a model whose layers do not tell
    its input's shape. If it is a DataFrame, the file keeps the columns' names, and `predict` picks a
    DataFrame's columns by them. An estimator's `model_` brings its own names and categories. The old
    file stays whole until the new one is complete.
    """
    check_module(model, "export")
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in _TARGETS:
        raise ValueError(
            f"export writes .py and .onnx files, not {os.fspath(path)!r}. To load a model again, use bp.save."
        )
    columns, categories, example = columns_of(model, example)
    check_distinct(columns)
    primitives, contents = _TARGETS[suffix]
    program = program_of(model, primitives, example, len(columns))
    if program.input.dtype == np.float32:  # Python's graph is judged, as it keeps the activations whole.
        judged = program if primitives is SOURCE else program_of(model, SOURCE, example, len(columns))
        check_resolution(judged, example)
    write(path, contents(program, columns, categories))
