"""`least_squares`: Levenberg-Marquardt for curve fits, whose parameters come in any units."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..autograd import Value
from ..autograd.convert import as_floats, position
from ..autograd.graph import column_meets_vector
from ..autograd.mode import switched
from ..autograd.value import raw
from ..optim.jacobian import check_size
from ..optim.levenberg_marquardt import EPS, FLAT, Closure, LevenbergMarquardt, parts_of
from .fit import checked_count


@dataclass(frozen=True, repr=False)
class Solution:
    """What `least_squares` found. Print it for a summary."""

    x: Any
    """The parameters, in the form of `start`."""
    standard_errors: Any
    """In the same form; inf for a parameter that the data do not determine."""
    covariance: np.ndarray
    """Of the parameters laid end to end."""
    cost: float
    """The sum of the squared residuals."""
    steps: int
    converged: bool
    stop_reason: str

    def __repr__(self) -> str:
        lines = [f"Stopped after {self.steps} step(s) because {self.stop_reason}. Cost {self.cost:.6g}."]
        if np.isinf(self.covariance).any():
            lines.append("± inf marks a parameter that the data do not determine.")
        errors = _named(self.standard_errors)
        for name, numbers in _named(self.x).items():
            for index, number in np.ndenumerate(numbers):
                lines.append(f"{name}{list(index) or ''} = {number:.8g} ± {errors[name][index]:.3g}")
        return "\n".join(lines)


def least_squares(residuals: Callable[[Any], Any], start: Any, *, max_steps: int = 1000) -> Solution:
    """Find the parameters that minimise the sum of `residuals(parameters)` squared.

    >>> t, y = np.array([0.0, 1, 2, 3]), np.array([5.1, 2.9, 1.9, 1.1])
    >>> least_squares(lambda p: p[0] * np.exp(-p[1] * t) - y, [1, 1]).x.round(3)
    array([5.06 , 0.514])

    Write `residuals` with NumPy; its derivatives are exact. `start` is a number, a list, an array or a
    dict of those, and `residuals` gets the parameters in that form. To weigh the points, divide each
    residual by its uncertainty. The standard errors take the noise's size from the residuals.
    """
    if not callable(residuals):
        raise TypeError("least_squares needs a function from the parameters to the residuals, then a start.")
    max_steps = checked_count("max_steps", max_steps)
    if hasattr(start, "to_dict") and isinstance(next(iter(start.keys()), None), str):  # a named Series
        start = start.to_dict()
    numbers = {name: as_floats(raw(x), np.float64, "The start") for name, x in _named(start).items()}
    if not (any(x.size for x in numbers.values()) and all(np.isfinite(x).all() for x in numbers.values())):
        raise ValueError(f"The start must hold a finite first guess for each parameter, not {start!r}.")

    def like_start(items: Any) -> Any:
        return dict(zip(numbers, items)) if isinstance(start, Mapping) else items[0]

    def solved(measure: str, nudge: float = 0.0) -> Solution:
        rng = np.random.default_rng(0) if nudge else None
        params = [
            Value(x * (1 + nudge * rng.uniform(-1, 1, x.shape)) if rng else x) for x in numbers.values()
        ]
        solver = CurveSolver(params, measure)
        steps, local = solver.solve(lambda: residuals(like_start(params)), max_steps)
        covariance = local.covariance()
        errors = np.split(np.sqrt(covariance.diagonal()), np.cumsum([p.size for p in params]))
        return Solution(
            like_start([p.data for p in params]),
            like_start([error.reshape(p.shape)[()] for error, p in zip(errors, params)]),
            covariance,
            local.cost,
            steps,
            solver.stop_reason not in (None, FLAT),
            solver.stop_reason or "the step limit was reached",
        )

    with switched(recording=True, fitting=True), np.errstate(all="ignore"):
        params = [Value(x) for x in numbers.values()]
        for part in parts_of(lambda: residuals(like_start(params))):
            _check_residuals(part, sum(p.size for p in params))
        best = solved("size")
        # Two terms that start alike stay alike, unless the start is nudged.
        for measure, nudge in (("effect", 0), ("length", 0), ("size", 0.01)):
            # A parameter that has stopped mattering has often run off to a plateau. Another path may miss it.
            if not best.converged or np.isinf(best.covariance).any():
                other = solved(measure, nudge)
                margin = 1e-9 if other.converged and not best.converged else -1e-9
                best = other if other.cost < best.cost * (1 + margin) else best
    if not best.converged:
        remedy = "Start nearer" + ("." if best.stop_reason == FLAT else ", or raise max_steps.")
        message = f"least_squares has not converged: {best.stop_reason}. {remedy}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return best


def _check_residuals(residuals: Value, parameters: int) -> None:
    """Refuse the slips that would give a confident wrong answer, or a message with no row in it."""
    crossed = column_meets_vector(residuals)
    if crossed is not None and crossed.shape == residuals.shape:
        n = len(crossed)
        raise ValueError(
            f"The residuals have shape {residuals.shape}, because one step met a column ({n}, 1) and a "
            f"vector ({n},). Use .ravel() on the column; for all pairs, index the vector by [None, :]."
        )
    if parameters > 1 and residuals.size == 1 and getattr(residuals.op, "kind", "") in ("axis", "other"):
        raise ValueError(
            "The function returns one total. Return the residuals; least_squares sums their squares."
        )
    if not (finite := np.isfinite(raw(residuals))).all():
        index: Any = np.unravel_index(np.argmin(finite), np.shape(finite))
        where = f" at {position(index)}" if index else ""
        raise ValueError(
            f"The residual{where} is {raw(residuals)[index]} at the start. Drop or fill missing data, "
            "or start from other values; bp.diagnose(residuals) says where it comes from."
        )


def _named(parameters: Any) -> Mapping[Any, Any]:
    return parameters if isinstance(parameters, Mapping) else {"x": parameters}


class Factored:
    """J by the singular values of its normalised columns. Forming JᵀJ would lose half of the digits."""

    def __init__(self, jacobian: np.ndarray, residuals: np.ndarray) -> None:
        self.residuals, self.cost, self.count = residuals, float(residuals @ residuals), len(residuals)
        self.gradient, self.curvature = residuals @ jacobian, np.einsum("ij,ij->j", jacobian, jacobian)
        if np.isfinite(self.curvature.sum()):  # `step` reports it if not
            self.norms = np.sqrt(np.where(self.curvature > 0, self.curvature, 1))
            left, values, right = np.linalg.svd(jacobian / self.norms, full_matrices=False)
            rank = (values > 8 * EPS * len(self.norms) * values[0]).sum()
            self.left, self.values, self.right = left[:, :rank], values[:rank], right[:rank]
            self.reduced = self.values[:, None] * self.right * self.norms  # J = left @ reduced

    def solve(self, ridge: np.ndarray, pull: Any = None) -> np.ndarray:
        return self.cancel(self.residuals @ self.left, ridge)

    def cancel(self, projected: np.ndarray, ridge: np.ndarray) -> np.ndarray:
        """The damped step against residuals of `left @ projected`."""
        lengths = np.sqrt(self.norms**2 + ridge)
        system = np.concatenate([self.reduced, np.diag(np.sqrt(ridge))]) / lengths
        if not np.isfinite(system.sum() + projected.sum()):
            return np.full(len(ridge), np.nan)
        step = np.linalg.lstsq(system, np.concatenate([-projected, 0 * lengths]))[0] / lengths
        return np.where(self.curvature > 0, step, 0)  # Rounding must not move what has no effect.

    def covariance(self) -> np.ndarray:
        spare = self.count - len(self.values)
        root = self.right / self.values[:, None] / self.norms
        covariance = root.T @ root * (self.cost / spare if spare else np.nan)
        free = (self.right**2).sum(0) < 1 - 1e-8  # It can change, with others, and leave the fit as it is.
        covariance[free] = covariance[:, free] = np.nan
        covariance[free, free] = np.inf
        return covariance


class CurveSolver(LevenbergMarquardt):
    """Damps a step by one of three measures. With the first two, the user's units do not alter its path.

    "size" holds each change against the parameter itself, "effect" against how far it moves the
    residuals, and "length" takes it as it is.
    """

    _first_damping, _rounding = 1.0, 0.0

    def __init__(self, params: list[Value], measure: str) -> None:
        super().__init__(params)
        self.measure = measure

    def solve(self, closure: Closure, max_steps: int) -> tuple[int, Factored]:
        """Step until stuck. Returns the number of steps, and the fit linearised at their end."""
        self.closure = closure
        costs: list[float] = []
        reach = abs(self._weights())
        while len(costs) < max_steps and not self.stop_reason:
            before = self._weights()
            cost = self.step(closure)
            if self.stop_reason:
                break
            # Towards a multiple root at zero, ever smaller steps would go on without end.
            reach = np.maximum(reach, abs(before))
            crawling = costs and 0.9 * costs[-1] < cost < EPS**2 * costs[0]
            if crawling and (abs(self._weights() - before) <= 1e-10 * reach).all():
                self.state["stop_reason"] = "the residuals are zero, but for rounding"
            costs.append(cost)
        local = self._linearise(parts_of(closure))
        # Rounding hides the last gains from the cost, but not from the gradient: go on while that shrinks.
        for _ in range(30 if self.stop_reason else 0):
            weights = self._weights()
            step = local.solve(0 * weights)
            if not (abs(step) <= 1e-4 * abs(weights) + 1e-4 * np.sqrt(local.cost) / local.norms).all():
                break
            self._place(weights + step)
            closer = self._linearise(parts_of(closure))
            slopes = [np.linalg.norm(fit.gradient / local.norms) for fit in (closer, local)]
            if not (slopes[0] < slopes[1] and closer.cost <= local.cost * (1 + 1e-9)):
                self._place(weights)
                break
            local = closer
        return len(costs), local

    def _linearise(self, parts: Iterator[Value]) -> Any:
        blocks, count = [], 0
        for part in parts:
            count += part.size
            check_size(max(count, self._jacobian.width), self._jacobian.width)
            blocks.append((self._jacobian.matrix(part), np.ravel(raw(part)).astype(np.float64)))
        jacobian, residuals = map(np.concatenate, zip(*blocks))
        if not np.isfinite(jacobian.sum()) and np.isfinite(residuals.sum()):
            self._mend(jacobian, residuals)
        return Factored(jacobian, residuals)

    def _mend(self, jacobian: np.ndarray, residuals: np.ndarray) -> None:
        """Take differences where the chain rule meets 0 × inf, as it does in sqrt(p·t) at t = 0."""
        weights = self._weights()
        for i in np.flatnonzero(~np.isfinite(jacobian).all(0)):
            for step in np.array([1e-8, -1e-8]) * (abs(weights[i]) or 1):
                moved = weights + step * (np.arange(len(weights)) == i)
                slopes = (np.concatenate(list(self._residuals_at(self.closure, moved))) - residuals) / step
                jacobian[:, i] = np.where(np.isfinite(jacobian[:, i]), jacobian[:, i], slopes)
        self._place(weights)

    def _scale(self, local: Factored, weights: np.ndarray) -> Any:
        if self.measure == "length":
            return 1.0
        now = abs(weights) if self.measure == "size" else np.sqrt(local.curvature)
        # The memory fades slowly, so that a parameter can pass through zero, or a flat place, at speed.
        lately = self.state["lately"] = np.maximum(now, 0.7 * self.state.get("lately", 0))
        if self.measure == "effect":
            return np.where(lately > 0, lately, 1)
        return np.where(lately > 1e-100, 1 / lately, local.norms / np.sqrt(local.cost))

    def _follow(self, closure: Closure, local: Factored, weights: Any, step: Any, ridge: Any) -> Any:
        """Bend the step along the valley (geodesic acceleration), unless that bends it too far to trust."""
        tiny = ridge @ step**2 <= 1e-10 * (ridge @ weights**2)  # Its bend would be lost in rounding.
        if tiny or self.measure == "length":
            return weights + step
        nearby = np.concatenate(list(self._residuals_at(closure, weights + step / 10)))
        if nearby.shape != local.residuals.shape:
            raise ValueError(
                f"The number of residuals changed from {local.count} to {len(nearby)}. Keep it fixed."
            )
        second_derivative = 200 * ((nearby - local.residuals) @ local.left - local.reduced @ step / 10)
        bend = local.cancel(second_derivative, ridge)
        return weights + step + bend / 2 if ridge @ bend**2 <= 0.75**2 * (ridge @ step**2) else None
