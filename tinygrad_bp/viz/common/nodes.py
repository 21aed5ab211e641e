"""Small questions about one node of a recorded graph. A node is a Value."""

from functools import lru_cache
from itertools import islice
from types import CodeType
from typing import TypeGuard

from ...autograd import Op, Value
from ...autograd.base.call_sites import format_line
from ...autograd.base.mode import Scope
from ...autograd.base.types import Operand
from ...graph.guards.objects import is_ours
from ...nn import Module
from ...nn.logits import unmoved

Edge = tuple[Value, int]  # a node, and the position (argnum) of one of its inputs


def op_of(node: Value) -> Op:
    """The op of a node that is known to have one."""
    assert node.op is not None
    return node.op


def module_of(node: Value) -> Module | None:
    """The innermost Module that made a node, if one did."""
    return node.scope[0] if node.scope else None


def other_operand(node: Value, argnum: int) -> Operand:
    """Of an op's first two inputs, the numbers of the one that is not `argnum`."""
    first, second = node.saved[1:3]
    return first if argnum else second


def is_loss(node: Value) -> bool:
    return node.op is not None and node.op.module == "tinygrad_bp.nn.losses"


def is_trainable_leaf(x: Operand) -> bool:
    return isinstance(x, Value) and x.requires_grad and not x.inputs


def is_computed(x: Operand) -> bool:
    """Whether an input was computed from something trainable. Data and the weights themselves were not."""
    return isinstance(x, Value) and x.requires_grad and bool(unmoved(x).inputs)


def has_inputs(x: Operand) -> TypeGuard[Value]:
    """Whether an input, which may be a plain constant, is the result of a recorded op."""
    return isinstance(x, Value) and bool(x.inputs)


def only_argnum_needing_grad(node: Value) -> int | None:
    """The argnum of the input that needs a gradient, if exactly one does."""
    return node.needs_input_grad.index(True) if sum(node.needs_input_grad) == 1 else None


def location(node: Value) -> str:
    """The user's file and line that made a node."""
    return format_line(*node.source)


def expression(node: Value) -> object:
    """Equal for nodes that one expression of the user's made. Its offset shifts as Python warms up."""
    code, offset = node.origin[:2]
    return (code, offset) if isinstance(code, str) else _span(code, offset)


@lru_cache(4096)
def _span(code: CodeType, offset: int) -> object:
    return code.co_filename, next(islice(code.co_positions(), offset // 2, None))


def is_built_in(module: Module) -> bool:
    """Whether a module's `forward` is one of ours."""
    return is_ours(getattr(module.forward, "__module__", None))


def is_in_built_in(node: Value) -> bool:
    return node.scope is not None and is_built_in(node.scope[0])


def module_calls(scope: Scope | None) -> list[Scope]:
    """The nested calls of Modules in a node's `scope`, outermost first. `call[0]` is a call's Module."""
    chain = []
    while scope:
        chain.append(scope)
        scope = scope[1]
    return chain[::-1]
