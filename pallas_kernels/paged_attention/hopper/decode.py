"""A tile of one token. Its few query heads would leave most of a wgmma's 64 rows empty, so the
products are transposed: keys form the rows, and heads the columns, which come in eights."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import mosaic
from pallas_kernels.mosaic import MATRIX, ROW, Ref, per_column, swizzled
from pallas_kernels.paged_attention.hopper.parts import Parts
from pallas_kernels.paged_attention.hopper.streams import Stream
from pallas_kernels.paged_attention.hopper.work import Shape, Tile, own_heads
from pallas_kernels.paged_attention.tiles import NO_SCORE, Tiles


def lanes(shape: Shape) -> int:
    """How many softmaxes run side by side. Those past the last head are never read."""
    return pl.cdiv(shape.heads, 8) * 8


def scratch(shape: Shape, q: Array) -> list[Any]:
    size = lanes(shape), q.shape[2]
    return [
        plgpu.SMEM(size, q.dtype, transforms=()),
        swizzled(size, q.dtype),
        swizzled((lanes(shape), shape.block), q.dtype),
        plgpu.Barrier(),
    ]


def attend(
    shape: Shape,
    tile: Tile,
    keys: Stream,
    values: Stream,
    q_ref: Ref,
    parts: Parts | None,
    out_ref: Ref,
    log_totals_ref: Ref,
    scratch: list[Ref],
) -> None:
    rows_smem, q_smem, weights_smem, q_ready = scratch
    columns, head_dim = q_smem.shape
    vectors = tile.start, own_heads(shape, tile)
    own_rows = rows_smem.at[pl.ds(0, shape.heads)]

    def take_block(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """One block of an online softmax, in base 2."""
        acc, top, totals = carry
        with keys.take(step) as k_smem:
            scores = mosaic.product(k_smem, q_smem.transpose((1, 0)))
        key = tile.first_key + step * shape.block + mosaic.iota(scores.shape, 0)
        visible = shape.sees(tile.end - 1 - key)
        scores = jnp.where(visible, scores * shape.scale, -jnp.inf)

        new_top = jnp.maximum(top, scores.max(axis=0))
        decay = jnp.exp2(top - new_top)
        weights = jnp.exp2(scores - per_column(new_top, scores))
        totals = totals * per_column(decay, totals) + weights
        mosaic.store_transposed(weights_smem, weights)
        plgpu.commit_smem()

        with values.take(step) as v_smem:
            operands = v_smem.transpose((1, 0)), weights_smem.transpose((1, 0))
            acc = mosaic.add_product(acc * per_column(decay, acc), *operands)
        return acc, new_top, totals

    plgpu.copy_gmem_to_smem(q_ref.at[vectors], own_rows, q_ready)
    keys.start(values)
    acc, top, total = (
        plgpu.layout_cast(jnp.zeros((head_dim, columns), jnp.float32), MATRIX),
        plgpu.layout_cast(jnp.full(columns, NO_SCORE, jnp.float32), ROW),
        plgpu.layout_cast(jnp.zeros(columns, jnp.float32), ROW),
    )
    if parts is not None:  # While the first keys are on their way.
        add = partial(_add_part, shape, tile, parts)
        acc, top, total = parts.fold(shape, tile, add, (acc, top, total))
    plgpu.barrier_wait(q_ready)
    layout = mosaic.rows_in_warps(columns, lanes=8, run=8)
    mosaic.store(q_smem, plgpu.load(rows_smem, layout=layout, optimized=False))
    plgpu.commit_smem()
    # Summed over the rows only at the end, since that takes all four warps.
    totals = lax.broadcast_in_dim(total * (1 / shape.block), (shape.block, columns), [1])
    totals = plgpu.layout_cast(totals, MATRIX)
    acc, top, totals = lax.fori_loop(0, tile.steps, take_block, (acc, top, totals))

    total = jnp.maximum(totals.sum(axis=0), 1e-30)
    mosaic.store_transposed(rows_smem, acc * per_column(1 / total, acc))
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(own_rows, out_ref.at[vectors])
    if shape.splits > 1:
        mosaic.store(log_totals_ref.at[tile.start], top + jnp.log2(total))


def _add_part(
    shape: Shape, tile: Tile, parts: Parts, state: tuple[Array, Array, Array], first_row: Array
) -> tuple[Array, Array, Array]:
    acc, top, total = state
    rows = parts.values.at[tile.head_tile, pl.ds(first_row, len(top))].transpose((1, 0))
    turned = plgpu.load(rows, layout=plgpu.Layout.WGMMA_TRANSPOSED, optimized=False)
    values = plgpu.layout_cast(turned, MATRIX).astype(jnp.float32)
    # One by one, since a vector would be read in pairs, and `first_row` may be odd.
    head, log_total = plgpu.broadcasted_iota(jnp.int32, top.shape, 0, layout=ROW), top
    for index in range(shape.heads):
        own = parts.log_totals[tile.head_tile, first_row + index]
        log_total = jnp.where(head == index, own, log_total)

    new_top = jnp.maximum(top, log_total)
    decay, weight = jnp.exp2(top - new_top), jnp.exp2(log_total - new_top)
    acc = acc * per_column(decay, acc) + values * per_column(weight, acc)
    return acc, new_top, total * decay + weight


def by_token(
    shape: Shape, log_totals: Float[Array, "head_tiles tiles lanes"], tiles: Tiles, tokens: int
) -> Float[Array, "head_tiles tokens heads"]:
    """There is a tile for each token, and the kernel has put each at its token's place."""
    return log_totals[:, :tokens, : shape.heads]
