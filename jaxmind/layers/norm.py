"""RMS normalisation, computed in float32 whatever the model's dtype."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxmind.layers.sharding import Placement


class NormSpec(NamedTuple):
    eps: float
    offset: float = 0.0  # Added to the stored scales. Gemma stores each scale minus one.


class Normed(NamedTuple):
    """A normalisation that is yet to happen, so that a matmul can take it over."""

    x: Float[Array, "tokens width"]
    scale: Float[Array, " width"]
    eps: float

    def value(self) -> Float[Array, "tokens width"]:
        wide = self.x.astype(jnp.float32)
        wide *= lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * self.scale).astype(self.x.dtype)


def split_norm(x: Array | Normed) -> tuple[Array, Array | None, float]:
    """The rows, and the scales and eps of any norm that they are yet to have."""
    return x if isinstance(x, Normed) else (x, None, 0.0)


class RMSNorm(nnx.Module):
    def __init__(self, spec: NormSpec, placement: Placement, **sizes: int) -> None:
        self.eps, self.offset = spec
        self.scale = placement.param(**sizes)

    def __call__(self, x: Float[Array, "tokens width"]) -> Normed:
        return Normed(x, self.factors, self.eps)

    def precompute(self) -> None:
        self.scale, self.offset = nnx.Param(self.factors), 0.0

    @property
    def factors(self) -> Array:
        stored = self.scale[...]
        return stored.astype(jnp.float32) + self.offset if self.offset else stored
