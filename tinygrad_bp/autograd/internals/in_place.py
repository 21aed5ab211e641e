"""`x += y` makes a new Value. PyTorch's `p -= lr * p.grad` would thus do nothing, so it is refused."""

from collections.abc import Callable
from typing import Any, TypeVar

from ..base.mode import mode
from ..base.types import ArrayLike
from .storage import Storage, grad_of

T = TypeVar("T")


def _in_place(plain: Callable[[Any, Any], Any], symbol: str) -> Callable[[T, ArrayLike], T]:
    def method(self: Any, other: ArrayLike) -> Any:
        if self.requires_grad and _is_update(self, other):
            raise TypeError(
                f"p {symbol}= ... makes a new Value and leaves the parameter as it was. "
                f"To change a parameter, write p.data {symbol}= ...; for a new Value, p = p {symbol} ..."
            )
        return plain(self, other)

    return method


def _is_update(p: Any, other: ArrayLike) -> bool:
    if mode.grad_enabled:  # micrograd programs write `total = bias; total += w * x`.
        return p.op is None and p.ndim > 0 and not isinstance(other, Storage) and grad_of(p) is not None
    is_parameter = p.op is None or grad_of(p) is not None
    return is_parameter and mode.scope is None  # outside any Module's forward


class InPlaceOperators(Storage):
    __slots__ = ()
    __iadd__ = _in_place(Storage.__add__, "+")
    __isub__ = _in_place(Storage.__sub__, "-")
    __imul__ = _in_place(Storage.__mul__, "*")
    __itruediv__ = _in_place(Storage.__truediv__, "/")
    __ipow__ = _in_place(Storage.__pow__, "**")
    __imatmul__ = _in_place(Storage.__matmul__, "@")
    __imod__ = _in_place(Storage.__mod__, "%")
    __ifloordiv__ = _in_place(Storage.__floordiv__, "//")
