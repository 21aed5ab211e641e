"""Running a graph, one op at a time.

On arrays that computes its outputs. On Values it also records them for a backward pass, and under a trace it
copies the graph into the new one. `run` does this once; an `Interpreter` is prepared once and run many times.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import filterfalse
from typing import Any

from ..autograd import Op, Value
from ..autograd.base.mode import assume_false, runtime_check
from ..autograd.base.types import Operand
from ..autograd.internals.storage import grad_of
from ..autograd.value import leaf
from .nodes import Grad, Graph, Node
from .tracer import Tracer

Compute = Callable[[Node, list[Operand]], Operand]  # a step and its operands -> its result


class NaNInGradient(ArithmeticError):
    """A graph met a NaN that it was traced not to expect. Trace the function again with `nan_safe`."""


def forward_of(node: Node) -> Callable[..., Operand]:
    """The quickest function for a step: its op's NumPy forward, which takes plain arrays only."""
    assert node.op is not None
    return partial(node.op.forward, **node.options) if node.options else node.op.forward


class Interpreter:
    """A graph as a flat list of calls. Each node has a slot in a list, which holds its result during a run.

    `function_for(step)` is asked once for each step, and gives the function from its operands to its result.
    """

    def __init__(
        self, graph: Graph, function_for: Callable[[Node], Callable[..., Operand]] = forward_of
    ) -> None:
        self.graph = graph
        inputs, constants = graph.inputs, graph.constants
        self.slots = slots = {node: i for i, node in enumerate([*inputs, *constants, *graph.steps])}
        self._constants = [node.data[()] for node in constants]
        self._input_count = len(inputs)
        self._calls = []  # for each step: its function, its operands' slots, and the slots to free after it
        read_later = {slots[node] for node in graph.all_outputs}
        for node in reversed(graph.steps):
            sources = tuple(map(slots.__getitem__, node.inputs))
            last_uses = tuple(filterfalse(read_later.__contains__, sources))
            self._calls.append((function_for(node), sources, last_uses))
            read_later.update(sources)
        self._calls.reverse()

    def __call__(self, inputs: Sequence[Operand]) -> list[Operand]:
        """The outputs, given the arguments and then what the graph captured. A failed check raises."""
        graph, slots, results = self.graph, self.slots, self.results(inputs, keep_all=False)
        for node in graph.runtime_checks:
            if not runtime_check(results[slots[node]]):
                raise ValueError("A label, index or weight is out of range.")
        for node in graph.nan_checks:
            found = results[slots[node]]
            if not assume_false(found if isinstance(found, Tracer) else found.any()):
                raise NaNInGradient
        return [results[slots[node]] for node in graph.outputs]

    def results(self, inputs: Sequence[Operand], keep_all: bool = True) -> list[Operand]:
        """Every node's result, by its slot. Without `keep_all`, each is freed after its last use."""
        assert len(inputs) == self._input_count
        results = [*inputs, *self._constants]
        for function, sources, last_uses in self._calls:
            if len(sources) == 2:  # the usual case, which is quicker written out
                results.append(function(results[sources[0]], results[sources[1]]))
            else:
                results.append(function(*map(results.__getitem__, sources)))
            if not keep_all:
                for slot in last_uses:
                    results[slot] = None
        return results


def computed(node: Node, operands: list[Operand]) -> Operand:
    """Call a step's op, on arrays, Values or tracers."""
    assert node.op is not None
    return node.op(*operands, **node.options)


def run(graph: Graph, inputs: Sequence[Operand], compute: Compute = computed) -> list[Operand]:
    """Run a graph once, on arrays, Values or tracers. A transform passes its own `compute`."""
    return Interpreter(graph, lambda node: partial(_in_traced_dtype, compute, node))(inputs)


def _in_traced_dtype(compute: Compute, node: Node, *operands: Operand) -> Operand:
    """An array takes the dtype of a Value that it meets, where their two tracers were promoted."""
    result = compute(node, list(operands))
    return result if getattr(result, "dtype", node.dtype) == node.dtype else result.astype(node.dtype)


def captured_inputs(graph: Graph) -> list[Operand]:
    """The inputs that follow the arguments: the Values, gradients and tracers that the graph captured."""
    return [grad_of(source.value) if isinstance(source, Grad) else source for source in graph.captured]


def apply_keeping_dtypes(op: Op, inputs: Sequence[Operand], /, **options: Any) -> Operand:
    """`op(*inputs)`, except that plain arrays are not cast to the dtype of the Values among the inputs."""
    if any(isinstance(x, Value) for x in inputs):
        inputs = [x if isinstance(x, Value) else leaf(x.copy(), False) for x in inputs]
    return op(*inputs, **options)
