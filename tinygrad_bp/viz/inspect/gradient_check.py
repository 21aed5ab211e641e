"""`gradcheck`: test the backward pass against finite differences, and find the op to blame."""

from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

import numpy as np

from ...autograd.base.convert import as_floats
from ...autograd.base.mode import set_mode
from ...autograd.base.trees import flatten, paths, unflatten
from ...autograd.internals.nan_safe import gradients_of
from ...autograd.internals.storage import array_of, assign
from ...autograd.internals.traversal import ancestors, parents
from ...autograd.value import Value, leaf, next_serial
from ...graph.guards.state import Guards
from ...graph.guards.watch import Watch
from ...graph.transforms.jacobians import outputs_of
from .finite_differences import Estimate, contradiction

MOST_PASSES = 32  # More outputs than this share backward passes, each with a weight of its own.


def gradcheck(f: Callable[..., Any], *args: Any) -> bool:
    """Check every derivative of `f(*args)` against finite differences. Returns True, or raises.

    The AssertionError names the input, the element, and the first op whose rule is wrong.

    >>> gradcheck(lambda x, y: np.tanh(x * y), [0.5, 2.0], 3.0)
    True

    Arguments may be numbers, arrays, Values, or lists and dicts of them. Floats are checked, in
    float64; integers beside them, such as labels, are passed as they are. With no arguments, or none
    that a gradient reaches, such as token ids, the trainable Values that `f` uses are checked:
    `gradcheck(lambda: loss(model(X), Y))`.
    For second derivatives, check `grad(f)`.
    """
    originals, structure = flatten(args)
    floats = [_is_of_kind(x, "f") for x in originals]
    checked = floats if any(floats) else [_is_of_kind(x, "iu") for x in originals]
    given = [_as_leaf(x) if wanted else x for x, wanted in zip(originals, checked)]
    names = {
        x: f"argument {at[0]}" + _subscripts(at[1:])
        for x, at, c in zip(given, paths(structure), checked)
        if c
    }

    def run() -> Any:
        outputs = outputs_of(f(*unflatten(given, structure)))[0]
        return outputs[0] if len(outputs) == 1 else np.concatenate(outputs, axis=None)

    watch = Watch(f, args)
    with set_mode(grad_enabled=True), np.errstate(all="ignore"), watch.guards.values_put_back():
        start = next_serial()
        try:
            graph = ancestors(watch.run(run))
        except IndexError:
            if checked == floats:
                raise
            given, names = originals, {}  # The integers are indices, which floats cannot be.
            graph = ancestors(watch.run(run))
        if names.keys().isdisjoint(graph):  # The arguments stay, since their gradient may have been lost.
            used = [x for x in graph if x.requires_grad and not x.inputs and x.serial < start]
            names |= {x: f"parameter {i}, of shape {x.shape}" for i, x in enumerate(used)}
        if not names:
            raise ValueError("gradcheck has nothing to check. Pass the numbers to differentiate by.")
        with Guards(*names).values_put_back():
            for x in names:
                assign(x, as_floats(array_of(x), np.float64))
            y = _repeatable(run)
            for x, where in _mismatches(run, y, list(names)):
                name = names[x] + (f" ({x.name})" if x.name else "")
                raise AssertionError(f"The gradient by {name} is wrong{where}.\n{_blame(y, x)}")
    return True


def _is_of_kind(x: Any, kinds: str) -> bool:
    if isinstance(x, Value):
        return x.dtype.kind in kinds
    return (isinstance(x, Real | list) or hasattr(x, "__array__")) and np.asarray(x).dtype.kind in kinds


def _as_leaf(x: Any) -> Value:
    """A parameter stays itself, since `f` may reach it through a model and not through its arguments."""
    if isinstance(x, Value) and x.requires_grad and not x.inputs:
        return x
    return Value(array_of(x), name=x.name if isinstance(x, Value) else None)


def _subscripts(keys: tuple[Any, ...]) -> str:
    return "".join(f"[{key!r}]" for key in keys)


def _element(i: Any, shape: tuple[int, ...]) -> str:
    return str([int(k) for k in np.unravel_index(i, shape)])


def _repeatable(run: Callable[[], Value]) -> Value:
    y = run()
    if np.isnan(array_of(y)).any() or (y.size and np.isinf(array_of(y)).all()):
        raise ValueError(
            "gradcheck needs a finite result, not NaN or infinity. bp.diagnose finds their source."
        )
    if not np.array_equal(array_of(y), array_of(run())):
        raise ValueError("gradcheck needs the same result from each call. Seed or fix whatever is random.")
    return y


