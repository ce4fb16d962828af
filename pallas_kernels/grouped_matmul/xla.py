"""In plain jax.numpy, and so differentiable. It copies an expert's weights for each tile."""

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.fp8_matmul.weights import Fp8Weights
from pallas_kernels.gates import apply_gate


def grouped_matmul(x: Array, weights: Array, expert: Array) -> Array:
    return _multiply(x, weights.at[expert].get(mode="fill", fill_value=0))


def fp8_grouped_matmul(x: Array, values: Array, scales: Array, expert: Array) -> Array:
    groups = len(scales)
    scales = jnp.take(scales.reshape(groups, len(values), -1), expert, axis=1, mode="clip")
    values = jnp.take(values, expert, axis=0, mode="clip")
    chosen = Fp8Weights(values.reshape(-1, x.shape[2]), scales.reshape(groups, -1))
    return _multiply(x, chosen.dequantize(x.dtype).reshape(values.shape))


def _multiply(x: Array, chosen: Array) -> Array:
    precision = "highest" if x.dtype == jnp.float32 else None
    y = jnp.einsum("tsi,tpoi->tspo", x, chosen, precision=precision)
    return y[:, :, 0] if y.shape[2] == 1 else apply_gate("silu", y[:, :, 0], y[:, :, 1])
