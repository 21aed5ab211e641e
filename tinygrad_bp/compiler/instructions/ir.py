"""Write LLVM IR as text: functions, counted loops, and vectors that have Python's operators.

A vector has `lanes` elements of one `lane_type`, in LLVM's terms: "float", "double", "i32", "i64", or "i1"
for a boolean. Text is several times quicker to make than `llvmlite.ir` objects.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from ...autograd.base.types import DType

BYTES = {"float": 4, "double": 8, "i32": 4, "i64": 8}
FLOAT_TYPES = {"float": "f32", "double": "f64"}  # with their names in intrinsics
SAME_WIDTH = {"float": "i32", "double": "i64", "i32": "float", "i64": "double"}
UNLIKELY = '!{!"branch_weights", i32 1, i32 2000}'

Int: TypeAlias = "int | Vec"  # an integer that is known now, or only at run time


def type_of(lane_type: str, lanes: int) -> str:
    return lane_type if lanes == 1 else f"<{lanes} x {lane_type}>"


def lane_type_of(dtype: DType) -> str:
    """How a dtype is stored. Integers are doubles, exact up to 2⁵³, so one set of instructions serves all."""
    return "float" if dtype in (np.float32, np.bool_) else "double"


class IRFunction:
    """The body of one function, as it is being written.

    An instruction that is asked for twice is written once. That is safe because every earlier result is still
    defined: loops run at least once, and `where_rare` forgets what its branch computed.
    """

    def __init__(self, declarations: set[str]) -> None:
        self.declarations = declarations  # of the module
        self.lines = ["entry:"]
        self.block = "entry"  # the current basic block
        self.known: dict[tuple[str, object], str] = {}  # (instruction, key) -> the name of its result

    def emit(self, instruction: str, key: object = None) -> str:
        """The name of an instruction's result. `key` tells apart loads that may see different memory."""
        name = self.known.get((instruction, key))
        if name is None:
            name = self.known[instruction, key] = f"%v{len(self.lines)}"
            self.lines.append(f"{name} = {instruction}")
        return name

    def vec(self, instruction: str, lane_type: str, lanes: int = 1, key: object = None) -> Vec:
        return Vec(self, self.emit(instruction, key), lane_type, lanes)

    def constant(self, number: float, lane_type: str, lanes: int = 1) -> Vec:
        if lane_type in FLOAT_TYPES:
            rounded = np.float32(number) if lane_type == "float" else number
            text = "0x" + struct.pack(">d", rounded).hex().upper()  # LLVM spells both types as a double.
        else:
            text = str(int(bool(number) if lane_type == "i1" else number))
        return Vec(self, text if lanes == 1 else f"splat ({lane_type} {text})", lane_type, lanes)

    def ramp(self, lanes: int, step: int, lane_type: str) -> Vec:
        """The vector 0, step, 2·step, ..."""
        return Vec(self, f"<{', '.join(f'{lane_type} {i * step}' for i in range(lanes))}>", lane_type, lanes)

    def pointer(self, base: str, offset: Int) -> str:
        """`base` moved by `offset` bytes."""
        return self.emit(f"getelementptr i8, ptr {base}, i64 {getattr(offset, 'name', offset)}")

    def in_arena(self, offset: Int) -> str:
        """A pointer into the memory that every function gets as its first argument."""
        return self.pointer("%arena", offset)

    def load(self, pointer: str, lane_type: str, lanes: int = 1, array: object = None) -> Vec:
        """Read memory. If `array` says whose elements lie there, an earlier load or store is reused."""
        instruction = f"load {type_of(lane_type, lanes)}, ptr {pointer}, align {BYTES[lane_type]}"
        return self.vec(instruction, lane_type, lanes, key=array or object())

    def load_strided(self, pointer: str, stride: int, lane_type: str, lanes: int, array: object) -> Vec:
        offsets = self.ramp(lanes, stride, "i64")
        pointers = self.vec(f"getelementptr i8, ptr {pointer}, {offsets}", "ptr", lanes)
        alignment, mask = self.constant(BYTES[lane_type], "i32"), self.constant(1, "i1", lanes)
        arguments = [pointers, alignment, mask, self.constant(0, lane_type, lanes)]
        gather = f"llvm.masked.gather.v{lanes}{FLOAT_TYPES[lane_type]}.v{lanes}p0"
        return self.call(gather, arguments, lane_type, lanes, array)

    def store(self, value: Vec, pointer: str, array: object = None, add: bool = False) -> None:
        """Write memory or, with `add`, add to it. `array` is as for `load`."""
        place = f"ptr {pointer}, align {BYTES[value.lane_type]}"
        if add:
            value += self.load(pointer, value.lane_type, value.lanes)
        else:
            self.known[f"load {value.type}, {place}", array] = value.name
        self.lines.append(f"store {value}, {place}")

    def clear(self, pointer: str, size: int) -> None:
        self.declarations.add("declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)")
        self.lines.append(f"call void @llvm.memset.p0.i64(ptr {pointer}, i8 0, i64 {size}, i1 false)")

    def memcpy(self, to: str, source: str, size: int) -> None:
        self.declarations.add("declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)")
        self.lines.append(f"call void @llvm.memcpy.p0.p0.i64(ptr {to}, ptr {source}, i64 {size}, i1 false)")

    def call(self, name: str, arguments: list[Vec], lane_type: str, lanes: int, key: object = None) -> Vec:
        result = type_of(lane_type, lanes)
        self.declarations.add(f"declare {result} @{name}({', '.join(a.type for a in arguments)})")
        return self.vec(f"call {result} @{name}({', '.join(map(str, arguments))})", lane_type, lanes, key)

    def loop(self, count: Int, carried: list[Vec] | None = None) -> Iterator[Int]:
        """Write a loop: `for i in fn.loop(n): ...`. Python runs the body once, to write its instructions.

        To pass values from one iteration to the next, and out of the loop, the body replaces the items of
        the list `carried`. A count that is a Vec must be at least 1.
        """
        if not isinstance(count, Vec) and count <= 1:
            yield from range(count)
            return
        carried = carried or []
        label, before = f"loop{len(self.lines)}", self.block
        self.lines += [f"br label %{label}", f"{label}:"]
        self.block, head = label, len(self.lines)
        initial = [self.constant(0, "i64"), *carried]
        phis = [Vec(self, f"%{label}.{i}", v.lane_type, v.lanes) for i, v in enumerate(initial)]
        self.lines += [""] * len(phis)  # to be filled in, when the next iteration's values have names
        counter, carried[:] = phis[0], phis[1:]
        yield counter
        counter += 1
        for i, (phi, first, following) in enumerate(zip(phis, initial, [counter, *carried])):
            sources = f"[{first.name}, %{before}], [{following.name}, %{self.block}]"
            self.lines[head + i] = f"{phi.name} = phi {phi.type} {sources}"
        self.lines += [f"br {counter < count}, label %{label}, label %{label}.end", f"{label}.end:"]
        self.block = f"{label}.end"

    def return_if(self, condition: Vec) -> None:
        label = f"exit{len(self.lines)}"
        self.lines += [f"br {condition}, label %{label}, label %{label}.end", f"{label}:", "ret void"]
        self.lines.append(f"{label}.end:")
        self.block = f"{label}.end"

    def where_rare(self, rare: Vec, slow_path: Callable[[], Vec], usual: Vec) -> Vec:
        """`where(rare, slow_path(), usual)`, with a branch round the slow path if no lane needs it."""
        bits = self.vec(f"bitcast {rare} to i{rare.lanes}", f"i{rare.lanes}")
        label, before, known = f"rare{len(self.lines)}", self.block, dict(self.known)
        self.lines += [f"br {bits != 0}, label %{label}, label %{label}.end, !prof {UNLIKELY}", f"{label}:"]
        self.block = label
        corrected = where(rare, slow_path(), usual)
        self.lines += [f"br label %{label}.end", f"{label}.end:"]
        phi = f"phi {usual.type} [{usual.name}, %{before}], [{corrected.name}, %{self.block}]"
        self.block, self.known = f"{label}.end", known
        return self.vec(phi, usual.lane_type, usual.lanes)


