"""The part of each chunk's work that does not depend on the state, for all chunks at once.

A program takes one chunk and one key head. Results are stored by token, so a short or spare chunk
takes no room. Keys have unit length, so all that is made of them alone lies between -1 and 1. It
is held in float16, whose three further bits matter where keys repeat.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float16, Float32

from pallas_kernels.gated_delta.operands import DeltaShape, DeltaWeights
from pallas_kernels.gated_delta.plan import CHUNK, DeltaPlan
from pallas_kernels.gated_delta.portable import parts
from pallas_kernels.jax_internals import triton_call

# This leaves 1e-13 of the state. A stronger decay would only make the running sums imprecise.
_LEAST_LOG_DECAY = tl.constexpr(-30.0)
_LEVELS = tl.constexpr(CHUNK.bit_length() - 1)


class Prepared(NamedTuple):
    """Defined for the tokens of long rows. `chunk` runs over the tokens of a token's own chunk."""

    qk: Float16[Array, "tokens key_heads 2 dim"]  # Both of unit length.
    v: Float[Array, "tokens value_heads dim"]
    # Turns the errors of the state at the chunk's start, v - S @ k, into the tokens' updates.
    solver: Float16[Array, "tokens value_heads chunk"]
    scores: Float16[Array, "tokens value_heads chunk"]  # Each update's weight in the output.
    log_decay: Float32[Array, "tokens value_heads"]  # Since the chunk's start.


