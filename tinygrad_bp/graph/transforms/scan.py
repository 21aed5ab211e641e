"""`scan`: a loop with a carry, as in JAX.

Called eagerly it is a Python loop. Under a trace, its function is traced into a graph of its own, the body,
and the whole loop becomes one node (see `loops.py`).
"""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from types import CodeType
from typing import NamedTuple

import numpy as np

from ...autograd import Value
from ...autograd.base.convert import explain_lost_labels
from ...autograd.base.mode import Scope, mode
from ...autograd.base.types import Operand, Tree
from ...autograd.internals.storage import array_of, assign, assign_grad
from ...autograd.value import leaf, next_serial
from ..guards.purity import pure_trace
from ..interpreter import captured_inputs
from ..nodes import Grad, Graph, Node
from ..trace import trace
from .arguments import FlatTree, common_length, like_traced, users_line
from .batching import row_like
from .loops import apply_loop, split

Leaves = list[Operand]


class TimeStep(NamedTuple):
    """One step of an eager scan. It made the Values whose serials follow `start`, up to its last result."""

    scan: object  # the same for all the steps of one call
    number: int  # from 1
    length: int
    start: float
    scope: Scope | None
    result: int  # which of its results this is, the carry's first


class _ResultOrigin(tuple[CodeType | str, int, Scope | None]):
    """The origin of a step's result. Only results are marked, so that the other nodes cost nothing."""

    steps: tuple[TimeStep, ...]


def steps_ending_in(value: Value) -> tuple[TimeStep, ...]:
    """The steps that returned this Value: several, if scans are nested."""
    return value.origin.steps if isinstance(value.origin, _ResultOrigin) else ()


def mark_as_result(value: Value, step: TimeStep) -> None:
    origin = _ResultOrigin(value.origin)
    origin.steps = (*steps_ending_in(value), step)
    value.origin = origin


def scan(
    f: Callable[[Tree, Tree], Tree], init: Tree, xs: Tree, length: int | None = None
) -> tuple[Tree, Tree]:
    """Run `carry, y = f(carry, x)` for each row `x` of `xs`. Returns the last carry, and the `y`s stacked.

    >>> total, running = scan(lambda total, x: (total + x, total + x), 0.0, [1.0, 2.0, 3.0])
    >>> print(total, running)
    6.0 [1. 3. 6.]

    The carry starts as `init` and keeps its shape. It, `xs` and `y` may be tuples and dicts, or None.
    With no `xs`, give the number of steps as `length`. On its own this is a Python loop; under `jit`,
    `fit` and `vmap`, `f` is traced, so that the time to compile does not grow with the length.
    """
    if not callable(f):
        raise TypeError(f"scan needs a function f(carry, x) that returns (carry, y), not {f!r}.")
    steps = _Scan(f, FlatTree(init, "carry"), FlatTree(xs, "xs"))
    length = _length(steps.xs, length)
    run = steps.traced if mode.trace is not None or not length else steps.in_python
    try:
        carry, ys = run(steps.init.leaves, steps.xs.leaves, length)
    except Exception as error:
        explain_lost_labels(error, (init, xs))
        raise
    return steps.init.with_leaves(carry), steps.ys.with_leaves(ys)


def _length(xs: FlatTree, length: int | None) -> int:
    if length is not None and not (isinstance(length, Integral) and int(length) >= 0):
        raise ValueError(f"scan's length must be a whole number of 0 or more, not {length!r}.")
    for name, x in zip(xs.names, xs.leaves):
        if not x.ndim:
            raise ValueError(
                f"scan, at {users_line()}, takes {name} row by row, but it is a single number. "
                "For a number of steps, pass xs=None and length=."
            )
    lengths = {name: len(x) for name, x in zip(xs.names, xs.leaves)}
    if length is None and not lengths:
        raise ValueError("scan needs rows in xs, or the number of steps as length=.")
    if length is not None:
        lengths["length="] = int(length)
    return common_length("scan", lengths)


