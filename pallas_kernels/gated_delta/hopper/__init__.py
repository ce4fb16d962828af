"""Gated DeltaNet for sm_90, in Pallas (Mosaic GPU).

Rows of one token take one kernel, `recurrent`. Longer rows go through four more, in chunks:

    convolve  q, k and v, laid out by chunk, with zeros past each chunk's end
    solve     how each token changes its chunk's outputs and the state, whatever that state is
    scan      the only serial part: carries a row's state from chunk to chunk
    finish    the gated norm, which also puts the tokens back in the batch's order

Every thread block of these is a single warpgroup, and no two write to the same place.
Drafts take one kernel of their own, `verify`, or XLA if its shared memory cannot hold them.
"""

import jax
from jaxtyping import Array, Float

from pallas_kernels.gated_delta import xla
from pallas_kernels.gated_delta.hopper.convolve import convolve_chunks
from pallas_kernels.gated_delta.hopper.finish import finish_chunks
from pallas_kernels.gated_delta.hopper.recurrent import advance_singles
from pallas_kernels.gated_delta.hopper.scan import scan_chunks
from pallas_kernels.gated_delta.hopper.solve import solve_chunks
from pallas_kernels.gated_delta.hopper.vectors import DIM, Pools
from pallas_kernels.gated_delta.hopper.verify import fits_shared_memory, verify_rows
from pallas_kernels.gated_delta.operands import DeltaState, DeltaWeights, Pending
from pallas_kernels.gated_delta.plan import DeltaPlan, VerifyPlan


def gated_delta(
    qkvz: Float[Array, "tokens key_heads qkvz"],
    ba: Float[Array, "tokens key_heads group_x2"],
    weights: DeltaWeights,
    state: DeltaState,
    plan: DeltaPlan,
) -> tuple[Float[Array, "tokens values"], DeltaState]:
    qkvz, taps, pools = _by_member(qkvz, weights, state)
    out = None
    if plan.chunks is not None:
        qk, v = convolve_chunks(qkvz, taps, pools.conv, plan)
        effects = solve_chunks(qk, ba, weights, plan.chunks, v.dtype)
        scanned = scan_chunks(qk, v, effects, pools.recurrent, plan)
        out = finish_chunks(scanned, qkvz, weights, plan.chunks)
    out = advance_singles(qkvz, ba, taps, weights, pools, plan.singles, out)
    return out.reshape(len(out), -1), _freeze(pools, state)


def verify_delta(
    qkvz: Float[Array, "tokens key_heads qkvz"],
    ba: Float[Array, "tokens key_heads group_x2"],
    weights: DeltaWeights,
    state: DeltaState,
    pending: Pending,
    plan: VerifyPlan,
) -> tuple[Float[Array, "tokens values"], DeltaState, Pending]:
    if not fits_shared_memory(pending):
        return xla.verify_delta(qkvz, ba, weights, state, pending, plan)
    qkvz, taps, pools = _by_member(qkvz, weights, state)
    out, pending = verify_rows(qkvz, ba, taps, weights, pools, pending, plan)
    return out.reshape(len(out), -1), _freeze(pools, state), pending


def _by_member(qkvz: Array, weights: DeltaWeights, state: DeltaState) -> tuple[Array, Array, Pools]:
    """The tokens, the convolution's taps and the pools, as the kernels view them."""
    tokens, key_heads, _ = qkvz.shape
    qkvz = qkvz.reshape(tokens, key_heads, -1, DIM)
    conv = state.conv.view(qkvz.dtype).reshape(*state.conv.shape[:2], key_heads, -1, DIM)
    taps = weights.conv.reshape(-1, *conv.shape[2:])
    return qkvz, taps, Pools(jax.new_ref(state.recurrent), jax.new_ref(conv))


def _freeze(pools: Pools, like: DeltaState) -> DeltaState:
    conv = jax.freeze(pools.conv).reshape(like.conv.shape).view(like.conv.dtype)
    return DeltaState(jax.freeze(pools.recurrent), conv)
