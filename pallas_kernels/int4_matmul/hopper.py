"""W4A16 for sm_90, in Pallas (Mosaic GPU): one kernel for linear layers and experts.

The weights are dequantized in registers and are wgmma's wide operand, so that the activations can
be its narrow one: a tile has from 8 to 256 rows. The warpgroups of a thread block share one tile.
Each dequantizes its next 64 inputs while the tensor cores multiply the last. Whatever reads the
product adds up the splits, in the same XLA fusion.

Where thread blocks cannot share an expert's outputs evenly, the last overlaps the one before it.
MXFP4 weights may have more inputs than the activations. Copies past the end of those read zeros.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from pallas_kernels import mosaic
from pallas_kernels.gates import Gate, apply_gate
from pallas_kernels.int4_matmul.decoding import decode, shortfall
from pallas_kernels.int4_matmul.mxfp4 import Mxfp4Weights
from pallas_kernels.int4_matmul.tiling import SIDE, Tiling, tile_experts, tile_linear
from pallas_kernels.int4_matmul.weights import PANEL, Int4Weights
from pallas_kernels.int4_matmul.xla import finish
from pallas_kernels.mosaic import COLUMN, MATRIX, Ref, per_row, swizzled

_PLANE = PANEL // 4
_BAND = 4  # Tiles that read the same weights at the same time, and so find them in the L2 cache.


def int4_matmul(x: Array, weights: Int4Weights, gate: Gate | None) -> Array:
    rows, inputs = x.shape
    tiling = tile_linear(rows, *weights.shape, weights.group_size, gate is not None)
    tiles = jnp.pad(x, ((0, -rows % tiling.size), (0, 0))).reshape(-1, tiling.size, inputs)
    inside, after = (gate, None) if tiling.applies_gate else (None, gate)
    sums = _launch(tiles, weights, None, None, 1, inside, tiling)
    return finish(sums.reshape(tiling.splits, -1, sums.shape[3])[:, :rows], after)


def grouped_matmul(
    x: Array,
    weights: Int4Weights | Mxfp4Weights,
    expert: Array,
    experts: int,
    gate: Gate | None,
    bias: Array | None,
) -> Array:
    if x.shape[2] == SIDE:  # Mosaic GPU ignores the index of an only tile, even one past the end.
        x = jnp.pad(x, ((0, 0), (0, 0), (0, PANEL - SIDE)))
    outputs = weights.shape[0] // experts
    tiling = tile_experts(x.shape[1], outputs, weights.group_size, gate is not None)
    return _launch(x, weights, expert, bias, experts, gate, tiling)[0]


class _Scratch(NamedTuple):
    x: Ref  # SIDE inputs at a time. In the end, it holds each warpgroup's sums.
    codes: Ref
    tables: list[Ref]  # The scales, and any zeros.
    filled: Ref  # A barrier for each stage.
    emptied: Ref
    finished: Ref  # Every warpgroup has read its last stage; then, has stored its sums.


def _launch(
    x: Float[Array, "tiles size inputs"],
    weights: Int4Weights | Mxfp4Weights,
    expert: Int32[Array, " tiles"] | None,
    bias: Float[Array, " rows"] | None,
    experts: int,
    gate: Gate | None,
    tiling: Tiling,
) -> Float[Array, "splits tiles size results"]:
    size, warpgroups, splits, width, stages, has_producer, _ = tiling
    parts = 2 if gate else 1
    results, span = weights.shape[0] // experts // parts, warpgroups * SIDE // parts
    shape = stages, parts, width // weights.group_size, span
    tables = [plgpu.SMEM(shape, table.dtype) for table in weights[1:]]
    copies = width // SIDE + len(weights) * parts
    scratch = _Scratch(
        x=swizzled((stages * width // SIDE, size, SIDE), x.dtype),
        codes=swizzled((stages, parts * span, width // 4), jnp.uint16),
        tables=tables,
        filled=plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
        emptied=plgpu.Barrier(num_arrivals=warpgroups, num_barriers=stages),
        finished=plgpu.Barrier(num_arrivals=warpgroups, num_barriers=parts),
    )
    return plgpu.kernel(
        partial(_kernel, tiling, experts, gate),
        out_type=jax.ShapeDtypeStruct((splits, len(x), size, results), x.dtype),
        grid=(splits * len(x) * pl.cdiv(results, span),),
        grid_names=("block",),
        num_threads=warpgroups + has_producer,
        thread_name="warpgroup",
        scratch_types=[scratch],
        compiler_params=mosaic.options(unsafe_no_auto_barriers=True),
        kernel_name="int4_matmul",
    )(x, weights, expert, bias)


def _kernel(
    tiling: Tiling,
    experts: int,
    gate: Gate | None,
    x_ref: Ref,
    weights: Ref,
    expert_ref: Ref,
    bias_ref: Ref,
    out_ref: Ref,
    scratch: _Scratch,
) -> None:
    (splits, tiles, _, results), span = out_ref.shape, scratch.tables[0].shape[3]
    band = math.gcd(tiles, _BAND) if expert_ref is None else 1
    rest, within_band = mosaic.divide(lax.axis_index("block"), band)
    rest, column = mosaic.divide(rest, pl.cdiv(results, span))
    split, tile = mosaic.divide(rest * band + within_band, tiles)
    expert = 0 if expert_ref is None else expert_ref[tile]

    all_steps = pl.cdiv(x_ref.shape[2], tiling.width)
    share = pl.cdiv(all_steps, splits)
    first_of_expert = expert * (weights.codes.shape[0] // experts)
    first_result = lax.min(column * span, results - span) if results % span else column * span
    repeated = column * span - first_result if results % span else None
    first_output = first_of_expert + first_result
    pipeline = _Pipeline(
        tiling,
        x_ref.at[tile],
        weights,
        scratch,
        first_outputs=[first_output + part * results for part in range(2 if gate else 1)],
        first_step=split * share,
        steps=share if all_steps % splits == 0 else jnp.minimum(share, all_steps - split * share),
    )
    warpgroup = lax.axis_index("warpgroup")
    # The sums of so many rows need the producer's registers too.
    moves_registers = tiling.has_producer and tiling.warpgroups == 2 and tiling.size > 128

    def produce() -> None:
        if moves_registers:
            plgpu.set_max_registers(40, action="decrease")
        pl.loop(0, pipeline.steps)(pipeline.fill)

    def load_bias() -> Array:
        part, first = mosaic.divide(warpgroup * SIDE, span)
        own = pl.ds(first_output + part * results + first, SIDE)
        return mosaic.load_wide(bias_ref.at[own], COLUMN)

    def consume() -> None:
        if moves_registers:
            plgpu.set_max_registers(232, action="increase")
        bias = None if bias_ref is None else load_bias()
        multiply = partial(pipeline.multiply, warpgroup)
        sums = pl.run_scoped(multiply, plgpu.ACC((SIDE, tiling.size), jnp.float32))
        if (factor := shortfall(scratch.tables, x_ref.dtype)) != 1:
            sums *= factor
        if bias is not None:
            sums += per_row(bias, sums)
        _write(sums, gate, scratch, out_ref.at[split, tile], first_result, repeated, warpgroup)

    @pl.when(expert < experts)
    def run() -> None:
        if tiling.has_producer:
            lax.cond(warpgroup == tiling.warpgroups, produce, consume)
        else:
            first_steps = jnp.minimum(tiling.stages, pipeline.steps)
            pl.when(warpgroup == 0)(lambda: pl.loop(0, first_steps)(pipeline.copy))
            consume()


@dataclass(frozen=True)
class _Pipeline:
    """One thread block's steps through the inputs. Step n uses stage n modulo `stages`."""

    tiling: Tiling
    x: Ref
    weights: Ref
    scratch: _Scratch
    first_outputs: list[Array]  # In each part: a gate and what it gates, or the whole matrix.
    first_step: Array
    steps: Array | int

    def fill(self, step: Array) -> None:
        """Start a step's copies, once every warpgroup is done with its stage."""

        @pl.when(step >= self.tiling.stages)
        def wait() -> None:
            plgpu.barrier_wait(self.scratch.emptied.at[self._stage(step)])
            plgpu.commit_smem()  # Orders their reads before the copies.

        self.copy(step)

    def copy(self, step: Array) -> None:
        scratch, weights, stage = self.scratch, self.weights, self._stage(step)
        (*_, groups, span), words = scratch.tables[0].shape, scratch.codes.shape[2]
        at, chunks = self.first_step + step, self.tiling.width // SIDE
        copy = partial(plgpu.copy_gmem_to_smem, barrier=scratch.filled.at[stage])
        for part, first in enumerate(self.first_outputs):
            outputs = pl.ds(first, span)
            codes = weights.codes.at[outputs, pl.ds(at * words, words)]
            copy(codes, scratch.codes.at[stage, pl.ds(part * span, span)])
            for table, ring in zip(weights[1:], scratch.tables, strict=True):
                copy(table.at[pl.ds(at * groups, groups), outputs], ring.at[stage, part])
        for chunk in range(chunks):
            inputs = pl.ds((at * chunks + chunk) * SIDE, SIDE)
            copy(self.x.at[:, inputs], scratch.x.at[stage * chunks + chunk])

    def multiply(self, warpgroup: Array, acc: Ref) -> Array:
        tiling, scratch = self.tiling, self.scratch

        @pl.loop(0, self.steps)
        def multiply_step(step: Array) -> None:
            stage, last_stage = self._stage(step), self._stage(step + tiling.stages - 1)
            plgpu.barrier_wait(scratch.filled.at[stage])
            for chunk, weights in enumerate(self._dequantize(stage, warpgroup)):
                x = scratch.x.at[stage * (tiling.width // SIDE) + chunk]
                plgpu.wgmma(acc, weights, x.transpose((1, 0)))
                plgpu.wgmma_wait(1)
                if chunk == 0:  # Only now is the last step's last product complete.
                    pl.when(step > 0)(lambda: plgpu.barrier_arrive(scratch.emptied.at[last_stage]))
            if not tiling.has_producer:
                # A stage always has the same owner, who so sees every phase of its barrier.
                is_owner = lax.rem(last_stage, tiling.warpgroups) == warpgroup
                ahead = step + tiling.stages - 1
                pl.when(is_owner & (step > 0) & (ahead < self.steps))(lambda: self.fill(ahead))

        return acc[...]

    def _dequantize(self, stage: Array, warpgroup: Array) -> Iterator[Array]:
        """A warpgroup's weights in a stage, as floats, SIDE inputs at a time."""
        scratch, width = self.scratch, self.tiling.width
        *_, groups, span = scratch.tables[0].shape
        part, first = mosaic.divide(warpgroup * SIDE, span)
        words = plgpu.load(scratch.codes.at[stage, pl.ds(warpgroup * SIDE, SIDE)], layout=MATRIX)
        planes = []
        for start in range(0, width, _PLANE):
            group, within_group = divmod(start, width // groups)
            if within_group == 0:
                own_tables = [
                    plgpu.load(table.at[stage, part, group, pl.ds(first, SIDE)], layout=COLUMN)
                    for table in scratch.tables
                ]
            panel, plane = divmod(start // _PLANE, 4)
            own = words[:, panel * _PLANE : (panel + 1) * _PLANE]
            planes.append(decode(own, plane, own_tables, self.x.dtype, MATRIX))
            if len(planes) == SIDE // _PLANE:
                yield jnp.concatenate(planes, axis=1)
                planes = []

    def _stage(self, step: Array) -> Array:
        return lax.rem(step, self.tiling.stages)


def _write(
    sums: Array,
    gate: Gate | None,
    scratch: _Scratch,
    out: Ref,
    first: Array,
    repeated: Array | None,
    warpgroup: Array,
) -> None:
    """Sums go through shared memory, which transposes them and brings a gate's parts together.
    So many `repeated` results from the `first` on are left to another thread block."""

    def wait_for_all(index: int) -> None:
        plgpu.barrier_arrive(scratch.finished.at[index])
        plgpu.barrier_wait(scratch.finished.at[index])

    def send(index: Array, rows: slice | pl.Slice) -> None:
        @pl.when(repeated is None or index * SIDE >= repeated)
        def send_own() -> None:
            plgpu.commit_smem()
            target = out.at[rows, pl.ds(first + index * SIDE, SIDE)]
            plgpu.copy_smem_to_gmem(scratch.x.at[index, rows], target)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    wait_for_all(0)
    mosaic.store_transposed(scratch.x.at[warpgroup], sums)
    if not gate:
        return send(warpgroup, slice(None))
    wait_for_all(1)

    # The two warpgroups of a pair share its rows, if those can be halved.
    size, pairs = out.shape[0], scratch.tables[0].shape[3] // SIDE
    share = size // 2 if size % 16 == 0 else size
    half, pair = mosaic.divide(warpgroup, pairs)
    at_once, layout = math.gcd(share, 32), mosaic.rows_in_warps(8, lanes=16, run=4)

    @pl.when(half * share < size)
    def gate_and_send() -> None:
        @pl.loop(0, share // at_once)
        def gate_rows(index: Array) -> None:
            rows = pl.ds(half * share + index * at_once, at_once)
            parts = [scratch.x.at[pair + part * pairs, rows] for part in (0, 1)]
            mosaic.store(parts[0], apply_gate(gate, *(mosaic.load_wide(x, layout) for x in parts)))

        send(pair, pl.ds(half * share, share))
