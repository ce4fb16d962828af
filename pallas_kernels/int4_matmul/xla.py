"""Dequantize, then multiply: the CPU's path, and every GPU's for many rows."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.int4_matmul.weights import Int4Weights


def int4_matmul(
    x: Float[Array, "rows inputs"], weights: Int4Weights
) -> Float[Array, "rows outputs"]:
    # Untied from x, XLA might dequantize every layer up front, and hold a whole dense model.
    x, weights = lax.optimization_barrier((x, weights))
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum("ti,oi->to", x, weights.dequantize(), precision=precision)
