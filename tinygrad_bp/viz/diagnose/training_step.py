"""Faults of the training step: gradients left over from earlier passes, and a rate too high or too low."""

import gc
import math
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

import numpy as np

from ...autograd import Value, ops
from ...autograd.internals.storage import array_of, assign, assign_grad, grad_of
from ...autograd.internals.traversal import inputs_needing_grad, parents
from ...optim.optimizer import GradientOptimizer, Optimizer
from ..common.graph_info import is_loss
from ..common.network_info import NetworkInfo
from ..common.text import count, magnitude, number
from .findings import Finding
from .replay import Replay

LONG, SHORT = 0.05, 1e-5  # a step's length over that of the weights
TRIAL = 30  # steps


def length(arrays: Iterable[Any]) -> float:
    return math.sqrt(sum(float(np.square(x, dtype=float).sum()) for x in arrays))


def spoilt_gradients(net: NetworkInfo) -> Iterator[Finding]:
    """A `.grad` that is not finite, though this graph's gradient is."""
    for node in net.gradients:
        if not node.inputs and (g := grad_of(node)) is not None and not math.isfinite(size := magnitude(g)):
            yield Finding.at(
                net,
                node,
                "nan" if size != size else "inf",
                f"The .grad of {net.name(node)} holds {number(size)} from another pass",
                "This graph's gradient is finite, but backward() adds it to what .grad already holds.",
                "Call zero_grad() before each pass, and diagnose the first loss that goes wrong.",
            )
            return


def leftover_gradients(net: NetworkInfo, optimizer: Optimizer | None) -> Iterator[Finding]:
    # Until backward() has run on this loss, zero_grad() may be yet to come.
    passes = grad_of(net.root) if net.root.size == 1 and net.root.inputs else None
    if passes is None or np.ravel(passes)[0] not in range(1, 100) or _is_a_share(net.root):
        return
    leaves = [x for x in net.gradients if not x.inputs and grad_of(x) is not None]
    trained = set(optimizer.params) if optimizer else {x for x in leaves if id(x) in net.paths}
    leaves = [x for x in leaves if x in trained or not trained]
    stale = [x for x in leaves if _holds_more(grad_of(x), net.gradients[x], net.value(x))]
    if not trained and 2 * sum(len(net.uses[x]) for x in stale) <= sum(len(net.uses[x]) for x in leaves):
        return  # Nobody clears the .grad of data that happens to be a Value.
    own, held = length(net.gradients[x] for x in stale), length(map(grad_of, stale))
    extra = length(grad_of(x) - net.gradients[x] for x in stale)
    if stale and min(extra, held) > own / 4 and not _is_part_of_a_loss(net.root):
        oldest = min(stale, key=lambda x: x.serial)
        yield Finding.at(
            net,
            net.root,
            "leftover",
            f"Gradients are left over from earlier passes in {net.name(oldest)}"
            + f" and {count(len(stale) - 1, 'other')}" * (len(stale) > 1),
            f"backward() adds to .grad. This pass sent a gradient of length {number(own)}, "
            f"on top of {number(extra)} that was already there, so a step follows old gradients too.",
            "Call zero_grad() before each backward(). If you add up gradients on purpose, with no step in "
            "between, all is well: diagnose each loss before its backward().",
        )


def _holds_more(held: Any, own: Any, weights: Any) -> bool:
    """Whether a `.grad` is other than its own gradient, as that is or clipped, or with weight decay added."""
    extra = np.ravel(held - own)
    if np.all((held * own >= 0) & (abs(held) <= abs(own) + 1e-4 * magnitude(own))):
        return False
    is_decay = extra.size > 2 and np.dot(extra, np.ravel(weights)) > 0.99999 * length([extra]) * length(
        [weights]
    )
    return not is_decay


def _is_a_share(loss: Any) -> bool:
    """Whether a mean loss was scaled down, as each is when batches are added up on purpose."""
    if loss.op not in (ops.divide, ops.multiply) or len(inputs_needing_grad(loss)) != 1:
        return False
    whole = loss.inputs[inputs_needing_grad(loss)[0]]
    is_mean = whole.op and (whole.op.name == "mean" or (is_loss(whole) and whole.op.name != "sse_loss"))
    return bool(is_mean and abs(loss.saved[0]) < abs(whole.saved[0]))


