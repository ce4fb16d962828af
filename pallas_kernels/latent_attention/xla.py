"""In plain jax.numpy: ordinary paged attention with one KV head, whose key is also its value."""

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.paged_attention import Tiles
from pallas_kernels.paged_attention.xla import paged_attention


def latent_attention(
    q_latent: Array, q_rope: Array, cache: Array, tiles: Tiles, *, scale: float
) -> Array:
    q = jnp.concatenate([q_latent, q_rope], axis=2)
    averages = paged_attention(q, cache, tiles, window=None, scale=scale, sinks=None)
    return averages[..., : q_latent.shape[2]]
