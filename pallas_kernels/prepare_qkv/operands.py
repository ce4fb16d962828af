"""What is applied to queries, keys and values."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
from jaxtyping import Array, Float


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HeadNorm:
    """RMS normalisation of each head."""

    scales: Float[Array, "qkv_heads head_dim"]  # The row of V is padding.
    eps: float = field(metadata={"static": True})
    values: bool = field(default=False, metadata={"static": True})  # V too, without scales.


class Rotation(NamedTuple):
    """Each element of a head's first half turns with its twin in the second. In float32."""

    cos: Float[Array, "tokens half"]
    sin: Float[Array, "tokens half"]

    def turn(self, low: Array, high: Array) -> tuple[Array, Array]:
        return low * self.cos - high * self.sin, high * self.cos + low * self.sin
