"""What one forward pass knows about its tokens, and the plans that layers derive from that."""

from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxmind.layers.rope import Rope, logn_gain
from pallas_kernels.paged_attention import (
    SharedPrefixes,
    SharedTiles,
    Tiles,
    plan_decode,
    plan_ragged,
    plan_shared,
)
from pallas_kernels.prepare_qkv import Rotation


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedBatch:
    """A ragged batch: each row's new tokens in turn, then padding. Earlier keys are in the cache.

    Padding tokens write their KV to page 0. A padding row has a `kv_lens` of 0, and entry 0.
    """

    position: Int32[Array, " tokens"]
    rope_scale: Float[Array, " tokens"]
    row: Int32[Array, " tokens"]
    live: Bool[Array, " tokens"]  # False for padding.
    query_lens: Int32[Array, " rows"] | None  # None if token i is the one new token of row i.
    kv_lens: Int32[Array, " rows"]  # The new tokens included.
    page_tables: tuple[Int32[Array, "rows max_pages"], ...]  # One for each cache group.
    page_size: int = field(metadata={"static": True})
    shared: SharedPrefixes | None = None
    # Where each row's recurrent state is. A row that starts at position 0 has none there yet.
    state_entries: Int32[Array, " rows"] | None = None
    # When drafts are verified: how many of each row's tokens in the previous pass were accepted.
    # A row that has finished then keeps its entry, since it may yet have to take those in.
    accepted: Int32[Array, " rows"] | None = None
    # A small bound on `query_lens`, when verifying drafts. It lets attention split the keys.
    max_query_len: int | None = field(default=None, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseBatch:
    """Rows of `seq_len` tokens, one after another, which need no cache. A row holds one or more
    whole sequences, its segments, and each of those starts at position 0."""

    position: Int32[Array, " tokens"]
    rope_scale: Float[Array, " tokens"]
    seq_len: int = field(metadata={"static": True})

    @property
    def segment_ids(self) -> Int32[Array, "seqs length"]:
        """They count up from 1 along each row. Nothing may pass from one segment to the next."""
        return jnp.cumsum(self.position.reshape(-1, self.seq_len) == 0, axis=1, dtype=jnp.int32)


Batch = PagedBatch | DenseBatch


class BatchPlanner:
    """Computes what layers need from a batch. Layers that ask for the same thing share a result."""

    def __init__(self, batch: Batch, logn_len: int | None) -> None:
        """Queries at positions past `logn_len` are scaled up."""
        self.batch, self._logn_len = batch, logn_len
        self.rotation = cache(self._rotation)
        self.cells = cache(self._cells)
        self._tiles_of_size = cache(self._plan_tiles)

    @cached_property
    def query_gain(self) -> Float[Array, " tokens"] | None:
        return logn_gain(self.batch.position, self._logn_len) if self._logn_len else None

    def tiles(self, cache_group: int, tile_size: int) -> Tiles:
        """`tile_size` is for a ragged batch. A decode tile is one token."""
        batch = self._paged
        tiles = self._tiles_of_size(1 if batch.query_lens is None else tile_size)
        return replace(tiles, page_table=batch.page_tables[cache_group], shared=self._shared)

    @cached_property
    def _shared(self) -> SharedTiles | None:
        batch = self._paged
        return batch.shared and plan_shared(batch.shared, batch.position, batch.row)

    @property
    def _paged(self) -> PagedBatch:
        assert isinstance(self.batch, PagedBatch)
        return self.batch

    def _rotation(self, rope: Rope, head_dim: int) -> Rotation:
        return rope.rotation(self.batch.position, self.batch.rope_scale, head_dim)

    def _cells(self, cache_group: int) -> Int32[Array, " tokens"]:
        """Where each token's KV goes in the pool. vLLM calls this the slot mapping."""
        batch = self._paged
        page = batch.page_tables[cache_group][batch.row, batch.position // batch.page_size]
        return jnp.where(batch.live, page, 0) * batch.page_size + batch.position % batch.page_size

    def _plan_tiles(self, size: int) -> Tiles:
        batch = self._paged
        if batch.query_lens is None:
            return plan_decode(batch.kv_lens, batch.page_tables[0], page_size=batch.page_size)
        return plan_ragged(
            batch.query_lens,
            batch.kv_lens,
            batch.page_tables[0],
            page_size=batch.page_size,
            tokens=len(batch.position),
            size=size,
            max_query_len=batch.max_query_len,
        )
