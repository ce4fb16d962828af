"""Cuts a ragged batch into tiles: runs of one sequence's queries that attend together.

Every token belongs to exactly one tile. Padding tokens belong to tiles that see no keys.
A step plans its tiles once, and all its layers share the plan.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.paged_attention.shared import NO_PART, SharedTiles

# Tensor cores multiply 64 rows at a time. A row is one query head of one token.
TILE_ROWS = 64
# Where a running maximum of scores starts: finite, so rows that see no key stay free of NaN.
NO_SCORE = -1e30


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tiles:
    page_table: Int32[Array, "seqs max_pages"]
    seq: Int32[Array, " tiles"]
    start: Int32[Array, " tiles"]  # Index of the first token in the batch.
    count: Int32[Array, " tiles"]  # Tokens in the tile; 0 marks a spare one.
    end: Int32[Array, " tiles"]  # Keys that the last token sees; 0 marks padding.
    size: int = field(metadata={"static": True})  # The largest count.
    page_size: int = field(metadata={"static": True})
    shared: SharedTiles | None = None
    # The most tiles that see keys, if every sequence is known to have only a few tokens.
    max_live: int | None = field(default=None, metadata={"static": True})

    def table(self) -> Int32[Array, "tiles 7"]:
        """What a kernel reads: a tile's `seq`, `start`, `count` and `end`, then its first key, its
        earliest token's position, and how many shared parts it merges."""
        first = num_parts = jnp.zeros_like(self.end)
        if self.shared is not None:
            prefixes, is_live = self.shared.prefixes, self.end > 0
            first = jnp.where(is_live, prefixes.shared_len[self.seq], 0)
            num_parts = jnp.where(is_live, (prefixes.places != NO_PART).sum(axis=1)[self.seq], 0)
        earliest = self.end - self.count
        return jnp.stack(
            [self.seq, self.start, self.count, self.end, first, earliest, num_parts], 1
        )


def tile_rows(head_dim: int) -> int:
    """The most rows in a tile. Their float32 results must fit in half a warpgroup's registers."""
    return TILE_ROWS if head_dim <= 256 else TILE_ROWS // 2


def heads_per_tile(group: int, rows: int = TILE_ROWS) -> int:
    """How many of a KV head's `group` query heads share a tile: all, unless they do not fit."""
    return max(n for n in range(1, rows + 1) if group % n == 0)


def tokens_per_tile(group: int, rows: int = TILE_ROWS) -> int:
    """How many tokens fill a tile's rows."""
    return rows // heads_per_tile(group, rows)


def plan_decode(
    kv_lens: Int32[Array, " seqs"], page_table: Int32[Array, "seqs max_pages"], *, page_size: int
) -> Tiles:
    """Token i is the newest of sequence i, or padding where `kv_lens[i]` is 0."""
    order = _longest_first(kv_lens)
    return Tiles(
        page_table, order, order, jnp.ones_like(order), kv_lens[order], size=1, page_size=page_size
    )


def plan_ragged(
    query_lens: Int32[Array, " seqs"],
    kv_lens: Int32[Array, " seqs"],
    page_table: Int32[Array, "seqs max_pages"],
    *,
    page_size: int,
    tokens: int,
    size: int,
    max_query_len: int | None = None,
) -> Tiles:
    """The batch holds each sequence's newest `query_lens` tokens in turn, then padding.

    `kv_lens` counts those tokens too. A tile holds up to `size` of them: see `tile_size`.
    A step that verifies drafts gives `max_query_len`, a small bound on `query_lens`. Its tiles are
    then read, and split among thread blocks, like those of a decode step.
    """
    seqs, size = len(kv_lens), min(tokens, size, max_query_len or size)
    # The padding becomes one more sequence, without keys.
    query_lens = jnp.append(query_lens, tokens - query_lens.sum())
    kv_lens = jnp.append(kv_lens, 0)
    query_ends = jnp.cumsum(query_lens)

    order = _longest_first(kv_lens)
    tile_counts = -(-query_lens[order] // size)
    rank, index = unravel(tile_counts, jnp.arange(min(tokens, tokens // size + seqs + 1)))
    seq = order[rank]
    # Tiles count back from a sequence's end, so the costliest start first.
    later_tokens = index * size
    count = jnp.clip(query_lens[seq] - later_tokens, 0, size)
    return Tiles(
        page_table,
        seq=jnp.minimum(seq, seqs - 1),
        start=jnp.where(count > 0, query_ends[seq] - later_tokens - count, 0),
        count=count,
        end=jnp.where(count > 0, jnp.maximum(kv_lens[seq] - later_tokens, 0), 0),
        size=size,
        page_size=page_size,
        max_live=max_query_len and seqs * -(-max_query_len // size),
    )


def unravel(
    counts: Int32[Array, " groups"], flat: Int32[Array, " items"]
) -> tuple[Int32[Array, " items"], Int32[Array, " items"]]:
    """Each item's group and index within it. Items past the total overrun the last group."""
    ends = jnp.cumsum(counts)
    group = (flat[:, None] >= ends[:-1]).sum(axis=1, dtype=jnp.int32)
    return group, flat - (ends - counts)[group]


def _longest_first(kv_lens: Int32[Array, " seqs"]) -> Int32[Array, " seqs"]:
    # A long sequence that starts last would run on alone while the GPU idles.
    return jnp.argsort(-kv_lens)
