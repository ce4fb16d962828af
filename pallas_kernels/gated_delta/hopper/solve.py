"""All of a chunk's work that does not depend on the state S at its start.

Token j's error is what the decayed S leaves of its value: v[j] - decay[j] * S @ k[j]. The chunk's
outputs and its last state are linear in those errors. With a row for each error j:

    updates = beta[:, None] * inverse(1 + strictly_upper(k @ k.T) * beta)
    to_state = (updates @ k) * between[:, -1:]
    to_out = (updates @ upper(k @ q.T)) * between

`between[j, i]` is the decay from token j to token i. Decays multiply along any path from j to i, so
they can wait until the end. Until then no entry exceeds 1 in size, and float16 serves.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float16, Float32

from pallas_kernels import mosaic
from pallas_kernels.gated_delta import rule
from pallas_kernels.gated_delta.hopper.launch import LENGTH, START, for_each_item, launch
from pallas_kernels.gated_delta.hopper.vectors import DIM, UNIT
from pallas_kernels.gated_delta.operands import DeltaWeights
from pallas_kernels.gated_delta.plan import CHUNK, Runs
from pallas_kernels.mosaic import COLUMN, ROW, Ref, per_column, per_row, swizzled

# Such a decay leaves nothing that float32 could see. A stronger one would only cost precision in
# the differences of running sums.
_LEAST_LOG_DECAY = -30.0
_SQUARE = CHUNK, CHUNK


class Effects(NamedTuple):
    """Arrays, or a kernel's refs to them."""

    matrix: Float[Array, "chunks value_heads chunk dim_and_chunk"]  # to_state beside to_out.
    decay: Float32[Array, "chunks value_heads chunk"]  # From the chunk's start through each token.


class _Shared(NamedTuple):
    qk: Ref
    ready: Ref
    scores: Ref
    inverse: Ref
    matrix: Ref
    vector: Ref


def solve_chunks(
    qk: Float16[Array, "chunks key_heads chunk_x2 dim"],
    ba: Float[Array, "tokens key_heads group_x2"],
    weights: DeltaWeights,
    chunks: Runs,
    dtype: DTypeLike,
) -> Effects:
    # By head, and padded so that a whole chunk can be read from any token on.
    gates = jnp.stack([x.reshape(len(ba), -1).T for x in rule.gates(ba, weights)])
    gates = jnp.pad(gates, ((0, 0), (0, 0), (0, CHUNK)))
    items = len(qk), gates.shape[1]
    shared = _Shared(
        qk=swizzled((2 * CHUNK, DIM), UNIT),
        ready=plgpu.Barrier(),
        scores=swizzled(_SQUARE, UNIT),
        inverse=swizzled(_SQUARE, UNIT),
        matrix=swizzled((CHUNK, DIM + CHUNK), dtype),
        vector=plgpu.SMEM((CHUNK,), jnp.float32, transforms=()),
    )
    out_type = (
        jax.ShapeDtypeStruct((*items, CHUNK, DIM + CHUNK), dtype),
        jax.ShapeDtypeStruct((*items, CHUNK), jnp.float32),
    )
    kernel = launch(
        _kernel, "delta_solve", items[0] * items[1], 2, out_type=out_type, scratch_types=[shared]
    )
    return Effects(*kernel(qk, gates, chunks.table()))


def _kernel(
    qk_ref: Ref, gates_ref: Ref, chunks_ref: Ref, matrix_ref: Ref, decay_ref: Ref, smem: _Shared
) -> None:
    value_heads = gates_ref.shape[1]
    group, q, k = value_heads // qk_ref.shape[1], smem.qk.at[:CHUNK], smem.qk.at[CHUNK:]

    def as_row(column: Array) -> Array:
        mosaic.store(smem.vector, column)
        return mosaic.load_wide(smem.vector, ROW)

    @for_each_item(chunks_ref, value_heads)
    def solve(chunk: Array, head: Array) -> None:
        plgpu.copy_gmem_to_smem(qk_ref.at[chunk, lax.div(head, group)], smem.qk, smem.ready)

        # As columns, because a row would be read in pairs, and the first token may be odd.
        tokens = pl.ds(chunks_ref[chunk, START], CHUNK)
        index = plgpu.broadcasted_iota(jnp.int32, (CHUNK,), 0, layout=COLUMN)
        is_live = index < chunks_ref[chunk, LENGTH]
        log_decay, beta = (
            jnp.where(is_live, mosaic.load_wide(gates_ref.at[gate, head, tokens], COLUMN), 0)
            for gate in (0, 1)
        )
        row, column = mosaic.iota(_SQUARE, 0), mosaic.iota(_SQUARE, 1)
        steps = per_column(as_row(jnp.maximum(log_decay, _LEAST_LOG_DECAY)), row)
        total = jnp.where(column <= row, steps, 0).sum(axis=1)

        plgpu.barrier_wait(smem.ready)
        k_k = mosaic.product(k, k.transpose((1, 0))) * per_column(as_row(beta), row)
        inverse = _invert(jnp.where(row < column, k_k, 0), smem)
        _publish(smem.inverse, inverse)
        _publish(smem.scores, jnp.where(row <= column, mosaic.product(k, q.transpose((1, 0))), 0))

        spans = per_column(as_row(total), row) - per_row(total, row)
        to_out = mosaic.product(smem.inverse, smem.scores) * per_row(beta, row)
        to_out = jnp.where(row <= column, to_out * lax.exp(spans), 0)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        smem.matrix[:, DIM:] = to_out.astype(smem.matrix.dtype)
        to_state, to_end = mosaic.product(smem.inverse, k), lax.exp(smem.vector[CHUNK - 1] - total)
        _publish(smem.matrix.at[:, :DIM], to_state * per_row(beta * to_end, to_state))
        plgpu.copy_smem_to_gmem(smem.matrix, matrix_ref.at[chunk, head])
        mosaic.store(decay_ref.at[chunk, head], lax.exp(total))

    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _invert(upper: Array, smem: _Shared) -> Array:
    """The inverse of the identity plus a strictly upper triangular matrix.

    Each round joins pairs of inverted diagonal blocks A and B, by filling in the corner between
    them with -A @ upper @ B. Unlike a power series, this has no term larger than the result.
    """
    row, column = mosaic.iota(_SQUARE, 0), mosaic.iota(_SQUARE, 1)

    def negated_corners(level: Array | int, x: Array) -> Array:
        return jnp.where(column >> level == (row >> level) ^ 1, -x, 0)

    def join(level: Array, inverse: Array) -> Array:
        _publish(smem.inverse, inverse)
        corners = negated_corners(level, mosaic.product(smem.inverse, smem.scores))
        return mosaic.add_product(inverse, corners.astype(UNIT), smem.inverse)

    _publish(smem.scores, upper)
    pairs = jnp.where(row != column, negated_corners(0, upper), 1)
    return lax.fori_loop(1, (CHUNK - 1).bit_length(), join, pairs)


def _publish(target: Ref, value: Array) -> None:
    """Store in shared memory, for the tensor cores or a copy to read."""
    target[...] = value.astype(target.dtype)
    plgpu.commit_smem()
