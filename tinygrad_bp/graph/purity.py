"""May a function be replaced by its trace? It may if it is pure: two traces give the same graph, and
tracing changes nothing that it can reach, apart from Values."""

import contextlib
import gc
import operator
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import CellType
from typing import Any

import numpy as np

from ..autograd import no_grad
from ..autograd.storage import assign, raw
from .arguments import Impure, are_alike, varies
from .nodes import Graph
from .reach import Reach
from .surroundings import CONTAINERS, Surroundings, is_same
from .trace import trace
from .tracer import Leak

_MISSING: Any = object()
_listening = threading.RLock()  # There is one sys.stdout for all threads.


def pure_traces(
    make: Callable[[], list[Graph]], roots: Sequence[Any], name: str, strict: bool = False
) -> tuple[list[Graph], bool]:
    """The graphs that `make` traces from `roots`, or a TraceError that says why they would be false.

    Unless `strict`, side effects that do not bear on the result are allowed, and happen once. The flag says
    whether the first trace had some that the second lacked. A refusal leaves the surroundings as they were.
    """
    before = Snapshot(*roots)
    try:
        with output_held_back() if strict else contextlib.nullcontext():
            first = make()
        # Only the second trace is judged, as the first may fill caches and make what is made on first use.
        try:
            between, output, second = _again(make, roots)
            if not all(map(are_alike, first, second)) and before.changed() and not between.changed():
                first, (between, output, second) = second, _again(make, roots)  # It made a layer, say.
        except Leak as error:
            what = next(iter(before.changes()), "state")
            raise Impure(
                f"{name} updates its {what} from call to call, which a trace cannot repeat. "
                "Make it a Value beforehand (with requires_grad=False for a buffer) and set its .data."
            ) from error
        if between.has_drawn():
            raise Impure(
                f"{name} draws from a random generator, and a trace would freeze one draw. "
                "Pass the numbers as an argument, or use nn.Dropout."
            )
        if strict and (effect := "prints or logs" if output else between.effect()):
            raise Impure(f"{name} {effect}, which would stop if it were compiled.")
        if not all(map(are_alike, first, second)):
            changes = between.changes()
            raise varies(f"{name}, which changes its {changes[0]}," if changes else name)
    except BaseException:
        before.restore()
        raise
    repeated = between.changes()
    between.restore()
    before.restore(lambda now: bool(Reach(now).tracers))  # Stand-ins are of no use to anyone.
    return second, not set(before.changes()) <= set(repeated)


def _again(
    make: Callable[[], list[Graph]], roots: Sequence[Any]
) -> tuple["Snapshot", list[Any], list[Graph]]:
    snapshot = Snapshot(*roots)
    with output_held_back() as output:
        return snapshot, output, make()


def is_steady(model: Callable[[Any], Any], x: np.ndarray) -> bool:
    """Whether a model gives the same outputs at each call and sets no Value. It is left as it was."""
    with no_grad():
        try:
            with output_held_back():
                (graph,), _ = pure_traces(lambda: [trace(lambda x: [model(x)], [x])], [model], "The model")
            return not graph.assigned
        except Impure:
            return False
        except Exception:  # Code that cannot be traced is held to the same test, on real numbers.
            values = Reach(model).values
            before = [raw(value) for value in values]
            outputs = [raw(model(x)), raw(model(x))]
    changed = [pair for pair in zip(values, before) if not np.array_equal(raw(pair[0]), pair[1], True)]
    for value, numbers in changed:
        assign(value, numbers)
    return np.array_equal(outputs[0], outputs[1], equal_nan=True) and not changed


