"""Findings about NaN and infinity: the cause and the remedy for each origin that `origins.py` finds."""

import re

import numpy as np

from ...autograd import Value, ops
from ...autograd.base.types import Operand
from ...autograd.internals.storage import record_of
from ..common import text
from ..common.graph_info import GraphInfo
from ..common.nodes import expression, has_inputs, location, op_of
from .findings import Finding
from .origins import SKIP_MINUS_INF, Origin, is_elementwise, origins

KEEP_POSITIVE = "Keep the input above zero, as with np.maximum(x, 1e-12), or find out why it is not."
SCALE_DOWN = "Scale the data to about ±1, start from smaller weights, or lower the learning rate."


def non_finite_findings(info: GraphInfo) -> list[Finding]:
    """One finding for each line of code at which a NaN or an infinity began."""
    first: dict[object, Origin] = {}
    in_weights = []
    for origin in origins(info):
        node = origin.node
        if origin.phase == "forward" and _is_weight(info, node):
            in_weights.append(origin)
        else:
            first.setdefault((node.op, expression(node), origin.phase, origin.argnum), origin)
    # One step after any NaN, all the weights hold it too. They are the finding only if nothing else is.
    return [_finding(info, origin) for origin in first.values() or in_weights[:1]]


def _is_weight(info: GraphInfo, node: Value) -> bool:
    if info.role(node) != "variable":
        return info.role(node) == "parameter"
    record = record_of(node)  # Outside a Module, a weight is known by its having been trained.
    return record.was_updated or record.discarded > 0


@np.errstate(all="ignore")
def _finding(info: GraphInfo, origin: Origin) -> Finding:
    node, phase, mask, argnum, nan_at = origin
    given = phase == "forward" and (argnum is not None or not node.inputs)
    numbers = node.saved[argnum + 1] if given and argnum is not None else info.value(node)
    mask = np.broadcast_to(mask, np.shape(numbers))
    index = tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))
    bad = np.asarray(numbers)[index]
    if given and bad == -np.inf and nan_at is not None and nan_at.op and nan_at.op.name in SKIP_MINUS_INF:
        # Masking with -inf is meant. Masking a whole row is the mistake.
        return _finding(info, Origin(nan_at, phase, np.isnan(nan_at.saved[0])))
    operands = node.saved[1:] if node.inputs else ()
    if operands and is_elementwise(node) and mask.shape == node.shape:
        operands = tuple(np.broadcast_to(x, mask.shape)[index].item() for x in operands)
    call = text.formula(node, [text.term(x) for x in operands[: text.LISTED + 1]]) if operands else ""
    if len(operands) == 1:  # log((-1)) reads better as log(-1).
        call = re.sub(r"^(\w+)\(\((.*)\)\)$", r"\1(\2)", call)

    if given:
        where = info.name(node)
        if argnum is not None:
            where = f"the {info.operand(node, argnum) if index else 'constant'} given to {where}"
        cause, remedy = _why_given(info, node)
        if bad == -np.inf and nan_at is not None and nan_at.op is ops.multiply:
            remedy = "A mask of -inf times 0 is NaN. Mask that factor too: np.where(mask, log_p, 0) * p."
    elif phase == "forward":
        where = f"{info.name(node)}: {call} = {text.number(bad)}"
        cause, remedy = _why_rounded_to_zero(node, operands) or _why_forward(node, operands, bad)
    else:
        sent = info.gradients[node] if argnum is None else info.chain_steps(node)[argnum].contribution
        bad = np.asarray(sent)[~np.isfinite(sent)][0]
        g = text.brief(np.asarray(info.gradients[node])[index])
        where = info.name(node)
        if argnum is not None:
            where += f": {call} gets the gradient {g} and sends back {text.number(bad)}"
        cause, remedy = _why_backward(info, origin)

    kind, word = ("nan", "NaN") if np.isnan(bad) else ("inf", "Infinity")
    summary = f"{word} began in the {phase} pass, in {where}"
    if mask.size > 1:
        summary += f", at element {list(index)} ({mask.sum():,} of {mask.size:,} affected)"
    if nan_at is not None:
        cause += f" It became NaN in {info.formula(nan_at)}, at {location(nan_at)}."
    return Finding.at(info, node, kind, summary, cause, remedy, phase=phase, index=index, operands=operands)


def _why_given(info: GraphInfo, node: Value) -> tuple[str, str]:
    if node.detached_by:
        reason = node.detached_by
        return f"The steps before {reason} were not recorded.", f"Compute it without {reason}, and ask again."
    if _is_weight(info, node):
        return (
            "The parameter was already so before this pass: an earlier update or its start broke it.",
            "Start afresh, and diagnose the first loss that is not finite. If the loss grew before that, "
            "lower the learning rate; if not, look for a NaN in the other batches.",
        )
    return (
        "No op produced it: it was in the numbers as they were given.",
        "Fill or drop missing and infinite data. To mask elements, use np.where rather than arithmetic.",
    )


