"""What the current thread is doing: recording a graph or not, and under which observer."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from .observer import Observer


class TraceError(TypeError):
    """A function does something that a fixed graph cannot repeat."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        mode.observer.note_refusal(self)


class Mode(threading.local):
    def __init__(self) -> None:
        self.recording = True
        self.differentiating = False  # inside grad and its kin
        self.jit_disabled = False  # as inside `fit`, which needs the graph of every op
        self.backward_passes = 0  # so far, from which `jit` tells a training step from a forward pass
        self.observer = Observer()
        self.watches: tuple[Any, ...] = ()  # what `graph.guards` is watching, outermost first


mode = Mode()


@contextmanager
def switched(**settings: Any) -> Iterator[None]:
    """Change fields of `mode` for a block."""
    before = {name: getattr(mode, name) for name in settings}
    vars(mode).update(settings)
    try:
        yield
    finally:
        vars(mode).update(before)


def no_grad() -> AbstractContextManager[None]:
    """Compute without recording a graph, in this thread: `with no_grad(): ...` or `@no_grad()`."""
    return switched(recording=False)


def holds(condition: Any) -> bool:
    """Whether a check on the user's data is true everywhere. A trace puts it off until there are numbers."""
    return mode.observer.holds(condition)
