"""Moves each row's padding to its end, where causality alone hides it, and the results back."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32


class Packing(NamedTuple):
    live: Bool[Array, "seqs length"]  # In the caller's order. The rest are in the packed order.
    source: Int32[Array, "seqs length"]  # Where the caller has each token.
    position: Int32[Array, "seqs length"]  # Within its sequence.
    sequence_len: Int32[Array, "seqs length"]

    @classmethod
    def of(cls, live: Array, segment_ids: Array) -> Self:
        """A sequence is a run of tokens with one id. A row's padding counts as one more."""
        source = jnp.argsort(~live, axis=1, stable=True).astype(jnp.int32)
        ids = jnp.take_along_axis(jnp.where(live, segment_ids, 0), source, axis=1)
        index, changes = jnp.arange(ids.shape[1], dtype=jnp.int32), ids[:, 1:] != ids[:, :-1]
        is_first = jnp.pad(changes, ((0, 0), (1, 0)), constant_values=True)
        is_last = jnp.pad(changes, ((0, 0), (0, 1)), constant_values=True)
        first = lax.cummax(jnp.where(is_first, index, 0), axis=1)
        last = lax.cummin(jnp.where(is_last, index, len(index)), axis=1, reverse=True)
        return cls(live, source, index - first, last - first + 1)

    def pack(self, x: Array) -> Array:
        return _take(x, self.source)

    def unpack(self, x: Array) -> Array:
        """For a value at each token. Padding gets 0."""
        place = (jnp.cumsum(self.live, axis=1) - 1).clip(0)
        return jnp.where(_with_rank(self.live, x.ndim), _take(x, place), 0)

    def unpack_targets(self, x: Array) -> Array:
        """For a value at each token but the row's first. A sequence's first token gets 0 too."""
        return self.unpack(jnp.where(self.position > 0, jnp.pad(x, ((0, 0), (1, 0))), 0))[:, 1:]


def _take(x: Array, places: Array) -> Array:
    return jnp.take_along_axis(x, _with_rank(places, x.ndim), axis=1)


def _with_rank(x: Array, rank: int) -> Array:
    return jnp.expand_dims(x, range(x.ndim, rank))
