"""NumPy's elementwise functions, beyond the core ones in `autograd/ops.py`."""

import math
from collections.abc import Sequence

import numpy as np

from ..autograd import ops
from ..autograd.base.convert import blank
from ..autograd.base.types import Operand
from ..autograd.functional.cusps import HALF_SQUARES
from ..autograd.numpy_api.dispatch import add_handlers, handles, on_numbers
from ..autograd.numpy_api.indexing import indexed
from ..autograd.op import Op
from .common import inf_if_zero, operand, operand_as, traced_as

LOG2, LOG10, DEGREE = math.log(2), math.log(10), math.pi / 180


def _binary_zero_rule(g: Operand, y: Operand, a: Operand, b: Operand) -> Operand:
    return ops.zero_rule(g, y, a)


def _logaddexp(a: Operand, b: Operand) -> Operand:
    return np.maximum(a, b) + np.log1p(np.exp(-abs(np.where(a == b, 0, a - b))))


def _over_squared_length(x: Operand, other: Operand) -> Operand:
    length = inf_if_zero(np.hypot(x, other))
    return x / length / length


# fmt: off
square = Op("square", lambda x: x * x, lambda g, y, x: g * (2 * x), formula="{x} ** 2", slope="2·{x}")
reciprocal = Op("reciprocal", lambda x: 1 / x, lambda g, y, x: -g * y * y, formula="1 / {x}", slope="-{y}²")
cbrt = Op("cbrt", np.cbrt, lambda g, y, x: g / (3 * y * y), slope="1 / (3·{y}²)")
exp2 = Op("exp2", traced_as(np.exp2, lambda x: 2**x), lambda g, y, x: g * y * LOG2, slope="{y}·log(2)")
expm1 = Op("expm1", traced_as(np.expm1, lambda x: np.tanh(x / 2) * (np.exp(x) + 1)),
           lambda g, y, x: g * np.exp(x), slope="exp({x})")
log2 = Op("log2", traced_as(np.log2, lambda x: np.log(x) / LOG2), lambda g, y, x: g / (x * LOG2),
          slope="1 / ({x}·log(2))")
log10 = Op("log10", traced_as(np.log10, lambda x: np.log(x) / LOG10), lambda g, y, x: g / (x * LOG10),
           slope="1 / ({x}·log(10))")
logaddexp = Op("logaddexp", traced_as(np.logaddexp, _logaddexp),
               lambda g, y, a, b: g * ops.sigmoid(a - b), lambda g, y, a, b: g * ops.sigmoid(b - a),
               slope=("sigmoid({a} - {b})", "sigmoid({b} - {a})"))

tan = Op("tan", traced_as(np.tan, lambda x: np.sin(x) / np.cos(x)), lambda g, y, x: g * (1 + y * y),
         slope="1 + {y}²")
arcsin = Op("arcsin", np.arcsin, lambda g, y, x: g / np.sqrt((1 - x) * (1 + x)), slope="1 / √(1 - {x}²)")
arccos = Op("arccos", np.arccos, lambda g, y, x: -g / np.sqrt((1 - x) * (1 + x)), slope="-1 / √(1 - {x}²)")
arctan = Op("arctan", np.arctan, lambda g, y, x: g / (1 + x * x), slope="1 / (1 + {x}²)")
arctan2 = Op("arctan2", np.arctan2, lambda g, y, a, b: g * _over_squared_length(b, a),
             lambda g, y, a, b: -g * _over_squared_length(a, b),
             slope=("{b} / ({a}² + {b}²)", "-{a} / ({a}² + {b}²)"))
hypot = Op("hypot", np.hypot, lambda g, y, a, b: g * (a / inf_if_zero(y)),
           lambda g, y, a, b: g * (b / inf_if_zero(y)), slope=("{a} / {y}", "{b} / {y}"))
deg2rad = Op("deg2rad", lambda x: x * DEGREE, lambda g, y, x: g * DEGREE, slope="π / 180")
rad2deg = Op("rad2deg", lambda x: x * (1 / DEGREE), lambda g, y, x: g / DEGREE, slope="180 / π")

