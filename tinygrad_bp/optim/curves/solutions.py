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
from .solution import MOST_SHOWN, Estimates, Solution


class Solutions(Estimates):
    """One fit for each item. `result[i]` is item i's `Solution`. An item that cannot start is all NaN."""

    def __init__(self, parameters: Parameters, count: int, shape: Shape, has_sigma: bool) -> None:
        width = len(parameters.start)
        self.covariance = np.full((count, width, width), np.nan)
        self.residuals, self.cost = np.full((count, *shape), np.nan), np.full(count, np.nan)
        self.degrees_of_freedom, self.steps = np.zeros(count, int), np.zeros(count, int)
        self.converged, self.stop_reason = np.zeros(count, bool), np.empty(count, object)
        self.derivatives = "exact"  # unless any item's are not
        self._parameters, self._has_sigma = parameters, has_sigma
        self._vector = np.full((count, width), np.nan)
        self._roots = np.full((count, width, width), np.nan)  # padded with columns of zeros
        self._null_spaces: dict[int, np.ndarray] = {}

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
        return Solution(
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
            _vector=self._vector[i],
            _spread=Inverse(self._roots[i], self._null_spaces.get(i, self._roots[i, :, :0])),
        )

    def __repr__(self) -> str:
        lines = [f"{self.converged.sum()} of {len(self)} fits converged."]
        reasons = Counter(self.stop_reason[~self.converged]).most_common(MOST_SHOWN)
        lines += [f"{count} stopped because {reason}." for reason, count in reasons]
        if self.derivatives != "exact":
            lines.append(f"Derivatives by {self.derivatives}.")
        if self.converged.any():
            quantiles = np.quantile(self._vector[self.converged], [0.5, 0.05, 0.95], axis=0)
            for name, (median, low, high) in zip(self._parameters.names, quantiles.T):
                lines.append(f"{name}: median {median:.4g}, and 90% within {low:.4g} to {high:.4g}")
        return "\n".join(lines)

    def _put(self, i: int, solution: Solution) -> None:
        self._vector[i], self.covariance[i] = solution._vector, solution.covariance
        self.residuals[i], self.cost[i] = solution.residuals, solution.cost
        self.degrees_of_freedom[i], self.steps[i] = solution.degrees_of_freedom, solution.steps
        self.converged[i], self.stop_reason[i] = solution.converged, solution.stop_reason
        root, null_space = solution._spread
        self._roots[i] = 0
        self._roots[i, :, : root.shape[1]] = root
        if null_space.size:
            self._null_spaces[i] = null_space
        if solution.derivatives != "exact":
            self.derivatives = solution.derivatives
