"""The one seam by which tools reach the engine.

The everyday `Observer` computes on NumPy, and notes each Value's line and module for the debugger.
`graph.Trace` is the other one: it swaps the numbers for stand-ins, to learn what a function does.
"""

import os
import sys
from types import CodeType
from typing import Any

import numpy as np

from .allocator import tune_allocator_if_large
from .array_ops import index
from .convert import Array
from .op import Op

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
NUMPY = os.path.dirname(np.__file__) + os.sep

Scope = tuple[Any, Any]  # a call of a module: the module, and the scope that it was called in
Origin = tuple[CodeType | str, int, Scope | None, Any]  # the user's code, the place in it, the scope, any Cut


class _OurFiles(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        self[file] = file.startswith((PACKAGE, NUMPY))  # NumPy may stand between the user and us.
        return self[file]


_ours = _OurFiles()


class Observer:
    tracing = False
    careful = True  # about the zero-gradient convention, which costs little where the numbers can be seen

    def __init__(self) -> None:
        self.scope: Scope | None = None

    def compute(self, op: Op, operands: list[Any], options: dict[str, Any]) -> Any:
        """The op's forward: an array, or a NumPy scalar."""
        try:
            result = op.forward(*operands, **options)
        except ValueError as error:
            shapes = " and ".join([str(np.shape(x)) for x in operands[:4]])
            error.args = (f"{op.name} cannot work on shape {shapes}: {error}",)
            raise
        if type(result) is not Array:
            return result
        tune_allocator_if_large(result, operands)
        return result if result.ndim else result[()]

    def origin(self) -> Origin:
        """Where the user's code is now. An offset is turned into a line number only when someone asks."""
        frame = sys._getframe(3)  # The two nearest callers are always ours.
        while _ours[frame.f_code.co_filename] and frame.f_back:
            frame = frame.f_back
        return frame.f_code, frame.f_lasti, self.scope, None

    def numbers(self, value: Any, reader: Op | None = None) -> Any:
        """A Value's numbers, safe to keep but not to write to."""
        data = value._data
        if type(data) is not Shared:
            return data
        # One pick from a long array must not copy all of it, and the pick's rule needs only its shape.
        return data.array.view(_CopiedPicks) if reader is index else data.snapshot()

    def holder(self, value: Any) -> Any:
        """The object that keeps a Value's `_data` and `_grad`."""
        return value

    def still_holds(self, value: Any, numbers: Any) -> bool:
        """Whether a Value's numbers have stayed the very ones that an op was once given."""
        return value._data is numbers

    def copy_for_user(self, numbers: Any) -> Any:
        """Numbers that the user may write to, and that no gradient passes through."""
        return numbers.copy() if type(numbers) is Array else numbers

    def holds(self, condition: Any) -> bool:
        return bool(condition.all())

    def note_refusal(self, error: Exception) -> None:
        """A TraceError is being raised, which the user's code may catch."""

    def rules_out(self, rare_case: Any) -> bool:
        """Whether a case that needs a slower way, such as a NaN in a gradient, can be passed over."""
        return not rare_case


class Shared:
    """An array that someone else may write to: the user, who asked for it, or a compiled function."""

    __slots__ = ("array", "dtype", "shape", "with_user")

    def __init__(self, array: Any, with_user: bool) -> None:
        self.array, self.with_user, self.shape, self.dtype = array, with_user, np.shape(array), array.dtype

    def snapshot(self) -> Any:
        return self.array.copy() if self.shape else self.array[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array, dtype)  # np.ma reads `_data` directly.


class _CopiedPicks(np.ndarray):
    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index].copy()


def line_of(origin: Origin) -> tuple[str, int]:
    """The file and line of an origin. An unpickled Value's holds them ready made."""
    code, offset = origin[:2]
    if isinstance(code, str):
        return code, offset
    lines = (line for start, end, line in code.co_lines() if start <= offset < end and line)
    return code.co_filename, next(lines, code.co_firstlineno)
