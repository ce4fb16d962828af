"""Gated DeltaNet, from a layer's input projections to its output projection.

For each token, with a state S of [value_dim, key_dim] for each value head:

    q, k, v = silu(causal depthwise convolution of q, k, v)
    q, k = l2norm(q) / sqrt(key_dim), l2norm(k)
    S = S * exp(-exp(a_log) * softplus(a + dt_bias))
    S = S + outer(sigmoid(b) * (v - S @ k), k)
    out = rms_norm(S @ q) * norm * silu(z)

Every array is ordered by key head, so an equal split of it is a device's share. A key head serves
`group` consecutive value heads. Its part of `qkvz` is q, k, their v, and then their z. Its
channels of the convolution are the same without z. Its part of `ba` is their b, and then their a.
"""

import importlib

import chex
import jax
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend
from pallas_kernels.gated_delta.operands import DeltaShape, DeltaState, DeltaWeights, state_shapes
from pallas_kernels.gated_delta.plan import CHUNK, PADDING_ENTRY, DeltaPlan, Runs, plan_delta
from pallas_kernels.gated_delta.sequences import gated_delta_sequences

__all__ = [
    "CHUNK",
    "PADDING_ENTRY",
    "DeltaPlan",
    "DeltaShape",
    "DeltaState",
    "DeltaWeights",
    "Runs",
    "gated_delta",
    "gated_delta_sequences",
    "kernels_take",
    "plan_delta",
    "state_shapes",
]


def gated_delta(
    qkvz: Float[Array, "tokens key_heads qkvz"],
    ba: Float[Array, "tokens key_heads group_x2"],
    weights: DeltaWeights,
    state: DeltaState,
    plan: DeltaPlan,
    *,
    backend: Backend = "xla",
) -> tuple[Float[Array, "tokens values"], DeltaState]:
    """Advance each row's entry of `state` by its tokens, in place if `state` is donated.

    The output holds one value head after another. Padding tokens come out as zeros, whatever
    they hold. No row affects another, and entries that no row names stay as they are.
    """
    shape = DeltaShape.of(qkvz, ba, weights)
    entries = len(state.recurrent)
    chex.assert_shape(state.recurrent, (entries, *shape.recurrent))
    chex.assert_shape(state.conv, (entries, *shape.history))
    chex.assert_type(state.recurrent, "float32")
    chex.assert_equal(state.conv.dtype.itemsize, qkvz.dtype.itemsize)
    chex.assert_shape(plan.is_live, (len(qkvz),))
    if backend == "hopper" and shape.key_heads == 1 and jax.__version_info__ < (0, 11, 1):
        backend = "xla"  # That Mosaic GPU cannot load a slice with a single row.
    # Imported on use: Mosaic GPU is slow to load, and Triton is optional.
    module = importlib.import_module(f"{__name__}.{backend}")
    return module.gated_delta(qkvz, ba, weights, state, plan)


def kernels_take(key_dim: int, value_dim: int, conv_width: int) -> bool:
    """Whether the GPU kernels take heads and a convolution of these sizes."""
    return (key_dim, value_dim, conv_width) == (128, 128, 4)
