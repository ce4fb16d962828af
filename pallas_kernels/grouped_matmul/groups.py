"""Sorts tokens by the experts that they chose, into tiles that have one expert each."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.backends import Backend
from pallas_kernels.paged_attention import unravel

PANEL = 64  # The kernels read weights in squares of this side.
_FEWEST_ROWS, _MOST_ROWS = {"hopper": 8, "portable": 16}, 128


class Groups(NamedTuple):
    expert: Int32[Array, " tiles"]  # A spare tile has an index past the last expert.
    token: Int32[Array, "tiles size"]  # Token 0 fills the rows that no choice needs.
    row: Int32[Array, "tokens chosen"]  # Each choice's row, counted through all tiles.


def plan_groups(chosen: Int32[Array, "tokens chosen"], experts: int, backend: Backend) -> Groups:
    """`chosen` lists each token's experts, which must be distinct."""
    tokens, choices = len(chosen), chosen.size
    size = _tile_size(-(-choices // experts), tokens, backend)
    if tokens == 1:  # Sorting would cost a decode step five more launches in each layer.
        rows = jnp.arange(choices)[None] * size
        return Groups(chosen[0], jnp.zeros((choices, size), jnp.int32), rows)

    seen = jnp.cumsum((chosen[..., None] == jnp.arange(experts)).any(axis=1), axis=0)
    counts = -(-seen[-1] // size)
    first_tile = jnp.cumsum(counts) - counts
    row = jnp.take_along_axis(first_tile * size + seen - 1, chosen, axis=1)
    # Each expert that is chosen at all may waste most of a tile.
    tiles = (choices + min(choices, experts) * (size - 1)) // size
    expert, _ = unravel(jnp.append(counts, 0), jnp.arange(tiles))
    token = (
        jnp.zeros(tiles * size, jnp.int32).at[row].set(jnp.arange(tokens, dtype=jnp.int32)[:, None])
    )
    return Groups(expert, token.reshape(tiles, size), row)


def _tile_size(average: int, tokens: int, backend: Backend) -> int:
    if backend == "xla":
        return average
    # With room to spare, since a second tile reads the expert's weights again.
    roomy = 1 << (min(2 * average, tokens) - 1).bit_length()
    return min(max(roomy, _FEWEST_ROWS[backend]), _MOST_ROWS)
