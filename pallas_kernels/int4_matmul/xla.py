"""In plain jax.numpy: dequantize, then multiply. Also what follows a kernel."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.gates import Gate, apply_gate
from pallas_kernels.int4_matmul.weights import Int4Weights


def int4_matmul(x: Array, weights: Int4Weights, gate: Gate | None) -> Array:
    # Without the barrier, XLA might dequantize every layer up front, and hold a whole dense model.
    x, weights = lax.optimization_barrier((x, weights))
    return _multiply(x, weights.dequantize(), gate)


def int4_grouped_matmul(
    x: Array, weights: Int4Weights, expert: Array, experts: int, gate: Gate | None
) -> Array:
    def of_tiles(table: Array, axis: int) -> Array:
        before, after = table.shape[:axis], table.shape[axis + 1 :]
        by_expert = table.reshape(*before, experts, -1, *after)
        return by_expert.take(expert, axis, mode="clip").reshape(*before, -1, *after)

    codes, scales, zeros = weights
    chosen = Int4Weights(of_tiles(codes, 0), of_tiles(scales, 1), of_tiles(zeros, 1))
    return _multiply(x, chosen.dequantize().reshape(len(x), -1, x.shape[2]), gate)


def finish(sums: Float[Array, "splits ... outputs"], gate: Gate | None) -> Array:
    """Add up the splits, in a fixed order, and apply the gate. Both are done in float32."""
    if len(sums) == 1 and not gate:
        return sums[0]
    y = sums.sum(axis=0, dtype=jnp.float32)
    return (apply_gate(gate, *jnp.split(y, 2, axis=-1)) if gate else y).astype(sums.dtype)


def _multiply(x: Array, dense: Array, gate: Gate | None) -> Array:
    precision = "highest" if x.dtype == jnp.float32 else None
    return finish(jnp.einsum("...ti,...oi->...to", x, dense, precision=precision)[None], gate)
