"""The kernels' view of their operands, and the arithmetic on a head's vectors that they share.

A key head's part of a token is a stack of vectors, its members: q, k, each v, and then each z.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels import mosaic
from pallas_kernels.mosaic import Ref

DIM = 128  # Of keys and of values.
Q, K, FIRST_V = 0, 1, 2
HISTORY = 3  # The earlier tokens that the convolution sees.
BAND = 64  # The rows of a head's state that are in registers at once. Rows evolve independently.
BANDS = DIM // BAND
# The type of q and k in the chunked kernels, and of the copy of the state that multiplies them,
# which is about as large as v. With bfloat16's mantissa, the output for a query that is nearly
# orthogonal to its key would be off by percents after the norm.
UNIT = jnp.float16


class Pools(NamedTuple):
    recurrent: Ref  # [entries, value_heads, DIM, DIM]
    conv: Ref  # [entries, HISTORY, key_heads, members, DIM], without z.


def silu(x: Array) -> Array:
    """A float32 division takes several times as long as this root does."""
    root = lax.rsqrt(1 + lax.exp(-x))
    return x * root * root


def spread(column: Array, like: Array, layout: Any) -> Array:
    return plgpu.layout_cast(mosaic.per_row(column, like), layout)


def load_gain(z_ref: Ref, norm_ref: Ref) -> Float32[Array, "heads dim"]:
    """What the gated norm multiplies by, once it has normalised."""
    layout = _head_layout(z_ref.shape[0])
    return silu(mosaic.load_wide(z_ref, layout)) * mosaic.load_row(norm_ref, z_ref.shape, layout)


def load_normalised(out_ref: Ref, eps: float) -> Float32[Array, "heads dim"]:
    layout = _head_layout(out_ref.shape[0])
    out = mosaic.load_wide(out_ref, layout)
    return out * spread(lax.rsqrt((out * out).sum(axis=1) * (1 / DIM) + eps), out, layout)


def clear(out_ref: Ref) -> None:
    zeros = jnp.zeros(out_ref.shape, out_ref.dtype)
    mosaic.store(out_ref, plgpu.layout_cast(zeros, _head_layout(out_ref.shape[0])))


def _head_layout(heads: int) -> Any:
    return mosaic.rows_in_warps(heads, lanes=32, run=4)
