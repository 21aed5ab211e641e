"""Write one kernel as LLVM IR: its loops, the vector arithmetic inside them, and its loads and stores."""

import itertools
import math
from collections.abc import Callable, Iterator

from ...autograd import Op, array_ops
from ...functions.products import contract
from ...functions.windows import fold
from ..instructions import elementwise
from ..instructions.ir import BYTES, Int, IRFunction, Vec, lane_type_of, where
from ..planning.buffers import Arena, Buffer, Buffers
from ..planning.fusion import Expr, Kernel
from ..planning.views import writes_view
from ..primitives import REDUCTIONS, is_literal

MAX_FLOAT32_SUM = 8192  # Longer sums run in float64, or they would drift from NumPy's.
MAX_FLOAT32_COUNT = 2**24  # A sum of booleans is exact up to here.
BLOCK = 256  # iterations of a long sum, whose operands then stay in the cache from one tile to the next
Point = dict[int, int]  # a position in a tile: loop -> its offset in elements

# For each reduction: the value that it starts from, and how it combines two values.
REDUCERS: dict[Op | None, tuple[float, Callable[[Vec, Vec], Vec]]] = {
    array_ops.sum: (0.0, Vec.__add__),
    array_ops.matmul: (0.0, Vec.__add__),
    contract: (0.0, Vec.__add__),
    array_ops.max: (-math.inf, elementwise.maximum),
    array_ops.min: (math.inf, elementwise.minimum),
}


