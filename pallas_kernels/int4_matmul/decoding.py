"""Turns codes of four bits into 16-bit weights, in the registers of a Mosaic GPU kernel."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt16

from pallas_kernels import mosaic
from pallas_kernels.int4_matmul import mxfp4


def decode(
    words: UInt16[Array, "*rows words"],
    plane: int,
    tables: list[Array],
    dtype: DTypeLike,
    layout: Any,
) -> Float[Array, "*rows words"]:
    """`tables` have each row's scale and zero in int4, and its scale alone in MXFP4."""
    scale, *zero = tables
    if zero:
        codes = mosaic.decode_plane(words, plane, 4, zero[0], layout)
        return codes * mosaic.along_rows(scale, words, layout)
    bits = (scale.astype(jnp.uint16) + mxfp4.SCALE_OFFSET) << 7
    factor = lax.bitcast_convert_type(bits, jnp.bfloat16)
    weights = mosaic.scale_plane(words, mxfp4.placing_ptx(plane), factor, layout)
    if dtype == jnp.bfloat16:
        return weights
    # Float16 has no room for the shortfall.
    return (weights.astype(jnp.float32) * mxfp4.SHORTFALL).astype(dtype)


def shortfall(tables: list[Any], dtype: DTypeLike) -> float:
    """What sums of the decoded weights must be multiplied by."""
    return mxfp4.SHORTFALL if len(tables) == 1 and dtype == jnp.bfloat16 else 1.0
