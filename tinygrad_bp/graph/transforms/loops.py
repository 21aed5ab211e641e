"""The op that `scan` records: a whole loop as one node, which holds the graph of one step, its body.

The node's inputs, like the body's arguments, are the carries, then the arrays that are scanned, then those
that are the same at every step (`shared`). The body gives the next carries, then what is to be stacked. A
node has only one result, so the op `output` picks out each of the loop's. The loop's derivative and its
batching rule are loops too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...autograd import Op, Value, ops
from ...autograd.base.mode import set_mode
from ...autograd.base.types import Operand
from ...autograd.functional.gradients import propagate_back_to
from ...autograd.internals.nan_safe import unchecked_input_grads
from ...autograd.internals.storage import array_of
from ...autograd.value import apply, leaf
from ..interpreter import apply_keeping_dtypes, computed, run
from ..nodes import Graph, Node
from ..shapes import SHAPE_RULES, ShapeDType
from ..trace import active_trace, trace
from .batching import BATCHING_RULES, broadcast_rows, run_batched


@dataclass
class LoopGrad:
    """The gradient of a loop's node: those of its results, by their positions."""

    gradients: dict[int, Operand]
    shape = ()
    dtype = np.dtype(float)

    def __add__(self, other: "LoopGrad") -> "LoopGrad":
        both = self.gradients.keys() & other.gradients.keys()
        sums = {k: self.gradients[k] + other.gradients[k] for k in both}
        return LoopGrad(self.gradients | other.gradients | sums)


def split(items: Sequence[Any], *counts: int) -> list[list[Any]]:
    """Runs of the given lengths, and then the rest."""
    ends = np.cumsum([0, *counts]).tolist()
    return [list(items[start:end]) for start, end in zip(ends, [*ends[1:], None])]


def apply_loop(
    body: Graph, carry: list[Operand], xs: list[Operand], shared: list[Operand], length: int, reverse: bool
) -> list[Operand]:
    """Run or record a loop. Returns the last carries and the stacked results."""
    # Each step also stacks what the backward pass will need. Without one, all that is dropped as unused.
    whole = replace(
        body, outputs=[*body.outputs, *filter(_is_kept, body.steps), *body.arguments[: len(carry)]]
    )
    options = {"body": whole, "carries": len(carry), "scanned": len(xs), "length": length, "reverse": reverse}
    node = apply_keeping_dtypes(loop, [*carry, *xs, *shared], **options)
    return [_result(node, k, y) for k, y in enumerate(body.outputs)]


def _is_kept(node: Node) -> bool:
    """Whether a step is quicker to store than to compute again, as a product is."""
    return node.op is not None and node.op.kind == "product" and node.dtype.kind == "f"


def _result(node: Operand, k: int, y: Node) -> Operand:
    return output(node if y.dtype.kind == "f" else array_of(node), k=k)


def _in_python(
    *inputs: Operand, body: Graph, carries: int, scanned: int, length: int, reverse: bool
) -> tuple[Operand, ...]:
    carry, xs, shared = split(inputs, carries, scanned)
    rows, direction = [], -1 if reverse else 1
    for i in range(length)[::direction]:
        carry, ys = split(run(body, [*carry, *(x[i] for x in xs), *shared]), carries)
        rows.append(ys)
    return (*carry, *(np.stack(column[::direction]) for column in zip(*rows)))