def _arithmetic(for_floats: str, for_integers: str, reflected: bool = False) -> Callable[..., Vec]:
    def method(self: Vec, other: Vec | float) -> Vec:
        a, b = (self.like(other), self) if reflected else (self, self.like(other))
        instruction = for_floats if self.lane_type in FLOAT_TYPES else for_integers
        lane_type = "i1" if "cmp" in instruction else self.lane_type
        return self.fn.vec(f"{instruction} {a}, {b.name}", lane_type, self.lanes)

    return method


class Vec:
    """A scalar or a vector in a register. Arithmetic on it writes instructions."""

    __slots__ = ("fn", "lane_type", "lanes", "name", "type")

    def __init__(self, fn: IRFunction, name: str, lane_type: str, lanes: int) -> None:
        self.fn, self.name, self.lane_type, self.lanes = fn, name, lane_type, lanes
        self.type = type_of(lane_type, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Vec | float) -> Vec:
        """A plain number as a constant of this type. A Vec is left as it is."""
        return other if isinstance(other, Vec) else self.fn.constant(other, self.lane_type, self.lanes)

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
        return self.fn.vec(f"fneg {self}", self.lane_type, self.lanes)

    def __abs__(self) -> Vec:
        return self.intrinsic("fabs")

    def intrinsic(self, name: str, *others: Vec | float) -> Vec:
        prefix = "" if self.lanes == 1 else f"v{self.lanes}"
        name = f"llvm.{name}.{prefix}{FLOAT_TYPES[self.lane_type]}"
        return self.fn.call(name, [self, *map(self.like, others)], self.lane_type, self.lanes)

    def muladd(self, factor: Vec | float, addend: Vec | float) -> Vec:
        """`self * factor + addend`, in one instruction where the processor has it."""
        return self.intrinsic("fmuladd", factor, addend)

    def to(self, lane_type: str) -> Vec:
        """The same number as another type."""
        if lane_type == self.lane_type:
            return self
        if lane_type == "i1":
            return self != 0
        if self.lane_type == "i1":
            return where(self, self.fn.constant(1, lane_type, self.lanes), 0)
        if self.lane_type in FLOAT_TYPES:
            return self._cast({"double": "fpext", "float": "fptrunc"}.get(lane_type, "fptosi"), lane_type)
        return self._cast("sitofp" if lane_type in FLOAT_TYPES else "trunc", lane_type)

    def bitcast(self) -> Vec:
        """A float's bits as an integer, or the reverse."""
        return self._cast("bitcast", SAME_WIDTH[self.lane_type])

    def _cast(self, instruction: str, lane_type: str) -> Vec:
        return self.fn.vec(f"{instruction} {self} to {type_of(lane_type, self.lanes)}", lane_type, self.lanes)

    def splat(self, lanes: int) -> Vec:
        """A scalar in every lane."""
        if lanes == self.lanes:
            return self
        first = Vec(self.fn, "poison", self.lane_type, lanes).with_lane(0, self)
        return first._shuffled([0] * lanes)

    def lane(self, i: int) -> Vec:
        return self if self.lanes == 1 else self.fn.vec(f"extractelement {self}, i32 {i}", self.lane_type)

    def with_lane(self, i: int, scalar: Vec) -> Vec:
        if self.lanes == 1:
            return scalar
        return self.fn.vec(f"insertelement {self}, {scalar}, i32 {i}", self.lane_type, self.lanes)

    def halves(self) -> tuple[Vec, Vec]:
        if self.lanes == 2:
            return self.lane(0), self.lane(1)
        return self._shuffled(range(self.lanes // 2)), self._shuffled(range(self.lanes // 2, self.lanes))

    def interleaved(self, other: Vec) -> tuple[Vec, Vec]:
        order = [i + offset for i in range(self.lanes) for offset in (0, self.lanes)]
        low, high = order[: self.lanes], order[self.lanes :]
        return self._shuffled(low, other.name), self._shuffled(high, other.name)

    def _shuffled(self, order: Sequence[int], other: str = "poison") -> Vec:
        mask = f"<{len(order)} x i32> <{', '.join(f'i32 {i}' for i in order)}>"
        return self.fn.vec(f"shufflevector {self}, {self.type} {other}, {mask}", self.lane_type, len(order))


def where(condition: Vec, a: Vec | float, b: Vec | float) -> Vec:
    """`a` in the lanes where the condition is true, else `b`. One of them may be a plain number."""
    typed = a if isinstance(a, Vec) else b
    assert isinstance(typed, Vec)
    return typed.fn.vec(f"select {condition}, {typed.like(a)}, {typed.like(b)}", typed.lane_type, typed.lanes)
