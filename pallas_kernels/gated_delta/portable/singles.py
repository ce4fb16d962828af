"""One step of the recurrence for each row of one token, all in float32.

A program takes one row and one key head, since that head's value heads share the history of q
and k. It reads and writes each of their states once.
"""

import jax
import triton
import triton.language as tl
from jaxtyping import Array, Float

from pallas_kernels.gated_delta.operands import DeltaShape, DeltaState, DeltaWeights
from pallas_kernels.gated_delta.plan import Runs
from pallas_kernels.gated_delta.portable import parts
from pallas_kernels.jax_internals import triton_call


def advance_singles(
    qkvz: Float[Array, "tokens key_heads qkvz"],
    ba: Float[Array, "tokens key_heads group_x2"],
    weights: DeltaWeights,
    state: DeltaState,
    singles: Runs,
    out: Float[Array, "tokens values"] | None,
) -> tuple[Float[Array, "tokens values"], DeltaState]:
    """Fill in the singles' tokens of `out`. Without one, single i is token i."""
    shape = DeltaShape.of(qkvz, ba, weights)
    refs = [jax.new_ref(array) for array in (*state, out) if array is not None]
    new_out = jax.ShapeDtypeStruct((len(qkvz), shape.value_heads * shape.value_dim), qkvz.dtype)
    results = triton_call(
        qkvz,
        ba,
        weights.conv,
        weights.a_log,
        weights.dt_bias,
        weights.norm,
        singles.table(),
        *refs,
        kernel=_advance_singles,
        name="gated_delta_singles",
        out_type=[new_out] if out is None else [],
        grid=(len(singles.start) * shape.key_heads,),
        num_warps=8,
        num_stages=1,
        EPS=weights.eps,
        IS_DECODE=out is None,
        **parts.sizes(shape),
    )
    recurrent, conv, filled = [jax.freeze(ref) for ref in refs] + results
    return filled, DeltaState(recurrent, conv)


@triton.jit
def _advance_singles(
    qkvz_ptr: tl.tensor,
    ba_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    singles_ptr: tl.tensor,
    recurrent_ptr: tl.tensor,
    history_ptr: tl.tensor,
    out_ptr: tl.tensor,
    EPS: tl.constexpr,
    IS_DECODE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    HISTORY: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = KEY_HEADS * (2 + GROUP) * DIM
    token, length, entry, is_fresh = parts.load_run(singles_ptr, tl.program_id(0) // KEY_HEADS)
    key_head, dim = tl.program_id(0) % KEY_HEADS, tl.arange(0, DIM)
    out_ptr += (token * KEY_HEADS + key_head) * GROUP * DIM + dim
    if length == 0:
        if IS_DECODE:
            for member in tl.static_range(GROUP):
                tl.store(out_ptr + member * DIM, 0.0)
        return

    qkvz_ptr += (token * KEY_HEADS + key_head) * 2 * (1 + GROUP) * DIM
    ba_ptr += (token * KEY_HEADS + key_head) * 2 * GROUP
    taps_ptr += key_head * (2 + GROUP) * DIM
    history_ptr += entry * HISTORY * CHANNELS + key_head * (2 + GROUP) * DIM
    sources = qkvz_ptr, history_ptr, taps_ptr, is_fresh
    q = parts.l2_norm(_convolve(sources, dim, CHANNELS, HISTORY)) * DIM**-0.5
    k = parts.l2_norm(_convolve(sources, DIM + dim, CHANNELS, HISTORY))
    norm = tl.load(norm_ptr + dim).to(tl.float32)

    for member in range(GROUP):
        head = key_head * GROUP + member
        state_ptr = recurrent_ptr + (entry * KEY_HEADS * GROUP + head) * DIM * DIM
        state_ptr += dim[:, None] * DIM + dim[None, :]
        state = tl.load(state_ptr, mask=~is_fresh, other=0.0)
        v = _convolve(sources, (2 + member) * DIM + dim, CHANNELS, HISTORY)
        z = tl.load(qkvz_ptr + (2 + GROUP + member) * DIM + dim).to(tl.float32)
        beta = tl.sigmoid(tl.load(ba_ptr + member).to(tl.float32))
        a = tl.load(ba_ptr + GROUP + member)

        state *= tl.exp(parts.log_decay(a, a_log_ptr + head, dt_bias_ptr + head))
        update = beta * (v - tl.sum(state * k[None, :], 1))
        state += update[:, None] * k[None, :]
        tl.store(state_ptr, state)
        out = tl.sum(state * q[None, :], 1)
        out *= tl.rsqrt(tl.sum(out * out, 0) / DIM + EPS) * norm * parts.silu(z)
        tl.store(out_ptr + member * DIM, out.to(out_ptr.dtype.element_ty))
    parts.push_history(history_ptr, qkvz_ptr, length, is_fresh, KEY_HEADS, GROUP, DIM, HISTORY)


@triton.jit
def _convolve(
    sources: tl.tuple, channel: tl.tensor, CHANNELS: tl.constexpr, HISTORY: tl.constexpr
) -> tl.tensor:
    token_ptr, history_ptr, taps_ptr, is_fresh = sources
    tap = tl.load(taps_ptr + HISTORY * CHANNELS + channel).to(tl.float32)
    total = tl.load(token_ptr + channel).to(tl.float32) * tap
    for place in tl.static_range(HISTORY):
        earlier = tl.load(history_ptr + place * CHANNELS + channel, mask=~is_fresh, other=0.0)
        tap = tl.load(taps_ptr + place * CHANNELS + channel).to(tl.float32)
        total += earlier.to(tl.float32) * tap
    return parts.silu(total)
