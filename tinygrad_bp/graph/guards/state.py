"""Guards: a record of the Python state that some code names, to tell later whether any of it has changed.

Attributes and globals are followed only by the names that the code uses; containers are followed whole.
A Value's array is not guarded: it is an input of a traced graph, and is checked when it is loaded.
"""

import contextvars
import gc
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ...autograd import Value
from ...autograd.internals.storage import Aliased, assign, snapshot_of, stored_data
from ..tracer import Tracer
from . import objects
from .objects import CONTAINERS, SCALARS, USER, author_of, contents, is_same

MISSING = object()
_is_trained = operator.attrgetter("requires_grad")
# An object, the variable that leads to it, and whether it is open: in reach of code that computes the names
# of attributes, as by getattr, and so may read any.
Reached = tuple[Any, str, bool]


@dataclass(eq=False)
class Namespace:
    """The attributes of an object, a class or a module."""

    now: dict[str, Any]
    unnamed: dict[str, Any]  # what it held when it was reached, until some code names it
    named: dict[str, Any] = field(default_factory=dict)
    readers: set[str] = field(default_factory=set)  # whose names count: our `nn` reads only Modules, say
    global_names: set[str] = field(default_factory=set)
    is_open: bool = False
    is_class: bool = False


class Guards:
    """Starts from some objects, and grows as it is told of the code that is about to run."""

    def __init__(self, *roots: Any) -> None:
        self.values: dict[Value, Any] = {}  # with what each kept when it was reached, and its numbers
        self._was_trained: dict[Value, bool] = {}
        self.positions: list[tuple[Any, str, Any]] = []  # of random generators, files and iterators
        self.nbytes, self.has_tracers = 0, False
        self._namespaces: dict[int, Namespace] = {}
        self._unsearched: set[Namespace] = set()
        self._instances: list[Any] = []
        self._holders: list[tuple[Any, str, tuple[Any, ...]]] = []  # containers, cells and slots
        self._checks: dict[Callable[[], bool], str] = {}  # each says whether some memory is unchanged
        self._names: dict[str, set[str]] = defaultdict(set)  # by the author whose code uses them
        self._called: dict[str, set[str]] = defaultdict(set)  # those that it uses only for calls
        self._seen: dict[int, Reached] = {}
        self._ran: set[int] = set()
        self._uncalled: dict[int, list[FunctionType]] = defaultdict(list)  # by their code
        self._walk([(root, "an argument", False) for root in roots])

    def add_code(self, code: CodeType, author: str, names: Iterable[str], called: Iterable[str]) -> None:
        """Follow the attributes that this code names, and the closures of the functions that have it."""
        self._ran.add(id(code))
        self._add_names(self._names, author, names)
        self._add_names(self._called, author, [code.co_name, *called])
        self._walk([x for function in self._uncalled.pop(id(code), ()) for x in self._closure(function)])

    def add_globals(self, space: dict[str, Any], names: Iterable[str], imported: Iterable[Any]) -> None:
        self._namespace(space).global_names.update(names)
        self._walk([(module, "a module", False) for module in imported])

    def add_value(self, value: Value) -> None:
        if value not in self.values:
            self.values[value] = stored_data(value), snapshot_of(stored_data(value))
            self._was_trained[value] = value.requires_grad

    def has_reached(self, item: Any) -> bool:
        return id(item) in self._seen

    def open(self, items: Iterable[Any]) -> None:
        """Follow every attribute of those items that were there before the call, and of all inside them."""
        self._walk([(x, self._seen[id(x)][1], True) for x in items if self.has_reached(x)])

    def _add_names(self, known: dict[str, set[str]], author: str, names: Iterable[str]) -> None:
        if not known[author].issuperset(names):
            known[author].update(names)
            self._unsearched.update(x for x in self._namespaces.values() if author in x.readers)

    def _namespace(self, attributes: dict[str, Any], *readers: str) -> Namespace:
        if id(attributes) not in self._namespaces:
            self._namespaces[id(attributes)] = Namespace(attributes, attributes.copy())
        space = self._namespaces[id(attributes)]
        space.readers.update(readers)
        self._unsearched.add(space)
        return space

    def _named_among(self, space: Namespace, items: dict[str, Any]) -> set[str]:
        names = set(items) if space.is_open else items.keys() & space.global_names
        for author in space.readers:
            names |= items.keys() & self._names[author]
            # `optimizer.step()` does not read a counter that is called `step`.
            names |= {x for x in items.keys() & self._called[author] if type(items[x]) not in SCALARS}
            if author == "nn" and "vars" in self._names[author]:  # as in model.parameters()
                names |= {name for name in items if objects.is_part_of_a_model(items[name], set())}
        return names

    def _walk(self, waiting: list[Reached]) -> None:
        while waiting or self._unsearched:
            if not waiting:
                space = self._unsearched.pop()
                for name in self._named_among(space, space.unnamed):
                    space.named[name] = space.unnamed.pop(name)
                    waiting.append((space.named[name], name, space.is_open and not space.is_class))
                continue
            item, _, is_open = reached = waiting.pop()
            before = self._seen.get(id(item))
            if type(item) is str:
                self._add_names(self._names, USER, item.split("."))  # It may be passed to getattr.
            elif not objects.is_stateless(item) and (before is None or (is_open and not before[2])):
                self._seen[id(item)] = reached
                waiting += self._inside(*reached, is_new=before is None)

    def _closure(self, function: FunctionType) -> list[Reached]:
        name, cells = function.__name__, zip(function.__closure__ or (), function.__code__.co_freevars)
        self._holders.append((function, name, contents(function)))
        defaults = [(function.__defaults__, name), (function.__kwdefaults__, name)]
        return [(item, variable, False) for item, variable in [*cells, *defaults]]

    def _inside(self, item: Any, name: str, is_open: bool, is_new: bool) -> list[Reached]:
        """Record one object, and return those that it leads to."""
        kind = type(item)  # An object may claim another `__class__`.
        self.has_tracers |= type(stored_data(item) if issubclass(kind, Value) else item) is Tracer
        if issubclass(kind, ModuleType):
            self._namespace(vars(item), USER)
            return []
        if author_of(kind.__module__) in ("graph", "compiler"):  # a tracer, or a compiled function
            return [(getattr(item, "__wrapped__", None), name, is_open)]
        if objects.has_position(item):
            self.positions.append((item, name, objects.position(item)))
            return []
        classes = list((item if issubclass(kind, type) else kind).__mro__)
        found, attributes = list(classes), objects.attributes(item)
        if attributes is not None:
            space = self._namespace(attributes, USER, *(author_of(base.__module__) for base in classes[:-1]))
            space.is_open, space.is_class = space.is_open or is_open, issubclass(kind, type)
            found += () if space.is_class else space.named.values()
        if kind is FunctionType and id(item.__code__) in self._ran:
            return self._closure(item)
        if kind is FunctionType:
            self._uncalled[id(item.__code__)].append(item)
        elif not issubclass(kind, type):
            found += (held := objects.held_by(item, attributes))
            if is_new and kind not in (tuple, MethodType):
                self._record(item, name, held, has_attributes=attributes is not None)
        return [(x, name, is_open) for x in found]

    def _record(self, item: Any, name: str, held: list[Any], has_attributes: bool) -> None:
        if has_attributes:
            self._instances.append(item)
        if isinstance(item, Value):
            self.add_value(item)
        elif isinstance(item, contextvars.ContextVar):
            self._checks[lambda: item.get(None) is held[0]] = name
        elif (memory := objects.memory(item)) is not None:
            self._checks[objects.memory_check(item)] = name
            self.nbytes += memory.nbytes
        elif held or not has_attributes or isinstance(item, CONTAINERS):
            self._holders.append((item, name, contents(item)))

    @contextmanager
    def values_put_back(self) -> Iterator[None]:
        """For calls that only test a function, and so must not count towards a layer's running averages."""
        try:
            yield
        finally:
            for value, (kept, numbers) in self.values.items():
                assign(value, kept)
                if type(kept) is Aliased:
                    kept.array[...] = numbers

    def rebound(self) -> list[tuple[dict[str, Any], str]]:
        """The attributes and globals that have been set to something else."""
        found = []
        for space in self._namespaces.values():
            now = space.now.copy()  # Another thread may be adding to it.
            for name in sorted(self._named_among(space, now) | space.named.keys(), key=str):
                if not is_same(space.named.get(name, MISSING), now.get(name, MISSING)):
                    found.append((space.now, name))
        return found

    def changes(self) -> list[str]:
        """The variables whose contents differ now from what was recorded."""
        names = [name for _, name in self.rebound()]
        names += [name for holder, name, then in self._holders if not is_same(then, contents(holder))]
        if any(value.requires_grad != then for value, then in self._was_trained.items()):
            names.append("requires_grad")
        return names + [name for is_unchanged, name in self._checks.items() if not is_unchanged()]

    def finish(self) -> "Guards":
        """Lay the record out in flat lists, since `hold` runs before every compiled call."""
        spaces = self._namespaces.values()
        self._dicts = [space.now for space in spaces for _ in space.named]
        self._keys = [name for space in spaces for name in space.named]
        self._referrers = [holder for holder, _, _ in self._holders]
        self._sized = [x.now for x in spaces] + [x for x in self._referrers if isinstance(x, CONTAINERS)]
        self._keyed = [x for x in self._referrers if isinstance(x, dict)]
        self._first_kinds, self._then = self._kinds(), self._references()
        self._lengths, self.values = list(map(len, self._sized)), dict.fromkeys(self.values)
        for space in spaces:
            space.unnamed.clear()  # Keep nothing alive that is not guarded.
        return self

    def hold(self) -> bool:
        now, lengths = self._references(), list(map(len, self._sized))
        if (
            lengths == self._lengths
            and len(now) == len(self._then)
            and all(map(operator.is_, now, self._then))
        ):
            return all(map(operator.call, self._checks))
        if self.changes() or not is_same(self._first_kinds, self._kinds()):
            return False
        self._then, self._lengths = now, lengths  # It was a name that no code uses, or an equal number.
        return True

    def _references(self) -> list[Any]:
        found = gc.get_referents(*self._referrers)
        found += map(dict.get, self._dicts, self._keys)
        found += chain.from_iterable(self._keyed)  # The garbage collector passes over keys that are text.
        found += self._kinds()
        return found

    def _kinds(self) -> tuple[Any, ...]:
        return *map(type, self._instances), *map(vars, self._instances), *map(_is_trained, self.values)
