"""Types, numbers and elementwise ops, as C writes them."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...autograd import Op, TraceError, ops
from ...functions import elementwise, special
from ..program import COMPARISONS

BOOL, DOUBLE, INT64 = np.dtype(bool), np.dtype(np.float64), np.dtype(np.int64)

# fmt: off
_TYPES = {
    "float64": "double", "float32": "float", "bool": "unsigned char",
    "int64": "long long", "int32": "int", "int16": "short", "int8": "signed char",
    "uint32": "unsigned", "uint16": "unsigned short", "uint8": "unsigned char",
}
_IN_MATH_H = {
    **{op: op.name for op in (
        ops.exp, ops.log, ops.log1p, ops.sqrt, ops.sin, ops.cos, ops.tanh, ops.floor, ops.trunc, special.erf,
        elementwise.exp2, elementwise.expm1, elementwise.log2, elementwise.log10, elementwise.cbrt,
        elementwise.tan, elementwise.sinh, elementwise.cosh, elementwise.hypot, elementwise.ceil,
        elementwise.fmod, elementwise.copysign,
    )},
    ops.power: "pow", ops.absolute: "fabs", elementwise.arctan2: "atan2",
    elementwise.arcsin: "asin", elementwise.arccos: "acos", elementwise.arctan: "atan",
    elementwise.arcsinh: "asinh", elementwise.arccosh: "acosh", elementwise.arctanh: "atanh",
}
# fmt: on
_INFIX = (ops.add, ops.subtract, ops.multiply, ops.divide, *COMPARISONS)


class CFunction(NamedTuple):
    """A function of floats `a` and `b`. One with no body is in math.h. In a body, {f} is float's suffix."""

    name: str
    body: str = ""


# An operator's template, or a function. Other ops are decomposed into these.
EXPRESSIONS: dict[Op, str | CFunction] = {
    **{op: f"{{0}} {op.name} {{1}}" for op in _INFIX},
    **{op: CFunction(name) for op, name in _IN_MATH_H.items()},
    ops.negative: "-{0}",
    ops.logical_and: "{0} && {1}",
    ops.logical_or: "{0} || {1}",
    ops.where: "{0} ? {1} : {2}",
    ops.astype: "{0}",  # Every operand is cast before it gets here.
    # fmax and fmin would hide a NaN.
    ops.maximum: CFunction("maximum", "return a > b || isnan(a) ? a : b;"),
    ops.minimum: CFunction("minimum", "return a < b || isnan(a) ? a : b;"),
    ops.relu: CFunction("relu", "return a < 0 ? 0 : a;"),
    ops.sign: CFunction("sign", "return a > 0 ? 1 : a < 0 ? -1 : fabs{f}(a);"),
    ops.sigmoid: CFunction("sigmoid", "{T} e = exp{f}(-fabs{f}(a));\nreturn (a < 0 ? e : 1) / (1 + e);"),
    ops.softplus: CFunction("softplus", "return (a < 0 ? 0 : a) + log1p{f}(exp{f}(-fabs{f}(a)));"),
    special.ndtr: CFunction("normal_cdf", "return erfc{f}(-a / sqrt{f}(2)) / 2;"),
    elementwise.heaviside: CFunction("heaviside", "return isnan(a) ? a : a == 0 ? b : a > 0 ? 1 : 0;"),
    elementwise.rounded: CFunction(
        "round_to_decimals",
        "{T} shift = pow{f}(10, fabs{f}(b));\n"
        "return b < 0 ? rint{f}(a / shift) * shift : rint{f}(a * shift) / shift;",
    ),
    elementwise.remainder: CFunction(
        "modulo",
        "{T} rest = fmod{f}(a, b);\n"
        "return rest == 0 ? copysign{f}(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;",
    ),
    elementwise.floor_divide: CFunction(
        "floor_divide",
        "{T} rest = fmod{f}(a, b);\n"
        "return b == 0 ? a / b : round{f}((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));",
    ),
}


