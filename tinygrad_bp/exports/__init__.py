"""`bp.export` and `bp.equations`: a model written out as Python, C, ONNX or formulas.

Start at `exporting.py`. `program.py` traces the model into a `Program`, which has only the ops that a format
knows (its *primitives*). Each format is then a walk over the program's steps, with a table of those ops.
"""

from .exporting import export
from .textbook import equations

__all__ = ["equations", "export"]
