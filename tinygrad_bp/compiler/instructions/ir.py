"""Writing LLVM's assembly language: functions, counted loops, and vectors with Python's operators.

Text is several times quicker to make than `llvmlite.ir` objects, and compile time is part of every run.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

BYTES = {"float": 4, "double": 8, "i32": 4, "i64": 8}
FLOAT_KINDS = {"float": "f32", "double": "f64"}
SAME_WIDTH = {"float": "i32", "double": "i64", "i32": "float", "i64": "double"}
UNLIKELY = '!{!"branch_weights", i32 1, i32 2000}'


def type_of(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


class Function:
    """One function's body. Its loops run at least once and `patched` keeps to itself, so any earlier result
    is still at hand, and an instruction that is asked for twice is written once."""

    def __init__(self, declarations: set[str]) -> None:
        self.declarations = declarations
        self.lines = ["entry:"]
        self.block = "entry"
        self.known: dict[Any, str] = {}

    def emit(self, instruction: str, key: Any = None) -> str:
        """The name of an instruction's result. `key` tells apart loads that may see different memory."""
        name = self.known.get((instruction, key))
        if name is None:
            name = self.known[instruction, key] = f"%v{len(self.lines)}"
            self.lines.append(f"{name} = {instruction}")
        return name

    def vec(self, instruction: str, kind: str, lanes: int = 1, key: Any = None) -> Vec:
        return Vec(self, self.emit(instruction, key), kind, lanes)

    def constant(self, number: Any, kind: str, lanes: int = 1) -> Vec:
        if kind in FLOAT_KINDS:
            text = "0x" + struct.pack(">d", np.float32(number) if kind == "float" else number).hex().upper()
        else:
            text = str(int(bool(number) if kind == "i1" else number))
        return Vec(self, text if lanes == 1 else f"splat ({kind} {text})", kind, lanes)

    def ramp(self, lanes: int, step: int, kind: str) -> Vec:
        return Vec(self, f"<{', '.join(f'{kind} {i * step}' for i in range(lanes))}>", kind, lanes)

    def pointer(self, base: str, offset: Any) -> str:
        """`base` moved by `offset` bytes, a number or a Vec."""
        return self.emit(f"getelementptr i8, ptr {base}, i64 {getattr(offset, 'name', offset)}")

    def load(self, pointer: str, kind: str, lanes: int = 1, key: Any = None) -> Vec:
        return self.vec(f"load {type_of(kind, lanes)}, ptr {pointer}, align {BYTES[kind]}", kind, lanes, key)

    def load_strided(self, pointer: str, stride: int, kind: str, lanes: int, key: Any) -> Vec:
        pointers = self.emit(f"getelementptr i8, ptr {pointer}, {self.ramp(lanes, stride, 'i64')}")
        arguments = [
            Vec(self, pointers, "ptr", lanes),
            self.constant(BYTES[kind], "i32"),
            self.constant(1, "i1", lanes),
            self.constant(0, kind, lanes),
        ]
        return self.call(
            f"llvm.masked.gather.v{lanes}{FLOAT_KINDS[kind]}.v{lanes}p0", arguments, kind, lanes, key
        )

    def store(self, value: Vec, pointer: str, key: Any = None) -> None:
        """Write `value`. A later load from the same place with the same `key` just reuses it."""
        place = f"ptr {pointer}, align {BYTES[value.kind]}"
        self.lines.append(f"store {value}, {place}")
        self.known[f"load {value.type}, {place}", key] = value.name

    def clear(self, pointer: str, size: int) -> None:
        self.declarations.add("declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)")
        self.lines.append(f"call void @llvm.memset.p0.i64(ptr {pointer}, i8 0, i64 {size}, i1 false)")

    def call(self, name: str, arguments: Sequence[Vec], kind: str, lanes: int, key: Any = None) -> Vec:
        result = type_of(kind, lanes)
        self.declarations.add(f"declare {result} @{name}({', '.join(a.type for a in arguments)})")
        return self.vec(f"call {result} @{name}({', '.join(map(str, arguments))})", kind, lanes, key)

    def loop(self, count: Any, body: Callable[..., Any], carried: Sequence[Vec] = ()) -> Sequence[Vec]:
        """`for i in range(count): carried = body(i, carried)`. A single pass gets the plain number 0.

        A count that is a Vec must be at least 1.
        """
        if not isinstance(count, Vec) and count <= 1:
            return body(0, carried) if count else carried
        label, before = f"loop{len(self.lines)}", self.block
        self.lines += [f"br label %{label}", f"{label}:"]
        self.block, head = label, len(self.lines)
        starts = [self.constant(0, "i64"), *carried]
        current = [Vec(self, f"%{label}.{i}", v.kind, v.lanes) for i, v in enumerate(starts)]
        self.lines += [""] * len(starts)
        carried = body(current[0], current[1:]) or ()
        following = [current[0] + 1, *carried]
        for i, (v, start, then) in enumerate(zip(current, starts, following)):
            self.lines[head + i] = (
                f"{v.name} = phi {v.type} [{start.name}, %{before}], [{then.name}, %{self.block}]"
            )
        self.lines += [f"br {following[0] < count}, label %{label}, label %{label}.end", f"{label}.end:"]
        self.block = f"{label}.end"
        return carried

    def patched(self, usual: Vec, rare: Vec, instead: Callable[[], Vec]) -> Vec:
        """`where(rare, instead(), usual)`, which runs `instead` only if some lane needs it."""
        bits = self.vec(f"bitcast {rare} to i{rare.lanes}", f"i{rare.lanes}")
        label, before, known = f"rare{len(self.lines)}", self.block, dict(self.known)
        self.lines += [f"br {bits != 0}, label %{label}, label %{label}.end, !prof {UNLIKELY}", f"{label}:"]
        self.block = label
        mended = where(rare, instead(), usual)
        self.lines += [f"br label %{label}.end", f"{label}.end:"]
        phi = f"phi {usual.type} [{usual.name}, %{before}], [{mended.name}, %{self.block}]"
        self.block, self.known = f"{label}.end", known
        return self.vec(phi, usual.kind, usual.lanes)


