"""Fused layers: a large convolution, normalisation, GELU or recurrence is recorded as one node.

Such a layer is written once, as a plain function of Values. A small call records that function's ops, like
any other code. A large one is fused: it works on a block of samples at a time, it runs as machine code once
it is hot, and it keeps no inner results that it cannot afford to. Its gradient comes from differentiating the
same function. The tools that look inside a graph call `unfused` first, so they show the same ops at any size.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..autograd import Op, Value, grad, no_grad
from ..autograd.base.allocator import tune_allocator
from ..autograd.base.mode import mode, set_mode
from ..autograd.base.types import GraphArray, Operand
from ..autograd.functional.gradients import ForwardPass, gradients_at
from ..autograd.internals.inputs import unpack
from ..autograd.internals.storage import array_of
from ..autograd.internals.traversal import ancestors
from ..autograd.value import constant, leaf, node
from ..compiler.hot import Job, count_call
from ..graph.transforms.scan import mark_as_result, steps_ending_in

# These count the numbers in a layer's largest array, such as a convolution's windows.
FEWEST_FUSED = 2**15
MOST_IN_A_BLOCK = 5_000_000

Layer = Callable[..., tuple[Value, ...]]


def fused(
    layer: object, function: Layer, *, size: int, by_sample: bool, **arguments: Any
) -> tuple[Value, ...]:
    """`function(**arguments)`, whose largest array holds `size` numbers. The other arguments are settings.

    `by_sample` says that it has one result, and treats the rows of its first argument apart.
    """
    if size < FEWEST_FUSED or mode.trace is not None:
        return function(**arguments)
    if mode.grad_enabled and (mode.differentiating or not mode.fuses_layers):  # These read the graph.
        return function(**arguments)
    operands = {name: x for name, x in arguments.items() if isinstance(x, GraphArray | np.ndarray)}
    settings = {name: x for name, x in arguments.items() if name not in operands}
    inputs, arrays, needs_input_grad = unpack(fused_op, tuple(operands.values()))
    argnums = tuple(i for i, needed in enumerate(needs_input_grad) if needed and mode.grad_enabled)
    job = count_call(layer, (function, argnums, *settings.items(), *((x.shape, x.dtype) for x in arrays)))
    blocks = min(math.ceil(size / MOST_IN_A_BLOCK), len(arrays[0])) if by_sample else 1
    call = _Call(partial(_by_position, function, tuple(operands), settings), argnums, blocks, job)
    results = []
    for k, y in enumerate(call.forward(arrays)):
        options = {"call": call, "k": k}
        if argnums:
            results.append(node(y, fused_op, inputs, (y, *arrays), needs_input_grad, options))
        else:
            results.append(constant(y, fused_op, inputs, arrays, options))
    return tuple(results)


def _by_position(function: Layer, names: Sequence[str], settings: dict[str, Any], *inputs: Operand) -> Any:
    values = [x if isinstance(x, Value) else leaf(x, False) for x in inputs]
    return function(**dict(zip(names, values)), **settings)


class _Call:
    """One fused call of `function`, whose inputs at `argnums` need a gradient."""

    recorded: ForwardPass | None = None  # its inner graph, if that was kept

    def __init__(self, function: Layer, argnums: tuple[int, ...], blocks: int, job: Job) -> None:
        self.function, self.argnums, self.blocks, self.job = function, argnums, blocks, job
        self.is_hot = job.is_hot

    def _run(self, name: object, function: Callable[..., Any], *arrays: Operand) -> Any:
        return self.job.run(name, function, *arrays) if self.is_hot else function(*arrays)

    def _slices(self, x: Operand) -> list[slice]:
        rows = math.ceil(len(x) / self.blocks)
        return [slice(start, start + rows) for start in range(0, len(x), rows)]

    def forward(self, arrays: Sequence[Operand]) -> list[Operand]:
        tune_allocator(*arrays)
        (x, *rest), forward = arrays, partial(_results, self.function)
        if self.blocks > 1:
            y = None
            for rows in self._slices(x):
                (part,) = self._run("forward", forward, x[rows], *rest)
                y = np.empty_like(part, shape=(len(x), *part.shape[1:])) if y is None else y
                y[rows] = part
            return [y]
        if self.argnums and not self.is_hot:  # NumPy would be slow to compute it all again.
            self.recorded = ForwardPass(self.function, self.argnums, arrays, {})
            return [array_of(y) for y in self.recorded.result]
        return self._run("forward", forward, *arrays)

    def vjp(self, k: int, g: Operand, *inputs: Operand) -> list[Operand]:
        """The gradient of each input, given that of result `k`."""
        (x, *rest), vjp = inputs, partial(_vjp, self.function, self.argnums, k)
        if any(isinstance(operand, GraphArray) for operand in (g, *inputs)):  # for a higher derivative
            grads = vjp(g, *inputs)
        elif self.recorded:
            grads = gradients_at(self.recorded.inputs, self.recorded.result[k], g)
        elif self.blocks == 1:
            grads = self._run(k, vjp, g, *inputs)
        else:
            grads = [np.zeros_like(inputs[i]) for i in self.argnums]
            for rows in self._slices(x):
                for i, total, part in zip(self.argnums, grads, self._run(k, vjp, g[rows], x[rows], *rest)):
                    if i == 0:
                        total[rows] = part
                    else:  # A weight serves every block.
                        total += part
        by_position = dict(zip(self.argnums, grads))
        return [by_position.get(i) for i in range(len(inputs))]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Call, (self.function, self.argnums, self.blocks, Job())


def _results(function: Layer, *arrays: Operand) -> list[Operand]:
    with no_grad():
        return [array_of(y) for y in function(*arrays)]


def _vjp(function: Layer, argnums: tuple[int, ...], k: int, g: Operand, *inputs: Operand) -> Operand:
    return grad(lambda *given: (function(*given)[k] * g).sum(), argnums)(*inputs)


fused_op = Op(
    "fused layer",
    lambda *inputs, call, k: _results(call.function, *inputs)[k],
    lambda g, y, *inputs, call, k: call.vjp(k, g, *inputs),
    kind="other",
    variadic=True,
)


def unfused(root: Value) -> list[Value]:
    """Put the ops of each fused layer in its place in the graph, and return `ancestors(root)`."""
    nodes = ancestors(root)
    results: dict[_Call, list[Value]] = {}
    for value in nodes:
        if value.op is fused_op and value.inputs:
            results.setdefault(value.options["call"], []).append(value)
    for call, values in results.items():
        _unfuse(call, values)
    return ancestors(root) if results else nodes


@set_mode(grad_enabled=True)
@np.errstate(all="ignore")
def _unfuse(call: _Call, results: list[Value]) -> None:
    """Call the function again on the saved arrays, and link the nodes that it records into the graph."""
    first, serial = results[0], results[0].serial
    copies = [leaf(array, i in call.argnums) for i, array in enumerate(first.saved[1:])]
    again = call.function(*copies)
    outer = dict(zip(copies, first.inputs))  # for a node of the new graph, what takes its place
    inner = [x for x in ancestors(*again) if x not in outer]
    outer |= {again[value.options["k"]]: value for value in results}
    before, last = copies[-1].serial, inner[-1].serial

    def in_place(new: float) -> Any:
        """A serial that comes after the layer's inputs, and before all that uses it."""
        return serial - 1 + (new - before) / (last - before)

    for x in inner:
        value, steps = outer.get(x, x), steps_ending_in(x)
        value.inputs = tuple(outer.get(y, y) if isinstance(y, Value) else y for y in x.inputs)
        value.op, value.options, value.origin = x.op, x.options, first.origin
        value.saved, value.needs_input_grad = x.saved, x.needs_input_grad
        value.serial = in_place(x.serial)
        for step in steps:
            mark_as_result(value, step._replace(start=in_place(step.start), scope=first.scope))
