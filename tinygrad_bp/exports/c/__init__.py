"""A traced model as one C99 file that needs only math.h."""

from .expressions import EXPRESSIONS
from .file import c_source
from .statements import MOVES, STATEMENTS

C_PRIMITIVES = {*EXPRESSIONS, *MOVES, *STATEMENTS}

__all__ = ["C_PRIMITIVES", "c_source"]
