"""Each elementwise op in vector instructions. Derivatives are not here: they arrive as more ops."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..autograd import Op, ops
from ..functions import randomness
from ..graph.nodes import Node
from .ir import Vec, where


class Format(NamedTuple):
    """What exp and log need to know about a floating-point type."""

    fraction_bits: int
    bias: int
    exp_terms: int  # enough of the Taylor series for |x| <= ln(2) / 2
    log_terms: int
    ln2_high: float  # ln 2 in two parts, the first short enough that its whole multiples are exact
    ln2_low: float


FORMATS = {
    "double": Format(52, 1023, 13, 10, 0.6931471803691238, 1.9082149292705877e-10),
    "float": Format(23, 127, 7, 4, 0.693359375, -2.1219444005469057e-4),
}


def _polynomial(x: Vec, coefficients: Sequence[Any]) -> Vec:
    """Estrin's scheme: neighbouring terms pair up, so few steps wait for one another."""
    while len(coefficients) > 1:
        pairs = [x.times_plus(b, a) for a, b in zip(coefficients[::2], coefficients[1::2])]
        coefficients, x = [*pairs, *coefficients[2 * len(pairs) :]], x * x
    return coefficients[0]


def _split_exp(x: Vec) -> tuple[Vec, Vec]:
    """A whole k and a small p such that exp(x) = 2ᵏ·(1 + p)."""
    f = FORMATS[x.kind]
    magic = x.like(1.5 * 2.0**f.fraction_bits)  # Adding it rounds to a whole number, held in the low bits.
    shifted = x.times_plus(1 / math.log(2), magic)
    k = shifted - magic
    r = k.times_plus(-f.ln2_low, k.times_plus(-f.ln2_high, x))
    rest = _polynomial(r, [1 / math.factorial(n) for n in range(2, f.exp_terms + 1)])
    return shifted.reinterpreted() - magic.reinterpreted(), (r * r).times_plus(rest, r)


def _two_to_the(k: Vec, f: Format) -> Vec:
    return ((k + f.bias) << f.fraction_bits).reinterpreted()


def _at_most(x: Vec, limit: float) -> Vec:
    return where(x > limit, limit, x)  # NaN passes through.


def _exp(x: Vec) -> Vec:
    f = FORMATS[x.kind]
    k, p = _split_exp(_at_most(where(x < -f.bias, -f.bias, x), f.bias))
    # Scaling in two steps overflows to inf and underflows gradually, as it should.
    return (p + 1) * _two_to_the(k >> 1, f) * _two_to_the(k - (k >> 1), f)


def _tanh(x: Vec) -> Vec:
    k, p = _split_exp(_at_most(abs(x + x), 40))
    scale = _two_to_the(k, FORMATS[x.kind])
    return (scale.times_plus(p, scale - 1) / scale.times_plus(p, scale + 1)).intrinsic("copysign", x)


def _log(x: Vec) -> Vec:
    f = FORMATS[x.kind]
    subnormal = x < 2.0 ** (1 - f.bias)
    bits = where(subnormal, x * 2.0**f.fraction_bits, x).reinterpreted()
    # x = 2ᵏ·(1 + u), with 1 + u between √½ and √2.
    whole = (bits - x.like(math.sqrt(0.5)).reinterpreted()) >> f.fraction_bits
    u = (bits - (whole << f.fraction_bits)).reinterpreted() - 1
    k = whole.to("i32").to(x.kind) - where(subnormal, x.like(f.fraction_bits), 0)
    # log(1 + u) = 2·atanh(s) = u - s·(u - 2s²/3 - 2s⁴/5 - ...)
    s = u / (u + 2)
    series = s * s * _polynomial(s * s, [2 / (2 * n + 3) for n in range(f.log_terms)])
    result = k.times_plus(f.ln2_high, s.times_plus(series - u, k * f.ln2_low) + u)
    return where((x > 0) & (x < math.inf), result, where(x == 0, -math.inf, where(x < 0, math.nan, x)))


