"""Levenberg-Marquardt inside `fit`: one step is one epoch."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import nn
from ..autograd import Value, no_grad
from ..autograd.base.mode import mode
from ..autograd.internals.storage import array_of
from ..graph.guards.watch import DRAWS, Watch
from ..nn.losses import aligned
from ..nn.module import Modes
from ..optim import LevenbergMarquardt
from ..optim.jacobian import check_size
from . import loss_reader
from .batches import Blocks
from .data import Table
from .eager import EagerLoop
from .history import History
from .problem import Problem

SQUARED_ERRORS = (nn.mse_loss, nn.sse_loss)


def step_cost(residuals: int, parameters: int) -> int:
    """Roughly how many multiplications a step takes."""
    return residuals * parameters * min(residuals, parameters)


def is_small(residuals: int, parameters: int) -> bool:
    """Whether steps are cheap enough for Levenberg-Marquardt to be the default."""
    return parameters <= 1000 and step_cost(residuals, parameters) <= 2e9


def is_steady_in_training(model: Any, x: np.ndarray) -> bool:
    """With dropout or running statistics, no trial step can be judged."""
    x = x[: Blocks(model, x).rows_at_once(x)]
    with Modes(model).set_to(True):
        return is_deterministic(model, x)


def is_deterministic(model: Any, x: np.ndarray) -> bool:
    """Whether a model gives the same outputs at each call, and sets no Value."""
    outputs = []
    for _ in range(2):  # The first call may fill a cache.
        watch = Watch(model)
        with no_grad(), watch.guards.values_put_back():
            outputs.append(array_of(watch.run(lambda: model(x))))
            kept = watch.guards.values.items()
            if not all(np.array_equal(array_of(value), old, equal_nan=True) for value, (_, old) in kept):
                return False
        if not (watch.effects or watch.unseen):
            return True
    draws = any(effect.startswith(DRAWS) for effect in watch.effects)
    return not draws and np.array_equal(outputs[0], outputs[1], equal_nan=True)


def check_steady(problem: Problem) -> None:
    if not is_steady_in_training(problem.model, problem.train.x):
        raise ValueError(
            "Levenberg-Marquardt needs the same outputs from the same weights, but this model's differ "
            "from call to call. Take out its dropout, noise or running statistics, or train with optim.Adam."
        )


class SecondOrderLoop(EagerLoop):
    def __init__(self, problem: Problem, history: History) -> None:
        super().__init__(problem)
        assert isinstance(problem.optimizer, LevenbergMarquardt)
        self.optimizer, self.history = problem.optimizer, history
        self.loss_per_square = _loss_per_square(problem)
        parameters = sum(p.size for p in self.optimizer.params if p.requires_grad)
        check_size(min(problem.train.y.size, parameters), parameters)
        with problem.training():
            self.height = problem.rows_at_once(problem.train.x)
        self.last: tuple[list[Any], Value] | None = None  # some weights, and their recorded residuals
        history.compile_reason = "Levenberg-Marquardt has nothing to gain from compiling"

    def epoch(self, order: np.ndarray | None) -> tuple[float, float]:
        with self.problem.training():
            cost = self.optimizer.step(self._residuals)
        self.settled = self.optimizer.stop_reason is not None
        self.history.effective_parameters = self.optimizer.effective_parameters
        return cost * self.loss_per_square, 0

    def _residuals(self) -> Iterator[Value]:
        train = self.problem.train
        if train.rows > self.height or self.problem.has_callback or not mode.grad_enabled:
            for start in range(0, train.rows, self.height):
                yield self._errors(train.take(slice(start, start + self.height)))
            return
        # The trial that ended one step is where the next begins, and the model is steady.
        weights = list(map(array_of, self.optimizer.params))
        if not (self.last and all(map(operator.is_, weights, self.last[0]))):
            self.last = weights, self._errors(train)
        yield self.last[1]

    def _errors(self, part: Table) -> Value:
        prediction, target = aligned("Levenberg-Marquardt", self.problem.model(part.x), part.y)
        return _weighted(prediction - target, part)


def _weighted(errors: Any, table: Table) -> Any:
    if table.weights is None:
        return errors
    return errors * np.sqrt(table.weights).reshape(-1, *(1,) * (errors.ndim - 1))


def _loss_per_square(problem: Problem) -> float:
    """The loss as a multiple of the weighted sum of squared errors, which it must be."""
    multiple = loss_reader.per_square(problem.loss_of, problem.prediction, problem.train)
    if multiple is None:
        name = getattr(problem.loss, "__name__", "this loss")
        raise ValueError(
            f"Levenberg-Marquardt minimises squared errors, and {name} is something else. "
            "Use loss=nn.mse_loss or nn.sse_loss, or train with optim.Adam."
        )
    return multiple
