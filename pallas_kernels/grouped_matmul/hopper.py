"""The grouped matmul for sm_90, in Pallas (Mosaic GPU), on 16-bit or FP8 operands.

The weights are wgmma's wide operand, so that a tile can have as few as 8 rows. A job is one tile
times two bands of its expert's outputs: a gate and what it gates, or else two neighbours. Where
bands do not divide the outputs, the last moves back over rows that the L2 cache then has already.

Thread blocks take jobs in turn. In each, the last warpgroup fetches operands into a ring of stages,
and runs ahead into the next job. Each of the others multiplies one panel of both bands.
"""

import math
from collections.abc import Callable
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
from pallas_kernels.fp8_matmul.weights import BLOCK, FP8
from pallas_kernels.gates import Gate, apply_gate
from pallas_kernels.grouped_matmul.groups import PANEL
from pallas_kernels.grouped_matmul.quantize import quantize_tiles
from pallas_kernels.mosaic import COLUMN, ROW, Ref

_SHARED_BYTES = 224 * 1024
_MOST_STAGES = 8
_FEW_ROWS = 32
_MANY_OUTPUTS = 2560  # From here, bands that overlap repeat less than a twelfth of the work.


class Operands(NamedTuple):
    """Arrays, their refs, or their stages in shared memory."""

    x: Any  # [tiles, size, inputs]
    weights: Any  # [experts, parts x outputs, inputs]
    x_scales: Any = None  # [tiles, groups, size]
    weight_scales: Any = None  # [groups, experts x parts x outputs]
    bias: Any = None  # [experts x parts x outputs]


class _Tuning(NamedTuple):
    panels: int  # In a band.
    step_bytes: int  # Of each row.
    shared_bytes: int  # For one thread block.
    most_blocks: int


class _Job(NamedTuple):
    tile: Array
    expert: Array
    bands: list[Array]  # Their first rows within the expert's weights.
    first_step: Array  # Counted through all jobs of the thread block.
    repeated: list[Array] | None  # How many rows of each band an earlier band has too.


def grouped_matmul(
    x: Array, weights: Array, expert: Array, gate: Gate | None, bias: Array | None
) -> Array:
    experts, *_, inputs = weights.shape
    operands = Operands(x, weights.reshape(experts, -1, inputs), bias=bias)
    return _launch(operands, expert, gate, x.dtype)


def fp8_grouped_matmul(
    x: Array, values: Array, scales: Array, expert: Array, gate: Gate | None, bias: Array | None
) -> Array:
    experts, *_, inputs = values.shape
    rounded, x_scales = quantize_tiles(x, expert, experts, len(scales))
    operands = Operands(rounded, values.reshape(experts, -1, inputs), x_scales, scales, bias)
    return _launch(operands, expert, gate, x.dtype)


