"""Rounds a weight to int4, group by group. It needs no calibration data."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmind.layers.formats.int4.config import stored_group_size
from jaxmind.layers.formats.int4.host import Int4Matrix
from pallas_kernels.nibbles import pack_nibbles

_SHRINKS = np.linspace(1, 0.8, 11)  # Shares of a group's range to try; the rest is clipped.
_ERROR_POWER = 2.4  # Above 2, to spare the large weights, which matter most.
_ROWS = 1024  # How many rows are quantized at once.


def quantize(weight: Float[np.ndarray, "outputs inputs"], group_size: int) -> Int4Matrix:
    """Groups shrink until they divide a row. Scales are rounded to bfloat16, so that they are the
    same in whichever dtype the model runs."""
    outputs, inputs = weight.shape
    group = inputs if group_size < 0 else math.gcd(group_size, inputs)
    groups = weight.reshape(outputs, -1, group)
    parts = [jax.device_get(_round(groups[row : row + _ROWS])) for row in range(0, outputs, _ROWS)]
    codes, scales, zeros = (np.concatenate(each) for each in zip(*parts, strict=True))
    matrix = Int4Matrix(pack_nibbles(codes.reshape(weight.shape)), scales[..., 0], zeros[..., 0])
    return matrix.with_group_size(stored_group_size(inputs, group))


@jax.jit
def _round(groups: Float[Array, "rows groups group"]) -> tuple[Array, Array, Array]:
    groups = groups.astype(jnp.float32)
    # The range must hold 0, since the zero is itself a code.
    low = jnp.minimum(groups.min(axis=2, keepdims=True), 0)
    high = jnp.maximum(groups.max(axis=2, keepdims=True), 0)

    def attempt(shrink: Array) -> tuple[Array, Array, Array]:
        scale = jax.lax.reduce_precision(jnp.maximum((high - low) * shrink / 15, 1e-30), 8, 7)
        zero = jnp.round(-low * shrink / scale).clip(0, 15)
        return (jnp.round(groups / scale) + zero).clip(0, 15), scale, zero

    def error(shrink: Array) -> Array:
        codes, scale, zero = attempt(shrink)
        return (abs((codes - zero) * scale - groups) ** _ERROR_POWER).sum(axis=2, keepdims=True)

    shrinks = jnp.asarray(_SHRINKS, jnp.float32)
    codes, scale, zero = attempt(shrinks[jax.lax.map(error, shrinks).argmin(axis=0)])
    return codes.astype(jnp.uint8), scale.astype(jnp.bfloat16), zero.astype(jnp.uint8)
