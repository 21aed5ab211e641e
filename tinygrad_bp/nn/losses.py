"""Loss functions. Each records one op: the sum over elements of `factor * penalty(p, t)`.

`p` is the prediction and `t` the target. `factor` holds the 1/n of a mean, and the `sample_weight`: one
number per row, where 2 counts like the row given twice. `reduction` is "mean", "sum", or "none" for no sum.

Any function of (prediction, target) that gives a scalar Value can be a loss. To add one to the package:

1. Declare its op with `_loss_op`, from the penalty and its derivative, as `mae_op` is.
2. Write a function like `mae_loss`, which checks the shapes with `aligned` and calls `_apply_loss`.
3. List it in `LOSSES` below, in `nn/__init__.py` and in `docs/api.md`.
"""

from collections.abc import Callable
from numbers import Real
from typing import Never

import numpy as np

from ..autograd import Op, Value, array_ops, ops
from ..autograd.base.mode import runtime_check
from ..autograd.base.types import ArrayLike, DType, Operand
from ..autograd.internals.inputs import as_operand
from ..autograd.internals.storage import array_of
from ..autograd.value import apply

Formula = Callable[..., Operand]  # of (p, t, **options), element by element
Axes = tuple[int, ...] | None

MEAN_CLASS_WEIGHT = "mean class weight"  # the name of the Value that a weighted cross-entropy is divided by


def _sum(terms: Operand, over: Axes) -> Operand:
    """Sum over these axes, which may be none; or over all if `over` is None."""
    if over is None:
        return terms.sum()
    return terms.sum(over, keepdims=True) if over else terms


def _loss_op(name: str, penalty: Formula, d_dp: Formula, d_dt: Formula, shown: str) -> Op:
    """An op of (p, t, factor), from the penalty and its derivatives by p and t. `shown` is `d_dp` as text."""
    return Op(
        name,
        lambda p, t, factor, over=None, **options: _sum(penalty(p, t, **options) * factor, over),
        lambda g, y, p, t, factor, over=None, **options: g * factor * d_dp(p, t, **options),
        lambda g, y, p, t, factor, over=None, **options: g * factor * d_dt(p, t, **options),
        lambda g, y, p, t, factor, over=None, **options: g * penalty(p, t, **options),
        kind="other",
        formula=name + "({p}, {t})",
        slope=("{factor}·" + shown,),
    )


def _squared_error(p: Operand, t: Operand, factor: Operand, over: Axes = None) -> Operand:
    error = p - t
    if factor.ndim or over == ():
        return _sum(error**2 * factor, over)
    return np.vdot(error, error) * factor


def _squared_error_op(name: str) -> Op:
    """This is the common loss, so it is written out to make fewer arrays and calls than `_loss_op` would."""
    return Op(
        name,
        _squared_error,
        lambda g, y, p, t, factor, over=None: 2 * g * factor * (p - t),
        lambda g, y, p, t, factor, over=None: 2 * g * factor * (t - p),
        lambda g, y, p, t, factor, over=None: g * (p - t) ** 2,
        kind="other",
        formula=name + "({p}, {t})",
        slope=("{factor}·2·({p} - {t})",),
    )


def _huber(p: Operand, t: Operand, delta: float) -> Operand:
    size = abs(p - t)
    inside = np.minimum(size, delta)
    return inside * (size - inside / 2)


def _clipped_error(p: Operand, t: Operand, delta: float) -> Operand:
    return np.maximum(np.minimum(p - t, delta), -delta)


def _expected(probability: Operand, cost: Operand) -> Operand:
    """Their product, but 0 for an impossible outcome even if its cost is infinite."""
    return probability * np.where(probability == 0, 0, cost)


def _negative_log_softmax(p: Operand) -> Operand:
    return -array_ops.log_softmax(p, axis=(p.ndim - 1,))


mse_op = _squared_error_op("mse_loss")
sse_op = _squared_error_op("sse_loss")
mae_op = _loss_op(
    "mae_loss",
    penalty=lambda p, t: abs(p - t),
    d_dp=lambda p, t: np.sign(p - t),
    d_dt=lambda p, t: -np.sign(p - t),
    shown="sign({p} - {t})",
)
huber_op = _loss_op(
    "huber_loss",
    penalty=_huber,
    d_dp=_clipped_error,
    d_dt=lambda p, t, delta: -_clipped_error(p, t, delta),
    shown="clip({p} - {t}, -{delta}, {delta})",
)
binary_op = _loss_op(
    "binary_cross_entropy",
    penalty=lambda p, t: _expected(t, ops.softplus(-p)) + _expected(1 - t, ops.softplus(p)),
    d_dp=lambda p, t: ops.sigmoid(p) - t,
    d_dt=lambda p, t: -p,
    shown="(sigmoid({p}) - {t})",
)
class_op = _loss_op(
    "cross_entropy",
    penalty=lambda p, t: _expected(t, _negative_log_softmax(p)),
    d_dp=lambda p, t: array_ops.softmax(p, axis=(p.ndim - 1,)) * t.sum(-1, keepdims=True) - t,
    d_dt=lambda p, t: _negative_log_softmax(p),
    shown="(softmax({p}) - {t})",
)


