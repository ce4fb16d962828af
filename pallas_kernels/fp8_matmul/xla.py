"""In plain jax.numpy: with activations as they are, or rounded to FP8 as the kernels round them."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.fp8_matmul.weights import Fp8Weights, quantize_rows


def dequantized_matmul(x: Array, weights: Fp8Weights) -> Array:
    # Without the barrier, XLA might dequantize every layer up front, and hold a whole dense model.
    x, weights = lax.optimization_barrier((x, weights))
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum("ti,oi->to", x, weights.dequantize(x.dtype), precision=precision)


def rounded_matmul(x: Array, weights: Fp8Weights) -> Array:
    values, scales = quantize_rows(x, weights.groups)
    if weights.groups > 1:  # Scales that differ along the inputs cannot wait for the sum.
        values = lax.optimization_barrier(values)  # Or XLA on a GPU would skip the rounding.
        return dequantized_matmul(Fp8Weights(values, scales).dequantize(x.dtype), weights)
    y = jnp.einsum("ti,oi->to", values, weights.values, preferred_element_type=jnp.float32)
    return (y * scales.T * weights.scales).astype(x.dtype)
