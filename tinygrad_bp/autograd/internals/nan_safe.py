"""The zero-gradient convention: a gradient of exactly zero passes on zero, whatever the local derivative.

It is why `where(x > 0, sqrt(x), 0)` has a usable gradient. Floating point says that 0 × inf and 0 × NaN are
NaN, so a backward pass that ends in a NaN is run again, with each step's result masked where `g` is zero.
"""

from collections.abc import Iterable

import numpy as np
from numpy import ndarray

from ..array_ops import SparseGrad, with_axes
from ..backward import InputGrads, Node, input_grads, like_input, propagate
from ..base.mode import assume_false, mode
from ..base.types import Operand
from ..ops import relu
from .storage import array_of


def propagate_nan_safe(root: Node, seed: Operand) -> dict[Node, Operand]:
    """`propagate`; and if a NaN appears, once more with 0 × NaN and 0 × inf taken as 0."""
    grads = propagate(root, seed)
    # A compiled function does not keep its inner gradients, so it looks at the leaves' alone.
    visible = grads.values() if mode.trace is None else [grads[x] for x in grads if not x.needs_input_grad]
    return propagate(root, seed, nan_safe_input_grads) if any_nan(visible) else grads


def any_nan(grads: Iterable[Operand]) -> bool:
    """Whether a backward pass that gave these gradients must be run again."""
    if mode.trace is None:
        return any(map(has_nan, grads))
    return not all(assume_false(has_nan(g)) for g in grads)


def has_nan(x: Operand) -> Operand:
    if type(x) is ndarray:
        x = x.ravel("K")
        x = x.item(x.argmax()) if x.size else 0  # argmax stops at a NaN.
    return x != x


def unchecked_input_grads() -> InputGrads:
    """The step for a pass whose gradients nobody checks for NaN. A trace masks once a check has failed."""
    return nan_safe_input_grads if mode.trace is None or mode.trace.nan_safe else input_grads


def nan_safe_input_grads(node: Node, g: Operand) -> list[tuple[int, Operand]]:
    """`input_grads`, without the NaNs that only zeros of `g` lead to."""
    grads = input_grads(node, g)
    if node.op.kind == "move":
        return grads
    return [
        (i, _masked(grad, node, i, g) if mode.trace is not None or has_nan(array_of(grad)) else grad)
        for i, grad in grads
    ]


@np.errstate(all="ignore")
def contributions(node: Node, g: Operand) -> list[Operand | None]:
    """One step of the backward pass, for inspection: what `node` sends to each input, or None for nothing."""
    sent: list[Operand | None] = [None] * len(node.inputs)
    if node.needs_input_grad:
        for i, grad in nan_safe_input_grads(node, g):
            grad = like_input(grad.to_dense() if type(grad) is SparseGrad else grad, node.saved[1 + i])
            sent[i] = grad[()] if type(grad) is ndarray else grad
    return sent


def _masked(grad: Operand, node: Node, i: int, g: Operand) -> Operand:
    """The gradient of input `i`, with 0 for each NaN in a place that only zeros of `g` reach."""
    kind, x = node.op.kind, node.saved[1 + i]
    if kind == "product":
        return _masked_product(grad, node, i, g)
    if node.op is relu:  # Its rule multiplies for speed, but a unit that is off stops even an infinite g.
        unreached = (g == 0) | (node.saved[0] == 0)
    elif kind == "elementwise" and grad.shape == g.shape:
        unreached = g == 0
    elif kind == "axis" and "axis" in node.options:
        axis = node.options["axis"]
        unreached = (abs(g).sum(axis, keepdims=True) if g.ndim == x.ndim else with_axes(g, x, axis)) == 0
    else:
        unreached = abs(g).sum() == 0
    # Finite gradients stay as they are: their own derivative need not be zero where g is.
    return np.where(unreached & np.isnan(grad), 0, grad)


def _masked_product(grad: Operand, node: Node, i: int, g: Operand) -> Operand:
    """A sum of products mixes in terms where g is zero, so redo it without the non-finite factors."""
    op, (y, *factors) = node.op, node.saved

    def rule(g: Operand, factors: list[Operand]) -> Operand:
        answer = op.rules[0 if op.variadic else i](g, y, *factors, **node.options)
        return answer[i] if op.variadic else answer

    nonzero = (g != 0).astype(grad.dtype)
    finite = [np.isfinite(factor) for factor in factors]
    all_terms = rule(nonzero, [np.ones(np.shape(factor), grad.dtype) for factor in factors])
    finite_terms = rule(nonzero, [mask.astype(grad.dtype) for mask in finite])
    cleaned = rule(g, [np.where(mask, factor, 0) for mask, factor in zip(finite, factors)])
    return np.where(finite_terms == all_terms, cleaned, grad)