def _tune(x: Array, rows: int) -> _Tuning:
    (tiles, size, _), multiprocessors = x.shape, mosaic.multiprocessors()
    if size > _FEW_ROWS:  # Limited by the tensor cores, which should not wait between jobs.
        panels = 2 if rows % (4 * PANEL) == 0 or rows >= _MANY_OUTPUTS else 1
        return _Tuning(panels, 128, _SHARED_BYTES, multiprocessors)
    # Limited by memory. A thread block for each job balances the load better, by up to 4%, but
    # FP8's jobs are too short for that.
    jobs = tiles * pl.cdiv(rows, 2 * PANEL)
    if x.dtype == FP8 or jobs <= 2 * multiprocessors:
        return _Tuning(1, 256, _SHARED_BYTES // 2, 2 * multiprocessors)
    return _Tuning(1, 256, _SHARED_BYTES // 3, jobs)


def _launch(operands: Operands, expert: Array, gate: Gate | None, dtype: DTypeLike) -> Array:
    (tiles, size, inputs), rows = operands.x.shape, operands.weights.shape[1]
    panels, step_bytes, shared_bytes, most_blocks = _tune(operands.x, rows)
    band, width = panels * PANEL, math.gcd(inputs, step_bytes // operands.x.dtype.itemsize)
    blocks = min(tiles * pl.cdiv(rows, 2 * band), most_blocks)

    matrices, tables = [(size, width), (2, band, width)], []
    if operands.x_scales is not None and len(operands.weight_scales) > 1:
        tables = [(width // BLOCK, operands.x_scales.shape[2]), (2, width // BLOCK, band)]
    stage_bytes = operands.x.dtype.itemsize * sum(map(math.prod, matrices))
    stage_bytes += 4 * sum(map(math.prod, tables))
    stages = min(max(2, (shared_bytes - 2 * size * band) // stage_bytes), _MOST_STAGES)
    ring = [mosaic.swizzled((stages, *shape), operands.x.dtype) for shape in matrices]
    ring += [plgpu.SMEM((stages, *shape), jnp.float32) for shape in tables]
    return plgpu.kernel(
        partial(_kernel, gate, blocks),
        out_type=jax.ShapeDtypeStruct((tiles, size, rows // 2 if gate else rows), dtype),
        grid=(blocks,),
        grid_names=("block",),
        num_threads=panels + 1,
        thread_name="warpgroup",
        scratch_types=[
            Operands(*ring),
            mosaic.swizzled((panels, size, PANEL), dtype),
            plgpu.Barrier(num_arrivals=6 if tables else 3, num_barriers=stages),
            plgpu.Barrier(num_arrivals=panels, num_barriers=stages),
        ],
        compiler_params=mosaic.options(unsafe_no_auto_barriers=True),
        kernel_name="grouped_matmul",
    )(operands, expert)


def _kernel(
    gate: Gate | None,
    blocks: int,
    refs: Operands,
    expert_ref: Ref,
    out_ref: Ref,
    ring: Operands,
    out_smem: Ref,
    filled: Ref,
    emptied: Ref,
) -> None:
    (tiles, size, inputs), (experts, rows, _) = refs.x.shape, refs.weights.shape
    stages, _, band, width = ring.weights.shape
    steps, panels, jobs_in_tile = inputs // width, band // PANEL, pl.cdiv(rows, 2 * band)
    warpgroup = lax.axis_index("warpgroup")
    panel = pl.ds(warpgroup * PANEL, PANEL)

    def place_bands(job: Array) -> tuple[list[Array], list[Array] | None]:
        """A job's `bands`, and their `repeated` rows."""
        if rows % (2 * band) == 0:
            return [(i * jobs_in_tile + job if gate else 2 * job + i) * band for i in (0, 1)], None
        outputs = out_ref.shape[2]
        starts = [(job if gate else 2 * job + i) * band for i in (0, 1)]
        moved = [lax.min(start, outputs - band) for start in starts]
        repeated = [start - first for start, first in zip(starts, moved, strict=True)]
        return [moved[0], moved[1] + outputs] if gate else moved, repeated

    def for_each_job(work: Callable[[_Job], None]) -> None:
        """Until the first spare tile."""

        def locate(turn: Array) -> tuple[Array, Array]:
            return mosaic.divide(turn * blocks + lax.axis_index("block"), jobs_in_tile)

        def expert_at(turn: Array) -> Array:
            tile, _ = locate(turn)
            return jnp.where(tile < tiles, expert_ref[jnp.minimum(tile, tiles - 1)], experts)

        def take_turn(state: tuple[Array, Array]) -> tuple[Array, Array]:
            turn, expert = state
            (tile, job), following = locate(turn), expert_at(turn + 1)
            bands, repeated = place_bands(job)
            work(_Job(tile, expert, bands, turn * steps, repeated))
            return turn + 1, following

        first = jnp.int32(0)
        lax.while_loop(lambda state: state[1] < experts, take_turn, (first, expert_at(first)))

    def fetch(job: _Job) -> None:
        @pl.loop(0, steps)
        def fetch_step(step: Array) -> None:
            stage, columns = lax.rem(job.first_step + step, stages), pl.ds(step * width, width)
            copy = partial(plgpu.copy_gmem_to_smem, barrier=filled.at[stage])
            plgpu.barrier_wait(emptied.at[stage])
            for i, first in enumerate(job.bands):
                weights = refs.weights.at[job.expert, pl.ds(first, band), columns]
                copy(weights, ring.weights.at[stage, i])
            copy(refs.x.at[job.tile, :, columns], ring.x.at[stage])
            if ring.x_scales is not None:
                in_step = ring.x_scales.shape[1]
                groups = pl.ds(step * in_step, in_step)
                copy(refs.x_scales.at[job.tile, groups], ring.x_scales.at[stage])
                for i, first in enumerate(job.bands):
                    scales = refs.weight_scales.at[groups, pl.ds(job.expert * rows + first, band)]
                    copy(scales, ring.weight_scales.at[stage, i])

    def accumulate(job: _Job, *accs: Ref) -> list[Array]:
        @pl.loop(0, steps)
        def multiply_step(step: Array) -> None:
            stage = lax.rem(job.first_step + step, stages)
            plgpu.barrier_wait(filled.at[stage])
            x = ring.x.at[stage].transpose((1, 0))
            for i, acc in enumerate(accs):
                plgpu.wgmma(acc, ring.weights.at[stage, i, panel], x)
            plgpu.wgmma_wait(0)
            plgpu.barrier_arrive(emptied.at[stage])

        return [acc[...] for acc in accs]

    def load_own(table: Ref, job: _Job, *leading: int) -> list[Array]:
        """From a table with a value for each row of the weights, this warpgroup's of each band."""
        starts = [job.expert * rows + first + warpgroup * PANEL for first in job.bands]
        return [mosaic.load_wide(table.at[*leading, pl.ds(s, PANEL)], COLUMN) for s in starts]

    def sum_whole(job: _Job) -> list[Array]:
        """Scales that hold for whole rows can wait for the sum."""
        accs = [plgpu.ACC((PANEL, size), jnp.float32)] * 2
        if refs.x_scales is None:
            return pl.run_scoped(partial(accumulate, job), *accs)
        scales = load_own(refs.weight_scales, job, 0)
        x_scales = mosaic.load_wide(refs.x_scales.at[job.tile, 0, pl.ds(0, size)], ROW)
        sums = pl.run_scoped(partial(accumulate, job), *accs)
        return [_scale(y, own, x_scales) for y, own in zip(sums, scales, strict=True)]

    def sum_by_groups(job: _Job) -> list[Array]:
        """Each group's product has scales of its own."""
        in_step = ring.x_scales.shape[1]

        def multiply_step(step: Array, sums: list[Array]) -> list[Array]:
            stage, sums = lax.rem(job.first_step + step, stages), list(sums)
            plgpu.barrier_wait(filled.at[stage])
            for group in range(in_step):
                columns = pl.ds(group * BLOCK, BLOCK)
                x = ring.x.at[stage, :, columns].transpose((1, 0))
                x_scales = mosaic.load_wide(ring.x_scales.at[stage, group, pl.ds(0, size)], ROW)
                for i in (0, 1):
                    scales = mosaic.load_wide(ring.weight_scales.at[stage, i, group, panel], COLUMN)
                    product = mosaic.product(ring.weights.at[stage, i, panel, columns], x)
                    sums[i] += _scale(product, scales, x_scales)
            plgpu.commit_smem()  # Orders the reads of the scales before the next copies.
            plgpu.barrier_arrive(emptied.at[stage])
            return sums

        zeros = plgpu.layout_cast(jnp.zeros((PANEL, size), jnp.float32), mosaic.MATRIX)
        return lax.fori_loop(0, steps, multiply_step, [zeros, zeros])

    def write(tile: Array, first: Array, result: Array) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        mosaic.store_transposed(out_smem.at[warpgroup], result)
        plgpu.commit_smem()
        outputs = pl.ds(first + warpgroup * PANEL, PANEL)
        plgpu.copy_smem_to_gmem(out_smem.at[warpgroup], out_ref.at[tile, :, outputs])

    def multiply(job: _Job) -> None:
        biases = None if refs.bias is None else load_own(refs.bias, job)
        sums = sum_whole(job) if ring.x_scales is None else sum_by_groups(job)
        if biases:
            sums = [y + mosaic.per_row(bias, y) for y, bias in zip(sums, biases, strict=True)]
        for i, result in enumerate([apply_gate(gate, *sums)] if gate else sums):
            is_new = job.repeated is None or warpgroup * PANEL >= job.repeated[i]
            pl.when(is_new)(partial(write, job.tile, job.bands[i], result))

    @pl.when(warpgroup == panels)
    def producer() -> None:
        if panels > 1:
            plgpu.set_max_registers(40, action="decrease")
        for_each_job(fetch)
        # Every phase of a barrier must be awaited.
        pl.loop(0, stages)(lambda stage: plgpu.barrier_wait(emptied.at[stage]))

    @pl.when(warpgroup < panels)
    def consumer() -> None:
        if panels > 1:
            plgpu.set_max_registers(232, action="increase")
        pl.loop(0, stages)(lambda stage: plgpu.barrier_arrive(emptied.at[stage]))
        for_each_job(multiply)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _scale(product: Array, weight_scales: Array, x_scales: Array) -> Array:
    return product * mosaic.per_row(weight_scales, product) * mosaic.per_column(x_scales, product)
