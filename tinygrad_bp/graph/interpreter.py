"""Running a graph. On arrays that computes it, on Values it records too, and under a trace it copies it."""

from collections.abc import Callable, Sequence
from typing import Any

from ..autograd import Op, Value
from ..autograd.base.mode import rules_out, runtime_check
from ..autograd.internals.storage import grad_of
from ..autograd.value import leaf
from .nodes import Grad, Graph, Node
from .tracer import Tracer


class NaNInGradient(ArithmeticError):
    """A rare case has come up, such as a NaN in a gradient. A careful trace handles it."""


def computed(node: Node, operands: list[Any]) -> Any:
    assert node.op is not None
    return node.op(*operands, **node.options)


def run(
    graph: Graph, inputs: Sequence[Any], compute: Callable[[Node, list[Any]], Any] = computed
) -> list[Any]:
    """The outputs, given the arguments and then what the graph captured."""
    known = dict(zip(graph.inputs, inputs, strict=True))
    last_reader: dict[Node, Any] = {x: node for node in graph.steps for x in node.inputs}
    last_reader.update(dict.fromkeys(graph.ends))

    def result_of(node: Node) -> Any:
        return known[node] if node.data is None else node.data[()]

    for node in graph.steps:
        result = compute(node, [result_of(x) for x in node.inputs])
        # An array takes the dtype of a Value that it meets, which two stand-ins did not do.
        known[node] = (
            result if getattr(result, "dtype", node.dtype) == node.dtype else result.astype(node.dtype)
        )
        for x in node.inputs:
            if last_reader[x] is node:
                known.pop(x, None)
    if not all(runtime_check(result_of(node)) for node in graph.runtime_checks):
        raise ValueError("A label, index or weight is out of range.")
    for case in map(result_of, graph.rare_cases):
        if not rules_out(case if isinstance(case, Tracer) else case.any()):
            raise NaNInGradient
    return [result_of(node) for node in graph.outputs]


def current(graph: Graph) -> list[Any]:
    """What the graph captured, as it is now."""
    return [grad_of(source.value) if isinstance(source, Grad) else source for source in graph.captured]


def as_they_are(op: Op, inputs: Sequence[Any], /, **options: Any) -> Any:
    """Record an op whose inputs keep their dtypes. As plain constants they would take those of the Values."""
    if any(isinstance(x, Value) for x in inputs):
        inputs = [x if isinstance(x, Value) else leaf(x.copy(), False) for x in inputs]
    return op(*inputs, **options)
