"""Ragged paged attention for sm_90, in Pallas (Mosaic GPU).

One warpgroup takes one tile, one KV head and one split of the keys. It attends with all of that
head's query heads at once, so K and V are read once for the whole group.
"""

import math
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref
from pallas_kernels.paged_attention.cache import Cache, QuantizedCache
from pallas_kernels.paged_attention.hopper import decode, long_prefill, prefill
from pallas_kernels.paged_attention.hopper.parts import Parts
from pallas_kernels.paged_attention.hopper.shared import attend_shared
from pallas_kernels.paged_attention.hopper.streams import Pages, Staging
from pallas_kernels.paged_attention.hopper.work import Shape, locate
from pallas_kernels.paged_attention.splits import count_splits, merge_splits
from pallas_kernels.paged_attention.tiles import TILE_ROWS, Tiles, heads_per_tile, tile_rows


def paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    cache: Cache,
    tiles: Tiles,
    *,
    window: int | None,
    scale: float,
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "tokens heads head_dim"]:
    pages, (tokens, all_heads, head_dim) = Pages.of(cache, tiles.page_table), q.shape
    group = all_heads // (pages.pool.shape[1] // 2)
    heads = heads_per_tile(group, tile_rows(head_dim))
    head_tiles = all_heads // heads
    quantized, scale = isinstance(cache, QuantizedCache), scale * math.log2(math.e)
    shape = Shape(tiles.size, heads, group, tiles.page_size, window, scale, quantized)
    shape = replace(shape, wide=tile_rows(head_dim) < TILE_ROWS)
    parts = attend_shared(shape, q, pages, tiles.shared) if tiles.shared else None
    if tiles.size * heads > TILE_ROWS:
        return long_prefill.attend(shape, q, pages, tiles, parts, sinks)

    splits = count_splits(tiles, head_tiles, window, shape.block)
    shape = replace(shape, splits=splits, drafts=tiles.max_live is not None)
    has_few_queries = tiles.size == 1 or (shape.drafts and tiles.size * heads <= TILE_ROWS // 2)
    method = decode if has_few_queries or shape.wide else prefill
    results, log_totals = plgpu.kernel(
        partial(_kernel, shape, method),
        out_type=(
            jax.ShapeDtypeStruct((splits, *q.shape), q.dtype),
            jax.ShapeDtypeStruct(
                (splits, len(tiles.seq), head_tiles, method.lanes(shape)), jnp.float32
            ),
        ),
        # Only CUDA's first grid dimension can exceed 65,535.
        grid=(len(tiles.seq) * splits * head_tiles,),
        grid_names=("block",),
        scratch_types=[Staging.declare(shape, q, pages), method.scratch(shape, q)],
        compiler_params=mosaic.options(),
        kernel_name="paged_attention",
    )(q, pages, tiles.table(), parts, sinks)
    if splits == 1:
        return results[0]
    by_head = log_totals.swapaxes(1, 2)  # In decoding the two swaps cancel, which saves a launch.
    logs = (method.by_token(shape, split, tiles, tokens).swapaxes(0, 1) for split in by_head)
    return merge_splits(results, [log.reshape(tokens, all_heads, 1) for log in logs])


def _kernel(
    shape: Shape,
    method: ModuleType,
    q_ref: Ref,
    pages: Pages,
    tiles_ref: Ref,
    parts: Parts | None,
    sinks_ref: Ref | None,
    results_ref: Ref,
    log_totals_ref: Ref,
    staging: Staging,
    scratch: Any,
) -> None:
    rest, head_tile = mosaic.divide(lax.axis_index("block"), log_totals_ref.shape[2])
    index, split = mosaic.divide(rest, shape.splits)
    tile = locate(shape, tiles_ref, index, head_tile, split)
    outputs = results_ref.at[split], log_totals_ref.at[split, :, head_tile]

    @pl.when(tile.tokens > 0)
    def run() -> None:
        streams = staging.streams(shape, tile, pages)
        method.attend(shape, tile, *streams, q_ref, parts, sinks_ref, *outputs, scratch)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
