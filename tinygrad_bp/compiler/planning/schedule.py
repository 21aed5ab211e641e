"""Scheduling: choose which loop of each kernel is vectorised, and which loops are unrolled into a tile.

A tile keeps several sums going in registers and reuses what they load, as a matrix product needs.
A vector load needs its axis to be contiguous, so each schedule also asks for a layout of the buffers
that it reads and writes. A buffer that is wanted in two layouts must be copied. Costs are in vector
instructions, and need only be good enough to rank the schedules.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ...functions.products import contract
from ...functions.windows import fold
from .buffers import Buffer, Buffers
from .fusion import Expr, Kernel

RELAYOUT_COST = 8  # per vector; four times that for a buffer that outgrows the L2 cache
STREAM_COST = 4  # per vector of an operand that outgrows the L1 cache
L1_BYTES, L2_BYTES = 2**16, 2**19
LONG_CHAIN = 20  # instructions that wait for one another, as in exp or tanh
LONG_REDUCTION = 4096  # iterations
LATENCY = 8  # An accumulator takes this long to be ready again, so fewer accumulators are no faster.

Tile = dict[int, int]  # loop -> how many times it is unrolled


class Schedule(NamedTuple):
    cost: float
    vector_loop: int
    lanes: int
    tile: Tile
    layouts: set[tuple[Buffer, int]]  # each buffer's axis that must be contiguous


def lanes_for(size: int, widest: int) -> int:
    """The vector length for a loop: the power of two that covers it, up to the widest."""
    return min(widest, 1 << max(size - 1, 0).bit_length())


def schedule(kernels: list[Kernel], buffers: Buffers, lanes: int, accumulators: int) -> float:
    """Set each kernel's `vector_loop` and `tile`, and each buffer's `contiguous` axis. Returns the cost."""
    candidates = {kernel: _candidates(kernel, buffers, lanes, accumulators) for kernel in kernels}
    candidates = {kernel: found for kernel, found in candidates.items() if found}
    # The search can get stuck, so it starts from nothing, and from vectors along samples, channels and rows.
    starts = [{kernel: found[i % len(found)] for kernel, found in candidates.items()} for i in (0, 1, -1)]
    outcomes = [_local_search(start, candidates, lanes) for start in ({}, *starts)]
    cost, chosen = min(outcomes, key=lambda outcome: outcome[0])
    for kernel, best in chosen.items():
        kernel.cost, kernel.vector_loop, kernel.lanes, kernel.tile, _ = best
        if best.vector_loop in kernel.output_loops:
            buffers[kernel.node].contiguous = kernel.root.axis_along(best.vector_loop)
    for best in chosen.values():  # Where no writer has decided a layout, the first reader does.
        for buffer, axis in best.layouts:
            if buffer.contiguous is None:
                buffer.contiguous = axis
    return cost + len(kernels)


def _local_search(
    chosen: dict[Kernel, Schedule], candidates: dict[Kernel, list[Schedule]], lanes: int
) -> tuple[float, dict[Kernel, Schedule]]:
    """Give one kernel at a time its best schedule, given the layouts that the others want."""
    votes: dict[Buffer, Counter[int]] = defaultdict(Counter)  # how many kernels want each axis contiguous

    def vote(schedule: Schedule, change: int) -> None:
        for buffer, axis in schedule.layouts:
            votes[buffer][axis] += change

    def relayout_cost(buffer: Buffer, also_wanted: Iterable[int] = ()) -> float:
        axes = {axis for axis, count in votes[buffer].items() if count}.union(also_wanted)
        if buffer.contiguous is not None:
            axes.add(buffer.contiguous)
        if len(axes) < 2 or 0 in buffer.shape:
            return 0
        side = min(lanes, *(buffer.shape[axis] for axis in axes))
        per_vector = RELAYOUT_COST * (4 if math.prod(buffer.shape) * buffer.dtype.itemsize > L2_BYTES else 1)
        return per_vector * (math.prod(buffer.shape) / side + side) * (len(axes) - 1)

    def full_cost(schedule: Schedule) -> float:
        extra = (relayout_cost(buffer, [axis]) - relayout_cost(buffer) for buffer, axis in schedule.layouts)
        return schedule.cost + sum(extra)

    for schedule in chosen.values():
        vote(schedule, 1)
    for kernel in [*candidates, *reversed(candidates), *candidates]:
        if kernel in chosen:
            vote(chosen[kernel], -1)
        chosen[kernel] = min(candidates[kernel], key=full_cost)
        vote(chosen[kernel], 1)
    return sum(schedule.cost for schedule in chosen.values()) + sum(map(relayout_cost, votes)), chosen


def _candidates(kernel: Kernel, buffers: Buffers, lanes: int, accumulators: int) -> list[Schedule]:
    """A schedule for each loop that can be vectorised. That of the output's last axis comes last."""
    result, outputs, loads = buffers[kernel.node], kernel.output_loops, kernel.loads
    is_long_chain = kernel.reduction is None and LONG_CHAIN <= kernel.work(False) < 4 * LONG_CHAIN
    is_one_long_sum = not outputs and math.prod(kernel.sizes) > LONG_REDUCTION
    candidates = []
    for loop in [*outputs[:-1], *kernel.reduction_loops, *outputs[-1:]]:
        width, written = lanes_for(kernel.sizes[loop], lanes), kernel.root.axis_along(loop)
        if written is not None and result.contiguous not in (None, written):
            continue
        fills_vectors = kernel.sizes[loop] % width == 0 and kernel.root.step_along(loop) == 1
        if loop in kernel.unpadded_loops and (kernel.node.op is fold or not fills_vectors):
            continue
        axes = [(buffers[load.node], load.axis_along(loop)) for load in loads]
        layouts = {(buffer, axis) for buffer, axis in axes if axis is not None}
        if written is not None:
            layouts.add((result, written))
        cost, tile = _best_tile(kernel, loop, width, accumulators)
        if any(load.step_along(loop) > 1 for load in loads):
            cost *= width  # The lanes are fetched one by one.
        if loop not in outputs[-1:]:
            cost *= 1.02  # C order is quicker to copy in and out, so it wins a tie.
        if is_long_chain or is_one_long_sum:
            # LLVM splits a wide vector into interleaved ones, which hides the wait between instructions.
            width *= math.gcd(math.ceil(kernel.sizes[loop] / width), 4)
        candidates.append(Schedule(cost, loop, width, tile, layouts))
    return candidates


