"""What one thread block does."""

import math
from functools import partial

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import mosaic
from pallas_kernels.mosaic import COLUMN, MATRIX, Ref, per_row
from pallas_kernels.paged_attention.hopper.streams import Buffers, Stream
from pallas_kernels.paged_attention.hopper.work import BLOCK, Shape, Tile, locate
from pallas_kernels.paged_attention.tiles import NO_SCORE, TILE_ROWS


def attend(
    shape: Shape,
    q_ref: Ref,
    pool_ref: Ref,
    ranges_ref: Ref,
    table_ref: Ref,
    tiles_ref: Ref,
    out_ref: Ref,
    log_weights_ref: Ref,
    rows_smem: Ref,
    q_smem: Ref,
    floats_smem: Ref,
    q_ready: Ref,
    k_buffers: Buffers,
    v_buffers: Buffers,
) -> None:
    tokens, head_tiles = q_ref.shape[0], log_weights_ref.shape[2]
    rest, head_tile = mosaic.divide(lax.axis_index("block"), head_tiles)
    index, split = mosaic.divide(rest, shape.splits)
    tile = locate(shape, tiles_ref.at[index], head_tile, split, tokens)

    stream = partial(Stream, shape, tile, pool_ref, ranges_ref, table_ref, floats_smem)
    keys, values = stream(k_buffers, is_values=False), stream(v_buffers, is_values=True)

    def take_block(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """One block of an online softmax, in base 2."""
        acc, top, total = carry
        key = tile.first_key + step * BLOCK
        with keys.take(step) as k_smem:
            scores = _scores(q_smem, k_smem)
        scores = _mask(shape, tile, scores, key)

        scale = q_smem.shape[1] ** -0.5 * math.log2(math.e)
        new_top = jnp.maximum(top, scores.max(axis=1) * scale)
        decay = jnp.exp2(top - new_top)
        weights = jnp.exp2(scores * scale - per_row(new_top, scores))
        total = total * decay + weights.sum(axis=1)

        with values.take(step) as v_smem:
            acc = _accumulate(acc * per_row(decay, acc), weights.astype(v_smem.dtype), v_smem)
        return acc, new_top, total

    @pl.when(tile.size > 0)
    def run() -> None:
        _fetch_queries(shape, tile, q_ref, rows_smem, q_ready)

        @pl.loop(0, shape.stages)
        def fill_rings(step: Array) -> None:
            keys.fetch(step)
            values.fetch(step)

        plgpu.barrier_wait(q_ready)
        _copy_rows(rows_smem, q_smem)
        empty = (
            plgpu.layout_cast(jnp.zeros(q_smem.shape, jnp.float32), MATRIX),
            plgpu.layout_cast(jnp.full(TILE_ROWS, NO_SCORE, jnp.float32), COLUMN),
            plgpu.layout_cast(jnp.zeros(TILE_ROWS, jnp.float32), COLUMN),
        )
        acc, top, total = lax.fori_loop(0, tile.steps, take_block, empty)

        total = jnp.maximum(total, 1e-30)
        q_smem[...] = (acc * per_row(1 / total, acc)).astype(q_smem.dtype)
        _copy_rows(q_smem, rows_smem)
        _write_out(shape, tile, rows_smem, out_ref, split * tokens + tile.start)
        if shape.splits > 1:
            log_weights_ref[index, split, head_tile] = top + jnp.log2(total)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _fetch_queries(shape: Shape, tile: Tile, q_ref: Ref, rows_smem: Ref, ready: Ref) -> None:
    @pl.loop(0, shape.heads)
    def copy_head(head: Array) -> None:
        plgpu.copy_gmem_to_smem(
            q_ref.at[pl.ds(tile.start - tile.lead, shape.tile_size), tile.first_head + head],
            rows_smem.at[pl.ds(head * shape.tile_size, shape.tile_size)],
            ready,
        )


def _write_out(shape: Shape, tile: Tile, rows_smem: Ref, out_ref: Ref, start: Array) -> None:
    def write(token: Array | int, count: int) -> None:
        @pl.loop(0, shape.heads)
        def copy_head(head: Array) -> None:
            plgpu.copy_smem_to_gmem(
                rows_smem.at[pl.ds(head * shape.tile_size + tile.lead + token, count)],
                out_ref.at[pl.ds(start + token, count), tile.first_head + head],
            )

    # The rest of a partial tile is a neighbour's, so its tokens leave one by one.
    pl.when(tile.size == shape.tile_size)(lambda: write(0, shape.tile_size))
    if shape.tile_size > 1:
        pl.loop(0, lax.rem(tile.size, shape.tile_size))(lambda token: write(token, 1))


def _mask(shape: Shape, tile: Tile, scores: Array, key: Array) -> Array:
    """Hide later keys and those behind the window. Most blocks hold neither, and skip the work."""
    position = tile.end - tile.size  # Of the first token.

    def masked() -> Array:
        row, column = (mosaic.iota(scores.shape, axis) for axis in (0, 1))
        distance = (position - tile.lead - key) + lax.rem(row, shape.tile_size) - column
        visible = distance >= 0
        if shape.window:
            visible &= distance < shape.window
        return jnp.where(visible, scores, -jnp.inf)

    on_edge = key + BLOCK > position + 1
    if shape.window:
        on_edge |= key < tile.end - shape.window
    return lax.cond(on_edge, masked, lambda: scores)


def _copy_rows(source: Ref, target: Ref) -> None:
    """Move between plain rows, which copies can address singly, and wgmma's swizzled tiles."""
    layout = plgpu.Layout.SMEM_GMEM_COPY(source.shape, source.dtype, 128)
    target[...] = plgpu.load(source, layout=layout, optimized=False)
    plgpu.commit_smem()


def _scores(q_smem: Ref, k_smem: Ref) -> Array:
    # Q must stay in shared memory. Given a register operand that outlives the loop, ptxas 13.0
    # reuses its registers for the softmax weights at head size 64, and the results are wrong.
    def multiply(acc: Ref) -> Array:
        plgpu.wgmma(acc, q_smem, k_smem.transpose((1, 0)))
        return acc[...]

    return pl.run_scoped(multiply, plgpu.ACC((TILE_ROWS, k_smem.shape[0]), jnp.float32))


def _accumulate(acc: Array, weights: Array, v_smem: Ref) -> Array:
    return pl.run_state(lambda ref: plgpu.wgmma(ref, weights, v_smem))(plgpu.ACC.init(acc))
