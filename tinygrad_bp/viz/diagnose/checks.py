"""`diagnose`: which checks are made, and in what order."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...autograd import Value
from ...nn import Module
from ...optim.optimizer import GradientOptimizer, Optimizer
from ..common.network_info import NetworkInfo
from . import computation as mistakes
from . import initialization as starts
from . import layers as health
from . import training_step as updates
from .findings import Finding, Report
from .non_finite import faults


@np.errstate(all="ignore")
def diagnose(y: Value, model: Module | None = None, optimizer: Optimizer | None = None) -> Report:
    """Find what is wrong with the graph that computed `y`, usually a loss. Print the result.

    >>> diagnose(np.sqrt(Value(0.0)))[0].summary
    'Infinity began in the backward pass, in sqrt: sqrt(0) gets the gradient 1 and sends back inf'
    >>> bool(diagnose(np.sqrt(Value(4.0))))
    False

    It reports where a NaN or an infinity began, in either pass; failing that, everyday mistakes such as a
    softmax before `cross_entropy` or a forgotten `zero_grad`, and layers that cannot learn. Given the
    `model`, it also lists parameters that get no gradient; given the `optimizer`, it judges the learning
    rate. The result is a list of findings. For a healthy graph it is empty, and prints what was checked.
    It needs no `backward()` and changes nothing.
    """
    if not (optimizer is None or isinstance(optimizer, Optimizer)):
        raise TypeError(
            f"diagnose needs an optimiser such as optim.SGD(...), not {type(optimizer).__name__}."
        )
    if isinstance(model, Optimizer):
        raise TypeError("diagnose takes the model second. Pass the optimiser as optimizer=.")
    net, report = NetworkInfo(y, "diagnose", model), Report()
    report.check("NaN and infinity, in both passes", faults(net))
    if not report:
        report.extend(updates.spoilt_gradients(net))
        _check_the_computation(net, report)
        _check_the_network(net, report)
        _check_the_step(net, optimizer, report)
    report.check("parameters that get no gradient", _unreached(net), "pass model=" * (model is None))
    return report


def _check_the_computation(net: NetworkInfo, report: Report) -> None:
    report.check("probabilities given to a loss that wants logits", mistakes.probabilities_as_logits(net))
    report.check("a column broadcast against a vector", mistakes.column_meets_vector(net))
    report.check("a softmax or normalisation along the rows", mistakes.normalised_along_rows(net))
    report.extend(mistakes.softmax_of_one(net))
    report.check("a prediction made in training mode", mistakes.prediction_in_training_mode(net))


def _check_the_network(net: NetworkInfo, report: Report) -> None:
    report.check("hidden units that are equal or at zero", starts.equal_units(net), _without_gradients(net))
    unless = _without_gradients(net) or _fits_already(net)
    layers, inputs = (
        [] if unless else list(check(net)) for check in (health.ailments, starts.unscaled_inputs)
    )
    if inputs and layers and layers[0].kind == "saturated":  # One fault, so one finding.
        cause = f"{layers[0].cause} {inputs[0].summary}."
        layers[0], inputs = replace(layers[0], cause=cause, remedy=inputs[0].remedy), []
    report.check("saturated or dead layers, and vanishing or exploding gradients", layers, unless)
    report.check("inputs far from unit scale", inputs, unless)
    # Most other faults make the error large too.
    errors = [] if report or unless else starts.error_above_chance(net)
    report.check("a loss far above chance", [*starts.loss_above_chance(net), *errors], unless)


def _check_the_step(net: NetworkInfo, optimizer: Optimizer | None, report: Report) -> None:
    too_early = "call backward() first" * (net.root.grad is None)
    report.check(
        "gradients left over from earlier passes", updates.leftover_gradients(net, optimizer), too_early
    )
    what = "a learning rate too high or too low"
    if optimizer is None:
        report.check(what, [], "pass optimizer=")
    elif not isinstance(optimizer, GradientOptimizer):
        report.check(what, [], f"{type(optimizer).__name__} has none")
    elif net.root.size != 1 or not net.gradients:
        report.check(what, [], "pass a loss with gradients")
    elif not any(p in net.gradients for p in optimizer.params):
        words = (
            f"None of the optimiser's parameters gets a gradient from {net.name(net.root)}",
            "It holds other Values, as it does when the model was built again after it.",
            "Build the optimiser from this model.parameters().",
        )
        report.append(Finding.at(net, net.root, "no gradient", *words))
    else:
        report.check(what, updates.rate_too_high(net, optimizer))
        report.extend(updates.rate_too_low(net, optimizer))


def _without_gradients(net: NetworkInfo) -> str:
    return "" if net.gradients else "the result has no gradients"


def _fits_already(net: NetworkInfo) -> str:
    return "the model already fits its data" * net.has_learned


def _unreached(net: NetworkInfo) -> Iterator[Finding]:
    for name, parameter in net.model.named_parameters() if net.model is not None else ():
        if parameter not in net.gradients:
            cause, remedy = net.why_no_gradient(parameter)
            yield Finding.at(
                net, parameter, "no gradient", f"{name} gets no gradient", f"It {cause}.", remedy
            )