def _best_tile(kernel: Kernel, vector_loop: int, lanes: int, accumulators: int) -> tuple[float, Tile]:
    """The cheapest tile that fits in the registers, and the kernel's cost with it."""
    trips = [math.ceil(n / lanes) if loop == vector_loop else n for loop, n in enumerate(kernel.sizes)]
    outputs = kernel.output_loops
    per_result = 1 + kernel.work(in_reduction=False) + sum(not load.in_reduction for load in kernel.loads)
    if kernel.reduction is None:
        return math.prod(trips) * (per_result + 1), {}
    if vector_loop not in outputs:
        per_result += 3 * lanes.bit_length()  # adding up the lanes
    depth = math.prod(trips[loop] for loop in kernel.reduction_loops)
    work = 1 + kernel.work(in_reduction=True)
    operand_loops = [load.loops for load in kernel.loads if load.in_reduction]

    stream_costs = [_stream_cost(load, vector_loop) for load in kernel.loads if load.in_reduction]

    def loads_per_operand(tile: Tile) -> list[int]:
        return [math.prod(n for loop, n in tile.items() if loop in loops) for loops in operand_loops]

    def cost(tile: Tile) -> float:
        sums, loads = math.prod(tile.values()), sum(loads_per_operand(tile))
        tiles = math.prod(math.ceil(trips[loop] / tile.get(loop, 1)) for loop in outputs)
        streamed = sum(n * c for n, c in zip(loads_per_operand(tile), stream_costs))
        per_iteration = max(sums * work, loads, LATENCY, streamed) + (loads + streamed) / 8 + 0.5
        code_size = sums * (work + per_result)
        return tiles * (depth * per_iteration + sums * per_result) + code_size

    max_sums = max(1, accumulators // work)
    factors = {}  # loop -> how many times it may be unrolled
    for loop in sorted(outputs, key=lambda loop: loop == vector_loop):
        factors[loop] = list(range(1, min(trips[loop], max_sums) + 1))
        if loop in kernel.unpadded_loops:
            factors[loop] = [n for n in factors[loop] if trips[loop] % n == 0]
    # Registers also hold one operand's vectors, and one number of the other. A spill halves the speed.
    registers = 16 if accumulators < 16 else 32
    if kernel.reduction.node.op is not contract:
        tiles = _tiles({loop: factors[loop] for loop in list(factors)[-2:]}, max_sums)
        best = min((t for t in tiles if math.prod(t.values()) + t.get(vector_loop, 0) < registers), key=cost)
        return cost(best), best
    # A convolution's operands have few loops in common, so any three may be tiled. Its images outgrow the
    # cache: a tile should take few vectors from them, and a long sum should read along their cache lines.
    tiles = [tile for tile in _tiles(factors, max_sums) if sum(n > 1 for n in tile.values()) <= 3]
    best = min(
        (tile for tile in tiles if math.prod(tile.values()) + min(loads_per_operand(tile)) < registers),
        key=lambda tile: cost(tile) * (1 + tile.get(vector_loop, 1) / 50),
    )
    # The operand with the fewest loads stays in registers, so its loops must vary fastest.
    _, fastest = min(zip(loads_per_operand(best), map(list, operand_loops)))
    best = {loop: best[loop] for loop in sorted(best, key=lambda loop: loop in fastest) if best[loop] > 1}
    return cost(best), best


def _stream_cost(load: Expr, vector_loop: int) -> float:
    """What it takes to fetch one of an operand's vectors, if the operand outgrows the fastest cache."""
    axis = load.axis_along(vector_loop)
    if axis is None or math.prod(load.node.shape) * load.node.dtype.itemsize < L1_BYTES:
        return 0
    return STREAM_COST * (2 if len(load.access[axis].terms) > 1 else 1)  # A window straddles cache lines.


def _tiles(factors: dict[int, list[int]], max_sums: int) -> list[Tile]:
    """Every choice of a factor for each loop, whose product is at most `max_sums`."""
    tiles: list[tuple[int, Tile]] = [(1, {})]
    for loop, allowed in factors.items():
        tiles = [
            (sums * n, tile | {loop: n}) for sums, tile in tiles for n in allowed if sums * n <= max_sums
        ]
    return [tile for _, tile in tiles]
