"""`x += y` makes a new Value. PyTorch's `p -= lr * p.grad` would thus do nothing, so it is refused."""

from collections.abc import Callable
from typing import Any

from .mode import mode
from .storage import Storage, raw_grad


def augmented(plain: Callable[[Any, Any], Any], symbol: str) -> Callable[[Any, Any], Any]:
    """The method for `+=` or its kin, from that for `+`."""

    def method(self: Any, other: Any) -> Any:
        if self.op is None and self.requires_grad and _is_step(self, other):
            raise TypeError(
                f"p {symbol} ... makes a new Value and leaves the parameter as it was. "
                f"To change it, write p.data {symbol} ...; for a new Value, write q = p {symbol[:-1]} ..."
            )
        return plain(self, other)

    return method


def _is_step(p: Any, other: Any) -> bool:
    """Whether the parameter was meant to change. `total = bias; total += w * x` merely starts from one."""
    if mode.recording:
        return bool(p.ndim) and not isinstance(other, Storage) and raw_grad(p) is not None
    term: Any = other
    if (
        not isinstance(other, Storage)
        or term.op is None
        or (term.cut and p.serial in (term.cut.behind or ()))
    ):
        return True
    # Outside a forward pass, adding a multiple of a twin is how averages of weights are kept.
    return bool(p.ndim) and not mode.observer.scope and term.shape == p.shape and term.op.kind != "product"
