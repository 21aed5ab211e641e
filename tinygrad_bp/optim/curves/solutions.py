"""The result of `least_squares` with `each`: the fields of a `Solution`, with a first axis for the items."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from operator import index
from typing import NoReturn

import numpy as np

from ...autograd.base.types import Shape, Tree
from .local import Inverse
from .parameters import Parameters
from .solution import MOST_SHOWN, Solution, correlation_of


class Solutions:
    """One fit for each item. `result[i]` is item i's `Solution`. An item that cannot start is all NaN."""

    def __init__(self, parameters: Parameters, count: int, shape: Shape, has_sigma: bool) -> None:
        width = len(parameters.start)
        self.covariance = np.full((count, width, width), np.nan)
        self.residuals, self.cost = np.full((count, *shape), np.nan), np.full(count, np.nan)
        self.degrees_of_freedom, self.steps = np.zeros(count, int), np.zeros(count, int)
        self.converged, self.stop_reason = np.zeros(count, bool), np.empty(count, object)
        self.derivatives = "exact"  # unless any item's are not
        self._parameters, self._has_sigma = parameters, has_sigma
        self._vectors = np.full((count, width), np.nan)
        self._roots = np.full((count, width, width), np.nan)  # padded with columns of zeros
        self._null_spaces: dict[int, np.ndarray] = {}

    @property
    def x(self) -> Tree:
        return self._parameters.unflatten(self._vectors)

    @cached_property
    def standard_errors(self) -> Tree:
        return self._parameters.unflatten(np.sqrt(self.covariance.diagonal(0, 1, 2)))

    @cached_property
    def active(self) -> Tree:
        return self._parameters.unflatten(self._parameters.active(self._vectors))

    @cached_property
    def correlation(self) -> np.ndarray:
        return correlation_of(self.covariance)

    @cached_property
    def reduced_chi_squared(self) -> np.ndarray | None:
        spare = self.degrees_of_freedom
        return self.cost / np.where(spare > 0, spare, np.nan) if self._has_sigma else None

    def derived(self, f: Callable[[Tree], Tree]) -> NoReturn:
        raise TypeError("derived works on one fit at a time. Use result[i].derived(f) for item i.")

    def __len__(self) -> int:
        return len(self.cost)

    def __getitem__(self, item: int) -> Solution:
        i = range(len(self))[index(item)]
        x, unflatten = self._vectors[i], self._parameters.unflatten
        return Solution(
            x=unflatten(x.copy()),
            standard_errors=unflatten(np.sqrt(self.covariance[i].diagonal())),
            active=unflatten(self._parameters.active(x)),
            covariance=self.covariance[i],
            residuals=self.residuals[i],
            cost=float(self.cost[i]),
            degrees_of_freedom=int(self.degrees_of_freedom[i]),
            reduced_chi_squared=None if self.reduced_chi_squared is None else self.reduced_chi_squared[i],
            steps=int(self.steps[i]),
            converged=bool(self.converged[i]),
            stop_reason=self.stop_reason[i],
            derivatives=self.derivatives,
            _parameters=self._parameters,
            _vector=x,
            _spread=Inverse(self._roots[i], self._null_spaces.get(i, np.zeros((len(x), 0)))),
        )

    def __repr__(self) -> str:
        lines = [f"{self.converged.sum()} of {len(self)} fits converged."]
        reasons = Counter(self.stop_reason[~self.converged]).most_common(MOST_SHOWN)
        lines += [f"{count} stopped because {reason}." for reason, count in reasons]
        if self.derivatives != "exact":
            lines.append(f"Derivatives by {self.derivatives}.")
        if self.converged.any():
            quantiles = np.quantile(self._vectors[self.converged], [0.5, 0.05, 0.95], axis=0)
            for name, (median, low, high) in zip(self._parameters.names, quantiles.T):
                lines.append(f"{name}: median {median:.4g}, and 90% within {low:.4g} to {high:.4g}")
        return "\n".join(lines)

    def _put(self, i: int, solution: Solution) -> None:
        for name in (
            "covariance",
            "residuals",
            "cost",
            "degrees_of_freedom",
            "steps",
            "converged",
            "stop_reason",
        ):
            getattr(self, name)[i] = getattr(solution, name)
        root, null_space = solution._spread
        self._vectors[i], self._roots[i] = solution._vector, 0
        self._roots[i, :, : root.shape[1]] = root
        if null_space.size:
            self._null_spaces[i] = null_space
        if solution.derivatives != "exact":
            self.derivatives = solution.derivatives
