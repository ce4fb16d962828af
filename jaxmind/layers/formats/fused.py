"""Runs a linear layer in Hopper's fused matmul, over all devices."""

from typing import Any

import jax
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmind.layers.formats.base import Epilogue, MatrixSpec
from jaxmind.layers.norm import Normed, split_norm
from jaxmind.layers.sharding import TP, partition
from pallas_kernels.fused_matmul import fused_matmul


def fused_linear(
    matrix: MatrixSpec,
    weights: Any,
    partitions: Any,
    x: Array | Normed,
    dtype: DTypeLike | None,
    epilogue: Epilogue,
) -> Array:
    """`weights` are those of `fused_matmul`, and `partitions` is their tree of PartitionSpecs."""
    placement, (out_axis, in_axis) = matrix.placement, matrix.axes
    inputs, outputs = partition("tokens", in_axis), partition("tokens", out_axis)

    if placement.shards(in_axis) > 1:
        # Each device has a part of every sum, so it can do neither the norm nor the epilogue.
        def multiply_and_add(rows: Array, weights: Any) -> Array:
            return jax.lax.psum(fused_matmul(rows, weights), TP)

        rows = x.value() if isinstance(x, Normed) else x
        y = placement.on_each_device(multiply_and_add, (inputs, partitions), outputs)(rows, weights)
        return epilogue.apply(y.astype(dtype or y.dtype), placement.tp)

    rows, scale, eps = split_norm(x)
    bias, gate, residual = epilogue

    def multiply(rows: Array, weights: Any, scale: Any, bias: Any, residual: Any) -> Array:
        return fused_matmul(
            rows, weights, norm_scale=scale, norm_eps=eps, bias=bias, gate=gate, residual=residual
        )

    specs = inputs, partitions, partition(in_axis), partition(out_axis), outputs
    y = placement.on_each_device(multiply, specs, outputs)(rows, weights, scale, bias, residual)
    return y.astype(dtype or y.dtype)
