"""The gated feed-forward layer, with gate and up projections in one matmul."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxmind.layers.linear import Linear
from jaxmind.layers.sharding import Placement


class GatedMLP(nnx.Module):
    def __init__(self, hidden: int, width: int, on: Placement, *, bias: bool) -> None:
        self.shards = on.tp
        # Each device's rows are its part of the gate, then its part of up.
        self.gate_up = Linear(on, mlp=2 * width, hidden=hidden, bias=bias)
        self.down = Linear(on, hidden=hidden, mlp=width, bias=bias)

    def __call__(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens hidden"]:
        gate, up = jnp.split(self.gate_up(x).reshape(len(x), self.shards, -1), 2, axis=2)
        return self.down((jax.nn.silu(gate) * up).reshape(len(x), -1))