def _loop_vjp(
    g: LoopGrad,
    y: Operand,
    *inputs: Operand,
    body: Graph,
    carries: int,
    scanned: int,
    length: int,
    reverse: bool,
) -> list[Operand]:
    """Go through the steps in the other direction. Each is redone from what it kept, and differentiated."""
    floats = [i for i, x in enumerate(body.arguments) if x.dtype.kind == "f"]
    # The gradient of a carry is carried, that of a shared input summed, and that of a scanned one stacked.
    carried = [i for i in floats if i < carries]
    summed = [i for i in floats if i >= carries + scanned]
    stacked = [i for i in floats if carries <= i < carries + scanned]
    used = sorted(k for k in g.gradients if k >= carries)
    kept = {node: k for k, node in enumerate(body.outputs) if k >= carries and _is_kept(node)}

    def step_back(*arguments: Operand) -> list[Operand]:
        g_carry, totals, g_ys, stored, given = split(
            arguments, len(carried), len(summed), len(used), len(kept)
        )
        known = dict(zip(kept, stored))

        def compute(node: Node, operands: list[Operand]) -> Operand:
            result = computed(node, operands)  # If its numbers are known, only its rules will be left.
            return ops.with_data(result, known[node]) if node in known else result

        given = [leaf(x, True) if i in floats else x for i, x in enumerate(given)]
        results = run(replace(body, runtime_checks=[]), given, compute)
        weighted = sum((results[k] * g_k).sum() for k, g_k in zip([*carried, *used], [*g_carry, *g_ys]))
        variables, found = [given[i] for i in floats], {}
        if isinstance(weighted, Value) and variables:
            found = propagate_back_to(
                variables[-1].serial, weighted, weighted.dtype.type(1), unchecked_input_grads()
            )
        grads = {i: found[x] if x in found else _zeros(x) for i, x in zip(floats, variables)}
        totals = [total + grads[i] for total, i in zip(totals, summed)]
        return [*(grads[i] for i in carried), *totals, *(grads[i] for i in stacked)]

    starts = range(len(body.outputs) - carries, len(body.outputs))
    stored = [_result(y, k, body.outputs[k]) for k in (*kept.values(), *starts)]
    _, xs, shared = split(inputs, carries, scanned)
    carry = [g.gradients[i] if i in g.gradients else _zeros(inputs[i]) for i in carried]
    carry += [_zeros(inputs[i]) for i in summed]
    examples = [*(body.arguments[i] for i in carried + summed), *(body.outputs[k] for k in used)]
    with set_mode(grad_enabled=True):
        back = trace(step_back, [*examples, *kept, *body.arguments])
    xs = [*(g.gradients[k] for k in used), *stored, *xs]
    results = apply_loop(back, carry, xs, shared, length, not reverse)
    answers = dict(zip([*carried, *summed, *stacked], results))
    return [answers.get(i) for i in range(len(inputs))]


def _zeros(like: Operand) -> Operand:
    return np.broadcast_to(like.dtype.type(0), like.shape)[()]


class _LoopOp(Op):
    def __call__(self, /, *inputs: Operand, **options: Any) -> Operand:
        active = active_trace()
        if active is None:  # Each step is then recorded, and can be drawn.
            return _in_python(*inputs, **options)
        if any(isinstance(x, Value) for x in inputs):
            return apply(self, *inputs, **options)
        return active.add(self, inputs, options)


def _shape_of_output(node: Node, k: int) -> ShapeDType:
    y, options = node.options["body"].outputs[k], node.options
    shape = y.shape if k < options["carries"] else (options["length"], *y.shape)
    return shape, y.dtype


# As moves, their gradients are not masked for NaN. The body's own steps are.
loop: Op = _LoopOp("scan", _in_python, _loop_vjp, kind="move", variadic=True)
output: Op = Op(
    "scan output", lambda results, k: results[k], lambda g, y, node, k: LoopGrad({k: g}), kind="move"
)
SHAPE_RULES.update({loop: lambda *inputs, **options: ((), LoopGrad.dtype), output: _shape_of_output})


def _batch_loop(node: Node, rows: int, mapped: list[bool], *inputs: Operand) -> Operand:
    """Each step takes all the rows, and every carry has them."""
    body, carries, scanned = (node.options[key] for key in ("body", "carries", "scanned"))
    carry, xs, shared = split(inputs, carries, scanned)
    carry = broadcast_rows(carry, mapped, rows)
    xs = [x.swapaxes(0, 1) if has_rows else x for x, has_rows in zip(xs, mapped[carries:])]
    mapped = [True] * carries + mapped[carries:]
    examples = [Node((rows, *x.shape) if has else x.shape, x.dtype) for x, has in zip(body.arguments, mapped)]
    body = trace(lambda *arguments: run_batched(body, arguments, mapped, rows), examples)
    return apply_keeping_dtypes(loop, [*carry, *xs, *shared], **node.options | {"body": body})


def _batch_output(node: Node, rows: int, mapped: list[bool], results: Operand) -> Operand:
    result = _result(results, node.options["k"], node)
    return result if node.options["k"] < node.inputs[0].options["carries"] else result.swapaxes(0, 1)


BATCHING_RULES.update({loop: _batch_loop, output: _batch_output})
