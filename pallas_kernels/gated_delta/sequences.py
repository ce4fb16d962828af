"""Gated DeltaNet over whole sequences, without a cache and with gradients."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.gated_delta import rule
from pallas_kernels.gated_delta.operands import DeltaShape, DeltaWeights
from pallas_kernels.gated_delta.plan import CHUNK

# Over all sequences. More would save a GPU launches, and take more memory.
_CHUNKS_AT_ONCE = 8


def gated_delta_sequences(
    qkvz: Float[Array, "seqs seq_len key_heads qkvz"],
    ba: Float[Array, "seqs seq_len key_heads group_x2"],
    weights: DeltaWeights,
    segment_ids: Int[Array, "seqs seq_len"] | None = None,
) -> Float[Array, "seqs seq_len values"]:
    """Each sequence starts from zeros, and starts again wherever its `segment_ids` change.

    The sequences advance a block of chunks at a time. The backward pass keeps one state for each
    block, and computes the rest again.
    """
    shape, (seqs, seq_len) = DeltaShape.of(qkvz, ba, weights), qkvz.shape[:2]
    size = min(CHUNK, seq_len)
    blocks = math.ceil(seq_len / size / max(_CHUNKS_AT_ONCE // seqs, 1))
    block_len = size * math.ceil(seq_len / size / blocks)

    def by_block(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, blocks * block_len - seq_len)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(seqs, blocks, block_len, *x.shape[2:]).swapaxes(0, 1)

    def advance(carry: tuple[Array, Array], block: tuple) -> tuple[tuple[Array, Array], Array]:
        (recurrent, history), (qkvz, ba, position) = carry, block
        qkv, z = rule.split_qkvz(qkvz, shape)
        window = jnp.concatenate([history, qkv])
        tokens = rule.make_tokens(rule.convolve(window, weights, position), ba, weights, shape)
        if position is not None:
            log_decay = jnp.where(position[:, None, None] == 0, rule.FORGET, tokens.log_decay)
            tokens = tokens._replace(log_decay=log_decay)
        by_chunk = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), tokens)
        recurrent, out = lax.scan(
            rule.advance_chunk, recurrent, jax.vmap(rule.make_chunk)(by_chunk)
        )
        return (recurrent, window[block_len:]), rule.gated_norm(out, z, weights)

    position = None if segment_ids is None else _position_in_segment(segment_ids)
    zeros = (
        jnp.zeros_like(qkvz, jnp.float32, shape=(seqs, *shape.recurrent)),
        jnp.zeros_like(qkvz, shape=(seqs, *shape.history)),
    )
    inputs = jax.tree.map(by_block, (qkvz, ba, position))
    _, out = lax.scan(jax.checkpoint(jax.vmap(advance), prevent_cse=False), zeros, inputs)
    return out.swapaxes(0, 1).reshape(seqs, blocks * block_len, -1)[:, :seq_len]


def _position_in_segment(segment_ids: Int[Array, "seqs seq_len"]) -> Int[Array, "seqs seq_len"]:
    index = jnp.arange(segment_ids.shape[1])
    is_first = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    return index - lax.cummax(jnp.where(is_first, index, 0), axis=1)
