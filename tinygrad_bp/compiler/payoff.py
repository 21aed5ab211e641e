"""Estimate from a graph whether compiling it will save more time than it takes. Times are in microseconds."""

import math

import numpy as np

from ..autograd import Value
from ..autograd.internals.traversal import ancestors
from ..graph.nodes import Graph
from ..graph.transforms.loops import loop
from .instructions import elementwise

FEWEST_STEPS = 8  # Tracing alone takes as long as a few.
COMPILE_TIME, COMPILE_TIME_PER_OP = 10_000, 500
SAVED_PER_OP = 1.5  # Python's overhead
SAVED_PER_ELEMENT = 3e-4  # NumPy's pass over each result
MOST_OPS_PER_VALUE = 10  # in a step: the forward op, and those of its gradient or its update
LOST_PER_LIBM_ELEMENT = 5e-3  # NumPy is quicker than calling the C library for each element.
MAYBE_TOO_FEW_STEPS = (COMPILE_TIME / MOST_OPS_PER_VALUE + COMPILE_TIME_PER_OP) / SAVED_PER_OP


def repays_compiling(graphs: list[Graph], calls: float) -> bool:
    """Whether to compile these graphs, if the first will be called this often."""
    return calls > calls_to_repay(graphs)


def calls_to_repay(graphs: list[Graph]) -> float:
    """How many calls of the first graph save the time that compiling them all takes."""
    saved = _saved_per_call(graphs[0])
    if saved <= 0:
        return math.inf
    return (COMPILE_TIME + COMPILE_TIME_PER_OP * sum(map(_op_count, graphs))) / saved


def fewest_steps_to_repay(loss: Value) -> float:
    """A hopeful `calls_to_repay` for a training step, from the graph of its loss, with no tracing.

    It is at most MAYBE_TOO_FEW_STEPS.
    """
    values = ancestors(loss)
    saved = sum(SAVED_PER_OP + value.size * SAVED_PER_ELEMENT for value in values)
    # Like ops may be the turns of a `scan`, which is compiled once.
    distinct = {(value.op, *map(np.shape, value.saved)) if value.op else value for value in values}
    return (COMPILE_TIME / MOST_OPS_PER_VALUE + COMPILE_TIME_PER_OP * len(distinct)) / saved


def _saved_per_call(graph: Graph) -> float:
    total = 0.0
    for node in graph.steps:
        if node.op is loop:
            total += node.options["length"] * _saved_per_call(node.options["body"])
        calls_libm = elementwise.cost(node) >= elementwise.LIBM_COST
        per_element = -LOST_PER_LIBM_ELEMENT if calls_libm else SAVED_PER_ELEMENT
        total += SAVED_PER_OP + math.prod(node.shape) * per_element
    return total


def _op_count(graph: Graph) -> int:
    return sum(1 + _op_count(node.options["body"]) if node.op is loop else 1 for node in graph.steps)
