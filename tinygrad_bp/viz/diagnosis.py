"""`diagnose`."""

import math

import numpy as np

from ..autograd import Value
from ..nn import Module
from .faults import faults
from .findings import Finding, Report
from .health import ailments
from .survey import Survey
from .text import magnitude, number


@np.errstate(all="ignore")
def diagnose(y: Value, model: Module | None = None) -> Report:
    """Find what is wrong with the graph that computed `y`, usually a loss. Print the result.

    >>> diagnose(np.sqrt(Value(0.0)))[0].summary
    'Infinity began in the backward pass, in sqrt: sqrt(0) gets the gradient 1 and sends back inf'
    >>> diagnose(np.sqrt(Value(4.0)))
    No problems found.

    It reports where a NaN or an infinity began, in either pass; failing that, saturated tanh or sigmoid
    layers, dead ReLUs, and gradients that vanish or explode. Given the `model`, it also lists parameters
    that get no gradient. The result is a list of findings, empty for a healthy graph. It needs no
    `backward()` and changes nothing.
    """
    survey = Survey(y, "diagnose", model)
    report = Report(faults(survey) or [*_spoilt_earlier(survey), *ailments(survey)])
    for name, parameter in model.named_parameters() if model is not None else ():
        if parameter not in survey.gradients:
            cause, remedy = survey.why_no_gradient(parameter)
            summary = f"{name} gets no gradient"
            report.append(Finding.at(survey, parameter, "no gradient", summary, f"It {cause}.", remedy))
    return report


def _spoilt_earlier(survey: Survey) -> list[Finding]:
    """A `.grad` that is not finite, though this graph's gradient is."""
    for node in survey.gradients:
        if not node.inputs and node.grad is not None and not math.isfinite(size := magnitude(node.grad)):
            words = (
                f"The .grad of {survey.name(node)} holds {number(size)} from another pass",
                "This graph's gradient is finite, but backward() adds it to what .grad already holds.",
                "Call zero_grad() before each pass, and diagnose the first loss that goes wrong.",
            )
            return [Finding.at(survey, node, "nan" if size != size else "inf", *words)]
    return []
