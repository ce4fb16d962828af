"""The matmul for sm_90, in Pallas (Mosaic GPU).

There is one thread block for each multiprocessor, and it takes tile after tile. Its last warpgroup,
the producer, keeps a ring of stages in shared memory filled. The others multiply, and write out one
tile while the next one arrives. Copies past the end of an array read zeros and write nothing, so
the residual and the results need no padding.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from pallas_kernels import mosaic
from pallas_kernels.fused_matmul.tiling import WARPGROUP_ROWS, Tiling
from pallas_kernels.gates import Gate, apply_gate
from pallas_kernels.mosaic import COLUMN, MATRIX, ROW, Ref, per_column, per_row, swizzled

# Tiles go down a band of this many before they go across, so that those in flight share both of
# their operands in the L2 cache.
_BAND = 12


class Operands(NamedTuple):
    """Arrays, or the kernel's refs to them. All but the first two may be None."""

    x: Any
    weights: Any
    x_scales: Any
    weight_scales: Any
    bias: Any
    residual: Any
    more_weights: Any


class _Shared(NamedTuple):
    """Block scales have a slot for each stage. Row scales have one for each consumer."""

    x: Ref
    weights: Ref
    x_scales: Ref
    weight_scales: Ref
    results: Ref
    filled: Ref
    emptied: Ref
    scales_ready: Ref
    residual_ready: Ref


class _Tile(NamedTuple):
    first_row: Array
    first_outputs: list[Array]  # Of each panel.
    steps_before: Array  # That its thread block has taken for earlier tiles.


