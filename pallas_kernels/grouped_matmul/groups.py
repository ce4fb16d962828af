"""Sorts tokens by the experts that they chose, into tiles that have one expert each."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.backends import Backend

PANEL = 64  # The kernels read weights in squares of this side.
_FEWEST_ROWS, _MOST_ROWS = {"hopper": 8, "portable": 16}, 128
_FEW_CHOICES = 4096  # Up to here, comparing all pairs takes less time than a cumsum's launches.


class Groups(NamedTuple):
    expert: Int32[Array, " tiles"]  # Spare tiles come last, with an index past the last expert.
    token: Int32[Array, "tiles size"]  # Token 0 fills the rows that no choice needs.
    row: Int32[Array, "tokens chosen"]  # Each choice's row, counted through all tiles.


def plan_groups(
    chosen: Int32[Array, "tokens chosen"], experts: int, backend: Backend, *, has_gaps: bool = False
) -> Groups:
    """`chosen` lists each token's experts, which must be distinct. Any choice may also be
    `experts`, which is no expert, and its row is then past the last tile. For a lone token, that
    needs `has_gaps`."""
    (tokens, top_k), choices = chosen.shape, chosen.size
    tiles, size = tile_shape(tokens, top_k, experts, backend)
    if tokens == 1 and not has_gaps:  # Sorting would cost more launches in each layer.
        rows = jnp.arange(choices)[None] * size
        return Groups(chosen[0], jnp.zeros((choices, size), jnp.int32), rows)

    is_few = choices <= _FEW_CHOICES and backend != "xla"
    rank, counts = (_rank_by_pairs if is_few else _rank_by_cumsum)(chosen, experts)
    own_tiles, every = (counts + size - 1) // size, jnp.arange(experts)
    first_tile = jnp.where(every < chosen[..., None], own_tiles, 0).sum(axis=2)
    row = jnp.where(chosen < experts, first_tile * size + rank, tiles * size)
    ends = jnp.where(every <= every[:, None], own_tiles, 0).sum(axis=1)
    expert = (ends <= jnp.arange(tiles)[:, None]).sum(axis=1)
    token = jnp.zeros(tiles * size, jnp.int32).at[row].set(jnp.arange(tokens)[:, None], mode="drop")
    return Groups(expert, token.reshape(tiles, size), row)


def tile_shape(tokens: int, top_k: int, experts: int, backend: Backend) -> tuple[int, int]:
    """How many tiles a step may need, and how many rows each has."""
    choices = tokens * top_k
    size = _tile_size(-(-choices // experts), tokens, backend)
    # Each expert that is chosen at all may waste most of a tile.
    return (choices + min(choices, experts) * (size - 1)) // size, size


def _rank_by_cumsum(chosen: Array, experts: int) -> tuple[Array, Array]:
    """How many earlier tokens made each choice too, and how many tokens chose each expert."""
    seen = jnp.cumsum((chosen[..., None] == jnp.arange(experts)).any(axis=1), axis=0)
    return jnp.take_along_axis(seen, chosen, axis=1, mode="clip") - 1, seen[-1]


def _rank_by_pairs(chosen: Array, experts: int) -> tuple[Array, Array]:
    """The same in one reduction. An expert's count is the rank of one more choice at the end."""
    choices = chosen.T.ravel()
    asked = jnp.concatenate([choices, jnp.arange(experts)])
    is_earlier = jnp.arange(chosen.size) < jnp.arange(len(asked))[:, None]
    ranks = ((choices == asked[:, None]) & is_earlier).sum(axis=1)
    return ranks[: chosen.size].reshape(chosen.T.shape).T, ranks[chosen.size :]


def _tile_size(average: int, tokens: int, backend: Backend) -> int:
    if backend == "xla":
        return average
    # With room to spare, since a second tile reads the expert's weights again.
    roomy = 1 << (min(2 * average, tokens) - 1).bit_length()
    return min(max(roomy, _FEWEST_ROWS[backend]), _MOST_ROWS)
