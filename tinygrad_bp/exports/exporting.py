"""`export`: a model in a form that runs without this package."""

import os
from typing import Any

import numpy as np

from ..graph.trace import needed
from ..nn import Module, Rescale
from .atomic import Path, write
from .notation import as_names, check_distinct
from .onnx_model import OPERATORS, onnx_model
from .python_source import SOURCE, python_source
from .rounding import PRODUCTS
from .traced import Program, check_module, program_of

_TARGETS: dict[str, Any] = {".py": (SOURCE, python_source), ".onnx": (OPERATORS, onnx_model)}


def export(model: Module, path: Path, example: Any = None) -> None:
    """Write a model as a `.py` file that needs only NumPy and defines `predict(x)`, or as a `.onnx` file.

    Both take any number of rows. `example` is some rows of input, for a model whose layers do not tell
    its input's shape. If it is a DataFrame, the file keeps the columns' names, and `predict` picks a
    DataFrame's columns by them. The old file stays whole until the new one is complete.
    """
    check_module(model, "export")
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in _TARGETS:
        raise ValueError(
            f"export writes .py and .onnx files, not {os.fspath(path)!r}. To load a model again, use bp.save."
        )
    columns = as_names(getattr(example, "columns", None))
    check_distinct(columns)
    primitives, contents = _TARGETS[suffix]
    program = program_of(model, primitives, example)
    _check_resolution(model, program)
    write(path, contents(program, columns))


def _check_resolution(model: Module, program: Program) -> None:
    """Refuse a float32 Rescale whose offset is so large that rounding blurs 0.1% of a column's range."""
    nodes = {name: node for node, name in program.names.items()}
    for name, layer in model.named_modules():
        offset = nodes.get(f"{name}.offset".lstrip("."))
        if not isinstance(layer, Rescale) or offset is None or offset.dtype != np.float32:
            continue
        before = needed(program.steps, [step for step in program.steps if offset in step.inputs])
        # The network's side of a Rescale is about ±1: what it gives at the start, what it takes at the end.
        is_last = any(step.op in PRODUCTS for step in before)
        blur = np.spacing(np.abs(offset.data)) * (1 if is_last else np.abs(layer.scale.data))
        blur[is_last & (blur > 2**30)] = 0  # Not even float64 resolves this: the output is a constant.
        if blur.max() > 1e-3:
            raise ValueError(
                f"float32 cannot resolve {'output' if is_last else 'input'} column {blur.argmax()}: beside "
                f"its Rescale's offset of {offset.data[blur.argmax()]:.4g}, it moves in steps of "
                f"{blur.max():.1%} of its spread. Export the original float64 model, or subtract the "
                "column's mean from the data and train again."
            )