class KernelWriter:
    def __init__(self, fn: IRFunction, kernel: Kernel, buffers: Buffers, arena: Arena) -> None:
        self.fn, self.kernel, self.buffers, self.arena = fn, kernel, buffers, arena
        self.output_lanes = kernel.lanes if kernel.vector_loop in kernel.output_loops else 1
        self.spans = [kernel.span(loop) for loop in range(len(kernel.sizes))]
        self.trip_counts = [kernel.trip_count(loop) for loop in range(len(kernel.sizes))]
        self.starts: dict[Buffer, str] = {}  # pointers to the buffers, where those come at run time
        self.counters: dict[int, Int] = {}  # of the loops that are open
        self.partial_loops: dict[int, tuple[Int, Int]] = {}  # loop -> its first iteration, and how many
        self.depth = math.prod(self.trip_counts[loop] for loop in kernel.reduction_loops)
        self.block: Int = 0
        self.blocks = 1
        if kernel.sums_in_blocks:
            self.blocks = min(math.ceil(self.depth / BLOCK), self.trip_counts[self._reduction_order()[0]])
        # An update in place starts with the rows that were read last, which are still in the cache.
        in_place = any(buffers[x] is buffers[kernel.node] for x in kernel.sources)
        self.backwards = in_place and kernel.reduction is None
        self.windows_overlap = False
        if kernel.node.op is fold:
            stride = kernel.node.options["stride"]
            self.windows_overlap = any(step < n for step, n in zip(stride, kernel.shape[-len(stride) :]))

    def write(self) -> None:
        for block in self.fn.loop(self.blocks):
            self.block = block
            if self.blocks > 1:
                self.restrict(self._reduction_order()[0], block, self.blocks)
            for _ in self._loops(self._output_order()):
                if self.kernel.transposes:
                    self._write_transpose()
                else:
                    self._write_tile()

    def restrict(self, loop: int, part: Int, parts: int) -> None:
        """Split a loop into equal parts, and run only one."""
        first, end = (i * self.trip_counts[loop] // parts for i in (part, part + 1))
        self.partial_loops[loop] = first, end - first

    def _output_order(self) -> list[int]:
        """The output loops, outermost first."""
        kernel, vector_loop = self.kernel, self.kernel.vector_loop
        if kernel.reduction is None:  # row by row
            return sorted(kernel.output_loops, key=lambda loop: loop == vector_loop)
        if kernel.reduction.node.op is not contract:  # a strip of columns at a time, which stays in the cache
            return sorted(kernel.output_loops, key=lambda loop: loop != vector_loop)
        # Loops that read the same part of the larger operand go innermost, while that is in the cache.
        # Next comes the vector loop, whose neighbouring vectors lie in the same cache lines.
        larger = max(kernel.reduction.arguments, key=lambda expr: math.prod(expr.node.shape))
        return sorted(kernel.output_loops, key=lambda loop: (loop not in larger.loops, loop == vector_loop))

    def _reduction_order(self) -> list[int]:
        """The reduction's loops, with those that take the shortest steps through memory innermost."""
        steps = dict.fromkeys(self.kernel.reduction_loops, 0)
        for load in self.kernel.loads:
            for index, stride in zip(load.access, self.buffers[load.node].strides):
                for loop, step in index.terms:
                    if loop in steps:
                        steps[loop] += step * stride
        return sorted(steps, key=lambda loop: (loop == self.kernel.vector_loop, -steps[loop]))

    def _loops(self, loops: list[int], carried: list[Vec] | None = None) -> Iterator[None]:
        """Like `IRFunction.loop`, for a nest of the kernel's loops. Their counters are in `self.counters`."""
        if not loops:
            yield
            return
        loop, *inner = loops
        first, count = self.partial_loops.get(loop, (None, self.trip_counts[loop]))
        for counter in self.fn.loop(count, carried):
            if first is not None:
                counter += first
            if self.backwards and loop != self.kernel.vector_loop:
                counter = self.trip_counts[loop] - 1 - counter
            self.counters[loop] = counter
            yield from self._loops(inner, carried)

    def _write_tile(self) -> None:
        """The body of the output loops: compute each point of the tile, and store it."""
        kernel = self.kernel
        offsets = [range(0, self.spans[loop], self.spans[loop] // n) for loop, n in kernel.tile.items()]
        points = [dict(zip(kernel.tile, offset)) for offset in itertools.product(*offsets)]
        known: list[dict[Expr, Vec]] = [{} for _ in points]
        if kernel.reduction:
            known = [{kernel.reduction: total} for total in self._reduce(kernel.reduction, points)]
        values = [self._evaluate(kernel.root, point, found) for point, found in zip(points, known)]
        for value, point in zip(values, points):
            value, pointer = value.to(self.buffers[kernel.node].lane_type), self._pointer(kernel.root, point)
            if isinstance(self.block, Vec):  # Later blocks add to the result.
                value += where(self.block > 0, self.fn.load(pointer, value.lane_type, value.lanes), 0)
            self.fn.store(value, pointer, kernel.node, add=self.windows_overlap)

    def _write_transpose(self) -> None:
        """Transpose a square: interleaving its halves log₂(side) times turns rows into columns."""
        kernel, side = self.kernel, self.kernel.lanes
        assert kernel.vector_loop is not None
        (source,), (tiled_loop,) = kernel.loads, kernel.tile
        pointers = [self._pointer(source, {kernel.vector_loop: i}) for i in range(side)]
        rows = [self.fn.load(p, self.buffers[source.node].lane_type, side, source.node) for p in pointers]
        for _ in range(side.bit_length() - 1):
            rows = [row for a, b in zip(rows, rows[side // 2 :]) for row in a.interleaved(b)]
        for i, row in enumerate(rows):
            self.fn.store(row, self._pointer(kernel.root, {tiled_loop: i}), kernel.node)

    def _reduce(self, expr: Expr, points: list[Point]) -> list[Vec]:
        """Write the reduction's loops, with an accumulator for each point. Returns their results."""
        kernel, lane_type = self.kernel, lane_type_of(expr.node.dtype)
        start, combine = REDUCERS[expr.node.op]
        limit = MAX_FLOAT32_COUNT if all(x.node.dtype == bool for x in expr.arguments) else MAX_FLOAT32_SUM
        is_long = self.depth / self.blocks > limit
        totals = [self.fn.constant(start, "double" if is_long else lane_type, kernel.lanes)] * len(points)
        for _ in self._loops(self._reduction_order(), carried=totals):
            updated = [self._accumulate(expr, total, point, {}) for total, point in zip(totals, points)]
            mask = self._lanes_in_bounds()
            if mask is not None:
                updated = [where(mask, new, old) for new, old in zip(updated, totals)]
            totals[:] = updated
        results = []
        for total in totals:
            while total.lanes > self.output_lanes:
                total = combine(*total.halves())
            results.append(total.to("i1" if expr.node.dtype == bool else lane_type))
        return results

    def _lanes_in_bounds(self) -> Vec | None:
        """When a reduction's own loop is vectorised, the lanes that are not padding. None if all count."""
        loop, lanes = self.kernel.vector_loop, self.kernel.lanes
        if loop is None or loop in self.kernel.output_loops or self.kernel.sizes[loop] % lanes == 0:
            return None
        left = self.fn.constant(self.kernel.sizes[loop], "i64") - self.counters[loop] * lanes
        return self.fn.ramp(lanes, 1, "i32") < left.to("i32").splat(lanes)

    def _accumulate(self, expr: Expr, total: Vec, point: Point, known: dict[Expr, Vec]) -> Vec:
        """A reduction's running total, with one more element in it."""
        operands = [self._evaluate(x, point, known).to(total.lane_type) for x in expr.arguments]
        if len(operands) == 2:
            return operands[0].muladd(operands[1], total)
        _, combine = REDUCERS[expr.node.op]
        return combine(total, operands[0])

    def _evaluate(self, expr: Expr, point: Point, known: dict[Expr, Vec]) -> Vec:
        if expr not in known:
            node, lane_type = expr.node, lane_type_of(expr.node.dtype)
            lanes = self.kernel.lanes if expr.in_reduction else self.output_lanes
            if is_literal(node):
                known[expr] = self.fn.constant(node.data.item(), lane_type, lanes)
            elif not expr.arguments:
                known[expr] = self._load(expr, point, lanes)
            elif writes_view(node):
                known[expr] = self._evaluate(expr.arguments[0], point, known)
            elif node.op in REDUCTIONS:  # over a single element
                start, _ = REDUCERS[node.op]
                known[expr] = self._accumulate(expr, self.fn.constant(start, lane_type, lanes), point, known)
            else:
                known[expr] = elementwise.lower(
                    node, [self._evaluate(x, point, known) for x in expr.arguments]
                )
        return known[expr]

    def _load(self, expr: Expr, point: Point, lanes: int) -> Vec:
        buffer, pointer = self.buffers[expr.node], self._pointer(expr, point)
        axis = expr.axis_along(self.kernel.vector_loop)
        if axis is None:
            return self.fn.load(pointer, buffer.lane_type, 1, expr.node).splat(lanes)
        stride = buffer.strides[axis] * expr.step_along(self.kernel.vector_loop)
        if stride == BYTES[buffer.lane_type] or lanes == 1:
            return self.fn.load(pointer, buffer.lane_type, lanes, expr.node)
        return self.fn.load_strided(pointer, stride, buffer.lane_type, lanes, expr.node)

    def _pointer(self, expr: Expr, point: Point) -> str:
        buffer = self.buffers[expr.node]
        pointer, fixed = (self.starts[buffer], 0) if self.starts else ("%arena", buffer.offset)
        furthest = buffer.offset
        varying = []
        for index, stride in zip(expr.access, buffer.strides):
            fixed += index.start * stride
            furthest += index.start * stride
            for loop, step in index.terms:
                fixed += point.get(loop, 0) * step * stride
                furthest += (self.trip_counts[loop] * self.spans[loop] - 1) * step * stride
                if self.trip_counts[loop] > 1:
                    varying.append((loop, self.counters[loop] * (self.spans[loop] * step * stride)))
        self.arena.furthest_read = max(self.arena.furthest_read, furthest + BYTES[buffer.lane_type])
        # The output loops' offsets come first, so that LLVM can hoist their sum out of the reduction.
        for _, offset in sorted(varying, key=lambda item: item[0] in self.kernel.reduction_loops):
            pointer = self.fn.pointer(pointer, offset)
        return self.fn.pointer(pointer, fixed)