def prepare_chunks(
    qkvz: Float[Array, "tokens key_heads qkvz"],
    ba: Float[Array, "tokens key_heads group_x2"],
    weights: DeltaWeights,
    history: Float[Array, "entries history channels"],
    plan: DeltaPlan,
) -> Prepared:
    assert plan.chunks is not None
    shape, tokens = DeltaShape.of(qkvz, ba, weights), len(qkvz)

    def by_token(dtype: DTypeLike, *sizes: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((tokens, *sizes), dtype)

    results = triton_call(
        qkvz,
        ba,
        weights.conv,
        weights.a_log,
        weights.dt_bias,
        history,
        plan.chunks.table(),
        plan.chunk_offset,
        kernel=_prepare_chunks,
        name="gated_delta_prepare",
        out_type=(
            by_token(jnp.float16, shape.key_heads, 2, shape.key_dim),
            by_token(qkvz.dtype, shape.value_heads, shape.value_dim),
            by_token(jnp.float16, shape.value_heads, CHUNK),
            by_token(jnp.float16, shape.value_heads, CHUNK),
            by_token(jnp.float32, shape.value_heads),
        ),
        grid=(len(plan.chunks.start) * shape.key_heads,),
        num_warps=8,
        num_stages=1,
        CHUNK=CHUNK,
        **parts.sizes(shape),
    )
    return Prepared(*results)


@triton.jit
def _prepare_chunks(
    qkvz_ptr: tl.tensor,
    ba_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    history_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    qk_ptr: tl.tensor,
    v_ptr: tl.tensor,
    solver_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    log_decay_ptr: tl.tensor,
    CHUNK: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    HISTORY: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = KEY_HEADS * (2 + GROUP) * DIM
    INPUTS: tl.constexpr = KEY_HEADS * 2 * (1 + GROUP) * DIM
    dtype: tl.constexpr = qkvz_ptr.dtype.element_ty
    chunk, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    start, length, entry, is_fresh = parts.load_run(chunks_ptr, chunk)
    if length == 0:
        return

    within, dim = tl.arange(0, CHUNK), tl.arange(0, DIM)[None, :]
    row, column, is_live = within[:, None], within[None, :], within < length
    qkvz_ptr += start * INPUTS + key_head * 2 * (1 + GROUP) * DIM
    taps_ptr += key_head * (2 + GROUP) * DIM
    history_ptr += entry * HISTORY * CHANNELS + key_head * (2 + GROUP) * DIM
    sources = qkvz_ptr, history_ptr, taps_ptr, tl.load(offsets_ptr + chunk), length, is_fresh

    qk_ptr += (start * KEY_HEADS + key_head) * 2 * DIM + (row * KEY_HEADS * 2 * DIM + dim)
    q = parts.l2_norm(_convolve(sources, row, dim, INPUTS, CHANNELS, HISTORY)).to(tl.float16)
    tl.store(qk_ptr, q, mask=row < length)
    k = parts.l2_norm(_convolve(sources, row, DIM + dim, INPUTS, CHANNELS, HISTORY)).to(tl.float16)
    tl.store(qk_ptr + DIM, k, mask=row < length)
    q_k, k_k = tl.dot(q, tl.trans(k)), tl.dot(k, tl.trans(k))

    ba_ptr += ((start + within) * KEY_HEADS + key_head) * 2 * GROUP
    for member in range(GROUP):
        head = key_head * GROUP + member
        beta = tl.sigmoid(tl.load(ba_ptr + member, mask=is_live, other=0.0).to(tl.float32))
        a = tl.load(ba_ptr + GROUP + member, mask=is_live, other=0.0)
        log_decay = parts.log_decay(a, a_log_ptr + head, dt_bias_ptr + head)
        log_decay = tl.cumsum(tl.maximum(log_decay, _LEAST_LOG_DECAY), 0)
        spans = tl.where(row >= column, log_decay[:, None] - log_decay[None, :], float("-inf"))
        between = tl.exp(spans)

        vector = (start + within) * KEY_HEADS * GROUP + head
        tl.store(log_decay_ptr + vector, log_decay, mask=is_live)
        square = vector[:, None] * CHUNK + column
        tl.store(scores_ptr + square, (q_k * between).to(tl.float16), mask=row < length)
        solver = _invert(k_k * between * beta[:, None], CHUNK) * beta[None, :]
        tl.store(solver_ptr + square, solver.to(tl.float16), mask=row < length)

    for member in range(GROUP):
        v = _convolve(sources, row, (2 + member) * DIM + dim, INPUTS, CHANNELS, HISTORY)
        own_ptr = v_ptr + ((start * KEY_HEADS + key_head) * GROUP + member) * DIM
        tl.store(own_ptr + (row * KEY_HEADS * GROUP * DIM + dim), v.to(dtype), mask=row < length)


@triton.jit
def _convolve(
    sources: tl.tuple,
    row: tl.tensor,
    channel: tl.tensor,
    INPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
) -> tl.tensor:
    """Rows past the chunk's length are zeros, since their tokens are another sequence's."""
    tokens_ptr, history_ptr, taps_ptr, offset, length, is_fresh = sources
    total = tl.zeros((row.shape[0], channel.shape[1]), tl.float32)
    for place in tl.static_range(HISTORY + 1):
        token = row + place - HISTORY
        is_new = offset + token >= 0
        x = tl.load(tokens_ptr + (token * INPUTS + channel), (row < length) & is_new, other=0.0)
        if place < HISTORY:
            is_old = (row < length) & ~is_new & ~is_fresh
            x += tl.load(history_ptr + ((row + place) * CHANNELS + channel), is_old, other=0.0)
        total += x.to(tl.float32) * tl.load(taps_ptr + place * CHANNELS + channel).to(tl.float32)
    return parts.silu(total)


@triton.jit
def _invert(lower: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus the part of `lower` below its diagonal, as in rule.py."""
    row, column = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    apart = tl.where(row > column, row ^ column, 0)
    inverse = tl.where(row == column, 1.0, tl.where(apart == 1, -lower, 0.0))
    lower = lower.to(tl.float16)
    for level in range(1, _LEVELS):
        corners, blocks = tl.where(apart >> level == 1, lower, 0.0), inverse.to(tl.float16)
        inverse -= tl.dot(tl.dot(blocks, corners).to(tl.float16), blocks)
    return inverse
