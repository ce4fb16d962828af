"""Shared-prefix attention: tokens of several sequences attend together to keys that all see.

A shared tile gathers such tokens, and reads its range of keys once. It leaves a partial result for
each token. A sequence's own tile then starts after the shared keys, and merges its parts into its
softmax. A sequence has several parts if prefixes nest, or if a long one is split.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32

NO_PART = -1


class SharedPrefixes(NamedTuple):
    """Which keys are shared, as the scheduler has planned it.

    A place is `tile * size + index`. A sequence's tokens take consecutive places of one tile, and
    must not be more than its own tile holds. Ranges of keys are whole pages.
    """

    token: Int32[Array, "tiles size"]  # Indexes in the batch. Spare places repeat a token.
    first_key: Int32[Array, " tiles"]
    end_key: Int32[Array, " tiles"]  # 0 marks a spare tile. Those come last.
    shared_len: Int32[Array, " seqs"]  # The leading keys that a sequence's parts cover.
    places: Int32[Array, "seqs parts"]  # Of its first token in each part, and then NO_PART.


class SharedTiles(NamedTuple):
    prefixes: SharedPrefixes
    position: Int32[Array, "tiles size"]
    seq: Int32[Array, " tiles"]  # Whose page table is read.

    def table(self) -> Int32[Array, "tiles 7"]:
        """As `Tiles.table`, with places for the indexes of tokens."""
        _, first, end, _, _ = self.prefixes
        tiles, size = self.position.shape
        start, count = jnp.arange(tiles) * size, jnp.where(end > 0, size, 0)
        earliest = self.position.min(axis=1)
        return jnp.stack([self.seq, start, count, end, first, earliest, 0 * end], axis=1)


def plan_shared(
    prefixes: SharedPrefixes, position: Int32[Array, " tokens"], seq: Int32[Array, " tokens"]
) -> SharedTiles:
    """`position` and `seq` are those of each token in the batch."""
    position, seq = position[prefixes.token], seq[prefixes.token]
    # Under a sliding window, only the earliest token's sequence is sure to hold every page.
    earliest = jnp.argmin(position, axis=1, keepdims=True)
    return SharedTiles(prefixes, position, jnp.take_along_axis(seq, earliest, axis=1)[:, 0])
