"""Activations times FP8 weights, in XLA. Hopper's kernels are in `fused_matmul`."""

import chex
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend
from pallas_kernels.fp8_matmul import xla
from pallas_kernels.fp8_matmul.weights import BLOCK, FP8, Fp8Weights, quantize_rows

__all__ = ["BLOCK", "FP8", "Fp8Weights", "fp8_matmul", "quantize_rows"]


def fp8_matmul(
    x: Float[Array, "rows inputs"], weights: Fp8Weights, *, backend: Backend = "xla"
) -> Float[Array, "rows outputs"]:
    """Hopper rounds the activations to FP8 too. The other backends dequantize the weights."""
    outputs, inputs = weights.shape
    chex.assert_shape(x, (None, inputs))
    chex.assert_shape(weights.scales, (None, outputs))
    chex.assert_is_divisible(inputs, weights.groups)
    chex.assert_type(weights.values, FP8)
    return (xla.rounded_matmul if backend == "hopper" else xla.dequantized_matmul)(x, weights)
