"""The C file around the function's body: its name, its opening comment and its declarations."""

import math
import re
import unicodedata

from ...graph.nodes import Node
from ..columns import Columns
from ..program import Program, check_source_size, one_row_shape
from .arrays import CArray
from .expressions import c_number, c_type
from .statements import FunctionBody

MAX_STACK = 2**15  # bytes of scratch

_STORAGE = """#ifndef TINYGRAD_BP_SCRATCH
#define TINYGRAD_BP_SCRATCH static
#endif"""

_NO_FAST_MATH = """#if (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || defined(_M_FP_FAST)
#error "-Ofast, -ffast-math and /fp:fast remove this file's tests for NaN. Compile it with -O3 or /O2."
#endif"""


def c_source(program: Program, columns: Columns, stem: str) -> bytes:
    """The contents of `stem`.c, for the program of one row."""
    check_source_size(sum(node.data.size for node in program.constants), "C")
    name = _identifier(stem)
    body = FunctionBody(program, name.lower())  # No name in math.h has small letters and then capitals.
    constants = [array for array in body.storage.read if array.data is not None]
    check_source_size(sum(array.size for array in constants), "C")  # now with the tables of positions
    scratch = sum(array.size * array.dtype.itemsize for array in body.storage.scratch)
    storage = "TINYGRAD_BP_SCRATCH " if scratch > MAX_STACK else ""

    signature = f"void {name}_predict(const {c_type(body.x.dtype)} *x, {c_type(body.y.dtype)} *y)"
    opening = [f"    {storage}{c_type(h.dtype)} {h.name}[{h.size}];" for h in body.storage.scratch]
    opening += [f"    (void){h.name};" for h in (body.x, *body.storage.scratch) if h not in body.storage.read]
    refusal = (
        f"If the model would refuse x, as for an id out of range, y is filled with {body.failure_value}."
    )
    comment = [
        "A trained network, exported by tinygrad_bp. It is C99, needs only math.h and allocates nothing.",
        "",
        f"    {signature};",
        "",
        f"x is one row of input: {_count(program.input)}.",
        *_legend(columns),
        f"y receives its output: {_count(program.output)}. It may be the same array as x.",
        *([refusal] if body.may_fail else []),
        "",
        *_memory_note(scratch),
    ]
    parts = [
        "\n".join(["/*", *(f" * {line}".rstrip() for line in comment), " */"]),
        "#include <math.h>",
        _NO_FAST_MATH,
        *([_STORAGE] if storage else []),
        f"{signature};",
        *map(_definition, constants),
        *body.expressions.definitions.values(),
        "\n".join([signature, "{", *opening, "", *body.lines, "}\n"]),
    ]
    return "\n\n".join(parts).encode()


def _identifier(stem: str) -> str:
    unaccented = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
    name = re.sub(r"\W", "_", unaccented).strip("_") or "net"
    return f"net_{name}" if name[0].isdigit() else name


def _count(node: Node) -> str:
    shape = one_row_shape(node)[1:]
    size = math.prod(shape)
    noun = "number" if size == 1 else "numbers"
    order = " in row-major order" if len(shape) > 1 else ""
    return f"{size} {noun}, of shape {shape}{order}"


def _legend(columns: Columns) -> list[str]:
    lines = []
    for i, name in enumerate(columns.names):
        labels = columns.categories.get(name, [])
        codes = columns.codes.get(name, range(len(labels)))
        lines.append(f"    x[{i}]  {_quoted(name)}")
        lines += [f"        {code} for {_quoted(label)}" for code, label in zip(codes, labels)]
    if columns.categories:
        lines.append(
            "    Pass a label as its number, a new label as an unlisted negative one, and a gap as NAN."
        )
    return lines


def _quoted(label: object) -> str:
    """As Python writes it, but with nothing that could open or close a comment, or make a trigraph."""
    risky = r"\*(?=/)|(?<=/)\*|(?<=\?)\?|[\r\n]|\\$"
    return re.sub(risky, lambda match: f"\\x{ord(match[0]):02x}", repr(label))


def _memory_note(scratch: int) -> list[str]:
    if scratch <= MAX_STACK:
        return [f"It keeps {scratch:,} bytes of arrays on the stack, and any number of threads may call it."]
    return [
        f"Its {scratch:,} bytes of working arrays are static, so ONLY ONE THREAD may call it at a time.",
        "To lift that, put them on the stack: compile with -DTINYGRAD_BP_SCRATCH=auto.",
    ]


def _definition(array: CArray) -> str:
    """A constant, each of whose rows starts a line."""
    shape = array.data.shape
    rows = array.data.reshape(-1, shape[-1] if len(shape) > 1 and shape[-1] > 1 else array.size)
    each = 4 if array.dtype.kind == "f" else 16
    lines = [", ".join(map(c_number, row[i : i + each])) for row in rows for i in range(0, len(row), each)]
    head = f"static const {c_type(array.dtype)} {array.name}[{' * '.join(map(str, shape or [1]))}] = {{"
    return "\n".join([head, *(f"    {line}," for line in lines), "};"])
