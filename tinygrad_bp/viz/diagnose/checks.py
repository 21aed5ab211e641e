"""`diagnose`, and the list of the checks that it runs.

To add a check, write a function that yields a `Finding` for each problem, and add a line to `CHECKS`:

    from .findings import Diagnosis, Finding, SkipCheck

    def negative_loss(net: Diagnosis) -> Iterator[Finding]:
        if net.root.size != 1:
            raise SkipCheck("pass a loss")
        if net.value(net.root) < 0:
            yield Finding.at(net, net.root, "negative", "The loss is negative", "Its cause.", "Its remedy.")

    Check("a negative loss", computation.negative_loss),  # in CHECKS

`net` is what a check may read: the graph's nodes, values and gradients (`common/graph_info.py`), its layers
and its loss (`common/network_info.py`), the `model` and the `optimizer`. Those gradients come from a separate
backward pass, not from `.grad`. Put the function in the module for its subject:

- `computation`: code that runs, but does not compute what was meant
- `initialization`: bad starting weights, and data in raw units
- `layers`: saturated and dead units, and vanishing and exploding gradients
- `training_step`: stale or missing gradients, and the learning rate
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...autograd import Value
from ...nn import Module
from ...optim.optimizer import Optimizer
from . import computation, initialization, layers, training_step
from .findings import Diagnosis, Finding, Report, SkipCheck
from .non_finite import non_finite_findings


class Check(NamedTuple):
    looks_for: str  # as the report lists it
    find: Callable[[Diagnosis], Iterable[Finding]]
    needs_finite_numbers: bool = True  # if so, it is left out once a NaN or an infinity is found


# These run in order, after the search for NaN and infinity.
CHECKS = [
    Check("probabilities given to a loss that wants logits", computation.probabilities_as_logits),
    Check("a column broadcast against a vector", computation.column_meets_vector),
    Check("a softmax or normalisation along the rows", computation.wrong_axis),
    Check("a prediction made in training mode", computation.prediction_in_training_mode),
    Check("hidden units that are equal or at zero", initialization.equal_units),
    Check("saturated or dead layers, and vanishing or exploding gradients", layers.layers_that_cannot_learn),
    Check("inputs far from unit scale", initialization.unscaled_inputs),
    Check("a loss far above chance", initialization.loss_above_chance),
    Check("gradients left over from earlier passes", training_step.leftover_gradients),
    Check("a learning rate too high or too low", training_step.bad_learning_rate),
    Check("parameters that get no gradient", training_step.unused_parameters, needs_finite_numbers=False),
]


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
    net = Diagnosis(y, model, optimizer)
    report = net.report
    non_finite = non_finite_findings(net)
    report.extend(non_finite or training_step.non_finite_grad(net))
    report.checked.append("NaN and infinity, in both passes")
    for check in CHECKS:
        if non_finite and check.needs_finite_numbers:
            continue
        try:
            for finding in check.find(net):
                report.append(finding)
        except SkipCheck as reason:
            report.skipped[check.looks_for] = str(reason)
        else:
            report.checked.append(check.looks_for)
    _merge_scale_into_saturation(report)
    return report


def _merge_scale_into_saturation(report: Report) -> None:
    """Unscaled inputs that saturate a layer are one problem, so they make one finding."""
    flat = [finding for finding in report if finding.kind in ("saturated", "dead")]
    scale = next((finding for finding in report if finding.kind == "scale"), None)
    if scale and flat and flat[0].kind == "saturated":
        cause = f"{flat[0].cause} {scale.summary}."
        report[report.index(flat[0])] = replace(flat[0], cause=cause, remedy=scale.remedy)
        report.remove(scale)