def _mismatches(run: Callable[[], Value], y: Value, inputs: list[Value]) -> Iterator[tuple[Value, str]]:
    """Each input whose gradient is wrong, with where and how. `y` is what `run` gives at present."""
    centre = np.ravel(array_of(y)).astype(np.float64)
    # Seeds other than 1 expose a rule that forgets g.
    weights = np.where(np.isfinite(centre), -1.5 + 0.4 * np.cos(np.arange(y.size)), 0).astype(y.dtype)
    passes = min(y.size, MOST_PASSES)
    group = np.arange(y.size) % MOST_PASSES
    claims = {x: np.zeros((passes, x.size)) for x in inputs}
    rounding, slope_rounding = np.zeros((2, passes))
    for k in range(passes):
        gradients = gradients_of(y, np.where(group == k, weights, 0).reshape(y.shape)[()])
        rounding[k] = sum(_rounding(g * array_of(node)) for node, g in gradients.items())
        slope_rounding[k] = max(map(_rounding, gradients.values()))
        for x in gradients.keys() & claims.keys():
            claims[x][k] = np.ravel(gradients[x])

    def total(per_output: Any) -> Any:
        return np.bincount(group, np.where(weights == 0, 0, weights * per_output), passes)

    def moved(x: Value, i: int, to: float) -> Any:
        before, data = array_of(x), np.array(array_of(x))
        data.flat[i] = to
        assign(x, data[()])
        try:
            return np.broadcast_to(np.ravel(array_of(run())), centre.shape)
        except (ValueError, ArithmeticError):  # The step left the function's domain.
            return centre * np.nan
        finally:
            assign(x, before)

    for x in inputs if passes else ():
        numbers = np.ravel(array_of(x))
        smallest = abs(numbers[numbers != 0]).min(initial=1.0)
        for i in np.flatnonzero(np.isfinite(numbers)).tolist():

            def estimate(step: float, x: Value = x, i: int = i, at: float = numbers[i]) -> Estimate:
                rise, fall = moved(x, i, at + step) - centre, centre - moved(x, i, at - step)
                width = (at + step) - (at - step)
                # Around zero, the numbers that get rounded grow with the step.
                noise = rounding / step + (at == 0) * slope_rounding
                return Estimate(total(rise + fall) / width, -total(abs(rise - fall)) / width, noise)

            if wrong := contradiction(claims[x][:, i], estimate, numbers[i], smallest):
                k, slope = wrong
                where = f" at element {_element(i, x.shape)}" if x.ndim else ""
                where += f", which is {numbers[i]:.6g}" if x.ndim else f" at {numbers[i]:.6g}"
                if y.size > 1:
                    where += (
                        f", for output {_element(k, y.shape)}"
                        if y.size == passes
                        else ", for a mix of outputs"
                    )
                claimed, slope = claims[x][k, i] / weights[k] + 0, slope / float(weights[k]) + 0
                yield x, f"{where}: backward gives {claimed:.6g}, finite differences give {slope:.6g}"


def _rounding(terms: Any) -> float:
    """How far rounding may move a sum of these terms."""
    size = np.nan_to_num(abs(terms), posinf=0).sum(dtype=np.float64)
    return 4 * float(np.finfo(terms.dtype).eps) * float(size)


def _blame(y: Value, x: Value) -> str:
    """Test the rules between `x` and `y` one by one, in the backward pass's order, users' own first."""
    between: dict[Any, None] = {x: None}
    for node in ancestors(y):
        if any(parent in between for parent in parents(node)):
            between[node] = None
    for node in sorted([*between][1:], key=lambda node: (node.op.built_in, -node.serial)):
        for i, parent in enumerate(node.inputs):
            if isinstance(parent, Value) and parent in between and (fault := _rule_fault(node, i)):
                return fault
    return (
        "Each op's rule is right on its own. So the gradient is lost on the way (by .data, .item(), "
        "detach(), no_grad() or an op with no rule), or this point is on a kink or an infinite slope."
    )


def _rule_fault(node: Any, i: int) -> str | None:
    op, operands = node.op, list(node.saved[1:])
    operands[i] = x = leaf(as_floats(operands[i], np.float64), True)

    def run() -> Value:
        return op(*operands, **(node.options or {}))

    for _, where in _mismatches(run, run(), [x]):
        file, line = node.source
        return f"The op {op.name!r}, used at {file}:{line}, has a wrong rule for its input {i}{where}."
    return None
