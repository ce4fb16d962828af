"""Activations times int4 weights that stay packed: one signature, several backends."""

import importlib

import chex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend
from pallas_kernels.int4_matmul.weights import Int4Weights, codes_dtype, kernels_take, store_codes

__all__ = ["Int4Weights", "codes_dtype", "int4_matmul", "kernels_take", "store_codes"]

# Past this a matmul is bound by arithmetic, and dequantizing once for a plain GEMM costs little.
_KERNEL_ROWS = 256


def int4_matmul(
    x: Float[Array, "rows inputs"], weights: Int4Weights, *, backend: Backend = "xla"
) -> Float[Array, "rows outputs"]:
    outputs, inputs = weights.shape
    chex.assert_shape(x, (None, inputs))
    chex.assert_shape([weights.scales, weights.zeros], (None, outputs))
    chex.assert_is_divisible(inputs, len(weights.scales))
    chex.assert_type([weights.scales, weights.zeros], x.dtype)
    chex.assert_type(weights.codes, codes_dtype(backend, outputs, inputs, weights.group_size))
    dequantize = Int4Weights.dequantize
    if backend != "xla" and kernels_take(outputs, inputs, weights.group_size):
        kernels = importlib.import_module(f"{__name__}.{backend}")
        if len(x) <= _KERNEL_ROWS:
            return kernels.int4_matmul(x, weights)
        if backend == "hopper":
            dequantize = kernels.dequantize
    # Without the barrier, XLA might dequantize every layer up front, and hold a whole dense model.
    x, weights = lax.optimization_barrier((x, weights))
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum("ti,oi->to", x, dequantize(weights), precision=precision)