def _why_rounded_to_zero(node: Value, operands: tuple[Operand, ...]) -> tuple[str, str] | None:
    """For a logarithm of zero or a division by it, where that zero should have been a tiny number."""
    if op_of(node).name not in ("log", "/") or operands[-1] != 0:
        return None
    source = node.inputs[-1]
    while has_inputs(source) and op_of(source).name in ("sum", "mean", "*", "index", "@"):
        source = next(filter(has_inputs, source.inputs), None)
    if not has_inputs(source):
        return None
    source_op = op_of(source).name
    if source_op in ("exp", "softmax", "sigmoid") and not np.all(source.saved[0]):
        return (
            f"Underflow: {source_op} gave a number too small for {node.dtype}, which became 0.",
            "Stay in logarithms: use bp.logsumexp, bp.log_softmax, or a loss that takes logits.",
        )
    inner = source.inputs[-1] if source_op == "-" else None
    if has_inputs(inner) and op_of(inner).name in ("sigmoid", "softmax", "clip", "tanh"):
        return (
            f"A number near 1 was rounded to exactly 1 in {node.dtype}, so subtracting it left 0.",
            "Use nn.binary_cross_entropy_with_logits, or write log(1 - sigmoid(x)) as -bp.softplus(x).",
        )
    return None


def _why_forward(node: Value, operands: tuple[Operand, ...], result: Operand) -> tuple[str, str]:
    op, a, b = op_of(node).name, operands[0], operands[-1]
    if op in ("log", "log1p", "log2", "log10"):
        return (
            "The logarithm of a negative number is not real." if result != result else "log(0) is -inf.",
            f"{KEEP_POSITIVE} For probabilities, give the scores to nn.cross_entropy or use log_softmax.",
        )
    if op == "sqrt" or (op == "**" and result != result):
        return "A root or fractional power of a negative number is not real.", KEEP_POSITIVE
    if (op == "/" and b == 0) or (op == "**" and a == 0):
        return (
            "0 / 0 has no value." if result != result else "It is a division by zero.",
            "Add a small number such as 1e-12 to the divisor, or leave those elements out with np.where.",
        )
    if op in SKIP_MINUS_INF and np.isneginf(a).any():
        return "Every score in the row is -inf, so nothing is left to choose.", "Leave one score unmasked."
    if not np.size(a):
        return f"{op} of an empty array has no value.", "Check the slice or mask that selected nothing."
    if op in ("var", "std") and np.size(a) // node.size <= node.options["ddof"]:
        return (
            f"{op} divides by the count less ddof, which is 0 here.",
            "Give it more numbers, or use ddof=0.",
        )
    if result != result and op_of(node).kind == "elementwise":
        return f"{op} is not defined for these operands.", "Keep them in its domain, as with np.clip."
    overflow = f"Overflow: {node.dtype} holds nothing beyond {text.number(np.finfo(node.dtype).max)}."
    if op == "exp":
        return overflow, "Use softmax, logsumexp, sigmoid or softplus, or subtract the maximum before exp."
    if np.isinf(result) and op_of(node).kind == "elementwise" and max(map(text.magnitude, operands)) <= 1:
        return f"{op} is infinite at this point.", "Keep the operands away from it, as with np.clip."
    return overflow, SCALE_DOWN


def _why_backward(info: GraphInfo, origin: Origin) -> tuple[str, str]:
    node = origin.node
    if origin.argnum is None and node is info.root:
        return "The gradient that it was given is not finite.", "Diagnose the final loss, or check the seed."
    if origin.argnum is not None and text.magnitude(info.gradients[node]) < np.finfo(node.dtype).max ** 0.5:
        rule = text.slope(node, origin.argnum, info.name(node), info.operands(node))
        cause = f"Its value is finite here, but its slope{f', {rule},' if rule else ''} is not."
        if op_of(node).name == "**" and origin.argnum == 1:
            return cause, "A power has a slope by its exponent only for a positive base. Use abs(base)."
        if op_of(node).name in ("sqrt", "**"):
            return cause, "Keep the input away from zero, as in np.sqrt(x + 1e-12)."
        if not op_of(node).built_in:
            return cause, f"Check the derivative rule of {op_of(node).name} at these operands."
        return cause, "Keep the operands a small margin, such as 1e-7, away from this point."
    return f"The gradient grew on its way back until it overflowed {node.dtype}.", SCALE_DOWN
