"""In plain jax.numpy, and so differentiable. It copies an expert's weights for each tile."""

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.fp8_matmul.weights import Fp8Weights
from pallas_kernels.gates import Gate, apply_gate


def grouped_matmul(
    x: Array, weights: Array, expert: Array, gate: Gate | None, bias: Array | None
) -> Array:
    return _multiply(x, weights.at[expert].get(mode="fill", fill_value=0), expert, gate, bias)


def fp8_grouped_matmul(
    x: Array, values: Array, scales: Array, expert: Array, gate: Gate | None, bias: Array | None
) -> Array:
    groups = len(scales)
    scales = jnp.take(scales.reshape(groups, len(values), -1), expert, axis=1, mode="clip")
    values = jnp.take(values, expert, axis=0, mode="clip")
    chosen = Fp8Weights(values.reshape(-1, x.shape[2]), scales.reshape(groups, -1))
    return _multiply(x, chosen.dequantize(x.dtype).reshape(values.shape), expert, gate, bias)


def _multiply(
    x: Array, chosen: Array, expert: Array, gate: Gate | None, bias: Array | None
) -> Array:
    precision = "highest" if x.dtype == jnp.float32 else None
    y = jnp.einsum("tsi,tpoi->tspo", x, chosen, precision=precision)
    if bias is not None:
        y += bias.reshape(-1, 1, *y.shape[2:]).at[expert].get(mode="fill", fill_value=0)
    return apply_gate(gate, y[:, :, 0], y[:, :, 1]) if gate else y[:, :, 0]
