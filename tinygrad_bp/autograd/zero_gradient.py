"""One convention: an incoming gradient of exactly zero contributes zero, whatever the local slope.

It is why `where(x > 0, sqrt(x), 0)` has a usable gradient. Floating point says 0 × inf and 0 × NaN
are NaN, so a backward pass that ends in a NaN is run again, with a second look at each share.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .array_ops import Pieces, with_axes
from .backward import Shares, fitted, propagate, shares
from .convert import Array
from .mode import mode
from .ops import relu
from .storage import raw


def gradients_of(root: Any, seed: Any) -> dict[Any, Any]:
    """`propagate`, under the convention."""
    gradients = propagate(root, seed)
    # A compiled function does not keep its inner gradients, so it cannot afford to look at them.
    shown = [g for x, g in gradients.items() if not x.live] if mode.observer.tracing else gradients.values()
    return propagate(root, seed, careful_shares) if needs_care(shown) else gradients


def needs_care(gradients: Iterable[Any]) -> bool:
    """Whether a backward pass that gave these gradients must be run again."""
    return not all(map(mode.observer.rules_out, map(has_nan, gradients)))


def shares_with_no_check() -> Shares:
    """For a pass whose gradients are not looked at. A trace takes care once others have shown the need."""
    return careful_shares if mode.observer.careful else shares


def has_nan(x: Any) -> Any:
    if type(x) is Array:
        x = x.ravel("K")
        x = x.item(x.argmax()) if x.size else 0  # argmax stops at a NaN.
    return x != x


def careful_shares(node: Any, g: Any) -> list[Any]:
    """`shares`, without the NaNs that only zeros of `g` lead to."""
    found = shares(node, g)
    if not found or node.op.kind == "move":
        return found
    for place, (i, share) in enumerate(zip(node.live, found)):
        if mode.observer.tracing or has_nan(raw(share)):
            found[place] = without_idle_nans(share, node, i, g)
    return found


@np.errstate(all="ignore")
def contributions(node: Any, g: Any) -> list[Any]:
    """One step of the backward pass, for inspection: what `node` sends to each input, or None for nothing."""
    sent: list[Any] = [None] * len(node.inputs)
    for i, share in zip(node.live, careful_shares(node, g) if node.live else ()):
        sent[i] = fitted(share.whole() if type(share) is Pieces else share, node.saved[i + 1])
    return sent


def without_idle_nans(share: Any, node: Any, i: int, g: Any) -> Any:
    kind, x = node.op.kind, node.saved[i + 1]
    if kind == "product":
        return _product_of_live_terms(share, node, i, g)
    if node.op is relu:  # Its rule multiplies for speed, but a unit that is off stops even an infinite g.
        idle = (g == 0) | (node.saved[0] == 0)
    elif kind == "elementwise" and share.shape == g.shape:
        idle = g == 0
    elif kind == "axis" and "axis" in node.options:
        axis = node.options["axis"]
        idle = (abs(g).sum(axis, keepdims=True) if g.ndim == x.ndim else with_axes(g, x, axis)) == 0
    else:
        idle = abs(g).sum() == 0
    # Finite shares stay as they are: their own derivative need not be zero where g is.
    return np.where(idle & np.isnan(share), 0, share)


def _product_of_live_terms(share: Any, node: Any, i: int, g: Any) -> Any:
    """A sum of products mixes live and idle terms, so redo it without the non-finite factors."""
    op, (y, *factors) = node.op, node.saved

    def rule(g: Any, factors: list[Any]) -> Any:
        answer = op.rules[0 if op.variadic else i](g, y, *factors, **node.options)
        return answer[i] if op.variadic else answer

    live = (g != 0).astype(share.dtype)
    finite = [np.isfinite(factor) for factor in factors]
    all_terms = rule(live, [np.ones(np.shape(factor), share.dtype) for factor in factors])
    finite_terms = rule(live, [mask.astype(share.dtype) for mask in finite])
    cleaned = rule(g, [np.where(mask, factor, 0) for mask, factor in zip(finite, factors)])
    return np.where(finite_terms == all_terms, cleaned, share)
