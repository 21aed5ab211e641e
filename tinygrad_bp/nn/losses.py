"""Losses. Each is one node: the sum over elements of `factor × penalty(prediction, target)`.

All take `sample_weight`, one number per row. A weight of 2 counts like the row given twice.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd import Op, Value, array_ops, ops
from ..autograd.inputs import as_operand
from ..autograd.mode import holds
from ..autograd.value import apply, raw

Formula = Callable[..., Any]


def _loss(name: str, penalty: Formula, slope: Formula, target_slope: Formula | None, shown: str) -> Op:
    """A loss op from its penalty and slopes. With no `target_slope`, the penalty depends on p - t alone."""
    by_target = target_slope or (lambda p, t, **options: -slope(p, t, **options))
    return Op(
        name,
        lambda p, t, factor, **options: (penalty(p, t, **options) * factor).sum(),
        lambda g, y, p, t, factor, **options: g * factor * slope(p, t, **options),
        lambda g, y, p, t, factor, **options: g * factor * by_target(p, t, **options),
        lambda g, y, p, t, factor, **options: g * penalty(p, t, **options),
        kind="other",
        formula=name + "({p}, {t})",
        slope=("{factor}·" + shown,),
    )


def _sum_of_squares(x: Any) -> Any:
    return np.vdot(x, x)


def _squares(name: str) -> Op:
    """The squared error. It is the common loss, so it is written out to make as few arrays as it can."""
    return Op(
        name,
        lambda p, t, factor: (
            ((p - t) ** 2 * factor).sum() if factor.ndim else _sum_of_squares(p - t) * factor
        ),
        lambda g, y, p, t, factor: 2 * g * factor * (p - t),
        lambda g, y, p, t, factor: 2 * g * factor * (t - p),
        lambda g, y, p, t, factor: g * (p - t) ** 2,
        kind="other",
        formula=name + "({p}, {t})",
        slope=("{factor}·2·({p} - {t})",),
    )


def _huber(p: Any, t: Any, delta: float) -> Any:
    size = abs(p - t)
    inside = np.minimum(size, delta)
    return inside * (size - inside / 2)


def _huber_slope(p: Any, t: Any, delta: float) -> Any:
    return np.maximum(np.minimum(p - t, delta), -delta)


def _times(share: Any, cost: Any) -> Any:
    return share * np.where(share == 0, 0, cost)  # An impossible outcome may have an infinite cost.


def _binary(p: Any, t: Any) -> Any:
    return _times(t, ops.softplus(-p)) + _times(1 - t, ops.softplus(p))


def _surprise(p: Any, t: Any) -> Any:
    return -array_ops.log_softmax(p, axis=(p.ndim - 1,))


def _cross_entropy_slope(p: Any, t: Any) -> Any:
    return array_ops.softmax(p, axis=(p.ndim - 1,)) * t.sum(-1, keepdims=True) - t


_mse, _sse = _squares("mse_loss"), _squares("sse_loss")
_mae = _loss("mae_loss", lambda p, t: abs(p - t), lambda p, t: np.sign(p - t), None, "sign({p} - {t})")
_huber_op = _loss("huber_loss", _huber, _huber_slope, None, "clip({p} - {t}, ±delta)")
_binary_op = _loss(
    "binary_cross_entropy", _binary, lambda p, t: ops.sigmoid(p) - t, lambda p, t: -p, "(sigmoid({p}) - {t})"
)
_cross_entropy = _loss(
    "cross_entropy",
    lambda p, t: _times(t, _surprise(p, t)),
    _cross_entropy_slope,
    _surprise,
    "(softmax({p}) - {t})",
)


def aligned(name: str, prediction: Any, target: Any) -> tuple[Any, Any]:
    """Prediction and target in one shape. A vector may stand for a column; nothing is broadcast."""
    p, t = as_operand(prediction, "The prediction"), as_operand(target, "The target")
    if p.shape != t.shape:
        if p.shape != (*t.shape, 1) and t.shape != (*p.shape, 1) and not p.size == t.size == 1:
            raise ValueError(
                f"{name} got predictions of shape {p.shape} but targets of shape {t.shape}. "
                "Give one row per sample and one column per output in both."
            )
        t = t.reshape(p.shape)
    return p, t


def row_weights(sample_weight: Any, rows: int) -> Any:
    """Checked weights, as a vector."""
    weights = as_operand(sample_weight, "sample_weight")
    if weights.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"sample_weight needs one number for each of {rows} rows, not shape {weights.shape}."
        )
    if not (holds((weights >= 0) & (weights < np.inf)) and holds(weights.sum() > 0)):
        raise ValueError("sample_weight must be finite and not negative, with at least one above zero.")
    return weights.reshape(rows)


def _total(op: Op, p: Any, t: Any, sample_weight: Any, terms: int | None, **options: Any) -> Value:
    """Apply a loss op, as the mean over `terms` terms or, for None, as their sum."""
    if terms == 0:
        raise ValueError(f"{op.name} cannot average over empty data, of shape {p.shape}.")
    factor: Any = 1.0 if terms is None else 1 / terms
    if sample_weight is not None:
        weights = row_weights(sample_weight, p.shape[0] if p.ndim else 1)
        weights = weights if terms is None else weights * (factor / weights.mean())
        factor = weights.reshape(p.shape[:1] + (1,) * (p.ndim - 1))
    return apply(op, p, t, factor, **options)


def mse_loss(prediction: Any, target: Any, sample_weight: Any = None) -> Value:
    """The mean of the squared errors."""
    p, t = aligned("mse_loss", prediction, target)
    return _total(_mse, p, t, sample_weight, p.size)


def sse_loss(prediction: Any, target: Any, sample_weight: Any = None) -> Value:
    """The sum of the squared errors, as textbooks use it."""
    return _total(_sse, *aligned("sse_loss", prediction, target), sample_weight, None)


def mae_loss(prediction: Any, target: Any, sample_weight: Any = None) -> Value:
    """The mean of the absolute errors. Outliers pull on it less than on `mse_loss`."""
    p, t = aligned("mae_loss", prediction, target)
    return _total(_mae, p, t, sample_weight, p.size)


def huber_loss(prediction: Any, target: Any, sample_weight: Any = None, *, delta: float = 1.0) -> Value:
    """The mean of ½·error² for errors within `delta`, continued as straight lines beyond."""
    if not delta > 0:
        raise ValueError(f"huber_loss needs a delta above 0, not {delta!r}.")
    p, t = aligned("huber_loss", prediction, target)
    return _total(_huber_op, p, t, sample_weight, p.size, delta=float(delta))


def binary_cross_entropy_with_logits(logits: Any, target: Any, sample_weight: Any = None) -> Value:
    """The mean loss of yes-or-no scores, taken before any sigmoid, against targets from 0 to 1."""
    p, t = aligned("binary_cross_entropy_with_logits", logits, target)
    if not holds((t >= 0) & (t <= 1)):
        raise ValueError(
            f"binary_cross_entropy_with_logits needs targets from 0 to 1, but they run from {raw(t).min()} "
            f"to {raw(t).max()}. Recode the two classes as 0 and 1."
        )
    return _total(_binary_op, p, t, sample_weight, p.size)


def cross_entropy(logits: Any, target: Any, sample_weight: Any = None) -> Value:
    """The mean loss of class scores, taken before any softmax, one row per sample.

    `target` holds each row's class number, from 0, or a row of class probabilities such as a one-hot row.
    """
    p, t = as_operand(logits, "The logits"), as_operand(target, "The labels")
    if p.ndim == 0 or p.shape[-1] < 2:
        raise ValueError(
            f"cross_entropy needs one column of logits per class, but got shape {p.shape}. "
            "For a single yes-or-no score, use binary_cross_entropy_with_logits."
        )
    classes = p.shape[-1]
    if t.shape == p.shape:
        if not (holds(t >= 0) and holds(abs(t.sum(-1) - 1) < 1e-3)):
            raise ValueError(
                "cross_entropy got targets shaped like the logits, so each row must be probabilities that "
                "add up to 1. Or pass one class number per row."
            )
    elif t.shape in (p.shape[:-1], (*p.shape[:-1], 1)):
        t = _one_hot(t.reshape((*p.shape[:-1], 1)), classes).astype(p.dtype)
    else:
        raise ValueError(
            f"cross_entropy got logits of shape {p.shape} but labels of shape {t.shape}. "
            "Give one class number for each row of logits."
        )
    return _total(_cross_entropy, p if p.ndim > 1 else p[None], t, sample_weight, p.size // classes)


def _one_hot(labels: Any, classes: int) -> Any:
    matches = labels == np.arange(classes)
    if not holds(matches.sum() == labels.size):
        row = int(np.argmin(raw(matches).any(-1)))
        raise ValueError(
            f"cross_entropy got the label {raw(labels).flat[row]:g} in row {row}. "
            f"With {classes} columns of logits, labels must be whole numbers from 0 to {classes - 1}."
        )
    return matches


LOSSES = (mse_loss, sse_loss, mae_loss, huber_loss, binary_cross_entropy_with_logits, cross_entropy)
