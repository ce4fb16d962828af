"""Ragged paged attention for sm_90, in Pallas (Mosaic GPU).

One warpgroup takes one tile, one KV head and one split of the keys. The tile's tokens times the
head's query heads form the rows of a wgmma, so K and V are read once for the whole group, and
decoding is simply a tile of one token. Row r holds token `r % tile_size` of head `r // tile_size`.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import mosaic
from pallas_kernels.mosaic import swizzled
from pallas_kernels.paged_attention.cache import Cache, QuantizedCache
from pallas_kernels.paged_attention.hopper.kernel import attend
from pallas_kernels.paged_attention.hopper.streams import Buffers
from pallas_kernels.paged_attention.hopper.work import BLOCK, RUN, Shape
from pallas_kernels.paged_attention.splits import count_splits, merge_splits
from pallas_kernels.paged_attention.tiles import TILE_ROWS, Tiles, heads_per_tile


def paged_attention(
    q: Float[Array, "tokens heads head_dim"], cache: Cache, tiles: Tiles, *, window: int | None
) -> Float[Array, "tokens heads head_dim"]:
    if isinstance(cache, QuantizedCache):
        pool, ranges = cache.codes, cache.ranges.reshape(len(cache.codes) // RUN, -1, 4 * RUN)
    else:
        pool, ranges = cache, None
    tokens, all_heads, head_dim = q.shape
    group = all_heads // (pool.shape[1] // 2)
    heads = heads_per_tile(group)
    head_tiles = all_heads // heads
    splits = count_splits(tiles, head_tiles, window, BLOCK)
    shape = Shape(tiles.size, heads, group, tiles.page_size, window, splits, ranges is not None)
    grid = (len(tiles.seq), shape.splits, head_tiles)

    buffers = Buffers.declare(shape, pool, ranges)
    out, log_weights = plgpu.kernel(
        partial(attend, shape),
        out_type=(
            jax.ShapeDtypeStruct((shape.splits * tokens, all_heads, head_dim), q.dtype),
            jax.ShapeDtypeStruct((*grid, TILE_ROWS), jnp.float32),
        ),
        # Only CUDA's first grid dimension can exceed 65,535.
        grid=(math.prod(grid),),
        grid_names=("block",),
        scratch_types=[
            plgpu.SMEM((TILE_ROWS, head_dim), q.dtype, transforms=()),
            swizzled((TILE_ROWS, head_dim), q.dtype),
            swizzled((BLOCK, head_dim), q.dtype) if shape.quantized else None,
            plgpu.Barrier(num_arrivals=heads),
            buffers,
            buffers,
        ],
        compiler_params=mosaic.options(),
        kernel_name="paged_attention",
    )(
        q,
        pool,
        ranges,
        tiles.page_table,
        jnp.stack([tiles.seq, tiles.start, tiles.count, tiles.end], 1),
    )
    if shape.splits == 1:
        return out
    return _merge_splits(out.reshape(shape.splits, *q.shape), log_weights, tiles)


def _merge_splits(
    parts: Float[Array, "splits tokens heads head_dim"],
    log_weights: Float[Array, "tiles splits head_tiles rows"],
    tiles: Tiles,
) -> Float[Array, "tokens heads head_dim"]:
    """The kernel leaves its weights by tile and row, and the merge wants them by token."""
    splits, tokens, heads, _ = parts.shape
    token = jnp.arange(tokens)
    within = token[:, None] - tiles.start
    tile = jnp.argmax((within >= 0) & (within < tiles.count), axis=1)
    row = token - jnp.minimum(tiles.start, tokens - tiles.size)[tile]
    used_rows = heads // log_weights.shape[2] * tiles.size
    by_token = log_weights[..., :used_rows].reshape(-1, splits, heads, tiles.size)
    logs = [by_token[tile, split, :, row][..., None] for split in range(splits)]
    return merge_splits(parts, logs)
