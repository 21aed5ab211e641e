"""The ops that the compiler can write code for. Every other op is first decomposed into these."""

from ..autograd import Op, array_ops
from ..functions.products import contract
from ..functions.windows import fold, windows, zero_pad
from ..graph.transforms.loops import loop, output
from .instructions import elementwise

REDUCTIONS = (array_ops.sum, array_ops.max, array_ops.min, array_ops.matmul, contract)
MOVES = (
    *(array_ops.reshape, array_ops.transpose, array_ops.broadcast_to, array_ops.index, array_ops.scatter),
    *(array_ops.concatenate, array_ops.stack, array_ops.gather, array_ops.scatter_add),
)


def has_lowering(op: Op) -> bool:
    return (
        op in REDUCTIONS
        or op in MOVES
        or op in (loop, output, windows, fold, zero_pad)
        or elementwise.is_elementwise(op)
    )
