"""The types in the layers' signatures. Only type checkers and editors use them."""

from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from ..autograd import Value

# An `rng` argument: a seed, a generator, or None for the one that `manual_seed` seeds.
Seed: TypeAlias = "int | np.integer | np.random.Generator | None"

Forward = TypeVar("Forward", covariant=True)


class HasForward(Protocol[Forward]):
    """Lets `Module.__call__` take its return type from the subclass's `forward`."""

    @property
    def forward(self) -> Forward: ...


class UnknownForward:
    """The `forward` of a model that is known only to be a Module. It is taken to give a Value."""

    def __call__(self, *inputs: Any, **options: Any) -> Value:
        raise NotImplementedError