class _Scan:
    """One call of `scan`, on flat lists of leaves. `carry` and `ys` are what the latest step returned."""

    def __init__(self, f: Callable[[Tree, Tree], Tree], init: FlatTree, xs: FlatTree) -> None:
        self.f, self.init, self.xs = f, init, xs
        self.ys: Tree = None

    def step(self, carry: Leaves, row: Leaves) -> tuple[Leaves, Leaves]:
        answer = self.f(self.init.with_leaves(carry), self.xs.with_leaves(row))
        if not (isinstance(answer, tuple | list) and len(answer) == 2):
            raise TypeError(
                f"The function that scan runs at {users_line()} must return a pair (carry, y). "
                "With nothing to collect, return (carry, None)."
            )
        new, ys = FlatTree(answer[0], "carry"), FlatTree(answer[1], "y")
        _check_same(self.init, new, "goes in as {} but comes out as {}. Start it in the form that it keeps")
        if self.ys is not None:
            _check_same(self.ys, ys, "is {} at one step but {} at another, so it cannot be stacked")
        self.carry, self.ys = new.leaves, ys
        return self.carry, ys.leaves

    def in_python(self, carry: Leaves, xs: Leaves, length: int) -> tuple[Leaves, Leaves]:
        rows, carry = [], [x if isinstance(x, Value) else x.copy() for x in carry]  # `f` may write to them.
        this_scan = object()
        for i in range(length):
            start = next_serial()
            carry, ys = self.step(carry, [x[i] for x in xs])
            for k, result in enumerate((*carry, *ys)):
                if isinstance(result, Value) and result.inputs and result.serial > start:
                    mark_as_result(result, TimeStep(this_scan, i + 1, length, start, mode.scope, k))
            rows.append([y.copy() if _may_change(y) else y for y in ys])
        return carry, [np.stack(column) for column in zip(*rows)]

    def traced(self, carry: Leaves, xs: Leaves, length: int) -> tuple[Leaves, Leaves]:
        body = self._body(carry, xs)
        if not length:
            return carry, [like_traced(np.zeros((0, *y.shape), y.dtype), y) for y in self.ys.leaves]
        if not _can_repeat(body, carry, self.carry):
            return self._with_first_step_peeled(carry, xs, length)
        promoted = list(map(_promoted, carry, self.carry))
        if any(new is not old for new, old in zip(promoted, carry)):
            return self.traced(promoted, xs, length)
        carry, ys = _as_loop(body, carry, xs, length)
        return list(map(like_traced, carry, self.carry)), list(map(like_traced, ys, self.ys.leaves))

    def _body(self, carry: Leaves, xs: Leaves) -> Graph:
        def flat(*arguments: Operand) -> Leaves:
            copies = [x if isinstance(x, Value) else x.copy() for x in arguments]  # `f` may write to them.
            new, ys = self.step(*split(copies, len(carry)))
            return [*new, *ys]

        names = [f"scan's {name}" for name in (*self.init.names, *self.xs.names)]
        # Whatever it starts as, a later step's carry may want a gradient.
        starts = [leaf(x, True) if isinstance(x, Value) else x for x in carry]
        examples, name = [*starts, *map(row_like, xs)], f"The function that scan runs at {users_line()}"
        return pure_trace(lambda: trace(flat, examples, names=names), [self.f], name)[0]

    def _with_first_step_peeled(self, carry: Leaves, xs: Leaves, length: int) -> tuple[Leaves, Leaves]:
        """The first step differs from the rest, as when it finds no gradients and leaves some."""
        carry, first = self.in_python(carry, xs, 1)
        carry, rest = self.traced(carry, [x[1:] for x in xs], length - 1)
        return carry, [np.concatenate(pair) for pair in zip(first, rest)]


def _may_change(y: Operand) -> bool:
    """Whether a later step could write to a result, as to an array or a parameter."""
    return y.op is None if isinstance(y, Value) else bool(y.ndim)


def _check_same(old: FlatTree, new: FlatTree, problem: str) -> None:
    if old.layout != new.layout:
        name, before, after = old.name, str(old), str(new)
    else:
        changed = [i for i, (a, b) in enumerate(zip(old.leaves, new.leaves)) if a.shape != b.shape]
        if not changed:
            return
        i = changed[0]
        name, before, after = old.names[i], f"shape {old.leaves[i].shape}", f"shape {new.leaves[i].shape}"
    raise ValueError(f"In the scan at {users_line()}, {name} {problem.format(before, after)}.")


def _can_repeat(body: Graph, carry: Leaves, new: Leaves) -> bool:
    """Whether a step leaves the same kinds of gradients and carry as it found, so that it can be repeated."""
    for state, node in body.assigned.items():
        found = body.captured.get(state)
        if found and (node is None or (node.shape, node.dtype) != (found.shape, found.dtype)):
            return False
        if node and isinstance(state, Grad) and state in set(body.none_grads):
            return False
    return all(np.can_cast(old.dtype, x.dtype, "same_kind") for old, x in zip(carry, new))


def _promoted(start: Operand, new: Operand) -> Operand:
    """A start, such as np.zeros, as a Value and in the dtype that the carry has after a step."""
    if start.dtype != new.dtype:
        start = start.astype(new.dtype)
    return leaf(start.copy(), False) if isinstance(new, Value) and not isinstance(start, Value) else start


def _as_loop(body: Graph, carry: Leaves, xs: Leaves, length: int) -> tuple[Leaves, Leaves]:
    """Record the loop. The Values and gradients that the body sets are carried along with the rest."""
    state = {key: node for key, node in body.assigned.items() if node}
    found = dict(zip(body.captured, captured_inputs(body)))
    shared = [key for key in body.captured if key not in state]
    carry_in, rows_in = split(body.arguments, len(carry))
    carry_out, ys_out = split(body.outputs, len(carry))
    state_in = [body.captured.get(key) or Node(node.shape, node.dtype) for key, node in state.items()]
    closed = replace(
        body,
        arguments=[*carry_in, *state_in, *rows_in, *(body.captured[key] for key in shared)],
        outputs=[*carry_out, *state.values(), *ys_out],
        captured={},
        assigned={},
        none_grads=[],
    )
    starts = [found[key] if key in found else np.zeros(x.shape, x.dtype) for key, x in state.items()]
    results = apply_loop(
        closed, [*carry, *starts], xs, [found[key] for key in shared], length=length, reverse=False
    )
    carry, ends, ys = split(results, len(carry), len(state))
    for key, end in (dict.fromkeys(body.assigned) | dict(zip(state, ends))).items():
        if isinstance(key, Grad):
            assign_grad(key.value, array_of(end))
        else:
            assign(key, array_of(end))
    return carry, ys
