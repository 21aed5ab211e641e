"""Running one call under a profiling hook, to see which code it runs and what it does besides its result."""

import dis
import functools
import gc
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...autograd import Value
from ...autograd.base.call_sites import call_site, format_line, line_of
from ...autograd.base.mode import mode, set_mode
from .objects import LIBRARY, NUMERICAL, USER, author_of, is_ours, is_random, position
from .state import Guards

T = TypeVar("T")

STANDARD_LIBRARY = (os.path.dirname(os.__file__) + os.sep, "<frozen ")
REFLECTION = {"getattr", "setattr", "hasattr", "delattr", "vars", "dir", "__dict__", "__getattribute__"}
DRAWS = "draws random numbers"
# What the functions that are written in C reach outside, by their module or their own name.
OUTSIDE = {
    **dict.fromkeys(["time", "now", "utcnow", "today"], "reads the clock"),
    **dict.fromkeys(["urandom", "seed"], DRAWS),
    **dict.fromkeys(["open", "input", "fromfile", "tofile", "sqlite3", "socket"], "reads or writes a file"),
    **dict.fromkeys(["posix", "nt", "posixsubprocess", "select"], "calls the operating system"),
    **dict.fromkeys(["start_new_thread", "start_joinable_thread", "queue"], "uses another thread"),
}
# The modules whose C functions change nothing, or only what the guards can see.
HARMLESS = {*NUMERICAL, "builtins", "math", "cmath", "operator", "itertools", "functools", "collections"}
HARMLESS |= {"abc", "array", "bisect", "contextvars", "heapq", "io", "random", "re", "sre", "sys", "thread"}
HARMLESS |= {"datetime", "struct", "types", "typing", "warnings", "weakref"}


@contextmanager
def gc_paused() -> Iterator[None]:
    """No garbage collection for a block."""
    if not gc.isenabled():  # Another thread may be about to switch it back on, so leave it alone.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Watch:
    """One call of a function that starts from the `roots`, and what it was seen to do, in words."""

    def __init__(self, *roots: Any) -> None:
        self.guards = Guards(*roots)
        self.effects: list[str] = []  # Compiled code would not repeat these,
        self.output = ""  # nor a print, which may be a mere help with debugging.
        self.unseen = ""  # what it did out of the hook's sight, such as an import
        self.users_code: list[CodeType] = []
        self._recorded: dict[tuple[int, int, bool], CodeType] = {}
        self._our_code: set[int] = set()  # One look at that is enough.
        self._skipping: tuple[FrameType, set[str]] | None = None  # until this frame has such an event

    def run(self, function: Callable[[], T]) -> T:
        watches, ours = (*mode.watches, self), self._our_code
        profiler: Any = sys.getprofile()

        def hook(frame: FrameType, event: str, argument: Any) -> None:
            if id(frame.f_code) not in ours:
                for watch in watches:
                    watch._see(frame, event, argument)

        # A collection would run finalisers, which are not the function's doing.
        with set_mode(watches=watches, jit_disabled=True), gc_paused():
            sys.setprofile(hook)
            try:
                result = function() if self._is_seeing() else _at_a_debuggers_prompt(function)
            finally:
                if hasattr(profiler, "enable"):  # cProfile's hook is written in C, and only it can set that.
                    profiler.enable()
                else:
                    sys.setprofile(profiler)
        for item, name, then in self.guards.positions:
            if position(item) != then:
                self.effects.append(self.at_line_of(name, DRAWS if is_random(item) else f"advances `{name}`"))
        self.effects += [self.at_line_of(name, f"changes `{name}`") for name in self.guards.changes()]
        return result

    def _is_seeing(self) -> bool:
        return bool(self._our_code)  # This very call is one for the hook to see.

    def at_line_of(self, name: str, what: str) -> str:
        """`what`, with the user's line that sets this variable, or else the last one that names it."""
        uses = [
            (step.opname.startswith("STORE"), code.co_filename, step.positions and step.positions.lineno)
            for code in self.users_code
            for step in dis.get_instructions(code)
            if type(step.argval) is str and step.argval == name
        ]
        return _at(what, *max(reversed(uses), key=lambda use: use[0])[1:]) if uses else what

    def _see(self, frame: FrameType, event: str, function: Any) -> None:
        code = frame.f_code
        if self._skipping:
            if frame is self._skipping[0] and event in self._skipping[1]:
                self._skipping = None
        elif is_ours(module := frame.f_globals.get("__name__")):
            self._our_code.add(id(code))
            self.guards.add_code(code, author_of(module), [*code.co_names, *_texts(code)], ())
        elif event in ("call", "c_call") and (user := _user_behind(frame, self.guards)):
            place = user.f_code.co_filename, user.f_lineno
            if _is_output(frame, function):
                self.output = _at("prints or logs", *place)
                self._skipping = frame, {"return"} if event == "call" else {"c_return", "c_exception"}
            elif code.co_name == "_find_and_load":
                self.unseen, self._skipping = _at("imports a module", *place), (frame, {"return"})
            elif event == "call":
                self._see_code(frame, user)
            else:
                self._see_builtin(function, place)

    def _see_code(self, frame: FrameType, user: FrameType) -> None:
        code, space = frame.f_code, frame.f_globals
        names = _named_by(code)
        # Python's library has state that the user may read, as `os.getenv` does. NumPy's is its generator.
        reads_globals = user in (frame, frame.f_back) and not str(space.get("__name__")).startswith(NUMERICAL)
        if (id(code), id(space), reads_globals) not in self._recorded:
            self._recorded[id(code), id(space), reads_globals] = code
            self.users_code += [code] if frame is user else []
            self.guards.add_code(code, USER if frame is user else LIBRARY, names.attributes, names.methods)
            if reads_globals or frame is user:
                self.guards.add_globals(space, names.globals, map(sys.modules.get, names.imports))
            elif "random" in names.attributes:
                self.guards.add_globals(vars(np.random), ["rand"], ())
        if names.are_computed:
            named = map(space.get, names.globals) if frame is user else ()
            self.guards.open([*frame.f_locals.values(), *named])

    def _see_builtin(self, function: Any, place: tuple[str, int]) -> None:
        kind = function.__self__ if isinstance(function.__self__, type) else type(function.__self__)
        owner = next((base for base in kind.__mro__ if function.__name__ in vars(base)), kind)
        name, module = function.__name__, function.__module__ or owner.__module__
        top = module.partition(".")[0].lstrip("_")
        if what := OUTSIDE.get(name) or OUTSIDE.get(top):
            self.effects.append(_at(what, *place))
        elif top not in HARMLESS:
            self.unseen = _at(f"calls {module}.{name}, whose compiled code cannot be watched,", *place)


