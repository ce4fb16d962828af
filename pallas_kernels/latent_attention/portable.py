"""Latent attention for any NVIDIA GPU from Ampere on, in Triton.

A row is one head of one token. One program takes a run of a tile's rows and one split of the keys,
and uses each block of latents for both products. As in paged attention, all sizes that follow the
batch are run-time values, so buckets share their kernels.
"""

import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from pallas_kernels.jax_internals import triton_call
from pallas_kernels.latent_attention.tiling import MAX_SPLITS
from pallas_kernels.paged_attention.portable import block_cells, own_share
from pallas_kernels.paged_attention.splits import count_splits, merge_any_splits
from pallas_kernels.paged_attention.tiles import NO_SCORE, Tiles

# Ada has only 99 KiB of shared memory for a program, and a query or a cell takes over one.
_MOST_ROWS, _BLOCK = 32, 32
_FEW_ROWS = 16  # The fewest that tensor cores multiply.
_NO_SCORE = tl.constexpr(NO_SCORE)


def latent_attention(
    q_latent: Array, q_rope: Array, cache: Array, tiles: Tiles, *, scale: float
) -> Array:
    tokens, heads, rank = q_latent.shape
    rows = _FEW_ROWS if tiles.size * heads <= _FEW_ROWS else _MOST_ROWS
    runs = math.ceil(tiles.size * heads / rows)
    splits = count_splits(tiles, runs, None, _BLOCK, MAX_SPLITS)
    results, log_totals = triton_call(
        q_latent,
        q_rope,
        cache,
        tiles.page_table,
        tiles.table(),
        tiles.page_table.shape[1],
        tokens * heads,
        kernel=_latent_attention,
        name="latent_attention",
        out_type=(
            jax.ShapeDtypeStruct((splits, *q_latent.shape), q_latent.dtype),
            jax.ShapeDtypeStruct((splits, tokens, heads, 1), jnp.float32),
        ),
        # Only CUDA's first grid dimension can exceed 65,535.
        grid=(len(tiles.seq) * runs, splits),
        num_warps=4,
        num_stages=3,
        ROWS=rows,
        RUNS=runs,
        HEADS=heads,
        RANK=rank,
        ROPE_DIM=q_rope.shape[2],
        PAGE_SIZE=tiles.page_size,
        BLOCK=_BLOCK,
        SCALE=scale * math.log2(math.e),
    )
    return merge_any_splits(results, log_totals)


@triton.jit
def _latent_attention(
    q_latent_ptr: tl.tensor,
    q_rope_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    max_pages: tl.tensor,
    rows_per_split: tl.tensor,
    out_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,  # Programs that share a tile's rows.
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,  # Keys per step.
    SCALE: tl.constexpr,
) -> None:
    """An online softmax in base 2, over one block of keys at a time."""
    dtype: tl.constexpr = q_latent_ptr.dtype.element_ty
    tile = tiles_ptr + 7 * (tl.program_id(0) // RUNS)
    seq, start, count, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    skipped = tl.program_id(0) % RUNS * ROWS
    if skipped >= count * HEADS:
        return
    pages_ptr = table_ptr + seq * max_pages

    within = skipped + tl.arange(0, ROWS)
    used, position = within < count * HEADS, end - count + within // HEADS
    row = start.to(tl.int64) * HEADS + within
    latent_at, rope_at = tl.arange(0, RANK)[None, :], tl.arange(0, ROPE_DIM)[None, :]
    q_latent = tl.load(q_latent_ptr + row[:, None] * RANK + latent_at, used[:, None], other=0.0)
    q_rope = tl.load(q_rope_ptr + row[:, None] * ROPE_DIM + rope_at, used[:, None], other=0.0)
    acc = tl.zeros((ROWS, RANK), tl.float32)
    top = tl.full((ROWS,), _NO_SCORE, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)

    first_step, last_step = own_share(tl.cdiv(end, BLOCK))
    for step in range(first_step, last_step):
        key = step * BLOCK + tl.arange(0, BLOCK)
        live = (key < end)[:, None]  # Other cells may hold NaN, which a zero weight would not hide.
        cell = block_cells(pages_ptr, step * BLOCK, end, PAGE_SIZE, BLOCK)
        cell_ptr = cache_ptr + cell[:, None] * (RANK + ROPE_DIM)
        latent = tl.load(cell_ptr + latent_at, live, other=0).to(dtype, bitcast=True)
        k_rope = tl.load(cell_ptr + RANK + rope_at, live, other=0).to(dtype, bitcast=True)

        scores = tl.dot(q_rope, tl.trans(k_rope), tl.dot(q_latent, tl.trans(latent)))
        scores = tl.where(key[None, :] <= position[:, None], scores * SCALE, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        decay, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        top, total = new_top, total * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(dtype), latent, acc * decay[:, None])

    total = tl.maximum(total, 1e-30)
    row += tl.program_id(1) * rows_per_split
    averages = acc * (1 / total)[:, None]
    tl.store(out_ptr + row[:, None] * RANK + latent_at, averages.to(dtype), used[:, None])
    tl.store(log_totals_ptr + row, top + tl.log2(total), used)
