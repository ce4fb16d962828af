"""Carries each long row's state through its chunks, in two dependent matmuls for each.

A thread block keeps one band of a head's state in float32 registers from a row's start to its end.
The state is wgmma's left operand, so here tokens are columns.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float16

from pallas_kernels import mosaic
from pallas_kernels.gated_delta.hopper.launch import for_each_item, launch
from pallas_kernels.gated_delta.hopper.solve import Effects
from pallas_kernels.gated_delta.hopper.vectors import BAND, BANDS, DIM, UNIT
from pallas_kernels.gated_delta.plan import CHUNK, DeltaPlan
from pallas_kernels.mosaic import MATRIX, ROW, Ref, per_column, swizzled

_STAGES = 3


class _Shared(NamedTuple):
    """All but the results have a slot for each stage."""

    qk: Ref  # The queries above the keys.
    v: Ref
    matrix: Ref
    decay: Ref
    ready: Ref
    results: Ref


def scan_chunks(
    qk: Float16[Array, "chunks key_heads chunk_x2 dim"],
    v: Float[Array, "chunks key_heads group chunk dim"],
    effects: Effects,
    pool: Ref,
    plan: DeltaPlan,
) -> Float[Array, "chunks key_heads group chunk dim"]:
    """Returns the outputs, which take the place of the values in memory."""
    assert plan.long_rows and plan.first_chunk is not None
    shared = _Shared(
        qk=swizzled((_STAGES, 2 * CHUNK, DIM), UNIT),
        v=swizzled((_STAGES, CHUNK, BAND), v.dtype),
        matrix=swizzled((_STAGES, CHUNK, DIM + CHUNK), v.dtype),
        decay=plgpu.SMEM((_STAGES, CHUNK), jnp.float32, transforms=()),
        ready=plgpu.Barrier(num_arrivals=4, num_barriers=_STAGES),
        results=swizzled((CHUNK, BAND), v.dtype),
    )
    rows, v_ref = jnp.column_stack([plan.long_rows.table(), plan.first_chunk]), jax.new_ref(v)
    items = len(rows) * pool.shape[1] * BANDS
    kernel = partial(_kernel, pool, v_ref)
    launch(kernel, "delta_scan", items, 1, out_type=(), scratch_types=[shared])(qk, effects, rows)
    return jax.freeze(v_ref)


def _kernel(
    pool_ref: Ref, v_ref: Ref, qk_ref: Ref, effects: Effects, rows_ref: Ref, smem: _Shared
) -> None:
    group = v_ref.shape[2]

    @for_each_item(rows_ref, pool_ref.shape[1] * BANDS)
    def scan(row: Array, part: Array) -> None:
        length, entry, is_fresh, first_chunk = (rows_ref[row, i] for i in range(1, 5))
        head, band = mosaic.divide(part, BANDS)
        key_head, member = mosaic.divide(head, group)
        steps, own = lax.div(length + (CHUNK - 1), CHUNK), pl.ds(band * BAND, BAND)

        def values(step: Array) -> Ref:
            return v_ref.at[first_chunk + step, key_head, member, :, own]

        def fetch(step: Array) -> None:
            chunk, stage = first_chunk + step, lax.rem(step, _STAGES)
            copy = partial(plgpu.copy_gmem_to_smem, barrier=smem.ready.at[stage])
            copy(qk_ref.at[chunk, key_head], smem.qk.at[stage])
            copy(values(step), smem.v.at[stage])
            copy(effects.matrix.at[chunk, head], smem.matrix.at[stage])
            copy(effects.decay.at[chunk, head], smem.decay.at[stage])

        def take_chunk(step: Array, state: Array) -> Array:
            state, out = _advance(state, smem, lax.rem(step, _STAGES))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            mosaic.store_transposed(smem.results, out)
            plgpu.commit_smem()  # This also orders the reads of the stage before the next copies.
            plgpu.copy_smem_to_gmem(smem.results, values(step))
            pl.when(step + _STAGES < steps)(lambda: fetch(step + _STAGES))
            return state

        pl.loop(0, jnp.minimum(steps, _STAGES))(fetch)
        state_ref = pool_ref.at[entry, head, own]
        state = jnp.where(is_fresh > 0, 0, mosaic.load_wide(state_ref, MATRIX))
        mosaic.store(state_ref, lax.fori_loop(0, steps, take_chunk, state))

    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _advance(state: Array, smem: _Shared, stage: Array) -> tuple[Array, Array]:
    """The state after a stage's chunk, and the chunk's outputs."""
    plgpu.barrier_wait(smem.ready.at[stage])
    readings = mosaic.product(state.astype(UNIT), smem.qk.at[stage].transpose((1, 0)))
    by_q, by_k = readings[:, :CHUNK], readings[:, CHUNK:]

    decay = per_column(plgpu.load(smem.decay.at[stage], layout=ROW), by_q)
    v = mosaic.load_transposed(smem.v.at[stage])
    errors = (v - by_k * decay).astype(smem.matrix.dtype)
    sums = jnp.concatenate([state * smem.decay[stage, CHUNK - 1], by_q * decay], axis=1)
    sums = mosaic.add_product(sums, errors, smem.matrix.at[stage])
    return sums[:, :DIM], sums[:, DIM:]
