"""A loop as one node that holds a graph, with its derivative and its rule for `vmap`, which are loops too.

The node's inputs, like its body's arguments, are the carries, then what is scanned, then what all steps
share. The body gives the next carries, then what is to be stacked. The node itself has no numbers:
`output` takes each result from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...autograd import Op, Value
from ...autograd.base.mode import set_mode
from ...autograd.functional.gradients import propagate_back_to
from ...autograd.internals.nan_safe import unchecked_input_grads
from ...autograd.internals.storage import array_of
from ...autograd.value import apply, leaf
from ..interpreter import as_they_are, run
from ..nodes import Graph, Node
from ..shapes import FORMS
from ..trace import active_trace, trace
from .batching import BATCHING_RULES, repeated, run_batched


@dataclass
class Parts:
    """The gradient of a loop's node: those of its results, by their places."""

    gradients: dict[int, Any]
    shape = ()
    dtype = np.dtype(float)

    def __add__(self, other: "Parts") -> "Parts":
        both = self.gradients.keys() & other.gradients.keys()
        sums = {k: self.gradients[k] + other.gradients[k] for k in both}
        return Parts(self.gradients | other.gradients | sums)


def split(items: Sequence[Any], *counts: int) -> list[list[Any]]:
    """Runs of the given lengths, and then the rest."""
    ends = np.cumsum([0, *counts]).tolist()
    return [list(items[start:end]) for start, end in zip(ends, [*ends[1:], None])]


def apply_loop(body: Graph, carry: list[Any], xs: list[Any], shared: list[Any], **plan: Any) -> list[Any]:
    """The last carries and the stacked results. `plan` is the `length`, and whether to go in `reverse`."""
    # The way back needs the carries that each step began with. If there is none, they are dropped as unused.
    whole = replace(body, outputs=[*body.outputs, *body.arguments[: len(carry)]])
    node = as_they_are(loop, [*carry, *xs, *shared], body=whole, carries=len(carry), scanned=len(xs), **plan)
    return [_result(node, k, end) for k, end in enumerate(body.outputs)]


def _result(node: Any, k: int, end: Node) -> Any:
    return output(node if end.dtype.kind == "f" else array_of(node), k=k)


def _in_python(*inputs: Any, body: Graph, carries: int, scanned: int, length: int, reverse: bool) -> Any:
    carry, xs, shared = split(inputs, carries, scanned)
    rows, direction = [], -1 if reverse else 1
    for i in range(length)[::direction]:
        carry, ys = split(run(body, [*carry, *(x[i] for x in xs), *shared]), carries)
        rows.append(ys)
    return (*carry, *(np.stack(column[::direction]) for column in zip(*rows)))


def _backwards(g: Parts, y: Any, *inputs: Any, body: Graph, carries: int, scanned: int, **plan: Any) -> Any:
    """Go through the steps in the other direction. Each is computed again, and then differentiated."""
    floats = [i for i, x in enumerate(body.arguments) if x.dtype.kind == "f"]
    carried = [i for i in floats if i < carries]
    summed = [i for i in floats if i >= carries + scanned]
    stacked = [i for i in floats if carries <= i < carries + scanned]
    used = sorted(k for k in g.gradients if k >= carries)

    def step_back(*arguments: Any) -> list[Any]:
        g_carry, totals, g_ys, given = split(arguments, len(carried), len(summed), len(used))
        given = [leaf(x, True) if i in floats else x for i, x in enumerate(given)]
        results = run(replace(body, runtime_checks=[]), given)
        pull = sum((results[k] * g_k).sum() for k, g_k in zip([*carried, *used], [*g_carry, *g_ys]))
        variables, found = [given[i] for i in floats], {}
        if isinstance(pull, Value) and variables:
            found = propagate_back_to(variables[-1].serial, pull, pull.dtype.type(1), unchecked_input_grads())
        share = {i: found[x] if x in found else _zeros(x) for i, x in zip(floats, variables)}
        totals = [total + share[i] for total, i in zip(totals, summed)]
        return [*(share[i] for i in carried), *totals, *(share[i] for i in stacked)]

    first = len(body.outputs) - carries
    starts = [_result(y, first + i, body.arguments[i]) for i in range(carries)]
    _, xs, shared = split(inputs, carries, scanned)
    carry = [g.gradients[i] if i in g.gradients else _zeros(inputs[i]) for i in carried]
    carry += [_zeros(inputs[i]) for i in summed]
    examples = [*(body.arguments[i] for i in carried + summed), *(body.outputs[k] for k in used)]
    with set_mode(grad_enabled=True):
        back = trace(step_back, [*examples, *body.arguments])
    xs = [*(g.gradients[k] for k in used), *starts, *xs]
    results = apply_loop(back, carry, xs, shared, length=plan["length"], reverse=not plan["reverse"])
    answers = dict(zip([*carried, *summed, *stacked], results))
    return [answers.get(i) for i in range(len(inputs))]


def _zeros(like: Any) -> Any:
    return np.broadcast_to(like.dtype.type(0), like.shape)[()]


class _Loop(Op):
    def __call__(self, /, *inputs: Any, **options: Any) -> Any:
        active = active_trace()
        if active is None:  # Each step is then recorded, and can be drawn.
            return _in_python(*inputs, **options)
        if any(isinstance(x, Value) for x in inputs):
            return apply(self, *inputs, **options)
        return active.add(self, inputs, options)


def _form_of_output(node: Node, k: int) -> Any:
    end, options = node.options["body"].outputs[k], node.options
    return end.shape if k < options["carries"] else (options["length"], *end.shape), end.dtype


# Both count as moves, which the zero-gradient convention passes over: the body's own steps see to it.
loop: Op = _Loop("scan", _in_python, _backwards, kind="move", variadic=True)
output: Op = Op(
    "scan output", lambda results, k: results[k], lambda g, y, node, k: Parts({k: g}), kind="move"
)
FORMS.update({loop: lambda *inputs, **options: ((), Parts.dtype), output: _form_of_output})


def _loop_over_rows(node: Node, rows: int, mapped: list[bool], *inputs: Any) -> Any:
    """Each step takes all the rows, and every carry has them."""
    body, carries, scanned = (node.options[key] for key in ("body", "carries", "scanned"))
    carry, xs, shared = split(inputs, carries, scanned)
    carry = repeated(carry, mapped, rows)
    xs = [x.swapaxes(0, 1) if has_rows else x for x, has_rows in zip(xs, mapped[carries:])]
    mapped = [True] * carries + mapped[carries:]
    examples = [Node((rows,) * has + x.shape, x.dtype) for x, has in zip(body.arguments, mapped)]
    body = trace(lambda *arguments: run_batched(body, arguments, mapped, rows), examples)
    return as_they_are(loop, [*carry, *xs, *shared], **node.options | {"body": body})


def _output_of_rows(node: Node, rows: int, mapped: list[bool], results: Any) -> Any:
    result = _result(results, node.options["k"], node)
    return result if node.options["k"] < node.inputs[0].options["carries"] else result.swapaxes(0, 1)


BATCHING_RULES.update({loop: _loop_over_rows, output: _output_of_rows})
