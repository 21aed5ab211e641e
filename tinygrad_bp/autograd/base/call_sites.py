"""Finding the line of the user's code that is running, so that errors and drawings can point to it."""

import os
import sys
from types import CodeType

import numpy as np

from .mode import Scope, mode

PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
NUMPY = os.path.dirname(np.__file__) + os.sep

# The user's code, the offset in its bytecode, and the Modules being called. A line number is slow to find, so
# that waits until someone asks. An unpickled Value has a file name and a line in the first two places.
CallSite = tuple[CodeType | str, int, Scope | None]


class _OurFiles(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        self[file] = file.startswith((PACKAGE, NUMPY))  # NumPy may stand between the user and us.
        return self[file]


_ours = _OurFiles()


def call_site(skip: int = 0) -> CallSite:
    """Where the user's code is now. The nearest `skip` callers are known to be ours."""
    frame = sys._getframe(skip + 1)
    while _ours[(code := frame.f_code).co_filename] and (caller := frame.f_back):
        frame = caller
    return code, frame.f_lasti, mode.scope


def line_of(site: CallSite) -> tuple[str, int]:
    """The file and the line number."""
    code, offset = site[:2]
    if isinstance(code, str):
        return code, offset
    lines = (line for start, end, line in code.co_lines() if start <= offset < end and line)
    return code.co_filename, next(lines, code.co_firstlineno)


def format_line(file: str, line: int) -> str:
    """`file:line` for a message. A notebook's cell, whose file is temporary, is named as in a traceback."""
    try:
        kind, name = sys.modules["IPython"].get_ipython().compile.format_code_name(file)
    except (KeyError, AttributeError, TypeError):  # There is no notebook, or the file is no cell.
        return f"{file}:{line}"
    return f"{kind} {name}, line {line}"
