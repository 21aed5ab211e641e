"""Running epochs by Levenberg-Marquardt, where one step on all the rows is one epoch."""

import operator
from collections.abc import Iterator

import numpy as np

from ...autograd import Value, no_grad
from ...autograd.base.mode import mode
from ...autograd.internals.storage import array_of
from ...graph.guards.watch import DRAWS, Watch
from ...nn.losses import aligned
from ...nn.module import Modes
from ...optim import LevenbergMarquardt
from ...optim.jacobian import check_size
from ..batches import Blocks
from ..data import Table
from ..history import History
from ..problem import Model, Problem, Score
from .eager import EagerLoop, Order


def step_cost(residuals: int, parameters: int) -> int:
    """Roughly how many multiplications a step takes."""
    return residuals * parameters * min(residuals, parameters)


def is_small(residuals: int, parameters: int) -> bool:
    """Whether steps are cheap enough for Levenberg-Marquardt to be the default."""
    return parameters <= 1000 and step_cost(residuals, parameters) <= 2e9


def is_deterministic(model: Model, x: np.ndarray) -> bool:
    """Whether a model in training mode gives the same outputs at each call, and sets no Value.

    With dropout or running statistics, no trial step can be judged.
    """
    x, outputs = x[: Blocks(model, x).rows_at_once(x)], []
    for _ in range(2):  # The first call may fill a cache.
        with Modes(model).set_to(True), no_grad():
            watch = Watch(model)
            with watch.guards.values_put_back():
                outputs.append(array_of(watch.run(lambda: model(x))))
                before = watch.guards.values.items()
                if not all(np.array_equal(array_of(v), old, equal_nan=True) for v, (_, old) in before):
                    return False
        if not (watch.effects or watch.unseen):
            return True
    draws = any(effect.startswith(DRAWS) for effect in watch.effects)
    return not draws and np.array_equal(outputs[0], outputs[1], equal_nan=True)


class SecondOrderLoop(EagerLoop):
    def __init__(self, problem: Problem, history: History) -> None:
        super().__init__(problem)
        assert isinstance(problem.optimizer, LevenbergMarquardt)
        self.optimizer, self.history = problem.optimizer, history
        multiple = problem.loss.multiple_of_squared_errors(problem.prediction, problem.train)
        if multiple is None:
            name = getattr(problem.loss.function, "__name__", "this loss")
            raise ValueError(
                f"Levenberg-Marquardt minimises squared errors, and {name} is something else. "
                "Use loss=nn.mse_loss or nn.sse_loss, or train with optim.Adam."
            )
        self.loss_per_squared_error = multiple
        parameters = sum(p.size for p in self.optimizer.trained_params())
        check_size(min(problem.train.y.size, parameters), parameters)
        with problem.training():
            self.rows_at_once = problem.blocks.rows_at_once(problem.train.x)
        self.last: tuple[list[np.ndarray], Value] | None = None  # some weights, and their recorded residuals
        history.compile_reason = "Levenberg-Marquardt has nothing to gain from compiling"

    def epoch(self, order: Order) -> Score:
        with self.problem.training():
            cost = self.optimizer.step(self._residuals)
        self.has_converged = self.optimizer.stop_reason is not None
        self.history.effective_parameters = self.optimizer.effective_parameters
        return Score(cost * self.loss_per_squared_error)

    def _residuals(self) -> Iterator[Value]:
        train = self.problem.train
        if train.rows > self.rows_at_once or self.problem.has_callback or not mode.grad_enabled:
            for start in range(0, train.rows, self.rows_at_once):
                yield self._weighted_errors(train.take(slice(start, start + self.rows_at_once)))
            return
        # The trial that ended one step is where the next begins, and the model is deterministic.
        weights = list(map(array_of, self.optimizer.params))
        if not (self.last and all(map(operator.is_, weights, self.last[0]))):
            self.last = weights, self._weighted_errors(train)
        yield self.last[1]

    def _weighted_errors(self, table: Table) -> Value:
        prediction, target = aligned("Levenberg-Marquardt", self.problem.forward(table.x), table.y)
        errors = prediction - target
        if table.weights is None:
            return errors
        return errors * np.sqrt(table.weights).reshape(-1, *(1,) * (errors.ndim - 1))
