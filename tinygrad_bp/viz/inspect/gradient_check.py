"""`gradcheck`: test the backward pass against finite differences, and find the op to blame."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import NamedTuple

import numpy as np

from ...autograd import Value
from ...autograd.base.convert import as_floats
from ...autograd.base.mode import set_mode
from ...autograd.base.trees import flatten, paths, unflatten
from ...autograd.base.types import Operand, Shape, Tree
from ...autograd.internals.nan_safe import propagate_nan_safe
from ...autograd.internals.storage import array_of, assign
from ...autograd.internals.traversal import ancestors, parents
from ...autograd.value import leaf, next_serial
from ...graph.guards.state import Guards
from ...graph.guards.watch import Watch
from ...graph.transforms.jacobians import outputs_of
from ...nn.fusing import unfused
from ..common.nodes import is_trainable_leaf, location, op_of

TOLERANCE = 1e-5
MAX_PASSES = 32  # With more outputs than this, each backward pass checks a weighted sum of several.


def gradcheck(f: Callable[..., Tree], *args: Tree) -> bool:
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

    def run() -> Operand:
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
            used = [x for x in graph if is_trainable_leaf(x) and x.serial < start]
            names |= {x: f"parameter {i}, of shape {x.shape}" for i, x in enumerate(used)}
        if not names:
            raise ValueError("gradcheck has nothing to check. Pass the numbers to differentiate by.")
        with Guards(*names).values_put_back():
            for x in names:
                assign(x, as_floats(array_of(x), np.float64))
            y = _repeatable(run)
            if mismatch := _first_mismatch(run, y, list(names)):
                x, where = mismatch
                name = names[x] + (f" ({x.name})" if x.name else "")
                raise AssertionError(f"The gradient by {name} is wrong{where}.\n{_find_wrong_rule(y, x)}")
    return True


def _is_of_kind(x: Operand, kinds: str) -> bool:
    if isinstance(x, Value):
        return x.dtype.kind in kinds
    return (isinstance(x, Real | list) or hasattr(x, "__array__")) and np.asarray(x).dtype.kind in kinds


def _as_leaf(x: Operand) -> Value:
    """A parameter stays itself, since `f` may reach it through a model and not through its arguments."""
    if is_trainable_leaf(x):
        return x
    return Value(array_of(x), name=x.name if isinstance(x, Value) else None)


def _subscripts(keys: tuple[object, ...]) -> str:
    return "".join(f"[{key!r}]" for key in keys)


def _element(i: int, shape: Shape) -> str:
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


class _Estimate(NamedTuple):
    """The derivatives of several outputs, measured with one step."""

    derivative: np.ndarray
    kink: np.ndarray  # how far the derivatives on the left and right lie from it
    noise: np.ndarray  # how far rounding may have moved it


def _contradiction(
    claimed: np.ndarray, estimate: Callable[[float], _Estimate], x: float, smallest: float
) -> tuple[int, float] | None:
    """The first output whose `claimed` derivative at `x` is wrong, with its true one; or None.

    No one step suits every function. So a claim is wrong only if the estimates settle on something
    else as the step shrinks, and no still smaller step bears it out. `smallest` is the scale of
    the smallest number that `x` is kept with.
    """
    scale = max(abs(x), 1.0)
    derivative, _, noise = estimate(1e-5 * scale)
    if (
        (abs(claimed - derivative) + noise <= TOLERANCE * abs(derivative))
        | ((claimed == 0) & (derivative == 0))
    ).all():
        return None

    min_step = max(1e-9 * min(abs(x) or smallest * 1e-3, 1.0), 1e-14 * abs(x), 1e-300)
    found, error = np.full_like(claimed, np.nan), np.full_like(claimed, np.inf)
    earlier = [found.copy(), found.copy()]
    for step in np.geomspace(0.3 * scale, min_step, 2 + int(1.5 * (np.log10(scale) - np.log10(min_step)))):
        derivative, kink, noise = estimate(step)
        cleared = abs(claimed - derivative) + noise < abs(claimed - found) / 2
        found[cleared], error[cleared] = np.nan, np.inf
        uncertainty = np.maximum(abs(derivative - earlier[0]), abs(derivative - earlier[1]) / 4) + noise
        gap = abs(claimed - derivative) - 1.01 * kink - TOLERANCE * abs(derivative)
        wrong = np.where(
            np.isfinite(claimed), gap > 4 * uncertainty, uncertainty <= 0.01 * abs(derivative) + noise
        )
        better = wrong & (uncertainty < error)
        found[better], error[better] = derivative[better], uncertainty[better]
        earlier = [derivative, earlier[0]]
    outputs = np.flatnonzero(np.isfinite(found))
    return (int(outputs[0]), float(found[outputs[0]])) if outputs.size else None


def _first_mismatch(run: Callable[[], Value], y: Value, inputs: list[Value]) -> tuple[Value, str] | None:
    """The first input whose gradient is wrong, with where and how. `y` is what `run` gives at present."""
    if not y.size:
        return None
    centre = np.ravel(array_of(y)).astype(np.float64)
    # Seeds other than 1 expose a rule that forgets g.
    weights = np.where(np.isfinite(centre), -1.5 + 0.4 * np.cos(np.arange(y.size)), 0).astype(y.dtype)
    passes = min(y.size, MAX_PASSES)
    group = np.arange(y.size) % MAX_PASSES
    analytic = {x: np.zeros((passes, x.size)) for x in inputs}
    rounding, gradient_rounding = np.zeros((2, passes))
    for k in range(passes):
        gradients = propagate_nan_safe(y, np.where(group == k, weights, 0).reshape(y.shape)[()])
        rounding[k] = sum(_rounding(g * array_of(node)) for node, g in gradients.items())
        gradient_rounding[k] = max(map(_rounding, gradients.values()))
        for x in gradients.keys() & analytic.keys():
            analytic[x][k] = np.ravel(gradients[x])

    def total(per_output: np.ndarray) -> np.ndarray:
        return np.bincount(group, np.where(weights == 0, 0, weights * per_output), passes)

    def moved(x: Value, i: int, to: float) -> np.ndarray:
        before, data = array_of(x), np.array(array_of(x))
        data.flat[i] = to
        assign(x, data[()])
        try:
            return np.broadcast_to(np.ravel(array_of(run())), centre.shape)
        except (ValueError, ArithmeticError):  # The step left the function's domain.
            return centre * np.nan
        finally:
            assign(x, before)

    def estimate(x: Value, i: int, at: float, step: float) -> _Estimate:
        rise, fall = moved(x, i, at + step) - centre, centre - moved(x, i, at - step)
        width = (at + step) - (at - step)
        noise = rounding / step
        if at == 0:  # Around zero, the numbers that get rounded grow with the step.
            noise += gradient_rounding
        return _Estimate(total(rise + fall) / width, -total(abs(rise - fall)) / width, noise)

    for x in inputs:
        numbers = np.ravel(array_of(x))
        smallest = abs(numbers[numbers != 0]).min(initial=1.0)
        for i in np.flatnonzero(np.isfinite(numbers)).tolist():
            at = numbers[i]
            if wrong := _contradiction(analytic[x][:, i], partial(estimate, x, i, at), at, smallest):
                k, measured = wrong
                # Adding 0 turns -0 into 0.
                claimed, measured = analytic[x][k, i] / weights[k] + 0, measured / float(weights[k]) + 0
                where = _where(x, i, y, k)
                return x, f"{where}: backward gives {claimed:.6g}, finite differences give {measured:.6g}"
    return None


def _where(x: Value, i: int, y: Value, k: int) -> str:
    """Element `i` of the input and backward pass `k` of the output, in words."""
    at = np.ravel(array_of(x))[i]
    where = f" at element {_element(i, x.shape)}, which is {at:.6g}" if x.ndim else f" at {at:.6g}"
    if y.size > MAX_PASSES:
        return f"{where}, for a mix of outputs"
    return f"{where}, for output {_element(k, y.shape)}" if y.size > 1 else where


def _rounding(terms: Operand) -> float:
    """How far rounding may move a sum of these terms."""
    size = np.nan_to_num(abs(terms), posinf=0).sum(dtype=np.float64)
    return 4 * float(np.finfo(terms.dtype).eps) * float(size)


def _find_wrong_rule(y: Value, x: Value) -> str:
    """Test the rules between `x` and `y` one by one, in the backward pass's order, users' own first."""
    between: dict[Value, None] = {x: None}
    for node in unfused(y):
        if any(parent in between for parent in parents(node)):
            between[node] = None
    steps = [node for node in between if node is not x]
    for node in sorted(steps, key=lambda node: (op_of(node).built_in, -node.serial)):
        for i, parent in enumerate(node.inputs):
            if isinstance(parent, Value) and parent in between and (message := _wrong_rule(node, i)):
                return message
    return (
        "Each op's rule is right on its own. So the gradient is lost on the way (by .data, .item(), "
        "detach(), no_grad() or an op with no rule), or this point is on a kink or an infinite slope."
    )


def _wrong_rule(node: Value, i: int) -> str | None:
    op, operands = op_of(node), list(node.saved[1:])
    operands[i] = x = leaf(as_floats(operands[i], np.float64), True)

    def run() -> Value:
        return op(*operands, **node.options)

    if mismatch := _first_mismatch(run, run(), [x]):
        return (
            f"The op {op.name!r}, used at {location(node)}, has a wrong rule for its input {i}{mismatch[1]}."
        )
    return None
