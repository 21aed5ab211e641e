"""Following NaN and infinity back to where they began, element by element.

The search starts from the non-finite elements of the result, or of a leaf's gradient, so it never meets a NaN
that `np.where` discards. A mask marks the elements of an array that are being followed; a scalar's is True.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from ...autograd import Value, array_ops, ops
from ...autograd.array_ops import SparseGrad
from ...autograd.backward import unbroadcast
from ...autograd.base.types import Operand
from ...autograd.internals.nan_safe import contributions
from ..common.graph_info import GraphInfo
from ..common.nodes import op_of

# To these ops, a score of -inf means "leave me out".
SKIP_MINUS_INF = {"softmax", "log_softmax", "logsumexp", "cross_entropy", "max", "maximum"}
SELECTING = (ops.where, ops.maximum, ops.minimum)


Mask: TypeAlias = Operand  # a boolean array, a bool, or a SparseGrad for a few picked elements


class Origin(NamedTuple):
    """Where non-finite numbers first appear."""

    node: Value
    phase: str  # "forward" or "backward"
    mask: Mask  # the elements: of the node, or of its input if that is a plain constant
    argnum: int | None = None  # that constant input, or in the backward pass the input with the bad gradient
    nan_at: Value | None = None  # where an infinity later turned into NaN


@np.errstate(all="ignore")
def origins(info: GraphInfo) -> list[Origin]:
    """The origins of the NaNs and infinities, earliest first. Gradients count if the result is finite."""
    marked = ~np.isfinite(info.value(info.root))
    suspects = {info.root: marked} if marked.any() else {}
    backward = [] if suspects else list(_backward(info, suspects))
    return list(_forward(info, suspects))[::-1] + backward


def _not_finite(x: Operand) -> Mask:
    return not math.isfinite(x) if isinstance(x, float | int) else ~np.isfinite(x)


def _any(mask: Mask) -> Mask:
    return mask.any() if type(mask) is np.ndarray else mask


def _mark(masks: dict[Value, Mask], node: Value, mask: Mask) -> None:
    if type(mask) is SparseGrad:  # Marked in place, so that n picks from an array cost n, not n².
        if node not in masks:
            masks[node] = np.zeros(node.shape, bool)
        masks[node] = np.asarray(masks[node])
        np.logical_or.at(masks[node], mask.indices[0], mask.gradients[0] > 0)
    else:
        masks[node] = masks[node] | mask if node in masks else mask


def _forward(info: GraphInfo, masks: dict[Value, Mask]) -> Iterator[Origin]:
    nan_at: dict[Value, Value | None] = {}
    for node in reversed(info.nodes):
        mask = masks.pop(node, None)
        if mask is None:
            continue
        became_nan_at = nan_at.get(node)
        if not node.inputs:
            yield Origin(node, "forward", mask, None, became_nan_at)
            continue
        bad_inputs, began_here = _non_finite_inputs(node, mask)
        if _any(began_here):
            yield Origin(node, "forward", began_here, None, became_nan_at)
        for argnum, elements in bad_inputs:
            x, y, parent = node.saved[argnum + 1], node.saved[0], node.inputs[argnum]
            is_inf = type(elements) is not SparseGrad and not _any(elements & (x != x))
            later = node if is_inf and _any(mask & (y != y)) else became_nan_at
            if isinstance(parent, Value):
                _mark(masks, parent, elements)
                if later is not None:
                    nan_at[parent] = later
            else:
                yield Origin(node, "forward", elements, argnum, later)


def _non_finite_inputs(node: Value, mask: Mask) -> tuple[list[tuple[int, Mask]], Mask]:
    """The non-finite input elements behind the marked ones, and the marked ones that have none."""
    op, operands = op_of(node), node.saved[1:]
    found: list[tuple[int, Mask]]
    if isinstance(node.saved[0], float) and op.kind == "elementwise" and op not in SELECTING:
        found = [(argnum, True) for argnum, x in enumerate(operands) if not math.isfinite(x)]
        return found, not found
    if op.kind == "move":
        found = [
            (argnum, read if type(read) is SparseGrad else read & _not_finite(operands[argnum]))
            for argnum, read in enumerate(_read_by(node, mask))
            if type(read) is SparseGrad or _any(read)
        ]
    elif is_elementwise(node):
        taken = [mask] * len(operands)
        if op is ops.where:
            taken = [mask & False, mask & (operands[0] != 0), mask & (operands[0] == 0)]
        elif op in SELECTING:
            taken = [mask & ((x == node.saved[0]) | (x != x)) for x in operands]
        hit = [used & _not_finite(x) for used, x in zip(taken, operands)]
        found = [(argnum, _unbroadcast_mask(h, operands[argnum])) for argnum, h in enumerate(hit) if _any(h)]
        return found, mask & ~np.any(hit, axis=0)
    else:
        found = [
            (argnum, read & _not_finite(operands[argnum])) for argnum, read in enumerate(_read_by(node, mask))
        ]
        if op.name in SKIP_MINUS_INF:
            worse = [(argnum, elements & (operands[argnum] != -np.inf)) for argnum, elements in found]
            found = worse if any(_any(elements) for _, elements in worse) else found
    found = [
        (argnum, elements) for argnum, elements in found if type(elements) is SparseGrad or _any(elements)
    ]
    return found, mask & (not found)


def is_elementwise(node: Value) -> bool:
    """Whether an op is of that kind and the shapes bear it out: a user's op has the kind by default."""
    result = np.shape(node.saved[0])
    return op_of(node).kind == "elementwise" and all(
        np.ndim(x) <= len(result) and all(n in (1, m) for n, m in zip(np.shape(x)[::-1], result[::-1]))
        for x in node.saved[1:]
    )


