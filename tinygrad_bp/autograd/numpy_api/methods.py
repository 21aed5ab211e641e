"""What makes a Value feel like an ndarray: operators, methods and NumPy's protocols."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self, TypeVar, cast

import numpy as np

from .. import array_ops, ops
from ..base.convert import float_dtype
from ..base.mode import mode
from ..base.pytorch_hints import KEYWORDS, METHODS, explains, explains_keywords, is_about_to_call
from ..base.types import ArrayLike, GraphArray
from ..op import Op
from . import dispatch
from .indexing import indexed

T = TypeVar("T")


def _unary(op: Op) -> Callable[[T], T]:
    def method(self: Any) -> Any:
        return self.__apply__(op, self)

    method.__qualname__, method.__doc__ = f"x.{op.name}", f"The {op.name} of each element."
    return method


def _binary(op: Op) -> Callable[[T, ArrayLike], T]:
    """The method for `self + other`, or another operator."""

    def method(self: Any, other: ArrayLike) -> Any:
        if getattr(other, "__array_ufunc__", True) is None:  # NumPy's sign for "leave operators to me"
            return NotImplemented
        return self.__apply__(op, self, other)

    return method


def _reflected(op: Op) -> Callable[[T, ArrayLike], T]:
    """The method for `other + self`."""

    def method(self: Any, other: ArrayLike) -> Any:
        return self.__apply__(op, other, self)

    return method


def _comparison(op: Op) -> Callable[[Any, Any], Any]:
    """It gives a plain array of booleans. A Value equals no text, and is not None."""
    compare: Callable[[Any, Any], Any] = _binary(op)
    return lambda self, other: NotImplemented if isinstance(other, str | None) else compare(self, other)


def _by_ufunc(function: np.ufunc) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Both methods for an operator whose op is declared in `functions/`."""

    def method(self: GraphArray, other: ArrayLike) -> Any:
        return NotImplemented if getattr(other, "__array_ufunc__", True) is None else function(self, other)

    return method, lambda self, other: function(other, self)


class _GivesItsOwnType(Protocol):
    """Tells a type checker that a method gives a Value for a Value, whatever its arguments."""

    def __get__(self, instance: T, owner: type) -> Callable[..., T]: ...


def _numpy(function: Callable[..., Any]) -> _GivesItsOwnType:
    """The method that is NumPy's function of the same name, such as `x.sum(axis)`."""

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return dispatch.call(function, (self, *args), kwargs, f"x.{function.__name__}")

    method.__doc__ = f"The same as np.{function.__name__}(self, ...)."
    return cast(_GivesItsOwnType, method)


def _numpy_without_gradient(function: Any) -> Callable[..., Any]:
    """The same for one that gives a plain array of integers or booleans."""
    return cast(Callable[..., Any], _numpy(function))


