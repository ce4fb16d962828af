"""Brings K and V from their pages into shared memory, one block of keys at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import mosaic
from pallas_kernels.mosaic import COLUMN, MATRIX, Ref, per_row, swizzled
from pallas_kernels.paged_attention.hopper.work import BLOCK, RUN, Shape, Tile


class Buffers(NamedTuple):
    """A ring buffer in shared memory, with a stage for each block of keys in flight."""

    blocks: Ref
    ready: Ref
    # A quantized cache's scales and zeros, for all heads: those of one are too narrow to copy.
    ranges: Ref

    @classmethod
    def declare(cls, shape: Shape, pool: Array, ranges: Array | None) -> "Buffers":
        copies = BLOCK // shape.piece * (1 + shape.quantized)
        return cls(
            swizzled((shape.stages, BLOCK, pool.shape[2]), pool.dtype),
            plgpu.Barrier(num_arrivals=copies, num_barriers=shape.stages),
            None
            if ranges is None
            else plgpu.SMEM((shape.stages, BLOCK // RUN, *ranges.shape[1:]), ranges.dtype),
        )


@dataclass(frozen=True)
class Stream:
    """One head's keys, or its values."""

    shape: Shape
    tile: Tile
    pool_ref: Ref
    ranges_ref: Ref
    table_ref: Ref
    floats_smem: Ref  # Where a quantized block is decoded. Keys and values take turns in it.
    buffers: Buffers
    is_values: bool

    @property
    def _vector(self) -> Array:
        return 2 * lax.div(self.tile.first_head, self.shape.group) + int(self.is_values)

    def start(self, twin: "Stream") -> None:
        """Fill both rings, in the order in which they are read."""

        @pl.loop(0, self.shape.stages)
        def fill(step: Array) -> None:
            self.fetch(step)
            twin.fetch(step)

    def fetch(self, step: Array) -> None:
        shape, (blocks, ready, ranges) = self.shape, self.buffers

        @pl.when(step < self.tile.steps)
        def copy_block() -> None:
            stage, runs = lax.rem(step, shape.stages), shape.piece // RUN
            copy = partial(plgpu.copy_gmem_to_smem, barrier=ready.at[stage])
            for index, cell in enumerate(self._cells(step)):
                cells, rows = pl.ds(cell, shape.piece), pl.ds(index * shape.piece, shape.piece)
                copy(self.pool_ref.at[cells, self._vector], blocks.at[stage, rows])
                if shape.quantized:
                    cells, rows = pl.ds(lax.div(cell, RUN), runs), pl.ds(index * runs, runs)
                    copy(self.ranges_ref.at[cells], ranges.at[stage, rows])

    @contextmanager
    def take(self, step: Array) -> Iterator[Ref]:
        """A block as floats. Its buffer is refilled as soon as it is free.

        Cells past the sequence's end or behind its window may hold NaN, and a zero weight would
        not hide it. So values are zero there.
        """
        blocks, ready, ranges = self.buffers
        stage = lax.rem(step, self.shape.stages)
        end = self.tile.end - self.tile.first_key - step * BLOCK
        oldest = end - self.tile.tokens + 1 - self.shape.window if self.shape.window else None

        def live(row: Array | int) -> Array:
            return end > row if oldest is None else (end > row) & (oldest <= row)

        plgpu.barrier_wait(ready.at[stage])
        if self.shape.quantized:
            pair = [
                mosaic.load_column(ranges.at[stage], BLOCK, 2 * self._vector + i) for i in (0, 1)
            ]
            if self.is_values:
                row = plgpu.broadcasted_iota(jnp.int32, (BLOCK,), 0, layout=COLUMN)
                pair = [jnp.where(live(row), column, 0) for column in pair]
            _dequantize(blocks.at[stage], pair[0], pair[1], self.floats_smem)
            self.fetch(step + self.shape.stages)
            yield self.floats_smem
        else:
            if self.is_values:
                whole = live(0) & live(BLOCK - 1)
                pl.when(~whole)(lambda: _keep_rows(blocks.at[stage], live))
            yield blocks.at[stage]
            self.fetch(step + self.shape.stages)

    def _cells(self, step: Array) -> Iterator[Array]:
        """Where each piece starts. Those past the end repeat the last, which L2 holds."""
        tile, piece, page_size = self.tile, self.shape.piece, self.shape.page_size
        last = lax.div(tile.end - 1, piece) * piece
        for offset in range(0, BLOCK, piece):
            key = jnp.minimum(tile.first_key + step * BLOCK + offset, last)
            if offset == 0 or page_size % BLOCK:
                page = self.table_ref[tile.seq, lax.div(key, page_size)]
            yield pl.multiple_of(page * page_size + lax.rem(key, page_size), RUN)


def _dequantize(words_smem: Ref, scale: Array, zero: Array, floats_smem: Ref) -> None:
    words, dtype = plgpu.load(words_smem, layout=MATRIX), floats_smem.dtype
    bits = 16 * words.shape[1] // floats_smem.shape[1]
    # Counted from the middle of their range, codes give small products, which round little.
    half = plgpu.layout_cast(jnp.full(BLOCK, 2 ** (bits - 1), dtype), COLUMN)
    middle = (zero.astype(jnp.float32) + scale.astype(jnp.float32) * 2 ** (bits - 1)).astype(dtype)
    planes = [
        mosaic.decode_plane(words, plane, bits, half) * per_row(scale, words)
        + per_row(middle, words)
        for plane in range(16 // bits)
    ]
    floats_smem[...] = jnp.concatenate(planes, axis=1)
    plgpu.commit_smem()


def _keep_rows(v_smem: Ref, live: Callable[[Array], Array]) -> None:
    for column in range(0, v_smem.shape[1], 64):  # In panels, to spare registers.
        panel = v_smem.at[:, pl.ds(column, 64)]
        panel[...] = jnp.where(live(mosaic.iota(panel.shape, 0)), panel[...], 0)
    plgpu.commit_smem()
