"""In plain jax.numpy, and so differentiable. It copies an expert's weights for each tile."""

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.gates import apply_gate


def grouped_matmul(x: Array, weights: Array, expert: Array) -> Array:
    chosen = weights.at[expert].get(mode="fill", fill_value=0)
    precision = "highest" if x.dtype == jnp.float32 else None
    y = jnp.einsum("tsi,tpoi->tspo", x, chosen, precision=precision)
    return y[:, :, 0] if y.shape[2] == 1 else apply_gate("silu", y[:, :, 0], y[:, :, 1])
