"""Run what was written out, as a user would: each function gives `predict(x)` for a model."""

import math
import runpy

import numpy as np
import pytest

import tinygrad_bp as bp

FUNCTIONS = vars(math) | {
    "sigmoid": lambda u: 0.5 + 0.5 * math.tanh(u / 2),
    "relu": lambda u: max(u, 0),
    "softplus": lambda u: np.logaddexp(u, 0),
    "sign": np.sign,
}


def evaluated(text, names, rows):
    """The outputs y, or y1, y2..., of the equations for each row."""
    code, results = compile(text, "equations", "exec"), []
    for row in np.asarray(rows).tolist():
        known = dict(zip(names, row, strict=True))
        exec(code, dict(FUNCTIONS), known)
        results.append([number for name, number in known.items() if name.rstrip("0123456789") == "y"])
    return np.array(results)


def from_equations(model, folder, digits=None, **options):
    text = bp.equations(model, digits=digits, **options)
    names = lambda width: ["x"] if width == 1 else [f"x{i + 1}" for i in range(width)]  # noqa: E731
    return lambda x: evaluated(text, names(x.shape[1]), x)


def from_python(model, folder, **options):
    bp.export(model, folder / "net.py", **options)
    return runpy.run_path(str(folder / "net.py"))["predict"]


def from_onnx(model, folder, **options):
    pytest.importorskip("onnx")
    runtime = pytest.importorskip("onnxruntime")
    bp.export(model, folder / "net.onnx", **options)
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = runtime.InferenceSession(folder / "net.onnx", settings, providers=["CPUExecutionProvider"])
    return lambda x: session.run(["y"], {"x": x})[0]


EXPORTS = [from_python, from_onnx]
READERS = [*EXPORTS, from_equations]
