"""Turns planes of codes into 16-bit floats inside Triton kernels, exactly."""

import triton
import triton.language as tl

UNIT = tl.constexpr(2.0**-9)  # What a code of 1 becomes. More needs a factor beyond float16.


@triton.jit
def decode_plane(
    words: tl.tensor,
    plane: tl.constexpr,
    centre: tl.tensor,
    dtype: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """(code - centre) x UNIT, for unsigned codes."""
    codes = words >> (plane * BITS) & (2**BITS - 1)
    # Converting integers is slow. Read as a float, a code is that many of the smallest subnormal.
    smallest: tl.constexpr = 2.0 ** (1 - dtype.exponent_bias - dtype.fp_mantissa_width)
    return codes.to(dtype, bitcast=True) * tl.full((), UNIT / smallest, dtype) - centre * UNIT
