"""One training job: a model, a loss, an optimiser and checked data, and the step that all the loops take."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from .. import nn
from ..autograd import Value, no_grad
from ..autograd.base.mode import set_mode
from ..autograd.base.types import Operand
from ..autograd.internals.storage import array_of, assign
from ..autograd.value import leaf
from ..functions.randomness import global_counter
from ..nn.module import Modes
from ..nn.randomness import Stream
from ..optim.optimizer import Optimizer
from . import loss_info
from .accuracy import is_correct_for, rows_correct
from .batches import Blocks, batch_sizes
from .data import Table
from .outputs import Prediction, map_outputs, values_in

Model = Callable[..., Any]


class Score(NamedTuple):
    loss: Operand = 0.0
    correct: Operand = 0.0  # how many rows a classifier gets right


class Snapshot(NamedTuple):
    arrays: list[Operand]  # one for each of the problem's `state`
    optimizer_state: dict[Any, Any]


class Problem:
    """Building one runs the model and the loss once, in evaluation mode."""

    def __init__(
        self,
        model: Model,
        loss: Callable[..., Any],
        optimizer: Optimizer,
        train: Table,
        validation: Table | None,
        batch_size: int | None,
    ) -> None:
        self.model, self.loss, self.optimizer = model, loss_info.Loss(loss), optimizer
        self.forward = model  # how the model is called, which `units.py` may wrap
        self.modes, self.blocks = Modes(model), Blocks(model, train.x)
        self.state = _state_of(model, optimizer)  # what a step may change, so that `fit` can go back
        self.batch_size, self.last_batch = batch_sizes(model, train.rows, batch_size)
        self.full_batches = (train.rows - self.last_batch) // self.batch_size
        self.steps_per_epoch = self.full_batches + bool(self.last_batch)
        self.measures_train_loss = False  # on all rows after each epoch, as a goal needs
        self.measures_movement = True  # of the weights in each epoch, as `min_change` needs
        self.has_callback = False

        # Class scores for each token of a text may fill the memory, so then a sample of the rows is kept.
        stride = self.blocks.stride_for_scores(train.x) if self.loss.ours is nn.cross_entropy else 1
        self.scores_in_blocks = stride > 1
        output = self.blocks.predict(self.forward, train.x[::stride])
        self.prediction = array_of(output)  # before training, for the rows of `sample`
        self.has_several_outputs = self.loss.takes_several(output)
        if self.has_several_outputs and self.loss.ours:
            raise TypeError(
                f"The model returns a {type(output).__name__} of outputs, but {self.loss.ours.__name__} "
                "takes one. Pass a loss that picks from them or combines them, such as "
                f"loss=lambda outputs, y: nn.{self.loss.ours.__name__}(outputs[0], y)."
            )
        is_scalar = isinstance(output, Value) and output.ndim == 0
        if is_scalar and self.batch_size < train.rows:
            raise ValueError(
                "The model returns one number for all rows, so fit cannot tell how its batches add up. "
                "Return each row's outputs and compute that number in loss=, or leave out batch_size."
            )

        def predict(rows: slice | np.ndarray) -> Prediction:
            if self.has_several_outputs or is_scalar:  # Only the model knows which axes, if any, hold rows.
                return self.blocks.predict(self.forward, train.x[rows])
            return self.prediction[rows]

        self.train, self.validation = self.loss.with_targets_shaped(output, predict, train, validation)
        self.sample = self.train.take(slice(None, None, stride))

        is_array = isinstance(output, Value) and output.ndim > 0
        first_loss = self.loss(leaf(self.prediction, True) if is_array else output, self.sample)
        self.is_correct = is_correct_for(first_loss, self.prediction, self.sample.y) if is_array else None
        self.loss_is_sum, self.mean_row_weight = False, None
        if self.batch_size < train.rows or self.scores_in_blocks:
            self.loss_is_sum = self.loss.is_sum(predict, self.sample)
            if train.weights is not None and self.loss.normalises_weights(predict, self.sample):
                self.mean_row_weight = leaf(train.weights.mean(), False)
        self.initial_loss, class_weight = first_loss.item(), loss_info.mean_class_weight(first_loss)
        if self.scores_in_blocks:
            (self.initial_loss, _), class_weight = self._score_in_blocks(self.train)
        self.mean_class_weight = None if class_weight is None else leaf(np.float64(class_weight), False)

    # Training.

    def step(self, batch: Table) -> tuple[Value, Score]:
        """One training step, which the eager loop calls and the compiled one traces. Call it in `training()`.

        Returns the loss that was minimised, and what the batch scores for the history.
        """
        self.optimizer.zero_grad()
        prediction = self.forward(batch.x)
        loss = batch_loss = self.loss(prediction, batch)
        if self.mean_row_weight is not None:  # A weighted mean forgets how heavy its batch is; put that back.
            loss = loss * (batch.weights.mean() / self.mean_row_weight)
        loss.backward()
        self.optimizer.step()  # type: ignore[attr-defined]
        reported = array_of(loss)
        if self.mean_class_weight is not None:  # Likewise, but not in the step itself, which is PyTorch's.
            reported = reported * (loss_info.mean_class_weight(batch_loss) / array_of(self.mean_class_weight))
        return loss, Score(reported, self.correct_in(prediction, batch))

    def batch(self, number: int, order: np.ndarray | None) -> Table:
        """An epoch's batch of this number, with the rows in the given order."""
        start = number * self.batch_size
        rows = slice(start, start + self.batch_size if number < self.full_batches else None)
        return self.train.take(rows if order is None else order[rows])

    def weight_in_epoch(self, rows: int) -> float:
        """What the loss of a batch of this size counts for in the epoch's."""
        return 1.0 if self.loss_is_sum else rows / self.train.rows

    @contextmanager
    def training(self) -> Iterator[None]:
        """Training mode, for a block of steps. All else in `fit` happens in evaluation mode."""
        self.modes.set(True)
        try:
            with set_mode(fuses_layers=True):
                yield
        finally:
            self.modes.set(False)

    @property
    def roots(self) -> tuple[object, ...]:
        """For the guards: all that a step starts from, and the modules whose modes it sets."""
        inner = self.model.named_modules() if isinstance(self.model, nn.Module) else []
        return self.model, self.loss.function, self.optimizer, *(module for _, module in inner)

    # Measuring.

    def score(self, table: Table) -> Score:
        """How the weights as they stand do on a table, in bounded memory."""
        if self.scores_in_blocks:
            return self._score_in_blocks(table)[0]
        prediction = self.blocks.predict(self.forward, table.x)
        with no_grad():
            return Score(self.loss(prediction, table).item(), self.correct_in(prediction, table))

    def correct_in(self, prediction: Operand, table: Table) -> Operand:
        if self.is_correct is None:
            return np.float64(0)
        return rows_correct(self.is_correct, array_of(prediction), table)

    def _score_in_blocks(self, table: Table) -> tuple[Score, float | None]:
        """A cross-entropy's score and the mean class weight, with few class scores in memory at a time."""
        losses, sizes, correct = [], [], 0.0
        for start in range(0, table.rows, self.blocks.size):
            part = table.take(slice(start, start + self.blocks.size))
            scores = leaf(array_of(self.blocks.predict(self.forward, part.x)), True)
            loss = self.loss(scores, part)
            class_weight = loss_info.mean_class_weight(loss)
            losses.append(loss.item())
            sizes.append(part.total_weight * float(class_weight or 1))
            correct += self.correct_in(scores, part)
        total = sum(losses) if self.loss_is_sum else float(np.average(losses, weights=sizes))
        return Score(total, correct), None if class_weight is None else sum(sizes) / table.total_weight

    def baseline_loss(self, prediction: Prediction = None) -> float:
        """The loss of one answer for all rows: the mean target or, in other units, the mean prediction."""
        sample = self.sample
        outputs = values_in(self.prediction) if self.has_several_outputs else [self.prediction]
        if not any(np.shape(x)[:1] == (sample.rows,) for x in outputs):
            return np.nan
        if self.loss.compares_directly(self.prediction, sample):
            prediction = sample.y.reshape(np.shape(self.prediction))
        elif prediction is None:
            prediction = array_of(self.blocks.predict(self.forward, sample.x))

        def one_answer(x: np.ndarray) -> Value:
            has_rows = np.shape(x)[:1] == (sample.rows,)
            return leaf(
                np.full(np.shape(x), np.average(x, 0, sample.weights), float) if has_rows else x, False
            )

        answer = map_outputs(one_answer, prediction) if self.has_several_outputs else one_answer(prediction)
        with no_grad():
            loss = self.loss(answer, sample).item()
        return loss * self.train.total_weight / sample.total_weight if self.loss_is_sum else loss

    # Going back to an earlier epoch.

    def add_state(self, values: list[Value]) -> None:
        self.state = list(dict.fromkeys([*self.state, *values]))

    def snapshot(self) -> Snapshot:
        return Snapshot(list(map(array_of, self.state)), dict(self.optimizer.state))

    def restore(self, snapshot: Snapshot) -> None:
        for value, array in zip(self.state, snapshot.arrays):
            assign(value, array)
        self.optimizer.state.clear()  # Another dict in its place would fail the guards.
        self.optimizer.state.update(snapshot.optimizer_state)


def _state_of(model: Model, optimizer: Optimizer) -> list[Value]:
    """The parameters, the optimiser's memory, the model's buffers, and the random counters."""
    values = [*optimizer.params, *optimizer.remembered_values().values(), global_counter]
    if isinstance(model, nn.Module):
        values += [value for _, value in model.named_values()]
        for _, module in model.named_modules():
            values += [x.counter for x in vars(module).values() if type(x) is Stream]
    return list(dict.fromkeys(values))
