"""Checks of `diagnose` for the training step: missing steps, stale gradients, and the rate."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import chain, islice, pairwise

import numpy as np

from ...autograd import Value, ops
from ...autograd.base.types import Operand
from ...autograd.internals.storage import array_of, assign, assign_grad, grad_of, record_of
from ...autograd.internals.traversal import ancestors, parents
from ...nn.init import Initialiser, glorot
from ...nn.layers import MLP, MLP_ACTIVATIONS, Linear
from ...optim.optimizer import GradientOptimizer
from ..common.network_info import NetworkInfo
from ..common.nodes import module_calls
from ..common.text import count, magnitude, number
from .findings import Diagnosis, Finding, SkipCheck
from .initialization import equal_units, loss_above_chance
from .layers import layers_that_cannot_learn
from .replay import Replay

LONG_STEP, SHORT_STEP = 0.05, 1e-5  # a step's norm over that of the weights
TRIAL_STEPS = 30
SPIKE = 3  # a loss over that of fresh weights
HEAVY_DECAY = 1
MANY_DISCARDED, MANY_ADDED = 4, 48  # backward passes with no step; gradients may be added up on purpose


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


def _listed(net: NetworkInfo, values: list[Value]) -> str:
    names = [net.name(x) for x in sorted(values, key=lambda x: x.serial)[:3]]
    if len(values) > 3:
        names.append(count(len(values) - 3, "other"))
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def unused_parameters(net: Diagnosis) -> Iterator[Finding]:
    if net.model is None:
        raise SkipCheck("pass model=")
    by_reason = defaultdict(list)
    for parameter in net.model.parameters():
        record = record_of(parameter)
        has_other_loss = record.was_updated or record.discarded  # as when heads take turns
        if parameter.requires_grad and parameter not in net.gradients and not has_other_loss:
            by_reason[net.why_no_gradient(parameter)].append(parameter)
    for (cause, remedy), unused in by_reason.items():
        verb, subject = ("gets", "It") if len(unused) == 1 else ("get", "Each")
        summary = f"{_listed(net, unused)} {verb} no gradient"
        yield Finding.at(net, unused[0], "no gradient", summary, f"{subject} {cause}.", remedy)


def wrong_optimizer(net: Diagnosis) -> Iterator[Finding]:
    if net.optimizer is None:
        raise SkipCheck("pass optimizer=")
    net.skip_without_gradients()
    if not net.trained:
        yield Finding.at(
            net,
            net.root,
            "no gradient",
            f"None of the optimiser's parameters gets a gradient from {net.name(net.root)}",
            "It holds other Values, as it does when the model was built again after it.",
            "Build the optimiser from this model.parameters().",
        )


def parameters_left_out(net: Diagnosis) -> Iterator[Finding]:
    if net.optimizer is None or net.model is None:
        raise SkipCheck("pass model= and optimizer=")
    first_uses = [net.uses[p][0][0] for p in net.trained if p in net.uses]
    if not first_uses:
        return
    # To leave out the layers before all the trained ones is a way to freeze them.
    backbone = ancestors(min(first_uses, key=lambda x: x.serial))
    meant = set(backbone).difference(parents(backbone[-1])).union(net.trained)
    records = {p: record_of(p) for p in net.model.parameters() if p in net.gradients}
    idle = [p for p, r in records.items() if not r.was_updated and r.added + r.discarded >= MANY_DISCARDED]
    if left_out := [p for p in idle if p not in meant]:
        yield Finding.at(
            net,
            left_out[0],
            "left out",
            f"The optimiser does not hold {_listed(net, left_out)}",
            "Each backward pass finds a gradient there, but nothing has ever used it.",
            "Build the optimiser from model.parameters(), once the model is complete. "
            "To freeze a parameter, set its requires_grad = False.",
        )


def no_step(net: Diagnosis) -> Iterator[Finding]:
    if not net.records or net.was_updated:
        return
    record = net.records[min(net.records, key=lambda x: x.serial)]
    has_waited = record.discarded >= MANY_DISCARDED or (record.added >= MANY_ADDED and net.optimizer)
    if has_waited and _norm(net.gradients.get(p, 0) for p in net.trained):
        remedy = "Call optimizer.step(), with the brackets, after each backward() and before zero_grad()."
        if net.optimizer is None:
            remedy += " By hand, write p.data -= lr * p.grad; p = p - ... only makes a new Value."
        yield Finding.at(
            net,
            net.root,
            "no step",
            f"The weights have not changed in {record.discarded + record.added:,} backward passes",
            "backward() only finds the gradients. No step has used them.",
            remedy,
        )


def no_backward(net: Diagnosis) -> Iterator[Finding]:
    steps = min((record.empty_steps for record in net.records.values()), default=0)
    if steps > 1 and not net.was_updated:
        yield Finding.at(
            net,
            net.root,
            "no backward",
            f"The optimiser has taken {steps:,} steps with no gradients",
            "step() uses what is in .grad, and nothing has put a gradient there.",
            "Call loss.backward(), with the brackets, between zero_grad() and step().",
        )


def leftover_gradients(net: Diagnosis) -> Iterator[Finding]:
    # Gradients that are added up on purpose outlive one update, as do those from another network's loss.
    stale = [p for p, record in net.records.items() if record.updates > 1 and np.any(grad_of(p))]
    if stale:
        yield Finding.at(
            net,
            net.root,
            "leftover",
            f"Gradients are left over from earlier steps in {_listed(net, stale)}",
            f"backward() adds to .grad, which now holds {net.records[stale[0]].added + 1:,} passes, "
            "so each step follows the old gradients too.",
            "Call zero_grad() before each backward().",
        )


def repeated_backward(net: Diagnosis) -> Iterator[Finding]:
    repeats = record_of(net.root).added if net.root.inputs and net.root.size == 1 else 0
    if repeats and any(net.was_stepped(p) or net.records[p].added for p in net.trained):
        yield Finding.at(
            net,
            net.root,
            "leftover",
            f"backward() has passed through the same {net.name(net.root)} {repeats + 1:,} times",
            "A graph keeps the numbers of its forward pass, so each time it adds the same gradient again.",
            "Compute the loss afresh inside the loop, and call backward() on it once.",
        )


def graph_spans_steps(net: Diagnosis) -> Iterator[Finding]:
    for p, record in net.records.items():
        if record.was_updated and (uses := net.uses.get(p)):
            old, new = (user.saved[argnum + 1] for user, argnum in (uses[0], uses[-1]))
            if old is not new and not np.array_equal(old, new, equal_nan=True):
                yield Finding.at(
                    net,
                    uses[0][0],
                    "old graph",
                    f"The graph spans several steps: it uses {net.name(p)} before and after an update",
                    "A Value was carried from one step to the next, so the graph grows, and each backward "
                    "pass goes through the old steps again.",
                    "Carry a state as state.detach(), and add up losses as total += loss.item().",
                )


def heavy_weight_decay(net: Diagnosis) -> Iterator[Finding]:
    decay = _optimizer_to_judge(net).hyperparameters().get("weight_decay", 0)
    net.skip_if_trained()
    if decay >= HEAVY_DECAY:
        yield Finding.at(
            net,
            net.root,
            "weight decay",
            f"The weight decay is too strong: weight_decay={decay:g}",
            "It pulls the weights to zero harder than the loss can pull them anywhere.",
            "Use 0.0001 to 0.01.",
        )


def heavy_penalty(net: Diagnosis) -> Iterator[Finding]:
    """Weights that a penalty has shrunk look like a bad start, so it is judged on fresh ones."""
    net.skip_if_trained()
    if all(len(net.uses.get(p, ())) < 2 for p in net.trained):  # A penalty is a second use.
        return
    if not any(chain(layers_that_cannot_learn(net), equal_units(net))):
        return
    fresh = _fresh_start(net)
    size, gradients = _norm(fresh.weights.values()), fresh.gradients()
    if not _norm(map(net.value, net.trained)) < size:
        return
    inwards = sum(np.sum(gradients[p] * w) for p, w in fresh.weights.items()) / size
    if inwards > _norm(gradients[p] - inwards * w / size for p, w in fresh.weights.items()):
        yield Finding.at(
            net,
            net.root,
            "weight decay",
            f"The penalty on the weights in {net.name(net.root)} is too strong",
            "It pulls them to zero harder than the data pulls them anywhere, so the layers pass nothing on.",
            "Make its factor 10 to 100 times smaller, and train from fresh weights.",
        )


def _optimizer_to_judge(net: Diagnosis) -> GradientOptimizer:
    optimizer = net.optimizer
    if optimizer is None:
        raise SkipCheck("pass optimizer=")
    if not isinstance(optimizer, GradientOptimizer):
        raise SkipCheck(f"{type(optimizer).__name__} has no learning rate or weight decay")
    if net.root.size != 1 or not net.gradients:
        raise SkipCheck("pass a loss with gradients")
    if not net.trained:
        raise SkipCheck("the optimiser's parameters get no gradient")
    return optimizer


def diverged_weights(net: Diagnosis) -> Iterator[Finding]:
    """A bad start leaves the same marks, so the rate is blamed only if it ruins fresh weights too."""
    optimizer = _optimizer_to_judge(net)
    if not net.was_updated or net.has_learned:
        return
    fresh = _fresh_start(net)
    loss, limit = net.value(net.root).item(), SPIKE * np.maximum(fresh.loss, 1)  # A few rows may fit by luck.
    symptoms = chain(layers_that_cannot_learn(net), loss_above_chance(net))
    if not np.isfinite(limit) or (loss < limit and not any(symptoms)):
        return
    for rate in optimizer.lr * 0.1 ** np.arange(7):
        if all(step.loss < limit for step in islice(_steps(net, optimizer, fresh, rate), TRIAL_STEPS)):
            if rate < optimizer.lr:
                yield Finding.at(
                    net,
                    net.root,
                    "diverged",
                    f"The learning rate is too high: steps with lr={optimizer.lr:g} have ruined the weights",
                    f"The loss is {number(loss)}. From fresh weights it is {number(fresh.loss)}, and such "
                    "steps drive it up. That blows up the weights, or leaves units dead or saturated.",
                    f"Build the model and the optimiser afresh, with lr={rate:.2g} or less.",
                )
            return


def _fresh_start(net: Diagnosis) -> Replay:
    of_mlps = _fresh_mlp_weights(net)
    return Replay(net, {p: of_mlps[p] if p in of_mlps else _fresh_weights(net, p) for p in net.trained})


def _fresh_mlp_weights(net: NetworkInfo) -> dict[Value, Operand]:
    """As nn.MLP draws them by default. They are larger than a lone Linear's, and bear only a lower rate."""
    mlps = {id(x): x for node in net.products for x, *_ in module_calls(node.scope) if isinstance(x, MLP)}
    by_activation: dict[type, Initialiser] = dict(MLP_ACTIVATIONS.values())
    fresh: dict[Value, Operand] = {}
    rng = np.random.default_rng(0)
    for mlp in mlps.values():
        for layer, following in pairwise([*mlp, None]):
            if type(layer) is Linear:
                outputs, inputs = layer.weight.shape
                drawn = by_activation.get(type(following), glorot)(inputs, outputs, rng)
                fresh |= {p: numbers.astype(p.dtype) for p, numbers in zip(layer.parameters(), drawn)}
    return fresh


