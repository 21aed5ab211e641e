"""Fusion: group a graph's nodes into fewer, larger steps, so that most results never touch memory.

Nearly every step is a `Kernel`: a loop nest over its result's elements, which holds elementwise ops and at
most one reduction. A matrix product is a reduction like any other. The other steps are `Unfused`.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

from ...autograd import array_ops
from ...functions.products import contract
from ...graph.nodes import Node
from ...graph.transforms.loops import loop as loop_op
from ...graph.transforms.loops import output
from ..instructions import elementwise
from ..primitives import MOVES, REDUCTIONS, is_literal
from .views import (
    ZERO,
    Access,
    Index,
    base_of,
    broadcast,
    identity_access,
    resolve_views,
    writes_view,
    written_at,
)

MAX_UNBLOCKED_SUM = 1024  # terms; a product with more adds them up a block at a time, in its result
MAX_FUSION_DEPTH = 40  # keeps recursion shallow on long scalar chains
MAX_EPILOGUE_COST = 12  # The work after a reduction is written out once for each of its accumulators.


@dataclass(eq=False)
class Expr:
    """An element of a node, as one kernel uses it: computed from `arguments` or, without any, loaded."""

    node: Node
    kernel: Kernel
    access: Access  # which element, in terms of the kernel's loops
    in_reduction: bool = False  # whether it is needed inside the reduction's loops
    depth: int = 0  # below the kernel's root
    arguments: list[Expr] = field(default_factory=list)

    @property
    def loops(self) -> set[int]:
        """The loops that it depends on."""
        return {loop for index in self.access for loop, _ in index.terms}

    def axis_along(self, loop: int | None) -> int | None:
        """The axis of the node that a loop runs along, or None if the loop stays on one element."""
        return next((axis for axis, index in enumerate(self.access) if loop in dict(index.terms)), None)

    def step_along(self, loop: int | None) -> int:
        """How many elements apart two iterations of a loop read."""
        return sum(step for index in self.access for other, step in index.terms if other == loop)


class Kernel:
    """A loop nest that computes one node. Its loops are numbered: the output's, then the reduction's."""

    def __init__(self, node: Node) -> None:
        self.node, self.results = node, [node]
        self.shape = node.inputs[0].shape if writes_view(node) else node.shape  # what the output loops cover
        self.sizes = list(self.shape)  # of all the loops
        self.output_loops = [loop for loop, n in enumerate(self.shape) if n != 1]
        access = identity_access(self.shape)
        if writes_view(node):
            access = written_at(node, access)
        # A loop that does not run along a whole axis may not run past its end: real elements lie there.
        whole = [index.terms[0][0] for index, n in zip(access, node.shape) if self._is_whole(index, n)]
        self.unpadded_loops = [loop for loop in self.output_loops if loop not in whole]
        self.root = Expr(node, self, access)
        self.exprs = [self.root]
        self.reduction: Expr | None = None
        self.sums_in_blocks = _is_long_product(node)
        # The rest is set by scheduling.
        self.vector_loop: int | None = None
        self.lanes = 1
        self.tile: dict[int, int] = {}  # loop -> how many times it is unrolled
        self.cost = 0.0  # in instructions
        self.transposes = False  # whether it only copies a buffer into another layout

    def _is_whole(self, index: Index, length: int) -> bool:
        return len(index.terms) == 1 and self.sizes[index.terms[0][0]] == length

    @property
    def reduction_loops(self) -> list[int]:
        return list(range(len(self.shape), len(self.sizes)))

    @property
    def loads(self) -> list[Expr]:
        return [expr for expr in self.exprs if not expr.arguments and not is_literal(expr.node)]

    @property
    def sources(self) -> list[Node]:
        return [load.node for load in self.loads]

    def span(self, loop: int) -> int:
        """How many elements one iteration of a loop covers, once it is vectorised and unrolled."""
        return self.tile.get(loop, 1) * (self.lanes if loop == self.vector_loop else 1)

    def trip_count(self, loop: int) -> int:
        return math.ceil(self.sizes[loop] / self.span(loop))

    def work(self, in_reduction: bool) -> int:
        """Roughly how many instructions one element takes, inside the reduction or after it."""
        computed = [expr for expr in self.exprs if expr.arguments and expr is not self.reduction]
        return sum(elementwise.cost(expr.node) for expr in computed if expr.in_reduction == in_reduction)


@dataclass(eq=False)
class Unfused:
    """A step with code of its own: a move that is no view, or a `scan`."""

    node: Node
    results: list[Node]  # the node itself or, for a `scan`, its outputs

    @property
    def sources(self) -> list[Node]:
        return [base_of(x) for x in self.node.inputs]


@dataclass(eq=False)
class Exit:
    """A step that ends the run unless `node` is 0. It counts as reading the state, so that is still whole."""

    node: Node
    sources: list[Node]
    results: list[Node] = field(default_factory=list)


Step = Kernel | Unfused | Exit  # Each reads the buffers of its `sources` and writes those of its `results`.
Uses = dict[Node, dict[tuple[Kernel, Access, bool], Expr]]  # the distinct ways in which kernels read a node


def fuse(nodes: list[Node], results: list[Node]) -> list[Step]:
    """The steps that compute `results`. It works backwards, so that all the uses of a node are known."""
    uses: Uses = {}
    stored = set(results)
    steps: list[Step] = []
    loop_outputs: dict[Node, list[Node]] = {}
    for node in reversed(nodes):
        used_as = list(uses.pop(node, {}).values())
        if not used_as and node not in stored:
            continue
        if node.op is output:
            loop_outputs.setdefault(node.inputs[0], []).append(node)
            stored.add(node.inputs[0])
        elif (node.op in MOVES and not writes_view(node)) or node.op is loop_op:
            steps.append(Unfused(node, loop_outputs.get(node, [node])))
            stored.update(steps[-1].sources)
        elif node not in stored and len(used_as) == 1 and _can_inline(used_as[0]):
            _inline(used_as[0], uses)
        else:
            kernel = Kernel(node)
            steps.append(kernel)
            _inline(kernel.root, uses)
    return steps[::-1]


def _is_long_product(node: Node) -> bool:
    is_product = node.op in (array_ops.matmul, contract) and node.dtype.kind == "f"
    return is_product and math.prod(node.shape) > 1 and math.prod(_reduced_sizes(node)) > MAX_UNBLOCKED_SUM


def _can_inline(expr: Expr) -> bool:
    """Whether a node can be computed where it is read, with none of its elements computed twice."""
    kernel, node = expr.kernel, expr.node
    enclosing = kernel.output_loops + kernel.reduction_loops if expr.in_reduction else kernel.output_loops
    if expr.depth >= MAX_FUSION_DEPTH or len(expr.loops) < len(enclosing) or writes_view(node):
        return False
    if node.op not in REDUCTIONS:
        return True
    if any(len(index.terms) > 1 for index in expr.access):  # It may be read through overlapping windows.
        return False
    if all(n == 1 for n in _reduced_sizes(node)):
        return True
    if _is_long_product(node):
        return False
    return kernel.reduction is None and kernel.work(in_reduction=False) <= MAX_EPILOGUE_COST


def _inline(expr: Expr, uses: Uses) -> None:
    """Have an Expr computed instead of loaded. Its kernel then uses the node's inputs."""
    kernel, node = expr.kernel, expr.node
    if node.op in REDUCTIONS:
        indices = []
        for n in _reduced_sizes(node):
            if n == 1:
                indices.append(ZERO)
            else:
                indices.append(Index.of_loop(len(kernel.sizes)))
                kernel.sizes.append(n)
                kernel.reduction = expr
        accesses = _reduction_accesses(node, expr.access, indices)
    elif writes_view(node):
        accesses = [identity_access(kernel.shape)]
    else:
        accesses = [broadcast(expr.access, x.shape) for x in node.inputs]
    in_reduction = expr.in_reduction or expr is kernel.reduction
    for x, access in map(resolve_views, node.inputs, accesses):
        known, key = uses.setdefault(x, {}), (kernel, access, in_reduction)
        if key not in known:
            known[key] = Expr(x, kernel, access, in_reduction)
            kernel.exprs.append(known[key])
        known[key].depth = max(known[key].depth, expr.depth + 1)
        expr.arguments.append(known[key])