cosh = Op("cosh", traced_as(np.cosh, lambda x: (np.exp(x) + np.exp(-x)) / 2), lambda g, y, x: g * np.sinh(x),
          slope="sinh({x})")
sinh = Op("sinh", traced_as(np.sinh, lambda x: np.tanh(x) * np.cosh(x)), lambda g, y, x: g * np.cosh(x),
          slope="cosh({x})")
arcsinh = Op("arcsinh", np.arcsinh, lambda g, y, x: g / np.hypot(x, 1), slope="1 / √({x}² + 1)")
arccosh = Op("arccosh", np.arccosh, lambda g, y, x: g / (np.sqrt(x - 1) * np.sqrt(x + 1)),
             slope="1 / √({x}² - 1)")
arctanh = Op("arctanh", traced_as(np.arctanh, lambda x: (np.log1p(x) - np.log1p(-x)) / 2),
             lambda g, y, x: g / ((1 - x) * (1 + x)), slope="1 / (1 - {x}²)")

ceil = Op("ceil", lambda x: -np.floor(-x), ops.zero_rule, slope="0")
rounded = Op("round", np.round, lambda g, y, x, decimals: ops.zero_rule(g, y, x), slope="0")
floor_divide = Op("//", np.floor_divide, _binary_zero_rule, _binary_zero_rule,
                  formula="{a} // {b}", slope=("0", "0"))
heaviside = Op("heaviside", np.heaviside, _binary_zero_rule, lambda g, y, a, b: np.where(a == 0, g, 0),
               slope=("0", "[{a} = 0]"))
remainder = Op("%", np.remainder, lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b),
               formula="{a} % {b}", slope=("1", "-floor({a} / {b})"))
fmod = Op("fmod", np.fmod, lambda g, y, a, b: g, lambda g, y, a, b: -g * np.round((a - y) / b),
          slope=("1", "-trunc({a} / {b})"))
copysign = Op("copysign", np.copysign, lambda g, y, a, b: g * np.sign(a) * np.sign(y), _binary_zero_rule,
              slope=("sign({a})·sign({b})", "0"))

clip = Op("clip", lambda x, low, high: np.minimum(np.maximum(x, low), high),
          lambda g, y, x, low, high: np.where((x < low) | (x > high), 0, g),
          lambda g, y, x, low, high: np.where((x < low) & (low <= high), g, 0),
          lambda g, y, x, low, high: np.where((x > high) | (low > high), g, 0),
          slope=("[{low} ≤ {x} ≤ {high}]", "[{x} < {low}]", "[{x} > {high}]"))
# fmt: on

# An op that is named after a ufunc is that ufunc's handler.
for _name, _op in {**vars(ops), **globals()}.items():
    if isinstance(_op, Op) and isinstance(getattr(np, _name, None), np.ufunc):
        handles(_name)(_op)

add_handlers(
    {
        "fabs": ops.absolute,
        "positive": ops.identity,
        "conjugate": ops.identity,
        "radians": deg2rad,
        "degrees": rad2deg,
        "real": lambda val: val,
        "fix": lambda x: ops.trunc(x),
        "rint": lambda x: rounded(x, decimals=0),
        "divmod": lambda x1, x2: (floor_divide(x1, x2), remainder(x1, x2)),
        "float_power": lambda x1, x2: operand_as(x1, np.float64) ** operand_as(x2, np.float64),
        "fmax": lambda x1, x2: np.maximum(*_without_nans(x1, x2)),
        "fmin": lambda x1, x2: np.minimum(*_without_nans(x1, x2)),
        "isinf": lambda x: abs(x) == np.inf,
        "logical_xor": lambda x1, x2: (operand(x1) != 0) != (operand(x2) != 0),
        "bitwise_and": lambda x1, x2: ops.logical_and(*_booleans(x1, x2)),
        "bitwise_or": lambda x1, x2: ops.logical_or(*_booleans(x1, x2)),
        "bitwise_xor": lambda x1, x2: ops.not_equal(*_booleans(x1, x2)),
        "invert": lambda x: ops.logical_not(*_booleans(x)),
    }
)