def _fresh_weights(net: NetworkInfo, p: Value) -> Operand:
    """Zeros for a bias, and otherwise numbers within ±1/sqrt(fan-in), as nn.Linear draws them."""
    fan_in = 1
    if layer := next((x for x in net.weight_layers.values() if x.weights is p), None):
        fan_in = p.size // (layer.node.shape[layer.unit_axes[1]] if layer.unit_axes else 1)
    elif any(user.op is ops.add or argnum == 2 for user, argnum in net.uses.get(p, ())):
        return np.zeros(p.shape, p.dtype)[()]
    numbers = np.random.default_rng(p.size).uniform(-1, 1, p.shape) / math.sqrt(fan_in or 1)
    return np.asarray(numbers, p.dtype)[()]


def rate_too_high(net: Diagnosis) -> Iterator[Finding]:
    """A long step may be just right, so it is reported only if taking it on copies does harm."""
    optimizer = _optimizer_to_judge(net)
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
            percent = number(np.rint(100 * relative_step))
            yield Finding.at(
                net,
                net.root,
                "high rate",
                f"The learning rate is too high: {_step_in_words(optimizer)} {percent}%",
                f"On this batch the loss would go from {number(start)} to {number(losses[0])} in one step, "
                f"and reach {number(np.max(losses))} within {len(losses)}.",
                f"Lower it, to about {optimizer.lr * min(0.1, 0.02 / relative_step):.1g}.",
            )


