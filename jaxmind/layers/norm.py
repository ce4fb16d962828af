"""RMS normalisation, computed in float32 whatever the model's dtype."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxmind.layers.sharding import Placement


class RMSNorm(nnx.Module):
    def __init__(self, eps: float, on: Placement, **sizes: int) -> None:
        self.eps = eps
        self.scale = on.param(**sizes)

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        wide = x.astype(jnp.float32)
        wide *= lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * self.scale[...]).astype(x.dtype)
