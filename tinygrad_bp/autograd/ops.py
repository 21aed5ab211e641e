"""The elementwise ops: each forward beside its derivative.

In a rule, `g` is the incoming gradient, `y` the op's result, and the rest are its inputs.
Forwards use `operator` where they can: on scalars it is ten times as fast as a ufunc.

To add an op, declare it here if it is elementwise, in `array_ops.py` with its `kind` if it is not, or in
`functions/` if it stands for a NumPy function. A method for it, such as `x.tanh()`, is one more line in
`numpy_api/methods.py`. A forward that is written in existing ops compiles and exports with no more work. One
that is a new NumPy function, as `np.exp` was, compiles once it is in `compiler/instructions/elementwise.py`.
"""

import operator

import numpy as np

from .base.types import Operand
from .op import Op


def _power_base_rule(g: Operand, y: Operand, a: Operand, b: Operand) -> Operand:
    # a⁰ is flat even at a = 0, where b·a⁻¹ would be 0·inf.
    if isinstance(b, (int, float)):
        return g * b * (a if b == 2 else a ** (b - 1 if b else 0))
    return g * b * a ** (b - 1 + ((a == 0) & (b == 0)))


def _sigmoid(x: Operand) -> Operand:
    small = np.exp(-abs(x))  # exp(-|x|) cannot overflow.
    return np.maximum(small, x >= 0) / (1 + small)


def _grad_if_larger(g: Operand, a: Operand, b: Operand) -> Operand:
    return np.where(a < b, 0, np.where(a == b, g / 2, g))


def zero_rule(g: Operand, y: Operand, x: Operand) -> Operand:
    return np.zeros(g.shape, g.dtype)


# fmt: off
add = Op("+", operator.add, lambda g, y, a, b: g, lambda g, y, a, b: g,
         formula="{a} + {b}", slope=("1", "1"))
subtract = Op("-", operator.sub, lambda g, y, a, b: g, lambda g, y, a, b: -g,
              formula="{a} - {b}", slope=("1", "-1"))
multiply = Op("*", operator.mul, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a,
              formula="{a} * {b}", slope=("{b}", "{a}"))
divide = Op("/", operator.truediv, lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b,
            formula="{a} / {b}", slope=("1 / {b}", "-{y} / {b}"))
power = Op("**", operator.pow, _power_base_rule, lambda g, y, a, b: g * y * np.log(a + (a == 0)),
           formula="{a} ** {b}", slope=("{b}·{a}^({b} - 1)", "{y}·log({a})"))
negative = Op("neg", operator.neg, lambda g, y, x: -g, formula="-{x}", slope="-1")

exp = Op("exp", np.exp, lambda g, y, x: g * y, slope="{y}")
log = Op("log", np.log, lambda g, y, x: g / x, slope="1 / {x}")
log1p = Op("log1p", np.log1p, lambda g, y, x: g / (1 + x), slope="1 / (1 + {x})")
sqrt = Op("sqrt", np.sqrt, lambda g, y, x: g / (2 * y), slope="1 / (2·{y})")
sin = Op("sin", np.sin, lambda g, y, x: g * np.cos(x), slope="cos({x})")
cos = Op("cos", np.cos, lambda g, y, x: -g * np.sin(x), slope="-sin({x})")

tanh = Op("tanh", np.tanh, lambda g, y, x: g * (1.0 - y * y), slope="1 - {y}²")
sigmoid = Op("sigmoid", _sigmoid, lambda g, y, x: g * (y * (1 - y)), slope="{y}·(1 - {y})")
relu = Op("relu", lambda x: np.maximum(x, 0.0), lambda g, y, x: g * np.sign(y), slope="[{x} > 0]")
softplus = Op("softplus", lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
              lambda g, y, x: g * sigmoid(x), slope="sigmoid({x})")

absolute = Op("abs", operator.abs, lambda g, y, x: g * np.sign(x), slope="sign({x})")
sign = Op("sign", np.sign, zero_rule, slope="0")
floor = Op("floor", np.floor, zero_rule, slope="0")
trunc = Op("trunc", np.trunc, zero_rule, slope="0")
maximum = Op("maximum", np.maximum,
             lambda g, y, a, b: _grad_if_larger(g, a, b), lambda g, y, a, b: _grad_if_larger(g, b, a),
             slope=("[{a} > {b}]", "[{b} > {a}]"))
minimum = Op("minimum", np.minimum,
             lambda g, y, a, b: _grad_if_larger(g, b, a), lambda g, y, a, b: _grad_if_larger(g, a, b),
             slope=("[{a} < {b}]", "[{b} < {a}]"))
where = Op("where", np.where, None,
           lambda g, y, mask, a, b: np.where(mask, g, 0), lambda g, y, mask, a, b: np.where(mask, 0, g),
           slope=(None, "[{mask}]", "[not {mask}]"))

identity = Op("identity", lambda x: x, lambda g, y, x: g, formula="{x}", slope="1")
# The backward pass gives every gradient its Value's dtype, so this rule has nothing to do.
astype = Op("astype", lambda x, dtype: x.astype(dtype), lambda g, y, x, dtype: g, formula="{x}", slope="1")
detach = Op("detach", lambda x: x, None)
# The forward gives `data`, and the gradient goes to `x`: a Value as it was before an update, or after one.
with_data = Op("with_data", lambda x, data: data, lambda g, y, x, data: g, None, slope="1")
# fmt: on

# Comparisons have no derivative, so they give plain booleans: `if x > 0` and `x[x > 0]` just work.
less = Op("<", operator.lt, None, None, formula="{a} < {b}")
less_equal = Op("<=", operator.le, None, None, formula="{a} <= {b}")
greater = Op(">", operator.gt, None, None, formula="{a} > {b}")
greater_equal = Op(">=", operator.ge, None, None, formula="{a} >= {b}")
equal = Op("==", operator.eq, None, None, formula="{a} == {b}")
not_equal = Op("!=", operator.ne, None, None, formula="{a} != {b}")
logical_and = Op("and", np.logical_and, None, None)
logical_or = Op("or", np.logical_or, None, None)
logical_not = Op("not", lambda x: x == 0, None)
isnan = Op("isnan", lambda x: x != x, None)
isfinite = Op("isfinite", lambda x: abs(x) < np.inf, None)
