"""Ragged paged attention for sm_90, in Pallas (Mosaic GPU).

One warpgroup takes one tile, one KV head and one split of the keys. It attends with all of that
head's query heads at once, so K and V are read once for the whole group.
"""

import math
from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref, swizzled
from pallas_kernels.paged_attention.cache import Cache, QuantizedCache
from pallas_kernels.paged_attention.hopper import decode, prefill
from pallas_kernels.paged_attention.hopper.streams import Buffers, Stream
from pallas_kernels.paged_attention.hopper.work import BLOCK, RUN, Shape, locate
from pallas_kernels.paged_attention.splits import count_splits, merge_splits
from pallas_kernels.paged_attention.tiles import Tiles, heads_per_tile


def paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    cache: Cache,
    tiles: Tiles,
    *,
    window: int | None,
    scale: float,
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
    quantized, scale = ranges is not None, scale * math.log2(math.e)
    shape = Shape(tiles.size, heads, group, tiles.page_size, window, scale, splits, quantized)
    method = decode if tiles.size == 1 else prefill

    parts, log_totals = plgpu.kernel(
        partial(_kernel, shape, method),
        out_type=(
            jax.ShapeDtypeStruct((splits, *q.shape), q.dtype),
            jax.ShapeDtypeStruct(
                (splits, head_tiles, len(tiles.seq), method.lanes(shape)), jnp.float32
            ),
        ),
        # Only CUDA's first grid dimension can exceed 65,535.
        grid=(len(tiles.seq) * splits * head_tiles,),
        grid_names=("block",),
        scratch_types=[
            swizzled((BLOCK, head_dim), q.dtype) if shape.quantized else None,
            [Buffers.declare(shape, pool, ranges)] * 2,
            method.scratch(shape, q),
        ],
        compiler_params=mosaic.options(),
        kernel_name="paged_attention",
    )(
        q,
        (pool, ranges, tiles.page_table),
        jnp.stack([tiles.seq, tiles.start, tiles.count, tiles.end], 1),
    )
    if splits == 1:
        return parts[0]
    logs = (method.by_token(shape, split, tiles, tokens).swapaxes(0, 1) for split in log_totals)
    return merge_splits(parts, [log.reshape(tokens, all_heads, 1) for log in logs])


def _kernel(
    shape: Shape,
    method: ModuleType,
    q_ref: Ref,
    cache_refs: tuple[Ref, Ref, Ref],
    tiles_ref: Ref,
    parts_ref: Ref,
    log_totals_ref: Ref,
    floats_smem: Ref,
    rings: list[Buffers],
    scratch: list[Ref],
) -> None:
    rest, head_tile = mosaic.divide(lax.axis_index("block"), log_totals_ref.shape[1])
    index, split = mosaic.divide(rest, shape.splits)
    tile = locate(shape, tiles_ref, index, head_tile, split, q_ref.shape[0])
    stream = partial(Stream, shape, tile, *cache_refs, floats_smem)
    streams = stream(rings[0], is_values=False), stream(rings[1], is_values=True)
    outputs = parts_ref.at[split], log_totals_ref.at[split, head_tile]

    @pl.when(tile.tokens > 0)
    def run() -> None:
        method.attend(shape, tile, *streams, q_ref, *outputs, *scratch)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
