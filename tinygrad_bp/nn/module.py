"""`Module`, the base class of layers and networks: a function that holds its own parameters.

Nothing is registered. Each method that needs the parameters or the submodules searches the attributes.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from reprlib import recursive_repr
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeGuard, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike

from ..autograd import Value
from ..autograd.base.convert import as_floats, float_dtype, same_but_for_ones
from ..autograd.base.mode import mode
from ..autograd.base.pytorch_hints import explains
from ..autograd.base.types import ArrayLike, Operand
from ..autograd.internals.storage import array_of, assign, copy_for_user
from .pytorch_hints import MODULE_METHODS
from .types import HasForward, UnknownForward

T = TypeVar("T")
Member: TypeAlias = "tuple[str, Module | Value]"  # something that a Module holds, with its name

# The ids of the modules whose `train` is running. A layer may hold its owner, and that cycle must end.
_switching: ContextVar[tuple[int, ...]] = ContextVar("switching", default=())


@explains(MODULE_METHODS)
class Module:
    """The base of layers and networks. Subclass it, keep Values and Modules in attributes, write `forward`.

    >>> class Line(Module):
    ...     def __init__(self):
    ...         self.slope, self.offset = Value(2.0), Value(1.0)
    ...     def forward(self, x):
    ...         return self.slope * x + self.offset
    >>> [name for name, _ in Line().named_parameters()]
    ['slope', 'offset']

    Lists, tuples and dicts are searched too. A Value made with `requires_grad=False` is a buffer: it is saved
    but not trained, and `forward` may update it by setting its `.data`. A parameter whose `requires_grad` is
    switched off later is frozen, and stays a parameter.
    """

    training = True

    if TYPE_CHECKING:
        forward: UnknownForward | Any  # `Any` lets a subclass give it any signature.
    else:

        def forward(self, *inputs: Any) -> Any:
            """Compute the output. Call the module itself, not this."""
            raise NotImplementedError(f"{type(self).__name__} needs a forward(self, x) method.")

        def __setattr__(self, name: str, item: object) -> None:
            if is_parameter(vars(self).get(name)) and _is_plain_numbers(item):
                raise TypeError(
                    f"{name} is a parameter, and plain numbers in its place would never be trained. "
                    f"Set {name}.data instead."
                )
            super().__setattr__(name, item)

    @overload
    def __call__(self: HasForward[UnknownForward], *inputs: Any, **options: Any) -> Value: ...
    @overload
    def __call__(self: HasForward[Callable[..., T]], *inputs: Any, **options: Any) -> T: ...
    def __call__(self, *inputs: Any, **options: Any) -> Any:
        outer = mode.scope
        mode.scope = self, outer  # Each new Value records this, so that drawings can group nodes by module.
        try:
            if options:  # Passing on an empty dict would cost a copy of it.
                return self.forward(*inputs, **options)
            return self.forward(*inputs)
        finally:
            mode.scope = outer

    def train(self, mode: bool = True) -> Self:
        """Put this module and all inside it in training mode, where dropout is on, and return it.

        A subclass may override it, say to keep a layer in evaluation mode. `eval` and `fit` go through it.
        """
        if not isinstance(mode, bool):
            raise TypeError("train() only sets the mode, to True or False. To train a model, use bp.fit.")
        vars(self)["training"] = mode
        token = _switching.set((*_switching.get(), id(self)))
        try:
            for _, item in self._members():
                if isinstance(item, Module) and id(item) not in _switching.get():
                    switch_mode(item, mode)
        finally:
            _switching.reset(token)
        return self

    def eval(self) -> Self:
        """Put it in evaluation mode, ready to predict, and return it."""
        switch_mode(self, False)
        return self

    def _members(self) -> Iterator[Member]:
        """The Values and Modules held directly, in attributes or in containers there."""
        seen: set[int] = set()
        for name, item in vars(self).items():
            yield from _search(name, item, seen)

    def _walk(self, prefix: str = "", path: tuple[int, ...] = ()) -> Iterator[Member]:
        """The members at every depth. `path` has the ids of the modules above, so that a cycle ends."""
        path = (*path, id(self))
        for name, item in self._members():
            if id(item) not in path:
                yield prefix + name, item
                if isinstance(item, Module):
                    yield from item._walk(f"{prefix}{name}.", path)

    def children(self) -> list[Any]:
        """The modules held directly. A `Sequential` gives every layer in turn, plain functions included."""
        return [item for item in self._repr_items().values() if not isinstance(item, Value)]

    def named_modules(self) -> list[tuple[str, "Module"]]:
        """This module, named "", and every module inside it, each once."""
        inside = [(name, item) for name, item in self._walk() if isinstance(item, Module)]
        return _unique([("", self), *inside])

    def held_values(self) -> list[tuple[str, Value]]:
        """`named_values`, and also the computed Values held, such as a remembered activation."""
        return [(name, item) for name, item in self._walk() if isinstance(item, Value)]

    def named_values(self) -> list[tuple[str, Value]]:
        """The parameters and the buffers, under each name that they have."""
        return [(name, item) for name, item in self._walk() if _is_state(item)]

    def named_parameters(self) -> list[tuple[str, Value]]:
        """The parameters, frozen ones included, each once, with names such as "0.weight"."""
        named = _unique([(name, value) for name, value in self.named_values() if is_parameter(value)])
        for _, value in named:  # A buffer that was switched on must stay listed once it is frozen, too.
            value._is_parameter = True
        return named

    def parameters(self) -> list[Value]:
        """The parameters, frozen ones included, each once."""
        return [value for _, value in self.named_parameters()]

    def zero_grad(self) -> None:
        """Forget the parameters' gradients."""
        for parameter in self.parameters():
            parameter.grad = None

    def state_dict(self) -> dict[str, np.ndarray]:
        """A snapshot of all the numbers, with PyTorch's names and layout."""
        return {name: _copy_of(value) for name, value in self.named_values()}

    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        """Set all the numbers from a `state_dict`. If anything does not fit, nothing changes."""
        values = dict(self.named_values())
        if set(state) != set(values):
            raise ValueError(
                f"The state does not fit this {type(self).__name__}: "
                f"missing {[name for name in values if name not in state]}, "
                f"unexpected {[name for name in state if name not in values]}. Build the same architecture."
            )
        arrays = {name: as_floats(array_of(state[name]), value.dtype, name) for name, value in values.items()}
        for name, value in values.items():
            if not same_but_for_ones(arrays[name].shape, value.shape):
                raise ValueError(
                    f"{name} needs shape {value.shape}, but the state has {arrays[name].shape}. "
                    "Build the same architecture; a Linear's weight is (outputs, inputs)."
                )
        for name, value in values.items():
            value.data = arrays[name]

    def astype(self, dtype: DTypeLike) -> Self:
        """Convert all the numbers to float32 or float64, in place, and return the module."""
        dtype = float_dtype(dtype)
        for _, value in self.named_values():
            assign(value, array_of(value).astype(dtype))
            value.grad = None
        return self

    def _repr_items(self) -> Mapping[str, object]:
        return {name: item for name, item in self._members() if isinstance(item, Module) or _is_state(item)}

    @recursive_repr()
    def __repr__(self) -> str:
        lines = []
        for name, item in self._repr_items().items():
            text = f"Value of shape {item.shape}" if isinstance(item, Value) else repr(item)
            lines += f"({name}): {getattr(item, '__name__', text)}".splitlines()
        body = "".join(f"\n  {line}" for line in lines)
        return f"{type(self).__name__}({body}\n)" if lines else f"{type(self).__name__}()"


