"""A tile of several tokens. Each query head of each token is one row of a wgmma: row r holds
token `r % tile_size` of head `r // tile_size`."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import mosaic
from pallas_kernels.mosaic import COLUMN, MATRIX, Ref, per_row, swizzled
from pallas_kernels.paged_attention.hopper.streams import Stream
from pallas_kernels.paged_attention.hopper.work import BLOCK, Shape, Tile
from pallas_kernels.paged_attention.tiles import NO_SCORE, TILE_ROWS, Tiles


def lanes(shape: Shape) -> int:
    """How many softmaxes run side by side."""
    return TILE_ROWS


def scratch(shape: Shape, q: Array) -> list[Any]:
    size = TILE_ROWS, q.shape[2]
    return [
        plgpu.SMEM(size, q.dtype, transforms=()),
        swizzled(size, q.dtype),
        plgpu.Barrier(num_arrivals=shape.heads),
    ]


def attend(
    shape: Shape,
    tile: Tile,
    keys: Stream,
    values: Stream,
    q_ref: Ref,
    out_ref: Ref,
    log_totals_ref: Ref,
    rows_smem: Ref,
    q_smem: Ref,
    q_ready: Ref,
) -> None:
    def take_block(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """One block of an online softmax, in base 2."""
        acc, top, total = carry
        key = tile.first_key + step * BLOCK
        with keys.take(step) as k_smem:
            # Q must stay in shared memory. Given a register operand that outlives the loop,
            # ptxas 13.0 reuses its registers at head size 64, and the results are wrong.
            scores = mosaic.product(q_smem, k_smem.transpose((1, 0)))
        scores = _mask(shape, tile, scores, key)

        new_top = jnp.maximum(top, scores.max(axis=1) * shape.scale)
        decay = jnp.exp2(top - new_top)
        weights = jnp.exp2(scores * shape.scale - per_row(new_top, scores))
        total = total * decay + weights.sum(axis=1)

        with values.take(step) as v_smem:
            acc = mosaic.add_product(
                acc * per_row(decay, acc), weights.astype(v_smem.dtype), v_smem
            )
        return acc, new_top, total

    _fetch_queries(shape, tile, q_ref, rows_smem, q_ready)
    keys.start(values)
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
    _write_out(shape, tile, rows_smem, out_ref)
    if shape.splits > 1:
        log_totals_ref[tile.number] = top + jnp.log2(total)


def by_token(
    shape: Shape, log_totals: Float[Array, "head_tiles tiles lanes"], tiles: Tiles, tokens: int
) -> Float[Array, "head_tiles tokens heads"]:
    token = jnp.arange(tokens)
    within = token[:, None] - tiles.start
    tile = jnp.argmax((within >= 0) & (within < tiles.count), axis=1)
    row = token - jnp.minimum(tiles.start, tokens - tiles.size)[tile]
    return log_totals[:, tile[:, None], jnp.arange(shape.heads) * tiles.size + row[:, None]]


def _fetch_queries(shape: Shape, tile: Tile, q_ref: Ref, rows_smem: Ref, ready: Ref) -> None:
    @pl.loop(0, shape.heads)
    def copy_head(head: Array) -> None:
        plgpu.copy_gmem_to_smem(
            q_ref.at[pl.ds(tile.start - tile.lead, shape.tile_size), tile.first_head + head],
            rows_smem.at[pl.ds(head * shape.tile_size, shape.tile_size)],
            ready,
        )


def _write_out(shape: Shape, tile: Tile, rows_smem: Ref, out_ref: Ref) -> None:
    def write(token: Array | int, count: int) -> None:
        @pl.loop(0, shape.heads)
        def copy_head(head: Array) -> None:
            plgpu.copy_smem_to_gmem(
                rows_smem.at[pl.ds(head * shape.tile_size + tile.lead + token, count)],
                out_ref.at[pl.ds(tile.start + token, count), tile.first_head + head],
            )

    # A partial tile is written token by token, since a whole one would overwrite its neighbour.
    pl.when(tile.tokens == shape.tile_size)(lambda: write(0, shape.tile_size))
    pl.loop(0, lax.rem(tile.tokens, shape.tile_size))(lambda token: write(token, 1))


def _mask(shape: Shape, tile: Tile, scores: Array, key: Array) -> Array:
    """Hide later keys and those behind the window. Most blocks hold neither, and skip the work."""
    position = tile.end - tile.tokens  # Of the first token.

    def masked() -> Array:
        row, column = (mosaic.iota(scores.shape, axis) for axis in (0, 1))
        distance = (position - tile.lead - key) + lax.rem(row, shape.tile_size) - column
        return jnp.where(shape.sees(distance), scores, -jnp.inf)

    on_edge = key + BLOCK > position + 1
    if shape.window:
        on_edge |= key < tile.end - shape.window
    return lax.cond(on_edge, masked, lambda: scores)


def _copy_rows(source: Ref, target: Ref) -> None:
    """Move between plain rows, which copies can address singly, and wgmma's swizzled tiles."""
    layout = plgpu.Layout.SMEM_GMEM_COPY(source.shape, source.dtype, 128)
    target[...] = plgpu.load(source, layout=layout, optimized=False)
    plgpu.commit_smem()
