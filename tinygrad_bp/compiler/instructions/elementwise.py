"""Each elementwise op in vector instructions. Derivatives are not here: tracing makes them more ops."""

import operator
import sys
from collections.abc import Callable

import numpy as np

from ...autograd import Op, ops
from ...functions import gamma, randomness, waves
from ...graph.nodes import Node
from . import transcendental
from .ir import Vec, lane_type_of, where
from .transcendental import from_libm


def _divmod(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """Python's floor division and remainder, which has the divisor's sign."""
    rest = from_libm("fmod")(a, b)
    signs_differ = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    whole = ((a - rest) / b - signs_differ.to(a.lane_type)).intrinsic("rint")
    whole = where(b == 0, a / b, whole.intrinsic("copysign", a / b))
    return whole, where(signs_differ, rest + b, rest).intrinsic("copysign", b)


def _bessel(x: Vec, order: int) -> Vec:
    return from_libm(f"{POSIX}jn", x.fn.constant(order, "i32"))(x)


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
POSIX = "_" if sys.platform == "win32" else ""  # how the C library marks what standard C lacks
LIBM: dict[object, str] = {np.arcsin: "asin", np.arccos: "acos", np.arctan: "atan", np.arctan2: "atan2"}
LIBM |= {np.arcsinh: "asinh", np.arccosh: "acosh", np.cbrt: "cbrt", np.hypot: "hypot", np.fmod: "fmod"}
LIBM |= {gamma.gamma.forward: "tgamma", gamma.gammaln.forward: "lgamma"}
LIBM |= {waves.j0.forward: f"{POSIX}j0", waves.j1.forward: f"{POSIX}j1"}
LIBM_COST = 200

# An op's forward -> the function that writes it, and its rough cost in instructions.
LOWERINGS: dict[object, tuple[Callable[..., Vec], int]] = {
    **{f: (f, 1) for f in (operator.add, operator.sub, operator.mul, operator.neg, operator.abs)},
    **{f: (f, 1) for f in COMPARISONS},
    **{f: (from_libm(name), LIBM_COST) for f, name in LIBM.items()},
    waves.jv.forward: (_bessel, LIBM_COST),
    operator.truediv: (operator.truediv, 6),
    np.sqrt: (lambda x: x.intrinsic("sqrt"), 10),
    np.floor: (lambda x: x.intrinsic("floor"), 1),
    np.trunc: (lambda x: x.intrinsic("trunc"), 1),
    np.round: (_round, 8),
    np.floor_divide: (lambda a, b: _divmod(a, b)[0], LIBM_COST),
    np.remainder: (lambda a, b: _divmod(a, b)[1], LIBM_COST),
    np.sign: (lambda x: where(x > 0, 1, where(x < 0, -1, abs(x))), 3),
    np.exp: (transcendental.exp, 25),
    np.tanh: (transcendental.tanh, 30),
    np.log: (transcendental.log, 35),
    np.log1p: (transcendental.log1p, 45),
    np.sin: (transcendental.sin, 40),
    np.cos: (transcendental.cos, 40),
    operator.pow: (transcendental.power, 95),
    np.maximum: (maximum, 2),
    np.minimum: (minimum, 2),
    np.logical_and: (operator.and_, 1),
    np.logical_or: (operator.or_, 1),
    np.where: (where, 1),
    randomness.uniform.forward: (lambda x: randomness.scrambled(x.bitcast()).bitcast() - 1, 30),
    ops.astype.forward: (lambda x, dtype: x, 1),
    ops.identity.forward: (lambda x: x, 0),
}


def is_elementwise(op: Op) -> bool:
    return op.forward in LOWERINGS


def _simple_power(node: Node) -> Callable[[Vec], Vec] | None:
    """The quick way to write a node, if it is a power with one of the constant exponents in POWERS."""
    exponent = node.inputs[-1].data
    if node.op is not ops.power or exponent is None or exponent.size != 1:
        return None
    return POWERS.get(exponent.item())


def cost(node: Node) -> int:
    """Roughly how many instructions a node takes for each vector."""
    assert node.op is not None
    return 2 if _simple_power(node) or not is_elementwise(node.op) else LOWERINGS[node.op.forward][1]


def lower(node: Node, arguments: list[Vec]) -> Vec:
    """Write one elementwise node, with NumPy's conversions between dtypes."""
    assert node.op is not None
    forward = node.op.forward
    types = [lane_type_of(node.dtype)] * len(arguments)
    if forward in COMPARISONS:
        types = [lane_type_of(np.result_type(*(x.dtype for x in node.inputs)))] * 2
    elif forward in (np.logical_and, np.logical_or) or (node.op is ops.astype and node.dtype == bool):
        types = ["i1"] * len(arguments)
    elif forward is np.where:
        types[0] = "i1"
    arguments = [argument.to(lane_type) for argument, lane_type in zip(arguments, types)]
    if power := _simple_power(node):
        return power(arguments[0])
    if node.op is ops.power and node.dtype.kind != "f":  # Integers must be exact to the last bit.
        return from_libm("pow")(*arguments)
    result = LOWERINGS[forward][0](*arguments, **node.options)
    if node.op is ops.astype and node.dtype.kind in "iu":
        return result.intrinsic("trunc") + 0  # Adding 0 turns -0 into 0.
    return result.to("i1") if node.dtype == bool else result
