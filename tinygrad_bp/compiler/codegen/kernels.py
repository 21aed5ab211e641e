"""Write one kernel's loops."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ...autograd import array_ops
from ...functions.products import contract
from ...functions.windows import fold
from ...graph.nodes import Node
from ..instructions import elementwise
from ..instructions.ir import BYTES, Function, Vec, where
from ..planning.buffers import Buffer
from ..planning.fusion import REDUCTIONS, Kernel, Term, is_number
from ..planning.plan import Plan
from ..planning.schedule import lane_axis, lane_step
from ..planning.views import SPREADING

LONG_SUM = 8192  # float32 sums longer than this run in float64, or they would drift from NumPy's
Point = dict[int, int]  # one of a tile's side-by-side passes, as each loop's offset in elements

FOLDS: dict[Any, tuple[float, Callable[[Vec, Vec], Vec]]] = {
    array_ops.sum: (0.0, Vec.__add__),
    array_ops.matmul: (0.0, Vec.__add__),
    contract: (0.0, Vec.__add__),
    array_ops.max: (-math.inf, elementwise.maximum),
    array_ops.min: (math.inf, elementwise.minimum),
}


class KernelWriter:
    def __init__(self, fn: Function, kernel: Kernel, plan: Plan, buffers: dict[Node, Buffer]) -> None:
        self.fn, self.kernel, self.plan, self.buffers = fn, kernel, plan, buffers
        self.lanes = kernel.lanes
        self.outer_lanes = self.lanes if kernel.lane_loop in kernel.outer_loops else 1
        # Each loop's elements per pass, its number of passes, and its counter while it is open.
        self.spans = [kernel.span(loop) for loop in range(len(kernel.sizes))]
        self.passes = [kernel.passes(loop) for loop in range(len(kernel.sizes))]
        self.stretches: dict[int, tuple[Any, Any]] = {}  # the first pass and the count, if not all
        self.counters: dict[int, Any] = {}
        # An update in place starts with the rows that were read last, which are still in the cache.
        in_place = any(buffers[x] is buffers[kernel.node] for x in kernel.sources)
        self.backwards = in_place and kernel.reduction is None
        stride = kernel.node.options["stride"] if kernel.node.op is fold else ()
        self.adds = any(
            step < size for step, size in zip(stride[::-1], kernel.shape[::-1])
        )  # where windows overlap

    def clear(self) -> None:
        """A spreading kernel may not write every element, or may add to it."""
        if self.kernel.node.op in SPREADING:
            result = self.buffers[self.kernel.node]
            self.fn.clear(self.fn.pointer("%arena", result.offset), result.layout[1])

    def write_part(self, loop: int, part: Vec, parts: int) -> None:
        """Only one of some equal parts of a loop."""
        first, end = (i * self.passes[loop] // parts for i in (part, part + 1))
        self.stretches[loop] = first, end - first
        self.write()

    def write(self) -> None:
        kernel = self.kernel
        # A product finishes one strip of columns at a time, which stays in the cache. Others go row by row.
        loops = sorted(
            kernel.outer_loops, key=lambda i: (i == kernel.lane_loop) == (kernel.reduction is None)
        )
        if kernel.reduction and kernel.reduction.node.op is contract:
            # Loops that read the same part of the larger operand go innermost, while that is in the cache.
            # Next come the lanes, whose vectors share cache lines.
            larger = max(kernel.reduction.arguments or (), key=lambda term: math.prod(term.node.shape))
            loops.sort(key=lambda loop: (loop not in larger.loops, loop == kernel.lane_loop))
        self._nest(loops, self._block if kernel.transposes else self._tile, ())

    def _nest(self, loops: list[int], body: Callable[..., Any], carried: Sequence[Vec]) -> Sequence[Vec]:
        if not loops:
            return body(carried)

        first, count = self.stretches.get(loops[0], (None, self.passes[loops[0]]))

        def one_pass(counter: Any, carried: Sequence[Vec]) -> Sequence[Vec]:
            counter = counter if first is None else counter + first
            backwards = self.backwards and loops[0] != self.kernel.lane_loop
            self.counters[loops[0]] = self.passes[loops[0]] - 1 - counter if backwards else counter
            return self._nest(loops[1:], body, carried)

        return self.fn.loop(count, one_pass, carried)

    def _tile(self, _: Sequence[Vec]) -> None:
        kernel, result = self.kernel, self.kernel.terms[0]
        offsets = [range(0, self.spans[loop], self.spans[loop] // n) for loop, n in kernel.tile.items()]
        points = [dict(zip(kernel.tile, offset)) for offset in itertools.product(*offsets)]
        known: list[dict[Term, Vec]] = [{} for _ in points]
        if kernel.reduction:
            known = [{kernel.reduction: total} for total in self._reduce(kernel.reduction, points)]
        values = [self._value(result, point, found) for point, found in zip(points, known)]
        for value, point in zip(values, points):
            value, pointer = value.to(self.buffers[kernel.node].kind), self._pointer(result, point)
            if self.adds:
                self.fn.store(
                    value + self.fn.load(pointer, value.kind, value.lanes, object()), pointer, object()
                )
            else:
                self.fn.store(value, pointer, kernel.node)

    def _block(self, _: Sequence[Vec]) -> None:
        """Transpose a square: interleaving its halves log₂(side) times turns rows into columns."""
        kernel, side = self.kernel, self.lanes
        (result, source), (across,) = kernel.terms, kernel.tile
        pointers = [self._pointer(source, {kernel.lane_loop or 0: i}) for i in range(side)]
        rows = [
            self.fn.load(pointer, self.buffers[source.node].kind, side, source.node) for pointer in pointers
        ]
        for _round in range(side.bit_length() - 1):
            rows = [row for a, b in zip(rows, rows[side // 2 :]) for row in a.interleaved(b)]
        for i, row in enumerate(rows):
            self.fn.store(row, self._pointer(result, {across: i}), kernel.node)

    def _reduce(self, term: Term, points: list[Point]) -> list[Vec]:
        kernel, kind = self.kernel, elementwise.kind_of(term.node.dtype)
        start, combine = FOLDS[term.node.op]
        counts = all(x.node.dtype == bool for x in term.arguments or ())
        long = math.prod(self.passes[loop] for loop in kernel.inner_loops) > (2**24 if counts else LONG_SUM)
        starts = [self.fn.constant(start, "double" if long else kind, self.lanes)] * len(points)

        def take_in(totals: Sequence[Vec]) -> list[Vec]:
            updated = [self._folded(term, total, point, {}) for total, point in zip(totals, points)]
            real = self._real_lanes()
            return updated if real is None else [where(real, new, old) for new, old in zip(updated, totals)]

        results = []
        for total in self._nest(self._inner_order(), take_in, starts):
            while total.lanes > self.outer_lanes:
                total = combine(*total.halves())
            results.append(total.to("i1" if term.node.dtype == bool else kind))
        return results

    def _inner_order(self) -> list[int]:
        """The reduction's loops, with those that take the shortest steps through memory innermost."""
        steps = dict.fromkeys(self.kernel.inner_loops, 0)
        for term in self.kernel.loads:
            for index, stride in zip(term.access, self.buffers[term.node].layout[0]):
                for loop, step in index.moves:
                    if loop in steps:
                        steps[loop] += step * stride
        return sorted(steps, key=lambda loop: (loop == self.kernel.lane_loop, -steps[loop]))

    def _real_lanes(self) -> Vec | None:
        """When a reduction runs along the lanes, those that are not padding. None if all are real."""
        loop = self.kernel.lane_loop
        if loop is None or loop in self.kernel.outer_loops or self.kernel.sizes[loop] % self.lanes == 0:
            return None
        left = self.fn.constant(self.kernel.sizes[loop], "i64") - self.counters[loop] * self.lanes
        return self.fn.ramp(self.lanes, 1, "i32") < left.to("i32").spread(self.lanes)

    def _folded(self, term: Term, total: Vec, point: Point, known: dict[Term, Vec]) -> Vec:
        """A reduction's running total, with one more element in it."""
        a, *others = (self._value(x, point, known).to(total.kind) for x in term.arguments or ())
        return a.times_plus(others[0], total) if others else FOLDS[term.node.op][1](total, a)

    def _value(self, term: Term, point: Point, known: dict[Term, Vec]) -> Vec:
        if term not in known:
            node, lanes = term.node, self.lanes if term.inner else self.outer_lanes
            kind = elementwise.kind_of(node.dtype)
            if is_number(node):
                known[term] = self.fn.constant(node.data.item(), kind, lanes)
            elif term.arguments is None:
                known[term] = self._load(term, point, lanes)
            elif node.op in SPREADING:
                known[term] = self._value(term.arguments[0], point, known)
            elif node.op in REDUCTIONS:  # over a single element
                known[term] = self._folded(
                    term, self.fn.constant(FOLDS[node.op][0], kind, lanes), point, known
                )
            else:
                known[term] = elementwise.lower(node, [self._value(x, point, known) for x in term.arguments])
        return known[term]

    def _load(self, term: Term, point: Point, lanes: int) -> Vec:
        buffer, pointer = self.buffers[term.node], self._pointer(term, point)
        axis = lane_axis(term, self.kernel.lane_loop)
        if axis is None:
            return self.fn.load(pointer, buffer.kind, 1, term.node).spread(lanes)
        stride = buffer.layout[0][axis] * lane_step(term, self.kernel.lane_loop)
        if stride == BYTES[buffer.kind] or lanes == 1:
            return self.fn.load(pointer, buffer.kind, lanes, term.node)
        return self.fn.load_strided(pointer, stride, buffer.kind, lanes, term.node)

    def _pointer(self, term: Term, point: Point) -> str:
        buffer = self.buffers[term.node]
        fixed = furthest = buffer.offset
        moving = []
        for (start, moves), stride in zip(term.access, buffer.layout[0]):
            fixed += start * stride
            furthest += start * stride
            for loop, step in moves:
                fixed += point.get(loop, 0) * step * stride
                furthest += (self.passes[loop] * self.spans[loop] - 1) * step * stride
                if self.passes[loop] > 1:
                    moving.append((loop, self.counters[loop] * (self.spans[loop] * step * stride)))
        # Whole vectors and tiles may read past their buffer, but never past the arena.
        self.plan.arena.reach = max(self.plan.arena.reach, furthest + BYTES[buffer.kind])
        base = "%arena"
        for _, offset in sorted(moving, key=lambda move: move[0] in self.kernel.inner_loops):
            base = self.fn.pointer(base, offset)
        return self.fn.pointer(base, fixed)
