"""Numbers, arrays, ops and their derivatives as short text, for drawings and reports."""

import codecs
import math
import re
import sys
from collections.abc import Sequence

import numpy as np

from ...autograd import Value, array_ops, ops
from ...autograd.base.types import Operand
from .nodes import op_of, other_operand

LISTED = 4  # An array with a longer side is given by its range, a longer list of inputs is cut short.
LONGEST_NAME = 36
IN_ASCII = {
    **{"×": "*", "·": "*", "≤": "<=", "≥": ">=", "±": "+-", "…": "...", "√": "sqrt", "π": "pi"},
    **{"²": "^2", "³": "^3", "ᵀ": ".T", "⁻": "^-1", "Φ": "Phi", "φ": "phi"},
}


class Text(str):
    """Text that shows as itself at a prompt, without quotes and escapes, and prints in any encoding."""

    def __str__(self) -> str:
        return printable(self)

    __repr__ = __str__


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    symbol = error.object[error.start]
    return IN_ASCII.get(symbol) or ascii(symbol)[1:-1], error.start + 1


codecs.register_error("tinygrad_bp.in_ascii", _in_ascii)


def printable(words: str) -> str:
    """The text with ASCII in place of the symbols that standard output has no code for."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return words.encode(encoding, "tinygrad_bp.in_ascii").decode(encoding)


def shortened(name: str) -> str:
    """A name that fits on a card. Its end is kept, where names tend to differ."""
    return name if len(name) <= LONGEST_NAME else f"{name[:10]}…{name[-12:]}"


def number(x: Operand) -> str:
    """Four significant digits, so that a small number never reads as zero."""
    x = float(x) + 0.0  # -0.0 becomes 0.0
    return "NaN" if x != x else re.sub(r"e\+?(-?)0?", r"e\1", f"{x:.4g}")


def count(n: int, noun: str) -> str:
    return f"1 {noun}" if n == 1 else f"{n:,} {noun}s"


def magnitude(x: Operand) -> float:
    """The largest absolute element."""
    return abs(float(x)) if isinstance(x, float) else float(np.abs(x).max(initial=0))


def is_small_matrix(x: Operand) -> bool:
    return np.ndim(x) == 2 and np.size(x) > 1 and max(np.shape(x)) <= LISTED


def brief(x: Operand) -> str:
    """A number, a short list, a small matrix, or the range of a large array."""
    x = np.asarray(x)
    if x.size == 1:
        return number(x.item())
    if is_small_matrix(x):
        return "[" + ", ".join(f"[{', '.join(map(number, row))}]" for row in x) + "]"
    if not x.size or (x.size <= LISTED and x.size == max(x.shape)):
        return f"[{', '.join(map(number, x.flat))}]"
    is_finite = np.isfinite(x)
    if is_finite.all():
        return _range(x, "all ")
    parts = [_range(x[is_finite], "")] if is_finite.any() else []
    counts = {"NaN": np.isnan(x).sum(), "inf": np.isposinf(x).sum(), "-inf": np.isneginf(x).sum()}
    parts += [f"all {word}" if n == x.size else f"{word} ×{n:,}" for word, n in counts.items() if n]
    return ", ".join(parts)


def _range(x: np.ndarray, if_equal: str) -> str:
    low, high = number(x.min()), number(x.max())
    return if_equal + low if low == high else f"{low} … {high}"


def summary(x: Operand) -> str:
    """`brief`, with the shape where that does not show."""
    shown = brief(x)
    return shown if np.size(x) == 1 or shown.startswith("[") else f"{shown} in shape {np.shape(x)}"


def term(x: Operand) -> str:
    """An operand, safe to put in a formula."""
    shown = brief(x)
    return shown if shown[0] == "[" or re.fullmatch(r"\w[\w.-]*", shown) else f"({shown})"


def formula(node: Value, operands: Sequence[str]) -> str:
    """The op that made `node`, applied to the given texts."""
    op, options = op_of(node), node.options
    if op.formula and not op.variadic:
        return _fill(op.formula, node, "", operands)
    if op.name == "index":
        return f"{operands[0]}[{', '.join(map(_subscript, options['index']))}]"
    listed = [*operands[: LISTED - 1], "…"] if len(operands) > LISTED else list(operands)
    if axes := _some_axes(node):
        listed.append(f"axis={axes}")
    if op.name == "einsum":
        listed.insert(0, repr(options["subscripts"]))
    settings = {key: x for key, x in options.items() if isinstance(x, int | float) and x}
    listed += [f"{key}={number(x)}" for key, x in settings.items() if not isinstance(x, bool)]
    return f"{op.name}({', '.join(listed)})"


def slope(node: Value, argnum: int, result: str, operands: Sequence[str]) -> str | None:
    """The local derivative with respect to one input, if the op declares one for display."""
    template = _template(node, argnum)
    if "{g}" in template:  # It is the whole contribution, not a factor of it.
        return None
    return _fill(template, node, result, operands).removeprefix("1·") or None


def contribution(node: Value, argnum: int, result: str, operands: Sequence[str]) -> list[str]:
    """What one input is sent: a formula in `grad`, and the sum that undoes a broadcast, if there is one."""
    template, own = _template(node, argnum), np.shape(node.saved[argnum + 1])
    is_product = node.op in (array_ops.matmul, array_ops.linear)
    broadcast = node.shape if is_product or op_of(node).kind == "elementwise" else own
    if is_product and argnum < 2:
        other = np.shape(other_operand(node, argnum))
        own = own[:-2]  # Only stacks of matrices broadcast.
        broadcast = np.broadcast_shapes(own, other[:-2])
        if len(other) == 1:  # A vector has no transpose.
            left, right = template.replace("ᵀ", "").split(" @ ")
            template = f"outer({left}, {right})" if node.ndim else f"{left} × {right}"
    if rule := slope(node, argnum, result, operands):
        has_terms = " " in re.sub(r"\[[^]]*\]|\([^()]*\)", "", rule)
        formula = f"grad × ({rule})" if has_terms else f"grad × {rule}"
    else:
        formula = _fill(template, node, result, operands)
    if not formula:
        return []
    if axes := _some_axes(node):
        return [formula, f"along axis {axes}"]
    if math.prod(own) >= math.prod(broadcast):
        return [formula]
    by_rows = broadcast == node.shape and len(broadcast) == 2 and own in (broadcast[1:], (1, broadcast[1]))
    return [formula, "summed over rows" if by_rows else "summed over the broadcast"]


def _some_axes(node: Value) -> str:
    """The axes that an op works along, unless that is all of them."""
    axes = node.options.get("axis", ()) if op_of(node).kind == "axis" else ()
    return ",".join(map(str, axes)) if len(axes) < np.ndim(node.saved[1]) else ""


def _contraction(node: Value, argnum: int) -> str:
    """The gradient of one of the two factors of `dot` or another op that is written with subscripts."""
    factors, result = node.options["subscripts"].split("->")
    subscripts = factors.split(",")
    own, other = subscripts[argnum], subscripts[1 - argnum]
    name = "{a}" if argnum else "{b}"
    if own == other and not result:
        return name
    return f"einsum('{result},{other}->{own}', {{g}}, {name})"


def _template(node: Value, argnum: int) -> str:
    """How the op prints its derivative with respect to one input; empty if it does not."""
    op = op_of(node)
    if op.built_in and "subscripts" in node.options and not op.variadic:
        return _contraction(node, argnum)
    if op is ops.power and argnum == 0 and isinstance(exponent := node.inputs[1], int | float):
        return "{b}·{a}" if exponent == 2 else f"{{b}}·{{a}}^{term(exponent - 1)}"
    if argnum >= len(op.slopes):
        return ""
    return op.slopes[argnum] or ""


def _fill(template: str, node: Value, result: str, operands: Sequence[str]) -> str:
    texts = {key: str(option) for key, option in node.options.items() if np.isscalar(option)}
    if op_of(node).kind == "axis" and "axis" in node.options:
        terms = array_ops.count(np.asarray(node.saved[1]), node.options["axis"])
        texts["n"] = str(terms - node.options.get("ddof", 0))
    texts |= {"g": "grad", "y": result, **dict(zip(op_of(node).input_names, operands))}
    return re.sub(r"\{(\w+)\}", lambda field: texts.get(field[1], field[1]), template)


def _subscript(part: Operand) -> str:
    if isinstance(part, slice):
        ends = ["" if end is None else str(end) for end in (part.start, part.stop, part.step)]
        return ":".join(ends).removesuffix(":")
    return "…" if part is Ellipsis or np.size(part) > LISTED else str(np.asarray(part).tolist())
