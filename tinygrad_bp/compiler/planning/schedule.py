"""Choose which loop of each kernel runs along the vector registers, and how many passes go side by side.

A vector load needs its axis to be contiguous, so each choice also asks for a layout of the buffers
that it reads and writes. A buffer wanted in two layouts must be copied. Costs are in vector
instructions, and need only be good enough to rank the choices.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ...functions.products import contract
from ...graph.nodes import Node
from .buffers import Buffer
from .fusion import Kernel, Term

RELAYOUT_COST = 8  # per vector
LONG_CHAIN = 20  # instructions, as in exp or tanh
LONG_SWEEP = 4096  # passes of a reduction
LATENCY = 8  # an accumulator takes this long to be ready again, so fewer accumulators are no faster


class Choice(NamedTuple):
    cost: float
    lane_loop: int
    lanes: int
    tile: dict[int, int]
    layouts: set[tuple[Buffer, int]]  # each buffer's axis that must be contiguous


def lanes_for(size: int, widest: int) -> int:
    """The vector length for a loop of this size: a short one needs no more than it can fill."""
    return min(widest, 1 << max(size - 1, 0).bit_length())


def lane_axis(term: Term, lane_loop: int | None) -> int | None:
    """The axis of a term's node that runs along the registers, or None if all lanes see one element."""
    return next((axis for axis, index in enumerate(term.access) if lane_loop in dict(index.moves)), None)


def lane_step(term: Term, lane_loop: int | None) -> int:
    """How many elements apart two lanes read."""
    return sum(step for index in term.access for loop, step in index.moves if loop == lane_loop)


def schedule(kernels: list[Kernel], buffers: dict[Node, Buffer], lanes: int, accumulators: int) -> float:
    """Set each kernel's `lane_loop` and `tile`, and each buffer's `contiguous` axis. Returns the cost."""
    options = {k: found for k in kernels if (found := _choices(k, buffers, lanes, accumulators))}
    # Improving one kernel at a time can get stuck, so start from a few places.
    starts: list[dict[Kernel, Choice]] = [
        {},
        *({k: found[i] for k, found in options.items()} for i in (0, -1)),
    ]
    cost, chosen = min((_improved(start, options, lanes) for start in starts), key=lambda outcome: outcome[0])
    for kernel, choice in chosen.items():
        kernel.lane_loop, kernel.lanes, kernel.tile = choice.lane_loop, choice.lanes, choice.tile
        kernel.cost = choice.cost
        if choice.lane_loop in kernel.outer_loops:
            buffers[kernel.node].contiguous = choice.lane_loop
    for choice in chosen.values():
        for buffer, axis in choice.layouts:
            buffer.contiguous = axis if buffer.contiguous is None else buffer.contiguous
    return cost + len(kernels)


def _improved(
    chosen: dict[Kernel, Choice], options: dict[Kernel, list[Choice]], lanes: int
) -> tuple[float, dict[Kernel, Choice]]:
    wanted: dict[Buffer, Counter[int]] = defaultdict(Counter)

    def count(choice: Choice, change: int) -> None:
        for buffer, axis in choice.layouts:
            wanted[buffer][axis] += change

    def copying(buffer: Buffer, extra: Iterable[int] = ()) -> float:
        axes = {*(+wanted[buffer]), *extra, buffer.contiguous} - {None}
        if len(axes) < 2 or 0 in buffer.shape:
            return 0
        side = min(lanes, *(buffer.shape[axis] for axis in axes if axis is not None))
        return RELAYOUT_COST * (math.prod(buffer.shape) / side + side) * (len(axes) - 1)

    for choice in chosen.values():
        count(choice, 1)
    for kernel in [*options, *reversed(options), *options]:
        if kernel in chosen:
            count(chosen[kernel], -1)
        chosen[kernel] = min(
            options[kernel],
            key=lambda c: (
                c.cost + sum(copying(buffer, [axis]) - copying(buffer) for buffer, axis in c.layouts)
            ),
        )
        count(chosen[kernel], 1)
    return sum(choice.cost for choice in chosen.values()) + sum(map(copying, list(wanted))), chosen


