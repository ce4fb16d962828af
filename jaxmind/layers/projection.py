"""A matmul together with the small operations around it, so that a kernel can fuse them."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmind.layers.norm import Normed
from jaxmind.layers.sharding import Placement


class Projection(nnx.Module):
    """What dense and int4 layers share."""

    on: Placement
    bias: nnx.Param | None

    def __call__(
        self,
        x: Float[Array, "tokens inputs"] | Normed,
        dtype: DTypeLike | None = None,
        *,
        gated: bool = False,
        residual: Float[Array, "tokens outputs"] | None = None,
    ) -> Float[Array, "tokens outputs"]:
        """If `gated`, each device's outputs are its part of a gate, then of what that gates."""
        y = self.multiply(x.value() if isinstance(x, Normed) else x, dtype)
        if self.bias is not None:
            y += self.bias[...]
        if gated:
            gate, up = jnp.split(y.reshape(len(y), self.on.tp, -1), 2, axis=2)
            y = (jax.nn.silu(gate) * up).reshape(len(y), -1)
        return y if residual is None else residual + y

    def multiply(self, x: Array, dtype: DTypeLike | None) -> Array:
        raise NotImplementedError
