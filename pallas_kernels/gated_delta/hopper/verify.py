"""Takes a row's accepted tokens into its state, and verifies its new ones, all in float32.

A thread block takes one row and one key head, and each of its two warpgroups one band of that
head's states. A band stays in registers through all the tokens, and is stored after the last
accepted one. Loops run to the row's own counts, so a row without drafts does little extra work.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import mosaic
from pallas_kernels.gated_delta.hopper import vectors
from pallas_kernels.gated_delta.hopper.vectors import (
    BAND,
    BANDS,
    DIM,
    FIRST_V,
    HISTORY,
    K,
    Pools,
    Q,
)
from pallas_kernels.gated_delta.operands import L2_EPS, DeltaWeights, Pending
from pallas_kernels.gated_delta.plan import VerifyPlan
from pallas_kernels.jax_internals import writing_refs
from pallas_kernels.mosaic import Ref

_TOKENS_AT_ONCE = 4  # In the convolution, where each warp takes one.
_BUFFER_BYTES = 222 * 1024  # The shared memory that gates, barriers and alignment leave.


class _Inputs(NamedTuple):
    qkvz: Any
    ba: Any
    taps: Any
    a_log: Any
    dt_bias: Any
    norm: Any
    rows: Any
    is_live: Any


class _Shared(NamedTuple):
    bands: Ref
    window: Ref  # The convolution's inputs: the history, the accepted tokens, and the new ones.
    qkv: Ref  # Of the accepted tokens and the new ones. Each new token's result replaces its v.
    old_gates: Ref
    new_gates: Ref
    band_ready: Ref
    inputs_ready: Ref
    prepared: Ref
    finished: Ref


class _Block(NamedTuple):
    """One thread block's part of the operands."""

    start: Array
    length: Array
    accepted: Array
    is_fresh: Array
    key_head: Array
    states: Ref  # [group, DIM, DIM]
    history: Ref  # [HISTORY, members, DIM]
    pending_qkv: Ref  # [width, members, DIM]
    pending_gates: Ref  # [width, 2 x group]


def fits_shared_memory(pending: Pending) -> bool:
    """Every width up to 16 does, with up to four value heads for each key head."""
    places, channels = _places(pending.qkv.shape[1]), pending.qkv.shape[3]
    window = (HISTORY + places) * channels * pending.qkv.dtype.itemsize
    return window + 4 * (BANDS * BAND * DIM + places * channels) <= _BUFFER_BYTES


def _places(width: int) -> int:
    """For the accepted tokens and the new ones."""
    return pl.cdiv(2 * width, _TOKENS_AT_ONCE) * _TOKENS_AT_ONCE


def verify_rows(
    qkvz: Float[Array, "tokens key_heads members dim"],
    ba: Float[Array, "tokens key_heads group_x2"],
    taps: Float[Array, "conv_width key_heads qkv dim"],
    weights: DeltaWeights,
    pools: Pools,
    pending: Pending,
    plan: VerifyPlan,
) -> tuple[Float[Array, "tokens key_heads group dim"], Pending]:
    (rows, width, key_heads, _), tokens, group = pending.qkv.shape, len(qkvz), ba.shape[2] // 2
    members, places = FIRST_V + group, _places(width)
    plain = partial(plgpu.SMEM, transforms=())
    shared = _Shared(
        bands=plain((BANDS, BAND, DIM), jnp.float32),
        window=plain((HISTORY + places, members, DIM), qkvz.dtype),
        qkv=plain((places, members, DIM), jnp.float32),
        old_gates=plain((width, 2 * group), jnp.float32),
        new_gates=plain((width, 2 * group), jnp.float32),
        band_ready=plgpu.Barrier(num_barriers=BANDS),
        inputs_ready=plgpu.Barrier(num_arrivals=width + 2),
        prepared=plgpu.Barrier(num_arrivals=BANDS),
        finished=plgpu.Barrier(num_arrivals=BANDS),
    )
    qkv_ref = jax.new_ref(pending.qkv.reshape(rows, width, key_heads, members, DIM))
    gates_ref = jax.new_ref(pending.gates)
    kernel = plgpu.kernel(
        partial(_kernel, pools, qkv_ref, gates_ref, weights.eps),
        out_type=jax.ShapeDtypeStruct((tokens, key_heads, group, DIM), qkvz.dtype),
        grid=(rows * key_heads,),
        grid_names=("block",),
        num_threads=BANDS,
        thread_name="band",
        scratch_types=[shared],
        compiler_params=mosaic.options(reduction_scratch_bytes=0),
        kernel_name="delta_verify",
    )
    params = taps, weights.a_log, weights.dt_bias, weights.norm
    inputs = _Inputs(qkvz, ba, *params, plan.table(), plan.is_live.astype(jnp.int32))
    out = writing_refs(kernel)(inputs)
    return out, Pending(jax.freeze(qkv_ref).reshape(pending.qkv.shape), jax.freeze(gates_ref))


