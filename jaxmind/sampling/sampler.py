"""Draws one token for each row. A draw depends on the row's key and position, and nothing else.

The larger parts are jitted, so that they are traced once for all the programs that hold them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxmind.sampling.blocks import BLOCK, in_blocks, largest
from jaxmind.sampling.constraints import unpack_bits
from jaxmind.sampling.filters import find_floor, truncate
from jaxmind.sampling.logprobs import Logprobs, pick, softmax_of
from jaxmind.sampling.settings import NO_LOGPROBS, SAMPLED_LOGPROBS, Settings

FAILED = -1  # In place of a token, where the logits are not finite.


def sample(
    logits: Float[Array, "rows vocab"],
    settings: Settings[Array],
    position: Int32[Array, " rows"],
    constrain: Callable[[Array], Array],
    masks: Int32[Array, "rows words"] | None = None,
    *,
    top: int,
) -> tuple[Int32[Array, " rows"], Logprobs]:
    """Logprobs, and their `top` alternatives, are each computed only if some row asks."""
    greedy = settings.temperature == 0
    temperature = jnp.where(greedy, 1, settings.temperature)[:, None]
    filtered = (settings.top_k > 0) | (settings.top_p < 1) | (settings.min_p > 0)
    wants_logprobs = jnp.any(settings.logprobs != NO_LOGPROBS)
    unreported = Logprobs.zeros(len(logits), top=top)

    def cool(x: Array) -> Array:
        return jnp.where(
            jnp.arange(x.shape[1]) < settings.vocab[:, None], x / temperature, -jnp.inf
        )

    def plain() -> tuple[Array, Logprobs]:
        return _draw(cool(logits), settings, position), unreported

    def plain_with_logprob() -> tuple[Array, Logprobs]:
        tokens, _ = plain()
        chosen = softmax_of(logits).logprobs(pick(logits, tokens))
        return tokens, unreported._replace(chosen=chosen[:, 0])

    def full() -> tuple[Array, Logprobs]:
        def finish(x: Array) -> Array:
            if masks is not None:
                x = jnp.where(_allowed(masks, settings.guided, x.shape[1]), x, -jnp.inf)
            return cool(x)

        final = lax.cond(
            jnp.any(settings.constrained), lambda: finish(constrain(logits)), lambda: finish(logits)
        )
        floor = lax.cond(
            jnp.any(filtered),
            lambda: find_floor(final, settings.top_k, settings.top_p, settings.min_p),
            lambda: jnp.full((len(final), 1), -jnp.inf, jnp.float32),
        )
        tokens = _draw(truncate(final, floor), settings, position)

        def report() -> Logprobs:
            spared = ~greedy[:, None] | (jnp.arange(final.shape[1]) == tokens[:, None])
            drawn_from = jnp.where(spared, truncate(final, floor), -jnp.inf)
            wants_sampled = settings.logprobs[:, None] == SAMPLED_LOGPROBS
            scores = jnp.where(wants_sampled, drawn_from, logits)
            softmax = softmax_of(scores)
            values, best = lax.cond(
                jnp.any(settings.top_logprobs),
                lambda: largest(scores, top),
                lambda: (unreported.top_values, unreported.top_tokens),
            )
            chosen = softmax.logprobs(pick(scores, tokens))
            return Logprobs(chosen[:, 0], best, softmax.logprobs(values))

        return tokens, lax.cond(wants_logprobs, report, lambda: unreported)

    special = filtered | (settings.constrained + settings.guided + settings.top_logprobs > 0)
    special |= settings.logprobs == SAMPLED_LOGPROBS
    branch = jnp.where(jnp.any(special), 2, wants_logprobs)
    return lax.switch(branch, [plain, plain_with_logprob, full])


def _allowed(
    masks: Int32[Array, "rows words"], guided: Int32[Array, " rows"], vocab: int
) -> Bool[Array, "rows vocab"]:
    return unpack_bits(masks, vocab) | (guided[:, None] == 0)


@jax.jit
def _draw(logits: Float[Array, "rows vocab"], settings: Settings[Array], position: Array) -> Array:
    """Gumbel-max twice: over blocks of tokens by their mass, then within the winning block.

    That is the same distribution as one Gumbel-max, for a hundredth of the random numbers.
    """
    blocks = in_blocks(logits)
    rows, count, _ = blocks.shape
    random = settings.temperature[:, None] > 0

    def noise(high: Array, low: Array, position: Array) -> Array:
        key = jax.random.wrap_key_data(jnp.stack([high, low]).view(jnp.uint32), impl="threefry2x32")
        return jax.random.gumbel(jax.random.fold_in(key, position), (count + BLOCK,), jnp.float32)

    noises = jnp.where(random, jax.vmap(noise)(settings.key_high, settings.key_low, position), 0)
    peaks = lax.optimization_barrier(blocks.max(axis=2))  # Or XLA makes this pass twice.
    top = peaks.max(axis=1, keepdims=True)
    spread = jnp.log(jnp.exp(blocks - peaks[..., None]).sum(axis=2))
    mass = peaks - top + jnp.where(random & (peaks > -jnp.inf), spread, 0)
    block = jnp.argmax(mass + noises[:, :count], axis=1)
    within = jnp.argmax(blocks[jnp.arange(rows), block] - top + noises[:, count:], axis=1)
    # Not every backend's max carries NaN through, but a sum does.
    sound = jnp.isfinite(top[:, 0]) & ~jnp.isnan(
        jnp.where(peaks == -jnp.inf, 0, spread).sum(axis=1)
    )
    return jnp.where(sound, block * BLOCK + within, FAILED).astype(jnp.int32)
