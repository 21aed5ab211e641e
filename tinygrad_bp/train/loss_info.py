"""The loss that `fit` was given, and what kind it is: a sum or a mean, a squared error or something else.

Our own losses declare their kind. A user's is held to the definition: a sum, for example, is a loss under
which a row's gradient does not depend on how many other rows there are.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..autograd import Value
from ..autograd.base.types import Operand, Shape
from ..autograd.internals.nan_safe import propagate_nan_safe
from ..autograd.internals.storage import array_of
from ..autograd.internals.traversal import ancestors
from ..autograd.value import leaf, seed_for
from ..nn import losses
from .data import Table
from .outputs import Prediction, as_variables, map_outputs, values_in

SQUARED_ERRORS = (losses.mse_loss, losses.sse_loss)
OPS_ON_ERRORS = {"mse_loss", "sse_loss", "mae_loss", "huber_loss"}
# A squared error is made of these ops and of moves. Any other could bend it beyond the numbers tried.
ALGEBRAIC_OPS = {"+", "-", "*", "/", "**", "@", "neg", "abs", "sqrt", "square", "identity", "astype", "sum"}
ALGEBRAIC_OPS |= {"mean", "norm", "dot", "inner", "tensordot", "einsum", "mse_loss", "sse_loss"}
FEW_ROWS = slice(16)

Predict = Callable[[slice | np.ndarray], Prediction]  # for some rows of the table at hand


class Loss:
    """Call it with a prediction and the table of the same rows."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        bare = function.func if isinstance(function, partial) and not function.args else function
        self.ours = bare if bare in losses.LOSSES else None  # with or without options bound by `partial`

    def __call__(self, prediction: Prediction, table: Table) -> Value:
        if table.weights is None:
            loss = self.function(prediction, table.y)
        else:
            try:
                loss = self.function(prediction, table.y, sample_weight=table.weights)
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

    def takes_several(self, prediction: Prediction) -> bool:
        """Whether this prediction is several outputs. To our own losses a list is one, given row by row."""
        return isinstance(prediction, tuple | dict) or (isinstance(prediction, list) and not self.ours)

    def is_sum(self, predict: Predict, table: Table) -> bool:
        """Whether it adds over the rows. Repeating the rows shrinks a mean's gradients, but not a sum's."""
        if self.ours:
            return inspect.signature(self.function).parameters["reduction"].default == "sum"
        rows = np.arange(table.rows)[FEW_ROWS]
        repeated = np.tile(rows, 8)  # often enough to show through a model's own noise
        once = self._largest_gradients(predict(rows), table.take(rows))
        often = self._largest_gradients(predict(repeated), table.take(repeated))
        return any(once) and all(new >= old / 2 for old, new in zip(once, often))

    def normalises_weights(self, predict: Predict, table: Table) -> bool:
        """Whether only the ratios of the row weights matter, so that doubling them all changes nothing."""
        if self.ours:
            return not self.is_sum(predict, table)
        prediction, few = predict(FEW_ROWS), table.take(FEW_ROWS)
        given = self._largest_gradients(prediction, few)
        doubled = self._largest_gradients(prediction, few._replace(weights=2 * few.weights))
        # The root of a weighted sum grows by 1.41.
        return any(given) and all(new <= 1.25 * old for old, new in zip(given, doubled))

    def multiple_of_squared_errors(self, prediction: Operand, table: Table) -> float | None:
        """The loss over the weighted sum of squared errors, if that is a positive constant; or None."""
        if np.size(prediction) != table.y.size:
            return None
        # The model's own errors may be zero, so the loss gets unequal ones of both signs.
        y = table.y.reshape(table.rows, -1).astype(float)
        steps = np.arange(y.size).reshape(y.shape)
        errors = (1 + abs(y).max()) * (2 + np.sin(steps)) * (1 - 2 * (steps % 2))
        p = leaf((y + errors).reshape(np.shape(prediction)), True)
        loss = self(p, table)
        grads = propagate_nan_safe(loss, seed_for(loss)) if loss.requires_grad else {}
        ops = [node.op for node in grads if node.op]
        if p not in grads or not all(op.name in ALGEBRAIC_OPS or op.kind == "move" for op in ops):
            return None
        weighted = errors if table.weights is None else errors * table.weights[:, None]
        multiple = loss.item() / float(np.vdot(weighted, errors))
        agrees = np.allclose(grads[p].reshape(errors.shape), 2 * multiple * weighted, rtol=1e-5, atol=0)
        return multiple if multiple > 0 and agrees else None

    def compares_directly(self, prediction: Prediction, table: Table) -> bool:
        """Whether it subtracts the targets from a lone output, which is therefore in the same units."""
        if self.takes_several(prediction) or np.size(prediction) != table.y.size:
            return False
        if self.ours:
            return self.ours.__name__ in OPS_ON_ERRORS
        p = np.asarray(prediction, float)
        errors = p.ravel() - table.y.ravel()
        for node in ancestors(self(leaf(p, True), table)):
            name = node.op.name if node.needs_input_grad else ""
            if name in OPS_ON_ERRORS and any(_equal_but_for_signs(x, p) for x in node.saved[1:3]):
                return True
            if name in ("-", "+") and _equal_but_for_signs(array_of(node), errors):
                return True
        return False

    def with_targets_shaped(
        self, prediction: Prediction, predict: Predict, train: Table, validation: Table | None
    ) -> tuple[Table, Table | None]:
        """The tables, with single targets as a vector or a column: whichever the loss can use."""
        single = ((), (1,))
        if train.y.shape[1:] not in single:
            return train, validation
        shape = train.y.shape[1:]
        if not self.ours and (self.takes_several(prediction) or np.shape(prediction)[1:] in single):
            other = () if shape else (1,)
            shape = min(
                (shape, other), key=partial(self._numbers_in_tables, predict(FEW_ROWS), train.take(FEW_ROWS))
            )
        if validation and validation.y.shape[1:] in single:
            validation = validation._replace(y=validation.y.reshape(-1, *shape))
        return train._replace(y=train.y.reshape(-1, *shape)), validation

    def _numbers_in_tables(self, prediction: Prediction, few: Table, target_shape: Shape) -> float:
        """With the wrong shape of target, a loss broadcasts into a square, or fails."""
        try:
            loss = self(as_variables(prediction), few._replace(y=few.y.reshape(-1, *target_shape)))
        except (ValueError, IndexError, TypeError):
            return np.inf
        # Not just the largest array: another output or a penalised weight may be larger than that square.
        return sum(node.size for node in ancestors(loss) if node.size > few.rows)

    def _largest_gradients(self, prediction: Prediction, table: Table) -> list[float]:
        """One for each output."""
        outputs = map_outputs(lambda x: leaf(x.astype(float), True), prediction)
        loss = self(outputs, table)
        grads = propagate_nan_safe(loss, seed_for(loss)) if loss.requires_grad else {}
        return [float(np.max(abs(grads.get(p, 0.0)))) for p in values_in(outputs)]


def mean_class_weight(loss: Value) -> Operand | None:
    """The rows' mean class weight, if the loss is a cross-entropy that is divided by it; otherwise None."""
    divisor = loss.inputs[-1] if loss.inputs else None
    return loss.saved[2] if isinstance(divisor, Value) and divisor.name == losses.MEAN_CLASS_WEIGHT else None


def _equal_but_for_signs(a: Operand, b: np.ndarray) -> bool:
    return np.size(a) == b.size and np.allclose(abs(np.ravel(a)), abs(b.ravel()), rtol=1e-9, atol=0)
