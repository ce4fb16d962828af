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


def load_gates(
    ba_ref: Ref, a_log_ref: Ref, dt_bias_ref: Ref, key_head: Array, member: int
) -> tuple[Array, Array]:
    """A value head's log-decay and beta, from one token's `ba`."""
    group = ba_ref.shape[1] // 2
    head = key_head * group + member
    b, a = (ba_ref[key_head, first + member].astype(jnp.float32) for first in (0, group))
    a_log, dt_bias = (ref[head].astype(jnp.float32) for ref in (a_log_ref, dt_bias_ref))
    return -lax.exp(a_log) * _softplus(a + dt_bias), lax.logistic(b)


def load_gain(z_ref: Ref, norm_ref: Ref) -> Float32[Array, "heads dim"]:
    """What the gated norm multiplies by, once it has normalised."""
    layout = head_layout(z_ref.shape[0])
    return silu(mosaic.load_wide(z_ref, layout)) * mosaic.load_row(norm_ref, z_ref.shape, layout)


def load_normalised(out_ref: Ref, eps: float) -> Float32[Array, "heads dim"]:
    layout = head_layout(out_ref.shape[0])
    out = mosaic.load_wide(out_ref, layout)
    factor = lax.rsqrt((out * out).sum(axis=1) * (1 / DIM) + eps)
    return out * mosaic.along_rows(factor, out, layout)


def clear(out_ref: Ref) -> None:
    zeros = jnp.zeros(out_ref.shape, out_ref.dtype)
    mosaic.store(out_ref, plgpu.layout_cast(zeros, head_layout(out_ref.shape[0])))


def head_layout(heads: int) -> Any:
    return mosaic.rows_in_warps(heads, lanes=32, run=4)


def _softplus(x: Array) -> Array:
    """The hardware's logarithm is poor near 1, which would bias every weak decay. So log(1 + t) is
    summed as 2 atanh(u), with u = t / (2 + t) at most a third."""
    t = lax.exp(-lax.abs(x))
    u = t / (2 + t)
    series = jnp.float32(0)
    for power in range(13, 0, -2):
        series = series * u * u + 2 / power
    return lax.max(x, 0.0) + series * u
