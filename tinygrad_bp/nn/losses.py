"""Losses. Each is one node: the sum over elements of `factor × penalty(prediction, target)`.

All take `sample_weight`, one number per row. A weight of 2 counts like the row given twice.
`reduction` is "mean", "sum", or "none" for each term by itself.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from ..autograd import Op, Value, array_ops, ops
from ..autograd.base.mode import runtime_check
from ..autograd.internals.inputs import as_operand
from ..autograd.internals.storage import array_of
from ..autograd.value import apply

Formula = Callable[..., Any]

MEAN_CLASS_WEIGHT = "mean class weight"  # the name of what a weighted cross-entropy is divided by


def _summed(terms: Any, over: tuple[int, ...] | None) -> Any:
    """The sum of all terms, or only that `over` some axes."""
    if over is None:
        return terms.sum()
    return terms.sum(over, keepdims=True) if over else terms


def _loss(name: str, penalty: Formula, slope: Formula, target_slope: Formula | None, shown: str) -> Op:
    """A loss op from its penalty and slopes. With no `target_slope`, the penalty depends on p - t alone."""
    by_target = target_slope or (lambda p, t, **options: -slope(p, t, **options))
    return Op(
        name,
        lambda p, t, factor, over=None, **options: _summed(penalty(p, t, **options) * factor, over),
        lambda g, y, p, t, factor, over=None, **options: g * factor * slope(p, t, **options),
        lambda g, y, p, t, factor, over=None, **options: g * factor * by_target(p, t, **options),
        lambda g, y, p, t, factor, over=None, **options: g * penalty(p, t, **options),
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
        lambda p, t, factor, over=None: (
            _summed((p - t) ** 2 * factor, over)
            if factor.ndim or over == ()
            else _sum_of_squares(p - t) * factor
        ),
        lambda g, y, p, t, factor, over=None: 2 * g * factor * (p - t),
        lambda g, y, p, t, factor, over=None: 2 * g * factor * (t - p),
        lambda g, y, p, t, factor, over=None: g * (p - t) ** 2,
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
_huber_op = _loss("huber_loss", _huber, _huber_slope, None, "clip({p} - {t}, -{delta}, {delta})")
binary_op = _loss(
    "binary_cross_entropy", _binary, lambda p, t: ops.sigmoid(p) - t, lambda p, t: -p, "(sigmoid({p}) - {t})"
)
class_op = _loss(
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
                + " For class numbers, the loss is nn.cross_entropy."
                * (t.shape == p.shape[:-1])
            )
        t = t.reshape(p.shape)
    return p, t


def row_weights(sample_weight: Any, rows: int) -> Any:
    """Checked weights, as a vector."""
    weights = as_operand(sample_weight, "sample_weight")
    if weights.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"sample_weight needs one number for each of {rows} rows, not shape {weights.shape}. "
            "Weights of classes go in cross_entropy's weight=."
        )
    return _checked_weights(weights, "sample_weight").reshape(rows)


def _checked_weights(weights: Any, name: str) -> Any:
    if not (runtime_check((weights >= 0) & (weights < np.inf)) and runtime_check(weights.sum() > 0)):
        raise ValueError(f"{name} must be finite and not negative, with at least one above zero.")
    return weights


def _total(op: Op, p: Any, t: Any, sample_weight: Any, reduction: str, **options: Any) -> Value:
    """Apply a loss op. Each element is one term, but for the cross-entropy, where each row of classes is."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'{op.name} needs the reduction "mean", "sum" or "none", not {reduction!r}.')
    by_class = op is class_op
    terms = p.size // p.shape[-1] if by_class else p.size
    if reduction == "mean" and terms == 0:
        raise ValueError(f"{op.name} cannot average over empty data, of shape {p.shape}.")
    factor: Any = 1 / terms if reduction == "mean" else 1.0
    if sample_weight is not None:
        weights = row_weights(sample_weight, p.shape[0] if p.ndim else 1)
        weights = weights * (factor / weights.mean()) if reduction == "mean" else weights
        factor = weights.reshape(p.shape[:1] + (1,) * (p.ndim - 1))
    if reduction == "none":
        options["over"] = (p.ndim - 1,) if by_class else ()
    return apply(op, p, t, factor, **options)


def mse_loss(prediction: Any, target: Any, sample_weight: Any = None, *, reduction: str = "mean") -> Value:
    """The mean of the squared errors."""
    return _total(_mse, *aligned("mse_loss", prediction, target), sample_weight, reduction)


def sse_loss(prediction: Any, target: Any, sample_weight: Any = None, *, reduction: str = "sum") -> Value:
    """The sum of the squared errors, as textbooks use it."""
    return _total(_sse, *aligned("sse_loss", prediction, target), sample_weight, reduction)


def mae_loss(prediction: Any, target: Any, sample_weight: Any = None, *, reduction: str = "mean") -> Value:
    """The mean of the absolute errors. Outliers pull on it less than on `mse_loss`."""
    return _total(_mae, *aligned("mae_loss", prediction, target), sample_weight, reduction)


