"""The layer that turns tokens or categories into vectors."""

import numpy as np

from ..autograd import Value, ops
from ..autograd.base.mode import runtime_check
from ..autograd.base.types import ArrayLike, Operand
from ..autograd.internals.inputs import as_operand
from ..autograd.internals.storage import array_of
from .layers import whole_sizes
from .module import Module
from .randomness import generator
from .types import Seed


class Embedding(Module):
    """A table with one trained row for each id: `weight[ids]`. The ids are whole numbers, of any dtype.

    >>> Embedding(27, 10)([[0, 5, 26]]).shape
    (1, 3, 10)

    The row `padding_idx` starts at zero and gets no gradient.
    """

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None, *, rng: Seed = None
    ) -> None:
        self.num_embeddings, self.embedding_dim = whole_sizes("Embedding", num_embeddings, embedding_dim)
        if padding_idx is not None and padding_idx not in range(-self.num_embeddings, self.num_embeddings):
            raise ValueError(f"padding_idx must be one of the {num_embeddings} ids, not {padding_idx!r}.")
        self.padding_idx = None if padding_idx is None else int(padding_idx) % self.num_embeddings
        weight = generator(rng).normal(size=(self.num_embeddings, self.embedding_dim))
        if self.padding_idx is not None:
            weight[self.padding_idx] = 0
        self.weight = Value(weight)

    def forward(self, ids: ArrayLike) -> Value:
        indices = self._as_indices(array_of(as_operand(ids, "The input")))
        rows = self.weight[indices]
        if self.padding_idx is None:
            return rows
        return ops.where((indices == self.padding_idx)[..., None], rows.detach(), rows)

    def _as_indices(self, ids: Operand) -> Operand:
        known = (ids >= 0) & (ids < self.num_embeddings)
        if ids.dtype.kind == "f":
            known = known & (ids == np.floor(ids))
        if not runtime_check(known):
            raise ValueError(
                f"{self!r} takes whole numbers from 0 to {self.num_embeddings - 1}, but the input of shape "
                f"{ids.shape} holds {np.ravel(ids)[np.argmin(known)]}. "
                "Number the tokens from 0, and make num_embeddings one more than the largest."
            )
        # An exported model has no checks. There an unknown id fails as an index past the table's end.
        return np.where(known, ids.astype(np.intp), self.num_embeddings)

    def __repr__(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"Embedding({self.num_embeddings}, {self.embedding_dim}{padding})"
