"""Causal attention of a ragged batch over a paged KV cache: one signature, several backends."""

import importlib

import chex
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend
from pallas_kernels.paged_attention.cache import Cache, QuantizedCache, cache_shapes, write_cache
from pallas_kernels.paged_attention.shared import NO_PART, SharedPrefixes, SharedTiles, plan_shared
from pallas_kernels.paged_attention.tiles import (
    TILE_ROWS,
    Tiles,
    heads_per_tile,
    plan_decode,
    plan_ragged,
    tile_rows,
    tokens_per_tile,
    unravel,
)

__all__ = [
    "NO_PART",
    "Cache",
    "QuantizedCache",
    "SharedPrefixes",
    "SharedTiles",
    "Tiles",
    "cache_shapes",
    "kernels_take",
    "paged_attention",
    "plan_decode",
    "plan_ragged",
    "plan_shared",
    "tile_rows",
    "tile_size",
    "tokens_per_tile",
    "unravel",
    "write_cache",
]

# From this many tokens in a step, there are enough double tiles to fill a GPU.
_LONG_STEP = 4096


def paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    cache: Cache,
    tiles: Tiles,
    *,
    window: int | None = None,
    scale: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
    backend: Backend = "xla",
) -> Float[Array, "tokens heads head_dim"]:
    """Attend each token to its sequence's keys up to its own, or to the last `window` of them.

    The cache already holds the batch's own keys and values. Padding tokens come out as zeros.
    Pages behind the window may hold anything. Scores are scaled by head_dim ** -0.5 by default.
    A head's sink is one more score in each of its softmaxes, which is not scaled and has no value.
    """
    pool = cache.codes if isinstance(cache, QuantizedCache) else cache
    chex.assert_rank([q, pool, tiles.page_table], [3, 3, 2])
    chex.assert_is_divisible(tiles.page_size, 16)
    chex.assert_is_divisible(len(pool), tiles.page_size)
    chex.assert_is_divisible(pool.shape[1], 2)
    chex.assert_is_divisible(q.shape[1], pool.shape[1] // 2)
    if isinstance(cache, QuantizedCache):
        chex.assert_shape(pool, (None, None, {q.shape[2] // 2, q.shape[2] // 4}))
        chex.assert_shape(cache.ranges, (*pool.shape[:2], 2))
        chex.assert_equal(cache.ranges.dtype.itemsize, q.dtype.itemsize)
    else:
        chex.assert_axis_dimension(pool, 2, q.shape[2])
        chex.assert_equal(pool.dtype.itemsize, q.dtype.itemsize)
    chex.assert_equal_shape([tiles.seq, tiles.start, tiles.count, tiles.end])
    if sinks is not None:
        chex.assert_shape(sinks, (q.shape[1],))
    # Imported on use: Mosaic GPU is slow to load, and differs on the oldest JAX that we support.
    module = importlib.import_module(f"{__name__}.{backend}")
    scale = scale or q.shape[2] ** -0.5
    return module.paged_attention(q, cache, tiles, window=window, scale=scale, sinks=sinks)


def tile_size(backend: Backend, tokens: int, group: int, head_dim: int, *, is_plain: bool) -> int:
    """The tokens in a tile, for a ragged batch of `tokens` with `group` query heads per KV head.

    The kernel for double tiles takes only a plain layer: one without a window or a quantized cache.
    """
    spare_rows = -TILE_ROWS % heads_per_tile(group)
    fits_shared_memory = head_dim == 64 or (head_dim == 128 and spare_rows <= 2)
    is_double = backend == "hopper" and tokens >= _LONG_STEP and is_plain and fits_shared_memory
    return tokens_per_tile(group, tile_rows(head_dim)) * (2 if is_double else 1)


def kernels_take(head_dim: int) -> bool:
    """Whether the GPU kernels, here and in prepare_qkv, take heads of this size."""
    return head_dim in (64, 128, 256, 512)
