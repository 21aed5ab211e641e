"""Checks of `diagnose` for the training step: stale or missing gradients, and the learning rate."""

import gc
import math
from collections.abc import Iterable, Iterator
from copy import deepcopy

import numpy as np

from ...autograd import Value, ops
from ...autograd.base.types import Operand
from ...autograd.internals.storage import array_of, assign, assign_grad, grad_of
from ...autograd.internals.traversal import parents
from ...optim.optimizer import GradientOptimizer
from ..common.network_info import NetworkInfo
from ..common.nodes import is_loss, only_slot_needing_grad
from ..common.text import count, magnitude, number
from .findings import Diagnosis, Finding, SkipCheck
from .replay import Replay

LONG_STEP, SHORT_STEP = 0.05, 1e-5  # a step's norm over that of the weights
TRIAL_STEPS = 30


def _norm(arrays: Iterable[Operand]) -> float:
    return math.sqrt(sum(float(np.square(x, dtype=float).sum()) for x in arrays))


def non_finite_grad(net: NetworkInfo) -> Iterator[Finding]:
    """A `.grad` that is not finite, though this graph's gradient is."""
    for node in net.gradients:
        if node.inputs or grad_of(node) is None:
            continue
        size = magnitude(grad_of(node))
        if not math.isfinite(size):
            yield Finding.at(
                net,
                node,
                "nan" if size != size else "inf",
                f"The .grad of {net.name(node)} holds {number(size)} from another pass",
                "This graph's gradient is finite, but backward() adds it to what .grad already holds.",
                "Call zero_grad() before each pass, and diagnose the first loss that goes wrong.",
            )
            return


def unused_parameters(net: Diagnosis) -> Iterator[Finding]:
    if net.model is None:
        raise SkipCheck("pass model=")
    for name, parameter in net.model.named_parameters():
        if parameter.requires_grad and parameter not in net.gradients:
            cause, remedy = net.why_no_gradient(parameter)
            yield Finding.at(
                net, parameter, "no gradient", f"{name} gets no gradient", f"It {cause}.", remedy
            )


def leftover_gradients(net: Diagnosis) -> Iterator[Finding]:
    root_grad = grad_of(net.root)
    if root_grad is None:  # zero_grad() may be yet to come.
        raise SkipCheck("call backward() first")
    if net.root.size != 1 or not net.root.inputs:
        return
    passes = np.ravel(root_grad)[0]  # Each backward() adds 1 to the loss's own gradient.
    if passes not in range(1, 100) or _is_scaled_for_accumulation(net.root):
        return
    leaves = [x for x in net.gradients if not x.inputs and grad_of(x) is not None]
    trained = set(net.optimizer.params) if net.optimizer else {x for x in leaves if id(x) in net.module_paths}
    leaves = [x for x in leaves if x in trained or not trained]
    stale = [x for x in leaves if _holds_more(grad_of(x), net.gradients[x], net.value(x))]
    if not trained and 2 * sum(len(net.uses[x]) for x in stale) <= sum(len(net.uses[x]) for x in leaves):
        return  # Nobody clears the .grad of data that happens to be a Value.
    own, held = _norm(net.gradients[x] for x in stale), _norm(map(grad_of, stale))
    extra = _norm(grad_of(x) - net.gradients[x] for x in stale)
    if stale and min(extra, held) > own / 4 and not _is_part_of_a_loss(net.root):
        where = net.name(min(stale, key=lambda x: x.serial))
        if len(stale) > 1:
            where += f" and {count(len(stale) - 1, 'other')}"
        yield Finding.at(
            net,
            net.root,
            "leftover",
            f"Gradients are left over from earlier passes in {where}",
            f"backward() adds to .grad. This pass sent a gradient of length {number(own)}, "
            f"on top of {number(extra)} that was already there, so a step follows old gradients too.",
            "Call zero_grad() before each backward(). If you add up gradients on purpose, with no step in "
            "between, all is well: diagnose each loss before its backward().",
        )


def _holds_more(held: Operand, own: Operand, weights: Operand) -> bool:
    """Whether a `.grad` differs from this pass's gradient by more than clipping or weight decay explain."""
    extra = np.ravel(held - own)
    if np.all((held * own >= 0) & (abs(held) <= abs(own) + 1e-4 * magnitude(own))):
        return False
    is_parallel = np.dot(extra, np.ravel(weights)) > 0.99999 * _norm([extra]) * _norm([weights])
    is_decay = extra.size > 2 and is_parallel
    return not is_decay


def _is_scaled_for_accumulation(loss: Value) -> bool:
    """Whether a mean loss was scaled down, as each is when batches are added up on purpose."""
    argnum = only_slot_needing_grad(loss)
    if loss.op not in (ops.divide, ops.multiply) or argnum is None:
        return False
    whole = loss.inputs[argnum]
    is_mean = whole.op and (whole.op.name == "mean" or (is_loss(whole) and whole.op.name != "sse_loss"))
    return bool(is_mean and abs(loss.saved[0]) < abs(whole.saved[0]))


def _is_part_of_a_loss(part: Value) -> bool:
    """Whether the backward pass began further on. A Value does not know its users, but Python does."""
    holders = [holder for holder in gc.get_referrers(part) if type(holder) is tuple]
    users = [user for user in gc.get_referrers(*holders) if isinstance(user, Value)] if holders else []
    return any(grad_of(user) is not None and any(x is part for x in parents(user)) for user in users)


