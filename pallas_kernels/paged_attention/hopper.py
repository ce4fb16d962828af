"""Ragged paged attention for sm_90, in Pallas (Mosaic GPU).

One warpgroup takes one tile, one KV head and one split of the keys. The tile's tokens times the
head's query heads form the rows of a wgmma, so K and V are read once for the whole group, and
decoding is simply a tile of one token.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.paged_attention.cache import Cache
from pallas_kernels.paged_attention.tiles import NO_SCORE, TILE_ROWS, Tiles, heads_per_tile

Ref = Any  # Pallas has no public type for the views that `.at` returns.

_BUSY_BLOCKS = 256  # Two thread blocks on each multiprocessor saturate the memory bus.


@dataclass(frozen=True)
class _Shape:
    """What is fixed when the kernel compiles."""

    tile_size: int
    heads: int  # Query heads in a tile.
    parts: int  # Tiles of heads per KV head; 1 unless the group exceeds a tile.
    page_size: int
    window: int | None
    splits: int
    block: int  # Keys per loop iteration.
    stages: int  # Blocks of K and of V in flight.
    regs: bool

    @property
    def piece(self) -> int:
        """Keys per copy: a run that never crosses a page or a block."""
        return math.gcd(self.page_size, self.block)


class _Stream(NamedTuple):
    """A ring of shared-memory buffers that K or V flows through."""

    buffers: Ref
    ready: Ref


@partial(jax.jit, static_argnames=("window", "block", "stages", "splits", "regs"))
def paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    cache: Cache,
    tiles: Tiles,
    *,
    window: int | None,
    block=64,
    stages=2,
    splits=None,
    regs=False,
) -> Float[Array, "tokens heads head_dim"]:
    tokens, all_heads, head_dim = q.shape
    page_size, group = tiles.page_size, all_heads // (cache.shape[1] // 2)
    heads = heads_per_tile(group)
    num_tiles, head_tiles = len(tiles.seq), all_heads // heads
    max_blocks = pl.cdiv(min(window or math.inf, tiles.page_table.shape[1] * page_size), block)
    splits = splits or max(1, min(_BUSY_BLOCKS // (num_tiles * head_tiles), max_blocks))
    shape = _Shape(
        tiles.size, heads, group // heads, page_size, window, splits, block, stages, regs
    )

    swizzled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    stream = _Stream(
        plgpu.SMEM((stages, block, head_dim), q.dtype, transforms=swizzled),
        plgpu.Barrier(num_arrivals=block // shape.piece, num_barriers=stages),
    )
    out, log_weights = plgpu.kernel(
        partial(_kernel, shape),
        out_type=(
            jax.ShapeDtypeStruct((splits * tokens, all_heads, head_dim), q.dtype),
            jax.ShapeDtypeStruct((splits, num_tiles, head_tiles, TILE_ROWS), jnp.float32),
        ),
        grid=(num_tiles, splits, head_tiles),
        grid_names=("tile", "split", "head"),
        scratch_types=[
            plgpu.SMEM((TILE_ROWS, head_dim), q.dtype, transforms=()),
            plgpu.SMEM((TILE_ROWS, head_dim), q.dtype, transforms=swizzled),
            plgpu.Barrier(num_arrivals=heads),
            stream,
            stream,
        ],
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
        kernel_name="paged_attention",
    )(
        q,
        cache,
        tiles.page_table,
        jnp.stack([tiles.seq, tiles.start, tiles.count, tiles.end], axis=1),
    )
    if splits > 1:
        out = _merge_splits(out.reshape(splits, tokens, *out.shape[1:]), log_weights, tiles)
    return out.reshape(q.shape)


def _kernel(
    shape: _Shape,
    q_ref: Ref,
    cache_ref: Ref,
    table_ref: Ref,
    tiles_ref: Ref,
    out_ref: Ref,
    log_weights_ref: Ref,
    rows_smem: Ref,
    q_smem: Ref,
    q_ready: Ref,
    keys: _Stream,
    values: _Stream,
) -> None:
    tile, split, head = (lax.axis_index(axis) for axis in ("tile", "split", "head"))
    seq, start, count, end = (tiles_ref[tile, i] for i in range(4))
    tokens, _, head_dim = q_ref.shape
    kv_head = lax.div(head, shape.parts)

    # The copy of Q has a fixed size, so near the batch's end it starts early.
    origin = jnp.minimum(start, tokens - shape.tile_size)
    skipped = start - origin
    first_key, steps = _key_range(shape, split, count, end)

    def fetch(stream: _Stream, cache_head: Array, step: Any) -> None:
        @pl.when(step < steps)
        def _() -> None:
            stage = lax.rem(step, shape.stages)
            for offset in range(0, shape.block, shape.piece):
                key = first_key + step * shape.block + offset
                page = table_ref[seq, lax.div(jnp.minimum(key, end - 1), shape.page_size)]
                cell = page * shape.page_size + lax.rem(key, shape.page_size)
                plgpu.copy_gmem_to_smem(
                    cache_ref.at[pl.ds(pl.multiple_of(cell, 16), shape.piece), cache_head],
                    stream.buffers.at[stage, pl.ds(offset, shape.piece)],
                    stream.ready.at[stage],
                )

    fetch_keys = partial(fetch, keys, 2 * kv_head)
    fetch_values = partial(fetch, values, 2 * kv_head + 1)

    @pl.when(count > 0)
    def _() -> None:
        @pl.loop(0, shape.heads)
        def _(i: Array) -> None:
            plgpu.copy_gmem_to_smem(
                q_ref.at[pl.ds(origin, shape.tile_size), head * shape.heads + i],
                rows_smem.at[pl.ds(i * shape.tile_size, shape.tile_size)],
                q_ready,
            )

        @pl.loop(0, shape.stages)
        def _(step: Array) -> None:
            fetch_keys(step)
            fetch_values(step)

        plgpu.barrier_wait(q_ready)
        _copy_rows(rows_smem, q_smem)
        q = q_smem[...] if shape.regs else q_smem

        def attend(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            acc, top, total = carry
            stage, key = lax.rem(step, shape.stages), first_key + step * shape.block

            plgpu.barrier_wait(keys.ready.at[stage])
            scores = _scores(q, keys.buffers.at[stage])
            fetch_keys(step + shape.stages)
            scores = _mask(shape, scores, key, count, end, skipped)

            scale = head_dim**-0.5 * math.log2(math.e)
            new_top = jnp.maximum(top, scores.max(axis=1) * scale)
            decay = jnp.exp2(top - new_top)
            weights = jnp.exp2(scores * scale - _per_row(new_top, scores))
            total = total * decay + weights.sum(axis=1)

            plgpu.barrier_wait(values.ready.at[stage])
            v_smem = values.buffers.at[stage]
            pl.when(key + shape.block > end)(lambda: _zero_rows_from(v_smem, end - key))
            acc = _accumulate(acc * _per_row(decay, acc), weights.astype(q.dtype), v_smem)
            fetch_values(step + shape.stages)
            return acc, new_top, total

        column = plgpu.Layout.WGMMA.reduce(1)
        empty = (
            plgpu.layout_cast(jnp.zeros(q.shape, jnp.float32), plgpu.Layout.WGMMA),
            plgpu.layout_cast(jnp.full(TILE_ROWS, NO_SCORE, jnp.float32), column),
            plgpu.layout_cast(jnp.zeros(TILE_ROWS, jnp.float32), column),
        )
        acc, top, total = lax.fori_loop(0, steps, attend, empty)

        total = jnp.maximum(total, 1e-30)
        q_smem[...] = (acc * _per_row(1 / total, acc)).astype(q.dtype)
        _copy_rows(q_smem, rows_smem)

        def write(token: Any, n: int) -> None:
            @pl.loop(0, shape.heads)
            def _(i: Array) -> None:
                plgpu.copy_smem_to_gmem(
                    rows_smem.at[pl.ds(i * shape.tile_size + skipped + token, n)],
                    out_ref.at[pl.ds(split * tokens + start + token, n), head * shape.heads + i],
                )

        # The rest of a partial tile is a neighbour's, so its tokens leave one by one.
        pl.when(count == shape.tile_size)(lambda: write(0, shape.tile_size))
        if shape.tile_size > 1:
            pl.loop(0, lax.rem(count, shape.tile_size))(lambda token: write(token, 1))
        if shape.splits > 1:
            log_weights_ref[split, tile, head] = top + jnp.log2(total)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _key_range(shape: _Shape, split: Array, count: Array, end: Array) -> tuple[Array, Array]:
    """This split's first key and number of blocks, out of those that the tile sees."""
    first = 0
    if shape.window:
        first = lax.div(jnp.maximum(end - count + 1 - shape.window, 0), shape.block)
    last = lax.div(end + shape.block - 1, shape.block)
    share = lax.div(last - first + shape.splits - 1, shape.splits)
    first += split * share
    return first * shape.block, jnp.maximum(jnp.minimum(last - first, share), 0)