def _choices(kernel: Kernel, buffers: dict[Node, Buffer], lanes: int, accumulators: int) -> list[Choice]:
    result, outer = buffers[kernel.node], kernel.outer_loops
    choices = []
    for loop in [*outer[:-1], *kernel.inner_loops, *outer[-1:]]:
        if loop in kernel.exact_loops or (loop in outer and result.contiguous not in (None, loop)):
            continue
        layouts = {(buffers[term.node], lane_axis(term, loop)) for term in kernel.loads}
        layouts.add((result, loop if loop in outer else None))
        width = lanes_for(kernel.sizes[loop], lanes)
        cost, tile = _best_tile(kernel, loop, width, accumulators)
        if any(lane_step(term, loop) > 1 for term in kernel.loads):
            cost *= width  # The lanes are fetched one by one.
        cost *= 1 if outer[-1:] == [loop] else 1.02  # NumPy's own order is quicker to copy in and out.
        long_chain = kernel.reduction is None and LONG_CHAIN <= kernel.work(inner=False) < 4 * LONG_CHAIN
        if long_chain or (not outer and math.prod(kernel.sizes) > LONG_SWEEP):
            # LLVM splits a wide vector into interleaved ones, which hides the wait between instructions.
            vectors = -(-kernel.sizes[loop] // width)
            width *= math.gcd(vectors, 4)
        wanted = {(buffer, axis) for buffer, axis in layouts if axis is not None}
        choices.append(Choice(cost, loop, width, tile, wanted))
    return choices


def _best_tile(kernel: Kernel, lane_loop: int, lanes: int, accumulators: int) -> tuple[float, dict[int, int]]:
    """Side-by-side passes keep several sums going and share their loads, as a matrix product needs."""
    passes = [-(-n // lanes) if loop == lane_loop else n for loop, n in enumerate(kernel.sizes)]
    outer = kernel.outer_loops
    per_result = 1 + kernel.work(inner=False) + sum(not term.inner for term in kernel.loads)
    if kernel.reduction is None:
        return math.prod(passes) * (per_result + 1), {}
    if lane_loop not in outer:
        per_result += 3 * lanes.bit_length()  # adding up the lanes
    depth = math.prod(passes[loop] for loop in kernel.inner_loops)
    work = 1 + kernel.work(inner=True)
    loads = [term.loops for term in kernel.loads if term.inner]

    def loaded(tile: dict[int, int]) -> list[int]:
        return [math.prod(n for loop, n in tile.items() if loop in loops) for loops in loads]

    def cost(tile: dict[int, int]) -> float:
        sums, loading = math.prod(tile.values()), sum(loaded(tile))
        tiles = math.prod(-(-passes[loop] // tile.get(loop, 1)) for loop in outer)
        per_pass = max(sums * work, loading, LATENCY) + loading / 8 + 0.5
        return tiles * (depth * per_pass + sums * per_result) + sums * (work + per_result)  # code size counts

    most, exact = max(1, accumulators // work), kernel.exact_loops
    sides = {
        loop: [n for n in range(1, min(passes[loop], most) + 1) if loop not in exact or passes[loop] % n == 0]
        for loop in sorted(outer, key=lambda loop: loop == lane_loop)
    }
    # A product also holds one operand's part, and one number of the other. Spilling any halves the speed.
    registers = 16 if accumulators < 16 else 32
    if kernel.reduction.node.op is not contract:
        tiles = _tiles(dict(list(sides.items())[-2:]), most)
        best = min((t for t in tiles if math.prod(t.values()) + t.get(lane_loop, 0) < registers), key=cost)
        return cost(best), best
    # A convolution's operands share few loops, so any may be the ones to tile. Its images outgrow the cache:
    # a tile should take few vectors from them, and a long sum should read along their cache lines.
    tiles = [tile for tile in _tiles(sides, most) if sum(n > 1 for n in tile.values()) <= 3]
    best = min(
        (tile for tile in tiles if math.prod(tile.values()) + min(loaded(tile)) < registers),
        key=lambda tile: cost(tile) * (1 + tile.get(lane_loop, 1) / 50),
    )
    held = min(zip(loaded(best), map(list, loads)))[1]  # The part that is held must vary fastest.
    best = {loop: n for loop, n in sorted(best.items(), key=lambda side: side[0] in held) if n > 1}
    return cost(best) * (2 if lane_loop in outer and depth > LONG_SWEEP else 1), best


def _tiles(sides: dict[int, list[int]], most: int) -> list[dict[int, int]]:
    """Every choice of a side for each loop, whose product is at most `most`."""
    tiles: list[tuple[int, dict[int, int]]] = [(1, {})]
    for loop, lengths in sides.items():
        tiles = [(size * n, tile | {loop: n}) for size, tile in tiles for n in lengths if size * n <= most]
    return [tile for _, tile in tiles]
