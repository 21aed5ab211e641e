"""Following NaN and infinity back to where they began, element by element.

Only harm is followed: a non-finite element of the result, or of a leaf's gradient. So a value that a
mask discards is never met. A "mask" below marks elements of an array; for a scalar it is just True.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...autograd import Value, array_ops, ops
from ...autograd.array_ops import SparseGrad
from ...autograd.backward import unbroadcast
from ...autograd.internals.nan_safe import contributions
from ..common.graph_info import GraphInfo

# To these ops, a score of -inf means "leave me out".
SKIP_MINUS_INF = {"softmax", "log_softmax", "logsumexp", "cross_entropy", "max", "maximum"}
SELECTING = (ops.where, ops.maximum, ops.minimum)


class Origin(NamedTuple):
    """Where non-finite numbers first appear."""

    node: Value
    phase: str  # "forward" or "backward"
    mask: Any  # the elements: of the node, or of its input if that is a plain constant
    slot: int | None = None  # that constant input, or in the backward pass the input whose share is bad
    nan_at: Value | None = None  # where an infinity later turned into NaN


@np.errstate(all="ignore")
def origins(info: GraphInfo) -> list[Origin]:
    """The origins of all harm, earliest first. Gradients are looked at once the result is finite."""
    harm = ~np.isfinite(info.value(info.root))
    suspects = {info.root: harm} if harm.any() else {}
    backward = [] if suspects else list(_backward(info, suspects))
    return list(_forward(info, suspects))[::-1] + backward


def _bad(x: Any) -> Any:
    return not math.isfinite(x) if isinstance(x, float | int) else ~np.isfinite(x)


def _any(mask: Any) -> Any:
    return mask.any() if type(mask) is np.ndarray else mask


def _mark(masks: dict[Value, Any], node: Value, mask: Any) -> None:
    if type(mask) is SparseGrad:  # Marked in place, so that n picks from an array cost n, not n².
        if node not in masks:
            masks[node] = np.zeros(node.shape, bool)
        masks[node] = np.asarray(masks[node])
        np.logical_or.at(masks[node], mask.indices[0], mask.gradients[0] > 0)
    else:
        masks[node] = masks[node] | mask if node in masks else mask


def _forward(info: GraphInfo, masks: dict[Value, Any]) -> Iterator[Origin]:
    nan_at: dict[Value, Value | None] = {}
    for node in reversed(info.nodes):
        mask = masks.pop(node, None)
        if mask is None:
            continue
        turned = nan_at.get(node)
        if not node.inputs:
            yield Origin(node, "forward", mask, None, turned)
            continue
        culprits, fresh = _culprits(node, mask)
        if _any(fresh):
            yield Origin(node, "forward", fresh, None, turned)
        for slot, elements in culprits:
            x, y, parent = node.saved[slot + 1], node.saved[0], node.inputs[slot]
            turns = (
                type(elements) is not SparseGrad and not _any(elements & (x != x)) and _any(mask & (y != y))
            )
            later = node if turns else turned
            if isinstance(parent, Value):
                _mark(masks, parent, elements)
                if later is not None:
                    nan_at[parent] = later
            else:
                yield Origin(node, "forward", elements, slot, later)


def _culprits(node: Any, mask: Any) -> tuple[list[tuple[int, Any]], Any]:
    """The non-finite input elements behind the marked ones, and the marked ones that have none."""
    op, operands = node.op, node.saved[1:]
    found: list[tuple[int, Any]]
    if isinstance(node.saved[0], float) and op.kind == "elementwise" and op not in SELECTING:
        found = [(slot, True) for slot, x in enumerate(operands) if not math.isfinite(x)]
        return found, not found
    if op.kind == "move":
        found = [
            (slot, read if type(read) is SparseGrad else read & _bad(operands[slot]))
            for slot, read in enumerate(_read_by(node, mask))
            if type(read) is SparseGrad or _any(read)
        ]
    elif is_elementwise(node):
        taken = [mask] * len(operands)
        if op is ops.where:
            taken = [mask & False, mask & (operands[0] != 0), mask & (operands[0] == 0)]
        elif op in SELECTING:
            taken = [mask & ((x == node.saved[0]) | (x != x)) for x in operands]
        hit = [used & _bad(x) for used, x in zip(taken, operands)]
        found = [(slot, _shrunk(h, operands[slot])) for slot, h in enumerate(hit) if _any(h)]
        return found, mask & ~np.any(hit, axis=0)
    else:
        found = [(slot, read & _bad(operands[slot])) for slot, read in enumerate(_read_by(node, mask))]
        if op.name in SKIP_MINUS_INF:
            worse = [(slot, elements & (operands[slot] != -np.inf)) for slot, elements in found]
            found = worse if any(_any(elements) for _, elements in worse) else found
    found = [(slot, elements) for slot, elements in found if type(elements) is SparseGrad or _any(elements)]
    return found, mask & (not found)


def is_elementwise(node: Any) -> bool:
    """Whether an op is of that kind and the shapes bear it out: a user's op has the kind by default."""
    result = np.shape(node.saved[0])
    return node.op.kind == "elementwise" and all(
        np.ndim(x) <= len(result) and all(n in (1, m) for n, m in zip(np.shape(x)[::-1], result[::-1]))
        for x in node.saved[1:]
    )


