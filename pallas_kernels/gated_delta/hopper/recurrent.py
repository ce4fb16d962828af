"""One step of the recurrence, with the convolution, the gates and the norms, all in float32.

A thread block takes one token and one key head, so it alone touches that head's history. The states
of its value heads stream through a ring in shared memory, and are read once and written once.
"""

import math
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
from pallas_kernels.gated_delta.hopper.launch import (
    ENTRY,
    IS_FRESH,
    LENGTH,
    START,
    for_each_item,
    launch,
)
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
from pallas_kernels.gated_delta.operands import L2_EPS, DeltaWeights
from pallas_kernels.gated_delta.plan import Runs
from pallas_kernels.jax_internals import writing_refs
from pallas_kernels.mosaic import Ref

# With two stages, three thread blocks share a multiprocessor. One that is alone can have six.
_FEW_STAGES, _MOST_STAGES = 2, 6


class _Inputs(NamedTuple):
    qkvz: Any
    ba: Any
    taps: Any
    a_log: Any
    dt_bias: Any
    norm: Any
    singles: Any


class _Shared(NamedTuple):
    bands: Ref
    ready: Ref
    qkv: Ref
    gates: Ref  # The decay and beta of each value head.
    results: Ref


def advance_singles(
    qkvz: Float[Array, "tokens key_heads members dim"],
    ba: Float[Array, "tokens key_heads group_x2"],
    taps: Float[Array, "conv_width key_heads qkv dim"],
    weights: DeltaWeights,
    pools: Pools,
    singles: Runs,
    out: Float[Array, "tokens key_heads group dim"] | None,
) -> Float[Array, "tokens key_heads group dim"]:
    """Writes the singles' tokens into `out`. Without that, single i must be token i."""
    tokens, key_heads, group = *qkvz.shape[:2], ba.shape[2] // 2
    items = len(singles.start) * key_heads
    is_alone = items <= mosaic.multiprocessors()
    stages = min(group * BANDS, _MOST_STAGES if is_alone else _FEW_STAGES)
    shared = _Shared(
        bands=plgpu.SMEM((stages, BAND, DIM), jnp.float32, transforms=()),
        ready=plgpu.Barrier(num_barriers=stages),
        qkv=plgpu.SMEM((FIRST_V + group, DIM), jnp.float32, transforms=()),
        gates=plgpu.SMEM((group, 2), jnp.float32, transforms=()),
        results=plgpu.SMEM((group, DIM), jnp.float32, transforms=()),
    )
    inputs = _Inputs(qkvz, ba, taps, weights.a_log, weights.dt_bias, weights.norm, singles.table())
    if out is None:
        kernel = plgpu.kernel(
            partial(_decode_kernel, pools, weights.eps),
            out_type=jax.ShapeDtypeStruct((tokens, key_heads, group, DIM), qkvz.dtype),
            grid=(items,),
            grid_names=("block",),
            scratch_types=[shared],
            compiler_params=mosaic.options(reduction_scratch_bytes=0),
            kernel_name="delta_decode",
        )
        return writing_refs(kernel)(inputs)
    out_ref = jax.new_ref(out)
    kernel = partial(_ragged_kernel, pools, weights.eps, out_ref)
    launch(kernel, "delta_singles", items, per_sm=6, out_type=(), scratch_types=[shared])(inputs)
    return jax.freeze(out_ref)


def _decode_kernel(pools: Pools, eps: float, refs: _Inputs, out_ref: Ref, smem: _Shared) -> None:
    """Padding may come between live rows here, and has to be cleared."""
    single, key_head = mosaic.divide(lax.axis_index("block"), out_ref.shape[1])
    is_live = refs.singles[single, LENGTH] > 0
    pl.when(is_live)(lambda: _advance(pools, eps, refs, out_ref, smem, single, key_head))
    pl.when(~is_live)(lambda: vectors.clear(out_ref.at[single, key_head]))


def _ragged_kernel(pools: Pools, eps: float, out_ref: Ref, refs: _Inputs, smem: _Shared) -> None:
    @for_each_item(refs.singles, out_ref.shape[1])
    def advance(single: Array, key_head: Array) -> None:
        _advance(pools, eps, refs, out_ref, smem, single, key_head)
        plgpu.commit_smem()  # Orders the reads of the ring before the next copies.


