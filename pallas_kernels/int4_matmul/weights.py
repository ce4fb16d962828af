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


def kernels_take(outputs: int, inputs: int, block: int) -> bool:
    """Other shapes take the xla path on every backend."""
    return outputs % 64 == 0 and inputs % 128 == 0 and block in (32, 64, 128)


def codes_dtype(backend: Backend, outputs: int, inputs: int, block: int) -> jnp.dtype:
    """Only Mosaic GPU's kernel gets int4. Triton has no pointer to it, and on a GPU the XLA of
    JAX 0.11.2 computes a wrong product from it at some of the shapes that no kernel takes."""
    native = backend == "hopper" and kernels_take(outputs, inputs, block)
    return jnp.dtype(jnp.int4 if native else jnp.uint8)


def store_codes(packed: UInt8[np.ndarray, "outputs inputs/2"], dtype: jnp.dtype) -> np.ndarray:
    """From nibbles that count from 0 to 15, as checkpoints have them."""
    if dtype == jnp.uint8:
        return packed ^ 0x88
    return (unpack_nibbles(packed).view(np.int8) - 8).astype(dtype)
