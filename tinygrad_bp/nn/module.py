"""`Module`: a function with parameters."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from reprlib import recursive_repr
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..autograd import Value
from ..autograd.base.convert import as_floats, float_dtype, same_but_for_ones
from ..autograd.base.mode import mode
from ..autograd.base.pytorch_hints import explains
from ..autograd.internals.storage import array_of, assign, copy_for_user
from .spellings import IN_A_MODULE


@explains(IN_A_MODULE)
class Module:
    """The base of layers and networks. Subclass it, keep Values and Modules in attributes, write `forward`.

    >>> class Line(Module):
    ...     def __init__(self):
    ...         self.slope, self.offset = Value(2.0), Value(1.0)
    ...     def forward(self, x):
    ...         return self.slope * x + self.offset
    >>> [name for name, _ in Line().named_parameters()]
    ['slope', 'offset']

    Lists, tuples and dicts are searched too. A Value with `requires_grad=False` is a buffer: it is saved but
    not trained, and `forward` may update it by setting its `.data`.
    """

    training = True

    if TYPE_CHECKING:
        forward: Any  # each subclass has its own signature
    else:

        def forward(self, *inputs: Any) -> Any:
            """Compute the output. Call the module itself, not this."""
            raise NotImplementedError(f"{type(self).__name__} needs a forward(self, x) method.")

        def __setattr__(self, name: str, item: Any) -> None:
            old = vars(self).get(name)
            untracked = isinstance(item, Value) and item.op and not mode.grad_enabled
            numbers = untracked or isinstance(item, np.ndarray | list | float | int)
            if numbers and _is_state(old) and old.requires_grad:
                raise TypeError(
                    f"{name} is a parameter, and plain numbers in its place would never be trained. "
                    f"Set {name}.data instead."
                )
            super().__setattr__(name, item)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        outer = mode.scope
        mode.scope = self, outer  # Drawings box nodes by the module that made them.
        try:
            return self.forward(*inputs, **options)
        finally:
            mode.scope = outer

    def train(self, mode: bool = True) -> Self:
        """Put this module and all inside it in training mode, where dropout is on, and return it."""
        if not isinstance(mode, bool):
            raise TypeError("train() only sets the mode, to True or False. To train a model, use bp.fit.")
        Modes(self).set(mode)
        return self

    def eval(self) -> Self:
        """Put it in evaluation mode, ready to predict, and return it."""
        Modes(self).set(False)
        return self

    def _members(self) -> Iterator[tuple[str, Any]]:
        """The Values and Modules held directly, in attributes or in containers there."""
        seen: set[int] = set()
        for name, item in vars(self).items():
            yield from _search(name, item, seen)

    def _walk(self, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
        above = (*above, id(self))
        for name, item in self._members():
            if id(item) not in above:
                yield prefix + name, item
                if isinstance(item, Module):
                    yield from item._walk(f"{prefix}{name}.", above)

    def named_modules(self) -> list[tuple[str, "Module"]]:
        """This module, named "", and every module inside it, each once."""
        return _once([("", self), *(pair for pair in self._walk() if isinstance(pair[1], Module))])

    def held_values(self) -> list[tuple[str, Value]]:
        """`named_values`, and also the computed Values held, such as a remembered activation."""
        return [pair for pair in self._walk() if isinstance(pair[1], Value)]

    def named_values(self) -> list[tuple[str, Value]]:
        """The Values that make up the model, trained or not, under each name that they have."""
        return [pair for pair in self._walk() if _is_state(pair[1])]

    def named_parameters(self) -> list[tuple[str, Value]]:
        """The Values to train, each once, with names such as "0.weight"."""
        return _once([(name, value) for name, value in self.named_values() if value.requires_grad])

    def parameters(self) -> list[Value]:
        """The Values to train, each once."""
        return [value for _, value in self.named_parameters()]

    def zero_grad(self) -> None:
        """Forget the parameters' gradients."""
        for parameter in self.parameters():
            parameter.grad = None

    def state_dict(self) -> dict[str, np.ndarray]:
        """A snapshot of all the numbers, with PyTorch's names and layout."""
        return {name: _copy_of(value) for name, value in self.named_values()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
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

    def astype(self, dtype: Any) -> Self:
        """Convert all the numbers to float32 or float64, in place, and return the module."""
        dtype = float_dtype(dtype)
        for _, value in self.named_values():
            assign(value, array_of(value).astype(dtype))
            value.grad = None
        return self

    def _shown(self) -> Iterator[tuple[str, Any]]:
        return (pair for pair in self._members() if isinstance(pair[1], Module) or _is_state(pair[1]))

    @recursive_repr()
    def __repr__(self) -> str:
        lines = []
        for name, item in self._shown():
            text = f"Value of shape {item.shape}" if isinstance(item, Value) else repr(item)
            lines += f"({name}): {getattr(item, '__name__', text)}".splitlines()
        body = "".join(f"\n  {line}" for line in lines)
        return f"{type(self).__name__}({body}\n)" if lines else f"{type(self).__name__}()"


class Modes:
    """The modes of a Module and all inside it. A subclass may have a `train` of its own, for other ends."""

    def __init__(self, model: Any) -> None:
        modules = model.named_modules() if isinstance(model, Module) else []
        self.attributes = [vars(module) for _, module in modules]

    def set(self, training: bool) -> None:
        for attributes in self.attributes:
            attributes["training"] = training

    @contextmanager
    def set_to(self, training: bool) -> Iterator[None]:
        """One mode for a block, after which each module has the one that it had."""
        before = [attributes.get("training", True) for attributes in self.attributes]
        self.set(training)
        try:
            yield
        finally:
            for attributes, flag in zip(self.attributes, before):
                attributes["training"] = flag


def evaluating(model: Any) -> AbstractContextManager[None]:
    return Modes(model).set_to(False)


def _copy_of(value: Value) -> Any:
    numbers = copy_for_user(array_of(value))
    return np.asarray(numbers) if type(numbers) in (np.float64, np.float32) else numbers


def _is_state(item: Any) -> bool:
    return isinstance(item, Value) and item.op is None  # A computed Value is not part of the model.


def _search(name: str, item: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(item, Module | Value):
        yield name, item
    elif isinstance(item, list | tuple | dict) and id(item) not in seen:
        seen.add(id(item))
        for key, inner in item.items() if isinstance(item, dict) else enumerate(item):
            yield from _search(f"{name}.{key}", inner, seen)


def _once(pairs: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for pair in pairs:
        first.setdefault(id(pair[1]), pair)
    return list(first.values())
