"""Int4 weights as they lie on a device."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8, UInt16

from pallas_kernels.backends import Backend
from pallas_kernels.nibbles import unpack_nibbles
from pallas_kernels.planes import pack_planes, unpack_planes

PANEL = 128  # Inputs that are packed together, as four planes. No plane spans two groups.


class Int4Weights(NamedTuple):
    """weight = (code - zero) x scale, with one scale and zero for each run of inputs, a *group*.

    Codes count from 0 to 15. A zero is a whole number, so the difference is exact.
    """

    # Panels of planes where a kernel reads them, and otherwise nibbles, which suit any shape.
    codes: UInt16[Array, "outputs words"] | UInt8[Array, "outputs column_pairs"]
    scales: Float[Array, "groups outputs"]
    zeros: Float[Array, "groups outputs"]

    @property
    def shape(self) -> tuple[int, int]:
        outputs, stored = self.codes.shape
        return outputs, stored * 2 * self.codes.dtype.itemsize

    @property
    def group_size(self) -> int:
        return self.shape[1] // len(self.scales)

    def dequantize(self) -> Float[Array, "outputs inputs"]:
        if self.codes.dtype == jnp.uint8:
            codes = unpack_nibbles(self.codes)
        else:
            codes = unpack_planes(self.codes.reshape(len(self.codes), -1, PANEL // 4), 4)
        groups = codes.astype(self.scales.dtype).reshape(len(codes), -1, self.group_size)
        return ((groups - self.zeros.T[..., None]) * self.scales.T[..., None]).reshape(self.shape)


def kernels_take(outputs: int, inputs: int, group_size: int) -> bool:
    """Whether the GPU kernels take this shape. Other shapes use XLA on every backend."""
    return outputs % 64 == 0 and inputs % PANEL == 0 and group_size in (32, 64, 128)


def codes_dtype(backend: Backend, outputs: int, inputs: int, group_size: int) -> jnp.dtype:
    for_kernel = backend != "xla" and kernels_take(outputs, inputs, group_size)
    return jnp.dtype(jnp.uint16 if for_kernel else jnp.uint8)


def store_codes(nibbles: UInt8[np.ndarray, "outputs column_pairs"], dtype: jnp.dtype) -> np.ndarray:
    if dtype == jnp.uint8:
        return nibbles
    panels = unpack_nibbles(nibbles).reshape(len(nibbles), -1, PANEL)
    return pack_planes(panels, 4).reshape(len(nibbles), -1)
