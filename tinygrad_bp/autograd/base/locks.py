"""A lock that survives a fork. Each one lasts as long as the process, so make them at module level."""

import functools
import os
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class ForkSafeLock:
    """Use it as `with lock.current:`. A forked child gets a new one, since it lacks the holder's thread.

    With `fork_waits`, a fork first waits for the holder, so that the child inherits no half-done work.
    """

    def __init__(self, fork_waits: bool = False) -> None:
        self._renew()
        if not hasattr(os, "register_at_fork"):  # Windows
            return
        os.register_at_fork(after_in_child=self._renew)
        if fork_waits:
            os.register_at_fork(
                before=lambda: self.current.acquire(), after_in_parent=lambda: self.current.release()
            )

    def holding(self, function: Callable[P, R]) -> Callable[P, R]:
        """A decorator: the function runs with the lock held."""

        @functools.wraps(function)
        def locked(*args: P.args, **kwargs: P.kwargs) -> R:
            with self.current:
                return function(*args, **kwargs)

        return locked

    def _renew(self) -> None:
        self.current = threading.RLock()