def schedule_ran_out(net: Diagnosis) -> Iterator[Finding]:
    optimizer = _optimizer_to_judge(net)
    # A schedule of just the right length ends at 0 too, but no step is taken at that rate.
    if optimizer.last_scheduled_lr() == 0 and optimizer.lr == 0:
        steps = array_of(optimizer.schedule_step)
        yield Finding.at(
            net,
            net.root,
            "low rate",
            f"The learning rate is now 0: its schedule has run out within {steps:,.0f} steps",
            "Steps at that rate change nothing. A schedule counts steps, one for each batch, not epochs.",
            "Give the schedule the number of epochs times the number of batches in each.",
        )


def rate_too_low(net: Diagnosis) -> Iterator[Finding]:
    """Steps are also short at a minimum, but there a far longer one would gain nothing."""
    optimizer = _optimizer_to_judge(net)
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
                remedy = f"Raise it, to about {optimizer.lr * 3e-3 / relative_step:.1g}."
            yield Finding.at(
                net,
                net.root,
                "low rate",
                f"The learning rate is too low: {_step_in_words(optimizer)} less than {SHORT_STEP:.3%}",
                f"The loss would hardly fall, yet moving them by 1% would take it from {number(start)} to "
                f"{number(longer.loss)}.",
                remedy,
            )


def _steps(
    net: NetworkInfo, optimizer: GradientOptimizer, fresh: Replay | None = None, rate: float | None = None
) -> Iterator[Replay]:
    """The graph after each step that a copy of the optimiser takes, from here or from a `fresh` start."""
    clone = deepcopy(optimizer)
    copies = {p: copy for p, copy in zip(optimizer.params, clone.params) if p in net.gradients}
    gradients = fresh.gradients() if fresh else net.gradients
    clone.zero_grad()
    clone.lr = rate or optimizer.lr  # A schedule is judged where it stands.
    for p, copy in copies.items():
        assign(copy, (fresh or net).value(p))  # The real step may have been taken since.
    if fresh:
        for state in clone.remembered_values().values():
            assign(state, np.zeros(state.shape, state.dtype)[()])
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


def _step_in_words(optimizer: GradientOptimizer) -> str:
    return f"at lr={optimizer.lr:g}, one step of {type(optimizer).__name__} changes the weights by"
