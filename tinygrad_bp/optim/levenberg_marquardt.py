"""The Levenberg-Marquardt optimiser for networks.

Each `step` records the residuals, linearises them (`normal_equations.py`) and calls `damped_step`.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..autograd import Value, no_grad
from ..autograd.base.mode import mode, set_mode
from ..autograd.internals.inputs import stacked
from ..autograd.internals.storage import array_of, assign
from ..autograd.internals.traversal import ancestors
from .damping import EPS, TINY, DampingOptions, damped_step
from .jacobian import Jacobian
from .normal_equations import DualEquations, NormalEquations, linearise
from .optimizer import Optimizer

Closure = Callable[[], Any]  # gives a Value, a list of them or an iterator
Equations = NormalEquations | DualEquations
DAMPING = DampingOptions(initial=1e-3, fastest_fall=1 / 3, rounding=8 * EPS, correct_below=0.0)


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
        """With `bayesian=True`, how many parameters the data determine."""
        return self.state.get("effective_parameters")

    @set_mode(grad_enabled=True, jit_disabled=True, fuses_layers=False)
    @np.errstate(all="ignore")  # A trial step may overflow; it is then rejected.
    def step(self, closure: Closure) -> float:
        """Take one step, and return the sum of squared residuals after it.

        `closure()` computes the residuals from the parameters, and is called several times. To bound
        memory it may yield them in parts. To weigh a row, multiply it by the square root of its weight.
        """
        if not callable(closure):
            raise TypeError("step needs a function that returns the residuals: lambda: model(X) - Y.")
        trained = self.trained_params()
        if not trained:
            raise ValueError("Every parameter has requires_grad=False, so there is nothing to train.")
        if self._jacobian.columns.keys() != set(trained):
            self._jacobian = Jacobian(trained)
        model = linearise(_residual_parts(closure), self._jacobian)
        if not math.isfinite(model.cost):
            raise ValueError(
                f"The sum of squared residuals is {model.cost} before the step. Check the data for NaN and "
                "start from other values; bp.diagnose(residuals) says where it comes from."
            )
        curvature = model.curvature.sum()
        if not math.isfinite(curvature):
            raise FloatingPointError(
                "The residuals have an infinite or NaN derivative at these parameters, as sqrt has at 0. "
                "Start from other values; bp.diagnose((residuals**2).sum()) says where it comes from."
            )
        if not curvature and set(trained).isdisjoint(ancestors(*_residual_parts(closure))):
            raise ValueError(
                "The residuals do not depend on this optimiser's parameters. Is it another model's?"
            )
        cost = self._move(closure, model)
        if cost is not None:
            self.state["stop_reason"] = None
            return cost
        if not model.cost:
            self.state["stop_reason"] = "the residuals are zero"
        elif not curvature:
            self.state["stop_reason"] = "the residuals do not change with the parameters here"
        else:
            self.state["stop_reason"] = "no step lowers the sum of squares"
        return model.cost

    def _move(self, closure: Closure, model: Equations) -> float | None:
        """Move the weights downhill and return the cost there; or leave them as they were and return None."""
        weights = self._get_weights()
        steps = self.state.get("steps", 0)
        self.state["steps"] = steps + 1
        # The evidence rule holds near a minimum, so the weights get a few steps to follow each change.
        penalty_is_due = self.bayesian and steps % 3 == 0
        cost = None
        try:
            if not penalty_is_due:
                cost = self._descend(closure, model, weights)
            if cost is None and self.bayesian:
                self._update_penalty(model, weights)
                cost = self._descend(closure, model, weights)
        finally:
            if cost is None:  # also after an exception in a trial
                self._set_weights(weights)
        return cost

    def _descend(self, closure: Closure, model: Equations, weights: np.ndarray) -> float | None:
        def trial(step: np.ndarray) -> tuple[float, np.ndarray | None]:
            self._set_weights(weights + step)
            parts = (np.asarray(array_of(part), np.float64).reshape(-1) for part in _residual_parts(closure))
            if not model.row_blocks:  # A large problem: save memory, and hold one part at a time.
                with no_grad():
                    return sum(float(part @ part) for part in parts), None
            residuals = np.concatenate(list(parts))
            return float(residuals.dot(residuals)), residuals if len(residuals) == model.count else None

        penalty = self.penalty if self.bayesian else 0.0
        accepted = damped_step(model, weights, trial, self.state.get("damping"), DAMPING, penalty=penalty)
        if accepted is None:
            return None
        self.state["damping"] = accepted.damping
        return accepted.cost

    def _set_weights(self, weights: np.ndarray) -> None:
        for p, columns in self._jacobian.columns.items():
            assign(p, weights[columns].reshape(p.shape).astype(p.dtype, copy=False)[()])

    def _get_weights(self) -> np.ndarray:
        return np.concatenate([array_of(p).reshape(-1) for p in self._jacobian.columns], dtype=np.float64)

    def _update_penalty(self, model: Equations, weights: np.ndarray) -> None:
        """MacKay's rule: the penalty is the noise's variance over the weights' variance."""
        squared_norm, penalty = float(weights @ weights), self.penalty
        if not penalty:
            # Start high, to meet the smoothest fit first, but not so high as to flatten the starting weights.
            penalty = max(
                min(0.005 * model.curvature.mean(), 0.02 * model.cost / max(squared_norm, TINY)), TINY
            )
        ridge = penalty + DAMPING.rounding * model.curvature
        effective = float(model.resolution(ridge).clip(0, 1).sum())
        if self.penalty and squared_norm:
            noise = model.cost / max(model.count - effective, 1)
            # Errors that are not yet fitted look like noise, and a fast rise would feed on itself.
            penalty = max(min(noise * effective / squared_norm, penalty * 2), penalty / 8, TINY)
        self.state |= {"penalty": float(penalty), "effective_parameters": effective}


def _residual_parts(closure: Closure) -> Iterator[Value]:
    """The closure's residuals, as one Value or several."""
    result, count = closure(), 0
    for part in map(stacked, result if isinstance(result, Iterator) else [result]):
        if mode.grad_enabled and not isinstance(part, Value):  # Under no_grad(), `bp.grad` gives arrays.
            raise TypeError(
                f"The residuals must be computed from the parameters, but they are a {type(part).__name__}. "
                "Return something like model(X) - Y, and do not use .data or .item() in it."
            )
        count += part.size
        yield part
    if not count:
        raise ValueError("There are no residuals. Pass at least one data point.")
