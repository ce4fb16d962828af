"""A tile of several tokens, for one warpgroup."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref
from pallas_kernels.paged_attention.hopper import rows
from pallas_kernels.paged_attention.hopper.parts import Parts
from pallas_kernels.paged_attention.hopper.rows import Softmax
from pallas_kernels.paged_attention.hopper.streams import Stream
from pallas_kernels.paged_attention.hopper.work import Shape, Tile
from pallas_kernels.paged_attention.tiles import TILE_ROWS, Tiles


def lanes(shape: Shape) -> int:
    """How many softmaxes run side by side."""
    return TILE_ROWS


def scratch(shape: Shape, q: Array) -> list[Any]:
    return [rows.plain_rows(shape, q), rows.tiled_rows(q), plgpu.Barrier()]


def attend(
    shape: Shape,
    tile: Tile,
    keys: Stream,
    values: Stream,
    q_ref: Ref,
    parts: Parts | None,
    sinks_ref: Ref | None,
    out_ref: Ref,
    log_totals_ref: Ref,
    scratch: list[Ref],
) -> None:
    plain, q_smem, q_ready = scratch
    rows.fetch_queries(shape, tile, q_ref, plain, q_ready)
    keys.start(values)
    softmax = Softmax.start(shape, tile, parts, q_ref.shape[2], sinks_ref)
    plgpu.barrier_wait(q_ready)
    rows.to_tiled(plain, q_smem)
    softmax = take_keys(keys, values, q_smem, partial(rows.mask, shape, tile), softmax)
    attended, log_total = softmax.finish()
    rows.write_out(shape, tile, attended, q_smem, plain, out_ref)
    if shape.splits > 1:
        log_totals_ref[tile.number] = log_total


def take_keys(
    keys: Stream, values: Stream, q_smem: Ref, mask: Callable[..., Array], softmax: Softmax
) -> Softmax:
    """The streams have started. `mask` takes a block's scores and its first key."""
    shape, tile = keys.shape, keys.tile

    def take_block(step: Array, softmax: Softmax) -> Softmax:
        with keys.take(step) as k_smem:
            scores = mosaic.product(q_smem, k_smem.transpose((1, 0)))
        scores = mask(scores, tile.first_key + step * shape.block)
        softmax, weights = softmax.weigh(scores, shape.scale)
        with values.take(step) as v_smem:
            return softmax.add_values(weights, v_smem)

    return lax.fori_loop(0, tile.steps, take_block, softmax)


def by_token(
    shape: Shape, log_totals: Float[Array, "head_tiles tiles lanes"], tiles: Tiles, tokens: int
) -> Float[Array, "head_tiles tokens heads"]:
    token = jnp.arange(tokens)
    within = token[:, None] - tiles.start
    tile = jnp.argmax((within >= 0) & (within < tiles.count), axis=1)
    first_row = (token - tiles.start[tile]) * shape.heads
    return log_totals[:, tile[:, None], first_row[:, None] + jnp.arange(shape.heads)]
