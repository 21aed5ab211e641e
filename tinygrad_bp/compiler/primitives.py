"""The ops that the compiler can write code for. Every other op is first decomposed into these."""

from ..autograd import Op, array_ops
from ..functions.products import contract
from ..functions.windows import fold, windows, zero_pad
from ..graph.nodes import Node
from ..graph.transforms.loops import loop, output
from .instructions.elementwise import is_elementwise

REDUCTIONS = (array_ops.sum, array_ops.max, array_ops.min, array_ops.matmul, contract)
# These only copy elements. Many are views, which cost nothing: see `planning/views.py`.
MOVES = (
    *(array_ops.reshape, array_ops.transpose, array_ops.broadcast_to, array_ops.index, array_ops.scatter),
    *(array_ops.concatenate, array_ops.stack, array_ops.gather, array_ops.scatter_add),
)
# These write their input into a view of their result: `fold` into its windows, `zero_pad` into its middle.
VIEW_WRITES = (fold, zero_pad)


def is_primitive(op: Op) -> bool:
    return op in (*REDUCTIONS, *MOVES, *VIEW_WRITES, windows, loop, output) or is_elementwise(op)


def is_literal(node: Node) -> bool:
    """Whether a node is a single constant number, which is written into the instructions."""
    return node.data is not None and node.data.size == 1
