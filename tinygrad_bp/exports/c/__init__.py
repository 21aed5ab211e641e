"""A traced model as one C99 file that needs only math.h.

`file.py` lays out the file, `statements.py` writes the loops of its function, `expressions.py` the arithmetic
inside them, and `arrays.py` their subscripts.
"""

from .expressions import EXPRESSIONS
from .file import c_source
from .statements import MOVES, STATEMENTS

C_PRIMITIVES = {*EXPRESSIONS, *MOVES, *STATEMENTS}

__all__ = ["C_PRIMITIVES", "c_source"]
