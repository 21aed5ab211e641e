"""One training job, in the terms that the eager, native and second-order loops share."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from .. import nn
from ..autograd import Value, no_grad
from ..autograd.graph import ancestors
from ..autograd.value import assign, leaf, raw
from ..graph.rows import independent_rows
from ..nn.logits import TAKE_LOGITS, in_unit_range, refuse_probabilities
from ..nn.losses import LOSSES
from ..nn.module import Modes
from ..nn.randomness import Stream
from ..optim.optimizer import Optimizer
from . import loss_reader
from .data import Table

ROWS_AT_ONCE = 4096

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
        self.batch_size = min(batch_size or train.rows, train.rows)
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
        prediction = self._predict(train.x)
        self.prediction = raw(prediction)  # before training
        self.in_both_units: list[Any] = []  # for `StandardUnits`: weights as last seen, (raw, standard)
        target_shape = (-1, *self._target_shape(prediction, train))
        self.train, self.validation = train._replace(y=train.y.reshape(target_shape)), validation
        if validation and {validation.y.shape[1:], target_shape[1:]} == {(), (1,)}:
            self.validation = validation._replace(y=validation.y.reshape(target_shape))
        with no_grad():
            self.initial_loss = self.loss_of(prediction, self.train).item()
        self._read_loss()
        if self.validation:
            self.measure(self.validation)
        self._check_parameters()
        if loss not in LOSSES or (loss in TAKE_LOGITS and in_unit_range(self.prediction)):
            few = train.x[: self._heights[train.rows]]
            refuse_probabilities(lambda p: self.loss_of(p, self.train), self.prediction, lambda: model(few))

    def rows_at_once(self, x: np.ndarray) -> int:
        """All rows, unless there are many and the model, in the mode that it is in, treats each apart."""
        in_blocks = len(x) > ROWS_AT_ONCE and independent_rows(self.model, x, ROWS_AT_ONCE)
        return ROWS_AT_ONCE if in_blocks else len(x)

    def _predict(self, x: np.ndarray) -> Any:
        height = self._heights[len(x)] = self._heights.get(len(x)) or self.rows_at_once(x)
        with no_grad():
            if height == len(x):
                return self.model(x)
            blocks = (x[start : start + height] for start in range(0, len(x), height))
            return leaf(np.concatenate([raw(self.model(block)) for block in blocks]), False)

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
        if self.loss in LOSSES or given not in ((), (1,)) or np.shape(prediction)[1:] not in ((), (1,)):
            return given
        few = train.take(slice(16))

        def largest_array(shape: tuple[int, ...]) -> float:
            """The wrong shape broadcasts into a square, or fails."""
            try:
                loss = self.loss_of(
                    leaf(raw(prediction)[:16], True), few._replace(y=few.y.reshape(-1, *shape))
                )
            except (ValueError, IndexError, TypeError):
                return np.inf
            return max(node.size for node in ancestors(loss))

        return min((given, () if given else (1,)), key=largest_array)

    def _read_loss(self) -> None:
        """Batches must know whether the loss is a sum or a mean, and whether it normalises row weights."""
        self.adds_up, self.mean_weight = False, None
        if self.batch_size < self.train.rows:
            reading = self.loss_of, self.prediction, self.train
            self.adds_up = loss_reader.adds_up(*reading)
            if self.train.weights is not None and loss_reader.normalises_weights(*reading):
                self.mean_weight = leaf(self.train.weights.mean(), False)

    @cached_property
    def takes_errors(self) -> bool:
        """Whether the predictions are in the targets' units, as they are not for class scores."""
        return loss_reader.takes_errors(self.loss_of, self.prediction, self.train)

    def loss_of_the_mean(self, prediction: Any = None) -> float:
        """The loss of one answer for all rows: the mean target or, in other units, the mean prediction."""
        train, shape = self.train, np.shape(self.prediction)
        if shape[:1] != (train.rows,):
            return np.nan
        if self.takes_errors:
            prediction = train.y.reshape(shape)
        elif prediction is None:
            prediction = raw(self._predict(train.x))
        mean = np.average(prediction, 0, train.weights)
        with no_grad():
            return self.loss_of(leaf(np.full(shape, mean, float), False), train).item()

    def _check_parameters(self) -> None:
        held = self.model.held_values() if isinstance(self.model, nn.Module) else []
        strangers = set(self.optimizer.params) - {value for _, value in held}
        computed = [(name, value) for name, value in held if value.inputs and value.requires_grad]
        if strangers or computed:
            used = set(ancestors(self.batch_loss(self.train.take(slice(self.batch_size)))))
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

    def table_loss(self, table: Table) -> Value:
        """The loss on a table, as a graph."""
        return self.loss_of(self.model(table.x), table)

    def batch_loss(self, batch: Table) -> Value:
        """What one step minimises."""
        loss = self.table_loss(batch)
        # A weighted mean forgets how heavy its batch is beside the others; put that back.
        return loss if self.mean_weight is None else loss * (batch.weights.mean() / self.mean_weight)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Training mode, for a block of steps. All else in `fit` happens in evaluation mode."""
        self.modes.set(True)
        try:
            yield
        finally:
            self.modes.set(False)

    def step(self, batch: Table) -> Value:
        """One training step, for the eager loop to call and the native one to trace. Returns its loss."""
        self.optimizer.zero_grad()
        loss = self.batch_loss(batch)
        loss.backward()
        self.optimizer.step()  # type: ignore[attr-defined]
        return loss

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.train.rows / self.batch_size)

    def share_of_epoch(self, rows: int) -> float:
        """What a batch's loss counts for in the epoch's."""
        return 1.0 if self.adds_up else rows / self.train.rows

    def measure(self, table: Table) -> float:
        """The loss on a table with the weights as they stand, in bounded memory."""
        with no_grad():
            return self.loss_of(self._predict(table.x), table).item()

    def also_rewind(self, values: list[Value]) -> None:
        self.values[:] = dict.fromkeys([*self.values, *values])

    def snapshot(self) -> Snapshot:
        return list(map(raw, self.values)), dict(self.optimizer.state), self.in_both_units

    def restore(self, snapshot: Snapshot) -> None:
        for value, data in zip(self.values, snapshot[0]):
            assign(value, data)
        self.optimizer.state, self.in_both_units = dict(snapshot[1]), snapshot[2]


def movement(before: list[Any], after: list[Any]) -> tuple[Any, Any]:
    """The squared length of the weights' change, and of the weights. It runs on arrays and under a trace."""
    change = size = 0.0
    for old, new in zip(before, after):
        change, size = change + np.vdot(step := new - old, step), size + np.vdot(new, new)
    return change, size
