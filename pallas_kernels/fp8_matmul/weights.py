"""FP8 weights as they lie on a device, and the rounding that weights and activations share."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Shaped

FP8 = jnp.dtype(jnp.float8_e4m3fn)
FP8_MAX = 448.0
BLOCK = 128  # Inputs that share a scale in a checkpoint with block scales.
SMALLEST_SCALE = 1e-30  # So that a row of zeros is not divided by zero.


class Fp8Weights(NamedTuple):
    """weight = value x scale, with one scale for each output and each run of inputs, a *group*.

    A group is a whole row or a `BLOCK`. It is smaller only where a device's share splits a block.
    """

    values: Shaped[Array, "outputs inputs"]  # In FP8.
    scales: Float32[Array, "groups outputs"]

    @property
    def shape(self) -> tuple[int, int]:
        outputs, inputs = self.values.shape
        return outputs, inputs

    @property
    def groups(self) -> int:
        return len(self.scales)

    def dequantize(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        groups = self.values.astype(jnp.float32).reshape(len(self.values), self.groups, -1)
        return (groups * self.scales.T[..., None]).astype(dtype).reshape(self.shape)


def quantize_rows(
    x: Float[Array, "rows inputs"], groups: int
) -> tuple[Shaped[Array, "rows inputs"], Float32[Array, "groups rows"]]:
    """FP8 values and their scales. The largest magnitude in each group of a row becomes 448."""
    runs = x.astype(jnp.float32).reshape(len(x), groups, -1)
    scales = jnp.maximum(abs(runs).max(axis=2) / FP8_MAX, SMALLEST_SCALE)
    return (runs / scales[..., None]).astype(FP8).reshape(x.shape), scales.T
