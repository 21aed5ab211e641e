"""Levenberg-Marquardt: Gauss-Newton steps, damped until they lower the sum of squares."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..autograd import Value, no_grad
from ..autograd.base.mode import set_mode
from ..autograd.internals.inputs import stacked
from ..autograd.internals.storage import array_of, assign
from ..autograd.internals.traversal import ancestors
from .damping import EPS, TINY, Damping
from .jacobian import Jacobian
from .linearised import Linearised, linearise
from .optimizer import Optimizer

Closure = Callable[[], Any]
DAMPING = Damping(first=1e-3, fastest_fall=1 / 3, rounding=8 * EPS, bend_below=0.0)
FLAT = "the residuals do not change with the parameters here"


class LevenbergMarquardt(Optimizer):
    """Minimises a sum of squares in few steps, for up to a few thousand parameters. MATLAB's `trainlm`.

    Give it to `fit`, or call `step` with a function that returns the residuals:

    >>> w = Value(1.0)
    >>> optimizer = LevenbergMarquardt([w])
    >>> while not optimizer.stop_reason:
    ...     cost = optimizer.step(lambda: w * w - 2)
    >>> round(w.item(), 9)
    1.414213562

    With `bayesian=True` it adds `penalty` × the sum of the squared parameters, and lets the data choose
    the penalty by MacKay's evidence rule, as `trainbr` does. That needs data within about ±1.
    """

    def __init__(self, params: Iterable[Value], bayesian: bool = False) -> None:
        super().__init__(params)
        if bayesian not in (True, False):
            raise TypeError(f"bayesian must be True or False, not {bayesian!r}. There is no learning rate.")
        self.bayesian, self._jacobian = bayesian, Jacobian(self.params)

    def _settings(self) -> dict[str, Any]:
        return {"bayesian": self.bayesian}

    @property
    def stop_reason(self) -> str | None:
        """Why the last step could not move, or None if it did."""
        return self.state.get("stop_reason")

    @property
    def penalty(self) -> float:
        """The weight decay that the evidence rule has reached."""
        return self.state.get("penalty", 0.0)

    @property
    def effective_parameters(self) -> float | None:
        """With `bayesian=True`, how many parameters the data pin down."""
        return self.state.get("effective_parameters")

    @set_mode(grad_enabled=True, jit_disabled=True)
    @np.errstate(all="ignore")  # A trial step may overflow; it is then turned down.
    def step(self, closure: Closure) -> float:
        """Take one step, and return the sum of squared residuals after it.

        `closure()` computes the residuals from the parameters, and is called several times. To bound
        memory it may yield them in parts. To weigh a row, multiply it by the square root of its weight.
        """
        if not callable(closure):
            raise TypeError("step needs a function that returns the residuals: lambda: model(X) - Y.")
        moving = [p for p in self.params if p.requires_grad]
        if not moving:
            raise ValueError("Every parameter has requires_grad=False, so there is nothing to train.")
        if self._jacobian.columns.keys() != set(moving):
            self._jacobian = Jacobian(moving)
        local = linearise(parts_of(closure), self._jacobian)
        if not math.isfinite(local.cost):
            raise ValueError(
                f"The sum of squared residuals is {local.cost} before the step. Check the data for NaN and "
                "start from other values; bp.diagnose(residuals) says where it comes from."
            )
        if not math.isfinite(curvature := local.curvature.sum()):
            raise FloatingPointError(
                "The residuals have an infinite or NaN derivative at these parameters, as sqrt has at 0. "
                "Start from other values; bp.diagnose((residuals**2).sum()) says where it comes from."
            )
        if not curvature and set(moving).isdisjoint(ancestors(*parts_of(closure))):
            raise ValueError(
                "The residuals do not depend on this optimiser's parameters. Is it another model's?"
            )
        weights = self._weights()
        steps = self.state.get("steps", 0)
        self.state["steps"] = steps + 1
        # The evidence rule holds near a minimum, so the weights get a few steps to follow each change.
        due = self.bayesian and steps % 3 == 0
        cost = None
        try:
            if not due:
                cost = self._descend(closure, local, weights)
            if cost is None and self.bayesian:
                self._weigh_evidence(local, weights)
                cost = self._descend(closure, local, weights)
        finally:
            if cost is None:
                self._place(weights)
        why = "no step lowers the sum of squares" if curvature else FLAT
        self.state["stop_reason"] = (
            None if cost is not None else why if local.cost else "the residuals are zero"
        )
        return local.cost if cost is None else cost

    def _descend(self, closure: Closure, local: Linearised, weights: np.ndarray) -> float | None:
        """Move downhill. Returns the sum of squares there; None if there is no way down."""

        def trial(step: np.ndarray) -> tuple[float, Any]:
            self._place(weights + step)
            parts = (np.asarray(array_of(part), np.float64).reshape(-1) for part in parts_of(closure))
            if not local.kept:
                with no_grad():  # It saves memory, but on small arrays it takes longer than recording.
                    return sum(float(part @ part) for part in parts), None
            residuals = np.concatenate(list(parts))
            return float(residuals.dot(residuals)), residuals if len(residuals) == local.count else None

        penalty = self.penalty if self.bayesian else 0.0
        descent = DAMPING.descend(local, weights, trial, self.state.get("damping"), penalty=penalty)
        if descent is None:
            return None
        self.state["damping"] = descent.damping
        return descent.cost

    def _place(self, weights: np.ndarray) -> None:
        for p, columns in self._jacobian.columns.items():
            assign(p, weights[columns].reshape(p.shape).astype(p.dtype, copy=False)[()])

    def _weights(self) -> np.ndarray:
        return np.concatenate([array_of(p).reshape(-1) for p in self._jacobian.columns], dtype=np.float64)

    def _weigh_evidence(self, local: Linearised, weights: np.ndarray) -> None:
        """MacKay's rule: the penalty is the noise's variance over the weights' variance."""
        size, penalty = float(weights @ weights), self.penalty
        if not penalty:
            # Start high, to meet the smoothest fit first, but not so high as to flatten the starting weights.
            penalty = max(min(0.005 * local.curvature.mean(), 0.02 * local.cost / max(size, TINY)), TINY)
        ridge = penalty + DAMPING.rounding * local.curvature
        effective = float(local.determined(ridge).clip(0, 1).sum())
        if self.penalty and size:
            noise = local.cost / max(local.count - effective, 1)
            # Errors that are not yet fitted look like noise, and a fast rise would feed on itself.
            penalty = max(min(noise * effective / size, penalty * 2), penalty / 8, TINY)
        self.state |= {"penalty": float(penalty), "effective_parameters": effective}


def parts_of(closure: Closure) -> Iterator[Value]:
    """The closure's residuals, as one Value or several."""
    result, count = closure(), 0
    for part in map(stacked, result if isinstance(result, Iterator) else [result]):
        if not isinstance(part, Value):
            raise TypeError(
                f"The residuals must be computed from the parameters, but they are a {type(part).__name__}. "
                "Return something like model(X) - Y, and do not use .data or .item() in it."
            )
        count += part.size
        yield part
    if not count:
        raise ValueError("There are no residuals. Pass at least one data point.")
