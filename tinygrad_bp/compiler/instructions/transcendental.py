"""exp, log, sin, powers and their kin in vector instructions, to within a few units in the last place.

Each reduces its argument to a small range, and evaluates a polynomial there.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .ir import SAME_WIDTH, Vec, where


class FloatFormat(NamedTuple):
    """What these functions need to know about a floating-point type."""

    fraction_bits: int
    bias: int
    exp_terms: int  # enough of the Taylor series for |x| <= ln(2) / 2
    log_terms: int
    sine_terms: int  # likewise for |x| <= π / 4
    ln2_high: float  # ln 2 in two parts, the first short enough that its whole multiples are exact
    ln2_low: float


FORMATS = {
    "double": FloatFormat(52, 1023, 13, 10, 8, 0.6931471803691238, 1.9082149292705877e-10),
    "float": FloatFormat(23, 127, 7, 4, 4, 0.693359375, -2.1219444005469057e-4),
}
# π / 2 in four parts. The first three have 27 bits, so their multiples are exact up to MAX_ANGLE.
QUARTER_TURN = (1.570796325802803, 9.920935739593517e-10, 5.721188709663575e-18, 1.6446256936324258e-26)
MAX_ANGLE = 1e8
MAX_EXPONENT = 64  # An exponent multiplies the logarithm's error, so larger ones go to the C library.


def _polynomial(x: Vec, coefficients: Sequence[Vec | float]) -> Vec:
    """Estrin's scheme: neighbouring terms pair up, so few steps wait for one another."""
    while len(coefficients) > 1:
        pairs = [x.muladd(b, a) for a, b in zip(coefficients[::2], coefficients[1::2])]
        coefficients, x = [*pairs, *coefficients[2 * len(pairs) :]], x * x
    return x.like(coefficients[0])


def _round_product(x: Vec, factor: float) -> tuple[Vec, Vec]:
    """x·factor rounded, as a float and as an integer."""
    magic = x.like(1.5 * 2.0 ** FORMATS[x.lane_type].fraction_bits)  # Adding it leaves that in the low bits.
    shifted = x.muladd(factor, magic)
    return shifted - magic, shifted.bitcast() - magic.bitcast()


def _exp_series(r: Vec) -> Vec:
    """(exp(r) - 1 - r) / r²"""
    return _polynomial(r, [1 / math.factorial(n) for n in range(2, FORMATS[r.lane_type].exp_terms + 1)])


def _split_exp(x: Vec) -> tuple[Vec, Vec]:
    """A whole k and a small p such that exp(x) = 2ᵏ·(1 + p)."""
    f = FORMATS[x.lane_type]
    k, whole = _round_product(x, 1 / math.log(2))
    r = k.muladd(-f.ln2_low, k.muladd(-f.ln2_high, x))
    return whole, (r * r).muladd(_exp_series(r), r)


def _two_to_the(k: Vec, f: FloatFormat) -> Vec:
    return ((k + f.bias) << f.fraction_bits).bitcast()


def _clip_above(x: Vec, limit: float) -> Vec:
    return where(x > limit, limit, x)  # NaN passes through.


def _clip(x: Vec, limit: float) -> Vec:
    return _clip_above(where(x < -limit, -limit, x), limit)


def _ldexp(x: Vec, k: Vec) -> Vec:
    """x·2ᵏ. Scaling in two steps overflows to inf and underflows gradually, as it should."""
    f = FORMATS[x.lane_type]
    return x * _two_to_the(k >> 1, f) * _two_to_the(k - (k >> 1), f)


def exp(x: Vec) -> Vec:
    k, p = _split_exp(_clip(x, FORMATS[x.lane_type].bias))
    return _ldexp(p + 1, k)


def tanh(x: Vec) -> Vec:
    k, p = _split_exp(_clip_above(abs(x + x), 40))
    scale = _two_to_the(k, FORMATS[x.lane_type])
    return (scale.muladd(p, scale - 1) / scale.muladd(p, scale + 1)).intrinsic("copysign", x)


def _split_log(x: Vec) -> tuple[Vec, Vec]:
    """A whole k and a u such that x = 2ᵏ·(1 + u), with 1 + u between √½ and √2."""
    f = FORMATS[x.lane_type]
    subnormal = x < 2.0 ** (1 - f.bias)
    bits = where(subnormal, x * 2.0**f.fraction_bits, x).bitcast()
    whole = (bits - x.like(math.sqrt(0.5)).bitcast()) >> f.fraction_bits
    u = (bits - (whole << f.fraction_bits)).bitcast() - 1
    return whole.to("i32").to(x.lane_type) - where(subnormal, x.like(f.fraction_bits), 0), u


def _log_series(s: Vec) -> Vec:
    """2·atanh(s) / s - 2"""
    return s * s * _polynomial(s * s, [2 / (2 * n + 3) for n in range(FORMATS[s.lane_type].log_terms)])