def _is_part_of_a_loss(part: Value) -> bool:
    """Whether the backward pass began further on. A Value does not know its users, but Python does."""
    holders = [holder for holder in gc.get_referrers(part) if type(holder) is tuple]
    users = [user for user in gc.get_referrers(*holders) if isinstance(user, Value)] if holders else []
    return any(grad_of(user) is not None and any(x is part for x in parents(user)) for user in users)


def rate_too_high(net: NetworkInfo, optimizer: GradientOptimizer) -> Iterator[Finding]:
    """A long step may be just right, so it is reported only if taking it on copies does harm."""
    steps, start = _steps(net, optimizer), net.value(net.root).item()
    share = _share(net, first := next(steps))
    if share > LONG:
        losses = [first.loss]
        # Adam and its kin often overshoot at first, and then settle.
        while len(losses) < TRIAL and not (len(losses) >= 3 and np.max(losses[-3:]) < start):
            losses.append(next(steps).loss)
        wrecks = share > 3 and not losses[0] < start
        diverges = not np.fmin.reduce(losses[-3:]) <= start or np.max(losses) > 100 * abs(start)
        if wrecks or (diverges and not net.fits_closely):  # Any step spoils a close fit a little.
            yield Finding.at(
                net,
                net.root,
                "high rate",
                f"The learning rate is too high: {_step_in_words(optimizer, share)}",
                f"On this batch the loss would go from {number(start)} to {number(losses[0])} in one step, "
                f"and reach {number(np.max(losses))} within {len(losses)}.",
                f"Lower it, to about {optimizer.lr * min(0.1, 0.02 / share):.0e}.",
            )


def rate_too_low(net: NetworkInfo, optimizer: GradientOptimizer) -> Iterator[Finding]:
    """Steps are also short at a minimum, but there a far longer one would gain nothing."""
    share, start = _share(net, step := next(_steps(net, optimizer))), net.value(net.root).item()
    # A schedule may well start or end near zero, and a close fit has little left to learn.
    if share < SHORT and optimizer.schedule is None and not net.fits_closely:
        slope = length(net.gradients[p] for p in step.weights)
        reach = 0.01 * _size(net, step) / (slope or 1)
        longer = Replay(net, {p: net.value(p) - reach * net.gradients[p] for p in step.weights})
        if longer.loss < start - 1e-3 * abs(start):
            yield Finding.at(
                net,
                net.root,
                "low rate",
                f"The learning rate is too low: {_step_in_words(optimizer, share)}",
                f"The loss would hardly fall, yet moving them by 1% would take it from {number(start)} to "
                f"{number(longer.loss)}.",
                f"Raise it, to about {optimizer.lr * 3e-3 / share:.0e}." if share else "Raise it.",
            )


def _steps(net: NetworkInfo, optimizer: GradientOptimizer) -> Iterator[Replay]:
    """The graph after each step that a copy of the optimiser takes, on its copies of the parameters."""
    twin = deepcopy(optimizer)
    copies = {p: copy for p, copy in zip(optimizer.params, twin.params) if p in net.gradients}
    gradients = net.gradients
    twin.zero_grad()
    twin.lr = optimizer.lr  # A schedule is judged where it stands.
    for p, copy in copies.items():
        assign(copy, net.value(p))  # The real step may have been taken since.
    while True:
        for p, copy in copies.items():
            assign_grad(copy, gradients[p])
        twin.step()
        yield (replay := Replay(net, {p: array_of(copy) for p, copy in copies.items()}))
        gradients = replay.gradients()


def _size(net: NetworkInfo, step: Replay) -> float:
    """The weights' length. Those that start near zero count as 0.05 each, since they are meant to grow."""
    return max(length(map(net.value, step.weights)), 0.05 * math.sqrt(sum(p.size for p in step.weights)))


def _share(net: NetworkInfo, step: Replay) -> float:
    return length(new - net.value(p) for p, new in step.weights.items()) / _size(net, step)


def _step_in_words(optimizer: GradientOptimizer, share: float) -> str:
    rule = f"{type(optimizer).__name__} with lr={optimizer.lr:g}"
    return f"one step of {rule} moves the weights by {share:.2g} times their own size"