@explains(METHODS)
class ArrayMethods(GraphArray):
    __slots__ = ()
    __pandas_priority__ = 5000  # so that `series * value` comes here

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        if is_about_to_call(sys._getframe(1)):
            raise TypeError("x.size is the number of elements. For PyTorch's x.size(0), write x.shape[0].")
        return math.prod(self.shape)

    @property
    def T(self) -> Self:
        return self.transpose()

    @property
    def mT(self) -> Self:
        return self.swapaxes(-1, -2)

    __add__ = _binary(ops.add)
    __radd__ = _reflected(ops.add)
    __sub__ = _binary(ops.subtract)
    __rsub__ = _reflected(ops.subtract)
    __mul__ = _binary(ops.multiply)
    __rmul__ = _reflected(ops.multiply)
    __truediv__ = _binary(ops.divide)
    __rtruediv__ = _reflected(ops.divide)
    __pow__ = _binary(ops.power)
    __rpow__ = _reflected(ops.power)
    __matmul__ = _binary(array_ops.matmul)
    __rmatmul__ = _reflected(array_ops.matmul)
    __mod__, __rmod__ = _by_ufunc(np.remainder)
    __floordiv__, __rfloordiv__ = _by_ufunc(np.floor_divide)
    __and__, __rand__ = _by_ufunc(np.bitwise_and)
    __or__, __ror__ = _by_ufunc(np.bitwise_or)
    __xor__, __rxor__ = _by_ufunc(np.bitwise_xor)
    __lt__, __le__ = _comparison(ops.less), _comparison(ops.less_equal)
    __gt__, __ge__ = _comparison(ops.greater), _comparison(ops.greater_equal)
    __eq__, __ne__ = _comparison(ops.equal), _comparison(ops.not_equal)
    __hash__ = object.__hash__
    __neg__, __pos__, __abs__ = _unary(ops.negative), _unary(ops.identity), _unary(ops.absolute)
    __getitem__ = indexed
    __invert__ = _numpy_without_gradient(np.invert)

    exp, log, sqrt, abs = _unary(ops.exp), _unary(ops.log), _unary(ops.sqrt), _unary(ops.absolute)
    sin, cos, tanh = _unary(ops.sin), _unary(ops.cos), _unary(ops.tanh)
    sigmoid, relu, softplus = _unary(ops.sigmoid), _unary(ops.relu), _unary(ops.softplus)
    copy = _unary(ops.identity)

    sum, mean, prod = _numpy(np.sum), _numpy(np.mean), _numpy(np.prod)
    var, std, max, min = _numpy(np.var), _numpy(np.std), _numpy(np.max), _numpy(np.min)
    cumsum, cumprod, clip, round = _numpy(np.cumsum), _numpy(np.cumprod), _numpy(np.clip), _numpy(np.round)
    ravel, squeeze, swapaxes = _numpy(np.ravel), _numpy(np.squeeze), _numpy(np.swapaxes)
    dot, trace, diagonal = _numpy(np.dot), _numpy(np.trace), _numpy(np.diagonal)
    take, repeat = _numpy(np.take), _numpy(np.repeat)
    argmax, argmin, argsort = map(_numpy_without_gradient, (np.argmax, np.argmin, np.argsort))
    any, all = map(_numpy_without_gradient, (np.any, np.all))

    @explains_keywords
    def flatten(self, order: Any = "C") -> Self:
        """All elements as one vector."""
        if isinstance(order, int):
            raise TypeError(f"flatten joins all axes, unlike PyTorch's. {KEYWORDS['start_dim']}")
        return self.ravel(order)

    def detach(self) -> Self:
        """The same numbers, with no way back for gradients."""
        return ops.detach(self)

    def reshape(self, *shape: Any, order: str = "C") -> Self:
        """The same elements in another shape: `x.reshape(2, -1)` or `x.reshape((2, -1))`."""
        return dispatch.call(np.reshape, (self, shape[0] if len(shape) == 1 else shape, order), {})

    def transpose(self, *axes: Any) -> Self:
        """Reverse the axes, or put them in the given order."""
        # PyTorch would swap the two. In NumPy that is an error or, for a matrix, may silently do nothing.
        if len(axes) == 2 and (self.ndim > 2 or [axis % 2 for axis in axes] == [0, 1]):
            raise ValueError(
                f"transpose takes a new order for all axes of {self.shape}, unlike PyTorch's. To swap two, "
                f"write x.swapaxes{axes}, or x.mT for the last two. For an order, pass one tuple."
            )
        return dispatch.call(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        """Convert to float32 or float64. Integers and booleans have no gradient, and come as plain arrays."""
        if not copy and np.dtype(dtype) == self.dtype:
            return self
        if np.dtype(dtype).kind in "iub":
            return ops.astype(ops.detach(self), dtype=np.dtype(dtype))
        return ops.astype(self, dtype=float_dtype(dtype))

    @explains_keywords
    def softmax(self, axis: Any = -1) -> Self:
        """Probabilities from scores, along an axis. Safe for scores of any size."""
        return array_ops.softmax(self, axis=dispatch.axes(axis, self.ndim))

    @explains_keywords
    def log_softmax(self, axis: Any = -1) -> Self:
        """`log(softmax(x))`, finite even where the probability rounds to zero."""
        return array_ops.log_softmax(self, axis=dispatch.axes(axis, self.ndim))

    @explains_keywords
    def logsumexp(self, axis: Any = None, keepdims: bool = False) -> Self:
        """`log(sum(exp(x)))`, without overflow."""
        return array_ops.logsumexp(self, axis=dispatch.axes(axis, self.ndim), keepdims=keepdims)

    def __setitem__(self, index: Any, item: Any) -> None:
        raise TypeError(
            "Item assignment (x[i] = ...) would rewrite a Value's history. Build a new Value with np.where, "
            "np.stack or np.concatenate, or write to x.data[i] to change the numbers alone."
        )

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("A scalar Value has no length and cannot be iterated over.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def item(self) -> float:
        """The one number in this Value, as a Python float with no gradient."""
        if self.size != 1:
            raise ValueError(f"item() needs one number, but this Value has shape {self.shape}. Use .data.")
        return self.__numbers__().item()

    def __bool__(self) -> bool:
        return bool(self.__numbers__())

    def tolist(self) -> Any:
        """The numbers as nested Python lists, with no gradient."""
        return self.__numbers__().tolist()

    def __int__(self) -> int:
        return int(self.item())

    def __round__(self, decimals: int = 0) -> Self:
        return self.round(decimals)

    def __float__(self) -> float:
        advice = "To print or keep the number, use x.item() or x.data."
        self._refuse_to_lose_gradient(
            advice, 'a Python number (as "%f" % x, float(), math.* and out[i] = x do)'
        )
        return float(self.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        advice = f"To plot or keep the numbers, use x.data or {'x.detach()' if self.ndim else 'x.item()'}."
        self._refuse_to_lose_gradient(
            advice, "a plain array (as plots, np.array([x, y]) and array.dot(x) do)"
        )
        return np.array(self.__numbers__(), dtype)

    @property
    def _mask(self) -> np.bool_:
        # np.ma takes any object's `_data` without calling __array__, but it asks for this too.
        advice = "To plot or keep the numbers, use x.data or x.detach()."
        self._refuse_to_lose_gradient(advice, "a masked array (as plots, np.ma and masked_array * x do)")
        self.__numbers__()
        return np.False_

    def _refuse_to_lose_gradient(self, advice: str, target: str) -> None:
        if self.requires_grad and mode.grad_enabled:
            raise TypeError(
                f"{dispatch.advice_for_scipy()}{advice} "
                f"Turning a Value into {target} would lose its gradient. "
                "To keep that, use np.* functions: np.stack makes one Value of a list, and @ multiplies."
            )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return dispatch.call(ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch.call(function, args, kwargs)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)
