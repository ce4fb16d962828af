"""Plain sampling from logits that stay on their devices. It draws the tokens that `sample` does.

No exchange lies inside a conditional, which NCCL would keep out of a CUDA graph, so that the host
would wait at every token. The host chooses between this and `sample`, by `is_plain`.
"""

import chex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxmind.sampling.blocks import BLOCK, in_blocks
from jaxmind.sampling.gumbel import Draw, noise_for, spreads_of
from jaxmind.sampling.logprobs import Logprobs, pick, softmax_of
from jaxmind.sampling.settings import NO_LOGPROBS, Settings


def sample_sharded(
    shard: Float[Array, "rows width"],
    settings: Settings[Array],
    position: Int32[Array, " rows"],
    *,
    top: int,
    vocab: int,
    axis: str,
) -> tuple[Int32[Array, " rows"], Logprobs]:
    """Runs on each device of a mesh axis, which holds whole blocks of the padded vocabulary. The
    devices exchange two numbers for each block, and then the winning block."""
    rows, width = shard.shape
    chex.assert_is_divisible(width, BLOCK)
    own_blocks, all_blocks = width // BLOCK, -(-vocab // BLOCK)
    first_block = lax.axis_index(axis) * own_blocks
    own_tokens = first_block * BLOCK + jnp.arange(width)
    temperature = jnp.where(settings.temperature == 0, 1, settings.temperature)[:, None]

    def cool(logits: Array, tokens: Array) -> Array:
        return jnp.where(tokens < settings.vocab[:, None], logits / temperature, -jnp.inf)

    def own_softmax() -> Array:
        peak, mass, _ = softmax_of(jnp.where(own_tokens < vocab, shard, -jnp.inf))
        return jnp.column_stack([peak, mass])

    blocks = in_blocks(cool(shard, own_tokens))
    peaks = lax.optimization_barrier(blocks.max(axis=2))  # Or XLA makes this pass twice.
    wants_logprobs = jnp.any(settings.logprobs != NO_LOGPROBS)
    softmax = lax.cond(wants_logprobs, own_softmax, lambda: jnp.ones((rows, 2), jnp.float32))

    summaries = lax.all_gather(jnp.hstack([peaks, spreads_of(blocks, peaks), softmax]), axis)
    by_device = jnp.split(summaries.swapaxes(0, 1), [own_blocks, 2 * own_blocks], axis=2)
    peaks, spreads = (part.reshape(rows, -1)[:, :all_blocks] for part in by_device[:2])
    noise = noise_for(settings, position, all_blocks)
    draw = Draw(noise, peaks, peaks.max(axis=1, keepdims=True), spreads)
    block = draw.winning_block()

    index = block - first_block
    candidate = in_blocks(shard).at[jnp.arange(rows), index].get(mode="clip")
    is_own = (index >= 0) & (index < own_blocks)
    logits = lax.psum(jnp.where(is_own[:, None], candidate, 0), axis)
    tokens = draw.winning_token(block, cool(logits, block[:, None] * BLOCK + jnp.arange(BLOCK)))

    chosen = _logprob(pick(logits, tokens % BLOCK)[:, 0], *by_device[2].transpose(2, 0, 1))
    unreported = Logprobs.zeros(rows, top=top)
    return tokens, unreported._replace(chosen=jnp.where(wants_logprobs, chosen, 0))


def _logprob(
    logit: Float[Array, " rows"],
    peaks: Float[Array, "rows devices"],
    masses: Float[Array, "rows devices"],
) -> Float[Array, " rows"]:
    peak = peaks.max(axis=1)
    return logit - peak - jnp.log((masses * jnp.exp(peaks - peak[:, None])).sum(axis=1))
