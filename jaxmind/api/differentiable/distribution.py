"""From logits to the distribution that the sampler draws from, in a form that has a gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxmind.sampling.filters import find_floor


class Filters(NamedTuple):
    top_k: Array
    top_p: Array
    min_p: Array


def logprobs_and_entropies(
    logits: Float[Array, "rows vocab"], targets: Int32[Array, " rows"], filters: Filters | None
) -> tuple[Float[Array, " rows"], Float[Array, " rows"]]:
    """A target that the filters drop is scored as if they had kept it too. The choice of the tokens
    to keep has no gradient."""
    picked = jnp.take_along_axis(logits, targets[:, None], axis=1, mode="clip")[:, 0]
    if filters is None:
        total = jax.nn.logsumexp(logits, axis=1)
        return picked - total, _entropy(logits - total[:, None])
    fixed = jax.lax.stop_gradient(logits)
    floor = find_floor(fixed, *(jnp.full_like(picked, x, x.dtype) for x in filters))
    is_dropped = fixed < floor
    total = jax.nn.logsumexp(jnp.where(is_dropped, -jnp.inf, logits), axis=1)
    with_target = jnp.where(picked < floor[:, 0], jnp.logaddexp(total, picked), total)
    # A term with a logprob of 0 adds nothing, where -inf would make it NaN.
    return picked - with_target, _entropy(jnp.where(is_dropped, 0, logits - total[:, None]))


def _entropy(logprobs: Float[Array, "rows vocab"]) -> Float[Array, " rows"]:
    return -(jnp.exp(logprobs) * logprobs).sum(axis=1)
