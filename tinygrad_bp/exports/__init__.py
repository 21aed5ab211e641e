"""Equations, Python source, C and ONNX. It reads graphs and changes nothing."""

from .exporting import export
from .textbook import equations

__all__ = ["equations", "export"]