def bad_learning_rate(net: Diagnosis) -> Iterator[Finding]:
    optimizer = net.optimizer
    if optimizer is None:
        raise SkipCheck("pass optimizer=")
    if not isinstance(optimizer, GradientOptimizer):
        raise SkipCheck(f"{type(optimizer).__name__} has none")
    if net.root.size != 1 or not net.gradients:
        raise SkipCheck("pass a loss with gradients")
    if not any(p in net.gradients for p in optimizer.params):
        yield Finding.at(
            net,
            net.root,
            "no gradient",
            f"None of the optimiser's parameters gets a gradient from {net.name(net.root)}",
            "It holds other Values, as it does when the model was built again after it.",
            "Build the optimiser from this model.parameters().",
        )
        raise SkipCheck("the optimiser's parameters get no gradient")
    yield from _rate_too_high(net, optimizer)
    yield from _rate_too_low(net, optimizer)


def _rate_too_high(net: NetworkInfo, optimizer: GradientOptimizer) -> Iterator[Finding]:
    """A long step may be just right, so it is reported only if taking it on copies does harm."""
    steps, start = _steps(net, optimizer), net.value(net.root).item()
    first = next(steps)
    relative_step = _relative_step(net, first)
    if relative_step > LONG_STEP:
        losses = [first.loss]
        # Adaptive optimisers such as Adam often overshoot at first, and then settle.
        while len(losses) < TRIAL_STEPS and not (len(losses) >= 3 and np.max(losses[-3:]) < start):
            losses.append(next(steps).loss)
        # The comparisons are negated so that a NaN loss counts as worse.
        overshoots = relative_step > 3 and not losses[0] < start
        diverges = not np.fmin.reduce(losses[-3:]) <= start or np.max(losses) > 100 * abs(start)
        if overshoots or (diverges and not net.fits_closely):  # Any step spoils a close fit a little.
            yield Finding.at(
                net,
                net.root,
                "high rate",
                f"The learning rate is too high: {_step_in_words(optimizer, relative_step)}",
                f"On this batch the loss would go from {number(start)} to {number(losses[0])} in one step, "
                f"and reach {number(np.max(losses))} within {len(losses)}.",
                f"Lower it, to about {optimizer.lr * min(0.1, 0.02 / relative_step):.0e}.",
            )


def _rate_too_low(net: NetworkInfo, optimizer: GradientOptimizer) -> Iterator[Finding]:
    """Steps are also short at a minimum, but there a far longer one would gain nothing."""
    step, start = next(_steps(net, optimizer)), net.value(net.root).item()
    relative_step = _relative_step(net, step)
    # A schedule may well start or end near zero, and a close fit has little left to learn.
    if relative_step < SHORT_STEP and optimizer.schedule is None and not net.fits_closely:
        gradient_norm = _norm(net.gradients[p] for p in step.weights)
        rate = 0.01 * _weights_norm(net, step) / (gradient_norm or 1)
        longer = Replay(net, {p: net.value(p) - rate * net.gradients[p] for p in step.weights})
        if longer.loss < start - 1e-3 * abs(start):
            remedy = "Raise it."
            if relative_step:
                remedy = f"Raise it, to about {optimizer.lr * 3e-3 / relative_step:.0e}."
            yield Finding.at(
                net,
                net.root,
                "low rate",
                f"The learning rate is too low: {_step_in_words(optimizer, relative_step)}",
                f"The loss would hardly fall, yet moving them by 1% would take it from {number(start)} to "
                f"{number(longer.loss)}.",
                remedy,
            )


def _steps(net: NetworkInfo, optimizer: GradientOptimizer) -> Iterator[Replay]:
    """The graph after each step that a copy of the optimiser takes, on its copies of the parameters."""
    clone = deepcopy(optimizer)
    copies = {p: copy for p, copy in zip(optimizer.params, clone.params) if p in net.gradients}
    gradients = net.gradients
    clone.zero_grad()
    clone.lr = optimizer.lr  # A schedule is judged where it stands.
    for p, copy in copies.items():
        assign(copy, net.value(p))  # The real step may have been taken since.
    while True:
        for p, copy in copies.items():
            assign_grad(copy, gradients[p])
        clone.step()
        replay = Replay(net, {p: array_of(copy) for p, copy in copies.items()})
        yield replay
        gradients = replay.gradients()


def _weights_norm(net: NetworkInfo, step: Replay) -> float:
    """The weights' norm. Those that start near zero count as 0.05 each, since they are meant to grow."""
    return max(_norm(map(net.value, step.weights)), 0.05 * math.sqrt(sum(p.size for p in step.weights)))


def _relative_step(net: NetworkInfo, step: Replay) -> float:
    return _norm(new - net.value(p) for p, new in step.weights.items()) / _weights_norm(net, step)


def _step_in_words(optimizer: GradientOptimizer, relative_step: float) -> str:
    rule = f"{type(optimizer).__name__} with lr={optimizer.lr:g}"
    return f"one step of {rule} moves the weights by {relative_step:.2g} times their own size"