def _mask(
    shape: _Shape, scores: Array, key: Array, count: Array, end: Array, skipped: Array
) -> Array:
    """Hide later keys and those behind the window. Most blocks hold neither, and skip the work."""

    def masked() -> Array:
        row, column = (
            plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=plgpu.Layout.WGMMA)
            for axis in (0, 1)
        )
        distance = (end - count - skipped - key) + lax.rem(row, shape.tile_size) - column
        visible = distance >= 0
        if shape.window:
            visible &= distance < shape.window
        return jnp.where(visible, scores, -jnp.inf)

    on_edge = key + shape.block > end - count + 1
    if shape.window:
        on_edge |= key < end - shape.window
    return lax.cond(on_edge, masked, lambda: scores)


def _zero_rows_from(v_smem: Ref, first: Array) -> None:
    """A recycled page may hold NaN past the sequence's end, and a zero weight would not hide it."""
    row = plgpu.broadcasted_iota(jnp.int32, v_smem.shape, 0, layout=plgpu.Layout.WGMMA)
    v_smem[...] = jnp.where(row < first, v_smem[...], 0)
    plgpu.commit_smem()


def _copy_rows(source: Ref, target: Ref) -> None:
    """Move between plain rows, which copies can address singly, and wgmma's swizzled tiles."""
    layout = plgpu.Layout.SMEM_GMEM_COPY(source.shape, source.dtype, 128)
    target[...] = plgpu.load(source, layout=layout, optimized=False)
    plgpu.commit_smem()


