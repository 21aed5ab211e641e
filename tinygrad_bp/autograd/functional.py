"""`grad` and `value_and_grad`: differentiating a function rather than a finished graph.

They take arrays, or lists, tuples and dicts of arrays, and never touch anyone's `.grad`. They give
arrays back, unless a gradient may still be wanted from the answer: when an argument is a Value, or
the function uses Values from outside (a model's parameters, an enclosing `grad`'s argument). Then
they give Values, which is how they nest. Under `no_grad()` they always give arrays.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import ops
from .backward import Shares, propagate, shares
from .convert import as_floats
from .cusps import curvatures, rounded_off
from .graph import ancestors
from .mode import mode
from .op import Op
from .trees import flatten, unflatten
from .value import Value, leaf, next_serial, raw, seed_for, stacked
from .zero_gradient import careful_shares, needs_care

Argnums = int | tuple[int, ...]


class Recording:
    """One call of a function, with the chosen arguments replaced by fresh Values to differentiate by."""

    def __init__(self, f: Callable[..., Any], argnums: Argnums, args: Any, kwargs: Any) -> None:
        chosen = [argnums] if isinstance(argnums, int) else list(argnums)
        if len({i % len(args) for i in chosen if -len(args) <= i < len(args)}) < len(chosen):
            raise ValueError(
                f"argnums={argnums} must name each once among {len(args)} positional argument(s)."
            )
        given, self.structure = flatten(
            args[argnums] if isinstance(argnums, int) else tuple(args[i] for i in chosen)
        )
        outer = mode.recording, mode.differentiating
        self.start = next_serial()
        mode.recording = mode.differentiating = True
        try:
            self.inputs = [_variable(x) for x in given]
            variables = unflatten(self.inputs, self.structure)
            args = list(args)
            for i, variable in zip(chosen, [variables] if isinstance(argnums, int) else variables):
                args[i] = variable
            self.result = f(*args, **kwargs)
        finally:
            mode.recording, mode.differentiating = outer
        self.as_graph = mode.recording and any(isinstance(x, Value) for x in given)

    def pull(self, output: Value, seed: Any) -> list[Any]:
        """The gradient at each input, given that of `output`."""
        return gradients_at(self.inputs, output, seed, self.as_graph)

    def look_for_outer_values(self, outputs: list[Value]) -> None:
        """Give Values after all, if the outputs depend on trainable ones from outside the function."""
        if mode.recording and not self.as_graph:
            self.as_graph = any(
                x.serial < self.start and x.requires_grad for x in ancestors(*outputs, since=self.start)
            )

    def answer(self, x: Any) -> Any:
        """A result as the caller should get it: a Value, or an array of their own."""
        if self.as_graph:
            return as_value(x)
        x = raw(x)
        return mode.observer.copy_for_user(x[()] if type(x) is np.ndarray else x)


class Step(NamedTuple):
    """A node as its rules see it."""

    op: Op
    live: tuple[int, ...]
    saved: Any
    options: dict[str, Any]


def gradients_at(inputs: list[Value], output: Value, seed: Any, as_graph: bool = False) -> list[Any]:
    """The inputs' gradients, given that of `output`. With `as_graph`, they are Values in their turn."""

    since = max([x.serial for x in inputs], default=output.serial)

    def found_by(shares: Shares) -> list[Any]:
        found = back_to(since, output, seed, on_values(shares, {}) if as_graph else shares)
        if as_graph and (tips := curvatures(found, lambda y: back_to(since, y, seed_for(y), careful_shares))):
            found = back_to(since, output, seed, on_values(shares, tips))
        return [found[x] if x in found else np.zeros(x.shape, x.dtype)[()] for x in inputs]

    gradients = found_by(shares)
    return found_by(careful_shares) if needs_care(map(raw, gradients)) else gradients


def back_to(since: int, output: Value, seed: Any, shares: Shares) -> dict[Value, Any]:
    """One backward pass, which stops at Values with the serial `since` or older."""
    if not output.requires_grad:
        return {}
    return propagate(output, seed, lambda node, g: shares(node, g) if node.serial > since else [])


def on_values(shares: Shares, tips: dict[Value, Any]) -> Shares:
    """`shares` that gives the rules Values in place of numbers, so that their answers are recorded."""

    def recorded_shares(node: Any, g: Any) -> list[Any]:
        step = Step(node.op, node.live, list(map(_as_it_was, (node, *node.inputs), node.saved)), node.options)
        try:
            found = shares(step, g)
        except Exception as error:
            error.add_note(f"The rule of {node.op.name} was given Values, to be differentiated again.")
            raise
        return rounded_off(found, step, tips[node]) if node in tips else found

    return recorded_shares


def _as_it_was(x: Any, numbers: Any) -> Any:
    """A Value with the numbers that it had in the forward pass."""
    if not isinstance(x, Value) or mode.observer.still_holds(x, numbers):
        return x
    return ops.refilled(x, numbers) if x.requires_grad else leaf(numbers, False)


def check_function(f: Any) -> None:
    if not callable(f):
        raise TypeError(
            f"This differentiates a function, not a {type(f).__name__}: write grad(lambda x: ...)(x). "
            "For a Value that is already computed, call its backward()."
        )


def _variable(x: Any) -> Value:
    if isinstance(x, Value) and x.requires_grad:
        # A node of its own keeps this derivative apart from any enclosing one by the same Value.
        variable = ops.identity(x)
        variable.name = x.name
        return variable
    return leaf(as_floats(raw(x), what="An argument to differentiate by"), True)


def as_value(x: Any) -> Value:
    if not isinstance(x, Value):
        x = stacked(x)
    if x is None:
        raise TypeError("The function returned None. Return the number or array to differentiate.")
    return x if isinstance(x, Value) else leaf(as_floats(x, what="The function's result"), False)


def value_and_grad(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """Like `grad`, but the new function returns `(f(...), gradient)` from one evaluation."""
    check_function(f)

    def value_and_gradient(*args: Any, **kwargs: Any) -> Any:
        call = Recording(f, argnums, args, kwargs)
        if isinstance(call.result, (tuple, dict)):
            raise TypeError(
                f"grad needs a function that returns one number, not a {type(call.result).__name__}."
            )
        y = as_value(call.result)
        if y.size != 1:
            raise ValueError(
                f"grad needs a function that returns one number, but got shape {y.shape}. "
                "Sum the result, or use jacobian."
            )
        call.look_for_outer_values([y])
        gradients = call.pull(y, seed_for(y))
        return call.answer(y), unflatten(map(call.answer, gradients), call.structure)

    return value_and_gradient


def grad(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """The function that gives the gradient of `f` by the argument(s) at `argnums`.

    >>> print(grad(lambda x: x**3)(2.0), grad(grad(lambda x: x**3))(2.0))
    12.0 12.0
    """
    both = value_and_grad(f, argnums)
    return lambda *args, **kwargs: both(*args, **kwargs)[1]