def _arithmetic(for_floats: str, for_integers: str, reflected: bool = False) -> Callable[[Vec, Any], Vec]:
    def method(self: Vec, other: Any) -> Vec:
        a, b = (self.like(other), self) if reflected else (self, self.like(other))
        instruction = for_floats if self.kind in FLOAT_KINDS else for_integers
        return self.fn.vec(
            f"{instruction} {a}, {b.name}", "i1" if "cmp" in instruction else self.kind, self.lanes
        )

    return method


class Vec:
    """A scalar or a vector in a register. Arithmetic on it writes instructions."""

    __slots__ = ("fn", "kind", "lanes", "name", "type")

    def __init__(self, fn: Function, name: str, kind: str, lanes: int) -> None:
        self.fn, self.name, self.kind, self.lanes, self.type = fn, name, kind, lanes, type_of(kind, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Any) -> Vec:
        return other if isinstance(other, Vec) else self.fn.constant(other, self.kind, self.lanes)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __floordiv__ = _arithmetic("", "sdiv")
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", reflected=True)
    __and__, __or__ = _arithmetic("", "and"), _arithmetic("", "or")
    __xor__ = _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __lt__, __le__ = _arithmetic("fcmp olt", "icmp slt"), _arithmetic("fcmp ole", "icmp sle")
    __gt__, __ge__ = _arithmetic("fcmp ogt", "icmp sgt"), _arithmetic("fcmp oge", "icmp sge")
    __eq__ = _arithmetic("fcmp oeq", "icmp eq")  # type: ignore[assignment]
    __ne__ = _arithmetic("fcmp une", "icmp ne")  # type: ignore[assignment]

    def __neg__(self) -> Vec:
        return self.fn.vec(f"fneg {self}", self.kind, self.lanes)

    def __abs__(self) -> Vec:
        return self.intrinsic("fabs")

    def intrinsic(self, name: str, *others: Any) -> Vec:
        suffix = ("" if self.lanes == 1 else f"v{self.lanes}") + FLOAT_KINDS[self.kind]
        return self.fn.call(f"llvm.{name}.{suffix}", [self, *map(self.like, others)], self.kind, self.lanes)

    def times_plus(self, factor: Any, addend: Any) -> Vec:
        """`self * factor + addend`, in one instruction where the processor has it."""
        return self.intrinsic("fmuladd", factor, addend)

    def to(self, kind: str) -> Vec:
        """The same number as another kind."""
        if kind == self.kind:
            return self
        if kind == "i1":
            return self != 0
        if self.kind == "i1":
            return where(self, self.fn.constant(1, kind, self.lanes), 0)
        if self.kind in FLOAT_KINDS:
            return self._cast({"double": "fpext", "float": "fptrunc"}.get(kind, "fptosi"), kind)
        return self._cast("sitofp" if kind in FLOAT_KINDS else "trunc", kind)

    def reinterpreted(self) -> Vec:
        """A float's bits as an integer, or the reverse."""
        return self._cast("bitcast", SAME_WIDTH[self.kind])

    def _cast(self, instruction: str, kind: str) -> Vec:
        return self.fn.vec(f"{instruction} {self} to {type_of(kind, self.lanes)}", kind, self.lanes)

    def spread(self, lanes: int) -> Vec:
        """A scalar in every lane."""
        if lanes == self.lanes:
            return self
        first = Vec(self.fn, "poison", self.kind, lanes).with_lane(0, self)
        return first._shuffled([0] * lanes)

    def lane(self, i: int) -> Vec:
        return self if self.lanes == 1 else self.fn.vec(f"extractelement {self}, i32 {i}", self.kind)

    def with_lane(self, i: int, scalar: Vec) -> Vec:
        if self.lanes == 1:
            return scalar
        return self.fn.vec(f"insertelement {self}, {scalar}, i32 {i}", self.kind, self.lanes)

    def halves(self) -> tuple[Vec, Vec]:
        if self.lanes == 2:
            return self.lane(0), self.lane(1)
        return self._shuffled(range(self.lanes // 2)), self._shuffled(range(self.lanes // 2, self.lanes))

    def interleaved(self, other: Vec) -> tuple[Vec, Vec]:
        order = [i + offset for i in range(self.lanes) for offset in (0, self.lanes)]
        return self._shuffled(order[: self.lanes], other.name), self._shuffled(
            order[self.lanes :], other.name
        )

    def _shuffled(self, order: Sequence[int], other: str = "poison") -> Vec:
        mask = f"<{len(order)} x i32> <{', '.join(f'i32 {i}' for i in order)}>"
        return self.fn.vec(f"shufflevector {self}, {self.type} {other}, {mask}", self.kind, len(order))


def where(condition: Any, a: Any, b: Any) -> Vec:
    """`a` in the lanes where the condition holds, else `b`. One of them may be a plain number."""
    model = a if isinstance(a, Vec) else b
    return model.fn.vec(f"select {condition}, {model.like(a)}, {model.like(b)}", model.kind, model.lanes)