def aligned(name: str, prediction: ArrayLike, target: ArrayLike) -> tuple[Operand, Operand]:
    """Prediction and target in one shape. A vector may stand for a column; nothing is broadcast."""
    p, t = as_operand(prediction, "The prediction"), as_operand(target, "The target")
    shape = p.shape
    if shape == t.shape:
        return p, t
    if shape == (*t.shape, 1) or t.shape == (*shape, 1) or (p.size == 1 and t.size == 1):
        return p, t.reshape(shape)
    hint = " For class numbers, the loss is nn.cross_entropy." if t.shape == shape[:-1] else ""
    raise ValueError(
        f"{name} got predictions of shape {shape} but targets of shape {t.shape}. "
        f"Give one row per sample and one column per output in both.{hint}"
    )


def row_weights(sample_weight: ArrayLike, rows: int) -> Operand:
    """Checked weights, as a vector."""
    weights = as_operand(sample_weight, "sample_weight")
    if weights.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"sample_weight needs one number for each of {rows} rows, not shape {weights.shape}. "
            "Weights of classes go in cross_entropy's weight=."
        )
    return _checked_weights(weights, "sample_weight").reshape(rows)


def _checked_weights(weights: Operand, name: str) -> Operand:
    if not (runtime_check((weights >= 0) & (weights < np.inf)) and runtime_check(weights.sum() > 0)):
        raise ValueError(f"{name} must be finite and not negative, with at least one above zero.")
    return weights


def _apply_loss(
    op: Op,
    p: Operand,
    t: Operand,
    sample_weight: ArrayLike | None,
    reduction: str,
    scale: Operand | None = None,
    **options: object,
) -> Value:
    """Work out `factor` and record the op. A term is one element, or for `cross_entropy` one row of them."""
    if reduction == "mean":
        terms = t.size // t.shape[-1] if op is class_op else t.size
        if terms == 0:
            raise ValueError(f"{op.name} cannot average over empty data, of shape {p.shape}.")
        factor = 1 / terms
    elif reduction == "sum":
        factor = 1.0
    elif reduction == "none":
        factor = 1.0
        options["over"] = (p.ndim - 1,) if op is class_op else ()
    else:
        raise ValueError(f'{op.name} needs the reduction "mean", "sum" or "none", not {reduction!r}.')
    if sample_weight is not None:
        weights = row_weights(sample_weight, p.shape[0] if p.ndim else 1)
        if reduction == "mean":
            weights = weights * (factor / weights.mean())
        factor = weights.reshape(p.shape[:1] + (1,) * (p.ndim - 1))
    return apply(op, p, t, factor if scale is None else factor * scale, **options)


def mse_loss(
    prediction: ArrayLike,
    target: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    reduction: str = "mean",
) -> Value:
    """The mean of the squared errors."""
    p, t = aligned("mse_loss", prediction, target)
    return _apply_loss(mse_op, p, t, sample_weight, reduction)


def sse_loss(
    prediction: ArrayLike,
    target: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    reduction: str = "sum",
) -> Value:
    """The sum of the squared errors, as textbooks use it."""
    p, t = aligned("sse_loss", prediction, target)
    return _apply_loss(sse_op, p, t, sample_weight, reduction)


def mae_loss(
    prediction: ArrayLike,
    target: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    reduction: str = "mean",
) -> Value:
    """The mean of the absolute errors. Outliers pull on it less than on `mse_loss`."""
    p, t = aligned("mae_loss", prediction, target)
    return _apply_loss(mae_op, p, t, sample_weight, reduction)


def huber_loss(
    prediction: ArrayLike,
    target: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    delta: float = 1.0,
    reduction: str = "mean",
) -> Value:
    """The mean of ½·error² for errors within `delta`, continued as straight lines beyond."""
    if not delta > 0:
        raise ValueError(f"huber_loss needs a delta above 0, not {delta!r}.")
    p, t = aligned("huber_loss", prediction, target)
    return _apply_loss(huber_op, p, t, sample_weight, reduction, delta=float(delta))


def binary_cross_entropy_with_logits(
    logits: ArrayLike,
    target: ArrayLike,
    *unnamed: Never,
    sample_weight: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    pos_weight: ArrayLike | None = None,
    reduction: str = "mean",
) -> Value:
    """The mean loss of yes-or-no scores, taken before any sigmoid, against targets from 0 to 1.

    As in PyTorch, `weight` multiplies each element's loss and `pos_weight` the part for "yes". Both
    broadcast against the logits, and the mean still divides by the number of elements.
    """
    _refuse_unnamed("binary_cross_entropy_with_logits", unnamed)
    p, t = aligned("binary_cross_entropy_with_logits", logits, target)
    if not runtime_check((t >= 0) & (t <= 1)):
        raise ValueError(
            f"binary_cross_entropy_with_logits needs targets from 0 to 1, but they run from "
            f"{array_of(t).min()} to {array_of(t).max()}. Recode the two classes as 0 and 1."
        )
    scale = None if weight is None else _element_weights("weight", weight, p)
    if pos_weight is not None:  # The same as a heavier element with a target nearer to 1.
        yes = t * _element_weights("pos_weight", pos_weight, p)
        total = yes + (1 - t)
        t, scale = yes / np.where(total > 0, total, 1), total if scale is None else scale * total
    return _apply_loss(binary_op, p, t, sample_weight, reduction, scale)


