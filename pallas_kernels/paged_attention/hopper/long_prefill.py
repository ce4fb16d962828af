"""Double tiles, for large steps, where reading K and V from L2 is what limits `prefill`.

Two warpgroups take half of a tile each, and a third fetches what they read. The two take turns at
the tensor cores, so that one's softmax runs during the other's products. A thread block fills its
multiprocessor and loops over tiles, and the fetching runs ahead into the next one.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref, swizzled
from pallas_kernels.paged_attention.hopper import rows
from pallas_kernels.paged_attention.hopper.parts import Parts
from pallas_kernels.paged_attention.hopper.rows import Softmax
from pallas_kernels.paged_attention.hopper.streams import Pages, keep_rows
from pallas_kernels.paged_attention.hopper.work import Shape, Tile, cells, key_vector, locate
from pallas_kernels.paged_attention.tiles import TILE_ROWS, Tiles

_HALVES, _STAGES, _BLOCK = 2, 2, 128


class Ring(NamedTuple):
    """Buffers in shared memory that the fetching warpgroup fills for the other two."""

    buffers: Ref
    ready: Ref
    free: Ref


class Scratch(NamedTuple):
    queries: Ring  # With a buffer for each half.
    keys: Ring  # With one for each stage.
    values: Ring
    tiled: Ref
    results: Ref
    turn: Ref  # The two halves meet here when they swap the tensor cores.


class Progress(NamedTuple):
    """What a thread block has done before the present tile."""

    tiles: Array
    steps: Array


def attend(
    shape: Shape, q: Array, pages: Pages, tiles: Tiles, parts: Parts | None, sinks: Array | None
) -> Array:
    assert not (shape.window or shape.quantized)
    shape = replace(shape, tile_size=pl.cdiv(tiles.size, _HALVES), block=_BLOCK)
    plain = rows.plain_rows(shape, q, _HALVES)
    blocks = Ring(
        swizzled((_STAGES, _BLOCK, q.shape[2]), q.dtype),
        plgpu.Barrier(num_arrivals=_BLOCK // shape.piece, num_barriers=_STAGES),
        plgpu.Barrier(num_arrivals=_HALVES, num_barriers=_STAGES),
    )
    queries = Ring(plain, *[plgpu.Barrier(num_barriers=_HALVES)] * 2)
    turn = plgpu.Barrier(num_arrivals=_HALVES)
    return plgpu.kernel(
        partial(_kernel, shape),
        out_type=jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid=(mosaic.multiprocessors(),),
        grid_names=("block",),
        num_threads=_HALVES + 1,
        thread_name="warpgroup",
        scratch_types=[Scratch(queries, blocks, blocks, rows.tiled_rows(q, _HALVES), plain, turn)],
        compiler_params=replace(mosaic.options(), reduction_scratch_bytes=0),
        kernel_name="long_prefill",
    )(q, pages, jnp.sum(tiles.count > 0, keepdims=True), tiles.table(), parts, sinks)


def _kernel(
    shape: Shape,
    q_ref: Ref,
    pages: Pages,
    num_tiles_ref: Ref,
    tiles_ref: Ref,
    parts: Parts | None,
    sinks_ref: Ref | None,
    out_ref: Ref,
    scratch: Scratch,
) -> None:
    warpgroup, block, grid = *map(lax.axis_index, ("warpgroup", "block")), lax.axis_size("block")
    num_tiles = num_tiles_ref[0]
    num_items = num_tiles * (q_ref.shape[1] // shape.heads)

    def for_each_tile(body: Callable[[Tile, Progress], None]) -> Progress:
        def take_tile(index: Array, steps: Array) -> Array:
            # One head after another, so that the keys in use fit in L2.
            head_tile, number = mosaic.divide(block + index * grid, num_tiles)
            tile = locate(shape, tiles_ref, number, head_tile)
            body(tile, Progress(index, steps))
            return steps + tile.steps

        count = lax.div(num_items - block + grid - 1, grid)
        return Progress(count, lax.fori_loop(0, count, take_tile, 0))

    @pl.when(warpgroup < _HALVES)
    def compute() -> None:
        plgpu.set_max_registers(232, action="increase")
        for_each_tile(partial(_compute, shape, warpgroup, parts, sinks_ref, out_ref, scratch))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    @pl.when(warpgroup == _HALVES)
    def fetch() -> None:
        plgpu.set_max_registers(40, action="decrease")
        done = for_each_tile(partial(_fetch, shape, q_ref, pages, scratch))
        # No barrier may be left with arrivals that nobody has waited for.
        for ring, used in zip(
            scratch, (_HALVES * done.tiles, done.steps, done.steps), strict=False
        ):
            for index in range(ring.buffers.shape[0]):
                pl.when(index < used)(partial(plgpu.barrier_wait, ring.free.at[index]))


def _half_of(shape: Shape, tile: Tile, half: Array | int) -> Tile:
    """A sequence with shared parts has few tokens, so they are all in the first half."""
    skipped = half * shape.tile_size
    return tile._replace(
        start=tile.start + skipped,
        tokens=jnp.clip(tile.tokens - skipped, 0, shape.tile_size),
        position=tile.position + skipped,
        num_parts=tile.num_parts * (1 - half),
    )


def _first_key(tile: Tile, step: Array | int) -> Array:
    """The last block comes first, so that it can be cleaned before the loop."""
    return tile.first_key + (tile.steps - 1 - step) * _BLOCK


def _fetch(
    shape: Shape, q_ref: Ref, pages: Pages, scratch: Scratch, tile: Tile, done: Progress
) -> None:
    for half in range(_HALVES):
        plain, ready, free = (ref.at[half] for ref in scratch.queries)
        pl.when(done.tiles > 0)(partial(plgpu.barrier_wait, free))
        rows.fetch_queries(shape, _half_of(shape, tile, half), q_ref, plain, ready)

    @pl.loop(0, tile.steps)
    def fetch_block(step: Array) -> None:
        stage = lax.rem(done.steps + step, _STAGES)
        starts = cells(shape, tile, pages.table, _first_key(tile, step))
        for is_values, ring in enumerate((scratch.keys, scratch.values)):
            block, ready, free = (ref.at[stage] for ref in ring)
            vector = key_vector(shape, tile) + is_values
            pl.when(done.steps + step >= _STAGES)(partial(plgpu.barrier_wait, free))
            for index, cell in enumerate(starts):
                source = pages.pool.at[pl.ds(cell, shape.piece), vector]
                target = block.at[pl.ds(index * shape.piece, shape.piece)]
                plgpu.copy_gmem_to_smem(source, target, ready)


def _compute(
    shape: Shape,
    half: Array,
    parts: Parts | None,
    sinks_ref: Ref | None,
    out_ref: Ref,
    scratch: Scratch,
    whole: Tile,
    done: Progress,
) -> None:
    queries, keys, values, tiled, results, turn = scratch
    tile, q_smem = _half_of(shape, whole, half), tiled.at[half]

    def meet() -> None:
        plgpu.barrier_arrive(turn)
        plgpu.barrier_wait(turn)

    def take_block(step: Array, softmax: Softmax) -> Softmax:
        stage = lax.rem(done.steps + step, _STAGES)

        def multiply(acc: Ref) -> Array:
            plgpu.wgmma(acc, q_smem, keys.buffers.at[stage].transpose((1, 0)))
            meet()
            return acc[...]

        plgpu.barrier_wait(keys.ready.at[stage])
        scores = pl.run_scoped(multiply, plgpu.ACC((TILE_ROWS, _BLOCK), jnp.float32))
        plgpu.barrier_arrive(keys.free.at[stage])
        scores = rows.mask(shape, tile, scores, _first_key(tile, step))
        softmax, weights = softmax.weigh(scores, shape.scale)
        # The softmax must be over before the turn is given up.
        softmax, weights = lax.optimization_barrier((softmax, weights.astype(q_smem.dtype)))
        plgpu.barrier_arrive(turn)
        pl.when(step > 0)(lambda: plgpu.barrier_wait(values.ready.at[stage]))
        plgpu.barrier_wait(turn)
        softmax = softmax.add_values(weights, values.buffers.at[stage])
        plgpu.barrier_arrive(values.free.at[stage])
        return softmax

    softmax = Softmax.start(shape, tile, parts, q_smem.shape[1], sinks_ref)
    plgpu.barrier_wait(queries.ready.at[half])
    rows.to_tiled(queries.buffers.at[half], q_smem)
    plgpu.barrier_arrive(queries.free.at[half])

    @pl.when(tile.steps > 0)
    def clean() -> None:
        """Cells past the sequence's end may hold NaN, and a zero weight would not hide it."""
        stage, size = lax.rem(done.steps, _STAGES), _BLOCK // _HALVES
        live = tile.end - _first_key(tile, 0) - half * size
        own = values.buffers.at[stage, pl.ds(half * size, size)]
        plgpu.barrier_wait(values.ready.at[stage])
        pl.when(live < size)(lambda: keep_rows(own, lambda row: row < live))
        meet()

    pl.when(half == 1)(meet)  # The second half runs one turn behind.
    softmax = lax.fori_loop(0, tile.steps, take_block, softmax)
    pl.when(half == 0)(meet)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    rows.write_out(shape, tile, softmax.finish()[0], q_smem, results.at[half], out_ref)
