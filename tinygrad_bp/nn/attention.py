"""Attention: each query takes a weighted mean of the values, by how well it matches their keys."""

import numpy as np

from ..autograd import Value
from ..autograd.base.mode import runtime_check
from ..autograd.base.types import ArrayLike, Operand, Shape
from ..autograd.internals.inputs import as_operand
from ..autograd.internals.storage import array_of
from .init import glorot
from .layers import Dropout, Linear, as_sequence, project, whole_sizes
from .module import Module
from .pytorch_hints import refuse_options
from .randomness import generator
from .types import Seed


class MultiheadAttention(Module):
    """`softmax(q @ k.T / √width) @ v` in each of `num_heads` heads, between two linear layers.

    >>> x = np.ones((5, 20, 16))
    >>> output, weights = MultiheadAttention(16, 4, batch_first=True)(x, x, x, is_causal=True)
    >>> output.shape, weights.shape
    ((5, 20, 16), (5, 20, 20))

    The inputs are (length, batch, embed_dim), unless `batch_first`. `attn_mask` is (queries, keys) or
    (batch × heads, queries, keys), and `key_padding_mask` is (batch, keys). True hides a key, and floats are
    added to the scores. `is_causal` hides the later keys. A query that sees no key gets weights of 0.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        rng: Seed = None,
    ) -> None:
        self.embed_dim, self.num_heads = whole_sizes("MultiheadAttention", embed_dim, num_heads)
        if embed_dim % num_heads:
            raise ValueError(
                f"MultiheadAttention gives each head an equal part of embed_dim={embed_dim}, "
                f"which num_heads={num_heads} does not divide. Make embed_dim a multiple of num_heads."
            )
        refuse_options(
            "MultiheadAttention",
            add_bias_kv=add_bias_kv,
            add_zero_attn=add_zero_attn,
            kdim=kdim not in (None, embed_dim),
            vdim=vdim not in (None, embed_dim),
        )
        self.head_dim, self.batch_first = self.embed_dim // self.num_heads, bool(batch_first)
        random = generator(rng)
        in_proj = Linear(embed_dim, 3 * embed_dim, bias, init=glorot, rng=random)  # for query, key and value
        self.in_proj_weight, self.in_proj_bias = in_proj.weight, in_proj.bias
        self.out_proj = Linear(embed_dim, embed_dim, bias, rng=random)
        if bias:
            self.out_proj.bias = Value(np.zeros(embed_dim))
        self.dropout = Dropout(dropout, rng=None if rng is None else random)

    def forward(
        self,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        key_padding_mask: ArrayLike | None = None,
        need_weights: bool = True,
        attn_mask: ArrayLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Value, Value | None]:
        q, k, v = self._heads(query=query, key=key, value=value)
        scores = (q * self.head_dim**-0.5) @ k.mT  # (batch, heads, queries, keys)
        masks = self._masks(scores, attn_mask, key_padding_mask, is_causal)
        weights = self.dropout(_masked_softmax(scores, sum(masks)) if masks else scores.softmax())
        mixed = (weights @ v).swapaxes(-3, -2)
        output = self._swapped(self.out_proj(mixed.reshape(*mixed.shape[:-2], self.embed_dim)))
        if not need_weights:
            return output, None
        return output, weights.mean(-3) if average_attn_weights else weights

    def _swapped(self, x: Value) -> Value:
        """From the user's order of axes to batch first, or back."""
        return x if self.batch_first or x.ndim == 2 else x.swapaxes(0, 1)

    def _heads(self, **inputs: ArrayLike) -> list[Value]:
        """Query, key and value, each projected and split into (batch, heads, length, head_dim)."""
        weight, bias = self.in_proj_weight, self.in_proj_bias
        given = [as_sequence(self, f"a {name}", x, weight, self.batch_first) for name, x in inputs.items()]
        query, key, value = map(self._swapped, given)
        if key.shape != value.shape or query.shape[:-2] != key.shape[:-2]:
            raise ValueError(
                f"{self!r} needs a key and a value of one shape, and a query with the same batch, but got "
                f"query {given[0].shape}, key {given[1].shape} and value {given[2].shape}. "
                f"The batch is axis {0 if self.batch_first else 1}, as batch_first={self.batch_first}."
            )
        heads = []
        for i, x in enumerate((query, key, value)):
            rows = slice(i * self.embed_dim, (i + 1) * self.embed_dim)
            x = project(x, weight[rows], None if bias is None else bias[rows])
            heads.append(x.reshape(*x.shape[:-1], self.num_heads, self.head_dim).swapaxes(-3, -2))
        return heads

    def _masks(
        self, scores: Value, attn_mask: ArrayLike | None, key_padding_mask: ArrayLike | None, is_causal: bool
    ) -> list[Operand]:
        """What each mask adds to the scores."""
        *batch, heads, queries, keys = scores.shape
        masks = []
        if is_causal:
            masks.append(np.triu(np.full((queries, keys), -np.inf, scores.dtype), 1))
        if attn_mask is not None:
            per_head = (batch[0] * heads if batch else heads, queries, keys)
            mask = self._additive("attn_mask", attn_mask, (queries, keys), per_head)
            masks.append(mask if mask.ndim == 2 else mask.reshape(scores.shape))
        if key_padding_mask is not None:
            mask = self._additive("key_padding_mask", key_padding_mask, (*batch, keys))
            masks.append(mask[..., None, None, :])
        return masks

    def _additive(self, name: str, given: ArrayLike, *shapes: Shape) -> Operand:
        """Check a mask, and return it as floats, with -inf for True."""
        mask = as_operand(given, name)
        if mask.shape not in shapes:
            raise ValueError(
                f"{self!r} needs {name} of shape {' or '.join(map(str, shapes))} for these inputs, "
                f"but got shape {mask.shape}. Check the inputs too: batch_first={self.batch_first}."
            )
        if mask.dtype.kind in "iu":
            raise TypeError(
                f"{name} must hold booleans, where True hides a key, or floats to add to the scores, "
                "not integers. If 0 marks a key to hide, pass mask == 0."
            )
        if mask.dtype == bool:
            mask = np.where(mask, -np.inf, 0)
        elif not getattr(mask, "requires_grad", False) and not runtime_check(~_is_zeros_and_ones(mask)):
            raise ValueError(
                f"{name} holds only 0.0 and 1.0, which would be added to the scores and hide nothing. "
                "A Value turns booleans into those. To hide the keys that are marked 1, pass mask == 1."
            )
        return mask.astype(self.in_proj_weight.dtype)

    def __repr__(self) -> str:
        dropout = f", dropout={self.dropout.p:g}" if self.dropout.p else ""
        bias = ", bias=False" if self.in_proj_bias is None else ""
        batch_first = ", batch_first=True" if self.batch_first else ""
        return f"MultiheadAttention({self.embed_dim}, {self.num_heads}{dropout}{bias}{batch_first})"


def _is_zeros_and_ones(mask: Operand) -> Operand:
    return ((mask == 0) | (mask == 1)).all() & (mask == 1).any()


def _masked_softmax(scores: Value, mask: Operand) -> Value:
    """`softmax(scores + mask)`, but 0 in a row with every key hidden, where that would be 0 / 0."""
    sees_a_key = (array_of(mask) != -np.inf).any(-1, keepdims=True)
    return (scores + np.where(sees_a_key, mask, 0)).softmax() * sees_a_key