def _scores(q: Array, k_smem: Ref) -> Array:
    def multiply(acc: Ref) -> Array:
        plgpu.wgmma(acc, q, k_smem.transpose((1, 0)))
        return acc[...]

    return pl.run_scoped(multiply, plgpu.ACC((TILE_ROWS, k_smem.shape[0]), jnp.float32))


def _accumulate(acc: Array, weights: Array, v_smem: Ref) -> Array:
    return pl.run_state(lambda ref: plgpu.wgmma(ref, weights, v_smem))(plgpu.ACC.init(acc))


def _per_row(column: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(column, like.shape, [0])


def _merge_splits(
    parts: Float[Array, "splits tokens heads head_dim"],
    log_weights: Float[Array, "splits tiles head_tiles rows"],
    tiles: Tiles,
) -> Float[Array, "tokens heads head_dim"]:
    """Average the splits' results, each by its share of the softmax's denominator."""
    splits, tokens, all_heads, _ = parts.shape
    heads = all_heads // log_weights.shape[2]
    token = jnp.arange(tokens)
    within = token[:, None] - tiles.start
    tile = jnp.argmax((within >= 0) & (within < tiles.count), axis=1)
    row = token - jnp.minimum(tiles.start, tokens - tiles.size)[tile]
    by_token = log_weights[..., : tiles.size * heads].reshape(splits, -1, all_heads, tiles.size)
    log_weights = jnp.moveaxis(by_token, 3, 2)[:, tile, row]
    weights = jnp.exp2(log_weights - log_weights.max(axis=0))[..., None]
    return ((parts * weights).sum(axis=0) / weights.sum(axis=0)).astype(parts.dtype)
