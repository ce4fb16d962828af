"""The convolution and the L2 norm of the long rows' tokens, one chunk and one member at a time.

Only a row's first chunk reads its history, so that chunk also writes the next one.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float16

from pallas_kernels import mosaic
from pallas_kernels.gated_delta.hopper import vectors
from pallas_kernels.gated_delta.hopper.launch import for_each_item, launch
from pallas_kernels.gated_delta.hopper.vectors import DIM, FIRST_V, HISTORY, UNIT, Q
from pallas_kernels.gated_delta.operands import L2_EPS
from pallas_kernels.gated_delta.plan import CHUNK, DeltaPlan
from pallas_kernels.mosaic import Ref

_ROWS_AT_ONCE = 16  # Few enough that many thread blocks fit in a multiprocessor's registers.


def convolve_chunks(
    qkvz: Float[Array, "tokens key_heads members dim"],
    taps: Float[Array, "conv_width key_heads qkv dim"],
    pool: Ref,
    plan: DeltaPlan,
) -> tuple[
    Float16[Array, "chunks key_heads chunk_x2 dim"],
    Float[Array, "chunks key_heads group chunk dim"],
]:
    """The queries above the keys, and the values. Spare chunks are left unwritten."""
    assert plan.chunks and plan.long_rows and plan.first_chunk is not None
    (_, key_heads, members, _), chunks = taps.shape, len(plan.chunks.start)
    # A first chunk's row length, and 0 for the others.
    firsts = jnp.zeros(chunks, jnp.int32).at[plan.first_chunk]
    row_length = firsts.add(plan.long_rows.length, mode="drop")
    return launch(
        partial(_kernel, pool),
        "delta_convolve",
        chunks * key_heads * members,
        per_sm=4,
        out_type=(
            jax.ShapeDtypeStruct((chunks, key_heads, 2 * CHUNK, DIM), UNIT),
            jax.ShapeDtypeStruct((chunks, key_heads, members - FIRST_V, CHUNK, DIM), qkvz.dtype),
        ),
        scratch_types=[
            plgpu.SMEM((HISTORY + CHUNK, DIM), qkvz.dtype, transforms=()),
            plgpu.Barrier(num_arrivals=2),
        ],
    )(qkvz, taps, jnp.column_stack([plan.chunks.table(), row_length]))


def _kernel(
    pool_ref: Ref,
    qkvz_ref: Ref,
    taps_ref: Ref,
    chunks_ref: Ref,
    qk_ref: Ref,
    v_ref: Ref,
    window: Ref,
    ready: Ref,
) -> None:
    tokens, (_, key_heads, members, _) = qkvz_ref.shape[0], taps_ref.shape
    earlier, height = window.at[pl.ds(0, HISTORY)], min(CHUNK, tokens)
    copy = partial(plgpu.copy_gmem_to_smem, barrier=ready)

    @for_each_item(chunks_ref, key_heads * members)
    def convolve(chunk: Array, part: Array) -> None:
        key_head, member = mosaic.divide(part, members)
        start, length, entry, is_fresh, row_length = (chunks_ref[chunk, i] for i in range(5))
        history = pool_ref.at[entry, :, key_head, member]

        def inputs(index: Any) -> Ref:
            return qkvz_ref.at[index, key_head, member]

        copy(inputs(pl.ds(start, height)), window.at[pl.ds(HISTORY, height)])
        pl.when(row_length > 0)(lambda: copy(history, earlier))
        if tokens > CHUNK:
            pl.when(row_length == 0)(lambda: copy(inputs(pl.ds(start - HISTORY, HISTORY)), earlier))
        layout = mosaic.rows_in_warps(_ROWS_AT_ONCE, lanes=16, run=8)
        shape = _ROWS_AT_ONCE, DIM
        taps = [
            mosaic.load_row(taps_ref.at[tap, key_head, member], shape, layout)
            for tap in range(HISTORY + 1)
        ]
        plgpu.barrier_wait(ready)
        pl.when(is_fresh > 0)(lambda: mosaic.store(earlier, jnp.zeros(earlier.shape)))

        @pl.loop(0, CHUNK // _ROWS_AT_ONCE)
        def convolve_rows(turn: Array) -> None:
            first = turn * _ROWS_AT_ONCE
            terms = [
                mosaic.load_wide(window.at[pl.ds(first + tap, _ROWS_AT_ONCE)], layout) * factors
                for tap, factors in enumerate(taps)
            ]
            # The next row's tokens may hold NaN, and a zero weight would not hide it.
            row = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=layout)
            x = jnp.where(row < length - first, vectors.silu(sum(terms[1:], terms[0])), 0)

            @pl.when(member < FIRST_V)
            def store_unit() -> None:
                scale = jnp.where(member == Q, DIM**-0.5, 1.0)
                factor = lax.rsqrt((x * x).sum(axis=1) + L2_EPS) * scale
                target = qk_ref.at[chunk, key_head, pl.ds(member * CHUNK + first, _ROWS_AT_ONCE)]
                mosaic.store(target, x * mosaic.along_rows(factor, x, layout))

            @pl.when(member >= FIRST_V)
            def store_values() -> None:
                rows = pl.ds(first, _ROWS_AT_ONCE)
                mosaic.store(v_ref.at[chunk, key_head, member - FIRST_V, rows], x)

        @pl.when(row_length > 0)
        def save_history() -> None:
            load = partial(mosaic.load_wide, layout=plgpu.Layout.WG_STRIDED((DIM,), vec_size=1))
            end = start + row_length
            last = [load(inputs(jnp.maximum(end - HISTORY + age, start))) for age in range(HISTORY)]
            # A row of two tokens keeps the newest of its old history.
            last[0] = jnp.where(row_length < HISTORY, load(earlier.at[HISTORY - 1]), last[0])
            for age, x in enumerate(last):
                mosaic.store(history.at[age], x)

        plgpu.commit_smem()  # Orders the uses of the window before the next copies.
