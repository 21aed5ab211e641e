"""Calls the user's residual function on an array, a Value or a tracer, and checks what it returns."""

import math
from collections.abc import Callable, Iterator
from numbers import Real

import numpy as np

from ...autograd import Value, no_grad
from ...autograd.base.convert import as_numbers, position, same_but_for_ones
from ...autograd.base.types import Operand, Shape, Tree
from ...autograd.internals.inputs import as_operand
from ...autograd.internals.storage import array_of
from ...autograd.internals.traversal import column_meets_vector
from ...autograd.value import leaf
from .parameters import Parameters

MISSING_DATA = (
    "Mask missing data with np.ma.masked_invalid. pandas drops masks, so call .to_numpy() on every column in "
    "the function, or remove the rows with dropna()."
)


class ResidualFunction:
    """From a vector of parameters to one array of results, each divided by its `sigma`.

    A result that is masked, or whose sigma is infinite, is `missing`, and counts as 0.
    """

    def __init__(self, f: Callable[[Tree], Tree], parameters: Parameters, sigma: Tree = None) -> None:
        self.f, self.parameters, self.given_sigma = f, parameters, sigma
        self.sigma = None if sigma is None else checked_sigma(sigma)
        self.needs_values = False  # as code that calls x.tanh() or reads x.data does
        self.has_succeeded = False
        self.mask: np.ndarray | None = None  # of the first result on plain arrays, if that is a masked array
        self.missing: Operand = False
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
        if not self.has_succeeded and is_masked(answer):
            self.mask = np.ma.getmaskarray(answer).copy()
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
            except Exception as refusal:
                if "timedelta64" in str(refusal):  # A Value names the culprit, where NumPy may not.
                    error.add_note('Divide a timedelta by a unit first, as in t / np.timedelta64(1, "s").')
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
        self.missing = False if self.mask is None else self.mask
        if self.sigma is not None:
            sigma = self._sigma_for(answer, result.shape, self.sigma)
            result, self.missing = result / sigma, self.missing | np.isinf(sigma)
        if self.missing is False or not self.missing.any():
            return result
        return np.where(self.missing, 0, result)

    def _sigma_for(self, answer: Tree, shape: Shape, sigma: np.ndarray) -> np.ndarray:
        if hasattr(answer, "reindex") and type(answer) is type(self.given_sigma):  # pandas pairs by label
            same = all(a.equals(b) for a, b in zip(answer.axes, self.given_sigma.axes))
            sigma = sigma if same else checked_sigma(self.given_sigma.reindex_like(answer))
        return sigma.reshape(aligned_shape(sigma.shape, shape))


def aligned_shape(sigma: Shape, residuals: Shape) -> Shape:
    """The shape in which a sigma broadcasts to the residuals."""
    if same_but_for_ones(sigma, residuals):
        return residuals
    if len(sigma) > len(residuals) or any(n not in (1, m) for n, m in zip(sigma[::-1], residuals[::-1])):
        raise ValueError(
            f"sigma has shape {sigma}, but the residuals have shape {residuals}. "
            "Give one standard deviation for each residual, or one number for all."
        )
    return (1,) * (len(residuals) - len(sigma)) + sigma


def is_masked(item: object) -> bool:
    """Whether it is a masked array. This spares the import of np.ma, which takes longer than a fit."""
    return isinstance(item, np.ndarray) and hasattr(item, "mask")


def _concatenated(answer: Tree) -> Tree:
    """Parts of different shapes, as for several data sets, end to end."""
    if isinstance(answer, Iterator):
        answer = list(answer)
    if not isinstance(answer, list | tuple):
        return answer
    are_alike = len({getattr(part, "shape", ()) for part in answer}) <= 1
    if any(map(is_masked, answer)) and all(isinstance(part, np.ndarray | Real) for part in answer):
        return np.ma.stack(answer) if are_alike else np.ma.concatenate([np.ma.ravel(part) for part in answer])
    if are_alike:
        return answer
    return np.concatenate([as_operand(part, "The function's result").reshape(-1) for part in answer])


def sigma_array(sigma: Tree) -> np.ndarray:
    """A masked sigma is infinite."""
    sigma = _concatenated(sigma)
    if is_masked(sigma):
        sigma = sigma.astype(float).filled(np.inf)
    return np.asarray(as_numbers(array_of(sigma), "sigma"), float)


def checked_sigma(sigma: Tree) -> np.ndarray:
    numbers = sigma_array(sigma)
    if not (good := numbers > 0).all():
        where, number = first_failure(good, numbers)
        raise ValueError(
            f"sigma{where} is {number}, but a standard deviation must be positive. "
            "Give such points one, or np.inf to leave them out."
        )
    return numbers


def first_failure(good: np.ndarray, numbers: np.ndarray) -> tuple[str, float]:
    """Where the first False is, in words, and the number there."""
    index = tuple(map(int, np.unravel_index(np.argmin(good), np.shape(good))))
    return f" at {position(index)}" if index else "", as_numbers(numbers)[index]


def check_shape(function: ResidualFunction) -> None:
    """Refuse one total, or a table of all pairs, for the residuals. They give a confident wrong answer."""
    x, shape = function.parameters.start, function.shape or ()
    if math.prod(shape) != 1 and not (len(shape) == 2 and shape[0] == shape[1]):
        return
    try:
        residuals = function(leaf(x, True))
    except Exception:  # A black box cannot be looked into.
        return
    if not isinstance(residuals, Value):
        return
    crossed = column_meets_vector(residuals)
    if crossed is not None and crossed.shape == residuals.shape:
        n = len(crossed)
        raise ValueError(
            f"The residuals have shape {residuals.shape}, because one step met a column ({n}, 1) and a "
            f"vector ({n},). Use .ravel() on the column; for all pairs, index the vector by [None, :]."
        )
    if len(x) > 1 and residuals.size == 1 and getattr(residuals.op, "kind", "") in ("axis", "other"):
        raise ValueError(
            "The function returns one total. Return the residuals; least_squares sums their squares."
        )
