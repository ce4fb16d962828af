"""The one layout of int4 weights that every backend reads."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped, UInt8

from pallas_kernels.backends import Backend
from pallas_kernels.nibbles import unpack_nibbles


class Int4Weights(NamedTuple):
    """weight = (code - zero) x scale, with one scale and zero for each run of inputs, a *block*.

    Codes and zeros count from -8 to 7. A zero is a whole number, so the difference is exact.
    """

    # Either int4, or uint8 with two's complement nibbles. In memory the two are the same bytes.
    codes: Shaped[Array, "outputs inputs"] | UInt8[Array, "outputs inputs/2"]
    scales: Float[Array, "blocks outputs"]
    zeros: Float[Array, "blocks outputs"]

    @property
    def shape(self) -> tuple[int, int]:
        outputs, stored = self.codes.shape
        return outputs, stored * (2 if self.codes.dtype == jnp.uint8 else 1)

    @property
    def block(self) -> int:
        return self.shape[1] // len(self.scales)

    def dequantize(self) -> Float[Array, "outputs inputs"]:
        codes, dtype = self.codes, self.scales.dtype
        if codes.dtype == jnp.uint8:
            codes = (unpack_nibbles(codes) ^ 8).astype(jnp.int8) - 8
        blocks = codes.astype(dtype).reshape(len(codes), -1, self.block)
        return ((blocks - self.zeros.T[..., None]) * self.scales.T[..., None]).reshape(self.shape)


def codes_dtype(backend: Backend) -> jnp.dtype:
    """Mosaic GPU converts int4 itself. Triton has no pointer to it."""
    return jnp.dtype(jnp.int4 if backend == "hopper" else jnp.uint8)


def store_codes(packed: UInt8[np.ndarray, "outputs inputs/2"], dtype: jnp.dtype) -> np.ndarray:
    """From nibbles that count from 0 to 15, as checkpoints have them."""
    if dtype == jnp.uint8:
        return packed ^ 0x88
    return (unpack_nibbles(packed).view(np.int8) - 8).astype(dtype)