def _shrunk(mask: Any, x: Any) -> Any:
    return mask > 0 if np.shape(mask) == np.shape(x) else unbroadcast(mask, np.shape(x)) > 0


def _read_by(node: Any, mask: Any) -> list[Any]:
    """For each input, the elements that the marked elements of the result were computed from."""
    op, (y, *operands), options = node.op, node.saved, node.options or {}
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
    return [
        np.False_ if share is None else share if type(share) is SparseGrad else _shrunk(share, x)
        for share, x in zip(sent[0] if op.variadic else sent, operands)
    ]


def _backward(info: GraphInfo, suspects: dict[Value, Any]) -> Iterator[Origin]:
    """Trace bad gradients from the leaves up. Those due to a non-finite value add it to `suspects`."""
    gradients = info.gradients
    masks = {x: bad for x, g in gradients.items() if not x.inputs and _any(bad := _bad(g))}
    explained = set()
    node: Any
    for node in info.nodes if masks else ():
        slots = [slot for slot, x in enumerate(node.inputs) if isinstance(x, Value) and x in masks]
        if not slots or node not in gradients:
            continue
        g, op = gradients[node], node.op

        if isinstance(g, float) and op not in SELECTING and op.kind == "elementwise" and _bad(g):
            masks[node] = True
            explained.update([node.inputs[slot] for slot in slots])
            continue
        if op is array_ops.index:  # Spelling out each pick's share would make n picks cost n².
            if _any(passed := op.forward(np.asarray(masks[node.inputs[0]]), **node.options) & _bad(g)):
                masks[node] = passed
                explained.add(node.inputs[0])
            continue
        shares = contributions(node, g)
        for slot in slots:
            if shares[slot] is None or not _any(harm := masks[node.inputs[slot]] & _bad(shares[slot])):
                continue
            explained.add(node.inputs[slot])
            senders = _senders(node, slot, harm, g)
            if _any(passed := senders & _bad(g)):
                _mark(masks, node, passed)
            elif _any(spoilt := senders & _bad(node.saved[0])):
                _mark(suspects, node, spoilt)
            elif any(isinstance(node.inputs[i], Value) for i, _ in _culprits(node, senders)[0]):
                _mark(suspects, node, senders)
            else:
                yield Origin(node, "backward", senders, slot)
    for node, mask in masks.items():
        if node not in explained:  # The seed itself, or finite shares whose sum overflowed.
            yield Origin(node, "backward", mask)


def _senders(node: Any, slot: int, harm: Any, g: Any) -> Any:
    """The elements of `node` whose gradient went to the marked elements of one input."""
    op, options = node.op, node.options or {}
    if not op.variadic and is_elementwise(node):
        return harm & _bad(op.rules[slot](g, *node.saved, **options)) & (g != 0)
    if op.kind == "move" and len(node.inputs) == 1:
        return op.forward(np.asarray(harm, float), **options) > 0
    return g != 0
