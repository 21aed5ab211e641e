"""An Interpreter is prepared once, and then runs its graph on any arrays of the traced shapes."""

import weakref

import numpy as np
from numpy.testing import assert_array_equal

from tinygrad_bp.graph.interpreter import Interpreter, forward_of
from tinygrad_bp.graph.trace import trace


def function(x):
    h = np.tanh(x)
    return [np.exp(h * h + 1).sum(), x, np.float64(2)]


def test_it_serves_many_inputs_and_gives_any_step_on_request():
    graph = trace(function, [np.ones(3)])
    interpreter = Interpreter(graph)
    for x in np.arange(6.0).reshape(2, 3):
        for found, expected in zip(interpreter([x]), function(x), strict=True):
            assert_array_equal(found, expected)
        assert_array_equal(interpreter.results([x])[interpreter.slots[graph.steps[0]]], np.tanh(x))


def test_a_result_is_freed_after_its_last_use():
    operands_seen, alive = [], []

    def watched(node):
        def step(*operands):
            operands_seen.append(weakref.ref(operands[0]))
            alive.append(sum(ref() is not None for ref in operands_seen[1:]))  # The first is the caller's.
            return forward_of(node)(*operands)

        return step

    Interpreter(trace(function, [np.ones(3)]), watched)([np.ones(3)])
    assert max(alive) == 1
