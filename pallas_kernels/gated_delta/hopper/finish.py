"""The gated norm of the long rows' outputs. A thread block takes one token, and fetches it from its
place in a chunk, so nothing is ever written past a row's end."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from pallas_kernels import mosaic
from pallas_kernels.gated_delta.hopper import vectors
from pallas_kernels.gated_delta.hopper.vectors import DIM, FIRST_V
from pallas_kernels.gated_delta.operands import DeltaWeights
from pallas_kernels.gated_delta.plan import CHUNK, Runs
from pallas_kernels.mosaic import Ref


def finish_chunks(
    scanned: Float[Array, "chunks key_heads group chunk dim"],
    qkvz: Float[Array, "tokens key_heads members dim"],
    weights: DeltaWeights,
    chunks: Runs,
) -> Float[Array, "tokens key_heads group dim"]:
    """Tokens that are in no chunk come out as zeros."""
    (tokens, key_heads, _, _), group = qkvz.shape, scanned.shape[2]
    return plgpu.kernel(
        partial(_kernel, weights.eps),
        out_type=jax.ShapeDtypeStruct((tokens, key_heads, group, DIM), qkvz.dtype),
        grid=(tokens * group,),
        grid_names=("block",),
        compiler_params=mosaic.options(unsafe_no_auto_barriers=True),
        kernel_name="delta_finish",
    )(scanned, qkvz, weights.norm, _places(chunks, tokens))


def _places(chunks: Runs, tokens: int) -> Int32[Array, " tokens"]:
    """Each token's index among the chunks laid end to end, or -1."""
    within = jnp.arange(CHUNK)
    token = jnp.where(within < chunks.length[:, None], chunks.start[:, None] + within, tokens)
    places = jnp.full(tokens, -1, jnp.int32)
    return places.at[token.ravel()].set(jnp.arange(token.size, dtype=jnp.int32), mode="drop")


def _kernel(
    eps: float, scanned_ref: Ref, qkvz_ref: Ref, norm_ref: Ref, places_ref: Ref, out_ref: Ref
) -> None:
    group = out_ref.shape[2]
    token, member = mosaic.divide(lax.axis_index("block"), group)
    place, target = places_ref[token], out_ref.at[token, :, member]

    @pl.when(place >= 0)
    def normalise() -> None:
        chunk, row = mosaic.divide(place, CHUNK)
        out = vectors.load_normalised(scanned_ref.at[chunk, :, member, row], eps)
        gain = vectors.load_gain(qkvz_ref.at[token, :, FIRST_V + group + member], norm_ref)
        mosaic.store(target, out * gain)

    pl.when(place < 0)(lambda: vectors.clear(target))