HALF_SQUARES[hypot] = lambda a, b: [a, b]


def _booleans(*masks: Operand) -> list[Operand]:
    operands = [operand(mask) for mask in masks]
    if any(mask.dtype != bool for mask in operands):
        raise TypeError(
            "&, |, ^ and ~ take only booleans here. Put each comparison in brackets: (x > 0) & (x < 1). "
            "For the bits of integers, use % and //."
        )
    return operands


def _without_nans(a: Operand, b: Operand) -> tuple[Operand, Operand]:
    a, b = operand(a), operand(b)
    return ops.where(a != a, b, a), ops.where(b != b, a, b)


@handles("round", "around")
def _round(a: Operand, decimals: int = 0, out: None = None) -> Operand:
    return rounded(operand_as(a, out=out), decimals=decimals)


@handles("clip")
def _clip(
    a: Operand,
    a_min: Operand = None,
    a_max: Operand = None,
    out: None = None,
    *,
    min: Operand = None,
    max: Operand = None,
) -> Operand:
    low = min if a_min is None else a_min
    high = max if a_max is None else a_max
    a = operand_as(a, out=out)
    if a.dtype.kind in "iu" and (low is None) != (high is None):  # An infinite bound would make them floats.
        return np.minimum(a, high) if low is None else np.maximum(a, low)
    return clip(a, -np.inf if low is None else low, np.inf if high is None else high)


@handles("where")
def _where(condition: Operand, *branches: Operand) -> Operand:
    if len(branches) == 1:
        raise ValueError("np.where needs both branches: np.where(condition, if_true, if_false).")
    return ops.where(condition, *branches) if branches else on_numbers(np.nonzero, condition)


@handles("select")
def _select(condlist: Sequence[Operand], choicelist: Sequence[Operand], default: Operand = 0) -> Operand:
    if len(condlist) != len(choicelist):
        raise ValueError(f"np.select got {len(condlist)} conditions but {len(choicelist)} choices.")
    for condition, choice in reversed(list(zip(condlist, choicelist))):
        default = ops.where(condition, choice, default)
    return default


@handles("nan_to_num")
def _nan_to_num(x: Operand, *, nan: Operand = 0.0, posinf: Operand = None, neginf: Operand = None) -> Operand:
    if x.dtype.kind != "f":
        return x.copy()
    largest = float(np.finfo(x.dtype).max)
    replacements = [nan, largest if posinf is None else posinf, -largest if neginf is None else neginf]
    return _select([x != x, x == np.inf, x == -np.inf], replacements, x)


@handles("polyval")
def _polyval(p: Operand, x: Operand) -> Operand:
    x = operand(x)
    total = np.zeros(x.shape, x.dtype)
    for coefficient in operand(p):
        total = total * x + coefficient
    return total


@handles("interp")
def _interp(x: Operand, xp: Operand, fp: Operand, left: Operand = None, right: Operand = None) -> Operand:
    x, xp, fp = operand(x), operand(xp), operand(fp)
    np.interp(0, blank(xp), blank(fp))  # NumPy checks the shapes.
    end = np.clip(np.searchsorted(xp, x, "right"), 1, len(xp) - 1)
    x0, x1 = indexed(xp, end - 1), indexed(xp, end)
    y0, y1 = indexed(fp, end - 1), indexed(fp, end)
    line = np.where(np.isinf(x1), y0, y1 + (x - x1) * (y1 - y0) / inf_if_zero(x1 - x0))
    # Next to an infinite knot that is NaN, where NumPy gives the knot that x is on, or else the infinity.
    beside_infinity = np.where(x == x0, y0, np.where(x == x1, y1, y0 + y1))
    line = np.where((np.isinf(y0) | np.isinf(y1)) & (x == x), beside_infinity, line)
    ends = [fp[0] if left is None else left, fp[-1] if right is None else right]
    return _select([x < xp[0], x > xp[-1]], ends, line)
