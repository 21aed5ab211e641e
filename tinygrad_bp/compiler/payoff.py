"""Whether compiling pays, judged from the graphs alone. The times are in microseconds, and only rough."""

import math

from ..graph.nodes import Graph
from ..graph.transforms.loops import loop
from .instructions import elementwise

FEWEST_STEPS = 8  # Tracing alone takes as long as a few.


def repays_compiling(graphs: list[Graph], calls: float) -> bool:
    """Whether to compile these graphs, if the first will be called this often."""
    return calls > calls_to_repay(graphs)


def calls_to_repay(graphs: list[Graph]) -> float:
    saved = _saved(graphs[0])
    return (10_000 + 500 * sum(map(_length, graphs))) / saved if saved > 0 else math.inf


def _saved(graph: Graph) -> float:
    """Python's time for each op, and NumPy's for passing over its result; less where NumPy is the quicker."""
    total = 0.0
    for node in graph.steps:
        if node.op is loop:
            total += node.options["length"] * _saved(node.options["body"])
        total += 1.5 + math.prod(node.shape) * (-5e-3 if elementwise.cost(node) > 100 else 3e-4)
    return total


def _length(graph: Graph) -> int:
    return sum(1 + _length(node.options["body"]) if node.op is loop else 1 for node in graph.steps)
