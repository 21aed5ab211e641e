"""Naming Values after the user's variables, so that `h = np.tanh(u)` is drawn as "h".

It costs nothing while the graph is recorded. A Value knows the instruction that made it, and the bytecode
that follows tells where it was stored, even once the function has returned, or if it has no source file.
A Value that was returned or put in a list is looked for among the variables of the calling code.
"""

import dis
import functools
import inspect
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import islice, zip_longest
from types import CodeType

from ...autograd import Value
from ...autograd.base.call_sites import NUMPY, PACKAGE
from ...autograd.base.types import Tree

LONGEST_LIST = 1000  # Longer ones hold data, and are not searched.
STORES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")
NO_OPS = ("NOP", "EXTENDED_ARG", "KW_NAMES", "NOT_TAKEN")
READS_TOP = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SPECIAL")


def variable_names(nodes: list[Value]) -> dict[Value, str]:
    """For those of the nodes, given oldest first, that have a variable: its name."""
    held = dict(_held_by_caller())
    name_at = functools.cache(_name_at)
    instructions = functools.cache(lambda code: list(dis.get_instructions(code)))
    names = {}
    for node, following in zip_longest(nodes, nodes[1:]):
        code, offset = node.origin[:2]
        stored = None
        # One call may record many nodes, as a model does. It returns the last.
        if isinstance(code, CodeType) and not (following is not None and _same_call(node, following)):
            stored = name_at(instructions, code, offset, node.op is None)
        found = held.get(id(node), "")
        name = found if not stored or found.startswith(f"{stored}[") else stored
        if name:
            names[node] = name
    return names


def _same_call(a: Value, b: Value) -> bool:
    return a.origin[0] is b.origin[0] and a.origin[1] == b.origin[1]


def _is_public_name(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and not name.startswith("_")


def _name_at(
    instructions: Callable[[CodeType], list[dis.Instruction]], code: CodeType, offset: int, is_leaf: bool
) -> str | None:
    listed = instructions(code)
    at = bisect_right(listed, offset, key=lambda instruction: instruction.offset) - 1
    if listed[at].opname == "PRECALL":  # Python 3.11 makes some calls one instruction early.
        at += 1
    if is_leaf and not _calls_value(listed[:at], listed[at]):
        return None  # `layer = nn.Linear(2, 2)` makes leaves, but `layer` is none of them.
    name = _stored_as(listed, at + 1)
    return name if _is_public_name(name) else None


def _calls_value(before: list[dis.Instruction], call: dis.Instruction) -> bool:
    """Whether the call's source text starts with `Value` or `bp.Value`."""

    def start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
        assert instruction.positions is not None
        return instruction.positions.lineno, instruction.positions.col_offset

    return any(load.argval == "Value" and start(load) == start(call) for load in reversed(before))


def _stored_as(listed: list[dis.Instruction], start: int) -> str | None:
    """Follow the top of the stack until it is stored, as in `a, b = f(), g()`, or used up."""
    above = 0  # how many items lie on top of it
    resume = 0  # where a jump leads, as over the other branch of `a if c else b`
    unpacked = False
    for step, after in zip(listed[start:], listed[start + 1 :]):
        kind, n = step.opname, step.arg or 0
        if step.offset < resume or kind in NO_OPS or (unpacked and kind == "UNPACK_SEQUENCE"):
            continue
        if kind == "JUMP_FORWARD":
            resume = step.argval
        elif kind == "SWAP":
            above = {0: n - 1, n - 1: 0}.get(above, above)
        elif kind == "BUILD_TUPLE" and above < n and (after.opname, after.arg) == ("UNPACK_SEQUENCE", n):
            above, unpacked = n - 1 - above, True
        elif kind == "COPY" and n == above + 1:  # `a = b = ...` and `(a := ...)` store the copy.
            above = 0
        elif kind.startswith(STORES):
            targets = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            if above < kind.count("STORE"):
                return targets[above]
            above += dis.stack_effect(step.opcode, n)
        elif kind == "STORE_ATTR" and above < 2:
            return step.argval if above else None
        else:
            only_pushes = kind.startswith(("LOAD_", "PUSH_", "BUILD_")) and kind not in READS_TOP
            if not (above or only_pushes):
                return None
            above += dis.stack_effect(step.opcode, step.arg)
            lowest = 0 if kind == "STORE_ATTR" else 1  # Other instructions leave a result on top.
            if above < lowest:  # It has been used up.
                return None
    return None


def _held_by_caller() -> Iterator[tuple[int, str]]:
    """The ids of Values in the variables of the user's code, and their names. The better name comes later."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((PACKAGE, NUMPY, functools.__file__)):
        frame = frame.f_back
    call = inspect.getargvalues(frame)
    arguments = {*call.args, call.varargs, call.keywords}  # A helper's own names, such as `y`, say little.
    scopes = dict(frame.f_globals), {name: x for name, x in call.locals.items() if name not in arguments}
    variables = [pair for scope in scopes for pair in reversed(scope.items()) if _is_public_name(pair[0])]
    direct = [(x, name) for name, x in variables if issubclass(type(x), Value)]
    listed = [pair for name, x in variables for pair in islice(_items(name, x, 2), LONGEST_LIST)]
    # A weight belongs to its list, not to the loop variable that last held it. A loss is not its log's.
    ranked = [*listed, *direct, *(pair for pair in listed if pair[0].op is None)]
    return ((id(x), name) for x, name in ranked)


def _items(name: str, holder: Tree, levels: int) -> Iterator[tuple[Value, str]]:
    if levels and type(holder) in (list, tuple, dict) and len(holder) <= LONGEST_LIST:
        for key, x in list(holder.items() if type(holder) is dict else enumerate(holder)):
            if type(key) not in (int, str):
                continue
            if issubclass(type(x), Value):
                yield x, f"{name}[{key!r}]"
            elif type(x) in (list, tuple, dict):
                yield from _items(f"{name}[{key!r}]", x, levels - 1)
