"""The shared tiles. Most steps have none, so a small grid loops over those that there are."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import mosaic
from pallas_kernels.mosaic import COLUMN, Ref
from pallas_kernels.paged_attention.hopper import columns, rows
from pallas_kernels.paged_attention.hopper.parts import Parts
from pallas_kernels.paged_attention.hopper.prefill import take_keys
from pallas_kernels.paged_attention.hopper.streams import Pages, Staging, Stream
from pallas_kernels.paged_attention.hopper.work import Shape, Tile, locate, own_heads
from pallas_kernels.paged_attention.shared import SharedTiles
from pallas_kernels.paged_attention.tiles import TILE_ROWS


def attend_shared(shape: Shape, q: Array, pages: Pages, shared: SharedTiles) -> Parts:
    prefixes, head_tiles = shared.prefixes, q.shape[1] // shape.heads
    tiles, size = prefixes.token.shape
    shape = replace(shape, tile_size=size)
    # With one tile more, a merge can read a whole tile's rows from any place.
    height = (tiles + 1) * TILE_ROWS
    num_items = jnp.sum(prefixes.end_key > 0, keepdims=True) * head_tiles
    values, log_totals = plgpu.kernel(
        partial(_kernel, shape),
        out_type=(
            jax.ShapeDtypeStruct((head_tiles, height, q.shape[2]), q.dtype),
            jax.ShapeDtypeStruct((head_tiles, height), jnp.float32),
        ),
        grid=(min(tiles * head_tiles, 2 * mosaic.multiprocessors()),),
        grid_names=("block",),
        scratch_types=[Staging.declare(shape, q, pages), _scratch(shape, q)],
        compiler_params=mosaic.options(),
        kernel_name="shared_attention",
    )(q, pages, num_items, shared.table(), prefixes.token, shared.position)
    return Parts(values, log_totals, prefixes.places, size)


def _scratch(shape: Shape, q: Array) -> Any:
    if shape.wide:
        return columns.Scratch.declare(shape, q)
    ready = plgpu.Barrier(num_arrivals=shape.tile_size)
    return [rows.plain_rows(shape, q), rows.tiled_rows(q), ready]


def _kernel(
    shape: Shape,
    q_ref: Ref,
    pages: Pages,
    num_items_ref: Ref,
    tiles_ref: Ref,
    token_ref: Ref,
    position_ref: Ref,
    values_ref: Ref,
    log_totals_ref: Ref,
    staging: Staging,
    scratch: Any,
) -> None:
    @pl.loop(lax.axis_index("block"), num_items_ref[0], step=lax.axis_size("block"))
    def attend(item: Array) -> None:
        tile = locate(shape, tiles_ref, *mosaic.divide(item, len(values_ref)))
        keys, values = staging.streams(shape, tile, pages)
        keys.start(values)

        def gather(fetch: Callable[[Array, Ref], None]) -> None:
            @pl.loop(0, shape.tile_size)
            def copy(index: Array) -> None:
                fetch(index, q_ref.at[token_ref[tile.number, index], own_heads(shape, tile)])

        method = _attend_in_columns if shape.wide else _attend_in_rows
        method(keys, values, gather, position_ref, values_ref, log_totals_ref, scratch)


def _attend_in_rows(
    keys: Stream,
    values: Stream,
    gather: Callable[..., None],
    position_ref: Ref,
    values_ref: Ref,
    log_totals_ref: Ref,
    scratch: list[Ref],
) -> None:
    shape, tile, (plain, q_smem, q_ready) = keys.shape, keys.tile, scratch
    gather(lambda index, source: plgpu.copy_gmem_to_smem(source, plain.at[index], q_ready))
    position = None
    if shape.window:
        position = _positions(shape, position_ref.at[tile.number], rows.token_of_row(shape))
    plgpu.barrier_wait(q_ready)
    rows.to_tiled(plain, q_smem)
    mask, empty = partial(_mask, shape, tile, position), rows.Softmax.empty(q_smem.shape[1])
    attended, log_total = take_keys(keys, values, q_smem, mask, empty).finish()
    own = tile.head_tile, pl.ds(tile.number * TILE_ROWS, TILE_ROWS)
    mosaic.store(values_ref.at[own], attended)
    mosaic.store(log_totals_ref.at[own], log_total)


def _attend_in_columns(
    keys: Stream,
    values: Stream,
    gather: Callable[..., None],
    position_ref: Ref,
    values_ref: Ref,
    log_totals_ref: Ref,
    scratch: columns.Scratch,
) -> None:
    shape, tile = keys.shape, keys.tile
    gather(partial(scratch.fetch, shape))
    if shape.window:
        position = _positions(shape, position_ref.at[tile.number], columns.token_of_column(shape))

    def sees(key: Array) -> Array:
        if not shape.window:
            return key < tile.end
        return (key < tile.end) & shape.sees(mosaic.per_column(position, key) - key)

    scratch.take_queries()
    empty = columns.Softmax.empty(shape, values_ref.shape[2])
    softmax = columns.take_keys(keys, values, scratch, sees, empty)
    own = tile.head_tile, pl.ds(tile.number * TILE_ROWS, columns.count(shape))
    mosaic.store_transposed(values_ref.at[own], softmax.finish())
    mosaic.store(log_totals_ref.at[own], softmax.log_total)


def _positions(shape: Shape, position_ref: Ref, token: Array) -> Array:
    """Of each query, given its token's index in the tile."""

    def fill(index: Array, position: Array) -> Array:
        return position + (token == index).astype(jnp.int32) * position_ref[index]

    return lax.fori_loop(0, shape.tile_size, fill, 0 * token)


def _mask(shape: Shape, tile: Tile, position: Array | None, scores: Array, first: Array) -> Array:
    """All shared keys lie before all tokens. So only the range's end and the window hide any."""

    def masked() -> Array:
        last = plgpu.layout_cast(jnp.full(TILE_ROWS, tile.end - 1 - first), COLUMN)
        after = position - first - shape.window if position is not None and shape.window else None
        return rows.keep_columns(scores, after, last)

    if shape.window:
        return masked()
    return lax.cond(first + shape.block > tile.end, masked, lambda: scores)
