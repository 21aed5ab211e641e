"""Save and load, equations, Python source, C and ONNX. It reads graphs and changes nothing."""

from .exporting import export
from .saving import load, save
from .textbook import equations

__all__ = ["equations", "export", "load", "save"]
