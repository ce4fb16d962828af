"""Routing as in DeepSeek V3 and GLM-4.5, where each expert has a score of its own."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


@dataclass(frozen=True)
class SigmoidRouting:
    """The sigmoid of an expert's logit weighs it. A bias on that score affects only the choice."""

    scale: float = 1.0  # Multiplies the weights, after any normalisation.
    groups: int = 1  # Of neighbouring experts.
    top_groups: int = 1  # A token chooses among so many groups: those with the best two experts.

    def priorities(
        self, scores: Float[Array, "tokens experts"], bias: Float[Array, " experts"]
    ) -> Float[Array, "tokens experts"]:
        """A token uses the experts for which this is highest."""
        biased = jax.lax.stop_gradient(scores + bias)
        if self.top_groups == self.groups:
            return biased
        by_group = biased.reshape(len(biased), self.groups, -1)
        _, best = jax.lax.top_k(jax.lax.top_k(by_group, 2)[0].sum(axis=2), self.top_groups)
        is_best = (best[:, None] == jnp.arange(self.groups)[:, None]).any(axis=2, keepdims=True)
        return jnp.where(is_best, by_group, -jnp.inf).reshape(biased.shape)
