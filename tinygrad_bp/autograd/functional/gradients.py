"""`grad` and `value_and_grad`: differentiating a function rather than a finished graph.

They take arrays, or lists, tuples and dicts of arrays, and never touch anyone's `.grad`. They give
arrays back, unless a gradient may still be wanted from the answer: when an argument is a Value, or
the function uses Values from outside (a model's parameters, an enclosing `grad`'s argument). Then
they give Values, which is how they nest; PyTorch calls that `create_graph`. Under `no_grad()` they
always give arrays.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..backward import InputGrads, input_grads, propagate
from ..base.convert import as_floats, explain_lost_labels
from ..base.mode import mode
from ..base.trees import flatten, unflatten
from ..base.types import Operand, Tree
from ..internals.inputs import stacked
from ..internals.nan_safe import any_nan, nan_safe_input_grads
from ..internals.storage import array_of, copy_for_user, stored_data
from ..internals.traversal import ancestors
from ..op import Op
from ..value import Value, leaf, next_serial, seed_for
from .cusps import Tips, curvatures, with_curvature

Argnums = int | tuple[int, ...]


def grad(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Tree]:
    """The function that gives the gradient of `f` by the argument(s) at `argnums`.

    >>> print(grad(lambda x: x**3)(2.0), grad(grad(lambda x: x**3))(2.0))
    12.0 12.0
    """
    both = value_and_grad(f, argnums)
    return lambda *args, **kwargs: both(*args, **kwargs)[1]


def value_and_grad(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., tuple[Operand, Tree]]:
    """Like `grad`, but the new function returns `(f(...), gradient)` from one evaluation."""
    check_function(f)

    def value_and_gradient(*args: Tree, **kwargs: Tree) -> tuple[Operand, Tree]:
        call = ForwardPass(f, argnums, args, kwargs)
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
        grads = gradients_at(call.inputs, y, seed_for(y), call.create_graph)
        return call.for_caller(y), unflatten(map(call.for_caller, grads), call.structure)

    return value_and_gradient


class ForwardPass:
    """One call of a function, with the chosen arguments replaced by fresh Values to differentiate by."""

    def __init__(self, f: Callable[..., Any], argnums: Argnums, args: Tree, kwargs: dict[str, Tree]) -> None:
        chosen = [argnums] if isinstance(argnums, int) else list(argnums)
        if len({i % len(args) for i in chosen if -len(args) <= i < len(args)}) < len(chosen):
            raise ValueError(
                f"argnums={argnums} must name each once among {len(args)} positional argument(s)."
            )
        given, self.structure = flatten(
            args[argnums] if isinstance(argnums, int) else tuple(args[i] for i in chosen)
        )
        self.is_nested = mode.differentiating
        outer = mode.grad_enabled, mode.differentiating
        self.start = next_serial()  # Older Values come from outside the function.
        mode.grad_enabled = mode.differentiating = True
        try:
            self.inputs = [new_variable(x) for x in given]
            variables = unflatten(self.inputs, self.structure)
            args = list(args)
            for i, variable in zip(chosen, [variables] if isinstance(argnums, int) else variables):
                args[i] = variable
            self.result = f(*args, **kwargs)
        except Exception as error:
            explain_lost_labels(error, given)
            raise
        finally:
            mode.grad_enabled, mode.differentiating = outer
        self.create_graph = mode.grad_enabled and any(isinstance(x, Value) for x in given)

    def look_for_outer_values(self, outputs: list[Value]) -> None:
        """Give Values after all, if the outputs depend on trainable ones from outside the function."""
        nodes = set(ancestors(*outputs, since=self.start))
        if any(x.serial < self.start and x.requires_grad for x in nodes):
            self.create_graph |= mode.grad_enabled
            self._refuse_bypassed_arguments(nodes)

    def _refuse_bypassed_arguments(self, nodes: set[Value]) -> None:
        """Refuse `grad(lambda w: model(x).sum())(model.weight)`, whose answer would be zeros."""
        passed = {x: x.inputs[0] for x in self.inputs if x.inputs}
        used = {source for x, source in passed.items() if x in nodes}
        unused = set(passed.values()) - used
        if self.is_nested:  # These are an enclosing grad's variables, which `f` may rightly read.
            unused = {x.inputs[0] for x in unused if x.op is ops.identity}
        if unused & nodes:
            raise ValueError(
                "The function ignores its argument, and reads the Value that was passed from elsewhere, "
                "so the derivative would be zero. Compute the result from the argument. For a model's "
                "parameters, call backward() on the loss and read their .grad."
            )

    def for_caller(self, x: Operand) -> Operand:
        """A result as the caller should get it: a Value, or an array of their own."""
        return as_value(x) if self.create_graph else copy_for_user(array_of(x))


def gradients_at(
    inputs: list[Value], output: Value, seed: Operand, create_graph: bool = False
) -> list[Operand]:
    """The inputs' gradients, given that of `output`. With `create_graph`, they are Values in their turn."""
    since = max([x.serial for x in inputs], default=output.serial)

    def plain_pass(y: Value) -> dict[Value, Operand]:
        return propagate_back_to(since, y, seed_for(y), nan_safe_input_grads)

    def run(step: InputGrads) -> list[Operand]:
        grads = propagate_back_to(since, output, seed, on_values(step, {}) if create_graph else step)
        if create_graph and (at_cusps := curvatures(grads, plain_pass)):
            grads = propagate_back_to(since, output, seed, on_values(step, at_cusps))
        return [grads[x] if x in grads else np.zeros(x.shape, x.dtype)[()] for x in inputs]

    grads = run(input_grads)
    return run(nan_safe_input_grads) if any_nan(map(array_of, grads)) else grads