class Expression(NamedTuple):
    text: str
    dtype: np.dtype
    is_compound: bool = False
    number: np.generic | None = None  # if it is a literal

    @property
    def bracketed(self) -> str:
        return f"({self.text})" if self.is_compound else self.text


def c_type(dtype: np.dtype) -> str:
    if dtype.name not in _TYPES:
        raise TraceError(f"The C export has no type for {dtype}. Compute in float32, float64 or int64.")
    return _TYPES[dtype.name]


def c_number(number: Any) -> str:
    """A NumPy scalar in the fewest digits that give back every bit."""
    if number.dtype.kind != "f":
        return "-9223372036854775807 - 1" if int(number) == -(2**63) else str(int(number))
    if math.isnan(number):
        return "NAN"
    if math.isinf(number):
        return "INFINITY" if number > 0 else "-INFINITY"
    if number.dtype == DOUBLE:
        return repr(float(number))
    is_plain = number == 0 or 1e-4 <= abs(number) < 1e7
    write = np.format_float_positional if is_plain else np.format_float_scientific
    return write(number, trim="0") + "f"


def literal(number: Any, dtype: np.dtype) -> Expression:
    with np.errstate(all="ignore"):
        number = np.asarray(number).astype(dtype)[()]
    text = c_number(number)
    return Expression(text, dtype, text.startswith("-"), number)


class ExpressionBuilder:
    """Builds expressions with NumPy's types, and collects the functions that the file must define."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.definitions: dict[str, str] = {}

    def apply(self, op: Op, operands: Sequence[Expression], dtype: np.dtype) -> Expression:
        """`op` of the operands, giving `dtype`."""
        form = EXPRESSIONS[op]
        if op is ops.astype:
            return self.cast(operands[0], dtype)
        if isinstance(form, CFunction):
            working = dtype if dtype.kind == "f" else DOUBLE
            arguments = ", ".join(self.cast(x, working).text for x in operands)
            call = f"{self._name_of(form, working, len(operands))}({arguments})"
            return self.cast(Expression(call, working), dtype)
        working = dtype
        if dtype == BOOL and op not in (ops.logical_and, ops.logical_or, ops.where):
            # As floats, since compilers warn of comparisons whose answer an integer type gives away.
            working = np.result_type(np.float32, *(x.dtype for x in operands))
        elif dtype.kind in "iu":
            working = INT64
        wanted = [BOOL, working, working] if op is ops.where else [working] * len(operands)
        text = form.format(*(self.cast(x, kind).bracketed for x, kind in zip(operands, wanted)))
        return self.cast(Expression(text, BOOL if op in COMPARISONS else working, True), dtype)

    def cast(self, x: Expression, dtype: np.dtype) -> Expression:
        if x.dtype == dtype:
            return x
        if x.number is not None:
            return literal(x.number, dtype)
        if dtype == BOOL:
            return Expression(f"{x.bracketed} != 0", dtype, True)
        if x.dtype.kind == "f" and dtype.kind != "f":  # A bare cast of NaN or a huge number is undefined.
            body = f"return fabs(a) < 9.2e18 ? (long long)a : {c_number(np.int64(-(2**63)))};"
            name = self.define("to_integer", "long long", "double a", body)
            return self.cast(Expression(f"{name}({self.cast(x, DOUBLE).text})", INT64), dtype)
        return Expression(f"({c_type(dtype)}){x.bracketed}", dtype)

    def define(self, name: str, result: str, parameters: str, body: str) -> str:
        name = f"{self.prefix}_{name}"
        indented = re.sub("(?m)^", "    ", body)
        self.definitions[name] = f"static {result} {name}({parameters})\n{{\n{indented}\n}}"
        return name

    def _name_of(self, function: CFunction, dtype: np.dtype, arity: int) -> str:
        kind, suffix = c_type(dtype), "" if dtype == DOUBLE else "f"
        if not function.body:
            return function.name + suffix
        parameters = ", ".join(f"{kind} {letter}" for letter in "ab"[:arity])
        return self.define(function.name + suffix, kind, parameters, function.body.format(T=kind, f=suffix))
