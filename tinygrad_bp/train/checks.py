"""The mistakes that `fit` refuses before any weight moves."""

from numbers import Real

import numpy as np

from .. import nn
from ..autograd.internals.traversal import ancestors
from ..nn.logits import TAKE_LOGITS, in_unit_range, refuse_probabilities
from ..optim.optimizer import Optimizer
from .problem import Problem


def check_settings(
    model: object,
    optimizer: object,
    loss: object,
    callback: object,
    goal: object,
    compile: object,
    progress: object,
) -> None:
    if isinstance(model, type) or not (isinstance(model, nn.Module) or (callable(model) and optimizer)):
        raise TypeError("fit needs a Module such as nn.MLP([1, 5, 1]), or a function with an optimizer=.")
    if not (optimizer is None or isinstance(optimizer, Optimizer)):
        raise TypeError(
            f"optimizer must be an object built from model.parameters(), not {optimizer!r}: "
            "optim.LevenbergMarquardt(...), optim.Adam(...) or optim.SGD(...)."
        )
    if not callable(loss) or not (callback is None or callable(callback)):
        raise TypeError("loss and callback must be functions, as in loss=nn.mse_loss.")
    if goal is not None and not (isinstance(goal, Real) and np.isfinite(float(goal))):
        raise ValueError(f"goal must be a finite number or None, not {goal!r}.")
    if compile not in (True, False, "auto"):
        raise ValueError(f'compile must be True, False or "auto", not {compile!r}.')
    if progress not in (True, False, "auto", "plot"):
        raise ValueError(f'progress must be True, False, "auto" or "plot", not {progress!r}.')


def check_problem(problem: Problem) -> None:
    if problem.validation:
        problem.score(problem.validation)  # for the model's or the loss's own errors
    _check_parameters(problem)
    if not np.isfinite(problem.initial_loss):
        raise ValueError(
            f"The loss is {problem.initial_loss} before training starts. "
            "bp.diagnose(loss(model(X), Y)) says where that comes from."
        )
    ours = problem.loss.ours
    if ours is None or (ours in TAKE_LOGITS and in_unit_range(problem.prediction)):
        x = problem.train.x[: problem.blocks.rows_at_once(problem.train.x)]
        refuse_probabilities(
            lambda p: problem.loss(p, problem.sample), problem.prediction, lambda: problem.model(x)
        )


def _check_parameters(problem: Problem) -> None:
    with problem.training():  # An override of `train` may freeze or unfreeze.
        if not problem.optimizer.trained_params():
            raise ValueError(
                "Every parameter is frozen, so there is nothing to train. "
                "Set requires_grad = True on those that should learn."
            )
    held = problem.model.held_values() if isinstance(problem.model, nn.Module) else []
    not_in_model = set(problem.optimizer.trained_params()) - {value for _, value in held}
    computed = [(name, value) for name, value in held if value.inputs and value.requires_grad]
    if not (not_in_model or computed):
        return
    batch = problem.batch(0, None)
    used = set(ancestors(problem.loss(problem.model(batch.x), batch)))
    if not not_in_model <= used:  # A loss may have parameters of its own.
        raise ValueError(
            "The optimiser holds parameters that this model does not use, as if from another model. "
            "Build it from this model.parameters()."
        )
    for name, value in computed:
        if value in used:
            raise ValueError(
                f"The model's {name} was computed from other Values, so training would never change "
                "it. Do the arithmetic inside Value(...) to make a parameter, or in forward() to "
                "follow other parameters, or .detach() it to keep it fixed."
            )
