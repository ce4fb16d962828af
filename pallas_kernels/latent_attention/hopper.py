"""Latent attention for sm_90, in Pallas (Mosaic GPU), after FlashMLA.

A thread block takes one tile and one split of its keys, and fills a multiprocessor's shared memory.
The tile's float32 results are too large for one warpgroup's registers, so two hold half of the
columns each. The *scorer* also computes the softmax, and hands its weights to the *fetcher*, which
also keeps the next block of cells on its way.

The same kernel decodes. Even with a third of its rows in use, a block's products take less time
than reading the block.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import mosaic
from pallas_kernels.latent_attention.tiling import (
    MAX_SPLITS,
    ROW_ALIGNMENT,
    aligned,
    heads_per_tile,
    most_leading_rows,
)
from pallas_kernels.mosaic import COLUMN, Ref, per_row, swizzled
from pallas_kernels.paged_attention.hopper.rows import Softmax, keep_columns
from pallas_kernels.paged_attention.hopper.streams import keep_rows
from pallas_kernels.paged_attention.hopper.work import Shape, Tile, cells, locate
from pallas_kernels.paged_attention.splits import count_splits, merge_any_splits
from pallas_kernels.paged_attention.tiles import TILE_ROWS, Tiles

_SCORER, _FETCHER = 0, 1  # A warpgroup's index is also that of its half.
_STAGES = 2
_LOG_ROWS = ROW_ALIGNMENT + TILE_ROWS


class Vectors(NamedTuple):
    """Queries or cells in shared memory, in the three pieces that tensor cores read."""

    low: Ref  # The first half of the latent's columns.
    high: Ref
    rope: Ref


class Barriers(NamedTuple):
    queries: Ref
    ready: Ref  # For each stage: its cells have arrived.
    weighed: Ref  # For each stage: the scorer has left its weights and decays.
    free: Ref  # For each stage: the scorer has finished with it.
    finished: Ref  # Both warpgroups have finished with all stages.


def latent_attention(
    q_latent: Array, q_rope: Array, cache: Array, tiles: Tiles, *, scale: float
) -> Array:
    (tokens, all_heads, rank), dtype = q_latent.shape, q_latent.dtype
    heads = heads_per_tile(all_heads)
    head_tiles = all_heads // heads
    shape = Shape(tiles.size, heads, all_heads, tiles.page_size, None, scale / math.log(2), False)
    # A thread block takes the room of two ordinary ones.
    splits = count_splits(tiles, 2 * head_tiles, None, shape.block, MAX_SPLITS)
    shape = replace(shape, splits=splits)

    def as_rows(q: Array) -> Array:
        rows = q.reshape(tokens * all_heads, -1)
        return jnp.pad(rows, ((0, max(aligned(len(rows)), _used_rows(shape)) - len(rows)), (0, 0)))

    results, log_totals = plgpu.kernel(
        partial(_kernel, shape),
        out_type=(
            jax.ShapeDtypeStruct((splits, tokens * all_heads, rank), dtype),
            jax.ShapeDtypeStruct((splits, head_tiles, tokens, _LOG_ROWS), jnp.float32),
        ),
        # Only CUDA's first grid dimension can exceed 65,535.
        grid=(len(tiles.seq) * splits * head_tiles,),
        grid_names=("block",),
        num_threads=2,
        thread_name="warpgroup",
        scratch_types=_scratch(shape, rank, q_rope.shape[2], dtype),
        compiler_params=mosaic.options(reduction_scratch_bytes=0),
        kernel_name="latent_attention",
    )(as_rows(q_latent), as_rows(q_rope), cache, tiles.page_table, tiles.table())
    logs = jax.vmap(lambda split: _by_token(shape, split, tiles))(log_totals)
    return merge_any_splits(results.reshape(splits, *q_latent.shape), logs)


def _scratch(shape: Shape, rank: int, rope_dim: int, dtype: Any) -> list[Any]:
    def vectors(*leading: int) -> Vectors:
        return Vectors(*(swizzled((*leading, n), dtype) for n in (rank // 2, rank // 2, rope_dim)))

    # A block's weights take the place of its rotated keys.
    assert (TILE_ROWS, shape.block) == (shape.block, rope_dim)
    results = [plgpu.SMEM((TILE_ROWS, rank // 2), dtype, transforms=())] * 2
    for_each_stage = partial(plgpu.Barrier, num_barriers=_STAGES)
    barriers = Barriers(
        queries=plgpu.Barrier(num_arrivals=3),
        ready=for_each_stage(num_arrivals=3 * shape.block // shape.piece),
        weighed=for_each_stage(),
        free=for_each_stage(),
        finished=plgpu.Barrier(num_arrivals=2),
    )
    factors = plgpu.SMEM((_STAGES + 1, TILE_ROWS), jnp.float32, transforms=())
    ring_then_results = plgpu.RefUnion(vectors(_STAGES, shape.block), results)
    return [vectors(TILE_ROWS), ring_then_results, factors, barriers]


def _kernel(
    shape: Shape,
    q_latent_ref: Ref,
    q_rope_ref: Ref,
    cache_ref: Ref,
    page_table_ref: Ref,
    tiles_ref: Ref,
    results_ref: Ref,
    log_totals_ref: Ref,
    queries: Vectors,
    ring_then_results: Ref,
    factors: Ref,
    barriers: Barriers,
) -> None:
    rest, head_tile = mosaic.divide(lax.axis_index("block"), shape.group // shape.heads)
    index, split = mosaic.divide(rest, shape.splits)
    tile = locate(shape, tiles_ref, index, head_tile, split)
    ring, results = ring_then_results
    work = Work(shape, tile, queries, ring, factors, barriers)
    warpgroup = lax.axis_index("warpgroup")

    @pl.when((tile.tokens > 0) & (warpgroup == _SCORER))
    def scorer() -> None:
        work.fetch_queries(q_latent_ref, q_rope_ref)
        averages, log_total = work.score()
        work.write_out(averages, queries.low, results[_SCORER], results_ref.at[split], _SCORER)
        if shape.splits > 1:  # Shifted, so that every tile's first row has the same place.
            rows = pl.ds(ROW_ALIGNMENT - work.leading_rows, TILE_ROWS)
            mosaic.store(log_totals_ref.at[split, head_tile, tile.start, rows], log_total)

    @pl.when((tile.tokens > 0) & (warpgroup == _FETCHER))
    def fetcher() -> None:
        averages = work.fetch_and_add(cache_ref, page_table_ref)
        work.write_out(averages, queries.high, results[_FETCHER], results_ref.at[split], _FETCHER)


@dataclass(frozen=True)
class Work:
    """One thread block's. Its rows begin at the multiple of 8 at or before the tile's first.
    Those outside the tile may hold anything, and are not stored."""

    shape: Shape
    tile: Tile
    queries: Vectors
    ring: Vectors  # With a block of cells in each stage.
    factors: Ref  # For the fetcher's rows: each stage's decay, and at the end the final division.
    barriers: Barriers

    @property
    def first_row(self) -> Array:
        return self.tile.start * self.shape.group + self.tile.head_tile * self.shape.heads

    @property
    def leading_rows(self) -> Array:
        return lax.rem(self.first_row, ROW_ALIGNMENT)

    def fetch_queries(self, q_latent_ref: Ref, q_rope_ref: Ref) -> None:
        count, width = _used_rows(self.shape), self.queries.low.shape[1]
        rows = pl.ds(pl.multiple_of(self.first_row - self.leading_rows, ROW_ALIGNMENT), count)
        halves = [q_latent_ref.at[rows, pl.ds(first, width)] for first in (0, width)]
        for source, target in zip([*halves, q_rope_ref.at[rows]], self.queries, strict=True):
            plgpu.copy_gmem_to_smem(source, target.at[pl.ds(0, count)], self.barriers.queries)

    def score(self) -> tuple[Array, Array]:
        """The low half of the averages, and the log of the softmax's denominator, in base 2."""
        shape, tile, barriers = self.shape, self.tile, self.barriers

        def take_block(step: Array, before: Softmax) -> Softmax:
            stage, key = lax.rem(step, _STAGES), tile.first_key + step * shape.block
            block = Vectors(*(ref.at[stage] for ref in self.ring))
            plgpu.barrier_wait(barriers.ready.at[stage])

            @pl.when(key + shape.block > tile.end)
            def clean() -> None:
                """Cells past the end may hold NaN, and a zero weight would not hide it."""
                for half in (block.low, block.high):
                    keep_rows(half, lambda row: row < tile.end - key)

            softmax, weights = before.weigh(self._masked(self._scores(block), key), shape.scale)
            weights = weights.astype(block.rope.dtype)
            block.rope[...] = weights
            mosaic.store(self.factors.at[stage], jnp.exp2(before.top - softmax.top))
            plgpu.commit_smem()
            plgpu.barrier_arrive(barriers.weighed.at[stage])
            softmax = softmax.add_values(weights, block.low)
            plgpu.barrier_arrive(barriers.free.at[stage])
            return softmax

        plgpu.barrier_wait(barriers.queries)
        softmax = lax.fori_loop(0, tile.steps, take_block, Softmax.empty(self.ring.low.shape[2]))
        mosaic.store(self.factors.at[_STAGES], 1 / jnp.maximum(softmax.total, 1e-30))
        self._meet()
        return softmax.finish()

    def fetch_and_add(self, cache_ref: Ref, page_table_ref: Ref) -> Array:
        """The high half of the averages."""
        barriers, fetch = self.barriers, partial(self._fetch, cache_ref, page_table_ref)

        def times_factor(acc: Array, index: Array | int) -> Array:
            factor = plgpu.load(self.factors.at[index], layout=COLUMN, optimized=False)
            return acc * per_row(factor, acc)

        def take_block(step: Array, acc: Array) -> Array:
            stage = lax.rem(step, _STAGES)
            plgpu.barrier_wait(barriers.ready.at[stage])
            plgpu.barrier_wait(barriers.weighed.at[stage])
            weights, values = self.ring.rope.at[stage], self.ring.high.at[stage]
            acc = mosaic.add_product(times_factor(acc, stage), weights, values)
            plgpu.barrier_wait(barriers.free.at[stage])
            fetch(step + _STAGES)
            return acc

        pl.loop(0, _STAGES)(fetch)
        empty = Softmax.empty(self.ring.high.shape[2]).acc
        acc = lax.fori_loop(0, self.tile.steps, take_block, empty)
        self._meet()
        return times_factor(acc, _STAGES)

    def write_out(self, averages: Array, tiled: Ref, plain: Ref, out_ref: Ref, half: int) -> None:
        """Only from `plain` can a copy start at any row. Stores to it straight from the
        accumulators would all meet in a few banks, so they go through `tiled`."""
        heads, width = self.shape.heads, tiled.shape[1]
        tiled[...] = averages.astype(tiled.dtype)
        layout = plgpu.Layout.SMEM_GMEM_COPY(tiled.shape, tiled.dtype, 128)
        plain[...] = plgpu.load(tiled, layout=layout, optimized=False)
        plgpu.commit_smem()

        @pl.loop(0, self.tile.tokens)
        def write(token: Array) -> None:
            source = plain.at[pl.ds(self.leading_rows + token * heads, heads)]
            rows, columns = pl.ds(self.first_row + token * heads, heads), pl.ds(half * width, width)
            plgpu.copy_smem_to_gmem(source, out_ref.at[rows, columns])

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _fetch(self, cache_ref: Ref, page_table_ref: Ref, step: Array) -> None:
        shape, tile = self.shape, self.tile

        @pl.when(step < tile.steps)
        def copy_block() -> None:
            stage, width = lax.rem(step, _STAGES), self.ring.low.shape[2]
            starts = cells(shape, tile, page_table_ref, tile.first_key + step * shape.block)
            for index, cell in enumerate(starts):
                for part, ring in enumerate(self.ring):
                    columns = pl.ds(part * width, ring.shape[2])
                    plgpu.copy_gmem_to_smem(
                        cache_ref.at[pl.ds(cell, shape.piece), 0, columns],
                        ring.at[stage, pl.ds(index * shape.piece, shape.piece)],
                        self.barriers.ready.at[stage],
                    )

    def _scores(self, block: Vectors) -> Array:
        def multiply(acc: Ref) -> Array:
            for q, k in zip(self.queries, block, strict=True):
                plgpu.wgmma(acc, mosaic.unhoisted(q), k.transpose((1, 0)))
            return acc[...]

        return pl.run_scoped(multiply, plgpu.ACC((TILE_ROWS, self.shape.block), jnp.float32))

    def _masked(self, scores: Array, key: Array) -> Array:
        """Hide later keys. Most blocks hold none, and skip the work."""
        shape, position = self.shape, self.tile.position

        def masked() -> Array:
            row = plgpu.broadcasted_iota(jnp.int32, (TILE_ROWS,), 0, layout=COLUMN)
            token = lax.div(row - self.leading_rows, shape.heads)
            return keep_columns(scores, None, token + (position - key))

        return lax.cond(key + shape.block > position + 1, masked, lambda: scores)

    def _meet(self) -> None:
        plgpu.barrier_arrive(self.barriers.finished)
        plgpu.barrier_wait(self.barriers.finished)


def _used_rows(shape: Shape) -> int:
    return aligned(most_leading_rows(shape.heads) + shape.tile_size * shape.heads)


def _by_token(
    shape: Shape, log_totals: Float[Array, "head_tiles tokens rows"], tiles: Tiles
) -> Float[Array, "tokens heads 1"]:
    """The kernel has put each tile's rows at the place of its first token."""
    rows = log_totals[..., ROW_ALIGNMENT : ROW_ALIGNMENT + tiles.size * shape.heads]
    if tiles.size == 1:
        return rows.swapaxes(0, 1).reshape(-1, shape.group, 1)
    token = jnp.arange(rows.shape[1])
    start = jnp.where(tiles.start <= token[:, None], tiles.start, 0).max(axis=1)
    return rows.reshape(len(token), tiles.size, shape.group, 1)[start, token - start]