def propagate_back_to(since: int, output: Value, seed: Operand, step: InputGrads) -> dict[Value, Operand]:
    """One backward pass, which stops at Values with the serial `since` or older."""
    if not output.requires_grad:
        return {}
    return propagate(output, seed, lambda node, g: step(node, g) if node.serial > since else [])


class _NodeOfValues(NamedTuple):
    """A node as its rules see it, with Values in the place of its saved arrays."""

    op: Op
    needs_input_grad: tuple[bool, ...]
    saved: list[Operand]
    options: dict[str, Any]


def on_values(step: InputGrads, at_cusps: dict[Value, Tips]) -> InputGrads:
    """A step of the backward pass that gives the rules Values, so that their arithmetic is recorded."""

    def recorded_step(node: Any, g: Operand) -> list[tuple[int, Operand]]:
        saved = list(map(_as_it_was, (node, *node.inputs), node.saved))
        of_values = _NodeOfValues(node.op, node.needs_input_grad, saved, node.options)
        try:
            grads = step(of_values, g)
        except Exception as error:
            error.add_note(f"The rule of {node.op.name} was given Values, to be differentiated again.")
            raise
        return with_curvature(grads, of_values, at_cusps[node]) if node in at_cusps else grads

    return recorded_step


def _as_it_was(x: Operand, saved: Operand) -> Operand:
    """A Value with the data that it had in the forward pass."""
    if not isinstance(x, Value):
        return x
    is_unchanged = stored_data(x) is saved if mode.trace is None else mode.trace.still_has(x, saved)
    if is_unchanged:
        return x
    return ops.with_data(x, saved) if x.requires_grad else leaf(saved, False)


def check_function(f: object) -> None:
    if not callable(f):
        raise TypeError(
            f"This differentiates a function, not a {type(f).__name__}: write grad(lambda x: ...)(x). "
            "For a Value that is already computed, call its backward()."
        )


def new_variable(x: Any) -> Value:
    """A Value to differentiate by, with the numbers of `x`."""
    if isinstance(x, Value) and x.requires_grad:
        # A node of its own keeps this derivative apart from any enclosing one by the same Value.
        variable = ops.identity(x)
        variable.name = x.name
        return variable
    if hasattr(type(x), "parameters"):
        raise TypeError(
            f"This differentiates by arrays, not by a {type(x).__name__}. For a model's parameters, "
            "call backward() on the loss and read their .grad."
        )
    return leaf(as_floats(array_of(x), what="An argument to differentiate by"), True)


def as_value(x: Any) -> Value:
    if not isinstance(x, Value):
        x = stacked(x)
    if x is None:
        raise TypeError("The function returned None. Return the number or array to differentiate.")
    return x if isinstance(x, Value) else leaf(as_floats(x, what="The function's result"), False)
