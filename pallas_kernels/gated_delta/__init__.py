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

A state cannot be wound back, so `verify_delta` keeps draft tokens beside it. The next call takes in
those that were accepted, while it has the state in registers anyway.
"""

import importlib
from types import ModuleType

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from pallas_kernels.backends import Backend
from pallas_kernels.gated_delta.operands import (
    DeltaShape,
    DeltaState,
    DeltaWeights,
    Pending,
    state_shapes,
)
from pallas_kernels.gated_delta.plan import (
    CHUNK,
    PADDING_ENTRY,
    DeltaPlan,
    Runs,
    VerifyPlan,
    plan_delta,
    plan_verify,
)
from pallas_kernels.gated_delta.sequences import gated_delta_sequences

__all__ = [
    "CHUNK",
    "PADDING_ENTRY",
    "DeltaPlan",
    "DeltaShape",
    "DeltaState",
    "DeltaWeights",
    "Pending",
    "Runs",
    "VerifyPlan",
    "commit_delta",
    "gated_delta",
    "gated_delta_sequences",
    "kernels_take",
    "plan_delta",
    "plan_verify",
    "state_shapes",
    "verify_delta",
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
    shape = _check(qkvz, ba, weights, state, plan.is_live)
    out, state = _module(backend, shape).gated_delta(qkvz, ba, weights, state, plan)
    # The last kernel completes `out` in place. In a `lax.scan`, XLA would have it write straight
    # into the stacked results, without what the earlier kernels wrote.
    return lax.optimization_barrier(out), state


def verify_delta(
    qkvz: Float[Array, "tokens key_heads qkvz"],
    ba: Float[Array, "tokens key_heads group_x2"],
    weights: DeltaWeights,
    state: DeltaState,
    pending: Pending,
    plan: VerifyPlan,
    *,
    backend: Backend = "xla",
) -> tuple[Float[Array, "tokens values"], DeltaState, Pending]:
    """Advance each row's entry by the accepted of its pending tokens. Its new tokens, at most
    `width`, then get the outputs that `gated_delta` would give them, and become the pending ones.

    Each token takes one step of the recurrence, so none affects an earlier one, even if it is NaN.
    """
    shape = _check(qkvz, ba, weights, state, plan.is_live)
    by_head = len(plan.accepted), pending.qkv.shape[1], shape.key_heads
    chex.assert_shape(pending.qkv, (*by_head, shape.head_channels))
    chex.assert_shape(pending.gates, (*by_head, 2 * shape.group))
    chex.assert_equal(pending.qkv.dtype, qkvz.dtype)
    return _module(backend, shape).verify_delta(qkvz, ba, weights, state, pending, plan)


def commit_delta(
    weights: DeltaWeights,
    state: DeltaState,
    pending: Pending,
    entry: Int32[Array, " rows"],
    accepted: Int32[Array, " rows"],
    *,
    backend: Backend = "xla",
) -> DeltaState:
    """Advance each row's entry by the accepted of its pending tokens, after the last verify."""
    *_, key_heads, head_channels = pending.qkv.shape
    group, dtype, none = pending.gates.shape[3] // 2, pending.qkv.dtype, jnp.zeros_like(entry)
    # The same operation, for a batch of one padding token.
    qkvz = jnp.zeros((1, key_heads, head_channels + group * len(weights.norm)), dtype)
    ba = jnp.zeros((1, key_heads, 2 * group), dtype)
    plan = plan_verify(Runs(none, none, entry, none.astype(bool)), accepted, tokens=1)
    return verify_delta(qkvz, ba, weights, state, pending, plan, backend=backend)[1]


def kernels_take(key_dim: int, value_dim: int, conv_width: int) -> bool:
    """Whether the GPU kernels take heads and a convolution of these sizes."""
    return (key_dim, value_dim, conv_width) == (128, 128, 4)


def _check(
    qkvz: Array, ba: Array, weights: DeltaWeights, state: DeltaState, is_live: Array
) -> DeltaShape:
    shape = DeltaShape.of(qkvz, ba, weights)
    entries = len(state.recurrent)
    chex.assert_shape(state.recurrent, (entries, *shape.recurrent))
    chex.assert_shape(state.conv, (entries, *shape.history))
    chex.assert_type(state.recurrent, "float32")
    chex.assert_equal(state.conv.dtype.itemsize, qkvz.dtype.itemsize)
    chex.assert_shape(is_live, (len(qkvz),))
    return shape


def _module(backend: Backend, shape: DeltaShape) -> ModuleType:
    if backend == "hopper" and shape.key_heads == 1 and jax.__version_info__ < (0, 11, 1):
        backend = "xla"  # That Mosaic GPU cannot load a slice with a single row.
    # Imported on use: Mosaic GPU is slow to load, and Triton is optional.
    return importlib.import_module(f"{__name__}.{backend}")