def _summed_letters(node: Node) -> dict[str, int]:
    """The einsum letters that a `contract` sums over, with their lengths."""
    left, right, result = re.split(",|->", node.options["subscripts"])
    lengths = zip(left + right, node.inputs[0].shape + node.inputs[1].shape)
    return {letter: n for letter, n in lengths if letter not in result}


def _reduced_sizes(node: Node) -> list[int]:
    if node.op is contract:
        return list(_summed_letters(node).values())
    shape = node.inputs[0].shape
    return [shape[-1]] if node.op is array_ops.matmul else [shape[axis] for axis in node.options["axis"]]


def _reduction_accesses(node: Node, access: Access, indices: list[Index]) -> list[Access]:
    """Where a reduction reads each input, for its result at `access` and its reduced axes at `indices`."""
    if node.op is contract:
        *operands, result = re.split(",|->", node.options["subscripts"])
        index_of = dict(zip([*result, *_summed_letters(node)], [*access, *indices]))
        return [tuple(index_of[letter] for letter in operand) for operand in operands]
    if node.op is array_ops.matmul:
        a, b = node.inputs
        batch = list(access)
        column = [batch.pop()] if len(b.shape) > 1 else []
        row = [batch.pop()] if len(a.shape) > 1 else []
        return [broadcast((*batch, *row, *indices), a.shape), broadcast((*batch, *indices, *column), b.shape)]
    reduced = dict(zip(node.options["axis"], indices))
    kept = (index for axis, index in enumerate(access) if not (node.options["keepdims"] and axis in reduced))
    axes = range(len(node.inputs[0].shape))
    return [tuple(reduced[axis] if axis in reduced else next(kept) for axis in axes)]