def _kernel(
    pools: Pools,
    qkv_ref: Ref,
    gates_ref: Ref,
    eps: float,
    refs: _Inputs,
    out_ref: Ref,
    smem: _Shared,
) -> None:
    (_, key_heads, group, _), band = out_ref.shape, lax.axis_index("band")
    row, key_head = mosaic.divide(lax.axis_index("block"), key_heads)
    start, length, entry, is_fresh, accepted = (refs.rows[row, field] for field in range(5))
    block = _Block(
        start=start,
        length=length,
        accepted=accepted,
        is_fresh=is_fresh > 0,
        key_head=key_head,
        states=pools.recurrent.at[entry, pl.ds(key_head * group, group)],
        history=pools.conv.at[entry, :, key_head],
        pending_qkv=qkv_ref.at[row, :, key_head],
        pending_gates=gates_ref.at[row, :, key_head],
    )

    @pl.when(length + accepted > 0)
    def verify() -> None:
        _fetch_band(block, smem, 0, band)
        pl.when(band == 0)(lambda: _convolve(refs, block, smem))
        pl.when(band == 1)(lambda: _prepare_gates(refs, block, smem))
        _meet(smem.prepared)
        pl.loop(0, group)(lambda member: _advance_band(block, smem, member, band))
        _meet(smem.finished)

        @pl.loop(band, length, step=BANDS)
        def normalise(index: Array) -> None:
            results = smem.qkv.at[accepted + index, pl.ds(FIRST_V, group)]
            z = refs.qkvz.at[start + index, key_head, pl.ds(FIRST_V + group, group)]
            gain = vectors.load_gain(z, refs.norm)
            out = vectors.load_normalised(results, eps) * gain
            mosaic.store(out_ref.at[start + index, key_head], out)

        pl.when(band == 0)(lambda: plgpu.wait_smem_to_gmem(0, wait_read_only=True))

    # Padding tokens belong to no row, so each row clears those in an equal share of the batch.
    tokens = out_ref.shape[0]
    share = pl.cdiv(tokens, refs.rows.shape[0])

    @pl.loop(band, share, step=BANDS)
    def clear(offset: Array) -> None:
        token = row * share + offset
        is_padding = (token < tokens) & (refs.is_live[jnp.minimum(token, tokens - 1)] == 0)
        pl.when(is_padding)(lambda: vectors.clear(out_ref.at[token, key_head]))


def _meet(barrier: Ref) -> None:
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


def _fetch_band(block: _Block, smem: _Shared, member: Array | int, band: Array) -> None:
    source = block.states.at[member, pl.ds(band * BAND, BAND)]
    plgpu.copy_gmem_to_smem(source, smem.bands.at[band], smem.band_ready.at[band])


def _fetch_inputs(refs: _Inputs, block: _Block, smem: _Shared) -> None:
    width, members, _ = block.pending_qkv.shape
    copy = partial(plgpu.copy_gmem_to_smem, barrier=smem.inputs_ready)
    copy(block.history, smem.window.at[pl.ds(0, HISTORY)])
    for index in range(width):  # A rejected token goes behind the new ones, where it is not used.
        place = HISTORY + index + width * (index >= block.accepted).astype(jnp.int32)
        copy(block.pending_qkv.at[index], smem.window.at[place])
    # A row without tokens may start past the batch's end.
    start, height = jnp.where(block.length > 0, block.start, 0), min(width, refs.qkvz.shape[0])
    new = refs.qkvz.at[pl.ds(start, height), block.key_head, pl.ds(0, members)]
    copy(new, smem.window.at[pl.ds(HISTORY + block.accepted, height)])


