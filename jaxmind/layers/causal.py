"""Differentiable attention within whole sequences, with no cache."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmind.layers.batch import DenseBatch

_CHUNK_TOKENS = 2048


def causal_attention(
    qkv: Float[Array, "tokens kv_heads qkv_heads head_dim"],
    batch: DenseBatch,
    window: int | None,
    scale: float,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "tokens width"]:
    """`qkv_heads` holds a KV head's query heads, then K and V. A head's sink is a score that takes
    its share of the softmax, and has no value."""
    qkv = qkv.reshape(-1, batch.seq_len, *qkv.shape[1:])
    # How far back each query sees: to the start of its segment, or of its window.
    reach = batch.position.reshape(-1, batch.seq_len).clip(max=window - 1 if window else None)
    keys, values, key = qkv[..., -2, :], qkv[..., -1, :], jnp.arange(qkv.shape[1])
    precision = "highest" if qkv.dtype == jnp.float32 else None

    def attend(q: Array, index: Array, reach: Array) -> Array:
        scores = jnp.einsum(
            "sqhgd,skhd->shgqk", q, keys, precision=precision, preferred_element_type=jnp.float32
        )
        distance = index[0, :, None] - key
        visible = (distance >= 0) & (distance <= reach[:, None, None, :, None])
        scores = jnp.where(visible, scores * scale, -jnp.inf)
        weights = jax.nn.softmax(scores)
        if sinks is not None:
            total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
            weights *= jax.nn.sigmoid(total - sinks.reshape(*q.shape[2:4], 1, 1))
        return jnp.einsum("shgqk,skhd->sqhgd", weights.astype(q.dtype), values, precision=precision)

    return in_chunks(attend, qkv[..., :-2, :], key[None], reach).reshape(len(batch.position), -1)


def in_chunks(function: Callable[..., Any], *arrays: Array) -> Any:
    """Apply `function` to a run of positions (axis 1) at a time. The backward pass computes each
    run again, so nothing that spans all positions and all keys, or the vocabulary, is kept."""
    seqs, length = arrays[0].shape[:2]
    longest = max(1, _CHUNK_TOKENS // max(seqs, 4))
    count = math.ceil(length / longest)
    size = math.ceil(length / count)  # Even runs need the least padding.

    def cut(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, count * size - length)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(len(x), count, size, *x.shape[2:]).swapaxes(0, 1)

    chunks = jax.lax.map(jax.checkpoint(lambda parts: function(*parts)), list(map(cut, arrays)))
    return jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3)[:, :length], chunks)
