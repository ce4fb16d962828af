"""MXFP4 weights as they lie on a device, and how they are rounded and decoded.

A code is a float of four bits (E2M1): a sign, and then the index of one of `MAGNITUDES`. Each
group of 32 inputs shares a scale, which is a power of two.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8, UInt16

from pallas_kernels.int4_matmul.weights import PANEL
from pallas_kernels.nibbles import Codes
from pallas_kernels.planes import pack_planes, unpack_planes

GROUP = 32
MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
SCALE_BIAS = 127  # A byte b stands for a scale of 2 ** (b - SCALE_BIAS).

# A code that `placing_ptx` has put into a bfloat16 is 2 ** -126 of its value. Times 2 ** 126, a
# scale could overflow. So the kernels make weights that are too small by SHORTFALL, in a single
# multiplication, and make up for that in their float32 sums.
SHORTFALL = 2.0**64
SCALE_OFFSET = 126 - 64  # Added to a scale's byte, it gives the exponent field of that factor.
LARGEST_SCALE = 254 - SCALE_OFFSET


class Mxfp4Weights(NamedTuple):
    """The inputs are padded to whole panels. Activations need no padding."""

    codes: UInt16[Array, "outputs words"]  # Panels of planes.
    scales: UInt8[Array, "groups outputs"]

    @property
    def shape(self) -> tuple[int, int]:
        outputs, words = self.codes.shape
        return outputs, 4 * words

    @property
    def group_size(self) -> int:
        return GROUP

    def dequantize(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        codes = unpack_planes(self.codes.reshape(len(self.codes), -1, PANEL // 4), 4)
        # In the place of a float16's bits, a code stands for 2 ** -14 of its value.
        bits = (codes & 8) << 12 | (codes & 7) << 9
        values = lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32) * 2**14
        groups = values.reshape(len(codes), -1, GROUP) * _power_of_two(self.scales.T)[..., None]
        return groups.astype(dtype).reshape(self.shape)


def kernels_take_mxfp4(outputs: int, inputs: int) -> bool:
    """`outputs` are those of one part of one expert, and `inputs` are without padding."""
    return outputs % 64 == inputs % 64 == 0


def pack_panels(codes: Codes) -> Codes:
    """From a byte for each code, to the words of `Mxfp4Weights`."""
    return pack_planes(codes.reshape(len(codes), -1, PANEL), 4).reshape(len(codes), -1)


def round_rows(
    x: Float[Array, "rows inputs"],
) -> tuple[UInt8[Array, "rows inputs"], UInt8[Array, "rows groups"]]:
    """The nearest codes, and their scales. A group gets the smallest scale that clips nothing, so
    weights that came from MXFP4 keep their values."""
    groups = x.astype(jnp.float32).reshape(len(x), -1, GROUP)
    # The largest magnitude is 1.5 x 2 ** 2. Any mantissa above 1.5 carries into the exponent here.
    peak_bits = lax.bitcast_convert_type(abs(groups).max(axis=2), jnp.int32)
    scales = jnp.clip((peak_bits + (2**22 - 1) >> 23) - 2, 0, LARGEST_SCALE)
    magnitudes = abs(groups) * _power_of_two(2 * SCALE_BIAS - scales)[..., None]
    codes = jnp.zeros(groups.shape, jnp.uint8)
    for code in range(1, len(MAGNITUDES)):
        midpoint = (MAGNITUDES[code - 1] + MAGNITUDES[code]) / 2
        codes += magnitudes > midpoint if code % 2 else magnitudes >= midpoint  # Ties go to even.
    codes = jnp.where(groups < 0, codes + 8, codes)
    return codes.reshape(x.shape), scales.astype(jnp.uint8)


def placing_ptx(plane: int) -> str:
    """Reads two words in $1, and writes one plane of them to $0, as two bfloat16s.

    The multiplication makes two copies of a code: one has its sign in the float's sign, and the
    other its magnitude across the border of the float's exponent and mantissa.
    """
    byte, low = divmod(4 * plane, 8)
    return (
        f"shr.u32 $0, $1, {8 * byte}; and.b32 $0, $0, {0x000F000F << low:#x}; "
        f"mul.lo.u32 $0, $0, {0x1040 >> low:#x}; and.b32 $0, $0, 0x81c081c0;"
    )


def _power_of_two(biased_exponents: Array) -> Array:
    return lax.bitcast_convert_type(biased_exponents.astype(jnp.int32) << 23, jnp.float32)