def _unbroadcast_mask(mask: Mask, x: Operand) -> Mask:
    return mask > 0 if np.shape(mask) == np.shape(x) else unbroadcast(mask, np.shape(x)) > 0


def _read_by(node: Value, mask: Mask) -> list[Mask]:
    """For each input, the elements that the marked elements of the result were computed from."""
    op, (y, *operands), options = op_of(node), node.saved, node.options
    if op.kind == "axis" and np.ndim(operands[0]):
        x, axis = operands[0], options["axis"]
        rows = np.any(mask, axis, keepdims=True) if np.ndim(y) == x.ndim else np.expand_dims(mask, axis)
        return [np.broadcast_to(rows, x.shape), *[np.True_] * len(operands[1:])]
    if op.kind not in ("move", "product"):
        return [np.True_] * len(operands)
    # These ops' rules send a gradient to just the elements that were read.
    g = np.asarray(mask, float)
    if op.kind == "product":
        operands = [np.ones(np.shape(x)) for x in operands]
    sent = [rule and rule(g, y, *operands, **options) for rule in op.rules]
    masks: list[Mask] = []
    for grad, x in zip(sent[0] if op.variadic else sent, operands):
        if grad is None:
            masks.append(np.False_)
        else:
            masks.append(grad if type(grad) is SparseGrad else _unbroadcast_mask(grad, x))
    return masks


def _backward(info: GraphInfo, suspects: dict[Value, Mask]) -> Iterator[Origin]:
    """Trace bad gradients from the leaves up. Those due to a non-finite value add it to `suspects`."""
    gradients = info.gradients
    masks = {x: bad for x, g in gradients.items() if not x.inputs and _any(bad := _not_finite(g))}
    if not masks:
        return
    explained = set()
    for node in info.nodes:
        argnums = [argnum for argnum, x in enumerate(node.inputs) if isinstance(x, Value) and x in masks]
        if not argnums or node not in gradients:
            continue
        g, op = gradients[node], op_of(node)
        if isinstance(g, float) and op not in SELECTING and op.kind == "elementwise" and _not_finite(g):
            masks[node] = True
            explained.update([node.inputs[argnum] for argnum in argnums])
            continue
        if op is array_ops.index:  # Spelling out each pick's gradient would make n picks cost n².
            if _any(passed := op.forward(np.asarray(masks[node.inputs[0]]), **node.options) & _not_finite(g)):
                masks[node] = passed
                explained.add(node.inputs[0])
            continue
        sent = contributions(node, g)
        for argnum in argnums:
            if sent[argnum] is None:
                continue
            marked = masks[node.inputs[argnum]] & _not_finite(sent[argnum])
            if not _any(marked):
                continue
            explained.add(node.inputs[argnum])
            senders = _senders(node, argnum, marked, g)
            if _any(passed := senders & _not_finite(g)):
                _mark(masks, node, passed)
            elif _any(bad_values := senders & _not_finite(node.saved[0])):
                _mark(suspects, node, bad_values)
            elif any(isinstance(node.inputs[i], Value) for i, _ in _non_finite_inputs(node, senders)[0]):
                _mark(suspects, node, senders)
            else:
                yield Origin(node, "backward", senders, argnum)
    for node, mask in masks.items():
        if node not in explained:  # The seed itself, or finite contributions whose sum overflowed.
            yield Origin(node, "backward", mask)


def _senders(node: Value, argnum: int, marked: Mask, g: Operand) -> Mask:
    """The elements of `node` whose gradient went to the marked elements of one input."""
    op, options = op_of(node), node.options
    if not op.variadic and is_elementwise(node):
        return marked & _not_finite(op.rules[argnum](g, *node.saved, **options)) & (g != 0)
    if op.kind == "move" and len(node.inputs) == 1:
        return op.forward(np.asarray(marked, float), **options) > 0
    return g != 0