def _override_of_train(module: Module) -> Callable[[bool], object] | None:
    """Its own `train`, if that takes the mode as ours does. A training loop may have that name too."""
    train = module.train
    if not inspect.isroutine(train) or getattr(train, "__func__", None) is Module.train:
        return None
    first = next(iter(inspect.signature(train).parameters.values()), None)
    if first and (first.name == "mode" or first.default is True or first.kind is first.VAR_POSITIONAL):
        return train
    return None


def switch_mode(module: Module, training: bool) -> None:
    """`module.train(training)`, even if its class uses that name for something else."""
    if train := _override_of_train(module):
        train(training)
    else:
        Module.train(module, training)


class Modes:
    """Switches a Module between its modes, as its `train` does. A plain function has none."""

    def __init__(self, model: object) -> None:
        self.modules = [module for _, module in model.named_modules()] if isinstance(model, Module) else []
        self.has_overrides = any(map(_override_of_train, self.modules))

    def set(self, training: bool) -> None:
        if self.has_overrides:
            switch_mode(self.modules[0], training)
            return
        for module in self.modules:  # `fit` switches twice in each epoch, so spare it the search.
            vars(module)["training"] = training

    @contextmanager
    def set_to(self, training: bool) -> Iterator[None]:
        """Switch for a block, and then give each module the mode that it had."""
        before = [module.training for module in self.modules]
        try:
            self.set(training)
            yield
        finally:
            if before:
                self.set(before[0])  # An override may have more to undo than the flags.
            for module, flag in zip(self.modules, before):
                vars(module)["training"] = flag


def evaluating(model: object) -> AbstractContextManager[None]:
    """Put a model in evaluation mode for a block."""
    return Modes(model).set_to(False)


def _copy_of(value: Value) -> Operand:
    """A copy of its data, in which a single number is an array too."""
    data = copy_for_user(array_of(value))
    return np.asarray(data) if isinstance(data, np.floating) else data


def _is_state(item: object) -> TypeGuard[Value]:
    """Whether it is a parameter or a buffer. A computed Value is neither."""
    return isinstance(item, Value) and item.op is None


def is_parameter(item: object) -> TypeGuard[Value]:
    """Whether it is a Value that is trained, or would be if it were not frozen."""
    return _is_state(item) and (item.requires_grad or item._is_parameter)


def _is_plain_numbers(item: object) -> bool:
    if isinstance(item, Value):
        return item.op is not None and not mode.grad_enabled  # as in `with no_grad(): self.w = self.w - step`
    return isinstance(item, np.ndarray | list | float | int)


def _search(name: str, item: object, seen: set[int]) -> Iterator[Member]:
    """The Values and Modules in nested lists, tuples and dicts. `seen` has the containers' ids."""
    if isinstance(item, Module | Value):
        yield name, item
    elif isinstance(item, list | tuple | dict) and id(item) not in seen:
        seen.add(id(item))
        contents = item.items() if isinstance(item, dict) else enumerate(item)
        for key, inner in contents:
            yield from _search(f"{name}.{key}", inner, seen)


def _unique(named: list[tuple[str, T]]) -> list[tuple[str, T]]:
    """Each object once, under its first name."""
    first: dict[int, tuple[str, T]] = {}
    for name, item in named:
        first.setdefault(id(item), (name, item))
    return list(first.values())
