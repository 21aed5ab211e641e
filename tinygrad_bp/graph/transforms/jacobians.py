"""`jacobian`, `hessian` and `jvp`. They nest, and give arrays or Values, as `grad` does.

A Jacobian is a backward pass for each output element. If there are many, the pass is traced once and mapped
over the rows of an identity matrix. Forward mode is two backward passes: see `_linear_in_seed`.
"""

import contextlib
import functools
import math
from collections.abc import Callable

import numpy as np

from ...autograd import Value, grad, ops
from ...autograd.base.convert import as_numbers, same_but_for_ones
from ...autograd.base.mode import mode, set_mode
from ...autograd.base.trees import Structure, flatten, paths, unflatten
from ...autograd.base.types import Operand, Tree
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

FEW_PASSES = 8  # So many backward passes on arrays take less time than tracing one.
ELEMENTS_AT_ONCE = 2**17  # in one gradient: enough to hide Python's overhead, few enough to stay in the cache


def jacobian(f: Callable[..., Tree], argnums: Argnums = 0) -> Callable[..., Tree]:
    """The function that gives each output's derivative by each input, shaped `output.shape + input.shape`.

    Its cost grows with the number of outputs or of inputs, whichever are fewer.
    """
    check_function(f)

    def derivatives(*args: Tree, **kwargs: Tree) -> Tree:
        call = ForwardPass(f, argnums, args, kwargs)
        outputs, structure = outputs_of(call.result)
        call.look_for_outer_values(outputs)
        blocks = [jacobian_blocks(y, call.inputs, call.create_graph) for y in outputs]
        return unflatten([unflatten(map(call.for_caller, row), call.structure) for row in blocks], structure)

    return derivatives


def outputs_of(result: Tree) -> tuple[list[Value], Structure]:
    """The function's results and their structure. A list of scalars is one vector."""
    if type(result) is list and all(
        not isinstance(y, dict | list | tuple) and np.ndim(y) == 0 for y in result
    ):
        return [as_value(result)], None
    outputs, structure = flatten(result)
    return [as_value(y) for y in outputs], structure


def jacobian_blocks(y: Value, inputs: list[Value], create_graph: bool = False) -> list[Operand]:
    """The Jacobian of a recorded Value by each of some that it came from."""
    if y.size > 2 * sum([x.size for x in inputs]) + 2:  # Forward mode takes fewer passes.
        with contextlib.suppress(TypeError):  # It gives Values to a user's rule, which may not take them.
            seed, gradients = _linear_in_seed(y, inputs, create_graph)
            columns = [_reverse_mode(g, [seed], create_graph)[0].reshape(g.size, y.size) for g in gradients]
            return [block.T.reshape(y.shape + x.shape) for block, x in zip(columns, inputs)]
    return [
        block.reshape(y.shape + x.shape) for block, x in zip(_reverse_mode(y, inputs, create_graph), inputs)
    ]


@np.errstate(all="ignore")
def _reverse_mode(y: Value, inputs: list[Value], create_graph: bool) -> list[Operand]:
    """Each input's gradients from the elements of `y`, stacked."""

    def vjp(seed: Operand) -> list[Operand]:
        return gradients_at(inputs, y, seed, create_graph)

    def unit_seeds(start: int, count: int) -> np.ndarray:
        return np.eye(count, y.size, start, y.dtype).reshape(count, *y.shape)

    def mapped(nan_safe: bool) -> list[list[Operand]]:
        graph = trace(vjp, [Node(y.shape, y.dtype)], nan_safe)
        largest = max([math.prod(node.shape) for node in graph.steps], default=0)
        at_once = max(ELEMENTS_AT_ONCE // max(largest, y.size), 1) if mode.trace is None else y.size
        chunks = (unit_seeds(start, min(at_once, y.size - start)) for start in range(0, y.size, at_once))
        return [run_batched(graph, [seeds, *captured_inputs(graph)], [True], len(seeds)) for seeds in chunks]

    if not y.size:
        return [np.zeros((0, *x.shape), x.dtype) for x in inputs]
    if y.size > FEW_PASSES or create_graph or mode.trace is not None:
        with contextlib.suppress(TypeError):  # A user's rule may work on real arrays alone.
            chunks = nan_safe_if_needed(mapped)
            return [column[0] if len(column) == 1 else np.concatenate(column) for column in zip(*chunks)]
    rows = [vjp(unit_seeds(i, 1)[0]) for i in range(y.size)]
    return [np.stack(column) for column in zip(*rows)]


@np.errstate(all="ignore")
def _linear_in_seed(y: Value, inputs: list[Value], create_graph: bool) -> tuple[Value, list[Value]]:
    """A seed for `y`, and the inputs' gradients as a graph over it.

    The backward pass is linear in its seed, so differentiating it by the seed runs it in reverse. Without
    `create_graph`, the numbers of the forward pass are constants in that graph.
    """
    step = on_values(unchecked_input_grads(), {}) if create_graph else unchecked_input_grads()
    with set_mode(grad_enabled=True):
        # Any seed would do, but equal numbers can cancel to a zero that hides an infinite derivative.
        seed = leaf(np.sqrt(np.arange(2, y.size + 2, dtype=y.dtype)).reshape(y.shape)[()], True)
        since = max([x.serial for x in inputs], default=y.serial)
        found = propagate_back_to(since, y, seed, step)
        return seed, [as_value(found[x] if x in found else np.zeros(x.shape, x.dtype)) for x in inputs]


def hessian(f: Callable[..., Tree], argnums: Argnums = 0) -> Callable[..., Tree]:
    """The function that gives all second derivatives of `f`, which returns one number."""
    return jacobian(grad(f, argnums), argnums)


def jvp(f: Callable[..., Tree], x: Tree, v: Tree) -> tuple[Tree, Tree]:
    """`(f(x), the derivative of f at x along v)`. `v` has the shape and nesting of `x`.

    >>> print(*jvp(lambda x: x**2, 3.0, 0.5))
    9.0 3.0

    For a function of several arguments, pack them: `jvp(lambda pair: f(*pair), (a, b), (da, db))`.
    """
    check_function(f)
    call = ForwardPass(f, 0, (x,), {})
    given, nesting = flatten(v)
    by_path = {at: d if isinstance(d, Value) else as_numbers(d, "v") for at, d in zip(paths(nesting), given)}
    shapes = {at: x.shape for at, x in zip(paths(call.structure), call.inputs)}
    fits = (same_but_for_ones(by_path[at].shape, shapes[at]) for at in shapes)
    if by_path.keys() != shapes.keys() or not all(fits):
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
    tangents = []
    for y in outputs:
        seed, gradients = _linear_in_seed(y, call.inputs, call.create_graph)
        parts = [gradients_at([seed], g, d, call.create_graph)[0] for g, d in zip(gradients, directions)]
        tangents.append(functools.reduce(ops.add, parts))
    result = unflatten(map(call.for_caller, outputs), structure)
    return result, unflatten(map(call.for_caller, tangents), structure)
