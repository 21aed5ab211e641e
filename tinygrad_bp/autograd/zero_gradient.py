"""One convention: an incoming gradient of exactly zero contributes zero, whatever the local slope.

It is why `where(x > 0, sqrt(x), 0)` has a usable gradient. Floating point says 0 × inf and 0 × NaN
are NaN, so a backward pass that ends in a NaN is run again, with a second look at each share.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .array_ops import with_axes
from .backward import Shares, fitted, propagate, shares, whole
from .convert import Array
from .mode import mode
from .ops import relu
from .storage import raw


def gradients_of(root: Any, seed: Any) -> dict[Any, Any]:
    """`propagate`, under the convention."""
    return with_care_if_needed(lambda shares: propagate(root, seed, shares), lambda node: not node.live)


def with_care_if_needed(
    backward: Callable[[Shares], dict[Any, Any]], is_wanted: Callable[[Any], bool]
) -> dict[Any, Any]:
    """Run `backward(shares)`, and again with care if a gradient that is wanted holds a NaN."""
    gradients, observer = backward(shares), mode.observer
    for node, g in gradients.items():
        if is_wanted(node) and not observer.rules_out(has_nan(g)):
            return backward(careful_shares)
    return gradients


def has_nan(x: Any) -> Any:
    if type(x := raw(x)) is Array:
        x = x.item(x.argmax()) if x.size else 0  # argmax stops at a NaN, and copies nothing.
    return x != x


def careful_shares(node: Any, g: Any) -> list[Any]:
    """`shares`, without the NaNs that only zeros of `g` lead to."""
    found = shares(node, g)
    if not found or node.op.kind == "move":
        return found
    for place, (i, share) in enumerate(zip(node.live, found)):
        if mode.observer.tracing or has_nan(share):
            found[place] = without_idle_nans(share, node, i, g)
    return found


@np.errstate(all="ignore")
def contributions(node: Any, g: Any) -> list[Any]:
    """One step of the backward pass, for inspection: what `node` sends to each input, or None for nothing."""
    sent = dict(zip(node.live, careful_shares(node, g)))
    return [whole(fitted(sent[i], x)) if i in sent else None for i, x in enumerate(node.saved[1:])]


def without_idle_nans(share: Any, node: Any, i: int, g: Any) -> Any:
    kind, x = node.op.kind, node.saved[i + 1]
    if kind == "product":
        return _product_of_live_terms(share, node, i, g)
    if node.op is relu:  # Its rule multiplies for speed, but a unit that is off stops even an infinite g.
        idle = (g == 0) | (node.saved[0] == 0)
    elif kind == "elementwise" and share.shape == g.shape:
        idle = g == 0
    elif kind == "axis":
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
