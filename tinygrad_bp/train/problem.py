"""One training job, in the terms that the eager, native and second-order loops share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from .. import nn
from ..autograd import Value, no_grad
from ..autograd.internals.storage import array_of, assign
from ..autograd.internals.traversal import ancestors
from ..autograd.value import leaf
from ..nn.logits import TAKE_LOGITS, in_unit_range, refuse_probabilities
from ..nn.module import Modes
from ..nn.randomness import Stream
from ..optim.optimizer import Optimizer
from . import loss_reader
from .accuracy import Hits, hits_for, rows_right
from .batches import NUMBERS_AT_ONCE, Blocks, batch_sizes
from .data import Table

Snapshot = tuple[list[Any], dict[Any, Any], list[Any]]


class Problem:
    """A model, a loss, an optimiser and checked data. Building one proves that they fit together."""

    def __init__(
        self,
        model: Callable[..., Any],
        loss: Callable[..., Any],
        optimizer: Optimizer,
        train: Table,
        validation: Table | None,
        batch_size: int | None,
        exact_loss: bool,
        has_callback: bool,
    ) -> None:
        self.model, self.loss, self.optimizer = model, loss, optimizer
        self.batch_size, self.last_batch = batch_sizes(model, train.rows, batch_size)
        self.full_batches = (train.rows - self.last_batch) // self.batch_size
        self.steps_per_epoch = self.full_batches + bool(self.last_batch)
        self.blocks = Blocks(model, train.x)
        self.block = self.blocks.size
        self.exact_loss = exact_loss  # measure the loss on all rows after each epoch
        self.has_callback = has_callback
        self._heights = {train.rows: self.rows_at_once(train.x)}  # for `_predict`, by a table's rows
        self.independent_rows = self._heights[train.rows] < train.rows  # asked only where there are many
        self.modes = Modes(model)
        own = [value for _, value in model.named_values()] if isinstance(model, nn.Module) else []
        own += [
            x.counter
            for attributes in self.modes.attributes
            for x in attributes.values()
            if type(x) is Stream
        ]
        # All that a step may change, and so must be put back to return to an earlier epoch.
        self.values = list(dict.fromkeys([*optimizer.params, *optimizer.remembered_values().values(), *own]))
        rows = self._rows_to_keep_scores_of(train)
        self.scores_are_many = rows.step > 1
        prediction = self._predict(train.x[rows] if self.scores_are_many else train.x)
        self.prediction = array_of(prediction)  # before training, for the rows of `sample`
        self.in_both_units: list[Any] = []  # for `StandardUnits`: weights as last seen, (raw, standard)
        target_shape = (-1, *self._target_shape(prediction, train))
        self.train, self.validation = train._replace(y=train.y.reshape(target_shape)), validation
        if validation and {validation.y.shape[1:], target_shape[1:]} == {(), (1,)}:
            self.validation = validation._replace(y=validation.y.reshape(target_shape))
        self.sample = self.train.take(rows)
        self._read_loss(prediction)
        if self.validation:
            self.measure(self.validation)
        self._check_parameters()
        ours = loss_reader.declared(loss)
        if ours is None or (ours in TAKE_LOGITS and in_unit_range(self.prediction)):
            few = train.x[: self._heights[train.rows]]
            refuse_probabilities(lambda p: self.loss_of(p, self.sample), self.prediction, lambda: model(few))

    def rows_at_once(self, x: np.ndarray) -> int:
        return self.blocks.rows_at_once(x)

    def _rows_to_keep_scores_of(self, train: Table) -> slice:
        """All, unless the class scores would fill the memory, as they may for each token of a text."""
        if not (self.independent_rows and loss_reader.declared(self.loss) is nn.cross_entropy):
            return slice(None, None, 1)
        with no_grad():
            scores = np.size(self.model(train.x[:1])) * train.rows
        return slice(None, None, scores // NUMBERS_AT_ONCE + 1)

    def _predict(self, x: np.ndarray) -> Any:
        height = self._heights[len(x)] = self._heights.get(len(x)) or self.rows_at_once(x)
        with no_grad():
            if height == len(x):
                return self.model(x)
            blocks = (x[start : start + height] for start in range(0, len(x), height))
            return leaf(np.concatenate([array_of(self.model(block)) for block in blocks]), False)

    def loss_of(self, prediction: Any, table: Table) -> Value:
        """The loss of a prediction against a table's targets and row weights."""
        if table.weights is None:
            loss = self.loss(prediction, table.y)
        else:
            try:
                loss = self.loss(prediction, table.y, sample_weight=table.weights)
            except TypeError as error:
                error.add_note("With row weights, fit calls loss(prediction, target, sample_weight=weights).")
                raise
        if not isinstance(loss, Value) or loss.size != 1:
            got = f"shape {loss.shape}" if isinstance(loss, Value) else f"a {type(loss).__name__}"
            raise TypeError(
                f"The loss must be one number computed from the model's Values, but it is {got}. "
                "End it with .mean() or .sum(), and do not use .data or .item() in it."
            )
        return loss.reshape(()) if loss.ndim else loss

    def _target_shape(self, prediction: Any, train: Table) -> tuple[int, ...]:
        """The shape of one target. Of a vector and a column, a user's loss gets the one that it can use."""
        given = train.y.shape[1:]
        if (
            loss_reader.declared(self.loss)
            or given not in ((), (1,))
            or np.shape(prediction)[1:] not in ((), (1,))
        ):
            return given
        few = train.take(slice(16))

        def largest_array(shape: tuple[int, ...]) -> float:
            """The wrong shape broadcasts into a square, or fails."""
            try:
                loss = self.loss_of(
                    leaf(array_of(prediction)[:16], True), few._replace(y=few.y.reshape(-1, *shape))
                )
            except (ValueError, IndexError, TypeError):
                return np.inf
            return max(node.size for node in ancestors(loss))

        return min((given, () if given else (1,)), key=largest_array)

    def _read_loss(self, prediction: Any) -> None:
        """Is it a classifier's? A sum or a mean? Does it normalise the weights of rows or classes?"""
        is_array = isinstance(prediction, Value) and prediction.ndim > 0
        loss = self.loss_of(leaf(self.prediction, True) if is_array else prediction, self.sample)
        self.hits: Hits | None = hits_for(loss, self.prediction, self.sample.y) if is_array else None
        self.adds_up, self.mean_weight = False, None
        if self.batch_size < self.train.rows or self.scores_are_many:
            reading = self.loss_of, self.prediction, self.sample
            self.adds_up = loss_reader.adds_up(*reading)
            if self.train.weights is not None and loss_reader.normalises_weights(*reading):
                self.mean_weight = leaf(self.train.weights.mean(), False)
        self.initial_loss, class_weight = loss.item(), loss_reader.class_weight(loss)
        if self.scores_are_many:
            self.initial_loss, _, class_weight = self._in_blocks(self.train)
        self.class_weight = None if class_weight is None else leaf(np.float64(class_weight), False)

    @cached_property
    def takes_errors(self) -> bool:
        """Whether the predictions are in the targets' units, as they are not for class scores."""
        return loss_reader.takes_errors(self.loss_of, self.prediction, self.sample)

    def loss_of_the_mean(self, prediction: Any = None) -> float:
        """The loss of one answer for all rows: the mean target or, in other units, the mean prediction."""
        train, shape = self.sample, np.shape(self.prediction)
        if shape[:1] != (train.rows,):
            return np.nan
        if self.takes_errors:
            prediction = train.y.reshape(shape)
        elif prediction is None:
            prediction = array_of(self._predict(train.x))
        mean = np.average(prediction, 0, train.weights)
        with no_grad():
            loss = self.loss_of(leaf(np.full(shape, mean, float), False), train).item()
        return loss * self.train.total_weight / train.total_weight if self.adds_up else loss

    def _check_parameters(self) -> None:
        held = self.model.held_values() if isinstance(self.model, nn.Module) else []
        strangers = set(self.optimizer.params) - {value for _, value in held}
        computed = [(name, value) for name, value in held if value.inputs and value.requires_grad]
        if strangers or computed:
            batch = self.train.take(slice(self.batch_size))
            used = set(ancestors(self.loss_of(self.model(batch.x), batch)))
            if not strangers <= used:  # A loss may have parameters of its own.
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
        if not np.isfinite(self.initial_loss):
            raise ValueError(
                f"The loss is {self.initial_loss} before training starts. "
                "bp.diagnose(loss(model(X), Y)) says where that comes from."
            )

    def right_in(self, prediction: Any, table: Table) -> Any:
        """How many rows a classifier gets right; 0 for any other model."""
        return np.float64(0) if self.hits is None else rows_right(self.hits, array_of(prediction), table)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Training mode, for a block of steps. All else in `fit` happens in evaluation mode."""
        self.modes.set(True)
        try:
            yield
        finally:
            self.modes.set(False)

    def step(self, batch: Table) -> tuple[Value, Any, Any]:
        """One training step, for the eager loop to call and the native one to trace.

        Returns its loss; the same as a number to average over the epoch; and the rows that were right.
        """
        self.optimizer.zero_grad()
        plain = loss = self.loss_of(prediction := self.model(batch.x), batch)
        # A weighted mean forgets how heavy its batch is beside the others; put that back.
        if self.mean_weight is not None:
            loss = loss * (batch.weights.mean() / self.mean_weight)
        loss.backward()
        self.optimizer.step()  # type: ignore[attr-defined]
        counted = array_of(loss)
        if self.class_weight is not None:  # Likewise, but not in the step itself, which is PyTorch's.
            counted = counted * (loss_reader.class_weight(plain) / array_of(self.class_weight))
        return loss, counted, self.right_in(prediction, batch)

    def batch(self, number: int, order: np.ndarray | None) -> Table:
        """An epoch's batch of this number, with the rows in the given order."""
        start = number * self.batch_size
        rows = slice(start, start + self.batch_size if number < self.full_batches else None)
        return self.train.take(rows if order is None else order[rows])

    @property
    def roots(self) -> tuple[Any, ...]:
        """All that a step starts from, and the modules whose modes it sets."""
        inner = self.model.named_modules() if isinstance(self.model, nn.Module) else []
        return self.model, self.loss, self.optimizer, *(module for _, module in inner)

    def share_of_epoch(self, rows: int) -> float:
        """What a batch's loss counts for in the epoch's."""
        return 1.0 if self.adds_up else rows / self.train.rows

    def measure(self, table: Table) -> float:
        """The loss on a table with the weights as they stand, in bounded memory."""
        return self.score(table)[0]

    def score(self, table: Table) -> tuple[float, float]:
        """`measure`, and the rows that are right."""
        if self.scores_are_many:
            return self._in_blocks(table)[:2]
        prediction = self._predict(table.x)
        with no_grad():
            return self.loss_of(prediction, table).item(), self.right_in(prediction, table)

    def _in_blocks(self, table: Table) -> tuple[float, float, float | None]:
        """A cross-entropy, the rows that are right, and the mean class weight, with few scores at a time."""
        losses, sizes, right = [], [], 0.0
        for start in range(0, table.rows, self.block):
            part = table.take(slice(start, start + self.block))
            loss = self.loss_of(scores := leaf(array_of(self._predict(part.x)), True), part)
            class_weight = loss_reader.class_weight(loss)
            losses.append(loss.item())
            sizes.append(part.total_weight * float(class_weight or 1))
            right += self.right_in(scores, part)
        total = sum(losses) if self.adds_up else float(np.average(losses, weights=sizes))
        return total, right, class_weight and sum(sizes) / table.total_weight

    def also_rewind(self, values: list[Value]) -> None:
        self.values[:] = dict.fromkeys([*self.values, *values])

    def snapshot(self) -> Snapshot:
        return list(map(array_of, self.values)), dict(self.optimizer.state), self.in_both_units

    def restore(self, snapshot: Snapshot) -> None:
        for value, data in zip(self.values, snapshot[0]):
            assign(value, data)
        self.optimizer.state.clear()  # Another dict in its place would fail the guards.
        self.optimizer.state.update(snapshot[1])
        self.in_both_units = snapshot[2]


def movement(before: list[Any], after: list[Any]) -> tuple[Any, Any]:
    """The squared length of the weights' change, and of the weights. It runs on arrays and under a trace."""
    change = size = 0.0
    for old, new in zip(before, after):
        change, size = change + np.vdot(step := new - old, step), size + np.vdot(new, new)
    return change, size