def _convolve(refs: _Inputs, block: _Block, smem: _Shared) -> None:
    """Fills `smem.qkv`. Also starts to store the new history, and the new pending tokens."""
    (width, members, _), window = block.pending_qkv.shape, smem.window
    layout, shape = vectors.head_layout(_TOKENS_AT_ONCE), (_TOKENS_AT_ONCE, DIM)
    _fetch_inputs(refs, block, smem)
    own_taps = refs.taps.at[:, block.key_head]
    taps = [
        [mosaic.load_row(own_taps.at[tap, member], shape, layout) for tap in range(HISTORY + 1)]
        for member in range(members)
    ]
    plgpu.barrier_wait(smem.inputs_ready)

    @pl.when(block.is_fresh)
    def forget() -> None:
        for age in range(HISTORY):
            vectors.clear(window.at[age])

    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(window.at[pl.ds(block.accepted, HISTORY)], block.history)
    plgpu.copy_smem_to_gmem(window.at[pl.ds(HISTORY + block.accepted, width)], block.pending_qkv)

    @pl.loop(0, block.accepted + block.length, step=_TOKENS_AT_ONCE)
    def convolve_tokens(first: Array) -> None:
        def convolved(member: int) -> Array:
            terms = [
                mosaic.load_wide(window.at[pl.ds(first + tap, _TOKENS_AT_ONCE), member], layout) * x
                for tap, x in enumerate(taps[member])
            ]
            x = vectors.silu(sum(terms[1:], terms[0]))
            if member >= FIRST_V:
                return x
            factor = lax.rsqrt((x * x).sum(axis=1) + L2_EPS) * (DIM**-0.5 if member == Q else 1.0)
            return x * mosaic.along_rows(factor, x, layout)

        # Every load comes before the first store, so that their latencies overlap.
        for member, x in enumerate([convolved(member) for member in range(members)]):
            mosaic.store(smem.qkv.at[pl.ds(first, _TOKENS_AT_ONCE), member], x)


def _prepare_gates(refs: _Inputs, block: _Block, smem: _Shared) -> None:
    """Fills both of the gates in `smem`. The new ones also become the pending ones."""
    width, group = smem.new_gates.shape[0], block.states.shape[0]
    layout = mosaic.rows_in_warps(width, lanes=2, run=1)
    old, new = mosaic.load_wide(block.pending_gates, layout), {}
    for index in range(width):
        ba = refs.ba.at[jnp.minimum(block.start + index, refs.ba.shape[0] - 1)]
        for member in range(group):
            gates = vectors.load_gates(ba, refs.a_log, refs.dt_bias, block.key_head, member)
            new[index, member], new[index, group + member] = gates
    mosaic.store(smem.old_gates, old)
    for place, gate in new.items():
        smem.new_gates[place] = gate
    mosaic.store(block.pending_gates, mosaic.load_wide(smem.new_gates, layout))


def _advance_band(block: _Block, smem: _Shared, member: Array, band: Array) -> None:
    group, rows = block.states.shape[0], pl.ds(band * BAND, BAND)
    layout = mosaic.rows_in_warps(BAND, lanes=8, run=4)
    plgpu.barrier_wait(smem.band_ready.at[band])
    state = mosaic.load_wide(smem.bands.at[band], layout)

    @pl.when(member + 1 < group)
    def refill() -> None:
        plgpu.commit_smem()  # Orders the reads of the band before the next copy.
        _fetch_band(block, smem, member + 1, band)

    def advance(state: Array, token: Ref, gates: Ref) -> Array:
        k = mosaic.load_row(token.at[K], state.shape, layout)
        v = mosaic.load_wide(token.at[FIRST_V + member, rows], layout.reduce(1))
        state *= lax.exp(gates[member])
        update = (v - (state * k).sum(axis=1)) * gates[group + member]
        return state + mosaic.along_rows(update, state, layout) * k

    def take_in(index: Array, state: Array) -> Array:
        return advance(state, smem.qkv.at[index], smem.old_gates.at[index])

    def verify(index: Array, state: Array) -> Array:
        token = smem.qkv.at[block.accepted + index]
        state = advance(state, token, smem.new_gates.at[index])
        q = mosaic.load_row(token.at[Q], state.shape, layout)
        mosaic.store(token.at[FIRST_V + member, rows], (state * q).sum(axis=1))
        return state

    state = lax.fori_loop(0, block.accepted, take_in, jnp.where(block.is_fresh, 0, state))
    has_changed = (block.accepted > 0) | block.is_fresh
    pl.when(has_changed)(lambda: mosaic.store(block.states.at[member, rows], state))
    lax.fori_loop(0, block.length, verify, state)
