"""Group a graph's nodes into steps, so that most results never touch memory.

Nearly every step is a `Kernel`: loops over its result's elements, holding elementwise work and at
most one reduction. A matrix product is a reduction like any other. The rest are `Call`s: irregular
moves, large products, which go to NumPy's BLAS, and the loops of `scan`.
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
from ..primitives import MOVES, REDUCTIONS
from .views import (
    FIRST,
    SPREADING,
    Access,
    Index,
    base_of,
    broadcast,
    counter,
    everywhere,
    is_view,
    through,
    written_at,
)

BLAS_FROM = 2**25  # multiplications; beyond this, BLAS's cache blocking and threads win
DEEPEST_FUSION = 40  # keeps recursion shallow on long scalar chains
HEAVIEST_TAIL = 12  # the work after a reduction is written out once for each of its accumulators


@dataclass(eq=False)
class Term:
    """A node as one kernel reads it. With `arguments` it is computed on the spot; without, it is loaded."""

    node: Node
    kernel: Kernel
    access: Access
    inner: bool  # inside the reduction's loops
    depth: int
    arguments: list[Term] | None = None

    @property
    def loops(self) -> set[int]:
        return {loop for index in self.access for loop, _ in index.moves}


@dataclass(eq=False)
class Kernel:
    node: Node
    sizes: list[int]  # of its loops: one for each axis of `shape`, then the reduction's
    terms: list[Term] = field(default_factory=list)  # the first is the result
    reduction: Term | None = None
    lane_loop: int | None = None  # the loop that runs along the vector registers
    lanes: int = 1
    tile: dict[int, int] = field(default_factory=dict)  # how many of a loop's passes are written side by side
    cost: float = 0  # in instructions
    transposes: bool = False  # it copies square blocks from one layout to another

    @classmethod
    def of(cls, node: Node) -> Kernel:
        spreads = node.op in SPREADING
        kernel = cls(node, list((node.inputs[0] if spreads else node).shape))
        access = everywhere(kernel.shape)
        kernel.terms.append(Term(node, kernel, written_at(node, access) if spreads else access, False, 0))
        return kernel

    @property
    def shape(self) -> tuple[int, ...]:
        """The elements that it computes: its result's or, if it spreads them out, its input's."""
        return (self.node.inputs[0] if self.node.op in SPREADING else self.node).shape

    @property
    def outer_loops(self) -> list[int]:
        return [loop for loop, n in enumerate(self.shape) if n != 1]

    @property
    def exact_loops(self) -> list[int]:
        """The outer loops that may not run past their ends, as what they wrote there would be no padding."""
        if self.node.op not in SPREADING:
            return []
        lead = len(self.node.shape) - len(self.node.options.get("widths") or self.node.options["stride"])
        return [loop for loop in self.outer_loops if loop >= lead]

    @property
    def inner_loops(self) -> list[int]:
        return list(range(len(self.shape), len(self.sizes)))

    @property
    def loads(self) -> list[Term]:
        return [term for term in self.terms if term.arguments is None and not is_number(term.node)]

    @property
    def sources(self) -> list[Node]:
        return [term.node for term in self.loads]

    @property
    def results(self) -> list[Node]:
        return [self.node]

    def passes(self, loop: int) -> int:
        return -(-self.sizes[loop] // self.span(loop))

    def span(self, loop: int) -> int:
        """How many elements one pass of a loop covers."""
        return self.tile.get(loop, 1) * (self.lanes if loop == self.lane_loop else 1)

    def work(self, inner: bool) -> int:
        """Roughly how many instructions one element takes, inside or after the reduction."""
        computed = (t for t in self.terms if t.arguments and t.inner == inner and t is not self.reduction)
        return sum(elementwise.cost(term.node) for term in computed)


@dataclass(eq=False)
class Call:
    node: Node
    results: list[Node]  # the node itself or, for a loop, those that take its results

    @property
    def sources(self) -> list[Node]:
        return [base_of(x) for x in self.node.inputs]


def is_number(node: Node) -> bool:
    """Whether a node is a constant small enough to be written into the instructions."""
    return node.data is not None and node.data.size == 1


def fuse(nodes: list[Node], results: list[Node]) -> list[Kernel | Call]:
    """The steps that compute `results`. Working from the last node back, all its readers are known."""
    uses: dict[Node, dict[object, Term]] = {}
    stored = set(results)
    steps: list[Kernel | Call] = []
    taken: dict[Node, list[Node]] = {}  # from each loop
    for node in reversed(nodes):
        readers = list(uses.pop(node, {}).values())
        if not readers and node not in stored:
            continue
        if node.op is output:
            taken.setdefault(node.inputs[0], []).append(node)
            stored.add(node.inputs[0])
        elif _is_call(node):
            steps.append(Call(node, taken.get(node, [node])))
            stored.update(steps[-1].sources)
        elif node not in stored and len(readers) == 1 and _fits_inside(readers[0]):
            _expand(readers[0], uses)
        else:
            steps.append(kernel := Kernel.of(node))
            _expand(kernel.terms[0], uses)
    return steps[::-1]


def _is_call(node: Node) -> bool:
    if node.op is array_ops.matmul and node.dtype.kind == "f":
        a, b = node.inputs
        sides = (*node.shape[-2:], a.shape[-1])
        return a.dtype == b.dtype and len(sides) == 3 and min(sides) >= 48 and math.prod(sides) >= BLAS_FROM
    return node.op in MOVES or node.op is loop_op


def _fits_inside(term: Term) -> bool:
    """Whether a node can be computed where it is read, with none of its elements computed twice."""
    kernel, node = term.kernel, term.node
    loops = len(kernel.outer_loops) + len(kernel.inner_loops) * term.inner
    if term.depth >= DEEPEST_FUSION or len(term.loops) < loops or node.op in SPREADING:
        return False
    if node.op in REDUCTIONS and any(len(index.moves) > 1 for index in term.access):  # Windows may overlap.
        return False
    if node.op in REDUCTIONS and any(n != 1 for n in _reduced_sizes(node)):
        return kernel.reduction is None and kernel.work(inner=False) <= HEAVIEST_TAIL
    return True


def _summed_letters(node: Node) -> dict[str, int]:
    left, right, result = re.split(",|->", node.options["subscripts"])
    lengths = zip(left + right, node.inputs[0].shape + node.inputs[1].shape)
    return {letter: n for letter, n in lengths if letter not in result}


def _reduced_sizes(node: Node) -> list[int]:
    if node.op is contract:
        return list(_summed_letters(node).values())
    shape = node.inputs[0].shape
    return [shape[-1]] if node.op is array_ops.matmul else [shape[axis] for axis in node.options["axis"]]


def _expand(term: Term, uses: dict[Node, dict[object, Term]]) -> None:
    """Have a term computed in its kernel, which makes the kernel a reader of its inputs."""
    kernel, node = term.kernel, term.node
    if node.op in REDUCTIONS:
        counters = []
        for n in _reduced_sizes(node):
            counters.append(FIRST if n == 1 else counter(len(kernel.sizes)))
            if n != 1:
                kernel.sizes.append(n)
                kernel.reduction = term
        accesses = _reduction_accesses(node, term.access, counters)
    elif node.op in SPREADING:
        accesses = [everywhere(kernel.shape)]
    else:
        accesses = [broadcast(term.access, x.shape) for x in node.inputs]
    inner = term.inner or term is kernel.reduction
    term.arguments = []
    for x, access in zip(node.inputs, accesses):
        while is_view(x):
            x, access = x.inputs[0], through(x, access)
        readers, key = uses.setdefault(x, {}), (kernel, access, inner)
        if key not in readers:
            readers[key] = Term(x, kernel, access, inner, 0)
            kernel.terms.append(readers[key])
        readers[key].depth = max(readers[key].depth, term.depth + 1)
        term.arguments.append(readers[key])


def _reduction_accesses(node: Node, access: Access, counters: list[Index]) -> list[Access]:
    if node.op is contract:
        *terms, result = re.split(",|->", node.options["subscripts"])
        at = dict(zip([*result, *_summed_letters(node)], [*access, *counters]))
        return [tuple(at[letter] for letter in term) for term in terms]
    if node.op is array_ops.matmul:
        (a, b), (k,), batch = (x.shape for x in node.inputs), counters, list(access)
        column = [batch.pop()] if len(b) > 1 else []
        row = [batch.pop()] if len(a) > 1 else []
        return [broadcast((*batch, *row, k), a), broadcast((*batch, k, *column), b)]
    reduced = dict(zip(node.options["axis"], counters))
    kept = (index for axis, index in enumerate(access) if not (node.options["keepdims"] and axis in reduced))
    return [
        tuple(reduced[axis] if axis in reduced else next(kept) for axis in range(len(node.inputs[0].shape)))
    ]
