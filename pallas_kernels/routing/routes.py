"""Where the tokens of a step have gone."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

TINY = 1e-20  # Added to a sum of scores, which may all have underflowed.


class Routes(NamedTuple):
    expert: Int32[Array, " tiles"]  # Spare tiles come last, with an index past the last expert.
    row: Int32[Array, "tokens top_k"]  # Counted through all tiles. Past them all for padding.
    weight: Float32[Array, "tokens top_k"]  # Undefined for padding.
    chosen: Int32[Array, "tokens top_k"]  # Among all experts, held or not. Undefined for padding.


class HeldExperts(NamedTuple):
    """The run of experts that one device has. It may reach past the last expert."""

    first: Int32[Array, ""]
    size: int

    def renumber(self, chosen: Int32[Array, "*choices"], experts: int) -> Int32[Array, "*choices"]:
        """Each choice's index within the run, or else `experts`, which is no expert."""
        index = chosen - self.first
        return jnp.where((index >= 0) & (index < self.size) & (chosen < experts), index, experts)
