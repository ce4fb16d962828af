"""Gumbel-max twice: over blocks of tokens by their mass, then within the winning block.

That is the same distribution as one Gumbel-max, for a hundredth of the random numbers. The first
stage needs only two numbers for each block, so the logits may lie on several devices.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxmind.sampling.blocks import BLOCK
from jaxmind.sampling.settings import Settings

FAILED = -1  # In place of a token, where the logits are not finite.


class Noise(NamedTuple):
    is_random: Bool[Array, "rows 1"]
    values: Float[Array, "rows width"]  # For each block, then for each place within one.


def noise_for(settings: Settings[Array], position: Int32[Array, " rows"], blocks: int) -> Noise:
    """It depends on the row's key and position, and on the number of blocks. Greedy rows get 0."""

    def of_row(high: Array, low: Array, position: Array) -> Array:
        key = jax.random.wrap_key_data(jnp.stack([high, low]).view(jnp.uint32), impl="threefry2x32")
        return jax.random.gumbel(jax.random.fold_in(key, position), (blocks + BLOCK,), jnp.float32)

    is_random = settings.temperature[:, None] > 0
    values = jax.vmap(of_row)(settings.key_high, settings.key_low, position)
    return Noise(is_random, jnp.where(is_random, values, 0))


def spreads_of(
    blocks: Float[Array, "rows blocks size"], peaks: Float[Array, "rows blocks"]
) -> Float[Array, "rows blocks"]:
    """The log of each block's mass, less its peak."""
    return jnp.log(jnp.exp(blocks - peaks[..., None]).sum(axis=2))


class Draw(NamedTuple):
    noise: Noise
    peaks: Float[Array, "rows blocks"]
    top: Float[Array, "rows 1"]  # The highest peak.
    spreads: Float[Array, "rows blocks"]

    def winning_block(self) -> Int32[Array, " rows"]:
        (is_random, noise), peaks, top, spreads = self
        mass = peaks - top + jnp.where(is_random & (peaks > -jnp.inf), spreads, 0)
        return jnp.argmax(mass + noise[:, : peaks.shape[1]], axis=1)

    def winning_token(
        self, block: Int32[Array, " rows"], logits: Float[Array, "rows size"]
    ) -> Int32[Array, " rows"]:
        """`logits` are those of the winning block."""
        (_, noise), peaks, top, spreads = self
        within = jnp.argmax(logits - top + noise[:, peaks.shape[1] :], axis=1)
        # Not every backend's max carries NaN through, but a sum does.
        sound = jnp.isfinite(top[:, 0]) & ~jnp.isnan(
            jnp.where(peaks == -jnp.inf, 0, spreads).sum(axis=1)
        )
        return jnp.where(sound, block * BLOCK + within, FAILED).astype(jnp.int32)
