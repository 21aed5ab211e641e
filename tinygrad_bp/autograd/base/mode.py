"""What the current thread is doing: whether it records gradients, and whether a function is being traced."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from .types import Operand, TracerBase

if TYPE_CHECKING:
    from contextlib import _GeneratorContextManager

Scope = tuple[Any, "Scope | None"]  # a call of a Module: the module, and the call that it was made in


class TraceError(TypeError):
    """A function does something that a fixed graph cannot repeat."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if mode.trace is not None:
            mode.trace.error = self  # The user's code may catch it, and the trace must fail all the same.


class TraceProtocol(Protocol):
    """What the engine asks of a trace, which `graph/trace.py` implements and explains."""

    error: Exception | None
    nan_safe: bool

    def apply(self, op: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> Operand: ...
    def array_of(self, value: Any) -> Operand: ...
    def storage_of(self, value: Any) -> Any: ...
    def still_has(self, value: Any, array: Operand) -> bool: ...
    def add_check(self, condition: Operand) -> None: ...
    def assume_false(self, condition: Operand) -> bool: ...


class Mode(threading.local):
    def __init__(self) -> None:
        self.grad_enabled = True  # False inside `no_grad()`
        self.trace: TraceProtocol | None = None  # set while `jit`, `vmap` or an export traces a function
        self.scope: Scope | None = None  # the Modules that are being called, for drawings
        self.differentiating = False  # inside `grad` and its kin
        self.jit_disabled = False  # `jit(f)` just calls `f`, as inside `fit`, which compiles whole steps
        self.fuses_layers = True  # False where a large layer, too, must record every op
        self.backward_passes = 0  # so far, from which `jit` tells a training step from a forward pass
        self.watches: tuple[Any, ...] = ()  # the calls that `graph.guards` is watching, outermost first


mode = Mode()


@contextmanager
def set_mode(**settings: object) -> Iterator[None]:
    """Change fields of `mode` for a block."""
    before = {name: getattr(mode, name) for name in settings}
    vars(mode).update(settings)
    try:
        yield
    finally:
        vars(mode).update(before)


def no_grad() -> "_GeneratorContextManager[None]":
    """Compute without recording a graph, in this thread: `with no_grad(): ...` or `@no_grad()`."""
    return set_mode(grad_enabled=False)


def runtime_check(condition: Operand) -> bool:
    """Whether a check on the user's data is true everywhere. A trace puts it off until there are numbers."""
    if mode.trace is not None and isinstance(condition, TracerBase):
        mode.trace.add_check(condition)
        return True
    return bool(condition.all())


def assume_false(condition: Operand) -> bool:
    """Whether a rare condition, such as a NaN in a gradient, may be taken as false.

    A trace cannot know, so it says yes and records a check. If that ever fails, the function is traced again
    with `nan_safe`, and then the answer is no.
    """
    if mode.trace is not None and isinstance(condition, TracerBase):
        return mode.trace.assume_false(condition)
    return not condition
