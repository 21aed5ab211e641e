"""`diagnose`, and the list of the checks that it runs.

To add a check, write a function that yields a `Finding` for each problem, and add a line to `CHECKS`:

    from .findings import Diagnosis, Finding, SkipCheck

    def negative_loss(net: Diagnosis) -> Iterator[Finding]:
        if net.root.size != 1:
            raise SkipCheck("pass a loss")
        if net.value(net.root) < 0:
            yield Finding.at(net, net.root, "negative", "The loss is negative", "Its cause.", "Its remedy.")

    Check("a negative loss", objective.negative_loss),  # in CHECKS

`net` is what a check may read: the graph's nodes, values and gradients (`common/graph_info.py`), its layers
and its loss (`common/network_info.py`), the `model` and the `optimizer`. Those gradients come from a separate
backward pass, not from `.grad`. Put the function in the module for its subject:

- `objective`: a loss with the wrong sign, or targets out of reach
- `architecture`: layers that are put together wrongly
- `computation`: code that runs, but does not compute what was meant
- `initialization`: bad starting weights, and data in raw units
- `layers`: saturated and dead units, and vanishing and exploding gradients
- `training_step`: missing steps, stale gradients, and the learning rate
"""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np

from ...autograd import Value
from ...nn import Module
from ...optim.optimizer import Optimizer
from . import architecture, computation, initialization, layers, objective, training_step
from .findings import Diagnosis, Finding, Report, SkipCheck
from .non_finite import non_finite_findings


class Check(NamedTuple):
    looks_for: str  # as the report lists it
    find: Callable[[Diagnosis], Iterable[Finding]]
    follows_from: tuple[str, ...] = ()  # It is left out after a finding of one of these kinds.
    needs_finite_numbers: bool = True  # if so, it is left out once a NaN or an infinity is found
    max_findings: int | None = 1  # One mistake tends to show in many nodes. None reports them all.


# Kinds of finding that make the gradients wrong, and so explain any symptom of training.
WRONG_LOSS = ("sign", "no minimum", "output activation", "step function", "old graph")
WRONG_GRADIENTS = (*WRONG_LOSS, "weight decay", "symmetric", "scale", "diverged")
CANNOT_LEARN = ("saturated", "dead", "vanishing", "exploding")

# These run in order, causes before symptoms, after the search for NaN and infinity.
CHECKS = [
    Check("a loss with the wrong sign", objective.wrong_sign),
    Check("a loss with no minimum", objective.no_minimum),
    Check("probabilities given to a loss that wants logits", computation.probabilities_as_logits),
    Check("a column broadcast against a vector", computation.column_meets_vector),
    Check("labels that pick whole columns", computation.labels_pick_columns),
    Check("a softmax or normalisation along the rows", computation.wrong_axis),
    Check(
        "an output that cannot reach its targets", objective.output_out_of_reach, ("probabilities", "axis")
    ),
    Check("a step function in the gradient's way", computation.step_function),
    Check("a prediction made in training mode", computation.prediction_in_training_mode),
    Check("training in evaluation mode", computation.training_in_evaluation_mode),
    Check("dropout of nearly everything", computation.heavy_dropout),
    Check("weights made inside forward", architecture.weights_made_in_forward),
    Check("layers with no nonlinearity between them", architecture.no_nonlinearity),
    Check("a reshape in place of a transpose", architecture.reshape_for_transpose),
    Check("a sequence layer that runs along the batch", architecture.sequence_along_batch, ("reshape",)),
    Check("attention normalised along the wrong axis", architecture.attention_axis),
    Check("attention masked with zeros", architecture.mask_of_zeros),
    Check(
        "a sequence model that sees its targets", architecture.sees_its_targets, ("reshape", "axis", "mask")
    ),
    Check("an optimiser of other parameters", training_step.wrong_optimizer, ("new weights",)),
    Check("parameters that the optimiser lacks", training_step.parameters_left_out, ("new weights",)),
    Check("a graph that spans several steps", training_step.graph_spans_steps),
    Check("one loss back-propagated again", training_step.repeated_backward),
    Check(
        "gradients left over from earlier steps",
        training_step.leftover_gradients,
        ("leftover",),
        needs_finite_numbers=False,
    ),
    Check("too much weight decay", training_step.heavy_weight_decay),
    Check("too strong a penalty on the weights", training_step.heavy_penalty, WRONG_GRADIENTS),
    Check("inputs far from unit scale", initialization.unscaled_inputs, needs_finite_numbers=False),
    Check(
        "targets far from unit scale",
        initialization.unscaled_targets,
        ("output activation",),
        needs_finite_numbers=False,
    ),
    Check(
        "weights ruined by a high learning rate",
        training_step.diverged_weights,
        (*WRONG_GRADIENTS, "leftover"),
        needs_finite_numbers=False,
    ),
    Check(
        "hidden units that are equal or at zero",
        initialization.equal_units,
        ("step function", "diverged"),
        max_findings=None,
    ),
    Check(
        "saturated or dead layers, and vanishing or exploding gradients",
        layers.layers_that_cannot_learn,
        (*WRONG_GRADIENTS, "leftover"),
        max_findings=None,
    ),
    Check(
        "a loss far above chance",
        initialization.loss_above_chance,
        (*WRONG_GRADIENTS, *CANNOT_LEARN, "leftover", "broadcast", "axis"),
    ),
    Check("a learning rate too high", training_step.rate_too_high, WRONG_GRADIENTS),
    Check("a schedule that has run out", training_step.schedule_ran_out),
    Check("a learning rate too low", training_step.rate_too_low, (*WRONG_GRADIENTS, *CANNOT_LEARN)),
    Check(
        "backward passes with no step",
        training_step.no_step,
        (*WRONG_GRADIENTS, *CANNOT_LEARN, "axis", "low rate", "leftover"),
    ),
    Check("steps with no backward pass", training_step.no_backward, ("no step", "no gradient")),
    Check(
        "parameters that get no gradient",
        training_step.unused_parameters,
        needs_finite_numbers=False,
        max_findings=None,
    ),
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
    rate. The result is a list of findings, causes first. If it finds none of these it is empty, and
    prints what was checked. It needs no `backward()` and changes nothing.
    """
    if not (optimizer is None or isinstance(optimizer, Optimizer)):
        raise TypeError(
            f"diagnose needs an optimiser such as optim.SGD(...), not {type(optimizer).__name__}."
        )
    if isinstance(model, Optimizer):
        raise TypeError("diagnose takes the model second. Pass the optimiser as optimizer=.")
    net = Diagnosis(y, model, optimizer)
    non_finite = non_finite_findings(net)
    report = Report(non_finite or islice(training_step.non_finite_grad(net), 1))
    report.checked.append("NaN and infinity, in both passes")
    for check in CHECKS:
        if non_finite and check.needs_finite_numbers:
            continue
        try:
            if cause := next((finding for finding in report if finding.kind in check.follows_from), None):
                raise SkipCheck(f'it may only follow from the finding "{cause.kind}"')
            report.extend(islice(check.find(net), check.max_findings))
        except SkipCheck as reason:
            report.skipped[check.looks_for] = str(reason)
        else:
            report.checked.append(check.looks_for)
    if non_finite and net.was_updated:  # These are why the steps overflowed.
        report.sort(key=lambda finding: finding.kind not in ("scale", "diverged"))
    return report
