"""`x += y` makes a new Value. PyTorch's `p -= lr * p.grad` would thus do nothing, so it is refused."""

from collections.abc import Callable
from typing import Any

from .mode import mode
from .storage import Storage, raw_grad


def augmented(plain: Callable[[Any, Any], Any], symbol: str) -> Callable[[Any, Any], Any]:
    """The method for `+=` or its kin, from that for `+`."""

    def method(self: Any, other: Any) -> Any:
        if self.requires_grad and (self.op is None or not mode.recording) and _is_step(self, other, symbol):
            raise TypeError(
                f"p {symbol} ... makes a new Value and leaves the parameter as it was. "
                f"To change a parameter, write p.data {symbol} ...; for a new Value, p = p {symbol[:-1]} ..."
            )
        return plain(self, other)

    return method


def _is_step(p: Any, other: Any, symbol: str) -> bool:
    """Whether the parameter was meant to change. `total = bias; total += w * x` merely starts from one."""
    is_plain = not isinstance(other, Storage)
    if mode.recording:
        return bool(p.ndim) and is_plain and raw_grad(p) is not None
    if mode.observer.scope or (p.op and raw_grad(p) is None):  # a forward pass, or no weight
        return False
    if is_plain or symbol != "+=" or other.op is None or (other.cut and p.serial in (other.cut.behind or ())):
        return True
    # Adding a multiple of a twin is how averages of weights are kept.
    return bool(p.ndim) and other.shape == p.shape and other.op.kind != "product"