class Snapshot(Surroundings):
    """Surroundings that can also say what has changed, and put it back."""

    def __init__(self, *roots: Any) -> None:
        super().__init__(*roots)
        self.entries = [(holder, _entries(holder)) for holder in self.holders]
        self.globals = [
            (space, name, space.get(name, _MISSING)) for space, name in zip(self.spaces, self.names)
        ]
        self.positions = list(map(_position, self.generators))
        self.progress = list(map(_progress, self.iterators))

    def _differences(self) -> Iterator[tuple[Any, Any, Any, Any]]:
        """The holder, key, old content and new content of each entry that has changed."""
        for holder, then in self.entries:
            now = _entries(holder)
            for key in then | now:
                old, new = then.get(key, _MISSING), now.get(key, _MISSING)
                if not (_are_same(old, new) if key is _MISSING else is_same(old, new)):
                    yield holder, key, old, new
        for space, name, old in self.globals:
            if not is_same(old, new := space.get(name, _MISSING)):
                yield space, name, old, new

    def changes(self) -> list[str]:
        """What has changed, by name where it has one."""
        return [
            key if isinstance(key, str) else self._name_of(holder) for holder, key, *_ in self._differences()
        ]

    def effect(self) -> str | None:
        if not self.changed():
            return "advances an iterator" if list(map(_progress, self.iterators)) != self.progress else None
        return f"changes its {next(iter(self.changes()), 'arrays or settings')}"

    def _name_of(self, holder: Any) -> str:
        named = [
            *((key, x) for _, then in self.entries for key, x in then.items()),
            *(g[1:] for g in self.globals),
        ]
        nameless = "closure's variable" if type(holder) is CellType else type(holder).__name__
        return next((key for key, x in named if x is holder and isinstance(key, str)), nameless)

    def has_drawn(self) -> bool:
        return repr(list(map(_position, self.generators))) != repr(self.positions)

    def restore(self, is_unwanted: Callable[[Any], bool] = lambda now: True) -> None:
        """Undo the changes to the user's own objects and containers, and to random generators."""
        for holder, key, old, new in list(self._differences()):
            if (
                isinstance(holder, (*CONTAINERS, CellType))
                and id(holder) not in self.foreign
                and is_unwanted(new)
            ):
                _put_back(holder, key, old)
        for generator, position in zip(self.generators, self.positions) if is_unwanted(None) else ():
            if repr(_position(generator)) == repr(position):
                continue
            if isinstance(generator, random.Random):
                generator.setstate(position)
            else:
                generator.state = position


def _entries(holder: Any) -> dict[Any, Any]:
    """A dict's entries; for any other holder, all that it refers to, as one entry."""
    if isinstance(holder, dict):
        return dict.copy(holder)
    return {_MISSING: list(holder) if isinstance(holder, list | set | deque) else gc.get_referents(holder)}


def _are_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(is_same, old, new))


def _put_back(holder: Any, key: Any, old: Any) -> None:
    if isinstance(holder, dict):
        if old is _MISSING:
            del holder[key]
        else:
            holder[key] = old
    elif isinstance(holder, list | set | deque):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(old)
    elif old:
        holder.cell_contents = old[0]


def _position(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    return generator.state


def _progress(iterator: Any) -> Any:
    return operator.length_hint(iterator), repr(iterator)


class _Held:
    """A stream that keeps back what one thread writes."""

    def __init__(self, stream: Any, held: list[Any]) -> None:
        self.stream, self.held, self.thread = stream, held, threading.get_ident()

    def write(self, text: str) -> int:
        if threading.get_ident() != self.thread:
            return self.stream.write(text)
        self.held.append(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextlib.contextmanager
def output_held_back() -> Iterator[list[Any]]:
    """Collects what this thread prints, and notes what it logs."""
    import logging

    held: list[Any] = []
    with _listening:
        out, err, make_record = (
            _Held(sys.stdout, held),
            _Held(sys.stderr, held),
            logging.getLogRecordFactory(),
        )

        def noted(*args: Any, **kwargs: Any) -> Any:
            out.write("")
            return make_record(*args, **kwargs)

        logging.setLogRecordFactory(noted)
        try:
            with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
                yield held
        finally:
            logging.setLogRecordFactory(make_record)
            out.thread = err.thread = 0  # Whoever has kept one of them now writes through.
