"""`jacobian`, `hessian` and `jvp`. They nest, and give arrays or Values, as `grad` does.

A Jacobian is the backward pass, traced once and mapped over the rows of an identity matrix.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...autograd import Value, grad, ops
from ...autograd.base.convert import as_numbers, same_but_for_ones
from ...autograd.base.mode import mode, set_mode
from ...autograd.base.trees import flatten, paths, unflatten
from ...autograd.functional.gradients import (
    Argnums,
    ForwardPass,
    as_value,
    check_function,
    gradients_at,
    on_values,
    propagate_back_to,
)
from ...autograd.internals.nan_safe import unchecked_input_grads
from ...autograd.internals.storage import array_of
from ...autograd.value import leaf
from ..interpreter import captured_inputs
from ..nodes import Node
from ..trace import trace
from .batching import nan_safe_if_needed, run_batched

ELEMENTS_AT_ONCE = 2**17  # in one gradient: enough to hide Python's overhead, few enough to stay in the cache


def jacobian(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """The function that gives each output's derivative by each input, shaped `output.shape + input.shape`.

    Its cost grows with the number of outputs or of inputs, whichever are fewer.
    """
    check_function(f)

    def derivatives(*args: Any, **kwargs: Any) -> Any:
        call = ForwardPass(f, argnums, args, kwargs)
        outputs, structure = outputs_of(call.result)
        call.look_for_outer_values(outputs)
        blocks = [jacobian_blocks(y, call.inputs, call.create_graph) for y in outputs]
        return unflatten([unflatten(map(call.for_caller, row), call.structure) for row in blocks], structure)

    return derivatives


def outputs_of(result: Any) -> tuple[list[Value], Any]:
    """The function's results and their structure. A list of scalars is one vector."""
    if type(result) is list and all(
        not isinstance(y, dict | list | tuple) and np.ndim(y) == 0 for y in result
    ):
        return [as_value(result)], None
    outputs, structure = flatten(result)
    return [as_value(y) for y in outputs], structure


def jacobian_blocks(y: Value, inputs: list[Value], create_graph: bool = False) -> list[Any]:
    """The Jacobian of a recorded Value by each of some that it came from."""
    if y.size > 2 * sum([x.size for x in inputs]) + 2:
        with contextlib.suppress(TypeError):  # A user's rule may work on arrays alone. Rows need no more.
            seed, gradients = _linear_in_seed(y, inputs)
            columns = [_rows(g, [seed], create_graph)[0].reshape(g.size, y.size) for g in gradients]
            return [block.T.reshape(y.shape + x.shape) for block, x in zip(columns, inputs)]
    return [block.reshape(y.shape + x.shape) for block, x in zip(_rows(y, inputs, create_graph), inputs)]


@np.errstate(all="ignore")
def _rows(y: Value, inputs: list[Value], create_graph: bool) -> list[Any]:
    """Each input's gradients from the elements of `y`, stacked."""

    def pull(seed: Any) -> list[Any]:
        return gradients_at(inputs, y, seed, create_graph)

    def units(start: int, count: int) -> np.ndarray:
        return np.eye(count, y.size, start, y.dtype).reshape(count, *y.shape)

    def mapped(nan_safe: bool) -> list[list[Any]]:
        graph = trace(pull, [Node(y.shape, y.dtype)], nan_safe)
        largest = max([math.prod(node.shape) for node in graph.steps], default=0)
        at_once = max(y.size if mode.trace is not None else ELEMENTS_AT_ONCE // max(largest, y.size), 1)
        counts = {start: min(at_once, y.size - start) for start in range(0, y.size, at_once)}
        return [
            run_batched(graph, [units(i, n), *captured_inputs(graph)], [True], n) for i, n in counts.items()
        ]

    if not y.size:
        return [np.zeros((0, *x.shape), x.dtype) for x in inputs]
    try:
        blocks = nan_safe_if_needed(mapped)
    except TypeError:  # A user's rule may work on real arrays alone.
        blocks = [[g[None] for g in pull(units(i, 1)[0])] for i in range(y.size)]
    return [column[0] if len(column) == 1 else np.concatenate(column) for column in zip(*blocks)]


@np.errstate(all="ignore")
def _linear_in_seed(y: Value, inputs: list[Value]) -> tuple[Value, list[Value]]:
    """A seed for `y`, and the inputs' gradients as a graph over it.

    The backward pass is linear in its seed, so differentiating it by the seed runs it in reverse.
    """
    with set_mode(grad_enabled=True):
        # Any seed would do, but equal numbers can cancel to a zero that hides an infinite slope.
        seed = leaf(np.sqrt(np.arange(2, y.size + 2, dtype=y.dtype)).reshape(y.shape)[()], True)
        since = max([x.serial for x in inputs], default=y.serial)
        found = propagate_back_to(since, y, seed, on_values(unchecked_input_grads(), {}))
        return seed, [as_value(found[x] if x in found else np.zeros(x.shape, x.dtype)) for x in inputs]


def hessian(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """The function that gives all second derivatives of `f`, which returns one number."""
    return jacobian(grad(f, argnums), argnums)


def jvp(f: Callable[..., Any], x: Any, v: Any) -> tuple[Any, Any]:
    """`(f(x), the derivative of f at x along v)`. `v` has the shape and nesting of `x`.

    >>> print(*jvp(lambda x: x**2, 3.0, 0.5))
    9.0 3.0

    For a function of several arguments, pack them: `jvp(lambda pair: f(*pair), (a, b), (da, db))`.
    """
    call = ForwardPass(f, 0, (x,), {})
    given, nesting = flatten(v)
    by_path = {at: d if isinstance(d, Value) else as_numbers(d, "v") for at, d in zip(paths(nesting), given)}
    shapes = {at: x.shape for at, x in zip(paths(call.structure), call.inputs)}
    if by_path.keys() != shapes.keys() or not all(
        same_but_for_ones(by_path[at].shape, shapes[at]) for at in shapes
    ):
        raise ValueError(
            f"jvp needs v shaped and nested like x: x has {unflatten(shapes.values(), call.structure)} "
            f"and v has {unflatten([d.shape for d in by_path.values()], nesting)}."
        )
    directions = [by_path[at] for at in shapes]
    outputs, structure = outputs_of(call.result)
    call.look_for_outer_values(outputs)
    call.create_graph |= mode.grad_enabled and any(isinstance(d, Value) for d in directions)
    directions = [
        (d if call.create_graph else array_of(d)).astype(x.dtype).reshape(x.shape)[()]
        for d, x in zip(directions, call.inputs)
    ]
    changes = []
    for y in outputs:
        seed, gradients = _linear_in_seed(y, call.inputs)
        parts = [gradients_at([seed], g, d, call.create_graph)[0] for g, d in zip(gradients, directions)]
        changes.append(functools.reduce(ops.add, parts))
    return unflatten(map(call.for_caller, outputs), structure), unflatten(
        map(call.for_caller, changes), structure
    )