def log(x: Vec) -> Vec:
    f = FORMATS[x.lane_type]
    k, u = _split_log(x)
    # log(1 + u) = 2·atanh(s) = u - s·(u - 2s²/3 - 2s⁴/5 - ...)
    s = u / (u + 2)
    result = k.muladd(f.ln2_high, s.muladd(_log_series(s) - u, k * f.ln2_low) + u)
    return where((x > 0) & (x < math.inf), result, where(x == 0, -math.inf, where(x < 0, math.nan, x)))


def log1p(x: Vec) -> Vec:
    rounded = x + 1
    lost = where((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return where(x == 0, x, log(rounded) + lost)


def from_libm(name: str, *leading: Vec) -> Callable[..., Vec]:
    """Call the C library lane by lane: exact, but slow, so only for what is seldom needed."""

    def lowering(x: Vec, *others: Vec) -> Vec:
        result = x
        for i in range(x.lanes):
            arguments = [*leading, *(v.lane(i).to("double") for v in (x, *others))]
            result = result.with_lane(i, x.fn.call(name, arguments, "double", 1).to(x.lane_type))
        return result

    return lowering


def _sine(x: Vec, quarter_turns: int, name: str) -> Vec:
    """sin(x + quarter_turns·π/2), which the C library calls `name`."""
    r = x.to("double")
    k, whole = _round_product(r, 2 / math.pi)
    for part in QUARTER_TURN:
        r = k.muladd(-part, r)
    r, quadrant = r.to(x.lane_type), whole.to(SAME_WIDTH[x.lane_type]) + quarter_turns
    terms = range(1, FORMATS[x.lane_type].sine_terms + 1)
    odd, even = (_polynomial(r * r, [(-1) ** n / math.factorial(2 * n + i) for n in terms]) for i in (1, 0))
    sine = (r * r * r).muladd(odd, r).intrinsic("copysign", r)  # -0 stays so.
    result = where((quadrant & 1) == 0, sine, (r * r).muladd(even, 1))
    result = where((quadrant & 2) == 0, result, -result)
    return x.fn.where_rare(abs(x) > MAX_ANGLE, lambda: from_libm(name)(x), result)


def sin(x: Vec) -> Vec:
    return _sine(x, 0, "sin")


def cos(x: Vec) -> Vec:
    return _sine(x, 1, "cos")


def _two_sum(larger: Vec, smaller: Vec) -> tuple[Vec, Vec]:
    """The rounded sum, and what the rounding lost."""
    total = larger + smaller
    return total, smaller - (total - larger)


def _extended_log(x: Vec) -> tuple[Vec, Vec]:
    """log(x) as the sum of two doubles, for a positive, finite x."""
    f = FORMATS["double"]
    k, u = _split_log(x)
    divisor, divisor_lost = _two_sum(u.like(2), u)
    s = u / divisor
    # What 2s lacks. Multiplying by 1 - s is dividing by half the divisor.
    s_lost = ((-s).intrinsic("fma", divisor, u) - s * divisor_lost) * (1 - s)
    high, lost = _two_sum(k * f.ln2_high, s + s)
    small = k.muladd(f.ln2_low, (s * s).muladd(s_lost, s_lost) + lost)
    return _two_sum(high, s.muladd(_log_series(s), small))


def _extended_exp(high: Vec, low: Vec) -> Vec:
    """exp(high + low), rounded in effect only once, so that 10² is exactly 100."""
    f = FORMATS["double"]
    high = _clip(high, f.bias)
    k, whole = _round_product(high, 1 / math.log(2))
    r, r_lost = _two_sum(k.muladd(-f.ln2_high, high), k.muladd(-f.ln2_low, low))
    start, lost = _two_sum(r.like(1), r)
    return _ldexp(start + (r * r).muladd(_exp_series(r), start.muladd(r_lost, lost)), whole)


def power(x: Vec, p: Vec) -> Vec:
    """exp(p·log|x|) in more digits than x has, then the sign."""
    if x.lane_type == "float":
        magnitude = exp(p.to("double") * log(abs(x).to("double"))).to("float")
    else:
        high, low = _extended_log(abs(x))
        magnitude = _extended_exp(p * high, p.muladd(low, p.intrinsic("fma", high, -(p * high))))
    magnitude = where(x == 0, where(p > 0, 0, where(p < 0, math.inf, x.like(1))), magnitude)
    is_whole, is_even = (_round_product(p, factor)[0] == p * factor for factor in (1, 0.5))
    signed = where(is_even, magnitude, magnitude.intrinsic("copysign", x))
    result = where(is_whole, signed, where(x < 0, math.nan, magnitude))
    usual = (abs(x) < math.inf) & (abs(p) <= MAX_EXPONENT)
    return x.fn.where_rare(usual ^ 1, lambda: from_libm("pow")(x, p), result)
