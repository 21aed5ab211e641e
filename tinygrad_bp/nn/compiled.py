"""`bp.jit`. The work is done in `compiler/`; this module adds what lets a compiled Module stay a Module."""

from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar, overload

from ..compiler.function import Compiled
from .module import Member, Module, switch_mode

M = TypeVar("M", bound=Module)


@overload
def jit(f: M) -> M: ...
@overload
def jit(f: Callable[..., Any]) -> Callable[..., Any]: ...
def jit(f: Any) -> Any:
    """Compile a Module, or a function of arrays and of lists, tuples and dicts of them.

    ```
    gradient = jit(grad(lambda x: np.tanh(x).sum()))
    ```

    Arrays and floats are inputs. Integers, text and other objects are settings. `f` is traced again for each
    new setting, for arguments of a new shape, dtype, type or nesting, and when a variable that it reads has
    changed. The Values that it closes over, an optimiser's rates among them, are read at every call, and
    those that it sets are updated, so it may be a whole training step.

    It may not change other Python state, or read a clock, a file or NumPy's random numbers (use `bp.randn`
    and its kin). Nor may it branch on its numbers. These raise TraceError; but if an argument is a Value that
    needs a gradient, a call that cannot be traced runs wholly in Python instead.

    A result that wants a gradient comes as a Value. All others are arrays, as is everything from a step
    that calls `backward()` itself, or under `no_grad()`. Needs the `fast` extra.
    """
    if not callable(f):
        raise TypeError(f"jit needs a function, not {f!r}.")
    return CompiledModule(f) if isinstance(f, Module) else Compiled(f)


def uncompiled(item: Any) -> Any:
    """The module behind `jit(module)`. Anything else is returned as it is."""
    return item.__wrapped__ if isinstance(item, CompiledModule) else item


class CompiledModule(Module):
    """What `jit(module)` gives. Its calls are compiled, and it uses the module's own `__dict__`."""

    __slots__ = ("__wrapped__", "_compiled")
    __wrapped__: Any

    def __init__(self, module: Module) -> None:
        self.__wrapped__ = module = uncompiled(module)
        self.__dict__ = vars(module)
        self._compiled = Compiled(module)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self._compiled(*inputs, **options)

    forward = __call__

    def train(self, mode: bool = True) -> Self:
        switch_mode(self.__wrapped__, mode)
        return self

    def eval(self) -> Self:
        self.__wrapped__.eval()
        return self

    def children(self) -> list[Any]:
        return self.__wrapped__.children()

    def _members(self) -> Iterator[Member]:
        return self.__wrapped__._members()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __getitem__(self, index: int | slice) -> Any:
        return self.__wrapped__[index]

    def __setitem__(self, index: int, layer: Any) -> None:
        self.__wrapped__[index] = layer

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledModule, (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"
