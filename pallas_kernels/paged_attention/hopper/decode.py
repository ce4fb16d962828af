"""A tile whose queries are the columns of the products: one token, a few drafts, or wide heads."""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref, per_column
from pallas_kernels.paged_attention.hopper import columns, prefill
from pallas_kernels.paged_attention.hopper.columns import Scratch, Softmax
from pallas_kernels.paged_attention.hopper.parts import Parts
from pallas_kernels.paged_attention.hopper.streams import Stream
from pallas_kernels.paged_attention.hopper.work import Shape, Tile, own_heads
from pallas_kernels.paged_attention.tiles import Tiles

lanes, scratch = columns.count, Scratch.declare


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
    scratch: Scratch,
) -> None:
    heads, is_single = own_heads(shape, tile), shape.tile_size == 1

    def sees(key: Array) -> Array:
        if is_single:
            return shape.sees(tile.end - 1 - key)
        return shape.sees(per_column(columns.token_of_column(shape), key) + tile.position - key)

    if is_single:
        scratch.fetch(shape, 0, q_ref.at[tile.start, heads])
    else:

        @pl.loop(0, shape.tile_size)
        def fetch(token: Array) -> None:
            source = tile.start + jnp.minimum(token, tile.tokens - 1)  # Spares repeat the last.
            scratch.fetch(shape, token, q_ref.at[source, heads])

    keys.start(values)
    # While the first keys are on their way.
    softmax = Softmax.start(shape, tile, parts, q_ref.shape[2], sinks_ref)
    scratch.take_queries()
    softmax = columns.take_keys(keys, values, scratch, sees, softmax)

    scratch.put_results(softmax.finish())
    if is_single:
        scratch.write(shape, 0, out_ref.at[tile.start, heads])
    else:
        pl.loop(0, tile.tokens)(
            lambda i: scratch.write(shape, i, out_ref.at[tile.start + i, heads])
        )
    if shape.splits > 1:
        mosaic.store(log_totals_ref.at[tile.start if is_single else tile.number], softmax.log_total)


def by_token(
    shape: Shape, log_totals: Float[Array, "head_tiles tiles lanes"], tiles: Tiles, tokens: int
) -> Float[Array, "head_tiles tokens heads"]:
    if shape.tile_size > 1:
        return prefill.by_token(shape, log_totals, tiles, tokens)
    # There is a tile for each token, and the kernel has put each at its token's place.
    return log_totals[:, :tokens, : shape.heads]