def _log1p(x: Vec) -> Vec:
    rounded = x + 1
    lost = where((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return where(x == 0, x, _log(rounded) + lost)


def _from_libm(name: str) -> Callable[..., Vec]:
    """Call the C library lane by lane: exact, but slow, so only for ops that networks seldom use."""

    def lowering(x: Vec, *others: Vec) -> Vec:
        result = x
        for i in range(x.lanes):
            arguments = [v.lane(i).to("double") for v in (x, *others)]
            result = result.with_lane(i, x.fn.call(name, arguments, "double", 1).to(x.kind))
        return result

    return lowering


def _divmod(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """Python's floor division and remainder, which has the divisor's sign."""
    rest = _from_libm("fmod")(a, b)
    opposed = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    whole = ((a - rest) / b - opposed.to(a.kind)).intrinsic("rint")
    whole = where(b == 0, a / b, whole.intrinsic("copysign", a / b))
    return whole, where(opposed, rest + b, rest).intrinsic("copysign", b)


def _round(x: Vec, decimals: int) -> Vec:
    scale = 10.0 ** abs(decimals)
    return (x * scale).intrinsic("rint") / scale if decimals >= 0 else (x / scale).intrinsic("rint") * scale


def maximum(a: Vec, b: Vec) -> Vec:
    return where(a != a, a, where(a > b, a, b))


def minimum(a: Vec, b: Vec) -> Vec:
    return where(a != a, a, where(a < b, a, b))


COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
POWERS: dict[float, Callable[[Vec], Vec]] = {
    -2: lambda x: (1 / x) * (1 / x),
    -1: lambda x: 1 / x,
    0: lambda x: x.like(1),
    0.5: lambda x: x.intrinsic("sqrt"),
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
}
LIBM: dict[Any, str] = {np.sin: "sin", np.cos: "cos", np.arcsin: "asin", np.arccos: "acos", np.arctan: "atan"}
LIBM |= {np.arcsinh: "asinh", np.arccosh: "acosh", np.arctan2: "atan2", np.cbrt: "cbrt", np.hypot: "hypot"}
LIBM |= {np.fmod: "fmod", operator.pow: "pow"}

# By an op's forward: its lowering, and its rough cost in instructions. Other ops are made of these.
LOWERINGS: dict[Any, tuple[Callable[..., Vec], int]] = {
    **{
        f: (f, 1)
        for f in (operator.add, operator.sub, operator.mul, operator.neg, operator.abs, *COMPARISONS)
    },
    **{f: (_from_libm(name), 200) for f, name in LIBM.items()},
    operator.truediv: (operator.truediv, 6),
    np.sqrt: (lambda x: x.intrinsic("sqrt"), 10),
    np.floor: (lambda x: x.intrinsic("floor"), 1),
    np.trunc: (lambda x: x.intrinsic("trunc"), 1),
    np.round: (_round, 8),
    np.floor_divide: (lambda a, b: _divmod(a, b)[0], 200),
    np.remainder: (lambda a, b: _divmod(a, b)[1], 200),
    np.sign: (lambda x: where(x > 0, 1, where(x < 0, -1, abs(x))), 3),
    np.exp: (_exp, 25),
    np.tanh: (_tanh, 30),
    np.log: (_log, 35),
    np.log1p: (_log1p, 45),
    np.maximum: (maximum, 2),
    np.minimum: (minimum, 2),
    np.logical_and: (operator.and_, 1),
    np.logical_or: (operator.or_, 1),
    np.where: (where, 1),
    randomness.uniform.forward: (lambda x: randomness.scrambled(x.reinterpreted()).reinterpreted() - 1, 30),
    ops.astype.forward: (lambda x, dtype: x, 1),
    ops.identity.forward: (lambda x: x, 0),
}


def is_elementwise(op: Op) -> bool:
    return op.forward in LOWERINGS


def _simple_power(node: Node) -> Callable[[Vec], Vec] | None:
    exponent = node.inputs[-1].data
    return (
        POWERS.get(exponent.item())
        if node.op is ops.power and np.size(exponent) == 1 and exponent is not None
        else None
    )


def cost(node: Node) -> int:
    assert node.op is not None
    return 2 if _simple_power(node) or not is_elementwise(node.op) else LOWERINGS[node.op.forward][1]


def kind_of(dtype: np.dtype) -> str:
    """How a dtype is stored. Integers are doubles, exact up to 2⁵³, so one set of instructions serves all."""
    return "float" if dtype in (np.float32, np.bool_) else "double"


def lower(node: Node, arguments: list[Vec]) -> Vec:
    """One elementwise node, with NumPy's conversions between dtypes."""
    assert node.op is not None
    forward = node.op.forward
    kinds = [kind_of(node.dtype)] * len(arguments)
    if forward in COMPARISONS:
        kinds = [kind_of(np.result_type(*(x.dtype for x in node.inputs)))] * 2
    elif forward in (np.logical_and, np.logical_or) or (node.op is ops.astype and node.dtype == bool):
        kinds = ["i1"] * len(arguments)
    elif forward is np.where:
        kinds[0] = "i1"
    arguments = [argument.to(kind) for argument, kind in zip(arguments, kinds)]
    if power := _simple_power(node):
        return power(arguments[0])
    result = LOWERINGS[forward][0](*arguments, **node.options)
    if node.op is ops.astype and node.dtype.kind in "iu":
        return result.intrinsic("trunc") + 0
    return result.to("i1") if node.dtype == bool else result