def multiply(operands: Operands, tiling: Tiling, dtype: DTypeLike, gate: Gate | None) -> Array:
    matmul = tiling.matmul
    blocks = min(tiling.tiles, mosaic.multiprocessors())
    results = tiling.grid[1] * tiling.width
    if matmul.more_outputs:
        results += -results % 64
    return plgpu.kernel(
        lambda *refs: _Block(tiling, blocks, gate, *refs).run(),
        out_type=jax.ShapeDtypeStruct((matmul.rows, results), dtype),
        grid=(blocks,),
        grid_names=("block",),
        num_threads=tiling.consumers + 1,
        thread_name="warpgroup",
        scratch_types=[_shared_memory(tiling, operands, dtype)],
        compiler_params=mosaic.options(unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
        kernel_name="fused_matmul",
    )(operands)


def _shared_memory(tiling: Tiling, operands: Operands, dtype: DTypeLike) -> _Shared:
    matmul, stages, consumers = tiling.matmul, tiling.stages, tiling.consumers
    depth, copies = matmul.step_bytes // operands.x.dtype.itemsize, 1 + matmul.panels
    has_blocks = matmul.groups > 1
    slots, rows = (stages, tiling.rows) if has_blocks else (consumers, WARPGROUP_ROWS)
    scales = [(slots, rows), (slots, matmul.panels, tiling.scales_width)]
    x_scales, weight_scales = (
        plgpu.SMEM(s, jnp.float32) if matmul.groups else None for s in scales
    )
    # The swizzled layout is tiled, and a copy to or from it cannot end inside eight rows.
    results = plgpu.SMEM if matmul.rows % 8 else swizzled
    per_consumer = partial(plgpu.Barrier, num_barriers=consumers)
    return _Shared(
        x=swizzled((stages, tiling.rows, depth), operands.x.dtype),
        weights=swizzled((stages, tiling.columns, depth), operands.x.dtype),
        x_scales=x_scales,
        weight_scales=weight_scales,
        results=results((consumers, WARPGROUP_ROWS, tiling.chunk), dtype),
        filled=plgpu.Barrier(num_arrivals=copies * (2 if has_blocks else 1), num_barriers=stages),
        emptied=plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
        scales_ready=per_consumer(num_arrivals=copies) if matmul.groups == 1 else None,
        residual_ready=None if operands.residual is None else per_consumer(),
    )


@dataclass(frozen=True)
class _Block:
    """What one thread block does."""

    tiling: Tiling
    blocks: int
    gate: Gate | None
    refs: Operands
    out_ref: Ref
    smem: _Shared

    def run(self) -> None:
        warpgroup, consumers = lax.axis_index("warpgroup"), self.tiling.consumers
        # Unless the sums are small, the consumers need the registers that the producer can spare.
        shifts_registers = consumers > 1 and self.tiling.sum_registers > 64
        spare, ample = (40, 232) if consumers == 2 else (32, 160)

        @pl.when(warpgroup == consumers)
        def produce() -> None:
            if shifts_registers:
                plgpu.set_max_registers(spare, action="decrease")
            self._produce()

        @pl.when(warpgroup < consumers)
        def consume() -> None:
            if shifts_registers:
                plgpu.set_max_registers(ample, action="increase")
            pl.loop(0, self._turns())(lambda turn: self._consume(self._tile(turn), warpgroup))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _turns(self) -> Array:
        return lax.div(self.tiling.tiles + self.blocks - 1 - lax.axis_index("block"), self.blocks)

    def _tile(self, turn: Array) -> _Tile:
        tiling, (down, across) = self.tiling, self.tiling.grid
        index = lax.axis_index("block") + turn * self.blocks
        if down <= _BAND:
            column, row = mosaic.divide(index, down)
        else:
            band, index = mosaic.divide(index, _BAND * across)
            column, row = mosaic.divide(index, lax.min(down - band * _BAND, _BAND))
            row += band * _BAND
        panels = range(0, tiling.matmul.outputs, self.out_ref.shape[1])
        firsts = [panel + column * tiling.width for panel in panels]
        return _Tile(row * tiling.rows, firsts, turn * tiling.steps)

    def _produce(self) -> None:
        stages, emptied = self.tiling.stages, self.smem.emptied

        @pl.loop(0, self._turns())
        def fetch_tile(turn: Array) -> None:
            tile = self._tile(turn)

            @pl.loop(0, self.tiling.steps)
            def fetch_step(step: Array) -> None:
                stage = self._stage(tile, step)
                is_reused = tile.steps_before + step >= stages
                pl.when(is_reused)(lambda: plgpu.barrier_wait(emptied.at[stage]))
                self._fetch_weights(tile, step, stage)
                self._fetch_x(tile, step, stage)

        # Every arrival at a barrier must be awaited.
        pl.loop(0, stages)(lambda stage: plgpu.barrier_wait(emptied.at[stage]))

    def _stage(self, tile: _Tile, step: Array | int) -> Array:
        return lax.rem(tile.steps_before + step, self.tiling.stages)

    def _fetch_weights(self, tile: _Tile, step: Array, stage: Array) -> None:
        refs, smem, width, depth = self.refs, self.smem, self.tiling.width, self.smem.x.shape[2]
        copy = partial(plgpu.copy_gmem_to_smem, barrier=smem.filled.at[stage])

        def copy_weights(ref: Ref, first: Array, panel: int = 0) -> None:
            count = min(width, ref.shape[0])
            weights = ref.at[pl.ds(first, count), pl.ds(step * depth, depth)]
            copy(weights, smem.weights.at[stage, pl.ds(panel * width, count)])

        if refs.more_weights is not None:
            [first], outputs = tile.first_outputs, refs.weights.shape[0]
            pl.when(first < outputs)(lambda: copy_weights(refs.weights, first))
            pl.when(first >= outputs)(lambda: copy_weights(refs.more_weights, first - outputs))
            return
        for panel, first in enumerate(tile.first_outputs):
            copy_weights(refs.weights, first, panel)
            if self.tiling.matmul.groups > 1:
                scales = refs.weight_scales.at[step, pl.ds(first, self.tiling.scales_width)]
                copy(scales, smem.weight_scales.at[stage, panel])

    def _fetch_x(self, tile: _Tile, step: Array, stage: Array) -> None:
        refs, smem, (_, rows, depth) = self.refs, self.smem, self.smem.x.shape
        copy = partial(plgpu.copy_gmem_to_smem, barrier=smem.filled.at[stage])
        # A small batch leaves the other rows as they are. Their results are never stored.
        height = min(rows, refs.x.shape[0])
        x = refs.x.at[pl.ds(tile.first_row, height), pl.ds(step * depth, depth)]
        copy(x, smem.x.at[stage, pl.ds(0, height)])
        if self.tiling.matmul.groups > 1:
            copy(refs.x_scales.at[step, pl.ds(tile.first_row, rows)], smem.x_scales.at[stage])

    def _consume(self, tile: _Tile, consumer: Array) -> None:
        refs, smem, tiling = self.refs, self.smem, self.tiling
        first_row = tile.first_row + consumer * WARPGROUP_ROWS
        height, staged = min(WARPGROUP_ROWS, refs.x.shape[0]), smem.results.at[consumer]
        staged_rows = smem.results.at[consumer, pl.ds(0, height)]

        def chunk_of(ref: Ref, start: int) -> Ref:
            columns = pl.ds(tile.first_outputs[0] + start, tiling.chunk)
            return ref.at[pl.ds(first_row, height), columns]

        def fetch_residual(start: int) -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            ready = smem.residual_ready.at[consumer]
            plgpu.copy_gmem_to_smem(chunk_of(refs.residual, start), staged_rows, ready)

        if refs.residual is not None:
            fetch_residual(0)
        if tiling.matmul.groups == 1:
            self._fetch_row_scales(tile, first_row, consumer)
        rows = pl.ds(consumer * WARPGROUP_ROWS, WARPGROUP_ROWS)
        panels = (self._sum_blocks if tiling.matmul.groups > 1 else self._sum)(tile, rows)
        if tiling.matmul.groups == 1:
            plgpu.barrier_wait(smem.scales_ready.at[consumer])

        for start in range(0, tiling.width, tiling.chunk):
            y = self._results(tile, consumer, panels, start).astype(self.out_ref.dtype)
            if refs.residual is None:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            else:
                if start:
                    fetch_residual(start)
                plgpu.barrier_wait(smem.residual_ready.at[consumer])
                y += plgpu.load(staged, layout=MATRIX, optimized=tiling.matmul.rows % 8 == 0)
            mosaic.store(staged, y)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staged_rows, chunk_of(self.out_ref, start))

    def _fetch_row_scales(self, tile: _Tile, first_row: Array, consumer: Array) -> None:
        refs, smem = self.refs, self.smem
        copy = partial(plgpu.copy_gmem_to_smem, barrier=smem.scales_ready.at[consumer])
        copy(refs.x_scales.at[0, pl.ds(first_row, WARPGROUP_ROWS)], smem.x_scales.at[consumer])
        for panel, first in enumerate(tile.first_outputs):
            scales = refs.weight_scales.at[0, pl.ds(first, self.tiling.scales_width)]
            copy(scales, smem.weight_scales.at[consumer, panel])

    def _factors(self, stage: Array, rows: Any) -> tuple[Ref, Ref]:
        """Wait for a stage, and return what to multiply."""
        plgpu.barrier_wait(self.smem.filled.at[stage])
        return self.smem.x.at[stage, rows], self.smem.weights.at[stage].transpose((1, 0))

    def _sum(self, tile: _Tile, rows: Any) -> list[Array]:
        """The sums stay in the tensor cores' accumulator throughout. In FP8 it keeps fewer bits
        than float32, which over 12,288 inputs costs about as much as rounding to bfloat16."""
        steps = self.tiling.steps

        def release(step: Array | int) -> None:
            plgpu.barrier_arrive(self.smem.emptied.at[self._stage(tile, step)])

        def accumulate(acc: Ref) -> Array:
            @pl.loop(0, steps)
            def add(step: Array) -> None:
                plgpu.wgmma(acc, *self._factors(self._stage(tile, step), rows))
                plgpu.wgmma_wait(1)
                pl.when(step > 0)(lambda: release(step - 1))

            return acc[...]

        sums = pl.run_scoped(accumulate, plgpu.ACC((rows.size, self.tiling.columns), jnp.float32))
        release(steps - 1)
        return self._panels(sums)

    def _sum_blocks(self, tile: _Tile, rows: Any) -> list[Array]:
        """Each step has scales of its own, so its sums are scaled and then added in float32."""
        smem, width = self.smem, self.tiling.width

        def add(step: Array, totals: list[Array]) -> list[Array]:
            stage = self._stage(tile, step)
            panels = self._panels(mosaic.product(*self._factors(stage, rows)))
            x_scales, scales = smem.x_scales.at[stage, rows], smem.weight_scales
            totals = [
                total + _scale(panels[i], x_scales, scales.at[stage, i, pl.ds(0, width)])
                for i, total in enumerate(totals)
            ]
            plgpu.commit_smem()  # Orders the reads of the scales before the next copies.
            plgpu.barrier_arrive(smem.emptied.at[stage])
            return totals

        zeros = plgpu.layout_cast(jnp.zeros((rows.size, width), jnp.float32), MATRIX)
        return lax.fori_loop(0, self.tiling.steps, add, [zeros] * self.tiling.matmul.panels)

    def _panels(self, sums: Array) -> list[Array]:
        width = self.tiling.width
        return [sums[:, start : start + width] for start in range(0, self.tiling.columns, width)]

    def _results(self, tile: _Tile, consumer: Array, panels: list[Array], start: int) -> Array:
        """One chunk, with all but its residual."""
        smem, chunk, parts = self.smem, self.tiling.chunk, []
        for panel, first in enumerate(tile.first_outputs):
            y = panels[panel][:, start : start + chunk]
            if self.tiling.matmul.groups == 1:
                scales = smem.weight_scales.at[consumer, panel, pl.ds(start, chunk)]
                y = _scale(y, smem.x_scales.at[consumer], scales)
            if self.refs.bias is not None:
                bias = self.refs.bias.at[pl.ds(first + start, chunk)]
                y += per_column(mosaic.load_wide(bias, ROW), y)
            parts.append(y)
        return apply_gate(self.gate, *parts) if self.gate else parts[0]


def _scale(sums: Array, x_scales: Ref, weight_scales: Ref) -> Array:
    sums *= per_row(plgpu.load(x_scales, layout=COLUMN), sums)
    return sums * per_column(plgpu.load(weight_scales, layout=ROW), sums)
