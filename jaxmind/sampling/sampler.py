"""Draws one token for each row. A draw depends on the row's key and position, and nothing else.

The larger parts are jitted, so that they are traced once for all the programs that hold them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxmind.sampling.blocks import in_blocks, largest
from jaxmind.sampling.constraints import unpack_bits
from jaxmind.sampling.filters import find_floor, truncate
from jaxmind.sampling.gumbel import Draw, noise_for, spreads_of
from jaxmind.sampling.logprobs import Logprobs, pick, softmax_of
from jaxmind.sampling.settings import NO_LOGPROBS, SAMPLED_LOGPROBS, Settings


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
    filtered = _is_filtered(settings)
    wants_logprobs = jnp.any(settings.logprobs != NO_LOGPROBS)
    unreported = Logprobs.zeros(len(logits), top=top)
    if masks is not None:
        # Not in a branch: each upload has a new address, and XLA would patch all their kernels.
        masks = lax.optimization_barrier(jnp.where(settings.guided[:, None] == 0, -1, masks))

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
                x = jnp.where(unpack_bits(masks, x.shape[1]), x, -jnp.inf)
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

    branch = jnp.where(jnp.any(_is_special(settings, filtered)), 2, wants_logprobs)
    return lax.switch(branch, [plain, plain_with_logprob, full])


def is_plain(settings: Settings[float]) -> bool:
    """Whether a row is greedy or has only a temperature, and wants at most its token's logprob."""
    return not _is_special(settings, _is_filtered(settings))


def _is_filtered(settings: Settings[Any]) -> Any:
    return (settings.top_k > 0) | (settings.top_p < 1) | (settings.min_p > 0)


def _is_special(settings: Settings[Any], filtered: Any) -> Any:
    special = filtered | (settings.constrained + settings.guided + settings.top_logprobs > 0)
    return special | (settings.logprobs == SAMPLED_LOGPROBS)


@jax.jit
def _draw(logits: Float[Array, "rows vocab"], settings: Settings[Array], position: Array) -> Array:
    blocks = in_blocks(logits)
    rows, count, _ = blocks.shape
    noise = noise_for(settings, position, count)
    peaks = lax.optimization_barrier(blocks.max(axis=2))  # Or XLA makes this pass twice.
    draw = Draw(noise, peaks, peaks.max(axis=1, keepdims=True), spreads_of(blocks, peaks))
    block = draw.winning_block()
    return draw.winning_token(block, blocks[jnp.arange(rows), block])