def _refuse_unnamed(name: str, unnamed: tuple[object, ...]) -> None:
    if unnamed:
        raise TypeError(
            f"{name} takes weights by name, since there are two kinds. "
            "Write weight= for PyTorch's third argument, or sample_weight= for how often each row counts."
        )


def _element_weights(name: str, given: ArrayLike, p: Operand) -> Operand:
    weights = as_operand(given, name)
    if weights.ndim > p.ndim or any(n not in (1, m) for n, m in zip(weights.shape[::-1], p.shape[::-1])):
        raise ValueError(
            f"{name} of shape {weights.shape} does not broadcast to the logits' shape {p.shape}. "
            "Give one number, one for each column, or one for each element."
        )
    if not runtime_check((weights >= 0) & (weights < np.inf)):
        raise ValueError(f"{name} must be finite and not negative.")
    return weights


def cross_entropy(
    logits: ArrayLike,
    target: ArrayLike,
    *unnamed: Never,
    sample_weight: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Value:
    """The mean loss of class scores, taken before any softmax. The classes lie along the last axis.

    `target` holds each row's class number, from 0, or a row of class probabilities such as a one-hot row.
    `weight` says how much each class counts. `label_smoothing` is the fraction of each target that is spread
    evenly over all classes.
    """
    _refuse_unnamed("cross_entropy", unnamed)
    p, t = as_operand(logits, "The logits"), as_operand(target, "The labels")
    if p.ndim == 0 or p.shape[-1] < 2:
        raise ValueError(
            f"cross_entropy needs one column of logits per class, but got shape {p.shape}. "
            "For a single yes-or-no score, use binary_cross_entropy_with_logits."
        )
    if not (isinstance(label_smoothing, Real) and 0 <= float(label_smoothing) <= 1):
        raise ValueError(f"cross_entropy needs a label_smoothing from 0 to 1, not {label_smoothing!r}.")
    classes, has_labels, smoothing = p.shape[-1], t.shape != p.shape, float(label_smoothing)
    t = probabilities = _as_probabilities(p, t)
    if smoothing:
        t = t * (1 - smoothing) + smoothing / classes
    if weight is not None:
        weight = _class_weights(weight, classes)
        t = t * weight
    loss = _apply_loss(class_op, p if p.ndim > 1 else p[None], t, sample_weight, reduction)
    if reduction == "none":
        return loss.reshape(p.shape[:-1])
    if weight is not None and has_labels and reduction == "mean":  # as in PyTorch, not for probabilities
        return loss / _mean_class_weight(probabilities * weight, sample_weight, loss.dtype)
    return loss


def _as_probabilities(p: Operand, t: Operand) -> Operand:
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


def _class_weights(given: ArrayLike, classes: int) -> Operand:
    weight = as_operand(given, "cross_entropy's weight")
    if weight.shape != (classes,):
        raise ValueError(
            f"cross_entropy's weight needs one number for each of {classes} classes, not shape "
            f"{weight.shape}. To weigh the rows, pass sample_weight=."
        )
    return _checked_weights(weight, "cross_entropy's weight")


def _mean_class_weight(weighted_labels: Operand, sample_weight: ArrayLike | None, dtype: DType) -> Value:
    rows = np.atleast_2d(weighted_labels).sum(-1)
    rows = rows.reshape(len(rows), -1).mean(1)
    mean = np.average(rows, weights=None if sample_weight is None else row_weights(sample_weight, len(rows)))
    # A batch in which no class counts has the loss 0, rather than 0 / 0.
    divisor = np.where(mean > 0, mean, 1).astype(dtype)
    return Value(divisor, name=MEAN_CLASS_WEIGHT, requires_grad=isinstance(mean, Value))


def _one_hot(labels: Operand, classes: int) -> Operand:
    matches = labels == np.arange(classes)
    if not runtime_check(matches.sum() == labels.size):
        row = int(np.argmin(array_of(matches).any(-1)))
        raise ValueError(
            f"cross_entropy got the label {array_of(labels).flat[row]:g} in row {row}. "
            f"With {classes} columns of logits, labels must be whole numbers from 0 to {classes - 1}."
        )
    return matches


# `fit` knows these, so it need not examine them as it does a loss of the user's own.
LOSSES = (mse_loss, sse_loss, mae_loss, huber_loss, binary_cross_entropy_with_logits, cross_entropy)
