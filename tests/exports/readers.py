"""Run what was written out, as a user would: each function gives `predict(x)` for a model."""

import ast
import ctypes
import itertools
import math
import os
import re
import runpy
import shlex
import shutil
import subprocess

import numpy as np
import pytest

import tinygrad_bp as bp

COMPILER = shlex.split(os.environ.get("CC", "cc" if shutil.which("cc") else ""))
STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic"]
C_TYPES = {"double": np.float64, "float": np.float32, "long long": np.int64, "unsigned char": bool}
_LIBRARIES = itertools.count()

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


def compiled(source, *flags):
    """The library that the system's compiler makes of a C file. Any warning fails the test."""
    if not COMPILER:
        pytest.skip("needs a C compiler")
    library = source.with_name(f"{next(_LIBRARIES)}.so")  # A path that is loaded again gives the old code.
    command = [*COMPILER, *STRICT, *flags, "-shared", "-fPIC", source, "-o", library, "-lm"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, ""), run.stderr
    return ctypes.CDLL(str(library))


def from_c(model, folder, **options):
    bp.export(model, folder / "net.c", **options)
    return row_by_row(compiled(folder / "net.c"), folder / "net.c")


def row_by_row(library, source):
    """Types and shapes are read from the file's opening comment."""
    function, text = library[f"{source.stem}_predict"], source.read_text("utf-8")
    x_type, y_type = map(C_TYPES.get, re.search(r"_predict\(const (.*) \*x, (.*) \*y\)", text).groups())
    shape = ast.literal_eval(re.search(r"y receives its output: .*?shape (\(.*?\))", text)[1])

    def predict(x):
        x, y = np.ascontiguousarray(x, x_type), np.empty((len(x), *shape), y_type)
        for i in range(len(x)):
            function(x[i:].ctypes, y[i:].ctypes)
        return y

    return predict


EXPORTS = [from_python, from_onnx, from_c]
READERS = [*EXPORTS, from_equations]
