"""`save` and `load`: a model and all that its attributes hold, in one `.npz` file with no code in it.

Start at `save_load.py`. The file format is specified in docs/reference/file-format.md.
"""

from .save_load import load, save

__all__ = ["load", "save"]