def huber_loss(
    prediction: Any, target: Any, sample_weight: Any = None, *, delta: float = 1.0, reduction: str = "mean"
) -> Value:
    """The mean of ½·error² for errors within `delta`, continued as straight lines beyond."""
    if not delta > 0:
        raise ValueError(f"huber_loss needs a delta above 0, not {delta!r}.")
    p, t = aligned("huber_loss", prediction, target)
    return _total(_huber_op, p, t, sample_weight, reduction, delta=float(delta))


def binary_cross_entropy_with_logits(
    logits: Any, target: Any, sample_weight: Any = None, *, reduction: str = "mean"
) -> Value:
    """The mean loss of yes-or-no scores, taken before any sigmoid, against targets from 0 to 1."""
    p, t = aligned("binary_cross_entropy_with_logits", logits, target)
    if not runtime_check((t >= 0) & (t <= 1)):
        raise ValueError(
            f"binary_cross_entropy_with_logits needs targets from 0 to 1, but they run from "
            f"{array_of(t).min()} to {array_of(t).max()}. Recode the two classes as 0 and 1."
        )
    return _total(binary_op, p, t, sample_weight, reduction)


def cross_entropy(
    logits: Any,
    target: Any,
    sample_weight: Any = None,
    *,
    weight: Any = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Value:
    """The mean loss of class scores, taken before any softmax. The classes lie along the last axis.

    `target` holds each row's class number, from 0, or a row of class probabilities such as a one-hot row.
    `weight` says how much each class counts. `label_smoothing` is the share of each target that is spread
    evenly over all classes.
    """
    p, t = as_operand(logits, "The logits"), as_operand(target, "The labels")
    if p.ndim == 0 or p.shape[-1] < 2:
        raise ValueError(
            f"cross_entropy needs one column of logits per class, but got shape {p.shape}. "
            "For a single yes-or-no score, use binary_cross_entropy_with_logits."
        )
    if not (isinstance(label_smoothing, Real) and 0 <= float(label_smoothing) <= 1):
        raise ValueError(f"cross_entropy needs a label_smoothing from 0 to 1, not {label_smoothing!r}.")
    classes, has_labels, smoothing = p.shape[-1], t.shape != p.shape, float(label_smoothing)
    t = _probabilities(p, t)
    shares = t * (1 - smoothing) + smoothing / classes if smoothing else t
    if weight is not None:
        shares = shares * (weight := _class_weights(weight, classes))
    loss = _total(class_op, p if p.ndim > 1 else p[None], shares, sample_weight, reduction)
    if reduction == "none":
        return loss.reshape(p.shape[:-1])
    if weight is not None and has_labels and reduction == "mean":  # as in PyTorch, not for probabilities
        return loss / _mean_class_weight(t * weight, sample_weight, loss.dtype)
    return loss


def _probabilities(p: Any, t: Any) -> Any:
    """The targets in the shape of the logits."""
    if t.shape in (p.shape[:-1], (*p.shape[:-1], 1)):
        return _one_hot(t.reshape((*p.shape[:-1], 1)), p.shape[-1]).astype(p.dtype)
    if t.shape != p.shape:
        remedy = "Give one class number for each row of logits."
        if p.ndim > 2 and t.shape == (p.shape[0], *p.shape[2:]):
            remedy = "The classes go last here: pass np.moveaxis(logits, 1, -1)."
        raise ValueError(
            f"cross_entropy got logits of shape {p.shape} but labels of shape {t.shape}. {remedy}"
        )
    if not (runtime_check(t >= 0) and runtime_check(abs(t.sum(-1) - 1) < 1e-3)):
        raise ValueError(
            "cross_entropy got targets shaped like the logits, so each row must be probabilities that "
            "add up to 1. Or pass one class number per row."
        )
    return t


def _class_weights(weight: Any, classes: int) -> Any:
    weight = as_operand(weight, "cross_entropy's weight")
    if weight.shape != (classes,):
        raise ValueError(
            f"cross_entropy's weight needs one number for each of {classes} classes, not shape "
            f"{weight.shape}. To weigh the rows, pass sample_weight=."
        )
    return _checked_weights(weight, "cross_entropy's weight")


def _mean_class_weight(weighted_labels: Any, sample_weight: Any, dtype: Any) -> Value:
    rows = np.atleast_2d(weighted_labels).sum(-1)
    rows = rows.reshape(len(rows), -1).mean(1)
    mean = np.average(rows, weights=None if sample_weight is None else row_weights(sample_weight, len(rows)))
    # A batch in which no class counts has the loss 0, rather than 0 / 0.
    return Value(np.where(mean > 0, mean, 1).astype(dtype), MEAN_CLASS_WEIGHT, isinstance(mean, Value))


def _one_hot(labels: Any, classes: int) -> Any:
    matches = labels == np.arange(classes)
    if not runtime_check(matches.sum() == labels.size):
        row = int(np.argmin(array_of(matches).any(-1)))
        raise ValueError(
            f"cross_entropy got the label {array_of(labels).flat[row]:g} in row {row}. "
            f"With {classes} columns of logits, labels must be whole numbers from 0 to {classes - 1}."
        )
    return matches


LOSSES = (mse_loss, sse_loss, mae_loss, huber_loss, binary_cross_entropy_with_logits, cross_entropy)