def note_effect(what: str) -> None:
    """Declare an effect of our own code, whose globals are not watched."""
    for watch in mode.watches:
        watch.effects.append(_at(what, *line_of(call_site())))


def note_value(value: Value) -> None:
    """Declare a Value that our own code is about to use, and that no variable of the user's leads to."""
    for watch in mode.watches:
        watch.guards.add_value(value)


def _at_a_debuggers_prompt(function: Callable[[], T]) -> T:
    """There Python calls no hooks unless it is told to. The debugger's own must not start again."""
    debugger = sys.gettrace()
    sys.settrace(None)

    def hooked() -> T:
        sys.setprofile(sys.getprofile())  # Python 3.11 needs this to notice.
        return function()

    try:
        return sys.call_tracing(hooked, ())
    finally:
        sys.settrace(debugger)


def _at(what: str, file: str, line: Any) -> str:
    where, text = format_line(file, line), linecache.getline(file, line or 0).strip()
    return f"{what} at {where} ({text})" if text else f"{what} at {where}"


def _user_behind(frame: Any, guards: Guards) -> FrameType | None:
    """The user's frame for which this one runs; None if it is a library that is working for us.

    A method of one of the user's objects, such as a DataFrame, reads their data even when it is we who call.
    """
    reads_users_data = False
    while frame:
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        has_standard_name = module.partition(".")[0] in sys.stdlib_module_names  # as a user's `code.py` has
        if author_of(module) == USER or (has_standard_name and not file.startswith(STANDARD_LIBRARY)):
            return frame
        if is_ours(module) and not reads_users_data:
            return None
        reads_users_data |= guards.has_reached(frame.f_locals.get("self"))
        frame = frame.f_back
    return None


def _is_output(frame: FrameType, builtin: Any) -> bool:
    streams, code = (sys.stdout, sys.stderr), frame.f_code
    if builtin is not None:
        is_method_of_a_stream = any(builtin.__self__ is x for x in streams)
        return is_method_of_a_stream or builtin.__name__ in ("print", "warn", "breakpoint")
    if code.co_name in ("write", "flush"):  # A notebook's streams are written in Python.
        return any(getattr(getattr(x, code.co_name, None), "__code__", None) is code for x in streams)
    return (frame.f_globals.get("__name__"), code.co_name) == ("logging", "_log")


def _texts(code: CodeType) -> list[str]:
    """The attributes that a code's strings may name, as in `attrgetter("a.b")` or `"{0.b}".format(a)`."""
    texts = [x for x in code.co_consts if type(x) is str]
    return [name for text in texts for name in re.findall(r"(?:^|\.)(\w+)(?=$|[.}!:])", text)]


class Names(NamedTuple):
    globals: set[str]
    attributes: set[str]
    methods: set[str]
    imports: set[str]
    are_computed: bool  # as by getattr or a `match`, so that any attribute may be read


@functools.lru_cache(4096)
def _named_by(code: CodeType) -> Names:
    computed = not REFLECTION.isdisjoint(code.co_names)
    names = Names(set(), set(_texts(code)), set(), set(), computed)
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_METHOD" or (step.opname == "LOAD_ATTR" and "NULL|self" in step.argrepr):
            names.methods.add(step.argval)
        elif step.opname.endswith(("_ATTR", "_FROM")):
            names.attributes.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            names.imports.update([step.argval, step.argval.partition(".")[0]])
        elif step.opname.endswith(("_GLOBAL", "_NAME")):
            names.globals.add(step.argval)
        computed |= step.opname == "MATCH_CLASS"
    if "globals" in names.globals:
        names.globals.update(names.attributes)
    return names._replace(are_computed=computed)
