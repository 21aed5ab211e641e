"""Calls the user's residual function on an array, a Value or a tracer, and checks what it returns."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ...autograd import Value, no_grad
from ...autograd.base.convert import as_floats, as_numbers, position, same_but_for_ones
from ...autograd.base.types import Operand, Shape, Tree
from ...autograd.internals.inputs import as_operand
from ...autograd.internals.storage import array_of
from ...autograd.internals.traversal import column_meets_vector
from ...autograd.value import leaf
from .parameters import Parameters


class ResidualFunction:
    """From a vector of parameters to one array of results, each divided by its `sigma`."""

    def __init__(self, f: Callable[[Tree], Tree], parameters: Parameters, sigma: Tree = None) -> None:
        self.f, self.parameters, self.given_sigma = f, parameters, sigma
        self.sigma = None if sigma is None else _checked_sigma(sigma)
        self.needs_values = False  # as code that calls x.tanh() or reads x.data does
        self.has_succeeded = False
        self.shape: Shape | None = None
        self.rounding = float(np.finfo(float).eps)  # the relative error of the results

    def __call__(self, x: Operand) -> Operand:
        """On a Value or a tracer."""
        return self._weighted(self.f(self.parameters.unflatten(x)))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        """The flat results, computed as SciPy would: on plain arrays."""
        try:
            answer = self._on_constants(x) if self.needs_values else self._on_arrays(x)
        except (ArithmeticError, ValueError):
            if self.shape is None or not self.has_succeeded:
                raise
            return np.full(math.prod(self.shape), np.nan)  # `math.log(-1)` raises where NumPy gives NaN.
        result = array_of(self._weighted(answer))
        if self.has_succeeded and result.shape != self.shape:
            raise ValueError(
                f"The function's result changed from shape {self.shape} to {result.shape}. Keep it fixed."
            )
        self.shape, self.has_succeeded = result.shape, True
        if getattr(answer, "dtype", None) == np.float32:
            self.rounding = float(np.finfo(np.float32).eps)
        return np.array(result, float).reshape(-1)  # A copy, as the function may fill one array each time.

    def _on_arrays(self, x: np.ndarray) -> Tree:
        try:
            return _concatenated(self.f(self.parameters.unflatten(x.copy())))
        except (TypeError, AttributeError, NotImplementedError) as error:
            try:
                answer, self.needs_values = self._on_constants(x), True
            except Exception:
                raise error from None
            return answer

    def _on_constants(self, x: np.ndarray) -> Tree:
        with no_grad():
            return _concatenated(self.f(self.parameters.unflatten(leaf(x, False))))

    def _weighted(self, answer: Tree) -> Tree:
        if answer is None:
            raise TypeError("The function returned None. Return what is computed from the parameters.")
        result = as_operand(_concatenated(answer), "The function's result")
        if not result.size:
            raise ValueError("There are no residuals. Pass at least one data point.")
        if (sigma := self.sigma) is None:
            return result
        if hasattr(answer, "reindex") and type(answer) is type(self.given_sigma):  # pandas pairs by label
            same = all(a.equals(b) for a, b in zip(answer.axes, self.given_sigma.axes))
            sigma = sigma if same else _checked_sigma(self.given_sigma.reindex_like(answer))
        if same_but_for_ones(sigma.shape, result.shape):
            return result / sigma.reshape(result.shape)
        last_axes = zip(reversed(sigma.shape), reversed(result.shape))
        if sigma.ndim > result.ndim or any(n not in (1, m) for n, m in last_axes):
            raise ValueError(
                f"sigma has shape {sigma.shape}, but the residuals have shape {result.shape}. "
                "Give one standard deviation for each residual, or one number for all."
            )
        return result / sigma


def _concatenated(answer: Tree) -> Tree:
    """Parts of different shapes, as for several data sets, end to end."""
    if isinstance(answer, Iterator):
        answer = list(answer)
    if isinstance(answer, list | tuple) and len({getattr(part, "shape", ()) for part in answer}) > 1:
        return np.concatenate([as_operand(part, "The function's result").reshape(-1) for part in answer])
    return answer


def _checked_sigma(sigma: Tree) -> np.ndarray:
    numbers = np.asarray(as_floats(array_of(_concatenated(sigma)), np.float64, "sigma"))
    if not (good := (numbers > 0) & (numbers < np.inf)).all():
        where, number = first_failure(good, numbers)
        raise ValueError(
            f"sigma{where} is {number}, but a standard deviation must be positive and finite. "
            "Drop such points, or give them one."
        )
    return numbers


def first_failure(good: np.ndarray, numbers: np.ndarray) -> tuple[str, float]:
    """Where the first False is, in words, and the number there."""
    index = tuple(map(int, np.unravel_index(np.argmin(good), np.shape(good))))
    return f" at {position(index)}" if index else "", as_numbers(numbers)[index]


def check_residuals(residuals: Operand, parameters: int) -> None:
    """Refuse the mistakes that would give a confident wrong answer."""
    if not isinstance(residuals, Value):
        return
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