def _advance(
    pools: Pools,
    eps: float,
    refs: _Inputs,
    out_ref: Ref,
    smem: _Shared,
    single: Array,
    key_head: Array,
) -> None:
    token, entry, is_fresh = (refs.singles[single, field] for field in (START, ENTRY, IS_FRESH))
    group = out_ref.shape[2]
    stages, steps = smem.bands.shape[0], group * BANDS

    def band_of(step: Array | int) -> Ref:
        member, band = mosaic.divide(jnp.int32(step), BANDS)
        return pools.recurrent.at[entry, key_head * group + member, pl.ds(band * BAND, BAND)]

    def fetch(step: Array | int, stage: Array | int) -> None:
        plgpu.copy_gmem_to_smem(band_of(step), smem.bands.at[stage], smem.ready.at[stage])

    for stage in range(stages):
        fetch(stage, stage)
    # Every load comes before the first store, so that their latencies overlap.
    own = refs.qkvz.at[token, key_head]
    gain = vectors.load_gain(own.at[pl.ds(FIRST_V + group, group)], refs.norm)
    gates = [_gates(refs, token, key_head, member) for member in range(group)]
    history = pools.conv.at[entry, :, key_head]
    _convolve(own, refs.taps.at[:, key_head], history, is_fresh > 0, smem.qkv)
    for member, (decay, beta) in enumerate(gates):
        smem.gates[member, 0], smem.gates[member, 1] = decay, beta

    layout = mosaic.rows_in_warps(BAND, lanes=8, run=4)
    q = _load_unit(smem.qkv.at[Q], layout) * DIM**-0.5
    k = _load_unit(smem.qkv.at[K], layout)

    @pl.loop(0, steps)
    def advance_band(step: Array) -> None:
        (member, band), stage = mosaic.divide(step, BANDS), lax.rem(step, stages)
        rows, decay = pl.ds(band * BAND, BAND), smem.gates[member, 0]
        v = mosaic.load_wide(smem.qkv.at[FIRST_V + member, rows], layout.reduce(1))
        plgpu.barrier_wait(smem.ready.at[stage])
        state = mosaic.load_wide(smem.bands.at[stage], layout)

        @pl.when(step + stages < steps)
        def refill() -> None:
            plgpu.commit_smem()  # Orders the reads of the stage before the next copy.
            fetch(step + stages, stage)

        state = jnp.where(is_fresh > 0, 0, state) * decay
        update = (v - (state * k).sum(axis=1)) * smem.gates[member, 1]
        state += mosaic.along_rows(update, state, layout) * k
        mosaic.store(band_of(step), state)
        mosaic.store(smem.results.at[member, rows], (state * q).sum(axis=1))

    mosaic.store(out_ref.at[token, key_head], vectors.load_normalised(smem.results, eps) * gain)


def _convolve(token_ref: Ref, taps_ref: Ref, history_ref: Ref, is_fresh: Array, qkv: Ref) -> None:
    """Also moves the history on by a token. Each thread overwrites only what it has read itself."""
    members = qkv.shape[0]
    layout = plgpu.Layout.WG_STRIDED(qkv.shape, vec_size=math.gcd(members, 4))
    load = partial(mosaic.load_wide, layout=layout)
    window = [jnp.where(is_fresh, 0, load(history_ref.at[age])) for age in range(HISTORY)]
    window.append(load(token_ref.at[pl.ds(0, members)]))
    terms = [x * load(taps_ref.at[tap]) for tap, x in enumerate(window)]
    mosaic.store(qkv, vectors.silu(sum(terms[1:], terms[0])))
    for age, x in enumerate(window[1:]):
        mosaic.store(history_ref.at[age], x)


def _load_unit(vector_ref: Ref, layout: Any) -> Array:
    """The vector over its length, in every row of a band."""
    x = mosaic.load_wide(vector_ref, layout.reduce(0))
    x *= lax.rsqrt((x * x).sum() + L2_EPS)
    return plgpu.layout_cast(lax.broadcast_in_dim(x, (BAND, DIM), [1]), layout)


def _gates(refs: _Inputs, token: Array, key_head: Array, member: int) -> tuple[Array, Array]:
    """A value head's decay and beta."""
    gate_refs = refs.ba.at[token], refs.a_log, refs.dt_bias
    log_decay, beta = vectors.load_gates(*gate_refs, key_head, member)
    return lax.exp(log_decay), beta
