"""Running one call under a profiling hook, to see which code it runs and what it does besides its result."""

import dis
import functools
import gc
import linecache
import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

from ...autograd.mode import mode, switched
from ...autograd.observer import line_of
from .objects import USER, is_random, package_of, position
from .state import Guards

T = TypeVar("T")

STANDARD_LIBRARY = (os.path.dirname(os.__file__) + os.sep, "<frozen ")
REFLECTION = {"getattr", "setattr", "hasattr", "delattr", "vars", "dir", "__dict__", "__getattribute__"}
DRAWS = "draws random numbers"
# What the functions that are written in C reach outside, by their module or their own name.
OUTSIDE = {
    **dict.fromkeys(["time", "now", "utcnow", "today"], "reads the clock"),
    **dict.fromkeys(["urandom", "seed"], DRAWS),
    **dict.fromkeys(["open", "input", "fromfile", "tofile", "_sqlite3", "_socket"], "reads or writes a file"),
    **dict.fromkeys(["posix", "nt", "_posixsubprocess", "select"], "calls the operating system"),
    **dict.fromkeys(["start_new_thread", "start_joinable_thread", "_queue"], "uses another thread"),
}


class Watch:
    """One call of a function that starts from the `roots`, and what it was seen to do, in words."""

    def __init__(self, *roots: Any) -> None:
        self.guards = Guards(*roots)
        self.effects: list[str] = []  # Compiled code would not repeat these,
        self.output = ""  # nor a print, which may be a mere help with debugging.
        self.unseen = ""  # what it did out of the hook's sight, such as an import
        self.users_code: list[CodeType] = []
        self._recorded: dict[tuple[int, int], CodeType] = {}
        self._our_code: set[int] = set()  # One look at that is enough.
        self._skipping: tuple[FrameType, set[str]] | None = None  # until this frame has such an event

    def run(self, function: Callable[[], T]) -> T:
        watches, ours, was_collecting = (*mode.watches, self), self._our_code, gc.isenabled()
        profiler: Any = sys.getprofile()

        def hook(frame: FrameType, event: str, argument: Any) -> None:
            if id(frame.f_code) not in ours:
                for watch in watches:
                    watch._see(frame, event, argument)

        with switched(watches=watches, jit_disabled=True):
            gc.disable()  # A collection would run finalisers, which are not the function's doing.
            sys.setprofile(hook)
            try:
                result = function() if self._is_seeing() else _at_a_debuggers_prompt(function)
            finally:  # cProfile's own hook is written in C, and only it can put that back.
                profiler.enable() if hasattr(profiler, "enable") else sys.setprofile(profiler)
                if was_collecting:
                    gc.enable()
        for item, name, then in self.guards.positions:
            if position(item) != then:
                self.effects.append(self.on(name, DRAWS if is_random(item) else f"advances `{name}`"))
        self.effects += [self.on(name, f"changes `{name}`") for name in self.guards.changes()]
        return result

    def _is_seeing(self) -> bool:
        return bool(self._our_code)  # This very call is one for the hook to see.

    def on(self, name: str, what: str) -> str:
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
        elif package := package_of(frame.f_globals.get("__name__")):
            self._our_code.add(id(code))
            self.guards.add_code(code, package, [code.co_name, *code.co_names, *_texts(code)])
        elif event in ("call", "c_call") and (user := _user_behind(frame)):
            place = user.f_code.co_filename, user.f_lineno
            if _is_output(frame, function):
                self.output = _at("prints or logs", *place)
                self._skipping = frame, {"return"} if event == "call" else {"c_return", "c_exception"}
            elif code.co_name == "_find_and_load":
                self.unseen, self._skipping = _at("imports a module", *place), (frame, {"return"})
            elif event == "call":
                self._see_code(frame, is_users=frame is user)
            else:
                self._see_builtin(function, place)

    def _see_code(self, frame: FrameType, is_users: bool) -> None:
        code, space = frame.f_code, frame.f_globals
        if (id(code), id(space)) not in self._recorded:
            self._recorded[id(code), id(space)] = code
            self.users_code += [code] if is_users else []
            global_names, attribute_names, imports = _named_by(code)
            self.guards.add_code(code, USER, attribute_names)
            if not str(space.get("__name__")).startswith("numpy."):  # Like ours, they bear on no result.
                self.guards.add_globals(space, global_names, map(sys.modules.get, imports))
        if not REFLECTION.isdisjoint(code.co_names):
            self.guards.open([*frame.f_locals.values(), *map(space.get, code.co_names)])

    def _see_builtin(self, function: Any, place: tuple[str, int]) -> None:
        owner = function.__self__ if isinstance(function.__self__, type) else type(function.__self__)
        name, module = function.__name__, function.__module__ or owner.__module__
        if what := OUTSIDE.get(name) or OUTSIDE.get(module):
            self.effects.append(_at(what, *place))
        elif module.partition(".")[0] not in (*sys.stdlib_module_names, "numpy", "scipy", "pandas"):
            self.unseen = _at(f"calls {module}.{name}, whose compiled code cannot be watched,", *place)


def note_effect(what: str) -> None:
    """Declare an effect of our own code, whose globals are not watched."""
    for watch in mode.watches:
        watch.effects.append(_at(what, *line_of(mode.observer.origin())))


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
    text = linecache.getline(file, line or 0).strip()
    return f"{what} at {file}:{line} ({text})" if text else f"{what} at {file}:{line}"


def _user_behind(frame: Any) -> FrameType | None:
    """The user's frame for which this one runs; None if it is NumPy or Python's library, working for us."""
    while frame:
        module = str(frame.f_globals.get("__name__"))
        top = module.partition(".")[0]
        is_standard = top in sys.stdlib_module_names and frame.f_code.co_filename.startswith(STANDARD_LIBRARY)
        if not (is_standard or top == "numpy" or top.startswith("namedtuple_")):
            return None if package_of(module) else frame
        frame = frame.f_back
    return None


def _is_output(frame: FrameType, builtin: Any) -> bool:
    streams = sys.stdout, sys.stderr
    if builtin is not None:
        return builtin.__name__ in ("print", "warn", "breakpoint") or any(
            builtin.__self__ is x for x in streams
        )
    if frame.f_code.co_name in ("write", "flush"):  # A notebook's streams are written in Python.
        return any(frame.f_locals.get("self") is stream for stream in streams)
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("logging", "_log")


def _texts(code: CodeType) -> list[str]:
    return [part for x in code.co_consts if type(x) is str for part in x.split(".") if part.isidentifier()]


@functools.lru_cache(4096)
def _named_by(code: CodeType) -> tuple[set[str], set[str], set[str]]:
    """The globals that some code uses, the attributes, and the modules that it imports."""
    steps = list(dis.get_instructions(code))

    def operands(*endings: str) -> set[str]:
        return {step.argval for step in steps if step.opname.endswith(endings)}

    attributes = {code.co_name, *_texts(code), *operands("_ATTR", "_METHOD", "_FROM")}
    names, imports = operands("_GLOBAL", "_NAME"), operands("IMPORT_NAME")
    imports |= {name.partition(".")[0] for name in imports}
    return names | attributes if "globals" in names else names, attributes, imports
