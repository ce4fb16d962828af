"""Takes a row's accepted tokens into its state, and verifies its new ones, all in float32.

A program takes one row and one key head. Each of that head's states stays in registers through all
the tokens, and is stored after the last accepted one.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float

from pallas_kernels.gated_delta.operands import DeltaShape, DeltaState, DeltaWeights, Pending
from pallas_kernels.gated_delta.plan import VerifyPlan
from pallas_kernels.gated_delta.portable import parts
from pallas_kernels.jax_internals import triton_call


def verify_delta(
    qkvz: Float[Array, "tokens key_heads qkvz"],
    ba: Float[Array, "tokens key_heads group_x2"],
    weights: DeltaWeights,
    state: DeltaState,
    pending: Pending,
    plan: VerifyPlan,
) -> tuple[Float[Array, "tokens values"], DeltaState, Pending]:
    shape, (rows, width) = DeltaShape.of(qkvz, ba, weights), pending.qkv.shape[:2]
    refs = [jax.new_ref(array) for array in (*state, *pending)]
    out = triton_call(
        qkvz,
        ba,
        weights.conv,
        weights.a_log,
        weights.dt_bias,
        weights.norm,
        plan.runs.table(),
        plan.accepted,
        *refs,
        kernel=_verify_rows,
        name="gated_delta_verify",
        out_type=jax.ShapeDtypeStruct((len(qkvz), shape.value_heads * shape.value_dim), qkvz.dtype),
        grid=(rows * shape.key_heads,),
        num_warps=8,
        num_stages=1,
        EPS=weights.eps,
        WIDTH=width,
        **parts.sizes(shape),
    )
    recurrent, conv, qkv, gates = map(jax.freeze, refs)
    out = jnp.where(plan.is_live[:, None], out, 0)
    return out, DeltaState(recurrent, conv), Pending(qkv, gates)


@triton.jit
def _verify_rows(
    qkvz_ptr: tl.tensor,
    ba_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    recurrent_ptr: tl.tensor,
    history_ptr: tl.tensor,
    pending_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    out_ptr: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    HISTORY: tl.constexpr,
) -> None:
    HEAD_CHANNELS: tl.constexpr = (2 + GROUP) * DIM
    CHANNELS: tl.constexpr = KEY_HEADS * HEAD_CHANNELS
    INPUTS: tl.constexpr = KEY_HEADS * 2 * (1 + GROUP) * DIM
    GATES: tl.constexpr = KEY_HEADS * 2 * GROUP
    row, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    start, length, entry, is_fresh = parts.load_run(runs_ptr, row)
    accepted, dim = tl.load(accepted_ptr + row), tl.arange(0, DIM)
    if length + accepted == 0:
        return

    qkvz_ptr += start * INPUTS + key_head * 2 * (1 + GROUP) * DIM
    ba_ptr += start * GATES + key_head * 2 * GROUP
    taps_ptr += key_head * HEAD_CHANNELS
    history_ptr += entry * HISTORY * CHANNELS + key_head * HEAD_CHANNELS
    pending_ptr += row * WIDTH * CHANNELS + key_head * HEAD_CHANNELS
    gates_ptr += row * WIDTH * GATES + key_head * 2 * GROUP
    out_ptr += (start * KEY_HEADS + key_head) * GROUP * DIM + dim
    window = history_ptr, pending_ptr, qkvz_ptr, accepted, is_fresh
    norm = tl.load(norm_ptr + dim).to(tl.float32)

    for member in range(GROUP):
        head, v_channel = key_head * GROUP + member, (2 + member) * DIM + dim
        state_ptr = recurrent_ptr + (entry * KEY_HEADS * GROUP + head) * DIM * DIM
        state_ptr += dim[:, None] * DIM + dim[None, :]
        state = tl.load(state_ptr, mask=~is_fresh, other=0.0)
        for index in range(accepted):
            k = _convolve(window, taps_ptr, index, DIM + dim, INPUTS, CHANNELS, HISTORY)
            v = _convolve(window, taps_ptr, index, v_channel, INPUTS, CHANNELS, HISTORY)
            own_ptr = gates_ptr + index * GATES + member
            state = _advance(state, k, v, tl.load(own_ptr), tl.load(own_ptr + GROUP))
        if (accepted > 0) | is_fresh:
            tl.store(state_ptr, state)
        tl.debug_barrier()  # Other threads may not have read the pending gates yet.

        for index in range(length):
            q = _convolve(window, taps_ptr, accepted + index, dim, INPUTS, CHANNELS, HISTORY)
            k = _convolve(window, taps_ptr, accepted + index, DIM + dim, INPUTS, CHANNELS, HISTORY)
            v = _convolve(window, taps_ptr, accepted + index, v_channel, INPUTS, CHANNELS, HISTORY)
            z = tl.load(qkvz_ptr + index * INPUTS + GROUP * DIM + v_channel).to(tl.float32)
            beta = tl.sigmoid(tl.load(ba_ptr + index * GATES + member).to(tl.float32))
            a = tl.load(ba_ptr + index * GATES + GROUP + member)
            log_decay = parts.log_decay(a, a_log_ptr + head, dt_bias_ptr + head)
            tl.store(gates_ptr + index * GATES + member, log_decay)
            tl.store(gates_ptr + index * GATES + GROUP + member, beta)

            state = _advance(state, k, v, log_decay, beta)
            out = tl.sum(state * (parts.l2_norm(q) * DIM**-0.5)[None, :], 1)
            out *= tl.rsqrt(tl.sum(out * out, 0) / DIM + EPS) * norm * parts.silu(z)
            target_ptr = out_ptr + (index * KEY_HEADS * GROUP + member) * DIM
            tl.store(target_ptr, out.to(out_ptr.dtype.element_ty))

    # The window moves on by the accepted tokens, oldest first, so each is read before it is lost.
    channel = tl.arange(0, triton.next_power_of_2(HEAD_CHANNELS))
    is_own = channel < HEAD_CHANNELS
    for place in range(HISTORY + length):
        x = _load(window, accepted + place, channel, is_own, INPUTS, CHANNELS, HISTORY)
        tl.debug_barrier()  # Other threads may not have read this place yet.
        first_ptr = tl.where(place < HISTORY, history_ptr, pending_ptr - HISTORY * CHANNELS)
        tl.store(first_ptr + place * CHANNELS + channel, x, mask=is_own)


@triton.jit
def _advance(
    state: tl.tensor, k: tl.tensor, v: tl.tensor, log_decay: tl.tensor, beta: tl.tensor
) -> tl.tensor:
    k = parts.l2_norm(k)[None, :]
    state *= tl.exp(log_decay)
    return state + (beta * (v - tl.sum(state * k, 1)))[:, None] * k


@triton.jit
def _convolve(
    window: tl.tuple,
    taps_ptr: tl.tensor,
    index: tl.tensor,
    channel: tl.tensor,
    INPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
) -> tl.tensor:
    """For the token at `index` among the accepted ones and the new ones."""
    total = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(HISTORY + 1):
        x = _load(window, index + tap, channel, True, INPUTS, CHANNELS, HISTORY)
        total += x.to(tl.float32) * tl.load(taps_ptr + tap * CHANNELS + channel).to(tl.float32)
    return parts.silu(total)


@triton.jit
def _load(
    window: tl.tuple,
    place: tl.tensor,
    channel: tl.tensor,
    is_own: tl.tensor,
    INPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
) -> tl.tensor:
    """The window is the history, then the accepted tokens, and then the new ones."""
    history_ptr, pending_ptr, qkvz_ptr, accepted, is_fresh = window
    token = place - HISTORY
    source_ptr = tl.where(
        token < accepted, pending_ptr + token * CHANNELS, qkvz_ptr + (token - accepted) * INPUTS
    )
    source_ptr = tl.where(token < 0, history_ptr + place * CHANNELS, source_ptr)
    return tl.load(source_ptr + channel, mask=((token >= 0) | ~is_fresh) & is_own, other=0.0)
