"""In plain jax.numpy: dequantize, then multiply. Also what follows a kernel."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.gates import Gate, apply_gate
from pallas_kernels.int4_matmul.mxfp4 import Mxfp4Weights
from pallas_kernels.int4_matmul.weights import Int4Weights


def int4_matmul(x: Array, weights: Int4Weights, gate: Gate | None) -> Array:
    # Without the barrier, XLA might dequantize every layer up front, and hold a whole dense model.
    x, weights = lax.optimization_barrier((x, weights))
    return finish(_multiply(x, weights.dequantize())[None], gate)


def grouped_matmul(
    x: Array,
    weights: Int4Weights | Mxfp4Weights,
    expert: Array,
    experts: int,
    gate: Gate | None,
    bias: Array | None,
) -> Array:
    def of_tiles(table: Array, axis: int) -> Array:
        before, after = table.shape[:axis], table.shape[axis + 1 :]
        by_expert = table.reshape(*before, experts, -1, *after)
        return by_expert.take(expert, axis, mode="clip").reshape(*before, -1, *after)

    codes, scales = of_tiles(weights.codes, 0), of_tiles(weights.scales, 1)
    if isinstance(weights, Mxfp4Weights):
        dense = Mxfp4Weights(codes, scales).dequantize(x.dtype)[:, : x.shape[2]]
    else:
        dense = Int4Weights(codes, scales, of_tiles(weights.zeros, 1)).dequantize()
    return finish_tiles(
        _multiply(x, dense.reshape(len(x), -1, x.shape[2]))[None], expert, gate, bias
    )


def finish_tiles(
    sums: Float[Array, "1 tiles size outputs"], expert: Array, gate: Gate | None, bias: Array | None
) -> Array:
    if bias is not None:
        sums += bias.reshape(-1, 1, sums.shape[3]).take(expert, axis=0, mode="clip")
    return finish(sums, gate)


def finish(sums: Float[Array, "splits ... outputs"], gate: Gate | None) -> Array:
    """Add up the splits, in a fixed order, and apply the gate. Both are done in float32."""
    if len(sums) == 1 and not gate:
        return sums[0]
    y = sums.sum(axis=0, dtype=jnp.float32)
    return (apply_gate(gate, *jnp.split(y, 2, axis=-1)) if gate else y).astype(sums.dtype)


def _multiply(x: Array, dense: Array) -> Array:
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum("...ti,...oi->...to", x, dense, precision=precision)
