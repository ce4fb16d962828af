"""A matmul together with the small operations around it, so that a kernel can fuse them."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmind.layers.norm import Normed
from jaxmind.layers.sharding import Placement
from pallas_kernels.gates import Gate, apply_gate


class Projection(nnx.Module):
    """What dense and int4 layers share."""

    placement: Placement
    bias: nnx.Param | None

    def __call__(
        self,
        x: Float[Array, "tokens inputs"] | Normed,
        dtype: DTypeLike | None = None,
        *,
        gate: Gate | None = None,
        residual: Float[Array, "tokens outputs"] | None = None,
    ) -> Float[Array, "tokens outputs"]:
        """With a `gate`, each device's outputs are its part of it, then of what it gates."""
        y = self.multiply(x.value() if isinstance(x, Normed) else x, dtype)
        if self.bias is not None:
            y += self.bias[...]
        if gate:
            parts = jnp.split(y.reshape(len(y), self.placement.tp, -1), 2, axis=2)
            y = apply_gate(gate, *parts).reshape(len(y), -1)
        return y if residual is None else residual + y

    def multiply(self, x: Array, dtype: DTypeLike | None) -> Array:
        raise NotImplementedError
