"""Brings K and V from their pages into shared memory, one block of keys at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import mosaic
from pallas_kernels.mosaic import COLUMN, MATRIX, Ref, per_row, swizzled
from pallas_kernels.paged_attention.cache import Cache, QuantizedCache
from pallas_kernels.paged_attention.hopper.work import RUN, Shape, Tile, cells, key_vector


class Pages(NamedTuple):
    """The cache, and the page table that leads into it."""

    pool: Ref
    # A quantized cache's scales and zeros, in runs and for all heads: one's are too narrow to copy.
    ranges: Ref
    table: Ref

    @classmethod
    def of(cls, cache: Cache, page_table: Array) -> Self:
        if not isinstance(cache, QuantizedCache):
            return cls(cache, None, page_table)
        ranges = cache.ranges.reshape(len(cache.codes) // RUN, -1, 4 * RUN)
        return cls(cache.codes, ranges, page_table)


class Ring(NamedTuple):
    """A ring buffer in shared memory, with a stage for each block of keys in flight."""

    blocks: Ref
    ready: Ref
    ranges: Ref


class Staging(NamedTuple):
    """The shared memory of a tile's two streams."""

    keys: Ring
    values: Ring
    floats: Ref  # Where a quantized block is decoded. Keys and values take turns in it.

    @classmethod
    def declare(cls, shape: Shape, q: Array, pages: Pages) -> Self:
        stages, block, (pool, ranges, _) = shape.stages, shape.block, pages
        copies = block // shape.piece * (1 + shape.quantized)
        ring = Ring(
            swizzled((stages, block, pool.shape[2]), pool.dtype),
            plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
            None
            if ranges is None
            else plgpu.SMEM((stages, block // RUN, *ranges.shape[1:]), ranges.dtype),
        )
        return cls(ring, ring, swizzled((block, q.shape[2]), q.dtype) if shape.quantized else None)

    def streams(self, shape: Shape, tile: Tile, pages: Pages) -> tuple["Stream", "Stream"]:
        stream = partial(Stream, shape, tile, pages, self.floats)
        return stream(self.keys, is_values=False), stream(self.values, is_values=True)


@dataclass(frozen=True)
class Stream:
    """One head's keys, or its values."""

    shape: Shape
    tile: Tile
    pages: Pages
    floats_smem: Ref
    ring: Ring
    is_values: bool

    @property
    def _vector(self) -> Array:
        return key_vector(self.shape, self.tile) + int(self.is_values)

    def start(self, twin: "Stream") -> None:
        """Fill both rings, in the order in which they are read."""

        @pl.loop(0, self.shape.stages)
        def fill(step: Array) -> None:
            self.fetch(step)
            twin.fetch(step)

    def fetch(self, step: Array) -> None:
        shape, tile, pages, (blocks, ready, ranges) = self.shape, self.tile, self.pages, self.ring

        @pl.when(step < tile.steps)
        def copy_block() -> None:
            stage, runs = lax.rem(step, shape.stages), shape.piece // RUN
            copy = partial(plgpu.copy_gmem_to_smem, barrier=ready.at[stage])
            starts = cells(shape, tile, pages.table, tile.first_key + step * shape.block)
            for index, cell in enumerate(starts):
                source, rows = pl.ds(cell, shape.piece), pl.ds(index * shape.piece, shape.piece)
                copy(pages.pool.at[source, self._vector], blocks.at[stage, rows])
                if shape.quantized:
                    source, rows = pl.ds(lax.div(cell, RUN), runs), pl.ds(index * runs, runs)
                    copy(pages.ranges.at[source], ranges.at[stage, rows])

    @contextmanager
    def take(self, step: Array) -> Iterator[Ref]:
        """A block as floats. Its buffer is refilled as soon as it is free.

        Cells past the sequence's end or behind its window may hold NaN, and a zero weight would
        not hide it. So values are zero there.
        """
        shape, tile, (blocks, ready, ranges) = self.shape, self.tile, self.ring
        stage, key = lax.rem(step, shape.stages), tile.first_key + step * shape.block
        end = tile.end - key
        oldest = tile.position + 1 - shape.window - key if shape.window else None

        def live(row: Array | int) -> Array:
            return end > row if oldest is None else (end > row) & (oldest <= row)

        plgpu.barrier_wait(ready.at[stage])
        if shape.quantized:
            load = partial(mosaic.load_column, ranges.at[stage], shape.block)
            pair = [load(2 * self._vector + i) for i in (0, 1)]
            if self.is_values:
                row = plgpu.broadcasted_iota(jnp.int32, (shape.block,), 0, layout=COLUMN)
                pair = [jnp.where(live(row), column, 0) for column in pair]
            _dequantize(blocks.at[stage], pair[0], pair[1], self.floats_smem)
            self.fetch(step + shape.stages)
            yield self.floats_smem
        else:
            if self.is_values:
                whole = live(0) & live(shape.block - 1)
                pl.when(~whole)(lambda: keep_rows(blocks.at[stage], live))
            yield blocks.at[stage]
            self.fetch(step + shape.stages)


def _dequantize(words_smem: Ref, scale: Array, zero: Array, floats_smem: Ref) -> None:
    width, head_dim = words_smem.shape[1], floats_smem.shape[1]
    decode = partial(_planes, scale=scale, zero=zero, bits=16 * width // head_dim)
    if head_dim <= 256:
        floats_smem[...] = jnp.concatenate(decode(words_smem), axis=1)
    else:
        for column in range(0, width, 64):  # In panels, to spare registers.
            for index, plane in enumerate(decode(words_smem.at[:, pl.ds(column, 64)])):
                floats_smem[:, pl.ds(index * width + column, 64)] = plane
    plgpu.commit_smem()


def _planes(words_smem: Ref, scale: Array, zero: Array, bits: int) -> list[Array]:
    words, dtype = plgpu.load(words_smem, layout=MATRIX), scale.dtype
    # Counted from the middle of their range, codes give small products, which round little.
    half = plgpu.layout_cast(jnp.full(len(words), 2 ** (bits - 1), dtype), COLUMN)
    middle = (zero.astype(jnp.float32) + scale.astype(jnp.float32) * 2 ** (bits - 1)).astype(dtype)
    return [
        mosaic.decode_plane(words, plane, bits, half) * per_row(scale, words)
        + per_row(middle, words)
        for plane in range(16 // bits)
    ]


def keep_rows(v_smem: Ref, live: Callable[[Array], Array]) -> None:
    for column in range(0, v_smem.shape[1], 64):  # In panels, to spare registers.
        panel = v_smem.at[:, pl.ds(column, 64)]
        panel[...] = jnp.where(live(mosaic.iota(panel.shape, 0)), panel[...], 0)
    plgpu.commit_smem()
